"""From a stock model to a protected one."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras

from keras_conceptor import _checks, adapters
from keras_conceptor.adapters.blocks import Block
from keras_conceptor.adapters.recurrent import Gates
from keras_conceptor.adapters.transposed import Transposed
from keras_conceptor.backend import internals
from keras_conceptor.copying import graphs
from keras_conceptor.copying.layers import CannotCopy
from keras_conceptor.layers import ConceptorMemory, TaskHeads, ridge
from keras_conceptor.layers.base import TaskLayer
from keras_conceptor.methods import Method, TwoSidedRegularizer
from keras_conceptor.observation import stable as stable_layers
from keras_conceptor.protection import class_names as naming
from keras_conceptor.protection import structure
from keras_conceptor.protection.coverage import Coverage
from keras_conceptor.protection.protection import Protection
from keras_conceptor.training import attaching
from keras_conceptor.training.model import ConceptorModel, ConceptorSequential

_REGULARIZERS = tuple(
    f"{x}_regularizer" for x in ("kernel", "depthwise", "pointwise", "embeddings")
)


def protect(
    model: keras.Model,
    regularizer: Method | None = None,
    trained: bool = True,
    *,
    aperture: float = 4.0,
    budget_mb: float | None = None,
    total_mb: float | None = None,
    in_place: bool = False,
    class_names: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
    stable: str | Sequence[str] | None = None,
) -> keras.Model:
    """A protected copy of any Keras model, with its weights and predictions. Compile it yourself.

    Every weight that is trainable learns under the penalty, but for batch normalization, which
    freezes when the first task is consolidated. `summary(model)` says what happens to each layer.
    The model's own regularizers and constraints are kept, and act on the increments.

    ```python
    model = protect(keras.saving.load_model("trained.keras"))
    model.compile("adam", "sparse_categorical_crossentropy")
    model.consolidate(old_x)
    model.fit(new_x, new_y)
    ```

    Args:
        model: Sequential, functional or subclassed.
        regularizer: The method; `TwoSidedRegularizer()` by default.
        trained: Whether the weights hold something to keep. If so, `fit` raises until
            `consolidate` has been called. If not, `fit` trains task 0 from these weights.
        aperture: As for `ConceptorMemory`.
        budget_mb: As for `ConceptorMemory`. If given, it takes the place of `total_mb`.
        total_mb: The most that all statistics together may take, in MiB. By default it is the
            size of the weights, and at least 12.
        in_place: Protects and returns the model itself, with its class, methods and `compile`.
        class_names: The names of the classes in order, or a dict of those by output. They are
            saved with the model, and labels may then be names.
        stable: The names of inner layers whose outputs others depend on, as an index does on a
            tower's vectors. They are held and reviewed as the model's outputs are.
    """
    method = TwoSidedRegularizer() if regularizer is None else regularizer
    if not isinstance(method, Method):
        raise ValueError(
            "`regularizer` must be a TwoSidedRegularizer, ConceptorRegularizer or "
            f"ConceptorAidedBackprop. Received: regularizer={regularizer!r}"
        )
    budgets = (
        _checks.optional_size("budget_mb", budget_mb),
        _checks.optional_size("total_mb", total_mb),
    )
    coverage = Coverage(method, _checks.number("aperture", aperture, positive=True), *budgets)
    _require_stock(model, trained)
    names = {} if class_names is None else naming.of_argument(model, class_names)
    if (names or stable) and structure.layers_of(model, TaskHeads):
        raise ValueError(
            "This model has a head per task, so it takes no `class_names` or `stable`."
        )
    held = stable_layers.of_argument(model, stable)
    result = model if in_place else _copy(model, coverage)
    try:
        coverage.extend(result)
    except BaseException:
        for site in structure.sites_of(result):
            site.unbind()
        raise
    protection = attaching.attach(result)
    protection.coverage = coverage
    protection.set_progress(pretrained=trained)
    protection.commit(class_names=names, stable=held)
    if names:
        vars(result).pop("class_names", None)  # A stripped model has them as its own.
    return result


def _require_stock(model: Any, trained: bool) -> None:
    if not isinstance(model, keras.Model):
        raise ValueError(f"`protect` takes a Keras model. Received: {model!r}")
    if structure.sites_of(model) or structure.layers_of(model, ConceptorMemory):
        raise ValueError(
            f"Model '{model.name}' already holds protected layers. Use it as it is, or `strip` it "
            "first, which discards what it remembers."
        )
    if ridge.final_heads(model):
        raise ValueError(
            f"Model '{model.name}' ends in a RidgeHead, which forgets nothing and needs no "
            "`protect`. Teach it with `keras_conceptor.consolidate(model, x, y)`."
        )
    weights = structure.variables_of(model)
    if not weights and trained:
        raise ValueError(
            f"Model '{model.name}' is not built, so it has no weights to keep. Load or train it "
            "first, or give `trained=False`."
        )
    if weights and not any(weight.trainable for weight in weights):
        raise ValueError(
            f"Model '{model.name}' has no trainable weights to protect. If its layers are frozen, "
            "set `trainable = True`."
        )


def _copy(model: keras.Model, coverage: Coverage) -> keras.Model:
    """In the graph of the copy, a `ConceptorMemory` closes each block that one can close."""
    block_ends = _block_ends(model, coverage.method)
    closed = {id(layer) for layer in block_ends.values()}
    names = {layer.name for layer in internals.all_layers(model)}
    outputs = (
        {id(internals.producer(x)[0]) for x in model.outputs} if structure.has_graph(model) else ()
    )

    def replace(old: keras.Layer, new: keras.Layer) -> list[keras.Layer]:
        if id(old) not in block_ends:
            return [new]
        name = f"{block_ends[id(old)].name}_memory"
        while name in names:
            name += "_"
        # Losses and labels may be keyed by an output layer's name, so the output must keep it.
        output_name = old.name if id(old) in outputs else None
        return [new, ConceptorMemory(coverage.aperture, coverage.budget_mb, output_name, name=name)]

    def class_of(graph: keras.Model) -> type:
        ours = {keras.Sequential: ConceptorSequential, internals.FunctionalModel: ConceptorModel}
        return ours.get(type(graph), type(graph)) if graph is model else type(graph)

    def changes(layer: keras.Layer) -> dict[str, Any]:
        return _with_method(layer, coverage.method) if id(layer) in closed else {}

    try:
        copy = (copier := graphs.Copier(changes, replace, class_of, insists=False))(model)
    except CannotCopy as reason:
        raise ValueError(
            f"Keras cannot copy model '{model.name}' ({reason}). Protect the model itself, with "
            "`protect(model, in_place=True)`."
        ) from reason
    if graphs.is_open_graph(copy) and not isinstance(copy, keras.Sequential):
        copy.output_names = structure.output_names(copy)
    for heads in structure.layers_of(model, TaskLayer):
        copier.pairs[id(heads)][1].set_state(heads.get_state())
    Protection.start(copy)
    return copy


def _block_ends(model: keras.Model, method: Method) -> dict[int, keras.Layer]:
    """Each layer that gets a memory in the graph, by the `id` of the layer after which that goes.

    Files of weights name layers by their order, so which ones do is a part of the format. The
    model holds the memories of the others.
    """
    counts, chains, ends = structure.call_counts(model), structure.followers(model), {}

    def visit(graph: keras.Model) -> None:
        for layer in graph.layers:
            if graphs.is_open_graph(layer):
                visit(layer)
            elif counts[id(layer)] == 1 and (linear := _last_map(layer)) is not None:
                tail = Block(linear, chains.get(id(layer), []), method.excluded_activations).tail
                ends[id([layer, *tail][-1])] = layer

    if graphs.is_open_graph(model):
        visit(model)
    return ends


def _last_map(layer: keras.Layer) -> adapters.LinearMap | None:
    if not layer.trainable_weights or hasattr(layer, "conceptor_weights"):
        return None
    try:
        maps = adapters.maps_of(layer)
    except adapters.UnsupportedLayer:
        return None
    is_later_kind = isinstance(maps[0], Gates | Transposed) or hasattr(layer, "tie_weights")
    takes_method = any(name in layer.get_config() for name in _REGULARIZERS)
    return (
        maps[-1] if takes_method and not (is_later_kind or any(x.adapter for x in maps)) else None
    )


def _with_method(layer: keras.Layer, method: Method) -> dict[str, Any]:
    config, changes = layer.get_config(), {}
    for argument in (each for each in _REGULARIZERS if each in config):
        own = getattr(layer, argument, None) or keras.regularizers.get(config[argument])
        if not isinstance(own, Method):
            extra = {} if own is None else {"increment_regularizer": own}
            own = type(method).from_config({**method.get_config(), **extra})
        changes[argument] = own
    return changes
