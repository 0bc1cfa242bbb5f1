"""Layers that would hide the ones inside them from a tap, and how they run while tapped."""

import contextlib
import inspect
from typing import Any

import keras
from keras import ops

from keras_conceptor.backend import internals
from keras_conceptor.backend.interception import all_of, intercept
from keras_conceptor.backend.internals import Tensor


def in_view(model: keras.Layer) -> contextlib.AbstractContextManager[None]:
    """Lets a layer's input, and the logits behind an output, be used after the model has run."""
    changes = [
        internals.noting_logits(),
        *map(internals.without_remat, internals.all_layers(model)),
    ]
    for layer in filter(_distributes_dense, internals.all_layers(model)):
        changes.append(intercept(layer, "call", _on_whole_sequences(layer.layer)))
    return all_of(changes)


def transparent(model: keras.Layer) -> contextlib.AbstractContextManager[None]:
    changes = [in_view(model)]
    for layer in internals.all_layers(model):
        if unwrapped(layer) is not layer and not _distributes_dense(layer):
            changes.append(intercept(layer, "call", _all_steps_at_once(layer.layer)))
        elif type(layer) is keras.layers.Bidirectional:
            # Keras may run both directions as one operation, but not if told that they keep state.
            changes.append(intercept(layer, "stateful", True))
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
