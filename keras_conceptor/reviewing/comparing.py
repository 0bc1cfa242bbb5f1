"""A model's answers at the last `consolidate` and now, side by side, in chunks of bounded size."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
from scipy import special

from keras_conceptor.algebra.mixtures import Examples
from keras_conceptor.backend import internals
from keras_conceptor.observation import batches, forward, losses, stable
from keras_conceptor.observation.batches import Batch, Source
from keras_conceptor.observation.labels import Labels
from keras_conceptor.protection import class_names, structure
from keras_conceptor.protection.outputs import losses_of, old_widths
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay import answers, encoding
from keras_conceptor.replay.detectors import Detector
from keras_conceptor.state.output_loss import OutputLoss
from keras_conceptor.state.replay_memory import ReplayMemory

# Draws are made wider than those that training replays, which would flatter it. A mixture of few
# rows lacks directions, in which training has held nothing, so there they get noise.
_SPREAD = 2.0
_CHUNK_FLOATS = 2**22
# A class that did not exist has a logit this far below the others: a chance of 1e-7, Keras's least.
_ABSENT = 16.0

#: What tells outputs apart: a task's number, an output's name, or `None` if there is only one.
Name = int | str | None


@dataclass
class Pair:
    """One output on some examples. A row of the arrays is an example, or a real position of one.

    Attributes:
        kind: "one" class at a time (a single sigmoid is two classes), "many", or "numbers".
        before, after: Probabilities or numbers. Classes that were added have 0 in `before`.
        width: The number of columns that there were before; 0 for a new head.
        example: The example of each row.
        weight: How much each row counts in a share of all examples.
        truth: The labels, in the same form, if there are any.
        spread, noise: As in `OutputLoss`.
        is_indexed: Whether the rows are vectors that an index may hold.
    """

    name: Name
    kind: str
    before: np.ndarray
    after: np.ndarray
    width: int
    example: np.ndarray
    weight: np.ndarray
    by_position: bool = False
    spread: float = 1.0
    truth: np.ndarray | None = None
    noise: float = 0.0
    class_names: Sequence[str] = ()
    is_indexed: bool = False

    @property
    def margins(self) -> np.ndarray:
        """For each row, how far a logit had to move to change an old answer."""
        old = self.before[:, : self.width]
        if self.kind == "many":
            return np.abs(np.log(old + 1e-30) - np.log(1 - old + 1e-30)).min(axis=1)
        return np.diff(np.log(np.partition(self.before, -2)[:, -2:] + 1e-30))[:, 0]

    def of_examples(self, is_wanted: np.ndarray) -> "Pair":
        rows, names = is_wanted[self.example], ("before", "after", "example", "weight", "truth")
        return replace(
            self, **{x: batches.each(lambda a: a[rows], getattr(self, x)) for x in names}
        )

    def said(self, probabilities: np.ndarray) -> np.ndarray:
        """Whether each class is the answer, or one of them."""
        if self.kind == "many":
            return probabilities > 0.5
        return probabilities.argmax(axis=1)[:, None] == np.arange(probabilities.shape[1])


@dataclass
class Compared:
    """One batch, with the model's outputs before and after, as they are and as `pairs`.

    Attributes:
        batch: Its labels have a column for each class, also for one that came after them.
        masks: For each output, which positions are not padding.
        labels: For each of the pairs, as they were given.
        unlabelled: Pairs for what has no labels of its own: stable layers, and a detector's boxes.
    """

    batch: Batch
    outputs: tuple[Any, Any]
    masks: list[np.ndarray | None]
    pairs: list[Pair]
    labels: list[np.ndarray | None]
    unlabelled: list[Pair]

    @property
    def lengths(self) -> np.ndarray:
        """For each example, its real positions in all outputs."""
        counts = [np.bincount(each.example, minlength=len(self.batch)) for each in self.pairs]
        return sum(counts, np.zeros(len(self.batch), int))


def pair_of(
    name: Name,
    loss: OutputLoss,
    old: np.ndarray,
    new: np.ndarray,
    masks: Iterable[np.ndarray | None] = (),
    labels: Labels | None = None,
    weight: np.ndarray | None = None,
) -> Pair:
    """From logits or real numbers, with the classes last. Where a mask is 0 is left out."""
    real, truth = np.ones(new.shape[:-1], bool), None
    for mask in masks:
        if mask is not None and mask.size == real.size:
            real &= mask.reshape(real.shape) > 0
    if labels is not None and labels.weights.shape == real.shape:
        truth, is_known = truth_of(loss, labels)
        real &= is_known
        truth = truth[real]
    example = np.nonzero(real)[0]
    old, new = old[real].astype(np.float32), new[real].astype(np.float32)
    kind, width = kind_of(loss, new.shape[1]), old.shape[1]
    if kind == "one" and loss.family == "sigmoid":
        old, new, width = np.hstack([0 * old, old]), np.hstack([0 * new, new]), 2 * width
    before = np.zeros_like(new)
    if width:
        before[:, :width] = _link(kind, old)
    weight = np.ones(len(new)) if weight is None else weight[example]
    after = _link(kind, new)
    return Pair(
        name,
        kind,
        before,
        after,
        width,
        example,
        weight,
        real.ndim > 1,
        loss.spread,
        truth,
        loss.noise,
        is_indexed=loss.is_embedding,
    )


def kind_of(loss: OutputLoss, width: int) -> str:
    if not loss.of_classes:
        return "numbers"
    return "many" if loss.family == "sigmoid" and width > 1 else "one"


def truth_of(loss: OutputLoss, labels: Labels) -> tuple[np.ndarray, np.ndarray]:
    """As `Pair.truth`, by position, and which positions have a label."""
    is_known, values = labels.weights > 0, labels.values
    if not loss.of_classes:
        return values, is_known & np.isfinite(values).all(axis=-1)
    if loss.family == "softmax":
        is_known &= labels.is_sparse or values.any(axis=-1)
        return labels.classes(loss)[..., None] == np.arange(labels.width), is_known
    yes = values > 0.5
    return (yes if labels.width > 1 else np.concatenate([~yes, yes], axis=-1)), is_known


def labels_of(
    model: keras.Model, loss: OutputLoss, y: np.ndarray | None, shape: tuple[int, ...]
) -> Labels | None:
    """Raises if they cannot be meant for scores of that shape. Another loss may read any labels."""
    labels = Labels.read(loss, y, None, shape)
    if labels is None and y is not None and loss.of_classes and loss.aligned:
        is_sparse = y.dtype.kind in "iuf" and loss.family == "softmax" and y.ndim < len(shape)
        if is_sparse and (missing := int(y.max()) + 1 - shape[-1]) > 0:
            raise ValueError(
                f"The labels have {shape[-1] + missing} classes, and the model's output has "
                f"{shape[-1]}. Make room for them first: `model = add_classes(model, {missing})`."
            )
        is_alike = y.dtype.kind in "biuf" and y[0].size == np.prod(shape[1:])
        if losses.has_stock_loss(model) and not is_alike:
            raise ValueError(
                f"The labels do not fit the model's output, of shape {(None, *shape[1:])}. "
                f"Received labels of shape {(None, *y.shape[1:])} and dtype {y.dtype}."
            )
    return labels


def widened(y: np.ndarray | None, loss: OutputLoss, old: int, shape: tuple[int, ...]) -> Any:
    """Labels with a column for each of the `old` classes get one of zeros for each new class."""
    has_columns = y is not None and y.ndim == len(shape) and y.shape[loss.axis] == old < shape[-1]
    if y is None or not has_columns:
        return y
    margins = [(0, 0)] * y.ndim
    margins[loss.axis] = (0, shape[-1] - old)
    return np.pad(y, margins)


def read(
    model: keras.Model,
    data: Batch,
    steps: int | None = None,
    watch: Callable[[Any], None] | None = None,
) -> Iterator[Batch]:
    """Data in any form that `fit` takes, in chunks. `watch` is as for a `Source`."""
    if isinstance(data.x, keras.utils.PyDataset):
        steps = steps or data.x.num_batches
    if steps is None and batches.is_endless(data.x):
        raise ValueError("The dataset is endless. Give a part of it, as in `dataset.take(100)`.")
    return batches.in_pieces(model, Source(model, data, _chunk(model), steps, watch))


def old_task(protection: Protection) -> int:
    """The selected task if it is finished, or else the last one that is."""
    progress = protection.progress
    return progress.selected if progress.selected < progress.finished else progress.last


def on_batches(protection: Protection, data: Iterable[Batch], task: int) -> Iterator[Compared]:
    """With heads, under that task's. Stateful layers start from zeros, and carry their states."""
    model = protection.model
    known = losses_of(protection, protection.head_key(task))
    is_new = bool(protection.heads) and task >= protection.progress.finished
    widths = old_widths(protection) if known and not protection.heads else None
    carried = forward.carried_variables(model)
    present = {id(each): np.zeros(each.shape, each.dtype) for each in carried}
    last = {id(weight): value for weight, value in protection.last_values()} | present
    if carried:
        size = carried[0].shape[0]
        data = (x[start : start + size] for x in data for start in range(0, len(x), size))
    for batch in data:
        new = run(protection, batch.x, task, present)
        old = None if is_new else run(protection, batch.x, task, last, is_last=True)
        for values, each in ((present, new), (last, old or new)):
            values.update(zip(map(id, carried), each.states, strict=True))
        known = known or (old or new).read_losses(model)
        yield _compared(protection, batch, old, new, known, widths)


