"""Taking back all or a part of what was learned since the last `consolidate`."""

import keras
import numpy as np

from keras_conceptor import _checks, backend
from keras_conceptor.backend.interception import uninterrupted
from keras_conceptor.protection import optimizers, structure
from keras_conceptor.protection.protection import Protection
from keras_conceptor.protection.undo import Checkpoint
from keras_conceptor.training import attaching


def rollback(model: keras.Model) -> None:
    """Returns the model, in place, to what it was at the last `consolidate`.

    The open task ends as if it had never begun. Classes, words and neurons that were added since
    go too.
    """
    protection = _consolidated(model, "rollback")
    with uninterrupted():
        optimizers.note_task_end(model)
        Checkpoint.at_last_consolidate(protection).restore()
        protection.trained, last = None, protection.progress.last
        for site in structure.sites_of(model):
            site.rewind_clock()
            site.is_stale |= len(site.guarded) > len(site.weights)
        with backend.variable_scope(model):
            for heads in (each for each in protection.heads if each.has_head(last)):
                heads.start_task(last, None)
                heads.follow_progress()
        protection.follow()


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
