"""One output layer for each task."""

from collections.abc import Mapping
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_conceptor import _checks
from keras_conceptor.backend import internals
from keras_conceptor.backend.internals import Tensor
from keras_conceptor.layers.base import TaskLayer
from keras_conceptor.state import guard
from keras_conceptor.state.records import Arrays


@keras.saving.register_keras_serializable("keras_conceptor")
class TaskHeads(TaskLayer):
    """One linear head per task, giving logits.

    Training uses the open task's head, and inference the selected task's. Finished heads are kept
    outside the training step, so nothing can move them and their number costs a step nothing.

    ```python
    model.add(TaskHeads(5))
    model.begin_task(name="letters", units=26)  # A later task of another width.
    ```

    Args:
        units: The width of a head, unless `begin_task` gives another.
        l2: Weight decay on the open head, bias included.
        rate_factor: A head starts this many times smaller than a `Dense`, and in `fit` each of
            its updates is this many times larger. A head that lags makes the trunk rescale
            and shift its features instead, which old tasks pay for. 1 gives an ordinary head.
    """

    _finished: list[np.ndarray]

    def __init__(
        self, units: int, l2: float = 1e-4, rate_factor: float = 5.0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.units = _checks.count("units", units)
        self.l2 = _checks.number("l2", l2)
        self.rate_factor = _checks.number("rate_factor", rate_factor, positive=True)
        # The widths to build: the open head, the shown head, then each finished one. A task that
        # a trunk finished before it got these heads has width 0.
        internals.set_untracked(self, "_widths", (self.units, self.units))
        internals.set_untracked(self, "_finished", [])

    def build(self, input_shape: Any) -> None:
        self._input_dim = input_shape[-1]
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: self._input_dim})
        self.require_room(self._widths[0])
        self._add_open_head(self._widths[0])
        self._add_shown_head(self._widths[1], is_shown=self._widths[0] != self._widths[1])
        for task, width in enumerate(self._widths[2:]):
            self._store(task, np.zeros((self._input_dim + 1, width)))

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        self.usage.note_call(training)
        if training:
            kernel, bias = self.kernel, self.bias
        elif self.shown_bias.shape != self.bias.shape:
            kernel, bias = self.shown_kernel, self.shown_bias
        else:
            kernel = ops.where(self.is_shown > 0, self.shown_kernel.value, self.kernel.value)
            bias = ops.where(self.is_shown > 0, self.shown_bias.value, self.bias.value)
        return ops.matmul(inputs, kernel) + bias

    def compute_output_shape(self, input_shape: Any) -> Any:
        return (*input_shape[:-1], self.widths()[1])

    def require_room(self, units: int) -> None:
        # With the shown head, the optimizer's state and the gradient.
        _checks.room(self.name, 20 * (self._input_dim + 1) * units, "Give it fewer `units`.")

    def penalty(self) -> Tensor:
        if not (self.l2 and self.trainable):
            return ops.zeros((), self.variable_dtype)
        return self.l2 * (ops.sum(ops.square(self.kernel)) + ops.sum(ops.square(self.bias)))

    def widths(self) -> tuple[int, ...]:
        """The width of the open head, of the selected one, and of each finished one."""
        if not self.built:
            return self._widths
        finished = (head.shape[1] for head in self._finished)
        return (self.bias.shape[0], self.shown_bias.shape[0], *finished)

    def has_head(self, task: int) -> bool:
        finished = self.widths()[2:]
        return task == self.progress.open or (task < len(finished) and finished[task] > 0)

    def head(self, task: int) -> np.ndarray:
        """A task's kernel, with its bias as the last row."""
        if not self.has_head(task):
            raise ValueError(
                f"Layer '{self.name}' has no head for task {task}, which was finished before the "
                "layer joined the model. Select a later task."
            )
        if task == self.progress.open:
            return np.vstack([np.array(self.kernel), np.array(self.bias)])
        return self._finished[task].copy()

    def finished_head(self, task: int) -> np.ndarray:
        """A task's head as it was last consolidated, even if the task is open again."""
        return self._finished[task]

    def last_values(self) -> list[tuple[keras.Variable, np.ndarray]]:
        """If the open task is a reopened one, its head's weights with their finished values."""
        task = self.progress.open
        if task is None or task >= len(self._finished):
            return []
        return [(self.kernel, self._finished[task][:-1]), (self.bias, self._finished[task][-1])]

    def start_task(self, task: int, units: int | None) -> None:
        """Gives a new task a fresh head, or a reopened task its own back."""
        if task < self.progress.finished:
            matrix = self.head(task)
        elif not self.built:
            internals.set_untracked(self, "_widths", (units or self.units,) * 2)
            return
        else:
            width = units or self.units
            limit = np.sqrt(6 / (self._input_dim + width)) / self.rate_factor
            matrix = self.random_generator().uniform(-limit, limit, (self._input_dim + 1, width))
            matrix[-1] = 0
        self.resize_open_head(matrix.shape[1])
        self.kernel.assign(matrix[:-1].astype(self.variable_dtype))
        self.bias.assign(matrix[-1].astype(self.variable_dtype))

    def finish_task(self, task: int) -> None:
        self._store(task, self.head(task))

    def follow_progress(self) -> None:
        if not self.built:
            return
        progress = self.progress
        is_shown = progress.selected != progress.open and self.has_head(progress.selected)
        blank = np.zeros((self._input_dim + 1, self.bias.shape[0]), self.variable_dtype)
        matrix = self.head(progress.selected) if is_shown else blank
        self._resize(self.shown_kernel, self.shown_bias, matrix.shape[1])
        self.is_shown.assign(float(is_shown))
        self.shown_kernel.assign(matrix[:-1])
        self.shown_bias.assign(matrix[-1])

    def resize_open_head(self, width: int, input_dim: int | None = None) -> None:
        self._input_dim = input_dim or self._input_dim
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: self._input_dim})
        self._resize(self.kernel, self.bias, width)

    def get_state(self) -> Arrays:
        if not self.built:
            return super().get_state()
        finished = {f"head_{task}": head for task, head in enumerate(self._finished)}
        own = {"kernel": np.array(self.kernel), "bias": np.array(self.bias)}
        return {**super().get_state(), **own, **finished}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        if self.built:
            width = len(state.get("bias", self.bias.shape))
            kernel = self.require_shape(state, "kernel", (self._input_dim, width))
            self.resize_open_head(width)
            self.kernel.assign(kernel)
            self.bias.assign(state["bias"])
            self._finished.clear()
            while (key := f"head_{len(self._finished)}") in state:
                self._store(len(self._finished), state[key])
        super().set_state(state)
        self.follow_progress()

    def get_config(self) -> dict[str, Any]:
        own = {"units": self.units, "l2": self.l2, "rate_factor": self.rate_factor}
        return {**super().get_config(), **own, "widths": list(self.widths())}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        widths = config.pop("widths", None)
        layer = super().from_config(config)
        if widths:
            internals.set_untracked(layer, "_widths", tuple(widths))
        return layer

    def _store(self, task: int, matrix: np.ndarray) -> None:
        while len(self._finished) <= task:
            self._finished.append(np.zeros((self._input_dim + 1, 0), self.variable_dtype))
        self._finished[task] = matrix.astype(self.variable_dtype)

    def _add_open_head(self, width: int) -> None:
        self.kernel = self.add_weight(
            name="kernel",
            shape=(self._input_dim, width),
            initializer=keras.initializers.VarianceScaling(
                self.rate_factor**-2, "fan_avg", "uniform", self._seed
            ),
            regularizer=guard.Function(lambda kernel: guard.keras_loss(self)),
        )
        self.bias = self.add_weight(name="bias", shape=(width,), initializer="zeros")

    def _add_shown_head(self, width: int, is_shown: bool = False) -> None:
        def add(name: str, shape: tuple[int, ...], initializer: str = "zeros") -> keras.Variable:
            return self.add_weight(name=name, shape=shape, initializer=initializer, trainable=False)

        self.shown_kernel = add("shown_kernel", (self._input_dim, width))
        self.shown_bias = add("shown_bias", (width,))
        self.is_shown = add("is_shown", (), "ones" if is_shown else "zeros")

    def _resize(self, kernel: keras.Variable, bias: keras.Variable, width: int) -> None:
        for old, shape in ((kernel, (self._input_dim, width)), (bias, (width,))):
            if tuple(old.shape) != shape:
                new = keras.Variable(np.zeros(shape), dtype=old.dtype, name=old.name)
                internals.replace_weight(self, old, new)
