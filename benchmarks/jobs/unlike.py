"""Ten unlike updates of a trained model. The default was chosen on the first five."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

from benchmarks import corpora
from benchmarks.job import ON_LOGITS, Job, Predict, Scores
from benchmarks.runner import FLAGS
from keras_conceptor.scenarios import Dataset, accuracy

Pair = tuple[Dataset, Dataset]
_ROWS = 12_000


def pair(
    tasks: Callable[[], Pair], trunk: Callable[[Any], Any], units: int, *schedule: Any, **more: Any
) -> Callable[[], Job]:
    """An old task and a new one. `schedule` is the epochs and the rate; 1 unit is a regression."""

    def job() -> Job:
        old, new = tasks()

        def build(width: int) -> keras.Model:
            inputs = keras.Input(old.x_train.shape[1:], dtype=old.x_train.dtype.name)
            return keras.Model(inputs, layers.Dense(width)(trunk(inputs)))

        def score(predict: Predict, _: int) -> Scores:
            return {
                "old": points(predict(old.x_test)[:, :units], old.y_test),
                "new": points(predict(new.x_test)[:, -units:], new.y_test),
            }

        parts = [(each.x_train, each.y_train) for each in (old, new)]
        loss, held = "mse" if units == 1 else ON_LOGITS, (old.x_test[:2000], old.y_test[:2000])
        made = Job(build, parts, [units] * 2, score, loss, *schedule)
        return dataclasses.replace(made, gives_labels=False, held=held, **more)

    return job


def points(outputs: np.ndarray, y: np.ndarray) -> float:
    """Accuracy, or 100 R² for regression."""
    if outputs.shape[1] > 1:
        return accuracy(outputs, y)
    return float(100 * (1 - np.mean((outputs.ravel() - y.ravel()) ** 2) / y.var()))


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
    "shallow": pair(changed(shuffled), dense(128), 10, 6, 2e-3),
    "deep": pair(changed(upside_down), dense(*[96] * 7), 10, 8, 2e-3, decays=True),
    "raw": pair(changed(shuffled, scale=255), dense(128, 128), 10, 8, 1e-3),
    "transformer": pair(intents, transformer, 30, 8, 5e-3, has_heads=True),
    "regression": pair(days, dense(64, 32), 1, 10, 3e-3),
    "convolutional": pair(changed(lambda x: x.mT), convolutional, 10, 4, 2e-3),
    "recurrent": pair(changed(upside_down), lambda x: layers.LSTM(48)(x), 10, 6, 1e-2, decays=True),
    "residual": pair(digits_then_clothes, residual, 10, 4, 2e-3, has_heads=True),
    "sgd": pair(
        changed(shuffled, "fashion"),
        dense(128, 128),
        10,
        8,
        0.05,
        decays=True,
        optimizer=functools.partial(keras.optimizers.SGD, momentum=0.9),
    ),
    "sensors": pair(months, dense(128, 64), 6, 20, 1e-3, is_familiar=True),
}
