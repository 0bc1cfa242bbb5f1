"""From a stock model to a protected one."""

import warnings
from typing import Any

import keras

from keras_conceptor import _keras, maps
from keras_conceptor.layers import ConceptorMemory
from keras_conceptor.layers.memory import DEFAULT_BUDGET_MB
from keras_conceptor.layers.state import Progress, TaskLayer
from keras_conceptor.maps.blocks import Block
from keras_conceptor.methods import Method, TwoSidedRegularizer
from keras_conceptor.surgery import rewrite
from keras_conceptor.training import structure, tasks

#: The arguments under which layers take a regularizer for their kernels.
KERNEL_ARGUMENTS = tuple(
    f"{weight}_regularizer" for weight in ("kernel", "depthwise", "pointwise", "embeddings")
)


def protect(
    model: keras.Model,
    regularizer: Method | None = None,
    trained: bool = True,
    *,
    aperture: float = 4.0,
    budget_mb: float = DEFAULT_BUDGET_MB,
) -> keras.Model:
    """A protected copy of a stock model, with its weights and predictions. Compile it yourself.

    Every supported layer that is trainable gets the regularizer and a memory; the output layer
    so becomes one protected head for all tasks. All other weights freeze when the first task is
    consolidated. `summary(model)` lists both. The model's own regularizers and constraints are
    kept, and act on the increments.

    ```python
    model = protect(keras.saving.load_model("trained.keras"))
    model.compile("adam", "sparse_categorical_crossentropy")
    model.consolidate(old_x)
    model.fit(new_x, new_y)
    ```

    Args:
        model: A built Sequential or functional model, which may hold other models.
        regularizer: The method; `TwoSidedRegularizer()` by default.
        trained: Whether the weights hold something to keep. If so, `fit` raises until
            `consolidate` has been called. If not, `fit` trains task 0 from these weights.
        aperture, budget_mb: As for `ConceptorMemory`.
    """
    rewrite.require_graph(model, "protect")
    method = TwoSidedRegularizer() if regularizer is None else regularizer
    if not isinstance(method, Method):
        raise ValueError(
            "`regularizer` must be a TwoSidedRegularizer, ConceptorRegularizer or "
            f"ConceptorAidedBackprop. Received: regularizer={regularizer!r}"
        )
    if found := structure.layers_of(model, TaskLayer):
        raise ValueError(
            f"Model '{model.name}' already holds the layer '{found[0].name}'. Use it as it is, "
            "or `strip` it first, which discards what it remembers."
        )
    block_ends = _block_ends(model, method)
    if not block_ends:
        raise ValueError(
            f"Model '{model.name}' has no trainable Dense, convolution, Embedding, EinsumDense or "
            "attention layer to protect. If its layers are frozen, set `trainable = True`."
        )
    protected = {id(layer) for layer in block_ends.values()}
    names = {layer.name for layer in _keras.all_layers(model)}
    outputs = {id(_keras.producer(tensor)[0]) for tensor in model.outputs}
    copies = []

    def replace(layer: keras.Layer) -> list[keras.Layer]:
        changes = _with_method(layer, method) if id(layer) in protected else {}
        copies.append((layer, rewrite.clone_layer(layer, **changes)))
        if id(layer) not in block_ends:
            return [copies[-1][1]]
        name = f"{block_ends[id(layer)].name}_memory"
        while name in names:
            name += "_"
        # Losses and labels may be keyed by an output layer's name, so the output must keep it.
        output_name = layer.name if id(layer) in outputs else None
        memory = ConceptorMemory(aperture, budget_mb, name=name, output_name=output_name)
        return [copies[-1][1], memory]

    result = rewrite.rewrite(model, replace, continual=True)
    for old, new in copies:
        rewrite.copy_weights(old, new)
    tasks.set_progress(result, Progress(pretrained=trained))
    return result


def _block_ends(model: keras.Model, method: Method) -> dict[int, keras.Layer]:
    """Each layer to protect, by the `id` of the layer after which its memory goes."""
    counts, ends = structure.call_counts(model), {}

    def visit(graph: keras.Model) -> None:
        readers = structure.readers(graph)
        for layer in graph.layers:
            if rewrite.has_graph(layer):
                visit(layer)
            elif maps.adapted_class(layer) and layer.trainable_weights:
                if (linear := _last_map(layer, counts[id(layer)])) is None:
                    continue
                chain = [layer]
                while len(after := readers[id(chain[-1])]) == 1 and counts[id(after[0])] == 1:
                    chain.append(after[0])
                tail = Block(linear, chain[1:], method.excluded_activations).tail
                ends[id([layer, *tail][-1])] = layer

    visit(model)
    return ends


def _last_map(layer: keras.Layer, calls: int) -> maps.LinearMap | None:
    try:
        if calls > 1:
            raise maps.UnsupportedLayer("it is called more than once")
        return maps.maps_of(layer)[-1]
    except maps.UnsupportedLayer as reason:
        warnings.warn(
            f"Layer '{layer.name}' cannot be protected: {reason}. It will be frozen instead.",
            stacklevel=5,
        )
        return None


def _with_method(layer: keras.Layer, method: Method) -> dict[str, Any]:
    config, changes = layer.get_config(), {}
    for argument in KERNEL_ARGUMENTS:
        if argument in config:
            settings = method.get_config()
            own = getattr(layer, argument, None) or config[argument]
            if own is not None:
                settings["increment_regularizer"] = own
            changes[argument] = type(method).from_config(settings)
    return changes
