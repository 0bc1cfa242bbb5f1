"""A second protected model, with all that the first remembers."""

import keras

from keras_conceptor import backend
from keras_conceptor.backend import training_internals
from keras_conceptor.copying.graphs import Copier
from keras_conceptor.layers.base import TaskLayer
from keras_conceptor.protection import optimizers, resizing, structure
from keras_conceptor.protection.manifest import Manifest
from keras_conceptor.protection.protection import Protection
from keras_conceptor.training import attaching


def duplicate(model: keras.Model) -> Protection:
    """The copy is not compiled."""
    source, copier = attaching.adopt(model), Copier(prepare=resizing.like)
    source.last_values()
    with backend.variable_scope(model):
        copy = copier(model)
        protection = attaching.attach(copy)
        protection.commit(growth=source.state.growth)  # The copier has made the layers that wide.
        Manifest.of(source).apply(protection)
        for layer in structure.layers_of(model, TaskLayer):
            copier.pairs[id(layer)][1].set_state(layer.get_state())
    if hasattr(model, "output_names"):
        copy.output_names = list(model.output_names)
    return Protection.of(copy)


def compile_like(copy: keras.Model, model: keras.Model) -> None:
    """With the same settings, and a new optimizer and metrics."""
    arguments = training_internals.compile_arguments(model)
    if arguments and model.optimizer is not None:
        pairs = list(zip(*map(structure.variables_of, (model, copy)), strict=True))
        with backend.variable_scope(model):
            optimizer = optimizers.copy_of(model.optimizer, pairs)
        optimizers.renew_metrics(copy, {**arguments, "optimizer": optimizer})
    Protection.of(copy).caches.widths = None
    Protection.of(copy).follow()
