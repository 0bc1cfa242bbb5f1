"""How a protected model is saved and restored, by each of Keras's routes."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_conceptor import _files
from keras_conceptor.backend import internals, training_internals
from keras_conceptor.backend.interception import intercept
from keras_conceptor.layers import base
from keras_conceptor.protection import soundness, structure, undo
from keras_conceptor.protection.protection import Protection
from keras_conceptor.state import guard, legacy, records
from keras_conceptor.state.records import Record
from keras_conceptor.training import state_trees
from keras_conceptor.training.handover import Handover

if TYPE_CHECKING:
    from keras import Model as _Model
else:
    _Model = object

_OURS = "conceptor."


class Persistent(_Model):
    #: Why layers could not take their state in a load. Keras's `skip_mismatch` would only warn.
    _protection_errors: list[Exception] | None = None

    @property
    def weights(self) -> list[keras.Variable | Record]:
        """With a `Record` for each of the library's layers, one of which has the model's tasks."""
        handover, listed = Handover(self), {}
        for weight in super().weights:
            if not isinstance(weight, Record):
                listed[id(weight)] = weight
            elif isinstance(weight.owner, base.TaskLayer):  # That of a model inside gives way.
                listed[id(weight.owner)] = handover.record(weight.owner)
        return [*listed.values(), *([handover.record(self)] if handover.carrier is self else [])]

    @property
    def variables(self) -> list[keras.Variable]:
        """With all that a protected step reads, since on JAX it can read nothing else."""
        stock = super().variables
        ours = [variable for site in guard.sites_on(stock) for variable in site.variables]
        return list({id(each): each for each in (*stock, *ours)}.values())

    def save(self, filepath: Any, overwrite: bool = True, *args: Any, **kwargs: Any) -> None:
        """Saves all that is needed to go on learning. An old file is replaced in one step."""
        if str(filepath).endswith((".h5", ".hdf5")):
            raise ValueError(
                f"The legacy HDF5 format cannot hold a model's tasks. Received: {filepath}. "
                "Use a name that ends in `.keras`."
            )
        with self._writing(filepath, overwrite) as path:
            super().save(path, True, *args, **kwargs)

    def save_weights(self, filepath: Any, overwrite: bool = True, **kwargs: Any) -> None:
        with self._writing(filepath, overwrite) as path:
            super().save_weights(path, True, **kwargs)

    def load_weights(self, *args: Any, **kwargs: Any) -> None:
        """Restores the weights and the tasks, or raises and changes nothing.

        The model gains or loses classes, words and neurons, to have those that it was saved with.
        """
        with self._restoring() as protection:
            growth = protection.state.growth
            try:
                self._read_weights(*args, **kwargs)
            except ValueError:
                if protection.state.growth == growth:
                    raise
            if protection.state.growth != growth:  # Layers were read before they were resized.
                self._read_weights(*args, **kwargs)

    def _read_weights(self, *args: Any, **kwargs: Any) -> None:
        errors: list[Exception] = []
        with intercept(self, "_protection_errors", errors):
            super().load_weights(*args, **kwargs)
        if errors:
            raise errors[0]

    def get_weights(self) -> list[np.ndarray]:
        training_internals.take_state_back(self)  # For a callback that holds the model itself.
        return super().get_weights()

    def set_weights(self, weights: list[np.ndarray]) -> None:
        with self._restoring():
            own = self.weights
            if len(own) != len(weights):
                super().set_weights(weights)  # It says which length is right.
            for record, value in zip(own, weights, strict=True):
                if isinstance(record, Record):  # These come first, since they may resize a head.
                    record.assign(value)
            for weight, value in zip(self.weights, weights, strict=True):
                if not isinstance(weight, Record):
                    weight.assign(value)

    def save_own_variables(self, store: Any) -> None:
        """Keras calls this before any layer's."""
        super().save_own_variables(store)
        if base.root_of(self, store) is None:
            base.announce(handover := Handover(self), store)
            records.write_store(store, records.under(_OURS, handover.outgoing(self)))

    def load_own_variables(self, store: Any) -> None:
        own, older = legacy.split_model_store(records.read_store(store))
        if (root := base.root_of(self, store)) is None:
            base.announce(root := Handover(self, older, self._protection_errors), store)
        if ours := records.part(_OURS, own):
            root.incoming(self, ours)
        super().load_own_variables({k: v for k, v in own.items() if not k.startswith(_OURS)})

    def __reduce__(self) -> tuple[Any, ...]:
        """The class that a model gains by being protected has no name that pickle could find."""
        return internals.unpickle_model, *super().__reduce__()[1:]

    def get_state_tree(self, value_format: str = "backend_tensor") -> dict[str, Any]:
        """As in Keras, with the tasks and memories as bytes under the non-trainable variables."""
        if Protection.of(self).is_fitting:  # It is for a checkpoint.
            soundness.require_sound(self)
        return state_trees.with_tasks(self, super().get_state_tree(value_format))

    def set_state_tree(self, state_tree: dict[str, Any]) -> None:
        with self._restoring():
            super().set_state_tree(state_trees.receive(self, state_tree))

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[Protection]:
        training_internals.take_state_back(self)
        protection = Protection.of(self)
        with undo.all_or_nothing(protection):
            yield protection
            protection.follow()

    @contextlib.contextmanager
    def _writing(self, filepath: Any, overwrite: bool) -> Iterator[Any]:
        training_internals.take_state_back(self)
        structure.require_supported(self)
        soundness.require_sound(self)
        Protection.start(self).follow()
        with _files.replacing(filepath, overwrite=overwrite) as scratch:
            yield scratch
