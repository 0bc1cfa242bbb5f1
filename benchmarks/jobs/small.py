"""Small jobs for the review: losses of their own, updates of one class, and ordinary months."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np
from keras import layers, ops

from benchmarks import corpora
from benchmarks.job import Data, Job, Predict, Scores, rows
from benchmarks.jobs import unlike
from benchmarks.runner import FLAGS
from keras_conceptor import scenarios

SPARSE, BINARY = "sparse_categorical_crossentropy", "binary_crossentropy"


class Pairs(NamedTuple):
    """With the fields of `scenarios.Dataset`, which would read its labels as classes."""

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray


Dataset: TypeAlias = Pairs | scenarios.Dataset


def train_rows(data: Dataset) -> Data:
    return data.x_train, data.y_train


def test_rows(data: Dataset) -> Data:
    return data.x_test, data.y_test


def small(
    stack: Callable[[], list[keras.Layer]],
    loss: Any,
    tasks: tuple[Dataset, Dataset],
    score: Callable[[np.ndarray, np.ndarray], float],
    **settings: Any,
) -> Job:
    """`score` is of outputs and labels. The old test rows are parted for `held` and for scores."""
    old, new = tasks

    def build(_: int) -> keras.Model:
        given = keras.Input(old.x_train.shape[1:], dtype=old.x_train.dtype.name)
        return keras.Sequential([given, *stack()])

    def scores(predict: Predict, _: int) -> Scores:
        sides = {"old": rows(test_rows(old), slice(0, None, 2)), "new": test_rows(new)}
        return {name: score(predict(x), y) for name, (x, y) in sides.items()}

    parts, held = [train_rows(old), train_rows(new)], rows(test_rows(old), slice(1, None, 2))
    return dataclasses.replace(Job(build, parts, [1, 1], scores, loss, 6, held=held), **settings)


def dense(units: int, activation: str | None = None, *more: keras.Layer) -> list[keras.Layer]:
    hidden = [layers.Dense(width, "relu") for width in (128, 64)]
    return [layers.Flatten(), *hidden, layers.Dense(units, activation), *more]


def part(data: Dataset, which: Callable[..., Any], labels: Callable[..., Any] = np.copy) -> Dataset:
    """The rows that are picked by their labels, with other labels if those are given."""
    (x, y), (test_x, test_y) = (
        rows(each, which(each[1])) for each in (train_rows(data), test_rows(data))
    )
    return Pairs(x, labels(y), test_x, labels(test_y))


def percent_right(outputs: np.ndarray, y: np.ndarray) -> float:
    return 100 * np.mean((outputs.argmax(-1) if outputs.shape[1] > 1 else outputs[:, 0] > 0.5) == y)


def explained(outputs: np.ndarray, y: np.ndarray) -> float:
    return 100 * (1 - np.mean((outputs - y) ** 2) / np.mean((y - y.mean(axis=0)) ** 2))


# Losses of the user's own.


def contrastive(y: Any, vectors: Any) -> Any:
    others = 1 - ops.eye(ops.shape(vectors)[0])
    pairs = others * ops.cast(ops.reshape(y, (-1, 1)) == ops.reshape(y, (1, -1)), "float32")
    logits = ops.where(others > 0, 10 * ops.matmul(vectors, ops.transpose(vectors)), -1e4)
    return -ops.sum(pairs * ops.log_softmax(logits), axis=1) / (ops.sum(pairs, axis=1) + 1e-6)


def triplet(y: Any, vectors: Any) -> Any:
    """One number for a batch: each row's mean positive against its nearest negative."""
    alike = ops.cast(ops.reshape(y, (-1, 1)) == ops.reshape(y, (1, -1)), "float32")
    distances = 1 - ops.matmul(vectors, ops.transpose(vectors))
    positive = ops.sum(alike * distances, axis=1) / ops.sum(alike, axis=1)
    return ops.mean(ops.relu(0.2 + positive - ops.min(distances + 9 * alike, axis=1)))


def embedding(name: str, loss: Any) -> Job:
    def nearest(vectors: np.ndarray, y: np.ndarray) -> float:
        return 100 * np.mean(y[:1000][(vectors[1000:] @ vectors[:1000].T).argmax(1)] == y[1000:])

    data = unlike.pictures(name)
    tasks = part(data, lambda y: y < 6), part(data, lambda y: y >= 6)
    return small(lambda: dense(32, None, layers.UnitNormalization()), loss, tasks, nearest)


def pinball(y: Any, quantiles: Any) -> Any:
    error = ops.reshape(y, (-1, 1)) - quantiles
    return ops.mean(
        error * (np.array([0.1, 0.5, 0.9], "float32") - ops.cast(error < 0, "float32")), axis=-1
    )


def gaussian(y: Any, outputs: Any) -> Any:
    """The outputs are the logarithm of a variance, and a mean."""
    error = ops.reshape(y, (-1,)) - outputs[:, 1]
    return (outputs[:, 0] + ops.square(error) * ops.exp(-outputs[:, 0])) / 2


