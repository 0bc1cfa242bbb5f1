"""Readers of labelled images. Each returns `x_train, y_train, x_test, y_test` as stored."""

import gzip
import math
import re
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np

from keras_conceptor import _checks

Arrays = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_IDX_NAME = re.compile(r"(train|t10k|test)-(images|labels)[-.]idx\d-ubyte(\.gz)?$", re.IGNORECASE)
_IMAGE_SUFFIXES = {
    ".png",
    ".jpg",
    ".jpeg",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".pgm",
    ".ppm",
}
_DAMAGE = (EOFError, OSError, zlib.error, zipfile.BadZipFile, ValueError)


def read_npz(path: Path) -> Arrays:
    """An archive with the keys of Keras's `mnist.npz`."""
    keys = ("x_train", "y_train", "x_test", "y_test")
    try:
        with open(path, "rb") as file, np.load(file) as archive:
            found = {key: archive[key] for key in keys if key in archive}
    except (*_DAMAGE, TypeError) as error:
        raise ValueError(f"'{path}' is cut off, damaged, or not an .npz file.") from error
    if missing := [key for key in keys if key not in found]:
        raise ValueError(f"'{path}' must hold the arrays {list(keys)}. It lacks {missing}.")
    return found["x_train"], found["y_train"], found["x_test"], found["y_test"]


def read_folder(folder: Path) -> Arrays:
    """Four IDX files, or else class folders."""
    files = {}
    for path in sorted(folder.iterdir(), reverse=True):
        if (match := _IDX_NAME.search(path.name)) and path.is_file() and _is_visible(path):
            files[match[1].lower() == "train", match[2].lower()] = path
    if not files:
        return _read_class_folders(folder)
    wanted = [(is_train, kind) for is_train in (True, False) for kind in ("images", "labels")]
    for is_train, kind in (key for key in wanted if key not in files):
        name = f"{'train' if is_train else 't10k'}-{kind}-idx{3 if kind == 'images' else 1}-ubyte"
        raise FileNotFoundError(f"'{folder}' has IDX files, but not '{name}' (gzipped or not).")
    x_train, y_train, x_test, y_test = (read_idx(files[key]) for key in wanted)
    return x_train, y_train, x_test, y_test


def read_idx(path: Path) -> np.ndarray:
    content = path.read_bytes()
    try:
        # By content, since browsers unpack a download and keep its name.
        content = gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content
        zeros, code, rank = struct.unpack_from(">HBB", content)
        shape = struct.unpack_from(f">{rank}I", content, 4)
    except (*_DAMAGE, struct.error) as error:
        raise ValueError(f"'{path}' is cut off or damaged. Download it again.") from error
    if zeros or code not in _IDX_TYPES:
        raise ValueError(f"'{path}' is not an IDX file.")
    dtype, start = np.dtype(_IDX_TYPES[code]), 4 + 4 * rank
    if len(content) != (expected := start + math.prod(shape) * dtype.itemsize):
        raise ValueError(
            f"'{path}' is cut off or damaged: its header promises {expected:,} bytes, and it has "
            f"{len(content):,}. Download it again."
        )
    return np.frombuffer(content, dtype, offset=start).reshape(shape)


def _read_class_folders(folder: Path) -> Arrays:
    """`train/CLASS/*` and `test/CLASS/*`; or `CLASS/*`, with each fifth image for testing."""
    splits = {path.name.lower(): path for path in _subfolders(folder)}
    test = next((splits[name] for name in ("test", "val", "validation") if name in splits), None)
    train = _images_by_class(splits.get("train", folder))
    if not train:
        raise FileNotFoundError(f"'{folder}' holds neither IDX files nor class folders of images.")
    if test is not None and "train" in splits:
        held_out = _images_by_class(test)
    else:
        held_out = {name: paths[4::5] for name, paths in train.items()}
        train = {k: [p for i, p in enumerate(paths) if i % 5 != 4] for k, paths in train.items()}
    if unknown := sorted(set(held_out) - set(train)):
        raise ValueError(
            f"'{test}' has the classes {unknown}, of which there is no training image."
        )

    names = sorted(train, key=lambda name: (int(name) if name.isdecimal() else math.inf, name))
    paths = [[path for name in names for path in part.get(name, ())] for part in (train, held_out)]
    labels = [
        np.repeat(np.arange(len(names)), [len(part.get(name, ())) for name in names])
        for part in (train, held_out)
    ]
    images = _read_images(paths[0] + paths[1])
    return images[: len(paths[0])], labels[0], images[len(paths[0]) :], labels[1]


def _is_visible(path: Path) -> bool:
    return not path.name.startswith((".", "__"))


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.iterdir()) if path.is_dir() and _is_visible(path)]


def _images_by_class(folder: Path) -> dict[str, list[Path]]:
    found = {
        each.name: [
            path
            for path in sorted(each.iterdir())
            if path.suffix.lower() in _IMAGE_SUFFIXES and _is_visible(path) and path.is_file()
        ]
        for each in _subfolders(folder)
    }
    return {name: paths for name, paths in found.items() if paths}


def _read_images(paths: list[Path]) -> np.ndarray:
    pillow = _checks.optional_module("PIL.Image", "data")
    images: list[np.ndarray] = []
    for path in paths:
        try:
            with pillow.open(path) as image:
                if image.mode.startswith("I;16"):
                    images.append((np.asarray(image) // 257).astype(np.uint8))
                else:
                    grey = image.mode in ("1", "L", "LA")
                    images.append(np.asarray(image.convert("L" if grey else "RGB")))
        except (*_DAMAGE, SyntaxError) as error:
            raise ValueError(f"The image '{path}' is cut off or damaged.") from error
        if images[-1].shape[:2] != images[0].shape[:2]:
            raise ValueError(
                f"Images must be of one size. '{path}' is {images[-1].shape[:2]}, and "
                f"'{paths[0]}' is {images[0].shape[:2]}."
            )
    if any(image.ndim == 3 for image in images):
        images = [image if image.ndim == 3 else np.dstack([image] * 3) for image in images]
    return np.stack(images)
