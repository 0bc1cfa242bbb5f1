"""The private parts of Keras behind layers, graphs and data.

`tests/backend/test_internals.py` checks them, and those of training and of optimizers.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras.src import ops as inner_ops
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.backend.common.tensor_attributes import get_tensor_attr, set_tensor_attr
from keras.src.export.export_utils import get_input_signature
from keras.src.models.functional import Functional, functional_like_constructor
from keras.src.saving.serialization_lib import ObjectSharingScope
from keras.src.trainers.data_adapters import data_adapter_utils, get_data_adapter
from keras.src.utils import file_utils as file_utils
from keras.src.utils import io_utils

from keras_conceptor.backend.interception import Hook, intercept

Tensor = Any

FunctionalModel = Functional
data_adapter = get_data_adapter
weights_of_classes = data_adapter_utils.class_weight_to_sample_weights
input_signature = get_input_signature
print_message = io_utils.print_msg
is_stateless = in_stateless_scope
mask_of, set_mask = get_keras_mask, set_keras_mask
#: Whether a JAX loop stacks the batches of one execution into one.
STACKS_BATCHES = hasattr(data_adapter_utils, "PartialBatchList")
unpickle_model = keras.Model._unpickle_model
sharing_objects = ObjectSharingScope
takes_inputs_and_outputs = functional_like_constructor


# Attributes.


def set_untracked(owner: object, name: str, value: object) -> None:
    """Sets an attribute that neither Keras nor TensorFlow will wrap or count as state."""
    vars(owner)[name] = value


def inherit_auto_config(method: Callable[..., Any], overridden: Callable[..., Any]) -> None:
    """Keras derives a config from the constructor's arguments only for a `get_config` so marked."""
    vars(method)["_is_default"] = getattr(overridden, "_is_default", False)


# Graphs.


def producer(tensor: keras.KerasTensor) -> tuple[Any, list[keras.KerasTensor]]:
    """The layer or operation that made a symbolic tensor, and the tensors it was given."""
    history = getattr(tensor, "_keras_history", None)
    if history is None:
        return None, []
    node = history.operation._inbound_nodes[history.node_index]
    return history.operation, list(node.input_tensors)


def _graph(model: Any) -> Any:
    return getattr(model, "_functional", model)


def nodes(model: Any) -> list[Any]:
    """The calls in a model's graph, inputs first; none if the model has no graph.

    A node has `operation`, `input_tensors`, `outputs` and `arguments`.
    """
    by_depth = getattr(_graph(model), "_nodes_by_depth", {})
    return [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]]


def input_structure(model: keras.Model) -> Any:
    return _graph(model)._inputs_struct


def output_structure(model: keras.Model) -> Any:
    return _graph(model)._outputs_struct


def set_shape(tensor: keras.KerasTensor, shape: tuple[int | None, ...]) -> None:
    tensor._shape = tuple(shape)


def set_input_shape(tensor: keras.KerasTensor, shape: tuple[int | None, ...]) -> None:
    """Of a model's input, in its config too."""
    set_shape(tensor, shape)
    set_untracked(producer(tensor)[0], "_batch_shape", tuple(shape))


def set_built_shape(layer: Any, tensors: Any) -> None:
    """Has a file say that a layer with one argument is to be built for these tensors."""
    if len(known := getattr(layer, "_build_shapes_dict", None) or ()) == 1:
        shapes = keras.tree.map_structure(lambda each: tuple(each.shape), tensors)
        set_untracked(layer, "_build_shapes_dict", dict.fromkeys(known, shapes))


# Vocabularies.


def lookup_of(layer: keras.Layer) -> Any:
    """The table of a `TextVectorization`, or a lookup layer itself."""
    return getattr(layer, "_lookup_layer", layer)


def split_text(layer: keras.layers.TextVectorization, texts: Any) -> Tensor:
    return layer._preprocess(texts)


def resize_vocabulary(
    layer: keras.Layer, words: list[Any], idf: Any, max_tokens: int | None
) -> None:
    """Keras refuses another size once a layer has been called."""
    lookup = lookup_of(layer)
    lookup._frozen_vocab_size, lookup.max_tokens = None, max_tokens
    lookup.set_vocabulary(words, idf_weights=idf)
    lookup._frozen_vocab_size = len(words)
    if lookup.input_vocabulary is not None:
        set_untracked(lookup, "input_vocabulary", words)
        set_untracked(lookup, "input_idf_weights", None if idf is None else list(map(float, idf)))


