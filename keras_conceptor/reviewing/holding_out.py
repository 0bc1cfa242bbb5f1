"""Parting an update's data into what is trained on and what is judged on."""

import dataclasses
import itertools
import numbers
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_conceptor.observation import batches
from keras_conceptor.observation.batches import Batch
from keras_conceptor.reviewing import comparing
from keras_conceptor.reviewing.findings import ENOUGH

#: The share that is held out: at least `ENOUGH` rows, and no more than a review needs.
SHARE, MAX_ROWS = 0.1, 5000
#: An update that would lose more than this share of its rows needs them all.
MAX_SHARE = 0.2
# A review reads no more batches than this of a dataset that training saw.
_MAX_BATCHES = 128
# Up to this many bytes of a dataset's held-out batches stay in memory. More are read again.
_MAX_KEPT_BYTES = 2**28
NO_ORDER = "the dataset may give other batches in each epoch"
STARVED = "whole batches would take most of a class from training"


@dataclasses.dataclass(frozen=True)
class Split:
    """Two parts of the data.

    Attributes:
        steps: The number of batches of `held` to read; `None` for all.
        not_held_out: Why `held` is a part of `train`; empty if it is not.
    """

    train: Batch
    held: Batch
    steps: int | None = None
    not_held_out: str = ""

    def read(self, model: keras.Model) -> Iterator[Batch]:
        return comparing.read(model, self.held, self.steps)


class FirstPass:
    """Watches the first pass over a dataset, and keeps evenly spaced batches that may be held out.

    Attributes:
        length: The number of batches so far.
        kept: By index; `None` if they came to be too large.
    """

    def __init__(self, share: float) -> None:
        self.share, self.length, self._bytes = share or SHARE, 0, 0
        self.kept: dict[int, Any] | None = {}

    def __call__(self, batch: Any) -> None:
        before, after = (int((self.length + step) * self.share + 0.5) for step in (0, 1))
        if self.kept is not None and after > before:
            self.kept[self.length] = batch
            self._bytes += sum(np.asarray(each).nbytes for each in batches.arrays(batch))
            self.kept = self.kept if self._bytes <= _MAX_KEPT_BYTES else None
        self.length += 1


def is_dataset(x: Any) -> bool:
    return x is None or not all(hasattr(each, "shape") for each in batches.arrays(x))


def checked(data: Batch, steps: int | None, name: str = "x") -> Batch:
    """Refuses what cannot be read twice, and turns lists of numbers into arrays."""
    x = data.x
    if isinstance(x, Iterator) and not isinstance(x, keras.utils.PyDataset):
        raise ValueError(
            f"`update` reads its data several times, and `{name}` can be read only once. Give "
            "arrays, a `tf.data.Dataset`, a `PyDataset` or a `DataLoader`. "
            f"Received: {name}={x!r}"
        )
    data = Batch(*map(_as_array, data.parts))
    if not is_dataset(data.x):
        sizes = [each.shape[0] for each in batches.arrays(data.parts)]
        if len(set(sizes)) > 1 or not sizes[0]:
            raise ValueError(
                f"`{name}`, its labels and its weights must have the same number of rows, and at "
                f"least one. Received: {sizes} rows"
            )
    elif x is None or not hasattr(x, "__iter__") and not isinstance(x, keras.utils.PyDataset):
        raise ValueError(f"`{name}` must be data that `fit` takes. Received: {name}={x!r}")
    elif data.y is not None or data.weights is not None:
        raise ValueError(
            "A dataset carries its own labels. Leave `y` out, and `sample_weight` too."
        )
    elif batches.is_endless(x) and steps is None:
        argument = {"x": "steps_per_epoch", "old": "old.take(n)"}.get(name, "validation_steps")
        raise ValueError(f"`{name}` is endless. Say how many batches to read with `{argument}`.")
    return data


