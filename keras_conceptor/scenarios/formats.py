"""Readers of arrays in `.npz` and IDX files. Each gives `x_train, y_train, x_test, y_test`."""

import gzip
import math
import re
import struct
import warnings
import zipfile
import zlib
from pathlib import Path

import numpy as np

Arrays = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]

DAMAGE = (EOFError, OSError, zlib.error, zipfile.BadZipFile, ValueError)
TRAINING = ("train", "training")
#: In order of preference.
HELD_OUT = (
    *("test", "val", "validation", "testing", "valid"),
    *("dev", "eval", "evaluation", "holdout", "heldout"),
)
_INPUTS = ("x", "images", "image", "imgs", "data", "inputs", "features", "examples")
_TARGETS = ("y", "labels", "label", "targets", "target")
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_IDX_NAME = re.compile(r"(train|t10k|test)-(images|labels)[-.]idx\d-ubyte(\.gz)?$", re.IGNORECASE)


def read_npz(path: Path) -> Arrays:
    """An archive with keys such as `x_train`, `X_train` or `train_images`."""
    try:
        with open(path, "rb") as file, np.load(file) as archive:
            held = list(archive)
    except (*DAMAGE, TypeError) as error:
        raise ValueError(f"'{path}' is cut off, damaged, or not an .npz file.") from error
    arrays = []
    with np.load(path) as archive:
        for key in (*_keys(path, held, TRAINING), *_keys(path, held, HELD_OUT)):
            try:
                arrays.append(archive[key])
            except DAMAGE as error:
                if "allow_pickle" not in str(error):
                    raise ValueError(f"'{path}' is cut off or damaged.") from error
                raise ValueError(
                    f"'{key}' in '{path}' holds Python objects, which are not safe to load. Save "
                    "text with `.astype(str)`, and numbers as one array with rows of equal length."
                ) from error
    return arrays[0], arrays[1], arrays[2], arrays[3]


def _keys(path: Path, held: list[str], splits: tuple[str, ...]) -> list[str]:
    """The keys of the inputs and the targets of the first of `splits` that has both."""
    if set(usual := [f"x_{splits[0]}", f"y_{splits[0]}"]) <= set(held):
        return usual
    for split in splits:
        x, y = (
            [
                key
                for key in held
                if re.sub(r"[\W_]", "", key.lower())
                in (name for kind in kinds for name in (split + kind, kind + split))
            ]
            for kinds in (_INPUTS, _TARGETS)
        )
        if len(x) == len(y) == 1:
            return x + y
        if x and y:
            raise ValueError(f"'{path}' holds {x + y}. Name the two to use {usual}.")
    raise ValueError(
        f"'{path}' lacks {usual}. It holds {held}. Give those arrays to `Dataset`, or save them "
        "as x_train, y_train, x_test and y_test."
    )


def idx_files(folder: Path) -> list[Path]:
    return [
        path
        for path in sorted(folder.iterdir())
        if _IDX_NAME.search(path.name) and path.is_file() and not path.name.startswith((".", "__"))
    ]


def nested_idx_folder(folder: Path) -> Path:
    """Where torchvision puts IDX files: `raw` or `NAME/raw`."""
    candidates = [
        raw for raw in sorted([*folder.glob("raw/"), *folder.glob("*/raw/")]) if idx_files(raw)
    ]
    if not candidates:
        raise FileNotFoundError(f"'{folder}' holds neither IDX files nor class folders of images.")
    if len(candidates) > 1:
        raise ValueError(
            f"'{folder}' holds several datasets. Give one of {list(map(str, candidates))}."
        )
    return candidates[0]


def read_idx_set(folder: Path, prefix: str | None = None) -> Arrays:
    """Four IDX files. `prefix` is what stands before `train` or `test` in their names."""
    sets: dict[str, dict[tuple[bool, str], Path]] = {}
    for path in idx_files(folder):
        match = _IDX_NAME.search(path.name)
        assert match
        files = sets.setdefault(path.name[: match.start()].rstrip("-_. "), {})
        files.setdefault((match[1].lower() == "train", match[2].lower()), path)
    if prefix is None:
        complete = [name for name in sets if len(sets[name]) == 4]
        files = {
            key: path for name in reversed(complete or sets) for key, path in sets[name].items()
        }
        if len(sets) > 1:
            warnings.warn(
                f"'{folder}' holds the IDX sets {list(sets)}. Reading "
                f"{sorted(path.name for path in files.values())}; `prefix` picks a set.",
                stacklevel=3,
            )
    elif not (files := sets.get(prefix.rstrip("-_. "), {})):
        raise ValueError(f"`prefix` must be one of {list(sets)}. Received: prefix={prefix!r}")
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
    except (*DAMAGE, struct.error) as error:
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
