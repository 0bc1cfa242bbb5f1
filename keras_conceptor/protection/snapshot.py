"""Putting a model back as it was, when a call fails."""

import collections
import contextlib
import functools
import itertools
import operator
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from keras_conceptor import _keras, backend
from keras_conceptor.protection.state import Protection

# A model consists of these packages' objects. On PyTorch a layer lists its weights in a module.
_PACKAGES = ("keras.", "keras_conceptor.", "torch.nn.modules.")


class Snapshot:
    """What each attribute of a model, and of all its parts, refers to.

    Only the values of variables are copied, on their device. NumPy arrays are shared, so state
    must be replaced and never written into.
    """

    def __init__(self, model: keras.Model) -> None:
        self.containers: list[tuple[Any, list[Any]]] = []
        self.values: list[tuple[keras.Variable, _keras.Tensor]] = []
        seen, pending = set(), [model]
        while pending:
            if id(item := pending.pop()) in seen:
                continue
            seen.add(id(item))
            kind: type = type(item)
            if isinstance(item, keras.Variable) and not _keras.is_lost(item):
                self.values.append((item, backend.copy(ops.convert_to_tensor(item))))
            parts = list(item) if issubclass(kind, tuple) else _keras.wrapped_contents(item)
            if issubclass(kind, dict | list | set):
                self.containers.append((item, contents := _contents(item)))
                parts += contents
            if _is_part(kind) and hasattr(item, "__dict__"):
                parts.append(vars(item))
            pending += itertools.compress(parts, map(_may_hold_state, map(type, parts)))

    def restore(self) -> None:
        for container, contents in self.containers:
            present = _contents(container)
            if len(present) != len(contents) or any(map(operator.is_not, present, contents)):
                _refill(container, contents)
        for variable, value in self.values:
            variable.assign(value)

    def until_first_step(self, model: keras.Model) -> contextlib.AbstractContextManager[None]:
        """Within the block, a training step that succeeds discards the snapshot."""
        make_train_function = model.make_train_function

        def make_watched_function(*args: Any, **kwargs: Any) -> None:
            make_train_function(*args, **kwargs)
            train_function = model.train_function

            def first_step(*arguments: Any) -> Any:
                model.train_function = train_function
                logs = train_function(*arguments)
                self.discard()
                return logs

            model.train_function = first_step

        return _keras.overriding(model, "make_train_function", make_watched_function)

    def discard(self) -> None:
        """Frees the copies. `restore` then does nothing."""
        self.containers, self.values = [], []


@contextlib.contextmanager
def all_or_nothing(model: keras.Model) -> Iterator[Snapshot]:
    """Puts everything back if the block fails or is interrupted."""
    snapshot = Snapshot(model)
    try:
        yield snapshot
    except BaseException:
        snapshot.restore()
        raise


def around_one_batch(model: keras.Model) -> contextlib.AbstractContextManager[Any]:
    """`all_or_nothing`, unless the batch only goes on with a task that is being trained.

    Such a batch changes nothing before its step, and a snapshot would double its cost.
    """
    protection = Protection.of(model)
    goes_on = protection.progress.started and protection.trained is None
    return contextlib.nullcontext() if goes_on else all_or_nothing(model)


@functools.cache
def _is_part(kind: type) -> bool:
    return any(base.__module__.startswith(_PACKAGES) for base in kind.__mro__)


@functools.cache
def _may_hold_state(kind: type) -> bool:
    is_container = issubclass(kind, dict | list | set | tuple)
    return is_container or _is_part(kind) or _keras.is_wrapper(kind)


def _base(container: Any) -> Any:
    """Its built-in class, whose methods do not set off Keras's tracking."""
    bases = (collections.OrderedDict, dict, list, set)
    return next(base for base in bases if isinstance(container, base))


def _contents(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [*container, *container.values()]
    return list(_base(container).__iter__(container))


def _refill(container: Any, contents: list[Any]) -> None:
    base, half = _base(container), len(contents) // 2
    base.clear(container)
    if isinstance(container, dict):
        for key, value in zip(contents[:half], contents[half:], strict=True):
            base.__setitem__(container, key, value)
    else:
        (list.extend if base is list else set.update)(container, contents)
