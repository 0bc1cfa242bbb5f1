"""The one object that owns a model's tasks."""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any, Protocol

import keras
import numpy as np

from keras_conceptor import backend
from keras_conceptor.backend import internals, training_internals
from keras_conceptor.layers import TaskHeads
from keras_conceptor.layers.base import TaskLayer
from keras_conceptor.protection import hooks, optimizers, structure
from keras_conceptor.protection.coverage import Coverage
from keras_conceptor.state.continual import ContinualState
from keras_conceptor.state.guard import Usage
from keras_conceptor.state.progress import Progress
from keras_conceptor.state.site import Site


class OpenTask(Protocol):
    """What the open task has gathered from its data: see `training.session`."""

    def refit_layers(self, exact: bool = True) -> None: ...


@dataclasses.dataclass
class Caches:
    """What has been traced, and for which model. None of it is saved, and all can be made again.

    Attributes:
        functions: By name, a key, the compiled function, and the variables that it was made for.
        shapes: The outputs' shapes, by the inputs' and the model's growth.
        step, widths, outline: What the train function, the metrics and all traces were made for.
        outlined: The variables of `outline`, so that no new one can take the `id` of one.
    """

    functions: dict[str, tuple[object, Any, list[keras.Variable]]] = dataclasses.field(
        default_factory=dict
    )
    shapes: dict[Hashable, list[tuple[int, ...]]] = dataclasses.field(default_factory=dict)
    step: object = None
    widths: object = None
    outline: object = None
    outlined: list[keras.Variable] = dataclasses.field(default_factory=list)


