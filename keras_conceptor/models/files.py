"""How a protected model is saved and restored, by each of Keras's routes."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_conceptor import _files, _keras
from keras_conceptor.memory import guard, holder, records
from keras_conceptor.memory.holder import Holder
from keras_conceptor.memory.records import Record
from keras_conceptor.models import state_trees
from keras_conceptor.protection import legacy, snapshot, soundness, structure
from keras_conceptor.protection.state import Protection

if TYPE_CHECKING:
    from keras import Model as _Model
else:
    _Model = object

_OURS = "conceptor."


class Persistent(Holder, _Model):
    @property
    def weights(self) -> list[Any]:
        model = _keras.model_calling("weights") or self
        return [*super().weights, *([self.record(model)] if self.is_courier_of(model) else [])]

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
            growth = protection.notes.growth
            try:
                with holder.in_transit(self):
                    super().load_weights(*args, **kwargs)
            except ValueError:
                if protection.notes.growth == growth:
                    raise
            if protection.notes.growth != growth:  # Layers were read before they were resized.
                with holder.in_transit(self):
                    super().load_weights(*args, **kwargs)

    def get_weights(self) -> list[np.ndarray]:
        _keras.take_state_back(self)  # For a callback that holds the model itself.
        return super().get_weights()

    def set_weights(self, weights: list[np.ndarray]) -> None:
        with self._restoring():
            own = self.weights
            with contextlib.ExitStack() as stack:
                for record, value in zip(own, weights, strict=False):
                    # First, since they may resize a head. Keras reports a wrong length.
                    if isinstance(record, Record) and len(own) == len(weights):
                        record.assign(value)
                        stack.enter_context(_keras.overriding(record, "assign", lambda _: None))
                super().set_weights(weights)

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        records.write_store(store, records.under(_OURS, self.outgoing(self._root())))

    def load_own_variables(self, store: Any) -> None:
        root, saved = self._root(), legacy.read_model_store(self, records.read_store(store))
        if ours := records.part(_OURS, saved):
            self.incoming(root, ours)
        super().load_own_variables({k: v for k, v in saved.items() if not k.startswith(_OURS)})

    def get_state_tree(self, value_format: str = "backend_tensor") -> dict[str, Any]:
        """As in Keras, with the tasks and memories as bytes under the non-trainable variables."""
        if Protection.of(self).is_fitting:  # It is for a checkpoint.
            soundness.require_sound(self)
        return super().get_state_tree(value_format)

    def set_state_tree(self, state_tree: dict[str, Any]) -> None:
        with self._restoring():
            super().set_state_tree(state_trees.receive(self, state_tree))

    @property
    def non_trainable_variables(self) -> list[Any]:
        found = super().non_trainable_variables
        if _keras.model_calling("get_state_tree") is self:
            return state_trees.entries(self, found)
        return found

    def _root(self) -> keras.Model:
        if (root := holder.root()) is None:
            raise RuntimeError(
                f"Under Keras {keras.__version__}, model '{self.name}' cannot tell which file it "
                "is a part of, so its memory would be left out. Use its methods `save`, "
                "`save_weights` and `load_weights`, or upgrade keras-conceptor."
            )
        return root

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[Protection]:
        protection = Protection.of(self)
        with snapshot.all_or_nothing(self):
            yield protection
            protection.follow()

    @contextlib.contextmanager
    def _writing(self, filepath: Any, overwrite: bool) -> Iterator[Any]:
        _keras.take_state_back(self)
        structure.require_supported(self)
        soundness.require_sound(self)
        Protection.start(self).follow()
        with _files.replacing(filepath, overwrite=overwrite) as scratch, holder.in_transit(self):
            yield scratch
