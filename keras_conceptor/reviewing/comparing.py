"""A model's answers at the last `consolidate` and now, side by side, in chunks of bounded size."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_conceptor.algebra.mixtures import Examples
from keras_conceptor.backend import internals
from keras_conceptor.observation import batches, forward, losses
from keras_conceptor.observation.batches import Batch, Source
from keras_conceptor.protection import structure
from keras_conceptor.protection.outputs import losses_of, old_widths
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay import answers, encoding
from keras_conceptor.state.output_loss import OutputLoss
from keras_conceptor.state.replay_memory import ReplayMemory

# Draws are made wider than those that training replays, which would flatter it. A mixture of few
# rows lacks directions, in which training has held nothing, so there they get noise.
_SPREAD = 2.0
_CHUNK_FLOATS = 2**22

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

    @property
    def margins(self) -> np.ndarray:
        """For each row, how far a logit had to move to change an old answer."""
        old = self.before[:, : self.width]
        if self.kind == "many":
            return np.abs(np.log(old + 1e-30) - np.log(1 - old + 1e-30)).min(axis=1)
        return np.diff(np.log(np.partition(self.before, -2)[:, -2:] + 1e-30))[:, 0]

    def said(self, probabilities: np.ndarray) -> np.ndarray:
        """Whether each class is the answer, or one of them."""
        if self.kind == "many":
            return probabilities > 0.5
        return probabilities.argmax(axis=1)[:, None] == np.arange(probabilities.shape[1])


def pair_of(
    name: Name,
    loss: OutputLoss,
    old: np.ndarray,
    new: np.ndarray,
    masks: Iterable[np.ndarray | None] = (),
    y: np.ndarray | None = None,
    weight: np.ndarray | None = None,
) -> Pair:
    """From logits or real numbers, with the classes last. Where a mask is 0 is left out."""
    real, truth = np.ones(new.shape[:-1], bool), None
    for mask in masks:
        if mask is not None and mask.size == real.size:
            real &= mask.reshape(real.shape) > 0
    if y is not None:
        truth, known = read_labels(loss, y, new.shape)
        if known.size != real.size:
            raise _misfit(y, new.shape)
        real &= known.reshape(real.shape)
        truth = truth.reshape(real.size, -1)[real.ravel()]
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
    )


def kind_of(loss: OutputLoss, width: int) -> str:
    if not loss.of_classes:
        return "numbers"
    return "many" if loss.family == "sigmoid" and width > 1 else "one"


def read_labels(
    loss: OutputLoss, y: np.ndarray, shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Labels for scores of that rank and width, as `Pair.truth`, and which rows have one."""
    width = shape[-1]
    if y.dtype.kind not in "biuf":
        raise ValueError(f"The labels must be numbers. Received labels of dtype {y.dtype}.")
    has_columns = y.ndim == len(shape) and y.shape[loss.axis] > 1
    if loss.family == "softmax" and not has_columns:
        y = y.reshape(-1, 1)
        known = (y[:, 0] >= 0) & (y[:, 0] != loss.ignored)
        if (needed := y[known].max(initial=0) + 1) > width:
            raise ValueError(
                f"The labels have {needed:.0f} classes, and the model's output has {width}. Make "
                f"room for them first: `model = add_classes(model, {needed - width:.0f})`."
            )
        return y == np.arange(width), known
    rows = np.moveaxis(y, loss.axis, -1).reshape(-1, y.shape[loss.axis]) if has_columns else None
    rows = y.reshape(-1, 1) if rows is None else rows
    if rows.shape[1] > width or (rows.shape[1] < width and not loss.of_classes):
        raise _misfit(y, shape)
    known = np.isfinite(rows).all(axis=1)
    if not loss.of_classes:
        return rows.astype(np.float64), known
    if loss.family == "softmax":
        return rows.argmax(axis=1)[:, None] == np.arange(width), known & rows.any(axis=1)
    yes = np.pad(rows > 0.5, ((0, 0), (0, width - rows.shape[1])))  # Old labels lack new columns.
    return (yes if width > 1 else np.hstack([~yes, yes])), known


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


def on_batches(protection: Protection, data: Iterable[Batch], task: int) -> Iterator[list[Pair]]:
    """With heads, under that task's."""
    model = protection.model
    last = {id(weight): value for weight, value in protection.last_values()}
    known = losses_of(protection, protection.head_key(task))
    is_new = bool(protection.heads) and task >= protection.progress.finished
    widths = old_widths(protection) if known and not protection.heads else None
    output_losses = known
    for batch in data:
        new = run(protection, batch.x, task)
        old = None if is_new else run(protection, batch.x, task, last)
        output_losses = output_losses or (old or new).read_losses(model)
        labels, weights = (losses.per_output(model, x, new.outputs) for x in batch.parts[1:])
        pairs = []
        for place, (index, name) in enumerate(names_of(model, output_losses).items()):
            loss = output_losses[index]
            after = new.scores(index, loss)
            before = after[..., :0] if old is None else old.scores(index, loss)
            before = before[..., : widths[place]] if widths and loss.of_classes else before
            real = (new.masks[index], weights[index])
            # Some losses read labels in a way of their own, such as one for several quantiles.
            y = labels[index] if loss.aligned else None
            y = y if y is None or loss.of_classes or y.size == after.size else None
            pairs.append(pair_of(name, loss, before, after, real, y))
        yield pairs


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
    names = list(names_of(model, losses_of(protection, 0)).values())
    weights = np.ones(len(heads)) if weights is None else weights
    for part in (slice(start, start + size) for start in range(0, len(heads), size)):
        entries = encoding.decode(model, memory.codes, examples[part])
        before, after = (answers.find(protection, entries, last) for last in (True, False))
        for head in np.unique(heads[part]).tolist():
            old, new = (answers.of_head(protection, x, head, x is before) for x in (before, after))
            rows, pairs = heads[part] == head, []
            for place, ((loss, first), (_, second)) in enumerate(zip(old, new, strict=True)):
                first = first[rows][..., : widths[place] if loss.of_classes else None]
                mask = batches.each(lambda each, rows=rows: each[rows], after.masks[place])
                name = head if protection.heads else names[place]
                weight = weights[part][rows]
                pairs.append(pair_of(name, loss, first, second[rows], [mask], weight=weight))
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
    protection: Protection, x: Any, task: int, last: forward.Values | None = None
) -> forward.Answers:
    """Under that task's heads: as they are now, or with the `last` weights as they were then."""
    is_at_hand = last is None and task == protection.progress.selected
    heads = [] if is_at_hand else protection.heads
    matrices = [each.head(task) if last is None else each.finished_head(task) for each in heads]
    return forward.answers(protection, x, last, heads=matrices)


def _chunk(model: keras.Model) -> int:
    return 4 * min(forward.batch_size(model), 256)


def _link(kind: str, scores: np.ndarray) -> np.ndarray:
    if kind != "one":
        return scores if kind == "numbers" else (1 + np.tanh(scores / 2)) / 2
    powers = np.exp(scores - scores.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def _misfit(y: np.ndarray, shape: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"The labels do not fit the model's output, of shape {(None, *shape[1:])}. "
        f"Received labels of shape {(None, *y.shape[1:])}."
    )
