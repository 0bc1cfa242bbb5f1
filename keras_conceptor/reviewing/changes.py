"""Counting the old answers that changed, and deciding whether that is harm."""

import collections
import functools
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special
from scipy.spatial import distance

from keras_conceptor.observation.batches import Batch
from keras_conceptor.observation.sampling import Reservoir
from keras_conceptor.reviewing.comparing import Name, Pair

#: Harm begins where the average class loses this share of its answers, or real numbers move by this
#: share of their labels' variance. Two retrainings differ by less, in their sure answers.
LIMIT = 0.1
#: One class alone may lose more, since some class always pays for a neighbour's gain. Real numbers
#: may move by no more of their own variance, however noisy their labels.
CLASS_LIMIT = 0.4
#: Retraining too would give this share of an old class to new classes that resemble it.
TO_NEW_CLASSES = 0.15
#: Two retrainings differ by about this much in a logit, and so in the answers that are near a tie.
RETRAINING_NOISE = 1.0
#: The chance that sampling noise alone passes a limit, for any of the classes.
FALSE_ALARM = 0.025
#: Samples lie nearer to ties than real inputs, and the rows that a model was trained on lie farther
#: from them. So samples are weighted by this power of the ratio of the two, in bins of logits.
CALIBRATION_POWER, _MARGIN_BINS = 0.5, np.array([0.5, 1, 2, 3, 4.5, 6, 8, 11])
#: A neighbour is far if its squared distance passes the best one's by this share of the usual one.
ASTRAY = 0.1
_INDEXED = 1024


def errors_allowed(tests: int = 1) -> float:
    """The standard errors that noise alone seldom passes, in any of that many tests."""
    return statistics.NormalDist().inv_cdf(1 - FALSE_ALARM / tests)


def lower_bound(share: Any, count: Any, tests: int = 1) -> Any:
    """Wilson's bound on a share that was seen in `count` examples, in one of that many tests."""
    count = np.maximum(count, 1e-9)
    noise = errors_allowed(tests) ** 2 / count
    share = np.clip(share - 0.5 / count, 0, 1)  # The correction for continuity.
    margin = np.sqrt(noise * share * (1 - share) + noise**2 / 4)
    return (share + noise / 2 - margin) / (1 + noise)


def key_of(name: Name, label: int | None, classes: Sequence[str] = ()) -> Any:
    """The key of a class in a report: its name if it has one. Real numbers have no label."""
    own = label if label is None or label >= len(classes) else classes[label]
    return own if name is None else (name, own)


def describe(key: Any) -> str:
    name, label = key if isinstance(key, tuple) else (None, key)
    parts = [] if label is None else [f"'{label}'" if isinstance(label, str) else f"class {label}"]
    parts += [] if name is None else [f"task {name}" if isinstance(name, int) else f"'{name}'"]
    return " of ".join(parts) or "the output"


def listed(keys: list[Any], most: int = 3) -> str:
    words = [*map(describe, keys[:most]), *[f"{len(keys) - most:,} more"] * (len(keys) > most)]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def ratio(part: Any, whole: Any) -> Any:
    return part / np.maximum(whole, 1e-30)


def sums() -> collections.defaultdict[str, Any]:
    return collections.defaultdict(float)


def count_examples(pair: Pair, marked: np.ndarray) -> np.ndarray:
    """For each class, the examples that have it. The positions of one are not independent."""
    if not pair.by_position:
        return marked.sum(axis=0)
    starts = np.flatnonzero(np.diff(pair.example, prepend=-1))
    return np.logical_or.reduceat(marked, starts).sum(axis=0)


@dataclass(frozen=True)
class Harm:
    """A loss beyond what retraining would change. `text` says which, the worst class first."""

    text: str
    to_new_classes: bool = False


