"""The private parts of Keras behind `compile` and `fit`."""

import collections
import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_conceptor.backend.interception import intercept
from keras_conceptor.backend.internals import Tensor, set_untracked


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """The model's own record, with the loss that Keras keeps when `compile` is given none."""
    if not (model.compiled and hasattr(model, "_compile_config")):
        return {}
    arguments, kept = model._compile_config.config, model._compile_loss
    if kept is not None and arguments["loss"] is None:
        arguments.update(loss=kept._user_loss, loss_weights=kept._user_loss_weights)
    return arguments


def compiled_loss(model: keras.Model) -> keras.Loss | None:
    """What `compute_loss` calls: the sum of the losses of all outputs."""
    return getattr(model, "_compile_loss", None)


def has_built_metrics(model: keras.Model) -> bool:
    """Keras makes the variables of the compiled loss and metrics when it first needs them."""
    parts = (compiled_loss(model), getattr(model, "_compile_metrics", None))
    return all(each is None or each.built for each in parts)


def loss_arguments(loss: keras.Loss) -> dict[str, Any]:
    """What a loss passes to the function that it wraps."""
    return getattr(loss, "_fn_kwargs", {})


def forget_metrics(model: keras.Model) -> None:
    """`compile` without metrics keeps the old ones, which may not fit a new head."""
    model._compile_metrics = None


def forget_traces(model: keras.Model) -> None:
    model.train_function = model.test_function = model.predict_function = None
    if hasattr(model, "generate_function"):
        model.generate_function = None
    if hasattr(model, "_compiled_trainable_state"):
        flags = {layer: layer.trainable for layer in model._flatten_layers()}
        set_untracked(model, "_compiled_trainable_state", flags)


def forget_restored_epoch(model: keras.Model) -> None:
    """`BackupAndRestore` sets this and never clears it, which would cut later tasks short."""
    model._initial_epoch = None


def saves_after(callback: keras.callbacks.Callback, batch: int) -> bool:
    """Whether a checkpoint is about to be written. Asking counts the batch, so a copy is asked."""
    is_checkpoint = hasattr(callback, "_should_save_on_batch")
    return is_checkpoint and copy.copy(callback)._should_save_on_batch(batch)


def take_state_back(model: keras.Model) -> None:
    """On JAX a running loop holds the weights. This returns them to the variables."""
    getattr(model, "state_sync", getattr(model, "jax_state_sync", lambda: None))()


def is_lost(variable: keras.Variable) -> bool:
    """Whether a JAX loop took the variable's array and has not given one back."""
    return variable._value is None or getattr(variable._value, "is_deleted", bool)()


@contextlib.contextmanager
def showing(variables: list[keras.Variable], values: list[Tensor]) -> Iterator[None]:
    """Has variables read as these values, also in a `StatelessScope` that does not know them."""
    own = [each._value for each in variables]  # In NNX mode this is a property.
    try:
        for variable, value in zip(variables, values, strict=True):
            variable._value = value
        yield
    finally:
        for variable, value in zip(variables, own, strict=True):
            variable._value = value


def queueing_batches(
    model: keras.Model, on_pass: Callable[[collections.deque[Any]], None], own: Callable[[Any], Any]
) -> contextlib.AbstractContextManager[None]:
    """Around a `fit` on JAX: puts each batch in a queue before Keras sends it to the device.

    Keras reads only from the pass over the data that it began last. `on_pass` is given its queue.
    Each batch first goes through `own`.
    """
    name = "_maybe_symbolic_build" if hasattr(model, "_maybe_symbolic_build") else "_symbolic_build"
    build, adapters = getattr(model, name), list[Any]()

    def queued(read: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
        on_pass(queue := collections.deque[Any]())
        for batch in map(own, read(*args, **kwargs)):
            queue.append(batch)
            yield batch

    def build_and_watch(iterator: Any = None, **kwargs: Any) -> None:
        build(iterator=iterator, **kwargs)
        if iterator is not None and not adapters:  # Any later one is for validation.
            adapters.append(adapter := iterator.data_adapter)
            adapter.get_jax_iterator = functools.partial(queued, adapter.get_jax_iterator)

    return intercept(model, name, build_and_watch)


class _PathWithAlias(str):
    """Differs from every other variable's path, and also matches one more key of a state tree."""

    alias = ""
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return str(other) in (str(self), self.alias)


def refuse_arrays(variable: keras.Variable, key: str, message: str) -> None:
    """Has a scalar variable raise if `set_state_tree` is given an array under this key."""
    assign, variable._path = variable.assign, _PathWithAlias(variable.path)
    variable._path.alias = key

    def checked(value: Tensor) -> Tensor:
        if np.ndim(value):
            raise ValueError(message)
        return assign(value)

    set_untracked(variable, "assign", checked)


def abandon_loop(model: keras.Model) -> None:
    if hasattr(model, "_jax_state"):
        model._jax_state, model._jax_state_synced = None, True
