"""Counting the open task's labels as they pass, and what the objective makes of the counts."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_conceptor.algebra.mixtures import row_hashes
from keras_conceptor.observation.batches import Batch, arrays
from keras_conceptor.observation.labels import Labels
from keras_conceptor.state.output_loss import OutputLoss

#: Old inputs are negatives for a new label by this power of the share of new rows that have one.
#: Near 1, the rows were picked for those labels; lower, they bring their own negatives. Old data
#: may have had the labels too, unmarked, so even then it counts only this much.
NEGATIVES_POWER, NEGATIVES_WEIGHT = 4.0, 0.25


@dataclasses.dataclass
class Count:
    """Weighted sums over the positions of one output.

    Attributes:
        marked: Of the labels, by class.
        squares: For real numbers, of their squares.
        total: Of all positions.
        novel: Of the positions that have a class which the last `consolidate` did not.
    """

    marked: np.ndarray
    squares: np.ndarray
    total: float
    novel: float

    @classmethod
    def resumed(cls, saved: dict[str, Any], width: int) -> Count:
        marked, squares = (padded(saved.get(key, ()), width) for key in ("marked", "squares"))
        return cls(marked, squares, saved.get("total", 0.0), saved.get("novel", 0.0))

    def sums_of(self, labels: Labels | None, old_width: int) -> np.ndarray:
        """Of one batch, as one vector for `add`, which processes can add up first."""
        width = len(self.marked)
        sums = np.zeros(2 * width + 2)
        if labels is not None:
            sums[:width], sums[-2] = labels.sums(), labels.weights.sum(dtype=np.float64)
        if labels is not None and not labels.is_sparse:
            sums[width:-2] = Labels(labels.values**2, labels.weights, width).sums()
            sums[-1] = np.sum(labels.weights * np.any(labels.values[..., old_width:] > 0.5, -1))
        return sums

    def add(self, sums: np.ndarray) -> None:
        marked, squares = sums[:-2].reshape(2, -1)
        self.marked, self.squares = self.marked + marked, self.squares + squares
        self.total, self.novel = self.total + float(sums[-2]), self.novel + float(sums[-1])

    def to_json(self) -> dict[str, Any]:
        return {key: np.asarray(each).tolist() for key, each in vars(self).items()}

    @property
    def shares(self) -> np.ndarray:
        return self.marked / (self.total or 1)

    @property
    def spread(self) -> float:
        variance = np.mean(self.squares / (self.total or 1) - self.shares**2)
        return float(np.sqrt(max(variance, 0)))

    def negatives(self, loss: OutputLoss, old_width: int) -> np.ndarray:
        """For each class, what its target on an old input counts."""
        weight = NEGATIVES_WEIGHT * (self.novel / (self.total or 1)) ** NEGATIVES_POWER
        is_open = (np.arange(len(self.marked)) >= old_width) & (loss.family == "sigmoid")
        return np.where(is_open, weight, 1.0)


@dataclasses.dataclass
class Tally:
    """The open task's data so far.

    Attributes:
        rows: Its size: the most that one epoch has had, or the `DifferentRows` if those are more.
        weight, cells: The sum of the sample weights, and their number.
    """

    counts: list[Count]
    rows: float = 0.0
    epoch_rows: float = 0.0
    weight: float = 0.0
    cells: float = 0.0

    @classmethod
    def resumed(cls, saved: Mapping[str, Any], widths: list[int]) -> Tally:
        counts = saved.get("counts") or [{}] * len(widths)
        return cls(**{**saved, "counts": list(map(Count.resumed, counts, widths))})

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "counts": [each.to_json() for each in self.counts]}

    def add_rows(self, rows: int, weight: float, cells: float, different: float) -> None:
        self.epoch_rows += rows
        self.rows = max(self.rows, self.epoch_rows, different)
        self.weight, self.cells = self.weight + weight, self.cells + cells

    @property
    def usual_weight(self) -> float:
        return self.weight / self.cells if self.weight else 1.0


class DifferentRows:
    """Tells the size of data that Keras reads on from epoch to epoch, under `steps_per_epoch`.

    Attributes:
        batches: How many batches are looked at: one pass, which may be infinite.
        count: The rows so far that were no copy of an earlier one.
        covering: The number of batches that it takes to hold that many rows.
    """

    #: No more rows than this are remembered. All that are not among them count as different.
    MOST = 2**20

    def __init__(self) -> None:
        self.batches: float = 0
        self.count = self.covering = self._batches_seen = self._rows_seen = 0
        self._known: set[int] = set()

    def add(self, batch: Batch) -> None:
        if self._batches_seen >= self.batches:
            return
        fresh = set(row_hashes(arrays(batch.parts))) - self._known
        if len(self._known) < self.MOST:
            self._known |= fresh
        self.count += len(fresh)
        self._batches_seen += 1
        self._rows_seen += len(batch)
        self.covering = round(self.count * self._batches_seen / max(self._rows_seen, 1))


def step_weight(size: float, news: float) -> float:
    """What an update counts in a step, if the largest task counts 1. See `Session.news`.

    By its `size` alone, which is exact, a few epochs cannot learn a small update. So new classes
    count by its root. More of the old classes count by the power ¾, or many such updates would
    wear the old tasks away.
    """
    return size**0.5 * news**0.25


def shift(
    loss: OutputLoss,
    new: np.ndarray,
    old: np.ndarray,
    trained: tuple[Any, Any],
    true: tuple[Any, Any],
) -> np.ndarray:
    """What to add to the logits in the loss, so that they learn the true mix of classes.

    This is logit adjustment (Menon and others, 2021): the log of how much a class counts in
    training over how much it would in retraining.

    Args:
        new, old: Each class's share of the new labels and of the old ones.
        trained, true: What the new and the old data count, in all or by class.
    """

    def ratio(new: np.ndarray, old: np.ndarray) -> np.ndarray:
        tiny = 1e-9 * (true[0] + np.mean(true[1]))  # A class that occurs nowhere is left alone.
        counts = (a * new + b * old + tiny for a, b in (trained, true))
        return np.log(next(counts) / next(counts))

    if loss.family == "softmax":
        return ratio(new, old)
    return ratio(new, old) - ratio(np.maximum(1 - new, 0), np.maximum(1 - old, 0))


def novelty(outputs: list[tuple[np.ndarray, np.ndarray]]) -> float:
    """The share of new labels whose classes had no old ones, from each output's two counts."""
    novel = sum(new @ (padded(old, len(new)) == 0) for new, old in outputs)
    known = sum(new @ (padded(old, len(new)) != 0) for new, old in outputs)
    return float(novel / (novel + known or 1))


def padded(values: Any, width: int) -> np.ndarray:
    return np.concatenate([values[:width], np.zeros(max(width - len(values), 0))])
