"""State that lives between training steps: which task is open, and how it all is saved."""

import contextlib
import contextvars
import dataclasses
import json
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import keras
import numpy as np
from numpy.typing import ArrayLike

from keras_conceptor import _keras
from keras_conceptor._keras import Tensor

FORMAT_VERSION = 1

State = dict[str, np.ndarray]

_step_adds_penalties = contextvars.ContextVar("step_adds_penalties", default=False)


@contextlib.contextmanager
def conceptor_step() -> Iterator[None]:
    """Marks the step of a Conceptor model, which adds the penalties itself to log them apart."""
    token = _step_adds_penalties.set(True)
    try:
        yield
    finally:
        _step_adds_penalties.reset(token)


def in_conceptor_step() -> bool:
    return _step_adds_penalties.get()


def check_version(version: Any, owner: str) -> None:
    if int(version) > FORMAT_VERSION:
        raise ValueError(
            f"{owner} was saved in format version {int(version)}, and this keras-conceptor reads "
            f"up to version {FORMAT_VERSION}. Upgrade keras-conceptor to load it."
        )


class HostWeight:
    """A weight that stays in NumPy because no training step reads it.

    It is listed in `layer.weights`, so `get_weights` and `set_weights` carry it, but not in
    `layer.variables`. It takes no room on an accelerator, can be float64 on any backend, and
    more of them can appear without a compiled step having to be traced again.
    """

    trainable = False

    def __init__(self, name: str, value: np.ndarray) -> None:
        self.name = self.path = name
        self.shape, self.dtype = value.shape, str(value.dtype)
        self.value = value

    def assign(self, value: ArrayLike) -> None:
        array = np.array(value, self.dtype)
        if array.shape != self.shape:
            raise ValueError(
                f"The weight '{self.name}' has shape {self.shape}. Received: {array.shape}"
            )
        self.value = array

    def numpy(self) -> np.ndarray:
        return self.value.copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.value, dtype)


@dataclasses.dataclass(frozen=True)
class Progress:
    """Where a model stands in its sequence of tasks."""

    finished: int = 0
    open: int | None = 0
    selected: int = 0
    #: The weights came trained, so training before `consolidate` would lose what they know.
    pretrained: bool = False
    #: The open task has been trained, so it must not be mistaken for a blank one.
    started: bool = False
    names: tuple[str | None, ...] = ()

    @property
    def count(self) -> int:
        """The number of tasks that exist, finished or open."""
        return self.finished + (self.open == self.finished)

    def name(self, task: int) -> str | None:
        return self.names[task] if task < len(self.names) else None

    def index(self, task: int | str) -> int:
        known = [self.name(i) for i in range(self.count)]
        if isinstance(task, str) and task in known:
            return known.index(task)
        if isinstance(task, int | np.integer) and not isinstance(task, bool):
            if 0 <= task < self.count:
                return int(task)
        named = f", named {known}" if any(known) else ""
        raise ValueError(
            f"Unknown task {task!r}. This model has tasks 0 to {self.count - 1}{named}. "
            "`begin_task` opens a new one."
        )

    def require_trainable(self) -> None:
        if self.pretrained:
            raise RuntimeError(
                "The trained weights are not consolidated yet, so training would overwrite what "
                "they know. Call `model.consolidate(old_x)` first. If they hold nothing worth "
                "keeping, use `protect(model, trained=False)`."
            )
        if self.open is None:
            raise RuntimeError(
                "No task is open. A plain Keras model needs `keras_conceptor.begin_task(model)` "
                "or the `BeginTask` callback before it trains on the next task."
            )


class TaskLayer(keras.Layer):
    """A layer that knows the model's tasks.

    Each such layer keeps its own copy of the `Progress`, because a plain Keras model has no other
    place in which it would be saved.
    """

    #: Properties that cost a decomposition. Keras and TensorFlow read all of `dir()` to save.
    _costly: tuple[str, ...] = ()

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True
        self._progress = HostWeight("progress", np.zeros(5, np.int64))
        self._seed = HostWeight("seed", np.array(random.randrange(2**30)))
        _keras.set_untracked(self, "_names", ())
        self._ran_for_inference = False

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in self._costly]

    @property
    def progress(self) -> Progress:
        finished, current, selected, pretrained, started = self._progress.value.tolist()
        current = None if current < 0 else current
        return Progress(finished, current, selected, bool(pretrained), bool(started), self._names)

    def set_progress(self, progress: Progress) -> None:
        current = -1 if progress.open is None else progress.open
        flags = (progress.pretrained, progress.started)
        self._progress.assign([progress.finished, current, progress.selected, *flags])
        _keras.set_untracked(self, "_names", progress.names)
        self._ran_for_inference = False

    def random_generator(self, *purpose: int) -> np.random.Generator:
        """Randomness that depends on saved state alone, so that a resumed run repeats it."""
        return np.random.default_rng([int(self._seed.value), self.progress.finished, *purpose])

    def penalty(self) -> Tensor:
        """What this layer adds to the loss of a training step."""
        return 0.0

    def check_plain_training(self) -> None:
        """Raises if a step other than a Conceptor model's must not train this layer now."""
        self.progress.require_trainable()

    def keras_loss(self, penalty: Callable[[], Tensor]) -> Tensor:
        """A penalty as Keras's own collection of losses should see it."""
        if in_conceptor_step() or self._ran_for_inference:
            return keras.ops.zeros((), self.variable_dtype)
        self.check_plain_training()
        return penalty()

    @property
    def weights(self) -> list[Any]:
        return [*super().weights, self._progress, self._seed, *self._host_weights()]

    def _host_weights(self) -> list[HostWeight]:
        return []

    def _saved_weights(self) -> dict[str, Any]:
        """The weights that go into a file, by their keys there. Others must be derivable."""
        return {"progress": self._progress, "seed": self._seed}

    def get_state(self) -> State:
        """All that `set_state` needs. The arrays are shared: do not write into them."""
        state = {
            key: weight.value if isinstance(weight, HostWeight) else np.array(weight)
            for key, weight in self._saved_weights().items()
        }
        names = np.frombuffer(json.dumps(self._names).encode(), np.uint8)
        return {**state, "names": names, "format_version": np.array(FORMAT_VERSION)}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        weights = self._saved_weights()
        for key, weight in weights.items():
            found = state[key].shape if key in state else "nothing"
            if found != tuple(weight.shape):
                raise ValueError(
                    f"Layer '{self.name}' expected '{key}' of shape {tuple(weight.shape)} in the "
                    f"file, and found {found}. Build the model as it was when it was saved."
                )
        for key, weight in weights.items():
            weight.assign(state[key])
        _keras.set_untracked(self, "_names", tuple(json.loads(state["names"].tobytes())))

    def save_own_variables(self, store: Any) -> None:
        for key, value in self.get_state().items():
            store[key] = value

    def load_own_variables(self, store: Any) -> None:
        state = read_store(store)
        if "format_version" not in state:
            raise ValueError(f"The file holds no state for the layer '{self.name}'.")
        check_version(state["format_version"], f"Layer '{self.name}'")
        self.set_state(state)

    def get_config(self) -> dict[str, Any]:
        own = {"format_version": FORMAT_VERSION, "task_names": list(self._names)}
        return {**super().get_config(), **own}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        check_version(config.pop("format_version", 1), f"Layer '{config.get('name')}'")
        names = tuple(config.pop("task_names", ()))
        layer = cls(**config)
        _keras.set_untracked(layer, "_names", names)
        return layer


def read_store(store: Any) -> State:
    keys = store.keys()
    return {key: np.array(store[key]) for key in keys}
