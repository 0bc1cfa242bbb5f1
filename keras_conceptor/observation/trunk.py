"""A frozen first part of a model, behind which old data is described and replayed.

Its features are far fewer than a photograph's pixels and far nearer to Gaussian, and replay need
not run it.
"""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_conceptor.algebra.mixtures import row_hashes
from keras_conceptor.backend import internals
from keras_conceptor.backend.interception import intercept
from keras_conceptor.backend.internals import Tensor
from keras_conceptor.observation import batches, forward
from keras_conceptor.protection import structure
from keras_conceptor.protection.protection import Protection

_GRAPH_CALLS = (keras.Sequential.call, internals.FunctionalModel.call)
_ROWS_AT_ONCE, _CACHED_FLOATS = 8, 2**24


@dataclass(frozen=True)
class Trunk:
    """All of a model up to the output of one layer, through which alone the `rest` sees inputs."""

    model: keras.Model
    last: Any
    rest: list[Any]

    @classmethod
    def of(cls, protection: Protection) -> Trunk | None:
        """The one that the memory was made behind, if that is still frozen."""
        name = protection.state.trunk
        trunks = _frozen_trunks(protection.model) if name else ()
        return next((each for each in trunks if each.last.operation.name == name), None)

    @classmethod
    def best(cls, model: keras.Model) -> Trunk | None:
        """The one with the fewest features, if they are one vector or fewer than the inputs."""
        smallest = min(_frozen_trunks(model), key=lambda x: _size(x.last.outputs[0]), default=None)
        if smallest is None or len(smallest.last.outputs[0].shape) == 2:
            return smallest
        return smallest if _size(smallest.last.outputs[0]) < sum(map(_size, model.inputs)) else None

    @contextlib.contextmanager
    def noting(self, record: list[Tensor]) -> Iterator[None]:
        """Adds the features to the list when the model is called."""
        call = self.last.operation.call

        def noted(*args: Any, **kwargs: Any) -> Tensor:
            output = call(*args, **kwargs)
            record.append(ops.cast(keras.tree.flatten(output)[0], "float32"))
            return output

        layer = self.last.operation
        with intercept(layer, "call", noted), internals.without_remat(layer):
            yield

    def features(
        self, protection: Protection, x: Any, weights: forward.Values | None
    ) -> forward.Results:
        def run(x: Any) -> Tensor:
            record: list[Tensor] = []
            with self.noting(record):
                self.model(x, training=False)
            return record[0]

        name = self.last.operation.name
        return forward.evaluate(protection, "trunk", name, run, x, weights, _ROWS_AT_ONCE)

    def finish(self, features: Tensor, training: bool) -> Any:
        """The model's outputs."""
        output = self.last.outputs[0]
        tensors = {id(output): ops.cast(features, output.dtype)}
        for node in self.rest:
            args, kwargs = node.arguments.fill_in(tensors)
            if "training" in inspect.signature(type(node.operation).call).parameters:
                kwargs = {**kwargs, "training": training}
            results = keras.tree.flatten(node.operation(*args, **kwargs))
            tensors.update(zip(map(id, node.outputs), results, strict=True))
        return [tensors[id(each)] for each in self.model.outputs]


class FeatureCache:
    """A trunk's features of rows that come round again in every epoch. It never waits for them."""

    def __init__(self, protection: Protection, trunk: Trunk, weights: forward.Values) -> None:
        self.protection, self.trunk, self.weights = protection, trunk, weights
        self.known: dict[int, tuple[forward.Results, int]] = {}

    def __call__(self, x: Any) -> list[_Features]:
        x, output = batches.shaped(self.trunk.model, x), self.trunk.last.outputs[0]
        keys = row_hashes(batches.arrays(x))
        by_row = {key: self.known[key] for key in keys if key in self.known}
        if missing := [index for index, key in enumerate(keys) if key not in by_row]:
            part = batches.each(lambda each: each[missing], x)
            new = self.trunk.features(self.protection, part, self.weights)
            by_row |= (fresh := {keys[index]: (new, row) for row, index in enumerate(missing)})
            if len(self.known) * _size(output) < _CACHED_FLOATS:
                self.known |= fresh
        return [_Features([by_row[key] for key in keys], (len(keys), *output.shape[1:]))]


@dataclass(frozen=True)
class _Features:
    """Rows of results, which are fetched when NumPy takes this for an array."""

    rows: list[tuple[forward.Results, int]]
    shape: tuple[int, ...]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array([results.arrays[row] for results, row in self.rows], dtype)


def _size(tensor: keras.KerasTensor) -> float:
    return math.prod(size or math.inf for size in tensor.shape[1:])


def _frozen_trunks(model: keras.Model) -> Iterator[Trunk]:
    """Each has learned weights, beside any normalization's, and nothing in it is protected."""
    nodes = internals.nodes(model) if type(model).call in _GRAPH_CALLS else []
    last_read = {id(x): place for place, node in enumerate(nodes) for x in node.input_tensors}
    last_read |= dict.fromkeys(map(id, model.outputs if nodes else ()), len(nodes))
    counts, alive, has_learned = structure.call_counts(model), set[int](), False
    alive |= {id(x) for node in nodes if not node.input_tensors for x in node.outputs}
    for place, node in enumerate(nodes):
        layer, outputs = node.operation, node.outputs
        if isinstance(layer, keras.Layer):
            if layer.trainable_weights or structure.sites_of(layer):
                return
            inner = (
                x for x in internals.all_layers(layer) if "Normalization" not in type(x).__name__
            )
            has_learned = has_learned or any(map(internals.parameters, inner))
        alive = {x for x in (*alive, *map(id, outputs)) if last_read.get(x, 0) > place}
        is_plain = isinstance(layer, keras.Layer) and counts[id(layer)] == len(outputs) == 1
        if has_learned and is_plain and alive == {id(outputs[0])} and nodes[place + 1 :]:
            has_no_mask = internals.mask_of(outputs[0]) is None
            if "float" in outputs[0].dtype and has_no_mask and _size(outputs[0]) < math.inf:
                yield Trunk(model, node, nodes[place + 1 :])
