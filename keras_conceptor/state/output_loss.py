"""What is known of the loss on one output."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, Self

Family = Literal["softmax", "sigmoid", "other", "none"]
# Losses that are not of classes are probed at this share of the outputs' spread, so that a kink
# counts as curvature.
PROBE_DISTANCE = 0.25
#: Others depend on the very values of an embedding or a stable layer, which its loss does not. So
#: a change of those costs this many times what the loss would make of it.
STABILITY = 4.0


class Part(NamedTuple):
    """Channels of a packed output that have one kind of loss. They end where the next part starts.

    Attributes:
        weight: What its cross-entropies or squared changes count, over the output's `scale`.
        is_gated: Whether it counts only where the output's `presence` says that there is an object.
    """

    start: int
    family: Family
    weight: float
    is_gated: bool = False


@dataclasses.dataclass(frozen=True)
class OutputLoss:
    """The loss on one of the model's outputs.

    Attributes:
        family: Classes that exclude each other, classes that do not, real numbers, or no loss.
        factor: For classes, the loss over the usual mean cross-entropy; otherwise its curvature.
        squashed: Whether the output is probabilities.
        axis: The axis of the classes.
        spread: The standard deviation of real numbers.
        summed: Whether a batch's loss is the sum over its examples rather than the mean.
        ignored: A label whose positions do not count.
        of_words: Whether the classes are the words of a language model.
        aligned: Whether each position has a label of its own, which under CTC it has not.
        power: By which the loss of real numbers grows with an error beyond `PROBE_DISTANCE`.
        noise: The squared error of real numbers over their variance; 0 if it is not known.
        is_guess: Whether `factor` rests on made-up labels that the loss may not have understood.
        is_measured: Whether `consolidate` set `factor`, which later tasks then keep. If it is
            still a guess, it has been raised to be safe.
        loss_weight: The output's entry in `loss_weights`, which is a part of `factor`.
        mark: The value of a loss of the user's own on fixed numbers, which shows if it is rescaled.
        is_embedding: Whether the loss compares the outputs only with each other.
        parts: Those of real numbers whose channels mean different things.
        presence: The output and the channel that say where some or all of this one counts.
    """

    family: Family
    factor: float = 1.0
    squashed: bool = False
    axis: int = -1
    spread: float = 1.0
    summed: bool = False
    ignored: int | None = None
    of_words: bool = False
    aligned: bool = True
    power: float = dataclasses.field(default=2.0, compare=False)  # It comes with each batch.
    noise: float = dataclasses.field(default=0.0, compare=False)  # No step reads it.
    is_guess: bool = False
    is_measured: bool = False
    loss_weight: float = dataclasses.field(default=1.0, compare=False)
    mark: float = dataclasses.field(default=0.0, compare=False)
    is_embedding: bool = False
    parts: tuple[Part, ...] = ()
    presence: tuple[int, int] | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        parts, presence = fields.get("parts", ()), fields.get("presence")
        tuples: dict[str, Any] = {
            "parts": tuple(Part(*x) for x in parts),
            "presence": presence and tuple(presence),
        }
        return cls(**fields | tuples)

    @property
    def packs_classes(self) -> bool:
        return any(part.family != "other" for part in self.parts)

    def split(self, width: int) -> Iterator[tuple[slice, "OutputLoss", bool]]:
        """Each part's channels, a loss whose `factor` is for their mean, and `is_gated`."""
        for part, stop in zip(self.parts, [*(x.start for x in self.parts[1:]), width], strict=True):
            terms = 1 if part.family == "softmax" else stop - part.start
            yield (
                slice(part.start, stop),
                OutputLoss(part.family, part.weight * terms),
                part.is_gated,
            )

    @property
    def of_classes(self) -> bool:
        return self.family in ("softmax", "sigmoid")

    @property
    def scale(self) -> float:
        """Roughly the loss, on one example, of a model that knows nothing."""
        return self.factor * (1 if self.of_classes else self.spread**2 / 2)
