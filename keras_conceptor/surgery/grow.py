"""Adding neurons to a layer that has filled up, or classes to a shared head."""

import math
from collections.abc import Mapping

import keras
import numpy as np
from keras import layers

from keras_conceptor import _checks, _keras
from keras_conceptor.algebra.moments import Factored
from keras_conceptor.layers import ConceptorMemory, RidgeHead, TaskHeads
from keras_conceptor.layers.memory import bound_memory
from keras_conceptor.layers.site import Site
from keras_conceptor.layers.state import State, TaskLayer
from keras_conceptor.surgery import rewrite
from keras_conceptor.training import optimizers, structure

_GROWABLE = (layers.Dense, layers.Conv1D, layers.Conv2D, layers.Conv3D)
# Layers that treat each channel alone and keep the channels in order.
_CHANNEL_WISE = [
    "Activation",
    "ReLU",
    "LeakyReLU",
    "ELU",
    "Identity",
    "Flatten",
    "BatchNormalization",
    "ConceptorMemory",
    "Dropout",
    "GaussianNoise",
    "Pooling",
    "ZeroPadding",
    "Cropping",
    "UpSampling",
]


def grow(model: keras.Model, layer_name: str, units: int) -> keras.Model:
    """A copy of the model with `units` more neurons (or filters) in one protected layer.

    The new neurons are free, and nothing reads them yet, so every task's output is as before.
    Growing a shared output layer adds classes. Each starts with the mean logit of the old ones,
    so the predicted class stays the same, and is kept from claiming old inputs. A compiled model
    gives a compiled copy, with fresh optimizer state.
    """
    rewrite.require_graph(model, "grow")
    units = _checks.count("units", units)
    target = _find(model, layer_name)
    is_output = _check_path(model, target)
    size = "units" if isinstance(target, layers.Dense) else "filters"
    copies = []

    def replace(layer: keras.Layer) -> list[keras.Layer]:
        changes = {size: getattr(layer, size) + units} if layer is target else {}
        copies.append((layer, rewrite.clone_layer(layer, **changes)))
        return [copies[-1][1]]

    result = rewrite.rewrite(model, replace, continual=hasattr(model, "begin_task"))
    width = getattr(target, size)
    widen = _Widening(width, width + units)
    for old, new in copies:
        if isinstance(old, ConceptorMemory):
            is_new_class = is_output and old.protected_layer() is target
            new.set_state(_memory_state(old, new, widen, is_new_class))
        elif isinstance(old, TaskLayer):
            new.set_state(
                _head_state(old, widen)
                if new.kernel.shape[0] != old.kernel.shape[0]
                else old.get_state()
            )
        elif [w.shape for w in old.weights] == [w.shape for w in new.weights]:
            rewrite.copy_weights(old, new)
        else:
            new.trainable = old.trainable
            for before, after in zip(old.weights, new.weights, strict=True):
                if isinstance(old, layers.BatchNormalization):
                    after.assign(widen(np.array(before), 0, np.array(after)[-1]))
                else:
                    after.assign(widen.weight(np.array(before), after.shape, is_output))

    if not is_output:
        _wake_new_neurons(_find(result, layer_name), width)
    if model.compiled:
        optimizers.compile_like(result, model)
    return result


