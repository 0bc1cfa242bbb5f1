"""Adapters that show each supported layer as one or more matrices."""

import keras

from keras_conceptor.maps import convolution, dense, einsum, embedding
from keras_conceptor.maps.base import LinearMap, Rows, UnsupportedLayer

__all__ = ["LinearMap", "Rows", "UnsupportedLayer", "adapted_class", "maps_of"]

_ADAPTERS = {**dense.ADAPTERS, **convolution.ADAPTERS, **einsum.ADAPTERS, **embedding.ADAPTERS}


def adapted_class(layer: object) -> type | None:
    """The supported class that the layer is, or extends without changing what it computes."""
    for cls in _ADAPTERS:
        if isinstance(layer, cls) and all(
            getattr(type(layer), name, None) is getattr(cls, name, None)
            for name in ("call", "convolution_op")
        ):
            return cls
    return None


def maps_of(layer: keras.Layer) -> list[LinearMap]:
    """The matrices of a built layer. Raises `UnsupportedLayer` with the reason if it has none."""
    cls = adapted_class(layer)
    if cls is None:
        raise UnsupportedLayer(f"{type(layer).__name__} layers are not supported")
    return _ADAPTERS[cls](layer)
