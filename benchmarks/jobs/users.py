"""Users' jobs on real data. Splits, nets and epochs are fixed."""

import functools
import gzip
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
from keras import layers as L

from benchmarks.job import Data, Job, Predict, Scores, rows
from benchmarks.jobs import further, own_losses
from benchmarks.jobs.parts import (
    Array,
    by_class,
    class_f1,
    f1,
    folder,
    half,
    right,
    tables,
    token_ids,
)


def intents() -> Job:
    """150 intents, as 90, 30 and 30. The net reads the order of words."""
    train, test = tables("clinc150")
    names = np.random.default_rng(4).permutation(sorted(set(train.intent))).tolist()
    x, xt = token_ids(train.text, test.text[half()], 4000, 20)
    y, yt = (each.map(names.index).to_numpy() for each in (train.intent, test.intent[half()]))

    def build(width: int) -> keras.Model:
        stack = [
            L.Embedding(4000, 64),
            L.Conv1D(96, 3, activation="relu"),
            L.GlobalMaxPooling1D(),
            L.Dropout(0.3),
        ]
        return keras.Sequential(
            [keras.Input((20,), dtype="int32"), *stack, L.Dense(width, "softmax")]
        )

    widths = [90, 120, 150]
    return Job(
        build, by_class(x, y, widths), widths, lambda predict, _: {"all": right(predict(xt), yt)}
    )


def emotions(new: str = "all") -> Job:
    """22 labels under sigmoids, then 6 more.

    They come on all of the other comments, on those that have one, or with the old ones unmarked.
    """
    train, test = tables("goemotions")
    late = ["amusement", "anger", "curiosity", "gratitude", "love", "sadness"]
    names = sorted({name for each in train.emotions for name in each.split()} - set(late)) + late
    x, xt = token_ids(train.text, test.text[half()], 3000, 24)
    y, yt = (
        np.array([np.isin(names, each.split()) for each in t], "float32")
        for t in (train.emotions, test.emotions[half()])
    )
    is_old = np.arange(len(x)) < len(x) // 2

    def build(width: int) -> keras.Model:
        stack = [
            L.Embedding(3000, 32, mask_zero=True),
            L.GlobalAveragePooling1D(),
            L.Dense(64, "relu"),
        ]
        return keras.Sequential(
            [keras.Input((24,), dtype="int32"), *stack, L.Dense(width, "sigmoid")]
        )

    def score(predict: Predict, _: int) -> Scores:
        said = predict(xt) > 0.5
        return {"old": f1(said[:, :22], yt[:, :22] > 0), "new": f1(said[:, 22:], yt[:, 22:] > 0)}

    parts = [rows((x, y), is_old), rows((x, y), ~is_old & (y[:, 22:].any(1) | (new != "some")))]
    marks = (lambda y: y * (np.arange(28) >= 22)) if new == "unmarked" else (lambda y: y)
    return Job(
        build, parts, [22, 28], score, "binary_crossentropy", 6, rate=1e-2, batch=256, marks=marks
    )


def tagging(
    train: pd.DataFrame,
    test: pd.DataFrame,
    is_old: Array,
    is_new: Array,
    is_late: Callable[[str], bool],
    unmarked: bool,
) -> Job:
    """A tag for each word. Late ones come with the update; the first model has them as `O`."""
    names = sorted(
        {tag for each in train.tags[is_old | is_new] for tag in each.split()},
        key=lambda t: (is_late(t), t != "O", t),
    )
    width, index = (
        sum(not is_late(name) for name in names),
        {name: i for i, name in enumerate(names)},
    )
    x, xt = token_ids(train.text, test.text, 2000, 14, str.split)
    lists = (
        [[index.get(tag, 0) for tag in each.split()] for each in t.tags] for t in (train, test)
    )
    y, yt = (
        keras.utils.pad_sequences(each, 14, padding="post", truncating="post") for each in lists
    )

    def build(width: int) -> keras.Model:
        stack = [
            L.Embedding(2000, 24, mask_zero=True),
            L.Bidirectional(L.LSTM(24, return_sequences=True)),
        ]
        return keras.Sequential(
            [keras.Input((14,), dtype="int32"), *stack, L.Dense(width, "softmax")]
        )

    def score(predict: Predict, _: int) -> Scores:
        said, true = predict(xt).argmax(-1)[xt > 0], yt[xt > 0]
        return {
            "old": class_f1(said, true, range(1, width)),
            "new": class_f1(said, true, range(width, len(names))),
        }

    parts = [rows((x, y), is_old), rows((x, y), is_new)]
    marks = (lambda y: y * (y >= width)) if unmarked else (lambda y: y)
    return Job(build, parts, [width, len(names)], score, rate=2e-2, batch=100, marks=marks)


