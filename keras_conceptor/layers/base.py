"""What the library's layers share."""

import random
from collections.abc import Mapping
from typing import Any, Protocol, Self

import keras
import numpy as np

from keras_conceptor.backend import internals, training_internals
from keras_conceptor.state import guard, legacy, records
from keras_conceptor.state.matrix_site import DEFAULT_BUDGET_MB
from keras_conceptor.state.progress import Progress
from keras_conceptor.state.records import Arrays, Record

#: The prefix of the keys that are about the whole model, in the layer that carries those.
MODEL = "model."
_NOT_ADOPTED = (
    "This state tree holds tasks, which a plain Keras model cannot take by itself. Call "
    "`keras_conceptor.begin_task(model)`, and then `set_state_tree` again."
)


class Root(Protocol):
    """A protected model that is being saved or loaded, as its layers see it."""

    def holds(self, layer: keras.Layer) -> bool: ...

    def outgoing(self, layer: keras.Layer) -> Arrays: ...

    def incoming(self, layer: keras.Layer, arrays: Arrays) -> None: ...


def announce(root: Root, store: Any) -> None:
    """Keras shows one store to the model and then to each layer, so that carries the word."""
    vars(store).setdefault("conceptor_roots", []).append(root)


def root_of(layer: keras.Layer, store: Any) -> Root | None:
    roots = getattr(store, "conceptor_roots", ())
    return next((root for root in roots if root.holds(layer)), None)


class TaskLayer(keras.Layer):
    """A layer that knows the model's tasks, and has state that is not variables."""

    #: Properties that cost a decomposition. Keras and TensorFlow read all of `dir()` to save.
    _costly: tuple[str, ...] = ()

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True
        self.progress, self.usage, self._seed = Progress(), guard.Usage(), random.randrange(2**30)
        internals.set_untracked(self, "_record", Record(self, self.outgoing, self.incoming))
        # Keras would skip the tasks in a state tree without a word, and load the weights alone.
        name = f"conceptor_tripwire_{self.name}"
        tripwire = keras.Variable(0.0, trainable=False, aggregation="only_first_replica", name=name)
        training_internals.refuse_arrays(tripwire, f"{Record.name}/paths", _NOT_ADOPTED)
        internals.set_untracked(self, "_tripwire", lambda: tripwire)

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in self._costly]

    def follow_progress(self) -> None:
        """Called when the open or the selected task has changed."""

    def random_generator(self, *purpose: int) -> np.random.Generator:
        """Randomness that depends on saved state alone, so that a resumed run repeats it."""
        return np.random.default_rng([self._seed, self.progress.finished, *purpose])

    @property
    def weights(self) -> list[keras.Variable | Record]:
        return [*super().weights, self._record]

    @property
    def variables(self) -> list[keras.Variable]:
        return [*super().variables, self._tripwire()]

    def get_state(self) -> Arrays:
        return {**self.progress.get_state(), "seed": np.array(self._seed)}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self.progress, self._seed = Progress.from_state(state), int(state["seed"])

    def outgoing(self) -> Arrays:
        """What a file holds of the layer."""
        arrays = self.get_state() | records.under(MODEL, self.usage.held)
        return arrays | {"format_version": np.array(records.FORMAT_VERSION)}

    def upgraded(self, arrays: Arrays) -> Arrays:
        if "format_version" not in arrays:
            raise ValueError(f"The file holds no state for the layer '{self.name}'.")
        records.check_version(arrays["format_version"], f"Layer '{self.name}'")
        return legacy.upgrade_layer(arrays, getattr(self, "budget_mb", None) or DEFAULT_BUDGET_MB)

    def incoming(self, arrays: Arrays) -> None:
        """In a plain Keras model, which takes up its tasks at the library's next call."""
        arrays = self.upgraded(arrays)
        self.set_state(arrays)
        has_tasks = self.progress.finished or self.progress.pretrained
        held = records.part(MODEL, arrays) or legacy.implied_manifest(arrays)
        if held or not has_tasks:
            self.usage.held, self.usage.is_applied = held if has_tasks else {}, False

    def save_own_variables(self, store: Any) -> None:
        root = root_of(self, store)
        records.write_store(store, self.outgoing() if root is None else root.outgoing(self))

    def load_own_variables(self, store: Any) -> None:
        root, arrays = root_of(self, store), records.read_store(store)
        self.incoming(arrays) if root is None else root.incoming(self, arrays)

    def require_shape(self, state: Mapping[str, np.ndarray], key: str, shape: Any) -> np.ndarray:
        if (saved := state[key].shape if key in state else "nothing") != tuple(shape):
            raise ValueError(
                f"Layer '{self.name}' expected '{key}' of shape {tuple(shape)} in the file, and "
                f"found {saved}. Build the model as it was when it was saved."
            )
        return state[key]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "format_version": records.FORMAT_VERSION}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = legacy.upgrade_config(config)
        records.check_version(config.pop("format_version", 1), f"Layer '{config.get('name')}'")
        return cls(**config)
