"""What a reader is shown of a review's figures, in order, for the page and for the console."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from keras_conceptor.reviewing.changes import describe
from keras_conceptor.reviewing.figures import Metric, Score, Side
from keras_conceptor.reviewing.findings import ENOUGH

# A share of fewer examples than this is not shown.
_FEWEST, _TOO_FEW = 10, "too few to judge"
_METRICS = ("Metric", "Before", "After", "Change, 95% interval", "Limit")
_CLASSES = ("Side", "Class", "Examples", "Before", "After")


@dataclasses.dataclass(frozen=True)
class Row:
    cells: tuple[str, ...]
    is_bad: bool = False


@dataclasses.dataclass(frozen=True)
class Section:
    """A table whose first `words` columns are words. A detail is folded away on the page."""

    title: str
    text: str
    header: tuple[str, ...]
    rows: list[Row]
    words: int = 2
    is_detail: bool = False


def sections(kept: Side, learned: Side, names: dict[Any, str]) -> list[Section]:
    sides = {"Old": kept, "New": learned}

    def classes(wanted: Callable[[Any, Score], bool]) -> list[Row]:
        """Those that fell the farthest come first."""
        scores = [(t, k, x) for t, side in sides.items() for k, x in side.by_class.items()]
        scores.sort(key=lambda each: each[2].after - (each[2].before or 0))
        return [
            _class_row(
                title,
                names.get(key) or (key if isinstance(key, str) else describe(key)),
                score,
                sides[title].is_estimate,
            )
            for title, key, score in scores
            if wanted(key, score)
        ]

    metrics = [row for title, side in sides.items() for row in _metric_rows(side, title)]
    bases = " ".join(f"{title} side: {_basis(side)}." for title, side in sides.items())
    result = [Section("Metrics", bases, ("Side", *_METRICS), metrics)]
    by_slice = [
        row
        for title, side in sides.items()
        for name, each in side.by_slice.items()
        for row in _metric_rows(each, title, str(name), f"{each.rows:,}")
    ]
    if by_slice:
        by_slice.sort(key=lambda row: not row.is_bad)
        result.append(Section("Slices", "", ("Side", "Slice", "Rows", *_METRICS), by_slice, 4))
    if new := classes(lambda _, score: score.is_new):
        rows = [Row((row.cells[1], row.cells[2], row.cells[4])) for row in new]
        text = "The share of each one's examples that the model finds, the lowest first."
        result.append(Section("New classes", text, ("Class", "Examples", "Found"), rows, 1))
    if old := {k for x in sides.values() for k, y in x.by_class.items() if _is_old_class(k, y)}:
        changed = classes(lambda key, score: _is_old_class(key, score) and score.has_changed)
        count = len({row.cells[1] for row in changed})
        text = f"Of {len(old):,} old classes, {count or 'none'} changed beyond noise."
        result.append(Section("Classes that changed", text, _CLASSES, changed))
        text = " ".join(
            f"{title} side: {each}." for title, x in sides.items() if (each := _flips(x))
        )
        result.append(Section("All classes", text, _CLASSES, classes(_is_class), is_detail=True))
    return result


def _is_class(key: Any, _: Score | None = None) -> bool:
    return (key[1] if isinstance(key, tuple) else key) is not None


def _is_old_class(key: Any, score: Score) -> bool:
    return _is_class(key) and not score.is_new


def _basis(side: Side) -> str:
    return f"{'estimated' if side.is_estimate else 'measured'} on {side.basis}"


def _flips(side: Side) -> str:
    if side.right_to_wrong is None or side.calibration is None:
        return ""
    return (
        f"{side.right_to_wrong:,} answers went from right to wrong and {side.wrong_to_right:,} the "
        "other way, and the calibration error from {:.1%} to {:.1%}".format(*side.calibration)
    )


def _metric_rows(side: Side, *first: str) -> Iterator[Row]:
    """Without labels, how much of the old answers is left stands in for the metrics."""
    if 0 < side.rows < ENOUGH and not side.is_estimate:
        yield Row((*first, _TOO_FEW, "", "", "", ""))
        return
    for name, metric in side.metrics.items():
        yield Row((*first, name, *_figures(metric)), metric.is_past_limit)
    scores = {} if side.metrics else side.by_class
    if count := sum(each.count for each in scores.values() if each.before == 1):
        share = sum(x.count * x.after for x in scores.values() if x.before == 1) / count
        yield Row((*first, "old answers kept", "", _share(share, count, side.is_estimate), "", ""))


def _figures(metric: Metric) -> Iterator[str]:
    for value in (metric.before, metric.after):
        yield _number(value)
    yield "" if metric.interval is None else "{:+.3g} to {:+.3g}".format(*metric.interval)
    yield _number(metric.limit) + (", past it" if metric.is_past_limit else "")


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"


def _share(share: float, count: int, is_estimate: bool) -> str:
    return f"{'~' * is_estimate}{max(share, 0):.0%}" if count >= _FEWEST else _TOO_FEW


def _class_row(title: str, name: str, score: Score, is_estimate: bool) -> Row:
    has_before = score.before is not None and score.count >= _FEWEST
    shares = (
        f"{score.before:.0%}" if has_before else "",
        _share(score.after, score.count, is_estimate),
    )
    is_bad = score.has_changed and score.after < (score.before or 0)
    return Row((title, name, f"{score.count:,}", *shares), is_bad)
