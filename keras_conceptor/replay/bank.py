"""The whole-model term of the penalty: inputs and targets that are made ahead, a slice a step."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_conceptor import _keras, backend
from keras_conceptor._keras import Tensor
from keras_conceptor.memory import guard
from keras_conceptor.protection import structure
from keras_conceptor.protection.state import Protection
from keras_conceptor.replay import answers
from keras_conceptor.sites.taps import all_of

#: From the model's answers, a slice of each target and the fixed arrays, the mean loss.
Objective = Callable[[answers.Answers, list[Tensor], list[Tensor]], Tensor]


class Rehearsal:
    """Its variables keep their shapes from task to task where they can, to spare a new trace.

    Attributes:
        key: Differs between two rehearsals that would trace differently.
    """

    def __init__(self, protection: Protection) -> None:
        self.protection, self.ledger = protection, protection.ledger
        self.groups: dict[str, list[keras.Variable]] = {}
        self.key: Any = None
        self.objective: Objective | None = None
        self.trains_as_fit = self.is_running = False

    @property
    def variables(self) -> list[keras.Variable]:
        return [variable for group in self.groups.values() for variable in group]

    def fill(
        self, entries: list[np.ndarray], targets: list[np.ndarray], per_step: int, capacity: int
    ) -> None:
        def by_step(array: np.ndarray) -> np.ndarray:
            array = array.astype(np.int32) if array.dtype.kind in "biu" else array
            slices = np.zeros((capacity // per_step, per_step, *array.shape[1:]), array.dtype)
            slices.reshape(-1, *array.shape[1:])[: len(array)] = array
            return slices

        self.dtypes = [array.dtype.name for array in entries]
        self.store("entries", list(map(by_step, entries)))
        self.store("targets", list(map(by_step, targets)))
        self.store("steps", [np.array(len(entries[0]) // per_step, np.int32)])

    def store(self, name: str, arrays: list[np.ndarray]) -> None:
        arrays = [
            each.astype(np.float32, copy=False) if each.dtype.kind == "f" else each
            for each in arrays
        ]
        known = self.groups.get(name, [])
        if [tuple(each.shape) for each in known] == [each.shape for each in arrays]:
            for variable, array in zip(known, arrays, strict=True):
                variable.assign(array)
            return
        options = {"trainable": False, "autocast": False, "name": f"conceptor_{name}"}
        self.groups[name] = [keras.Variable(x, dtype=x.dtype.name, **options) for x in arrays]

    def penalty(self) -> Tensor:
        assert self.objective is not None
        # Sites that train count the steps, and files keep their count.
        clocks = [
            site.clock
            for site in structure.matrices_of(self.protection.model)
            if site.carrier is not None
        ]
        turn = (
            ops.mod(ops.cast(clocks[0].value[1], "int32"), self.groups["steps"][0]) if clocks else 0
        )
        entries, targets = (
            [backend.row(x.value, turn) for x in self.groups[k]] for k in ("entries", "targets")
        )
        entries = [
            x if dtype == "int64" else ops.cast(x, dtype)
            for x, dtype in zip(entries, self.dtypes, strict=True)
        ]
        # Dropout makes replicas wait for each other, which they must not do inside this block.
        is_alone = backend.num_replicas() == 1
        with _keras.overriding(self, "is_running", True), _uncounted(self.protection.model):
            found = answers.run(self.protection, entries, self.trains_as_fit and is_alone)
        weight, *fixed = (each.value for each in self.groups["fixed"])
        return weight * self.objective(found, targets, fixed)

    def shaping_the_step(self) -> contextlib.AbstractContextManager[None]:
        """If there is a mask of classes, the step's own loss is among those alone."""
        layer = answers.last_layer(self.protection)
        if layer is None or not self.groups.get("mask"):
            return contextlib.nullcontext()
        activation, (mask,) = layer.activation, self.groups["mask"]

        def masked(logits: Tensor) -> Tensor:
            if guard.current_step.get() is not None and not self.is_running:
                lowest = ops.stop_gradient(ops.min(logits, axis=-1, keepdims=True))
                logits = ops.where(guard.read(mask) > 0, logits, lowest - 20)
            return activation(logits)

        return _keras.overriding(layer, "activation", masked)


def _uncounted(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    """A metric that a layer updates is of the user's data, not of what is rehearsed."""
    metrics = {id(metric): metric for metric in model.metrics}.values()
    return all_of([_keras.overriding(x, "update_state", lambda *_, **__: None) for x in metrics])
