"""A softmax layer that training has left far from its best, and that is solved on its features."""

from typing import Any

import numpy as np
from keras import ops

from keras_conceptor.algebra import discriminant
from keras_conceptor.protection import optimizers
from keras_conceptor.protection.state import Protection
from keras_conceptor.replay import answers, encoding
from keras_conceptor.replay.memory import SPREAD, ReplayMemory
from keras_conceptor.replay.solving import ROWS, Solving

# The shares of the new data that a layer gets right if it has learned it, and if it has not.
_LEARNED, _UNLEARNED = 0.95, 0.5
# By how much a solved layer must be more accurate, for new classes and for the same ones.
_MARGIN, _FINE_MARGIN = 0.02, 0.002
# Training is too short for a layer whose weights it can move by less than this times their size.
_REACH = 3.0
# The rows that tell how much has been learned, and those that balance a class, or a few classes.
_GLANCE, _PER_CLASS, _FEWEST = 256, 64, 1024

#: Features, labels and weights.
Rows = tuple[np.ndarray, np.ndarray, np.ndarray]


class _Softmax(Solving):
    """Solves on the new data and on look-alikes.

    Args:
        entries, labels: A sample of the new data.
        weights: What each component of the summary counts, if that sample counts 1.
    """

    def __init__(
        self,
        protection: Protection,
        every_epoch: bool,
        entries: list[np.ndarray],
        labels: np.ndarray,
        weights: np.ndarray,
    ) -> None:
        super().__init__(protection, every_epoch)
        self.entries, self.labels = [x[:ROWS] for x in entries], labels[:ROWS]
        self.weights = weights

    def rows(self, spread: float, most: int = ROWS) -> Rows:
        """Of the new data, and of look-alikes that are drawn `spread` times as wide."""
        protection, summary = self.protection, ReplayMemory.of(self.protection)
        rng = np.random.default_rng(protection.progress.consolidations)
        draws, marks = summary.draw(self.weights, most, spread, rng)
        new, count = [x[:most] for x in self.entries], min(len(self.labels), most)
        parts = (new, encoding.decode(protection.model, summary.codes, draws))
        features = np.vstack([answers.find(protection, each).features for each in parts])
        labels = np.concatenate([self.labels[:most], marks[:, 1]])
        return features, labels, np.repeat([1 / count, self.weights.sum() / most], [count, most])


class Settling(_Softmax):
    """For the noise of the last steps, each of which has rehearsed only a few look-alikes.

    The gain is small beside the cost of solving at every epoch, so this waits for the end.
    """

    def on_test_begin(self, logs: Any = None) -> None:
        pass

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        pass

    def solution(self) -> tuple[np.ndarray, np.ndarray]:
        (kernel, bias), rows = self.layer.get_weights(), self.rows(1.0)
        needed = _accuracy(rows, kernel, bias) + _FINE_MARGIN
        if needed < 1:
            solved = discriminant.logistic(*rows, len(bias))
            if _accuracy(rows, *solved) > needed:
                return solved
        return kernel, bias


class CatchUp(_Softmax):
    """For new classes, whose weights a low rate cannot grow to the size of the old ones.

    A layer that keeps up has only its biases solved, since the last steps tip it to one side.

    Args:
        steps: Of the training to come.
    """

    def __init__(self, *arguments: Any, steps: float) -> None:
        super().__init__(*arguments)
        rates = (each.learning_rate for each in optimizers.leaves(self.protection.model))
        rate = max((float(ops.convert_to_numpy(each)) for each in rates), default=np.inf)
        size = np.sqrt(np.mean(np.square(self.layer.get_weights()[0])))
        self.needs_head_start = steps * rate < _REACH * size

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Behind a layer that lags, the trunk would bend its features to make up for it."""
        if self.needs_head_start:
            self.is_due, self.needs_head_start = True, False
            self.solve()
            self.trained = None
        super().on_epoch_begin(epoch, logs)

    def solution(self) -> tuple[np.ndarray, np.ndarray]:
        kernel, bias = self.layer.get_weights()
        glance = answers.find(self.protection, [x[:_GLANCE] for x in self.entries]).scores[0]
        right = np.mean(glance.argmax(axis=1) == self.labels[:_GLANCE])
        if right < _LEARNED:
            rows = self.rows(SPREAD)
            if right <= _UNLEARNED or _lags(rows, kernel, bias):
                return discriminant.logistic(*rows, len(bias))
        # Draws of words cannot be widened, and biases that are solved on them are no better.
        if ReplayMemory.of(self.protection).components[0].tokens:
            return kernel, bias
        count = min(max(_PER_CLASS * len(bias), _FEWEST), ROWS)
        features, labels, weights = self.rows(SPREAD, count)
        return kernel, bias + discriminant.balancing(features @ kernel + bias, labels, weights)


def _lags(rows: Rows, kernel: np.ndarray, bias: np.ndarray) -> bool:
    """Whether a linear discriminant of half the rows is clearly better on the other half."""
    features, labels, weights = rows
    trial = discriminant.Gaussians.of(features[::2], labels[::2], len(bias), 1.0).classifier()
    held_out = features[1::2], labels[1::2], weights[1::2]
    return _accuracy(held_out, *trial) >= _accuracy(held_out, kernel, bias) + _MARGIN


def _accuracy(rows: Rows, kernel: np.ndarray, bias: np.ndarray) -> float:
    features, labels, weights = rows
    return float(np.average((features @ kernel + bias).argmax(axis=1) == labels, weights=weights))
