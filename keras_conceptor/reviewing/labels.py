"""What the classes of an update's labels show, beyond the loss."""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_conceptor.reviewing.changes import describe, listed, lower_bound, ratio
from keras_conceptor.reviewing.findings import ENOUGH, Finding
from keras_conceptor.reviewing.scoring import Sheet

#: New classes that get less than this share of their examples were not learned.
LEAST_RECALL = 0.1
# On inputs of a new kind, the old answers say less of the labels than this under any numbering.
_CONSISTENT = 0.75


def unshifted(
    key: Callable[[int], Any], marked: np.ndarray, width: int, by_example: bool
) -> list[Finding]:
    """Whether the labels missed the classes that were added after the first `width`.

    Args:
        key: Gives that of a class in a report.
        marked: For each class, whether the data has it.
        width: The number of old classes.
        by_example: Whether each example has just one class.
    """
    added = len(marked) - width
    if not (width and added):
        return []
    missing = [key(width + each) for each in np.flatnonzero(~marked[width:]).tolist()]
    stops_short = by_example and marked[0] and marked[added - 1] and not marked[added:].any()
    if len(missing) < added and not stops_short:
        text = f"The data has no example of some added classes: {listed(missing)}."
        return [Finding(text, "note")] if missing else []
    text = (
        f"The data has no example of what was added ({listed(missing)}). Its labels probably start "
        f"at 0, and new classes are numbered from {width}: add {width} to them, or put their "
        "columns after the old ones. Then call `add_classes` again if the model was rolled back."
    )
    return [Finding(text, "fault")]


def findings(sheet: Sheet, marked: np.ndarray, may_change: bool) -> list[Finding]:
    """`marked` says for each class whether any of the update's data has it.

    With `may_change`, the user has said that old answers are out of date.
    """
    by_example = sheet.kind == "one" and not sheet.by_position
    numbering = unshifted(sheet.key, marked, sheet.width, by_example)
    if any(each.kind == "fault" for each in numbering):
        return numbering
    contradictions = ([] if may_change else _numbered_anew(sheet)) or _contradictions(
        sheet, by_example
    )
    return numbering + contradictions + _unlearned(sheet) + _unchecked(sheet, marked)


def of_one_class(sheet: Sheet, shares: np.ndarray) -> list[Finding]:
    """Nearly all rows have the same label, so chance does as well as any model.

    That is more examples of a class, or labels that were filled with a default. They are believed
    if the class is new, is most of the old data, or is the old model's usual answer on these rows.

    Args:
        shares: Of each old class, in the old data; empty if not known.
    """
    each, label = sheet.sums, int(sheet.sums["y"].argmax())
    what = describe(sheet.key(label)) if each["y"].any() else "empty"
    text = f"Nearly every label is {what}, which may be a default for labels that are missing."
    if not sheet.width:
        return [Finding(f"{text} A new head can learn nothing from that.", "fault")]
    share = shares[label] if label < len(shares) else None
    is_usual = label == each["said before"].argmax() or (share or 0) > 0.5
    by_example = sheet.kind == "one" and not sheet.by_position
    if label >= sheet.width or by_example and (is_usual or share == 0):
        return [Finding(text, "clue")]
    advice = "The old model answers these rows otherwise. Add rows of other classes to settle it."
    return [Finding(f"{text} {advice}", "doubt")]


def uncorrected(sheet: Sheet) -> float:
    """The share of the wrong answers that remains."""
    return float(ratio(sheet.sums["wrong after"], sheet.sums["wrong before"]))


