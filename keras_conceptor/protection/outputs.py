"""The model's outputs as the last `consolidate` knew them: their losses, widths and last layers."""

from typing import Any, TypeVar

import keras
from keras import layers

from keras_conceptor.backend import internals
from keras_conceptor.protection import structure
from keras_conceptor.protection.protection import Protection
from keras_conceptor.state.output_loss import OutputLoss

T = TypeVar("T")

#: A layer of more inputs or outputs than this is not refitted: the work grows with their square.
MAX_WIDTH = 4096
_LINEAR = (layers.Dense, layers.Conv1D, layers.Conv2D, layers.Conv3D)


def losses_of(protection: Protection, head: int) -> list[OutputLoss]:
    return protection.state.losses.get(head, [])


def live(protection: Protection, items: list[T], head: int = 0) -> list[T]:
    """Of one item for each output, those of the outputs that have a loss."""
    losses = losses_of(protection, head)
    padded: list[Any] = [*items, *[None] * len(losses)]
    return [x for x, loss in zip(padded, losses, strict=False) if loss.family != "none"]


def last_layers(protection: Protection) -> list[keras.Layer | None]:
    if protection.heads:
        return [protection.heads[0]]
    return live(protection, output_layers(protection.model))


def old_widths(protection: Protection) -> list[int]:
    """Of each output that has a loss, the number of classes at the last `consolidate`."""
    specs = keras.tree.flatten(protection.state.output_specs())
    pairs = live(protection, list(zip(losses_of(protection, 0), specs, strict=True)))
    return [x.shape[loss.axis] if len(x.shape) > 1 else 1 for loss, x in pairs]


def output_layers(model: keras.Model) -> list[keras.Layer | None]:
    """For each output in turn, the protected `Dense` or 1×1 convolution that is last before it."""
    if not structure.has_graph(model):
        return [_last_in(model)]
    last = map(last_with_weights, model.outputs)
    return [_last_in(layer) if isinstance(layer, keras.Layer) else None for layer in last]


def last_with_weights(output: keras.KerasTensor) -> Any:
    """The nearest layer before a symbolic output that has weights, or what joins several paths."""
    layer, inputs = internals.producer(output)
    while len(inputs) == 1 and not (
        isinstance(layer, keras.Layer) and structure.variables_of(layer)
    ):
        layer, inputs = internals.producer(inputs[0])
    return layer


def _last_in(owner: keras.Layer) -> keras.Layer | None:
    for site in structure.matrices_of(owner)[-1:]:
        layer, linear = site.layer, site.linear
        if isinstance(layer, _LINEAR) and not (linear.adapter or linear.groups):
            if (
                linear.input_dim == linear.kernel.shape[-2]
                and max(linear.kernel.shape) <= MAX_WIDTH
            ):
                return layer
    return None
