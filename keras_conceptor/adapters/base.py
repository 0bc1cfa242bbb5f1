"""What the methods need to know about a layer's weights."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_conceptor.adapters.taps import Tap
from keras_conceptor.algebra.moments import Layout
from keras_conceptor.backend.interception import intercept
from keras_conceptor.backend.internals import Tensor

Taps = Callable[["LinearMap"], Tap]
Adapters = dict[type, Callable[[Any], list["LinearMap"]]]


class UnsupportedLayer(ValueError):
    """A layer cannot be shown as a matrix. The message is the reason."""


@dataclass
class Rows:
    """A batch as a matrix sees it, in arrays of shape `(*groups, examples, positions, width)`."""

    inputs: np.ndarray
    outputs: np.ndarray
    gradients: np.ndarray
    stands_for: float = 1.0  # How many positions each one represents, if they are a sample.
    all_gradients: np.ndarray | None = None  # If so, those of every position.

    def shift_effects(self) -> tuple[np.ndarray, np.ndarray]:
        """By example, the squared effect on the loss of shifting a unit, summed over units.

        In the first the effects at all positions add up before squaring; in the second, after.
        """
        each = self.gradients if self.all_gradients is None else self.all_gradients
        each = each.reshape(-1, *each.shape[-3:])
        total = each.sum(axis=-2, keepdims=True)
        return np.einsum("gnpu,gnpu->n", total, total), np.einsum("gnpu,gnpu->n", each, each)


def require_plain(layer: keras.Layer) -> None:
    if getattr(layer, "quantization_mode", None):
        raise UnsupportedLayer("quantized layers are not supported; quantize after `strip`")


class LinearMap:
    """A kernel and its bias as `groups` matrices that map rows of inputs to rows of outputs.

    This class is right for a kernel that acts on the last axis; adapters override what differs.
    Functions that take `xp` work on NumPy arrays (`np`) and on tensors (`keras.ops`).
    """

    #: The axis of the layer's output that holds the units, if it is a single one.
    channel_axis: int | None = -1
    #: Whether the layer's activation and what follows the layer act on this map's output.
    is_last = True
    #: How many times more probes it takes than a `Dense`, because one of them costs less.
    probe_factor = 1
    #: Whether positions can be padding, to be left out of the statistics.
    may_be_padded = True

    def __init__(
        self,
        layer: keras.Layer,
        kernel: keras.Variable,
        bias: keras.Variable | None,
        input_dim: int,
        output_dim: int,
        num_groups: int = 1,
    ) -> None:
        self.layer, self.kernel, self.bias = layer, kernel, bias
        self.input_dim, self.output_dim = input_dim, output_dim
        self.groups: tuple[int, ...] = (num_groups,) if num_groups > 1 else ()

    @property
    def adapter(self) -> tuple[keras.Variable, ...]:
        """The two factors of LoRA, if it is on."""
        if not getattr(self.layer, "lora_enabled", False):
            return ()
        name = "embeddings" if hasattr(self.layer, "lora_embeddings_a") else "kernel"
        return tuple(getattr(self.layer, f"lora_{name}_{factor}") for factor in "ab")

    def live_kernel(self, read: Callable[[keras.Variable], Tensor], xp: Any) -> Tensor:
        """The kernel that the layer computes with, LoRA's part included."""
        if not self.adapter:
            return read(self.kernel)
        scale = self.layer.lora_alpha / self.layer.lora_rank
        return read(self.kernel) + scale * xp.matmul(*map(read, self.adapter))

    def wake_adapter(self, rng: np.random.Generator) -> None:
        """Keras loads both of LoRA's factors as zeros, where neither has a gradient."""
        if self.adapter and not any(np.array(factor).any() for factor in self.adapter):
            first = self.adapter[0]
            limit = np.sqrt(6 / np.prod(first.shape[:-1]))  # As `enable_lora` draws it.
            first.assign(rng.uniform(-limit, limit, first.shape).astype(first.dtype))

    def bias_row(self, bias: Tensor, xp: Any) -> Tensor:
        return self.unit_row(bias, xp)

    def bias_from(self, row: Tensor, xp: Any) -> Tensor:
        assert self.bias is not None
        return xp.reshape(row, self.bias.shape)

    def kernel_matrix(self, kernel: Tensor, xp: Any) -> Tensor:
        """Shape `(*groups, input_dim, output_dim)`."""
        if not self.groups:
            return xp.reshape(kernel, (self.input_dim, self.output_dim))
        split = xp.reshape(kernel, (self.input_dim, *self.groups, self.output_dim))
        return xp.transpose(split, (1, 0, 2))

    def kernel_from(self, matrix: Tensor, xp: Any) -> Tensor:
        """The inverse of `kernel_matrix`, with zeros in any part that belongs to another map."""
        joined = xp.transpose(matrix, (1, 0, 2)) if self.groups else matrix
        return xp.reshape(joined, self.kernel.shape)

    def unit_row(self, vector: Tensor, xp: Any) -> Tensor:
        """One value per unit, such as the bias, in shape `(*groups, 1, output_dim)`."""
        return xp.reshape(vector, (*self.groups, 1, self.output_dim))

    def input_layout(self, max_floats: float) -> Layout | None:
        """How to store moments of the inputs, whose last coordinate is the constant 1."""
        return Layout.within(self.groups, self.input_dim + 1, max_floats)

    def input_moment(self, layout: Layout, inputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The weighted sum of `x xᵀ` over `Rows.inputs`."""
        root = np.sqrt(weights, dtype=np.float32)[..., None]
        rows = np.empty((*inputs.shape[:-1], layout.dim), np.float32)
        np.multiply(inputs, root, out=rows[..., :-1])
        rows[..., -1:] = root
        return layout.of_rows(rows.reshape(*self.groups, -1, layout.dim))

    def rows(
        self,
        inputs: np.ndarray,
        outputs: np.ndarray,
        gradients: np.ndarray,
        rng: np.random.Generator,
    ) -> Rows:
        def by_position(array: np.ndarray) -> np.ndarray:
            return array.reshape(len(array), -1, array.shape[-1])

        return Rows(by_position(inputs), by_position(outputs), by_position(gradients))

    @contextlib.contextmanager
    def tapped(self, taps: Taps) -> Iterator[None]:
        """Shows the map's tap its inputs, and its outputs before any activation."""
        tap, call = taps(self), self.layer.call
        activation = getattr(self.layer, "activation", None)

        def tapped_call(inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            tap.input(inputs)
            with tap.reading():
                if not callable(activation):
                    return tap.output(call(inputs, *args, **kwargs))
                with intercept(self.layer, "activation", lambda z: activation(tap.output(z))):
                    return call(inputs, *args, **kwargs)

        with intercept(self.layer, "call", tapped_call):
            yield
