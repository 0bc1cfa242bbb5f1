"""Gradients, compilation and devices on TensorFlow."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_conceptor.backend.internals import Tensor
from keras_conceptor.backend.tensorflow_feeding import feeding as feeding
from keras_conceptor.backend.tensorflow_feeding import to_numpy as to_numpy
from keras_conceptor.backend.tensorflow_feeding import traced_function


def differentiate_step(
    model: keras.Model, objective: Callable[[], Tensor], state: tuple[Any, ...]
) -> tuple[dict[int, Tensor], tuple[Any, ...]]:
    """Differentiates `objective()` at the start of a `train_step(*state, data)`.

    Returns the gradients by the `id` of each weight, and the state with what has been assigned.
    """
    weights = model.trainable_variables
    with tf.GradientTape() as tape:
        value = objective() / num_replicas()
    pairs = zip(weights, tape.gradient(value, weights), strict=True)
    return {id(w): tf.convert_to_tensor(each) for w, each in pairs if each is not None}, state


def readable(
    model: keras.Model, state: tuple[Any, ...], variables: list[keras.Variable]
) -> contextlib.AbstractContextManager[None]:
    """Lets the optimizer of a `train_step(*state, data)` read these variables of the model."""
    return contextlib.nullcontext()


def differentiate_taps(run: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles `run(tap, *args) -> (objective, tapped, extra)`.

    `run` passes tensors through `tap(key, tensor)`, and returns by key those results that need a
    gradient. The compiled function gives `(gradients of the objective by key, extra)`.
    """

    def tapped_gradients(*args: Any) -> Any:
        with tf.GradientTape(watch_accessed_variables=False) as tape:

            def tap(key: str, tensor: Tensor) -> Tensor:
                tensor = tf.identity(tensor)
                tape.watch(tensor)
                return tensor

            objective, tapped, extra = run(tap, *args)
        zero = tf.UnconnectedGradients.ZERO
        gradients = tape.gradient(objective, tapped, unconnected_gradients=zero) if tapped else {}
        return tf.nest.map_structure(tf.convert_to_tensor, gradients), extra

    return compiled(tapped_gradients)


def gradient_at(function: Callable[[list[Tensor]], Tensor], point: list[Tensor]) -> list[Tensor]:
    """As constants, so that it can be taken within a step."""
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(point)
        value = function(point)
    gradients = tape.gradient(value, point, unconnected_gradients=tf.UnconnectedGradients.ZERO)
    return [tf.stop_gradient(tf.convert_to_tensor(each)) for each in gradients]


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, traced. A call need not wait for the device: see `to_host`."""
    return traced_function(function)


def quick(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function in the form that is quickest for a few calls on small tensors."""
    return function


def to_device(array: np.ndarray) -> Tensor:
    return keras.ops.convert_to_tensor(array)


def to_host(results: Any) -> Any:
    """Those of a `compiled` function, in NumPy."""

    def dense(tensor: Any) -> Any:
        tensor = tf.sparse.to_dense(tensor) if isinstance(tensor, tf.SparseTensor) else tensor
        return None if tensor is None else np.asarray(tensor)

    return tf.nest.map_structure(dense, results)


def copy(array: Tensor) -> Tensor:
    """An array that stays as it is, whatever a step does to the original."""
    return tf.identity(array)


def set_aside(array: Tensor) -> Tensor:
    """A `copy` to keep for long. While the original does not change, it takes no device memory."""
    return copy(array)


def outside_trace() -> contextlib.AbstractContextManager[None]:
    """Within it, operations run at once, also while a function is being traced."""
    return tf.init_scope()


def trace_level() -> Any:
    """A value that differs inside a traced loop or branch, out of which no tensor may leak."""
    return tf.compat.v1.get_default_graph()


def row(array: Tensor, index: Tensor) -> Tensor:
    """`array[index]`, in one operation. A slice would make XLA compile again for each index."""
    return tf.gather(array, index)


@tf.custom_gradient
def squared_norm(x: Tensor) -> Any:
    """Without XLA, the automatic gradient would pass over the whole kernel three times."""
    return tf.reduce_sum(tf.square(x)), lambda upstream: x * (2 * upstream)


def local_value(variable: keras.Variable) -> Tensor:
    """This process's own copy of a weight."""
    return tf.convert_to_tensor(variable.value)


def num_replicas() -> int:
    """The number of replicas whose gradients are summed."""
    return int(tf.distribute.get_strategy().num_replicas_in_sync)


def num_processes() -> int:
    """The number of those that each have a shard of the data."""
    return 1


def gather_from_processes(array: np.ndarray) -> np.ndarray:
    """The array of each process, along a new first axis."""
    return array[None]


def variable_scope(model: keras.Layer) -> contextlib.AbstractContextManager[Any]:
    """The scope in which to make more variables for a model."""
    strategy = getattr(model, "distribute_strategy", tf.distribute.get_strategy())
    return (
        contextlib.nullcontext() if strategy is tf.distribute.get_strategy() else strategy.scope()
    )


def count_batch(optimizer: keras.Optimizer, result: Any) -> Any:
    """Adds 1 to the optimizer's first variable, given and returning what `train_step` returns.

    That is the number of batches in every optimizer but a `LossScaleOptimizer`, which leaves it 0.
    """
    optimizer.variables[0].assign_add(1)
    return result
