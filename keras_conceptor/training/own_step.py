"""Protecting a model that makes its loss in a `train_step` or `compute_loss` of its own.

Such a step may never ask for the penalty. So the penalty's gradient is taken first, and joins the
step's own at the optimizer.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_conceptor import backend
from keras_conceptor.backend import optimizer_internals, training_internals
from keras_conceptor.backend.interception import all_of, intercept
from keras_conceptor.backend.internals import Tensor
from keras_conceptor.observation import forward
from keras_conceptor.protection import optimizers
from keras_conceptor.replay.extras import FedBatch
from keras_conceptor.training.objective import Objective, showing
from keras_conceptor.training.run import Run


def protected(run: Run, step: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Calls `step`, which takes the arguments of a `train_step`."""
    model, thread, state = run.model, threading.get_ident(), arguments[:-1]
    batch = arguments[-1] if isinstance(arguments[-1], FedBatch) else None
    # In half precision, small gradients vanish unless the loss is scaled up first.
    scaled = getattr(model.optimizer, "scale_loss", lambda loss: loss)
    gradients, state = backend.differentiate_step(
        model, lambda: scaled(run.objective.penalty(batch)), state
    )
    waiting = len(gradients)
    joiner = _Joiner(gradients, scaled, batch.extras.new_weight if batch else 1.0)
    stand_ins = [hook for each in optimizers.of(model) for hook in joiner.hooks(each)]
    if (
        batch
        and run.objective.shifts
        and (loss := training_internals.compiled_loss(model)) is not None
    ):
        stand_ins.append(_in_this_thread(loss, "call", _shifting(loss, run.objective, batch)))
    run.threads_in_own_step.add(thread)
    try:
        with run.increments.only(state), run.objective.noting_features(), all_of(stand_ins):
            result = step(*state, batch.data if batch else arguments[-1])
    finally:
        run.threads_in_own_step.discard(thread)
    if batch and waiting and len(gradients) == waiting:
        raise RuntimeError(
            f"The `train_step` of model '{model.name}' gave its weights to no Keras optimizer "
            "that is an attribute of the model, so nothing would protect them. Update them "
            "with `self.optimizer`."
        )
    return run.counted(result)


class _Joiner:
    """Adds each of the penalty's gradients, given by `id` of its weight, to the step's, once."""

    def __init__(
        self, gradients: dict[int, Tensor], scaled: Callable[[Tensor], Tensor], own_weight: Tensor
    ) -> None:
        self.gradients, self.scaled, self.own_weight = gradients, scaled, own_weight

    def hooks(self, optimizer: keras.Optimizer) -> list[contextlib.AbstractContextManager[None]]:
        apply, stateless_apply = optimizer.apply, optimizer.stateless_apply

        def joined(grads: Any, trainable_variables: Any = None) -> Any:
            weights = None if trainable_variables is None else list(trainable_variables)
            return apply(self._added(optimizer, grads, weights), weights)

        def stateless(optimizer_variables: Any, grads: Any, trainable_variables: Any) -> Any:
            mapping = list(zip(optimizer.variables, optimizer_variables, strict=True))
            with keras.StatelessScope(mapping):
                grads = self._added(optimizer, grads, None)
            return stateless_apply(optimizer_variables, grads, trainable_variables)

        pairs = (("apply", joined), ("stateless_apply", stateless))
        return [_in_this_thread(optimizer, name, hook) for name, hook in pairs]

    def _added(
        self, optimizer: keras.Optimizer, gradients: Any, weights: list[keras.Variable] | None
    ) -> list[Tensor]:
        totals = list(gradients)
        weights = optimizer_internals.optimizer_variables(optimizer) if weights is None else weights
        for index, weight in enumerate(weights):
            if (extra := self.gradients.pop(id(weight), None)) is not None:
                own = totals[index]
                own = 0.0 if own is None else ops.convert_to_tensor(own, sparse=False)
                own, one = own * ops.cast(self.own_weight, extra.dtype), ops.ones((), extra.dtype)
                totals[index] = own + extra * (optimizer.scale_loss(one) / self.scaled(one))
        return totals


def _shifting(loss: keras.Loss, objective: Objective, batch: FedBatch) -> Callable[..., Tensor]:
    call = loss.call

    def shifted(y: Any, outputs: Any, sample_weight: Any = None) -> Tensor:
        value = call(y, outputs, sample_weight)
        with forward.uncounted(loss.metrics):
            outputs, distilled = objective.shifted(
                outputs, batch, lambda x: call(y, x, sample_weight)
            )
            return showing(
                value, call(y, outputs, sample_weight) + ops.cast(distilled, value.dtype)
            )

    return shifted


def _in_this_thread(
    owner: object, name: str, stand_in: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """TensorFlow's replicas run their steps in threads that take turns, on the same objects."""
    thread, usual = threading.get_ident(), getattr(owner, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        return (stand_in if threading.get_ident() == thread else usual)(*args, **kwargs)

    return intercept(owner, name, call)
