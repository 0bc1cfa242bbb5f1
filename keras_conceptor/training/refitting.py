"""When the last layers are refitted, and on which rows."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_conceptor.algebra.features import Transport
from keras_conceptor.backend import training_internals
from keras_conceptor.observation import heads, losses
from keras_conceptor.observation.batches import Batch
from keras_conceptor.observation.labels import Labels
from keras_conceptor.observation.sampling import Reservoir
from keras_conceptor.protection import soundness
from keras_conceptor.protection.outputs import live
from keras_conceptor.replay import answers, refit, samples
from keras_conceptor.replay.extras import OldAnswers

if TYPE_CHECKING:
    from keras_conceptor.training.session import Session

# The most rows of each kind, and the most numbers in them.
_ROWS, _FLOATS = 4096, 2**23
# What a row of an added class counts, beside a sample, in the map that tells how features moved.
# Training has moved such rows on purpose, and the old ones did not follow. With real numbers no
# label tells which rows are new, so all count that much less.
_NOVEL_ROWS = 0.3
# A correction serves until the number of steps has grown by this factor.
_STALE = 1.25


class Refit:
    """Solves the last layers. Only training calls do, so reading a model never changes it.

    Training goes on from the layers as it left them, so a refit does not change its course.

    Attributes:
        layers: By output, those that can be solved.
        is_due: Whether they have trained since they were.
    """

    def __init__(self, session: Session) -> None:
        self.session, self.layers = session, session.plan.solvable_layers()
        self.is_due = self._is_applied = False
        self._step = 0
        #: Each layer with its matrix as it was trained, and as it was solved.
        self._solved: list[tuple[keras.Layer, np.ndarray, np.ndarray]] = []
        self._blocks: list[samples.SampleBlock] = []

    def resume(self) -> None:
        """Gives training back the layers that it left, unless someone has set others since."""
        if not self._is_applied:
            return
        training_internals.take_state_back(self.session.model)
        for layer, trained, solved in self._solved:
            if np.array_equal(heads.matrix_of(layer), solved):
                heads.assign(layer, trained)
        self._is_applied, self.is_due = False, True

    def run(self, exact: bool = True) -> None:
        """Unless `exact`, a recent solution's correction is added again, which is far quicker."""
        session = self.session
        if not (self.is_due and self.layers and session.tally and session.old_weight):
            return
        self.resume()
        corrections = [(layer, solved - trained) for layer, trained, solved in self._solved]
        self.is_due, self._solved = False, []
        if exact or session.step > _STALE * self._step:
            self._step = session.step
            self._solve()
            return
        for layer, correction in corrections:
            self._apply(layer, heads.matrix_of(layer) + correction)

    def _apply(self, layer: keras.Layer, solution: np.ndarray) -> None:
        trained, self._is_applied = heads.matrix_of(layer), True
        heads.assign(layer, solution)
        self._solved.append((layer, trained, heads.matrix_of(layer)))

    def _solve(self) -> None:
        session = self.session
        training_internals.take_state_back(session.model)
        sample = session.sample.pooled()
        if not sample.held or soundness.ruined_weight(session.model):
            return
        parts = sample.by_shape()
        entries: list[Any] = [x.x if session.features else session.entries(x.x) for x, _ in parts]
        if entries[0] is None or session.samples is None:
            return
        if not self._blocks:
            self._blocks = session.samples.spare_blocks()
        for index, layer in self.layers.items():
            labels = [
                Labels(x.y[index], (x.weights[index].T * stands_for).T, session.shapes[index][-1])
                for x, stands_for in parts
            ]
            solution = _Problem(session, index, layer).solve(entries, labels, self._blocks)
            if solution is not None:
                # As old data fades an update becomes fine-tuning, which a refit would overfit.
                trained = heads.matrix_of(layer)
                self._apply(layer, trained + session.terms.fading * (solution - trained))


@dataclass(frozen=True)
class _Rows:
    """A sample of positions, with their features at the last `consolidate` and now."""

    before: np.ndarray
    after: np.ndarray
    old_scores: np.ndarray
    labels: np.ndarray
    shares: np.ndarray


