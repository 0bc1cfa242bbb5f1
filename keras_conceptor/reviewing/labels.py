"""What is odd about an update's labels, and whether they were learned."""

import math
from dataclasses import dataclass

import numpy as np

from keras_conceptor.reviewing import changes
from keras_conceptor.reviewing.changes import describe, key_of, listed, lower_bound, ratio
from keras_conceptor.reviewing.comparing import Name
from keras_conceptor.reviewing.scoring import Sheet

#: Fewer examples than this may well be all of one class, or all of them hard.
ENOUGH = 30
#: A model that has learned its labels correlates with them by this much, even on a hard task.
USUAL_SKILL = 0.4
#: New classes that get less than this share of their examples were not learned.
LEAST_RECALL = 0.1
#: The odds of a class vary by up to this factor between ordinary periods.
RATE_FACTOR = 3.0


@dataclass(frozen=True)
class Finding:
    """A sentence for the user. One that does not fail a review is a likely cause if others do."""

    text: str
    fails: bool = False


def unshifted(name: Name, marked: np.ndarray, width: int, by_example: bool) -> list[Finding]:
    """Whether the labels missed the classes that were added after the first `width`.

    Args:
        name: That of the output.
        marked: For each class, whether the data has it.
        width: The number of old classes.
        by_example: Whether each example has just one class.
    """
    added = len(marked) - width
    if not (width and added):
        return []
    missing = [key_of(name, width + each) for each in np.flatnonzero(~marked[width:]).tolist()]
    stops_short = by_example and marked[0] and marked[added - 1] and not marked[added:].any()
    if len(missing) < added and not stops_short:
        text = f"The data has no example of some added classes: {listed(missing)}."
        return [Finding(text)] if missing else []
    text = (
        f"The data has no example of what was added ({listed(missing)}). Its labels probably start "
        f"at 0, and new classes are numbered from {width}: add {width} to them, or put their "
        "columns after the old ones. Then call `add_classes` again if the model was rolled back."
    )
    return [Finding(text, True)]


def findings(
    sheet: Sheet, marked: np.ndarray, shares: np.ndarray, is_familiar: bool
) -> list[Finding]:
    """All that one output's labels show.

    Args:
        sheet: Its scores on the new data.
        marked: For each class, whether any of the update's data has it.
        shares: Of each old class, in the old data; empty if not known.
        is_familiar: Whether the inputs are like the old ones.
    """
    if sheet.kind == "numbers":
        return _constant_numbers(sheet) or _unrelated(sheet) or _worse(sheet)
    by_example = sheet.kind == "one" and not sheet.by_position
    so_far = unshifted(sheet.name, marked, sheet.width, by_example)
    if any(each.fails for each in so_far):
        return so_far
    unlearned = _constant(sheet, marked, shares) or _unrelated(sheet) or _unlearned(sheet)
    so_far += unlearned or _worse(sheet)
    # Under a sigmoid or per position, a class that is never marked was not annotated.
    so_far += _contradictions(sheet, marked | by_example) if is_familiar else []
    return so_far + _unchecked(sheet, marked) + _rates(sheet, shares)


def uncorrected(sheet: Sheet) -> list[Finding]:
    """Corrections fail unless they halve the wrong answers, or the squared error."""
    each = sheet.sums
    if sheet.kind == "numbers":
        before, after = each["error before"], each["error after"]
    else:
        before, after = each["wrong before"], each["wrong after"]
    text = (
        f"The corrections were not learned: {ratio(after, before):.0%} of the error remains. Train "
        "for more epochs. If the labels contradict much of the old data, give `update` a `decay`."
    )
    return [Finding(text, True)] if after > before / 2 else []


def _constant_numbers(sheet: Sheet) -> list[Finding]:
    if sheet.examples < ENOUGH or np.any(sheet.scatter("y", "y") > 1e-9 * sheet.sums["yy"]):
        return []
    where = describe(key_of(sheet.name, None))
    return [Finding(f"The labels of {where} are all the same. Check how they were read.", True)]


def _constant(sheet: Sheet, marked: np.ndarray, shares: np.ndarray) -> list[Finding]:
    """More examples of one class are fine, if it is new or the old model takes them for it."""
    if (
        sheet.examples < ENOUGH
        or marked.sum() > (sheet.kind == "one")
        or (sheet.width and marked[sheet.width :].any())
    ):
        return []
    label = int(marked.argmax())
    usual = shares[label] if len(shares) else 1 / len(marked)
    agreed = sheet.sums["said before"][label] / sheet.rows
    is_new = sheet.kind == "one" and len(marked) > 2 and not usual  # Its unit was there, unused.
    if is_new or (marked.any() and lower_bound(agreed, sheet.examples) > (1 + usual) / 2):
        return []
    what = describe(key_of(sheet.name, label)) if marked.any() else "empty"
    text = (
        f"Every label is {what}, so there is nothing to learn but to give that answer. The labels "
        "may be missing and filled with a default: check how they were read."
    )
    return [Finding(text, True)]


