"""Between a model's inputs and the numbers and token sequences that a mixture describes.

Text is taken where it has become ids, behind the model's own lookup layers. Those tensors and the
inputs that are not text are the model's entries. Behind a frozen `Trunk`, its features are.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_conceptor.algebra import columns
from keras_conceptor.algebra.mixtures import Examples, stack_padded
from keras_conceptor.backend import internals
from keras_conceptor.backend.interception import intercept
from keras_conceptor.backend.internals import Tensor
from keras_conceptor.observation.trunk import Trunk
from keras_conceptor.protection import structure
from keras_conceptor.protection.protection import Protection
from keras_conceptor.state.replay_memory import Code

_READ_IDS = (keras.layers.Embedding, keras.layers.IntegerLookup, keras.layers.CategoryEncoding)
# A row of up to this many ids that is not padded has a field in each place, such as user and item.
_MAX_FIELDS = 16
# The number of texts that are looked up at once.
_TEXTS = 256


def lookups(model: keras.Model) -> list[keras.Layer]:
    texts = structure.layers_of(model, keras.layers.TextVectorization)
    inner = {id(internals.lookup_of(each)) for each in texts}
    return [
        *texts,
        *(x for x in structure.layers_of(model, keras.layers.StringLookup) if id(x) not in inner),
    ]


def entries(model: keras.Model, x: Any) -> list[np.ndarray] | None:
    """`None` for text that no lookup layer reads, or that one reads twice."""
    if (protection := Protection.peek(model)) and (trunk := Trunk.of(protection)):
        return [trunk.features(protection, x, None).arrays]
    inputs = [each for each in keras.tree.flatten(x) if each is not None]
    plain = [each for each in inputs if each.dtype != object]
    if len(plain) == len(inputs):
        return plain
    seen: dict[int, list[Any]] = {id(layer): [] for layer in lookups(model)}
    starts = range(0, len(inputs[0]), _TEXTS)
    for start in starts:
        with contextlib.ExitStack() as stack:
            for layer in lookups(model):
                stack.enter_context(intercept(layer, "call", _noting(layer, seen[id(layer)])))
            stack.enter_context(keras.StatelessScope())
            model(
                keras.tree.map_structure(
                    lambda a, s=start: a if a is None else _tensor(a[s : s + _TEXTS]), x
                )
            )
    if not seen or not all(
        len(parts) == len(starts) and parts[0] is not None for parts in seen.values()
    ):
        return None
    looked_up = seen.values()
    return [*plain, *(stack_padded(x) if x[0].ndim == 2 else np.concatenate(x) for x in looked_up)]


def call(protection: Protection, tensors: list[Tensor], training: bool = False) -> Any:
    """Runs the model on entries."""
    if trunk := Trunk.of(protection):
        return trunk.finish(tensors[0], training)
    model, pending = protection.model, list(tensors)
    specs = protection.state.input_specs()

    def stand_in(spec: keras.KerasTensor | None) -> Tensor:
        if spec is not None and spec.dtype == "string":
            shape = (ops.shape(tensors[0])[0], *(size or 1 for size in spec.shape[1:]))
            return ops.broadcast_to(_tensor(np.array("", object)), shape)
        return None if spec is None else ops.convert_to_tensor(pending.pop(0))

    x = keras.tree.pack_sequence_as(specs, list(map(stand_in, keras.tree.flatten(specs))))
    with contextlib.ExitStack() as stack:
        for layer, tensor in zip(lookups(model), pending, strict=False):
            ids = ops.convert_to_tensor(tensor)
            if keras.backend.standardize_dtype(ids.dtype) == "uint8":
                ids = ops.cast(ids, "int64")
            stack.enter_context(intercept(layer, "call", lambda _, ids=ids: ids))
        return model(x, training=training)


def choose(model: keras.Model, arrays: list[np.ndarray]) -> list[Code]:
    if Trunk.of(Protection.of(model)):
        return [{"kind": "numbers", "shape": list(arrays[0].shape[1:]), "dtype": "float32"}]
    tables, maskings = lookups(model), structure.layers_of(model, keras.layers.Masking)
    layers = (
        [None] * (len(arrays) - len(tables)) + tables
        if len(arrays) >= len(tables)
        else [None] * len(arrays)
    )
    codes: list[Code] = []
    may_be_ids = [
        *_reach_tables(model),
        *[bool(structure.layers_of(model, _READ_IDS))] * len(arrays),
    ]
    for array, layer, has_table in zip(arrays, layers, may_be_ids, strict=False):
        code: Code = {"kind": "numbers", "shape": list(array.shape[1:]), "dtype": array.dtype.name}
        if layer is not None and internals.lookup_of(layer).output_mode != "int":
            code |= {
                "kind": "bag",
                "places": array.shape[1] if array.ndim == 3 else 0,  # Of one-hot rows.
                "lookup": tables.index(layer),
                "value": float(array[array != 0].mean()),
            }
        elif has_table and _are_ids(array):
            rows = array.reshape(len(array), -1)
            front = bool(np.sum(rows[:, 0] == 0) > np.sum(rows[:, -1] == 0))
            first, last = _markers(_moved(rows, False))
            code |= {"kind": "tokens", "front": front, "first": first, "last": last}
            # Zeros in the outermost column alone are as likely a category as they are padding.
            is_padded = (rows == 0).any(axis=0).sum() > 1 and (rows == _moved(rows, front)).all()
            is_text = isinstance(layer, keras.layers.TextVectorization) or _varies_in_length(model)
            if 1 < rows.shape[1] <= _MAX_FIELDS and not (is_padded or is_text):
                code = {"kind": "fields", "shape": code["shape"], "dtype": code["dtype"]}
        elif array.ndim <= 2:
            code["columns"] = columns.kinds_of(array.reshape(len(array), -1).astype(np.float32))
        elif maskings:
            code = _padded(code, array, float(maskings[0].mask_value))
        codes.append(code)
    for place, array in enumerate(arrays):  # Masks and segments follow their tokens.
        for index, other in enumerate(arrays):
            if codes[index]["kind"] == "tokens" and other.shape == array.shape and index != place:
                values = [np.unique(array[where]) for where in (other != 0, other == 0)]
                if all(len(each) <= 1 and np.isin(each, (0, 1)).all() for each in values):
                    codes[place] = {
                        "kind": "follower",
                        "shape": codes[place]["shape"],
                        "dtype": codes[place]["dtype"],
                        "of": index,
                        "values": [int(each.sum()) for each in values],
                    }
    return codes


def updated(codes: list[Code], arrays: list[np.ndarray]) -> list[Code]:
    """Codes that hold for these entries too, whose texts may be longer."""
    current = []
    for code, array in zip(codes, arrays, strict=True):
        if code["kind"] in ("tokens", "follower"):
            code = {**code, "shape": max(code["shape"], list(array.shape[1:]))}
        elif "columns" in code:
            table = array.reshape(len(array), -1).astype(np.float32, copy=False)
            code = {**code, "columns": columns.still_true(code["columns"], table)}
        if code["kind"] == "numbers" and array.dtype.kind == "f":
            rates = columns.missing_rates(array.reshape(len(array), -1), code.get("missing", []))
            code = {**code, "missing": rates} if rates else code
        current.append(code)
    return current


def fits(codes: list[Code], arrays: list[np.ndarray]) -> bool:
    pairs = zip(codes, arrays, strict=False)
    same = (
        code["kind"] not in ("numbers", "fields") or code["shape"] == list(x.shape[1:])
        for code, x in pairs
    )
    return len(codes) == len(arrays) and all(same)


def encode(codes: list[Code], arrays: list[np.ndarray]) -> Examples:
    numbers, sequences = [np.zeros((len(arrays[0]), 0), np.float32)], []
    for code, array in zip(codes, arrays, strict=True):
        rows = array.reshape(len(array), -1)
        if code["kind"] == "numbers":
            numbers.append(rows.astype(np.float32, copy=False))
            if "padding" in code:  # A sequence's length is one more of its numbers.
                numbers.append(
                    _is_real(array, code["padding"]).sum(axis=1, keepdims=True, dtype="f")
                )
        elif code["kind"] == "fields":
            sequences += np.hsplit(rows.astype(np.int64) + 1, rows.shape[1])
        elif code.get("places"):
            sequences.append(array.argmax(axis=-1) + 1)
        elif code["kind"] == "bag":
            ids = [np.flatnonzero(row)[::-1] + 1 for row in rows]
            sequences.append(keras.utils.pad_sequences(ids, max(1, *map(len, ids)), padding="post"))
        elif code["kind"] == "tokens":
            rows = (_moved(rows, False) if code.get("front") else rows).astype(np.int64)
            places = np.arange(rows.shape[1])
            is_last = places == np.count_nonzero(rows, axis=1)[:, None] - 1
            is_marker = (is_last & (rows == code["last"])) | (
                (places == 0) & (rows == code["first"])
            )
            if code["first"] or code["last"]:
                rows = _moved(np.where(is_marker, 0, rows), False)
            sequences.append(rows)
    return Examples(numbers[-1] if len(numbers) == 2 else np.hstack(numbers), sequences)


def decode(model: keras.Model, codes: list[Code], examples: Examples) -> list[np.ndarray]:
    count, start, sequences = len(examples), 0, iter(examples.sequences)
    arrays: list[Any] = []
    for code in codes:
        size, rows = math.prod(code["shape"]), None
        if code["kind"] == "numbers":
            rows, start = examples.numbers[:, start : start + size], start + size
            rows = rows if "float" in code["dtype"] else np.rint(rows)
            if "padding" in code:
                rows = _with_padding(
                    code, rows.reshape(count, *code["shape"]), examples.numbers[:, start]
                )
                start += 1
        elif code["kind"] == "fields":
            rows = np.hstack([next(sequences) for _ in range(size)]) - 1
        elif code["kind"] == "bag":  # Its width follows the vocabulary.
            lookup = internals.lookup_of(lookups(model)[code["lookup"]])
            width = lookup.max_tokens if lookup.pad_to_max_tokens else lookup.vocabulary_size()
            ids = next(sequences)
            ids = ids.reshape(-1, 1) if code.get("places") else ids
            rows = np.zeros((len(ids), width + 1), code["dtype"])
            rows[np.arange(len(ids))[:, None], ids] = code["value"]
            rows = rows[:, 1:]
        elif code["kind"] == "tokens":
            first = np.full((count, int(bool(code["first"]))), code["first"])
            rows = np.hstack([first, next(sequences), np.zeros((count, size), np.int32)])[:, :size]
            if code["last"]:
                rows[np.arange(count), np.minimum(np.count_nonzero(rows, axis=1), size - 1)] = code[
                    "last"
                ]
            rows = _moved(rows, True) if code.get("front") else rows
        shape = [*code["shape"][:-1], -1] if code["kind"] == "bag" else code["shape"]
        arrays.append(
            None if rows is None else rows.reshape(count, *shape).astype(code["dtype"], copy=False)
        )
    for index, code in enumerate(codes):
        if code["kind"] == "follower":
            inside, outside = code["values"]
            arrays[index] = np.where(arrays[code["of"]] != 0, inside, outside).astype(code["dtype"])
    return arrays


def _are_ids(array: np.ndarray) -> bool:
    return array.ndim <= 2 and array.min() >= 0 and array.max() > 1 and not (array % 1).any()


def _reach_tables(model: keras.Model) -> list[bool]:
    """For each input that is not text, whether it gets to a layer that reads ids."""
    reaches = []
    for tensor in (
        (x for x in model.inputs if x.dtype != "string") if structure.has_graph(model) else ()
    ):
        carried, readers = {id(tensor)}, []
        for node in internals.nodes(model):
            if carried & set(map(id, node.input_tensors)):
                layer = node.operation if isinstance(node.operation, keras.Layer) else None
                readers += structure.layers_of(layer, _READ_IDS) if layer is not None else []
                if layer is None or not structure.variables_of(layer):
                    carried |= set(map(id, node.outputs))
        reaches.append(bool(readers))
    return reaches


def _varies_in_length(model: keras.Model) -> bool:
    return structure.has_graph(model) and any(None in each.shape[1:] for each in model.inputs)


def _moved(rows: np.ndarray, to_the_end: bool) -> np.ndarray:
    """The tokens of each row in their order, with all padding on the other side."""
    return np.take_along_axis(rows, np.argsort((rows != 0) == to_the_end, 1, "stable"), axis=1)


def _is_real(steps: np.ndarray, padding: float) -> np.ndarray:
    return (steps != padding).reshape(*steps.shape[:2], -1).any(axis=-1)


def _padded(code: Code, steps: np.ndarray, value: float) -> Code:
    """If all sequences of numbers are padded on one side, as cuDNN's kernels need them to be."""
    changes = np.diff(_is_real(steps, value).astype(int), axis=1)
    sides = [front for front in (False, True) if not np.any(changes == (-1 if front else 1))]
    return {**code, "padding": value, "front": sides[0]} if sides else code


