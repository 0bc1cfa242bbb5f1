"""Adding a task to the memory that stands in for the old data."""

import dataclasses
import math
import warnings
from typing import Any

import keras
import numpy as np

from keras_conceptor.algebra import columns, features, mixtures
from keras_conceptor.algebra.features import FeatureMixture, Transport
from keras_conceptor.algebra.mixtures import MIN_ROWS, Examples
from keras_conceptor.consolidation import objects
from keras_conceptor.consolidation.census import Census
from keras_conceptor.layers import RidgeHead
from keras_conceptor.observation import batches, curvature, forward, heads
from keras_conceptor.observation.batches import Batch
from keras_conceptor.observation.labels import Labels
from keras_conceptor.observation.observer import Observer
from keras_conceptor.observation.trunk import Trunk
from keras_conceptor.protection import structure
from keras_conceptor.protection.outputs import last_layers, live, losses_of
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay import answers, encoding, samples, tally
from keras_conceptor.replay.memory import memory_of, total_bytes
from keras_conceptor.state.output_loss import OutputLoss
from keras_conceptor.state.replay_memory import SHARE_OF_BUDGET, Exemplars, ReplayMemory

#: Models with more classes than this, or more outputs for each example, have no replay.
MAX_CLASSES, MAX_OUTPUTS = 2**14, 2**22
# The most components for each class, and for all together if there are few classes.
_PER_CLASS, _IN_ALL = 8, 64
# What an update's own row counts, beside a sample, in the map that moves the stored features. It
# is little, since the errors of that map stay and add up.
_OWN_ROWS = 0.01
_QUANTILES, _TRIAL_ROWS, _TRIAL_FLOATS = 64, 2048, 2**23


def is_wanted(protection: Protection, losses: list[OutputLoss], outputs: Any, keep: int) -> bool:
    """Whether the model is to have a replay memory, and can."""
    model, layers, outputs = protection.model, protection.heads, batches.arrays(outputs)
    is_default = any(site.method.weighs_by_loss for site in structure.matrices_of(model))
    has_one_head = not layers or (
        len(layers) == len(outputs) == 1 and outputs[0].shape[-1] == layers[0].widths()[0]
    )
    has_state = any(getattr(x, "stateful", False) for x in structure.layers_of(model, keras.Layer))
    has_fixed_batch = structure.has_graph(model) and model.inputs[0].shape[0]
    is_small = sum(math.prod(each.shape[1:]) for each in outputs) <= MAX_OUTPUTS and all(
        x.shape[-1] <= MAX_CLASSES for x in outputs if x.ndim > 1
    )
    return (
        bool(is_default or keep or memory_of(protection).kept)
        and has_one_head
        and is_small
        and any(loss.family != "none" for loss in losses)
        and not (has_state or has_fixed_batch or structure.layers_of(model, RidgeHead))
    )


def with_known_outputs(protection: Protection, losses: list[OutputLoss]) -> list[OutputLoss]:
    """An output that has lost its loss keeps the last one. The memory makes room for any new."""
    known = losses_of(protection, 0)
    if protection.heads or len(known) != len(losses):
        return losses
    pairs = [
        (old, old if new.family == "none" else new) for old, new in zip(known, losses, strict=True)
    ]
    was_live = [old.family != "none" for old, new in pairs if new.family != "none"]
    if any(was_live) and not all(was_live):
        memory = memory_of(protection)
        places = np.flatnonzero(was_live).tolist()
        protection.commit(replay=memory.with_outputs(places, len(was_live)))
    return [new for _, new in pairs]


def choose_trunk(protection: Protection, keep: int) -> None:
    """Until the inputs have been described. Exemplars are to be the user's own inputs."""
    memory = memory_of(protection)
    if not memory.codes:
        if protection.state.trunk:
            if protection.state.replay.kept_count:
                warnings.warn(
                    "The kept examples were stored as features of layers that are no longer "
                    "frozen, so they are dropped.",
                    stacklevel=5,
                )
            protection.commit(replay=memory)
        trunk = None if keep else Trunk.best(protection.model)
        protection.commit(trunk=None if trunk is None else trunk.last.operation.name)


