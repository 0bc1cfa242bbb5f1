"""What is known of the loss on one output."""

import dataclasses
from typing import Literal

Family = Literal["softmax", "sigmoid", "other", "none"]
# Losses that are not of classes are probed at this share of the outputs' spread, so that a kink
# counts as curvature.
PROBE_DISTANCE = 0.25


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

    @property
    def of_classes(self) -> bool:
        return self.family in ("softmax", "sigmoid")

    @property
    def scale(self) -> float:
        """Roughly the loss, on one example, of a model that knows nothing."""
        return self.factor * (1 if self.of_classes else self.spread**2 / 2)
