"""How a penalty reaches training: through the regularizer and the constraint of each weight."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import keras
from keras import ops

from keras_conceptor.backend.internals import Tensor
from keras_conceptor.state.progress import Progress
from keras_conceptor.state.records import Arrays

if TYPE_CHECKING:
    from keras_conceptor.state.site import Site


@dataclass
class Usage:
    """How a model is being run. All its parts share one, and it is never saved.

    Attributes:
        managed: This library is running the model, and adds the penalties itself.
        inferring: The last call of the model had `training=False`.
        by_hand: Code other than this library's has asked for a penalty.
        held: The `Manifest` that a plain Keras model has loaded, until it takes its tasks up.
        is_applied: A call that only reads has applied it. It stays held, for the next save.
    """

    managed: bool = False
    inferring: bool = False
    by_hand: bool = False
    held: Arrays = field(default_factory=dict)
    is_applied: bool = False

    def note_call(self, training: bool | None) -> None:
        """For a layer of the library's that is being called."""
        self.inferring = training is False
        if training:
            self.require_taken_up()

    def require_taken_up(self) -> None:
        if self.held:
            raise RuntimeError(
                "This plain Keras model has loaded finished tasks, and its own training would not "
                "protect them. Build it again, and call `keras_conceptor.begin_task(model)` before "
                "you load its weights."
            )


class Term(Protocol):
    """A part of the penalty."""

    progress: Progress
    usage: Usage

    def penalty(self) -> Tensor: ...


def keras_loss(term: Term) -> Tensor:
    """A term as `model.losses` should have it."""
    usage = term.usage
    if usage.managed:
        return ops.zeros(())
    if usage.inferring:
        # A trunk is often called with `training=False` while it trains, so the gradient stays.
        penalty = term.penalty() if term.progress.finished else ops.zeros(())
        usage.by_hand = True
        return penalty - ops.stop_gradient(penalty)
    usage.require_taken_up()
    term.progress.require_trainable()
    usage.by_hand = True
    return term.penalty()


class Function(keras.regularizers.Regularizer, keras.constraints.Constraint):
    """Keras 3.12 takes no plain function as a regularizer or a constraint."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self.function = function

    def __call__(self, weight: Tensor) -> Tensor:
        return self.function(weight)


class Guard(keras.regularizers.Regularizer):
    """The regularizer of a protected weight. It leads from the weight to its sites.

    The weight's own regularizer and constraint go on acting, on its increment.

    Attributes:
        splits: Training steps take the frozen part off the weight for a moment.
        is_split: It is off now, as far as Python can tell.
    """

    def __init__(self, variable: keras.Variable, own: keras.Regularizer | None) -> None:
        self.variable, self.own, self.own_constraint = variable, own, variable.constraint
        self.sites: list[Site] = []
        self.splits = self.is_split = False
        self.constraint = Function(self.constrain)
        variable.regularizer, variable.constraint = self, self.constraint
        all_guards.add(self)

    @property
    def frozen(self) -> keras.Variable | None:
        """The part of the weight that earlier tasks own."""
        pairs = (pair for site in self.sites for pair in site.pairs)
        return next((frozen for live, frozen in pairs if live is self.variable), None)

    def __call__(self, weight: Tensor) -> Tensor:
        total = ops.zeros((), keras.config.floatx())  # That of the loss, whatever the policy.
        for site in self.sites:
            if site.carrier is self.variable:
                total += ops.cast(site.keras_loss(), total.dtype)
        if self.own is not None:
            frozen = self.frozen
            own = self.own(weight if frozen is None else ops.subtract(weight, frozen))
            total += ops.cast(own, total.dtype)
        return total

    def constrain(self, weight: Tensor) -> Tensor:
        """Every Keras optimizer calls this, which is how a loop with no penalty is noticed."""
        self.require_penalty(
            "Add `sum(model.losses)` to the loss of your training loop. "
            "`keras_conceptor.rollback(model)` undoes this step."
        )
        if self.own_constraint is None:
            return weight
        frozen = 0.0 if self.frozen is None else ops.convert_to_tensor(self.frozen)
        return ops.add(frozen, self.own_constraint(ops.subtract(weight, frozen)))

    def require_penalty(self, remedy: str) -> None:
        progress, usage = self.sites[0].progress, self.sites[0].usage
        usage.require_taken_up()
        if (progress.finished or progress.pretrained) and not (usage.managed or usage.by_hand):
            raise RuntimeError(
                f"The protected weight '{self.variable.path}' is being trained with no penalty, "
                f"so earlier tasks would be forgotten. {remedy}"
            )

    def release(self) -> None:
        self.variable.regularizer, self.variable.constraint = self.own, self.own_constraint


all_guards: weakref.WeakSet[Guard] = weakref.WeakSet()


def guard_of(variable: keras.Variable) -> Guard | None:
    regularizer = getattr(variable, "regularizer", None)
    return regularizer if isinstance(regularizer, Guard) else None


def sites_on(variables: list[keras.Variable]) -> list[Site]:
    """The sites that protect any of these weights, each once."""
    guards = filter(None, map(guard_of, variables))
    return list({id(site): site for guard in guards for site in guard.sites}.values())
