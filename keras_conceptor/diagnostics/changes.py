"""The share of old predictions that have changed: counted where there are inputs, or estimated."""

import contextlib
import math
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from keras_conceptor import _keras
from keras_conceptor.algebra.mixtures import Examples
from keras_conceptor.observation import forward
from keras_conceptor.observation.batches import Batch, Source, in_pieces
from keras_conceptor.observation.losses import OutputLoss
from keras_conceptor.protection.state import Protection
from keras_conceptor.replay import answers, encoding
from keras_conceptor.replay.memory import ReplayMemory

# Draws are made wider than those that training rehearses, which would flatter it.
_DRAWS, _SPREAD = 2048, 1.6


@dataclass
class Tally:
    """Predictions before and after, batch by batch."""

    changed: list[np.ndarray] = field(default_factory=list)
    classes: list[np.ndarray] = field(default_factory=list)
    squares: list[np.ndarray] = field(default_factory=list)

    def add(self, loss: OutputLoss, old: np.ndarray, new: np.ndarray, head: int = -1) -> None:
        if not loss.of_classes:
            self.squares.append(
                np.mean(((new - old) / loss.spread).reshape(len(old), -1) ** 2, axis=1)
            )
            return
        before = answers.decisions(loss, old)
        after = answers.decisions(
            loss, new if loss.family == "softmax" else new[..., : old.shape[-1]]
        )
        is_multi_label = loss.family == "sigmoid" and old.shape[-1] > 1
        classes = np.broadcast_to(np.arange(old.shape[-1]), old.shape) if is_multi_label else before
        self.changed.append((before != after).ravel())
        self.classes.append(np.stack([np.full(classes.size, head), classes.ravel()], axis=1))

    def share(self) -> float:
        shares = []
        if self.changed:
            changed = np.concatenate(self.changed)
            shares.append((changed.mean(), len(changed)))
        if self.squares:
            squares = np.concatenate(self.squares)
            shares.append((min(np.sqrt(squares.mean()), 1.0), len(squares)))
        return float(sum(share * count for share, count in shares) / sum(n for _, n in shares))

    def by_class(self) -> dict[Any, float]:
        if not self.changed:
            return {}
        keys, where = np.unique(np.vstack(self.classes), axis=0, return_inverse=True)
        shares = np.bincount(where.ravel(), np.concatenate(self.changed)) / np.bincount(
            where.ravel()
        )
        names = [label if head < 0 else (head, label) for head, label in keys.tolist()]
        return dict(zip(names, shares.tolist(), strict=True))


def on_inputs(protection: Protection, x: Any) -> Tally:
    """With heads, those of the selected task if it is finished, or else of the last one that is."""
    model, progress, tally = protection.model, protection.progress, Tally()
    task = progress.selected if progress.selected < progress.finished else progress.last
    last = {id(weight): value for weight, value in protection.last_values()}
    source = Source(model, Batch(x), 4 * min(forward.batch_size(model), 256))
    for batch in in_pieces(model, source):
        if protection.heads:
            old, new = (_under_head(protection, batch.x, task, each) for each in (last, None))
        else:
            old, new = (forward.answers(protection, batch.x, each) for each in (last, None))
        known = answers.losses_of(protection, int(protection.head_key(task)))
        losses = known or old.read_losses(model)
        live = [(index, loss) for index, loss in enumerate(losses) if loss.family != "none"]
        widths = (
            answers.old_widths(protection) if known and not protection.heads else [None] * len(live)
        )
        for (index, loss), width in zip(live, widths, strict=True):
            before, after = (each.unpadded(index, loss, batch) for each in (old, new))
            tally.add(loss, before[..., :width], after)
    if not (tally.changed or tally.squares):
        raise ValueError("`drift` received no examples in `x`.")
    return tally


def on_examples(
    protection: Protection, summary: ReplayMemory, examples: Examples, heads: np.ndarray
) -> Tally:
    entries, tally = encoding.decode(protection.model, summary.codes, examples), Tally()
    before, after = (answers.find(protection, entries, last) for last in (True, False))
    for head in np.unique(heads).tolist():
        old, new = (answers.of_head(protection, x, head, x is before) for x in (before, after))
        widths = [None] if protection.heads else answers.old_widths(protection)
        for (loss, first), (_, second), width in zip(old, new, widths, strict=True):
            rows = heads == head
            tally.add(
                loss, first[rows][..., :width], second[rows], head if protection.heads else -1
            )
    return tally


def on_draws(protection: Protection, summary: ReplayMemory, count: int = _DRAWS) -> Tally:
    examples, marks = summary.draw(summary.masses, count, _SPREAD, np.random.default_rng(0))
    return on_examples(protection, summary, examples, marks[:, 0])


def from_rise(protection: Protection, summary: ReplayMemory, rise: float) -> float:
    """What that rise of the loss would change, if it came from noise on every logit."""
    relative = rise / (protection.notes.unit or 1.0)
    if not summary.margins:
        is_numbers = any(
            x["family"] == "other" for each in protection.notes.losses.values() for x in each
        )
        # With no margins, as in a file of format version 1, a usual classifier is assumed.
        return min(math.sqrt(relative) * (1 if is_numbers else 0.2), 1.0)
    noise = math.sqrt(2 * relative / summary.softness) + 1e-30
    return float(np.mean([math.erfc(margin / noise / 2**0.5) for margin in summary.margins])) / 2


def _under_head(
    protection: Protection, x: Any, task: int, last: forward.Values | None
) -> forward.Answers:
    """Each `TaskHeads` is given that task's matrix, whatever is selected and however wide it is."""
    heads = protection.heads
    matrices = [each.head(task) if last is None else each.finished_head(task) for each in heads]

    def run(x: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for layer, matrix in zip(heads, matrices, strict=True):

                def call(inputs: Any, m: np.ndarray = matrix, **_: Any) -> Any:
                    return keras.ops.add(
                        keras.ops.matmul(keras.ops.cast(inputs, "float32"), m[:-1]), m[-1]
                    )

                stack.enter_context(_keras.overriding(layer, "call", call))
            results = protection.model(x, training=False)
        return results, list(map(_keras.logits_of, keras.tree.flatten(results)))

    name, key = f"head {last is None}", [matrix.tobytes() for matrix in matrices]
    return forward.Answers(*forward.evaluate(protection, name, key, run, x, last))
