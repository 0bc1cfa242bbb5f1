"""Weights that nothing protects."""

import warnings
from collections.abc import Sequence
from typing import Any

import keras

from keras_conceptor.backend import internals
from keras_conceptor.layers import RidgeHead, TaskHeads
from keras_conceptor.layers.base import TaskLayer
from keras_conceptor.protection import structure
from keras_conceptor.state import guard


class UnguardedWeightsWarning(UserWarning):
    """Weights that earlier tasks depend on are about to train with nothing to protect them."""


def unguarded_layers(model: keras.Model) -> list[keras.Layer]:
    """The outermost layers with weights of which none is protected, frozen or not."""

    def visit(layer: keras.Layer) -> list[keras.Layer]:
        weights = structure.variables_of(layer)
        holds_ours = guard.sites_on(weights) or structure.layers_of(layer, TaskLayer)
        if isinstance(layer, keras.Model) or holds_ours:
            return [outermost for inner in internals.sublayers(layer) for outermost in visit(inner)]
        return [layer] if weights else []

    return list({id(layer): layer for layer in visit(model)}.values())


def unguarded(model: keras.Model) -> list[Any]:
    """Those layers, and the trainable weights outside them that nothing protects."""
    layers = unguarded_layers(model)
    known = [weight for site in structure.sites_of(model) for weight in site.guarded]
    for layer in (*layers, *structure.layers_of(model, TaskLayer)):
        known += structure.variables_of(layer)
    ids = set(map(id, known))
    return [*layers, *(weight for weight in model.trainable_variables if id(weight) not in ids)]


def freezes(model: keras.Model) -> bool:
    """Whether `consolidate` freezes what is unguarded. With heads alone, a model is fine-tuned."""
    return bool(structure.sites_of(model) or structure.layers_of(model, RidgeHead))


def freeze_unguarded(model: keras.Model, free: Sequence[bool] = ()) -> None:
    """Batch normalization then keeps to its moving statistics.

    Args:
        free: For each of the `unguarded_layers`, whether it is to train all the same.
    """
    layers = unguarded_layers(model) if free else []
    if free and len(free) == len(layers):
        for layer, trains in zip(layers, free, strict=True):
            layer.trainable = bool(trains)
        return
    for item in unguarded(model) if freezes(model) else ():
        item.trainable = False


def held_weights(model: keras.Model) -> list[keras.Variable]:
    """The weights that no layer may write in a later task, as some do beside the optimizer."""
    free = [layer for layer in unguarded_layers(model) if layer.trainable]
    exempt = [weight for layer in free for weight in structure.variables_of(layer)]
    for layer in structure.layers_of(model, keras.layers.RNN):
        exempt += internals.own_weights(layer)  # The state that it carries between batches.
    ids = set(map(id, (*exempt, *model.trainable_variables)))
    return [weight for weight in structure.variables_of(model) if id(weight) not in ids]


def warn_of_free_weights(model: keras.Model) -> None:
    """For a model that has finished a task and is about to train."""
    if any(len(heads.widths()) == 2 for heads in structure.layers_of(model, TaskHeads)):
        # New heads on a consolidated trunk: nothing depends on the layers outside it yet.
        for trunk in internals.sublayers(model):
            if isinstance(trunk, keras.Model) and structure.sites_of(trunk):
                warn_of_free_weights(trunk)
        return
    if free := [item.name for item in unguarded(model) if item.trainable]:
        warnings.warn(
            f"{free} will train with nothing to protect them, so earlier tasks can be forgotten. "
            "Set `trainable = False`, or protect them before `consolidate`: `protect` covers the "
            "layers that are trainable then.",
            UnguardedWeightsWarning,
            stacklevel=7,
        )
