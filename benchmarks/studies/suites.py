"""The sequences of tasks: their data, net and training budget, the same for every method."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from keras import layers

from keras_conceptor import scenarios
from keras_conceptor.scenarios import Dataset, Task


def mlp(width: int) -> Callable[[], list[keras.Layer]]:
    return lambda: [layers.Flatten(), layers.Dense(width, "relu"), layers.Dense(width, "relu")]


def standardized_mlp() -> list[keras.Layer]:
    """Takes pixels as the published figures on permuted MNIST do: with mean 0 and variance 1."""
    mean, deviation = 0.1307, 0.3081
    return [layers.Rescaling(1 / deviation, -mean / deviation), *mlp(100)()]


def convnet(scale: float = 1.0) -> list[keras.Layer]:
    stack = []
    for filters in (32, 64, 96):
        stack += [
            layers.Conv2D(int(scale * filters), 3, padding="same"),
            layers.BatchNormalization(momentum=0.9),
        ]
        stack += [layers.ReLU(), layers.MaxPooling2D()]
    return [
        *stack,
        layers.Flatten(),
        layers.Dropout(0.2),
        layers.Dense(int(scale * 256), "relu"),
        layers.Dropout(0.3),
    ]


@dataclass(frozen=True)
class Suite:
    """`heads` is "separate", "shared", or "largest": separate, but tested with no task id.

    `head_rate` is the `rate_factor` of separate heads. Where runs are costly, settings are
    searched with the fields in `cheaper` replaced.
    """

    make_tasks: Callable[[Dataset, int], list[Task]]
    make_layers: Callable[[], list[keras.Layer]]
    units: int
    epochs: int
    rate: float
    heads: str = "separate"
    batch_size: int = 128
    data: str = "mnist"
    head_rate: float = 1.0
    steps_per_execution: int = 32
    cheaper: dict[str, Any] = field(default_factory=dict)

    def trunk(self, data: Dataset) -> keras.Model:
        return keras.Sequential([keras.Input(data.x_train.shape[1:]), *self.make_layers()])

    def loss(self) -> keras.Loss:
        if self.units == 1:
            return keras.losses.BinaryCrossentropy(from_logits=True)
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def head(self, units: int) -> keras.Layer:
        """A stock layer that starts, and learns under Adam, as a head of `TaskHeads` does."""
        if self.head_rate == 1:
            return layers.Dense(units)
        start = keras.initializers.VarianceScaling(self.head_rate**-4, "fan_avg", "uniform")
        dense = layers.Dense(units, kernel_initializer=start)
        return keras.Sequential([dense, layers.Rescaling(self.head_rate)])

    def compile(self, model: keras.Model, optimizer: keras.Optimizer, loss: Any) -> None:
        model.compile(optimizer, loss, steps_per_execution=self.steps_per_execution)

    def optimizer(self, examples: float | np.floating) -> keras.Optimizer:
        steps = self.epochs * -(-int(examples) // self.batch_size)
        return keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(self.rate, steps))


def _split(count: int) -> Callable[[Dataset, int], list[Task]]:
    return lambda data, seed: scenarios.split_by_class(data, count)


def _permuted(count: int) -> Callable[[Dataset, int], list[Task]]:
    return lambda data, seed: scenarios.permuted(data, count, seed)


SUITES = {
    "one_vs_all": Suite(
        lambda data, _: scenarios.one_vs_all(data), mlp(400), 1, 5, 2e-3, "largest"
    ),
    "disjoint": Suite(_split(2), mlp(400), 5, 8, 2e-3),
    "split": Suite(_split(5), mlp(400), 2, 4, 1e-3),
    "split_fashion": Suite(_split(5), mlp(400), 2, 4, 1e-3, data="fashion"),
    "permuted": Suite(_permuted(10), standardized_mlp, 10, 8, 1e-3, "shared", 64),
    "permuted_50": Suite(_permuted(50), standardized_mlp, 10, 2, 1e-3, "shared", 64),
    "split_cifar100": Suite(
        _split(10),
        convnet,
        10,
        6,
        1e-3,
        batch_size=64,
        data="cifar100",
        head_rate=5.0,
        steps_per_execution=1,
        cheaper={"make_layers": lambda: convnet(0.5)},
    ),
}
