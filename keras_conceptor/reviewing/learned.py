"""The new side of a review: was the update's data learned, and do its labels make sense?"""

import dataclasses

import numpy as np

from keras_conceptor.observation import losses
from keras_conceptor.protection.outputs import losses_of
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay.memory import memory_of
from keras_conceptor.reviewing import comparing, labels
from keras_conceptor.reviewing.changes import describe, key_of
from keras_conceptor.reviewing.comparing import Name
from keras_conceptor.reviewing.evidence import Evidence
from keras_conceptor.reviewing.figures import Metric, Side
from keras_conceptor.reviewing.findings import (
    ENOUGH,
    TELLING_ROWS,
    Fall,
    Finding,
    fall_of,
    is_learned,
)
from keras_conceptor.reviewing.scoring import Sheet

#: By output, how often the data has each class.
Counts = dict[Name, np.ndarray]

# Rows are of one class if under `TELLING_ROWS`, and under this share, have another label.
_TELLING_SHARE = 0.05


def side(evidence: Evidence, is_held_out: bool) -> Side:
    basis = "held-out examples" if is_held_out else "training examples"
    metrics = {each.name: each.metric for each in _falls(evidence)}
    by_slice = {name: side(each, is_held_out) for name, each in evidence.slices.items()}
    own = evidence.side(basis, not is_held_out)
    own = (
        own
        if evidence.card.sheets
        else Side(own.basis.split(";")[0], not is_held_out, rows=own.rows)
    )
    by_class = dict(own.by_class)
    for sheet in evidence.sheets:  # A class with no old rows, as a part of a split, is new too.
        untaught = np.flatnonzero(_old_shares(evidence.meter.protection, sheet) == 0).tolist()
        for key in by_class.keys() & set(map(sheet.key, untaught)):
            by_class[key] = dataclasses.replace(by_class[key], is_new=True, has_changed=False)
    return dataclasses.replace(own, by_class=by_class, metrics=metrics, by_slice=by_slice)


def findings_of(
    evidence: Evidence, counts: Counts, not_held_out: str, may_change: bool
) -> list[Finding]:
    """`counts` are of all the update's data. `not_held_out` says why training saw these rows."""
    findings = _against_chance(evidence) if evidence.readings else [_unmeasured(evidence)]
    findings += _worse(evidence, "")
    for name, each in evidence.slices.items():
        findings += _worse(each, f" of '{name}'", len(evidence.slices) + 1)
    for sheet in evidence.sheets:
        findings += labels.findings(sheet, counts.get(sheet.name, sheet.sums["y"]) > 0, may_change)
    if not_held_out:
        advice = "Give `validation_data`, since a model can learn any labels by heart."
        findings.append(Finding(f"Nothing was held out: {not_held_out}. {advice}", "unknown"))
    elif evidence.rows < ENOUGH:
        text = (
            f"{evidence.rows} new rows are too few to tell what was learned. Give {ENOUGH} or more."
        )
        findings.append(Finding(text, "unknown"))
    return findings


def uncorrected(evidence: Evidence) -> list[Finding]:
    """Corrections fail unless they halve the wrong answers, or else the loss."""
    shares = list(map(labels.uncorrected, evidence.sheets))
    if not shares and "loss" not in evidence.readings:
        return [_unmeasured(evidence)]
    if not shares:
        before, after = evidence.readings["loss"]["before"], evidence.readings["loss"]["after"]
        shares = [1 - (before - after) / abs(before) if before else 0]
    text = (
        f"The corrections were not learned: {max(shares):.0%} of the error remains. Train for more "
        "epochs. If the labels contradict much of the old data, give `update` a `decay`."
    )
    return [Finding(text, "fault")] if max(shares) > 0.5 else []


def _unmeasured(evidence: Evidence) -> Finding:
    cause = "Give labels, and a loss in `compile` or `compute_loss`."
    if evidence.metered.error:
        cause = f"The loss or a metric failed on a batch of them ({evidence.metered.error})."
    return Finding(f"What was learned from the new rows is not known. {cause}", "unknown")


