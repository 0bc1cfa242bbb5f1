"""`Dense`, on inputs of any rank."""

import keras

from keras_conceptor.maps.base import Adapters, LinearMap, require_plain


def _dense(layer: keras.layers.Dense) -> list[LinearMap]:
    require_plain(layer)
    return [LinearMap(layer, layer.kernel, layer.bias, *layer.kernel.shape)]


ADAPTERS: Adapters = {keras.layers.Dense: _dense}
