"""Data, in whatever form `fit` takes it, as NumPy batches of one size."""

import contextlib
import itertools
import numbers
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_conceptor import backend
from keras_conceptor.adapters.taps import noting_inputs
from keras_conceptor.backend import internals
from keras_conceptor.backend.interception import all_of
from keras_conceptor.layers.base import TaskLayer
from keras_conceptor.observation import language, losses, naming, sizes
from keras_conceptor.protection import structure

_ENDLESS = "The dataset is endless. Say how many batches to read with `steps`."


def each(function: Callable[..., Any], *trees: Any) -> Any:
    """Maps a function over arrays in any structure, and leaves `None` alone."""
    return keras.tree.map_structure(lambda *x: None if x[0] is None else function(*x), *trees)


def as_tensor(array: np.ndarray) -> Any:
    """Texts stay as they are."""
    return (
        array
        if getattr(array, "dtype", None) is np.dtype(object)
        else keras.ops.convert_to_tensor(array)
    )


def arrays(tree: Any) -> list[np.ndarray]:
    return [leaf for leaf in keras.tree.flatten(tree) if leaf is not None]


@dataclass
class Batch:
    """Inputs, labels and sample weights, each in the structure in which the user gave them."""

    x: Any
    y: Any = None
    weights: Any = None

    def __len__(self) -> int:
        return len(arrays(self.x)[0])

    def __getitem__(self, rows: slice | np.ndarray) -> "Batch":
        return Batch(*each(lambda array: array[rows], self.parts))

    @property
    def parts(self) -> tuple[Any, Any, Any]:
        return self.x, self.y, self.weights

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [array.shape[1:] for array in arrays(self.parts)]

    @property
    def row_weights(self) -> np.ndarray:
        means = [array.reshape(len(array), -1).mean(axis=1) for array in arrays(self.weights)]
        return np.max(means, axis=0) if means else np.ones(len(self), np.float32)

    @staticmethod
    def join(batches: list["Batch"]) -> "Batch":
        if len(batches) == 1:
            return batches[0]
        return Batch(*each(lambda *parts: np.concatenate(parts), *(one.parts for one in batches)))


class Source:
    """Reads data through Keras's own adapters.

    Attributes:
        size: The number of examples, if that can be told without reading them.
        watch: Is shown each batch as the data has it, in NumPy.
    """

    def __init__(
        self,
        model: keras.Model,
        batch: Batch,
        batch_size: int,
        steps: int | None = None,
        watch: Callable[[Any], None] | None = None,
    ) -> None:
        self.model, self.batch_size, self.size = model, batch_size, None
        self.watch, self._takes_nan = watch, False
        (x, y), weights = naming.prepared(model, batch.x, batch.y, False), batch.weights
        self._batches: Iterator[Any]
        if _is_distributed(x):
            if is_endless(x) and steps is None:
                raise ValueError(_ENDLESS)
            x = (each(backend.to_numpy, item) for item in x)
        if is_stream(x):
            if y is not None or weights is not None:
                raise ValueError(
                    "A dataset carries its own labels. Leave `y` out, and `sample_weight` too."
                )
            first = list(itertools.islice(x, 1))
            x = (_as_tuple(item) for item in itertools.chain(first, x)) if first else []
            x = naming.prepared(model, x, None)[0]
        x, y, weights = (_as_arrays(part) for part in (x, y, weights))
        if isinstance(x, np.ndarray) and not len(x):
            self._batches = iter(())
            return
        if is_endless(x) and steps is None:
            raise ValueError(_ENDLESS)
        # Keras drops sample weights that come without labels, so they travel in their place.
        self._weights_for_labels = y is None and weights is not None
        if self._weights_for_labels:
            y, weights = weights, None
        with _undistributed():
            adapter = internals.data_adapter(each(_text_as_tensor, x), y, weights, batch_size)
        if hasattr(keras.tree.flatten(x)[0], "shape"):
            self.size = min(keras.tree.flatten(x)[0].shape[0], (steps or 2**62) * batch_size)
        self._batches = _one_epoch(adapter, steps)

    def __iter__(self) -> Iterator[Batch]:
        """Batches of `batch_size` examples; fewer at the end, or where the shape changes."""
        pending: list[Batch] = []
        for batch in map(self._read, self._batches):
            if pending and pending[0].shapes != batch.shapes:
                yield Batch.join(pending)
                pending = []
            pending += [batch] if len(batch) else []
            if sum(map(len, pending)) >= self.batch_size:
                joined = Batch.join(pending)
                full = len(joined) - len(joined) % self.batch_size
                for start in range(0, full, self.batch_size):
                    yield joined[start : start + self.batch_size]
                pending = [joined[full:]] if full < len(joined) else []
        if pending:
            yield Batch.join(pending)

    def _read(self, item: Any) -> Batch:
        if self.watch is not None:
            self.watch(item)
        parts = unpacked(self.model, item).parts
        if self._weights_for_labels:
            parts = (parts[0], None, parts[1])
        parts = (parts[0], naming.numbers(self.model, parts[1]), parts[2])
        if hasattr(self.model, "preprocess_samples"):  # A KerasHub task.
            prepared = self.model.preprocess_samples(*_with_lists_of_text(parts))
            parts = keras.utils.unpack_x_y_sample_weight(prepared)
        x, y, weights = each(_as_numpy, parts)
        batch = Batch(shaped(self.model, x), y, each(lambda w: w.astype(np.float32), weights))
        if (real := language.real_positions(self.model, batch.x)) is not None:
            weights = batch.weights = _without_padding(batch.weights, real)
        floats = [part for part in arrays(batch.x) if part.dtype.kind == "f"]
        if not all(np.isfinite(part).all() for part in floats):
            self._takes_nan = self._takes_nan or _fills_in(self.model, batch, floats)
            if not self._takes_nan or any(np.isinf(part).any() for part in floats):
                raise ValueError(
                    "The inputs hold infinity, or NaN that the model does not fill in."
                )
        if not all((np.isfinite(part) & (part >= 0)).all() for part in arrays(weights)):
            raise ValueError("Sample weights must be finite and not negative.")
        return batch if weights is None else batch[batch.row_weights > 0]


