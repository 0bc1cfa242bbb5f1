"""Labelled data from wherever it is."""

from __future__ import annotations

import dataclasses
import os
import threading
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np

from keras_conceptor import _checks
from keras_conceptor.scenarios import formats

_SAMPLE = Path(__file__).parent / "sample" / "mnist.npz"
_PATIENCE_SECONDS = 5.0


class DownloadError(ConnectionError):
    """A dataset is not on this machine, and cannot be fetched."""


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Examples for training and testing. Labels may be given as numbers from 0, or one-hot."""

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
    name: str = "data"

    def __post_init__(self) -> None:
        for split in ("train", "test"):
            x, y = np.asarray(getattr(self, f"x_{split}")), np.asarray(getattr(self, f"y_{split}"))
            if y.ndim == 2:
                y = y[:, 0] if y.shape[1] == 1 else self._from_one_hot(y)
            if len(x) != len(y) or not len(x):
                raise ValueError(
                    f"'{self.name}' needs as many {split} labels as examples, and at least one. "
                    f"Received {len(x)} examples and {len(y)} labels."
                )
            if y.ndim != 1 or y.dtype.kind not in "biuf" or not ((y >= 0) & (y % 1 == 0)).all():
                raise ValueError(f"The {split} labels of '{self.name}' must be integers from 0.")
            object.__setattr__(self, f"x_{split}", x)
            object.__setattr__(self, f"y_{split}", y.astype(np.int32))

    def _from_one_hot(self, y: np.ndarray) -> np.ndarray:
        if not (np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all()):
            raise ValueError(
                f"The labels of '{self.name}' have several columns but are not one-hot."
            )
        return y.argmax(axis=1)

    @property
    def num_classes(self) -> int:
        return int(self.y_train.max()) + 1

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
        if (np.diff(self.y_train) >= 0).all():
            for label in range(self.num_classes):
                rows = np.flatnonzero(self.y_train == label)
                held[rows] = np.arange(len(rows)) >= len(rows) * 5 // 6
        x, y = self.x_train, self.y_train
        return Dataset(x[~held], y[~held], x[held], y[held], f"{self.name} (validation)")


def load(source: str | os.PathLike[str]) -> Dataset:
    """Reads labelled images as float32 from 0 to 1.

    Args:
        source: A folder of IDX files or of class folders, an `.npz` with the keys of Keras's
            `mnist.npz`, `"tfds:NAME"` for tensorflow-datasets, or `"sample"` for the 12,000 MNIST
            digits that come with this package.
    """
    path = Path(source).expanduser()
    if source == "sample":
        name, arrays = "MNIST sample", formats.read_npz(_SAMPLE)
    elif str(source).startswith("tfds:"):
        name = str(source).removeprefix("tfds:")
        arrays = _read_tfds(name)
    elif path.is_dir():
        name, arrays = path.resolve().name, formats.read_folder(path)
    elif path.exists():
        name, arrays = path.name, formats.read_npz(path)
    else:
        raise FileNotFoundError(
            f"There is no data at '{source}'. Give a folder of IDX files or of class folders, an "
            ".npz file, 'tfds:NAME' or 'sample'."
        )
    x_train, y_train, x_test, y_test = arrays
    # Pixels from 0 to 255 are often saved as floats. Any other floats are left as they are.
    are_bytes = x_train.dtype == np.uint8 or (
        x_train.size and x_train.min() >= 0 and 1 < x_train.max() <= 255 and not (x_train % 1).any()
    )
    scale = np.float32(255 if are_bytes else 1)
    x_train, x_test = (
        (x[..., 0] if x.shape[3:] == (1,) else x).astype(np.float32) / scale
        for x in (x_train, x_test)
    )
    return Dataset(x_train, y_train, x_test, y_test, name)


def _read_tfds(name: str) -> formats.Arrays:
    tfds = _checks.optional_module("tensorflow_datasets", "data")
    builder = tfds.builder(name, try_gcs=False)
    if not builder.is_prepared():
        for url in list(builder.url_infos or ())[:1]:
            _require_reachable(url)
        try:
            config = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(download_config=config)
        except (OSError, tfds.download.DownloadError) as error:
            raise DownloadError(f"Downloading '{name}' failed: {error}") from error
    held_out = "test" if "test" in builder.info.splits else "validation"
    train, test = (
        tfds.as_numpy(builder.as_dataset(split=split, batch_size=-1, as_supervised=True))
        for split in ("train", held_out)
    )
    return train[0], train[1], test[0], test[1]


def _require_reachable(url: str) -> None:
    """tensorflow-datasets would retry for minutes. A thread, since a name lookup has no timeout."""
    problem = ["no answer"]

    def knock() -> None:
        try:
            request = urllib.request.Request(url, method="HEAD")
            urllib.request.urlopen(request, timeout=_PATIENCE_SECONDS).close()
            problem.clear()
        except urllib.error.HTTPError as error:
            problem[:] = [] if error.code == 405 else [str(error)]
        except OSError as error:
            problem[:] = [str(getattr(error, "reason", error))]

    thread = threading.Thread(target=knock, daemon=True)
    thread.start()
    thread.join(_PATIENCE_SECONDS)
    if problem:
        raise DownloadError(f"Cannot download {url}: {problem[0]}")
