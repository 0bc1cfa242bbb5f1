"""The file format: state is NumPy arrays by key, and one array can hold them all."""

import io
import json
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
from numpy.typing import ArrayLike

from keras_conceptor.algebra.moments import Factored, Moment, Whole

FORMAT_VERSION = 4

#: Its arrays are shared between copies, so nothing may write into them.
Arrays = dict[str, np.ndarray]


def check_version(version: Any, owner: str) -> None:
    if int(version) > FORMAT_VERSION:
        raise ValueError(
            f"{owner} was saved in format version {int(version)}, and this keras-conceptor reads "
            f"up to version {FORMAT_VERSION}. Upgrade keras-conceptor to load it."
        )


def to_json(content: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(content).encode(), np.uint8)


def from_json(array: np.ndarray) -> Any:
    return json.loads(array.tobytes())


def under(prefix: str, state: Mapping[str, np.ndarray]) -> Arrays:
    return {prefix + key: value for key, value in state.items()}


def part(prefix: str, state: Mapping[str, np.ndarray]) -> Arrays:
    """The inverse of `under`."""
    return {key.removeprefix(prefix): each for key, each in state.items() if key.startswith(prefix)}


def read_store(store: Any) -> Arrays:
    keys = store.keys()
    return {key: np.asarray(store[key]) for key in keys}


def write_store(store: Any, state: Mapping[str, np.ndarray]) -> None:
    for key, value in state.items():
        store[key] = value


def pack(state: Mapping[str, Any]) -> np.ndarray:
    buffer = io.BytesIO()
    np.savez(buffer, **dict(sorted(state.items())))
    return np.frombuffer(buffer.getbuffer(), np.uint8)


def unpack(array: ArrayLike) -> Arrays:
    with np.load(io.BytesIO(np.asarray(array, np.uint8).tobytes())) as arrays:
        return dict(arrays)


def moment_state(name: str, moment: Moment) -> Arrays:
    if isinstance(moment, Factored):
        return {f"{name}_factor": moment.factor, f"{name}_diagonal": moment.diagonal}
    return {f"{name}_triangle": moment.matrix[..., np.tri(moment.rank, dtype=bool)]}


def read_moment(name: str, state: Mapping[str, np.ndarray]) -> Moment:
    if f"{name}_factor" in state:
        return Factored(state[f"{name}_factor"], state[f"{name}_diagonal"])
    triangle = state[f"{name}_triangle"]
    lower = np.tri(int(np.sqrt(2 * triangle.shape[-1])), dtype=bool)
    matrix = np.empty((*triangle.shape[:-1], *lower.shape), np.float32)
    matrix[..., lower] = matrix.mT[..., lower] = triangle
    return Whole(matrix)


class _AnyLength(tuple[int, ...]):
    def __ne__(self, other: object) -> bool:
        return not (isinstance(other, tuple) and len(other) == 1)


class Record:
    """State that no training step reads, as one weight of bytes.

    It is listed in `weights`, so that `get_weights` and `set_weights` carry it, but not in
    `variables`. It takes no room on an accelerator, and its length may change.
    """

    trainable, dtype, shape = False, "uint8", _AnyLength((0,))
    name = path = "conceptor_record"

    def __init__(
        self, owner: keras.Layer, read: Callable[[], Arrays], write: Callable[[Arrays], None]
    ) -> None:
        self.owner, self.read, self.write = owner, read, write

    def numpy(self) -> np.ndarray:
        return pack(self.read())

    def assign(self, value: ArrayLike) -> None:
        self.write(unpack(value))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype)
