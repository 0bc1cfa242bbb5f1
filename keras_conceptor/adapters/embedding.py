"""`Embedding`: a matrix whose inputs are one-hot, so that their moment is diagonal."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_conceptor.adapters.base import Adapters, LinearMap, Rows, Taps, require_plain
from keras_conceptor.algebra.moments import Layout
from keras_conceptor.backend import internals
from keras_conceptor.backend.interception import intercept
from keras_conceptor.backend.internals import Tensor


class Lookup(LinearMap):
    def input_layout(self, max_floats: float) -> Layout | None:
        return Layout((), self.input_dim + 1, rank=0) if self.input_dim < max_floats else None

    def input_moment(self, layout: Layout, inputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        ids = inputs.ravel().astype(np.int64)
        if ids.min() < 0 or ids.max() >= self.input_dim:
            raise ValueError(
                f"Layer '{self.layer.name}' takes ids from 0 to {self.input_dim - 1}. "
                f"Received ids from {ids.min()} to {ids.max()}."
            )
        counts = np.bincount(ids, weights.ravel(), minlength=layout.dim)
        counts[-1] = weights.sum()
        return counts[:, None]

    def rows(
        self,
        inputs: np.ndarray,
        outputs: np.ndarray,
        gradients: np.ndarray,
        rng: np.random.Generator,
    ) -> Rows:
        return super().rows(inputs[..., None], outputs, gradients, rng)

    @contextlib.contextmanager
    def tapped(self, taps: Taps) -> Iterator[None]:
        tap, call = taps(self), self.layer.call

        def tapped_call(inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if kwargs.get("reverse") or any(args):  # The table as an output layer.
                return call(inputs, *args, **kwargs)
            tap.input(inputs)
            with tap.reading():
                return tap.output(call(inputs))

        with intercept(self.layer, "call", tapped_call):
            yield


def _embedding(layer: keras.layers.Embedding) -> list[LinearMap]:
    require_plain(layer)
    table = internals.stored_weight(layer, "embeddings")
    return [Lookup(layer, table, None, *table.shape)]


_KINDS = ("Embedding", "ReversibleEmbedding")
ADAPTERS: Adapters = {
    getattr(keras.layers, k): _embedding for k in _KINDS if hasattr(keras.layers, k)
}