class ChangeCounts:
    """Old answers and what became of them.

    Each old answer has a worth: 1 or 0 if labels say whether it was right, or else its margin, the
    lead of its probability over the next. Losing an answer that was a toss-up costs nothing.
    """

    def __init__(self, chunks: Iterable[list[Pair]] = ()) -> None:
        self.classes: dict[Name, Any] = collections.defaultdict(sums)
        self.numbers: dict[Name, Any] = collections.defaultdict(sums)
        #: The outputs whose classes are words or pixels, which count as one: see `pool`.
        self.pooled: set[Name] = set()
        self._class_names: dict[Name, Sequence[str]] = {}
        #: For outputs that an index may hold, a sample of their vectors before and after.
        self.vectors: dict[Name, Reservoir] = {}
        # By bin of the old margin: the weight of what changed, and of all.
        self._shares: dict[Any, Any] = collections.defaultdict(float)
        for pairs in chunks:
            self.add(pairs)

    def add(self, pairs: list[Pair]) -> None:
        """The outputs on one chunk. An example has changed if any of its answers has."""
        pairs = [pair for pair in pairs if pair.width and len(pair.after)]
        size = max((pair.example[-1] + 1 for pair in pairs), default=0)
        changed, weight, margins = np.zeros(size, bool), np.zeros(size), np.full(size, np.inf)
        for place, pair in enumerate(pairs):
            self._class_names[pair.name] = pair.class_names
            if pair.kind == "numbers":
                self._add_numbers(pair)
                if pair.is_indexed:
                    sample = Reservoir(np.random.default_rng(0), _INDEXED)
                    self.vectors.setdefault(pair.name, sample).add(Batch([pair.before, pair.after]))
            elif pair.by_position:
                self._shares[place] += _binned(self._add_classes(pair), pair.weight, pair.margins)
            else:
                changed[pair.example] |= self._add_classes(pair)
                weight[pair.example] = pair.weight
                margins[pair.example] = np.minimum(margins[pair.example], pair.margins)
        self._shares[None] += _binned(changed, weight, margins)

    def share(self, margins: Sequence[float] = ()) -> float:
        """Of outputs that cannot be pooled, that of the one which changed most.

        Args:
            margins: Quantiles of those of real inputs, if this is a tally of samples.
        """
        moved, weight = (sum(x[k] for x in self.numbers.values()) for k in ("moved", "weight"))
        shares = [min(math.sqrt(ratio(moved, weight)), 1.0)]
        real = _binned(0, np.ones(len(margins)), margins)[1] / max(len(margins), 1)
        for changed, every in self._shares.values():
            factors = ((real + 0.005) / (ratio(every, every.sum()) + 0.005)) ** (
                CALIBRATION_POWER * bool(margins)
            )
            shares.append(ratio(changed @ factors, every @ factors))
        return float(max(shares))

    def pool(self, names: Iterable[Name], are_words: bool) -> None:
        """Once all is added, for outputs whose classes mean nothing to a reader.

        All words count as one class. The probabilities of pixels count as real numbers.
        """
        self.pooled = set(names).intersection(self.classes)
        for name in self.pooled:
            each = self.classes.pop(name)
            if are_words:
                self.classes[name].update({k: np.sum(x, keepdims=True) for k, x in each.items()})
                self.classes[name]["examples"] = each["examples"].max(keepdims=True)
                continue
            rows, mean = each["rows"], each["chances"] / each["rows"]
            moved = ratio(each["moved"], np.sum(each["chances squared"] / rows - mean**2))
            self.numbers[name].update(moved=moved, weight=rows, n=each["examples"].max() or 1)

    def key(self, name: Name, label: int) -> Any:
        return key_of(name, None if name in self.pooled else label, self._class_names[name])

    def by_class(self) -> dict[Any, float]:
        return {
            self.key(name, label): float(each["lost"][label] / each["held"][label])
            for name, each in self.classes.items()
            for label in np.flatnonzero(each["held"]).tolist()
        }

    def harms(self, leeway: float = 0.0, allow_for_noise: bool = True) -> list[Harm]:
        """What was lost beyond the limits, with `leeway` added to each."""
        harms = []
        for name, each in self.numbers.items():
            moved = each["moved"] / each["weight"]
            spread = math.sqrt(
                max(each["moved squared"] / each["weight"] - moved**2, 0) / each["n"]
            )
            # Noisy labels vary more than the answers do, and so do the answers of two retrainings.
            limit = min(LIMIT * (1 + each["noise"]), CLASS_LIMIT)
            if min(moved - 2 * spread * allow_for_noise, 1) > limit + leeway:
                where = describe(key_of(name, None))
                text = f"the old values of {where} moved by {moved**0.5:.0%} of their spread"
                harms.append(Harm(text))
        return harms + self.harms_to_classes(leeway, allow_for_noise)

    def harms_to_classes(self, leeway: float = 0.0, allow_for_noise: bool = True) -> list[Harm]:
        return [
            harm
            for name, each in self.classes.items()
            for harm in _harms(functools.partial(self.key, name), each, leeway, allow_for_noise)
        ]

    def astray(self) -> dict[Name, float]:
        """The share of new vectors whose nearest old one was far from them, for each index."""
        return {name: _astray(*each.sample()[0].x) for name, each in self.vectors.items()}

    def moved(self) -> dict[Name, float]:
        """For each output of real numbers, its mean squared change over its variance."""
        return {name: float(x["moved"] / x["weight"]) for name, x in self.numbers.items()}

    def _add_numbers(self, pair: Pair) -> None:
        moved = np.mean(((pair.after - pair.before).astype(np.float64) / pair.spread) ** 2, axis=1)
        each = self.numbers[pair.name]
        each["moved"] += moved @ pair.weight
        each["moved squared"] += moved**2 @ pair.weight
        each["noise"] = pair.noise
        each["weight"] += pair.weight.sum()
        each["n"] += len(np.unique(pair.example))

    def _add_classes(self, pair: Pair) -> np.ndarray:
        """Returns which rows changed."""
        old, each = slice(pair.width), self.classes[pair.name]
        before, now = pair.before[:, old], pair.said(pair.after)
        was, is_new, now = pair.said(before), now[:, pair.width :].any(axis=1), now[:, old]
        lost, gained = was & ~now, now & ~was
        if pair.truth is not None:
            worth, worth_of_no = 1.0 * pair.truth[:, old], 1.0 * ~pair.truth[:, old]
            each["harm"] -= np.sum(worth * gained, axis=0)
        elif pair.kind == "many":
            worth = worth_of_no = np.abs(2 * before - 1)
            each["harm"] -= np.sum(worth * was * _usual_change(before, 1 - before), axis=0)
        else:
            second, first = np.hsplit(np.partition(before, -2, axis=1)[:, -2:], 2)
            worth = worth_of_no = first - second
            each["harm"] -= np.sum(worth * was * _usual_change(first, second), axis=0)
        each["rows"] += pair.weight.sum()
        each["chances"] += pair.weight @ before
        each["chances squared"] += pair.weight @ before**2
        each["moved"] += pair.weight @ np.sum((pair.after[:, old] - before) ** 2, axis=1)
        each["held"] += pair.weight @ was
        each["lost"] += pair.weight @ lost
        each["count"] += was.sum(axis=0)
        each["examples"] += count_examples(pair, was)
        each["worth"] += np.sum(worth * was, axis=0)
        each["harm"] += np.sum(worth * lost, axis=0)
        if pair.kind == "many":
            each["raised"] += np.sum(worth_of_no * gained, axis=0)
        else:
            each["to new"] += np.sum((worth * lost)[is_new], axis=0)
        return (lost | gained).any(axis=1)