def _unlearned(sheet: Sheet) -> list[Finding]:
    each, new = sheet.sums, slice(sheet.width, None)
    hits, labels, counts = (each[key][new] for key in ("hits after", "y", "examples"))
    misses = 1 - ratio(hits, labels)
    fails = lower_bound(1 - ratio(hits.sum(), labels.sum()), counts.sum()) > 1 - LEAST_RECALL
    missed = (
        counts > 0 if fails else (misses > 1 - LEAST_RECALL) & (lower_bound(misses, counts) > 0.5)
    )
    keys = [sheet.key(sheet.width + x) for x in np.flatnonzero(missed).tolist()]
    text = (
        f"The model has not learned {listed(keys)}: it finds "
        f"{ratio(hits[missed].sum(), labels[missed].sum()):.0%} of {counts[missed].sum():,.0f} "
        "examples. Train for longer or at a higher rate, or give it more examples."
    )
    return [Finding(text, "fault" if fails else "note")] if keys else []


def _unchecked(sheet: Sheet, marked: np.ndarray) -> list[Finding]:
    absent = (marked & (sheet.sums["y"] == 0))[sheet.width :]
    keys = [sheet.key(sheet.width + x) for x in np.flatnonzero(absent).tolist()]
    text = (
        f"The rows that were judged have no example of {listed(keys)}. Give `validation_data` "
        "that has some."
    )
    is_much = 4 * len(keys) > marked[sheet.width :].sum()
    return [Finding(text, "unknown" if is_much else "note")] if keys else []


def _numbered_anew(sheet: Sheet) -> list[Finding]:
    """The old model's sure answers give the labels away, but under other numbers."""
    usual: dict[int, tuple[int, int]] = {}
    for (answer, label), count in sheet.sure_pairs.most_common():
        usual.setdefault(int(answer), (int(label), count))
    # A class's first row fits its usual label whatever that is, so it does not count.
    repeats = sheet.sure_pairs.total() - len(usual)
    fitting = sum(count - 1 for _, count in usual.values())
    moved = {k: x for k, x in usual.items() if x[0] != k and x[1] > 2}
    targets = {label for label, _ in moved.values()}
    is_sure = repeats >= ENOUGH and fitting >= _CONSISTENT * repeats
    if not (is_sure and len(targets) > 1 and 4 * sum(x[1] for x in moved.values()) > repeats):
        return []
    answer, (label, _) = next(iter(moved.items()))
    was, now = (describe(sheet.key(each)) for each in (answer, label))
    text = (
        f"The labels seem to be numbered anew: what the old model knows as {was} is labelled as "
        f"{now}, and {len(moved)} classes have moved so. Number the classes as before. If the "
        "truth has changed, give `update` a `decay`."
    )
    return [Finding(text, "fault")]


def _contradictions(sheet: Sheet, by_example: bool) -> list[Finding]:
    """Most of the old model's sure answers are called wrong. It fails if the model keeps to them.

    Where training could reconcile the two, the inputs are of a new kind, or the old side shows it.
    """
    each = sheet.sums
    sure, wrong, kept = (each[key] for key in ("sure", "contradicted", "persisted"))
    share, examples = ratio(wrong.sum(), sure.sum()), each["sure examples"]
    # Under sigmoids or per position, a missing mark need not be a contradiction.
    is_most = by_example and share > 0.5 and lower_bound(share, sure.sum()) > 0.25
    is_hit = (wrong > sure / 2) & is_most
    # A class may be rare or hard, but not both often answered and often marked, on other rows.
    apart = 1 - ratio(each["hits before"], np.minimum(sure, each["y"]))
    is_hit |= lower_bound(apart, np.minimum(examples, each["examples"]), len(sure)) > 0.5
    if not is_hit.any():
        return []
    keys = [sheet.key(x) for x in np.argsort(-wrong * is_hit)[: is_hit.sum()].tolist()]
    fails = 2 * kept[is_hit].sum() > wrong[is_hit].sum()
    text = (
        f"The labels contradict {wrong[is_hit].sum() / sure[is_hit].sum():.0%} of the old model's "
        f"sure answers of {listed(keys)}{', and were not learned' if fails else ''}. Check that "
        "the classes are numbered as before. If the truth has changed, give `update` a `decay`."
    )
    return [Finding(text, "fault" if fails else "clue")]
