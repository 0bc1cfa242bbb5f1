"""Outputs that say where objects are, and objects of old classes that new labels leave unmarked."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from keras import ops
from scipy import special

from keras_conceptor.backend.internals import Tensor
from keras_conceptor.replay import terms
from keras_conceptor.state.output_loss import Family, OutputLoss

#: Where nothing is marked, the old model's probability of an object is raised to this power. Its
#: unsure answers on new data are mostly wrong.
OBJECT_SURENESS = 2


@dataclasses.dataclass(frozen=True)
class Detector:
    """Outputs are numbered among those that have a loss, as are all lists here.

    Attributes:
        output, first: The output whose last channels are the classes, and the first of those.
        presence: The output and channel that say whether there is an object, if there is one.
    """

    losses: tuple[OutputLoss, ...]
    output: int
    first: int
    family: Family
    presence: tuple[int, int] | None

    @classmethod
    def of(cls, all_losses: Sequence[OutputLoss]) -> "Detector | None":
        places = [index for index, loss in enumerate(all_losses) if loss.family != "none"]
        losses = tuple(all_losses[index] for index in places)
        found = next((each.presence for each in losses if each.presence), None)
        presence = found and (places.index(found[0]), found[1])
        for index, loss in enumerate(losses):
            first, family = loss.parts[-1][:2] if loss.parts else (0, loss.family)
            is_measured = loss.parts or loss.presence
            if is_measured and family != "other" and (index, first) != presence:
                return cls(losses, index, first, family, presence)
        return None

    def detections(self, scores: Sequence[np.ndarray]) -> np.ndarray:
        """At each position, the probability of an object of each class."""
        logits = scores[self.output][..., self.first :]
        classes = special.softmax(logits, -1) if self.family == "softmax" else special.expit(logits)
        if self.presence is None:
            return classes
        return classes * special.expit(scores[self.presence[0]][..., self.presence[1], None])

    def without_unmarked(
        self, scores: list[Tensor], old: list[Tensor], slopes: list[Tensor], old_width: int
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Lets the old model say, where nothing is marked, if there is an unmarked class.

        Args:
            slopes: Those of the loss at scores of 0. They are negative at labels of any format.

        Returns:
            The scores for the labels' loss, and for each output the distillation loss by position.
        """
        is_label = slopes[self.output][..., self.first :] < 0
        is_old = np.arange(is_label.shape[-1]) < old_width - self.first
        is_marked = ops.any(ops.reshape(is_label, (-1, len(is_old))), axis=0)
        unmarked = ops.cast(ops.logical_and(is_old, ops.logical_not(is_marked)), "float32")
        is_empty = 1 - ops.cast(ops.any(is_label, axis=-1, keepdims=True), "float32")
        targets = [self._targets(index, each, is_old) for index, each in enumerate(old)]
        scores, distilled = list(scores), [ops.zeros(())] * len(scores)
        if self.presence is None:
            index, mute = (
                self.output,
                ops.pad(unmarked, [(self.first, 0)]) * (self.family == "sigmoid"),
            )
            mute, counts = is_empty * mute, 1.0
            among = mute
        else:
            (index, channel), classes = self.presence, targets[self.output][..., self.first :]
            gather = ops.sum if self.family == "softmax" else ops.max
            present = targets[index][..., channel] * gather(classes * unmarked, axis=-1)
            present = ops.power(present, OBJECT_SURENESS)
            is_channel = ops.cast(np.arange(scores[index].shape[-1]) == channel, "float32")
            targets[index] += is_channel * (present[..., None] - targets[index])
            counts, among = is_empty[..., 0] * ops.max(unmarked), 1.0
            mute = counts[..., None] * is_channel
            for other, loss in enumerate(self.losses):
                if loss.presence and other != index:
                    distilled[other] = (
                        counts * present * terms.divergence(loss, scores[other], targets[other])
                    )
        distilled[index] = counts * terms.divergence(
            self.losses[index], scores[index], targets[index], among
        )
        scores[index] = ops.where(mute > 0, ops.stop_gradient(scores[index]), scores[index])
        return scores, distilled

    def _targets(self, index: int, old: Tensor, is_old: np.ndarray) -> Tensor:
        loss = self.losses[index]
        if index == self.output:
            old = ops.where(np.pad(is_old, (self.first, 0), constant_values=True), old, terms.OUT)
        links = {"softmax": ops.softmax, "sigmoid": ops.sigmoid, "other": ops.copy}
        parts = loss.split(old.shape[-1]) if loss.parts else [(slice(None), loss, False)]
        return ops.concatenate([links[x.family](old[..., own]) for own, x, _ in parts], axis=-1)
