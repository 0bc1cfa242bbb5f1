"""A model's outputs under weights of our choosing."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import keras
import numpy as np
from keras import ops

from keras_conceptor import backend
from keras_conceptor.adapters import wrappers
from keras_conceptor.backend import internals
from keras_conceptor.backend.interception import all_of, intercept
from keras_conceptor.backend.internals import Tensor
from keras_conceptor.observation import batches, language, losses, sizes, stable
from keras_conceptor.protection import structure
from keras_conceptor.protection.protection import Protection
from keras_conceptor.state.output_loss import OutputLoss

# Batches are as large as leaves this many numbers in flight, up to the limit.
_FLOATS_PER_BATCH, _MAX_BATCH = 2**22, 1024

T = TypeVar("T")
Values = Mapping[int, np.ndarray]


def batch_size(model: keras.Model) -> int:
    if not structure.has_graph(model):
        return 128
    graphs = structure.layers_of(model, keras.Model)
    tensors = (t for graph in graphs for node in internals.nodes(graph) for t in node.outputs)
    floats = sum(math.prod(size or 128 for size in tensor.shape[1:]) for tensor in tensors)
    fitting = 2 ** int(np.log2(max(_FLOATS_PER_BATCH / floats, 1)))
    return model.inputs[0].shape[0] or int(np.clip(fitting, 8, _MAX_BATCH))


def first_rows(model: keras.Model, batch: batches.Batch, wanted: int) -> batches.Batch:
    """That many examples, or fewer if their outputs would be too large to hold."""
    return batch[: sizes.rows_at_once(model, batch.x, wanted)]


def traced_once(protection: Protection, name: str, key: Any, make: Callable[[], T]) -> T:
    """Keeps a compiled function for as long as the model has the same variables."""
    weights = structure.variables_of(protection.model)
    key, known = (key, list(map(id, weights))), protection.caches.functions
    if name not in known or known[name][0] != key:
        known[name] = (key, make(), weights)
    return known[name][1]


def filled_up(x: Any, size: int) -> Any:
    """A short batch is filled up with repeats, so that few shapes are ever traced."""
    return batches.each(lambda a: a if len(a) == size else a[np.arange(size) % len(a)], x)


def values_of(weights: list[keras.Variable], changes: Values | None = None) -> list[Tensor]:
    changes = changes or {}
    return [changes[id(w)] if id(w) in changes else backend.local_value(w) for w in weights]


@dataclasses.dataclass
class Answers:
    """A model's outputs, in their structure, and for each the logits if it is probabilities.

    Attributes:
        masks: For each output, which positions are not padding; `None` if all count.
        states: What `carried_variables` hold after each batch.
        held: By name, the outputs of the stable layers.
    """

    outputs: Any
    logits: list[np.ndarray | None]
    masks: list[np.ndarray | None]
    states: Sequence[np.ndarray] = ()
    held: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def mask(self) -> np.ndarray | None:
        """That of the output, if it is a single sequence and has one."""
        is_sequence = [np.ndim(each) for each in keras.tree.flatten(self.outputs)] == [3]
        return self.masks[0] if is_sequence else None

    def scores(self, index: int, loss: OutputLoss) -> np.ndarray:
        """As `curvature.scores`, in NumPy."""
        values, logits = keras.tree.flatten(self.outputs)[index], self.logits[index]
        values = (logits if loss.squashed and logits is not None else values).astype(np.float32)
        if loss.squashed and logits is None:
            rest = np.log(np.maximum(1 - values, 1e-30)) if loss.family != "softmax" else 0.0
            values = np.log(np.maximum(values, 1e-30)) - rest
        return values[:, None] if values.ndim == 1 else np.moveaxis(values, loss.axis, -1)

    def unpadded(self, index: int, loss: OutputLoss, batch: batches.Batch) -> np.ndarray:
        """The `scores` of that batch; a language model's at its real positions, as one list."""
        scores = self.scores(index, loss)
        if not loss.of_words:
            return scores
        real = np.ones(scores.shape[:2], bool) if self.mask is None else self.mask.astype(bool)
        for weights in batches.arrays(batch.weights):
            real &= weights.reshape(len(real), -1) > 0
        for y in batches.arrays(batch.y) if loss.ignored is not None else ():
            real &= y.reshape(real.shape) != loss.ignored
        return scores[real]

    def read_losses(
        self,
        model: keras.Model,
        earlier: Sequence[OutputLoss] = (),
        spreads: Sequence[float | None] = (),
    ) -> list[OutputLoss]:
        """Real numbers keep the spread that they had `earlier`, unless `spreads` gives one."""
        spreads = spreads or [x.spread if x.family == "other" else None for x in earlier]
        squashed = [each is not None for each in self.logits]
        spreads = spreads or [None] * len(squashed)
        by_output = losses.read(model, self.outputs, squashed, spreads, earlier)
        shapes = [each.shape[1:] for each in batches.arrays(self.outputs)]
        if language.predicts_words(model, shapes) and by_output[0].family == "softmax":
            by_output[0] = dataclasses.replace(by_output[0], of_words=by_output[0].axis == -1)
        return by_output


