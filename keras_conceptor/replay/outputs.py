"""Rehearsing look-alikes and kept examples: the old outputs on them must stay as they were."""

import keras
import numpy as np
from keras import ops

from keras_conceptor._keras import Tensor
from keras_conceptor.observation import curvature
from keras_conceptor.observation.curvature import TEMPERATURE
from keras_conceptor.observation.losses import OutputLoss
from keras_conceptor.protection.state import Protection
from keras_conceptor.replay import answers
from keras_conceptor.replay.bank import Objective

Plan = tuple[list[np.ndarray], list[np.ndarray], Objective]
_NEVER = -1e4


def for_shared_head(
    protection: Protection, old: answers.Answers, labels: np.ndarray, seen: np.ndarray | None
) -> Plan:
    """Targets, fixed arrays and objective. Given the `seen` classes, it teaches labels too."""
    pairs = answers.of_head(protection, old, 0)
    losses, targets = [loss for loss, _ in pairs], [scores.copy() for _, scores in pairs]
    total = sum(loss.scale for loss in losses)
    for loss, target, width in zip(losses, targets, old_widths(protection), strict=True):
        if loss.of_classes:  # Old inputs belong to no new class.
            target[..., width:] = _NEVER
    if seen is not None:
        soft = curvature.softmax(np.where(seen, targets[0], _NEVER))
        targets[0] = np.log(
            np.maximum((soft + (labels[:, None] == np.arange(len(seen)))) / 2, 1e-30)
        )

    def objective(found: answers.Answers, targets: list[Tensor], fixed: list[Tensor]) -> Tensor:
        temperature = TEMPERATURE if seen is None else 1.0
        pairs = zip(losses, found.scores, targets, strict=True)
        return sum(
            x.scale / total * ops.mean(_divergence(x, old, new, 1.0, temperature))
            for x, new, old in pairs
        )

    return targets, [], objective


def for_heads(protection: Protection, old: answers.Answers, tasks: np.ndarray) -> Plan:
    """Each row is scored by its own task's head. All finished heads stand side by side."""
    known = sorted(set(tasks.tolist()))
    matrices = [protection.heads[0].finished_head(task) for task in known]
    losses = [answers.losses_of(protection, task)[0] for task in known]
    widths = [matrix.shape[1] for matrix in matrices]
    # Real numbers are taken in units of their spread, so that all such heads are alike.
    matrix = np.hstack(
        [m / (1 if x.of_classes else x.spread) for m, x in zip(matrices, losses, strict=True)]
    )
    # Room for heads to come, so that few tasks need a new trace.
    spare = 2 ** int(np.ceil(np.log2(max(sum(widths), 4 * widths[0])))) - sum(widths)
    matrix, owner = np.pad(matrix, ((0, 0), (0, spare))), np.repeat([*known, -1], [*widths, spare])
    families = sorted({loss.family for loss in losses})
    family = np.array([families.index(loss.family) for loss in losses])[
        np.searchsorted(known, tasks)
    ]
    mask = (tasks[:, None] == owner).astype(np.float32)

    def objective(found: answers.Answers, targets: list[Tensor], fixed: list[Tensor]) -> Tensor:
        old, mask, family = targets
        new = ops.matmul(found.features, fixed[0][:-1]) + fixed[0][-1]
        mask, total = ops.reshape(mask, (mask.shape[0], *[1] * (len(new.shape) - 2), -1)), 0.0
        for index, name in enumerate(families):
            each = _divergence(OutputLoss(name), old, new, mask, TEMPERATURE)
            by_row = ops.mean(ops.reshape(each, (each.shape[0], -1)), axis=1)
            total += ops.mean(by_row * ops.cast(ops.equal(family, index), "float32"))
        return total

    return [old.features @ matrix[:-1] + matrix[-1], mask, family], [matrix], objective


def old_widths(protection: Protection) -> list[int]:
    """Of each output that has a loss, the number of classes at the last `consolidate`."""
    specs = keras.tree.flatten(keras.saving.deserialize_keras_object(protection.notes.outputs))
    pairs = zip(answers.losses_of(protection, 0), specs, strict=True)
    return [
        x.shape[loss.axis] if len(x.shape) > 1 else 1 for loss, x in pairs if loss.family != "none"
    ]


def _divergence(
    loss: OutputLoss, old: Tensor, new: Tensor, mask: Tensor, temperature: float
) -> Tensor:
    """At each position, over the loss's scale."""
    mask = ops.ones_like(new) * mask
    if loss.family == "softmax":
        before, after = (
            ops.log_softmax(ops.where(mask > 0, x / temperature, _NEVER)) for x in (old, new)
        )
        return ops.sum(ops.exp(before) * (before - after), axis=-1)
    if loss.family == "sigmoid":
        old, new = ops.clip(old / temperature, -30, 30), new / temperature
        each = ops.softplus(new) - ops.softplus(old) - ops.sigmoid(old) * (new - old)
    else:
        each = ops.square((new - old) / loss.spread / temperature)
    return ops.sum(each * mask, axis=-1) / ops.maximum(ops.sum(mask, axis=-1), 1)