class Protection:
    """What a model remembers. Get it with `Protection.of(model)`.

    The statistics of each weight are in its site, which the weight's regularizer leads to, so they
    stay with a layer that moves into another model. All else is here.

    Attributes:
        state: Its tasks. Only `commit` puts another in its place.
        coverage: The arguments of `protect`, if that made the model.
        earlier_values: By `id`, each weight that no site anchors, with its value at the last
            `consolidate`. One that is missing has not changed since.
        trained: The weights as training left them, while `blend` has others in their place.
        fitting: While `fit` runs, the `Progress.moment` at which it began.
    """

    def __init__(self, model: keras.Model) -> None:
        self.model, self.state = model, ContinualState()
        self.usage, self.caches = Usage(), Caches()
        self.coverage: Coverage | None = None
        self.earlier_values: dict[int, tuple[keras.Variable, np.ndarray]] = {}
        self.trained: list[tuple[keras.Variable, np.ndarray]] | None = None
        self.session: OpenTask | None = None
        self.fitting: tuple[int, int | None] | None = None

    @classmethod
    def of(cls, model: keras.Model) -> "Protection":
        """All parts then have the progress that has come furthest: new heads join their trunk."""
        if not (parts := _parts_of(model)):
            raise ValueError(
                f"Model '{model.name}' has no ConceptorMemory, TaskHeads or RidgeHead, so it has "
                "no tasks. `keras_conceptor.protect(model)` makes a protected copy of it."
            )
        protection = cls.start(model)
        if any(x.progress != protection.progress or x.usage is not protection.usage for x in parts):
            furthest = max([protection, *parts], key=_distance)
            holding = (part.usage for part in parts if part.usage.held)
            protection.usage = next(holding, furthest.usage)
            protection.commit(progress=furthest.progress)
        return protection

    @classmethod
    def start(cls, model: keras.Model) -> "Protection":
        if "_protection" not in vars(model):
            internals.set_untracked(model, "_protection", cls(model))
        return vars(model)["_protection"]

    @staticmethod
    def peek(layer: keras.Layer) -> "Protection | None":
        return vars(layer).get("_protection")

    @property
    def progress(self) -> Progress:
        return self.state.progress

    @property
    def is_fitting(self) -> bool:
        return self.fitting is not None

    @property
    def heads(self) -> list[TaskHeads]:
        return structure.layers_of(self.model, TaskHeads)

    def commit(self, state: ContinualState | None = None, **changes: Any) -> None:
        """Makes this the model's state, or the present one with these changes."""
        is_passed_on = state is not None or "progress" in changes
        self.state = dataclasses.replace(self.state, **changes) if state is None else state
        for part in _parts_of(self.model) if is_passed_on else ():
            part.usage = self.usage
            if not isinstance(part, Protection):
                part.progress = self.progress
            elif part is not self:
                part.state = dataclasses.replace(part.state, progress=self.progress)
            if isinstance(part, TaskLayer):
                with backend.variable_scope(self.model):
                    part.follow_progress()

    def set_progress(self, **changes: Any) -> None:
        self.commit(progress=dataclasses.replace(self.progress, **changes))

    def forget_data(self) -> None:
        """Drops the counts and the sample of the open task's data."""
        self.session = None
        self.commit(tally={})

    def head_key(self, task: int | None = None) -> int:
        """The head of a task, or of the selected one. All tasks of a shared head have 0."""
        return (self.progress.selected if task is None else task) if self.heads else 0

    def coverages(self) -> list[tuple[keras.Model, Coverage]]:
        nested = filter(None, map(self.peek, internals.all_layers(self.model)))
        return [(each.model, each.coverage) for each in nested if each.coverage is not None]

    def cover(self) -> None:
        with backend.variable_scope(self.model):
            for model, coverage in self.coverages():
                coverage.extend(model)
        Protection.of(self.model)

    def last_values(self) -> list[tuple[keras.Variable, np.ndarray]]:
        """Each weight but the heads', with its value at the last `consolidate`."""
        anchored: dict[int, np.ndarray | None] = {}
        for site in structure.sites_of(self.model):
            if len(site.guarded) == len(site.weights):  # Under LoRA the anchor is a sum.
                anchored |= dict(zip(map(id, site.weights), site.anchor, strict=False))
        for layer in structure.layers_of(self.model, TaskLayer):
            anchored |= dict.fromkeys(map(id, internals.own_weights(layer)))
        weights = structure.variables_of(self.model)
        self.earlier_values = {
            id(weight): self.earlier_values.get(id(weight)) or (weight, np.array(weight))
            for weight in weights
            if id(weight) not in anchored
        }
        pairs = [self.earlier_values.get(id(w)) or (w, anchored[id(w)]) for w in weights]
        return [(weight, value) for weight, value in pairs if value is not None]

    def assign(self, values: Iterable[tuple[keras.Variable, np.ndarray]]) -> None:
        """Sets weights, and renews what layers and traced functions have cached of them."""
        for weight, value in values:
            weight.assign(value.copy())
        self.follow(with_optimizer=False)

    def follow(self, with_optimizer: bool = True) -> None:
        """Brings the optimizer, the metrics and the traced functions up to date with the model."""
        model = self.model
        hooks.install(self)
        widths = [*(heads.widths()[:2] for heads in self.heads), *self.state.growth]
        arguments = training_internals.compile_arguments(model)
        if arguments and self.caches.widths not in (None, widths):
            training_internals.forget_metrics(model)
            optimizers.renew_metrics(model, {**arguments, "optimizer": model.optimizer})
        self.caches.widths = widths
        variables = model.variables
        flags = [(id(each), each.trainable) for each in (*variables, *internals.all_layers(model))]
        outline = (flags, internals.refresh_normalizations(model), list(self.state.growth))
        if (with_optimizer and optimizers.follow(model)) or self.caches.outline != outline:
            training_internals.forget_traces(model)
            if self.is_fitting:
                model.make_train_function()
        self.caches.outline, self.caches.outlined = outline, variables


def _parts_of(model: keras.Model) -> list[TaskLayer | Site | Protection]:
    nested = filter(None, map(Protection.peek, internals.all_layers(model)))
    return [*structure.layers_of(model, TaskLayer), *structure.sites_of(model), *nested]


def _distance(part: TaskLayer | Site | Protection) -> tuple[int, ...]:
    progress = part.progress
    begun = (progress.pretrained, progress.started, any(progress.names))
    return (progress.finished, progress.count, *begun, part.usage.managed, part.usage.by_hand)
