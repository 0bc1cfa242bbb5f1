"""The training step and the gradients of consolidation, on JAX. See `on_tensorflow` for docs."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import keras
import numpy as np
from jax.experimental import multihost_utils

from keras_conceptor._keras import Tensor


class IncrementStep:
    def _step(self: Any, state: Any, data: Any) -> Any:
        groups = (self.trainable_variables, self.non_trainable_variables, self.optimizer.variables)

        def unpack(state: Any) -> dict[int, Tensor]:
            pairs = (zip(*each, strict=True) for each in zip(groups, state[:3], strict=True))
            return {id(variable): value for group in pairs for variable, value in group}

        def pack(values: dict[int, Tensor], metrics: Any) -> Any:
            return (*([values[id(variable)] for variable in group] for group in groups), metrics)

        split, before = self._split(), unpack(state)
        values = before | {id(w): before[id(w)] - before[id(frozen)] for w, frozen in split.shifted}
        logs, state = keras.Model.train_step(self, pack(values, state[3]), data)
        values = unpack(state)
        values |= {id(w): values[id(w)] + before[id(frozen)] for w, frozen in split.shifted}
        projected = split.project(lambda w: before[id(w)], lambda w: values[id(w)])
        values |= {id(weight): value for weight, value in projected}
        return logs, pack(values, state[3])

    def compute_loss_and_updates(
        self: Any, trainable: list[Tensor], fixed: list[Tensor], *args: Any, **kwargs: Any
    ) -> Any:
        """Keras's step differentiates this, with increments in place of the weights split."""
        if self._in_step():
            values = dict(zip(map(id, self.non_trainable_variables), fixed, strict=True))
            parts = {id(weight): values[id(frozen)] for weight, frozen in self._split().shifted}
            trainable = [
                value + parts[id(weight)] if id(weight) in parts else value
                for weight, value in zip(self.trainable_variables, trainable, strict=True)
            ]
        return keras.Model.compute_loss_and_updates(self, trainable, fixed, *args, **kwargs)


def differentiate_taps(model: keras.Model, run: Callable[..., Any]) -> Callable[..., Any]:
    variables = model.variables

    @jax.jit
    def tapped_gradients(values: list[Tensor], *args: Any) -> Any:
        def objective(nudges: dict[int, Tensor]) -> Any:
            with keras.StatelessScope(list(zip(variables, values, strict=True))):
                total, *rest = run(lambda key, x: x + nudges[key] if nudges else x, *args)
            return total, rest

        shapes = jax.eval_shape(objective, {})[1][0]
        nudges = {key: jax.numpy.zeros(like.shape, like.dtype) for key, like in shapes.items()}
        gradients, (tapped, extra) = jax.grad(objective, has_aux=True)(nudges)
        return tapped, gradients, extra

    def local(array: jax.Array) -> jax.Array:
        """Each process reads its own data, so it works on its own copy of the weights."""
        return array.addressable_data(0) if array.is_fully_replicated else array

    return lambda *args: jax.device_get(
        tapped_gradients([local(v.value) for v in variables], *args)
    )


def num_replicas() -> int:
    return 1  # JAX differentiates the loss of the global batch.


def sum_over_processes(array: np.ndarray) -> np.ndarray:
    if jax.process_count() == 1:
        return array
    # As raw words, since JAX would round float64 to float32.
    words = np.ascontiguousarray(array, np.float64).ravel().view(np.uint32)
    gathered = np.ascontiguousarray(multihost_utils.process_allgather(words))
    return gathered.view(np.float64).sum(axis=0).reshape(array.shape)


def variable_scope(model: keras.Model) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()
