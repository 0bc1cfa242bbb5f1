"""Checking that models can be merged: the same layers, protected alike, from the same base."""

import itertools
from typing import Any

import keras
import numpy as np

from keras_conceptor.backend import internals
from keras_conceptor.editing.merging.family import Member
from keras_conceptor.layers import ConceptorMemory, RidgeHead, TaskHeads
from keras_conceptor.protection import lineage
from keras_conceptor.protection.resizing import HAS_VOCABULARY

# What changes the function of a layer and not the shapes of its weights.
_SETTINGS = ("activation", "strides", "padding", "dilation_rate", "pool_size", "go_backwards")
_LOOKUPS = (*HAS_VOCABULARY, keras.layers.IntegerLookup)
_IDLE = (keras.layers.InputLayer, keras.layers.Dropout, ConceptorMemory, keras.Model)


def require_alike(members: list[Member]) -> None:
    for other in members[1:]:
        _require_same_layers(members[0], other)
        _require_same_sites(members[0], other)
        _require_same_features(members[0], other)
    for pair in itertools.combinations(members, 2):
        _require_related(*pair)
    for member in members:
        for layer in filter(lineage.lora_factors, member.layers):
            if "int" in lineage.stock_weights(layer)[0].dtype:
                raise ValueError(
                    f"Layer '{layer.name}' of {member.label} has LoRA on a quantized kernel, which "
                    "cannot take up the merged change. Quantize after `merge`."
                )


def _require_same_features(first: Member, second: Member) -> None:
    for a, b in zip(first.ridges.values(), second.ridges.values(), strict=True):
        if a.random_features and not np.array_equal(a.projection, b.projection):
            raise ValueError(
                f"Layer '{a.name}' of {first.label} and layer '{b.name}' of {second.label} drew "
                "other random features, so their sums do not add up. Start each model from a copy "
                "of one saved model."
            )


def _require_related(first: Member, second: Member) -> None:
    if first.stamps & second.stamps:
        return
    origins = [each.protection.state.origin for each in (first, second)]
    is_known = len(origins[0]) == len(origins[1]) == len(first.layers)
    for place, pair in enumerate(zip(first.layers, second.layers, strict=True)):
        if not (origins[0][place] == origins[1][place] if is_known else _resemble(*pair)):
            raise ValueError(
                f"Layer '{pair[0].name}' of {first.label} and layer '{pair[1].name}' of "
                f"{second.label} did not start from the same base, so their units do not match. "
                "Train each model from a copy of one saved model."
            )


def _resemble(first: keras.Layer, second: keras.Layer) -> bool:
    """For models that were trained before they were protected, whose start nothing recorded.

    Kernels from two random starts have a correlation near 0, however alike their training was.
    """
    for a, b in zip(lineage.values_of(first), lineage.values_of(second), strict=True):
        if a.ndim > 1 and np.isfinite(a).all() and a.std() and b.std():
            if np.corrcoef(a.ravel(), b.ravel())[0, 1] < np.clip(3 / np.sqrt(a.size), 0.2, 0.5):
                return False
    return True


def _require_same_layers(first: Member, second: Member) -> None:
    for a, b in itertools.zip_longest(*map(_working_layers, (first, second))):
        if a is None or b is None:
            layer, has, lacks = (a, first, second) if b is None else (b, second, first)
            raise ValueError(f"Layer '{layer.name}' of {has.label} has no match in {lacks.label}.")
        outlines = _outline(a), _outline(b)
        for key in (key for key in outlines[0] if outlines[0][key] != outlines[1].get(key)):
            values = (
                "" if key == "vocabulary" else f": {outlines[0][key]} and {outlines[1].get(key)}"
            )
            raise ValueError(
                f"Layer '{a.name}' of {first.label} and layer '{b.name}' of {second.label} differ "
                f"in their {key}{values}. `merge` takes models of one shape: add classes, words or "
                "neurons to the base, before it is copied."
            )


def _working_layers(member: Member) -> list[keras.Layer]:
    layers = internals.all_layers(member.model)
    return [x for x in layers if not isinstance(x, _IDLE) or any(x is y for y in member.layers)]


def _outline(layer: keras.Layer) -> dict[str, Any]:
    outline: dict[str, Any] = {"type": type(layer).__name__}
    if isinstance(layer, TaskHeads):  # Each head has a width of its own.
        return {**outline, "inputs": layer.kernel.shape[0]}
    outline["shapes"] = [tuple(weight.shape) for weight in lineage.stock_weights(layer)]
    for name in (each for each in _SETTINGS if hasattr(layer, each)):
        value = getattr(layer, name)
        outline[name] = (
            getattr(value, "__name__", type(value).__name__) if callable(value) else value
        )
    if isinstance(layer, _LOOKUPS):
        outline["vocabulary"] = list(layer.get_vocabulary())
    if isinstance(layer, RidgeHead):
        config = layer.get_config()
        outline |= {k: v for k, v in config.items() if k not in ("name", "trainable", "dtype")}
    return outline


def _require_same_sites(first: Member, second: Member) -> None:
    for has, lacks in ((first, second), (second, first)):
        for key in sorted(has.sites.keys() - lacks.sites.keys()):
            raise ValueError(
                f"Layer '{has.sites[key].layer.name}' is protected in {has.label}, and not in the "
                f"same way in {lacks.label}. Protect the same layers in each, with one method."
            )
