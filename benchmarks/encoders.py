"""A pretrained encoder, frozen or tuned, learns classes in steps: accuracy over all, at the end.

It needs the `hub` extra, and downloads all-MiniLM-L6-v2 (Sentence Transformers), BERT-tiny (Turc
and others, 2019) and timm's ResNet-18. `--data` is the folder that `corpora.py` describes. A frozen
encoder runs once, and its features are kept in `--output`. Each method runs in a process of its
own, so that the peak memory is its own.
"""

import functools
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import corpora
import keras
import keras_hub
import numpy as np
from harness import experiment
from harness.experiment import FLAGS, flags
from keras import layers
from ledger import Ledger

import keras_conceptor as kc
from keras_conceptor import _display, _files
from keras_conceptor.scenarios import Dataset, accuracy

flags.DEFINE_list("jobs", None, "The jobs to run; by default all.")
flags.DEFINE_integer("images", 150, "Training images per class.", lower_bound=1)
flags.DEFINE_integer("features", 3000, "The random features of the `RidgeHead`.", lower_bound=0)
MINILM, BERT_TINY = "sentence-transformers/all-MiniLM-L6-v2", "google/bert_uncased_L-2_H-128_A-2"
SIDE, SAMPLE = 96, 128
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
Figures = dict[str, float]


@functools.cache
def intents(tokens: int = 64) -> Dataset:
    """Banking77 as BERT's token ids, which both text encoders share."""
    packer = keras_hub.models.BertTextClassifierPreprocessor.from_preset(
        f"hf://{MINILM}", sequence_length=tokens
    )
    train, test = (
        kc.scenarios.read_table(corpora.folder(FLAGS.data, "banking77") / x, ["text", "category"])
        for x in ("train.csv", "test.csv")
    )
    names = np.unique(train["category"])[np.random.default_rng(0).permutation(77)].tolist()
    x, x_test = (np.array(packer(part["text"].tolist())["token_ids"]) for part in (train, test))
    y, y_test = (np.array(list(map(names.index, part["category"]))) for part in (train, test))
    return Dataset(x, y, x_test, y_test, "Banking77")


@functools.cache
def photographs() -> Dataset:
    data = corpora.images(FLAGS.data, "cifar100", False)
    few = np.concatenate([np.flatnonzero(data.y_train == c)[: FLAGS.images] for c in data.classes])
    few.sort()
    return Dataset(data.x_train[few], data.y_train[few], data.x_test, data.y_test, "CIFAR-100")


def as_inputs(x: np.ndarray) -> Any:
    if x.dtype.kind == "f":
        return x
    return {"token_ids": x, "segment_ids": 0 * x, "padding_mask": (x != 0).astype(x.dtype)}


def minilm() -> keras.Model:
    return keras_hub.models.TextEmbedder.from_preset(f"hf://{MINILM}", preprocessor=None)


def resnet() -> keras.Model:
    preset = "hf://timm/resnet18.a1_in1k"
    resize = keras_hub.layers.ResNetImageConverter.from_preset(preset)
    resize.image_size = (SIDE, SIDE)
    trunk = [resize, keras_hub.models.Backbone.from_preset(preset), layers.GlobalAvgPool2D()]
    return keras.Sequential([keras.Input((32, 32, 3)), layers.Rescaling(255.0), *trunk])


def bert_tiny(classes: int) -> keras.Model:
    backbone = keras_hub.models.Backbone.from_preset(f"hf://{BERT_TINY}")
    return keras_hub.models.BertTextClassifier(backbone, classes)


def scores(model: keras.Model, x: np.ndarray) -> np.ndarray:
    if x.dtype.kind == "f":
        return model.predict(x, batch_size=40, verbose=0)
    # Most of a row is padding, so texts go through in groups of like length.
    widths = -(-np.count_nonzero(x, axis=1) // 16) * 16
    found = np.empty((len(x), model.output_shape[-1]), np.float32)
    for width in np.unique(widths):
        rows = widths == width
        found[rows] = model.predict(as_inputs(x[rows, :width]), batch_size=40, verbose=0)
    return found


def file_mb(model: keras.Model) -> float:
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "model.keras"))
        return path.stat().st_size / 2**20


