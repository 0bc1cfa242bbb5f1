"""Copies of layers, through their configs where they have them."""

import tempfile
import types
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_conceptor.backend import internals
from keras_conceptor.backend.interception import all_of, intercept
from keras_conceptor.layers.base import TaskLayer

#: Gives the entries of a layer's config that its copy is to have otherwise.
Changes = Callable[[keras.Layer], dict[str, Any]]


class CannotCopy(ValueError):
    """Keras cannot make a layer or model again from its config."""


def through_configs(items: list[Any], changes: Changes) -> list[Any]:
    """Copies that share layers wherever the originals do. Their weights are new."""
    known: dict[str, Any] = {}
    managers = []
    nested = (
        x for item in items if isinstance(item, keras.Layer) for x in internals.all_layers(item)
    )
    for layer in {id(each): each for each in nested}.values():
        known |= _own_objects(layer)
        if isinstance(layer, keras.layers.Lambda):
            managers.append(intercept(layer, "get_config", _by_reference(layer, known)))
        elif entries := changes(layer):
            config = {**layer.get_config(), **entries}
            managers.append(intercept(layer, "get_config", config.copy))
    try:
        with all_of(managers), internals.sharing_objects():
            configs = list(map(keras.saving.serialize_keras_object, items))
        with internals.sharing_objects(), keras.saving.custom_object_scope(known):
            return [_deserialize(config) for config in configs]
    except Exception as error:  # A user's `get_config` or constructor may fail in any way.
        raise CannotCopy(str(error).strip().split("\n")[0]) from error


def by_attributes(
    layer: keras.Layer, copy: Callable[[keras.Layer], keras.Layer], *graph: Any
) -> keras.Layer:
    """For a layer with no config: a new one with the same attributes, and copies of its parts."""
    new, attributes = internals.new_instance(layer, *graph)
    weights = {}
    for weight in internals.own_weights(layer):
        is_parameter = any(weight is each for each in internals.parameters(layer))
        weights[id(weight)] = new.add_weight(
            shape=weight.shape, dtype=weight.dtype, trainable=is_parameter, name=weight.name
        )

    def like(value: Any) -> Any:
        if isinstance(value, keras.Layer):
            return copy(value)
        if isinstance(value, keras.Metric | keras.random.SeedGenerator):
            return type(value).from_config(value.get_config())
        if isinstance(value, types.MethodType) and value.__self__ is layer:
            return types.MethodType(value.__func__, new)
        if isinstance(value, dict):
            return {key: like(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(like, value))
        return weights.get(id(value), value)

    for name, value in attributes.items():
        setattr(new, name, like(value))
    new.built = layer.built
    return new


def copy_values(old: keras.Layer, new: keras.Layer) -> None:
    """Copies one layer's own weights, frozen flags and vocabulary."""
    new.trainable = old.trainable
    if getattr(old, "lora_enabled", False) and not new.lora_enabled:
        new.enable_lora(old.lora_rank, old.lora_alpha)
    before, after = internals.own_weights(old), internals.own_weights(new)
    if isinstance(old, TaskLayer) or type(old).__name__ in ("StringLookup", "IntegerLookup"):
        before = after = []
    if [each.shape for each in before] != [each.shape for each in after]:
        raise CannotCopy(f"the copy of layer '{old.name}' has other weights")
    for source, target in zip(before, after, strict=True):
        target.assign(np.array(source))
        target.trainable = source.trainable
    for name, value in vars(old).items():  # A function comes out of a config without its globals.
        if isinstance(value, types.FunctionType) and value.__name__ == "<lambda>":
            internals.set_untracked(new, name, value)
    if isinstance(old, keras.layers.Normalization):
        new.finalize_state()
    elif hasattr(old, "save_assets") and not isinstance(old, keras.layers.TextVectorization):
        _copy_assets(old, new)


def _copy_assets(old: keras.Layer, new: keras.Layer) -> None:
    if getattr(old, "idf_weights", None) is not None:  # Keras 3.12 cannot load these.
        words = old.get_vocabulary()
        new.set_vocabulary(words, idf_weights=np.array(old.idf_weights)[: len(words)])
        return
    with tempfile.TemporaryDirectory() as folder:
        store: dict[str, Any] = {}
        old.save_own_variables(store)
        new.load_own_variables(store)
        old.save_assets(folder)
        new.load_assets(folder)


def _deserialize(config: dict[str, Any]) -> Any:
    config.pop("compile_config", None)
    return keras.saving.deserialize_keras_object(config, safe_mode=False)


def _by_reference(
    layer: keras.layers.Lambda, known: dict[str, Any]
) -> Callable[[], dict[str, Any]]:
    """A config that names the `Lambda`'s very functions, which so keep their globals."""
    entries = {"function": layer.function, "mask": layer.mask}
    entries["output_shape"] = internals.lambda_shape(layer)
    config = {
        **keras.Layer.get_config(layer),
        "name": layer.name,
        "arguments": dict(layer.arguments),
    }
    for key, value in entries.items():
        if callable(value):
            known[name := f"function_{id(value)}"] = value
            value = {"class_name": "function", "config": name, "module": "builtins"}
        config |= {} if value is None else {key: value}
    return config.copy


def _own_objects(layer: keras.Layer) -> dict[str, Any]:
    """The classes and functions that a layer uses, which the user may not have registered."""
    kinds = ("activation", "initializer", "regularizer", "constraint", "standardize", "split")
    used = [
        value for name, value in vars(layer).items() if name.endswith(kinds) and callable(value)
    ]
    named = (each if hasattr(each, "__name__") else type(each) for each in (layer, *used))
    own = (getattr(each, "stock_class", each) for each in named)
    return {
        x.__name__: x for x in own if not str(getattr(x, "__module__", "")).startswith("keras.")
    }
