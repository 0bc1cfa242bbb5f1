"""The training step and the gradients of consolidation, on TensorFlow."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_conceptor._keras import Tensor


class IncrementStep:
    """A `train_step` whose optimizer acts on increments. Mixed into a model that has `_split`."""

    def _step(self: Any, data: Any) -> dict[str, Tensor]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        with tf.GradientTape() as tape:
            y_pred = self(x, training=True)
            loss = self.compute_loss(x, y, y_pred, sample_weight, training=True)
            scaled = self.optimizer.scale_loss(loss)
        weights = self.trainable_variables
        gradients = tape.gradient(scaled, weights)

        split = self._split()
        before = {id(weight): tf.identity(weight.value) for weight in split.projected}
        _assign([(weight, weight - frozen) for weight, frozen in split.shifted])
        self.optimizer.apply(gradients, weights)
        _assign([(weight, weight + frozen) for weight, frozen in split.shifted])
        _assign(split.project(lambda weight: before[id(weight)], lambda weight: weight.value))

        size = tf.shape(next(part for part in keras.tree.flatten(x) if part is not None))[0]
        tracker = next(metric for metric in self.metrics if metric.name == "loss")
        tracker.update_state(loss * num_replicas(), sample_weight=size)
        return self.compute_metrics(x, y, y_pred, sample_weight)


def _assign(updates: list[tuple[keras.Variable, Tensor]]) -> None:
    """Assigns values on which all replicas agree."""

    def assign(strategy: tf.distribute.Strategy, values: list[Tensor]) -> None:
        for (variable, _), value in zip(updates, values, strict=True):
            first = strategy.experimental_local_results(value)[0]
            strategy.extended.update(variable.value, lambda v, x: v.assign(x), args=(first,))

    if updates:
        values = [value for _, value in updates]
        merge = tf.__internal__.distribute.interim.maybe_merge_call
        merge(assign, tf.distribute.get_strategy(), values)


def differentiate_taps(model: keras.Model, run: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles `run(tap, *args) -> (objective, tapped, extra)`.

    `run` passes tensors through `tap(key, tensor)` and returns the results by key. The compiled
    function gives `(tapped, gradients of the objective by key, extra)` in NumPy.
    """

    def tapped_gradients(*args: Any) -> Any:
        with tf.GradientTape(watch_accessed_variables=False) as tape:

            def tap(key: int, tensor: Tensor) -> Tensor:
                tape.watch(tensor)
                return tensor

            objective, tapped, extra = run(tap, *args)
        zero = tf.UnconnectedGradients.ZERO
        gradients = tape.gradient(objective, tapped, unconnected_gradients=zero) if tapped else {}
        return tapped, tf.nest.map_structure(tf.convert_to_tensor, gradients), extra

    compiled = tf.function(tapped_gradients, autograph=False, reduce_retracing=True)
    return lambda *args: tf.nest.map_structure(np.asarray, compiled(*args))


def num_replicas() -> int:
    """The number of replicas whose gradients are summed."""
    return int(tf.distribute.get_strategy().num_replicas_in_sync)


def sum_over_processes(array: np.ndarray) -> np.ndarray:
    return array


def variable_scope(model: keras.Model) -> contextlib.AbstractContextManager[Any]:
    """The scope in which to make more variables for a model."""
    strategy = model.distribute_strategy
    return (
        contextlib.nullcontext() if strategy is tf.distribute.get_strategy() else strategy.scope()
    )
