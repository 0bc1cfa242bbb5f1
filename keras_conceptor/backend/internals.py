"""The uses of private parts of Keras, which `tests/backend/test_internals.py` checks."""

import collections
import contextlib
import copy
import functools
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


# Training.


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """The model's own record, with the loss that Keras keeps when `compile` is given none."""
    if not (model.compiled and hasattr(model, "_compile_config")):
        return {}
    arguments, kept = model._compile_config.config, model._compile_loss
    if kept is not None and arguments["loss"] is None:
        arguments.update(loss=kept._user_loss, loss_weights=kept._user_loss_weights)
    return arguments


def compiled_loss(model: keras.Model) -> keras.Loss | None:
    """What `compute_loss` calls: the sum of the losses of all outputs."""
    return getattr(model, "_compile_loss", None)


def has_built_metrics(model: keras.Model) -> bool:
    """Keras makes the variables of the compiled loss and metrics when it first needs them."""
    parts = (compiled_loss(model), getattr(model, "_compile_metrics", None))
    return all(each is None or each.built for each in parts)


def loss_arguments(loss: keras.Loss) -> dict[str, Any]:
    """What a loss passes to the function that it wraps."""
    return getattr(loss, "_fn_kwargs", {})


def forget_metrics(model: keras.Model) -> None:
    """`compile` without metrics keeps the old ones, which may not fit a new head."""
    model._compile_metrics = None


def forget_traces(model: keras.Model) -> None:
    model.train_function = model.test_function = model.predict_function = None
    if hasattr(model, "generate_function"):
        model.generate_function = None
    if hasattr(model, "_compiled_trainable_state"):
        flags = {layer: layer.trainable for layer in model._flatten_layers()}
        set_untracked(model, "_compiled_trainable_state", flags)


def forget_restored_epoch(model: keras.Model) -> None:
    """`BackupAndRestore` sets this and never clears it, which would cut later tasks short."""
    model._initial_epoch = None


def saves_after(callback: keras.callbacks.Callback, batch: int) -> bool:
    """Whether a checkpoint is about to be written. Asking counts the batch, so a copy is asked."""
    is_checkpoint = hasattr(callback, "_should_save_on_batch")
    return is_checkpoint and copy.copy(callback)._should_save_on_batch(batch)


def take_state_back(model: keras.Model) -> None:
    """On JAX a running loop holds the weights. This returns them to the variables."""
    getattr(model, "state_sync", getattr(model, "jax_state_sync", lambda: None))()


def is_lost(variable: keras.Variable) -> bool:
    """Whether a JAX loop took the variable's array and has not given one back."""
    return variable._value is None or getattr(variable._value, "is_deleted", bool)()


@contextlib.contextmanager
def showing(variables: list[keras.Variable], values: list[Tensor]) -> Iterator[None]:
    """Has variables read as these values, also in a `StatelessScope` that does not know them."""
    own = [each._value for each in variables]  # In NNX mode this is a property.
    try:
        for variable, value in zip(variables, values, strict=True):
            variable._value = value
        yield
    finally:
        for variable, value in zip(variables, own, strict=True):
            variable._value = value


