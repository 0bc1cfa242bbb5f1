"""The compiled loss and metrics of outputs that are already at hand, with their sampling noise."""

import dataclasses
import math
from typing import Any, Literal

import keras
import numpy as np
from keras import ops

from keras_conceptor import backend
from keras_conceptor.backend import internals, training_internals
from keras_conceptor.backend.internals import Tensor
from keras_conceptor.observation import batches, forward, losses
from keras_conceptor.observation.batches import Batch
from keras_conceptor.protection.outputs import losses_of
from keras_conceptor.protection.protection import Protection
from keras_conceptor.reviewing.comparing import Compared

#: The answers of the last `consolidate` and of now. "By chance" each row gets another's answers.
When = Literal["before", "after", "before by chance", "after by chance"]
WHENS: tuple[When, ...] = ("before", "after", "before by chance", "after by chance")
#: The name of a language model's cross-entropy for each word, which is shown as its exponential.
PERPLEXITY = "perplexity"

# So many resamples measure the noise.
_RESAMPLES = 32
# A loss sees up to this many rows and numbers at once, and at least a few rows.
_ROWS, _FLOATS, _FEWEST = 256, 2**22, 4
# Rows wait until they have this many numbers, so that they can be shuffled among each other.
_WAITING_FLOATS = 2**24

State = list[np.ndarray]


@dataclasses.dataclass(frozen=True)
class Reading:
    """One metric for each of `WHENS`. The squares of its `moves` sum to its variance."""

    values: np.ndarray
    moves: np.ndarray

    def __getitem__(self, when: When) -> float:
        return float(self.values[WHENS.index(when)])

    def difference(self, first: When, second: When) -> tuple[float, float]:
        """The first less the second, and the standard error of that on the same rows."""
        moves = self.moves[:, WHENS.index(first)] - self.moves[:, WHENS.index(second)]
        return self[first] - self[second], math.sqrt(np.nansum(moves**2))


class Meter:
    """What `evaluate` does after the model has run, on a state of its own. No variable is written.

    The loss is the compiled one without the regularizers, or that of a model's own `compute_loss`.
    """

    def __init__(self, protection: Protection) -> None:
        self.protection, self.model = protection, protection.model
        #: Whether the loss may read the inputs and the weights.
        self.is_own = losses.has_own_loss(self.model)
        self.words = next((x for x in losses_of(protection, 0)[:1] if x.of_words), None)
        self.own: list[keras.Metric] = [keras.metrics.Mean(name="loss")]
        if self.words:
            self.own.append(
                keras.metrics.SparseCategoricalCrossentropy(
                    PERPLEXITY, from_logits=not self.words.squashed
                )
            )
        self.weights = forward.state_of(self.model) if self.is_own else []
        last = {id(x): value for x, value in protection.last_values()} if self.is_own else {}
        self.values = [forward.values_of(self.weights, each) for each in (last, None)]
        compiled = (lambda function: function) if self.model.run_eagerly else backend.compiled
        self._added, self._results = compiled(self._add), compiled(self._read)

    def start(self, rows: Batch) -> State:
        """The state before any rows. Those given are to build the metrics, if they are not yet."""
        if not training_internals.has_built_metrics(self.model):
            with backend.variable_scope(self.model), keras.StatelessScope():
                self._update(
                    *batches.each(batches.as_tensor, _arguments(rows[:_FEWEST], rows[:_FEWEST], 1))
                )
        self.metrics = [*self.own, *self.model.metrics]
        self.variables = list({id(x): x for y in self.metrics for x in y.variables}.values())
        with keras.StatelessScope() as scope:
            for metric in self.metrics:
                metric.reset_state()
        self.blank = backend.to_host(list(map(scope.get_current_value, self.variables)))
        return self.blank

    def add(self, state: State, rows: Batch, answered: Batch, is_after: int) -> State:
        """With the labels of `rows`, and the answers that `answered` has."""
        arguments = _arguments(rows, answered, is_after)
        return backend.to_host(self._added(state, self.values[is_after], *arguments))

    def results(self, state: State) -> list[dict[str, float]]:
        """For each metric. One that gives a number for each class gives their mean, as in `fit`."""
        state = [each.astype(like.dtype) for each, like in zip(state, self.blank, strict=True)]
        results = backend.to_host(self._results(state))
        return [{key: float(np.mean(x)) for key, x in each.items()} for each in results]

    def is_used(self, state: State) -> list[bool]:
        """For each metric. A step updates some, such as the penalty's, that this does not."""
        pairs = zip(self.variables, state, self.blank, strict=True)
        used = {id(variable) for variable, now, blank in pairs if not np.array_equal(now, blank)}
        return [any(id(each) in used for each in metric.variables) for metric in self.metrics]

    def _add(self, state: list[Tensor], values: list[Tensor], *arguments: Any) -> list[Tensor]:
        mapping = zip([*self.variables, *self.weights], [*state, *values], strict=True)
        with keras.StatelessScope(list(mapping)) as scope:
            self._update(*arguments)
        return list(map(scope.get_current_value, self.variables))

    def _update(self, x: Any, y: Any, weights: Any, outputs: Any, masks: list[Tensor]) -> None:
        for output, mask in zip(keras.tree.flatten(outputs), masks, strict=True):
            if mask is not None:
                internals.set_mask(output, mask)
        first, compiled = (
            keras.tree.flatten(outputs)[0],
            training_internals.compiled_loss(self.model),
        )
        with forward.managed(self.protection):
            if self.is_own or compiled is None:
                loss = self.model.compute_loss(x, y, outputs, weights)
            else:
                loss = compiled(y, outputs, weights)
        self.own[0].update_state(loss, ops.shape(first)[0])
        self.model.compute_metrics(x, y, outputs, weights)
        if self.words and len(y.shape) == 2:
            counts = ops.cast(
                y != (-1 if self.words.ignored is None else self.words.ignored), "float32"
            )
            counts *= 1.0 if weights is None else ops.reshape(weights, (ops.shape(y)[0], -1))
            self.own[1].update_state(ops.maximum(y, 0), first, counts)

    def _read(self, state: list[Tensor]) -> list[dict[str, Tensor]]:
        with keras.StatelessScope(list(zip(self.variables, state, strict=True))):
            results = [(metric.name, metric.result()) for metric in self.metrics]
        return [each if isinstance(each, dict) else {name: each} for name, each in results]


