"""A pretrained encoder, frozen or tuned, learns classes in steps.

It needs the `hub` and `pretrained` extras, and downloads all-MiniLM-L6-v2 (Sentence Transformers),
BERT-tiny (Turc and others, 2019) and timm's ResNet-18. A frozen encoder runs once, and its features
are kept in `--output`.
"""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import keras_hub
import numpy as np
from keras import layers

import keras_conceptor as kc
from benchmarks import corpora
from benchmarks.job import Job
from benchmarks.jobs.new_classes import classifier, in_steps
from benchmarks.runner import FLAGS
from keras_conceptor import _files
from keras_conceptor.scenarios import Dataset

MINILM, BERT_TINY = "sentence-transformers/all-MiniLM-L6-v2", "google/bert_uncased_L-2_H-128_A-2"
SIDE, IMAGES_PER_CLASS = 96, 150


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
    few = np.concatenate(
        [np.flatnonzero(data.y_train == c)[:IMAGES_PER_CLASS] for c in data.classes]
    )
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


def encoded(model: keras.Model, x: np.ndarray) -> np.ndarray:
    if x.dtype.kind == "f":
        return model.predict(x, batch_size=40, verbose=0)
    # Most of a row is padding, so texts go through in groups of like length.
    widths = -(-np.count_nonzero(x, axis=1) // 16) * 16
    found = np.empty((len(x), model.output_shape[-1]), np.float32)
    for width in np.unique(widths):
        rows = widths == width
        found[rows] = model.predict(as_inputs(x[rows, :width]), batch_size=40, verbose=0)
    return found


def split(data: Dataset) -> Dataset:
    if not FLAGS.validate:
        return data
    order = np.argsort(data.y_train, kind="stable")  # So that a sixth of each class is held.
    x, y = data.x_train[order], data.y_train[order]
    return dataclasses.replace(data, x_train=x, y_train=y).validation()


def frozen(
    source: Callable[[], Dataset], encoder: Callable[[], keras.Model], steps: list[int], rate: float
) -> Job:
    """One `Dense` layer on the encoder's features."""
    path = Path(FLAGS.output, "features", f"{encoder.__name__}.npz")
    if not path.exists():
        raw, model = source(), encoder()
        x, x_test = encoded(model, raw.x_train), encoded(model, raw.x_test)
        with _files.replacing(path) as scratch:
            np.savez(scratch, x_train=x, y_train=raw.y_train, x_test=x_test, y_test=raw.y_test)
    data = split(Dataset(**np.load(path)))
    return in_steps(data, classifier(data, list), steps, epochs=30, rate=rate)


def tuned_bert() -> Job:
    def shuffled(x: np.ndarray, y: np.ndarray) -> dict[str, Any]:
        order = np.random.permutation(len(y))  # KerasHub's `fit` does not shuffle.
        return {"x": as_inputs(x[order]), "y": y[order], "batch_size": 64}

    data = split(intents(32))
    return in_steps(data, bert_tiny, [11] * 7, epochs=5, rate=5e-4, feed=shuffled, inputs=as_inputs)


JOBS: dict[str, Callable[[], Job]] = {
    "minilm": functools.partial(frozen, intents, minilm, [11] * 7, 1e-2),
    "resnet": functools.partial(frozen, photographs, resnet, [10] * 10, 1e-3),
    "bert_tiny": tuned_bert,
}
