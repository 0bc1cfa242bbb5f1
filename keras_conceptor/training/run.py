"""One call of `fit` or `train_on_batch`: all that happens before, between and after its steps."""

import contextlib
import gc
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_conceptor import backend
from keras_conceptor.backend import training_internals
from keras_conceptor.backend.interception import intercept
from keras_conceptor.observation import forward, losses
from keras_conceptor.protection import freezing, lineage, optimizers, soundness, structure, tasks
from keras_conceptor.protection.protection import Protection
from keras_conceptor.protection.undo import Checkpoint, surviving_errors
from keras_conceptor.training import increments
from keras_conceptor.training.increments import Increments
from keras_conceptor.training.objective import Objective
from keras_conceptor.training.session import Session, Terms


class Run:
    """The model holds it while it trains, and its `train_step` reads it.

    Attributes:
        session: That of the open task, if it is a later one, from the first epoch or batch on.
        from_arrays: Whether `fit` was given arrays, and not a dataset.
        epoch_start: Where the weights go back to if training ruins them.
    """

    objective: Objective
    increments: Increments
    epoch_start: Checkpoint

    def __init__(self, protection: Protection, terms: Terms, is_one_batch: bool = False) -> None:
        self.protection, self.model, self.terms = protection, protection.model, terms
        self.from_arrays, self._is_one_batch = False, is_one_batch
        self._needs_loss = not (is_one_batch or losses.has_compiled_loss(self.model))
        self.session: Session | None = None
        self.threads_in_own_step: set[int] = set()
        self._before: Checkpoint | None = None

    @contextlib.contextmanager
    def undone_without_a_step(self) -> Iterator[None]:
        """If the block fails before its first step has ended, nothing has changed."""
        if not self.protection.progress.started:
            _free_original(self.model)
        self._before, session = Checkpoint.of_everything(self.protection), self.protection.session
        try:
            yield
        except BaseException:
            if self._before is not None:
                self._before.restore()
                if self.session is None:  # It has seen nothing of this call.
                    self.protection.session = session
            raise
        finally:
            self._before = None

    @contextlib.contextmanager
    def training(self, opens_task: bool, tracker: keras.Metric | None) -> Iterator[None]:
        """Runs the block on the open task.

        Args:
            opens_task: Whether to open one if none is.
            tracker: A metric for the penalty.
        """
        protection, model = self.protection, self.model
        if protection.progress.pretrained or not opens_task:
            protection.progress.require_trainable()
        if protection.progress.finished:
            increments.require_gentle_constraints(model)
        if protection.progress.open is None:
            tasks.begin_task(protection)
        with tasks.open_task_selected(protection), forward.managed(protection):
            self._prepare(tracker)
            with (
                intercept(protection, "fitting", protection.progress.moment),
                self._refitted_if_cut_short(),
                surviving_errors(lambda: self.epoch_start),
                self.increments.while_training(),
                self._feeding(),
            ):
                try:
                    yield
                finally:
                    training_internals.forget_restored_epoch(model)

    def open_session(self) -> Session:
        self.session = Session.of(self.protection, self.terms)
        return self.session

    def execute(self, train_function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls Keras's function. The session is shown each batch, so no data is read ahead."""
        if self.session is None:
            result = train_function(*arguments)
        else:
            result = self._call_fed(self.session.feed, train_function, *arguments)
        self._before = None
        if self._needs_loss:
            self._needs_loss = False
            self._note_own_loss(result[0] if isinstance(result, tuple) else result)
        return result

    def counted(self, result: Any) -> Any:
        """What `train_step` returns. A `LossScaleOptimizer` alone would not count its batches."""
        optimizer = self.model.optimizer
        is_scaling = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        return backend.count_batch(optimizer, result) if is_scaling else result

    def refit(self, exact: bool = True) -> None:
        if self.session is not None:
            self.session.refit_layers(exact)

    def require_sound(self, raises: bool = True) -> None:
        if name := soundness.ruined_weight(self.model):
            self.epoch_start.restore()
            message = (
                f"Training put NaN or infinity into the {name}, so all weights are back as they "
                "were before this epoch. Check the data for NaN, or lower the learning rate."
            )
            if raises:
                raise FloatingPointError(message)
            warnings.warn(message, stacklevel=2)

    def _prepare(self, tracker: keras.Metric | None) -> None:
        protection, model = self.protection, self.model
        lineage.note_origin(protection)
        protection.set_progress(started=True)
        protection.trained = None
        optimizers.prepare(model)
        if protection.progress.finished:
            freezing.warn_of_free_weights(model)
            protection.last_values()
        tasks.refresh_sites(protection)
        self.objective, self.increments = Objective(protection, tracker), Increments(protection)
        if protection.caches.step != self.objective.key:
            protection.caches.step, model.train_function = self.objective.key, None
        self.epoch_start = Checkpoint.before_loop(protection, True, self._is_one_batch)

    def _note_own_loss(self, logs: Any) -> None:
        """A loss that the model makes itself cannot be read, so its first value gives its scale."""
        paths = keras.tree.flatten_with_path(logs)
        named = [x for path, x in paths if path and "loss" in str(path[-1])]
        values = [abs(float(np.mean(backend.to_host(each)))) for each in named]
        if values and np.isfinite(values).all():
            scale = max(self.protection.state.own_loss_scale, *values)
            self.protection.commit(own_loss_scale=scale)

    @contextlib.contextmanager
    def _feeding(self) -> Iterator[None]:
        """The first task has no session, which would take the batches that are queued for it."""
        is_later = self.protection.progress.finished
        feeding = backend.feeding(self.model, self.from_arrays)
        with feeding if is_later else contextlib.nullcontext() as call:
            self._call_fed: Any = call
            yield

    @contextlib.contextmanager
    def _refitted_if_cut_short(self) -> Iterator[None]:
        """The steps that were taken stay, so they get their refit, unless they are to be undone."""
        try:
            yield
        except BaseException:
            if self._before is None and not self.terms.is_update:
                try:
                    self.refit()
                except Exception:  # The batch that stopped training is among the session's rows.
                    self.protection.session = None
            raise


def _free_original(model: keras.Model) -> None:
    """The model that `add_classes` copied is a cycle. A large one is worth a collection's time."""
    if sum(math.prod(each.shape) for each in structure.variables_of(model)) > 2**22:
        gc.collect()