def answers(
    protection: Protection,
    x: Any,
    changes: Values | None = None,
    size: int | None = None,
    heads: Sequence[np.ndarray] = (),
) -> Answers:
    """The selected task's outputs.

    Args:
        changes: Other values for weights, by `id`.
        heads: For each `TaskHeads`, a matrix to take the place of the selected one.
    """

    def head(matrix: np.ndarray) -> Callable[..., Tensor]:
        return lambda x, **_: ops.add(ops.matmul(ops.cast(x, "float32"), matrix[:-1]), matrix[-1])

    def run(x: Any) -> Any:
        pairs = zip(protection.heads, heads, strict=False)
        stand_ins = [intercept(layer, "call", head(matrix)) for layer, matrix in pairs]
        with all_of(stand_ins), stable.noting(protection) as held:
            outputs = protection.model(x, training=False)
        flat = keras.tree.flatten(outputs)
        logits, masks = (list(map(x, flat)) for x in (internals.logits_of, internals.mask_of))
        return outputs, logits, masks, [x.value for x in carried_variables(protection.model)], held

    # A head is a constant of the trace. The old one and the new one each keep their own.
    name = f"answers {bool(heads)} {bool(heads) and changes is not None}"
    key = [matrix.tobytes() for matrix in heads]
    return Answers(*evaluate(protection, name, key, run, x, changes, size).arrays)


class Results:
    """Those of `count` rows, in parts that stay on the device until `arrays` is read."""

    def __init__(self, parts: list[Any], count: int) -> None:
        self._parts, self._count = parts, count

    @functools.cached_property
    def arrays(self) -> Any:
        parts, self._parts = backend.to_host(self._parts), []
        return batches.each(
            lambda *each: np.concatenate(list(map(np.atleast_1d, each)))[: self._count], *parts
        )


def evaluate(
    protection: Protection,
    name: str,
    key: Any,
    run: Callable[[Any], Any],
    x: Any,
    changes: Values | None = None,
    size: int | None = None,
) -> Results:
    """Applies `run`, which calls the model, batch by batch. No variable is written."""
    model = protection.model
    weights, metrics = state_of(model), model.metrics

    def stateless(values: list[Tensor], x: Any) -> Any:
        scope = keras.StatelessScope(list(zip(weights, values, strict=True)))
        uncached = internals.uncached_normalizations(model)
        with scope, uncached, managed(protection), wrappers.in_view(model), uncounted(metrics):
            return run(x)

    function = traced_once(protection, name, key, lambda: backend.compiled(stateless))
    size, count = size or batch_size(model), len(batches.arrays(x)[0])
    size = size if structure.has_graph(model) and model.inputs[0].shape[0] else min(size, 256)
    size = sizes.rows_at_once(model, x, size)
    values, parts = values_of(weights, changes), []
    for start in range(0, count, size):
        rows = batches.each(lambda a, start=start: a[start : start + size], x)
        parts.append(function(values, filled_up(rows, size)))
    return Results(parts, count)


def state_of(model: keras.Model) -> list[keras.Variable]:
    """All that a call of the model reads."""
    return [*structure.variables_of(model), *internals.seed_states(model)]


def carried_variables(model: keras.Model) -> list[keras.Variable]:
    """The states that recurrent layers carry from one batch to the next."""
    layers = structure.layers_of(model, keras.layers.RNN)
    return keras.tree.flatten([each.states for each in layers if each.stateful])


def uncounted(metrics: list[keras.Metric]) -> contextlib.AbstractContextManager[None]:
    """Within the block, these metrics take no notice of what they are shown."""
    unique = {id(metric): metric for metric in metrics}.values()
    return all_of([intercept(x, "update_state", lambda *_, **__: None) for x in unique])


def managed(protection: Protection) -> contextlib.AbstractContextManager[None]:
    return intercept(protection.usage, "managed", True)
