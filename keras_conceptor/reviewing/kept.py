"""The old side of a review: was what the model knew kept?"""

import dataclasses

from keras_conceptor.observation import losses
from keras_conceptor.observation.trunk import Trunk
from keras_conceptor.protection.outputs import losses_of
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay.detectors import Detector
from keras_conceptor.replay.memory import memory_of
from keras_conceptor.reviewing import changes, estimating, scoring
from keras_conceptor.reviewing.changes import ChangeCounts, Harm
from keras_conceptor.reviewing.evidence import Evidence
from keras_conceptor.reviewing.figures import Side
from keras_conceptor.reviewing.findings import (
    ENOUGH,
    TELLING_ROWS,
    Finding,
    allowed_change,
    fall_of,
)

#: An index can stay while no more than this share of old queries goes astray in it.
INDEX_LIMIT = 0.05
_GIVE_OLD = "Give some old rows with their labels as `old=(x, y)` to measure it."


def measured(
    evidence: Evidence, new: Evidence, leeway: float, name: object = None, tests: int = 1
) -> tuple[Side, list[Finding]]:
    """On real old rows: all of them, or those of the slice that is named, one of `tests`."""
    falls = [fall_of(key, each, leeway) for key, each in evidence.readings.items()]
    falls_by_size = sorted(falls, key=lambda each: -each.size)
    is_judged, where = any(x.metric.limit is not None for x in falls), _where(name, tests)
    tally = evidence.changes
    harms = [Harm(str(each)) for each in falls_by_size if each.is_sure(tests)][:1]
    # Real numbers that moved far are excused only by labels under which nothing got surely worse.
    is_excused = is_judged and not any(each.size > 2 * each.error for each in falls)
    harms += tally.harms_to_classes(leeway) if is_excused else tally.harms(leeway)
    findings = _faults(harms, f"On the old rows{where}, ") if evidence.rows >= ENOUGH else []
    # The rows must at least rule out twice the limit.
    open_falls = [x for x in falls_by_size if x.size > 1 or x.size + 2 * x.error > 2]
    doubt = f"{evidence.rows:,} old rows{where} are too few to tell whether they were kept"
    if evidence.rows < ENOUGH or open_falls and not harms:
        text = f"{doubt}{f': {open_falls[0]}' if open_falls else ''}. Give more as `old=`."
        is_told = not where or evidence.rows < ENOUGH or open_falls[0].size > 1
        findings += [Finding(text, "note" if where else "unknown")] * is_told
    elif not (is_judged or where):
        findings += _unjudged(evidence) + _unsure_of_cost(tally, new, leeway)
    index_can_stay, of_index = _of_index(evidence.meter.protection, tally, leeway)
    findings += [] if where else of_index
    by_slice, of_slices = {}, {}
    for key, each in evidence.slices.items():
        by_slice[key], of_slices[key] = measured(each, new, leeway, key, len(evidence.slices) + 1)
    hit = [f"'{key}'" for key, own in of_slices.items() if any(x.kind == "fault" for x in own)]
    if not harms:
        findings += [each for own in of_slices.values() for each in own]
    elif hit:
        findings.append(Finding(f"These slices are past their limits: {', '.join(hit)}.", "clue"))
    metrics = {each.name: each.metric for each in falls}
    side = dataclasses.replace(
        evidence.side("old examples"),
        metrics=metrics,
        by_slice=by_slice,
        index_can_stay=index_can_stay,
    )
    return side, findings


