"""Giving a layer more channels, rows or words, taking the last ones away again, or
making its classes out of others.

A change is a dict of the layer's place in the model and its `old` and `new` size. A model keeps
the list of its changes, so that `rollback` can undo them, and so that a subclassed model, whose
constructor knows nothing of them, can be loaded and copied.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import keras
import numpy as np
from keras import layers

from keras_conceptor import adapters, backend
from keras_conceptor.backend import internals
from keras_conceptor.layers import RidgeHead, TaskHeads
from keras_conceptor.protection import outputs, paths, structure, vocabulary
from keras_conceptor.protection.anchors import Anchored
from keras_conceptor.protection.protection import Protection
from keras_conceptor.state import guard
from keras_conceptor.state.continual import Change
from keras_conceptor.state.diagonal_site import DiagonalSite
from keras_conceptor.state.matrix_site import INPUT_SIDE, OUTPUT_SIDE, MatrixSite

Take = Callable[[np.ndarray], np.ndarray]
#: Given where each block of rows begins and how many rows to leave alone, sets the new words' rows.
Start = Callable[[Iterable[int], int], Take]
HAS_VOCABULARY = vocabulary.LOOKUPS
# The logit of a new label: a probability of 2%, from which it can still learn quickly.
_OFF = -4.0


def size_of(layer: keras.Layer) -> int:
    if isinstance(layer, HAS_VOCABULARY):
        # One that was made from a config knows its size before it is given its words.
        promised = internals.lookup_of(layer).get_config()["vocabulary_size"]
        return int(promised or layer.vocabulary_size())
    return int(getattr(layer, _size_name(layer)))


def candidates(model: keras.Model) -> list[keras.Layer]:
    """The layers that a change can name, by their place here, which is a part of the format."""
    kinds = (layers.Dense, layers.Conv1D, layers.Conv2D, layers.Conv3D, layers.Embedding)
    groups = (
        (*kinds, layers.TextVectorization, layers.StringLookup),
        RidgeHead,
        layers.IntegerLookup,
    )
    return [layer for group in groups for layer in structure.layers_of(model, group)]


def change(protection: Protection, layer: keras.Layer, new: int, **more: Any) -> None:
    place = next(i for i, each in enumerate(candidates(protection.model)) if each is layer)
    entry = cast(Change, {"layer": place, "old": size_of(layer), "new": new, **more})
    protection.last_values()
    _apply(protection.model, layer, entry, entry["new"])
    protection.commit(growth=[*protection.state.growth, entry])


def match(protection: Protection, wanted: list[Change], sizes: Sequence[int] = ()) -> None:
    """Undoes the changes that are not wanted, and makes those that are missing.

    Args:
        sizes: Of the `candidates`, if known. A layer may have been built as wide as it later grew.
    """
    model, present = protection.model, protection.state.growth
    if wanted == present:
        return
    if protection.is_fitting:
        raise ValueError(
            "The checkpoint has other classes, words or neurons than the model that `fit` is "
            "training. Load it before `fit`, or give each update a backup folder of its own."
        )
    changeable = candidates(model)
    if any(entry["layer"] >= len(changeable) for entry in wanted):
        raise structure.other_layers(model)
    pairs = zip(present, wanted, strict=False)
    common = next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(present), len(wanted)))
    for entry in reversed(present[common:]):
        _apply(model, changeable[entry["layer"]], entry, entry["old"])
        protection.commit(growth=protection.state.growth[:-1])
    for entry in _made(model, dict(enumerate(changeable)), wanted[common:]):
        protection.commit(growth=[*protection.state.growth, entry])
    for entry in present[common:] if sizes else ():
        if size_of(layer := changeable[entry["layer"]]) != sizes[entry["layer"]]:
            _apply(model, layer, entry, sizes[entry["layer"]])


def like(
    original: keras.Model, copy: keras.Model, stand_ins: Sequence[keras.Layer] | None = None
) -> None:
    """Repeats the changes on a copy whose constructor has made its layers as they first were.

    A stripped copy gives its `stand_ins` for heads. Those are made at their full size.
    """
    if (protection := Protection.peek(original)) and protection.state.growth:
        if not structure.has_graph(original):
            Protection.start(copy).commit(inputs=protection.state.inputs)
        places, changeable = dict(enumerate(candidates(original))), candidates(copy)
        if stand_ins is not None:
            places = {i: x for i, x in places.items() if not isinstance(x, RidgeHead)}
            changeable = [x for x in changeable if not (isinstance(x, RidgeHead) or x in stand_ins)]
        changes = [entry for entry in protection.state.growth if entry["layer"] in places]
        list(_made(copy, dict(zip(places, changeable, strict=False)), changes))


def has_learned(layer: keras.Layer, entry: Change) -> bool:
    """Whether the classes of this change have left the weights with which they started."""
    old, new, weights = entry["old"], entry["new"], internals.own_weights(layer)
    count = entry.get("anchors", 1)
    for place, start in _column_takes(
        layer, _index(np.arange(old // count), new // count), True, entry
    ).items():
        values = np.array(weights[place])
        values = values.reshape(*values.shape[:-1], count, -1)
        before, now = (
            values[..., : x // count].reshape(*values.shape[:-2], -1) for x in (old, new)
        )
        if not np.allclose(now, start(before), rtol=1e-5, atol=1e-7):
            return True
    return False


def _made(
    model: keras.Model, by_place: dict[int, keras.Layer], changes: list[Change]
) -> Iterator[Change]:
    """Makes each change in turn, unless its layer was built with the size that results."""
    last = {entry["layer"]: entry["new"] for entry in changes}
    is_built = {place: size_of(by_place[place]) == size for place, size in last.items()}
    for entry in changes:
        size = size_of(layer := by_place[entry["layer"]])
        is_missing = size < entry["new"] if entry["old"] < entry["new"] else size > entry["new"]
        if is_missing and not is_built[entry["layer"]]:
            _apply(model, layer, entry, entry["new"])
        yield entry


def _apply(model: keras.Model, layer: keras.Layer, entry: Change, size: int) -> None:
    with backend.variable_scope(model):
        if isinstance(layer, layers.Embedding):
            _resize_table(model, layer, size, _copier([0], size_of(layer), size, slice(None)))
        elif isinstance(layer, HAS_VOCABULARY):
            _resize_vocabulary(model, layer, entry, size)
        elif "anchors" in entry:
            _resize_anchored(model, layer, entry, size)
        else:
            _resize_units(model, layer, entry, size)


def _resize_units(model: keras.Model, layer: keras.Layer, entry: Change, size: int) -> None:
    path, old = paths.follow(model, layer), size_of(layer)
    index = _index(np.arange(old), size)
    sources = [[each] if each >= 0 else [] for each in index.tolist()]
    if (old, size) == (entry["old"], entry["new"]):
        sources = entry.get("sources", sources)
        index = np.array([each[0] if each else -1 for each in sources])
    setattr(layer, _size_name(layer), size)
    _resize_weights(model, layer, _column_takes(layer, index, path.is_output, entry))
    # Replay and the refit keep a new class off old inputs. Without those, the penalty has to.
    protection = Protection.peek(model)
    is_replayed = protection is not None and bool(protection.state.replay.features)
    _resize_moments(layer, OUTPUT_SIDE, index, path.is_output and not is_replayed)
    _resize_readers(model, path, size)
    if isinstance(layer, RidgeHead):
        layer.map_sums(sources)
    _tell_classifiers(model, layer, old)
    paths.update_shapes(path.graph, {id(layer)})


def _resize_anchored(model: keras.Model, layer: keras.Layer, entry: Change, size: int) -> None:
    if (head := Anchored.of_layer(model, layer)) is None:
        raise structure.other_layers(model)
    old, width = size_of(layer) // head.count, size // head.count
    setattr(layer, _size_name(layer), size)
    _resize_weights(model, layer, _column_takes(layer, _index(np.arange(old), width), True, entry))
    _resize_moments(layer, OUTPUT_SIDE, _index(np.tile(np.arange(old), head.count), width), False)
    head.follow(model, width)


def _column_takes(
    layer: keras.Layer, index: np.ndarray, is_output: bool, entry: Change
) -> dict[int, Take]:
    """For the weights with a column for each unit: the matrix, the bias and LoRA's second factor.

    A new class starts at the mean logit of the old ones, so that the winner stays. A new label
    under a sigmoid starts off, and a hidden unit at 0. With anchors, `index` is of one of them.
    """
    if entry.get("sigmoid"):
        matrix, bias = _taker(index, -1, None), _taker(index, -1, lambda a: _OFF)
    else:
        first = entry.get("first_class", 0)
        mean = (lambda a: a[..., first:].mean(-1, keepdims=True)) if is_output else None
        matrix = bias = _taker(index, -1, mean)

    def by_anchor(take: Take) -> Take:
        count = entry.get("anchors", 1)
        return lambda a: np.concatenate(list(map(take, np.split(a, count, axis=-1))), axis=-1)

    return {
        place: by_anchor(bias if weight is layer.bias else matrix)
        for place, weight in enumerate(internals.own_weights(layer))
        if place == 0 or weight is layer.bias or weight.name == "lora_kernel_b"
    }


def _tell_classifiers(model: keras.Model, layer: keras.Layer, old: int) -> None:
    """KerasHub's classifiers are made again from `num_classes`, also once they are stripped."""
    for owner in structure.layers_of(model, keras.Model):
        if getattr(owner, "output_dense", None) is layer and vars(owner).get("num_classes") == old:
            owner.num_classes = size_of(layer)


