"""Following a layer's channels, or a lookup's ids, through a model."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from keras import layers

from keras_conceptor.adapters.blocks import ACROSS_UNITS
from keras_conceptor.adapters.wrappers import unwrapped
from keras_conceptor.backend import internals
from keras_conceptor.layers import RidgeHead, TaskHeads
from keras_conceptor.protection import structure
from keras_conceptor.protection.protection import Protection
from keras_conceptor.state import guard
from keras_conceptor.state.matrix_site import MatrixSite

_GROWABLE = (layers.Dense, layers.Conv1D, layers.Conv2D, layers.Conv3D)
# Layers that treat each channel alone and keep the channels in order.
_CHANNEL_WISE = (
    *("Activation", "ReLU", "Relu", "ELU", "Gelu", "Tanh", "Sigmoid", "Softmax", "Identity"),
    *("Flatten", "BatchNormalization", "ConceptorMemory", "Dropout", "GaussianNoise"),
    *("Pooling", "ZeroPadding", "Cropping", "UpSampling", "Cast"),
)
# Layers and operations that only move ids about, and those that take any id, such as a mask's.
_MOVE_IDS = ("Flatten", "Reshape", "Squeeze", "ExpandDims", "GetItem", "Identity", "Cast")
_TAKE_ANY_ID = ("Equal", "NotEqual", "Greater", "Hashing", "HashedCrossing")
#: Given a call and the mark on each of its tensors, the mark on its output. `None` is no mark.
Step = Callable[[Any, list[Any]], Any]


@dataclass
class Path:
    """Where a layer's output goes: through layers that only pass it on, to those that read it.

    Attributes:
        graph: The functional model in which it was followed.
        channels: By the `id` of each of those layers, which channel of the source is at each place
            along the last axis of its input, or -1 where something else is.
        outputs: The numbers of the model's outputs that it reaches.
    """

    graph: keras.Model
    between: list[Any] = field(default_factory=list)
    readers: list[keras.Layer] = field(default_factory=list)
    channels: dict[int, np.ndarray] = field(default_factory=dict)
    outputs: list[int] = field(default_factory=list)

    @property
    def is_output(self) -> bool:
        return bool(self.outputs)


def is_plain_matrix(layer: Any) -> bool:
    """A Dense layer or convolution, whose kernel nothing else uses."""
    if not isinstance(layer, _GROWABLE) or getattr(layer, "quantization_mode", None):
        return False
    sites = guard.sites_on(internals.own_weights(layer))
    return (
        all(isinstance(site, MatrixSite) for site in sites)
        and getattr(layer, "groups", 1) == 1
        and getattr(layer, "data_format", "channels_last") == "channels_last"
    )


def graph_of(model: keras.Model) -> keras.Model:
    """The model, or for a subclassed one, a functional model of the same layers."""
    if structure.has_graph(model):
        return model
    protection = Protection.peek(model)
    try:
        if protection is not None and protection.state.inputs:
            specs = protection.state.input_specs()
        else:
            specs = keras.KerasTensor((None, *model.get_build_config()["input_shape"][1:]))
        taken = {layer.name for layer in internals.all_layers(model)}

        def input_of(place: tuple[Any, ...], spec: keras.KerasTensor) -> keras.KerasTensor:
            key = str(place[0]) if len(place) == 1 else ""
            name = key if key.isidentifier() and key not in taken else None
            return keras.Input(spec.shape[1:], dtype=spec.dtype, name=name)

        inputs = keras.tree.pack_sequence_as(
            specs, [input_of(*each) for each in keras.tree.flatten_with_path(specs)]
        )
        return keras.Model(inputs, model.call(inputs), name=model.name)
    except Exception as error:  # A user's `call` may fail in any way on symbolic tensors.
        raise ValueError(
            f"The layers of model '{model.name}' cannot change width, since its `call` cannot be "
            "followed. Consolidate it first, and write `call` with layers and `keras.ops`."
        ) from error


def output_index(model: keras.Model, output: int | str | None) -> int:
    graph = graph_of(model)
    outputs = internals.output_structure(graph)
    names = sorted(outputs) if isinstance(outputs, dict) else structure.output_names(graph)
    index = names.index(output) if isinstance(output, str) and output in names else output
    if output is None and len(names) == 1:
        index = 0
    if not (isinstance(index, int) and 0 <= index < len(names)):
        raise ValueError(f"`output` must be one of {names}, or its number. Received: {output!r}")
    return index


def output_layer(model: keras.Model, output: int | str | None) -> keras.Layer | None:
    """The layer whose units are one of the model's outputs, or `None` if it cannot grow."""
    graph = graph_of(model)
    tensor = graph.outputs[output_index(graph, output)]
    while True:
        layer, inputs = internals.producer(tensor)
        layer, inputs = unwrapped(layer), [x for x in inputs if x.dtype != "bool"]  # No masks.
        if isinstance(layer, (*_GROWABLE, RidgeHead)):
            return layer
        if structure.has_graph(layer) and len(layer.outputs) == 1:
            tensor = layer.outputs[0]
        elif len(inputs) == 1 and (_passes_on(layer) or _has_only_scalars(layer)):
            tensor = inputs[0]
        else:
            return None


