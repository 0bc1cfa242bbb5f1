"""Gradients, compilation and devices on TensorFlow."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_conceptor.backend.internals import Tensor

#: From a batch to a named tuple of it, of arrays for all devices, and of arrays `by_row`.
Feed = Callable[[Any], Any]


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
    gradient. The compiled function gives `(gradients of the objective by key, extra)` in NumPy.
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


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, traced, from arrays to NumPy arrays."""
    # TensorFlow counts traces by code object, and would warn of unrelated closures' as of one's.
    traced = tf.function(functools.partial(function), autograph=False, reduce_retracing=True)

    def dense(tensor: Any) -> Any:
        tensor = tf.sparse.to_dense(tensor) if isinstance(tensor, tf.SparseTensor) else tensor
        return None if tensor is None else np.asarray(tensor)

    return lambda *args: tf.nest.map_structure(dense, traced(*args))


def fed(model: keras.Model, function: Callable[..., Any], feed: Feed) -> Callable[..., Any]:
    """The model's `train_function`, whose step receives what `feed` makes of each batch."""

    def with_extras(data: Any) -> Any:
        batch = feed(data)
        rows = batch.by_row
        first = tf.nest.flatten(data)[0]
        if isinstance(first, tf.distribute.DistributedValues):
            ends = np.cumsum([each.shape[0] for each in first.values])[:-1]
            spread = model.distribute_strategy.experimental_distribute_values_from_function
            rows = spread(
                lambda at: keras.tree.map_structure(
                    lambda x: tf.constant(np.split(x, ends)[at.replica_id_in_sync_group]), rows
                )
            )
        return batch._replace(by_row=rows)

    def run(iterator: Any) -> Any:
        batches = list(itertools.islice(iterator, model.steps_per_execution))
        if not batches:
            raise StopIteration
        return function(map(with_extras, batches))

    return run


def to_numpy(tensor: Any) -> np.ndarray | None:
    """A part of a batch, from whatever devices it is on."""
    if isinstance(tensor, tf.distribute.DistributedValues):
        return np.concatenate([keras.ops.convert_to_numpy(each) for each in tensor.values])
    if tensor is None or isinstance(tensor, tf.experimental.Optional):
        return None
    return tensor.numpy() if isinstance(tensor, tf.Tensor) else keras.ops.convert_to_numpy(tensor)


def copy(array: Tensor) -> Tensor:
    """An array that stays as it is, whatever a step does to the original."""
    return tf.identity(array)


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
