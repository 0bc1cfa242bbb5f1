"""Copying a model's graph while replacing its layers."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_conceptor import _keras
from keras_conceptor.training import ConceptorModel, ConceptorSequential

#: Gives the layers, none or several, that take one layer's place.
Replace = Callable[[keras.Layer], list[keras.Layer]]


def has_graph(layer: Any) -> bool:
    return isinstance(layer, keras.Model) and bool(_keras.nodes(layer))


def require_graph(model: Any, action: str) -> None:
    if not has_graph(model):
        raise ValueError(
            f"`{action}` takes a built Sequential or functional model. Received: {model!r}. Start "
            "the model with `keras.Input(shape)`; rebuild a subclassed one from its layers."
        )


def rewrite(model: keras.Model, replace: Replace, *, continual: bool) -> keras.Model:
    """A new model, nested ones included, with `replace(layer)` wherever `layer` was.

    `continual` makes the outermost model a Conceptor model. Weights are not copied.
    """
    made: dict[int, list[Any]] = {}

    def replacement(operation: Any) -> list[Any]:
        if id(operation) not in made:
            if has_graph(operation):
                made[id(operation)] = [rebuild(operation, keras.Sequential, keras.Model)]
            elif isinstance(operation, keras.Layer):
                made[id(operation)] = replace(operation)
            else:
                made[id(operation)] = [type(operation).from_config(operation.get_config())]
        return made[id(operation)]

    def rebuild(source: keras.Model, sequential: type, functional: type) -> keras.Model:
        structure = _keras.input_structure(source)
        inputs = keras.tree.map_structure(_like_input, structure)
        if isinstance(source, keras.Sequential):
            layers = [new for layer in source.layers for new in replacement(layer)]
            return sequential([*keras.tree.flatten(inputs), *layers], name=source.name)

        pairs = zip(keras.tree.flatten(structure), keras.tree.flatten(inputs), strict=True)
        tensors = {id(old): new for old, new in pairs}
        for node in (node for node in _keras.nodes(source) if node.input_tensors):
            args, kwargs = node.arguments.fill_in(tensors)
            chain = replacement(node.operation)
            result = chain[0](*args, **kwargs) if chain else (*args, *kwargs.values())[0]
            for layer in chain[1:]:
                # Attention may return its scores too; what follows acts on the first output.
                is_tuple = isinstance(result, tuple)
                result = (layer(result[0]), *result[1:]) if is_tuple else layer(result)
            tensors.update(zip(map(id, node.outputs), keras.tree.flatten(result), strict=True))
        outputs = keras.tree.map_structure(
            lambda old: tensors[id(old)], _keras.output_structure(source)
        )
        return functional(inputs, outputs, name=source.name)

    if continual:
        return rebuild(model, ConceptorSequential, ConceptorModel)
    return rebuild(model, keras.Sequential, keras.Model)


def _like_input(tensor: keras.KerasTensor) -> keras.KerasTensor:
    layer = _keras.producer(tensor)[0]
    return type(layer).from_config(layer.get_config()).output


def clone_layer(layer: keras.Layer, **changes: Any) -> keras.Layer:
    """An unbuilt layer of the same settings, apart from `changes`."""
    config = {**layer.get_config(), **changes}
    with keras.saving.custom_object_scope(_own_objects(layer)), _keras.trusted():
        return type(layer).from_config(config)


def _own_objects(layer: keras.Layer) -> dict[str, Any]:
    """The classes and functions that a layer uses, which the user may not have registered."""
    kinds = ("activation", "initializer", "regularizer", "constraint")
    found = {}
    for inner in _keras.all_layers(layer):
        used = [value for name, value in vars(inner).items() if name.endswith(kinds)]
        for each in (inner, *filter(callable, used)):
            named = each if hasattr(each, "__name__") else type(each)
            if not getattr(named, "__module__", "").startswith("keras."):
                found[named.__name__] = named
    return found


def copy_weights(source: keras.Layer, target: keras.Layer) -> None:
    """Copies values and frozen flags between built layers of one kind."""
    for old, new in zip(_keras.all_layers(source), _keras.all_layers(target), strict=True):
        new.trainable = old.trainable
        if isinstance(old, keras.layers.Normalization) or hasattr(old, "get_vocabulary"):
            _copy_preprocessing(old, new)
    for old, new in zip(source.weights, target.weights, strict=True):
        new.assign(np.array(old))
        new.trainable = old.trainable


def _copy_preprocessing(old: keras.Layer, new: keras.Layer) -> None:
    """What `adapt` has learned is more than weights."""
    if hasattr(old, "get_vocabulary"):
        if old.get_config().get("output_mode") == "tf_idf":
            raise ValueError(
                f"Layer '{old.name}' computes tf-idf, whose weights cannot be copied. Apply it to "
                "the data outside the model."
            )
        new.set_vocabulary(old.get_vocabulary())
    else:
        new.set_weights(old.get_weights())
        new.finalize_state()