def _passes_on(layer: Any) -> bool:
    return any(name in type(layer).__name__ for name in _CHANNEL_WISE)


def _keeps_last_axis(node: Any) -> bool:
    """Whether it is a `Reshape` of the positions alone."""
    shapes = (node.input_tensors[0].shape, node.outputs[0].shape)
    return type(node.operation) is layers.Reshape and shapes[0][-1] == shapes[1][-1]


def _has_only_scalars(layer: Any) -> bool:
    weights = structure.variables_of(layer) if isinstance(layer, keras.Layer) else ()
    return all(math.prod(weight.shape) == 1 for weight in weights)


def _scales(node: Any) -> bool:
    """Whether a call acts on each number alone and keeps 0, as a product with a constant does.

    Such a call may be a layer, an operation or a `Lambda`, so it is tried on two widths.
    """
    layer, (tensor, *others) = node.operation, node.input_tensors
    is_fixed = isinstance(layer, layers.Lambda) and isinstance(internals.lambda_shape(layer), tuple)
    if is_fixed or not _has_only_scalars(layer) or any(x.dtype != "bool" for x in others):
        return False

    def run(x: np.ndarray) -> np.ndarray:
        masks = {id(each): keras.ops.ones((2,) * each.ndim, "bool") for each in others}
        arguments = {id(tensor): keras.ops.convert_to_tensor(x, tensor.dtype), **masks}
        args, kwargs = node.arguments.fill_in(arguments)
        with keras.StatelessScope():
            return keras.ops.convert_to_numpy(layer.call(*args, **kwargs)).astype(np.float32)

    x = np.random.default_rng(0).normal(size=(*[2] * (tensor.ndim - 1), tensor.shape[-1] + 2))
    x[..., -1] = 0
    try:
        wide, narrow = run(x), run(x[..., 1:-1])
        is_same = wide.shape == x.shape and np.allclose(wide[..., 1:-1], narrow, atol=1e-6)
        return is_same and not wide[..., -1].any()
    except Exception:  # A user's function may fail in any way on another width.
        return False


def follow(model: keras.Model, source: keras.Layer) -> Path:
    """Raises unless more channels can reach the next weights, or the output, and change nothing."""
    path = Path(graph_of(model))

    def step(node: Any, marks: list[Any]) -> np.ndarray | None:
        layer, tensors = unwrapped(node.operation), node.input_tensors
        if layer is source and all(each is None for each in marks):
            return np.arange(node.outputs[0].shape[-1])
        if _joins_channels(node):
            pairs = zip(_arguments(node), marks, strict=False)
            return np.hstack([np.full(x.shape[-1], -1) if m is None else m for x, m in pairs])
        is_reader = layer is not source and (isinstance(layer, TaskHeads) or is_plain_matrix(layer))
        is_passed = is_reader or _passes_on(layer) or _keeps_last_axis(node)
        if marks[0] is None or not (is_passed or _scales(node)):
            raise _refusal(source, f"goes to '{layer.name}' ({type(layer).__name__})")
        if id(layer) not in path.channels:
            (path.readers if is_reader else path.between).append(layer)
            path.channels[id(layer)] = marks[0]
        width = node.outputs[0].shape[-1] or tensors[0].shape[-1]
        return None if is_reader else np.resize(marks[0], width)  # Flattening repeats them.

    ends, calls = _trace(path.graph, source, step)
    path.outputs = [index for index, mark in enumerate(ends) if mark is not None]
    norms = (each for each in path.between if isinstance(each, layers.BatchNormalization))
    resized = set(map(id, (*path.readers, *norms)))
    for layer, mark in calls:
        if id(layer) in resized and not np.array_equal(mark, path.channels[id(layer)]):
            raise _refusal(source, f"shares '{layer.name}' with another input")
    if path.readers and any(map(_mixes_channels, (source, *path.between))):
        raise _refusal(source, "goes through a softmax")
    return path


def tables_of(model: keras.Model, lookup: keras.Layer) -> list[keras.Layer]:
    """The `Embedding` and `CategoryEncoding` layers that read a lookup's ids.

    Raises if more ids would reach anything else. Files rely on the order, which is depth first.
    """
    reached, counter = [], itertools.count()

    def step(node: Any, marks: list[Any]) -> tuple[int, ...] | None:
        layer, name = node.operation, type(node.operation).__name__
        route = (*(marks[0] or ()), next(counter))
        if layer is lookup or (marks[0] is not None and name in _MOVE_IDS):
            return route
        if isinstance(layer, layers.Embedding | layers.CategoryEncoding):
            reached.append((route, layer))
        elif name not in _TAKE_ANY_ID:
            raise ValueError(
                f"Layer '{lookup.name}' cannot take more words: its ids go to '{layer.name}' "
                f"({name}). They must go to Embedding or CategoryEncoding layers."
            )
        return None

    _, calls = _trace(graph_of(model), lookup, step)
    tables = {id(layer): layer for _, layer in sorted(reached, key=lambda each: each[0])}
    for layer, mark in calls:
        if id(layer) in tables and mark is None:
            raise _refusal(lookup, f"shares '{layer.name}' with another input")
    return list(tables.values())


