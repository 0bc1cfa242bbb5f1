"""Taking back all or a part of what was learned since the last `consolidate`."""

import keras
import numpy as np

from keras_conceptor import _checks, backend
from keras_conceptor.growth import resizing
from keras_conceptor.models import attaching
from keras_conceptor.protection import optimizers, snapshot, structure
from keras_conceptor.protection.state import Protection


def rollback(model: keras.Model) -> None:
    """Returns the model, in place, to what it was at the last `consolidate`.

    The open task ends as if it had never begun. Classes, words and neurons that were added since
    go too.
    """
    protection = _consolidated(model, "rollback")
    with snapshot.all_or_nothing(model):
        _return_to_last_consolidate(protection)


def _return_to_last_consolidate(protection: Protection) -> None:
    model = protection.model
    notes, progress = protection.notes, protection.progress
    protection.forget_data()
    protection.last_values()
    resizing.match(model, notes.growth, notes.growth[: notes.settled])
    notes.growth, protection.trained = notes.growth[: notes.settled], None
    protection.assign(protection.last_values())
    for site in structure.sites_of(model):
        site.rewind_clock()
        site.is_stale |= len(site.guarded) > len(site.weights)
    selected = notes.selected if notes.losses else progress.last  # Format version 1 has no notes.
    with backend.variable_scope(model):
        protection.set_progress(
            open=None, started=False, names=progress.names[: progress.finished], selected=selected
        )
        for heads in (each for each in protection.heads if each.has_head(progress.last)):
            heads.start_task(progress.last, None)
    protection.set_progress()
    optimizers.note_task_end(model)
    protection.follow()
    optimizers.clear_state(model)


def blend(model: keras.Model, share: float) -> None:
    """Keeps, in place, that share of the change since the last `consolidate`.

    It can be called again with another share, until the next `fit` or `consolidate`. A new task's
    own head stays as it was trained.
    """
    share, protection = _checks.share("share", share), _consolidated(model, "blend")
    pairs = protection.last_values()
    pairs += [pair for heads in protection.heads for pair in heads.last_values()]
    if protection.trained is None:
        protection.trained = [(weight, np.array(weight)) for weight, _ in pairs]
    trained = {id(weight): value for weight, value in protection.trained}
    values = {id(w): _between(old, trained.get(id(w), old), share) for w, old in pairs}
    last = {id(weight): old for weight, old in pairs}
    for site in structure.matrices_of(model):
        # LoRA's change is a product. From a blank adapter, only its second factor may shrink.
        if (factors := site.linear.adapter) and not last[id(factors[1])].any():
            values[id(factors[0])] = trained[id(factors[0])]
        elif factors and share < 1:
            down, up = (trained[id(each)] for each in factors)
            scale = site.layer.lora_alpha / site.layer.lora_rank
            wanted = _between(
                site.anchor[0], trained[id(site.weights[0])] + scale * down @ up, share
            )
            values[id(site.weights[0])] = wanted - scale * np.matmul(
                *(values[id(x)] for x in factors)
            )
        site.is_stale |= bool(factors)
    protection.assign((weight, values[id(weight)]) for weight, _ in pairs)
    optimizers.forget_weights(model)


def _between(old: np.ndarray, new: np.ndarray, share: float) -> np.ndarray:
    if share in (0, 1) or old.dtype.kind in "biu":
        return new if share else old
    return np.asarray(old + share * (new - old)).astype(old.dtype)


def _consolidated(model: keras.Model, action: str) -> Protection:
    protection = attaching.adopt(model)
    if not protection.progress.finished:
        raise RuntimeError(f"`{action}` goes back to the last `consolidate`, and there was none.")
    if protection.is_fitting:
        raise RuntimeError(f"`{action}` cannot be called during `fit`. `DriftMonitor` can stop it.")
    return protection
