"""Deciding, when training starts, what it is to rehearse."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_conceptor.algebra import mixtures
from keras_conceptor.algebra.mixtures import Examples
from keras_conceptor.memory import guard
from keras_conceptor.observation.batches import Batch
from keras_conceptor.protection import optimizers, structure
from keras_conceptor.protection.state import Protection
from keras_conceptor.replay import answers, catching_up, encoding, features, outputs, solving
from keras_conceptor.replay.bank import Rehearsal
from keras_conceptor.replay.memory import SPREAD, ReplayMemory

# Draws further from real inputs than this (see `ReplayMemory.distance`) would teach the wrong thing.
MAX_DISTANCE = 0.13
# Draws as near as this are as good as the old data, for solving an output layer.
FAITHFUL_DISTANCE = 0.015
# The share of rehearsed rows that are kept examples, if there are look-alikes too.
KEPT_SHARE = 0.25
# What the layers' penalties count beside the whole model's, which guards the same tasks.
LAYERS_SHARE = 0.5
SMALL_UPDATE = 0.1
# Features that are carried along may move: what holding them counts, and the layers' penalties.
FEATURES_SHARE, LAYERS_BESIDE_FEATURES = 0.5, 0.1
# Fewer new inputs than this cannot be told from old ones, nor stand in for them.
_MIN_STAND_INS = 1000
_MAX_ROWS, _MAX_FLOATS = 2**15, 2**24
_UNBALANCED = "The data has new classes or lacks old ones, and they will not be kept in balance: "
_NO_ROOM = (
    "`consolidate` could not describe the old ones at the output layer. That takes a `Dense` with "
    "a bias, and room: give `protect` a larger `total_mb`, or `consolidate` some to `keep`."
)
_TOO_LONG = "on inputs like these, that takes arrays or a dataset of under 256 batches."


@dataclass(frozen=True)
class Course:
    """What is known of the training to come.

    Attributes:
        sample: Some of its data.
        labels: The class of each example in the sample, if there is one softmax.
        targets: The numbers that the sample is to give, if the loss is their squared error.
        rows: The size of the data, or 0 if not all of it could be seen.
        steps: At most this many.
        scale: That of its loss.
        is_watched: Whether callbacks look at the model between epochs.
        is_weighted: Whether it has sample weights, class weights or soft labels.
    """

    sample: Batch
    labels: np.ndarray | None
    targets: np.ndarray | None
    rows: int
    batch_size: int
    steps: float
    scale: float
    is_watched: bool
    is_weighted: bool


def is_small_update(protection: Protection, rows: int) -> bool:
    """Whether the data is a small share of a task. Many such updates add up their harm."""
    return 0 < rows < SMALL_UPDATE * protection.notes.rows


def plan(protection: Protection, course: Course | None) -> list[keras.callbacks.Callback]:
    """Makes the model's rehearsal, if it is to have one. Returns callbacks that belong to it."""
    summary = ReplayMemory.of(protection)
    rehearsal = protection.scratch.pop("rehearsal", None) or Rehearsal(protection)
    methods = [site.method for site in structure.matrices_of(protection.model)]
    gammas = [method.gamma for method in methods if method.weighs_by_loss]
    # The default `gamma` makes the penalty the old loss itself.
    dial = 2 * float(np.median(gammas)) if gammas else float(summary.kept is not None)
    if course is None or not dial:
        return []
    stand_ins = _stand_ins(protection, summary, course)
    is_trusted = bool(summary.components) and summary.distance <= MAX_DISTANCE
    has_draws = is_trusted or stand_ins is not None
    needs = _class_needs(protection, summary, course)
    callbacks: list[keras.callbacks.Callback] = []
    if needs is not None and not has_draws and summary.gaussians is not None and course.rows:
        callbacks = _hold_features(rehearsal, summary, course, dial)
    elif has_draws or summary.kept is not None:
        _hold_outputs(rehearsal, summary, course, dial, has_draws, needs, stand_ins)
        relieves = has_draws and not is_small_update(protection, course.rows)
        for site in structure.sites_of(protection.model) if relieves else ():
            # The whole model's outputs show what the allowance was for.
            site.strength.assign(np.array(site.strength) * LAYERS_SHARE / site.allowance)
        callbacks = _least_squares(protection, course, dial * summary.mass) if relieves else []
        if has_draws and course.labels is not None:
            callbacks = _softmax_regression(protection, summary, course, dial, needs)
    else:
        if needs is not None:
            warnings.warn(_UNBALANCED + (_NO_ROOM if course.rows else _TOO_LONG), stacklevel=2)
        return []
    protection.scratch["rehearsal"] = rehearsal
    return callbacks