def estimated(
    protection: Protection, new: Evidence, leeway: float
) -> tuple[Side, float, list[Finding]]:
    """With no old rows. The number is the share of old answers that changed."""
    memory = memory_of(protection)
    estimate = estimating.estimate(protection, memory)
    basis = (
        "samples from the memory" if estimating.can_draw(memory) else "the change of the weights"
    )
    if estimate.caveat and memory.kept is not None:
        tally, basis = estimating.on_kept(protection, memory), "the kept examples"
        caveat = "Training replays the kept examples, so they flatter it."
        estimate = estimating.Estimate(tally, tally.share(), caveat)
    estimate.tally.pool(new.unnamed, bool(new.meter.words))
    findings = _faults(estimate.harms(leeway), "By an estimate, ")
    if estimate.caveat:
        text = f"What was kept is not known. {estimate.caveat} {_GIVE_OLD}"
        findings.append(Finding(text, "unknown"))
    else:
        findings += _unsure_of_cost(estimate.tally, new, leeway)
    index_can_stay, of_index = _of_index(protection, estimate.tally, leeway)
    side = scoring.unlabelled_side(estimate.tally, basis, True)
    return (
        dataclasses.replace(side, index_can_stay=index_can_stay),
        estimate.changed,
        findings + of_index,
    )


def _of_index(
    protection: Protection, tally: ChangeCounts, leeway: float
) -> tuple[bool | None, list[Finding]]:
    """An index that must be rebuilt is a fault only if the user has named its layer as stable."""
    findings, shares = [], tally.astray()
    if Trunk.of(protection) and (tally.classes or tally.numbers):  # Samples skip frozen layers.
        shares = {**dict.fromkeys(protection.state.stable, 0.0), **shares}
    for name, share in shares.items():
        source = changes.describe(changes.key_of(name, None))
        advice = "can stay" if share <= INDEX_LIMIT else "must be rebuilt"
        text = (
            f"An index of old vectors from {source} {advice}: "
            f"{share:.1%} of old queries would find a clearly different neighbour in it."
        )
        is_fault = name in protection.state.stable and share > INDEX_LIMIT + leeway
        text += " Give `update` a higher `gamma`, or lower the learning rate." * is_fault
        findings.append(Finding(text, "fault" if is_fault else "note"))
    return max(shares.values()) <= INDEX_LIMIT if shares else None, findings


def _where(name: object, tests: int) -> str:
    return f" of '{name}'" if tests > 1 else ""


def _faults(harms: list[Harm], start: str) -> list[Finding]:
    if any(each.to_new_classes for each in harms):
        advice = (
            "The new classes took them. If those overlap with old ones, join them; otherwise give "
            "`update` a higher `gamma`, or add some old examples to the data."
        )
    else:
        advice = (
            "Give `update` a higher `gamma`, or lower the learning rate. If the old answers are "
            "out of date, give it a `decay`."
        )
    text = f"{start}{'; '.join(each.text for each in harms)}. {advice}"
    return [Finding(text, "fault")] if harms else []


def _unjudged(old: Evidence) -> list[Finding]:
    """Why no metric has a limit, if the rows have labels that should have given one."""
    if old.metered.error:
        text = f"The loss failed on the old rows ({old.metered.error}), so answers were compared."
        return [Finding(text, "note")]
    if old.readings and any(old.telling_rows(name) >= TELLING_ROWS for name in old.label_rows):
        text = (
            "What was kept is not known: the model did no better than chance on `old` even before. "
            "Check its labels, and with several heads that it is of the selected task."
        )
        return [Finding(text, "unknown")]
    return []


def _unsure_of_cost(tally: ChangeCounts, new: Evidence, leeway: float) -> list[Finding]:
    """A loss of the user's own may hang on small changes of real numbers.

    The new rows show what a change is worth to it. It is taken to be worth as much on old ones.
    """
    is_detector = Detector.of(losses_of(new.meter.protection, 0))  # Its objects are compared.
    if losses.has_stock_loss(new.meter.model) or is_detector or not new.readings:
        return []
    findings, on_new = [], new.changes.moved()
    for name, moved in tally.moved().items():
        if name in tally.vectors:  # The index tells what its change is worth.
            continue
        loss = new.loss_of(name)
        gain = abs(loss.difference("after", "before")[0])
        if gain * moved > on_new.get(name, 0) * allowed_change(True, loss["after"], gain, leeway):
            where = changes.describe(changes.key_of(name, None))
            text = f"The old values of {where} have moved by enough to matter to this loss."
            findings.append(Finding(f"What was kept is not known. {text} {_GIVE_OLD}", "unknown"))
    return findings
