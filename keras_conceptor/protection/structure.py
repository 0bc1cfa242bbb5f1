"""Finding the library's parts in a model, and checking that they fit together."""

import collections
from typing import TypeVar

import keras

from keras_conceptor import adapters
from keras_conceptor.backend import internals
from keras_conceptor.layers import ConceptorMemory
from keras_conceptor.methods import Method
from keras_conceptor.state import guard
from keras_conceptor.state.matrix_site import MatrixSite
from keras_conceptor.state.site import Site

L = TypeVar("L")


def layers_of(model: keras.Layer, kind: type[L] | tuple[type[L], ...]) -> list[L]:
    return [layer for layer in internals.all_layers(model) if isinstance(layer, kind)]


def has_graph(layer: object) -> bool:
    return isinstance(layer, keras.Model) and bool(internals.nodes(layer))


def weighted_layers(model: keras.Layer) -> list[keras.Layer]:
    """The layers that own weights, or whose cell does. Files name a layer by its place here."""
    layers = internals.all_layers(model)
    return [x for x in layers if internals.own_weights(x) or isinstance(x, keras.layers.RNN)]


def variables_of(model: keras.Layer) -> list[keras.Variable]:
    """The model's weights that are variables, each once."""
    weights = (w for layer in internals.all_layers(model) for w in internals.own_weights(layer))
    return list({id(weight): weight for weight in weights}.values())


def sites_of(model: keras.Layer) -> list[Site]:
    return guard.sites_on(variables_of(model))


def matrices_of(model: keras.Layer) -> list[MatrixSite]:
    return [site for site in sites_of(model) if isinstance(site, MatrixSite)]


def named_sites(model: keras.Model) -> dict[str, Site]:
    """Each site under its layer's name, with the part's name if the layer has several."""
    groups = collections.defaultdict(list)
    for site in sites_of(model):
        layer = site.layer if site.memory is None else site.memory.protected_layer()
        groups[id(layer)].append((layer, site))
    named: dict[str, Site] = {}
    for group in groups.values():
        for layer, site in group:
            part = site.weights[0].name if site.layer is layer else site.layer.name
            name = layer.name if len(group) == 1 else f"{layer.name}/{part}"
            named[f"{name}#{len(named)}" if name in named else name] = site
    if not named:
        raise ValueError(
            f"Model '{model.name}' has no ConceptorMemory and was not given to `protect`, or is "
            "not built yet."
        )
    return named


def output_names(model: keras.Model) -> list[str]:
    layers = [internals.producer(tensor)[0] for tensor in model.outputs]
    return [getattr(layer, "output_name", None) or layer.name for layer in layers]


def call_counts(model: keras.Layer) -> collections.Counter[int]:
    """How often one pass calls each layer of the model's graph and of nested ones, by `id`."""
    counts: collections.Counter[int] = collections.Counter()
    for node in internals.nodes(model):
        counts[id(node.operation)] += 1
        counts += call_counts(node.operation)
    if not has_graph(model) and isinstance(model, keras.Layer):
        for inner in internals.sublayers(model):
            counts += call_counts(inner)
    return counts


def readers(model: keras.Model) -> dict[int, list[keras.Layer | None]]:
    """What reads each layer's output in one graph, by `id`. `None` is the model's output."""
    read_by = collections.defaultdict(list)
    for node in internals.nodes(model):
        for tensor in node.input_tensors:
            read_by[id(internals.producer(tensor)[0])].append(node.operation)
    for tensor in model.outputs if read_by else ():
        read_by[id(internals.producer(tensor)[0])].append(None)
    return read_by


def all_readers(model: keras.Model) -> dict[int, list[keras.Layer | None]]:
    graphs = layers_of(model, keras.Model)
    return {key: each for graph in graphs for key, each in readers(graph).items()}


def followers(model: keras.Model) -> dict[int, list[keras.Layer]]:
    """By `id` of a layer that is called once, the unbranched chain of layers after it."""
    counts, read_by, chains = call_counts(model), all_readers(model), {}
    for layer in filter(adapters.adapted_class, internals.all_layers(model)):
        chain = [layer]
        while len(after := read_by.get(id(chain[-1]), [])) == 1 and counts[id(after[0])] == 1:
            chain.append(after[0])
        chains[id(layer)] = chain[1:] if counts[id(layer)] == 1 else []
    return chains


def require_supported(model: keras.Model) -> list[MatrixSite]:
    """The protected matrices. Raises if the layer of one has become a kind that has none."""
    in_memories = (site for memory in layers_of(model, ConceptorMemory) for site in memory.sites)
    sites = list({id(site): site for site in (*matrices_of(model), *in_memories)}.values())
    for site in sites:
        try:
            adapters.maps_of(site.layer)
        except adapters.UnsupportedLayer as reason:
            raise ValueError(f"Layer '{site.layer.name}' cannot be protected: {reason}.") from None
    return sites


def check(model: keras.Model) -> None:
    """Raises for anything that would let the model forget silently."""
    memories = [memory for memory in layers_of(model, ConceptorMemory) if memory.sites]
    sites = require_supported(model)
    factors = {id(factor) for site in sites for factor in site.linear.adapter}
    for layer in internals.all_layers(model):
        if isinstance(layer.activity_regularizer, Method):
            raise ValueError(layer.activity_regularizer.unbound_message(f"'{layer.name}'"))
        for weight in internals.own_weights(layer):
            if isinstance(weight.regularizer, Method) and id(weight) not in factors:
                raise ValueError(
                    weight.regularizer.unbound_message(f"'{layer.name}/{weight.name}'")
                )

    tailed = [memory for memory in memories if memory.sites[-1].block.tail]
    counts, read_by = (call_counts(model), all_readers(model)) if tailed else ({}, {})
    for memory in tailed:
        chain = [memory.protected_layer(), *memory.sites[-1].block.tail]
        for member in chain:
            if counts[id(member)] > 1:
                raise ValueError(
                    f"Layer '{member.name}' is called {counts[id(member)]} times, so "
                    f"'{memory.name}' cannot follow it. Put the memory directly after "
                    f"'{chain[0].name}'."
                )
        for member in chain[:-1]:
            if len(read_by.get(id(member), ())) > 1:
                raise ValueError(
                    f"The output of layer '{member.name}' branches off before it reaches "
                    f"'{memory.name}'. Put the memory directly after '{member.name}'."
                )


def other_layers(model: keras.Model) -> ValueError:
    return ValueError(
        f"Model '{model.name}' does not have the layers of the one that was saved. Build it as it "
        "was then."
    )
