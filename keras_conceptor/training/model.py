"""Keras models that learn one task after another."""

import contextlib
import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
from keras import ops

from keras_conceptor import backend
from keras_conceptor.backend import internals, training_internals
from keras_conceptor.backend.interception import intercept
from keras_conceptor.backend.internals import Tensor
from keras_conceptor.consolidation import ending
from keras_conceptor.copying.export import export
from keras_conceptor.observation import batches, forward, naming
from keras_conceptor.protection import class_names, hooks, optimizers, structure, tasks
from keras_conceptor.protection.protection import Protection
from keras_conceptor.protection.undo import Checkpoint, surviving_errors
from keras_conceptor.replay.extras import FedBatch
from keras_conceptor.reviewing.drift import warn_if_large
from keras_conceptor.training import callbacks, checks, loops, own_step
from keras_conceptor.training.objective import showing
from keras_conceptor.training.run import Run
from keras_conceptor.training.saving import Persistent
from keras_conceptor.training.session import Terms

_FIT_ARGUMENTS = list(inspect.signature(keras.Model.fit).parameters)[1:]
# Or one thread could drop the traced function that another has just made.
_following = threading.RLock()


@dataclass(frozen=True)
class _StepWeights:
    """The sample weights of a protected step, which take the batch's extras to `compute_loss`."""

    sample_weight: Tensor
    batch: FedBatch | None


class _ClassNames:
    """The names of the classes in order: a list, a dict of lists by output, or `None`."""

    # It has no `__set__`, so that a model's own attribute of this name takes its place.
    def __get__(self, model: keras.Model | None, _: type) -> Any:
        return self if model is None else class_names.public(Protection.peek(model))


