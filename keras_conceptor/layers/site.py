"""The state behind one protected matrix."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_conceptor._keras import Tensor
from keras_conceptor.algebra.moments import Factored, Layout
from keras_conceptor.layers.state import HostWeight, State
from keras_conceptor.maps.blocks import Block
from keras_conceptor.methods import Method

# Room for the spectra that `capacity` plots. It is fixed, so that a model does not grow with them.
HISTORY_TASKS, HISTORY_POINTS = 16, 128


@ops.custom_gradient
def _squared_norm(x: Tensor) -> Any:
    """Without XLA, the automatic gradient would pass over the whole kernel three times."""

    def gradient(*args: Tensor, upstream: Tensor = None) -> Tensor:
        return x * (2 * (args[-1] if upstream is None else upstream))

    return ops.sum(ops.square(x)), gradient


class Site:
    """A block, its method, its frozen weights, and the statistics of earlier tasks.

    Four second moments are summed over tasks, whatever the method:

    - `inputs` and `outputs`: the mean of `x xᵀ`. An input ends in the constant 1.
    - `curvature`: the mean of `g gᵀ`, for gradients `g` of the output whose covariance is the
      Gauss-Newton matrix of the loss.
    - `probes`: as `inputs`, with each input weighted by how much the loss depends on it.

    So are `task_weight` and `loss_scale`, the loss of a model that has forgotten a task.
    `curvature`, `probes` and `loss_scale` include the allowances of `training.allowances`.
    """

    def __init__(self, block: Block, method: Method, aperture: float, budget_mb: float) -> None:
        self.block, self.linear, self.method, self.aperture = block, block.linear, method, aperture
        linear, max_floats = self.linear, budget_mb * 2**20 / 4
        inputs = linear.input_layout(max_floats)
        outputs = Layout.within(linear.groups, linear.output_dim, max_floats)
        if inputs is None or outputs is None:
            raise ValueError(
                f"Layer '{linear.layer.name}' is too wide for even a diagonal memory within "
                f"budget_mb={budget_mb}. Give its ConceptorMemory a larger `budget_mb`."
            )
        self.layouts = {
            "inputs": inputs,
            "probes": inputs,
            "outputs": outputs,
            "curvature": outputs,
        }
        rows = linear.input_dim + (linear.bias is not None)
        self.matrix_shape = (*linear.groups, rows, linear.output_dim)

    def size_in_bytes(self) -> int:
        shapes = [layout.shape for layout in self.layouts.values()]
        shapes += [self.matrix_shape, *self.method.cache_shapes(self).values()]
        return 4 * sum(math.prod(shape) for shape in shapes)

    def allocate(self, owner: keras.Layer, prefix: str, seed: int) -> None:
        def add(name: str, shape: tuple[int, ...], **options: Any) -> keras.Variable:
            options = {"initializer": "zeros", "dtype": self.linear.kernel.dtype, **options}
            return owner.add_weight(
                name=prefix + name, shape=shape, trainable=False, autocast=False, **options
            )

        bias = self.linear.bias
        self.frozen_kernel = add("frozen_kernel", self.linear.kernel.shape)
        self.frozen_bias = None if bias is None else add("frozen_bias", bias.shape)
        # A seed and the number of steps taken. Keras would not save a SeedGenerator.
        self.clock = add(
            "clock",
            (2,),
            dtype="int",
            initializer=lambda shape, dtype: ops.convert_to_tensor([seed, 0], dtype),
            aggregation="only_first_replica",
        )
        self.cache = {key: add(key, size) for key, size in self.method.cache_shapes(self).items()}
        arrays = {name: np.zeros(each.shape, np.float32) for name, each in self.layouts.items()}
        arrays["task_weight"] = np.zeros((), np.float64)
        arrays["loss_scale"] = np.zeros((), np.float64)
        arrays["history"] = np.full((HISTORY_TASKS, 1 + HISTORY_POINTS), -1, np.float32)
        self.host = {name: HostWeight(prefix + name, array) for name, array in arrays.items()}

    def saved_weights(self) -> dict[str, Any]:
        weights = {"frozen_kernel": self.frozen_kernel, "clock": self.clock, **self.host}
        return weights if self.frozen_bias is None else {**weights, "frozen_bias": self.frozen_bias}

    @property
    def pairs(self) -> list[tuple[keras.Variable, keras.Variable]]:
        """Each weight that trains, with its frozen part."""
        both = [(self.linear.kernel, self.frozen_kernel), (self.linear.bias, self.frozen_bias)]
        return [(live, frozen) for live, frozen in both if live is not None]

    # During a step.

    def cached(self) -> dict[str, Tensor]:
        return {name: variable.value for name, variable in self.cache.items()}

    def respond(self, rows: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
        response = ops.matmul(rows, self.linear.kernel_matrix(kernel, ops))
        return response if bias is None else response + self.linear.unit_row(bias, ops)

    def penalty(self, kernel: Tensor) -> Tensor:
        """The method's whole penalty. Each call moves on to new probes."""
        method, kernel = self.method, ops.convert_to_tensor(kernel)
        total = ops.cast(method.interference(self, kernel), self.frozen_kernel.dtype)
        self.clock.assign_add(np.array([0, 1]))
        if method.l2:
            total += method.l2 * _squared_norm(kernel - self.frozen_kernel)
            if self.frozen_bias is not None:
                total += method.l2 * ops.sum(ops.square(self.linear.bias - self.frozen_bias))
        if method.increment_regularizer is not None:
            total += method.increment_regularizer(kernel - self.frozen_kernel)
        return total

    def join(self, weights: list[Tensor], xp: Any) -> Tensor:
        """The kernel and the bias as one matrix, the bias in the last row."""
        matrix = self.linear.kernel_matrix(weights[0], xp)
        if len(weights) == 1:
            return matrix
        return xp.concatenate([matrix, self.linear.unit_row(weights[1], xp)], axis=-2)

    def split(self, matrix: Tensor, xp: Any) -> list[Tensor]:
        kernel = self.linear.kernel_from(matrix[..., : self.linear.input_dim, :], xp)
        bias = self.linear.bias
        return [kernel] if bias is None else [kernel, xp.reshape(matrix[..., -1, :], bias.shape)]

    # Between tasks.

    @property
    def task_weight(self) -> float:
        """The sum of the weights of all finished tasks."""
        return float(self.host["task_weight"].value)

    def moment(self, name: str) -> Factored:
        return self.layouts[name].decode(self.host[name].value)

    def energy(self, name: str) -> np.ndarray:
        """A moment's diagonal."""
        return self.layouts[name].diagonal(self.host[name].value)

    def probe_distribution(self) -> tuple[np.ndarray, Factored]:
        """The mean (as a row) and the covariance of probes, without the bias coordinate."""
        moment = self.moment("probes")
        total = moment.full_diagonal()[..., -1:]
        total = np.where(total > 0, total, 1)
        factor = moment.factor / np.sqrt(total[..., None])
        factor, constant = factor[..., :-1, :], factor[..., -1:, :]
        mean = factor @ constant.mT
        return mean.mT, Factored(factor - mean @ constant, moment.diagonal[..., :-1] / total)

    def frozen_matrix(self) -> np.ndarray:
        return self.join([np.array(frozen) for _, frozen in self.pairs], np)

    def used_spectrum(self) -> np.ndarray:
        """The eigenvalues of the conceptor of what earlier tasks took, largest first."""
        energy = self.method.used_space(self).spectrum()
        return energy / (energy + 1)

    def history(self) -> dict[int, np.ndarray]:
        """`used_spectrum` after some of the tasks, at evenly spaced ranks."""
        return {int(row[0]): row[1:] for row in self.host["history"].value if row[0] >= 0}

    def absorb(
        self, moments: Mapping[str, np.ndarray], task: int, weight: float, decay: float
    ) -> None:
        """Ends a task: adds its statistics, which is the OR of conceptors, and freezes weights."""
        additions: State = {**moments, "task_weight": np.array(1.0)}
        for name, addition in additions.items():
            stored = self.host[name]
            with np.errstate(over="ignore"):
                stored.assign(decay * stored.value.astype(np.float64) + weight * addition)
            if not np.isfinite(stored.value).all():
                raise ValueError(
                    f"The statistics of layer '{self.linear.layer.name}' overflow. "
                    "Scale the inputs down, or lower `weight`."
                )
        for live, frozen in self.pairs:
            frozen.assign(np.array(live))  # A copy: JAX would share the buffer, then donate it.
        self._record_spectrum(task)

    def refresh(self, rng: np.random.Generator) -> None:
        """Derives the method's cache from the statistics and the frozen weights."""
        if self.task_weight:
            arrays = self.method.prepare(self, rng)
        else:
            arrays = {name: np.zeros(weight.shape) for name, weight in self.cache.items()}
        for name, array in arrays.items():
            self.cache[name].assign(array.astype(self.frozen_kernel.dtype))

    def start_task(self, rng: np.random.Generator) -> None:
        if self.task_weight and self.linear.kernel.trainable:
            increments = self.split(self.method.random_increment(self, rng), np)
            for (live, _), increment in zip(self.pairs, increments, strict=True):
                live.assign(np.array(live) + increment.astype(live.dtype))

    def _record_spectrum(self, task: int) -> None:
        spectrum = self.used_spectrum()
        ranks = ((np.arange(HISTORY_POINTS) + 0.5) * len(spectrum) / HISTORY_POINTS).astype(int)
        history = {**self.history(), task: spectrum[ranks]}
        tasks = sorted(history)
        if len(tasks) > HISTORY_TASKS:
            del tasks[1 + np.argmin(np.subtract(tasks[2:], tasks[:-2]))]
        table = np.full(self.host["history"].shape, -1, np.float32)
        table[: len(tasks)] = [[kept, *history[kept]] for kept in tasks]
        self.host["history"].assign(table)
