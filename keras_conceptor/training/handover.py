"""How the state of a whole model gets into Keras's files and lists of weights, and out again.

Keras saves layer by layer, and a plain clone of a model must be able to take the same file. So
the model hands its `Manifest` to the first of the library's layers, which stores it beside its own.
"""

from functools import partial

import keras
import numpy as np

from keras_conceptor.backend import internals
from keras_conceptor.layers.base import MODEL, TaskLayer
from keras_conceptor.protection import structure, tasks
from keras_conceptor.protection.manifest import Manifest
from keras_conceptor.protection.protection import Protection
from keras_conceptor.state import legacy, records
from keras_conceptor.state.matrix_site import DEFAULT_BUDGET_MB
from keras_conceptor.state.records import Arrays, Record


class Handover:
    """One save or load of a protected model.

    Args:
        older: What an older file has in the model's own store.
        errors: Where to note why a layer could not take its state.

    Attributes:
        carrier: The layer that stores the manifest, or else the model itself. Keras reaches it
            before the optimizer, which must have the weights that train by then.
    """

    def __init__(
        self, model: keras.Model, older: Arrays | None = None, errors: list[Exception] | None = None
    ) -> None:
        self.model, self.older, self.errors = model, older or {}, errors
        layers = structure.layers_of(model, TaskLayer) if structure.has_graph(model) else []
        self.carrier = layers[0] if layers else model

    def holds(self, layer: keras.Layer) -> bool:
        return any(layer is each for each in internals.all_layers(self.model))

    def record(self, owner: keras.Layer) -> Record:
        return Record(owner, partial(self.outgoing, owner), partial(self.incoming, owner))

    def outgoing(self, layer: keras.Layer) -> Arrays:
        arrays = layer.outgoing() if isinstance(layer, TaskLayer) else {}
        if layer is self.carrier:
            Protection.start(self.model)
            arrays |= records.under(MODEL, Manifest.of(Protection.of(self.model)).to_arrays())
            arrays["format_version"] = np.array(records.FORMAT_VERSION)
        return arrays

    def incoming(self, layer: keras.Layer, arrays: Arrays) -> None:
        try:
            if isinstance(layer, TaskLayer):
                arrays = layer.upgraded(arrays)
            else:
                records.check_version(arrays["format_version"], f"Model '{layer.name}'")
                arrays = legacy.upgrade_layer(arrays, DEFAULT_BUDGET_MB)
            if layer is self.carrier:
                self._take(records.part(MODEL, arrays) or legacy.manifest(arrays, self.older))
            if isinstance(layer, TaskLayer):
                layer.set_state(arrays)
        except Exception as error:
            if self.errors is not None:
                self.errors.append(error)
            raise

    def _take(self, arrays: Arrays) -> None:
        Protection.start(self.model)
        protection, manifest = Protection.of(self.model), Manifest.from_arrays(arrays)
        saved = manifest.state.progress
        if protection.fitting is not None and saved.moment != protection.fitting:
            raise ValueError(tasks.wrong_checkpoint(saved.open, protection.fitting[1]))
        if self.errors is None and manifest.is_of_a_model_around(self.model):
            # This is the trunk of a plain Keras model, which takes the tasks up at its next call.
            protection.usage.held, protection.usage.is_applied = arrays, False
        else:
            manifest.apply(protection)
