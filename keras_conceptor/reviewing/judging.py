"""`review`: gathers the evidence on an open update, and gives the verdict."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from keras_conceptor.algebra import columns
from keras_conceptor.observation import batches, losses
from keras_conceptor.observation.batches import Batch
from keras_conceptor.observation.sampling import Reservoir
from keras_conceptor.protection.loading import opened
from keras_conceptor.protection.outputs import losses_of, old_widths
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay import encoding
from keras_conceptor.replay.memory import memory_of
from keras_conceptor.reviewing import comparing, estimating, inputs, kept, labels, learned
from keras_conceptor.reviewing.changes import key_of
from keras_conceptor.reviewing.evidence import Evidence, Slices, slice_names
from keras_conceptor.reviewing.findings import Finding
from keras_conceptor.reviewing.measuring import Meter
from keras_conceptor.reviewing.report import Review
from keras_conceptor.reviewing.scoring import Scorecard

# Enough rows for the mean and the spread of each column.
_SAMPLE_ROWS = 1024


@dataclasses.dataclass(frozen=True)
class LabelCounts:
    """All of an update's data, as read before training: its classes, and what is sure to fail."""

    rows: int = 0
    classes: learned.Counts = dataclasses.field(default_factory=dict)
    faults: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Circumstances:
    """What `update` knows that the rows to judge on do not show.

    Attributes:
        decay: That of the update, for the record.
        leeway: The share of the old answers that the user gives up.
        not_held_out: Why the new rows are some that training saw; empty if they are not.
        corrections: Whether the rows were picked for being wrong, so that their labels are odd.
        class_weight: That of training, which is a part of the loss that the user asked for.
    """

    counts: LabelCounts = LabelCounts()
    decay: float = 1.0
    leeway: float = 0.0
    not_held_out: str = ""
    corrections: bool = False
    class_weight: Mapping[int, float] | None = None

    def weighted(self, data: Iterable[Batch]) -> Iterator[Batch]:
        for batch in data:
            if self.class_weight is None or batch.y is None or batch.weights is not None:
                yield batch
            else:
                yield from batches.weighted([batch], self.class_weight)


def review(
    model: keras.Model, x: Any, y: Any = None, *, old: Any = None, slices: Slices | None = None
) -> Review:
    """Judges what the model has learned since the last `consolidate`. It changes nothing.

    Args:
        model: A protected model that has trained since it was consolidated.
        x: New data that training did not see, in any form that `evaluate` takes.
        y: Its labels, unless `x` carries them.
        old: Old data, if you have any: `(x, y)`, a dataset, or inputs alone. Without it, what was
            kept is estimated.
        slices: A function from a batch of inputs, in NumPy, to a name for each row. The rows of
            each name are then judged on their own too.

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
    return judge(protection, comparing.read(model, Batch(x, y)), old_data(old), slices)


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
    slices: Slices | None = None,
    known: Circumstances | None = None,
) -> Review:
    """The review of the open task."""
    known, model, task = known or Circumstances(), protection.model, protection.progress.open
    meter, sample = Meter(protection), Reservoir(np.random.default_rng(0), _SAMPLE_ROWS)

    def sampled() -> Iterator[Batch]:
        for batch in known.weighted(new):
            sample.add(Batch(batch.x))
            yield batch

    assert task is not None
    if not (evidence := Evidence.of(meter, sampled(), task, slices)).rows:
        raise ValueError("The new data has no examples.")
    if old is None:
        side, changed, findings = kept.estimated(protection, evidence, known.leeway)
        if slices is not None:
            findings.append(Finding("Only with `old=` is the old side judged by slice.", "note"))
    else:
        rows, task = known.weighted(comparing.read(model, old)), comparing.old_task(protection)
        if not (of_old := Evidence.of(meter, rows, task, slices, evidence.unnamed)).rows:
            raise ValueError("`old` has no examples.")
        side, findings = kept.measured(of_old, evidence, known.leeway)
        changed = of_old.changes.share()
    if known.leeway >= 1:  # Nothing is asked of the old side.
        findings = []
    if known.leeway:
        cause = f"decay {known.decay:g}" if known.decay < 1 else "`decay='auto'` lifts their limits"
        text = f"Old answers were allowed to give way to the new data ({cause})."
        findings.append(Finding(text, "note"))
    if known.corrections:
        findings += learned.uncorrected(evidence)
    else:
        findings += learned.findings_of(
            evidence, known.counts.classes, known.not_held_out, known.leeway > 0
        )
    findings += _compare_inputs(protection, sample.sample()[0], evidence)
    faults, clues, doubts, unknowns, notes = (
        [each.text for each in findings if each.kind == kind]
        for kind in ("fault", "clue", "doubt", "unknown", "note")
    )
    sides = (side, learned.side(evidence, not known.not_held_out))
    reasons, unknowns = (faults + doubts + clues, unknowns) if faults else ([], unknowns + doubts)
    size = known.counts.rows or None
    return Review(model.name, reasons, notes, *sides, changed, known.decay, unknowns, size)


def score(protection: Protection, data: Iterable[Batch]) -> Scorecard:
    """Of the open task."""
    card, task = Scorecard(), protection.progress.open
    assert task is not None
    for compared in comparing.on_batches(protection, data, task):
        card.add(compared.pairs)
    return card


def census(
    protection: Protection, data: Iterable[Batch], slices: Slices | None = None
) -> LabelCounts:
    """Reads all labels before training, and raises for any fault in them or in `slices`."""
    model, known = protection.model, [] if protection.heads else losses_of(protection, 0)
    names = comparing.names_of(model, known)
    outputs = list(zip(names.items(), old_widths(protection) if known else [], strict=True))
    counts: learned.Counts = {}
    rows, sample, slices_seen = 0, None, set[Any]()
    for batch in data:
        rows += len(batch)
        if slices is not None:
            slices_seen.update(slice_names(slices, batch, slices_seen))
        for (index, name), width in (each for each in outputs if known[each[0][0]].of_classes):
            sample = sample or comparing.run(protection, batch[:1].x, 0)
            loss, shape = known[index], sample.scores(index, known[index]).shape
            y = losses.per_output(model, batch.y, sample.outputs)[index]
            read = comparing.labels_of(model, loss, comparing.widened(y, loss, width, shape), shape)
            if read is not None:
                truth, is_known = comparing.truth_of(loss, read)
                counts[name] = counts.get(name, 0) + np.count_nonzero(truth[is_known], axis=0)
    findings = []
    for (index, name), width in outputs:
        if sample is not None and name in counts:
            shape = sample.scores(index, known[index]).shape
            by_example = known[index].family == "softmax" and len(shape) == 2
            if shape[-1] > (width or shape[-1]):
                key = functools.partial(
                    key_of, name, classes=comparing.classes_of(protection, index)
                )
                findings += labels.unshifted(key, counts[name] > 0, width, by_example)
    return LabelCounts(rows, counts, [each.text for each in findings if each.kind == "fault"])


def _compare_inputs(protection: Protection, sample: Batch, evidence: Evidence) -> list[Finding]:
    memory = memory_of(protection)
    entries = encoding.entries(protection.model, sample.x) if estimating.can_draw(memory) else None
    if entries is None or not encoding.fits(memory.codes, entries):
        return []
    numbers = columns.filled(encoding.encode(memory.codes, entries).numbers)
    is_novel = any(each.sums["y"][each.width :].any() for each in evidence.card.sheets.values())
    is_novel |= any("first_class" in each for each in protection.state.unsettled)  # A detector's.
    return inputs.compare(memory, numbers, bool(protection.state.trunk), is_novel)