def _unrelated(sheet: Sheet) -> list[Finding]:
    """The outputs' correlation with the labels is within noise of 0, and surely below the usual."""
    spread = sheet.scatter("y", "y")
    varies = spread > 1e-9 * sheet.sums["yy"]
    if sheet.examples < ENOUGH or not varies.any():
        return []
    yy, pp, py = (sheet.scatter(*pair)[varies] for pair in ("yy", "pp", "py"))
    skill = ratio(py.sum(), math.sqrt(max(yy.sum() * pp.sum(), 0)))
    free = max(yy.sum() ** 2 / np.sum(yy**2) - 1, 1) if sheet.kind != "numbers" else 1
    # How low a skilled model can read by chance goes by the examples outside the largest class.
    telling = sheet.examples
    if sheet.kind != "numbers":
        counts = sheet.sums["examples"]
        telling = min(telling, 2 * (counts.sum() - counts.max() * (sheet.kind == "one")))
    noise, sample_gap = (2 / math.sqrt(count * free) for count in (sheet.examples, telling))
    if skill > noise or skill + sample_gap > USUAL_SKILL:
        return []
    keys = [key_of(sheet.name, x) for x in np.flatnonzero(varies).tolist()]
    what = describe(key_of(sheet.name, None)) if sheet.kind == "numbers" else listed(keys)
    text = (
        f"Nothing was learned: the answers for {what} match the labels no better than chance. "
        "Check that inputs and labels are in the same order; if they are, train for longer."
    )
    return [Finding(text, True)]


def _unlearned(sheet: Sheet) -> list[Finding]:
    each, new = sheet.sums, slice(sheet.width, None)
    misses = 1 - ratio(each["hits after"][new], each["y"][new])
    counts, pooled = (
        each["examples"][new],
        1 - ratio(each["hits after"][new].sum(), each["y"][new].sum()),
    )
    fails = bool(lower_bound(pooled, counts.sum()) > 1 - LEAST_RECALL)
    missed = (misses > 1 - LEAST_RECALL) & (lower_bound(misses, counts) > 0.5)
    missed = (counts > 0) if fails else missed
    keys = [key_of(sheet.name, sheet.width + x) for x in np.flatnonzero(missed).tolist()]
    text = (
        f"The model hardly ever gives what is new ({listed(keys)}) to its own examples. Train for "
        "longer or at a higher rate, or give it more examples."
    )
    return [Finding(text, fails)] if keys else []


def _unchecked(sheet: Sheet, marked: np.ndarray) -> list[Finding]:
    absent = (marked & (sheet.sums["y"] == 0))[sheet.width :]
    keys = [key_of(sheet.name, sheet.width + x) for x in np.flatnonzero(absent).tolist()]
    text = f"The examples that were judged have none of {listed(keys)}, so that was not checked."
    return [Finding(text)] if keys else []


def _worse(sheet: Sheet) -> list[Finding]:
    scores = {k: x for k, x in sheet.scores().items() if x.before is not None}
    falls = {key: (score.before or 0) - score.after for key, score in scores.items()}
    if sheet.examples < ENOUGH or not falls or np.mean(list(falls.values())) <= changes.LIMIT:
        return []
    lost, won = sheet.sums["right to wrong"], sheet.sums["wrong to right"]
    if sheet.kind != "numbers" and lost - won <= 2 * math.sqrt(lost + won):
        return []
    worst = max(falls, key=lambda key: falls[key] * scores[key].count)
    text = (
        f"The model got worse on the new data: {describe(worst)} fell from "
        f"{scores[worst].before:.0%} to {scores[worst].after:.0%}. Training may have diverged or "
        "overfitted: lower the learning rate or the number of epochs."
    )
    return [Finding(text, True)]


def _contradictions(sheet: Sheet, is_annotated: np.ndarray) -> list[Finding]:
    """Most of a class's sure answers are now called wrong. It fails if the model keeps to them."""
    each = sheet.sums
    share = ratio(each["contradicted"], each["sure"])
    is_hit = is_annotated & (lower_bound(share, each["sure examples"], len(share)) > 0.5)
    if not is_hit.any():
        return []
    keys = [key_of(sheet.name, x) for x in np.flatnonzero(is_hit).tolist()]
    fails = bool(2 * each["persisted"][is_hit].sum() > each["contradicted"][is_hit].sum())
    text = (
        f"On familiar inputs, the labels contradict {share[is_hit].mean():.0%} of the old model's "
        f"sure answers of {listed(keys)}{', and were not learned' if fails else ''}. Check that "
        "the classes are numbered as before. If the truth has changed, give `update` a `decay`."
    )
    return [Finding(text, fails)]


def _rates(sheet: Sheet, shares: np.ndarray) -> list[Finding]:
    """Among the old classes that the data has. An update often lacks some."""
    counts = sheet.sums["y"][: len(shares)]
    present = (counts > 0) & (shares > 0) if len(shares) else np.zeros(0, bool)
    if present.sum() <= (sheet.kind == "one"):
        return []
    total = counts.sum() if sheet.kind == "one" else sheet.rows
    usual = shares / (shares[present].sum() if sheet.kind == "one" else 1)
    rates, seen = counts / total, sheet.examples * total / sheet.rows
    low, high = lower_bound(rates, seen, len(rates)), 1 - lower_bound(1 - rates, seen, len(rates))

    def odds(share: np.ndarray) -> np.ndarray:
        return ratio(share, 1 - share)

    factors = present * np.maximum(ratio(odds(low), odds(usual)), ratio(odds(usual), odds(high)))
    label = int(np.argmax(factors * (1 - usual)))  # Of two classes, the rare one says more.
    if factors[label] <= RATE_FACTOR:
        return []
    text = (
        f"The rate of {describe(key_of(sheet.name, label))} is {rates[label]:.1%} in the new "
        f"labels and was {usual[label]:.1%}. Check how the rows were chosen and labelled."
    )
    return [Finding(text)]
