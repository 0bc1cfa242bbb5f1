"""Old classes that an update's labels never mark, and that so count as not annotated."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from keras_conceptor.observation.labels import Labels
from keras_conceptor.replay.extras import UnmarkedClasses
from keras_conceptor.replay.tally import Count
from keras_conceptor.state.output_loss import OutputLoss


@dataclass(frozen=True)
class Unmarked:
    """Those of one output, by the labels that `count` has had so far.

    Attributes:
        background: 1 at the commonest old class of a softmax, and 0 elsewhere.
    """

    loss: OutputLoss
    count: Count
    old_width: int
    old_shares: np.ndarray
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
        return cls(loss, count, old_width, old_shares, background.astype(np.float32))

    @property
    def classes(self) -> np.ndarray:
        """1 at each of them."""
        is_old = np.arange(len(self.background)) < self.old_width
        return (self.count.marked == 0) * (is_old - self.background)

    @property
    def shares(self) -> np.ndarray:
        """Of all classes in the new data, if these are as common in it as they were in the old."""
        hidden = self.classes * self.old_shares
        return np.maximum(self.count.shares + hidden - self.background * hidden.sum(), 0)

    def by_class(self) -> UnmarkedClasses:
        return UnmarkedClasses(self.classes.astype(np.float32), self.background)

    def weights(self, labels: Labels) -> np.ndarray:
        """What the old model's answer counts at each position."""
        if self.loss.family != "softmax":
            return labels.weights
        return labels.weights * (labels.classes(self.loss) == self.background.argmax())
