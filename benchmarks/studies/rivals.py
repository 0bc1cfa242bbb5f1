"""Other ways to learn tasks in turn, on stock Keras layers. Each has at most one setting."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from benchmarks.studies.suites import Suite
from keras_conceptor.scenarios import Dataset

Tensor = Any
_SAMPLES = 1000


class FineTuning:
    """Trains on each task with nothing to hold the old ones."""

    #: The values of the setting, and those at which the search begins.
    grid: tuple[float, ...] = ()
    starts: tuple[float, ...] = ()

    def __init__(self, suite: Suite, data: Dataset, setting: float = 0.0) -> None:
        self.suite, self.setting, self.trunk = suite, setting, suite.trunk(data)
        self.heads: list[keras.Layer] = []
        self.rng = np.random.default_rng(0)

    def learn(self, x: np.ndarray, y: np.ndarray) -> None:
        is_shared = self.heads and self.suite.heads == "shared"
        self.heads.append(self.heads[0] if is_shared else self.suite.head(self.suite.units))
        self.fit(x, y)
        self.remember(x[self.rng.permutation(len(x))[:_SAMPLES]])

    def model(self, task: int = -1) -> keras.Model:
        return keras.Sequential([self.trunk.inputs[0], self.trunk, self.heads[task]])

    def logits(self, task: int, x: np.ndarray) -> np.ndarray:
        parts = (self.trunk(x[start : start + 1000]) for start in range(0, len(x), 1000))
        return np.concatenate([self.heads[task](part) for part in parts])

    def fit(self, x: np.ndarray, y: np.ndarray) -> None:
        self.train(self.model(), x, y, self.suite.loss())

    def train(self, model: keras.Model, x: np.ndarray, y: Any, loss: Any) -> None:
        self.suite.compile(model, self.suite.optimizer(len(x)), loss)
        model.fit(x, y, self.suite.batch_size, self.suite.epochs, verbose=0)

    def remember(self, x: np.ndarray) -> None:
        """Called after each task with a sample of its inputs."""

    def freeze_normalization(self) -> None:
        for layer in self.trunk.layers:
            if isinstance(layer, layers.BatchNormalization):
                layer.trainable = False

    def shared_layers(self) -> list[keras.Layer]:
        shared = [*self.trunk.layers, *self.heads[: self.suite.heads == "shared"]]
        return [layer for layer in shared if layer.trainable_weights]


class LastLayer(FineTuning):
    def remember(self, x: np.ndarray) -> None:
        self.trunk.trainable = False


class OnlineEWC(FineTuning):
    """Elastic weight consolidation with one running Fisher diagonal (Schwarz et al., 2018)."""

    grid = tuple(10.0**power for power in range(10))
    starts = (100.0, 1e5)  # Accuracy can peak twice.

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.fisher: dict[int, np.ndarray] = {}

    def remember(self, x: np.ndarray) -> None:
        self.freeze_normalization()
        weights = [weight for layer in self.shared_layers() for weight in layer.trainable_weights]
        for weight, fisher in zip(weights, self._fisher(weights, x), strict=True):
            self.fisher[id(weight)] = self.fisher.get(id(weight), 0) + fisher
            weight.regularizer = self._spring(np.array(weight), self.fisher[id(weight)])

    def _spring(self, anchor: np.ndarray, fisher: np.ndarray) -> Any:
        return lambda w: self.setting / 2 * ops.sum(fisher * ops.square(w - anchor))

    def _fisher(self, weights: list[keras.Variable], x: np.ndarray) -> list[np.ndarray]:
        """The mean squared gradient of single examples, expected over the model's own answers.

        Drawn labels would nearly all be right, and leave a few examples to make the whole sum. A
        random vector with the covariance of their gradients has the same mean and far less noise.
        """
        model, logits = self.model(), self.logits(-1, x)
        p = np.array(ops.softmax(_with_zero_logit(logits)))
        y = np.sqrt(p) * self.rng.choice(np.array([-1, 1], np.float32), p.shape)
        y = (y - p * y.sum(axis=1, keepdims=True))[:, : self.suite.units]

        def loss(values: list[Tensor], example: Tensor, vector: Tensor) -> Tensor:
            with keras.StatelessScope(list(zip(weights, values, strict=True))):
                return ops.sum(vector * model(example[None]))

        values = [ops.convert_to_tensor(weight) for weight in weights]
        sums = [np.zeros(weight.shape, np.float32) for weight in weights]
        for start in range(0, len(x), 50):
            batch = [ops.convert_to_tensor(part[start : start + 50]) for part in (x, y)]
            gradients = ops.vectorized_map(lambda pair: ops.grad(loss)(values, *pair), batch)
            for total, gradient in zip(sums, gradients, strict=True):
                total += np.einsum("i...,i...->...", gradient, gradient)
        return [total / len(x) for total in sums]


class LwF(FineTuning):
    """Learning without forgetting (Li and Hoiem, 2016): old heads keep their answers."""

    grid = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0)
    starts = (1.0,)
    temperature = 2.0

    def fit(self, x: np.ndarray, y: np.ndarray) -> None:
        old = self.heads[:-1][: 1 if self.suite.heads == "shared" else None]
        if not old:
            super().fit(x, y)
            return
        self.freeze_normalization()
        inputs = keras.Input(x.shape[1:])
        features = self.trunk(inputs)
        stacked = ops.stack([head(features) for head in old], axis=1)
        taught = keras.Model(inputs, stacked).predict(x, batch_size=1000, verbose=0)
        model = keras.Model(inputs, [self.heads[-1](features), stacked])
        self.train(model, x, [y, taught], [self.suite.loss(), self._distillation])

    def _distillation(self, taught: Tensor, logits: Tensor) -> Tensor:
        taught, logits = _with_zero_logit(taught), _with_zero_logit(logits)
        target = ops.softmax(taught / self.temperature)
        return -self.setting * ops.sum(target * ops.log_softmax(logits / self.temperature), (1, 2))


class GPM(FineTuning):
    """Gradient projection memory (Saha et al., 2021). The setting is the share of energy kept.

    The bias counts as a weight on a constant input. Adam's finished step is projected, since its
    scaling would undo a projection of the gradient.
    """

    grid = (0.1, 0.3, 0.5, 0.8, 0.9, 0.95, 0.98, 0.995, 0.999)
    starts = (0.95,)
    projects_gradient = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.bases: dict[int, np.ndarray] = {}

    def remember(self, x: np.ndarray) -> None:
        self.freeze_normalization()
        for layer in [*self.trunk.layers, self.heads[-1]]:
            if layer in self.shared_layers():
                self._extend(layer, x)
            x = np.array(layer(x))

    def _extend(self, layer: keras.Layer, x: np.ndarray) -> None:
        if isinstance(layer, layers.Conv2D):
            patches = ops.image.extract_patches(
                x[:100], layer.kernel_size, 1, padding=layer.padding
            )
            x = np.array(patches).reshape(-1, patches.shape[-1])
        rows = np.hstack([x, np.ones((len(x), 1))])
        basis = self.bases.get(id(layer), np.zeros((rows.shape[1], 0)))
        rest = rows - rows @ basis @ basis.T
        energy, directions = (part[..., ::-1] for part in np.linalg.eigh(rest.T @ rest))
        missing = np.cumsum(energy[::-1])[::-1] > (1 - self.setting) * np.sum(rows**2)
        self.bases[id(layer)] = np.hstack([basis, directions[:, missing]])

    def train(self, model: keras.Model, x: np.ndarray, y: Any, loss: Any) -> None:
        optimizer = self.suite.optimizer(len(x))
        step = optimizer.apply
        held = [
            (layer.weights, layer.get_weights(), self.bases[id(layer)].astype(np.float32))
            for layer in self.shared_layers()
            if id(layer) in self.bases
        ]

        def free_part(basis: np.ndarray, kernel: Tensor, bias: Tensor) -> list[Tensor]:
            matrix = ops.concatenate([ops.reshape(kernel, (-1, bias.shape[0])), bias[None]])
            matrix -= ops.matmul(basis, ops.matmul(basis.T, matrix))
            return [ops.reshape(matrix[:-1], kernel.shape), matrix[-1]]

        def projected_step(gradients: list[Tensor], variables: Any = None) -> None:
            by_weight = dict(zip(map(id, model.trainable_weights), gradients, strict=True))
            for (kernel, bias), _, basis in held if self.projects_gradient else ():
                keys = id(kernel), id(bias)
                free = free_part(basis, *(by_weight[key] for key in keys))
                by_weight.update(zip(keys, free, strict=True))
            step(list(by_weight.values()), variables)
            for (kernel, bias), start, basis in held:
                free = free_part(basis, kernel - start[0], bias - start[1])
                kernel.assign(start[0] + free[0])
                bias.assign(start[1] + free[1])

        optimizer.apply = projected_step
        self.suite.compile(model, optimizer, loss)
        model.fit(x, y, self.suite.batch_size, self.suite.epochs, verbose=0)


class GradientGPM(GPM):
    """Projects the gradient too, so that Adam sees only its free part."""

    projects_gradient = True


def _with_zero_logit(logits: Tensor) -> Tensor:
    """A single logit as the two of a softmax."""
    return ops.concatenate([logits, 0 * logits], axis=-1) if logits.shape[-1] == 1 else logits


def climb(
    grid: Sequence[float], starts: Sequence[float], score: Callable[[float], float]
) -> dict[float, float]:
    """Scores `starts`, then both neighbours of the best, until it has none untried."""
    scores: dict[float, float] = {}
    untried = list(starts)
    while untried:
        scores |= {value: score(value) for value in untried}
        best = grid.index(max(scores, key=lambda value: scores[value]))
        untried = [value for value in grid[max(best - 1, 0) : best + 2] if value not in scores]
    return scores


RIVALS: dict[str, type[FineTuning]] = {
    "finetune": FineTuning,
    "last_layer": LastLayer,
    "ewc": OnlineEWC,
    "lwf": LwF,
    "gpm": GPM,
    "gpm_gradient": GradientGPM,
}
