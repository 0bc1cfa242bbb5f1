"""Noticing a training loop that has neither the penalty nor a Keras optimizer."""

from typing import Any

import keras

from keras_conceptor.state import guard

_DIFFERENTIATED = ("JVPTracer", "LinearizeTracer")


def check_stateless_call(model: keras.Model, values: Any) -> None:
    """For a call that returns no losses. On JAX it is all that is seen of an Optax loop."""
    for weight, value in zip(model.trainable_variables, values, strict=False):
        if type(value).__name__ in _DIFFERENTIATED and (guarded := guard.guard_of(weight)):
            guarded.require_penalty("Give `return_losses=True`, and add those losses to yours.")
