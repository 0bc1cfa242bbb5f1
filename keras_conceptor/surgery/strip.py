"""From a protected model back to a stock one."""

from collections.abc import Callable

import keras
import numpy as np

from keras_conceptor import _keras
from keras_conceptor.layers import ConceptorMemory, RidgeHead, TaskHeads
from keras_conceptor.layers.state import TaskLayer
from keras_conceptor.methods import Method
from keras_conceptor.surgery import rewrite
from keras_conceptor.surgery.protect import KERNEL_ARGUMENTS
from keras_conceptor.training import structure, tasks


def strip(model: keras.Model, task: int | str | None = None) -> keras.Model:
    """A stock Keras model with the same predictions, which loads without this package.

    It remembers nothing, so keep the protected model if more tasks are to come. Layers that
    `consolidate` froze stay frozen.

    Args:
        model: A model that holds this library's layers.
        task: The task whose head to keep, by number or name. By default `TaskHeads` becomes all
            heads side by side, in the order of the tasks.
    """
    rewrite.require_graph(model, "strip")
    chosen = None if task is None else tasks.progress_of(model).index(task)
    protected = {id(each.protected_layer()) for each in structure.layers_of(model, ConceptorMemory)}
    fill: list[Callable[[], None]] = []

    def replace(layer: keras.Layer) -> list[keras.Layer]:
        if isinstance(layer, ConceptorMemory):
            return []
        if isinstance(layer, TaskHeads | RidgeHead):
            matrix = _head_matrix(layer, chosen)
            dense = keras.layers.Dense(matrix.shape[1], name=layer.name, dtype=layer.dtype_policy)
            fill.append(lambda: dense.set_weights([matrix[:-1], matrix[-1]]))
            return [dense]
        if structure.layers_of(layer, TaskLayer):
            raise ValueError(
                f"The custom layer '{layer.name}' holds this library's layers, and `strip` cannot "
                "reach inside it. Build that part as a Sequential or functional model."
            )
        copy = rewrite.clone_layer(layer, **(_own(layer) if id(layer) in protected else {}))
        fill.append(lambda: rewrite.copy_weights(layer, copy))
        return [copy]

    result = rewrite.rewrite(model, replace, continual=False)
    for step in fill:
        step()
    # Keras's converters refuse a model that has never been called.
    result(keras.tree.map_structure(_like, _keras.input_structure(result)))
    return result


def _like(tensor: keras.KerasTensor) -> keras.KerasTensor:
    return keras.KerasTensor(tensor.shape, tensor.dtype)


def tasks_with_heads(heads: TaskHeads) -> list[int]:
    return [task for task in range(heads.progress.count) if heads.has_head(task)]


def _head_matrix(layer: TaskHeads | RidgeHead, task: int | None) -> np.ndarray:
    if isinstance(layer, RidgeHead):
        return np.vstack([np.array(layer.kernel), np.array(layer.bias)])
    return np.hstack(
        [layer.head(each) for each in (tasks_with_heads(layer) if task is None else [task])]
    )


def _own(layer: keras.Layer) -> dict[str, object]:
    """The layer's regularizer arguments as they would be without protection."""
    config = layer.get_config()
    given = {
        argument: getattr(layer, argument, None) or keras.regularizers.get(config[argument])
        for argument in KERNEL_ARGUMENTS
        if argument in config
    }
    return {
        key: each.increment_regularizer for key, each in given.items() if isinstance(each, Method)
    }
