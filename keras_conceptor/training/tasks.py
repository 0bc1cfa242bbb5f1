"""Opening and selecting tasks."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_conceptor import _checks, _keras
from keras_conceptor.layers import ConceptorMemory, TaskHeads
from keras_conceptor.layers.state import Progress, TaskLayer
from keras_conceptor.training import backend, optimizers, structure


def progress_of(model: keras.Model) -> Progress:
    """The progress of the layer that has come furthest: new heads join their trunk's tasks."""
    layers = structure.layers_of(model, TaskLayer)
    if not layers:
        raise ValueError(
            f"Model '{model.name}' has no ConceptorMemory, TaskHeads or RidgeHead, so it has no "
            "tasks. `keras_conceptor.protect(model)` makes a protected copy of it."
        )
    progresses = (layer.progress for layer in layers)
    return max(progresses, key=lambda each: (each.finished, each.count, each.pretrained))


def set_progress(model: keras.Model, progress: Progress) -> None:
    for layer in structure.layers_of(model, TaskLayer):
        layer.set_progress(progress)


def begin_task(model: keras.Model, name: int | str | None = None, units: int | None = None) -> int:
    """Opens the next task and selects it, or reopens a finished one. Returns its number.

    A new task gets a fresh head and a random increment. Either way the optimizer's state,
    schedule and learning rate start again as they were at `compile`.

    Args:
        model: Any Keras model that holds this library's layers.
        name: A name for the new task, or the name or number of a finished task to reopen.
        units: The width of the new task's head, if it is not the one given to `TaskHeads`.
    """
    before = progress_of(model)
    heads = structure.layers_of(model, TaskHeads)
    structure.check(model)
    task, names = _task_to_open(model, before, name)
    if units is not None:
        units = _checks.count("units", units)
        if not heads:
            raise ValueError("`units` needs TaskHeads. To widen a shared head, use `grow`.")
    if task == before.open and _has_trained(model):
        _require_width(heads, task, units)
        select_task(model, task)
        return task
    if task < before.finished:
        _require_width(heads, task, units)

    with changing(model):
        set_progress(model, before)
        if before.open is None or units is not None:
            for layer in heads:
                layer.start_task(task, units)
        if before.open is None and task == before.finished:
            for memory in structure.layers_of(model, ConceptorMemory):
                memory.start_task()
        set_progress(model, dataclasses.replace(before, open=task, selected=task, names=names))
    optimizers.reset(model)
    return task


def select_task(model: keras.Model, task: int | str) -> None:
    """Picks, by number or name, the head that `predict`, `evaluate` and `export` use."""
    progress = progress_of(model)
    index = progress.index(task)
    for heads in structure.layers_of(model, TaskHeads):
        if index != progress.open and heads.built:
            width = heads.head(index).shape[1]
            if width != heads.widths()[0] and getattr(model, "_fitting", False):
                raise RuntimeError(
                    f"Task {index} has a head of another width, which cannot be selected during "
                    f"`fit`. In a callback, evaluate `strip(model, {index})` instead."
                )
    with changing(model):
        set_progress(model, dataclasses.replace(progress, selected=index))


def start_training(model: keras.Model) -> None:
    """The checks before any model trains. It then notes that the open task has trained."""
    progress = progress_of(model)
    progress.require_trainable()
    if progress.finished:
        structure.require_gentle_constraints(model)
        structure.warn_of_free_weights(model)
    started = dataclasses.replace(progress, started=True)
    if any(layer.progress != started for layer in structure.layers_of(model, TaskLayer)):
        with changing(model):
            set_progress(model, started)


@contextlib.contextmanager
def open_task_selected(model: keras.Model) -> Iterator[None]:
    before = progress_of(model)
    if before.open is None or all(
        layer.progress == dataclasses.replace(before, selected=before.open)
        for layer in structure.layers_of(model, TaskLayer)
    ):
        yield
        return
    select_task(model, before.open)
    try:
        yield
    finally:
        select_task(model, before.selected)


@contextlib.contextmanager
def changing(model: keras.Model) -> Iterator[None]:
    """Brings the compiled parts of the model up to date with what the block changes."""

    def outline() -> list[Any]:
        return [(id(variable), variable.trainable) for variable in model.variables]

    kept_alive, before = model.variables, outline()
    frozen_before = [layer.trainable for layer in _keras.all_layers(model)]
    if getattr(model, "optimizer", None) is not None:
        optimizers.initial_rate(model.optimizer)
    with backend.variable_scope(model):
        yield
    frozen = [layer.trainable for layer in _keras.all_layers(model)]
    optimizers.follow_model(model, recompile=outline() != before or frozen != frozen_before)
    del kept_alive  # So that no new variable could take the id of one that was dropped.
    if not hasattr(model, "begin_task"):
        _guard_plain_model(model)