def _trace(
    graph: keras.Model, source: keras.Layer, step: Step
) -> tuple[list[Any], list[tuple[Any, Any]]]:
    """Carries marks from the source through the graph, and through the graphs in it.

    Returns those on the outputs, and for every call its layer and the mark on its first tensor.
    """
    calls = []

    def walk(model: keras.Model, initial: list[Any]) -> list[Any]:
        marks = dict(zip(map(id, model.inputs), initial, strict=False))
        for node in (node for node in internals.nodes(model) if node.input_tensors):
            layer, carried = node.operation, [marks.get(id(each)) for each in _arguments(node)]
            if structure.has_graph(layer):
                marks.update(zip(map(id, node.outputs), walk(layer, carried), strict=True))
                continue
            calls.append((layer := unwrapped(layer), carried[0]))
            if layer is source or any(each is not None for each in carried):
                marks[id(node.outputs[0])] = step(node, carried)
        return [marks.get(id(each)) for each in model.outputs]

    ends = walk(graph, [])
    if not any(layer is source for layer, _ in calls):
        raise _refusal(source, "is inside a custom layer")
    return ends, calls


def _first_argument(node: Any) -> Any:
    return (*node.arguments.args, *node.arguments.kwargs.values())[0]


def _arguments(node: Any) -> list[keras.KerasTensor]:
    """A call's tensors; for a model, in the order of its inputs, which it may be given by name."""
    layer, argument = node.operation, _first_argument(node)
    if structure.has_graph(layer) and isinstance(argument, dict):
        if not isinstance(inputs := internals.input_structure(layer), dict):
            return [argument[each.name] for each in layer.inputs]
        return keras.tree.flatten({key: argument[key] for key in inputs})
    return list(node.input_tensors)


def _joins_channels(node: Any) -> bool:
    """Whether it concatenates along the last axis. A `FeatureSpace` has its own layer for that."""
    layer = node.operation
    is_concatenation = type(layer).__name__ in ("Concatenate", "TFDConcat")
    return is_concatenation and layer.axis in (-1, len(node.outputs[0].shape) - 1)


def keeps_zero(layer: Any) -> bool:
    """Whether a new channel that is 0 is still 0 behind this layer of a path."""
    if isinstance(layer, layers.Activation):
        return not float(layer.activation(keras.ops.zeros((2,)))[0])
    return "Sigmoid" not in type(layer).__name__


def _mixes_channels(layer: Any) -> bool:
    return "Softmax" in type(layer).__name__ or getattr(layer, "activation", None) in ACROSS_UNITS


def _refusal(source: keras.Layer, where: str) -> ValueError:
    return ValueError(
        f"Layer '{source.name}' cannot grow: its output {where}, which cannot take more channels "
        "and stay the same. It may go to Dense layers, convolutions, TaskHeads or the model's "
        "output, through layers such as Activation, Softmax, Dropout and pooling."
    )


def update_shapes(model: keras.Model, changed: set[int], inputs: tuple[Any, ...] = ()) -> None:
    """Brings a graph's symbolic tensors up to date with layers that have changed, given by `id`.

    `inputs` is what a model inside another is now called on.
    """
    moved: set[int] = set()
    for tensor, argument_spec in zip(model.inputs if inputs else (), inputs, strict=False):
        if (
            tensor.shape[-1] not in (None, argument_spec.shape[-1])
            and len(tensor.shape) == argument_spec.ndim
        ):
            internals.set_input_shape(tensor, (*tensor.shape[:-1], argument_spec.shape[-1]))
            moved.add(id(tensor))
    for node in internals.nodes(model):
        layer, is_moved = node.operation, any(id(each) in moved for each in node.input_tensors)
        if isinstance(layer, keras.Model):
            update_shapes(layer, changed, tuple(_arguments(node)) if is_moved else ())
        if is_moved:
            # A Sequential keeps the batch size of its first call, and is built for no other.
            is_stack = isinstance(layer, keras.Sequential) and structure.has_graph(layer)
            argument = layer.inputs[0] if is_stack else _first_argument(node)
            internals.set_built_shape(layer, argument)
            if unwrapped(layer) is not layer:
                step = keras.KerasTensor((argument.shape[0], *argument.shape[2:]))
                internals.set_built_shape(layer.layer, step)
        if is_moved or id(unwrapped(layer)) in changed or isinstance(layer, keras.Model):
            specs = layer.compute_output_spec(*node.arguments.args, **node.arguments.kwargs)
            for tensor, spec in zip(node.outputs, keras.tree.flatten(specs), strict=True):
                if tuple(tensor.shape) != tuple(spec.shape):
                    internals.set_shape(tensor, spec.shape)
                    moved.add(id(tensor))
    for inner in () if structure.has_graph(model) else internals.sublayers(model):
        update_shapes(inner, changed)
