"""Scoring each class against the labels, before and after an update."""

import collections
import functools
from collections.abc import Collection
from typing import Any

import numpy as np

from keras_conceptor.reviewing import changes
from keras_conceptor.reviewing.changes import key_of, ratio
from keras_conceptor.reviewing.comparing import Name, Pair
from keras_conceptor.reviewing.figures import Score, Side

#: An old answer of this probability or more was sure.
SURE = 0.9
_BINS = 10
# A class has changed if its share moved this far, and by this many standard errors.
_NOTICEABLE, _ERRORS = 0.05, 2.5


class Sheet:
    """Sums over the labelled rows of one output."""

    def __init__(self, pair: Pair) -> None:
        self.name, self.kind, self.width = pair.name, pair.kind, pair.width
        self.by_position, self.sums = pair.by_position, changes.sums()
        self.rows = self.examples = 0
        self.key = functools.partial(key_of, pair.name, classes=pair.class_names)
        #: How often each sure old answer of an example came with each label.
        self.sure_pairs = collections.Counter[tuple[int, int]]()
        # Real numbers are summed about this, so that a large mean does not swallow their variance.
        self._origin = pair.after.mean(axis=0, dtype=np.float64) * (pair.kind == "numbers")

    def add(self, pair: Pair) -> None:
        assert pair.truth is not None
        each, truth = self.sums, pair.truth
        self.rows, self.examples = self.rows + len(truth), self.examples + len(set(pair.example))
        each["y"] += np.sum(truth - self._origin, axis=0)
        if self.kind == "numbers":
            each["squares"] += np.sum((truth - self._origin) ** 2, axis=0)
            each["error before"] += np.sum((pair.before - truth) ** 2)
            each["error after"] += np.sum((pair.after - truth) ** 2)
            return
        was, now = pair.said(pair.before) & bool(self.width), pair.said(pair.after)
        right_before, right_after = ((said == truth).all(axis=1) for said in (was, now))
        each["right to wrong"] += np.sum(right_before & ~right_after)
        each["wrong to right"] += np.sum(~right_before & right_after)
        each["wrong before"] += np.sum(~right_before)
        each["wrong after"] += np.sum(~right_after)
        each["flips"] += np.sum((was != now) & truth, axis=0)
        each["examples"] += changes.count_examples(pair, truth)
        for when, said, chances in (("before", was, pair.before), ("after", now, pair.after)):
            each[f"said {when}"] += said.sum(axis=0)
            each[f"hits {when}"] += np.sum(said & truth, axis=0)
            # Of many labels each one is an answer; otherwise only the class that is given.
            is_answer = said | (self.kind == "many")
            bins = np.minimum(_BINS * chances[is_answer], _BINS - 1).astype(int)
            each[f"gap {when}"] += np.bincount(bins, chances[is_answer] - truth[is_answer], _BINS)
            each[f"answers {when}"] += is_answer.sum()
        # Inputs of a new class had to get some old one, which contradicts nothing.
        is_old = truth[:, : self.width].any(axis=1, keepdims=True) | (self.kind == "many")
        sure = (pair.before >= SURE) & is_old
        if self.kind == "one":
            is_sure = sure.any(axis=1)
            answered = zip(sure[is_sure].argmax(1), truth[is_sure].argmax(1), strict=True)
            self.sure_pairs.update(() if self.by_position else answered)
        each["sure"] += sure.sum(axis=0)
        each["contradicted"] += np.sum(sure & ~truth, axis=0)
        each["persisted"] += np.sum(sure & ~truth & now, axis=0)
        each["sure examples"] += changes.count_examples(pair, sure)

    def scores(self) -> dict[Any, Score]:
        each = self.sums
        if self.kind == "numbers":
            total = np.sum(each["squares"] - each["y"] ** 2 / self.rows)
            before, after = (
                max(1 - float(ratio(each[f"error {when}"], total)), -1.0)
                for when in ("before", "after")
            )
            score = Score(self.examples, before if self.width else None, after)
            return {self.key(None): score}
        before, after = (ratio(each[f"hits {x}"], each["y"]).tolist() for x in ("before", "after"))
        moves = np.abs(np.subtract(after, before))
        noise = np.sqrt(ratio(ratio(each["flips"], each["y"]), each["examples"]))
        has_changed = (moves >= _NOTICEABLE) & (moves > _ERRORS * noise)
        return {
            self.key(label): Score(
                int(each["examples"][label]),
                before[label] if self.width else None,
                after[label],
                label >= self.width,
                label < self.width and bool(has_changed[label]),
            )
            for label in np.flatnonzero(each["y"]).tolist()
        }


class Scorecard:
    """A `Sheet` for each output that has labels, and the loss of each example after the update."""

    def __init__(self) -> None:
        self.sheets: dict[Name, Sheet] = {}
        self.losses: list[float] = []

    def add(self, pairs: list[Pair]) -> None:
        losses: dict[int, float] = collections.defaultdict(float)
        for pair in (each for each in pairs if each.truth is not None and len(each.after)):
            self.sheets.setdefault(pair.name, Sheet(pair)).add(pair)
            for example, loss in enumerate(np.bincount(pair.example, _loss(pair))):
                losses[example] += loss
        self.losses += losses.values()

    def side(self, basis: str, is_estimate: bool = False, without: Collection[Name] = ()) -> Side:
        sheets = [each for each in self.sheets.values() if each.name not in without]
        by_class = {key: score for sheet in sheets for key, score in sheet.scores().items()}
        sheets = [each for each in sheets if each.kind != "numbers"]
        if not sheets:
            return Side(basis, is_estimate, by_class)

        def total(key: str) -> float:
            return float(sum(np.abs(each.sums[key]).sum() for each in sheets))

        before, after = (
            total(f"gap {when}") / max(total(f"answers {when}"), 1) for when in ("before", "after")
        )
        if not sheets[0].width:
            return Side(basis, is_estimate, by_class, calibration=(None, after))
        flips = int(total("right to wrong")), int(total("wrong to right"))
        return Side(basis, is_estimate, by_class, *flips, (before, after))


def unlabelled_side(tally: changes.ChangeCounts, basis: str, is_estimate: bool) -> Side:
    by_class = {}
    for name, each in tally.classes.items():
        has_changed = changes.lower_bound(*changes.harm_by_class(each)) > changes.LIMIT
        for label in np.flatnonzero(each["held"]).tolist():
            count, kept = each["examples"][label], 1 - each["lost"][label] / each["held"][label]
            score = Score(int(count), 1.0, float(kept), False, bool(has_changed[label]))
            by_class[tally.key(name, label)] = score
    for name, each in tally.numbers.items():
        kept = max(1 - float(each["moved"] / each["weight"]), -1.0)
        by_class[key_of(name, None)] = Score(int(each["n"]), 1.0, kept)
    return Side(f"{basis}; the old answers count as right", is_estimate, by_class)


def _loss(pair: Pair) -> np.ndarray:
    assert pair.truth is not None
    if pair.kind == "numbers":
        return np.mean(((pair.after - pair.truth) / pair.spread) ** 2, axis=1)
    # Wrong answers. By a cross-entropy, old data would be given up to make right ones surer.
    return np.any(pair.said(pair.after) != pair.truth, axis=1).astype(np.float64)
