"""From a protected model back to a stock one."""

import functools
from typing import Any

import keras
import numpy as np

from keras_conceptor.backend import internals
from keras_conceptor.copying.graphs import Copier
from keras_conceptor.layers import ConceptorMemory, RidgeHead, TaskHeads
from keras_conceptor.layers.base import TaskLayer
from keras_conceptor.methods import Method
from keras_conceptor.protection import class_names, paths, resizing, structure
from keras_conceptor.protection.protection import Protection


def strip(model: keras.Model, task: int | str | None = None) -> keras.Model:
    """A stock Keras model with the same predictions, which loads without this package.

    It remembers nothing, so keep the protected model if more tasks are to come. Layers that
    `consolidate` froze stay frozen. A subclassed model that has grown becomes a functional one,
    since its constructor would make the layers as they first were. Any `class_names` are an
    attribute of the result, which Keras does not save.

    Args:
        model: A protected model.
        task: The task whose head to keep, by number or name. By default `TaskHeads` becomes all
            heads side by side, in the order of the tasks.
    """
    if not (isinstance(model, keras.Model) and structure.variables_of(model)):
        raise ValueError(f"`strip` takes a built Keras model. Received: {model!r}")
    protection = Protection.peek(model)
    chosen = None if task is None else Protection.of(model).progress.index(task)
    stand_ins: list[keras.Layer] = []

    def replace(old: keras.Layer, new: keras.Layer) -> list[keras.Layer]:
        if isinstance(old, TaskHeads | RidgeHead):
            stand_ins.extend(made := _as_dense(old, chosen))
            return made
        return [] if isinstance(old, ConceptorMemory) else [new]

    prepare = functools.partial(resizing.like, stand_ins=stand_ins)
    copier = Copier(replace=replace, class_of=_stock_class, prepare=prepare)
    result = copier(model)
    for old, new in list(copier.pairs.values()):
        if isinstance(new, keras.Layer):
            _swap_parts(old, new, chosen, task)
    if protection and protection.state.growth:
        result = paths.graph_of(result)
    for layer in internals.all_layers(result):
        _disown(layer)
    if structure.has_graph(result):  # Keras's converters refuse a model that was never called.
        result(keras.tree.map_structure(_like, internals.input_structure(result)))
    if names := class_names.public(protection):
        internals.set_untracked(result, "class_names", names)
    return result


def tasks_with_heads(heads: TaskHeads) -> list[int]:
    return [task for task in range(heads.progress.count) if heads.has_head(task)]


def _stock_class(model: keras.Model) -> type:
    cls = getattr(model, "stock_class", type(model))
    ours = cls.__module__.startswith("keras_conceptor.") or hasattr(cls, "begin_task")
    return (keras.Sequential if issubclass(cls, keras.Sequential) else keras.Model) if ours else cls


def _like(tensor: keras.KerasTensor) -> keras.KerasTensor:
    return keras.KerasTensor(tensor.shape, tensor.dtype)


def _as_dense(head: TaskHeads | RidgeHead, task: int | None) -> list[keras.Layer]:
    """The Dense layers, one after the other, that do what the head does."""
    if isinstance(head, TaskHeads):
        tasks = tasks_with_heads(head) if task is None else [task]
        matrix = np.hstack([head.head(each) for each in tasks])
        return [_dense(head, head.name, [matrix[:-1], matrix[-1]])]
    solved = _dense(head, head.name, [np.array(head.kernel), np.array(head.bias)])
    if not head.random_features:
        return [solved]
    random = _dense(head, f"{head.name}_random_features", [np.array(head.projection)], "relu")
    random.trainable = False
    return [random, solved]


def _dense(
    head: keras.Layer, name: str, weights: list[np.ndarray], activation: str | None = None
) -> keras.Layer:
    (inputs, units), has_bias = weights[0].shape, len(weights) > 1
    dense = keras.layers.Dense(units, activation, has_bias, name=name, dtype=head.dtype_policy)
    dense.build((None, inputs))
    dense.set_weights(weights)
    return dense


def _as_one(parts: list[keras.Layer]) -> keras.Layer:
    if len(parts) == 1:
        return parts[0]
    return keras.Sequential([keras.Input(parts[0].kernel.shape[:1]), *parts], name=parts[-1].name)


def _swap_parts(
    old: keras.Layer, new: keras.Layer, chosen: int | None, task: int | str | None
) -> None:
    """Puts stock layers in the place of this library's, where a layer has made its own parts."""
    for name, part in internals.named_sublayers(new).items():
        if structure.layers_of(part, TaskLayer) and (
            isinstance(part, TaskLayer) or structure.has_graph(part)
        ):
            source = getattr(old, name)
            with internals.replacing_sublayer(new, part):
                if isinstance(source, TaskHeads | RidgeHead):
                    setattr(new, name, _as_one(_as_dense(source, chosen)))
                else:
                    setattr(new, name, strip(source, task))


def _disown(layer: keras.Layer) -> None:
    if isinstance(layer, TaskLayer):
        raise ValueError(
            f"The layer '{layer.name}' is in a list inside a custom layer, where `strip` cannot "
            "reach it. Make it an attribute, or make that part a Sequential or functional model."
        )

    def stock(regularizer: Any) -> Any:
        return regularizer.increment_regularizer if isinstance(regularizer, Method) else regularizer

    for name in [name for name, value in vars(layer).items() if isinstance(value, Method)]:
        setattr(layer, name, stock(getattr(layer, name)))
    for weight in internals.own_weights(layer):
        weight.regularizer = stock(weight.regularizer)
    if hasattr(layer, "stock_class"):
        vars(layer).pop("_protection", None)
        object.__setattr__(layer, "__class__", layer.stock_class)