def _stand_ins(protection: Protection, summary: ReplayMemory, course: Course) -> Examples | None:
    """The new inputs, if they are for a new head and every old head had inputs like them."""
    heads = {each.head for each in summary.components}
    if not (protection.heads and heads) or int(protection.head_key()) in heads:
        return None
    if any(code["kind"] != "numbers" for code in summary.codes):
        return None
    entries = encoding.entries(protection.model, course.sample.x)
    if not entries or len(entries[0]) < _MIN_STAND_INS or not encoding.fits(summary.codes, entries):
        return None
    examples = encoding.encode(summary.codes, entries)
    tasks = ([x for x in summary.components if x.head == head and x.mass] for head in heads)
    return examples if all(mixtures.describes(x, examples.numbers) for x in tasks if x) else None


def _class_needs(
    protection: Protection, summary: ReplayMemory, course: Course
) -> np.ndarray | None:
    """If the new data has new classes or lacks old ones: the weight with which to rehearse each.

    It makes every old class count as much as a usual class of the new data.
    """
    layer = answers.last_layer(protection)
    if course.labels is None or protection.heads or layer is None or layer.units < 2:
        return None
    old = np.zeros(layer.units)
    for each in (each for each in summary.components if each.label >= 0):
        old[each.label] += each.mass
    if not old.any() and summary.gaussians is not None:
        old[: len(summary.gaussians.counts)] = summary.gaussians.counts
    now = np.bincount(course.labels, minlength=layer.units) / len(course.labels)
    is_new = (now > 0) & (old == 0)
    # A class that is rare, or data that is small, may lack one by chance.
    is_missed = (now < old / (old.sum() or 1) / 4) & (old * len(course.labels) > 8 * old.sum())
    if len(now) > len(old) or not old.any() or not (is_new.any() or is_missed.any()):
        return None
    usual = np.median(now[is_new]) if is_new.any() else now @ now
    level = max(usual, now @ now) * old / old[old > 0].mean()
    return np.maximum(level - now, summary.mass * old / old.sum())


