"""A model's tasks in Keras's state tree, which is all that `OrbaxCheckpoint` saves.

Keras matches variables by path and skips the rest without a word, and paths differ between two
builds of one model. So the tree lists its paths in the model's order, and is read by that order.
"""

from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_conceptor.backend import internals
from keras_conceptor.layers.base import TaskLayer
from keras_conceptor.protection import structure
from keras_conceptor.state import records
from keras_conceptor.state.records import Record

_FIXED = "non_trainable_variables"


def with_tasks(
    model: keras.Model, value_format: str, stock: Callable[[str], dict[str, Any]]
) -> dict[str, Any]:
    """The tree that `stock` gives, with the records in place of what they hold or yield."""
    held = {id(w) for x in structure.layers_of(model, TaskLayer) for w in internals.own_weights(x)}
    fixed = [
        each
        for each in model.non_trainable_variables
        if not each.name.startswith("conceptor_") and id(each) not in held
    ]
    with internals.fixed_in_tree(model, fixed):
        tree = stock(value_format)
    arrays = {str(index): record.numpy() for index, record in enumerate(_records(model))}
    arrays["paths"] = records.to_json([[x.path for x in group] for group in _groups(model)])
    tree[_FIXED][Record.name] = arrays
    return tree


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
