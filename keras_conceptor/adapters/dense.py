"""`Dense`, on inputs of any rank, and custom layers that say that they are like it."""

import keras

from keras_conceptor.adapters.base import Adapters, LinearMap, require_plain
from keras_conceptor.backend import internals


def _dense(layer: keras.layers.Dense) -> list[LinearMap]:
    require_plain(layer)
    kernel = internals.stored_weight(layer, "kernel")
    return [LinearMap(layer, kernel, layer.bias, *kernel.shape)]


def opted_in(layer: keras.Layer) -> list[LinearMap]:
    """For a layer with the method `conceptor_weights() -> (kernel, bias or None)`."""
    kernel, bias = layer.conceptor_weights()
    if len(kernel.shape) != 2 or (
        bias is not None and tuple(bias.shape) != tuple(kernel.shape[1:])
    ):
        raise ValueError(
            f"`conceptor_weights` of layer '{layer.name}' must return a kernel of shape (inputs, "
            f"units), and a bias of shape (units,) or None. Received: {kernel}, {bias}"
        )
    return [LinearMap(layer, kernel, bias, *kernel.shape)]


ADAPTERS: Adapters = {keras.layers.Dense: _dense}