def _resize_vocabulary(model: keras.Model, layer: keras.Layer, entry: Change, size: int) -> None:
    lookup, words = internals.lookup_of(layer), vocabulary.padded(layer, entry["old"])
    old, unknown = len(words), vocabulary.unknown_ids(layer)
    has_ids = lookup.output_mode == "int"
    tables = paths.tables_of(model, layer) if has_ids else []
    path = None if has_ids else paths.follow(model, layer)
    idf = None
    if lookup.output_mode == "tf_idf":
        idf = np.array(lookup.idf_weights)[:old]
        idf = _taker(_index(np.arange(old), size), 0, lambda a: a[unknown].mean())(idf)
    limit = entry["max_tokens"] and max(entry["max_tokens"], size)
    internals.resize_vocabulary(layer, [*words, *entry["words"]][:size], idf, limit)

    def start(blocks: Iterable[int], width: int) -> Take:
        return _copier(blocks, max(old, width), size, unknown)

    if path is not None:
        _resize_readers(model, path, limit if limit and lookup.pad_to_max_tokens else size, start)
        paths.update_shapes(path.graph, {id(layer)})
    for table, rows in zip(tables, entry["rows"], strict=True):
        if isinstance(table, layers.Embedding):
            _resize_table(model, table, max(rows, size), start([0], table.input_dim))
            _assign_rows(table, start([0], 0))
        else:
            path = paths.follow(model, table)
            table.num_tokens = max(rows, size)
            _resize_readers(model, path, table.num_tokens, start)
            paths.update_shapes(path.graph, {id(table)})


