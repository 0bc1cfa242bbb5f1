"""What a run depends on, in a form that another process can compare."""

import functools
import hashlib
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

# These differ between two processes that build the same model.
_INCIDENTAL = {"name", "module", "shared_object_id", "build_config"}


def of_data(data: Any) -> str:
    digest = hashlib.sha256()
    for part in keras.tree.flatten(data):
        array = np.asarray(part)
        digest.update(f"{array.dtype.str}{array.shape}".encode())
        plain = array.dtype.kind in "biuf"
        digest.update(np.ascontiguousarray(array).data if plain else repr(array.tolist()).encode())
    return digest.hexdigest()[:16]


def of_model(model: keras.Model, layers: Sequence[keras.Layer]) -> dict[str, Any]:
    """The settings of the layers, the optimizer and the loss, each under a name for messages."""
    settings: dict[str, Any] = {"the layers": " ".join(type(layer).__name__ for layer in layers)}
    for index, layer in enumerate(layers):
        settings |= _settings(f"layer {index} ({type(layer).__name__})", layer)
    for name in ("optimizer", "loss"):
        settings |= _settings(name, getattr(model, name, None))
    return settings


def of_fit(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `fit` that shape what is learned, with the defaults of those not given."""
    parameters = inspect.signature(keras.Model.fit).parameters
    names = [name for name in parameters if name not in ("self", "x", "y", "verbose", "callbacks")]
    values = {name: options.get(name, parameters[name].default) for name in names}
    return of(values | {"batch_size": values["batch_size"] or 32})


def of(values: Mapping[str, Any]) -> dict[str, Any]:
    """Any settings, flattened to plain values."""
    return dict(pair for name in values for pair in _settings(name, values[name]).items())


def _settings(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return {name: value if value == value else "nan"}
    if isinstance(value, np.ndarray):
        return {name: of_data(value)}
    if isinstance(value, functools.partial):
        value = (value.func, value.args, value.keywords)
    if isinstance(value, Mapping) and value.get("class_name") == "__lambda__":
        return {name: "lambda"}  # Its bytecode holds the path and line of its source.
    parts: list[tuple[Any, Any]]
    if isinstance(value, Mapping):
        settings, parts = (
            {name: "given"},
            [pair for pair in value.items() if pair[0] not in _INCIDENTAL],
        )
    elif isinstance(value, list | tuple):
        settings, parts = {name: f"{len(value)} items"}, list(enumerate(value))
    else:
        settings, parts = {name: getattr(value, "__name__", type(value).__name__)}, []
        try:
            parts = [pair for pair in value.get_config().items() if pair[0] not in _INCIDENTAL]
        except (AttributeError, NotImplementedError, TypeError, ValueError):
            return settings  # A function, or a custom object that has no config.
    for key, part in parts:
        settings |= _settings(f"{name}.{key}", part)
    return settings
