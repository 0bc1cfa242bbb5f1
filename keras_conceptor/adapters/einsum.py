"""`EinsumDense`, and through it the projections of attention layers."""

import math
import re
import string
from typing import Any

import keras
import numpy as np

from keras_conceptor.adapters.base import Adapters, LinearMap, Rows, UnsupportedLayer, require_plain
from keras_conceptor.backend import internals
from keras_conceptor.backend.internals import Tensor


class Einsum(LinearMap):
    """Sorts the kernel's axes into those that are summed, those it makes, and groups."""

    def __init__(self, layer: keras.layers.EinsumDense) -> None:
        require_plain(layer)
        source, kernel, target = re.split(",|->", layer.equation)
        unused = [letter for letter in string.ascii_letters if letter not in layer.equation]
        elided = "".join(unused[: layer.input_spec.ndim - len(source.replace("...", ""))])
        self.source, self.target = source.replace("...", elided), target.replace("...", elided)

        self.shared = [a for a in self.target if a in kernel and a in self.source]
        self.made = [a for a in self.target if a in kernel and a not in self.source]
        self.summed = [a for a in kernel if a not in self.target]
        self.carried = [a for a in self.target if a not in kernel]
        if sorted(self.shared + self.summed + self.carried) != sorted(self.source):
            raise UnsupportedLayer(f"the equation '{layer.equation}' is not a matrix product")
        bias_axes = [a for a in self.target if a in (layer.bias_axes or "")]
        if bias_axes and bias_axes != self.shared + self.made:
            raise UnsupportedLayer("its bias must have one value for each output unit")

        stored = internals.stored_weight(layer, "kernel")
        size = dict(zip(kernel, stored.shape, strict=True))
        parts = (self.summed, self.made, self.shared)
        super().__init__(
            layer, stored, layer.bias, *(math.prod(size[a] for a in part) for part in parts)
        )
        self.order = [kernel.index(a) for a in self.shared + self.summed + self.made]
        self.channel_axis = -1 if self.shared + self.made == [self.target[-1]] else None

    def kernel_matrix(self, kernel: Tensor, xp: Any) -> Tensor:
        shape = (*self.groups, self.input_dim, self.output_dim)
        return xp.reshape(xp.transpose(kernel, self.order), shape)

    def kernel_from(self, matrix: Tensor, xp: Any) -> Tensor:
        split = xp.reshape(matrix, [self.kernel.shape[axis] for axis in self.order])
        return xp.transpose(split, np.argsort(self.order).tolist())

    def rows(
        self,
        inputs: np.ndarray,
        outputs: np.ndarray,
        gradients: np.ndarray,
        rng: np.random.Generator,
    ) -> Rows:
        def arranged(array: np.ndarray, axes: str, last: list[str], width: int) -> np.ndarray:
            moved = array.transpose([axes.index(a) for a in self.shared + self.carried + last])
            return moved.reshape(*self.groups, len(array), -1, width)

        return Rows(
            arranged(inputs, self.source, self.summed, self.input_dim),
            arranged(outputs, self.target, self.made, self.output_dim),
            arranged(gradients, self.target, self.made, self.output_dim),
        )


ADAPTERS: Adapters = {keras.layers.EinsumDense: lambda layer: [Einsum(layer)]}
