"""Watching what a matrix reads and writes while its model runs."""

import contextlib
from typing import Protocol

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
