"""The callbacks that `fit` puts before the user's. They name each moment at which it refits."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras.callbacks import Callback

from keras_conceptor.backend import processes, training_internals
from keras_conceptor.backend.interception import intercept
from keras_conceptor.observation import batches
from keras_conceptor.protection import optimizers
from keras_conceptor.training.run import Run

# These read the logs alone. A subclass of one may do more.
_LOG_READERS = (
    keras.callbacks.CSVLogger,
    keras.callbacks.History,
    keras.callbacks.LearningRateScheduler,
    keras.callbacks.ProgbarLogger,
    keras.callbacks.ReduceLROnPlateau,
    keras.callbacks.RemoteMonitor,
    keras.callbacks.TerminateOnNaN,
)


def listed(callbacks: Any) -> list[Callback]:
    """From any form that `fit` takes."""
    if isinstance(callbacks, keras.callbacks.CallbackList):
        return list(callbacks.callbacks)
    return [each for each in keras.tree.flatten(callbacks) if each is not None]


@contextlib.contextmanager
def with_ours(run: Run, callbacks: Any, x: Any, steps_per_epoch: int | None) -> Iterator[Any]:
    """The argument for Keras. A `CallbackList` stays the same object, since it has settings."""
    theirs = listed(callbacks)
    ours: list[Callback] = [_Watchdog(run)]
    if run.protection.progress.finished:
        length = 0 if steps_per_epoch is None else batches.length_of(x) or math.inf
        saves = any(isinstance(getattr(each, "save_freq", None), int) for each in theirs)
        # All processes refit together, though often only the first has such callbacks.
        is_watched, saves = processes.summed(np.array([any(map(_reads_weights, theirs)), saves]))
        ours.append(_Epochs(run, length, bool(is_watched)))
        if saves:
            ours.append(_RefitBeforeSaving(run, theirs))
    if not isinstance(callbacks, keras.callbacks.CallbackList):
        yield ours + theirs
        return
    for callback in ours:
        callback.set_model(run.model)
        callback.set_params({})
    with intercept(callbacks, "callbacks", ours + theirs):
        yield callbacks


def _reads_weights(callback: Callback) -> bool:
    """Whether it may look at the model between two epochs, so that each must end in a refit."""
    if type(callback) is keras.callbacks.EarlyStopping:
        return callback.restore_best_weights
    if type(callback) is keras.callbacks.TensorBoard:
        return bool(callback.histogram_freq or callback.embeddings_freq)
    hooks = (getattr(callback, name) for name in ("on_epoch_begin", "on_epoch_end"))
    unused = (Callback.on_epoch_begin, Callback.on_epoch_end)
    has_hook = any(getattr(each, "__func__", None) not in unused for each in hooks)
    return has_hook and type(callback) not in _LOG_READERS


class _Watchdog(Callback):
    """Sees ruined weights before any other callback can save them."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        training_internals.take_state_back(self.run.model)
        self.run.epoch_start = self.run.epoch_start.renewed()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # If `TerminateOnNaN` has stopped the run, its user expects `fit` to return.
        self.run.require_sound(raises=not self.model.stop_training)


class _Epochs(Callback):
    """Keeps the `Session` in step with the epochs, and refits before anything judges the model.

    Args:
        length: The batches of one pass over the data, perhaps infinite; 0 if an epoch is one pass.
        is_watched: Whether the user's callbacks may look at the model after an epoch.
    """

    def __init__(self, run: Run, length: float, is_watched: bool) -> None:
        super().__init__()
        self.run, self.length, self.is_watched = run, length, is_watched

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # Not sooner, since a backup may have been loaded.
        session = self.run.open_session()
        session.different_rows.batches = self.length
        epochs, steps = (self.params.get(key) or math.inf for key in ("epochs", "steps"))
        session.last_step = session.step + (epochs - epoch) * steps - 1

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        assert self.run.session is not None
        self.run.session.refit.resume()

    def on_test_begin(self, logs: Any = None) -> None:
        self.run.refit()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        assert self.run.session is not None
        try:
            self.run.session.end_epoch()
        except ValueError:  # The epoch has shown that the labels are numbered wrongly.
            self.run.epoch_start.restore()
            raise
        if self.is_watched:
            self.run.refit()

    def on_train_end(self, logs: Any = None) -> None:
        if self.run.session and any(each.use_ema for each in optimizers.leaves(self.model)):
            self.run.session.refit.is_due = True  # Moving averages have taken the weights' place.
        self.run.refit()


class _RefitBeforeSaving(Callback):
    """For checkpoints within an epoch. It stands alone, since it makes Keras wait for each step."""

    def __init__(self, run: Run, others: list[Callback]) -> None:
        super().__init__()
        self.run, self.others = run, others

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        saves = any(training_internals.saves_after(callback, batch) for callback in self.others)
        if processes.summed(np.array(saves)):
            self.run.refit()
