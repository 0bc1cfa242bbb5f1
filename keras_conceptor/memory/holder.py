"""Carrying state through Keras's files and lists of weights."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Protocol

import keras
import numpy as np

from keras_conceptor import _keras
from keras_conceptor.memory import records
from keras_conceptor.memory.records import Record, State

_MODEL = "model."


@dataclasses.dataclass
class Transit:
    """A save or a load that a protected model has begun.

    Attributes:
        errors: Why holders could not take their state. Keras's `skip_mismatch` would only warn.
    """

    model: keras.Model
    errors: list[Exception] = dataclasses.field(default_factory=list)


_transit: contextvars.ContextVar[Transit | None] = contextvars.ContextVar("transit", default=None)


@contextlib.contextmanager
def in_transit(model: keras.Model) -> Iterator[None]:
    """Tells the holders whose file the block writes or reads. Raises if one of them failed."""
    token = _transit.set(transit := Transit(model))
    try:
        yield
    finally:
        _transit.reset(token)
    if transit.errors:
        raise transit.errors[0]


def root() -> keras.Model | None:
    """The model whose file is being written or read.

    `load_model`, `save_model`, pickling and plain models announce none, so Keras is asked first.
    """
    transit = _transit.get()
    return _keras.model_in_file() or (transit and transit.model)


class Dispatch(Protocol):
    """Sends the state of a whole model by way of one of its parts."""

    def courier(self, model: keras.Model) -> "Holder | None": ...

    def send(self, model: keras.Model) -> State: ...

    def receive(self, model: keras.Model, courier: "Holder", state: State, own: State) -> None: ...

    def intercept(self, *methods: str) -> None: ...


class Holder:
    """A layer or a model with state that is not variables.

    A plain Keras model has no place of its own for what concerns all of it, such as which layers
    are frozen. So in each model one holder, its courier, carries that beside its own state.
    """

    dispatch: ClassVar[Dispatch]
    name: str

    def get_state(self) -> State:
        return {}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        pass

    def outgoing(self, model: keras.Model | None = None) -> State:
        model = root() if model is None else model
        state = self.get_state()
        if self.is_courier_of(model):
            state |= records.under(_MODEL, self.dispatch.send(model))
        return {**state, "format_version": np.array(records.FORMAT_VERSION)} if state else {}

    def incoming(self, model: keras.Model | None, state: State) -> None:
        model = root() if model is None else model
        own = {key: value for key, value in state.items() if not key.startswith(_MODEL)}
        try:
            records.check_version(state.get("format_version", 1), f"Layer '{self.name}'")
            if self.is_courier_of(model):
                self.dispatch.receive(model, self, records.part(_MODEL, state), own)
            else:
                (self.set_state if model is None else self.receive)(own)
        except Exception as error:
            if transit := _transit.get():
                transit.errors.append(error)
            raise

    def receive(self, state: State) -> None:
        """`set_state`, once the model's courier has had its turn."""
        self.set_state(state)

    def is_courier_of(self, model: keras.Model | None) -> bool:
        return model is not None and self.dispatch.courier(model) is self

    def record(self, model: keras.Model | None) -> Any:
        """The state as one more weight. Always the same object, so that Keras lists it once."""
        record = vars(self).setdefault("_protection_record", Record())
        read: Callable[[], State] = functools.partial(self.outgoing, model)
        record.read, record.write = read, functools.partial(self.incoming, model)
        return record
