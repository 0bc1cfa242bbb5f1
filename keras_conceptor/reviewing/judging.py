"""`review`: gathers the evidence on an open update, and gives the verdict."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_conceptor.algebra import columns
from keras_conceptor.observation import losses
from keras_conceptor.observation.batches import Batch
from keras_conceptor.observation.sampling import Reservoir
from keras_conceptor.protection.loading import opened
from keras_conceptor.protection.outputs import losses_of, old_widths
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay import encoding
from keras_conceptor.replay.memory import memory_of
from keras_conceptor.reviewing import comparing, estimating, inputs, labels, scoring
from keras_conceptor.reviewing.changes import ChangeCounts, Harm
from keras_conceptor.reviewing.comparing import Name
from keras_conceptor.reviewing.labels import Finding
from keras_conceptor.reviewing.report import Review
from keras_conceptor.reviewing.scoring import Scorecard, Sheet, Side
from keras_conceptor.state.replay_memory import ReplayMemory

# Enough rows for the mean and the spread of each column.
_SAMPLE_ROWS = 1024

#: By output, how often the data has each class.
Counts = dict[Name, np.ndarray]


def review(model: keras.Model, x: Any, y: Any = None, *, old: Any = None) -> Review:
    """Judges what the model has learned since the last `consolidate`. It changes nothing.

    Args:
        model: A protected model that has trained since it was consolidated.
        x: New data that training did not see, in any form that `evaluate` takes.
        y: Its labels, unless `x` carries them.
        old: Old data, if you have any: `(x, y)`, a dataset, or inputs alone. Without it, what was
            kept is estimated.

    Returns:
        A `Review`.

    Example:

    ```python
    model.fit(new_x, new_y)
    verdict = review(model, held_x, held_y)
    if verdict.passed:
        model.consolidate(new_x, new_y)
    else:
        print(verdict)
        rollback(model)
    ```
    """
    protection = consolidated(model, "review")
    if protection.progress.open is None:
        raise RuntimeError(
            "No update is open, so there is nothing to compare. Call `review` after `fit` and "
            "before `consolidate`, or let `update` do all three."
        )
    return judge(protection, comparing.read(model, Batch(x, y)), old_data(old))


def consolidated(model: keras.Model, action: str) -> Protection:
    protection = opened(model)
    if not protection.progress.finished:
        raise RuntimeError(
            f"`{action}` compares with the last `consolidate`, and there was none. Call "
            "`model.consolidate(old_x)` first."
        )
    if protection.is_fitting:
        raise RuntimeError(
            f"`{action}` cannot be called during `fit`. `DriftMonitor` can watch it."
        )
    return protection


def old_data(old: Any, name: str = "old") -> Batch | None:
    if isinstance(old, tuple) and not 1 <= len(old) <= 3:
        raise ValueError(f"`{name}` must be `(x, y)` or a dataset. Received: a tuple of {len(old)}")
    return None if old is None else Batch(*old) if isinstance(old, tuple) else Batch(old)


def judge(
    protection: Protection,
    new: Iterable[Batch],
    old: Batch | None,
    counts: Counts | None = None,
    decay: float = 1.0,
    leeway: float = 0.0,
    not_held_out: str = "",
    corrections: bool = False,
) -> Review:
    """The review of the open task.

    Args:
        protection: That of the model.
        new, old: The data to judge on.
        counts: The classes of all the update's data, of which `new` may be a small part.
        decay: That of the update, for the record.
        leeway: The share of the old answers that the user gives up.
        not_held_out: Why `new` is data that training saw; empty if it is not.
        corrections: Whether the rows were picked for being wrong, so that their labels are odd.
    """
    memory, sample = memory_of(protection), Reservoir(np.random.default_rng(0), _SAMPLE_ROWS)

    def sampled() -> Iterator[Batch]:
        for batch in new:
            sample.add(Batch(batch.x))
            yield batch

    card = score(protection, sampled())
    if not sample.seen:
        raise ValueError("The new data has no examples.")
    oddities, is_familiar = _compare_inputs(protection, memory, sample.sample()[0], card)
    findings = []
    names = list(comparing.names_of(protection.model, losses_of(protection, 0)).values())
    for sheet in card.sheets.values():
        place = names.index(sheet.name) if sheet.name in names else 0
        present = (counts or {}).get(sheet.name, sheet.sums["y"]) > 0
        shares = _old_shares(protection, memory, place, sheet)
        if corrections:
            findings += labels.uncorrected(sheet)
        else:
            findings += labels.findings(sheet, present, shares, is_familiar)
    kept, changed, harms, notes = _kept(protection, memory, old, leeway)
    if not card.sheets:
        notes.append("The new data has no label for each answer, so what was learned is not known.")
    if not_held_out:
        notes.append(f"Nothing was held out, since {not_held_out}. What was learned reads high.")
    if leeway:
        cause = f"decay {decay:g}" if decay < 1 else "`decay='auto'` lifts their limits"
        notes.append(f"Old answers were allowed to give way to the new data ({cause}).")
    reasons, remarks = verdict(harms, findings + oddities)
    basis = f"{sample.seen:,} " + ("training examples" if not_held_out else "held-out examples")
    learned = card.side(basis, bool(not_held_out))
    return Review(protection.model.name, reasons, remarks + notes, kept, learned, changed, decay)


def verdict(harms: list[Harm], findings: list[Finding]) -> tuple[list[str], list[str]]:
    """Reasons and notes. Odd data fails nothing alone, but is the likely cause of what does."""
    failures, odd = ([each.text for each in findings if each.fails is x] for x in (True, False))
    reasons = []
    for harm in harms:
        if harm.to_new_classes:
            advice = (
                "The new classes took them. If those overlap with old ones, join them; otherwise "
                "raise the regularizer's `gamma`, or add some old examples to the data."
            )
        else:
            advice = (
                "Training overwrote them: raise the regularizer's `gamma`, or lower the learning "
                "rate. If the old answers are out of date, give `update` a `decay`."
            )
        first = " First rule out the faults of the data that follow." if findings else ""
        reasons.append(f"{harm.text[0].upper()}{harm.text[1:]}. {advice}{first}")
    return (reasons + failures + odd, []) if reasons or failures else ([], odd)


def score(protection: Protection, data: Iterable[Batch]) -> Scorecard:
    """Of the open task."""
    card, task = Scorecard(), protection.progress.open
    assert task is not None
    for pairs in comparing.on_batches(protection, data, task):
        card.add(pairs)
    return card


def census(protection: Protection, data: Iterable[Batch]) -> tuple[Counts, list[Finding]]:
    """Reads all labels before training: their classes, and what is sure to fail a review."""
    model, known = protection.model, losses_of(protection, 0)
    counts: Counts = {}
    if protection.heads or not known:
        collections.deque(data, 0)  # Reading it shows its faults.
        return counts, []
    names, sample = comparing.names_of(model, known), None
    for batch in data:
        sample = sample or comparing.run(protection, batch[:1].x, 0)
        y = losses.per_output(model, batch.y, sample.outputs)
        for index, name in names.items():
            if known[index].of_classes and y[index] is not None:
                shape = sample.scores(index, known[index]).shape
                truth, is_known = comparing.read_labels(known[index], y[index], shape)
                counts[name] = counts.get(name, 0) + np.count_nonzero(truth[is_known], axis=0)
    findings = []
    for (index, name), width in zip(names.items(), old_widths(protection), strict=True):
        if sample is not None and name in counts:
            shape = sample.scores(index, known[index]).shape
            by_example = known[index].family == "softmax" and len(shape) == 2
            if shape[-1] > width:
                findings += labels.unshifted(name, counts[name] > 0, width, by_example)
    return counts, [each for each in findings if each.fails]


def _kept(
    protection: Protection, memory: ReplayMemory, old: Batch | None, leeway: float
) -> tuple[Side, float, list[Harm], list[str]]:
    """The old side, the share that changed, the harms, and notes."""
    if old is not None:
        tally, card, count = ChangeCounts(), Scorecard(), 0
        for batch in comparing.read(protection.model, old):
            count += len(batch)
            for pairs in comparing.on_batches(protection, [batch], comparing.old_task(protection)):
                tally.add(pairs)
                card.add(pairs)
        if not count:
            raise ValueError("`old` has no examples.")
        basis = f"{count:,} old examples"
        side = card.side(basis) if card.sheets else scoring.unlabelled_side(tally, basis, False)
        return side, tally.share(), tally.harms(leeway), []
    estimate = estimating.estimate(protection, memory)
    if estimate.caveat and memory.kept is not None:
        tally = estimating.on_kept(protection, memory)
        side = scoring.unlabelled_side(tally, "the kept examples, which training replays", True)
        return side, tally.share(), tally.harms(leeway), []
    basis = (
        "samples from the memory" if estimating.can_draw(memory) else "the change of the weights"
    )
    notes = [f"What was kept is not known. {estimate.caveat} Give `old=(x, y)` to measure it."]
    harms = [Harm(f"by an estimate, {x.text}", x.to_new_classes) for x in estimate.harms(leeway)]
    side = scoring.unlabelled_side(estimate.tally, basis, True)
    return side, estimate.changed, harms, notes if estimate.caveat else []


def _compare_inputs(
    protection: Protection, memory: ReplayMemory, sample: Batch, card: Scorecard
) -> tuple[list[Finding], bool]:
    """Inputs that the memory cannot describe are not known to be familiar."""
    entries = encoding.entries(protection.model, sample.x) if estimating.can_draw(memory) else None
    if entries is None or not encoding.fits(memory.codes, entries):
        return [], False
    numbers = columns.filled(encoding.encode(memory.codes, entries).numbers)
    is_novel = any(each.sums["y"][each.width :].any() for each in card.sheets.values())
    return inputs.compare(memory, numbers, bool(protection.state.trunk), is_novel)


def _old_shares(
    protection: Protection, memory: ReplayMemory, place: int, sheet: Sheet
) -> np.ndarray:
    """The rate of each old class, of the output in that place; empty if it is not known."""
    counts = None if protection.heads else getattr(memory, "counts", None)
    if counts and memory.mass > 0:
        shares = np.asarray(counts[place], np.float64) / memory.mass
        is_binary = len(shares) == 1 and sheet.kind == "one"
        return np.append(1 - shares, shares) if is_binary else shares
    head = protection.head_key(protection.progress.open)
    own = [each for each in memory.components if each.head == head and each.label >= 0]
    if place or not own or sheet.kind != "one":
        return np.zeros(0)
    masses = np.bincount([each.label for each in own], [each.mass for each in own], sheet.width)
    return masses / max(masses.sum(), 1e-30)