def _resize_table(model: keras.Model, table: keras.Layer, size: int, start: Take) -> None:
    index, table.input_dim = _index(np.arange(table.input_dim), size), size
    _resize_rows(model, table, lambda a: start(_taker(index, -2, None)(a)))
    _resize_moments(table, INPUT_SIDE, index, False)
    paths.update_shapes(model, {id(table)})


def _resize_readers(
    model: keras.Model,
    path: paths.Path,
    size: int,
    start: Start | None = None,
) -> None:
    """New channels are read with weights of zero, unless `start` gives others."""
    if not all(map(paths.keeps_zero, path.between)):  # Old inputs would reach those others.
        start = None
    for layer in (each for each in path.between if isinstance(each, layers.BatchNormalization)):
        weights, index = internals.own_weights(layer), _index(path.channels[id(layer)], size)
        ones, zeros = _taker(index, 0, lambda a: 1.0), _taker(index, 0, None)
        takes = [ones if "gamma" in w.name or "variance" in w.name else zeros for w in weights]
        _resize_weights(model, layer, dict(enumerate(takes)))
        _set_channels(layer, len(index))
    for layer in (each for each in path.between if isinstance(each, layers.Reshape)):
        if layer.target_shape[-1] != -1:
            width = len(_index(path.channels[id(layer)], size))
            layer.target_shape = (*layer.target_shape[:-1], width)
    for layer in path.readers:
        _resize_reader(model, layer, path.channels[id(layer)], size, start)


def _resize_reader(
    model: keras.Model,
    layer: keras.Layer,
    channels: np.ndarray,
    size: int,
    start: Start | None,
) -> None:
    index = _index(channels, size)
    blocks = np.flatnonzero((index >= 0) & (channels[index] == 0))
    fill = (lambda a: a) if start is None else start(blocks, channels.max() + 1)

    def take(array: np.ndarray) -> np.ndarray:
        places = np.append(index, np.arange(len(channels), array.shape[-2]))  # A head's bias.
        return fill(_taker(places, -2, None)(array))

    if isinstance(layer, TaskHeads):
        state = layer.get_state()
        state |= {k: take(x) for k, x in state.items() if k == "kernel" or k.startswith("head_")}
        layer.resize_open_head(layer.widths()[0], len(index))
        layer.set_state(state)
    else:
        patch = np.tile(channels, math.prod(layer.kernel.shape[:-2]))
        if protection := Protection.peek(model):
            _resize_features(protection, layer, len(channels), index)
        _resize_rows(model, layer, take)
        _resize_moments(layer, INPUT_SIDE, _index(patch, size), start is None)
        _set_channels(layer, len(index))
    if start is not None:
        _assign_rows(layer, start(blocks, 0))


def _resize_features(
    protection: Protection, layer: keras.Layer, old: int, index: np.ndarray
) -> None:
    """Follows a layer's `old` inputs to new places, if it is the last before an output."""
    memory = protection.state.replay
    last = outputs.last_layers(protection) if memory.features else []
    moved = {
        k: x.take(index) for k, x in memory.features.items() if last[k] is layer and x.dim >= old
    }
    if moved:
        protection.commit(replay=memory.replace(features=memory.features | moved).as_stored())


