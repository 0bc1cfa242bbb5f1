"""Choosing the words that a vocabulary gains. It is public, so it must not give a text away."""

import collections
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_conceptor import _keras

#: The fewest different texts that must have a word before it is taken from them.
MIN_TEXTS = 3


def known(layer: keras.Layer) -> list[Any]:
    """The vocabulary, as Python's own strings or integers."""
    return [x.item() if isinstance(x, np.generic) else x for x in layer.get_vocabulary()]


def choose(layer: keras.Layer, given: Any) -> list[Any]:
    """The words to append to the layer's vocabulary, sorted."""
    lookup, entries = _keras.lookup_of(layer), _entries(layer, given)
    if isinstance(layer, keras.layers.TextVectorization):
        tokens = _tokens(layer, entries)
    else:
        tokens = [(each,) for each in entries]
    named = collections.Counter(each[0] for each in tokens if len(each) == 1)
    in_texts = collections.Counter(w for text in set(tokens) if len(text) > 1 for w in set(text))
    vocabulary = known(layer)
    unknown = {*named, *in_texts} - {"", lookup.mask_token, lookup.oov_token, *vocabulary}
    new = [word for word in unknown if named[word] or in_texts[word] >= MIN_TEXTS]
    if unknown and not new:
        warnings.warn(
            f"No word was added to layer '{layer.name}', since no new one is in {MIN_TEXTS} "
            "different texts. To add a rare word, give it as an entry of its own.",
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
        new = sorted(new, key=lambda word: (-named[word] - in_texts[word], word))[:room]
    return sorted(new)


def _entries(layer: keras.Layer, given: Any) -> list[Any]:
    entries = list(_flat(given))
    if wrong := [each for each in entries if not isinstance(each, str)]:
        raise ValueError(
            f"`words` must be strings for layer '{layer.name}'. Received: {wrong[0]!r}"
        )
    return entries


def _flat(given: Any) -> Iterator[Any]:
    """The Python values in lists, arrays, tensors or batches of them, however they are nested."""
    given = given.numpy() if hasattr(given, "numpy") else given
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, Iterable) and not isinstance(given, str | bytes):
        for each in given:
            yield from _flat(each)
    else:
        yield given.decode() if isinstance(given, bytes) else given


def _tokens(layer: keras.layers.TextVectorization, texts: list[str]) -> list[tuple[str, ...]]:
    """Each text as the layer standardizes and splits it."""
    rows = _keras.split_text(layer, np.array(texts, object)).numpy() if texts else []
    return [tuple(filter(None, _flat(row))) for row in rows]