def add_task(census: Census, weight: float, decay: float, keep: int) -> None:
    observer = census.observer
    protection, model = observer.protection, observer.model
    sample, groups, stands_for = census.inputs.sample()
    before = memory = memory_of(protection).scaled(decay)
    old_share, is_enough = memory.mass / (memory.mass + weight), census.originals >= MIN_ROWS
    if is_enough:
        memory = _with_margins(memory, observer, sample, old_share)
    if census.entries.held:
        sample, groups, stands_for = census.entries.sample()
        entries = sample.x
    else:
        entries = encoding.entries(model, sample.x) if observer.with_answers else None
    codes = memory.codes or (encoding.choose(model, entries) if entries else [])
    can_encode = entries is not None and encoding.fits(codes, entries)
    if keep and not can_encode:
        raise ValueError(
            f"Model '{model.name}' cannot replay, so `keep` must be 0. That takes inputs "
            "of one shape, at most one TaskHeads as the last layer, no state between "
            f"batches, and at most {MAX_CLASSES:,} classes and {MAX_OUTPUTS:,} outputs."
        )
    room = SHARE_OF_BUDGET * total_bytes(protection)
    is_default = any(site.method.weighs_by_loss for site in observer.sites)
    if entries is not None and not protection.heads:
        memory = memory.replace(counts=_counts(before, census, weight, decay))
        if is_default:
            by_output = _features(before, census, entries if is_enough else None, weight, decay)
            memory = memory.replace(features=by_output)
    if entries is not None and can_encode and (is_enough or keep):
        memory = memory.replace(codes=encoding.updated(codes, entries))
        head, examples = protection.head_key(), encoding.encode(memory.codes, entries)
        if keep:
            kept = _chosen(memory.kept, examples, groups - 1, head, weight, keep)
            memory = memory.replace(kept=kept)
        masses = weight * stands_for * sample.row_weights / (stands_for @ sample.row_weights)
        trial = ReplayMemory()
        if is_default:
            trial = _described(memory.codes, examples, groups - 1, masses, head, room / 2)
        if trial.components and (found := objects.in_scenes(protection, memory, entries)):
            layout, rows, labels, rates = found
            own = _described([], Examples(rows, []), labels, weight * rates, head, room / 2)
            trial = trial.replace(objects=own.components, layout=layout)
        if trial.components:
            distance = _distance(protection, trial, entries, groups - 1, census.rng)
            trial = trial.replace(
                components=mixtures.guessed(trial.components, census.is_guessed[0])
            )
            memory = _with_inputs(memory, trial).replace(
                distance=old_share * memory.distance + (1 - old_share) * distance,
                withheld=old_share * memory.withheld + (1 - old_share) * trial.withheld,
            )
    memory = memory.replace(mass=memory.mass + weight, is_blurred=True)
    protection.commit(replay=memory.within(room).as_stored())


def _with_margins(
    memory: ReplayMemory, observer: Observer, sample: Batch, old_share: float
) -> ReplayMemory:
    model = observer.model
    of_classes = [(index, x) for index, x in enumerate(observer.losses) if x.of_classes]
    if not of_classes:
        return memory
    sample = forward.first_rows(model, sample, 4 * min(forward.batch_size(model), 256))
    (index, loss), share = of_classes[0], old_share if memory.margins else 0.0
    said = forward.answers(observer.protection, sample.x)
    scores = said.unpadded(index, loss, sample)
    if said.mask is not None and said.mask.shape == scores.shape[:-1] and said.mask.any():
        scores = scores[said.mask.astype(bool)]
    levels = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
    new = np.quantile(answers.margins(loss, scores), levels)
    both, weights = (
        np.concatenate([memory.margins or new, new]),
        np.repeat([share, 1 - share], _QUANTILES),
    )
    margins = np.quantile(both, levels, weights=weights, method="inverted_cdf")
    noise = np.random.default_rng(0).standard_normal(scores[:64].shape, np.float32)
    softness = float(curvature.rise(loss, scores[:64], scores[:64] + noise).mean())
    return memory.replace(
        margins=[float(f"{each:.2g}") for each in margins],
        softness=share * memory.softness + (1 - share) * softness,
    )


def _counts(memory: ReplayMemory, census: Census, weight: float, decay: float) -> list[np.ndarray]:
    # Where there is no memory yet, only the layers know what earlier tasks count.
    mass = memory.mass or decay * max((x.task_weight for x in census.observer.sites), default=0.0)
    counts = []
    for index, (loss, sums) in enumerate(zip(census.losses, census.sums, strict=True)):
        both = mass * memory.shares(index, len(sums), len(sums))
        both += weight * sums / (census.totals[index] or 1)
        both *= (memory.mass + weight) / (mass + weight)
        counts.append(both if loss.of_classes else np.zeros(0))
    return counts


