"""A head that is solved, not trained."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_conceptor import _checks
from keras_conceptor._keras import Tensor
from keras_conceptor.algebra import Conceptor
from keras_conceptor.layers.state import HostWeight, State, TaskLayer


@keras.saving.register_keras_serializable("keras_conceptor")
class RidgeHead(TaskLayer):
    """Ridge regression on everything consolidated so far, for classes that arrive over time.

    It keeps the sums `XᵀX` and `XᵀY` and solves `W = (XᵀX + l2 I)⁻¹ XᵀY`: least squares times the
    conceptor of the features, `W_L2 = W C`. On fixed features the result is that of all the data
    at once, in any order, and needs no task id. The bias is part of `W`.

    ```python
    model = ConceptorSequential([Input((784,)), fixed_features, RidgeHead(10)])
    for x, y in tasks:
        model.consolidate(x, y)
    ```

    Args:
        units: The number of classes (or regression targets) there will be in the end.
        l2: The ridge, against a sum (not a mean) of squared errors.
    """

    _costly = ("conceptor",)

    def __init__(self, units: int, l2: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = _checks.count("units", units)
        self.l2 = _checks.number("l2", l2, positive=True)

    def build(self, input_shape: Any) -> None:
        dim = input_shape[-1]
        self.input_spec = keras.InputSpec(ndim=2, axes={-1: dim})
        _checks.room(self.name, 4 * 8 * (dim + 1) ** 2, "Give it fewer features.")
        fixed = {"initializer": "zeros", "trainable": False}
        self.kernel = self.add_weight(name="kernel", shape=(dim, self.units), **fixed)
        self.bias = self.add_weight(name="bias", shape=(self.units,), **fixed)
        self._gram = HostWeight("gram", np.zeros((dim + 1, dim + 1)))
        self._cross = HostWeight("cross", np.zeros((dim + 1, self.units)))
        self._last_cross = HostWeight("last_cross", np.full((dim + 1, self.units), np.nan))

    def call(self, inputs: Tensor) -> Tensor:
        return ops.matmul(inputs, self.kernel) + self.bias

    def compute_output_shape(self, input_shape: Any) -> Any:
        return (*input_shape[:-1], self.units)

    @property
    def conceptor(self) -> Conceptor:
        """The `C` of `W_L2 = W C`. Its last coordinate is the bias's."""
        return Conceptor.from_correlation(self._gram.value, self.l2**-0.5)

    def empty_sums(self) -> State:
        return {"gram": np.zeros(self._gram.shape), "cross": np.zeros(self._cross.shape)}

    def sums(self, features: np.ndarray, y: np.ndarray | None, weights: np.ndarray) -> State:
        root = np.sqrt(weights, dtype=np.float64)[:, None]
        rows = np.hstack([features * root, root])
        return {"gram": rows.T @ rows, "cross": rows.T @ (self._targets(y) * root)}

    def has_just_seen(self, sums: Mapping[str, np.ndarray]) -> bool:
        return np.allclose(sums["cross"], self._last_cross.value, rtol=1e-9, atol=0)

    def absorb(self, sums: Mapping[str, np.ndarray], weight: float, decay: float) -> None:
        self._gram.assign(decay * self._gram.value + weight * sums["gram"])
        self._cross.assign(decay * self._cross.value + weight * sums["cross"])
        self._last_cross.assign(sums["cross"])
        ridged = self._gram.numpy()
        ridged[np.diag_indices_from(ridged)] += self.l2
        solution = np.linalg.solve(ridged, self._cross.value).astype(self.variable_dtype)
        self.kernel.assign(solution[:-1])
        self.bias.assign(solution[-1])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "units": self.units, "l2": self.l2}

    def _targets(self, y: np.ndarray | None) -> np.ndarray:
        if y is None:
            raise ValueError(f"RidgeHead '{self.name}' needs labels: call `consolidate(x, y)`.")
        y = np.asarray(y, np.float64).reshape(len(y), -1)
        if not np.isfinite(y).all():
            raise ValueError(f"The labels for RidgeHead '{self.name}' hold NaN or infinity.")
        if y.shape[1] == self.units:
            return y
        if y.shape[1] != 1 or not np.isin(y, np.arange(self.units)).all():
            raise ValueError(
                f"RidgeHead '{self.name}' takes labels from 0 to {self.units - 1}, or rows of "
                f"{self.units} targets. Received rows of {y.shape[1]}, with values from "
                f"{y.min():g} to {y.max():g}."
            )
        return (y == np.arange(self.units)).astype(np.float64)

    def _host_weights(self) -> list[HostWeight]:
        return [self._gram, self._cross, self._last_cross] if self.built else []

    def _saved_weights(self) -> dict[str, Any]:
        sums = {weight.name: weight for weight in self._host_weights()}
        return {**super()._saved_weights(), "kernel": self.kernel, "bias": self.bias, **sums}
