"""Turning data, in whatever form `fit` would take it, into NumPy batches of one size."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_conceptor import _keras


@dataclass
class Batch:
    x: list[np.ndarray]  # One array for each of the model's inputs.
    y: np.ndarray | None
    weights: np.ndarray

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, rows: slice | np.ndarray) -> "Batch":
        y = None if self.y is None else self.y[rows]
        return Batch([part[rows] for part in self.x], y, self.weights[rows])

    @staticmethod
    def join(batches: list["Batch"]) -> "Batch":
        if len(batches) == 1:
            return batches[0]
        x = [np.concatenate(parts) for parts in zip(*(each.x for each in batches), strict=True)]
        labels = [each.y for each in batches if each.y is not None]
        weights = np.concatenate([each.weights for each in batches])
        return Batch(x, np.concatenate(labels) if labels else None, weights)


class Source:
    """Reads arrays, data frames, `tf.data`, a `PyDataset` or an iterator of batches.

    Attributes:
        size: The number of examples, if that can be told without reading them.
    """

    def __init__(
        self, model: keras.Model, x: Any, y: Any, steps: int | None, batch_size: int, labels: bool
    ) -> None:
        self.structure = _keras.input_structure(model)
        self.specs = keras.tree.flatten(self.structure)
        self.batch_size, self.labels, self.size = batch_size, labels, None
        stream = _as_stream(x, steps)
        if stream is None:
            whole = self._read(x, y, None)
            self.size = min(len(whole), (steps or len(whole)) * batch_size)
            self._batches = iter([whole[: self.size]])
        elif y is not None:
            raise ValueError("A dataset carries its own labels. Leave `y` out.")
        else:
            self._batches = (self._read(*_unpack(item)) for item in itertools.islice(stream, steps))

    def __iter__(self) -> Iterator[Batch]:
        """Batches of `batch_size` examples; fewer at the end, or where the shape changes."""
        pending: list[Batch] = []
        for batch in self._batches:
            if pending and [p.shape[1:] for p in pending[0].x] != [p.shape[1:] for p in batch.x]:
                yield self._converted(Batch.join(pending))
                pending = []
            pending += [batch] if len(batch) else []
            if sum(map(len, pending)) >= self.batch_size:
                joined = Batch.join(pending)
                full = len(joined) - len(joined) % self.batch_size
                for start in range(0, full, self.batch_size):
                    yield self._converted(joined[start : start + self.batch_size])
                pending = [joined[full:]] if full < len(joined) else []
        if pending:
            yield self._converted(Batch.join(pending))

    def _read(self, x: Any, y: Any, weights: Any) -> Batch:
        parts = [self._shaped(*pair) for pair in zip(self._per_input(x), self.specs, strict=True)]
        labels = np.asarray(y) if self.labels and y is not None else None
        sizes = [len(part) for part in (*parts, *([] if labels is None else [labels]))]
        if len(set(sizes)) > 1:
            raise ValueError(f"All arrays must have one number of examples. Received: {sizes}")
        if weights is None or keras.tree.is_nested(weights):
            return Batch(parts, labels, np.ones(sizes[0], np.float32))
        weights = np.asarray(weights, np.float32).reshape(sizes[0], -1).mean(axis=1)
        if not (np.isfinite(weights) & (weights >= 0)).all():
            raise ValueError("Sample weights must be finite and not negative.")
        return Batch(parts, labels, weights)[weights > 0]

    def _per_input(self, x: Any) -> list[Any]:
        names = [spec.name for spec in self.specs]
        if isinstance(x, dict):
            keys = sorted(self.structure) if isinstance(self.structure, dict) else names
            if set(keys) <= set(x):
                return [x[key] for key in keys]
            if len(x) == len(names) == 1:
                return list(x.values())
            raise ValueError(f"The model's inputs are {keys}. Received: {list(x)}")
        if len(names) == 1:
            wrapped = isinstance(x, list | tuple) and len(x) == 1
            return [x[0] if wrapped and np.ndim(x[0]) == len(self.specs[0].shape) else x]
        if not isinstance(x, list | tuple) or len(x) != len(names):
            raise ValueError(f"The model has the inputs {names}. Give a list or a dict of those.")
        return list(x)

    def _shaped(self, data: Any, spec: keras.KerasTensor) -> np.ndarray:
        array, wanted = np.asarray(data), tuple(spec.shape)[1:]
        if array.shape[:1] == (0,):
            return array
        if array.ndim == len(wanted) and wanted[-1:] == (1,):
            array = array[..., None]
        elif array.ndim == len(wanted) + 2 and array.shape[-1] == 1:
            array = array[..., 0]
        if array.ndim != len(wanted) + 1 or any(
            size not in (None, found) for size, found in zip(wanted, array.shape[1:], strict=True)
        ):
            raise ValueError(
                f"The input '{spec.name}' takes batches of shape {(None, *wanted)}. "
                f"Received shape {np.shape(data)}."
            )
        return array

    def _converted(self, batch: Batch) -> Batch:
        parts = []
        for part, spec in zip(batch.x, self.specs, strict=True):
            if spec.dtype != "string":
                part = np.asarray(part, np.float64) if part.dtype == object else part
                if not np.isfinite(part).all():
                    raise ValueError(f"The data for the input '{spec.name}' holds NaN or infinity.")
                part = part.astype(spec.dtype, copy=False)
            parts.append(part)
        return Batch(parts, batch.y, batch.weights)


def _unpack(item: Any) -> tuple[Any, Any, Any]:
    return keras.utils.unpack_x_y_sample_weight(item)


def _as_stream(x: Any, steps: int | None) -> Iterator[Any] | None:
    """An iterator over the batches of a dataset, or `None` if `x` is arrays."""
    stream: Iterator[Any]
    if isinstance(x, keras.utils.PyDataset):
        length = math.inf if x.num_batches is None else x.num_batches
        stream = (x[i] for i in itertools.takewhile(lambda i: i < length, itertools.count()))
    elif hasattr(x, "as_numpy_iterator"):
        length = math.inf if int(x.cardinality()) == -1 else 0
        stream = x.as_numpy_iterator()
    else:
        return x if isinstance(x, Iterator) else None
    if length == math.inf and steps is None:
        raise ValueError("The dataset is endless. Say how many batches to read with `steps`.")
    return stream