def _against_chance(evidence: Evidence) -> list[Finding]:
    """For each output, by its own loss if Keras reports one."""
    findings = []
    for name in evidence.label_rows or [None]:
        loss, telling = evidence.loss_of(name), evidence.telling_rows(name)
        verdict, what = (
            is_learned(loss, telling, evidence.noises.get(name, 0.0)),
            describe(key_of(name, None)),
        )
        text = (
            f"the loss of {what} is {loss['after']:.3g} on the new rows, and "
            f"{loss['after by chance']:.3g} with their labels shuffled"
        )
        if verdict:
            continue
        if telling < min(TELLING_ROWS, _TELLING_SHARE * evidence.rows):
            findings += _of_one_label(evidence, name)
        elif evidence.meter.is_own and np.isclose(loss["after"], loss["after by chance"], 1e-6, 0):
            text = (
                "The model's own loss does not read `y_pred`, so it cannot be set against chance."
            )
            findings.append(Finding(f"What was learned is not known. {text}", "unknown"))
        elif verdict is False and telling >= TELLING_ROWS:
            advice = "Check that inputs and labels are in the same order; if so, train for longer."
            findings.append(Finding(f"Nothing was learned: {text}. {advice}", "fault"))
        else:
            advice = "Hold more out with `validation_split`, or give `validation_data`."
            text = f"{evidence.rows:,} rows cannot show that anything was learned: {text}. {advice}"
            findings.append(Finding(text, "unknown"))
    return list(dict.fromkeys(findings))


def _of_one_label(evidence: Evidence, name: Name) -> list[Finding]:
    protection = evidence.meter.protection
    if sheet := next((each for each in evidence.sheets if each.name == name), None):
        return labels.of_one_class(sheet, _old_shares(protection, sheet))
    text = f"The labels of {describe(key_of(name, None))} are nearly all the same."
    # To a loss of the user's own they may be rightly so, as those of empty scenes are.
    if losses.has_stock_loss(protection.model) and evidence.rows >= ENOUGH:
        return [Finding(f"{text} Check how they were read.", "fault")]
    return [Finding(f"{text} Add rows with other labels to show what was learned.", "doubt")]


def _falls(evidence: Evidence) -> list[Fall]:
    falls = [fall_of(name, each) for name, each in evidence.readings.items()]
    protection = evidence.meter.protection
    if protection.heads and protection.progress.open == protection.progress.finished:
        return [Fall(each.name, Metric(None, each.metric.after)) for each in falls]
    if falls and evidence.readings["loss"].difference("after", "before")[0] < 0:
        # Training has done as it was asked, and may trade one metric for another to do so.
        free = (dataclasses.replace(x.metric, limit=None, is_past_limit=False) for x in falls)
        return [Fall(each.name, metric) for each, metric in zip(falls, free, strict=True)]
    return falls


def _worse(evidence: Evidence, where: str, tests: int = 1) -> list[Finding]:
    falls = [each for each in _falls(evidence) if each.size > 1 and evidence.rows >= ENOUGH]
    if not falls:
        return []
    worst = max(falls, key=lambda each: (each.is_sure(tests), each.name == "loss", each.size))
    text = f"On the new rows{where}, {worst}."
    if worst.is_sure(tests):
        advice = "Training may have diverged or overfitted: lower the learning rate or the epochs."
        return [Finding(f"{text} {advice}", "fault")]
    advice = f"{evidence.rows:,} rows cannot tell that from noise: give more as `validation_data`."
    return [Finding(f"{text} {advice}", "note" if where or worst.name != "loss" else "unknown")]


def _old_shares(protection: Protection, sheet: Sheet) -> np.ndarray:
    """The rate of each old class of that output; empty if it is not known."""
    memory = memory_of(protection)
    if protection.heads or not (memory.counts and memory.mass > 0):
        return np.zeros(0)
    names = list(comparing.names_of(protection.model, losses_of(protection, 0)).values())
    shares = np.asarray(memory.counts[names.index(sheet.name)], np.float64) / memory.mass
    return np.append(1 - shares, shares) if len(shares) == 1 and sheet.kind == "one" else shares
