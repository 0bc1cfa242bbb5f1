"""Adding, renaming, removing, merging and splitting classes. Each call returns a copy."""

import warnings
from collections.abc import Iterable, Mapping, Sequence

import keras
import numpy as np

from keras_conceptor import _checks
from keras_conceptor.editing import class_map, duplicate
from keras_conceptor.editing.class_map import Head
from keras_conceptor.editing.classes import are_labels, require_last, require_room
from keras_conceptor.layers import RidgeHead
from keras_conceptor.protection import class_names, paths
from keras_conceptor.protection.outputs import losses_of
from keras_conceptor.state.history import Entry
from keras_conceptor.training import attaching

Class = str | int
Output = int | str | None


def add_classes(
    model: keras.Model,
    count: int | Sequence[str],
    output: Output = None,
    *,
    old_labelled: bool = False,
) -> keras.Model:
    """A copy of the model with more classes, which come after the old ones.

    `fit` on the new classes alone then keeps the old ones, and all of them in balance. A
    `RidgeHead` learns them from `consolidate(new_x, new_y)`. Under a softmax or CTC every old
    answer stays as it was. Under a sigmoid each new class is an independent label, and starts off.

    ```python
    model.consolidate(old_x)
    model = add_classes(model, 27)
    model.fit(new_x, new_y)
    ```

    Args:
        model: A protected model that ends in a Dense layer, convolution or `RidgeHead`, with or
            without a softmax or sigmoid. The layer may have LoRA, and its outputs may be scaled
            by one number, as in a cosine classifier. A detector may pack its classes behind other
            channels, and have anchors.
        count: The names of the new classes, or how many there are. If the old ones had no
            names, their numbers become their names.
        output: Which of several outputs, by name or number. A detector's is found by itself.
        old_labelled: Under sigmoids, or with a label for each position, an old class that the
            update's data never marks counts as not annotated. `True` says that it is really absent.

    Returns:
        The copy, compiled if the model was.

    Raises:
        RuntimeError: If classes that were added before are trained and not yet consolidated.
    """
    if not isinstance(old_labelled, bool | np.bool_):
        raise ValueError(
            f"`old_labelled` must be True or False. Received: old_labelled={old_labelled!r}"
        )
    added = class_names.checked(count, "count") if isinstance(count, Iterable) else []
    number, head = len(added) or _checks.count("count", count), Head.of(model, output)
    if head.width == 1 and are_labels(model, head.layer) and len(head.names) < 2:
        warnings.warn(
            f"Layer '{head.layer.name}' is one sigmoid unit, so it gains {number} independent "
            "label(s), to be trained with binary cross-entropy. For classes that exclude each "
            "other, first give the stripped model a `Dense(2, 'softmax')` head, with zeros for "
            "class 0 and this layer's weights for class 1. Then `protect`, `consolidate` and "
            "`add_classes`.",
            stacklevel=2,
        )
    return with_more(head, number, added, bool(old_labelled))


def with_more(
    head: Head, count: int, added: Sequence[str] = (), old_labelled: bool = False
) -> keras.Model:
    layer, names = head.layer, _names(head) if added else []
    if isinstance(layer, RidgeHead) and layer.units == 1 and layer.progress.finished:
        raise ValueError(
            f"RidgeHead '{layer.name}' has one unit, so it has read its labels as numbers and not "
            "as classes. Start with `units=2` or more."
        )
    if len(head.names) > head.width:
        raise ValueError(
            f"One sigmoid unit tells {_listed(head.names)} apart, and has no room for more. "
            "Give the stripped model a `Dense(2, 'softmax')` head first."
        )
    if head.names and not added:
        raise ValueError(f"The classes have names, so give `add_classes` {count} more names.")
    for loss in losses_of(head.protection, 0)[head.index :][:1]:
        require_last(layer, loss, head.width)
    require_room(layer, count)
    names += class_names.checked(added, "count", names) if added else []
    change = f"added {_listed(added) or f'{count:,} classes'}"
    return class_map.mapped(head, head.same_as_now() + [[]] * count, names, change, old_labelled)


