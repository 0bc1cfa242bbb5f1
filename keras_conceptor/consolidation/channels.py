"""What each channel of an output means to a loss, told by its gradients on real labels."""

import dataclasses
from collections.abc import Callable

import numpy as np

from keras_conceptor.state.output_loss import Family

# Logits this far out are sure, and Keras does not clip their probabilities yet.
_SURE = 8.0
# A run of up to this many real numbers is weighed channel by channel.
_FEW = 16


@dataclasses.dataclass(frozen=True)
class Run:
    """Neighbouring channels of one kind.

    Attributes:
        counts: The positions at which the loss reads them.
        is_on: The positions at which one of their classes is the label.
    """

    channels: slice
    family: Family
    counts: np.ndarray
    is_on: np.ndarray


@dataclasses.dataclass(frozen=True)
class Channels:
    """Those of one output. `is_read` and `is_on` have an entry for each of its numbers."""

    families: list[Family]
    softmaxes: list[slice]
    is_read: np.ndarray
    is_on: np.ndarray

    @classmethod
    def of(cls, gradient: Callable[[np.ndarray], np.ndarray], scores: np.ndarray) -> "Channels":
        noise = np.random.default_rng(0).normal(size=scores.shape)
        usual, low, middle, high = map(
            gradient, (noise, *(0 * scores + x for x in (-_SURE, 0, _SURE)))
        )
        # Under a sigmoid one of the two sure answers costs nothing, and an open one pulls by about
        # half as much as the other. No distance does that.
        far, near = np.maximum(abs(low), abs(high)), np.minimum(abs(low), abs(high))
        fits = (near < 0.12 * far) & (abs(middle) > 0.15 * far) & (abs(middle) < 0.7 * far)
        others = tuple(range(scores.ndim - 1))
        is_sigmoid = np.sum(far * fits, others) > 0.75 * np.sum(far, others)
        families: list[Family] = ["sigmoid" if each else "other" for each in is_sigmoid]
        softmaxes = _summing_to_zero(usual.reshape(-1, scores.shape[-1]))
        for each in softmaxes:
            families[each] = ["softmax"] * (each.stop - each.start)
        return cls(families, softmaxes, usual != 0, (middle < 0) & (np.array(families) != "other"))

    def runs(self, apart: int | None = None) -> list[Run]:
        """The channel that is `apart` has one to itself."""
        width = len(self.families)
        cuts = {0, width, *(x for each in self.softmaxes for x in (each.start, each.stop))}
        cuts |= {x for x in range(1, width) if self.families[x] != self.families[x - 1]}
        cuts |= set() if apart is None else {apart, apart + 1}
        for start, stop in zip(sorted(cuts), sorted(cuts)[1:], strict=False):
            if self.families[start] == "other" and stop - start <= _FEW:
                cuts |= set(range(start, stop))
        slices = map(slice, sorted(cuts), sorted(cuts)[1:])
        return [
            Run(x, self.families[x.start], self.is_read[..., x].max(-1), self.is_on[..., x].max(-1))
            for x in slices
        ]


def presence(outputs: dict[int, Channels]) -> tuple[int, int] | None:
    """The output and channel of the sigmoid that is on just where there is an object.

    The labels of the other classes lie there, and some channels are read nowhere else.
    """
    for index, own in outputs.items():
        for channel in (x for x, family in enumerate(own.families) if family == "sigmoid"):
            is_on = own.is_on[..., channel]
            alike = [x for x in outputs.values() if x.is_on.shape[:-1] == is_on.shape]
            labels = sum(np.count_nonzero(each.is_on, axis=-1) for each in alike) - is_on
            if labels.any() and not labels[~is_on].any() and not is_on.all():
                if any(
                    np.all(x.is_read == is_on[..., None], tuple(range(is_on.ndim))).any()
                    for x in alike
                ):
                    return index, channel
    return None


def _summing_to_zero(gradients: np.ndarray) -> list[slice]:
    """The logits of a softmax: a shift of them all changes nothing, at any position."""
    rows = gradients[gradients.any(axis=1)].astype(np.float64)
    mixed = np.random.default_rng(0).normal(size=(8, len(rows))) @ rows
    sizes, groups, start = np.abs(mixed).sum(axis=0), [], 0
    while start < len(sizes):
        sums = np.abs(np.cumsum(mixed[:, start:], axis=1)).sum(axis=0)
        ends = np.flatnonzero(sums < 1e-3 * np.minimum.accumulate(sizes[start:]))
        groups += [slice(start, start + int(end) + 1) for end in ends[:1]]
        start += int(ends[0]) + 1 if len(ends) else 1
    return groups
