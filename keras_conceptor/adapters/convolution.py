"""Convolutions: matrices that map patches to the channels at one position."""

import contextlib
import math
from collections.abc import Iterator

import keras
import numpy as np
from keras import layers, ops

from keras_conceptor.adapters.base import Adapters, LinearMap, Rows, Taps, require_plain
from keras_conceptor.backend import internals
from keras_conceptor.backend.interception import intercept
from keras_conceptor.backend.internals import Tensor

# Neighbouring patches say much the same, and each costs as much as a whole example of a Dense.
POSITIONS_PER_EXAMPLE = 16


class Convolution(LinearMap):
    may_be_padded = False
    probe_factor = 8

    def __init__(
        self,
        layer: keras.Layer,
        kernel: keras.Variable,
        bias: keras.Variable | None,
        num_groups: int,
        output_dim: int,
    ) -> None:
        require_plain(layer)
        input_dim = math.prod(kernel.shape) // (num_groups * output_dim)
        super().__init__(layer, kernel, bias, input_dim, output_dim, num_groups)
        self.channel_axis = -1 if layer.data_format == "channels_last" else 1
        self.window = tuple(kernel.shape[:-2])
        self.strides = np.array(layer.strides)

    def rows(
        self,
        inputs: np.ndarray,
        outputs: np.ndarray,
        gradients: np.ndarray,
        rng: np.random.Generator,
    ) -> Rows:
        if self.channel_axis == 1:
            inputs, outputs, gradients = (
                np.moveaxis(array, 1, -1) for array in (inputs, outputs, gradients)
            )
        grid = outputs.shape[1:-1]
        total = math.prod(grid)
        picks = rng.permuted(np.tile(np.arange(total), (len(inputs), 1)), axis=1)
        where = np.unravel_index(picks[:, :POSITIONS_PER_EXAMPLE], grid)
        example = np.arange(len(inputs))[:, None]

        dilation = np.array(self.layer.dilation_rate)
        offsets = np.indices(self.window).reshape(len(grid), -1) * dilation[:, None]
        cells = (
            position[..., None] * stride + offset
            for position, stride, offset in zip(where, self.strides, offsets, strict=True)
        )
        patches = self._padded(inputs, grid, offsets[:, -1] + 1)[(example[..., None], *cells)]
        return Rows(
            self._by_group(patches),
            self._by_group(outputs[(example, *where)][:, :, None]),
            self._by_group(gradients[(example, *where)][:, :, None]),
            stands_for=total / where[0].shape[1],
            all_gradients=gradients.reshape(len(inputs), total, -1),
        )

    def _padded(self, inputs: np.ndarray, grid: tuple[int, ...], reach: np.ndarray) -> np.ndarray:
        missing = np.maximum((np.array(grid) - 1) * self.strides + reach - inputs.shape[1:-1], 0)
        before = reach - 1 if self.layer.padding == "causal" else missing // 2
        after = np.maximum(missing - before, 0)
        return np.pad(inputs, [(0, 0), *zip(before, after, strict=True), (0, 0)])

    def _by_group(self, cells: np.ndarray) -> np.ndarray:
        """From `(examples, positions, cells, channels)` to the shape of `Rows`."""
        if self.groups:
            cells = np.moveaxis(cells.reshape(*cells.shape[:3], *self.groups, -1), 3, 0)
        return cells.reshape(*cells.shape[:-2], -1)


class DepthwiseHalf(Convolution):
    """The first kernel of a separable convolution."""

    is_last = False

    @contextlib.contextmanager
    def tapped(self, taps: Taps) -> Iterator[None]:
        yield  # The second half runs both.


class PointwiseHalf(Convolution):
    """The second kernel of a separable convolution."""

    def __init__(self, layer: keras.Layer, first: DepthwiseHalf) -> None:
        super().__init__(layer, layer.pointwise_kernel, layer.bias, 1, layer.filters)
        self.strides, self.first = np.ones_like(self.strides), first

    @contextlib.contextmanager
    def tapped(self, taps: Taps) -> Iterator[None]:
        layer, first, second = self.layer, taps(self.first), taps(self)
        settings = (layer.strides, layer.padding, layer.data_format, layer.dilation_rate)

        # Keras runs both kernels as one operation, with no tensor between them to look at.
        def call(inputs: Tensor) -> Tensor:
            first.input(inputs)
            with first.reading(), second.reading():
                middle = first.output(ops.depthwise_conv(inputs, self.first.kernel, *settings))
                second.input(middle)
                outputs = ops.conv(middle, self.kernel, data_format=layer.data_format)
                if self.bias is not None:
                    trailing = (1,) * len(self.window) if self.channel_axis == 1 else ()
                    outputs = outputs + ops.reshape(self.bias, (-1, *trailing))
            return layer.activation(second.output(outputs))

        with intercept(layer, "call", call):
            yield


def _standard(layer: keras.Layer) -> list[LinearMap]:
    require_plain(layer)
    kernel, width = internals.stored_weight(layer, "kernel"), layer.filters // layer.groups
    return [Convolution(layer, kernel, layer.bias, layer.groups, width)]


def _depthwise(layer: keras.Layer) -> list[LinearMap]:
    return [Convolution(layer, layer.kernel, layer.bias, *layer.kernel.shape[-2:])]


def _separable(layer: keras.Layer) -> list[LinearMap]:
    first = DepthwiseHalf(layer, layer.depthwise_kernel, None, *layer.depthwise_kernel.shape[-2:])
    return [first, PointwiseHalf(layer, first)]


ADAPTERS: Adapters = {
    **dict.fromkeys((layers.Conv1D, layers.Conv2D, layers.Conv3D), _standard),
    **dict.fromkeys((layers.DepthwiseConv1D, layers.DepthwiseConv2D), _depthwise),
    **dict.fromkeys((layers.SeparableConv1D, layers.SeparableConv2D), _separable),
}