def _compared(
    protection: Protection,
    batch: Batch,
    old: forward.Answers | None,
    new: forward.Answers,
    output_losses: list[OutputLoss],
    widths: list[int] | None,
) -> Compared:
    model = protection.model
    labels, weights = (losses.per_output(model, x, new.outputs) for x in batch.parts[1:])
    then, now = (keras.tree.flatten(each.outputs) for each in (old or new, new))
    pairs, wider, scores = [], {}, []
    for place, (index, name) in enumerate(names_of(model, output_losses).items()):
        loss, y = output_losses[index], labels[index]
        after = new.scores(index, loss)
        before = after[..., :0] if old is None else old.scores(index, loss)
        if widths and (widths[place] or after.shape[-1]) < after.shape[-1]:
            wider[id(y)] = widened(y, loss, widths[place], after.shape)
            if loss.of_classes or loss.packs_classes:
                before = before[..., : widths[place]]
                then[index] = _without_new_classes(loss, then[index], widths[place])
            if loss.family == "sigmoid" and wider[id(y)] is not y:  # Nobody has marked those.
                now[index] = _without_new_classes(loss, now[index], widths[place])
            y = wider[id(y)]
        read, masks = labels_of(model, loss, y, after.shape), (new.masks[index], weights[index])
        pairs.append(pair_of(name, loss, before, after, masks, read))
        pairs[-1].class_names = classes_of(protection, index)
        scores.append((before, after))
    pairs, more = _of_objects(protection, pairs, scores, None) if widths else (pairs, [])
    more += _of_stable(protection, (old or new).held, new.held)
    batch = Batch(batch.x, batches.each(lambda y: wider.get(id(y), y), batch.y), batch.weights)
    then, now = (keras.tree.pack_sequence_as(new.outputs, each) for each in (then, now))
    given = [labels[index] for index in names_of(model, output_losses)]
    return Compared(batch, (then, now), new.masks, pairs, given, more)


