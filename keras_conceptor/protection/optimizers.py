"""Giving each task a fresh optimizer, and keeping the optimizer in step with the model."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_conceptor import backend
from keras_conceptor.backend import optimizer_internals
from keras_conceptor.state import guard


def of(model: keras.Model) -> list[keras.Optimizer]:
    """The compiled optimizer, and any that a `train_step` of the model's own may use."""
    attributes = (each for each in vars(model).values() if isinstance(each, keras.Optimizer))
    return list({id(each): each for each in attributes}.values())


def family(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    inner = getattr(optimizer, "inner_optimizer", None)
    children = getattr(optimizer, "optimizers", [] if inner is None else [inner])
    return [optimizer, *(each for child in children for each in family(child))]


def leaves(model: keras.Model) -> list[keras.Optimizer]:
    """The optimizers that update weights themselves."""
    childless = (each for top in of(model) for each in family(top) if len(family(each)) == 1)
    return list({id(each): each for each in childless}.values())


def needs_increments(optimizer: keras.Optimizer) -> bool:
    """Whether its update rule may pull a weight towards 0, so must not see the frozen part."""
    rule = type(optimizer).update_step
    return isinstance(optimizer, keras.optimizers.Ftrl) or not rule.__module__.startswith("keras.")


def assigns_weights(optimizer: keras.Optimizer) -> bool:
    """Whether it keeps its own idea of a weight, and overrules any other change."""
    return any(cls.__name__ in ("Ftrl", "ScheduleFreeAdamW") for cls in type(optimizer).__mro__)


def has_stepped(optimizer: keras.Optimizer) -> bool:
    return bool(np.array(optimizer_internals.count_of(optimizer)))


def rates(optimizer: keras.Optimizer) -> dict[str, float]:
    """While a task is under way, the `initial` learning rate of that task."""
    return vars(optimizer).setdefault("_conceptor_rates", {})


def rate_variables(model: keras.Model) -> list[keras.Variable]:
    sources = map(optimizer_internals.learning_rate_source, leaves(model))
    return [source for source in sources if isinstance(source, keras.Variable)]


def prepare(model: keras.Model) -> None:
    """Before training. Until the first step, the rate and the weights are the user's to set."""
    updating = leaves(model)
    for optimizer in updating:
        source, known = optimizer_internals.learning_rate_source(optimizer), rates(optimizer)
        if isinstance(source, keras.Variable) and not (known and has_stepped(optimizer)):
            known["initial"] = float(np.array(source))
    if any(map(assigns_weights, updating)) and not any(map(has_stepped, updating)):
        clear_state(model)


def note_task_end(model: keras.Model) -> None:
    """Puts back the rate that the task began with, so that one assigned from now on stays."""
    for optimizer in leaves(model):
        end_task(optimizer)


def end_task(optimizer: keras.Optimizer) -> None:
    _rewind_rate(optimizer, optimizer)
    rates(optimizer).clear()


def forget_weights(model: keras.Model) -> None:
    """After the weights were set: an optimizer with a copy of them would undo that."""
    if any(each.use_ema or assigns_weights(each) for each in leaves(model)):
        for optimizer in leaves(model):
            _rewind_rate(optimizer, optimizer)
        clear_state(model)


def clear_state(model: keras.Model) -> None:
    """Puts the state and the schedule back to their start, in place: no step is traced again."""
    for optimizer in (each for each in of(model) if each.built):
        with contextlib.ExitStack() as stack:
            for each in family(optimizer):
                stack.enter_context(optimizer_internals.on_trial(each))
            _rebuild(model, optimizer, optimizer_internals.optimizer_variables(optimizer))
            fresh = optimizer.variables
        for variable, start in zip(optimizer.variables, fresh, strict=True):
            variable.assign(np.array(start))


def follow(model: keras.Model) -> bool:
    """Builds the compiled optimizer for the weights that train. Says whether it had to.

    Keras skips a saved optimizer whose variables it cannot match, so it is never left unbuilt.
    """
    optimizer, weights = getattr(model, "optimizer", None), model.trainable_variables
    if not (isinstance(optimizer, keras.Optimizer) and model.built and weights):
        return False
    known = optimizer_internals.optimizer_variables(optimizer) if optimizer.built else []
    if list(map(id, known)) == list(map(id, weights)):
        return False
    for each in family(optimizer):
        optimizer_internals.exclude_successors(each, weights)
    _rebuild(model, optimizer, weights)
    return True


def copy_of(optimizer: keras.Optimizer, pairs: list[tuple[keras.Variable, keras.Variable]]) -> Any:
    """An unbuilt optimizer with the same settings, for the second weight of each pair."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        inner = copy_of(optimizer.inner_optimizer, pairs)
        return type(optimizer)(inner, optimizer.initial_scale, optimizer.dynamic_growth_steps)
    if hasattr(optimizer, "optimizers"):
        copies = {id(each): copy_of(each, pairs) for each in optimizer.optimizers}
        choice = _choosing_among(copies, optimizer_internals.optimizer_map(optimizer))
        return type(optimizer)(choice, optimizer.loss_scale_factor, optimizer.name)
    fresh = optimizer_internals.copy_optimizer(optimizer, pairs)
    _rewind_rate(optimizer, fresh)
    return fresh


def renew_metrics(model: keras.Model, arguments: dict[str, Any]) -> None:
    """Compiles with new losses and metrics, as an output of another width needs."""

    def unused(metric: Any) -> Any:
        is_object = isinstance(metric, keras.Metric)
        return metric.from_config(metric.get_config()) if is_object else metric

    with backend.variable_scope(model):
        keys = ("metrics", "weighted_metrics")
        metrics = {key: keras.tree.map_structure(unused, arguments[key]) for key in keys}
        keras.Model.compile(model, **{**arguments, **metrics})


def _rewind_rate(optimizer: keras.Optimizer, target: keras.Optimizer) -> None:
    source = optimizer_internals.learning_rate_source(target)
    if isinstance(source, keras.Variable) and rates(optimizer) and has_stepped(optimizer):
        source.assign(rates(optimizer)["initial"])


def _choosing_among(copies: dict[int, keras.Optimizer], choice: Any) -> Any:
    if not isinstance(choice, keras.optimizers.OptimizerMap):
        return lambda weight: copies.get(id(chosen := choice(weight)), chosen)
    by_pattern = {pattern: copies[id(each)] for pattern, each in choice.items()}
    return type(choice)(copies[id(choice.default_optimizer)], by_pattern)


def _rebuild(model: keras.Model, optimizer: keras.Optimizer, weights: list[keras.Variable]) -> None:
    with contextlib.ExitStack() as stack:
        stack.enter_context(backend.variable_scope(model))
        for each in family(optimizer):
            optimizer_internals.count_of(each).assign(0)
            stack.enter_context(optimizer_internals.unbuilt(each))
        if any(len(family(each)) == 1 and needs_increments(each) for each in family(optimizer)):
            stack.enter_context(_increments_only(weights))
        optimizer.build(weights)
        optimizer.built = True


@contextlib.contextmanager
def _increments_only(weights: list[keras.Variable]) -> Iterator[None]:
    """Some optimizers copy the weights when they are built; they must copy the increments."""
    guards = [each for each in map(guard.guard_of, weights) if each is not None]
    totals = [np.array(each.variable) for each in guards]
    try:
        for each, total in zip(guards, totals, strict=True):
            each.variable.assign(total - (0 if each.frozen is None else np.array(each.frozen)))
        yield
    finally:
        for each, total in zip(guards, totals, strict=True):
            each.variable.assign(total)