class Continual(Persistent):
    """What any Keras model gains by being protected."""

    #: A plain model with memories in it opens no task by itself, and its `loss` has the penalty.
    _is_plain = False
    _logs_penalty = True
    #: The call of `fit` or `train_on_batch` that is under way.
    _protection_run: Run | None = None

    class_names = _ClassNames()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.train_step is not Continual.train_step:
            cls.train_step = _protecting(cls.train_step)  # type: ignore[method-assign]

    def train_step(self, *arguments: Any) -> Any:
        """Keras's step, on the loss of `compute_loss`, with only the increments free to change.

        Each protected weight is the sum of a frozen part, which earlier tasks own, and this task's
        increment. The arguments are a batch, and on JAX the model's state before it.
        """
        run = self._protection_run
        if run is None or threading.get_ident() in run.threads_in_own_step:
            return super().train_step(*arguments)
        if self._makes_own_loss():
            return own_step.protected(run, super().train_step, arguments)
        state, data = arguments[:-1], arguments[-1]
        batch = data if isinstance(data, FedBatch) else None  # The first task has no extras.
        x, y, weights = keras.utils.unpack_x_y_sample_weight(batch.data if batch else data)
        with run.increments.only(state), run.objective.noting_features():
            return run.counted(super().train_step(*state, (x, y, _StepWeights(weights, batch))))

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        """The task's loss. In a step, its gradient is that of the whole objective.

        That is the loss on the new data, the layers' penalties and replay, as one number.
        """
        run = self._protection_run
        if run is None or not isinstance(sample_weight, _StepWeights):
            return super().compute_loss(x, y, y_pred, sample_weight, training)
        weights, batch, objective = sample_weight.sample_weight, sample_weight.batch, run.objective
        loss = new = super().compute_loss(x, y, y_pred, weights, training)
        if batch and objective.shifts:
            loss_of = functools.partial(
                super().compute_loss, x, y, sample_weight=weights, training=training
            )
            with forward.uncounted(self.metrics):
                shifted, distilled = objective.shifted(y_pred, batch, loss_of)
                new = loss_of(shifted)
            new = new + ops.cast(distilled, loss.dtype)
        if batch:
            new = new * ops.cast(batch.extras.new_weight, loss.dtype)
        penalty = objective.penalty(batch) / backend.num_replicas()
        penalty = ops.cast(penalty, loss.dtype)
        return showing(loss + penalty if self._is_plain else loss, new + penalty)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        if isinstance(sample_weight, _StepWeights):
            sample_weight = sample_weight.sample_weight
        return super().compute_metrics(x, y, y_pred, sample_weight)

    def make_train_function(self, force: bool = False) -> None:
        if self.train_function is not None and not force:
            return
        super().make_train_function(force=True)
        function = self.train_function

        def train_function(*arguments: Any) -> Any:
            if (run := self._protection_run) is not None:
                return run.execute(function, *arguments)
            Protection.of(self).caches.step = None  # What this traces is not a protected step.
            return function(*arguments)

        self.train_function: Any = train_function

    @property
    def num_tasks(self) -> int:
        """The number of finished tasks."""
        return Protection.of(self).progress.finished

    @property
    def open_task(self) -> int | None:
        """The task that `fit` would go on training, or `None` if it would begin a new one."""
        return Protection.of(self).progress.open

    @property
    def selected_task(self) -> int:
        return Protection.of(self).progress.selected

    @property
    def task_names(self) -> list[str | None]:
        progress = Protection.of(self).progress
        return [progress.name(task) for task in range(progress.count)]

    def begin_task(self, name: int | str | None = None, units: int | None = None) -> int:
        """Opens the next task, or reopens a finished one. See `keras_conceptor.begin_task`."""
        return tasks.begin_task(Protection.of(self), name, units)

    def select_task(self, task: int | str) -> None:
        """Picks, by number or name, the head that `predict`, `evaluate` and `export` use."""
        tasks.select_task(Protection.of(self), task)

    def consolidate(self, x: Any, y: Any = None, keep: int = 0, **options: Any) -> None:
        """Ends the open task, given its inputs. See `keras_conceptor.consolidate`."""
        ending.consolidate(self, x, y, keep, **options)

    def export(self, filepath: Any, format: str = "tf_saved_model", **kwargs: Any) -> None:
        """Writes the model for inference only. See `keras_conceptor.export`."""
        export(self, filepath, format, **kwargs)

    def quantize(self, *args: Any, **kwargs: Any) -> None:
        """Raises. Quantize the stock model that `keras_conceptor.strip` returns."""
        hooks.refuse_quantize(self)

    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Trains the open task, or a new one if none is open. It takes all of Keras's arguments.

        After the first `consolidate` it minimizes an estimate of the loss on all data so far, and
        ends by refitting the last layer. If it fails before its first step, nothing has changed.

        ```python
        model.fit(new_x, new_y, epochs=5)
        model.consolidate(new_x, new_y)
        ```

        Returns:
            Keras's `History`. Its `loss` is the task's own, and `penalty` is logged apart.
        """
        history = self._fit(Terms(), args, kwargs)
        warn_if_large(Protection.of(self))
        return history

    def _fit(
        self, terms: Terms, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> keras.callbacks.History:
        """`fit`, on the terms that `update` may set."""
        if Protection.of(self).state.class_names:
            args, kwargs = (), self._with_numbers(keras.Model.fit, args, kwargs)
        named = {**dict(zip(_FIT_ARGUMENTS, args, strict=False)), **kwargs}
        x = self._built_on(named.get("x"), named.get("y"))
        run, theirs = Run(Protection.of(self), terms), named.get("callbacks")
        run.from_arrays = named.get("y") is not None
        with run.undone_without_a_step():
            for callback in callbacks.listed(theirs):
                if hasattr(callback, "open_task_of"):
                    callback.open_task_of(self)
            checks.require_trainable(run.protection)
            if named.get("y") is not None:
                checks.require_labels_of_arrays(run.protection, named["y"])
            with (
                self._training(run),
                callbacks.with_ours(run, theirs, x, named.get("steps_per_epoch")) as joined,
            ):
                changes = {"x": x, "callbacks": joined}
                first = [changes.pop(k, x) for k, x in zip(_FIT_ARGUMENTS, args, strict=False)]
                return super().fit(*first, *args[len(first) :], **{**kwargs, **changes})

    def train_on_batch(self, x: Any, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        y = naming.numbers(self, y)
        if "class_weight" in kwargs:
            kwargs["class_weight"] = naming.by_number(self, kwargs["class_weight"])
        self._built_on(x, y)
        run = Run(protection := Protection.of(self), Terms(), is_one_batch=True)
        # A batch that goes on with a task changes nothing before its step, and needs no copy.
        goes_on = protection.progress.started and protection.trained is None
        with contextlib.nullcontext() if goes_on else run.undone_without_a_step():
            checks.require_trainable(protection)
            with self._training(run):
                session = run.open_session() if protection.progress.finished else None
                if session is not None:
                    session.refit.resume()
                logs = super().train_on_batch(x, y, *args, **kwargs)
                run.require_sound()
                if session is not None:
                    session.note()
                run.refit(exact=False)
                return logs

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """The loss and metrics of the selected task, without any penalty."""
        with self._inferring():
            if Protection.of(self).state.class_names:
                args, kwargs = (), self._with_numbers(keras.Model.evaluate, args, kwargs)
            return super().evaluate(*args, **kwargs)

    def test_on_batch(self, x: Any, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        with self._inferring(is_one_batch=True):
            return super().test_on_batch(x, naming.numbers(self, y), *args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self._inferring():
            return super().predict(*args, **kwargs)

    def stateless_call(self, trainable_variables: Any, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("return_losses"):
            loops.check_stateless_call(self, trainable_variables)
        return super().stateless_call(trainable_variables, *args, **kwargs)

    def predict_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        with self._surviving_errors(is_one_batch=True):
            return super().predict_on_batch(*args, **kwargs)

    @property
    def metrics(self) -> list[keras.Metric]:
        tracker = self._tracker_of_penalty() if self.compiled else None
        return [*super().metrics, *([] if tracker is None else [tracker])]

    def get_metrics_result(self) -> dict[str, Tensor]:
        results = super().get_metrics_result()
        if vars(self).get("_is_inferring") and self._logs_penalty:
            results.pop("penalty", None)
        return results

    def _with_numbers(
        self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        """The arguments of `fit` or `evaluate` by name, with numbers for the names of classes."""
        named = (
            dict(zip(list(inspect.signature(method).parameters)[1:], args, strict=False)) | kwargs
        )
        named["x"], named["y"] = naming.prepared(self, named.get("x"), named.get("y"))
        changes: dict[str, Any] = {
            "validation_data": naming.prepared_tuple,
            "class_weight": naming.by_number,
        }
        return named | {key: changes[key](self, named[key]) for key in changes if key in named}

    def _makes_own_loss(self) -> bool:
        """Whether a subclass has its own form of a method that a step's weights would pass."""
        cls, usual = type(self), getattr(keras.Model, "compute_loss_and_updates", None)
        return (
            cls.compute_loss is not Continual.compute_loss
            or cls.compute_metrics is not Continual.compute_metrics
            or getattr(cls, "compute_loss_and_updates", None) is not usual
        )

    @contextlib.contextmanager
    def _training(self, run: Run) -> Iterator[None]:
        opens_task = not self._is_plain or run.terms.is_update
        tracker = self._tracker_of_penalty()
        with run.training(opens_task, tracker), intercept(self, "_protection_run", run):
            yield

    def _surviving_errors(self, is_one_batch: bool) -> contextlib.AbstractContextManager[None]:
        checkpoint = Checkpoint.before_loop(Protection.start(self), False, is_one_batch)
        return surviving_errors(lambda: checkpoint)

    def _built_on(self, x: Any, y: Any) -> Any:
        """Builds the model, so that its weights can be covered. Returns the data, still whole."""
        if self.built or type(self).call is keras.Model.call:
            return x
        first = x
        if batches.is_stream(x):
            first, rest = itertools.tee(x)
            x = (each for each in rest)
        with contextlib.suppress(ValueError), backend.variable_scope(self):  # Keras will say why.
            for batch in itertools.islice(batches.Source(self, batches.Batch(first, y), 2, 1), 1):
                self(batch.x)
        return x

    def _tracker_of_penalty(self) -> keras.Metric | None:
        # Behind a function, where Keras does not take it for something to save.
        if self._logs_penalty and "_protection_tracker" not in vars(self):
            with backend.variable_scope(self):
                tracker = keras.metrics.Mean(name="penalty")
            internals.set_untracked(self, "_protection_tracker", lambda: tracker)
        return self._protection_tracker() if self._logs_penalty else None

    @contextlib.contextmanager
    def _inferring(self, is_one_batch: bool = False) -> Iterator[None]:
        Protection.start(self)
        protection = Protection.of(self)
        if protection.is_fitting:
            training_internals.take_state_back(self)
        with forward.managed(protection), intercept(self, "_is_inferring", True):
            if protection.is_fitting:
                yield
                return
            with _following:
                protection.follow(with_optimizer=False)
            with self._surviving_errors(is_one_batch):
                yield


