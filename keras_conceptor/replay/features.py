"""New classes when look-alikes do not fool the model, as with photographs.

The trunk learns to tell the new classes from each other, and is held near its old features on the
new inputs. The old classes' Gaussians are carried along with those features, and the output layer
is solved from the Gaussians of all classes.
"""

import numpy as np
from keras import ops

from keras_conceptor._keras import Tensor
from keras_conceptor.algebra import discriminant
from keras_conceptor.algebra.discriminant import Gaussians
from keras_conceptor.protection.state import Protection
from keras_conceptor.replay import answers, encoding
from keras_conceptor.replay.memory import ReplayMemory
from keras_conceptor.replay.solving import ROWS, Solving

# A unit or a direction with this share of the mean variance counts half.
_FLOOR = 0.1


def objective(found: answers.Answers, targets: list[Tensor], fixed: list[Tensor]) -> Tensor:
    """The mean square of a small change. A large one pulls no harder, or SGD would overshoot."""
    held = found.context[:, -fixed[0].shape[0] :]
    squares = ops.mean(ops.square(ops.matmul(held - targets[0], fixed[0])), axis=-1)
    return 2 * ops.mean(ops.sqrt(1 + squares) - 1)


def metric(old: Gaussians, dim: int) -> np.ndarray:
    """Weighs a change of the last `dim` numbers of the context against their spread on old data.

    They come before the activation if there is one, so a unit that has fallen silent is pulled
    back. A unit that was silent already is left free for the new classes.
    """
    total = old.total_covariance()
    activity = np.diag(total)[:dim]
    in_use = activity / (activity + _FLOOR * (activity.mean() or 1.0))
    return np.sqrt(in_use)[:, None] * discriminant.whitening(total[-dim:, -dim:], _FLOOR)


class Carrier:
    """Follows features from the last `consolidate` to now, on new inputs and look-alikes of old."""

    def __init__(
        self, protection: Protection, summary: ReplayMemory, entries: list[np.ndarray]
    ) -> None:
        self.protection, self.parts = protection, [[each[:ROWS] for each in entries]]
        if summary.components:
            examples = summary.draw(summary.masses, ROWS, 1.4, np.random.default_rng(0))[0]
            self.parts.append(encoding.decode(protection.model, summary.codes, examples))
        self.before = [answers.find(protection, part, last=True).context for part in self.parts]

    def carry(self, old: Gaussians) -> tuple[Gaussians, np.ndarray]:
        """The old classes as they are now, and the new inputs' present features."""
        after = [answers.find(self.protection, part).context for part in self.parts]
        return old.carried(np.vstack(self.before), np.vstack(after)), after[0]


class Balance(Solving):
    """Solves the output layer as the linear discriminant of old and new classes.

    Args:
        carrier: For a sample of the new data.
        old: The classes at the last `consolidate`.
        labels: Those of the sample.
        rows: The size of the new data.
    """

    def __init__(
        self, carrier: Carrier, old: Gaussians, labels: np.ndarray, rows: int, every_epoch: bool
    ) -> None:
        super().__init__(carrier.protection, every_epoch)
        self.carrier, self.old, self.labels, self.rows = carrier, old, labels[:ROWS], rows

    def solution(self) -> tuple[np.ndarray, np.ndarray]:
        old, after = self.carrier.carry(self.old)
        classes = old.plus(Gaussians.of(after, self.labels, self.layer.units, self.rows))
        return classes.first(self.layer.kernel.shape[0]).classifier()