class _Problem:
    """The refit of one output's layer."""

    def __init__(self, session: Session, index: int, layer: keras.Layer) -> None:
        self.session, self.index, self.layer = session, index, layer
        power = session.scale.losses[session.scale.places[index]].power
        self.loss = replace(session.plan.losses[index], power=power)
        self.width = session.shapes[index][-1]
        self.old_width = session.plan.old_widths[index]
        self.old_matrix = heads.matrix_of(layer, session.teacher)
        self.count = min(_ROWS, _FLOATS // max(self.old_matrix.shape))
        self.rng = np.random.default_rng(session.protection.progress.consolidations)
        self.head: heads.Head | None = None

    def solve(
        self,
        entries: list[list[np.ndarray]],
        labels: list[Labels],
        blocks: list[samples.SampleBlock],
    ) -> np.ndarray | None:
        """`entries` and `labels` have an item for each shape of the new data."""
        session = self.session
        source = session.samples
        assert source is not None
        chunks = (
            ([x[start : start + source.rows] for x in form], own[start : start + source.rows])
            for form, own in zip(entries, labels, strict=True)
            for start in range(0, len(form[0]), source.rows)
        )
        new = self._rows((x, source.answer(x, source.teacher), own) for x, own in chunks)
        old = None if new is None else self._old_rows(new, blocks)
        if new is None or old is None:
            return None
        assert self.head is not None
        news = session.news
        return refit.solve(
            session.protection, self.layer, self.head, self.loss, old, self._new_rows(new), news
        )

    def _rows(
        self, chunks: Iterable[tuple[list[np.ndarray], answers.Scores, Labels]]
    ) -> _Rows | None:
        """From entries, the old model's answers to them, and their labels.

        `None` if the layer does not make the scores, or the labels are not of its positions.
        """
        source, index, loss = self.session.samples, self.index, self.loss
        assert source is not None
        kept = Reservoir(self.rng, self.count, 4 * _FLOATS)
        for entries, old, labels in chunks:
            new = source.answer(entries)
            before, after, scores = old.inputs[index], new.inputs[index], old.scores[index]
            self.head = self.head or heads.Head.of(
                self.layer, loss, self.old_matrix, before, scores
            )
            labels = labels.masked(old.masks[index])
            if self.head is None or labels.weights.shape != scores.shape[:-1]:
                return None
            real, groups = labels.weights > 0, labels.classes(loss) + 1
            if (unmarked := self.session.unmarked[index]) and unmarked.background.any():
                is_background = groups == unmarked.background.argmax() + 1
                groups = np.where(
                    is_background, scores[..., : self.old_width].argmax(-1) + 1, groups
                )
            x = [each[real] for each in (before, after, scores)]
            kept.add(Batch(x, labels.values[real], labels.weights[real]), groups[real])
        if not kept.held:
            return None
        batch, _, stands_for = kept.sample()
        shares = batch.weights * stands_for
        return _Rows(batch.x[0], batch.x[1], batch.x[2], batch.y, shares / shares.sum())

    def _old_rows(self, new: _Rows, blocks: list[samples.SampleBlock]) -> refit.OldRows | None:
        session, loss, memory = self.session, self.loss, self.session.plan.memory
        stored = memory.features_of(self.index, self.layer)
        if stored is None:
            return None
        assert self.head is not None and session.tally is not None
        replayed = self._replayed(blocks) if blocks else None
        known = [each for each in (new, replayed) if each is not None]
        before, after = np.vstack([x.before for x in known]), np.vstack([x.after for x in known])
        weights = np.full(len(before), session.trust)
        # The more tasks there are, the fewer of them an update's rows can speak for.
        usual = (1 if loss.of_classes else _NOVEL_ROWS) / max(memory.mass, 1) ** 2
        is_added = Labels(new.labels, new.shares, self.width).classes(loss) >= self.old_width
        weights[: len(is_added)] = np.where(is_added, _NOVEL_ROWS, max(usual, memory.sample_gap))
        transport = Transport.between(before, after, weights)
        features, labels, shares = stored.draw(self.count, self.rng, with_guesses=False)
        scores = self.head.scores(features, self.old_matrix)
        targets = samples.targets_of(loss, scores, self.old_width, labels)
        features = features if transport is None else transport(features, self.rng)
        if replayed is not None:
            features, targets = (
                np.vstack([features, replayed.after]),
                np.vstack([targets, replayed.labels]),
            )
            share = session.plan.replay_weight * memory.trust()
            shares = np.append((1 - share) * shares, share * replayed.shares)
        among = session.tally.counts[self.index].negatives(loss, self.old_width)
        features, targets, shares = _filled(features, targets, shares)
        return refit.OldRows(features, targets, session.old_weight * shares, among)

    def _replayed(self, blocks: list[samples.SampleBlock]) -> _Rows | None:
        def targets(block: samples.SampleBlock) -> Labels:
            scores, own = block.old.scores[self.index], None if self.index else block.marks[:, 1]
            values = samples.targets_of(self.loss, scores, self.old_width, own)
            return Labels(values, np.ones(scores.shape[:-1], np.float32), self.width)

        return self._rows((block.entries, block.old, targets(block)) for block in blocks)

    def _new_rows(self, new: _Rows) -> refit.NewRows:
        session, model = self.session, self.session.model
        features, scores, values, shares = _filled(
            new.after, new.old_scores, new.labels, new.shares
        )
        labels = Labels(values, np.ones(len(values), np.float32), self.width)
        classes = session.unmarked[self.index]
        unmarked = (
            (classes.by_class(), OldAnswers(scores, classes.weights(labels))) if classes else None
        )
        compiled = losses.per_output(
            model, training_internals.compile_arguments(model)["loss"], session.scale.outputs
        )
        own = losses.resolved(
            live(session.protection, compiled)[self.index], labels.is_sparse, self.loss
        )
        return refit.NewRows(
            features, values, labels.dense(), session.new_weight * shares, unmarked, own
        )


def _filled(*arrays: np.ndarray) -> list[np.ndarray]:
    """With rows of weight 0, the last array, up to a round number, so that few sizes are traced."""
    count = len(arrays[0])
    stride = max(2 ** int(np.log2(count)) // 4, 256)
    rows = np.arange(-(-count // stride) * stride)
    *filled, weights = (each[rows % count] for each in arrays)
    return [*filled, weights * (rows < count)]