# Layers and their weights.


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The layer and everything nested in it, each once, parents before their children."""
    by_id, pending = {}, [layer]
    while pending:
        if id(each := pending.pop()) not in by_id:
            by_id[id(each)] = each
            pending += reversed(sublayers(each))
    return list(by_id.values())


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    if isinstance(layer, keras.Sequential):
        return list(layer.layers)
    in_graph = layer.layers if isinstance(layer, Functional) else ()
    return list({id(each): each for each in (*in_graph, *layer._layers)}.values())


def named_sublayers(layer: keras.Layer) -> dict[str, keras.Layer]:
    """Those that are attributes."""
    attributes = {**vars(layer), **vars(layer).get("_modules", {})}
    return {
        k: v for k, v in attributes.items() if isinstance(v, keras.Layer) and k != "_functional"
    }


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def parameters(layer: keras.Layer) -> list[keras.Variable]:
    """The layer's own weights that train whenever the layer does."""
    return list(layer._trainable_variables)


def stored_weight(layer: keras.Layer, name: str) -> keras.Variable:
    """The variable behind `layer.kernel` or `layer.embeddings`, to which those add LoRA's part."""
    private = getattr(layer, f"_{name}", None)
    return getattr(layer, name) if private is None else private


def disable_lora(layer: keras.Layer) -> None:
    """Undoes `enable_lora`, for which Keras has no call. The adapters are dropped, not folded."""
    for weight in own_weights(layer):
        if weight.name.startswith("lora_"):
            delattr(layer, weight.name)
    layer.lora_enabled, layer.lora_rank, layer.lora_alpha = False, None, None


def list_adapters(model: keras.Layer) -> None:
    """Tells each KerasHub backbone where its LoRA is. A copy or a loaded one does not know."""
    for backbone in (each for each in all_layers(model) if hasattr(each, "save_lora_weights")):
        layers = [each for each in backbone._flatten_layers(include_self=False) if each.weights]
        places = [i for i, each in enumerate(layers) if getattr(each, "lora_enabled", False)]
        if places:
            set_untracked(backbone, "_lora_enabled_layers", places)
            set_untracked(backbone, "_lora_rank", layers[places[0]].lora_rank)
        else:
            vars(backbone).pop("_lora_enabled_layers", None)


def _adapted(model: keras.Layer) -> list[keras.layers.Normalization]:
    norms = (each for each in all_layers(model) if isinstance(each, keras.layers.Normalization))
    return [layer for layer in norms if own_weights(layer)]


def refresh_normalizations(model: keras.Layer) -> list[bytes]:
    """Has each `Normalization` cache its weights anew, if they differ from what it has cached.

    Returns the cached values, which a traced function holds as constants.
    """

    def as_bytes(*tensors: Tensor) -> bytes:
        return b"".join(np.asarray(keras.ops.convert_to_numpy(x)).tobytes() for x in tensors)

    cached = []
    for layer in _adapted(model):
        cached.append(as_bytes(*_statistics(layer).values()))
        if cached[-1] != as_bytes(layer.mean, layer.variance):
            layer.finalize_state()
    return cached


@contextlib.contextmanager
def uncached_normalizations(model: keras.Layer) -> Iterator[None]:
    """Within a `StatelessScope`, has each `Normalization` use the scope's values of its weights."""
    with contextlib.ExitStack() as stack:
        for layer in _adapted(model):
            for name, value in _statistics(layer).items():
                stack.enter_context(intercept(layer, name, value))
        yield


def _statistics(layer: keras.layers.Normalization) -> dict[str, Tensor]:
    weights = {"mean": layer.adapt_mean, "variance": layer.adapt_variance}
    shape, dtype = layer._broadcast_shape, layer.compute_dtype
    return {k: keras.ops.cast(keras.ops.reshape(w.value, shape), dtype) for k, w in weights.items()}


def lambda_shape(layer: keras.layers.Lambda) -> Any:
    return layer._output_shape