def unpacked(model: keras.Model, item: Any) -> Batch:
    """One batch of a dataset. A step of the model's own may take all of it as inputs."""
    is_flat = isinstance(item, tuple | list) and not any(map(keras.tree.is_nested, item))
    if is_flat and len(item) > 1 and losses.has_own_step(model):
        if len(item) == _input_count(model):
            return Batch(item)
    return Batch(*keras.utils.unpack_x_y_sample_weight(item))


def _input_count(model: keras.Model) -> int:
    """By its graph, by what it was built on, or else by the first model in it that has a graph."""
    shapes = (model.get_build_config() or {}).get("input_shape") if model.built else None
    if shapes and not structure.has_graph(model):
        return len(shapes) if keras.tree.is_nested(next(iter(shapes))) else 1
    graphs = filter(structure.has_graph, structure.layers_of(model, keras.Model))
    return next((len(graph.inputs) for graph in graphs), 1)


def shaped(model: keras.Model, x: Any) -> Any:
    """In the structure and rank of the model's inputs, if it has a graph."""
    if not structure.has_graph(model):
        return x
    wanted = internals.input_structure(model)
    specs, parts = keras.tree.flatten(wanted), keras.tree.flatten(x)
    names = [spec.name for spec in specs]
    if isinstance(wanted, dict):  # The order in which Keras flattens it.
        names = list(wanted) if isinstance(wanted, OrderedDict) else sorted(wanted)
    if isinstance(x, dict) and set(names) <= set(x):
        parts = keras.tree.flatten([x[name] for name in names])
    elif len(parts) != len(specs) or (isinstance(x, dict) and len(specs) > 1):
        raise ValueError(
            f"The model has the inputs {names}. Give a list or a dict of those. Where one argument "
            "takes the labels too, it is a tuple `(x, y)`."
        )
    return keras.tree.pack_sequence_as(wanted, list(map(_with_rank, parts, specs)))


def in_pieces(model: keras.Model, source: Iterable[Batch]) -> Iterator[Batch]:
    """Splits any batch whose outputs would be too large to hold."""
    for batch in source:
        rows = sizes.rows_at_once(model, batch.x, len(batch))
        yield from (batch[start : start + rows] for start in range(0, len(batch), rows))


def weighted(source: Iterable[Batch], class_weight: Mapping[int, float]) -> Iterator[Batch]:
    """With the weight of each row's class as its sample weight, as `fit` has it."""
    for batch in source:
        if batch.y is None or keras.tree.is_nested(batch.y) or batch.weights is not None:
            raise ValueError(
                "`class_weight` needs the labels of a single output, and no sample weights."
            )
        weights = internals.weights_of_classes(batch.y, class_weight)
        if not (np.isfinite(weights) & (weights >= 0)).all():
            raise ValueError(
                f"Class weights must be finite and not negative. Received: {class_weight}"
            )
        if weights.any():
            yield Batch(batch.x, batch.y, weights)[weights > 0]


def is_stream(x: Any) -> bool:
    """Whether reading it uses it up. `ImageDataGenerator.flow` is an iterator, but has epochs."""
    return isinstance(x, Iterator) and not isinstance(x, keras.utils.PyDataset)


def is_endless(x: Any) -> bool:
    if isinstance(x, keras.utils.PyDataset):
        return x.num_batches is None
    return _cardinality(x) == -1


def _cardinality(x: Any) -> int:
    """As `tf.data` gives it: -1 for no end, and -2 if it is not known."""
    count = getattr(x, "cardinality", -2)
    return int(count() if callable(count) else count)


