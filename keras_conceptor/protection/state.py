"""The one object that owns a model's tasks."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from keras_conceptor import _keras, backend
from keras_conceptor.layers import TaskHeads
from keras_conceptor.layers.base import TaskLayer
from keras_conceptor.memory.progress import Ledger, Progress
from keras_conceptor.memory.records import State
from keras_conceptor.protection import hooks, optimizers, structure
from keras_conceptor.protection.coverage import Coverage


@dataclasses.dataclass
class Notes:
    """Small facts about finished tasks, in a form that JSON holds.

    Attributes:
        losses: By head, how the loss of each output was read. A shared head is "0".
        unit: The scale of the loss in which the statistics are kept; 0 if not known.
        own_scale: The largest first loss that a model with no compiled loss has logged.
        rows: The rows of the largest task, which count as 1; 0 if not known.
        strength: The factor that `consolidate` last measured.
        selected: The task that was selected at the last `consolidate`.
        inputs, outputs: The model's, as serialized symbolic tensors.
        growth: The changes of shape, in order. The first `settled` were consolidated.
        trunk: The last layer of the frozen part behind which the inputs are described, if any.
        tally: The counts of the open task's labels: see `replay.tally`.
    """

    losses: dict[str, list[dict[str, Any]]] = dataclasses.field(default_factory=dict)
    unit: float = 0.0
    own_scale: float = 0.0
    rows: float = 0.0
    strength: float = 1.0
    selected: int = 0
    inputs: Any = None
    outputs: Any = None
    growth: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    settled: int = 0
    trunk: str | None = None
    tally: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Terms:
    """What `update` asks of one `fit`.

    Attributes:
        fading: The factor, from 0 to 1, by which finished tasks count.
        least_weight: What the new data counts at least, if the largest task counts 1.
        is_reviewed: Whether a review follows, so that `fit` need not warn.
    """

    fading: float = 1.0
    least_weight: float = 0.0
    is_reviewed: bool = False


@dataclasses.dataclass
class Caches:
    """What has been traced, and for which model. None of it is saved, and all can be made again.

    Attributes:
        functions: By name, a key, the compiled function, and the variables that it was made for.
        shapes: The outputs' shapes, by the inputs' and the model's growth.
        step, widths, outline: What the train function, the metrics and all traces were made for.
        outlined: The variables of `outline`, so that no new one can take the `id` of one.
        stock_fit: The `history` of a plain model's `fit`, and the moment at which that began.
    """

    functions: dict[str, tuple[Any, Any, list[keras.Variable]]] = dataclasses.field(
        default_factory=dict
    )
    shapes: dict[Any, list[tuple[int, ...]]] = dataclasses.field(default_factory=dict)
    step: Any = None
    widths: list[Any] | None = None
    outline: Any = None
    outlined: list[keras.Variable] = dataclasses.field(default_factory=list)
    stock_fit: tuple[Any, tuple[int, int | None]] | None = None


class Protection:
    """What a model remembers. Get it with `Protection.of(model)`.

    The statistics of each weight are in its site, which the weight's regularizer leads to, so they
    stay with a layer that moves into another model. All else is here.

    Attributes:
        coverage: The arguments of `protect`, if that made the model.
        checkpoint: By `id`, each weight that no site anchors, with its value at the last
            `consolidate`. One that is missing has not changed since.
        summary: What stands in for the old data: see `replay.memory`.
        lineage: Where the model came from: see `lineage`.
        trained: The weights as training left them, while `blend` has others in their place.
        fitting: While `fit` runs, the `Progress.moment` at which it began.
        trainings: The number of training calls that have taken a step.
        session: What the open task has gathered from its data: see `training.session`.
    """

    def __init__(self, model: keras.Model) -> None:
        self.model, self.ledger, self.notes = model, Ledger(), Notes()
        self.coverage: Coverage | None = None
        self.checkpoint: dict[int, tuple[keras.Variable, np.ndarray]] = {}
        self.summary: State = {}
        self.lineage: State = {}
        self.trained: list[tuple[keras.Variable, np.ndarray]] | None = None
        self.session: Any = None
        self.trainings = 0
        self.terms, self.caches = Terms(), Caches()
        self.fitting: tuple[int, int | None] | None = None

    @classmethod
    def of(cls, model: keras.Model) -> "Protection":
        """All parts then share the ledger that has come furthest: new heads join their trunk."""
        parts: list[Any] = [*structure.layers_of(model, TaskLayer), *structure.sites_of(model)]
        parts += filter(None, map(cls.peek, _keras.all_layers(model)))
        if not parts:
            raise ValueError(
                f"Model '{model.name}' has no ConceptorMemory, TaskHeads or RidgeHead, so it has "
                "no tasks. `keras_conceptor.protect(model)` makes a protected copy of it."
            )
        protection = cls.start(model)
        if any(part.ledger is not protection.ledger for part in parts):
            ledger = max((part.ledger for part in parts), key=_distance)
            for part in (*parts, protection):
                part.ledger = ledger
        return protection

    @classmethod
    def start(cls, model: keras.Model) -> "Protection":
        if "_protection" not in vars(model):
            _keras.set_untracked(model, "_protection", cls(model))
        return vars(model)["_protection"]

    @staticmethod
    def peek(layer: keras.Layer) -> "Protection | None":
        return vars(layer).get("_protection")

    @property
    def progress(self) -> Progress:
        return self.ledger.progress

    @property
    def is_fitting(self) -> bool:
        return self.fitting is not None

    @property
    def heads(self) -> list[TaskHeads]:
        return structure.layers_of(self.model, TaskHeads)

    def refit(self, exact: bool = True) -> None:
        """Refits the last layers, if they have trained since. Only training calls this."""
        if self.session is not None:
            self.session.refit.run(exact)

    def forget_data(self) -> None:
        """Drops the counts and the sample of the open task's data."""
        self.notes.tally, self.session = {}, None

    def head_key(self, task: int | None = None) -> str:
        return str((self.progress.selected if task is None else task) if self.heads else 0)

    def set_progress(self, **changes: Any) -> None:
        self.ledger.progress = dataclasses.replace(self.progress, **changes)
        with backend.variable_scope(self.model):
            for layer in structure.layers_of(self.model, TaskLayer):
                layer.follow_progress()

    def coverages(self) -> list[tuple[keras.Model, Coverage]]:
        found = filter(None, map(self.peek, _keras.all_layers(self.model)))
        return [(each.model, each.coverage) for each in found if each.coverage is not None]

    def cover(self) -> None:
        with backend.variable_scope(self.model):
            for model, coverage in self.coverages():
                coverage.extend(model)
        Protection.of(self.model)

    def last_values(self) -> list[tuple[keras.Variable, np.ndarray]]:
        """Each weight but the heads', with its value at the last `consolidate`."""
        anchored: dict[int, Any] = {}
        for site in structure.sites_of(self.model):
            if len(site.guarded) == len(site.weights):  # Under LoRA the anchor is a sum.
                anchored |= dict(zip(map(id, site.weights), site.anchor, strict=False))
        for layer in structure.layers_of(self.model, TaskLayer):
            anchored |= dict.fromkeys(map(id, _keras.own_weights(layer)))
        weights = structure.variables_of(self.model)
        self.checkpoint = {
            id(weight): self.checkpoint.get(id(weight)) or (weight, np.array(weight))
            for weight in weights
            if id(weight) not in anchored
        }
        pairs = [self.checkpoint.get(id(w)) or (w, anchored[id(w)]) for w in weights]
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
        widths = [*(heads.widths()[:2] for heads in self.heads), *self.notes.growth]
        arguments = _keras.compile_arguments(model)
        if arguments and self.caches.widths not in (None, widths):
            _keras.forget_metrics(model)
            optimizers.renew_metrics(model, {**arguments, "optimizer": model.optimizer})
        self.caches.widths = widths
        variables = model.variables
        flags = [(id(each), each.trainable) for each in (*variables, *_keras.all_layers(model))]
        outline = (flags, _keras.refresh_normalizations(model), list(self.notes.growth))
        if (with_optimizer and optimizers.follow(model)) or self.caches.outline != outline:
            _keras.forget_traces(model)
            if self.is_fitting:
                model.make_train_function()
        self.caches.outline, self.caches.outlined = outline, variables


def _distance(ledger: Ledger) -> tuple[int, ...]:
    progress = ledger.progress
    begun = (progress.pretrained, progress.started, any(progress.names))
    return (progress.finished, progress.count, *begun, ledger.by_hand)
