"""A model's tasks in Keras's state tree, which is all that `OrbaxCheckpoint` saves.

Keras matches variables by path and skips the rest without a word, and paths differ between two
builds of one model. So the tree lists its paths in the model's order, and is read by that order.
"""

from collections.abc import Iterator
from typing import Any

import keras

from keras_conceptor.backend import internals
from keras_conceptor.layers.base import TaskLayer
from keras_conceptor.protection import structure
from keras_conceptor.state import records
from keras_conceptor.state.records import Record

_FIXED = "non_trainable_variables"


def with_tasks(model: keras.Model, tree: dict[str, Any]) -> dict[str, Any]:
    """Keras's tree, with the records in place of the variables that they hold or yield."""
    held = [w for x in structure.layers_of(model, TaskLayer) for w in internals.own_weights(x)]
    derived = [x for x in model.non_trainable_variables if x.name.startswith("conceptor_")]
    left_out = {str(each.path) for each in (*held, *derived)}
    fixed = _without(tree[_FIXED], left_out)
    arrays = {str(index): record.numpy() for index, record in enumerate(_records(model))}
    arrays["paths"] = records.to_json([[x.path for x in group] for group in _groups(model)])
    return {**tree, _FIXED: {**fixed, Record.name: arrays}}


def receive(model: keras.Model, tree: dict[str, Any]) -> dict[str, Any]:
    """Restores the tasks, and returns the rest of the tree under the model's own paths."""
    fixed = dict(tree.get(_FIXED, {}))
    saved = {k: keras.ops.convert_to_numpy(x) for k, x in fixed.pop(Record.name, {}).items()}
    if not saved:
        return tree
    paths, own = records.from_json(saved.pop("paths")), _records(model)
    if len(saved) != len(own) or len(paths[0]) != len(_groups(model)[0]):
        raise structure.other_layers(model)
    for index, record in enumerate(own):
        record.assign(saved[str(index)])
    renamed: dict[str, str] = {}
    for names, group in zip(paths, _groups(model), strict=True):
        if len(names) == len(group):
            renamed |= {name: each.path for name, each in zip(names, group, strict=True)}
    return {
        part: {renamed.get(path, path): value for path, value in _flat(values)}
        for part, values in {**tree, _FIXED: fixed}.items()
    }


def _records(model: keras.Model) -> list[Record]:
    return [each for each in model.weights if isinstance(each, Record)]


def _groups(model: keras.Model) -> list[list[keras.Variable]]:
    optimizer = getattr(model, "optimizer", None)
    return [structure.variables_of(model), getattr(optimizer, "variables", [])]


def _flat(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value


def _without(tree: dict[str, Any], paths: set[str], prefix: str = "") -> dict[str, Any]:
    kept: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            kept |= {key: inner} if (inner := _without(value, paths, f"{prefix}{key}/")) else {}
        elif prefix + key not in paths:
            kept[key] = value
    return kept