def _of_objects(
    protection: Protection,
    pairs: list[Pair],
    scores: list[tuple[np.ndarray, np.ndarray]],
    weight: np.ndarray | None,
) -> tuple[list[Pair], list[Pair]]:
    """A detector's answers are the objects that it finds. Its numbers count only where those are.

    Returns a pair for each output, and further ones for the numbers that are packed with classes.
    """
    if (detector := Detector.of(losses_of(protection, 0))) is None:
        return pairs, []
    old, new = (detector.detections(each) for each in zip(*scores, strict=True))
    pairs, more, is_object = list(pairs), [], old.max(axis=-1) > 0.5
    for index, (loss, (before, after)) in enumerate(zip(detector.losses, scores, strict=True)):
        name, columns = pairs[index].name, np.arange(before.shape[-1])
        if loss.packs_classes:
            own = (columns[x] for x, part, _ in loss.split(len(columns)) if not part.of_classes)
            columns = np.concatenate([columns[:0], *own])
        if index == detector.output and (loss.parts or pairs[index].truth is None):
            was, now = (special.logit(each.clip(1e-6, 1 - 1e-6)) for each in (old, new))
            names = pairs[index].class_names[detector.first :]
            pairs[index] = replace(
                pair_of(name, OutputLoss("sigmoid"), was, now, weight=weight), class_names=names
            )
        if not loss.of_classes and len(columns) and before.shape[:-1] == is_object.shape:
            before, after = before[..., columns], after[..., columns]
            # Nothing tells how exact boxes were, so they get the limit of the noisiest labels.
            loss = OutputLoss(
                "other",
                spread=losses.spread_of(before[is_object]) if is_object.any() else 1,
                noise=np.inf,
            )
            boxes = pair_of(name, loss, before, after, [is_object], weight=weight)
            more += [boxes] * (index == detector.output)
            pairs[index] = pairs[index] if index == detector.output else boxes
    return pairs, more


