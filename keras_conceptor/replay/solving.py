"""An output layer that is solved, not left where the last steps of training happened to put it."""

from typing import Any

import keras
import numpy as np

from keras_conceptor.protection.state import Protection
from keras_conceptor.replay import answers, encoding
from keras_conceptor.replay.memory import ReplayMemory

ROWS = 4096
# The pull towards the trained weights, as a share of the features' mean square.
_RIDGE = 1e-3


class Solving(keras.callbacks.Callback):
    """Solves the output layer whenever anything looks at the model, and at the end.

    Training goes on from the trained layer, so looking does not change its course.

    Args:
        protection: That of the model.
        every_epoch: Whether other callbacks are watching.
    """

    def __init__(self, protection: Protection, every_epoch: bool) -> None:
        super().__init__()
        self.protection, self.every_epoch = protection, every_epoch
        self.layer: Any = answers.last_layer(protection)
        self.trained: list[np.ndarray] | None = None
        self.is_due = False

    def solution(self) -> tuple[np.ndarray, np.ndarray]:
        """The kernel and the bias."""
        raise NotImplementedError

    def solve(self) -> None:
        if self.is_due and self.model is not None:  # Asking for the model syncs JAX's state.
            solution, self.trained, self.is_due = self.solution(), self.layer.get_weights(), False
            self.layer.set_weights([each.astype(self.layer.variable_dtype) for each in solution])

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self.model is not None and self.trained is not None:
            self.layer.set_weights(self.trained)
        self.trained, self.is_due = None, True

    def on_test_begin(self, logs: Any = None) -> None:
        self.solve()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.every_epoch:
            self.solve()

    def on_train_end(self, logs: Any = None) -> None:
        self.solve()


class LeastSquares(Solving):
    """For squared error: on the new data, and on look-alikes with the answers that they had.

    Unlike a class, a number shows every shift of the last steps, and `consolidate` would keep it.

    Args:
        entries, targets: A sample of the new data.
        weight: What the look-alikes count, if that sample counts 1.
    """

    def __init__(
        self,
        protection: Protection,
        every_epoch: bool,
        entries: list[np.ndarray],
        targets: np.ndarray,
        weight: float,
    ) -> None:
        super().__init__(protection, every_epoch)
        summary = ReplayMemory.of(protection)
        rng = np.random.default_rng(protection.progress.consolidations)
        draws = summary.draw(summary.masses, ROWS, 1.0, rng)[0]
        old = encoding.decode(protection.model, summary.codes, draws)
        answered = answers.find(protection, old, last=True, centred=True).scores[0]
        self.parts = [([x[:ROWS] for x in entries], targets[:ROWS], 1.0), (old, answered, weight)]

    def solution(self) -> tuple[np.ndarray, np.ndarray]:
        matrix = np.vstack(self.layer.get_weights()).astype(np.float64)
        gram, pull = np.zeros((len(matrix), len(matrix))), np.zeros(matrix.shape)
        for entries, targets, weight in self.parts:
            features = answers.find(self.protection, entries).features
            rows = np.hstack([features, np.ones((len(features), 1))])
            gram += weight * rows.T @ rows / len(rows)
            pull += weight * rows.T @ (targets - rows @ matrix) / len(rows)
        matrix += np.linalg.solve(gram + _RIDGE * np.diag(gram).mean() * np.eye(len(gram)), pull)
        return matrix[:-1], matrix[-1]
