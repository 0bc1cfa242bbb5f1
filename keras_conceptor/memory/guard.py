"""How a penalty reaches training: through the regularizer and the constraint of each weight."""

import contextvars
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import keras
from keras import ops

from keras_conceptor._keras import Tensor
from keras_conceptor.memory.progress import Ledger


class Term(Protocol):
    """A part of the penalty."""

    ledger: Ledger

    def penalty(self) -> Tensor: ...


@dataclass
class Step:
    """A training step that this library is running.

    Attributes:
        gradients: By the `id` of a weight, the penalty's gradient, until an optimizer takes it.
        values: By `id`, the values of variables that a stateless step cannot read directly.
        shown: By the `id` of a term, the value to show in `model.losses`, if any.
        scale: The factor on penalties that are in the units of the loss.
        own_scale: The factor on the gradient of the step's own loss, if there is one.
        extras: What came with the batch: see `training.session`.
    """

    gradients: dict[int, Tensor]
    values: dict[int, Tensor]
    shown: dict[int, Tensor]
    scale: Tensor = 1.0
    own_scale: Tensor | None = None
    extras: Any = None


current_step: contextvars.ContextVar[Step | None] = contextvars.ContextVar("step", default=None)


def read(variable: keras.Variable) -> Tensor:
    step = current_step.get()
    found = None if step is None else step.values.get(id(variable))
    return ops.convert_to_tensor(variable) if found is None else found


def keras_loss(term: Term) -> Tensor:
    """A term as `model.losses` should have it."""
    ledger = term.ledger
    if ledger.managed:
        step = current_step.get()
        return ops.zeros(()) if step is None else step.shown.get(id(term), ops.zeros(()))
    if ledger.inferring:
        # A trunk is often called with `training=False` while it trains, so the gradient stays.
        penalty = term.penalty() if ledger.progress.finished else ops.zeros(())
        ledger.by_hand = True
        return penalty - ops.stop_gradient(penalty)
    ledger.progress.require_trainable()
    ledger.by_hand = True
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

    def __init__(self, variable: keras.Variable, own: Any) -> None:
        self.variable, self.own, self.own_constraint = variable, own, variable.constraint
        self.sites: list[Any] = []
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
        frozen = 0.0 if self.frozen is None else read(self.frozen)
        return ops.add(frozen, self.own_constraint(ops.subtract(weight, frozen)))

    def require_penalty(self, remedy: str) -> None:
        ledger = self.sites[0].ledger
        progress = ledger.progress
        if (progress.finished or progress.pretrained) and not (ledger.managed or ledger.by_hand):
            raise RuntimeError(
                f"The protected weight '{self.variable.path}' is being trained with no penalty, "
                f"so earlier tasks would be forgotten. {remedy}"
            )

    def release(self) -> None:
        self.variable.regularizer, self.variable.constraint = self.own, self.own_constraint


all_guards: weakref.WeakSet[Guard] = weakref.WeakSet()


def guard_of(variable: Any) -> Guard | None:
    regularizer = getattr(variable, "regularizer", None)
    return regularizer if isinstance(regularizer, Guard) else None


def sites_on(variables: list[Any]) -> list[Any]:
    """The sites that protect any of these weights, each once."""
    guards = filter(None, map(guard_of, variables))
    return list({id(site): site for guard in guards for site in guard.sites}.values())
