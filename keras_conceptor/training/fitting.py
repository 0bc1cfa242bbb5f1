"""All that surrounds a `fit` of a protected model."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_conceptor import _keras
from keras_conceptor.layers import ridge
from keras_conceptor.observation import forward, losses
from keras_conceptor.protection import freezing, lineage, optimizers, soundness, structure
from keras_conceptor.protection.state import Protection
from keras_conceptor.training import checks, step, tasks, updates
from keras_conceptor.training.session import Session


@dataclasses.dataclass(frozen=True)
class Fit:
    """What the library needs to know of a call of `fit`.

    Attributes:
        callbacks: The user's.
        batches_per_pass: The length of the data, which may be infinite, if epochs do not tell it.
    """

    callbacks: list[keras.callbacks.Callback]
    batches_per_pass: float | None


@contextlib.contextmanager
def training(
    protection: Protection,
    y: Any,
    tracker: keras.Metric | None,
    is_plain: bool,
    fit: Fit | None,
) -> Iterator[list[keras.callbacks.Callback]]:
    """Opens a task if need be and runs the block on it. Yields callbacks to put first.

    Args:
        protection: That of the model.
        y: The labels, if they are arrays.
        tracker: A metric for the penalty.
        is_plain: Whether the model is a plain one, which opens no task by itself, and logs the
            penalty as a part of its loss.
        fit: `None` for a single batch.
    """
    model = protection.model
    ridge.refuse_fit(model)
    if not model.compiled:
        raise ValueError("You must call `compile()` before training the model.")
    if not protection.progress.finished:
        protection.cover()
    structure.check(model)
    if protection.progress.pretrained or (is_plain and not protection.terms.is_reviewed):
        protection.progress.require_trainable()
    if y is not None and fit is not None:
        checks.require_labels_of_arrays(protection, y)
    if protection.progress.finished:
        updates.require_gentle_constraints(model)
    if protection.progress.open is None:
        tasks.begin_task(protection)
    with tasks.open_task_selected(protection), forward.managed(protection):
        _prepare(protection)
        lifeline = soundness.Lifeline(model, trains=True)
        callbacks: list[keras.callbacks.Callback] = [_Watchdog(lifeline)]
        if protection.progress.finished and fit is not None:
            callbacks.append(_Sessions(protection, lifeline, fit))
            if any(isinstance(getattr(x, "save_freq", None), int) for x in fit.callbacks):
                callbacks.append(_RefitBeforeSaving(protection, fit.callbacks))
        if not losses.has_compiled_loss(model):
            callbacks.append(_OwnLoss(protection))
        with (
            _keras.overriding(protection, "fitting", protection.progress.moment),
            _refitted_if_cut_short(protection),
            lifeline.attached(),
            step.installed(protection, tracker, is_plain),
        ):
            session = None
            if fit is None and protection.progress.finished:
                session = Session.of(protection)
                session.refit.resume()
            try:
                yield callbacks
            finally:
                _keras.forget_restored_epoch(model)
            if fit is None:
                _require_sound(lifeline)
            if session is not None:
                session.note()
                protection.refit(exact=False)


@contextlib.contextmanager
def _refitted_if_cut_short(protection: Protection) -> Iterator[None]:
    """The steps that were taken stay, so they get their refit, unless `update` undoes them."""
    try:
        yield
    except BaseException:
        if not protection.terms.is_reviewed:
            with contextlib.suppress(Exception):  # The batch that stopped training may stop this.
                protection.refit()
        raise


def _prepare(protection: Protection) -> None:
    lineage.note_origin(protection)
    protection.set_progress(started=True)
    protection.trained = None
    protection.trainings += 1  # A call that fails before its first step is undone, with this.
    optimizers.prepare(protection.model)
    if protection.progress.finished:
        freezing.warn_of_free_weights(protection.model)
        protection.last_values()
    tasks.refresh_sites(protection)


def _require_sound(lifeline: soundness.Lifeline, raises: bool = True) -> None:
    if name := soundness.ruined_weight(lifeline.model):
        lifeline.restore()
        message = (
            f"Training put NaN or infinity into the {name}, so all weights are back as they were "
            "before this epoch. Check the data for NaN, or lower the learning rate."
        )
        if raises:
            raise FloatingPointError(message)
        warnings.warn(message, stacklevel=2)


class _Watchdog(keras.callbacks.Callback):
    """Sees ruined weights before any other callback can save them."""

    def __init__(self, lifeline: soundness.Lifeline) -> None:
        super().__init__()
        self.lifeline = lifeline

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.lifeline.renew()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # If `TerminateOnNaN` has stopped the run, its user expects `fit` to return.
        _require_sound(self.lifeline, raises=not self.model.stop_training)


class _Sessions(keras.callbacks.Callback):
    """Keeps the `Session` in step with the epochs, and refits before anything judges the model."""

    def __init__(self, protection: Protection, lifeline: soundness.Lifeline, fit: Fit) -> None:
        super().__init__()
        self.protection, self.lifeline, self.fit = protection, lifeline, fit
        self.session: Session | None = None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        _keras.take_state_back(self.protection.model)
        self.session = Session.of(self.protection)  # Not sooner: a backup may have been loaded.
        self.session.different_rows.batches = self.fit.batches_per_pass or 0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        assert self.session is not None
        self.session.refit.resume()

    def on_test_begin(self, logs: Any = None) -> None:
        self.protection.refit()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        assert self.session is not None
        try:
            self.session.end_epoch()
        except ValueError:
            self.lifeline.restore()
            raise
        if self.fit.callbacks:
            self.protection.refit()

    def on_train_end(self, logs: Any = None) -> None:
        if any(each.use_ema for each in optimizers.leaves(self.model)) and self.session:
            self.session.refit.is_due = True  # Moving averages have taken the weights' place.
        self.protection.refit()


class _RefitBeforeSaving(keras.callbacks.Callback):
    """For checkpoints within an epoch. It stands alone, since it makes Keras wait for each step."""

    def __init__(self, protection: Protection, others: list[keras.callbacks.Callback]) -> None:
        super().__init__()
        self.protection, self.others = protection, others

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if any(_keras.saves_after(callback, batch) for callback in self.others):
            self.protection.refit()


class _OwnLoss(keras.callbacks.Callback):
    """A loss that the model makes itself cannot be read, so its first value gives its scale."""

    def __init__(self, protection: Protection) -> None:
        super().__init__()
        self.protection, self.has_seen = protection, False

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self.has_seen:
            return
        self.has_seen, notes = True, self.protection.notes
        values = [
            abs(float(np.mean(each))) for name, each in (logs or {}).items() if "loss" in name
        ]
        if values and np.isfinite(values).all() and max(values) > notes.own_scale:
            notes.own_scale = max(values)
