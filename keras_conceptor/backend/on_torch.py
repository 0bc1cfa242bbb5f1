"""Gradients on PyTorch, which runs eagerly on one device."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import torch

from keras_conceptor.backend.internals import Tensor


def differentiate_step(
    model: keras.Model, objective: Callable[[], Tensor], state: tuple[Any, ...]
) -> tuple[dict[int, Tensor], tuple[Any, ...]]:
    weights = {id(weight): weight.value for weight in model.trainable_variables}
    return _gradients(objective(), weights), state


def readable(
    model: keras.Model, state: tuple[Any, ...], variables: list[keras.Variable]
) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def differentiate_taps(run: Callable[..., Any]) -> Callable[..., Any]:
    def tap(key: str, tensor: Tensor) -> Tensor:
        return tensor + torch.zeros_like(tensor, requires_grad=True)

    def tapped_gradients(*args: Any) -> Any:
        with torch.enable_grad():
            objective, tapped, extra = run(tap, *args)
            gradients = _gradients(objective, tapped)
        return {key: gradients.get(key, 0 * tensor) for key, tensor in tapped.items()}, extra

    return compiled(tapped_gradients)


def gradient_at(function: Callable[[list[Tensor]], Tensor], point: list[Tensor]) -> list[Tensor]:
    point = [each.detach().requires_grad_() for each in point]
    with torch.enable_grad():
        gradients = _gradients(function(point), dict(enumerate(point)))
    return [gradients.get(index, 0 * each).detach() for index, each in enumerate(point)]


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    def tensor(value: Any) -> Any:
        is_numbers = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
        return keras.ops.convert_to_tensor(np.array(value)) if is_numbers else value

    @torch.no_grad()
    def call(*args: Any) -> Any:
        return function(*keras.tree.map_structure(tensor, args))

    return call


def quick(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def to_device(array: np.ndarray) -> Tensor:
    return keras.ops.convert_to_tensor(array)


def to_host(results: Any) -> Any:
    return keras.tree.map_structure(to_numpy, results)


@contextlib.contextmanager
def feeding(model: keras.Model, from_arrays: bool) -> Iterator[Callable[..., Any]]:
    def fed(feed: Any, data: Any) -> Any:
        host = to_host(data)
        size = len(next(each for each in keras.tree.flatten(host) if each is not None))
        return keras.tree.map_structure(
            lambda x: keras.ops.convert_to_tensor(np.array(x)), feed(host, size, 1)
        )._replace(data=data)

    yield lambda feed, function, batches: function(fed(feed, data) for data in batches)


def to_numpy(tensor: Any) -> np.ndarray | None:
    return None if tensor is None else keras.ops.convert_to_numpy(tensor)


def copy(array: Tensor) -> Tensor:
    return array.detach().clone()


def set_aside(array: Tensor) -> Tensor:
    return array.detach().to("cpu", copy=True)


def outside_trace() -> contextlib.AbstractContextManager[None]:
    return torch.no_grad()


def trace_level() -> Any:
    return None


def row(array: Tensor, index: Tensor) -> Tensor:
    return array[index]


def squared_norm(x: Tensor) -> Tensor:
    return torch.sum(torch.square(x))


def local_value(variable: keras.Variable) -> Tensor:
    return variable.value.detach()


def num_replicas() -> int:
    return 1


def num_processes() -> int:
    return 1


def gather_from_processes(array: np.ndarray) -> np.ndarray:
    return array[None]


def variable_scope(model: keras.Layer) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()


def count_batch(optimizer: keras.Optimizer, result: Any) -> Any:
    optimizer.variables[0].assign_add(1)
    return result


def _gradients(value: Tensor, tensors: dict[Any, Tensor]) -> dict[Any, Tensor]:
    if not (tensors and value.requires_grad):
        return {}
    gradients = torch.autograd.grad(value, list(tensors.values()), allow_unused=True)
    return {key: each for key, each in zip(tensors, gradients, strict=True) if each is not None}