def _is_distributed(x: Any) -> bool:
    return type(x).__name__ in ("DistributedDataset", "DistributedDatasetsFromFunction")


def length_of(x: Any) -> int | None:
    """The number of batches in a dataset, if it has an end and says where."""
    if isinstance(x, keras.utils.PyDataset):
        return x.num_batches
    if _cardinality(x) > 0:
        return _cardinality(x)
    is_loader = hasattr(x, "batch_sampler") and hasattr(x.dataset, "__len__")  # PyTorch's.
    return len(x) if is_loader else None


def _fills_in(model: keras.Model, batch: Batch, floats: list[np.ndarray]) -> bool:
    """Whether NaN in the batch reaches neither a protected matrix nor an output."""
    has_nan = np.any([np.isnan(x).reshape(len(x), -1).any(axis=1) for x in floats], axis=0)
    rows = np.resize(np.flatnonzero(has_nan), fixed_size(model) or min(has_nan.sum(), 64))
    seen: dict[int, Any] = {}
    layers = [site.layer for site in structure.matrices_of(model)]
    layers += structure.layers_of(model, TaskLayer)
    with keras.StatelessScope(), all_of([noting_inputs(layer, seen) for layer in layers]):
        outputs = model(each(keras.ops.convert_to_tensor, batch[rows].x), training=False)
    results = map(_as_numpy, arrays([outputs, *seen.values()]))
    return not any(np.any(result != result) for result in results)


def fixed_size(model: keras.Model) -> int | None:
    """The only size of batch that the model takes, if there is but one."""
    return model.inputs[0].shape[0] if structure.has_graph(model) else None


def _one_epoch(adapter: Any, steps: int | None) -> Iterator[Any]:
    try:
        yield from itertools.islice(adapter.get_numpy_iterator(), steps)
    finally:
        if getattr(adapter, "enqueuer", None):  # The workers of a `PyDataset`.
            adapter.enqueuer.stop()


def _without_padding(weights: Any, real: np.ndarray) -> Any:
    """Weights that are by position already say all that there is to say."""
    if weights is None:
        return real
    return each(lambda w: real * w.reshape(-1, 1) if w.size == len(real) else w, weights)


def _with_lists_of_text(parts: Any) -> Any:
    """KerasHub's tokenizers refuse the arrays of bytes that Keras's adapters make of text."""

    def convert(part: Any) -> Any:
        if not (isinstance(part, np.ndarray) and part.dtype.kind in "OSU"):
            return part
        return np.vectorize(lambda x: x.decode() if isinstance(x, bytes) else x, "O")(part).tolist()

    return each(convert, parts)


def _as_tuple(item: Any) -> tuple[Any, ...]:
    return tuple(item) if isinstance(item, tuple | list) else (item,)


def _as_numpy(tensor: Any) -> np.ndarray:
    return keras.ops.convert_to_numpy(tensor) if keras.ops.is_tensor(tensor) else np.asarray(tensor)


def _as_arrays(data: Any) -> Any:
    """Keras's adapters take neither lists of numbers or text, nor NumPy's own type for text."""
    first = next(iter(keras.tree.flatten(data[:1])), 0) if isinstance(data, list) else None
    if isinstance(first, numbers.Number | str | bytes):
        data = np.asarray(data)

    if isinstance(data, OrderedDict):  # Nor these, beside a spec that is a plain dict.
        data = dict(data)

    def as_objects(x: Any) -> Any:
        return x.astype(object) if isinstance(x, np.ndarray) and x.dtype.kind in "US" else x

    return each(as_objects, data)


def _text_as_tensor(x: Any) -> Any:
    """Keras's adapters take an array of text only on TensorFlow, and a tensor of it anywhere."""
    if not (isinstance(x, np.ndarray) and x.dtype == object and isinstance(next(x.flat, 0), str)):
        return x
    import tensorflow as tf

    return tf.constant(x)


def _with_rank(array: np.ndarray | None, spec: keras.KerasTensor) -> np.ndarray | None:
    if array is None:
        return None
    received, wanted = array.shape, tuple(spec.shape)[1:]
    if array.ndim == len(wanted) and wanted[-1:] == (1,):
        array = array[..., None]
    elif array.ndim == len(wanted) + 2 and array.shape[-1] == 1:
        array = array[..., 0]
    if array.ndim != len(wanted) + 1 or any(
        size not in (None, actual) for size, actual in zip(wanted, array.shape[1:], strict=True)
    ):
        raise ValueError(
            f"The input '{spec.name}' takes batches of shape {(None, *wanted)}. "
            f"Received shape {received}."
        )
    return array if spec.dtype == "string" else array.astype(spec.dtype, copy=False)


@contextlib.contextmanager
def _undistributed() -> Iterator[None]:
    """Each process reads the data that it was given, whole."""
    distribution = keras.distribution.distribution()
    keras.distribution.set_distribution(None)
    try:
        yield
    finally:
        keras.distribution.set_distribution(distribution)
