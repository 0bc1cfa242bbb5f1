"""Classes that arrive in steps, in one softmax and with no old data: accuracy over all, at the end.

`--data` is the folder that `corpora.py` describes.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import corpora
import keras
import numpy as np
import suites
from harness import experiment
from harness.experiment import FLAGS, flags
from keras import layers, ops
from ledger import Ledger

import keras_conceptor as kc
from keras_conceptor import _display
from keras_conceptor.scenarios import Dataset, accuracy

flags.DEFINE_list("jobs", None, "The jobs to run; by default all.")
flags.DEFINE_float("distillation", 1.0, "The weight of LwF's term.", lower_bound=0)
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@dataclass(frozen=True)
class Job:
    data: Callable[[], Dataset]
    trunk: Callable[[Dataset], list[keras.Layer]]
    steps: tuple[int, ...]
    epochs: int
    rate: float
    decays: bool = False

    def model(self, classes: int) -> keras.Model:
        x = self.data().x_train
        inputs = keras.Input(x.shape[1:], dtype=x.dtype.name)
        return keras.Sequential([inputs, *self.trunk(self.data()), layers.Dense(classes)])

    def fit(self, model: keras.Model, x: np.ndarray, y: Any, loss: Any = LOSS) -> keras.Model:
        falling = experiment.cosine_adam(self.rate, self.epochs, len(x), 64)
        model.compile(falling if self.decays else keras.optimizers.Adam(self.rate), loss)
        model.fit(x, y, batch_size=64, epochs=self.epochs, verbose=0)
        return model

    def parts(self) -> list[tuple[np.ndarray, np.ndarray]]:
        data, ends = self.data(), np.cumsum(self.steps)
        step = np.searchsorted(ends, data.y_train, side="right")
        return [(data.x_train[step == i], data.y_train[step == i]) for i in range(len(ends))]

    def score(self, scores: Callable[[np.ndarray], np.ndarray]) -> dict[str, float]:
        x, y = self.data().x_test, self.data().y_test
        found, is_new = scores(x), y >= sum(self.steps[:-1])
        parts = {"old": ~is_new, "new": is_new}
        return {
            "accuracy": accuracy(found, y),
            **{k: accuracy(found[v], y[v]) for k, v in parts.items()},
        }


def text_trunk(data: Dataset) -> list[keras.Layer]:
    table = layers.Embedding(int(data.x_train.max()) + 1, 64, mask_zero=True)
    return [table, layers.GlobalAveragePooling1D(), layers.Dense(128, "relu"), layers.Dropout(0.3)]


def intents() -> Dataset:
    return corpora.intents(FLAGS.data, FLAGS.validate)


def images(name: str) -> Callable[[], Dataset]:
    return lambda: corpora.images(FLAGS.data, name, FLAGS.validate)


JOBS = {
    "intents_50_27": Job(intents, text_trunk, (50, 27), 15, 3e-3),
    "intents_7x11": Job(intents, text_trunk, (11,) * 7, 15, 3e-3),
    "digits_5_5": Job(images("mnist"), lambda _: suites.mlp(256)(), (5, 5), 4, 1e-3),
    "digits_5x2": Job(images("mnist"), lambda _: suites.mlp(256)(), (2,) * 5, 4, 1e-3),
    "cifar_10x10": Job(images("cifar100"), lambda _: suites.convnet(), (10,) * 10, 9, 1e-3, True),
}


def predictions(model: keras.Model) -> Callable[[np.ndarray], np.ndarray]:
    return lambda x: model.predict(x, batch_size=500, verbose=0)


@functools.lru_cache(maxsize=1)
def first_step(job: Job, seed: int) -> keras.Model:
    """Every method starts from this model, and leaves it as it is."""
    keras.utils.set_random_seed(seed)
    return job.fit(job.model(job.steps[0]), *job.parts()[0])


def widened(job: Job, model: keras.Model, count: int) -> keras.Model:
    wider = job.model(model.output_shape[-1] + count)
    for old, new in zip(model.weights, wider.weights, strict=True):
        values = np.array(new)
        values[..., : old.shape[-1]] = np.array(old)
        new.assign(values)
    return wider


def conceptor(job: Job, seed: int) -> dict[str, float]:
    model, parts = kc.protect(first_step(job, seed)), job.parts()
    keras.utils.set_random_seed(seed)
    model.compile("adam", LOSS)
    for count, old, new in zip(job.steps[1:], parts, parts[1:], strict=False):
        model.consolidate(*old, verbose=0)
        model = job.fit(kc.add_classes(model, count), *new)
    return job.score(predictions(model))


def retrained(job: Job, seed: int) -> dict[str, float]:
    data = job.data()
    return job.score(predictions(job.fit(job.model(sum(job.steps)), data.x_train, data.y_train)))


def finetuned(job: Job, seed: int) -> dict[str, float]:
    model = first_step(job, seed)
    for count, part in zip(job.steps[1:], job.parts()[1:], strict=True):
        model = job.fit(widened(job, model, count), *part)
    return job.score(predictions(model))


def distilled(job: Job, seed: int) -> dict[str, float]:
    """LwF (Li and Hoiem, 2016): new classes learn among themselves, old ones keep their answers."""

    def loss(targets: Any, logits: Any) -> Any:
        known = targets.shape[1] - 1
        kept = ops.categorical_crossentropy(
            ops.softmax(targets[:, 1:] / 2), logits[:, :known] / 2, True
        )
        learned = ops.sparse_categorical_crossentropy(
            targets[:, 0] - known, logits[:, known:], True
        )
        return learned + FLAGS.distillation * kept

    model = first_step(job, seed)
    for count, (x, y) in zip(job.steps[1:], job.parts()[1:], strict=True):
        targets = np.hstack([y[:, None], predictions(model)(x)]).astype(np.float32)
        model = widened(job, model, count)
        for layer in model.layers:
            layer.trainable = not isinstance(layer, layers.BatchNormalization)
        job.fit(model, x, targets, loss)
    return job.score(predictions(model))


def nearest_mean(job: Job, seed: int) -> dict[str, float]:
    model, data = first_step(job, seed), job.data()
    features = predictions(keras.Model(model.inputs[0], model.layers[-2].output))
    seen = features(data.x_train)
    means = np.array([seen[data.y_train == c].mean(axis=0) for c in range(sum(job.steps))])
    return job.score(lambda x: features(x) @ means.T - np.sum(means**2, axis=1) / 2)


METHODS = {x.__name__: x for x in (conceptor, retrained, finetuned, distilled, nearest_mean)}


def main(_: list[str]) -> None:
    ledger = Ledger("new_classes")
    for name in FLAGS.jobs or JOBS:
        for seed in range(FLAGS.seeds):
            for method in FLAGS.methods or METHODS:
                ledger.once(
                    name, method, seed, functools.partial(METHODS[method], JOBS[name], seed)
                )
    rows = [(name, *(ledger.mean(name, each, "accuracy") for each in METHODS)) for name in JOBS]
    print(_display.table(("Job", *METHODS), rows))


if __name__ == "__main__":
    experiment.start(main)