def _features(
    memory: ReplayMemory,
    census: Census,
    entries: list[np.ndarray] | None,
    weight: float,
    decay: float,
) -> dict[int, FeatureMixture]:
    """The old classes move as their features have, and this task's join them.

    `entries` is `None` if the task has too few rows to be described.
    """
    protection, by_output = census.observer.protection, {}
    pairs = [(new, old) for new, old in zip(census.sums, memory.counts, strict=False) if len(old)]
    trust = memory.trust(tally.novelty(pairs))
    moves = _moves(protection, memory, entries, trust) if protection.progress.finished else {}
    for index, layer in enumerate(last_layers(protection)):
        if layer is None or heads.matrix_of(layer).shape[1] != len(census.sums[index]):
            continue
        if (old := memory.features_of(index, layer)) is not None and decay:
            by_output[index] = old.scaled(1 if index in memory.features else decay).moved(
                moves.get(index)
            )
        if not census.features[index].held:
            continue
        batch, groups, stands_for = census.features[index].sample()
        loss, labels = census.losses[index], groups - 1
        masses = weight * stands_for * batch.weights / (stands_for @ batch.weights)
        most, rows = max(_IN_ALL // 2 // len(np.unique(labels)), 2), slice(None if entries else 0)
        mixture = FeatureMixture.of(batch.x[rows], labels[rows], masses[rows], most)
        components = mixtures.guessed(mixture.components, census.is_guessed[index])
        mixture = FeatureMixture(components, mixture.residual)
        mixture = by_output[index].plus(mixture) if index in by_output else mixture
        # A class too small to describe is placed by its own weights, which are public.
        kernel = heads.matrix_of(layer)[:-1]
        kernel = kernel - kernel.mean(axis=1, keepdims=True) * (loss.family == "softmax")
        for label in np.setdiff1d(labels, [-1, *(each.label for each in mixture.components)]):
            own = labels == label
            level = float(f"{np.mean(batch.x[own] @ kernel[:, label]):.1e}")
            mixture = mixture.with_class(
                int(label), float(masses[own].sum()), kernel[:, label], level
            )
        if mixture.components:
            by_output[index] = mixture
    return by_output


def _moves(
    protection: Protection, memory: ReplayMemory, entries: list[np.ndarray] | None, trust: float
) -> dict[int, Transport | None]:
    """By output, how features have moved in this task, on its inputs and on samples."""
    outputs = keras.tree.flatten(protection.state.output_specs())
    floats = sum(math.prod(each.shape[1:]) for each in outputs)
    source = samples.Samples(protection, memory, answers.last_state(protection), floats)
    parts: list[Any] = [(block.entries, block.old) for block in source.spare_blocks()]
    for start in range(0, min(len(entries[0]), _TRIAL_ROWS), source.rows) if entries else ():
        parts.append(([x[start : start + source.rows] for x in entries or ()], None))
    rng, by_output = np.random.default_rng(0), dict[int, list[Any]]()
    losses = live(protection, losses_of(protection, 0))
    for part, known in parts:
        old, new = known or source.answer(part, source.teacher), source.answer(part)
        for index, (loss, scores) in enumerate(zip(losses, new.scores, strict=True)):
            if old.inputs[index] is None or old.inputs[index].shape[:-1] != scores.shape[:-1]:
                continue
            labels = Labels.predicted(loss, scores, np.ones(len(scores))).masked(new.masks[index])
            worth = np.full(
                scores.shape[:-1], trust if known else max(_OWN_ROWS, memory.sample_gap)
            )
            arrays = (old.inputs[index], new.inputs[index], worth)
            rows = rng.permutation(np.count_nonzero(labels.weights))[:_TRIAL_ROWS]
            by_output.setdefault(index, []).append([x[labels.weights > 0][rows] for x in arrays])
    return {
        k: Transport.between(*map(np.concatenate, zip(*x, strict=True)))
        for k, x in by_output.items()
    }


def _chosen(
    kept: Exemplars | None,
    examples: Examples,
    labels: np.ndarray,
    head: int,
    weight: float,
    keep: int,
) -> Exemplars:
    """Each task gets places by its weight, and shares them equally among its classes."""
    order = np.argsort(labels, kind="stable")
    rank = np.empty(len(labels))
    rank[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    priority = (rank + 0.5) * len(np.unique(labels)) / weight
    marks = np.stack([np.full(len(labels), head), labels, priority], axis=1)
    if kept is not None:
        examples, marks = Examples.join([kept.examples, examples]), np.vstack([kept.marks, marks])
    best = np.argsort(marks[:, 2], kind="stable")[:keep]
    return Exemplars(examples[best], marks[best])


def _described(
    codes: list[encoding.Code],
    examples: Examples,
    labels: np.ndarray,
    masses: np.ndarray,
    head: int,
    room: float,
) -> ReplayMemory:
    """A memory of this task's inputs alone. Outliers are clipped, and all columns count alike."""
    if len(originals := examples.originals()) < MIN_ROWS:
        return ReplayMemory()
    examples = Examples(columns.filled(examples.numbers, labels), examples.sequences)
    bounds, classes = mixtures.bounds_of(examples.numbers[originals]), len(np.unique(labels))
    span = np.where(bounds[1] > bounds[0], bounds[1] - bounds[0], 1)
    numbers = np.clip(examples.numbers, *bounds)
    numbers /= span
    most = int(min(max(_PER_CLASS, _IN_ALL // classes), room / classes / (8 * len(span) + 1)))
    described = mixtures.describe(
        Examples(numbers, examples.sequences),
        labels if most else 0 * labels - 1,
        masses,
        most,
        head,
    )
    described = [
        (x, rows)
        for x, (_, rows) in zip(mixtures.widened(described, numbers), described, strict=True)
    ]
    components = [
        dataclasses.replace(x, mean=x.mean * span, factor=x.factor * span) for x, _ in described
    ]
    withheld = mixtures.withheld(described, numbers) if described else 0.0
    return ReplayMemory(codes, components, bounds, withheld=withheld)


def _with_inputs(memory: ReplayMemory, new: ReplayMemory) -> ReplayMemory:
    both = np.array([each for each in (memory.bounds, new.bounds) if each is not None])
    bounds = np.stack([both[:, 0].min(axis=0), both[:, 1].max(axis=0)])
    return memory.replace(
        components=[*memory.components, *new.components],
        bounds=bounds,
        objects=[*memory.objects, *new.objects],
        layout=memory.layout or new.layout,
    )


def _distance(
    protection: Protection,
    trial: ReplayMemory,
    entries: list[np.ndarray],
    labels: np.ndarray,
    rng: np.random.Generator,
) -> float:
    """From the features of samples to those of real examples, over that between the classes.

    Positions have the class that the model gives them. With one class or none, the distance is
    over the spread of the real examples.
    """
    head = protection.head_key()
    floats = sum(each[0].size for each in entries)
    count = int(np.clip(32 * len(np.unique(labels)), _TRIAL_ROWS // 2, 4 * _TRIAL_ROWS))
    count = max(min(count, _TRIAL_FLOATS // 16 // floats), 16)

    def seen(entries: list[np.ndarray], labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        said = answers.find(
            protection, entries, size=min(count, forward.batch_size(protection.model))
        )
        loss, scores = answers.of_head(protection, said, head)[0]
        has_features = said.features is not None and said.features.ndim == scores.ndim
        rows = (said.features if has_features else scores)[..., :512]
        if scores.ndim > 2:
            predicted = Labels.predicted(loss, scores, np.ones(len(scores))).masked(said.masks[0])
            rows, labels = (x[predicted.weights > 0] for x in (rows, predicted.classes(loss)))
        taken = rng.permutation(len(rows))[: 8 * _TRIAL_ROWS]
        return rows[taken].astype(np.float64), labels[taken]

    examples, marks = trial.draw(trial.masses, count, 1.0, rng)
    fake, drawn = seen(encoding.decode(protection.model, trial.codes, examples), marks[:, 1])
    real, labels = seen([x[:count] for x in entries], labels[:count])
    labels = np.where(np.isin(labels, drawn), labels, -1)
    classes, sizes = np.unique(labels, return_counts=True)
    means = np.array([real[labels == each].mean(axis=0) for each in classes])
    others = [fake[drawn == x if x in drawn else ...].mean(axis=0) for x in classes]
    centred = real - means[np.searchsorted(classes, labels)]
    white = features.whitening(centred.T @ centred / len(real), 0.01)
    apart = sizes @ np.sum(((means - others) @ white) ** 2, axis=1)
    between = sizes @ np.sum(((means - real.mean(axis=0)) @ white) ** 2, axis=1)
    between = between if len(classes) > 1 else np.sum((centred @ white) ** 2)
    return float(apart / between) if between > 0 else 0.0
