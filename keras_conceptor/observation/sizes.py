"""The shapes of a model's outputs, known before they are computed: they can be huge."""

import contextlib
import math
from typing import Any

import keras
import numpy as np

from keras_conceptor.protection import structure
from keras_conceptor.protection.protection import Protection

#: No more outputs than this are held at once, unless a single example has more.
MAX_OUTPUT_FLOATS = 2**25

Shapes = list[tuple[int, ...]]


def output_shapes(model: keras.Model, x: Any) -> Shapes:
    """For one example of `x`. The list is empty if they cannot be told without running it."""
    inputs = [each for each in keras.tree.flatten(x) if each is not None]
    if not structure.has_graph(model):
        # Tracing takes time, and only a table of words makes outputs so much larger than inputs.
        return _traced(model, x) if model.built and vocabulary_sizes(model) else []
    longest = max((size for each in inputs for size in each.shape[1:]), default=1)
    return [tuple(size or longest for size in each.shape[1:]) for each in model.outputs]


def rows_at_once(model: keras.Model, x: Any, wanted: int) -> int:
    """As many examples like those of `x` as are wanted, or fewer if their outputs are huge."""
    fitting = MAX_OUTPUT_FLOATS // max(sum(map(math.prod, output_shapes(model, x))), 1)
    if fitting >= wanted or (structure.has_graph(model) and model.inputs[0].shape[0]):
        return wanted
    return 2 ** int(np.log2(max(fitting, 1)))


def vocabulary_sizes(model: keras.Model) -> set[int]:
    return {table.input_dim for table in structure.layers_of(model, keras.layers.Embedding)}


def _traced(model: keras.Model, x: Any) -> Shapes:
    def spec(array: np.ndarray | None) -> keras.KerasTensor | None:
        if array is None:
            return None
        dtype = "string" if array.dtype == object else array.dtype.name
        return keras.KerasTensor((2, *array.shape[1:]), dtype)

    protection, specs = Protection.start(model), keras.tree.map_structure(spec, x)
    shapes = tuple(each.shape for each in keras.tree.flatten(specs) if each is not None)
    key, known = (shapes, str(protection.state.growth)), protection.caches.shapes
    if key not in known:
        known[key] = []
        with contextlib.suppress(Exception):  # A user's `call` may refuse symbols in any way.
            outputs = keras.tree.flatten(model.compute_output_spec(specs))
            known[key] = [tuple(size or 1 for size in each.shape[1:]) for each in outputs]
    return known[key]