def _with_padding(code: Code, steps: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    inside = np.arange(steps.shape[1]) < np.maximum(np.rint(lengths), 1)[:, None]
    inside, value, steps = inside[:, :: -1 if code["front"] else 1], code["padding"], steps.copy()
    steps[~_is_real(steps, value)] = value + 1e-3 * max(abs(value), 1)
    steps[~inside] = value
    return steps


def _markers(rows: np.ndarray) -> list[int]:
    """The tokens with which every sequence begins and ends, or 0."""
    lengths = np.count_nonzero(rows, axis=1)
    if lengths.min() < 3:
        return [0, 0]
    ends = rows[:, 0], rows[np.arange(len(rows)), lengths - 1]
    return [int(tokens[0]) if (tokens == tokens[0]).all() else 0 for tokens in ends]


def _noting(layer: keras.Layer, record: list[np.ndarray | None]) -> Callable[..., Tensor]:
    """Records a lookup's outputs, unless they are sparse or ragged. Bags take a byte a word."""
    call, is_bag = layer.call, internals.lookup_of(layer).output_mode in ("multi_hot", "one_hot")

    def noting(inputs: Tensor) -> Tensor:
        output = call(inputs)
        array = np.asarray(output) if hasattr(output, "__array__") else None
        if is_bag and array is not None and array.dtype == np.int64:
            array = array.astype(np.uint8)
        record.append(array)
        return output

    return noting


def _tensor(array: np.ndarray) -> Tensor:
    return ops.convert_to_tensor(array, "string" if array.dtype == object else None)