def queueing_batches(
    model: keras.Model, on_pass: Callable[[collections.deque[Any]], None], own: Callable[[Any], Any]
) -> contextlib.AbstractContextManager[None]:
    """Around a `fit` on JAX: puts each batch in a queue before Keras sends it to the device.

    Keras reads only from the pass over the data that it began last. `on_pass` is given its queue.
    Each batch first goes through `own`.
    """
    name = "_maybe_symbolic_build" if hasattr(model, "_maybe_symbolic_build") else "_symbolic_build"
    build, adapters = getattr(model, name), list[Any]()

    def queued(read: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
        on_pass(queue := collections.deque[Any]())
        for batch in map(own, read(*args, **kwargs)):
            queue.append(batch)
            yield batch

    def build_and_watch(iterator: Any = None, **kwargs: Any) -> None:
        build(iterator=iterator, **kwargs)
        if iterator is not None and not adapters:  # Any later one is for validation.
            adapters.append(adapter := iterator.data_adapter)
            adapter.get_jax_iterator = functools.partial(queued, adapter.get_jax_iterator)

    return intercept(model, name, build_and_watch)


class _PathWithAlias(str):
    """Differs from every other variable's path, and also matches one more key of a state tree."""

    alias = ""
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return str(other) in (str(self), self.alias)


def refuse_arrays(variable: keras.Variable, key: str, message: str) -> None:
    """Has a scalar variable raise if `set_state_tree` is given an array under this key."""
    assign, variable._path = variable.assign, _PathWithAlias(variable.path)
    variable._path.alias = key

    def checked(value: Tensor) -> Tensor:
        if np.ndim(value):
            raise ValueError(message)
        return assign(value)

    set_untracked(variable, "assign", checked)


def abandon_loop(model: keras.Model) -> None:
    if hasattr(model, "_jax_state"):
        model._jax_state, model._jax_state_synced = None, True


# Optimizers.

#: The methods through which every optimizer decays weights, and updates them.
DECAY_METHOD, UPDATE_METHOD = "_apply_weight_decay", "_backend_update_step"


def optimizer_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The weights that the optimizer was built for."""
    return list(optimizer._trainable_variables)


def learning_rate_source(optimizer: keras.Optimizer) -> keras.Variable | Callable[..., Any]:
    return optimizer._learning_rate


@contextlib.contextmanager
def unbuilt(optimizer: keras.Optimizer) -> Iterator[None]:
    """Drops all that `build` made, and keeps the settings. The block must build it again."""
    kept = {id(optimizer._iterations), id(optimizer._learning_rate)}
    for name, value in list(vars(optimizer).items()):
        if isinstance(value, list) and name != "_variables" and not name.startswith("_self_"):
            if any(isinstance(each, keras.Variable) for each in value):
                set_untracked(optimizer, name, [])
    dropped = [each for each in optimizer._variables if id(each) not in kept]
    for variable in dropped:
        optimizer._untrack_variable(variable)
    start, optimizer._trainable_variables_indices = len(optimizer._variables), {}
    optimizer.built = False
    yield
    remaining = set(map(id, vars(optimizer).values()))
    from_constructor = [each for each in dropped if id(each) in remaining]
    for variable in reversed(from_constructor):
        optimizer._variables.insert(start, variable)
    optimizer._tracker.stored_ids["variables"] |= set(map(id, from_constructor))


def exclude_successors(optimizer: keras.Optimizer, weights: list[keras.Variable]) -> None:
    """A weight that has replaced one that was excluded from weight decay is excluded too."""
    excluded = getattr(optimizer, "_exclude_from_weight_decay", ())
    paths = {x.path for x in optimizer._trainable_variables if optimizer._var_key(x) in excluded}
    keys = {optimizer._var_key(x) for x in weights if x.path in paths}
    set_untracked(optimizer, "_exclude_from_weight_decay", {*excluded, *keys})


def optimizer_map(optimizer: keras.Optimizer) -> Any:
    """What tells a `MultiOptimizer` the optimizer of each weight."""
    return optimizer._optimizer_map


def count_of(optimizer: keras.Optimizer) -> keras.Variable:
    """The number of batches so far, which under gradient accumulation is not `iterations`."""
    return optimizer._iterations


def copy_optimizer(optimizer: keras.Optimizer, pairs: list[tuple[Any, Any]]) -> keras.Optimizer:
    """By attributes, since a config leaves settings out, and a user's schedule may have none."""
    cls: Any = type(optimizer)
    rate, fresh = optimizer._learning_rate, cls.__new__(cls)
    is_number = isinstance(rate, keras.Variable)
    keras.Optimizer.__init__(fresh, learning_rate=float(rate.numpy()) if is_number else rate)
    state = {name for name in vars(fresh) if name.startswith("_")} | {"built"}
    for name, value in vars(optimizer).items():
        if isinstance(value, keras.Variable) and name not in state:
            setattr(fresh, name, keras.Variable(value.numpy(), trainable=False, name=value.name))
        elif name not in state and not name.startswith("_self_"):
            is_state = any(isinstance(each, keras.Variable) for each in keras.tree.flatten(value))
            plain = dict(value) if isinstance(value, dict) else value
            set_untracked(fresh, name, [] if is_state else plain)
    excluded = getattr(optimizer, "_exclude_from_weight_decay", ())
    keys = {fresh._var_key(new) for old, new in pairs if optimizer._var_key(old) in excluded}
    set_untracked(fresh, "_exclude_from_weight_decay", keys)
    return fresh


@contextlib.contextmanager
def on_trial(optimizer: keras.Optimizer) -> Iterator[None]:
    """Undoes whatever the block does to the optimizer's attributes."""
    attributes, variables = dict(vars(optimizer)), list(optimizer._variables)
    try:
        yield
    finally:
        vars(optimizer).update(attributes)
        del optimizer._variables[:]
        optimizer._variables.extend(variables)
        optimizer._tracker.stored_ids["variables"] = set(map(id, variables))