def seed_states(layer: keras.Layer) -> list[keras.Variable]:
    """The state of every random layer, which Keras leaves out of its files."""
    return [seeds.state for inner in all_layers(layer) for seeds in inner._seed_generators]


def logits_of(output: Tensor) -> Tensor | None:
    """What a softmax or sigmoid was given, if one has just made this tensor."""
    return get_tensor_attr(output, "_keras_logits")


@contextlib.contextmanager
def noting_logits() -> Iterator[None]:
    """Makes `logits_of` work on JAX's tracers too, which refuse the attribute that Keras sets."""

    def noting(squash: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def call(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            set_tensor_attr(output := squash(x, *args, **kwargs), "_keras_logits", x)
            return output

        return call

    with contextlib.ExitStack() as stack:
        for name in ("softmax", "sigmoid") if keras.backend.backend() == "jax" else ():
            stack.enter_context(intercept(inner_ops, name, noting(getattr(inner_ops, name))))
        yield


def keeping_losses(layer: keras.Layer) -> contextlib.AbstractContextManager[None]:
    """Within it, a call of the layer does not drop what the last call gave to `add_loss`."""
    return intercept(layer, "_clear_losses", lambda: None)


def without_remat(layer: keras.Layer) -> contextlib.AbstractContextManager[None]:
    return intercept(layer, "_remat_mode", None)


def replace_weight(layer: keras.Layer, old: keras.Variable, new: keras.Variable) -> None:
    """Puts a variable of another shape in the place, and under the path, of an old one."""
    new._path, new.trainable = old.path, old.trainable
    new.regularizer, new.constraint = old.regularizer, old.constraint
    for name, (_, store) in layer._tracker.config.items():
        for index in [index for index, each in enumerate(store) if each is old]:
            store[index] = new
            layer._tracker.stored_ids[name] ^= {id(old), id(new)}
    layer._post_untrack_variable(old)
    layer._post_track_variable(new)
    for name in [name for name, value in vars(layer).items() if value is old]:
        setattr(layer, name, new)


@contextlib.contextmanager
def replacing_sublayer(parent: keras.Layer, old: keras.Layer) -> Iterator[None]:
    """Drops a layer from a built one, and lets the block add another."""
    parent._tracker.unlock()
    parent._tracker.untrack(old)
    yield
    parent._lock_state()


def new_instance(like: keras.Layer, *graph: Any) -> tuple[keras.Layer, dict[str, Any]]:
    """An empty layer of the same class, and the attributes that the class's own code has set.

    `graph` is what the constructor of a Sequential or functional model takes.
    """
    bases = (keras.Sequential, Functional, keras.Model, keras.Layer)
    cls: Any = type(like)
    empty = cls.__new__(cls)
    next(each for each in bases if isinstance(like, each)).__init__(empty, *graph, name=like.name)
    if not graph:
        empty.dtype_policy = like.dtype_policy
    compiled = ("optimizer", "stop_training", "stop_evaluating", "stop_predicting", "history")
    theirs = ("_self_", "_jax_state", "_compile", "_torch_params", "_protection", *compiled)
    attributes = {**vars(like), **vars(like).get("_modules", {})}
    own = {k: v for k, v in attributes.items() if k not in vars(empty) and not k.startswith(theirs)}
    own = {k: v for k, v in own.items() if not isinstance(v, Hook)}
    empty._build_shapes_dict = like._build_shapes_dict
    return empty, own


class FixedSeed(keras.random.SeedGenerator):
    """Hands `keras.random` a pair of integers held in a tensor, which it takes no other way."""

    def __init__(self, pair: Tensor) -> None:
        self.pair = keras.ops.cast(pair, "uint32" if keras.backend.backend() == "jax" else "int32")

    def next(self, ordered: bool = True) -> Tensor:
        return self.pair


def noise(draw: Callable[..., Tensor], shape: tuple, pair: Tensor, **options: Any) -> Tensor:
    """`draw(shape)` of `keras.random`. XLA takes seconds longer to compile it on several axes."""
    flat = draw((math.prod(shape),), seed=FixedSeed(pair), **options)
    return keras.ops.reshape(flat, shape)
