"""The compiled pass that shows each site its inputs, its outputs and their random gradients."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_conceptor import backend
from keras_conceptor.adapters import wrappers
from keras_conceptor.adapters.taps import noting_inputs
from keras_conceptor.backend import internals
from keras_conceptor.backend.interception import all_of
from keras_conceptor.backend.internals import Tensor
from keras_conceptor.layers import RidgeHead
from keras_conceptor.observation import curvature, forward, heads, losses, sizes, stable
from keras_conceptor.observation.batches import Batch, each
from keras_conceptor.observation.trunk import Trunk
from keras_conceptor.protection import structure
from keras_conceptor.protection.outputs import output_layers
from keras_conceptor.protection.protection import Protection
from keras_conceptor.state.output_loss import OutputLoss


@dataclass
class Observation:
    """One batch.

    Attributes:
        uses: For each matrix, the inputs, outputs and gradients of each time it was used.
        features: For each `RidgeHead`, its inputs.
        seen: By `id` of a weight, its gradient through those uses.
        unseen: By `id` of a weight, its gradient through all other uses, if it has any.
        answers: If asked for, each output's scores, its mask, and its output layer's inputs.
        entries: With those, the features of the model's frozen trunk, if it has one.
    """

    uses: list[list[tuple[np.ndarray, np.ndarray, np.ndarray]]]
    features: list[np.ndarray]
    seen: dict[int, np.ndarray]
    unseen: dict[int, np.ndarray]
    answers: list[tuple[np.ndarray, np.ndarray | None, np.ndarray | None]]
    entries: list[np.ndarray]


class Observer:
    def __init__(
        self,
        protection: Protection,
        output_losses: list[OutputLoss],
        outputs: Any,
        with_answers: bool = False,
    ) -> None:
        self.protection, self.model, self.losses = protection, protection.model, output_losses
        self.outputs, self.with_answers = outputs, with_answers
        self.sites = structure.matrices_of(self.model)
        self.ridges = structure.layers_of(self.model, RidgeHead)
        self.weights = structure.variables_of(self.model)
        watched = {id(w) for site in structure.sites_of(self.model) for w in site.weights}
        self.watched = [index for index, w in enumerate(self.weights) if id(w) in watched]
        self.held = stable.losses_of(protection, sum(x.scale for x in output_losses))
        kinds = [
            x if x.parts else (x.family, x.squashed, x.axis, x.of_words) for x in output_losses
        ]
        key = (
            self.sites,
            self.watched,
            kinds,
            list(self.held),
            with_answers,
            protection.state.trunk,
        )
        self.function = forward.traced_once(
            protection, "observer", key, lambda: backend.differentiate_taps(self._run)
        )

    def see(
        self,
        batch: Batch,
        size: int,
        seed: int,
        mock: bool = False,
        shares: np.ndarray | None = None,
    ) -> Observation:
        """`shares` scales the rows' weights. Rows with none come last, and no site sees them."""
        shares = np.ones(len(batch)) if shares is None else shares
        fitting = sizes.rows_at_once(self.model, batch.x, size)
        size = min(n for n in (fitting // 8, fitting, size) if n >= len(batch))
        if structure.has_graph(self.model):
            size = self.model.inputs[0].shape[0] or size
        weights = [(w.T * shares).T.astype(np.float32) for w in self._weights(batch)]
        weights = [np.pad(w, [(0, size - len(w))] + [(0, 0)] * (w.ndim - 1)) for w in weights]
        gradients, (inputs, outputs, *by_example) = backend.to_host(
            self.function(
                forward.values_of(self.weights),
                forward.filled_up(batch.x, size),
                weights,
                np.array([seed, 0], np.int32),
                np.array(mock, np.float32),
            )
        )

        uses: list[list[Any]] = [[] for _ in self.sites]
        for key in sorted(outputs):
            rows = _real_rows(gradients[key], int(np.count_nonzero(shares)), size)
            arrays = (inputs[key], outputs[key], gradients[key])
            uses[int(key.split()[1])].append(tuple(_single(x[:rows]) for x in arrays))
        seen, unseen = (
            {
                id(self.weights[i]): gradients[k]
                for i in self.watched
                if (k := f"{kind} {i}") in gradients
            }
            for kind in ("seen", "unseen")
        )
        features, answers, entries = each(lambda x: _single(x[: len(batch)]), by_example)
        return Observation(uses, features, seen, unseen, answers, entries)

    def _weights(self, batch: Batch) -> list[np.ndarray]:
        """By output and stable layer: the loss's factor times the weights, and 0 where ignored."""
        factors = []
        by_output = (
            losses.per_output(self.model, part, self.outputs) for part in (batch.weights, batch.y)
        )
        for loss, output, weights, y in zip(
            self.losses, keras.tree.flatten(self.outputs), *by_output, strict=True
        ):
            weights = np.ones(len(batch)) if weights is None else weights
            if loss.ignored is not None and y is not None:
                y = y[..., 0] if y.ndim == output.ndim and y.shape[-1] == 1 else y
                counts = y != loss.ignored  # Keras takes the mean over these alone.
                counted = (counts.T * weights.T).T
                share = counted.mean() / weights.mean() if loss.of_words else counts.mean()
                weights = counted / max(share, 1e-9)
            factors.append(loss.factor * weights)
        return factors + [loss.factor * batch.row_weights for loss in self.held.values()]

    def _run(self, tap: Any, values: Any, x: Any, weights: Any, seed: Tensor, mock: Tensor) -> Any:
        scope = _Watching(list(zip(self.weights, values, strict=True)))
        for index in self.watched:
            keys = (f"seen {index}", f"unseen {index}")
            scope.stand_ins[id(self.weights[index])] = [(k, tap(k, values[index])) for k in keys]
        recorders = {
            id(site.linear): _Recorder(f"site {index}", site.weights, scope, tap)
            for index, site in enumerate(self.sites)
        }
        features: dict[int, Tensor] = {}
        managers = [scope, forward.managed(self.protection), wrappers.transparent(self.model)]
        managers += [site.block.tapped(lambda linear: recorders[id(linear)]) for site in self.sites]
        managers += [noting_inputs(ridge, features) for ridge in self.ridges]
        last = output_layers(self.model) if self.with_answers else []
        managers += [noting_inputs(layer, features) for layer in last if layer is not None]
        entries: list[Tensor] = []
        if self.with_answers and (trunk := Trunk.of(self.protection)):
            managers.append(trunk.noting(entries))
        with all_of(managers), stable.noting(self.protection) as held:
            outputs = keras.tree.flatten(self.model(x, training=False))

        objective = ops.zeros((), "float32")
        pairs = [
            *zip(self.losses, outputs, strict=True),
            *((x, held[k]) for k, x in self.held.items()),
        ]
        for index, (loss, output) in enumerate(pairs):
            if loss.family != "none":
                objective += curvature.pull(loss, output, weights[index], seed + index, mock)
        inputs = dict(collections.ChainMap(*(x.inputs for x in recorders.values())))
        results = dict(collections.ChainMap(*(x.outputs for x in recorders.values())))
        ridge_inputs = [features[id(ridge)] for ridge in self.ridges]
        answers = [
            _answer(loss, output, features.get(id(layer)))
            for loss, output, layer in zip(
                self.losses, outputs, itertools.chain(last, itertools.repeat(None)), strict=False
            )
            if self.with_answers and loss.family != "none"
        ]
        return (
            objective,
            {**results, **scope.used},
            (inputs, results, ridge_inputs, answers, entries),
        )


def _answer(loss: OutputLoss, output: Tensor, features: Tensor | None) -> tuple[Any, ...]:
    scores = curvature.scores(loss, output)
    return scores, internals.mask_of(output), heads.by_position(features, scores)


def _real_rows(gradients: np.ndarray, examples: int, size: int) -> int:
    """How many rows of a use are not those that filled the batch up, which have no gradient.

    A layer may see several rows per example, or rows that all share, such as positions.
    """
    per_example, rest = divmod(len(gradients), size)
    rows = per_example * examples
    return len(gradients) if rest or gradients[rows:].any() else rows


def _single(array: np.ndarray) -> np.ndarray:
    return array if array.dtype.kind in "biu" else array.astype(np.float32, copy=False)


class _Watching(keras.StatelessScope):
    """Gives a weight one stand-in while its adapter reads it, and another at all other times."""

    def __init__(self, mapping: list[tuple[keras.Variable, Tensor]]) -> None:
        super().__init__(mapping)
        self.stand_ins: dict[int, list[tuple[str, Tensor]]] = {}
        self.readers: collections.Counter[int] = collections.Counter()
        self.used: dict[str, Tensor] = {}

    def get_current_value(self, variable: keras.Variable) -> Tensor:
        if id(variable) not in self.stand_ins:
            return super().get_current_value(variable)
        key, tensor = self.stand_ins[id(variable)][not self.readers[id(variable)]]
        return self.used.setdefault(key, tensor)


class _Recorder:
    """A `taps.Tap`. Inside a traced loop it records nothing, so the use counts as unseen."""

    def __init__(
        self, name: str, weights: list[keras.Variable], scope: _Watching, tap: Callable[..., Tensor]
    ) -> None:
        self.name, self.ids, self.scope, self.tap = name, list(map(id, weights)), scope, tap
        self.level = backend.trace_level()
        self.inputs: dict[str, Tensor] = {}
        self.outputs: dict[str, Tensor] = {}

    def input(self, tensor: Tensor) -> None:
        if backend.trace_level() == self.level:
            self.inputs[f"{self.name} {len(self.inputs)}"] = tensor

    def output(self, tensor: Tensor) -> Tensor:
        if backend.trace_level() != self.level:
            return tensor
        key = f"{self.name} {len(self.outputs)}"
        self.outputs[key] = self.tap(key, tensor)
        return self.outputs[key]

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        ids = self.ids if backend.trace_level() == self.level else []
        self.scope.readers.update(ids)
        yield
        self.scope.readers.subtract(ids)
