"""The few things that `keras.ops` cannot say, once for each back end.

`on_tensorflow` and `tensorflow_feeding` document each function.
"""

from typing import TYPE_CHECKING

import keras

if TYPE_CHECKING or keras.backend.backend() == "tensorflow":
    from keras_conceptor.backend import on_tensorflow as _chosen
elif keras.backend.backend() == "jax":
    from keras_conceptor.backend import on_jax as _chosen
elif keras.backend.backend() == "torch":
    from keras_conceptor.backend import on_torch as _chosen
else:
    raise ImportError(
        f"keras-conceptor runs on TensorFlow, JAX and PyTorch, not on {keras.backend.backend()}. "
        "Set KERAS_BACKEND to tensorflow, jax or torch."
    )

compiled = _chosen.compiled
copy = _chosen.copy
count_batch = _chosen.count_batch
differentiate_step = _chosen.differentiate_step
differentiate_taps = _chosen.differentiate_taps
feeding = _chosen.feeding
gather_from_processes = _chosen.gather_from_processes
gradient_at = _chosen.gradient_at
local_value = _chosen.local_value
num_processes = _chosen.num_processes
num_replicas = _chosen.num_replicas
outside_trace = _chosen.outside_trace
quick = _chosen.quick
readable = _chosen.readable
row = _chosen.row
set_aside = _chosen.set_aside
squared_norm = _chosen.squared_norm
to_device = _chosen.to_device
to_host = _chosen.to_host
to_numpy = _chosen.to_numpy
trace_level = _chosen.trace_level
variable_scope = _chosen.variable_scope
