"""Giving each task a fresh optimizer, and keeping the optimizer in step with the model."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import optimizers

from keras_conceptor import _keras
from keras_conceptor.training import backend, structure

# Without weight decay these never read a weight, so their update of it is that of its increment.
_BLIND_TO_WEIGHTS = (
    optimizers.SGD,
    optimizers.Adam,
    optimizers.AdamW,
    optimizers.Adamax,
    optimizers.Nadam,
    optimizers.RMSprop,
    optimizers.Adagrad,
    optimizers.Adadelta,
    optimizers.Lion,
)


def inner(optimizer: keras.Optimizer) -> keras.Optimizer:
    return getattr(optimizer, "inner_optimizer", optimizer)


def split_weights(model: keras.Model) -> list[tuple[keras.Variable, keras.Variable]]:
    """The weights whose frozen part must be taken off while the optimizer runs, with that part."""
    optimizer = inner(model.optimizer)
    reads_weights = type(optimizer) not in _BLIND_TO_WEIGHTS or optimizer.weight_decay
    return [
        (live, frozen)
        for site in structure.sites_of(model)
        for live, frozen in site.pairs
        if live.trainable and (reads_weights or live.constraint is not None)
    ]


def initial_rate(optimizer: keras.Optimizer) -> float | None:
    """The learning rate when the optimizer was first seen; `None` for a schedule."""
    optimizer = inner(optimizer)
    source = _keras.learning_rate_source(optimizer)
    if not isinstance(source, keras.Variable):
        return None
    return vars(optimizer).setdefault("_initial_rate", float(np.array(source)))


def set_initial_rate(optimizer: keras.Optimizer, rate: float) -> None:
    _keras.set_untracked(inner(optimizer), "_initial_rate", rate)


def reset(model: keras.Model) -> None:
    """Puts the optimizer's state, schedule and learning rate back, in place: no step is traced."""
    optimizer = getattr(model, "optimizer", None)
    if optimizer is None or not optimizer.built:
        return
    with backend.variable_scope(model), _increments_only(model):
        fresh = _fresh(optimizer)
        fresh.build(_keras.optimizer_variables(optimizer))
    for variable, start in zip(optimizer.variables, fresh.variables, strict=True):
        variable.assign(np.array(start))


def follow_model(model: keras.Model, *, recompile: bool = False) -> None:
    """Compiles again, with a new optimizer, if the weights that train are not the ones it knows.

    `recompile` asks for new losses and metrics in any case, as an output of another width needs.
    """
    optimizer = getattr(model, "optimizer", None)
    if optimizer is not None and optimizer.built:
        known = [id(variable) for variable in _keras.optimizer_variables(optimizer)]
        if known != [id(variable) for variable in model.trainable_variables]:
            with backend.variable_scope(model):
                optimizer, recompile = _fresh(optimizer), True
    if recompile:
        model.train_function = model.test_function = model.predict_function = None
        if model.compiled:
            compile_like(model, model, optimizer)
    build(model)


def compile_like(
    model: keras.Model, source: keras.Model, optimizer: keras.Optimizer | None = None
) -> None:
    """Compiles as `source` was, with new metric objects and by default a new optimizer."""

    def unused(metric: Any) -> Any:
        return (
            metric.from_config(metric.get_config()) if isinstance(metric, keras.Metric) else metric
        )

    arguments = _keras.compile_arguments(source)
    with backend.variable_scope(model):
        for key in ("metrics", "weighted_metrics"):
            arguments[key] = keras.tree.map_structure(unused, arguments[key])
        model.compile(**{**arguments, "optimizer": optimizer or _fresh(source.optimizer)})


def build(model: keras.Model) -> None:
    """Builds the optimizer now. Keras skips a saved optimizer whose variables it cannot match."""
    optimizer = getattr(model, "optimizer", None)
    if optimizer is not None and model.built and not optimizer.built:
        with backend.variable_scope(model), _increments_only(model):
            optimizer.build(model.trainable_variables)


def _fresh(optimizer: keras.Optimizer) -> keras.Optimizer:
    config = _keras.optimizer_settings(optimizer)
    if inner(optimizer) is not optimizer:
        return type(optimizer)(**{**config, "inner_optimizer": _fresh(inner(optimizer))})
    rate = initial_rate(optimizer)
    config["learning_rate"] = _keras.learning_rate_source(optimizer) if rate is None else rate
    fresh = type(optimizer)(**config)
    _keras.copy_decay_exclusions(optimizer, fresh)
    initial_rate(fresh)
    return fresh


@contextlib.contextmanager
def _increments_only(model: keras.Model) -> Iterator[None]:
    """Some optimizers copy the weights when they are built; they must copy the increments."""
    totals = [(live, np.array(live), np.array(frozen)) for live, frozen in split_weights(model)]
    try:
        for live, total, frozen in totals:
            live.assign(total - frozen)
        yield
    finally:
        for live, total, _ in totals:
            live.assign(total)
