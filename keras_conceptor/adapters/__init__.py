"""Adapters that show each supported layer as one or more matrices, and tap them."""

import keras

from keras_conceptor.adapters import convolution, dense, einsum, embedding, recurrent, transposed
from keras_conceptor.adapters.base import LinearMap, Rows, UnsupportedLayer
from keras_conceptor.backend import internals

__all__ = ["LinearMap", "Rows", "UnsupportedLayer", "adapted_class", "is_attention", "maps_of"]

_ADAPTERS = {
    cls: adapter
    for module in (dense, convolution, transposed, einsum, embedding, recurrent)
    for cls, adapter in module.ADAPTERS.items()
}


def adapted_class(layer: object) -> type | None:
    """The supported class that the layer is, or extends without changing what it computes."""
    if hasattr(layer, "conceptor_weights"):
        return type(layer)
    for cls in _ADAPTERS:
        if isinstance(layer, cls) and all(
            getattr(type(layer), name, None) is getattr(cls, name, None)
            for name in ("call", "convolution_op", "inner_loop")
        ):
            return cls
    return None


def is_attention(layer: object) -> bool:
    kinds = (keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention)
    return any(isinstance(layer, cls) and type(layer).call is cls.call for cls in kinds)


def maps_of(layer: keras.Layer) -> list[LinearMap]:
    """The matrices of a built layer. Raises `UnsupportedLayer` with the reason if it has none."""
    if hasattr(layer, "conceptor_weights"):
        return dense.opted_in(layer)
    if is_attention(layer):
        projections = [
            m for each in internals.sublayers(layer) if each.weights for m in maps_of(each)
        ]
        for projection in projections:
            projection.is_last = False
        return projections
    cls = adapted_class(layer)
    if cls is None:
        raise UnsupportedLayer(f"{type(layer).__name__} layers are not supported")
    return _ADAPTERS[cls](layer)