class BeginTask(keras.callbacks.Callback):
    """Makes `fit` of a plain Keras model open a task if none is open, and validate on it.

    Args:
        name, units: As for `begin_task`.
    """

    def __init__(self, name: int | str | None = None, units: int | None = None) -> None:
        super().__init__()
        self.name, self.units = name, units
        self._selection = contextlib.ExitStack()

    def set_model(self, model: keras.Model) -> None:
        # Here, not in `on_train_begin`: by then Keras has made its training function.
        super().set_model(model)
        if not hasattr(model, "begin_task"):
            self.open_task(model)
            _guard_plain_model(model)
            optimizers.initial_rate(model.optimizer)
            self._selection.enter_context(open_task_selected(model))
        self._task = progress_of(model).open

    def open_task(self, model: keras.Model) -> None:
        if progress_of(model).open is None or self.name is not None or self.units is not None:
            begin_task(model, self.name, self.units)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if (restored := progress_of(self.model).open) != self._task:
            raise ValueError(wrong_checkpoint(restored, self._task))

    def on_train_end(self, logs: Any = None) -> None:
        _keras.forget_restored_epoch(self.model)
        self._selection.close()


def wrong_checkpoint(saved: int | None, training: int | None) -> str:
    return (
        f"The checkpoint is from task {saved}, and `fit` is training task {training}. "
        "Give each task a backup folder of its own."
    )


def _task_to_open(
    model: keras.Model, progress: Progress, name: int | str | None
) -> tuple[int, tuple[str | None, ...]]:
    names = [progress.name(task) for task in range(progress.count)]
    if name is not None and (not isinstance(name, str) or name in names):
        is_next = not isinstance(name, bool) and name == progress.finished
        task = progress.finished if is_next else progress.index(name)
        if progress.open in (None, task):
            return task, tuple(names)
    elif progress.open is None:
        return progress.finished, (*names, name)
    elif progress.open == progress.finished and not (progress.pretrained or _has_trained(model)):
        return progress.open, (*names[:-1], name or names[-1])
    raise RuntimeError(
        f"Task {progress.open} is still open, and opening another would let it be forgotten. "
        "Call `consolidate` with its data first, or `fit` to go on training it."
    )


def _has_trained(model: keras.Model) -> bool:
    optimizer = getattr(model, "optimizer", None)
    has_stepped = optimizer is not None and bool(np.array(optimizer.iterations))
    return progress_of(model).started or has_stepped


def _require_width(heads: list[TaskHeads], task: int, units: int | None) -> None:
    for layer in heads:
        if units is not None and units != (width := layer.head(task).shape[1]):
            raise ValueError(
                f"Task {task} already has a head of {width} units in layer '{layer.name}'. "
                f"Received: units={units}. Leave `units` out."
            )


def _guard_plain_model(model: keras.Model) -> None:
    """Checks a plain model at the start of each `fit`: a step that is already traced cannot."""

    def make_train_function(force: bool = False) -> Any:
        _check_plain_training(model)
        start_training(model)
        return type(model).make_train_function(model, force)

    @functools.wraps(type(model).fit)
    def fit(*args: Any, **kwargs: Any) -> Any:
        with open_task_selected(model):
            return type(model).fit(model, *args, **kwargs)

    _keras.set_untracked(model, "make_train_function", make_train_function)
    _keras.set_untracked(model, "fit", fit)


def _check_plain_training(model: keras.Model) -> None:
    structure.check(model)
    for layer in structure.layers_of(model, TaskLayer):
        layer.check_plain_training()
    if not progress_of(model).finished:
        return
    use_conceptor_model = "Build the model as a ConceptorSequential or a ConceptorModel."
    if split := optimizers.split_weights(model):
        raise TypeError(
            f"The optimizer (its weight decay) or a constraint would wear down the frozen part of "
            f"'{split[0][0].path}', since a plain Keras step cannot split it off. "
            + use_conceptor_model
        )
    for node in (n for m in structure.layers_of(model, keras.Model) for n in _keras.nodes(m)):
        inner = node.operation
        if node.arguments.kwargs.get("training") is False and isinstance(inner, keras.Layer):
            if inner.trainable and structure.layers_of(inner, TaskLayer):
                raise TypeError(
                    f"Layer '{inner.name}' is called with `training=False`, which turns its "
                    "penalty off in a plain Keras step. " + use_conceptor_model
                )
