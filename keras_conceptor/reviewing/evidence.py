"""All that one pass over the old or the new rows shows, as a whole and by slice."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from keras_conceptor.algebra.mixtures import row_hashes
from keras_conceptor.observation import batches, losses
from keras_conceptor.observation.batches import Batch
from keras_conceptor.reviewing import comparing, scoring
from keras_conceptor.reviewing.changes import ChangeCounts
from keras_conceptor.reviewing.comparing import Compared, Name
from keras_conceptor.reviewing.figures import Side
from keras_conceptor.reviewing.measuring import Meter, Reading, Readings

#: From a batch of inputs to a name for each row.
Slices = Callable[[Any], Any]
MAX_SLICES = 100


class Evidence:
    """Sums over some rows.

    Attributes:
        label_rows: By output, how often each distinct label came, such as a class or a whole mask.
        noises: By output, the `OutputLoss.noise` of its old labels.
        unnamed: The outputs whose columns are no classes to a reader, but words or pixels.
    """

    def __init__(self, meter: Meter, unnamed: Iterable[Name] = ()) -> None:
        self.meter, self.rows, self.unnamed = meter, 0, set(unnamed)
        self.card, self.changes, self.metered = scoring.Scorecard(), ChangeCounts(), Readings(meter)
        self.label_rows: dict[Name, collections.Counter[int]] = {}
        self.noises: dict[Name, float] = {}
        self.slices: dict[Any, Evidence] = {}
        self._keys: dict[Name, str] = {}

    @classmethod
    def of(
        cls,
        meter: Meter,
        data: Iterable[Batch],
        task: int,
        slices: Slices | None,
        unnamed: Iterable[Name] = (),
    ) -> "Evidence":
        whole = cls(meter, unnamed)
        for compared in comparing.on_batches(meter.protection, data, task):
            whole._note_labels(compared)
            whole._add(compared, np.ones(len(compared.batch), bool))
            if slices is not None:
                names = slice_names(slices, compared.batch, whole.slices)
                for name in dict.fromkeys(names.tolist()):
                    whole.slices.setdefault(name, cls(meter))._add(compared, names == name)
        whole.slices = dict(sorted(whole.slices.items(), key=lambda pair: str(pair[0])))
        for each in (whole, *whole.slices.values()):
            each.unnamed = whole.unnamed
            each.changes.pool(whole.unnamed, bool(meter.words))
        return whole

    @functools.cached_property
    def readings(self) -> dict[str, Reading]:
        return self.metered.read()

    @property
    def sheets(self) -> list[scoring.Sheet]:
        """Those of the outputs that have labels of classes."""
        sheets = self.card.sheets.values()
        return [x for x in sheets if x.kind != "numbers" and x.name not in self.unnamed]

    def loss_of(self, name: Name) -> Reading:
        """That of one output, if Keras reports it apart."""
        return self.readings.get(f"{self._keys.get(name, name)}_loss", self.readings["loss"])

    def telling_rows(self, name: Name) -> int:
        """How many have another label than the commonest."""
        return self.rows - max(self.label_rows.get(name, {}).values(), default=0)

    def side(self, rows: str, is_estimate: bool = False) -> Side:
        """Without the metrics and the slices. `rows` says what kind of examples they were."""
        basis, sheets = f"{self.rows:,} {rows}", self.card.sheets
        # Only under a stock loss are real numbers known to be compared with their labels.
        is_stock = losses.has_stock_loss(self.meter.model)
        odd = [name for name, each in sheets.items() if each.kind == "numbers" and not is_stock]
        side = self.card.side(basis, is_estimate, {*self.unnamed, *odd})
        if not (sheets or self.readings) and (self.changes.classes or self.changes.numbers):
            side = scoring.unlabelled_side(self.changes, basis, is_estimate)
        return dataclasses.replace(side, rows=self.rows)

    def _add(self, compared: Compared, is_wanted: np.ndarray) -> None:
        pairs = [x if is_wanted.all() else x.of_examples(is_wanted) for x in compared.pairs]
        self.rows += int(is_wanted.sum())
        self.card.add(pairs)
        self.changes.add(pairs + [x.of_examples(is_wanted) for x in compared.unlabelled])
        self.metered.add(compared, is_wanted)

    def _note_labels(self, compared: Compared) -> None:
        inputs, outputs = batches.arrays(compared.batch.x), compared.outputs[1]
        if isinstance(outputs, dict):  # A subclassed model's outputs are known here by number.
            self._keys = {f"output {index}": key for index, key in enumerate(sorted(outputs))}
        for pair, y in zip(compared.pairs, compared.labels, strict=True):
            if y is None:
                continue
            self.noises[pair.name] = pair.noise if pair.truth is not None else 0.0
            # Adding 0 makes the two zeros of floating point one.
            self.label_rows.setdefault(pair.name, collections.Counter()).update(
                row_hashes([y + 0 if y.dtype.kind == "f" else y])
            )
            is_picture = pair.kind != "numbers" and (pair.kind == "many" or pair.by_position)
            if self.meter.words or is_picture and _are_pixels(y, inputs):
                self.unnamed.add(pair.name)


def slice_names(slices: Slices, batch: Batch, known: Iterable[Any] = ()) -> np.ndarray:
    try:
        names = np.asarray(slices(batch.x))
    except Exception as error:
        raise ValueError(f"`slices` failed on a batch of the model's inputs: {error!r}") from error
    if names.size != len(batch):
        raise ValueError(
            f"`slices` must give one name for each row. Received: shape {names.shape} for "
            f"{len(batch)} rows"
        )
    # As Python's own values, of which a missing one is one name too.
    values = (x.decode() if isinstance(x, bytes) else x for x in names.ravel().tolist())
    names = np.array([x if x == x else "nan" for x in values], object)
    if len({*known, *names}) > MAX_SLICES:
        raise ValueError(f"`slices` may give up to {MAX_SLICES} different names, and gave more.")
    return names


def _are_pixels(y: np.ndarray, inputs: list[np.ndarray]) -> bool:
    """Whether the labels are the inputs themselves, or take many values between 0 and 1."""
    is_graded = y.dtype.kind == "f" and len(np.unique(y[(y > 0) & (y < 1)])) > 16
    return is_graded or any(
        x.size == y.size and np.array_equal(x.ravel(), y.ravel()) for x in inputs
    )