@dataclass(frozen=True)
class Job:
    """The model reads the features of a frozen `encoder`. Without one, it is all of BERT-tiny."""

    name: str
    source: Callable[[], Dataset]
    encoder: Callable[[], keras.Model] | None
    steps: int
    epochs: int
    rate: float

    @property
    def cache(self) -> Path:
        images = f"_{FLAGS.images}" if self.source is photographs else ""
        return Path(FLAGS.output, "features", f"{self.name}{images}.npz")

    @functools.cached_property
    def data(self) -> Dataset:
        if self.encoder and not self.cache.exists():
            encoding(self)
        data = Dataset(**np.load(self.cache)) if self.encoder else self.source()
        if not FLAGS.validate:
            return data
        order = np.argsort(data.y_train, kind="stable")  # So that a sixth of each class is held.
        return replace(data, x_train=data.x_train[order], y_train=data.y_train[order]).validation()

    @property
    def per_step(self) -> int:
        return self.data.num_classes // self.steps

    def parts(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        x, y = self.data.x_train, self.data.y_train
        for step in range(self.steps):
            yield x[y // self.per_step == step], y[y // self.per_step == step]

    def model(self, classes: int) -> keras.Model:
        if self.encoder is None:
            return bert_tiny(classes)
        return keras.Sequential([keras.Input(self.data.x_train.shape[1:]), layers.Dense(classes)])

    def fit(self, model: keras.Model, x: np.ndarray, y: np.ndarray) -> keras.Model:
        model.compile(optimizer=keras.optimizers.Adam(self.rate), loss=LOSS, metrics=[])
        order = np.random.permutation(len(y))  # KerasHub's `fit` does not shuffle.
        model.fit(as_inputs(x[order]), y[order], batch_size=64, epochs=self.epochs, verbose=0)
        return model

    def score(self, model: keras.Model) -> Figures:
        found, y = scores(model, self.data.x_test), self.data.y_test
        is_new = y // self.per_step == self.steps - 1
        return {
            "accuracy": accuracy(found, y),
            "old": accuracy(found[~is_new], y[~is_new]),
            "new": accuracy(found[is_new], y[is_new]),
            "file_mb": file_mb(model),
        }


JOBS = [
    Job("minilm", intents, minilm, 7, 30, 1e-2),
    Job("resnet", photographs, resnet, 10, 30, 1e-3),
    Job("bert_tiny", functools.partial(intents, 32), None, 7, 5, 5e-4),
]


def encoding(job: Job) -> Figures:
    """The one pass of the frozen encoder over all the data."""
    assert job.encoder is not None
    data, encoder = job.source(), job.encoder()
    x, x_test = (scores(encoder, each) for each in (data.x_train, data.x_test))
    with _files.replacing(job.cache) as scratch:
        np.savez(scratch, x_train=x, y_train=data.y_train, x_test=x_test, y_test=data.y_test)
    return {"train": len(x), "test": len(x_test), "file_mb": file_mb(encoder)}


def with_ridge(inputs: Any, features: Any, classes: int) -> keras.Model:
    head = kc.RidgeHead(classes, l2="auto", random_features=FLAGS.features)
    return kc.ConceptorModel(inputs, head(features))


def solved(model: keras.Model, parts: Iterable[tuple[np.ndarray, np.ndarray]]) -> keras.Model:
    count = model.output_shape[-1]
    for step, (x, y) in enumerate(parts):
        model = kc.add_classes(model, count) if step else model
        model.consolidate(as_inputs(x), y, verbose=0)
    return model


def ridge(job: Job) -> Figures:
    inputs = keras.Input(job.data.x_train.shape[1:])
    model = solved(with_ridge(inputs, inputs, job.per_step), job.parts())
    return {**job.score(model), "l2": model.layers[-1].chosen_l2}


def ridge_at_once(job: Job) -> Figures:
    data, inputs = job.data, keras.Input(job.data.x_train.shape[1:])
    model = solved(with_ridge(inputs, inputs, data.num_classes), [(data.x_train, data.y_train)])
    return {**job.score(model), "l2": model.layers[-1].chosen_l2}


def ridge_whole(job: Job) -> Figures:
    """Two steps on a sample with the encoder in the model, against the same on kept features."""
    assert job.encoder is not None
    kept, raw, encoder = Dataset(**np.load(job.cache)), job.source(), job.encoder()
    count, inputs = job.per_step, keras.Input(kept.x_train.shape[1:])
    rng = np.random.default_rng(0)
    steps = [rng.permutation(np.flatnonzero(raw.y_train // count == i))[:SAMPLE] for i in (0, 1)]
    test = rng.permutation(np.flatnonzero(raw.y_test < 2 * count))[:SAMPLE]
    entry = encoder.inputs[0] if isinstance(encoder, keras.Sequential) else encoder.input
    answers = []
    for data, graph in ((kept, (inputs, inputs)), (raw, (entry, encoder(entry)))):
        keras.utils.set_random_seed(0)  # For the same random features.
        parts = [(data.x_train[rows], data.y_train[rows]) for rows in steps]
        model = solved(with_ridge(*graph, count), parts)
        answers.append(scores(model, data.x_test[test]))
    return {
        "same_answers": accuracy(answers[1], answers[0].argmax(axis=1)),
        "largest_difference": np.abs(answers[1] - answers[0]).max(),
        "file_mb": file_mb(model),
        "stripped_mb": file_mb(kc.strip(model)),
    }


def conceptor(job: Job) -> Figures:
    first, *later = job.parts()
    model = kc.protect(job.fit(job.model(job.per_step), *first))
    model.compile(optimizer="adam", loss=LOSS, metrics=[])
    for (old_x, old_y), new in zip([first, *later], later, strict=False):
        model.consolidate(as_inputs(old_x), old_y, verbose=0)
        model = job.fit(kc.add_classes(model, job.per_step), *new)
    return job.score(model)


def retrained(job: Job) -> Figures:
    return job.score(job.fit(job.model(job.data.num_classes), job.data.x_train, job.data.y_train))


def finetuned(job: Job) -> Figures:
    model = job.model(job.data.num_classes)
    for part in job.parts():
        job.fit(model, *part)
    return job.score(model)


FROZEN_ONLY = (encoding, ridge, ridge_at_once, ridge_whole)
METHODS = {x.__name__: x for x in (*FROZEN_ONLY, conceptor, retrained, finetuned)}


def measured(method: Callable[[Job], Figures], job: Job) -> Figures:
    start = time.process_time()
    figures = method(job)
    peak = float(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    peak /= 2**20 if sys.platform == "darwin" else 2**10
    return {**figures, "cpu_seconds": time.process_time() - start, "peak_mb": peak}


def main(_: list[str]) -> None:
    experiment.logging.set_verbosity(experiment.logging.WARNING)  # Downloading is chatty.
    runs = [
        (job, name)
        for job in JOBS
        for name, method in METHODS.items()
        if job.name in (FLAGS.jobs or [job.name]) and name in (FLAGS.methods or [name])
        if job.encoder or method not in FROZEN_ONLY
    ]
    if not runs:
        sys.exit(f"Choose --jobs from {[x.name for x in JOBS]}, --methods from {list(METHODS)}.")
    if len(runs) == 1:
        (job, name), ledger = runs[0], Ledger("encoders")
        for seed in range(1 if METHODS[name] in (encoding, ridge_whole) else FLAGS.seeds):
            ledger.once(job.name, name, seed, functools.partial(measured, METHODS[name], job))
        return
    for job, name in runs:
        command = [sys.executable, *sys.argv, f"--jobs={job.name}", f"--methods={name}"]
        if code := subprocess.run(command).returncode:
            sys.exit(code)
    ledger, columns = Ledger("encoders"), ("accuracy", "cpu_seconds", "peak_mb", "file_mb")
    rows = [(j.name, name, *(ledger.mean(j.name, name, x) for x in columns)) for j, name in runs]
    print(_display.table(("Job", "Method", *columns), rows))


if __name__ == "__main__":
    experiment.start(main)
