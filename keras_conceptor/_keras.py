"""Every use of a private part of Keras. `tests/test_keras_internals.py` holds each to its word."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.src.backend.common.masking import get_keras_mask
from keras.src.models.functional import Functional
from keras.src.saving.serialization_lib import SafeModeScope

Tensor = Any

mask_of = get_keras_mask
FunctionalModel = Functional


class KeepsWeightsOnError:
    """On JAX, Keras empties a model's variables before a step, and loses them if it then fails."""

    def _purge_model_variables(self, **which: bool) -> None:
        pass


def producer(tensor: keras.KerasTensor) -> tuple[Any, list[keras.KerasTensor]]:
    """The layer or operation that made a symbolic tensor, and the tensors it was given."""
    history = getattr(tensor, "_keras_history", None)
    if history is None:
        return None, []
    node = history.operation._inbound_nodes[history.node_index]
    return history.operation, list(node.input_tensors)


def nodes(model: keras.Model) -> list[Any]:
    """The calls in a model's graph, inputs first; none if the model has no graph.

    A node has `operation`, `input_tensors`, `outputs` and `arguments.kwargs`.
    """
    by_depth = getattr(getattr(model, "_functional", model), "_nodes_by_depth", {})
    return [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]]


def input_structure(model: keras.Model) -> Any:
    return getattr(model, "_functional", model)._inputs_struct


def output_structure(model: keras.Model) -> Any:
    return getattr(model, "_functional", model)._outputs_struct


def trusted() -> contextlib.AbstractContextManager[Any]:
    """Lets a `Lambda` be rebuilt from its config. Only for configs of objects already in memory."""
    return SafeModeScope(safe_mode=False)


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The layer and everything nested in it, each once, parents before their children."""
    found = {id(layer): layer}
    for child in sublayers(layer):
        for inner in all_layers(child):
            found.setdefault(id(inner), inner)
    return list(found.values())


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    return list(layer.layers if isinstance(layer, keras.Model) else layer._layers)


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def seed_states(layer: keras.Layer) -> list[keras.Variable]:
    """The state of every random layer, which Keras leaves out of its files."""
    return [seeds.state for inner in all_layers(layer) for seeds in inner._seed_generators]


def attention_projections(layer: keras.Layer) -> list[keras.layers.EinsumDense]:
    return [inner for inner in layer._layers if isinstance(inner, keras.layers.EinsumDense)]


@contextlib.contextmanager
def replacing_weights(layer: keras.Layer, old: list[keras.Variable]) -> Iterator[None]:
    """Drops weights from a built layer, and lets the block add new ones."""
    for variable in old:
        layer._untrack_variable(variable)
    was_locked = layer._tracker.locked
    layer._tracker.unlock()
    try:
        yield
    finally:
        if was_locked:
            layer._tracker.lock()


def set_untracked(owner: object, name: str, value: object) -> None:
    """Sets an attribute that neither Keras nor TensorFlow will wrap or count as state."""
    vars(owner)[name] = value


@contextlib.contextmanager
def overriding(owner: object, name: str, value: object) -> Iterator[None]:
    """Replaces an attribute or a method of one object for the length of the block."""
    attributes = vars(owner)
    previous = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(previous)


class FixedSeed(keras.random.SeedGenerator):
    """Hands `keras.random` a pair of integers held in a tensor, which it takes no other way."""

    def __init__(self, pair: Tensor) -> None:
        self.pair = keras.ops.cast(pair, "uint32" if keras.backend.backend() == "jax" else "int32")

    def next(self, ordered: bool = True) -> Tensor:
        return self.pair


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    return dict(model._compile_config.config) if model.compiled else {}


def forget_metrics(model: keras.Model) -> None:
    """`compile` without metrics keeps the old ones, which may not fit a new head."""
    model._compile_metrics = None


def optimizer_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The weights that the optimizer was built for."""
    return list(optimizer._trainable_variables)


def learning_rate_source(optimizer: keras.Optimizer) -> keras.Variable | Callable[..., Any]:
    return optimizer._learning_rate


def optimizer_settings(optimizer: keras.Optimizer) -> dict[str, Any]:
    """The config, with no regard to the learning rate: a user's schedule may have no config."""
    with overriding(getattr(optimizer, "inner_optimizer", optimizer), "_learning_rate", None):
        return optimizer.get_config()


def moving_average(optimizer: keras.Optimizer, variable: keras.Variable) -> keras.Variable:
    return optimizer._model_variables_moving_average[optimizer._get_variable_index(variable)]


def copy_decay_exclusions(source: keras.Optimizer, target: keras.Optimizer) -> None:
    for name in ("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern"):
        if hasattr(source, name):
            setattr(target, name, getattr(source, name))


def forget_restored_epoch(model: keras.Model) -> None:
    """`BackupAndRestore` sets this and never clears it, which would cut later tasks short."""
    model._initial_epoch = None
