"""`SimpleRNN`, `LSTM` and `GRU`: one matrix reads the inputs, and another the state.

A loop lets no tensor out, so while they are tapped the layers run here: each matrix's output, at
all steps, is tapped before the loop, and its inputs are put together after it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_conceptor.adapters.base import Adapters, LinearMap, Rows, Taps, UnsupportedLayer
from keras_conceptor.backend.interception import all_of, intercept
from keras_conceptor.backend.internals import Tensor


class Gates(LinearMap):
    """Some columns of a cell's kernel. A GRU may have two rows of biases, of which it takes one."""

    is_last = False

    def __init__(
        self, layer: keras.Layer, kernel: keras.Variable, bias_row: int | None, columns: range
    ) -> None:
        bias = None if bias_row is None else layer.cell.bias
        super().__init__(layer, kernel, bias, kernel.shape[0], len(columns))
        self.row, self.columns = bias_row or 0, columns
        self.all_gates: list[Gates] = []

    def kernel_matrix(self, kernel: Tensor, xp: Any) -> Tensor:
        return kernel[:, self.columns.start : self.columns.stop]

    def kernel_from(self, matrix: Tensor, xp: Any) -> Tensor:
        margins = (self.columns.start, self.kernel.shape[1] - self.columns.stop)
        return xp.pad(matrix, ((0, 0), margins))

    def bias_row(self, bias: Tensor, xp: Any) -> Tensor:
        return xp.reshape(bias, (-1, self.output_dim))[self.row : self.row + 1]

    def bias_from(self, row: Tensor, xp: Any) -> Tensor:
        assert self.bias is not None
        if len(self.bias.shape) == 1:
            return xp.reshape(row, (-1,))
        return xp.pad(xp.reshape(row, (1, -1)), ((self.row, 1 - self.row), (0, 0)))

    def rows(
        self,
        inputs: np.ndarray,
        outputs: np.ndarray,
        gradients: np.ndarray,
        rng: np.random.Generator,
    ) -> Rows:
        if self is not self.all_gates[0]:  # Tapped before the loop, it was the bias alone.
            outputs = outputs + inputs @ self.kernel_matrix(np.array(self.kernel), np)
        return super().rows(inputs, outputs, gradients, rng)

    @contextlib.contextmanager
    def tapped(self, taps: Taps) -> Iterator[None]:
        def loop(sequences: Tensor, initial_state: Any, mask: Any, training: bool = False) -> Any:
            with all_of([taps(each).reading() for each in self.all_gates]):
                return _run(self.all_gates, taps, sequences, initial_state, mask)

        with intercept(self.layer, "inner_loop", loop):
            yield


def _run(gates: list[Gates], taps: Taps, x: Tensor, states: Any, mask: Any) -> Any:
    layer, states = gates[0].layer, keras.tree.flatten(states)
    mask = keras.tree.flatten(mask)[0]
    live = ops.ones_like(x[..., :1]) if mask is None else ops.cast(mask, x.dtype)[..., None]
    if layer.go_backwards:
        x, live = ops.flip(x, 1), ops.flip(live, 1)
    kernels = [each.kernel_matrix(ops.convert_to_tensor(each.kernel), ops) for each in gates]
    drives = []
    for each in gates:
        drive = ops.matmul(x, kernels[0]) if each is gates[0] else 0 * live
        bias = ops.zeros((1, each.output_dim), x.dtype)
        bias = bias if each.bias is None else each.bias_row(each.bias, ops)
        drives.append(taps(each).output(drive + bias))

    def step(before: list[Tensor], inputs: list[Tensor]) -> Any:
        after = _advance(layer.cell, before, inputs[1:], kernels)
        after = [ops.where(inputs[0] > 0, new, old) for new, old in zip(after, before, strict=True)]
        return after, after

    last, every = ops.scan(step, states, [ops.swapaxes(each, 0, 1) for each in (live, *drives)])
    outputs = ops.swapaxes(every[0], 0, 1)
    previous = ops.concatenate([states[0][:, None], outputs[:, :-1]], axis=1)
    taps(gates[0]).input(x)
    taps(gates[1]).input(previous)
    if len(gates) == 3:
        units = layer.cell.units
        reset = drives[0][..., units : 2 * units] + ops.matmul(previous, kernels[1])[..., units:]
        taps(gates[2]).input(layer.cell.recurrent_activation(reset) * previous)
    outputs = outputs * live if layer.zero_output_for_mask else outputs
    return outputs[:, -1], outputs, list(last)


def _advance(cell: Any, states: list[Tensor], drives: list[Tensor], kernels: list[Tensor]) -> Any:
    h, activate = states[0], cell.activation
    recurrent = ops.matmul(h, kernels[1]) + drives[1]
    if isinstance(cell, layers.SimpleRNNCell):
        return [activate(drives[0] + recurrent)]
    gate = cell.recurrent_activation
    if isinstance(cell, layers.LSTMCell):
        enter, forget, candidate, show = ops.split(drives[0] + recurrent, 4, axis=-1)
        carry = gate(forget) * states[1] + gate(enter) * activate(candidate)
        return [gate(show) * activate(carry), carry]
    both = 2 * cell.units
    update, reset = ops.split(gate(drives[0][:, :both] + recurrent[:, :both]), 2, axis=-1)
    if cell.reset_after:
        recalled = reset * recurrent[:, both:]
    else:
        recalled = ops.matmul(reset * h, kernels[2]) + drives[2]
    return [update * h + (1 - update) * activate(drives[0][:, both:] + recalled)]


def _recurrent(layer: keras.layers.RNN) -> list[LinearMap]:
    cell = layer.cell
    if type(cell) not in (layers.SimpleRNNCell, layers.LSTMCell, layers.GRUCell):
        raise UnsupportedLayer(f"its cell is a {type(cell).__name__}")
    width, reset_after = cell.kernel.shape[1], getattr(cell, "reset_after", None)
    cut = 2 * cell.units if reset_after is False else width
    gates = [
        Gates(layer, cell.kernel, 0, range(width)),
        Gates(layer, cell.recurrent_kernel, 1 if reset_after else None, range(cut)),
    ]
    if cut < width:  # The candidate reads the state through the reset gate.
        gates.append(Gates(layer, cell.recurrent_kernel, None, range(cut, width)))
    for each in gates:
        each.all_gates = gates
    return list(gates)


ADAPTERS: Adapters = dict.fromkeys(
    (layers.SimpleRNN, layers.LSTM, layers.GRU, layers.RNN), _recurrent
)
