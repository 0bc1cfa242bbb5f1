"""A `Job` is a net, data that arrives in parts, and a way to score the result."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

Data = tuple[np.ndarray, np.ndarray]
Predict = Callable[[np.ndarray], np.ndarray]
Scores = dict[str, float]
ON_LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@dataclass(eq=False)
class Job:
    """Scores are in points. Higher is better, unless one is named "error".

    Attributes:
        build: The net, from the width of its output.
        parts: Inputs and complete labels, in the order of their arrival.
        widths: The output's width at each part.
        score: Named scores, from the predicting function and the index of the part just learned.
        marks: The labels that the updates get, from the complete ones that retraining has.
        feed: `fit`'s arguments, from inputs and labels.
        inputs: What the net takes, from rows of the parts.
        every: Whether to score after each update and take the mean, or only at the end.
        beside_first: More scores, from the predicting function and that of the first model.
        decays: Whether the rate falls along a cosine in each `fit`.
        has_heads: Whether each part has its own head. `score` then sees them side by side.
        gives_labels: Whether `consolidate` gets the labels.
        held: Rows like those of the first part, on which nothing is trained.
        is_familiar: Whether the first model knows the classes of the second part's rows.
    """

    build: Callable[[int], keras.Model]
    parts: list[Data]
    widths: list[int]
    score: Callable[[Predict, int], Scores]
    loss: Any = "sparse_categorical_crossentropy"
    epochs: int = 8
    rate: float = 3e-3
    batch: int = 64
    marks: Callable[[np.ndarray], np.ndarray] = lambda y: y
    feed: Callable[[np.ndarray, np.ndarray], dict[str, Any]] | None = None
    inputs: Callable[[np.ndarray], Any] = lambda x: x
    every: bool = False
    beside_first: Callable[[Predict, Predict], Scores] | None = None
    optimizer: Callable[[Any], keras.Optimizer] = keras.optimizers.Adam
    decays: bool = False
    has_heads: bool = False
    gives_labels: bool = True
    held: Data | None = None
    is_familiar: bool = False

    def ready(self, model: keras.Model, rows: int = 1) -> keras.Model:
        """Compiles the model for a `fit` on that many rows."""
        steps = self.epochs * -(-rows // self.batch)
        rate = (
            keras.optimizers.schedules.CosineDecay(self.rate, steps) if self.decays else self.rate
        )
        model.compile(self.optimizer(rate), self.loss)
        return model

    def fit(self, model: keras.Model, data: Data, step: int) -> keras.Model:
        x, y = data[0], self.narrow(data[1], step)
        given = self.feed(x, y) if self.feed else {"x": x, "y": y, "batch_size": self.batch}
        model = self.ready(model, len(y)) if self.decays else model
        model.fit(**given, epochs=self.epochs, verbose=0)
        return model

    def narrow(self, y: np.ndarray, step: int) -> np.ndarray:
        """Without the classes that come later: no column for them, or background in their place."""
        if y.ndim == 1 or self.widths[step] == self.widths[-1]:
            return y
        if self.loss == "sparse_categorical_crossentropy":
            return y * (y < self.widths[step])
        return y[..., : self.widths[step]]

    def updates(self) -> Iterator[tuple[int, Data]]:
        return ((step, (x, self.marks(y))) for step, (x, y) in enumerate(self.parts) if step)

    def is_scored(self, step: int) -> bool:
        return self.every or step == len(self.parts) - 1


def joined(parts: list[Data]) -> Data:
    return np.concatenate([x for x, _ in parts]), np.concatenate([y for _, y in parts])


def rows(data: Data, which: Any) -> Data:
    return data[0][which], data[1][which]