def _of_stable(
    protection: Protection, old: Mapping[str, np.ndarray], new: Mapping[str, np.ndarray]
) -> list[Pair]:
    by_name = {k: replace(x, is_embedding=True) for k, x in stable.losses_of(protection).items()}
    return [pair_of(name, by_name[name], old[name], new[name]) for name in new]


def _without_new_classes(loss: OutputLoss, output: np.ndarray, width: int) -> np.ndarray:
    output = np.moveaxis(output, loss.axis, -1).copy()
    output[..., width:] = 0
    if not loss.squashed:
        output[..., width:] = output.min(axis=-1, keepdims=True) - _ABSENT
    elif loss.family == "softmax":
        output /= np.maximum(output.sum(axis=-1, keepdims=True), np.finfo("f").tiny)
    return np.moveaxis(output, -1, loss.axis)


def on_examples(
    protection: Protection,
    memory: ReplayMemory,
    examples: Examples,
    heads: np.ndarray,
    weights: np.ndarray | None = None,
) -> Iterator[list[Pair]]:
    """Each under its own task's head."""
    model, size = protection.model, _chunk(protection.model)
    widths = [None] if protection.heads else old_widths(protection)
    by_index = names_of(model, losses_of(protection, 0))
    names, classes = list(by_index.values()), [classes_of(protection, x) for x in by_index]
    weights = np.ones(len(heads)) if weights is None else weights
    for part in (slice(start, start + size) for start in range(0, len(heads), size)):
        entries = encoding.decode(model, memory.codes, examples[part])
        before, after = (answers.find(protection, entries, last) for last in (True, False))
        for head in np.unique(heads[part]).tolist():
            old, new = (answers.of_head(protection, x, head, x is before) for x in (before, after))
            rows, pairs, scores = heads[part] == head, [], []
            for place, ((loss, first), (_, second)) in enumerate(zip(old, new, strict=True)):
                first = first[rows][
                    ..., : widths[place] if loss.of_classes or loss.packs_classes else None
                ]
                scores.append((first, second[rows]))
                mask = batches.each(lambda each, rows=rows: each[rows], after.masks[place])
                name = head if protection.heads else names[place]
                weight = weights[part][rows]
                pairs.append(pair_of(name, loss, first, second[rows], [mask], weight=weight))
                pairs[-1].class_names = () if protection.heads else classes[place]
            if not protection.heads:
                pairs = sum(_of_objects(protection, pairs, scores, weights[part]), [])
                pairs += _of_stable(protection, before.held, after.held)
            yield pairs