def _row_weights(layer: keras.Layer) -> dict[int, keras.Variable]:
    """By place, those with a row for each input: the matrix, and LoRA's first factor."""
    weights = enumerate(internals.own_weights(layer))
    return {i: w for i, w in weights if i == 0 or w.name in ("lora_kernel_a", "lora_embeddings_a")}


def _resize_rows(model: keras.Model, layer: keras.Layer, take: Take) -> None:
    _resize_weights(model, layer, dict.fromkeys(_row_weights(layer), take))


def _assign_rows(layer: keras.Layer, start: Take) -> None:
    """For rows that were there to spare. Their stored values stay, for `rollback`."""
    for weight in _row_weights(layer).values():
        weight.assign(start(np.array(weight)))


def _resize_weights(model: keras.Model, layer: keras.Layer, takes: dict[int, Take]) -> None:
    """Replaces weights, given by their place in the layer, and every stored value of them."""
    protection = Protection.peek(model)
    checkpoint = {} if protection is None else protection.earlier_values
    for place, old in enumerate(internals.own_weights(layer)):
        if (take := takes.get(place)) is None:
            continue
        new = keras.Variable(take(np.array(old)), dtype=old.dtype, name=old.name)
        if id(old) in checkpoint:
            checkpoint[id(new)] = (new, take(checkpoint.pop(id(old))[1]))
        for site in guard.sites_on([old]):
            position = next((i for i, each in enumerate(site.weights) if each is old), None)
            if position is None:  # One of LoRA's factors.
                continue
            site.weights[position] = new
            site.anchor = [take(v) if i == position else v for i, v in enumerate(site.anchor)]
            site.offset = [
                _linear(take, v) if i == position else v for i, v in enumerate(site.offset)
            ]
            if isinstance(site, DiagonalSite):
                site.curvature = _linear(take, site.curvature)
        internals.replace_weight(layer, old, new)


def _linear(take: Take, array: np.ndarray) -> np.ndarray:
    """Resizes what is not a value of the weight, and so has no share in a constant start."""
    return take(array) - take(np.zeros_like(array))


def _resize_moments(
    layer: keras.Layer, names: tuple[str, ...], index: np.ndarray, guarded: bool
) -> None:
    """`guarded` gives the new coordinates the mean variance, which keeps them off old tasks.

    New neurons are silent on old inputs at first, but learning will change that, and a new class
    must not come to claim them.
    """
    for site in guard.sites_on(internals.own_weights(layer)):
        if isinstance(site, MatrixSite):
            where = np.append(index, site.linear.input_dim) if names is INPUT_SIDE else index
            for name in (each for each in names if each in site.moments):
                energy = site.energy(name)[: site.linear.input_dim if names is INPUT_SIDE else None]
                fill = float(energy.mean()) if guarded and name != "inputs" else 0.0
                site.moments = {
                    **site.moments,
                    name: site.moments[name].take(where, fill).astype(np.float32),
                }
            site.linear = site.block.linear = adapters.maps_of(layer)[0]
        site.settle(site.anchor, site.offset)


def _set_channels(layer: keras.Layer, channels: int) -> None:
    spec = layer.input_spec
    spec.axes = dict.fromkeys(spec.axes, channels)


def _size_name(layer: keras.Layer) -> str:
    if isinstance(layer, layers.Embedding):
        return "input_dim"
    return "units" if isinstance(layer, layers.Dense | RidgeHead) else "filters"


def _index(channels: np.ndarray, size: int) -> np.ndarray:
    """For each new place the old one, or -1, once every block of `channels` has this size."""
    old = channels.max() + 1
    if size <= old:
        return np.flatnonzero(channels < size)
    ends = np.flatnonzero(channels == old - 1) + 1
    return np.insert(np.arange(len(channels)), np.repeat(ends, size - old), -1)


def _copier(blocks: Iterable[int], first: int, end: int, sources: slice) -> Take:
    """In each block, sets the rows from `first` to `end` to the mean of some before them."""

    def take(array: np.ndarray) -> np.ndarray:
        array = array.copy()
        for block in (array[..., start:, :] for start in blocks if first < end):
            block[..., first:end, :] = block[..., :first, :][..., sources, :].mean(
                -2, keepdims=True
            )
        return array

    return take


def _taker(index: np.ndarray, axis: int, fill: Callable[[np.ndarray], Any] | None) -> Take:
    def take(array: np.ndarray) -> np.ndarray:
        is_new = (index < 0).reshape(-1, *[1] * (array.ndim - 1 - axis % array.ndim))
        taken = np.where(is_new, 0 if fill is None else fill(array), array.take(index, axis))
        return taken.astype(array.dtype)

    return take