def split(
    data: Batch,
    steps: int | None,
    share: float = 0.0,
    latest: bool = False,
    first_pass: FirstPass | None = None,
    batch_size: int | None = None,
) -> Split:
    """Holds out rows or batches: at random and by class, or the `latest`.

    Args:
        data: As `checked` returns it.
        steps: The batches to read, if epochs are not passes over a dataset.
        share: How much to hold out; 0 for the default.
        latest: Whether to take the end of the data.
        first_pass: What has been seen of a dataset, which then need not be read again.
        batch_size: The model's, if it is fixed. Its batches stay whole and in order.
    """
    if is_dataset(data.x):
        return _split_batches(data, steps, share, latest, first_pass)
    rows, unit = batches.arrays(data.x)[0].shape[0], batch_size or 1
    count = -(-_count(rows, share) // unit) * unit
    if not 0 < count <= max(share * rows + unit, MAX_SHARE * rows) or count >= rows:
        return Split(data, data, None, f"{rows:,} examples are too few")
    is_end = latest or batch_size
    held = np.arange(rows - count, rows) if is_end else stratified(_strata(data.y, rows), count)
    return Split(_rows(data, np.setdiff1d(np.arange(rows), held)), _rows(data, held))


def _split_batches(
    data: Batch, steps: int | None, share: float, latest: bool, first_pass: FirstPass | None
) -> Split:
    x, is_python = data.x, isinstance(data.x, keras.utils.PyDataset)
    whole = min(steps or (len(x) if is_python else _MAX_BATCHES), _MAX_BATCHES)
    if steps or not (is_python or callable(getattr(x, "cardinality", None))) or not _keeps_order(x):
        return Split(data, data, whole, NO_ORDER)
    length = batches.length_of(x) or (first_pass.length if first_pass else sum(1 for _ in x))
    size = batches.arrays(_first(x))[0].shape[0]
    count = -(-_count(length * size, share) // size)
    if not 0 < count <= max(share, MAX_SHARE) * length:
        return Split(data, data, None, f"{length:,} batches are too few")
    # A `PyDataset` can give any batch again, and its workers may have shown them in any order.
    kept = (first_pass and not (latest or is_python) and first_pass.kept) or {}
    candidates = np.array(list(kept) if len(kept) >= count - (count > 1) else range(length))
    count = min(count, len(candidates))
    spaced = candidates[((np.arange(count) + 0.5) * len(candidates) / count).astype(int)]
    indices = np.arange(length - count, length) if latest else spaced
    is_held = np.isin(np.arange(length), indices)
    if set(indices) <= set(kept):
        held = _from_memory(x, [kept[index] for index in indices.tolist()])
    else:
        held = _some_batches(x, is_held)
    return Split(Batch(_some_batches(x, ~is_held)), Batch(held))


def starves(held: np.ndarray, total: np.ndarray, share: float) -> bool:
    """Whether, by these counts, a class would lose over half of what it is due for training."""
    return bool(np.any(total - held < (1 - (share or SHARE)) * total / 2))


def stratified(strata: np.ndarray, count: int) -> np.ndarray:
    """That many rows, of each stratum in proportion. One row of each is left for training."""
    rng = np.random.default_rng(0)
    order = np.lexsort((rng.random(len(strata)), strata))
    spare = order[1:][np.diff(strata[order]) == 0]
    if len(spare) < 2 * count:  # These are no classes.
        return np.sort(rng.choice(len(strata), count, replace=False))
    return np.sort(spare[((np.arange(count) + rng.random()) * len(spare) / count).astype(int)])


def _count(rows: int, share: float) -> int:
    if share:
        return min(round(share * rows), rows - 1)
    count = int(np.clip(SHARE * rows, ENOUGH, MAX_ROWS))
    return count if count <= MAX_SHARE * rows else 0


def _strata(y: Any, rows: int) -> np.ndarray:
    """Of each row its class, the rarest of its labels, or the highest of its positions."""
    labels = _as_numpy(batches.arrays(y)[0]) if y is not None else np.zeros(rows)
    if labels.dtype.kind not in "biuf" or labels.size % rows:
        return np.zeros(rows)
    labels = labels.reshape(rows, -1)
    if labels.shape[1] > 1 and labels.min() >= 0 and labels.max() <= 1:
        return np.argmax(labels / np.maximum(labels.sum(axis=0, dtype="float32"), 1), axis=1)
    highest = labels.max(axis=1).astype(np.float64)
    # Fractions are one stratum. Each alone would be spared, and only rows of zeros held out.
    return np.where(highest % 1 == 0, highest, 0.5)


def _as_array(part: Any) -> Any:
    first = next(iter(keras.tree.flatten(part[:1])), 0) if isinstance(part, list) else None
    if isinstance(first, str | bytes):
        return np.array(part, object)
    return np.asarray(part) if isinstance(first, numbers.Number) else part


def _as_numpy(array: Any) -> np.ndarray:
    return keras.ops.convert_to_numpy(array) if keras.ops.is_tensor(array) else np.asarray(array)


def _rows(data: Batch, rows: np.ndarray) -> Batch:
    return Batch(*batches.each(lambda array: _take(array, rows), data.parts))


def _take(array: Any, rows: np.ndarray) -> Any:
    if hasattr(array, "iloc"):
        return array.iloc[rows]
    if hasattr(array, "tocsr"):  # Not every kind of sparse matrix has rows to take.
        return array.tocsr()[rows]
    if type(array).__module__.startswith("tensorflow"):
        import tensorflow as tf

        return tf.gather(array, rows)
    return array[rows]


def _first(x: Any) -> Any:
    return x[0] if isinstance(x, keras.utils.PyDataset) else next(iter(x), None)


def _keeps_order(x: Any) -> bool:
    """Whether two epochs begin alike. If not, no batch can be kept from training."""

    def beginning() -> list[Any]:
        if isinstance(x, keras.utils.PyDataset):
            x.on_epoch_begin()
            first_batches = [x[index] for index in range(min(len(x), 4))]
            x.on_epoch_end()
        else:
            first_batches = list(itertools.islice(x, 4))
        # A sparse tensor has its numbers in `values`, and a ragged one gives lists.
        leaves: list[Any] = batches.arrays(first_batches)
        arrays = [x.values if hasattr(x, "dense_shape") else x for x in leaves]
        return [
            each.to_list() if hasattr(each, "to_list") else np.array(_as_numpy(each))
            for each in arrays
        ]

    if not (first := beginning()):
        raise ValueError("The dataset has no examples.")
    second = beginning()
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(
        a == b if isinstance(a, list) else np.array_equal(a, b, a.dtype.kind == "f")
        for a, b in pairs
    )


def _some_batches(x: Any, wanted: np.ndarray) -> Any:
    if isinstance(x, keras.utils.PyDataset):
        return _SomeBatches(x, np.flatnonzero(wanted).tolist())
    import tensorflow as tf

    flagged = tf.data.Dataset.zip(x, tf.data.Dataset.from_tensor_slices(wanted))
    chosen = flagged.filter(lambda _, flag: flag).map(lambda batch, _: batch)
    return chosen.apply(tf.data.experimental.assert_cardinality(int(wanted.sum())))


def _from_memory(x: Any, kept: list[Any]) -> Any:
    """A `tf.data.Dataset` like `x`, of these batches."""
    import tensorflow as tf

    dense = tf.nest.map_structure(
        lambda each: tf.TensorSpec(each.shape, each.dtype), x.element_spec
    )
    listed = tf.data.Dataset.from_generator(lambda: iter(kept), output_signature=dense)
    return listed.apply(tf.data.experimental.assert_cardinality(len(kept)))


class _SomeBatches(keras.utils.PyDataset):
    def __init__(self, whole: keras.utils.PyDataset, indices: list[int]) -> None:
        super().__init__(whole.workers, whole.use_multiprocessing, whole.max_queue_size)
        self.whole, self.indices = whole, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.whole[self.indices[index]]

    def on_epoch_begin(self) -> None:
        self.whole.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self.whole.on_epoch_end()
