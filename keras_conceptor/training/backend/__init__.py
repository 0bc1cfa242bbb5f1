"""The few things that `keras.ops` cannot say, once for each backend."""

from typing import TYPE_CHECKING

import keras

if TYPE_CHECKING or keras.backend.backend() == "tensorflow":
    from keras_conceptor.training.backend import on_tensorflow as _chosen
elif keras.backend.backend() == "jax":
    from keras_conceptor.training.backend import on_jax as _chosen
else:
    raise ImportError(
        f"keras-conceptor runs on TensorFlow and JAX, not on {keras.backend.backend()}. "
        "Set KERAS_BACKEND=tensorflow or KERAS_BACKEND=jax."
    )

IncrementStep = _chosen.IncrementStep
differentiate_taps = _chosen.differentiate_taps
num_replicas = _chosen.num_replicas
sum_over_processes = _chosen.sum_over_processes
variable_scope = _chosen.variable_scope