def forecast(units: int, loss: Any) -> Job:
    def score(outputs: np.ndarray, y: np.ndarray) -> float:
        return explained(outputs[:, 1], y.ravel())

    return small(lambda: dense(units), loss, unlike.days(), score, epochs=10)


def masked() -> Job:
    """The lower half of a picture from the upper half. Half of the targets are missing."""

    def loss(y: Any, outputs: Any) -> Any:
        return ops.mean(ops.where(y < 0, 0.0, ops.square(y - outputs)), axis=-1)

    def halves(data: Dataset) -> Dataset:
        rng, parts = np.random.default_rng(0), []
        for x in (data.x_train[:6000], data.x_test[:3000]):
            y = x[:, 7:].reshape(len(x), -1)
            parts += [x[:, :7], np.where(rng.random(y.shape) < 0.5, np.float32(-9), y)]
        return Pairs(*parts)

    def score(outputs: np.ndarray, y: np.ndarray) -> float:
        known = np.ma.masked_less(y, 0)
        return float(explained(outputs, known))

    old, new = map(halves, unlike.digits_then_clothes())
    return small(lambda: dense(98), loss, (old, new), score)


def autoencoder() -> Job:
    def own_labels(data: Dataset) -> Dataset:
        x, test = (
            each.reshape(len(each), -1) for each in (data.x_train[:6000], data.x_test[:3000])
        )
        return Pairs(x, x, test, test)

    old, new = map(own_labels, unlike.digits_then_clothes())
    return small(lambda: dense(196, "sigmoid"), BINARY, (old, new), explained)


def outlines() -> Job:
    """A digit's strokes under noise, and then a garment's shape, by Dice's loss."""

    def noisy(data: Dataset) -> Dataset:
        rng, parts = np.random.default_rng(0), []
        for x in (data.x_train[:3000, ..., None], data.x_test[:1000, ..., None]):
            parts += [x + rng.normal(0, 0.3, x.shape).astype("f"), (x > 0.2).astype("f")]
        return Pairs(*parts)

    def overlap(outputs: np.ndarray, y: np.ndarray) -> float:
        return 100 * np.sum((outputs > 0.5) & (y > 0)) / np.sum((outputs > 0.5) | (y > 0))

    def stack() -> list[keras.Layer]:
        down = [layers.Conv2D(16, 3, step, "same", activation="relu") for step in (1, 2)]
        up = layers.Conv2DTranspose(16, 3, 2, "same", activation="relu")
        return [*down, up, layers.Conv2D(1, 1, activation="sigmoid")]

    old, new = map(noisy, unlike.digits_then_clothes())
    return small(stack, keras.losses.Dice(), (old, new), overlap)