def slots(unmarked: bool = False) -> Job:
    """Five domains of voice commands, then two more with tags of their own, or with only those."""
    train, test = tables("snips")
    is_later = train.domain.isin(["BookRestaurant", "GetWeather"]).to_numpy()
    is_old, is_new = (
        ~is_later & (np.cumsum(~is_later) <= 4000),
        is_later & (np.cumsum(is_later) <= 2000),
    )
    if unmarked:  # Half of the new sentences are of the old domains, and their tags are missing.
        is_new = is_new | (~is_later & ~is_old & (np.cumsum(~is_later) <= 6000))
    known = {tag for each in train.tags[is_old] for tag in each.split()}
    return tagging(train, test[half()], is_old, is_new, lambda tag: tag not in known, unmarked)


def bank() -> Job:
    """Who subscribes, by AUC: the calls of 2008 (5% do), then those of 2009 and 2010."""
    table = pd.read_csv(folder("bank") / "calls.csv.gz")
    y, months = (
        (table.pop("subscribed") == "yes").to_numpy("float32"),
        pd.to_datetime(table.month, format="%b").dt.month,
    )
    is_old, is_held = (months.diff() < 0).cumsum().to_numpy() == 0, np.arange(len(y)) % 5 == 0
    numbers = table.select_dtypes("number").to_numpy("float32")
    x = np.hstack(
        [numbers, pd.get_dummies(table.select_dtypes(exclude="number")).to_numpy("float32")]
    )
    mean, variance = np.zeros(x.shape[1]), np.ones(x.shape[1])
    mean[: numbers.shape[1]], variance[: numbers.shape[1]] = (
        numbers[is_old].mean(0),
        numbers[is_old].var(0),
    )

    def build(_: int) -> keras.Model:
        stack = [L.Normalization(mean=mean, variance=variance), L.Dense(32, "relu"), L.Dropout(0.3)]
        return keras.Sequential([keras.Input(x.shape[1:]), *stack, L.Dense(1, "sigmoid")])

    def auc(predict: Predict, which: Array) -> float:
        xt, yt = rows(rows((x, y), which & is_held), half())
        ranks = pd.Series(predict(xt).ravel()).rank().to_numpy()
        return 100 * (ranks[yt > 0].mean() - (yt.sum() + 1) / 2) / (len(yt) - yt.sum())

    parts = [rows((x, y), each & ~is_held) for each in (is_old, ~is_old)]
    return Job(
        build,
        parts,
        [1, 1],
        lambda p, _: {"old": auc(p, is_old), "new": auc(p, ~is_old)},
        "binary_crossentropy",
        batch=256,
        is_familiar=True,
    )


def stream(x: Array, y: Array, periods: int) -> Job:
    """The truth changes. Each update is scored on the period after it, by accuracy."""
    x = (x - x.mean(0)) / x.std(0)
    parts = list(zip(np.array_split(x, periods), np.array_split(y, periods), strict=True))

    def build(_: int) -> keras.Model:
        return keras.Sequential(
            [
                keras.Input(x.shape[1:]),
                L.Dense(32, "relu"),
                L.Dense(32, "relu"),
                L.Dense(1, "sigmoid"),
            ]
        )

    def score(predict: Predict, step: int) -> Scores:
        xt, yt = rows(parts[step + 1], half())
        return {"next": 100 * np.mean((predict(xt).ravel() > 0.5) == yt)}

    return Job(
        build,
        parts[:-1],
        [1] * periods,
        score,
        "binary_crossentropy",
        10,
        batch=256,
        every=True,
        is_familiar=True,
    )


def electricity() -> Job:
    table = pd.read_csv(folder("electricity") / "prices.csv.gz").to_numpy("float32")
    return stream(table[:, :-1], table[:, -1], 16)


def photo_net(width: int) -> keras.Model:
    stack = [keras.Input((32, 32, 3)), L.Rescaling(1 / 255), L.RandomFlip("horizontal")]
    for filters, strides in ((16, 2), (32, 1), (48, 2)):
        stack += [
            L.Conv2D(filters, 3, strides, "same"),
            L.BatchNormalization(momentum=0.9),
            L.ReLU(),
        ]
    return keras.Sequential(
        [*stack, L.GlobalAveragePooling2D(), L.Dropout(0.2), L.Dense(width, "softmax")]
    )


