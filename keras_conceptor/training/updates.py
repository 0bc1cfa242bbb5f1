"""What happens around an optimizer's update, on any back end and in any `train_step`.

A layer's weight holds frozen part plus increment, so that the layer can stay a stock one. Whatever
would pull a weight towards 0 is shown the increment alone.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_conceptor import _keras
from keras_conceptor._keras import Tensor
from keras_conceptor.layers import TaskHeads
from keras_conceptor.memory import guard
from keras_conceptor.methods import ConceptorAidedBackprop
from keras_conceptor.protection import optimizers, structure
from keras_conceptor.protection.state import Protection
from keras_conceptor.sites.taps import all_of


def hooked(protection: Protection) -> contextlib.AbstractContextManager[None]:
    model = protection.model
    methods: list[tuple[Any, str, Any]] = []
    for optimizer in optimizers.of(model):
        methods.append((optimizer, "apply", _apply_with_penalty(optimizer)))
        methods.append((optimizer, "stateless_apply", _stateless_with_penalty(optimizer)))
    for optimizer in optimizers.leaves(model):
        methods.append((optimizer, _keras.UPDATE_METHOD, _update(protection, optimizer)))
        methods.append((optimizer, "finalize_variable_values", _finalize(optimizer)))
        if protection.progress.finished:
            methods.append((optimizer, _keras.DECAY_METHOD, _decay(optimizer)))
    return all_of([_keras.overriding(*each) for each in methods])


def require_gentle_constraints(model: keras.Model) -> None:
    """Constraints act on increments, so one that pushes a weight away from 0 would wreck it."""
    for site in structure.sites_of(model):
        for found in filter(None, map(guard.guard_of, site.weights)):
            weight = found.variable
            if found.own_constraint is not None and weight.trainable:
                tiny = ops.full(weight.shape, 1e-6, weight.dtype)
                if float(ops.max(ops.abs(found.own_constraint(tiny)))) > 1e-5:
                    raise ValueError(
                        f"The constraint on '{site.layer.name}/{weight.name}' does not allow a "
                        "small increment, so it would overwrite earlier tasks. Remove it, or "
                        "freeze the layer."
                    )


def _with_penalty(optimizer: keras.Optimizer, gradients: Any, weights: Any) -> list[Tensor]:
    step, totals = guard.current_step.get(), list(gradients)
    if step is None:
        return totals
    weights = _keras.optimizer_variables(optimizer) if weights is None else weights
    for index, weight in enumerate(weights):
        if (extra := step.gradients.pop(id(weight), None)) is not None:
            own = (
                0.0 if totals[index] is None else ops.convert_to_tensor(totals[index], sparse=False)
            )
            own = own if step.own_scale is None else own * ops.cast(step.own_scale, extra.dtype)
            totals[index] = own + optimizer.scale_loss(extra)
    return totals


def _apply_with_penalty(optimizer: keras.Optimizer) -> Callable[..., Any]:
    apply = optimizer.apply

    def hook(grads: Any, trainable_variables: Any = None) -> Any:
        weights = None if trainable_variables is None else list(trainable_variables)
        return apply(_with_penalty(optimizer, grads, weights), weights)

    return hook


def _stateless_with_penalty(optimizer: keras.Optimizer) -> Callable[..., Any]:
    apply = optimizer.stateless_apply

    def hook(optimizer_variables: Any, grads: Any, trainable_variables: Any) -> Any:
        with keras.StatelessScope(list(zip(optimizer.variables, optimizer_variables, strict=True))):
            grads = _with_penalty(optimizer, grads, None)
        return apply(optimizer_variables, grads, trainable_variables)

    return hook


@contextlib.contextmanager
def _as_increments(weights: list[keras.Variable]) -> Iterator[None]:
    """If this is cut short, only `soundness.Lifeline` can tell what the weights were."""
    guards = [each for each in map(guard.guard_of, weights) if each and each.frozen is not None]
    for each in guards:
        each.is_split = each.splits = True
        each.variable.assign(ops.subtract(each.variable, guard.read(each.frozen)))
    yield
    for each in guards:
        each.variable.assign(ops.add(each.variable, guard.read(each.frozen)))
        each.is_split = False


def _decay(optimizer: keras.Optimizer) -> Callable[..., Any]:
    decay = getattr(optimizer, _keras.DECAY_METHOD)
    decays = optimizer.weight_decay or getattr(optimizer, "adam_weight_decay", None)

    def hook(weights: list[keras.Variable]) -> None:
        with _as_increments(weights if decays else []):
            decay(weights)

    return hook


def _update(protection: Protection, optimizer: keras.Optimizer) -> Callable[..., Any]:
    """Scales a head's update, and keeps CAB's off old inputs."""
    update, remembers = getattr(optimizer, _keras.UPDATE_METHOD), protection.progress.finished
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
            cache = {name: guard.read(variable) for name, variable in site.cache.items()}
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
    finalize, count = optimizer.finalize_variable_values, _keras.count_of(optimizer)
    start = int(np.array(count)) if optimizer.use_ema else None

    def hook(weights: list[keras.Variable]) -> None:
        if not _keras.is_lost(count) and int(np.array(count)) not in (start, 0):
            finalize(weights)

    return hook
