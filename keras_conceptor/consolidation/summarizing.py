"""Adding a task to the summary that stands in for the old data."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np

from keras_conceptor import backend
from keras_conceptor.algebra import mixtures
from keras_conceptor.algebra.discriminant import Gaussians
from keras_conceptor.algebra.mixtures import Examples
from keras_conceptor.observation import batches, curvature, forward, losses
from keras_conceptor.observation.batches import Batch
from keras_conceptor.observation.losses import OutputLoss
from keras_conceptor.observation.observer import Observer
from keras_conceptor.protection import structure
from keras_conceptor.protection.state import Protection
from keras_conceptor.replay import answers, encoding, features
from keras_conceptor.replay.memory import SHARE_OF_BUDGET, Kept, ReplayMemory, total_bytes

_COMPONENTS_PER_CLASS, _COMPONENTS_WITH_NO_CLASSES = 8, 64
_MAX_OUTPUTS, _QUANTILES, _TRIAL_DRAWS = 2**14, 64, 1024
# Enough of a task to describe it: this many examples of each class, and at least of ten classes.
_ROWS_PER_CLASS = 1500


@dataclasses.dataclass
class Task:
    """A sample of a task's data, and how the task counts."""

    sample: Batch
    rows: float
    weight: float
    decay: float


def add_task(observer: Observer, task: Task, keep: int, rng: np.random.Generator) -> None:
    protection, model = observer.protection, observer.model
    summary, head = ReplayMemory.of(protection), int(protection.head_key())
    old_share = task.decay * summary.mass / (task.decay * summary.mass + task.weight)
    summary.mass = task.decay * summary.mass + task.weight
    summary.components = [
        dataclasses.replace(x, mass=task.decay * x.mass) for x in summary.components
    ]
    _note_margins(summary, observer, task.sample, old_share)
    is_wanted = keep or summary.kept or any(site.method.weighs_by_loss for site in observer.sites)
    is_possible = is_wanted and _can_rehearse(observer)
    width = max(x.shape[-1] for x in batches.arrays(observer.outputs))
    sample = task.sample[: _ROWS_PER_CLASS * max(width, 10)]
    entries = encoding.entries(model, sample.x) if is_possible else None
    if entries is not None and not summary.codes:
        summary.codes = encoding.choose(model, entries)
    if entries is None or not encoding.fits(summary.codes, entries):
        if keep:
            raise ValueError(
                f"Model '{model.name}' cannot rehearse, so `keep` must be 0. That takes one "
                "process, inputs of one shape, at most one TaskHeads as the last layer, no state "
                f"between batches, and at most {_MAX_OUTPUTS:,} outputs for each example."
            )
        protection.summary = summary.get_state()
        return

    for code, array in zip(summary.codes, entries, strict=True):  # Texts may have grown longer.
        if code["kind"] in ("tokens", "follower"):
            code["shape"] = max(code["shape"], list(array.shape[1:]))
    examples, found = encoding.encode(summary.codes, entries), answers.find(protection, entries)
    loss, scores = answers.of_head(protection, found, head)[0]
    labels = _labels(loss, scores, losses.per_output(model, sample.y, observer.outputs)[0])
    if keep:
        summary.kept = _chosen(summary.kept, examples, labels, head, task.weight, keep)
    if any(site.method.weighs_by_loss for site in observer.sites):
        room = SHARE_OF_BUDGET * total_bytes(protection)
        summary.gaussians = _classes(protection, summary, entries, found, labels, task, room / 2)
        room -= (
            0
            if summary.gaussians is None
            else sum(x.nbytes // 2 for x in vars(summary.gaussians).values())
        )
        trial = _describe(summary, examples, labels, head, task.weight, room)
        if trial is not None:
            seen_as = scores if found.features is None else found.features
            distance = _distance(protection, trial, seen_as, labels, rng)
            summary.distance = old_share * summary.distance + (1 - old_share) * distance
    protection.summary = summary.get_state()


def _can_rehearse(observer: Observer) -> bool:
    model, heads = observer.model, observer.protection.heads
    outputs = batches.arrays(observer.outputs)
    if heads and not (
        len(heads) == len(outputs) == 1 and outputs[0].shape[-1] == heads[0].widths()[0]
    ):
        return False
    has_state = any(getattr(x, "stateful", False) for x in structure.layers_of(model, keras.Layer))
    has_fixed_batch = structure.has_graph(model) and model.inputs[0].shape[0]
    is_small = sum(math.prod(each.shape[1:]) for each in outputs) <= _MAX_OUTPUTS
    is_alone = len(backend.gather_from_processes(np.zeros(1))) == 1
    has_loss = any(loss.family != "none" for loss in observer.losses)
    return (
        is_small and is_alone and has_loss and not (has_state or has_fixed_batch or observer.ridges)
    )


def _note_margins(
    summary: ReplayMemory, observer: Observer, sample: Batch, old_share: float
) -> None:
    model = observer.model
    sample = forward.first_rows(model, sample, 4 * min(forward.batch_size(model), 256))
    found = forward.answers(observer.protection, sample.x)
    for index, loss in enumerate(observer.losses):
        if loss.of_classes:
            scores = found.unpadded(index, loss, sample)
            levels = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
            new = np.quantile(answers.margins(loss, scores), levels)
            share = old_share if summary.margins else 0.0
            weights = np.repeat([share, 1 - share], _QUANTILES)
            both = np.concatenate([summary.margins or new, new])
            summary.margins = np.quantile(
                both, levels, weights=weights, method="inverted_cdf"
            ).tolist()
            noise = np.random.default_rng(0).standard_normal(scores[:64].shape, np.float32)
            softness = float(curvature.rise(loss, scores[:64], scores[:64] + noise).mean())
            summary.softness = share * summary.softness + (1 - share) * softness
            return


def _labels(loss: OutputLoss, scores: np.ndarray, y: Any) -> np.ndarray:
    """One class for each example, the given one or else the predicted; -1 if there are none."""
    width = scores.shape[-1]
    if scores.ndim != 2 or not (
        loss.family == "softmax" or (loss.family == "sigmoid" and width == 1)
    ):
        return np.full(len(scores), -1)
    predicted = answers.decisions(loss, scores).ravel()
    if y is None or y.dtype.kind not in "biuf" or y.size not in (len(scores), scores.size):
        return predicted
    given = y.ravel() if y.size == len(scores) else y.argmax(axis=-1)
    return np.where(np.isin(given, np.arange(max(width, 2))), given, predicted).astype(np.int64)


def _chosen(
    kept: Kept | None, examples: Examples, labels: np.ndarray, head: int, weight: float, keep: int
) -> Kept:
    """Each task gets places by its weight, and shares them equally among its classes."""
    order = np.argsort(labels, kind="stable")
    rank = np.empty(len(labels))
    rank[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    priority = (rank + 0.5) * len(np.unique(labels)) / weight
    marks = np.stack([np.full(len(labels), head), labels, priority], axis=1)
    if kept is not None:
        examples, marks = Examples.join([kept.examples, examples]), np.vstack([kept.marks, marks])
    best = np.argsort(marks[:, 2], kind="stable")[:keep]
    return Kept(examples[best], marks[best])


def _classes(
    protection: Protection,
    summary: ReplayMemory,
    entries: list[np.ndarray],
    found: answers.Answers,
    labels: np.ndarray,
    task: Task,
    room: float,
) -> Gaussians | None:
    """If one softmax layer gives the outputs: its classes, the old ones moved as their features."""
    layer: Any = answers.last_layer(protection)
    old = summary.gaussians
    if labels[0] < 0 or not answers.ends_in_last_layer(protection, found) or layer.units < 2:
        return None
    dim = found.context.shape[1]
    if 4 * dim * (dim + layer.units) > room:
        return None
    new = Gaussians.of(found.context, labels, layer.units, task.rows)
    if old is None or old.means.shape[1] != dim:
        return None if protection.progress.finished else new
    faded = dataclasses.replace(old, counts=task.decay * old.counts)
    return features.Carrier(protection, summary, entries).carry(faded)[0].plus(new)


def _describe(
    summary: ReplayMemory,
    examples: Examples,
    labels: np.ndarray,
    head: int,
    weight: float,
    room: float,
) -> tuple[ReplayMemory, np.ndarray] | None:
    """Adds components. Returns a summary of those alone, and the component of each example."""
    classes, width = np.unique(labels), examples.numbers.shape[1]
    most = (
        _COMPONENTS_PER_CLASS if len(classes) > 2 else _COMPONENTS_WITH_NO_CLASSES // len(classes)
    )
    most = min(most, int(room / len(classes) / (8 * width + 1)))
    new: list[mixtures.Component] = []
    source = np.full(len(labels), -1)
    for label in classes if most else ():
        rows = np.flatnonzero(labels == label)
        mass = weight * len(rows) / len(labels)
        for component, members in mixtures.describe(examples[rows], most, head, int(label), mass):
            source[rows[members]] = len(new)
            new.append(component)
    bounds = np.stack([examples.numbers.min(axis=0), examples.numbers.max(axis=0)])
    if summary.bounds is not None:
        bounds = np.stack(
            [np.minimum(bounds, summary.bounds)[0], np.maximum(bounds, summary.bounds)[1]]
        )
    summary.bounds = bounds
    summary.components = mixtures.shrink([*summary.components, *new], room - bounds.nbytes)
    return (
        (ReplayMemory(summary.codes, new, bounds), source) if new and summary.components else None
    )


def _distance(
    protection: Protection,
    trial: tuple[ReplayMemory, np.ndarray],
    seen_as: np.ndarray,
    labels: np.ndarray,
    rng: np.random.Generator,
) -> float:
    """From the features of draws to those of real examples, over that between the groups."""
    summary, source = trial
    count = int(np.clip(32 * len(np.unique(labels)), _TRIAL_DRAWS, 8 * _TRIAL_DRAWS))
    examples, drawn = mixtures.draw(summary.components, summary.masses, count, 1.0, rng)
    assert summary.bounds is not None
    np.clip(examples.numbers, *summary.bounds, out=examples.numbers)
    found = answers.find(protection, encoding.decode(protection.model, summary.codes, examples))
    fake = found.scores[0] if found.features is None else found.features
    groups = np.array([each.label for each in summary.components])
    groups = (
        np.unique(groups, return_inverse=True)[1]
        if len(set(groups)) > 1
        else np.arange(len(groups))
    )

    def flat(rows: np.ndarray) -> np.ndarray:
        return rows.reshape(len(rows), -1, rows.shape[-1]).mean(axis=1)[:, :1024]

    real = Gaussians.of(
        flat(seen_as)[source >= 0], groups[source[source >= 0]], groups.max() + 1, 1.0
    )
    other, whitening = (
        Gaussians.of(flat(fake), groups[drawn], groups.max() + 1, 1.0),
        real.whitening(),
    )
    apart = np.sum(((real.means - other.means) @ whitening) ** 2, axis=1) @ other.counts
    between = (
        np.sum(((real.means - real.counts @ real.means) @ whitening) ** 2, axis=1) @ other.counts
    )
    return float(apart / between) if between > 0 else 0.0
