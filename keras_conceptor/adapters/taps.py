"""Watching what a matrix reads and writes while its model runs."""

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

import keras

from keras_conceptor import backend
from keras_conceptor.backend.interception import intercept
from keras_conceptor.backend.internals import Tensor


class Tap(Protocol):
    """Is shown each use of one matrix: one `input` and one `output`, in either order."""

    def input(self, tensor: Tensor) -> None: ...

    def output(self, tensor: Tensor) -> Tensor:
        """Returns the tensor that the model must go on with."""

    def reading(self) -> contextlib.AbstractContextManager[None]:
        """Within it, reads of the matrix's weights belong to a use that the tap is shown."""


class Deferred:
    """A tap whose output is taken later, after the activation."""

    def __init__(self, tap: Tap) -> None:
        self.input, self.reading = tap.input, tap.reading

    def output(self, tensor: Tensor) -> Tensor:
        return tensor


@contextlib.contextmanager
def noting_inputs(layer: keras.Layer, record: dict[int, Tensor]) -> Iterator[None]:
    """Notes a layer's input under its `id` during a `with` block, unless it is in a traced loop."""
    call, level = layer.call, backend.trace_level()

    def noting(inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if backend.trace_level() == level:
            record[id(layer)] = inputs
        return call(inputs, *args, **kwargs)

    with intercept(layer, "call", noting):
        yield