def rename_classes(
    model: keras.Model, names: Mapping[Class, str], output: Output = None
) -> keras.Model:
    """A copy of the model in which these classes have other names. No prediction changes.

    ```python
    model = rename_classes(model, {"card": "cards"})
    model = rename_classes(unnamed, dict(enumerate(["billing", "cancel", "card"])))
    ```

    Args:
        model: A protected model. If its classes had no names, any that get none here are named
            after their numbers.
        names: For each class, by name or number, its new name.
        output: Which of several outputs, by name or number.
    """
    if not (isinstance(names, Mapping) and names):
        raise ValueError(f"`names` must be a dict from classes to names. Received: names={names!r}")
    if attaching.adopt(model).heads:
        raise ValueError("This model has a head per task, so its classes take no names.")
    index, protection = paths.output_index(model, output), duplicate.duplicate(model)
    shape = paths.graph_of(model).outputs[index].shape
    axis = next((each.axis for each in losses_of(protection, 0)[index:]), -1)
    width, present = shape[axis] if shape[1:] else 1, class_names.of_output(protection, index)
    # The labels of a single sigmoid are 0 and 1.
    old = present or [str(each) for each in range(max(width, 2))]
    new = {class_names.number_of(key, present, len(old)): name for key, name in names.items()}
    renamed = class_names.checked([new.get(place, name) for place, name in enumerate(old)], "names")
    class_names.store(protection, index, renamed)
    change = ", ".join(f"{old[place]!r} as {renamed[place]!r}" for place in new)
    protection.commit(entries=[*protection.state.entries, Entry(change=f"renamed {change}")])
    duplicate.compile_like(protection.model, model)
    return protection.model


def remove_classes(
    model: keras.Model, classes: Iterable[Class], output: Output = None
) -> keras.Model:
    """A copy of the model without these classes, in its head or in its memory.

    This retires them, and is no erasure: the hidden layers still know what they learned. Later
    classes move up, so their numbers change. `rollback` does not bring a class back.

    ```python
    model = remove_classes(model, ["cheque"])
    ```

    Args:
        model: A protected model with no open task, whose head `add_classes` would take.
        classes: By name or number.
        output: Which of several outputs, by name or number.
    """
    head = _settled_head(model, output)
    gone = _numbers(head, classes)
    staying = [each for each in range(head.width) if each not in gone]
    names = [head.names[each] for each in staying] if head.names else []
    change = f"removed {_described(head, gone)}"
    return class_map.mapped(head, [[each] for each in staying], names, change)


def merge_classes(
    model: keras.Model, classes: Iterable[Class], into: Class, output: Output = None
) -> keras.Model:
    """A copy of the model in which these classes are one.

    It has about the sum of their probabilities, and needs no data.
    Later classes move up, and `rollback` does not part them again.

    ```python
    model = merge_classes(model, ["lost_card", "stolen_card"], into="missing_card")
    ```

    Args:
        model: As for `remove_classes`.
        classes: By name or number.
        into: A present class, which is then merged too and keeps its place; or a new name, which
            takes the place of the first of `classes`.
        output: Which of several outputs, by name or number.
    """
    head = _settled_head(model, output)
    is_present = not isinstance(into, str) or into in head.names
    group = _numbers(head, [into]) if is_present else []
    group += [each for each in _numbers(head, classes) if each not in group]
    if len(group) < 2:
        raise ValueError(f"It takes two classes to merge. Received: {classes=}, {into=}")
    staying = [each for each in range(head.width) if each not in group[1:]]
    names = head.names if is_present else _names(head)
    if not is_present:
        names[group[0]] = class_names.checked([into], "into", names)[0]
    change = f"merged {_described(head, group)} into {into!r}"
    sources = [group if each == group[0] else [each] for each in staying]
    return class_map.mapped(head, sources, names and [names[each] for each in staying], change)


