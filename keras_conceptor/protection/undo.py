"""The one way to undo: keeping an earlier state and the weights that go with it.

A call that fails, an epoch that diverges and `rollback` all end in `Checkpoint.restore`.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Self

import keras
import numpy as np
from keras import ops

from keras_conceptor import backend
from keras_conceptor.backend import internals, training_internals
from keras_conceptor.backend.interception import intercept, uninterrupted
from keras_conceptor.backend.internals import Tensor
from keras_conceptor.layers.base import TaskLayer
from keras_conceptor.protection import optimizers, resizing, soundness, structure
from keras_conceptor.protection.manifest import Manifest
from keras_conceptor.protection.protection import Protection
from keras_conceptor.state import guard
from keras_conceptor.state.continual import ContinualState
from keras_conceptor.state.records import Arrays

#: By `id`, a variable with the value that it is to have.
Values = dict[int, tuple[keras.Variable, Tensor]]


@dataclasses.dataclass(frozen=True)
class _Parts:
    """What a load, a `consolidate` or the start of a task may change beside values of variables.

    Attributes:
        sizes: The width of each layer that can have another.
        weights, optimizer: The variables in their places, where others may come to stand.
    """

    manifest: Manifest
    layers: list[tuple[TaskLayer, Arrays]]
    sizes: list[int]
    weights: list[tuple[keras.Layer, list[keras.Variable]]]
    optimizer: list[keras.Variable]
    trained: list[tuple[keras.Variable, np.ndarray]] | None


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A moment that a model can be put back to.

    Attributes:
        state: `None` if the model is to keep the one that it has by then.
        restarts: Whether the optimizer and the counts of the open task's data start again.
    """

    protection: Protection
    values: Values
    state: ContinualState | None = None
    parts: _Parts | None = None
    restarts: bool = False

    @classmethod
    def of_everything(cls, protection: Protection) -> Self:
        model = protection.model
        of_optimizers = [x for each in optimizers.of(model) for x in each.variables]
        parts = _Parts(
            Manifest.of(protection),
            [(layer, layer.get_state()) for layer in structure.layers_of(model, TaskLayer)],
            list(map(resizing.size_of, resizing.candidates(model))),
            [(layer, internals.own_weights(layer)) for layer in structure.weighted_layers(model)],
            of_optimizers,
            protection.trained,
        )
        values = _copies([*structure.variables_of(model), *of_optimizers])
        return cls(protection, values, protection.state, parts)

    @classmethod
    def before_loop(cls, protection: Protection, trains: bool, is_one_batch: bool) -> Self:
        """A JAX loop gives its arrays away to each step, so an error can leave the model none."""
        model = protection.model
        variables = [*optimizers.rate_variables(model), *_trained(model)] if trains else []
        if keras.backend.backend() == "jax":
            variables += model.variables
            variables += [x for each in optimizers.of(model) if trains for x in each.variables]
        copy = backend.copy if is_one_batch else backend.set_aside
        return cls(protection, _copies(variables, copy), restarts=trains)

    @classmethod
    def at_last_consolidate(cls, protection: Protection) -> Self:
        state, progress = protection.state, protection.progress
        closed = dataclasses.replace(
            progress,
            open=None,
            started=False,
            names=progress.names[: progress.finished],
            # A trunk's tasks are all that a model around it knows at first.
            selected=state.last_selected if state.losses else progress.last,
        )
        state = dataclasses.replace(state.without_unsettled(), progress=closed)
        values = {id(weight): (weight, value) for weight, value in protection.last_values()}
        return cls(protection, values, state, restarts=True)

    def renewed(self) -> Self:
        """With the weights as they are now."""
        present = _copies(_trained(self.protection.model))
        return dataclasses.replace(self, values=self.values | present)

    def restore(self) -> None:
        """It can be called again, also if it has failed."""
        protection, model = self.protection, self.protection.model
        with uninterrupted():
            training_internals.abandon_loop(model)
            for variable in _lost(model):
                variable.assign(ops.zeros(variable.shape, variable.dtype))
            for variable, value in self.values.values():
                _assign(variable, value)
            for each in _guards(model):
                each.is_split = False
            if self.parts is not None:
                self._restore_parts(self.parts)
            elif self.state is not None:
                resizing.match(protection, self.state.growth)
            if self.state is not None:
                protection.commit(self.state)
            if self.restarts:
                protection.forget_data()  # It may be what ruined the weights.
                optimizers.clear_state(model)

    def _restore_parts(self, parts: _Parts) -> None:
        protection, model = self.protection, self.protection.model
        with intercept(protection, "fitting", None):  # Widths may go back even within `fit`.
            resizing.match(protection, parts.manifest.state.growth, parts.sizes)
        for (layer, earlier), adapter in zip(parts.weights, parts.manifest.adapters, strict=True):
            if getattr(layer, "lora_enabled", False) and not adapter:  # A load has turned it on.
                internals.disable_lora(layer)
            for old, new in zip(earlier, internals.own_weights(layer), strict=False):
                if new is not old and new.shape == old.shape:
                    _assign(new, self.values[id(old)][1])
        parts.manifest.apply(protection)
        with backend.variable_scope(model):
            for layer, arrays in parts.layers:
                layer.set_state(arrays)
        protection.trained = parts.trained
        protection.follow()
        present = [x for each in optimizers.of(model) for x in each.variables]
        if [x.shape for x in present] == [x.shape for x in parts.optimizer]:
            for old, new in zip(parts.optimizer, present, strict=True):
                _assign(new, self.values[id(old)][1])
        else:  # It was not built then, or not for these weights.
            optimizers.clear_state(model)


