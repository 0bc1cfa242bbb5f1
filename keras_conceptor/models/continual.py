"""Keras models that learn one task after another."""

import contextlib
import inspect
import itertools
import math
import threading
from collections.abc import Iterator
from typing import Any

import keras

from keras_conceptor import _keras, backend
from keras_conceptor._keras import Tensor
from keras_conceptor.consolidation import ending
from keras_conceptor.diagnostics.drift import warn_if_large
from keras_conceptor.models import loops
from keras_conceptor.models.files import Persistent
from keras_conceptor.observation import batches, forward
from keras_conceptor.protection import hooks, optimizers, snapshot, soundness, structure
from keras_conceptor.protection.state import Protection
from keras_conceptor.serving.export import export
from keras_conceptor.training import fitting, tasks

_FIT_ARGUMENTS = list(inspect.signature(keras.Model.fit).parameters)[1:]
# Or one thread could drop the traced function that another has just made.
_following = threading.RLock()


class Continual(Persistent):
    """What any Keras model gains by being protected."""

    #: A plain model with memories in it opens no task by itself, and its `loss` has the penalty.
    _is_plain = False
    _logs_penalty = True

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
        with snapshot.all_or_nothing(self) as before:
            history = self._protected_fit(before, args, kwargs)
        before.discard()  # After a `fit` of no steps, the train function still holds it.
        warn_if_large(Protection.of(self))
        return history

    def _protected_fit(
        self, before: snapshot.Snapshot, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> keras.callbacks.History:
        given = {**dict(zip(_FIT_ARGUMENTS, args, strict=False)), **kwargs}
        callbacks = given.get("callbacks")
        for callback in _listed(callbacks):
            if hasattr(callback, "open_task_of"):
                callback.open_task_of(self)
        protection, tracker = Protection.of(self), self._tracker_of_penalty()
        x = self._built_on(given.get("x"))
        call = fitting.Fit(_listed(callbacks), _pass_of(x, given.get("steps_per_epoch")))
        with (
            fitting.training(protection, given.get("y"), tracker, self._is_plain, call) as first,
            _led_by(first, callbacks, self) as joined,
            before.until_first_step(self),
        ):
            changes = {"x": x, "callbacks": joined}
            positional = [changes.pop(k, x) for k, x in zip(_FIT_ARGUMENTS, args, strict=False)]
            return super().fit(*positional, *args[len(positional) :], **{**kwargs, **changes})

    def train_on_batch(self, x: Any, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._built_on(x)
        protection, tracker = Protection.of(self), self._tracker_of_penalty()
        with (
            snapshot.around_one_batch(self),
            fitting.training(protection, y, tracker, self._is_plain, None),
        ):
            return super().train_on_batch(x, y, *args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """The loss and metrics of the selected task, without any penalty."""
        with self._inferring():
            return super().evaluate(*args, **kwargs)

    def test_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        with self._inferring():
            return super().test_on_batch(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self._inferring():
            return super().predict(*args, **kwargs)

    def stateless_call(self, trainable_variables: Any, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("return_losses"):
            loops.check_stateless_call(self, trainable_variables)
        return super().stateless_call(trainable_variables, *args, **kwargs)

    def predict_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        with soundness.Lifeline(self, trains=False).attached():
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

    def _built_on(self, x: Any) -> Any:
        """Builds the model, so that its weights can be covered. Returns the data, still whole."""
        if self.built or type(self).call is keras.Model.call:
            return x
        first = x
        if batches.is_stream(x):
            first, rest = itertools.tee(x)
            x = (each for each in rest)
        with contextlib.suppress(ValueError), backend.variable_scope(self):  # Keras will say why.
            for batch in itertools.islice(batches.Source(self, batches.Batch(first), 2, 1), 1):
                self(batch.x)
        return x

    def _tracker_of_penalty(self) -> keras.Metric | None:
        # Behind a function, where Keras does not take it for something to save.
        if self._logs_penalty and "_protection_tracker" not in vars(self):
            with backend.variable_scope(self):
                tracker = keras.metrics.Mean(name="penalty")
            _keras.set_untracked(self, "_protection_tracker", lambda: tracker)
        return self._protection_tracker() if self._logs_penalty else None

    @contextlib.contextmanager
    def _inferring(self) -> Iterator[None]:
        Protection.start(self)
        protection = Protection.of(self)
        if protection.is_fitting:
            _keras.take_state_back(self)
        with forward.managed(protection), _keras.overriding(self, "_is_inferring", True):
            if protection.is_fitting:
                yield
                return
            with _following:
                protection.follow(with_optimizer=False)
            with soundness.Lifeline(self, trains=False).attached():
                yield


def _pass_of(x: Any, steps_per_epoch: int | None) -> float | None:
    return None if steps_per_epoch is None else batches.length_of(x) or math.inf


def _listed(callbacks: Any) -> list[keras.callbacks.Callback]:
    if isinstance(callbacks, keras.callbacks.CallbackList):
        return list(callbacks.callbacks)
    return [each for each in keras.tree.flatten(callbacks) if each is not None]


@contextlib.contextmanager
def _led_by(
    first: list[keras.callbacks.Callback], callbacks: Any, model: keras.Model
) -> Iterator[Any]:
    """The argument for Keras. A `CallbackList` stays the same object, since it has settings."""
    if not isinstance(callbacks, keras.callbacks.CallbackList):
        yield first + _listed(callbacks)
        return
    for callback in first:
        callback.set_model(model)
    with _keras.overriding(callbacks, "callbacks", first + _listed(callbacks)):
        yield callbacks


class _Conceptor(Continual):
    def compile(self, *args: Any, **kwargs: Any) -> None:
        _keras.forget_metrics(self)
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
class ConceptorModel(_Conceptor, _keras.FunctionalModel):
    """The functional form of `ConceptorSequential`: `ConceptorModel(inputs, outputs)`."""

    # There is no constructor: Keras 3.12 would save no graph of a class that has one.
    @property
    def output_names(self) -> list[str]:
        return structure.output_names(self)

    @output_names.setter
    def output_names(self, names: list[str]) -> None:
        """Keras would name each output after its memory."""