def _hold_outputs(
    rehearsal: Rehearsal,
    summary: ReplayMemory,
    course: Course,
    dial: float,
    has_draws: bool,
    needs: np.ndarray | None,
    stand_ins: Examples | None,
) -> None:
    protection = rehearsal.protection
    rng = structure.sites_of(protection.model)[0].random_generator(3)
    per_step = max(course.batch_size // (4 if needs is None else 2), 8)
    size = sum(math.prod(code["shape"]) for code in summary.codes)
    capacity = _capacity(size, per_step)
    count = min(capacity, per_step * max(math.ceil(min(course.steps, capacity)), 16))
    # Two sizes, so that small updates stay cheap and few need a new trace.
    capacity = 64 * per_step if count <= 64 * per_step < capacity else capacity

    parts = []
    if summary.kept is not None:
        rows = np.resize(
            np.arange(len(summary.kept.marks)), round(count * (KEPT_SHARE if has_draws else 1))
        )
        parts.append((summary.kept.examples[rows], summary.kept.marks[rows, :2].astype(int)))
    if has_draws:
        weights = summary.masses if needs is None else _by_component(summary, needs)
        draws, marks = summary.draw(weights, count - sum(len(x) for x, _ in parts), SPREAD, rng)
        if stand_ins is not None:
            draws = stand_ins[np.resize(rng.permutation(len(stand_ins)), len(draws))]
        parts.append((draws, marks))
    examples, marks = parts[0]
    if summary.kept is not None:
        order = rng.permutation(count)
        examples, marks = (
            Examples.join([x for x, _ in parts])[order],
            np.vstack([x for _, x in parts])[order],
        )
    entries = encoding.decode(protection.model, summary.codes, examples)
    old = answers.find(protection, entries, last=True, centred=True)
    seen = None if needs is None else needs > 0
    if seen is None and has_draws and _teaches_labels(protection, summary, course):
        seen = np.ones(old.scores[0].shape[1], bool)
    if protection.heads:
        targets, fixed, objective = outputs.for_heads(protection, old, marks[:, 0])
    else:
        targets, fixed, objective = outputs.for_shared_head(protection, old, marks[:, 1], seen)
    weight = dial * course.scale * (summary.mass if needs is None else needs.sum())
    rehearsal.fill(entries, targets, per_step, capacity)
    rehearsal.store("fixed", [np.array(weight), *fixed])
    rehearsal.store("mask", [])
    rehearsal.objective, rehearsal.trains_as_fit = objective, needs is not None
    kinds = {(x["family"], x["axis"]) for each in protection.notes.losses.values() for x in each}
    rehearsal.key = (
        "outputs",
        (needs is None, seen is None),
        kinds,
        protection.heads or str(protection.notes.losses),
    )


def _teaches_labels(protection: Protection, summary: ReplayMemory, course: Course) -> bool:
    """Over many small updates the old outputs wear, each a copy of the last. Labels do not."""
    has_labels = course.labels is not None and min(x.label for x in summary.components) >= 0
    is_plain = not (protection.heads or course.is_weighted)
    return has_labels and is_plain and is_small_update(protection, course.rows)


def _by_component(summary: ReplayMemory, needs: np.ndarray) -> np.ndarray:
    labels = np.array([each.label for each in summary.components])
    return summary.masses * needs[labels] / np.bincount(labels, summary.masses)[labels]


def _solvable(protection: Protection, course: Course) -> list[np.ndarray] | None:
    """The sample's entries, if the outputs are those of a last layer that we are free to solve."""
    layer = answers.last_layer(protection)
    if layer is None or protection.heads or course.is_weighted or not course.rows:
        return None
    entries = encoding.entries(protection.model, course.sample.x)
    guards = [guard.guard_of(each) for each in layer.trainable_weights]
    is_free = len(guards) == 2 and all(x and not (x.own or x.own_constraint) for x in guards)
    if entries is None or not is_free:
        return None
    found = answers.find(protection, [each[:64] for each in entries])
    return entries if answers.ends_in_last_layer(protection, found) else None


def _least_squares(
    protection: Protection, course: Course, weight: float
) -> list[keras.callbacks.Callback]:
    layer: Any = answers.last_layer(protection)
    targets = course.targets
    if targets is None or (entries := _solvable(protection, course)) is None:
        return []
    is_linear = layer.activation is keras.activations.linear and layer.units == targets.shape[1]
    if not is_linear or min(len(targets), solving.ROWS) < 4 * layer.kernel.shape[0]:
        return []
    return [solving.LeastSquares(protection, course.is_watched, entries, targets, weight)]


def _softmax_regression(
    protection: Protection,
    summary: ReplayMemory,
    course: Course,
    dial: float,
    needs: np.ndarray | None,
) -> list[keras.callbacks.Callback]:
    assert course.labels is not None
    known = [each.label for each in summary.components]
    has_new = needs is not None and not np.isin(course.labels, known).all()
    is_faithful = summary.distance <= FAITHFUL_DISTANCE and min(known) >= 0
    has_schedule = not optimizers.rate_variables(protection.model)  # It quiets the last steps.
    settles = is_faithful and not (has_schedule or is_small_update(protection, course.rows))
    if not (has_new or settles) or (entries := _solvable(protection, course)) is None:
        return []
    weights = dial * (summary.masses if needs is None else _by_component(summary, needs))
    given = (protection, course.is_watched, entries, course.labels, weights)
    first = [catching_up.CatchUp(*given, steps=course.steps)] if has_new else []
    return [*first, *([catching_up.Settling(*given)] if settles else [])]


def _hold_features(
    rehearsal: Rehearsal, summary: ReplayMemory, course: Course, dial: float
) -> list[keras.callbacks.Callback]:
    protection, old = rehearsal.protection, summary.gaussians
    entries = encoding.entries(protection.model, course.sample.x)
    assert old is not None and entries is not None and course.labels is not None
    layer: Any = answers.last_layer(protection)
    per_step, dim = max(course.batch_size // 4, 8), layer.kernel.shape[0]
    carrier = features.Carrier(protection, summary, entries)
    before = carrier.before[0][:, -dim:]
    capacity = -(-features.ROWS // per_step) * per_step
    capacity = min(capacity, _capacity(sum(each[0].size for each in entries), per_step))
    rows = np.arange(min(capacity, -(-len(before) // per_step) * per_step)) % len(before)
    rehearsal.fill([each[rows] for each in entries], [before[rows]], per_step, capacity)
    weight = np.array(FEATURES_SHARE * dial * course.scale)
    for site in structure.sites_of(protection.model):
        site.strength.assign(np.array(site.strength) * LAYERS_BESIDE_FEATURES)
    rehearsal.store("fixed", [weight, features.metric(old, dim)])
    present = np.bincount(course.labels, minlength=layer.units) > 0
    rehearsal.store("mask", [present.astype(np.float32)])
    rehearsal.objective, rehearsal.trains_as_fit = features.objective, False
    rehearsal.key = "features"
    return [features.Balance(carrier, old, course.labels, course.rows, course.is_watched)]


def _capacity(floats_per_row: int, per_step: int) -> int:
    return max(min(_MAX_ROWS, _MAX_FLOATS // floats_per_row) // per_step, 1) * per_step
