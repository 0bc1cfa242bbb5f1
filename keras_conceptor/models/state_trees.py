"""A model's tasks in Keras's state tree, which is all that `OrbaxCheckpoint` saves.

Keras matches variables by path and skips the rest without a word, and paths differ between two
builds of one model. So the tree lists its paths in the model's order, and is read by that order.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_conceptor import _keras
from keras_conceptor.layers.base import TaskLayer
from keras_conceptor.memory import records
from keras_conceptor.memory.records import Record
from keras_conceptor.protection import structure, transfer

_FIXED = "non_trainable_variables"


@dataclasses.dataclass
class _Entry:
    """As much of a variable as `get_state_tree` reads."""

    path: str
    value: np.ndarray

    def numpy(self) -> np.ndarray:
        return self.value


def entries(model: keras.Model, fixed: list[keras.Variable]) -> list[Any]:
    """The non-trainable variables, with the records in place of those that they hold or yield."""
    held = {id(w) for x in structure.layers_of(model, TaskLayer) for w in _keras.own_weights(x)}
    stock = [x for x in fixed if not x.name.startswith("conceptor_") and id(x) not in held]
    arrays = {str(index): record.numpy() for index, record in enumerate(_records(model))}
    arrays["paths"] = records.to_json([[x.path for x in group] for group in _groups(model)])
    return [*stock, *(_Entry(f"{Record.name}/{key}", each) for key, each in arrays.items())]


def receive(model: keras.Model, tree: dict[str, Any]) -> dict[str, Any]:
    """Restores the tasks, and returns the rest of the tree under the model's own paths."""
    fixed = dict(tree.get(_FIXED, {}))
    saved = {k: keras.ops.convert_to_numpy(x) for k, x in fixed.pop(Record.name, {}).items()}
    if not saved:
        return tree
    paths, own = records.from_json(saved.pop("paths")), _records(model)
    if len(saved) != len(own) or len(paths[0]) != len(_groups(model)[0]):
        raise transfer.other_layers(model)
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
