"""Removing, merging and splitting classes, beside retraining on the new taxonomy.

A tenth of the classes is removed, and five
pairs of intents or one of photographs are merged. The split takes those pairs apart again, from
a model that was trained on them merged, by an update on the pairs' rows alone.
"""

import keras
import numpy as np
from keras import layers

import keras_conceptor as kc
from benchmarks import corpora, runner
from benchmarks.job import Data, Job, Scores, rows
from benchmarks.jobs import users
from benchmarks.runner import FLAGS
from keras_conceptor.algebra import ridge
from keras_conceptor.scenarios import accuracy


def trained(job: Job, places: np.ndarray) -> keras.Model:
    return job.fit(job.ready(job.build(int(places.max()) + 1)), mapped(job.parts[0], places), 0)


def protected(job: Job, stock: keras.Model, places: np.ndarray) -> keras.Model:
    model = job.ready(kc.protect(stock))
    model.consolidate(*mapped(job.parts[0], places), verbose=0)
    return model


def score(test: Data, model: keras.Model, places: np.ndarray) -> float:
    x, y = mapped(test, places)
    return accuracy(model.predict(x, 500, verbose=0), y)


def with_columns(job: Job, stock: keras.Model, places: np.ndarray) -> keras.Model:
    """Each class has the mean of its old columns."""
    members = places[:, None] == np.arange(places.max() + 1)
    *body, kernel, bias = stock.get_weights()
    model = job.build(members.shape[1])
    model.set_weights([*body, *(each @ members / members.sum(0) for each in (kernel, bias))])
    return model


def probe(train: Data, test: Data, stock: keras.Model, classes: np.ndarray) -> float:
    """The accuracy on these classes of least squares on the last layer's inputs."""
    body = keras.Model(stock.inputs[0], stock.layers[-1].input)
    seen, held = (
        np.pad(body.predict(x, 500, verbose=0), ((0, 0), (0, 1)), constant_values=1).astype(float)
        for x, _ in (train, test)
    )
    targets, is_wanted = keras.utils.to_categorical(train[1]), np.isin(test[1], classes)
    solution = ridge.solve(seen.T @ seen, seen.T @ targets, 1.0)
    return accuracy(held[is_wanted] @ solution, test[1][is_wanted])


def mapped(data: Data, places: np.ndarray) -> Data:
    """With each class in its new place, and without those that have -1."""
    return rows((data[0], places[data[1]]), places[data[1]] >= 0)


def intents() -> Job:
    def build(width: int) -> keras.Model:
        words = [layers.Embedding(2600, 64, mask_zero=True), layers.GlobalAveragePooling1D()]
        top = [layers.Dense(128, "relu"), layers.Dropout(0.3), layers.Dense(width, "softmax")]
        return keras.Sequential([keras.Input((corpora.WORDS,), dtype="int32"), *words, *top])

    data = corpora.intents(FLAGS.data, FLAGS.validate)
    train, test = (data.x_train, data.y_train), (data.x_test, data.y_test)
    return Job(build, [train], [77], lambda *_: {}, epochs=15, held=test)


def photos() -> Job:
    data = np.load(corpora.folder(FLAGS.data, "photos") / "cifar11.npz")
    train, test = ((data[f"x_{x}"].astype("float32"), data[f"y_{x}"]) for x in ("train", "test"))
    half = rows(test, slice(int(FLAGS.validate), None, 2))
    return Job(
        users.photo_net, [train], [11], lambda *_: {}, epochs=12, rate=1e-3, batch=32, held=half
    )


def run(job: Job, seed: int) -> Scores:
    assert job.held is not None
    count, train, test = job.widths[0], job.parts[0], job.held
    merges = max(count // 15, 1)
    every, order = np.arange(count), np.random.default_rng(seed).permutation(count)
    gone, pairs = order[-round(count / 10) :], np.sort(order[: 2 * merges].reshape(-1, 2))
    fewer = np.where(np.isin(every, gone), -1, np.cumsum(~np.isin(every, gone)) - 1)
    joined = np.cumsum(~np.isin(every, pairs[:, 1])) - 1
    joined[pairs[:, 1]] = joined[pairs[:, 0]]
    whole, without, coarse = (trained(job, each) for each in (every, fewer, joined))

    def named(model: keras.Model, classes: np.ndarray) -> keras.Model:
        return kc.rename_classes(model, dict(enumerate(map(str, classes))))

    merged = model = named(protected(job, whole, every), every)
    removed = kc.remove_classes(model, map(str, gone))
    split = named(protected(job, coarse, joined), np.delete(every, pairs[:, 1]))
    for first, second in pairs.astype(str).tolist():
        merged = kc.merge_classes(merged, [second], into=first)
        split = kc.split_class(split, first, [first, second])
    x, y = rows(train, np.isin(train[1], pairs))
    job.fit(split, (x, y.astype(str)), 0)
    return {
        "removed": score(test, removed, fewer),
        "removed, columns deleted": score(test, with_columns(job, whole, fewer), fewer),
        "removed, retrained": score(test, without, fewer),
        "merged": score(test, merged, joined),
        "merged, columns averaged": score(test, with_columns(job, whole, joined), joined),
        "merged, retrained": score(test, coarse, joined),
        "split": score(test, split, np.argsort(np.array(split.class_names, int))),
        "split, retrained": score(test, whole, every),
        "probe, after removing": probe(train, test, kc.strip(removed), gone),
        "probe, never trained on them": probe(train, test, without, gone),
    }


def main() -> None:
    runner.compare("taxonomy", {"intents": intents, "photos": photos}, {"all": run})