def on_draws(protection: Protection, memory: ReplayMemory, count: int) -> Iterator[list[Pair]]:
    """Half of the draws are shared equally among the classes, so that a rare one is seen too."""
    kinds = [(each.head, each.label) for each in memory.components]
    groups, group = np.unique(kinds, axis=0, return_inverse=True)
    shares = np.bincount(group.ravel(), memory.masses) / memory.masses.sum()
    weights = 2 * shares / (shares + 1 / len(groups))
    weight_of = dict(zip(map(tuple, groups.tolist()), weights, strict=True))
    masses = memory.masses / np.maximum(weights[group.ravel()], 1e-30)
    fitting = max(_CHUNK_FLOATS // (memory.components[0].mean.size or 1), 8)
    rng, size = np.random.default_rng(0), min(_chunk(protection.model), fitting)

    def drawn(count: int, spread: float) -> Iterator[list[Pair]]:
        examples, marks = memory.draw(masses, count, spread, rng, True)
        weight = np.array([weight_of[head, label] for head, label, _ in marks.tolist()])
        return on_examples(protection, memory, examples, marks[:, 0], weight)

    # Real numbers move farther on wide draws, and are measured against a spread as much wider.
    usual: dict[Name, float] = {}
    for start in range(0, count, size):
        for pairs in drawn(min(size, count - start), _SPREAD):
            for pair in (each for each in pairs if each.kind == "numbers" and len(each.before)):
                usual = usual or _spreads(drawn(size, 1.0))
                pair.spread *= max(losses.spread_of(pair.before) / usual.get(pair.name, np.inf), 1)
            yield pairs


def _spreads(chunks: Iterable[list[Pair]]) -> dict[Name, float]:
    return {x.name: losses.spread_of(x.before) for pairs in chunks for x in pairs if len(x.before)}


def classes_of(protection: Protection, index: int) -> list[str]:
    """The names of the columns of a `Pair`, in which a single sigmoid is two classes."""
    names = class_names.of_output(protection, index)
    return [f"not {names[0]}", *names] if len(names) == 1 else names


def names_of(model: keras.Model, output_losses: list[OutputLoss]) -> dict[int, Name]:
    """By its index, the name of each output that has a loss."""
    live = [index for index, loss in enumerate(output_losses) if loss.family != "none"]
    names = [f"output {index}" for index in range(len(output_losses))]
    if len(live) > 1 and structure.has_graph(model):
        outputs = internals.output_structure(model)
        own_names = sorted(outputs) if isinstance(outputs, dict) else structure.output_names(model)
        names = list(own_names) if len(set(own_names)) == len(output_losses) else names
    return {index: names[index] if len(live) > 1 else None for index in live}


def run(
    protection: Protection,
    x: Any,
    task: int,
    changes: forward.Values | None = None,
    is_last: bool = False,
) -> forward.Answers:
    """Under that task's heads: as they are now, or as they were at the last `consolidate`."""
    heads = protection.heads if is_last or task != protection.progress.selected else []
    matrices = [each.finished_head(task) if is_last else each.head(task) for each in heads]
    return forward.answers(protection, x, changes or None, heads=matrices)


def _chunk(model: keras.Model) -> int:
    return 4 * min(forward.batch_size(model), 256)


def _link(kind: str, scores: np.ndarray) -> np.ndarray:
    if kind != "one":
        return scores if kind == "numbers" else (1 + np.tanh(scores / 2)) / 2
    powers = np.exp(scores - scores.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)
