"""Gas sensors drift for three years. A classifier follows them, and says what each update cost.

`--data` is the folder of the Gas Sensor Array Drift data (Vergara and others, 2012), from the UCI
Machine Learning Repository: `batch1.dat`, `batch2.dat`, ..., gzipped or not.
"""

import gzip
import re
import sys
from pathlib import Path

import keras
import numpy as np
from harness import experiment
from harness.experiment import FLAGS, flags
from keras import layers

import keras_conceptor as kc
from keras_conceptor import _files
from keras_conceptor.scenarios import accuracy

flags.DEFINE_integer("epochs", 30, "Epochs per batch, and in all for retraining.", lower_bound=1)
flags.DEFINE_integer("keep", 0, "Examples that the model may store.", lower_bound=0)
flags.DEFINE_bool("auto", False, "Also run `update` with decay='auto'.")
Examples = tuple[np.ndarray, np.ndarray]


def read(folder: Path) -> tuple[list[Examples], list[Examples]]:
    """Each batch of measurements, with every fifth row held out."""
    tables = []
    for path in sorted(folder.glob("batch*.dat*"), key=lambda x: (len(x.name), x.name)):
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as lines:
            tables.append(np.loadtxt((re.sub(r";\S+|\d+:", "", line) for line in lines), ndmin=2))
    if not tables:
        raise FileNotFoundError(f"There are no batch files in '{folder}'.")
    first, train, test = np.arcsinh(tables[0][:, 1:]), [], []
    for table in tables:
        x = ((np.arcsinh(table[:, 1:]) - first.mean(axis=0)) / first.std(axis=0)).astype("float32")
        y, fifth = table[:, 0].astype(int) - 1, np.arange(len(table)) % 5
        # To choose settings, other rows are held out as well.
        is_test, is_train = fifth == FLAGS.validate, fifth > FLAGS.validate
        train.append((x[is_train], y[is_train]))
        test.append((x[is_test], y[is_test]))
    return train, test


def joined(parts: list[Examples]) -> Examples:
    return np.concatenate([x for x, _ in parts]), np.concatenate([y for _, y in parts])


def build() -> keras.Model:
    stack = [layers.Dense(128, "relu"), layers.Dense(64, "relu"), layers.Dense(6, "softmax")]
    return keras.Sequential([keras.Input((128,)), *stack])


def fit(model: keras.Model, x: np.ndarray, y: np.ndarray) -> keras.Model:
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(x, y, batch_size=64, epochs=FLAGS.epochs, verbose=0)
    return model


def protected(train: list[Examples], test: list[Examples]) -> keras.Model:
    model = kc.protect(build(), trained=False)
    for index, (x, y) in enumerate(train):
        fit(model, x, y)
        if index:  # The truth needs old inputs, which a real update would not have.
            said, truth = kc.drift(model), kc.drift(model, joined(test[:index])[0])
            print(f"  Update {index}: {said.caption()} On held-out data: {truth.changed:.1%}.")
        model.consolidate(x, y, keep=FLAGS.keep, verbose=0)
    return model


def fading(train: list[Examples], test: list[Examples]) -> keras.Model:
    model = fit(kc.protect(build(), trained=False), *train[0])
    model.consolidate(*train[0], verbose=0)
    for x, y in train[1:]:
        try:
            kc.update(model, x, y, decay="auto", batch_size=64, epochs=FLAGS.epochs, verbose=0)
        except kc.UpdateRejected as error:
            print(error)
    return model


def finetuned(train: list[Examples], test: list[Examples]) -> keras.Model:
    model = build()
    for x, y in train:
        fit(model, x, y)
    return model


def rehearsed(train: list[Examples], test: list[Examples]) -> keras.Model:
    """Plain Keras with `--keep` random examples, which fill a quarter or more of each update."""
    model = fit(build(), *train[0])
    for index, (x, y) in enumerate(train[1:], 1):
        old_x, old_y = joined(train[:index])
        # One order for all batches' rows, so that an example that was dropped never comes back.
        order = np.argsort(np.random.default_rng(0).random(len(old_y)))
        rows = np.resize(order[: FLAGS.keep], max(len(y) // 3, FLAGS.keep))
        fit(model, *joined([(x, y), (old_x[rows], old_y[rows])]))
    return model


def retrained(train: list[Examples], test: list[Examples]) -> keras.Model:
    return fit(build(), *joined(train))


def main(_: list[str]) -> None:
    try:
        train, test = read(Path(FLAGS.data or ".").expanduser())
    except (OSError, ValueError) as error:
        sys.exit(f"{error}\n\n{__doc__}")
    x, y = joined(test)
    results = {}
    for method in (
        protected,
        finetuned,
        retrained,
        *[rehearsed] * bool(FLAGS.keep),
        *[fading] * FLAGS.auto,
    ):
        scores = []
        for seed in range(FLAGS.seeds):
            keras.utils.set_random_seed(seed)
            scores.append(accuracy(method(train, test).predict(x, batch_size=1000, verbose=0), y))
        each = " ".join(f"{score:.1f}" for score in scores)
        print(f"{method.__name__:10} {np.mean(scores):.1f}% (each seed: {each})", flush=True)
        results[method.__name__] = [round(float(each), 2) for each in scores]
    if FLAGS.json:
        _files.write_json(FLAGS.json, results)


if __name__ == "__main__":
    experiment.start(main)
