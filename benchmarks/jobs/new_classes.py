"""Classes that arrive in steps, in one softmax: accuracy over all of them, at the end."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

from benchmarks import corpora
from benchmarks.job import ON_LOGITS, Job, Predict, Scores
from benchmarks.jobs.parts import by_class
from benchmarks.runner import FLAGS
from benchmarks.studies.suites import convnet, mlp
from keras_conceptor.scenarios import Dataset, accuracy


def in_steps(
    data: Dataset, build: Callable[[int], keras.Model], steps: list[int], **settings: Any
) -> Job:
    """`steps` is the number of classes that each part brings. The last part's are the new ones."""
    widths = np.cumsum(steps).tolist()

    def score(predict: Predict, _: int) -> Scores:
        outputs, y = predict(data.x_test), data.y_test
        sides = {"accuracy": y >= 0, "old": y < widths[-2], "new": y >= widths[-2]}
        return {name: accuracy(outputs[side], y[side]) for name, side in sides.items()}

    parts = by_class(data.x_train, data.y_train, widths)
    return Job(build, parts, widths, score, ON_LOGITS, **settings)


def classifier(
    data: Dataset, trunk: Callable[[], list[keras.Layer]]
) -> Callable[[int], keras.Model]:
    shape, dtype = data.x_train.shape[1:], data.x_train.dtype.name
    return lambda width: keras.Sequential(
        [keras.Input(shape, dtype=dtype), *trunk(), layers.Dense(width)]
    )


def intents(steps: list[int]) -> Job:
    data = corpora.intents(FLAGS.data, FLAGS.validate)

    def trunk() -> list[keras.Layer]:
        table = layers.Embedding(int(data.x_train.max()) + 1, 64, mask_zero=True)
        mean = layers.GlobalAveragePooling1D()
        return [table, mean, layers.Dense(128, "relu"), layers.Dropout(0.3)]

    return in_steps(data, classifier(data, trunk), steps, epochs=15)


def digits(steps: list[int]) -> Job:
    data = corpora.images(FLAGS.data, "mnist", FLAGS.validate)
    return in_steps(data, classifier(data, mlp(256)), steps, epochs=4, rate=1e-3)


def cifar() -> Job:
    data = corpora.images(FLAGS.data, "cifar100", FLAGS.validate)
    return in_steps(data, classifier(data, convnet), [10] * 10, epochs=9, rate=1e-3, decays=True)


JOBS: dict[str, Callable[[], Job]] = {
    "intents_50_27": functools.partial(intents, [50, 27]),
    "intents_7x11": functools.partial(intents, [11] * 7),
    "digits_5_5": functools.partial(digits, [5, 5]),
    "digits_5x2": functools.partial(digits, [2] * 5),
    "cifar_10x10": cifar,
}