class _Widening:
    """Makes room along an axis in which the grown layer's channels repeat, as in a patch."""

    def __init__(self, old: int, new: int) -> None:
        self.old, self.new = old, new

    def __call__(self, array: np.ndarray, axis: int, fill: float | np.ndarray = 0.0) -> np.ndarray:
        moved = np.moveaxis(array, axis, -1)
        cells = moved.reshape(*moved.shape[:-1], moved.shape[-1] // self.old, self.old)
        added = np.broadcast_to(fill, (*cells.shape[:-1], self.new - self.old))
        wider = np.concatenate([cells, added.astype(array.dtype)], axis=-1)
        return np.moveaxis(wider.reshape(*moved.shape[:-1], cells.shape[-2] * self.new), -1, axis)

    def rows(self, array: np.ndarray, axis: int = 0, fill: float = 0.0) -> np.ndarray:
        """For an axis that ends in the bias coordinate."""
        body, last = np.split(array, [-1], axis)
        return np.concatenate([self(body, axis, fill), last], axis)

    def weight(self, array: np.ndarray, shape: tuple[int, ...], is_output: bool) -> np.ndarray:
        if array.shape == tuple(shape):
            return array
        if array.shape[-1] == shape[-1]:
            return self(array, -2)
        return self(array, -1, array.mean(axis=-1)[..., None, None] if is_output else 0.0)


def _memory_state(
    old: ConceptorMemory, new: ConceptorMemory, widen: _Widening, is_output: bool
) -> State:
    state = old.get_state()
    for index, (before, after) in enumerate(zip(old.sites, new.sites, strict=True)):
        for key, weight in after.saved_weights().items():
            if key.startswith("frozen"):
                name = f"{index}_{key}"
                state[name] = widen.weight(state[name], weight.shape, is_output)
        for key, layout in after.layouts.items():
            if layout != before.layouts[key]:
                state[f"{index}_{key}"] = layout.encode(
                    _wider_moment(before, key, widen, is_output)
                )
    return state


def _wider_moment(site: Site, key: str, widen: _Widening, is_output: bool) -> Factored:
    moment = site.moment(key)
    if key in ("inputs", "probes"):
        # New neurons are silent on old inputs now, but learning will change that. Probes that
        # include them keep the next layer from letting them disturb old tasks.
        fill = moment.full_diagonal()[:-1].mean() if key == "probes" else 0.0
        return Factored(widen.rows(moment.factor), widen.rows(moment.diagonal, fill=fill))
    fill = site.energy(key).mean() if is_output else 0.0
    return Factored(widen(moment.factor, 0), widen(moment.diagonal, 0, fill))


def _head_state(heads: TaskLayer, widen: _Widening) -> Mapping[str, np.ndarray]:
    state = heads.get_state()
    finished = {key: widen.rows(value) for key, value in state.items() if key.startswith("head_")}
    return {**state, **finished, "kernel": widen(state["kernel"], 0)}


def _wake_new_neurons(layer: keras.Layer, width: int) -> None:
    """Gives them their random increment now: an open or reopened task would not."""
    kernel, memory = np.array(layer.kernel), bound_memory(layer.kernel)
    assert memory is not None
    site, rng = memory.sites[0], memory.random_generator(kernel.shape[-1])
    if site.task_weight:
        noise = site.split(site.method.random_increment(site, rng), np)[0]
    else:
        noise = rng.standard_normal(kernel.shape) / math.sqrt(site.linear.input_dim)
    kernel[..., width:] = noise[..., width:]
    layer.kernel.assign(kernel)


def _find(model: keras.Model, name: str) -> keras.Layer:
    protected = [memory.protected_layer() for memory in structure.layers_of(model, ConceptorMemory)]
    growable = [layer for layer in protected if _is_plain_matrix(layer)]
    found = [layer for layer in growable if layer.name == name]
    if len(found) != 1:
        raise ValueError(
            "`layer_name` must name one protected Dense layer or convolution (ungrouped, channels "
            f"last). This model has {[layer.name for layer in growable]}. Received: {name!r}"
        )
    return found[0]


def _is_plain_matrix(layer: keras.Layer) -> bool:
    return (
        isinstance(layer, _GROWABLE)
        and getattr(layer, "groups", 1) == 1
        and getattr(layer, "data_format", "channels_last") == "channels_last"
    )


def _check_path(model: keras.Model, target: keras.Layer) -> bool:
    """Raises unless new channels can reach the next weights. Says if they reach the output."""
    graphs = structure.layers_of(model, keras.Model)
    readers = {key: each for graph in graphs for key, each in structure.readers(graph).items()}
    protected = [memory.protected_layer() for memory in structure.layers_of(model, ConceptorMemory)]

    def reaches_output(layer: keras.Layer, reader: keras.Layer | None) -> bool:
        if reader is None:
            parent = next(graph for graph in graphs if layer in _keras.sublayers(graph))
            return parent is model or visit(parent)
        if isinstance(reader, TaskHeads) or (_is_plain_matrix(reader) and reader in protected):
            return False
        kind = type(reader).__name__
        if isinstance(reader, RidgeHead) or not (
            any(name in kind for name in _CHANNEL_WISE) or isinstance(reader, layers.Softmax)
        ):
            raise ValueError(
                f"Layer '{target.name}' cannot grow: its output goes to '{reader.name}' ({kind}), "
                "which cannot take more channels and stay the same. Grow a layer that is read "
                "only by protected Dense layers, convolutions or TaskHeads."
            )
        return visit(reader)

    def visit(layer: keras.Layer) -> bool:
        return True in [reaches_output(layer, reader) for reader in readers[id(layer)]]

    return visit(target)
