"""The tenth update (load, `fit`, `consolidate`, save) against retraining on all ten parts.

`--data` is the folder that `corpora.py` describes. The model after nine updates is kept in
`--output`, and serves every back end. Run it on an idle machine, once those files are there.
"""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import corpora
import keras
import numpy as np
import suites
from harness import experiment
from harness.experiment import FLAGS, flags
from keras import layers

import keras_conceptor as kc
from keras_conceptor import _display, _files
from keras_conceptor.scenarios import Dataset, accuracy

flags.DEFINE_list("jobs", None, "The jobs to run; by default all.")
flags.DEFINE_bool("prepare", False, "Only make the files of the first nine updates.")


@dataclass(frozen=True)
class Job:
    data: Callable[[], Dataset]
    stack: Callable[[], list[keras.Layer]]
    epochs: int
    rate: float

    def model(self) -> keras.Model:
        x = self.data().x_train
        inputs = keras.Input(x.shape[1:], dtype=x.dtype.name)
        return keras.Sequential([inputs, *self.stack(), layers.Dense(self.data().num_classes)])

    def compile(self, model: keras.Model) -> keras.Model:
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(self.rate), loss)
        return model

    def load(self, path: Path) -> keras.Model:
        """Compiles anew, since a file keeps the `jit_compile` of the back end that saved it."""
        return self.compile(keras.saving.load_model(path, compile=False))

    def fit(self, model: keras.Model, rows: np.ndarray) -> keras.Model:
        x, y = self.data().x_train[rows], self.data().y_train[rows]
        model.fit(x, y, batch_size=64, epochs=self.epochs, verbose=0)
        return model

    def update(self, model: keras.Model, rows: np.ndarray) -> keras.Model:
        data = self.data()
        self.fit(model, rows).consolidate(data.x_train[rows], data.y_train[rows], verbose=0)
        return model


def digits() -> Dataset:
    return corpora.images(FLAGS.data, "mnist", FLAGS.validate)


def convolutions() -> list[keras.Layer]:
    stack = [layers.Reshape((28, 28, 1))]
    for filters in (16, 32):
        stack += [layers.Conv2D(filters, 3, activation="relu"), layers.MaxPooling2D()]
    return [*stack, layers.Flatten(), layers.Dense(64, "relu")]


def words() -> list[keras.Layer]:
    table = layers.Embedding(2600, 64, mask_zero=True)
    return [table, layers.GlobalAveragePooling1D(), layers.Dense(128, "relu"), layers.Dropout(0.3)]


JOBS = {
    "dense": Job(digits, suites.mlp(400), 10, 1e-3),
    "convolutional": Job(digits, convolutions, 6, 1e-3),
    "text": Job(lambda: corpora.intents(FLAGS.data, FLAGS.validate), words, 15, 3e-3),
}


def compare(name: str, job: Job) -> dict[str, float]:
    data, folder = job.data(), Path(FLAGS.output, "update_cost" + "_validation" * FLAGS.validate)
    rows = np.random.default_rng(0).permutation(len(data.y_train))
    *earlier, tenth = np.array_split(rows, 10)
    keras.utils.set_random_seed(0)
    if FLAGS.fresh or not (folder / f"{name}_9.keras").exists():
        model = job.compile(kc.protect(job.model(), trained=False))
        for part in earlier:
            job.update(model, part)
        model.save(folder / f"{name}_9.keras")
    if FLAGS.prepare:
        return {}

    found = {}
    job.model()  # JAX compiles the initializers once, which neither side is to pay for alone.
    sides = {
        "retraining": lambda: job.fit(job.compile(job.model()), rows),
        "update": lambda: job.update(job.load(folder / f"{name}_9.keras"), tenth),
    }
    for side, learn in sides.items():
        keras.utils.set_random_seed(0)
        start = time.perf_counter()
        model = learn()
        model.save(folder / f"{name}_{side}.keras")
        found[f"{side} seconds"] = time.perf_counter() - start
        scores = model.predict(data.x_test, batch_size=500, verbose=0)
        found[f"{side} accuracy"] = accuracy(scores, data.y_test)
    return found | {"times as fast": found["retraining seconds"] / found["update seconds"]}


def main(_: list[str]) -> None:
    warnings.simplefilter("ignore", kc.CapacityWarning)
    warnings.simplefilter("ignore", kc.DriftWarning)
    results = {name: compare(name, JOBS[name]) for name in FLAGS.jobs or JOBS}
    rows = [(name, *(f"{x:.1f}" for x in each.values())) for name, each in results.items()]
    print(_display.table((keras.backend.backend(), *next(iter(results.values()))), rows))
    if FLAGS.json:
        _files.write_json(FLAGS.json, results)


if __name__ == "__main__":
    experiment.start(main)
