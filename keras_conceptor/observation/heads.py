"""The layer that makes each output from features, if it is a plain linear one."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import keras
import numpy as np
from keras import ops

from keras_conceptor.backend import internals
from keras_conceptor.backend.internals import Tensor
from keras_conceptor.state.output_loss import OutputLoss


def by_position(features: Tensor | None, scores: Tensor) -> Tensor | None:
    """A last layer's inputs, laid out as the scores are if those have only been reshaped."""
    if features is None:
        return None
    own, wanted = (tuple(each.shape[1:-1]) for each in (features, scores))
    if own == wanted or None in (*own, *wanted) or math.prod(own) != math.prod(wanted):
        return features
    return ops.reshape(features, (-1, *wanted, features.shape[-1]))


@dataclass(frozen=True)
class Head:
    """An output's scores are `gain * activation(features @ kernel + bias) + offset`."""

    activation: Callable[[Tensor], Tensor]
    gain: float
    offset: float

    @classmethod
    def of(
        cls,
        layer: keras.Layer,
        loss: OutputLoss,
        matrix: np.ndarray,
        features: np.ndarray | None,
        scores: np.ndarray,
    ) -> Head | None:
        """`None` unless that holds of these features and scores, with `matrix_of` the layer."""
        if features is None or features.shape != (*scores.shape[:-1], len(matrix) - 1):
            return None
        activation = keras.activations.linear if loss.of_classes else layer.activation
        rows, wanted = (x.reshape(-1, x.shape[-1])[:256] for x in (features, scores))
        computed = cls(activation, 1.0, 0.0).scores(rows, matrix)
        if computed.shape != wanted.shape or not np.isfinite(computed + wanted).all():
            return None
        if loss.family == "softmax":
            computed, wanted = (x - x.mean(axis=-1, keepdims=True) for x in (computed, wanted))
        both = np.stack([computed.ravel(), np.ones(computed.size)], axis=1)
        for gain, offset in ((1.0, 0.0), np.linalg.lstsq(both, wanted.ravel())[0]):
            # Half precision is this far off.
            if np.std(gain * computed + offset - wanted) + abs(
                np.mean(gain * computed + offset - wanted)
            ) <= 0.02 * wanted.std() + 0.01 * abs(wanted.mean()):
                return cls(activation, float(gain), float(offset))
        return None

    def scores(self, features: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        linear = features @ matrix[:-1] + matrix[-1]
        if self.activation is not keras.activations.linear:
            linear = ops.convert_to_numpy(self.activation(ops.convert_to_tensor(linear)))
        return self.gain * linear + self.offset


def matrix_of(layer: keras.Layer, values: Mapping[int, Tensor] | None = None) -> np.ndarray:
    """The kernel with the bias, or zeros, as its last row. `values` has others by `id`."""
    kernel, *bias = (
        ops.convert_to_numpy(values[id(w)] if values else w) for w in internals.own_weights(layer)
    )
    kernel = kernel.reshape(kernel.shape[-2:])
    return np.vstack([kernel, bias[0] if bias else 0 * kernel[0]]).astype(
        np.result_type(kernel, np.float32)
    )


def assign(layer: keras.Layer, matrix: np.ndarray) -> None:
    for weight, values in zip(
        internals.own_weights(layer), (matrix[:-1], matrix[-1]), strict=False
    ):
        weight.assign(values.reshape(weight.shape).astype(weight.dtype))
