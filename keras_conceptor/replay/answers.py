"""What the model says for finished tasks, now and as it was at the last `consolidate`."""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_conceptor import backend
from keras_conceptor.adapters import wrappers
from keras_conceptor.adapters.taps import noting_inputs
from keras_conceptor.backend import internals
from keras_conceptor.backend.interception import all_of
from keras_conceptor.backend.internals import Tensor
from keras_conceptor.observation import curvature, forward, heads, stable
from keras_conceptor.observation.trunk import Trunk
from keras_conceptor.protection import freezing, structure
from keras_conceptor.protection.outputs import last_layers, live, losses_of
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay import encoding
from keras_conceptor.state.output_loss import OutputLoss


@dataclass
class Scores:
    """Lists with an entry for each output that has a loss.

    Attributes:
        scores: Logits or real numbers. Under `TaskHeads` there are none: see `of_head`.
        inputs: Those of the output's last layer; `None` if it has no such layer.
        masks: Which positions are not padding; `None` if all count.
        held: By name, the outputs of the stable layers.
    """

    scores: list[Tensor]
    inputs: list[Tensor]
    masks: list[Tensor]
    held: dict[str, Tensor]

    @property
    def features(self) -> Tensor:
        return self.inputs[0]


def run(protection: Protection, entries: list[Tensor], training: bool = False) -> Scores:
    layers, seen = last_layers(protection), dict[int, Tensor]()
    noting = [noting_inputs(each, seen) for each in layers if each is not None]
    with all_of([wrappers.in_view(protection.model), *noting]), stable.noting(protection) as held:
        outputs = keras.tree.flatten(encoding.call(protection, entries, training))
    inputs = [ops.cast(seen[id(x)], "float32") if id(x) in seen else None for x in layers]
    if protection.heads:
        return Scores([], inputs, [internals.mask_of(outputs[0])], held)
    pairs = live(protection, list(zip(losses_of(protection, 0), outputs, strict=True)))
    masks = [internals.mask_of(output) for _, output in pairs]
    scores = [curvature.scores(*pair) for pair in pairs]
    return Scores(scores, list(map(heads.by_position, inputs, scores)), masks, held)


def last_state(protection: Protection) -> dict[int, Tensor]:
    """By `id`, copies of what a call reads, as it was at the last `consolidate`.

    Weights that have not changed and cannot, such as a frozen backbone's, are left out.
    """
    last = {id(weight): value for weight, value in protection.last_values()}
    held = freezing.held_weights(protection.model)
    same = {id(x) for x in held if id(x) in last and np.array_equal(last[id(x)], x)}
    return {
        id(each): backend.to_device(np.array(last.get(id(each), each), each.dtype))
        for each in forward.state_of(protection.model)
        if id(each) not in same
    }


def of_frozen_parts(protection: Protection, x: Any, features: Tensor | None) -> list[Tensor]:
    """Within a step, the scores that the model gave at the last `consolidate`.

    Args:
        features: Those of `x`, if the model has a frozen trunk, which then need not run again.
    """
    model, trunk = protection.model, Trunk.of(protection)
    values = {id(each): each.value for each in forward.state_of(model)}
    for site in structure.sites_of(model):
        values |= {id(each): ops.zeros_like(each.value) for each in site.guarded}  # LoRA's.
        values |= {id(weight): frozen.value for weight, frozen in site.pairs}
    scope = keras.StatelessScope([(each, values[id(each)]) for each in forward.state_of(model)])
    keeping = all_of(map(internals.keeping_losses, internals.all_layers(model)))
    with scope, keeping, wrappers.in_view(model), forward.uncounted(model.metrics):
        outputs = trunk.finish(features, False) if trunk else model(x, training=False)
    pairs = zip(losses_of(protection, 0), keras.tree.flatten(outputs), strict=True)
    return [curvature.scores(*pair) for pair in live(protection, list(pairs))]


def find(
    protection: Protection,
    entries: list[np.ndarray],
    last: bool | forward.Values = False,
    size: int | None = None,
) -> Scores:
    """`run` in NumPy, `size` rows at a time.

    `last` says whether to use the weights of the last `consolidate`, or is `last_state`.
    """

    def function(entries: list[Tensor]) -> tuple[Any, ...]:
        return tuple(vars(run(protection, entries)).values())

    kinds = [(x.family, x.squashed, x.axis) for x in losses_of(protection, 0)]
    key = (
        None if protection.heads else kinds,
        len(protection.state.growth),
        bool(Trunk.of(protection)),
    )
    changes = last_state(protection) if last is True else last or None
    results = forward.evaluate(protection, "entries", key, function, entries, changes, size)
    return Scores(*results.arrays)


def of_head(
    protection: Protection, answers: Scores, head: int, last: bool = False
) -> list[tuple[OutputLoss, np.ndarray]]:
    """The scores of one task's head, or of all outputs if there is but one head."""
    losses = live(protection, losses_of(protection, head), head)
    if not protection.heads:
        return list(zip(losses, answers.scores, strict=True))
    layer = protection.heads[0]
    matrix = layer.finished_head(head) if last else layer.head(head)
    return [(losses[0], answers.features @ matrix[:-1] + matrix[-1])]


def margins(loss: OutputLoss, scores: np.ndarray) -> np.ndarray:
    """How far one logit would have to move to change an answer, at each position."""
    if loss.family != "softmax":
        return np.abs(scores).min(axis=-1)
    second, first = np.moveaxis(np.partition(scores, -2, axis=-1)[..., -2:], -1, 0)
    return first - second
