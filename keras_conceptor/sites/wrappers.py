"""Layers that would hide the ones inside them from a tap, and how they run while tapped."""

import contextlib
import inspect
from typing import Any

import keras
from keras import ops

from keras_conceptor import _keras
from keras_conceptor._keras import Tensor
from keras_conceptor.sites.taps import all_of


def in_view(model: keras.Layer) -> contextlib.AbstractContextManager[None]:
    """Lets a layer's input, and the logits behind an output, be used after the model has run."""
    changes = [_keras.noting_logits(), *map(_keras.without_remat, _keras.all_layers(model))]
    for layer in filter(_distributes_dense, _keras.all_layers(model)):
        changes.append(_keras.overriding(layer, "call", _on_whole_sequences(layer.layer)))
    return all_of(changes)


def transparent(model: keras.Layer) -> contextlib.AbstractContextManager[None]:
    changes = [in_view(model)]
    for layer in _keras.all_layers(model):
        if unwrapped(layer) is not layer and not _distributes_dense(layer):
            changes.append(_keras.overriding(layer, "call", _all_steps_at_once(layer.layer)))
        elif type(layer) is keras.layers.Bidirectional:
            # Keras may run both directions as one operation, but not if told that they keep state.
            changes.append(_keras.overriding(layer, "stateful", True))
    return all_of(changes)


def unwrapped(layer: Any) -> Any:
    """The layer inside a `TimeDistributed`, and any other as it is."""
    return layer.layer if type(layer) is keras.layers.TimeDistributed else layer


def _distributes_dense(layer: keras.Layer) -> bool:
    return unwrapped(layer) is not layer and type(layer.layer) is keras.layers.Dense


def _on_whole_sequences(inner: keras.Layer) -> Any:
    """A `Dense` layer treats each position alone by itself."""
    return lambda inputs, training=None, mask=None: inner.call(inputs)


def _all_steps_at_once(inner: keras.Layer) -> Any:
    def call(inputs: Tensor, training: bool | None = None, mask: Tensor | None = None) -> Tensor:
        shape = ops.shape(inputs)
        options = {}
        if mask is not None and "mask" in inspect.signature(type(inner).call).parameters:
            options["mask"] = ops.reshape(mask, (-1, *ops.shape(mask)[2:]))
        outputs = inner(ops.reshape(inputs, (-1, *shape[2:])), **options)
        return ops.reshape(outputs, (*shape[:2], *ops.shape(outputs)[1:]))

    return call
