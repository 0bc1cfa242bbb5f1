"""Gradients, compilation and devices on JAX."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.extend.core
import keras
import numpy as np
from jax.experimental import multihost_utils

from keras_conceptor.backend import training_internals
from keras_conceptor.backend.internals import Tensor
from keras_conceptor.backend.jax_feeding import feeding as feeding


def differentiate_step(
    model: keras.Model, objective: Callable[[], Tensor], state: tuple[Any, ...]
) -> tuple[dict[int, Tensor], tuple[Any, ...]]:
    ((trainable, fixed, moments, metrics),) = state
    weights, others = model.trainable_variables, model.non_trainable_variables
    counters = model.metrics_variables

    def evaluate(trainable: list[Tensor]) -> Any:
        mapping = zip((*weights, *others, *counters), (*trainable, *fixed, *metrics), strict=True)
        of_optimizer = zip(getattr(model.optimizer, "variables", ()), moments, strict=False)
        with keras.StatelessScope([*mapping, *of_optimizer]) as scope:
            value = objective()
        return value, [[scope.get_current_value(v) for v in g] for g in (others, counters)]

    gradients, (fixed, metrics) = jax.grad(evaluate, has_aux=True)(list(trainable))
    by_weight = dict(zip(map(id, weights), gradients, strict=True))
    return by_weight, ((trainable, fixed, moments, metrics),)


def readable(
    model: keras.Model, state: tuple[Any, ...], variables: list[keras.Variable]
) -> contextlib.AbstractContextManager[None]:
    values = dict(zip(map(id, model.non_trainable_variables), state[0][1], strict=True))
    return training_internals.showing(variables, [values[id(each)] for each in variables])


def differentiate_taps(run: Callable[..., Any]) -> Callable[..., Any]:
    def tapped_gradients(*args: Any) -> Any:
        def objective(nudges: dict[str, Tensor]) -> Any:
            total, *rest = run(lambda key, x: x + nudges[key] if key in nudges else x, *args)
            return total, rest

        shapes = jax.eval_shape(objective, {})[1][0]
        nudges = {key: jax.numpy.zeros(like.shape, like.dtype) for key, like in shapes.items()}
        gradients, (_, extra) = jax.grad(objective, has_aux=True)(nudges)
        return gradients, extra

    return compiled(tapped_gradients)


def gradient_at(function: Callable[[list[Tensor]], Tensor], point: list[Tensor]) -> list[Tensor]:
    return jax.lax.stop_gradient(jax.grad(function)(point))


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # These run a few dozen times, so that compiling them with care would take longer than it saves.
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 1})


def quick(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        try:
            return compiled(function)(*args)  # Or else each operation would be compiled alone.
        except Exception:  # It may need values, as it can under `run_eagerly`.
            return function(*args)

    return call


def to_device(array: np.ndarray) -> Tensor:
    return jax.device_put(array)  # Keras's conversion compiles once for each shape.


def to_host(results: Any) -> Any:
    return jax.device_get(results)


def to_numpy(array: Any) -> np.ndarray | None:
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return multihost_utils.process_allgather(array, tiled=True)
    return (
        None
        if array is None
        else np.asarray(array.todense() if hasattr(array, "todense") else array)
    )


def copy(array: Tensor) -> Tensor:
    if not array.is_fully_addressable:
        return jax.numpy.copy(array)  # This compiles for each shape, but can span processes.
    return jax.device_put(array, may_alias=False)


def set_aside(array: Tensor) -> Tensor:
    return np.array(array) if array.is_fully_addressable else copy(array)


def outside_trace() -> contextlib.AbstractContextManager[None]:
    return jax.ensure_compile_time_eval()


def trace_level() -> Any:
    home = jax.extend.core if hasattr(jax.extend.core, "get_opaque_trace_state") else jax.core
    return home.get_opaque_trace_state(None)


def row(array: Tensor, index: Tensor) -> Tensor:
    return jax.lax.dynamic_index_in_dim(array, index, keepdims=False)


def squared_norm(x: Tensor) -> Tensor:
    return jax.numpy.sum(jax.numpy.square(x))


def local_value(variable: keras.Variable) -> Tensor:
    array = variable.value
    if array.is_fully_addressable:
        return array
    return array.addressable_data(0) if array.is_fully_replicated else to_numpy(array)


def num_replicas() -> int:
    return 1  # JAX differentiates the loss of the global batch.


def num_processes() -> int:
    return jax.process_count()


def gather_from_processes(array: np.ndarray) -> np.ndarray:
    if jax.process_count() == 1:
        return array[None]
    # As raw bytes, since JAX would round float64 to float32.
    raw = np.ascontiguousarray(array).ravel().view(np.uint8)
    gathered = np.ascontiguousarray(multihost_utils.process_allgather(raw))
    return gathered.view(array.dtype).reshape(jax.process_count(), *array.shape)


def variable_scope(model: keras.Layer) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()


def count_batch(optimizer: keras.Optimizer, result: Any) -> Any:
    logs, (trainable, fixed, (count, *moments), metrics) = result
    return logs, (trainable, fixed, [count + 1, *moments], metrics)
