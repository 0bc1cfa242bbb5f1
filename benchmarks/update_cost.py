"""An update that adds a tenth of the classes, against retraining on all of them.

`--data` is the folder that `corpora.py` describes. Each side runs in a new process, and is timed
from its first use of Keras to its saved file. Run it on an idle machine. Half of the test data
chooses the fewest epochs, and the other half is reported.
"""

import importlib
import multiprocessing
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import corpora
import keras
import numpy as np
from harness import experiment
from harness.experiment import FLAGS, flags
from keras import layers

import keras_conceptor as kc
from keras_conceptor import _display, _files
from keras_conceptor.scenarios import Dataset, accuracy

flags.DEFINE_list("jobs", None, "The jobs to run; by default all.")
flags.DEFINE_integer("epochs", None, "For both sides, in the place of each job's own.")
flags.DEFINE_bool("fewest", False, "Also time each side with the fewest epochs that will do.")

#: Epochs will do if they end within this many points of the full retraining.
ALLOWED = 1.5


@dataclass(frozen=True)
class Job:
    data: Callable[[], Dataset]
    stack: Callable[[], list[keras.Layer]]
    epochs: int
    rate: float


@dataclass(frozen=True)
class Run:
    """All that a new process needs."""

    job: Job
    data: Dataset
    epochs: int
    folder: Path

    @property
    def old_classes(self) -> int:
        return round(0.9 * self.data.num_classes)

    def rows(self, is_new: bool) -> tuple[np.ndarray, np.ndarray]:
        chosen = (self.data.y_train >= self.old_classes) == is_new
        return self.data.x_train[chosen], self.data.y_train[chosen]

    def trained(self, x: np.ndarray, y: np.ndarray) -> keras.Model:
        inputs = keras.Input(x.shape[1:], dtype=x.dtype.name)
        model = keras.Sequential([inputs, *self.job.stack(), layers.Dense(int(y.max()) + 1)])
        self.ready(model).fit(x, y, batch_size=64, epochs=self.epochs, verbose=0)
        return model

    def ready(self, model: keras.Model) -> keras.Model:
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(self.job.rate), loss)
        return model

    def first(self) -> keras.Model:
        model = self.ready(kc.protect(self.trained(*self.rows(False))))
        model.consolidate(*self.rows(False), verbose=0)
        return model

    def retraining(self) -> keras.Model:
        return self.trained(self.data.x_train, self.data.y_train)

    def floor(self) -> keras.Model:
        """Plain steps on the new rows: what an update would cost if protection were free."""
        return self.trained(*self.rows(True))

    def update(self) -> keras.Model:
        # Compiled anew, since a file keeps the `jit_compile` of the back end that saved it.
        model = self.ready(keras.saving.load_model(self.folder / "first.keras", compile=False))
        model = kc.add_classes(model, self.data.num_classes - self.old_classes)
        model.fit(*self.rows(True), batch_size=64, epochs=self.epochs, verbose=0)
        model.consolidate(*self.rows(True), verbose=0)
        return model

    def timed(self, side: str) -> dict[str, float]:
        warnings.simplefilter("ignore", kc.CapacityWarning)
        keras.utils.set_random_seed(0)
        importlib.import_module("tensorflow")  # Keras does so on loading, whatever the back end.
        start = time.perf_counter()
        model = getattr(self, side)()
        model.save(self.folder / f"{side}.keras")
        return {"seconds": time.perf_counter() - start, "epochs": self.epochs, **self.scores(model)}

    def apart(self, side: str) -> dict[str, float]:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply(self.timed, [side])

    def fewest(self, side: str, bar: float) -> dict[str, float] | None:
        """The first of 1, 2, 4, ... epochs that reaches the bar; `None` if fewer will not do."""
        counts = (2**power for power in range((self.epochs - 1).bit_length()))
        runs = (replace(self, epochs=count).apart(side) for count in counts)
        return next((each for each in runs if each["validation"] >= bar), None)

    def scores(self, model: keras.Model) -> dict[str, float]:
        found, y = model.predict(self.data.x_test, 500, verbose=0), self.data.y_test
        halves = enumerate(("validation", "accuracy"))
        return {name: accuracy(found[start::2], y[start::2]) for start, name in halves}


def pictures() -> Dataset:
    """Digits and clothes in turn, so that the new classes are 9 and the ankle boot."""
    parts = [corpora.images(FLAGS.data, name, FLAGS.validate) for name in ("mnist", "fashion")]
    return Dataset(
        np.concatenate([each.x_train for each in parts]),
        np.concatenate([2 * each.y_train + index for index, each in enumerate(parts)]),
        np.concatenate([each.x_test for each in parts]),
        np.concatenate([2 * each.y_test + index for index, each in enumerate(parts)]),
    )


def dense() -> list[keras.Layer]:
    return [layers.Flatten(), layers.Dense(400, "relu"), layers.Dense(400, "relu")]


def convolutions() -> list[keras.Layer]:
    stack = [layers.Reshape((28, 28, 1))]
    for filters in (16, 32):
        stack += [layers.Conv2D(filters, 3, activation="relu"), layers.MaxPooling2D()]
    return [*stack, layers.Flatten(), layers.Dense(64, "relu")]


def intents() -> Dataset:
    return corpora.intents(FLAGS.data, FLAGS.validate)


def words() -> list[keras.Layer]:
    stack = [layers.Embedding(2600, 128), layers.Conv1D(256, 3, activation="relu")]
    return [*stack, layers.GlobalMaxPooling1D(), layers.Dropout(0.3)]


JOBS = {
    "dense": Job(pictures, dense, 6, 1e-3),
    "convolutional": Job(pictures, convolutions, 3, 1e-3),
    "text": Job(intents, words, 15, 1e-3),
}


def compare(name: str, job: Job) -> dict[str, dict[str, float]]:
    folder = Path(FLAGS.output, "update_cost" + "_validation" * FLAGS.validate, name)
    run = Run(job, job.data(), FLAGS.epochs or job.epochs, folder)
    if FLAGS.fresh or not (folder / "first.keras").exists():
        replace(run, epochs=job.epochs).apart("first")
    found = {side: run.apart(side) for side in ("retraining", "update", "floor")}
    bar = found["retraining"]["validation"] - ALLOWED
    for side in ("retraining", "update") if FLAGS.fewest else ():
        found[f"{side}, fewest"] = run.fewest(side, bar) or found[side]
    first = keras.saving.load_model(folder / "first.keras", compile=False)
    return found | {"no update": {"seconds": 0, "epochs": 0, **run.scores(first)}}


def main(_: list[str]) -> None:
    results, rows = {name: compare(name, JOBS[name]) for name in FLAGS.jobs or JOBS}, []
    for name, sides in results.items():
        for side, each in sides.items():
            rival = sides["retraining, fewest" if "fewest" in side else "retraining"]
            ratio = f"{rival['seconds'] / each['seconds']:.1f}" if each["seconds"] else ""
            figures = (f"{each[key]:.3g}" for key in ("epochs", "seconds", "accuracy"))
            rows.append((name, side, *figures, ratio))
    header = (keras.backend.backend(), "", "Epochs", "Seconds", "Accuracy", "Times as fast")
    print(_display.table(header, rows))
    if FLAGS.json:
        _files.write_json(FLAGS.json, results)


if __name__ == "__main__":
    experiment.start(main)
