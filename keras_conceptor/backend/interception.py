"""Standing in for a method or an attribute of one object, where Keras has no hook."""

import contextlib
import signal
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Self

import keras

# By owner and name, what each open `intercept` block has to put back, the oldest first.
_intercepted: dict[tuple[int, str], dict[object, dict[str, Any]]] = {}
_lock = threading.RLock()


@contextlib.contextmanager
def intercept(owner: object, name: str, value: object) -> Iterator[None]:
    """Replaces an attribute or a method of one object for the length of the block.

    The blocks of several threads may end in any order.
    """
    attributes, key, block = vars(owner), (id(owner), name), object()
    with _lock:
        blocks = _intercepted.setdefault(key, {})
        blocks[block] = {name: attributes[name]} if name in attributes else {}
        attributes[name] = value
    try:
        yield
    finally:
        with _lock:
            later = list(blocks)[list(blocks).index(block) + 1 :]
            previous = blocks.pop(block)
            if later:
                blocks[later[0]] = previous
            elif previous:
                attributes.update(previous)
            else:
                attributes.pop(name, None)
            if not blocks:
                del _intercepted[key]


@contextlib.contextmanager
def all_of(managers: Iterable[contextlib.AbstractContextManager[None]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for manager in managers:
            stack.enter_context(manager)
        yield


class Hook:
    """Stands in for a method of one layer, and first tells each listener that is still alive."""

    def __init__(self, layer: keras.Layer, name: str) -> None:
        method = getattr(layer, name)
        listeners: Any = weakref.WeakKeyDictionary()

        def call(*args: Any, **kwargs: Any) -> Any:
            for listener, function in list(listeners.items()):
                function(listener, layer)
            return method(*args, **kwargs)

        self._call, self.add = call, listeners.__setitem__

    @classmethod
    def on(cls, layer: keras.Layer, name: str) -> Self:
        """Its `add(listener, function)` has `function(listener, layer)` called."""
        if not isinstance(vars(layer).get(name), cls):
            vars(layer)[name] = cls(layer, name)
        return vars(layer)[name]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds back Ctrl-C, and any other signal that Python handles, until the block has ended."""
    is_main = threading.current_thread() is threading.main_thread()  # No other gets signals.
    handlers = {each: signal.getsignal(each) for each in signal.valid_signals() if is_main}
    waiting: list[int] = []
    try:
        with contextlib.ExitStack() as stack:
            for number, handler in handlers.items():
                if callable(handler):
                    stack.callback(signal.signal, number, handler)
                    signal.signal(number, lambda number, frame: waiting.append(number))
            yield
    finally:
        for arrived in dict.fromkeys(waiting):
            signal.raise_signal(arrived)
