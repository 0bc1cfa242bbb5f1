"""The state behind a weight that is not seen as a matrix."""

from collections.abc import Mapping

import keras
import numpy as np
from keras import ops

from keras_conceptor.backend.internals import Tensor
from keras_conceptor.methods.base import Method
from keras_conceptor.state.records import Arrays
from keras_conceptor.state.site import Site


class DiagonalSite(Site):
    """Penalizes `gamma Σ h (w - w_old)²`, with `h` the curvature of the loss in each number.

    It serves normalization scales, position tables, the weights of custom layers, and any use of a
    matrix that its adapter does not see, such as a table that is also the output layer.
    """

    def __init__(
        self, layer: keras.Layer, weight: keras.Variable, method: Method, seed: int
    ) -> None:
        super().__init__(layer, [weight], method, seed)
        self.curvature = np.zeros(weight.shape, np.float32)

    def cache_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"curvature": tuple(self.weights[0].shape)}

    def prepare(self) -> Arrays:
        return {"curvature": self.curvature}

    def penalty(self, remembers: bool = True, factor: Tensor = 1.0) -> Tensor:
        if not remembers:
            return 0.0
        change = ops.square(ops.subtract(self.weights[0], self.frozen[0]))
        return self.method.gamma * self.scale(factor) * ops.sum(change * self.cache["curvature"])

    def absorb(self, statistics: np.ndarray, weight: float, decay: float) -> None:
        self.curvature = np.asarray(decay * self.curvature + weight * statistics, np.float32)
        self.task_weight = decay * self.task_weight + weight
        self.settle(self.live_values(), [])

    def rise(self) -> float:
        if not self.anchor:
            return 0.0
        return float(np.sum(self.curvature * (self.live_values()[0] - self.anchor[0]) ** 2)) / 2

    def stored_bytes(self) -> int:
        return self.curvature.nbytes

    def get_state(self) -> Arrays:
        return {**super().get_state(), "curvature": self.curvature}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        super().set_state(state)
        self.curvature = state["curvature"]
