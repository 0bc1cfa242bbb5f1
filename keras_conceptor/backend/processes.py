"""What the processes of one JAX job tell each other. All of them must make the same calls."""

import contextlib
import pickle
from collections.abc import Iterator
from typing import TypeVar

import numpy as np

from keras_conceptor import backend

T = TypeVar("T")


def summed(array: np.ndarray) -> np.ndarray:
    return array if backend.num_processes() == 1 else backend.gather_from_processes(array).sum(0)


def of_all(value: T) -> list[T]:
    """The value of each process, in their order."""
    if backend.num_processes() == 1:
        return [value]
    raw = np.frombuffer(pickle.dumps(value), np.uint8)
    sizes = backend.gather_from_processes(np.array(len(raw)))
    padded = backend.gather_from_processes(np.pad(raw, (0, sizes.max() - len(raw))))
    return [pickle.loads(each.tobytes()) for each in padded]


@contextlib.contextmanager
def failing_together(action: str) -> Iterator[None]:
    """If the block fails in one process, it fails in all, and none is left waiting."""
    try:
        yield
    except Exception:
        summed(np.array(1.0))
        raise
    if summed(np.array(0.0)):
        raise RuntimeError(f"`{action}` failed in another process, whose error says why.")
