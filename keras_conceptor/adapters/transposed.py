"""Transposed convolutions: plain ones, with a flipped kernel, on inputs spread out by zeros."""

from typing import Any

import keras
import numpy as np
from keras import layers

from keras_conceptor.adapters.base import Adapters
from keras_conceptor.adapters.convolution import Convolution
from keras_conceptor.backend.internals import Tensor


class Transposed(Convolution):
    def __init__(self, layer: keras.Layer) -> None:
        super().__init__(layer, layer.kernel, layer.bias, 1, layer.filters)
        self.spacing, self.strides = self.strides, np.ones_like(self.strides)

    def kernel_matrix(self, kernel: Tensor, xp: Any) -> Tensor:
        cells = xp.reshape(kernel, (-1, *self.kernel.shape[-2:]))
        return xp.reshape(xp.swapaxes(xp.flip(cells, 0), 1, 2), (self.input_dim, self.output_dim))

    def kernel_from(self, matrix: Tensor, xp: Any) -> Tensor:
        cells = xp.reshape(matrix, (-1, self.kernel.shape[-1], self.output_dim))
        return xp.reshape(xp.swapaxes(xp.flip(cells, 0), 1, 2), self.kernel.shape)

    def _padded(self, inputs: np.ndarray, grid: tuple[int, ...], reach: np.ndarray) -> np.ndarray:
        span = (np.array(inputs.shape[1:-1]) - 1) * self.spacing + 1
        start = reach - 1 - np.maximum(span + reach - 1 - grid, 0) // 2
        size = np.maximum(grid + reach - 1, start + span)
        spread = np.zeros((len(inputs), *size, inputs.shape[-1]), inputs.dtype)
        spread[(slice(None), *map(slice, start, start + span, self.spacing))] = inputs
        return spread


ADAPTERS: Adapters = dict.fromkeys(
    (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose),
    lambda layer: [Transposed(layer)],
)