def repeated(x: Array, y: Array) -> dict[str, Any]:
    import tensorflow as tf

    data = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x)).repeat().batch(32)
    return {"x": data, "steps_per_epoch": len(x) // 32}


def photos(new: str = "classes") -> Job:
    """Eight kinds of photograph; then three more, or the same from a dark, soft camera."""
    data = np.load(folder("photos") / "cifar11.npz")
    x, y, xt, yt = (
        data["x_train"].astype("float32"),
        data["y_train"],
        data["x_test"][half()].astype("float32"),
        data["y_test"][half()],
    )
    if new == "classes":
        widths = [8, 11]
        return Job(
            photo_net,
            by_class(x, y, widths),
            widths,
            lambda p, _: {"all": right(p(xt), yt)},
            epochs=12,
            rate=1e-3,
            feed=repeated,
        )

    def camera(x: Array) -> Array:
        soft = sum(np.roll(x, shift, (1, 2)) for shift in ((0, 0), (0, 1), (1, 0), (1, 1))) / 4
        return soft * np.array([0.6, 0.5, 0.35], "float32") + 10

    (x, y), (xt, yt) = rows((x, y), y < 8), rows((xt, yt), yt < 8)
    parts = [(x[:2000], y[:2000]), (camera(x[2000:]), y[2000:])]
    return Job(
        photo_net,
        parts,
        [8, 8],
        lambda p, _: {"old": right(p(xt), yt), "new": right(p(camera(xt)), yt)},
        epochs=12,
        rate=1e-3,
        batch=32,
        is_familiar=True,
    )


def small_images(source: Path, kinds: Iterable[int]) -> list[Array]:
    x, y = (
        np.frombuffer(
            gzip.decompress((source / f"train-{n}-ubyte.gz").read_bytes()), "u1", offset=o
        )
        for n, o in (("images-idx3", 16), ("labels-idx1", 8))
    )
    x = x.reshape(-1, 14, 2, 14, 2)[:12000].mean((2, 4), dtype="float32") / 255
    return [x[y[:12000] == kind] for kind in kinds]


def scenes(pools: list[Array], count: int, classes: list[int], rng: np.random.Generator) -> Data:
    """Two items on a canvas, and the class of each pixel; 0 is the background."""
    x, y = (
        rng.normal(0, 0.03, (count, 32, 32, 1)).astype("float32"),
        np.zeros((count, 32, 32), "int32"),
    )
    for image, mask in zip(x, y, strict=True):
        for corner in rng.permutation(4)[:2]:
            kind, (top, left) = (
                rng.choice(classes),
                16 * np.array(divmod(corner, 2)) + rng.integers(3, size=2),
            )
            item = pools[kind - 1][rng.integers(len(pools[kind - 1]))]
            image[top : top + 14, left : left + 14, 0] += item
            mask[top : top + 14, left : left + 14][item > 0.15] = kind
    return x, y


def masks(unmarked: bool = False) -> Job:
    """A U-Net finds two kinds of item, then a third: alone, or beside old ones left unmarked."""
    pools, rng = small_images(folder("mnist"), (0, 1, 4)), np.random.default_rng(0)
    seen, held = ([each[part] for each in pools] for part in (slice(200, None), slice(200)))
    xt, yt = rows(scenes(held, 400, [1, 2, 3], rng), half())

    def build(width: int) -> keras.Model:
        inputs, conv = (
            keras.Input((32, 32, 1)),
            functools.partial(L.Conv2D, padding="same", activation="relu"),
        )
        a = conv(6, 3)(inputs)
        b = conv(12, 3, 2)(a)
        up = conv(12, 3)(L.Concatenate()([L.UpSampling2D()(conv(16, 3)(conv(16, 3, 2)(b))), b]))
        return keras.Model(
            inputs,
            L.Conv2D(width, 1, activation="softmax")(
                conv(12, 1)(L.Concatenate()([L.UpSampling2D()(up), a]))
            ),
        )

    def score(predict: Predict, _: int) -> Scores:
        said = predict(xt).argmax(-1)
        return {"old": class_f1(said, yt, [1, 2]), "new": class_f1(said, yt, [3])}

    parts = [
        scenes(seen, 640, [1, 2], rng),
        scenes(seen, 480, [1, 2, 3, 3] if unmarked else [3], rng),
    ]
    return Job(
        build,
        parts,
        [3, 4],
        score,
        batch=16,
        marks=(lambda y: y * (y == 3)) if unmarked else (lambda y: y),
    )


JOBS: dict[str, Callable[[], Job]] = {
    "intents": intents,
    "emotions": emotions,
    "emotions_some": functools.partial(emotions, new="some"),
    "emotions_unmarked": functools.partial(emotions, new="unmarked"),
    "slots": slots,
    "slots_unmarked": functools.partial(slots, unmarked=True),
    "bank": bank,
    "electricity": electricity,
    "photos": photos,
    "photos_camera": functools.partial(photos, new="camera"),
    "masks": masks,
    "masks_unmarked": functools.partial(masks, unmarked=True),
    **further.JOBS,
    **own_losses.JOBS,
}
