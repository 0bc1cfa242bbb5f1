"""`Embedding`: a matrix whose inputs are one-hot, so that their moment is diagonal."""

import contextlib
from collections.abc import Iterator

import keras
import numpy as np

from keras_conceptor import _keras
from keras_conceptor.algebra.moments import Layout
from keras_conceptor.maps.base import Adapters, LinearMap, Rows, Tap, require_plain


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
    def tapped(self, on_input: Tap, on_output: Tap) -> Iterator[None]:
        call = self.layer.call
        with _keras.overriding(self.layer, "call", lambda ids: on_output(call(on_input(ids)))):
            yield


def _embedding(layer: keras.layers.Embedding) -> list[LinearMap]:
    require_plain(layer)
    return [Lookup(layer, layer.embeddings, None, layer.input_dim, layer.output_dim)]


ADAPTERS: Adapters = {keras.layers.Embedding: _embedding}
