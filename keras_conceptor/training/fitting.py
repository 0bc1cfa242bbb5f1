"""All that surrounds a `fit` of a protected model."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_conceptor import _keras, backend
from keras_conceptor.layers import ridge
from keras_conceptor.observation import batches, forward, language, losses
from keras_conceptor.protection import freezing, lineage, optimizers, soundness, structure
from keras_conceptor.protection.state import Protection
from keras_conceptor.replay import planning
from keras_conceptor.training import lessons, step, tasks, updates
from keras_conceptor.training.lessons import Lesson


@contextlib.contextmanager
def training(
    protection: Protection,
    lesson: Lesson,
    tracker: keras.Metric | None,
    is_plain: bool,
    is_fit: bool,
) -> Iterator[list[keras.callbacks.Callback]]:
    """Opens a task if need be and runs the block on it. Yields callbacks to put first.

    Args:
        protection: That of the model.
        lesson: The data.
        tracker: A metric for the penalty.
        is_plain: Whether the model is a plain one, which opens no task by itself, and logs the
            penalty as a part of its loss.
        is_fit: Whether this is a whole `fit`, not one batch.
    """
    model = protection.model
    ridge.refuse_fit(model)
    if not model.compiled:
        raise ValueError("You must call `compile()` before training the model.")
    if not model.built and type(model).call is not keras.Model.call and lesson.sample is not None:
        with backend.variable_scope(model):
            model(lesson.sample[:2].x)
    if not protection.progress.finished:
        protection.cover()
    structure.check(model)
    if protection.progress.pretrained or is_plain:
        protection.progress.require_trainable()
    lessons.require_known_labels(protection, lesson)
    if protection.progress.finished:
        updates.require_gentle_constraints(model)
    if protection.progress.open is None:
        is_later_fit = is_fit and protection.progress.finished
        rows = lesson.rows if is_later_fit and lesson.sample is not None and lesson.is_whole else 0
        tasks.begin_task(protection, stirs=not planning.is_small_update(protection, rows))

    with tasks.open_task_selected(protection), forward.managed(protection):
        extra = _prepare(protection, lesson, is_fit)
        lifeline = soundness.Lifeline(model, trains=True)
        with (
            _keras.overriding(protection, "fitting", protection.progress.moment),
            lifeline.attached(),
            step.installed(protection, tracker, is_plain),
        ):
            try:
                yield [_Watchdog(lifeline), *extra]
            finally:
                _keras.forget_restored_epoch(model)
            if not is_fit:
                _require_sound(lifeline)


def _prepare(
    protection: Protection, lesson: Lesson, is_fit: bool
) -> list[keras.callbacks.Callback]:
    model, callbacks = protection.model, []
    lineage.note_origin(protection)
    protection.set_progress(started=True)
    protection.trained = None
    optimizers.prepare(model)
    if protection.progress.finished:
        freezing.warn_of_free_weights(model)
        protection.last_values()
        key = (
            protection.progress.moment,
            id(_keras.compile_arguments(model)),
            len(protection.notes.growth),
        )
        if is_fit or protection.scratch.get("prepared") != key:
            found = _read_loss(protection, lesson)
            course = _course(protection, lesson, found, _scale(protection, lesson, found), is_fit)
            with backend.variable_scope(model):
                callbacks = planning.plan(protection, course)
            protection.scratch["prepared"] = key
    if not losses.has_compiled_loss(model):
        callbacks.append(_OwnLoss(protection))
    tasks.refresh_sites(protection)
    return callbacks


def _read_loss(protection: Protection, lesson: Lesson) -> list[losses.OutputLoss]:
    """The loss that is about to be minimized. A new head's real numbers are sized by the labels."""
    model, known = protection.model, protection.notes.losses.get(protection.head_key())
    sites = structure.sites_of(model)
    if lesson.sample is None or not any(site.method.weighs_by_loss for site in sites):
        return []
    answers = forward.answers(protection, forward.first_rows(model, lesson.sample, 64).x)
    if known:
        spreads = [each["spread"] if each["family"] == "other" else None for each in known]
    else:
        labels = losses.per_output(model, lesson.sample.y, answers.outputs)
        spreads = [
            None if y is None or not np.isfinite(y).all() else losses.spread_of(y) for y in labels
        ]
    found = answers.read_losses(model, spreads)
    if answers.mask is None:  # With one, Keras divides by the real positions.
        weights = lesson.sample.weights if lesson.sample_weight is None else lesson.sample_weight
        share = language.share_of_text(model, found[0], weights)
        found[0] = dataclasses.replace(found[0], factor=share * found[0].factor)
    return found


def _scale(protection: Protection, lesson: Lesson, found: list[losses.OutputLoss]) -> float:
    """Gives the penalty the scale of that loss, and returns the scale."""
    notes = protection.notes
    scale = sum(each.scale * (lesson.batch_size if each.summed else 1) for each in found)
    if not losses.has_compiled_loss(protection.model):
        scale = notes.own_scale or scale
    for site in structure.sites_of(protection.model):
        site.strength.assign(scale / notes.unit if scale and notes.unit else 1.0)
    return scale or notes.unit or 1.0


def _course(
    protection: Protection,
    lesson: Lesson,
    found: list[losses.OutputLoss],
    scale: float,
    is_fit: bool,
) -> planning.Course | None:
    if lesson.sample is None:
        return None
    y, labels = batches.arrays(lesson.sample.y), None
    if [each.family for each in found] == ["softmax"] and len(y) == 1 and y[0].ndim <= 2:
        labels = y[0].ravel() if y[0].size == len(y[0]) else y[0].argmax(axis=-1)
        labels = labels.astype(np.int64) if (labels >= 0).all() else None
    rows = lesson.rows if is_fit and lesson.is_whole else 0
    steps = lesson.epochs * -(-rows // lesson.batch_size) if rows else np.inf
    labels = labels if is_fit else None  # One batch says little about which classes there are.
    targets = None
    weights = (lesson.sample_weight, lesson.class_weight, lesson.sample.weights)
    is_weighted = any(each is not None for each in weights)
    if labels is not None and y[0].size > len(y[0]):
        is_weighted = is_weighted or not np.isin(y[0], (0, 1)).all()
    if [each.family for each in found] == ["other"] and len(y) == 1 and rows and not is_weighted:
        targets = y[0].reshape(len(y[0]), -1).astype(np.float32)
        is_plain = np.isfinite(targets).all() and losses.is_squared_error(protection.model, targets)
        targets = targets if is_plain else None
    return planning.Course(
        lesson.sample,
        labels,
        targets,
        rows,
        lesson.batch_size,
        steps,
        scale,
        lesson.is_watched,
        is_weighted,
    )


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
            for site in structure.sites_of(self.model) if notes.unit else ():
                site.strength.assign(notes.own_scale / notes.unit)
