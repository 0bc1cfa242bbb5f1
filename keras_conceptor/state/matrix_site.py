"""The state behind one protected matrix."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_conceptor import _checks, backend
from keras_conceptor.adapters.blocks import Block
from keras_conceptor.algebra import quadratics
from keras_conceptor.algebra.moments import Factored, Layout, Moment, Whole
from keras_conceptor.backend.internals import Tensor
from keras_conceptor.methods import gauge
from keras_conceptor.methods.base import Method
from keras_conceptor.state import records
from keras_conceptor.state.records import Arrays
from keras_conceptor.state.site import Site

DEFAULT_BUDGET_MB = 32.0
INPUT_SIDE, OUTPUT_SIDE = ("inputs", "probes"), ("outputs", "curvature")
# Room for the spectra that `capacity` plots. It is fixed, so that a model does not grow with them.
HISTORY_TASKS, HISTORY_POINTS = 16, 128
_PROBES, _INCREMENT, _ADAPTER = 1, 2, 3


@dataclass
class Statistics:
    """What one task adds to a `MatrixSite`."""

    moments: dict[str, Moment]
    loss_scale: float
    coherence: float = 1.0


class MatrixSite(Site):
    """A block, its method, its frozen weights, and the statistics of earlier tasks.

    Four second moments are summed over tasks, whatever the method:

    - `inputs` and `outputs`: the mean of `x xᵀ`. An input ends in the constant 1.
    - `curvature`: the mean of `g gᵀ`, for gradients `g` of the output whose covariance is the
      Gauss-Newton matrix of the loss, times the factor that `consolidate` measured.
    - `probes`: as `inputs`, with each input weighted by how much the loss depends on it.

    So is `loss_scale`, the loss of a model that has forgotten a task.

    Attributes:
        budget_mb: The most that one moment may take, or `None` to share the model's budget.
    """

    def __init__(
        self, block: Block, method: Method, seed: int, aperture: float, budget_mb: float | None
    ) -> None:
        self.block, self.linear = block, block.linear
        self.aperture, self.budget_mb = aperture, budget_mb
        self.moments: dict[str, Moment] = {}
        self.loss_scale, self._checksum = 0.0, 0
        self.history: dict[int, np.ndarray] = {}
        weights = [each for each in (self.linear.kernel, self.linear.bias) if each is not None]
        super().__init__(self.linear.layer, weights, method, seed)

    @property
    def guarded(self) -> list[keras.Variable]:
        return [*self.weights, *self.linear.adapter]

    @property
    def frozen_kernel(self) -> keras.Variable:
        return self.frozen[0]

    @property
    def frozen_bias(self) -> keras.Variable | None:
        return self.frozen[1] if self.frozen[1:] else None

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        linear = self.linear
        return (*linear.groups, linear.input_dim + (linear.bias is not None), linear.output_dim)

    @property
    def layouts(self) -> dict[str, Layout]:
        """The form in which each moment is gathered, and the largest in which it is kept."""
        linear, budget_mb = self.linear, self.budget_mb or DEFAULT_BUDGET_MB
        inputs = linear.input_layout(budget_mb * 2**18)
        outputs = Layout.within(linear.groups, linear.output_dim, budget_mb * 2**18)
        if inputs is None or outputs is None:
            raise ValueError(
                f"Layer '{self.layer.name}' is too wide for even a diagonal memory within "
                f"budget_mb={budget_mb}. Give its ConceptorMemory a larger `budget_mb`."
            )
        layouts = dict.fromkeys(INPUT_SIDE, inputs) | dict.fromkeys(OUTPUT_SIDE, outputs)
        if self.memory is None:  # Nothing can ask for its conceptors.
            for name in layouts.keys() - set(self.method.needs):
                layouts[name] = Layout(linear.groups, layouts[name].dim, 0)
        return layouts

    def require_room(self) -> None:
        # Consolidation holds about four times the stored size: float64 sums, and their factors.
        shapes = [layout.shape for layout in self.layouts.values()]
        size = 16 * sum(map(math.prod, shapes))
        _checks.room(self.layer.name, size, "Give its ConceptorMemory a smaller `budget_mb`.")
        size = 16 * sum(map(math.prod, self.cache_shapes().values()))
        _checks.room(self.layer.name, size, "Give its regularizer a smaller `num_probes`.")

    # During a step.

    def cached(self) -> dict[str, Tensor]:
        return {name: variable.value for name, variable in self.cache.items()}

    def respond(self, rows: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
        response = ops.matmul(rows, self.linear.kernel_matrix(ops.convert_to_tensor(kernel), ops))
        return response if bias is None else response + self.linear.bias_row(bias, ops)

    def penalty(self, remembers: bool = True, factor: Tensor = 1.0) -> Tensor:
        """The method's whole penalty. Each call moves on to new probes."""
        method, linear, total = self.method, self.linear, 0.0
        kernel = linear.live_kernel(ops.convert_to_tensor, ops)
        if remembers:
            cost = method.interference(self, kernel)
            total += self.scale(factor) * cost if method.weighs_by_loss else cost
            self.clock.assign_add(np.array([0, 1]))
        if method.l2:
            total += method.l2 * backend.squared_norm(kernel - self.frozen_kernel)
            if self.frozen_bias is not None:
                total += method.l2 * ops.sum(ops.square(linear.bias - self.frozen_bias))
        if method.increment_regularizer is not None:
            total += method.increment_regularizer(kernel - self.frozen_kernel)
        return total

    def keras_loss(self) -> Tensor:
        if self.method.side == "input" and self.task_weight:
            if not (self.usage.managed or self.usage.inferring):
                raise TypeError(
                    f"Layer '{self.layer.name}' has ConceptorAidedBackprop, which this training "
                    "step cannot apply. Use `fit` of a ConceptorSequential or a ConceptorModel, "
                    "or use TwoSidedRegularizer."
                )
        return super().keras_loss()

    def join(self, weights: list[Tensor], xp: Any = np) -> Tensor:
        """The kernel and the bias as one matrix, the bias in the last row."""
        matrix = self.linear.kernel_matrix(weights[0], xp)
        if len(weights) == 1:
            return matrix
        return xp.concatenate([matrix, self.linear.bias_row(weights[1], xp)], axis=-2)

    def split(self, matrix: Tensor, xp: Any = np) -> list[Tensor]:
        """What to add to the kernel and the bias, so as to add this to their matrix."""
        linear = self.linear
        kernel = linear.kernel_from(matrix[..., : linear.input_dim, :], xp)
        return (
            [kernel] if linear.bias is None else [kernel, linear.bias_from(matrix[..., -1, :], xp)]
        )

    # Between tasks.

    def live_values(self) -> list[np.ndarray]:
        return [self.linear.live_kernel(np.array, np), *map(np.array, self.weights[1:])]

    def moment(self, name: str) -> Moment:
        if name in self.moments:
            return self.moments[name]
        return Factored.of_diagonal(np.zeros(self.layouts[name].shape[:-1]))

    def energy(self, name: str) -> np.ndarray:
        return self.moment(name).full_diagonal()

    def is_whole(self, name: str) -> bool:
        if name in self.moments:
            return isinstance(self.moments[name], Whole)
        return self.layouts[name].rank is None

    def on_matrix_rows(self, moment: Moment) -> Moment:
        """A moment of the inputs, without the constant if there is no bias."""
        return moment if self.weights[1:] else moment.take(np.arange(self.linear.input_dim))

    def quadratic(self, moments: Mapping[str, Moment], scale: float = 1.0) -> quadratics.Quadratic:
        """The curvature of the loss in the matrix, with the activation taken to be linear."""
        total = moments["probes"].full_diagonal()[..., -1]
        inputs = moments["probes"].scaled(1 / np.where(total > 0, total, 1))
        return quadratics.Quadratic(self.on_matrix_rows(inputs), moments["curvature"].scaled(scale))

    def frozen_matrix(self) -> np.ndarray:
        return self.join(self.centre())

    def used_spectrum(self) -> np.ndarray:
        """The eigenvalues of the conceptor of what earlier tasks took, largest first."""
        energy = np.sort(self.method.used_space(self).spectrum(), axis=None)[::-1]
        return energy / (energy + 1)

    def absorb(self, statistics: Statistics, weight: float, decay: float) -> None:
        """Adding the moments is the OR of their conceptors."""
        self.add(statistics, weight, decay)
        self.settle(self.live_values(), [])
        self.record_spectrum()

    def add(self, statistics: Statistics, weight: float, decay: float) -> None:
        moments = {name: each.scaled(weight) for name, each in statistics.moments.items()}
        for name, layout in self.layouts.items():
            total = moments[name]
            total = total.plus(self.moments[name].scaled(decay)) if self.moments else total
            if layout.rank is not None and total.rank > layout.rank:
                total = total.truncated(layout.rank, with_mean=name in INPUT_SIDE)
            with np.errstate(over="ignore"):
                moments[name] = total.astype(np.float32)
            if not moments[name].full_diagonal().max() < np.finfo(np.float32).max:
                raise ValueError(
                    f"The statistics of layer '{self.layer.name}' overflow. "
                    "Scale the inputs down, or lower `weight`."
                )
        self.moments = moments
        self.task_weight = decay * self.task_weight + weight
        self.loss_scale = decay * self.loss_scale + weight * statistics.loss_scale

    def cache_shapes(self) -> dict[str, tuple[int, ...]]:
        return self.method.cache_shapes(self)

    def prepare(self) -> Arrays:
        return self.method.prepare(self, self.random_generator(_PROBES))

    def refresh(self) -> None:
        if self.linear.adapter:  # A file's kernel has the adapter merged in.
            self.linear.wake_adapter(self.random_generator(_ADAPTER))
            checksum = zlib.crc32(np.array(self.linear.kernel).tobytes())
            self.is_stale, self._checksum = self.is_stale or checksum != self._checksum, checksum
        super().refresh()

    def start_task(self) -> None:
        if self.task_weight and self.linear.kernel.trainable:
            noise = self.method.random_increment(self, self.random_generator(_INCREMENT))
            for live, increment in zip(self.weights, self.split(noise), strict=True):
                live.assign(np.array(live) + increment.astype(live.dtype))

    def rise(self) -> float:
        if not self.task_weight:
            return 0.0
        old, new = self.join(self.anchor), self.join(self.live_values())
        return gauge.rise(self.block, self.moments, old, new)

    def stored_bytes(self) -> int:
        return sum(map(moment_bytes, self.moments.values()))

    def get_state(self) -> Arrays:
        state = super().get_state()
        for name, moment in self.moments.items():
            state |= records.moment_state(name, moment)
        rows = [[task, *spectrum] for task, spectrum in self.history.items()]
        state["history"] = np.array(rows, np.float32).reshape(-1, 1 + HISTORY_POINTS)
        numbers = {"loss_scale": self.loss_scale, "budget_mb": self.budget_mb or 0.0}
        return state | {key: np.array(value) for key, value in numbers.items()}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        names = (*INPUT_SIDE, *OUTPUT_SIDE) if state["task_weight"] else ()
        self.moments = {name: records.read_moment(name, state) for name in names}
        self.loss_scale = float(state["loss_scale"])
        saved = float(state["budget_mb"]) or None
        if self.budget_mb is None:
            self.budget_mb = saved
        elif saved or self.moments:  # What was gathered under a shared budget needs its room too.
            self.budget_mb = max(saved or DEFAULT_BUDGET_MB, self.budget_mb)
        self.history = {int(row[0]): row[1:] for row in state["history"] if row[0] >= 0}
        super().set_state(state)

    def record_spectrum(self) -> None:
        spectrum = self.used_spectrum().astype(np.float32)
        ranks = ((np.arange(HISTORY_POINTS) + 0.5) * len(spectrum) / HISTORY_POINTS).astype(int)
        history = {**self.history, self.progress.finished - 1: spectrum[ranks]}
        tasks = sorted(history)
        if len(tasks) > HISTORY_TASKS:
            del tasks[1 + np.argmin(np.subtract(tasks[2:], tasks[:-2]))]
        self.history = {task: history[task] for task in tasks}


def moment_bytes(moment: Moment, rank: int | None = None) -> int:
    """The size of a moment in a file, as it is or cut to a rank, whichever is less."""
    *groups, dim = (
        moment.diagonal.shape if isinstance(moment, Factored) else moment.matrix.shape[:-1]
    )
    columns = (dim + 1) / 2 if isinstance(moment, Whole) else moment.rank + 1
    return int(4 * math.prod(groups) * dim * (columns if rank is None else min(columns, rank + 1)))
