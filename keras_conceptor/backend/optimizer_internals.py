"""The private parts of Keras's optimizers."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_conceptor.backend.internals import set_untracked

#: The methods through which every optimizer decays weights, and updates them.
DECAY_METHOD, UPDATE_METHOD = "_apply_weight_decay", "_backend_update_step"


def optimizer_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The weights that the optimizer was built for."""
    return list(optimizer._trainable_variables)


def learning_rate_source(optimizer: keras.Optimizer) -> keras.Variable | Callable[..., Any]:
    return optimizer._learning_rate


@contextlib.contextmanager
def unbuilt(optimizer: keras.Optimizer) -> Iterator[None]:
    """Drops all that `build` made, and keeps the settings. The block must build it again."""
    kept = {id(optimizer._iterations), id(optimizer._learning_rate)}
    for name, value in list(vars(optimizer).items()):
        if isinstance(value, list) and name != "_variables" and not name.startswith("_self_"):
            if any(isinstance(each, keras.Variable) for each in value):
                set_untracked(optimizer, name, [])
    dropped = [each for each in optimizer._variables if id(each) not in kept]
    for variable in dropped:
        optimizer._untrack_variable(variable)
    start, optimizer._trainable_variables_indices = len(optimizer._variables), {}
    optimizer.built = False
    yield
    remaining = set(map(id, vars(optimizer).values()))
    from_constructor = [each for each in dropped if id(each) in remaining]
    for variable in reversed(from_constructor):
        optimizer._variables.insert(start, variable)
    optimizer._tracker.stored_ids["variables"] |= set(map(id, from_constructor))


def exclude_successors(optimizer: keras.Optimizer, weights: list[keras.Variable]) -> None:
    """A weight that has replaced one that was excluded from weight decay is excluded too."""
    excluded = getattr(optimizer, "_exclude_from_weight_decay", ())
    paths = {x.path for x in optimizer._trainable_variables if optimizer._var_key(x) in excluded}
    keys = {optimizer._var_key(x) for x in weights if x.path in paths}
    set_untracked(optimizer, "_exclude_from_weight_decay", {*excluded, *keys})


def optimizer_map(optimizer: keras.Optimizer) -> Any:
    """What tells a `MultiOptimizer` the optimizer of each weight."""
    return optimizer._optimizer_map


def count_of(optimizer: keras.Optimizer) -> keras.Variable:
    """The number of batches so far, which under gradient accumulation is not `iterations`."""
    return optimizer._iterations


def copy_optimizer(optimizer: keras.Optimizer, pairs: list[tuple[Any, Any]]) -> keras.Optimizer:
    """By attributes, since a config leaves settings out, and a user's schedule may have none."""
    cls: Any = type(optimizer)
    rate, fresh = optimizer._learning_rate, cls.__new__(cls)
    is_number = isinstance(rate, keras.Variable)
    keras.Optimizer.__init__(fresh, learning_rate=float(rate.numpy()) if is_number else rate)
    state = {name for name in vars(fresh) if name.startswith("_")} | {"built"}
    for name, value in vars(optimizer).items():
        if isinstance(value, keras.Variable) and name not in state:
            setattr(fresh, name, keras.Variable(value.numpy(), trainable=False, name=value.name))
        elif name not in state and not name.startswith("_self_"):
            is_state = any(isinstance(each, keras.Variable) for each in keras.tree.flatten(value))
            plain = dict(value) if isinstance(value, dict) else value
            set_untracked(fresh, name, [] if is_state else plain)
    excluded = getattr(optimizer, "_exclude_from_weight_decay", ())
    keys = {fresh._var_key(new) for old, new in pairs if optimizer._var_key(old) in excluded}
    set_untracked(fresh, "_exclude_from_weight_decay", keys)
    return fresh


@contextlib.contextmanager
def on_trial(optimizer: keras.Optimizer) -> Iterator[None]:
    """Undoes whatever the block does to the optimizer's attributes."""
    attributes, variables = dict(vars(optimizer)), list(optimizer._variables)
    try:
        yield
    finally:
        vars(optimizer).update(attributes)
        del optimizer._variables[:]
        optimizer._variables.extend(variables)
        optimizer._tracker.stored_ids["variables"] = set(map(id, variables))
