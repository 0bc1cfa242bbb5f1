"""The tasks that a plain Keras model's layers hold for it after a load."""

import keras

from keras_conceptor.protection import structure
from keras_conceptor.protection.manifest import Manifest
from keras_conceptor.protection.protection import Protection


def opened(model: keras.Model) -> Protection:
    """The model's `Protection`, with those tasks in it. The library's functions begin here."""
    if not isinstance(model, keras.Model):
        raise ValueError(f"`model` must be a Keras model. Received: {model!r}")
    protection = Protection.of(model)
    usage = protection.usage
    if usage.held and not usage.is_applied:
        manifest = Manifest.from_arrays(usage.held)
        if manifest.is_of_a_model_around(model):
            raise structure.other_layers(model)
        manifest.apply(protection)
        usage.is_applied = True
    return protection
