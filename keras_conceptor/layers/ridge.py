"""A head that is solved, not trained."""

from collections.abc import Mapping
from typing import Any, Literal

import keras
import numpy as np
from keras import ops

from keras_conceptor import _checks
from keras_conceptor.algebra import Conceptor, ridge
from keras_conceptor.backend import internals
from keras_conceptor.backend.internals import Tensor
from keras_conceptor.layers.base import TaskLayer
from keras_conceptor.state.records import Arrays

# Adding to the Gram matrix costs a pass over it, so an encoder's small batches wait for this many.
_ROWS_AT_ONCE = 1024


@keras.saving.register_keras_serializable("keras_conceptor")
class RidgeHead(TaskLayer):
    """Ridge regression on everything consolidated so far, for classes that arrive over time.

    It keeps the sums `XᵀX` and `XᵀY` and solves `W = (XᵀX + l2 I)⁻¹ XᵀY`: least squares times the
    conceptor of the features, `W_L2 = W C`. On fixed features the result is that of all the data
    at once, in any order, and needs no task id. The bias is part of `W`.

    ```python
    model = ConceptorSequential([Input(shape), encoder, RidgeHead(10, random_features=3000)])
    model.consolidate(old_x, old_y)
    model = add_classes(model, 5)
    model.consolidate(new_x, new_y)
    ```

    Args:
        units: The number of classes, or of regression targets. `add_classes` adds more.
        l2: The ridge, against a sum (not a mean) of squared errors. With `"auto"`, each
            `consolidate` finds it anew for all the data so far, by generalized cross-validation.
            The default is `"auto"` with random features, and 1 without.
        random_features: If not 0, `X` is this many fixed random ReLU units of the inputs, as in
            RanPAC (McDonnell and others, 2023). The sums grow with its square.
    """

    _costly = ("conceptor",)
    _sums: Arrays

    def __init__(
        self,
        units: int,
        l2: float | Literal["auto"] | None = None,
        random_features: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.units = _checks.count("units", units)
        self.random_features = (
            _checks.count("random_features", random_features) if random_features != 0 else 0
        )
        l2 = ("auto" if self.random_features else 1.0) if l2 is None else l2
        if isinstance(l2, str) and l2 != "auto":
            raise ValueError(f'`l2` must be a number above 0, or "auto". Received: l2={l2!r}')
        self.l2 = l2 if isinstance(l2, str) else _checks.number("l2", l2, positive=True)

    def build(self, input_shape: Any) -> None:
        self.input_spec = keras.InputSpec(ndim=2, axes={-1: input_shape[-1]})
        dim = self.random_features or input_shape[-1]
        self.require_room(dim, self.units)
        fixed = {"initializer": "zeros", "trainable": False}
        self.kernel = self.add_weight(name="kernel", shape=(dim, self.units), **fixed)
        self.bias = self.add_weight(name="bias", shape=(self.units,), **fixed)
        if self.random_features:
            self.projection = self.add_weight(
                name="projection",
                shape=(input_shape[-1], dim),
                initializer=keras.initializers.RandomNormal(stddev=input_shape[-1] ** -0.5),
                trainable=False,
            )
        sums = self.empty_sums()
        sums["last_cross"] = sums["cross"] + np.nan
        if self.l2 == "auto":
            sums["chosen_l2"] = np.ones(())
        internals.set_untracked(self, "_sums", sums)

    def require_room(self, dim: int, units: int) -> None:
        copies = 7 if self.l2 == "auto" else 4  # An eigendecomposition takes three more.
        size = copies * 8 * (dim + 1) * (dim + 1 + units)
        _checks.room(self.name, size, "Give it fewer features, or fewer `units`.")

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        if training and not self.usage.managed:  # A plain Keras model's `fit`.
            raise ValueError(_not_trained(self))
        if self.random_features:
            inputs = ops.relu(ops.matmul(inputs, self.projection))
        return ops.matmul(inputs, self.kernel) + self.bias

    def compute_output_shape(self, input_shape: Any) -> Any:
        return (*input_shape[:-1], self.units)

    @property
    def chosen_l2(self) -> float:
        """The ridge of the present solution."""
        if isinstance(self.l2, str):
            return float(self._sums["chosen_l2"]) if self.built else 1.0
        return self.l2

    @property
    def conceptor(self) -> Conceptor:
        """The `C` of `W_L2 = W C`. Its last coordinate is the bias's."""
        return Conceptor.from_correlation(self._sums["gram"], self.chosen_l2**-0.5)

    def empty_sums(self) -> Arrays:
        dim = self.kernel.shape[0] + 1
        sums = {"gram": np.zeros((dim, dim)), "cross": np.zeros((dim, self.units))}
        more = ("squared_targets", "squared_weights") if self.l2 == "auto" else ()
        return sums | {key: np.zeros(()) for key in more}

    def sums(self, inputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Arrays:
        if self.random_features:
            inputs = np.maximum(inputs @ np.array(self.projection, np.float64), 0)
        root = np.sqrt(weights, dtype=np.float64)[:, None]
        rows, targets = np.hstack([inputs * root, root]), targets * root
        sums = {"gram": rows.T @ rows, "cross": rows.T @ targets}
        if self.l2 == "auto":
            sums |= {"squared_targets": np.sum(targets**2), "squared_weights": np.sum(root**4)}
        return sums

    def has_just_seen(self, sums: Mapping[str, np.ndarray]) -> bool:
        return np.allclose(sums["cross"], self._sums["last_cross"], rtol=1e-9, atol=0)

    def absorb(self, sums: Mapping[str, np.ndarray], weight: float, decay: float) -> None:
        totals = self._sums
        for key, value in sums.items():
            power = 2 if key == "squared_weights" else 1
            totals[key] = np.asarray(decay**power * totals[key] + weight**power * value)
        totals["last_cross"] = sums["cross"]
        self.solve()

    def solve(self) -> None:
        totals = self._sums
        if isinstance(self.l2, str):
            # Rows of unequal weight tell as much as this many of equal weight.
            rows = totals["gram"][-1, -1] ** 2 / totals["squared_weights"]
            solution, l2 = ridge.cross_validated(
                totals["gram"], totals["cross"], float(totals["squared_targets"]), rows
            )
            totals["chosen_l2"] = np.array(l2)
        else:
            solution = ridge.solve(totals["gram"], totals["cross"], self.l2)
        self.kernel.assign(solution[:-1].astype(self.variable_dtype))
        self.bias.assign(solution[-1].astype(self.variable_dtype))

    def map_sums(self, sources: list[list[int]]) -> None:
        """Gives each class the rows of these earlier ones. No old row belongs to a new class."""
        sums, taken = self._sums, [each for group in sources for each in group]
        if "squared_targets" in sums:  # A target of 1 is its own square.
            left_out = np.delete(sums["cross"][-1], taken).sum()
            sums["squared_targets"] = np.asarray(sums["squared_targets"] - left_out)
        for key in ("cross", "last_cross"):
            sums[key] = np.stack([sums[key][:, group].sum(axis=1) for group in sources], axis=1)

    def get_config(self) -> dict[str, Any]:
        more = {"random_features": self.random_features} if self.random_features else {}
        return {**super().get_config(), "units": self.units, "l2": self.l2, **more}

    def targets(self, y: np.ndarray | None) -> np.ndarray:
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
                f"{y.min():g} to {y.max():g}. `add_classes` makes room for new ones."
            )
        return (y == np.arange(self.units)).astype(np.float64)

    def get_state(self) -> Arrays:
        if not self.built:
            return super().get_state()
        weights = {each.name: np.array(each) for each in internals.own_weights(self)}
        return {**super().get_state(), **weights, **self._sums}

    def outgoing(self) -> Arrays:
        state = super().outgoing()
        if self.built and self.random_features:  # It is most of the file, and symmetric.
            state["gram_triangle"] = state.pop("gram")[self._lower()]
        return state

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        if self.built:
            if self.random_features and "gram" not in state:
                lower, gram = self._lower(), np.empty(self._sums["gram"].shape)
                triangle = self.require_shape(state, "gram_triangle", (int(lower.sum()),))
                gram[lower] = gram.T[lower] = triangle
                state = {**state, "gram": gram}
            sums = {k: self.require_shape(state, k, each.shape) for k, each in self._sums.items()}
            weights = internals.own_weights(self)
            values = [self.require_shape(state, each.name, each.shape) for each in weights]
            self._sums.update(sums)
            for weight, value in zip(weights, values, strict=True):
                weight.assign(value)
        super().set_state(state)

    def _lower(self) -> np.ndarray:
        return np.tri(self.random_features + 1, dtype=bool)


class RidgeSums:
    """The sums of one task for one head, batch by batch."""

    def __init__(self, head: RidgeHead) -> None:
        self.head, self.sums = head, head.empty_sums()
        self.waiting: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

    def add(self, inputs: np.ndarray, y: np.ndarray | None, weights: np.ndarray) -> None:
        self.waiting.append((inputs, self.head.targets(y), weights))
        if sum(len(each[0]) for each in self.waiting) >= _ROWS_AT_ONCE:
            self.total()

    def total(self) -> Arrays:
        if self.waiting:
            arrays, self.waiting = map(np.concatenate, zip(*self.waiting, strict=True)), []
            for key, value in self.head.sums(*arrays).items():
                self.sums[key] += value
        return self.sums


def final_heads(model: keras.Model) -> list[RidgeHead]:
    """The heads that give the model's outputs; none if anything in it is there to be trained."""
    if not internals.nodes(model):
        heads = [x for x in internals.all_layers(model) if isinstance(x, RidgeHead)]
        return [] if model.trainable_variables or not model.built else heads
    heads = []
    for output in model.outputs:
        layer, inputs = internals.producer(output)
        while len(inputs) == 1 and not _has_weights(layer):
            layer, inputs = internals.producer(inputs[0])
        last = final_heads(layer) if isinstance(layer, keras.Model) else [layer]
        if not (last and isinstance(last[0], RidgeHead)):
            return []
        heads += last
    return heads


def _has_weights(operation: Any) -> bool:
    layers = internals.all_layers(operation) if isinstance(operation, keras.Layer) else []
    return any(map(internals.own_weights, layers))


def refuse_fit(model: keras.Model) -> None:
    """`fit` would teach such heads nothing, and could only move features that must stay."""
    if heads := final_heads(model):
        raise ValueError(_not_trained(heads[0]))


def _not_trained(head: RidgeHead) -> str:
    return (
        f"The RidgeHead '{head.name}' is solved, not trained. In place of `fit`, call "
        "`keras_conceptor.consolidate(model, x, y)`."
    )
