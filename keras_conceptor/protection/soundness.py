"""Noticing weights that training has ruined."""

import keras
import numpy as np

from keras_conceptor.backend import internals


def ruined_weight(model: keras.Model) -> str | None:
    """Names a weight that holds NaN, or that trains and holds infinity."""
    for layer in internals.all_layers(model):
        for weight in (each for each in internals.own_weights(layer) if "float" in each.dtype):
            values = np.array(weight)
            if not np.isfinite(values).all():
                if weight.trainable or np.isnan(values).any():
                    return f"weight '{weight.name}' of layer '{layer.name}'"
    return None


def require_sound(model: keras.Model) -> None:
    if name := ruined_weight(model):
        raise ValueError(
            f"The {name} holds NaN or infinity: training diverged. Call `rollback` or load the "
            "last good save, and lower the learning rate."
        )
