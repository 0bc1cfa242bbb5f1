"""What the model says for finished tasks, now and as it was at the last `consolidate`."""

from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_conceptor import _keras
from keras_conceptor._keras import Tensor
from keras_conceptor.observation import curvature, forward
from keras_conceptor.observation.losses import OutputLoss
from keras_conceptor.observation.observer import noting_inputs
from keras_conceptor.protection import structure
from keras_conceptor.protection.state import Protection
from keras_conceptor.replay import encoding
from keras_conceptor.sites import wrappers
from keras_conceptor.sites.taps import all_of


@dataclass
class Answers:
    """The logits or real numbers of each output that has a loss, and the last layer's inputs.

    `context` is those features, and beside them the input of the activation that made them, which
    tells better where they will move.
    """

    scores: list[Any]
    features: Any
    context: Any = None
    #: For each of the scores, which positions are not padding; `None` if all count.
    masks: list[Any] = field(default_factory=list)


def last_layer(protection: Protection) -> keras.Layer | None:
    """The one set of heads, or else the last protected layer if it is a plain `Dense`."""
    if heads := protection.heads:
        return heads[0] if len(heads) == 1 else None
    sites = structure.matrices_of(protection.model)
    is_dense = (
        sites and type(sites[-1].layer) is keras.layers.Dense and not sites[-1].linear.adapter
    )
    return sites[-1].layer if is_dense else None


def ends_in_last_layer(protection: Protection, found: Answers) -> bool:
    """Whether the one output is a vector, which is that layer's kernel and bias at work."""
    layer, rows = last_layer(protection), found.features
    if protection.heads or layer is None or layer.bias is None or len(found.scores) > 1:
        return False
    if rows is None or rows.ndim != 2 or found.scores[0].shape[1:] != (layer.units,):
        return False
    linear = rows[:64] @ np.array(layer.kernel) + np.array(layer.bias)
    return np.allclose(linear, found.scores[0][:64], 0.05, 0.05 * min(np.abs(linear).max(), 1))


def losses_of(protection: Protection, head: int) -> list[OutputLoss]:
    return [OutputLoss(**each) for each in protection.notes.losses.get(str(head), ())]


def run(protection: Protection, entries: list[Tensor], training: bool = False) -> Answers:
    """Under heads only the features are found: each old task has its own scores."""
    layer = last_layer(protection)
    features: dict[int, Tensor] = {}
    sites = [] if protection.heads else structure.matrices_of(protection.model)[-2:-1]
    hidden = [site.layer for site in sites if type(site.layer) is keras.layers.Dense]
    noting = [noting_inputs(each, features) for each in (*hidden, layer) if each is not None]
    with all_of([wrappers.in_view(protection.model), *noting]):
        outputs = keras.tree.flatten(encoding.call(protection, entries, training))
    pairs = zip(() if protection.heads else losses_of(protection, 0), outputs, strict=False)
    scores = [curvature.scores(loss, output) for loss, output in pairs if loss.family != "none"]
    pairs = zip(() if protection.heads else losses_of(protection, 0), outputs, strict=False)
    masks = [_keras.mask_of(output) for loss, output in pairs if loss.family != "none"]
    masks = [_keras.mask_of(outputs[0])] if protection.heads else masks
    if id(layer) not in features:
        return Answers(scores, None, None, masks)
    parts = [ops.cast(features[id(layer)], "float32")]
    for each in hidden:
        if len(parts[0].shape) == len(getattr(features.get(id(each)), "shape", ())) == 2:
            parts.append(ops.matmul(ops.cast(features[id(each)], "float32"), each.kernel))
    return Answers(scores, parts[0], ops.concatenate(parts, axis=-1), masks)


def find(
    protection: Protection, entries: list[np.ndarray], last: bool = False, centred: bool = False
) -> Answers:
    """`run` in NumPy, under the present weights or the `last` consolidated ones.

    `centred` takes the penalty's centre for those. It does not follow each small update, so errors
    do not add up in a model that rehearses its answers.
    """

    def function(entries: list[Tensor]) -> tuple[Any, ...]:
        answers = run(protection, entries)
        return answers.scores, answers.features, answers.context, answers.masks

    kinds = [(x.family, x.squashed, x.axis) for x in losses_of(protection, 0)]
    key = (None if protection.heads else kinds, len(protection.notes.growth))
    changes = {id(weight): value for weight, value in protection.last_values()} if last else None
    for site in structure.sites_of(protection.model) if centred else ():
        if changes is not None and site.offset and len(site.guarded) == len(site.weights):
            for weight, offset in zip(site.weights, site.offset, strict=True):
                changes[id(weight)] = changes[id(weight)] + offset
    return Answers(*forward.evaluate(protection, "entries", key, function, entries, changes))


def of_head(
    protection: Protection, answers: Answers, head: int, last: bool = False
) -> list[tuple[OutputLoss, np.ndarray]]:
    """The scores of one task's head, or of all outputs if there is but one head."""
    losses = [each for each in losses_of(protection, head) if each.family != "none"]
    if not protection.heads:
        return list(zip(losses, answers.scores, strict=True))
    heads = protection.heads[0]
    matrix = heads.finished_head(head) if last else heads.head(head)
    return [(losses[0], answers.features @ matrix[:-1] + matrix[-1])]


def decisions(loss: OutputLoss, scores: np.ndarray) -> np.ndarray:
    """The class at each position, or for classes that do not exclude each other, yes or no."""
    return scores.argmax(axis=-1) if loss.family == "softmax" else (scores > 0).astype(np.int64)


def margins(loss: OutputLoss, scores: np.ndarray) -> np.ndarray:
    """How far one logit would have to move to change each decision."""
    if loss.family != "softmax":
        return np.abs(scores)
    second, first = np.moveaxis(np.partition(scores, -2, axis=-1)[..., -2:], -1, 0)
    return first - second
