"""What the replay memory needs of a task, taken from every row as it passes."""

import functools
from typing import Any

import numpy as np

from keras_conceptor.algebra import mixtures
from keras_conceptor.backend import processes
from keras_conceptor.observation import batches, losses
from keras_conceptor.observation.batches import Batch
from keras_conceptor.observation.labels import Labels
from keras_conceptor.observation.observer import Observation, Observer
from keras_conceptor.observation.sampling import Reservoir

# Enough of a task to describe it: this many examples of each class, at least and at most. Few
# classes have more components each, which need the rows: a point or two over five pairs of classes.
_ROWS_PER_CLASS, _FEWEST_ROWS, _MOST_ROWS, _FEATURE_FLOATS = 1500, 15_000, 2**15, 2**24


class Census:
    """Class counts, and stratified samples of the inputs and of each last layer's features.

    Attributes:
        losses: Those of the outputs that have one. The other lists have an entry for each.
        inputs: Its groups are the examples' classes plus 1, or 0 where there is no single class.
        entries: The same of the features of the model's frozen trunk, if it has one.
        sums, totals: The weighted sums of the labels by class, and of the positions.
        is_guessed: Whether the model's own answers stand in for the labels.
    """

    def __init__(self, observer: Observer, rng: np.random.Generator) -> None:
        self.observer, self.rng = observer, rng
        self.losses = [loss for loss in observer.losses if loss.family != "none"]
        sample = functools.partial(
            Reservoir, rng, _MOST_ROWS, by_group=(_FEWEST_ROWS, _ROWS_PER_CLASS)
        )
        self.inputs, self.entries = sample(), sample()
        self.features = [sample(_FEATURE_FLOATS) for _ in self.losses]
        self.sums: list[Any] = [0.0] * len(self.losses)
        self.totals, self.is_guessed = [0.0] * len(self.losses), [False] * len(self.losses)

    def add(self, batch: Batch, seen: Observation, eligible: np.ndarray) -> None:
        """All rows are counted, and only the `eligible` ones may be sampled."""
        observer, groups = self.observer, None
        by_output = (
            losses.per_output(observer.model, x, observer.outputs) for x in (batch.y, batch.weights)
        )
        live = [x for x in zip(observer.losses, *by_output, strict=True) if x[0].family != "none"]
        for index, (scores, mask, features) in enumerate(seen.answers):
            loss, y, weights = live[index]
            labels = Labels.read(loss, y, weights, scores.shape)
            if labels is None or not _fit(labels, scores):
                labels = Labels.predicted(loss, scores, batch.row_weights)
                self.is_guessed[index] = True
            labels = labels.masked(mask)
            self.sums[index] += labels.sums()
            self.totals[index] += float(labels.weights.sum(dtype=np.float64))
            classes, real = labels.classes(loss), labels.weights > 0
            if features is not None and features.shape[:-1] == real.shape and real.any():
                positions = Batch(features[real], None, labels.weights[real])
                self.features[index].add(positions, classes[real] + 1, eligible[real.nonzero()[0]])
            if index == 0 and scores.ndim == 2 and loss.of_classes:
                is_binary = scores.shape[1] == 1  # Its classes are 0 and 1.
                groups = classes + 1 + is_binary if loss.family == "softmax" or is_binary else None
                groups = None if groups is None else groups * real
        self.inputs.add(batch, groups, eligible)
        if seen.entries:
            self.entries.add(Batch(seen.entries, None, batch.row_weights), groups, eligible)

    def pool(self) -> None:
        """Makes the census of each process that of all their shards, the same in every bit."""
        self.inputs, self.entries, *self.features = (
            each.pooled() for each in (self.inputs, self.entries, *self.features)
        )
        of_all = processes.of_all((self.sums, self.totals, self.is_guessed))
        sums, totals, is_guessed = zip(*of_all, strict=True)
        self.sums = [sum(each) for each in zip(*sums, strict=True)]
        self.totals = np.sum(totals, axis=0).tolist()
        self.is_guessed, self.rng = np.any(is_guessed, axis=0).tolist(), self.inputs.rng

    @functools.cached_property
    def originals(self) -> float:
        """Once all rows have passed, about how many of them were no copy of another."""
        if not self.inputs.held:
            return 0.0
        batch = self.inputs.sample()[0]
        share = len(mixtures.originals(batches.arrays(batch.x))) / len(batch)
        return float(self.inputs.eligible.sum() * share)


def _fit(labels: Labels, scores: np.ndarray) -> bool:
    """Whether they are for these scores. If not, the model's own answers serve."""
    return labels.weights.shape == scores.shape[:-1] and np.isfinite(labels.values).all()
