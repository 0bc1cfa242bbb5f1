"""Blocks: a map together with the unit-wise layers that act on its output."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras import activations, layers, ops

from keras_conceptor.adapters.base import LinearMap, Taps
from keras_conceptor.adapters.taps import Deferred
from keras_conceptor.backend.interception import intercept
from keras_conceptor.backend.internals import Tensor

ACROSS_UNITS = (
    activations.softmax,
    activations.log_softmax,
    activations.sparsemax,
    activations.glu,
)
_ACTIVATION_LAYERS = (layers.ReLU, layers.LeakyReLU, layers.ELU)
_IDLE_AT_INFERENCE = (layers.Dropout, layers.GaussianDropout, layers.GaussianNoise, layers.Identity)


class Block:
    """A map and its nonlinearity `f`, which probes pass through.

    `f` is the layer's activation, then as many of the `followers` as act on each unit alone.
    It stops before an activation that mixes units, or that is in `excluded`.
    """

    def __init__(
        self,
        linear: LinearMap,
        followers: Sequence[Any] = (),
        excluded: Sequence[Callable[..., Any]] = (),
    ) -> None:
        self.linear = linear
        self._excluded = (*ACROSS_UNITS, *excluded)
        self.tail: list[keras.Layer] = []
        own = getattr(linear.layer, "activation", activations.linear)
        own = own if callable(own) else activations.linear
        self._activation = own if linear.is_last and self._is_unit_wise(own) else None
        if self._activation is not None:
            for layer in followers:
                if not self._continues_with(layer):
                    break
                self.tail.append(layer)

    @property
    def is_linear(self) -> bool:
        idle = all(isinstance(layer, _IDLE_AT_INFERENCE) for layer in self.tail)
        return idle and self._activation in (None, activations.linear)

    def activate(self, rows: Tensor) -> Tensor:
        """Applies `f`, as at inference, to rows of shape `(*groups, n, output_dim)`."""
        if self._activation is not None:
            rows = self._activation(rows)
        for layer in self.tail:
            if isinstance(layer, layers.BatchNormalization):
                rows = self._normalize(layer, rows)
            elif not isinstance(layer, _IDLE_AT_INFERENCE):
                rows = layer.call(rows)
        return rows

    @contextlib.contextmanager
    def tapped(self, taps: Taps) -> Iterator[None]:
        """Shows the map's tap the block's inputs, and its outputs after `f`."""
        if self.is_linear:
            with self.linear.tapped(taps):
                yield
            return
        tap = taps(self.linear)
        with self.linear.tapped(lambda each: Deferred(tap) if each is self.linear else taps(each)):
            last = self.tail[-1] if self.tail else self.linear.layer
            call = last.call
            with intercept(last, "call", lambda *a, **k: tap.output(call(*a, **k))):
                yield

    def _is_unit_wise(self, activation: Any) -> bool:
        if isinstance(activation, keras.Layer):
            return isinstance(activation, _ACTIVATION_LAYERS)
        return activation not in self._excluded

    def _continues_with(self, layer: Any) -> bool:
        if type(layer) is layers.BatchNormalization:
            rank, axis = layer.input_spec.ndim, self.linear.channel_axis
            return axis is not None and layer.axis % rank == axis % rank
        if isinstance(layer, layers.Activation):
            return self._is_unit_wise(layer.activation)
        return isinstance(layer, _ACTIVATION_LAYERS + _IDLE_AT_INFERENCE)

    def _normalize(self, layer: layers.BatchNormalization, rows: Tensor) -> Tensor:
        def row(weight: keras.Variable) -> Tensor:
            return self.linear.unit_row(ops.cast(weight, rows.dtype), ops)

        rows = (rows - row(layer.moving_mean)) * ops.rsqrt(
            row(layer.moving_variance) + layer.epsilon
        )
        if layer.scale:
            rows = rows * row(layer.gamma)
        return rows + row(layer.beta) if layer.center else rows
