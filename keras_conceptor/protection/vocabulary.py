"""Lookup layers, and the words that they gain. A vocabulary is public, so it must hide texts."""

import collections
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
from keras import layers

from keras_conceptor.algebra.mixtures import MIN_TEXTS
from keras_conceptor.backend import internals
from keras_conceptor.protection import structure

LOOKUPS = (layers.TextVectorization, layers.StringLookup, layers.IntegerLookup)


def known(layer: keras.Layer) -> list[Any]:
    """The vocabulary, as Python's own strings or integers."""
    return [x.item() if isinstance(x, np.generic) else x for x in layer.get_vocabulary()]


def padded(layer: keras.Layer, size: int) -> list[Any]:
    """A subclassed model that is being loaded or copied gets its real words afterwards."""
    words = known(layer)
    has_integers = isinstance(layer, layers.IntegerLookup)
    return words + [i - 2**31 if has_integers else f"word {i}" for i in range(len(words), size)]


def unknown_ids(layer: keras.Layer) -> slice:
    """The ids that unknown words get; all ids, if the layer refuses such words."""
    lookup = internals.lookup_of(layer)
    first = int(lookup.mask_token is not None and lookup.output_mode == "int")
    return slice(first, first + lookup.num_oov_indices if lookup.num_oov_indices else None)


def find(model: keras.Model, name: str | None) -> keras.Layer:
    """The one lookup that has this name, or that reads the model's input of this name."""
    inner = {
        id(internals.lookup_of(x)) for x in structure.layers_of(model, layers.TextVectorization)
    }
    tables = [x for x in structure.layers_of(model, LOOKUPS) if id(x) not in inner]
    inputs = _inputs_of(model)
    matches = [x for x in tables if name in (None, x.name)]
    matches = matches or [x for x in tables if name in inputs[id(x)]]
    if len(matches) != 1:
        known = {each.name: sorted(inputs[id(each)]) for each in tables}
        raise ValueError(
            "`add_words` needs one TextVectorization, StringLookup or IntegerLookup. Among "
            "several, `layer_name` is the layer's name or that of the input that it reads. This "
            f"model has these layers, with their inputs: {known}. Received: layer_name={name!r}. "
            "If ids are made outside the model, add rows to its Embedding with `grow`. For a "
            "FeatureSpace, protect the model that starts at its `get_inputs()`."
        )
    return matches[0]


def _inputs_of(model: keras.Model) -> dict[int, set[str]]:
    """By the `id` of a layer, the names and keys of the inputs that it reads directly."""
    names = collections.defaultdict(set)
    for graph in filter(structure.has_graph, structure.layers_of(model, keras.Model)):
        inputs = internals.input_structure(graph)
        keys = inputs.items() if isinstance(inputs, dict) else ()
        read_by = structure.readers(graph)
        for name, tensor in (*keys, *((each.name, each) for each in graph.inputs)):
            for reader in read_by[id(internals.producer(tensor)[0])]:
                names[id(reader)].add(name)
    return names


def choose(layer: keras.Layer, words: Any) -> list[Any]:
    """The words to append to the layer's vocabulary, sorted."""
    lookup, entries = internals.lookup_of(layer), _entries(layer, words)
    if isinstance(layer, layers.TextVectorization):
        tokens = _tokens(layer, entries)
    else:
        tokens = [(each,) for each in entries]
    # Among texts, an entry of one token is a short message, and no word that the user names.
    are_texts = any(len(each) > 1 for each in tokens)
    different = set(tokens) if are_texts else tokens
    counts = collections.Counter(word for entry in different for word in set(entry))
    vocabulary = known(layer)
    unknown = set(counts) - {"", lookup.mask_token, lookup.oov_token, *vocabulary}
    new = [word for word in unknown if not are_texts or counts[word] >= MIN_TEXTS]
    if unknown and not new:
        warnings.warn(
            f"No word was added to layer '{layer.name}', since no new one is in {MIN_TEXTS} "
            "different texts. To add rare words, give a list of single words.",
            stacklevel=3,
        )
    if broken := [word for word in new if "\n" in str(word)]:
        raise ValueError(f"Keras cannot save a word with a line break. Received: {broken[0]!r}")
    room = len(new) if lookup.max_tokens is None else lookup.max_tokens - len(vocabulary)
    if len(new) > room:
        limit = f"Layer '{layer.name}' has max_tokens={lookup.max_tokens}"
        if room <= 0:
            raise ValueError(
                f"{limit} and is full, so none of the {len(new)} new words fits. Go on without "
                "them, or build the layer with `max_tokens=None` or with room to spare."
            )
        warnings.warn(
            f"{limit}, so only the commonest {room} of the {len(new)} new words were added.",
            stacklevel=3,
        )
        new = sorted(new, key=lambda word: (-counts[word], word))[:room]
    return sorted(new)


def _entries(layer: keras.Layer, words: Any) -> list[Any]:
    entries = list(_flat(words))
    if isinstance(layer, layers.IntegerLookup):
        bounds = np.iinfo(layer.vocabulary_dtype)
        kind = f"integers that fit {layer.vocabulary_dtype}"
        wrong = [x for x in entries if type(x) is not int or not bounds.min <= x <= bounds.max]
    else:
        kind, wrong = "strings", [x for x in entries if not isinstance(x, str)]
    if wrong:
        raise ValueError(f"`words` must be {kind} for layer '{layer.name}'. Received: {wrong[0]!r}")
    return entries


def _flat(nested: Any) -> Iterator[Any]:
    """The Python values in lists, arrays, tensors or batches of them, however they are nested."""
    nested = nested.numpy() if hasattr(nested, "numpy") else nested
    nested = nested.tolist() if hasattr(nested, "tolist") else nested
    if isinstance(nested, Iterable) and not isinstance(nested, str | bytes):
        for each in nested:
            yield from _flat(each)
    else:
        yield nested.decode() if isinstance(nested, bytes) else nested


def _tokens(layer: layers.TextVectorization, texts: list[str]) -> list[tuple[str, ...]]:
    """Each text as the layer standardizes and splits it."""
    rows = internals.split_text(layer, np.array(texts, object)).numpy() if texts else []
    return [tuple(filter(None, _flat(row))) for row in rows]
