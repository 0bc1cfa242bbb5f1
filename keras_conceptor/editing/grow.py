"""More neurons or words. Each call returns a copy, compiled if the model was."""

import math
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
from keras import layers

from keras_conceptor import _checks
from keras_conceptor.backend import internals
from keras_conceptor.editing import classes, duplicate, taxonomy
from keras_conceptor.editing.class_map import Head
from keras_conceptor.layers import RidgeHead
from keras_conceptor.observation import stable
from keras_conceptor.protection import paths, resizing, structure, vocabulary
from keras_conceptor.state import guard
from keras_conceptor.training import attaching


def grow(model: keras.Model, layer_name: str, units: int) -> keras.Model:
    """A copy of the model with `units` more neurons, filters or table rows in one protected layer.

    The new neurons are free, and nothing reads them yet, so every task's output is as before.
    Growing an output layer is `add_classes`. The copy's optimizer starts afresh.
    """
    attaching.adopt(model)
    growable = [layer for layer in resizing.candidates(model) if _can_grow(layer)]
    matches = [layer for layer in growable if layer.name == layer_name]
    if len(matches) != 1:
        raise ValueError(
            "`layer_name` must name one protected Dense layer, Embedding or convolution "
            f"(ungrouped, channels last). This model has {[x.name for x in growable]}. "
            f"Received: {layer_name!r}"
        )
    layer, units = matches[0], _checks.count("units", units)
    is_table = isinstance(layer, layers.Embedding)
    if isinstance(layer, RidgeHead) or not is_table and paths.follow(model, layer).is_output:
        index = next(iter(paths.follow(model, layer).outputs), 0)
        return taxonomy.with_more(Head(attaching.adopt(model), layer, index), units)
    stable.require_same_width(attaching.adopt(model), layer)
    classes.require_room(layer, units)
    copy, grown = _changed(model, layer, units)
    if not is_table:
        _wake_new_neurons(grown, resizing.size_of(layer))
    return copy


def add_words(
    model: keras.Model, words: Iterable[Any], layer_name: str | None = None
) -> keras.Model:
    """A copy of the model that knows these words, category values or ids too.

    Old words keep their ids and vectors, and a new one starts as the unknown word was. The new
    ones are appended in sorted order. If `max_tokens` has no room for all, the commonest are taken.

    ```python
    model = add_words(model, new_texts)
    model.fit(new_texts, new_labels)
    ```

    Args:
        model: A protected model with a `TextVectorization`, `StringLookup` or `IntegerLookup` in
            it, such as one that starts at the `get_inputs()` of a `FeatureSpace`. Every table or
            layer that reads the lookup grows with it.
        words: Any that it knows already are skipped. A `TextVectorization` standardizes and splits
            each entry as it does its inputs. If every entry is one token, they are words, and all
            are taken. Otherwise all are texts, and a word is taken only if three different ones
            have it, because every copy of the model shows its vocabulary.
        layer_name: Which of several lookups: its name, or that of the feature that it reads.

    Returns:
        The copy, compiled if the model was.
    """
    attaching.adopt(model)
    layer = vocabulary.find(model, layer_name)
    new, lookup = vocabulary.choose(layer, words), internals.lookup_of(layer)
    tables = paths.tables_of(model, layer) if lookup.output_mode == "int" else []
    rows = [x.input_dim if isinstance(x, layers.Embedding) else x.num_tokens for x in tables]
    return _changed(model, layer, len(new), words=new, rows=rows, max_tokens=lookup.max_tokens)[0]


def _can_grow(layer: keras.Layer) -> bool:
    return (
        isinstance(layer, RidgeHead)
        or bool(guard.sites_on(internals.own_weights(layer)))
        and (isinstance(layer, layers.Embedding) or paths.is_plain_matrix(layer))
    )


def _changed(
    model: keras.Model, layer: keras.Layer, count: int, **more: object
) -> tuple[keras.Model, keras.Layer]:
    protection = duplicate.duplicate(model)
    pairs = zip(resizing.candidates(model), resizing.candidates(protection.model), strict=True)
    target = next(new for old, new in pairs if old is layer)
    if count:
        resizing.change(protection, target, resizing.size_of(layer) + count, **more)
    duplicate.compile_like(protection.model, model)
    return protection.model, target


def _wake_new_neurons(layer: keras.Layer, width: int) -> None:
    """Gives them their random increment now: an open or reopened task would not."""
    weight = internals.stored_weight(layer, "kernel")
    kernel, (site,) = np.array(weight), structure.matrices_of(layer)
    rng = site.random_generator(kernel.shape[-1])
    if site.task_weight:
        noise = site.split(site.method.random_increment(site, rng))[0]
    else:
        noise = rng.standard_normal(kernel.shape) / math.sqrt(site.linear.input_dim)
    kernel[..., width:] = noise[..., width:]
    weight.assign(kernel)