class Readings:
    """The metrics of one set of rows.

    Their noise is found by the bootstrap, one batch at a time, so that it holds for a loss that
    compares rows with each other, and for a metric that is no mean.

    Attributes:
        error: What a loss or a metric of the user's own raised, if it could not be computed.
    """

    def __init__(self, meter: Meter) -> None:
        self.meter, self.rng, self.error = meter, np.random.default_rng(0), ""
        self._waiting: dict[tuple[tuple[int, ...], ...], list[Batch]] = {}
        self._states: list[State] = []
        self._noise: list[State] = []
        self._batches = self._turn = 0

    def add(self, compared: Compared, rows: np.ndarray | slice) -> None:
        batch, meter = compared.batch, self.meter
        is_computable = (
            meter.is_own or batch.y is not None and losses.has_compiled_loss(meter.model)
        )
        if self.error or not is_computable:
            return
        x = (batch.x if meter.is_own else None, *compared.outputs, compared.masks, compared.lengths)
        batch = Batch(x, batch.y, batch.weights)[rows]
        (waiting := self._waiting.setdefault(tuple(batch.shapes), [])).append(batch)
        if sum(map(len, waiting)) * sum(map(math.prod, batch.shapes)) > _WAITING_FLOATS:
            self._take_waiting()

    def read(self) -> dict[str, Reading]:
        self._take_waiting()
        if self.error or not self._states:
            return {}
        # By metric and name: for each of `WHENS`, the result and then those with noise added.
        results: dict[str, list[float]] = {}
        is_used = self.meter.is_used(self._states[1])
        for state, noise in zip(self._states, self._noise, strict=True):
            moved = (
                [a + b[i] for a, b in zip(state, noise, strict=True)] for i in range(_RESAMPLES)
            )
            for each in map(self.meter.results, [state, *moved]):
                by_name = (x for x, used in zip(each[::-1], is_used[::-1], strict=True) if used)
                for name, value in {k: v for x in by_name for k, v in x.items()}.items():
                    results.setdefault(name, []).append(value)
        tables = {name: np.reshape(each, (len(WHENS), -1)).T for name, each in results.items()}
        if not np.isfinite(tables["loss"][0, :2]).any():
            self.error = "the loss is NaN, as a label may be"
            return {}
        order = sorted(tables, key=lambda name: name != "loss")
        return {
            name: Reading(tables[name][0], tables[name][1:] - tables[name][0]) for name in order
        }

    def _take_waiting(self) -> None:
        waiting, self._waiting = self._waiting, {}
        try:
            for parts in waiting.values():
                self._take(Batch.join(parts))
        except Exception as error:  # The user's code may refuse other batches than `fit` makes.
            self.error = (
                f"{type(error).__name__}: {''.join(str(error).strip().splitlines()[:1]):.200}"
            )

    def _take(self, rows: Batch) -> None:
        if not self._states:
            self._states = [self.meter.start(rows)] * len(WHENS)
            self._noise = [[np.zeros((_RESAMPLES, *x.shape), "f") for x in y] for y in self._states]
        size = np.clip(_FLOATS // sum(map(math.prod, rows.shapes)), 2 * _FEWEST, _ROWS)
        order = self.rng.permutation(len(rows))
        # A row gets the answers of the next longer one, or padding would look like a mistake.
        by_length = order[np.argsort(rows.x[4][order], kind="stable")]
        other = np.empty_like(order)
        other[by_length] = [*by_length[1:], by_length[-min(len(order), 2)]]
        parts = np.array_split(np.stack([order, other[order]]), -(-len(rows) // size), axis=1)
        self._batches += len(parts)
        count = max(-(-_RESAMPLES // self._batches), 2)
        for pairs in parts:
            size = pairs.shape[1]
            draws = self.rng.integers(size, size=(count, size))
            resampled = [self._added(rows, pairs[:, each]) for each in draws]
            self._states = self._added(rows, pairs)
            turns, self._turn = (self._turn + np.arange(count)) % _RESAMPLES, self._turn + count
            factor = math.sqrt(size / max(size - 1, 1) / (count - 1))
            for noise, *values in zip(
                *map(keras.tree.flatten, [self._noise, *resampled]), strict=True
            ):
                noise[turns] += factor * (
                    np.array(values, np.float64) - np.mean(values, axis=0, dtype=np.float64)
                )

    def _added(self, rows: Batch, pairs: np.ndarray) -> list[State]:
        """The states with the first of each pair of rows, whose chance answers are the second's."""
        own, other = rows[pairs[0]], rows[pairs[1]]
        cases = zip(self._states, (own, own, other, other), (0, 1, 0, 1), strict=True)
        return [self.meter.add(state, own, answered, when) for state, answered, when in cases]


def _arguments(rows: Batch, answered: Batch, is_after: int) -> tuple[Any, ...]:
    return rows.x[0], rows.y, rows.weights, answered.x[1 + is_after], rows.x[3]