def _protecting(step: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a subclass's own `train_step`, which need not call any other."""

    @functools.wraps(step)
    def train_step(self: Continual, *arguments: Any, **kwargs: Any) -> Any:
        run = self._protection_run
        if run is None or threading.get_ident() in run.threads_in_own_step:
            return step(self, *arguments, **kwargs)
        return own_step.protected(run, functools.partial(step, self), arguments)

    return train_step


class _Conceptor(Continual):
    def compile(self, *args: Any, **kwargs: Any) -> None:
        training_internals.forget_metrics(self)
        super().compile(*args, **kwargs)
        optimizers.prepare(self)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        optimizers.follow(self)


@keras.saving.register_keras_serializable("keras_conceptor")
class ConceptorSequential(_Conceptor, keras.Sequential):
    """A `keras.Sequential` that learns one task after another.

    Its training step splits each protected weight into a frozen part and an increment. The
    optimizer's weight decay and the layer's constraints act on the increment alone.

    ```python
    for x, y in tasks:
        model.fit(x, y)
        model.consolidate(x)
    ```
    """


@keras.saving.register_keras_serializable("keras_conceptor")
class ConceptorModel(_Conceptor, internals.FunctionalModel):
    """The functional form of `ConceptorSequential`: `ConceptorModel(inputs, outputs)`."""

    # There is no constructor: Keras 3.12 would save no graph of a class that has one.
    @property
    def output_names(self) -> list[str]:
        return structure.output_names(self)

    @output_names.setter
    def output_names(self, names: list[str]) -> None:
        """Keras would name each output after its memory."""
