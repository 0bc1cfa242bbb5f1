"""The frozen part and the increment of each weight, around an optimizer's update.

A layer's weight holds frozen part plus increment, so that the layer can stay a stock one. Whatever
would pull a weight towards 0 is shown the increment alone.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_conceptor import backend
from keras_conceptor.backend import optimizer_internals, training_internals
from keras_conceptor.backend.interception import all_of, intercept
from keras_conceptor.backend.internals import Tensor
from keras_conceptor.layers import TaskHeads
from keras_conceptor.methods import ConceptorAidedBackprop
from keras_conceptor.protection import freezing, optimizers, structure
from keras_conceptor.protection.protection import Protection
from keras_conceptor.state import guard


class Increments:
    """Made before training starts, while the model's variables can be read."""

    def __init__(self, protection: Protection) -> None:
        self.model, remembers = protection.model, protection.progress.finished
        self._stand_ins: list[tuple[object, str, Callable[..., Any]]] = []
        for optimizer in optimizers.leaves(self.model):
            update = _update(protection, optimizer)
            self._stand_ins.append((optimizer, optimizer_internals.UPDATE_METHOD, update))
            if remembers:
                self._stand_ins.append(
                    (optimizer, optimizer_internals.DECAY_METHOD, _decay(optimizer))
                )
        for weight in freezing.held_weights(self.model) if remembers else ():
            self._stand_ins.append((weight, "assign", lambda value: value))

    @contextlib.contextmanager
    def only(self, state: tuple[Any, ...]) -> Iterator[None]:
        """Around one step. Weight decay and constraints leave the frozen parts alone, and no layer
        can write a weight that is frozen as a whole."""
        sites = structure.sites_of(self.model)
        read = [each for site in sites for each in (*site.frozen, *site.cache.values())]
        stand_ins = [intercept(*each) for each in self._stand_ins]
        with backend.readable(self.model, state, read), all_of(stand_ins):
            yield

    @contextlib.contextmanager
    def while_training(self) -> Iterator[None]:
        """Around all steps."""
        averages = [
            intercept(optimizer, "finalize_variable_values", _finalize(optimizer))
            for optimizer in optimizers.leaves(self.model)
        ]
        # These constraints only watch for loops that have no penalty, and would cost a step a copy.
        guards = filter(None, map(guard.guard_of, self.model.trainable_variables))
        idle = [each for each in guards if each.own_constraint is None]
        try:
            for each in idle:
                each.variable.constraint = None
            with all_of(averages):
                yield
        finally:
            for each in idle:
                each.variable.constraint = each.constraint if each.sites else None


def require_gentle_constraints(model: keras.Model) -> None:
    """Constraints act on increments, so one that pushes a weight away from 0 would wreck it."""
    for site in structure.sites_of(model):
        for guarded in filter(None, map(guard.guard_of, site.weights)):
            weight = guarded.variable
            if guarded.own_constraint is not None and weight.trainable:
                tiny = ops.full(weight.shape, 1e-6, weight.dtype)
                if float(ops.max(ops.abs(guarded.own_constraint(tiny)))) > 1e-5:
                    raise ValueError(
                        f"The constraint on '{site.layer.name}/{weight.name}' does not allow a "
                        "small increment, so it would overwrite earlier tasks. Remove it, or "
                        "freeze the layer."
                    )


@contextlib.contextmanager
def _as_increments(weights: list[keras.Variable]) -> Iterator[None]:
    """If this is cut short, only a `Checkpoint` can tell what the weights were."""
    guards = [each for each in map(guard.guard_of, weights) if each and each.frozen is not None]
    for each in guards:
        each.is_split = each.splits = True
        each.variable.assign(ops.subtract(each.variable, ops.convert_to_tensor(each.frozen)))
    yield
    for each in guards:
        each.variable.assign(ops.add(each.variable, ops.convert_to_tensor(each.frozen)))
        each.is_split = False


def _decay(optimizer: keras.Optimizer) -> Callable[..., Any]:
    decay = getattr(optimizer, optimizer_internals.DECAY_METHOD)
    decays = optimizer.weight_decay or getattr(optimizer, "adam_weight_decay", None)

    def hook(weights: list[keras.Variable]) -> None:
        with _as_increments(weights if decays else []):
            decay(weights)

    return hook


def _update(protection: Protection, optimizer: keras.Optimizer) -> Callable[..., Any]:
    """Scales a head's update, and keeps CAB's off old inputs."""
    update, remembers = (
        getattr(optimizer, optimizer_internals.UPDATE_METHOD),
        protection.progress.finished,
    )
    shifts = remembers and optimizers.needs_increments(optimizer)
    sites = structure.matrices_of(protection.model) if remembers else []
    projected = [site for site in sites if isinstance(site.method, ConceptorAidedBackprop)]
    can_scale = not optimizers.assigns_weights(optimizer)
    heads = [each for each in protection.heads if each.rate_factor != 1 and can_scale]
    hastened = {id(w): each for each in heads for w in each.trainable_variables}
    watched = {*hastened, *(id(weight) for site in projected for weight in site.weights)}

    def hook(gradients: Any, weights: list[keras.Variable], learning_rate: Any) -> None:
        before = {id(w): ops.copy(ops.convert_to_tensor(w)) for w in weights if id(w) in watched}
        factors = {key: _rate_factor(each, optimizer) for key, each in hastened.items()}
        with _as_increments(weights if shifts else []):
            update(gradients, weights, learning_rate)

        def change(weight: keras.Variable) -> Tensor:
            return ops.subtract(weight, before.get(id(weight), weight))

        for weight in (each for each in weights if id(each) in hastened):
            weight.assign(before[id(weight)] + factors[id(weight)] * change(weight))
        for site in (each for each in projected if id(each.weights[0]) in before):
            cache = {name: ops.convert_to_tensor(variable) for name, variable in site.cache.items()}
            used = site.method.used_part(cache, site.join(list(map(change, site.weights)), ops))
            for weight, part in zip(site.weights, site.split(used, ops), strict=True):
                if id(weight) in before:
                    weight.assign(ops.subtract(weight, part))

    return hook


def _rate_factor(heads: TaskHeads, optimizer: keras.Optimizer) -> float | Tensor:
    """Steps in proportion to a weight's size compound, so only a small head's are scaled."""
    if not isinstance(optimizer, keras.optimizers.Lamb | keras.optimizers.Adafactor):
        return heads.rate_factor
    variance = ops.mean(ops.square(heads.kernel)) + 1e-30
    of_dense = 2 / sum(heads.kernel.shape)
    return ops.clip(ops.sqrt(of_dense / variance), *sorted((1.0, heads.rate_factor)))


def _finalize(optimizer: keras.Optimizer) -> Callable[..., Any]:
    """Keras puts the moving averages in the weights' place even if no step has fed them."""
    finalize, count = optimizer.finalize_variable_values, optimizer_internals.count_of(optimizer)
    start = int(np.array(count)) if optimizer.use_ema else None

    def hook(weights: list[keras.Variable]) -> None:
        if not training_internals.is_lost(count) and int(np.array(count)) not in (start, 0):
            finalize(weights)

    return hook
