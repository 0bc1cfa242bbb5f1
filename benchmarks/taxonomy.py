"""Removing, merging and splitting classes, beside retraining on the new taxonomy.

`--data` is the folder that `corpora.py` describes. A tenth of the classes is removed, and five
pairs of intents or one of photographs are merged. The split takes those pairs apart again, from
a model that was trained on them merged, by an update on the pairs' rows alone.
"""

import dataclasses
import functools
from collections.abc import Callable

import corpora
import jobs
import keras
import numpy as np
from harness import experiment
from harness.experiment import FLAGS
from job_runner import Data, Scores, rows
from keras import layers
from ledger import Ledger

import keras_conceptor as kc
from keras_conceptor import _display
from keras_conceptor.algebra import ridge
from keras_conceptor.scenarios import accuracy


@dataclasses.dataclass(frozen=True)
class Classifier:
    build: Callable[[int], keras.Model]
    train: Data
    test: Data
    pairs: int
    epochs: int
    rate: float
    batch_size: int

    def ready(self, model: keras.Model) -> keras.Model:
        model.compile(keras.optimizers.Adam(self.rate), "sparse_categorical_crossentropy")
        return model

    def fit(self, model: keras.Model, data: Data) -> keras.Model:
        model.fit(*data, batch_size=self.batch_size, epochs=self.epochs, verbose=0)
        return model

    def trained(self, places: np.ndarray) -> keras.Model:
        return self.fit(self.ready(self.build(int(places.max()) + 1)), mapped(self.train, places))

    def protected(self, stock: keras.Model, places: np.ndarray) -> keras.Model:
        model = self.ready(kc.protect(stock))
        model.consolidate(*mapped(self.train, places), verbose=0)
        return model

    def score(self, model: keras.Model, places: np.ndarray) -> float:
        x, y = mapped(self.test, places)
        return accuracy(model.predict(x, 500, verbose=0), y)

    def with_columns(self, stock: keras.Model, places: np.ndarray) -> keras.Model:
        """Each class has the mean of its old columns."""
        members = places[:, None] == np.arange(places.max() + 1)
        *body, kernel, bias = stock.get_weights()
        model = self.build(members.shape[1])
        model.set_weights([*body, *(each @ members / members.sum(0) for each in (kernel, bias))])
        return model

    def probe(self, stock: keras.Model, classes: np.ndarray) -> float:
        """The accuracy on these classes of least squares on the last layer's inputs."""
        body = keras.Model(stock.inputs[0], stock.layers[-1].input)
        train, test = (
            np.pad(body.predict(x, 500, verbose=0), ((0, 0), (0, 1)), constant_values=1).astype(
                float
            )
            for x, _ in (self.train, self.test)
        )
        targets, is_wanted = (
            keras.utils.to_categorical(self.train[1]),
            np.isin(self.test[1], classes),
        )
        solution = ridge.solve(train.T @ train, train.T @ targets, 1.0)
        return accuracy(test[is_wanted] @ solution, self.test[1][is_wanted])


def mapped(data: Data, places: np.ndarray) -> Data:
    """With each class in its new place, and without those that have -1."""
    return rows((data[0], places[data[1]]), places[data[1]] >= 0)


def intents() -> Classifier:
    def build(width: int) -> keras.Model:
        words = [layers.Embedding(2600, 64, mask_zero=True), layers.GlobalAveragePooling1D()]
        top = [layers.Dense(128, "relu"), layers.Dropout(0.3), layers.Dense(width, "softmax")]
        return keras.Sequential([keras.Input((corpora.WORDS,), dtype="int32"), *words, *top])

    data = corpora.intents(FLAGS.data, FLAGS.validate)
    train, test = (data.x_train, data.y_train), (data.x_test, data.y_test)
    return Classifier(build, train, test, 5, 15, 3e-3, 64)


def photos() -> Classifier:
    data = np.load(corpora.folder(FLAGS.data, "photos") / "cifar11.npz")
    train, test = ((data[f"x_{x}"].astype("float32"), data[f"y_{x}"]) for x in ("train", "test"))
    half = rows(test, slice(int(FLAGS.validate), None, 2))
    return Classifier(jobs.photo_net, train, half, 1, 12, 1e-3, 32)


def run(job: Classifier, seed: int) -> Scores:
    count = int(job.train[1].max()) + 1
    every, order = np.arange(count), np.random.default_rng(seed).permutation(count)
    gone, pairs = order[-round(count / 10) :], np.sort(order[: 2 * job.pairs].reshape(-1, 2))
    fewer = np.where(np.isin(every, gone), -1, np.cumsum(~np.isin(every, gone)) - 1)
    joined = np.cumsum(~np.isin(every, pairs[:, 1])) - 1
    joined[pairs[:, 1]] = joined[pairs[:, 0]]
    whole, without, coarse = map(job.trained, (every, fewer, joined))

    def named(model: keras.Model, classes: np.ndarray) -> keras.Model:
        return kc.rename_classes(model, dict(enumerate(map(str, classes))))

    merged = model = named(job.protected(whole, every), every)
    removed = kc.remove_classes(model, map(str, gone))
    split = named(job.protected(coarse, joined), np.delete(every, pairs[:, 1]))
    for first, second in pairs.astype(str).tolist():
        merged = kc.merge_classes(merged, [second], into=first)
        split = kc.split_class(split, first, [first, second])
    x, y = rows(job.train, np.isin(job.train[1], pairs))
    job.fit(split, (x, y.astype(str)))
    return {
        "removed": job.score(removed, fewer),
        "removed, columns deleted": job.score(job.with_columns(whole, fewer), fewer),
        "removed, retrained": job.score(without, fewer),
        "merged": job.score(merged, joined),
        "merged, columns averaged": job.score(job.with_columns(whole, joined), joined),
        "merged, retrained": job.score(coarse, joined),
        "split": job.score(split, np.argsort(np.array(split.class_names, int))),
        "split, retrained": job.score(whole, every),
        "probe, after removing": job.probe(kc.strip(removed), gone),
        "probe, never trained on them": job.probe(without, gone),
    }


def main(_: list[str]) -> None:
    ledger, classifiers = Ledger("taxonomy"), {"intents": intents, "photos": photos}
    names = FLAGS.jobs or list(classifiers)
    for name in names:
        for seed in range(FLAGS.seeds):
            ledger.once(name, "all", seed, functools.partial(run, classifiers[name](), seed))
    figures = ledger.runs[names[0]]["all"]["0"]
    table = [(each, *(ledger.mean(name, "all", each) for name in names)) for each in figures]
    print(_display.table(("", *names), table))


if __name__ == "__main__":
    experiment.start(main)