@contextlib.contextmanager
def all_or_nothing(protection: Protection) -> Iterator[None]:
    """Puts everything back if the block fails or is interrupted."""
    checkpoint = Checkpoint.of_everything(protection)
    try:
        yield
    except BaseException:
        checkpoint.restore()
        raise


@contextlib.contextmanager
def surviving_errors(latest: Callable[[], Checkpoint]) -> Iterator[None]:
    """Around a loop of Keras's. If it fails, the weights stay as far as they came, if sound."""
    try:
        yield
    except BaseException as error:
        checkpoint = latest()
        model = checkpoint.protection.model
        with contextlib.suppress(RuntimeError):  # The arrays may be deleted.
            training_internals.take_state_back(model)
        is_lost = bool(_lost(model))
        # A TensorFlow graph can stop anywhere, and so while a weight lacks its frozen part.
        in_graph = any(cls.__name__ == "OpError" for cls in type(error).__mro__)
        is_torn = any(each.is_split or (in_graph and each.splits) for each in _guards(model))
        if is_lost or (checkpoint.restarts and (is_torn or soundness.ruined_weight(model))):
            checkpoint.restore()
        training_internals.abandon_loop(model)
        if is_lost and isinstance(error.__context__, KeyboardInterrupt):
            raise error.__context__ from None  # Keras's own tidying up tripped over the arrays.
        raise


def _trained(model: keras.Model) -> list[keras.Variable]:
    return [*structure.variables_of(model), *internals.seed_states(model)]


def _guards(model: keras.Model) -> list[guard.Guard]:
    return list(filter(None, map(guard.guard_of, structure.variables_of(model))))


def _lost(model: keras.Model) -> list[keras.Variable]:
    of_optimizers = (x for each in optimizers.of(model) for x in each.variables)
    variables = (*model.variables, *model.metrics_variables, *of_optimizers)
    return [each for each in variables if training_internals.is_lost(each)]


def _copies(
    variables: Iterable[keras.Variable], copy: Callable[[Tensor], Tensor] = backend.set_aside
) -> Values:
    unique = {id(each): each for each in variables}
    return {key: (x, copy(ops.convert_to_tensor(x))) for key, x in unique.items()}


def _assign(variable: keras.Variable, value: Tensor) -> None:
    variable.assign(value.copy() if isinstance(value, np.ndarray) else backend.copy(value))