def _astray(old: np.ndarray, new: np.ndarray) -> float:
    before, after = (distance.cdist(each, old, "sqeuclidean") for each in (old, new))
    usual, rows = before.mean(), np.arange(len(old))
    before[rows, rows] = after[rows, rows] = np.finfo("f").max
    return float(np.mean(before[rows, after.argmin(axis=1)] - before.min(axis=1) > ASTRAY * usual))


def _binned(changed: Any, weight: np.ndarray, margins: Any) -> np.ndarray:
    bins = np.digitize(margins, _MARGIN_BINS)
    return np.array(
        [np.bincount(bins, x, len(_MARGIN_BINS) + 1) for x in (changed * weight, weight)]
    )


def _usual_change(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The chance that a retraining would put answers of these probabilities the other way round."""
    return special.ndtr(np.log((second + 1e-30) / (first + 1e-30)) / RETRAINING_NOISE)


def harm_by_class(each: Any) -> tuple[np.ndarray, np.ndarray]:
    """From the sums of one output: the share of each class's worth that is lost, and its count."""
    worth = each["worth"]
    forgiven = np.minimum(each["to new"], TO_NEW_CLASSES * worth)
    return ratio(each["harm"] - forgiven, worth), each["examples"] * ratio(worth, each["count"])


def _harms(
    key: Callable[[int], Any], each: Any, leeway: float, allow_for_noise: bool
) -> list[Harm]:
    def bound(share: Any, count: Any, tests: int = 1) -> Any:
        return lower_bound(share, count, tests) if allow_for_noise else share

    worth, raised, harms = each["worth"], each["raised"], []
    share, count = harm_by_class(each)
    # Each class counts alike, whatever its size, unless too little of it was seen to tell.
    say = count / (count + 1 / LIMIT)
    mean, total = ratio(say @ share, say.sum()), ratio(say.sum() ** 2, ratio(say**2, count).sum())
    suffering = bound(share, count, len(worth)) > CLASS_LIMIT + leeway
    if bound(mean, total) > LIMIT + leeway:
        suffering |= share >= mean
    if suffering.any():
        labels = [x for x in np.argsort(-share * say).tolist() if suffering[x]]
        keys, lost = list(map(key, labels)), ratio(each["lost"], each["held"])
        text = f"{describe(keys[0])} lost {lost[labels[0]]:.0%} of its old answers"
        text += f" (also hit: {listed(keys[1:])})" if keys[1:] else ""
        harms.append(Harm(text, bool(2 * np.sum(each["to new"]) > each["harm"].sum())))
    # A label that is now given wrongly, more often than it and a usual one were given rightly.
    units = ratio(each["examples"].sum(), each["count"].sum()) or 1.0
    holders = raised + worth + worth.mean()
    flooded = np.flatnonzero(
        bound(ratio(raised, holders), units * holders, len(worth)) > 0.5 + leeway
    )
    if len(flooded):
        keys = list(map(key, flooded.tolist()))
        harms.append(Harm(f"many old inputs that did not have it now get {listed(keys)}"))
    return harms
