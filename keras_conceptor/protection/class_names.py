"""The names of a model's classes, by output."""

import collections
import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_conceptor.backend import internals
from keras_conceptor.protection import structure
from keras_conceptor.protection.protection import Protection

Public = list[str] | dict[str, list[str]] | None


def outputs_of(protection: Protection) -> Any:
    """Symbolic tensors; `None` for a subclassed model that has not been consolidated."""
    model = protection.model
    has_graph = structure.has_graph(model)
    return internals.output_structure(model) if has_graph else protection.state.output_specs()


def output_keys(model: keras.Model, outputs: Any) -> list[str]:
    if isinstance(outputs, dict):
        return sorted(outputs)
    if structure.has_graph(model):
        return structure.output_names(model)
    return [str(index) for index in range(len(keras.tree.flatten(outputs)))]


def key_of(protection: Protection, index: int) -> str:
    """Where the state has, or would have, the names of that output."""
    keys = output_keys(protection.model, outputs_of(protection))
    return keys[index] if len(keys) > 1 or keys[index] in protection.state.class_names else ""


def of_output(protection: Protection, index: int) -> list[str]:
    """Empty if its classes have only numbers."""
    stored = protection.state.class_names
    return list(stored.get(key_of(protection, index), ())) if stored else []


def store(protection: Protection, index: int, names: list[str]) -> None:
    protection.commit(
        class_names={**protection.state.class_names, key_of(protection, index): names}
    )


def public(protection: Protection | None) -> Public:
    stored = {} if protection is None else protection.state.class_names
    return list(stored[""]) if "" in stored else {k: list(x) for k, x in stored.items()} or None


def checked(names: Any, argument: str, taken: Sequence[str] = ()) -> list[str]:
    """They must be texts, in an order, that differ from each other and from those `taken`."""
    is_list = isinstance(names, Iterable) and not isinstance(names, str | bytes | Mapping | set)
    listed = list(names) if is_list else []
    if not listed or not all(isinstance(each, str) and each for each in listed):
        raise ValueError(
            f"`{argument}` must be a list of names, each a string that is not empty. "
            f"Received: {argument}={names!r:.200}"
        )
    for name, count in collections.Counter([*taken, *listed]).items():
        if count > 1:
            raise ValueError(f"Two classes would have the name {str(name)!r}. Each needs its own.")
    return list(map(str, listed))


def of_argument(model: keras.Model, class_names: Any) -> dict[str, list[str]]:
    """What the state is to hold, from the argument of `protect`."""
    given = class_names if isinstance(class_names, Mapping) else {"": class_names}
    stored = {str(key): checked(names, "class_names") for key, names in given.items()}
    if structure.has_graph(model):
        _require_fitting(model, stored, internals.output_structure(model))
    return stored


def require_fitting(protection: Protection, outputs: Any) -> None:
    """A subclassed model shows its outputs only when it runs."""
    if protection.state.class_names and not structure.has_graph(protection.model):
        _require_fitting(protection.model, protection.state.class_names, outputs)


def number_of(label: object, names: Sequence[str], width: int) -> int:
    """The place of a class that is given by name or by number."""
    if isinstance(label, str) and label in names:
        return names.index(label)
    if isinstance(label, int | np.integer) and not isinstance(label, bool) and 0 <= label < width:
        return int(label)
    if isinstance(label, str) and names:
        raise unknown(label, names)
    raise ValueError(
        f"The model has the classes 0 to {width - 1}{'' if names else ', which have no names'}. "
        f"Received: {label!r}"
    )


def unknown(name: str, names: Sequence[str]) -> ValueError:
    folded = {each.casefold(): each for each in names}
    (nearest,) = difflib.get_close_matches(name.strip().casefold()[:200], folded, 1, 0)
    return ValueError(
        f"The model has no class {str(name)!r:.200}. The nearest is {folded[nearest]!r}. If the "
        "class is new, add it first with `add_classes`. If it was merged, renamed or removed, as "
        "`history` would show, relabel or drop its rows."
    )


def _require_fitting(model: keras.Model, stored: Mapping[str, list[str]], outputs: Any) -> None:
    shapes = [tuple(each.shape) for each in keras.tree.flatten(outputs)]
    by_key = dict(zip(output_keys(model, outputs), shapes, strict=False))
    for key, names in stored.items():
        if (shape := shapes[0] if len(shapes) == 1 and not key else by_key.get(key)) is None:
            raise ValueError(
                f"Give `class_names` as a dict with keys from the model's outputs, {list(by_key)}. "
                f"Received: {f'the key {key!r}' if key else 'a list'}"
            )
        width = shape[-1] if shape[1:] else 1
        if len(names) not in (width, *shape[1:2]) and (width, len(names)) != (1, 2):
            raise ValueError(
                f"`class_names` must have one name for each of the output's {width} classes, or "
                f"two for a single sigmoid. Received: {len(names)} names"
            )