def detector() -> Job:
    """Four cells, each empty or with a digit. One output has its presence and its class."""

    def loss(y: Any, outputs: Any) -> Any:
        presence = ops.binary_crossentropy(y[..., 0], outputs[..., 0], from_logits=True)
        return presence - ops.sum(y[..., 1:] * ops.log_softmax(outputs[..., 1:]), axis=-1)

    def scenes(data: Dataset) -> Dataset:
        rng, parts = np.random.default_rng(0), []
        for (x, y), count in ((train_rows(data), 1500), (test_rows(data), 800)):
            picks, is_there = (
                rng.integers(len(x), size=(count, 2, 2)),
                rng.random((count, 2, 2)) < 0.4,
            )
            images = (x[picks] * is_there[..., None, None]).swapaxes(2, 3).reshape(-1, 28, 28, 1)
            cells = (np.eye(7)[0] + np.eye(7)[1 + y[picks]]) * is_there[..., None]
            parts += [images.astype("f"), cells.astype("f")]
        return Pairs(*parts)

    def found(outputs: np.ndarray, y: np.ndarray) -> float:
        is_right = (outputs[..., 0] > 0) & (outputs[..., 1:].argmax(-1) == y[..., 1:].argmax(-1))
        return 100 * is_right[y[..., 0] > 0].mean()

    def stack() -> list[keras.Layer]:
        first = layers.Conv2D(12, 3, 2, "same", activation="relu")
        return [first, layers.Conv2D(48, 7, 7, activation="relu"), layers.Conv2D(7, 1)]

    data = unlike.pictures()
    old, new = scenes(part(data, lambda y: y < 4)), scenes(part(data, lambda y: y // 2 == 2))
    return small(stack, loss, (old, new), found, batch=32)


# Updates whose labels are all of one class, and ordinary months.


def false_alarms() -> Job:
    """A detector of threes has seen no eights, and is told that they are none."""
    data = unlike.pictures()
    old, new = (
        part(data, x, lambda y: 1.0 * (y == 3)) for x in (lambda y: y != 8, lambda y: y == 8)
    )
    return small(lambda: dense(1, "sigmoid"), BINARY, (old, new), percent_right)


def other() -> Job:
    """Five kinds of clothes and "other", which gains a kind."""
    data, merged = unlike.pictures("fashion"), functools.partial(np.minimum, 5)
    tasks = part(data, lambda y: y < 9, merged), part(data, lambda y: y == 9, merged)
    return small(lambda: dense(6, "softmax"), SPARSE, tasks, percent_right)


def month(data: Dataset, size: int, which: Callable[..., Any] | None = None) -> list[Dataset]:
    """The last rows of the data, in random order, come after the others."""
    x, y = rows(train_rows(data), np.random.default_rng(0).permutation(len(data.y_train)))
    old, new = (Pairs(x[at], y[at], *test_rows(data)) for at in (slice(-size), slice(-size, None)))
    return [old, part(new, which) if which else new]


def clothes(size: int, which: Callable[..., Any] | None = None) -> Job:
    old, new = month(unlike.pictures("fashion"), size, which)
    return small(lambda: dense(10, "softmax"), SPARSE, (old, new), percent_right, is_familiar=True)


def queries() -> Job:
    def stack() -> list[keras.Layer]:
        words = [layers.Embedding(2600, 64, mask_zero=True), layers.GlobalAveragePooling1D()]
        return [*words, layers.Dense(128, "relu"), layers.Dense(77, "softmax")]

    old, new = month(corpora.intents(FLAGS.data, FLAGS.validate), 400)
    return small(stack, SPARSE, (old, new), percent_right, epochs=10, is_familiar=True)


def fraud(which: Callable[..., Any] | None = None) -> Job:
    """One row in a hundred is fraud. The score is how many of those rank in the top fiftieth."""

    def caught(outputs: np.ndarray, y: np.ndarray) -> float:
        return 100 * np.mean(outputs[y > 0] > np.quantile(outputs, 0.98))

    rng = np.random.default_rng(0)
    y = (rng.random(70_000) < 0.01).astype("f")
    x = (rng.normal(size=(len(y), 12)) + 1.5 * y[:, None] * (np.arange(12) < 4)).astype("f")
    old, new = month(Pairs(x[:40_000], y[:40_000], x[40_000:], y[40_000:]), 10_000, which)
    new = Pairs(*train_rows(new), *test_rows(old))
    return small(
        lambda: dense(1, "sigmoid"),
        BINARY,
        (old, new),
        caught,
        epochs=3,
        batch=256,
        is_familiar=True,
    )


# Tried only once the limits were fixed.


def counts() -> Job:
    def stack() -> list[keras.Layer]:
        return [layers.GRU(24), layers.Dense(1, "softplus")]

    return small(
        stack,
        "poisson",
        unlike.days(),
        lambda outputs, y: explained(outputs.ravel(), y.ravel()),
    )


def traits() -> Job:
    """Whether a digit is odd, large and looped, under a focal loss. Then the digits lie down."""

    def tags(y: np.ndarray) -> np.ndarray:
        return np.stack([y % 2, y > 4, np.isin(y, (0, 6, 8, 9))], axis=1).astype("f")

    def all_right(outputs: np.ndarray, y: np.ndarray) -> float:
        return 100 * np.mean(((outputs > 0.5) == y).all(axis=1))

    old, new = (part(x, lambda y: y >= 0, tags) for x in unlike.changed(lambda x: x.mT)())
    return small(lambda: dense(3, "sigmoid"), "binary_focal_crossentropy", (old, new), all_right)


def matching() -> Job:
    """Each query is to point along a fixed vector of its intent. Then 27 intents join 50."""
    vectors = np.random.default_rng(0).normal(size=(77, 32)).astype("f")
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)

    def nearest(outputs: np.ndarray, y: np.ndarray) -> float:
        return percent_right(outputs @ vectors.T, (y @ vectors.T).argmax(axis=1))

    def stack() -> list[keras.Layer]:
        words = [layers.Embedding(2600, 48, mask_zero=True), layers.GlobalAveragePooling1D()]
        return [*words, layers.Dense(96, "relu"), layers.Dense(32)]

    data = corpora.intents(FLAGS.data, FLAGS.validate)
    old, new = (part(data, x, vectors.__getitem__) for x in (lambda y: y < 50, lambda y: y >= 50))
    return small(stack, "cosine_similarity", (old, new), nearest, epochs=10)


JOBS: dict[str, Callable[[], Job]] = {
    "contrastive": functools.partial(embedding, "mnist", contrastive),
    "triplet": functools.partial(embedding, "fashion", triplet),
    "quantiles": functools.partial(forecast, 3, pinball),
    "likelihood": functools.partial(forecast, 2, gaussian),
    "masked": masked,
    "autoencoder": autoencoder,
    "detector": detector,
    "outlines": outlines,
    "false_alarms": false_alarms,
    "other": other,
    "quiet_day": functools.partial(fraud, lambda y: y == 0),
    "one_kind": functools.partial(clothes, 3000, lambda y: y == 2),
    "queries": queries,
    "clothes_month": functools.partial(clothes, 600),
    "fraud": fraud,
    "counts": counts,
    "traits": traits,
    "matching": matching,
}
