"""The figures that a review reports."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Metric:
    """The compiled loss or one compiled metric, on the same rows before and after the update.

    Attributes:
        before: `None` under a new head.
        interval: The 95% interval of the change, which is `after - before`.
        limit: The worst that `after` may be. It is `None` if the model did no better than chance
            before, or if nothing is asked of this figure.
        is_past_limit: Whether `after` is worse than that.
    """

    before: float | None
    after: float
    interval: tuple[float, float] | None = None
    limit: float | None = None
    is_past_limit: bool = False


@dataclass(frozen=True)
class Score:
    """The share of a class's examples that get it; for real numbers, the variance explained.

    Attributes:
        count: The number of examples with that class.
        before: `None` under a new head.
        is_new: Whether the class came with this update.
        has_changed: Whether the share of an old class changed by more than noise would explain.
    """

    count: int
    before: float | None
    after: float
    is_new: bool = False
    has_changed: bool = False


@dataclass(frozen=True)
class Side:
    """How a model does on the old data, or on the new.

    Attributes:
        basis: What the figures were found on.
        is_estimate: Whether that is anything but real examples that training did not see.
        by_class: A `Score` for each class, under the keys of `drift`. Where there are no labels
            the old answers stand in for them, so `before` is 1.
        right_to_wrong, wrong_to_right: Examples or positions, if there are labels of classes.
        calibration: The expected calibration error, before and after, if there are such labels.
        metrics: By name, the loss and each metric, if there are labels.
        by_slice: The same figures for the rows of each slice.
        rows: The number of real examples behind the figures.
        index_can_stay: Of the old side of embeddings and stable layers: whether old vectors still
            serve new queries. `None` for other models.
    """

    basis: str
    is_estimate: bool = False
    by_class: dict[Any, Score] = field(default_factory=dict)
    right_to_wrong: int | None = None
    wrong_to_right: int | None = None
    calibration: tuple[float | None, float] | None = None
    metrics: dict[str, Metric] = field(default_factory=dict)
    by_slice: dict[Any, Side] = field(default_factory=dict)
    rows: int = 0
    index_can_stay: bool | None = None
