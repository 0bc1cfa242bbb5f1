"""The calls that work on any model that is protected, a plain Keras one with memories included."""

import functools
from typing import Any

import keras

from keras_conceptor.consolidation import ending
from keras_conceptor.protection import optimizers, tasks
from keras_conceptor.training import attaching


def begin_task(model: keras.Model, name: int | str | None = None, units: int | None = None) -> int:
    """Opens the next task and selects it, or reopens a finished one. Returns its number.

    A new task gets a fresh head and a random increment. Either way the optimizer's state and
    schedule start again.

    Args:
        model: A protected model.
        name: A name for the new task, or the name or number of a finished task to reopen.
        units: The width of the new task's head, if it is not the one given to `TaskHeads`.
    """
    return tasks.begin_task(attaching.adopt(model), name, units)


def select_task(model: keras.Model, task: int | str) -> None:
    """Picks, by number or name, the head that `predict`, `evaluate` and `export` use."""
    tasks.select_task(attaching.adopt(model), task)


@functools.wraps(ending.consolidate)
def consolidate(model: keras.Model, *args: Any, **kwargs: Any) -> None:
    attaching.adopt(model)
    ending.consolidate(model, *args, **kwargs)


class BeginTask(keras.callbacks.Callback):
    """Makes `fit` open a task if none is open, as a plain Keras model does not by itself.

    Args:
        name, units: As for `begin_task`.
    """

    def __init__(self, name: int | str | None = None, units: int | None = None) -> None:
        super().__init__()
        self.name, self.units = name, units

    def open_task_of(self, model: keras.Model) -> None:
        protection = attaching.adopt(model)
        if protection.progress.open is None or self.name is not None or self.units is not None:
            tasks.begin_task(protection, self.name, self.units)

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        protection = attaching.adopt(model)
        if not protection.is_fitting:  # Keras's own `fit` is running, with Keras's own step.
            if protection.progress.finished and any(
                x.weight_decay for x in optimizers.leaves(model)
            ):
                raise TypeError(
                    "The optimizer's weight decay would wear down what earlier tasks learned. Call "
                    "`keras_conceptor.begin_task(model)` before `fit`, and it will not."
                )
            self.open_task_of(model)
            optimizers.prepare(model)
        self._moment = protection.progress.moment

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if (restored := attaching.adopt(self.model).progress.moment) != self._moment:
            raise ValueError(tasks.wrong_checkpoint(restored[1], self._moment[1]))
        self.model.make_train_function()  # Loading a backup may have dropped Keras's.
