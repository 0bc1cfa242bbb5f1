"""Users' jobs with other nets and data than those on which the default was built."""

from collections.abc import Callable

import keras
import numpy as np
from keras import layers as L

from benchmarks import corpora
from benchmarks.job import Job, Predict, Scores
from benchmarks.jobs.parts import Array, by_class, half, right, tables, token_ids
from benchmarks.runner import FLAGS


def halved(name: str) -> tuple[Array, Array, Array, Array]:
    """12,000 training images and the test images, at half the resolution."""
    data = corpora.images(FLAGS.data, name, False)
    x, xt = (
        each.reshape(-1, 14, 2, 14, 2).mean((2, 4))
        for each in (data.x_train[:12000], data.x_test[half()])
    )
    return x, data.y_train[:12000], xt, data.y_test[half()]


def transposed() -> Job:
    """A two-way LSTM reads digits row by row, and then column by column."""
    x, y, xt, yt = halved("mnist")

    def build(width: int) -> keras.Model:
        return keras.Sequential(
            [keras.Input((14, 14)), L.Bidirectional(L.LSTM(32)), L.Dense(width, "softmax")]
        )

    def score(predict: Predict, _: int) -> Scores:
        return {"old": right(predict(xt), yt), "new": right(predict(xt.mT), yt)}

    return Job(build, [(x, y), (x.mT, y)], [10, 10], score, epochs=6, rate=5e-3)


def clothes() -> Job:
    """Six kinds of clothing, then two and two more, under convolutions."""
    x, y, xt, yt = halved("fashion")

    def build(width: int) -> keras.Model:
        stack = [
            L.Reshape((14, 14, 1)),
            L.Conv2D(16, 3, activation="relu"),
            L.MaxPooling2D(),
            L.Conv2D(32, 3, activation="relu"),
            L.Flatten(),
            L.Dense(64, "relu"),
        ]
        return keras.Sequential([keras.Input((14, 14)), *stack, L.Dense(width, "softmax")])

    widths = [6, 8, 10]
    return Job(build, by_class(x, y, widths), widths, lambda p, _: {"all": right(p(xt), yt)})


def gases() -> Job:
    """A table of 128 readings: three gases, and then one more at a time."""
    data = corpora.gases(FLAGS.data, (1, 2, 3, 4, 5, 6), False)
    xt, yt = data.x_test[half()], data.y_test[half()]

    def build(width: int) -> keras.Model:
        stack = [L.Dense(64), L.LayerNormalization(), L.Activation("gelu"), L.Dense(32, "gelu")]
        return keras.Sequential([keras.Input((128,)), *stack, L.Dense(width, "softmax")])

    widths = [3, 4, 5, 6]
    parts = by_class(data.x_train, data.y_train, widths)
    return Job(build, parts, widths, lambda p, _: {"all": right(p(xt), yt)}, epochs=20)


def commands() -> Job:
    """A GRU tells three kinds of spoken command, then two and two more."""
    train, test = tables("snips")
    names = sorted(set(train.domain))
    x, xt = token_ids(train.text, test.text[half()], 3000, 14, str.split)
    y, yt = (each.map(names.index).to_numpy() for each in (train.domain, test.domain[half()]))

    def build(width: int) -> keras.Model:
        stack = [L.Embedding(3000, 32, mask_zero=True), L.GRU(32), L.Dense(width, "softmax")]
        return keras.Sequential([keras.Input((14,), dtype="int32"), *stack])

    widths = [3, 5, 7]
    parts = by_class(x, y, widths)
    return Job(build, parts, widths, lambda p, _: {"all": right(p(xt), yt)}, epochs=4)


def denoising() -> Job:
    """An autoencoder cleans noisy digits, and then clothes, under absolute error (100 R²)."""
    sets, rng = [halved(name) for name in ("mnist", "fashion")], np.random.default_rng(0)

    def pair(images: Array) -> tuple[Array, Array]:
        clean = images.reshape(len(images), -1)
        return clean + 0.3 * rng.standard_normal(clean.shape, np.float32), clean

    parts, tests = ([pair(each[place]) for each in sets] for place in (0, 2))

    def build(width: int) -> keras.Model:
        stack = [L.Dense(size, "relu") for size in (128, 48, 128)]
        return keras.Sequential([keras.Input((196,)), *stack, L.Dense(width)])

    def score(predict: Predict, _: int) -> Scores:
        return {
            name: 100 * (1 - np.mean((predict(x) - y) ** 2) / y.var(axis=0).mean())
            for name, (x, y) in zip(("old", "new"), tests, strict=True)
        }

    return Job(build, parts, [196, 196], score, "mae", rate=1e-3)


JOBS: dict[str, Callable[[], Job]] = {
    each.__name__: each for each in (transposed, clothes, gases, commands, denoising)
}
