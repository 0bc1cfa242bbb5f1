"""Finding the library's parts in a model, and checking that they fit together."""

import collections
import warnings
from typing import TypeVar

import keras

from keras_conceptor import _keras, maps
from keras_conceptor.layers import ConceptorMemory, TaskHeads
from keras_conceptor.layers.memory import bound_memory
from keras_conceptor.layers.site import Site
from keras_conceptor.layers.state import TaskLayer
from keras_conceptor.methods import Method

L = TypeVar("L")


class UnguardedWeightsWarning(UserWarning):
    """Weights that earlier tasks depend on are about to train with nothing to protect them."""


def layers_of(model: keras.Layer, kind: type[L]) -> list[L]:
    return [layer for layer in _keras.all_layers(model) if isinstance(layer, kind)]


def sites_of(model: keras.Model) -> list[Site]:
    return [site for memory in layers_of(model, ConceptorMemory) for site in memory.sites]


def named_sites(model: keras.Model) -> dict[str, Site]:
    """Each site under its layer's name, with the part's name if the layer has several."""
    named: dict[str, Site] = {}
    for memory in layers_of(model, ConceptorMemory):
        for site in memory.sites:
            layer, linear = memory.protected_layer(), site.linear
            part = linear.kernel.name if linear.layer is layer else linear.layer.name
            name = layer.name if len(memory.sites) == 1 else f"{layer.name}/{part}"
            named[f"{name}#{len(named)}" if name in named else name] = site
    if not named:
        raise ValueError(f"Model '{model.name}' has no ConceptorMemory, or is not built yet.")
    return named


def output_names(model: keras.Model) -> list[str]:
    layers = [_keras.producer(tensor)[0] for tensor in model.outputs]
    return [getattr(layer, "output_name", None) or layer.name for layer in layers]


def call_counts(model: keras.Model) -> collections.Counter[int]:
    """How often one pass calls each layer of the model's graph and of nested ones, by `id`."""
    counts: collections.Counter[int] = collections.Counter()
    calls = [node.operation for node in _keras.nodes(model)] or _keras.sublayers(model)
    for layer in calls:
        counts[id(layer)] += 1
        if isinstance(layer, keras.Layer):
            counts += call_counts(layer)
    return counts


def readers(model: keras.Model) -> dict[int, list[keras.Layer | None]]:
    """What reads each layer's output in one graph, by `id`. `None` is the model's output."""
    found = collections.defaultdict(list)
    for node in _keras.nodes(model):
        for tensor in node.input_tensors:
            found[id(_keras.producer(tensor)[0])].append(node.operation)
    for tensor in model.outputs if found else ():
        found[id(_keras.producer(tensor)[0])].append(None)
    return found


def check(model: keras.Model) -> None:
    """Raises for anything that would let the model forget silently."""
    memories = [memory for memory in layers_of(model, ConceptorMemory) if memory.sites]
    for layer in (memory.protected_layer() for memory in memories):
        try:
            maps.maps_of(layer)
        except maps.UnsupportedLayer as reason:
            raise ValueError(f"Layer '{layer.name}' cannot be protected: {reason}.") from None

    for layer in _keras.all_layers(model):
        if isinstance(layer.activity_regularizer, Method):
            raise ValueError(layer.activity_regularizer.unbound_message(f"'{layer.name}/output'"))
        for weight in _keras.own_weights(layer):
            method, memory = weight.regularizer, bound_memory(weight)
            if memory is not None and memory not in memories:
                method = memory.sites[0].method
            if isinstance(method, Method):
                raise ValueError(method.unbound_message(f"'{layer.name}/{weight.name}'"))

    counts = call_counts(model)
    read_by = {key: each for m in layers_of(model, keras.Model) for key, each in readers(m).items()}
    for memory in memories:
        chain = [memory.protected_layer(), *memory.sites[-1].block.tail]
        for member in chain:
            if counts[id(member)] > 1:
                raise ValueError(
                    f"Layer '{member.name}' is called {counts[id(member)]} times, and a memory "
                    "can follow only one call. Use a separate layer for each call, or remove the "
                    "regularizer and the memory to have the layer frozen after the first task."
                )
        for member in chain[:-1]:
            if len(read_by.get(id(member), ())) > 1:
                raise ValueError(
                    f"The output of layer '{member.name}' branches off before it reaches "
                    f"'{memory.name}'. Put the memory directly after '{member.name}'."
                )


def unguarded_layers(model: keras.Model) -> list[keras.Layer]:
    """The layers with weights that no memory protects, frozen or not."""
    guarded = {id(site.linear.layer) for site in sites_of(model)}

    def is_guarded(layer: keras.Layer) -> bool:
        return isinstance(layer, TaskLayer) or id(layer) in guarded

    def visit(layer: keras.Layer) -> list[keras.Layer]:
        if isinstance(layer, keras.Model) or any(map(is_guarded, _keras.all_layers(layer))):
            return [found for inner in _keras.sublayers(layer) for found in visit(inner)]
        return [layer] if layer.weights else []

    return list({id(layer): layer for layer in visit(model)}.values())


def loose_weights(model: keras.Model) -> list[keras.Variable]:
    """Trainable weights that belong to a container of protected layers, not to a layer in it."""
    owned = [weight for site in sites_of(model) for weight, _ in site.pairs]
    for layer in (*unguarded_layers(model), *layers_of(model, TaskLayer)):
        owned += layer.variables
    known = {id(weight) for weight in owned}
    return [weight for weight in model.trainable_variables if id(weight) not in known]


def freezes(model: keras.Model) -> bool:
    """Whether `consolidate` freezes what is unguarded. With heads alone, a model is fine-tuned."""
    return not all(isinstance(layer, TaskHeads) for layer in layers_of(model, TaskLayer))


def freeze_unguarded(model: keras.Model) -> None:
    """Freezes what no memory protects. Batch normalization then keeps to its moving statistics."""
    if freezes(model):
        for item in (*unguarded_layers(model), *loose_weights(model)):
            item.trainable = False


def require_gentle_constraints(model: keras.Model) -> None:
    """Constraints act on increments, so one that pushes a weight away from 0 would wreck it."""
    for site in sites_of(model):
        for weight in (live for live, _ in site.pairs if live.constraint and live.trainable):
            tiny = keras.ops.full(weight.shape, 1e-6, weight.dtype)
            if float(keras.ops.max(keras.ops.abs(weight.constraint(tiny)))) > 1e-5:
                raise ValueError(
                    f"The constraint on '{site.linear.layer.name}/{weight.name}' does not allow "
                    "a small increment, so it would overwrite earlier tasks. Remove it, or freeze "
                    "the layer."
                )


def warn_of_free_weights(model: keras.Model) -> None:
    """For a model that has finished a task and is about to train."""
    if any(len(heads.widths()) == 2 for heads in layers_of(model, TaskHeads)):
        # New heads on a consolidated trunk: nothing depends on the layers outside it yet.
        for trunk in _keras.sublayers(model):
            if isinstance(trunk, keras.Model) and sites_of(trunk):
                warn_of_free_weights(trunk)
        return
    free = [
        item.name for item in (*unguarded_layers(model), *loose_weights(model)) if item.trainable
    ]
    if free:
        warnings.warn(
            f"{free} will train with nothing to protect them, so earlier tasks can be forgotten. "
            "Give them a regularizer and a ConceptorMemory, or set `trainable = False`.",
            UnguardedWeightsWarning,
            stacklevel=5,
        )
