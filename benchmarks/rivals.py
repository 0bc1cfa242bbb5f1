"""Other ways to learn tasks in turn, on stock Keras layers. Each has at most one setting."""

from typing import Any

import keras
import numpy as np
from keras import layers, ops
from suites import Suite

from keras_conceptor.scenarios import Dataset

Tensor = Any
_SAMPLES = 1000


class FineTuning:
    """Trains on each task with nothing to hold the old ones."""

    grid: tuple[float, ...] = ()

    def __init__(self, suite: Suite, data: Dataset, setting: float = 0.0) -> None:
        self.suite, self.setting, self.trunk = suite, setting, suite.trunk(data)
        self.heads: list[keras.Layer] = []
        self.rng = np.random.default_rng(0)

    def learn(self, x: np.ndarray, y: np.ndarray) -> None:
        is_shared = self.heads and self.suite.heads == "shared"
        self.heads.append(self.heads[0] if is_shared else layers.Dense(self.suite.units))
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
        model.compile(self.suite.optimizer(len(x)), loss)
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

    grid = (10.0, 100.0, 1000.0, 10000.0)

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
        """The mean squared gradient of single examples, with labels drawn from the model."""
        model, logits = self.model(), self.logits(-1, x)
        if self.suite.units == 1:
            y = (self.rng.logistic(size=logits.shape) < logits).astype(np.float32)
        else:
            y = (logits + self.rng.gumbel(size=logits.shape)).argmax(axis=1)

        def loss(values: list[Tensor], example: Tensor, label: Tensor) -> Tensor:
            with keras.StatelessScope(list(zip(weights, values, strict=True))):
                return self.suite.loss()(label[None], model(example[None]))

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

    grid = (0.3, 1.0, 3.0, 10.0)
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
        if self.suite.units == 1:
            taught, logits = (ops.concatenate([z, 0 * z], axis=-1) for z in (taught, logits))
        target = ops.softmax(taught / self.temperature)
        return -self.setting * ops.sum(target * ops.log_softmax(logits / self.temperature), (1, 2))


class GPM(FineTuning):
    """Gradient projection memory (Saha et al., 2021). The setting is the share of energy kept.

    The bias counts as a weight on a constant input. Adam's finished step is projected, since its
    scaling would undo a projection of the gradient.
    """

    grid = (0.9, 0.95, 0.98, 0.995)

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
            (layer, np.array(_matrix(layer)), self.bases[id(layer)].astype(np.float32))
            for layer in self.shared_layers()
            if id(layer) in self.bases
        ]

        def projected_step(*args: Any, **kwargs: Any) -> None:
            step(*args, **kwargs)
            for layer, start, basis in held:
                matrix = _matrix(layer)
                matrix -= ops.matmul(basis, ops.matmul(basis.T, matrix - start))
                layer.kernel.assign(ops.reshape(matrix[:-1], layer.kernel.shape))
                layer.bias.assign(matrix[-1])

        optimizer.apply = projected_step
        model.compile(optimizer, loss)
        model.fit(x, y, self.suite.batch_size, self.suite.epochs, verbose=0)


def _matrix(layer: keras.Layer) -> Tensor:
    kernel = ops.reshape(layer.kernel, (-1, layer.bias.shape[0]))
    return ops.concatenate([kernel, ops.expand_dims(layer.bias, 0)])


RIVALS: dict[str, type[FineTuning]] = {
    "finetune": FineTuning,
    "last_layer": LastLayer,
    "ewc": OnlineEWC,
    "lwf": LwF,
    "gpm": GPM,
}
