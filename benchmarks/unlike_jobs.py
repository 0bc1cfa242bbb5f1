"""Ten unlike updates of a trained model. The default was chosen on the first five."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import corpora
import keras
import numpy as np
from harness.experiment import FLAGS
from keras import layers

import keras_conceptor as kc
from keras_conceptor.scenarios import Dataset, accuracy

Pair = tuple[Dataset, Dataset]
_ROWS = 12_000
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@dataclasses.dataclass(frozen=True)
class Job:
    """An old task and a new one, and a trunk. `units` is 1 for regression."""

    about: str
    tasks: Callable[[], Pair]
    trunk: Callable[[Any], Any]
    units: int
    epochs: int
    rate: float
    has_heads: bool = False
    decays: bool = False
    uses_sgd: bool = False

    def build(self, head: keras.Layer) -> keras.Model:
        x = self.tasks()[0].x_train
        inputs = keras.Input(x.shape[1:], dtype=x.dtype.name)
        return keras.Model(inputs, head(self.trunk(inputs)))

    def ready(self, model: keras.Model, rows: int, loss: Any = None) -> keras.Model:
        falling = keras.optimizers.schedules.CosineDecay(self.rate, self.epochs * -(-rows // 64))
        rate = falling if self.decays else self.rate
        optimizer = (
            keras.optimizers.SGD(rate, 0.9) if self.uses_sgd else keras.optimizers.Adam(rate)
        )
        model.compile(optimizer, loss or ("mse" if self.units == 1 else LOSS))
        return model

    def fit(
        self, model: keras.Model, x: np.ndarray, y: np.ndarray, loss: Any = None
    ) -> keras.Model:
        self.ready(model, len(x), loss).fit(x, y, batch_size=64, epochs=self.epochs, verbose=0)
        return model

    def to_protect(self, seed: int) -> keras.Model:
        """The `trained` model, with `TaskHeads` if the job has a head for each task."""
        if not self.has_heads:
            return trained(self, seed)
        weights, model = trained(self, seed).get_weights(), self.build(kc.TaskHeads(self.units))
        for variable, value in zip(model.trainable_variables, weights, strict=True):
            variable.assign(value)
        return model

    def scores(self, model: keras.Model) -> dict[str, float]:
        """Of a protected model that has just learned the new task."""
        old, new = self.tasks()
        learned = score(model, new)
        model.select_task(0)
        return {"old": score(model, old), "new": learned}


@functools.lru_cache(maxsize=1)
def trained(job: Job, seed: int) -> keras.Model:
    """Every update starts from this stock model, and leaves it as it is."""
    keras.utils.set_random_seed(seed)
    old = job.tasks()[0]
    return job.fit(job.build(layers.Dense(job.units)), old.x_train, old.y_train)


def score(model: keras.Model, data: Dataset, columns: slice = slice(None)) -> float:
    """Accuracy, or 100 R² for regression."""
    found, y = model.predict(data.x_test, batch_size=1000, verbose=0)[:, columns], data.y_test
    if found.shape[1] > 1:
        return accuracy(found, y)
    return float(100 * (1 - np.mean((found.ravel() - y.ravel()) ** 2) / y.var()))


def pictures(name: str = "mnist", change: Callable[[np.ndarray], np.ndarray] = np.copy) -> Dataset:
    """At half the resolution."""
    data = corpora.images(FLAGS.data, name, FLAGS.validate)
    small = (
        x.reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4)) for x in (data.x_train[:_ROWS], data.x_test)
    )
    train, test = map(change, small)
    return Dataset(train, data.y_train[:_ROWS], test, data.y_test)


def shuffled(x: np.ndarray) -> np.ndarray:
    return x.reshape(len(x), -1)[:, np.random.default_rng(0).permutation(x[0].size)].reshape(
        x.shape
    )


def changed(
    change: Callable[[np.ndarray], np.ndarray], name: str = "mnist", scale: int = 1
) -> Callable[[], Pair]:
    return functools.cache(
        lambda: (
            pictures(name, lambda x: scale * x),
            pictures(name, lambda x: scale * change(x)),
        )
    )


def intents() -> Pair:
    data = corpora.intents(FLAGS.data, FLAGS.validate)

    def part(start: int) -> Dataset:
        train, test = ((y >= start) & (y < start + 30) for y in (data.y_train, data.y_test))
        x_train, x_test = data.x_train[train, :20], data.x_test[test, :20]
        return Dataset(x_train, data.y_train[train] - start, x_test, data.y_test[test] - start)

    return part(0), part(30)


def days() -> Pair:
    old, new = (corpora.rentals(FLAGS.data, each, FLAGS.validate) for each in (True, False))
    return old, new


def months() -> Pair:
    old, new = (corpora.gases(FLAGS.data, each, FLAGS.validate) for each in ((1, 2, 3), (8, 9)))
    return old, new


def dense(*widths: int) -> Callable[[Any], Any]:
    def trunk(x: Any) -> Any:
        x = layers.Flatten()(x)
        for width in widths:
            x = layers.Dense(width, "relu")(x)
        return x

    return trunk


def residual(x: Any) -> Any:
    x = layers.Dense(64)(layers.Flatten()(x))
    for _ in range(5):
        x = layers.Add()(
            [x, layers.Dense(64)(layers.Dense(64, "relu")(layers.LayerNormalization()(x)))]
        )
    return layers.LayerNormalization()(x)


def convolutional(x: Any) -> Any:
    x = layers.Reshape((14, 14, 1))(x)
    for filters in (16, 32):
        x = layers.MaxPooling2D()(layers.Conv2D(filters, 3, padding="same", activation="relu")(x))
    return dense(64)(x)


def transformer(ids: Any) -> Any:
    x = layers.Embedding(2600, 32, mask_zero=True)(ids)
    x = layers.LayerNormalization()(layers.Add()([x, layers.MultiHeadAttention(2, 16)(x, x)]))
    x = layers.LayerNormalization()(
        layers.Add()([x, layers.Dense(32)(layers.Dense(64, "gelu")(x))])
    )
    return layers.GlobalAveragePooling1D()(x, mask=keras.ops.not_equal(ids, 0))


def upside_down(x: np.ndarray) -> np.ndarray:
    return x[:, ::-1]


@functools.cache
def digits_then_clothes() -> Pair:
    return pictures(), pictures("fashion")


JOBS = {
    "shallow": Job("Digits, then shuffled; 2 layers", changed(shuffled), dense(128), 10, 6, 2e-3),
    "deep": Job(
        "Digits, then upside down; 8 layers; decaying rate",
        changed(upside_down),
        dense(*[96] * 7),
        10,
        8,
        2e-3,
        decays=True,
    ),
    "raw": Job(
        "Pixels from 0 to 255, then shuffled; 3 layers",
        changed(shuffled, scale=255),
        dense(128, 128),
        10,
        8,
        1e-3,
    ),
    "transformer": Job(
        "30 intents, then 30 others; a Transformer; two heads",
        intents,
        transformer,
        30,
        8,
        5e-3,
        has_heads=True,
    ),
    "regression": Job(
        "Rentals on working days, then on others; 3 layers", days, dense(64, 32), 1, 10, 3e-3
    ),
    "convolutional": Job(
        "Digits, then transposed; 2 convolutions and 2 layers",
        changed(lambda x: x.mT),
        convolutional,
        10,
        4,
        2e-3,
    ),
    "recurrent": Job(
        "Digits row by row, then upside down; an LSTM; decaying rate",
        changed(upside_down),
        lambda x: layers.LSTM(48)(x),
        10,
        6,
        1e-2,
        decays=True,
    ),
    "residual": Job(
        "Digits, then clothes; 12 residual layers; two heads",
        digits_then_clothes,
        residual,
        10,
        4,
        2e-3,
        has_heads=True,
    ),
    "sgd": Job(
        "Clothes, then shuffled; 3 layers; SGD, decaying rate",
        changed(shuffled, "fashion"),
        dense(128, 128),
        10,
        8,
        0.05,
        decays=True,
        uses_sgd=True,
    ),
    "sensors": Job(
        "Gas sensors, then two years later; 3 layers", months, dense(128, 64), 6, 20, 1e-3
    ),
}
