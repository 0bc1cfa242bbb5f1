"""Labelled data from wherever it is."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from keras_conceptor import _checks
from keras_conceptor.scenarios import download, folders, formats, images, labels, scaling
from keras_conceptor.scenarios.download import DownloadError

__all__ = ["Dataset", "DownloadError", "load"]

SAMPLE_NAME = "MNIST sample"
_SAMPLE = Path(__file__).parent / "sample" / "mnist.npz"


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Examples for training and testing.

    Labels may be whole numbers, which keep their values, one-hot rows, or names, which are
    numbered. Any other numbers are real-valued targets.

    Attributes:
        class_names: The name of each label, from 0, if the classes have names.
    """

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
    name: str = "data"
    class_names: Sequence[str] | None = None

    def __post_init__(self) -> None:
        raw_labels = []
        for split in ("train", "test"):
            x, y = np.asarray(getattr(self, f"x_{split}")), np.asarray(getattr(self, f"y_{split}"))
            if len(x) != len(y) or not len(x):
                raise ValueError(
                    f"'{self.name}' needs as many {split} labels as examples, and at least one. "
                    f"Received {len(x)} examples and {len(y)} labels."
                )
            object.__setattr__(self, f"x_{split}", x)
            raw_labels.append(y)
        (y_train, y_test), names = labels.read(raw_labels, self.class_names, self.name)
        for field, value in (("y_train", y_train), ("y_test", y_test), ("class_names", names)):
            object.__setattr__(self, field, value)

    @property
    def has_classes(self) -> bool:
        """False if the targets are real-valued."""
        return self.y_train.dtype.kind == "i"

    @property
    def classes(self) -> list[int]:
        """The labels that occur in the training set, in order."""
        if not self.has_classes:
            raise ValueError(f"'{self.name}' has real-valued targets, and so no classes.")
        return np.unique(self.y_train).tolist()

    @property
    def num_classes(self) -> int:
        """The outputs that a classifier needs: the largest label plus one."""
        return self.classes[-1] + 1

    def flat(self) -> Dataset:
        """Each example as one row."""
        train, test = (x.reshape(len(x), -1) for x in (self.x_train, self.x_test))
        return dataclasses.replace(self, x_train=train, x_test=test)

    def with_channels(self) -> Dataset:
        """Images with a last axis for their channels, which grey ones are loaded without."""
        train, test = (x.reshape(*x.shape[:3], -1) for x in (self.x_train, self.x_test))
        return dataclasses.replace(self, x_train=train, x_test=test)

    def standardized(self) -> Dataset:
        """Shifted and scaled, all features alike, to mean 0 and variance 1 on the training set."""
        mean, deviation = float(self.x_train.mean()), float(self.x_train.std()) or 1.0
        train, test = ((x - mean) / deviation for x in (self.x_train, self.x_test))
        return dataclasses.replace(self, x_train=train, x_test=test)

    def validation(self) -> Dataset:
        """For choosing settings: the last sixth of the training set stands in for the test set.

        A training set that is sorted by class gives the last sixth of each class.
        """
        held = np.arange(len(self.y_train)) >= len(self.y_train) * 5 // 6
        if self.has_classes and (np.diff(self.y_train) >= 0).all():
            for label in self.classes:
                rows = np.flatnonzero(self.y_train == label)
                held[rows] = np.arange(len(rows)) >= len(rows) * 5 // 6
        x, y = self.x_train, self.y_train
        name = f"{self.name} (validation)"
        return Dataset(x[~held], y[~held], x[held], y[held], name, self.class_names)


def load(
    source: str | os.PathLike[str],
    *,
    size: int | Sequence[int] | None = None,
    scale: float | None = None,
    prefix: str | None = None,
    background: str = "white",
) -> Dataset:
    """Reads labelled data as float32, with pixels from 0 to 1. It warns of whatever is in doubt.

    Args:
        source: A folder of IDX files or of class folders, an `.npz`, `"tfds:NAME"` for
            tensorflow-datasets, or `"sample"` for the 12,000 MNIST digits in this package.
        size: The side, or the `(height, width)`, to which images are resized.
        scale: What to divide the inputs by; 1 leaves them as they are.
        prefix: Of several IDX sets in a folder the one to read, such as `"emnist-letters"`.
        background: The colour behind transparent images.
    """
    scale = None if scale is None else _checks.number("scale", scale, positive=True)
    shape, path = _size(size), Path(source).expanduser()
    name, names = path.resolve().name if path.is_dir() else path.name, None
    if source == "sample":
        name, arrays = SAMPLE_NAME, formats.read_npz(_SAMPLE)
    elif str(source).startswith("tfds:"):
        name = str(source).removeprefix("tfds:")
        arrays, names = download.read(name, shape)
    elif path.is_dir() and formats.idx_files(path):
        arrays = formats.read_idx_set(path, prefix)
    elif path.is_dir():
        classes, *parts = folders.find(path)
        if classes:
            return _from_images(name, classes, parts, shape, scale, background)
        arrays = formats.read_idx_set(formats.nested_idx_folder(path), prefix)
    elif path.exists():
        arrays = formats.read_npz(path)
    else:
        raise FileNotFoundError(
            f"There is no data at '{source}'. Give a folder of IDX files or of class folders, an "
            ".npz file, 'tfds:NAME' or 'sample'."
        )
    x_train, x_test = (
        x[..., 0] if x.shape[3:] == (1,) else x for x in scaling.scaled(arrays[0], arrays[2], scale)
    )
    if shape:
        if x_train.ndim not in (3, 4):
            raise ValueError(f"`size` is for images. '{name}' has the shape {x_train.shape}.")
        x_train, x_test = (
            np.array([images.resized(i, shape) for i in x]) for x in (x_train, x_test)
        )
    return Dataset(x_train, arrays[1], x_test, arrays[3], name, names)


def _size(size: int | Sequence[int] | None) -> images.Size | None:
    if size is None:
        return None
    sides = [_checks.count("size", side) for side in np.ravel(size).tolist()]
    if len(sides) not in (1, 2):
        raise ValueError(f"`size` must be a side or (height, width). Received: size={size!r}")
    return sides[0], sides[-1]


def _from_images(
    name: str,
    classes: list[str],
    parts: list[folders.ByClass],
    size: images.Size | None,
    scale: float | None,
    background: str,
) -> Dataset:
    paths = [path for part in parts for each in classes for path in part.get(each, ())]
    y_train, y_test = (
        np.repeat(np.arange(len(classes)), [len(part.get(each, ())) for each in classes])
        for part in parts
    )
    if not len(y_test):
        raise ValueError(
            f"'{name}' has no image to test on. Give it the folders `train` and `test`, or five "
            "images or more in a class."
        )
    x = images.read(paths, size, scale, background)
    return Dataset(x[: len(y_train)], y_train, x[len(y_train) :], y_test, name, classes)
