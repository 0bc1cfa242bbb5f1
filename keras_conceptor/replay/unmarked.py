"""Old classes that an update's labels never mark, and that so count as not annotated."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from keras_conceptor.observation.labels import Labels
from keras_conceptor.replay import samples
from keras_conceptor.replay.extras import UnmarkedClasses, UnmarkedTargets
from keras_conceptor.replay.tally import Count
from keras_conceptor.state.output_loss import OutputLoss

#: Where the label is the background, the old model's probability of an unmarked class is raised to
#: this power. Its unsure answers on new data are mostly wrong.
SURENESS = 3


@dataclass(frozen=True)
class Unmarked:
    """Those of one output, by the labels that `count` has had so far.

    Attributes:
        background: 1 at the commonest old class of a softmax, and 0 elsewhere.
    """

    loss: OutputLoss
    count: Count
    old_width: int
    background: np.ndarray

    @classmethod
    def of(
        cls, loss: OutputLoss, count: Count, old_shares: np.ndarray, old_width: int, rank: int
    ) -> Unmarked | None:
        """`None` unless the output has gained classes, and one example can have several."""
        is_softmax, width = loss.family == "softmax", len(old_shares)
        if (
            width == old_width
            or not (loss.of_classes and loss.aligned)
            or (is_softmax and rank == 2)
        ):
            return None
        background = (np.arange(width) == old_shares.argmax()) & is_softmax
        return cls(loss, count, old_width, background.astype(np.float32))

    @property
    def classes(self) -> np.ndarray:
        """1 at each of them."""
        return (self.count.marked == 0) * self._others

    @property
    def _others(self) -> np.ndarray:
        return (np.arange(len(self.background)) < self.old_width) - self.background

    def by_class(self) -> UnmarkedClasses:
        return UnmarkedClasses(self.classes.astype(np.float32), self.background)

    def by_position(self, labels: Labels, old: np.ndarray | None) -> UnmarkedTargets:
        """The targets of these classes, and where they count, from the old model's scores."""
        if old is None:
            shape = (*labels.weights.shape, labels.width)
            return UnmarkedTargets(np.zeros(shape, np.float32), 0 * labels.weights)
        scores = np.where(self.classes + self.background > 0, old, np.float32(-1e4))
        targets, weights = samples.targets_of(self.loss, scores, labels.width, None), labels.weights
        if self.loss.family == "softmax":
            targets = (self.count.reliability(self._others) * targets) ** SURENESS * self.classes
            targets += (1 - targets.sum(axis=-1, keepdims=True)) * self.background
            weights = weights * (labels.classes(self.loss) == self.background.argmax())
        return UnmarkedTargets(targets.astype(np.float32), weights)

    def add(self, labels: Labels, old: np.ndarray | None) -> UnmarkedTargets:
        """Counts what the old model says of a batch as if it were labels. Returns `by_position`."""
        if old is not None:
            self.count.add_answers(labels, samples.targets_of(self.loss, old, self.old_width, None))
        by_position = self.by_position(labels, old)
        said = Labels(*by_position, labels.width).sums()
        self.count.sums = self.count.sums + said - self.background * said.sum()
        return by_position
