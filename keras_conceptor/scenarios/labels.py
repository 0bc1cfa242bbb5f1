"""Class labels and real-valued targets, in the forms in which people keep them."""

import math
from collections.abc import Iterable, Sequence

import numpy as np


def in_order(names: Iterable[str]) -> list[str]:
    """Numbers by their value, then the other names alphabetically."""
    return sorted(names, key=lambda name: (int(name) if name.isdecimal() else math.inf, name))


def read(
    parts: Sequence[np.ndarray], names: Sequence[str] | None, owner: str
) -> tuple[list[np.ndarray], tuple[str, ...] | None]:
    """Each part as int32 labels or as float targets, all alike, and the names of the classes."""
    parts = [np.array(y.tolist()) if y.dtype.kind in "OT" else y for y in parts]
    parts = [y[:, 0] if y.shape[1:] == (1,) else y for y in parts]
    if any(y.dtype.kind in "SU" for y in parts):
        parts = [
            np.char.decode(y, "utf-8") if y.dtype.kind == "S" else y.astype(str) for y in parts
        ]
        present = {str(name) for y in parts for name in np.unique(y)}
        if names is None and all(name.isdecimal() and name == str(int(name)) for name in present):
            return [y.astype(np.int32) for y in parts], None
        names = in_order(present) if names is None else names
        if unknown := sorted(present - set(names)):
            raise ValueError(f"'{owner}' has the labels {unknown}, which `class_names` lacks.")
        number = np.vectorize({name: i for i, name in enumerate(names)}.get, otypes=[np.int32])
        return [number(y) for y in parts], tuple(names)

    if not all(y.dtype.kind in "biuf" and np.isfinite(y).all() for y in parts):
        raise ValueError(f"The labels of '{owner}' must be names or finite numbers, none missing.")
    if all(y.ndim == 1 or (y.ndim == 2 and np.isin(y, (0, 1)).all()) for y in parts):
        if any(y.ndim == 2 and (y.sum(axis=1) != 1).any() for y in parts):
            raise ValueError(f"The labels of '{owner}' have several columns but are not one-hot.")
        parts = [y.argmax(axis=1) if y.ndim == 2 else y for y in parts]
    whole = all(y.ndim == 1 and ((y % 1 == 0) & (np.abs(y * 1.0) < 2.0**31)).all() for y in parts)
    parts = [y.astype(np.int32) if whole else y if y.dtype.kind == "f" else y * 1.0 for y in parts]
    return parts, None if names is None else tuple(names)
