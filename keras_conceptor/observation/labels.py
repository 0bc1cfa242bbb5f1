"""Labels of any form that Keras takes, as one for each position of an output."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from keras_conceptor.state.output_loss import OutputLoss


@dataclass(frozen=True)
class Labels:
    """The labels of one output. An output of one vector for each example has one position.

    Attributes:
        values: A class for each position; or a row of `width` targets, along the last axis.
        weights: What each position counts; 0 if it is to be ignored.
    """

    values: np.ndarray
    weights: np.ndarray
    width: int

    @classmethod
    def read(
        cls, loss: OutputLoss, y: np.ndarray | None, weights: np.ndarray | None, shape: tuple
    ) -> Labels | None:
        """`None` if they are not for scores of that rank and width, with the classes last."""
        rank, width = len(shape), shape[-1]
        if y is None or y.dtype.kind not in "biufV" or not loss.aligned:
            return None
        y = np.moveaxis(y, loss.axis, -1) if y.ndim == rank else y[..., None]
        if y.ndim != rank:
            return None
        counts = np.ones(y.shape[:-1], np.float32)
        if loss.family == "softmax" and y.shape[-1] == 1 and width > 1:
            y = y[..., 0].astype(np.int64)
            counts *= (y >= 0) & (y != loss.ignored)
            y = np.where(counts > 0, y, 0)
            if y.max(initial=0) >= width:
                return None
        else:
            y = y.astype(np.float32)
            if y.shape[-1] != width or (loss.of_classes and not np.all((y >= 0) & (y <= 1))):
                return None  # A loss of the user's own may take other values as marks.
        if weights is not None:
            weights = weights.mean(axis=tuple(range(counts.ndim, weights.ndim)), dtype=np.float32)
            counts *= weights.reshape(weights.shape + (1,) * (counts.ndim - weights.ndim))
        return cls(y, counts, width)

    @classmethod
    def predicted(cls, loss: OutputLoss, scores: np.ndarray, weights: np.ndarray) -> Labels:
        """The model's own answers, for data that has no labels. `weights` is by example."""
        values = scores.argmax(axis=-1) if loss.family == "softmax" else scores
        values = (1 + np.tanh(scores / 2)) / 2 if loss.family == "sigmoid" else values
        return cls(values, (np.ones(scores.shape[:-1], "f").T * weights).T, scores.shape[-1])

    @property
    def is_sparse(self) -> bool:
        return self.values.ndim == self.weights.ndim

    def __getitem__(self, rows: slice) -> Labels:
        return Labels(self.values[rows], self.weights[rows], self.width)

    def masked(self, mask: np.ndarray | None) -> Labels:
        if mask is None or mask.shape != self.weights.shape:
            return self
        return Labels(self.values, self.weights * mask, self.width)

    def dense(self) -> np.ndarray:
        if not self.is_sparse:
            return self.values
        return (self.values[..., None] == np.arange(self.width)).astype(np.float32)

    def sums(self) -> np.ndarray:
        """By class, the weighted sum over all positions."""
        if self.is_sparse:
            return np.bincount(self.values.ravel(), self.weights.ravel(), self.width)
        return (self.weights.ravel() @ self.values.reshape(-1, self.width)).astype(np.float64)

    def classes(self, loss: OutputLoss) -> np.ndarray:
        """One for each position. Under sigmoids it is the last label that is on, or else -1."""
        if self.is_sparse:
            return self.values
        if loss.family == "softmax":
            return self.values.argmax(axis=-1)
        is_on = (self.values > 0.5) & loss.of_classes
        return (is_on * np.arange(1, self.width + 1)).max(axis=-1) - 1