def split_class(
    model: keras.Model, name: Class, into: Sequence[str] | int, output: Output = None
) -> keras.Model:
    """A copy of the model in which one class has gone, and its parts come after the others.

    Classes that were added and not yet consolidated stay last. The next update teaches the parts,
    and needs examples of each. `rollback` does not bring the class back.

    ```python
    model = split_class(model, "card", ["debit_card", "credit_card"])
    update(model, texts, labels)
    ```

    Args:
        model: As for `remove_classes`.
        name: The class, by name or number.
        into: The names of the parts, of which one may be the old name; or how many there are.
        output: Which of several outputs, by name or number.
    """
    head = _settled_head(model, output)
    (whole,), is_named = _numbers(head, [name]), bool(head.names) or isinstance(into, Iterable)
    staying = [each for each in range(head.width) if each != whole]
    names = [_names(head)[each] for each in staying] if is_named else []
    parts = class_names.checked(into, "into", names) if is_named else []
    if (count := len(parts) or _checks.count("into", into)) < 2:
        raise ValueError(f"It takes two parts to split a class. Received: into={into!r}")
    if isinstance(head.layer, RidgeHead):
        raise ValueError(
            "A RidgeHead cannot split a class exactly: its sums would go on counting the old rows "
            "against both parts. Consolidate all the data into a new head."
        )
    require_room(head.layer, count)
    # The parts start as the whole, so that the model answers as before until they are taught. That
    # needs a memory that can leave the whole's rows out: replay would otherwise hold them equal.
    has_rows = head.place == 0 and any(
        x.label == whole for x in head.protection.state.replay.components
    )
    sources = [[each] for each in staying] + [[whole] if has_rows else []] * count
    change = f"split {_described(head, [whole])} into {_listed(parts) or count}"
    return class_map.mapped(head, sources, names + parts, change)


def _settled_head(model: keras.Model, output: Output) -> Head:
    head = Head.of(model, output)
    if head.protection.progress.open is not None:
        raise RuntimeError(
            "A task is open, so the memory does not describe the model as it is. Call "
            "`model.consolidate(x, y)` first, or `rollback(model)`."
        )
    if head.anchors:
        raise ValueError(
            f"Layer '{head.layer.name}' has anchors, so classes can only be added to it."
        )
    loss = next(iter(losses_of(head.protection, 0)[head.index :]), None)
    is_ridge, path = isinstance(head.layer, RidgeHead), paths.follow(model, head.layer)
    if loss is None or not (is_ridge or loss.of_classes) or head.width < 2:
        raise ValueError(
            f"The units of layer '{head.layer.name}' are not known to be several classes. That "
            "takes a softmax, sigmoids or a cross-entropy on them alone at the last `consolidate`."
        )
    has_channels = any(isinstance(x, keras.layers.BatchNormalization) for x in path.between)
    if path.readers or has_channels or len(path.outputs) > 1:
        raise ValueError(
            f"Other layers or outputs read the classes of layer '{head.layer.name}' by their "
            "places, so classes can only be added to it."
        )
    return head


def _numbers(head: Head, classes: Iterable[Class]) -> list[int]:
    listed = [] if isinstance(classes, str) or not isinstance(classes, Iterable) else list(classes)
    if not listed:
        raise ValueError(f"`classes` must be a list of names or numbers. Received: {classes!r}")
    numbers = [class_names.number_of(each, head.names, head.width) for each in listed]
    if 0 in numbers and not losses_of(head.protection, 0)[head.index].aligned:
        raise ValueError("Under CTC class 0 is the blank, and must stay as it is.")
    return list(dict.fromkeys(numbers))


def _names(head: Head) -> list[str]:
    return head.names or [str(each) for each in range(head.width)]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))


def _described(head: Head, numbers: list[int]) -> str:
    return ", ".join(repr(head.names[each]) if head.names else f"class {each}" for each in numbers)
