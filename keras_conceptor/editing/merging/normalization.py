"""Normalization layers, whose statistics each model took from data of its own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import keras
import numpy as np
from keras import layers

from keras_conceptor.state.matrix_site import MatrixSite

Read = Callable[[keras.Variable], np.ndarray]


def moments_of(layer: keras.Layer) -> tuple[keras.Variable, keras.Variable] | None:
    """Its mean and its variance."""
    if isinstance(layer, layers.BatchNormalization):
        return layer.moving_mean, layer.moving_variance
    if isinstance(layer, layers.Normalization) and hasattr(layer, "adapt_mean"):
        return layer.adapt_mean, layer.adapt_variance
    return None


def behind(site: MatrixSite) -> layers.BatchNormalization | None:
    """The batch normalization that reads the matrix's product as it is."""
    activation = getattr(site.layer, "activation", None)
    if activation in (None, keras.activations.linear) and site.block.tail:
        if isinstance(first := site.block.tail[0], layers.BatchNormalization):
            return first
    return None


@dataclass(frozen=True)
class Affine:
    """A batch normalization at inference: a scale and a shift for each column of a matrix.

    Two models' kernels mean the same only once each is multiplied by its own.
    """

    site: MatrixSite
    scale: np.ndarray
    shift: np.ndarray

    @classmethod
    def of(cls, site: MatrixSite, layer: layers.BatchNormalization, read: Read) -> Self:
        scale = (read(layer.gamma) if layer.scale else 1) / np.sqrt(
            read(layer.moving_variance).astype(np.float64) + layer.epsilon
        )
        shift = (read(layer.beta) if layer.center else 0) - read(layer.moving_mean) * scale
        return cls(site, *(site.linear.unit_row(each, np) for each in (scale, shift)))

    def fold(self, matrix: np.ndarray) -> np.ndarray:
        """The matrix of both layers together. It ends in a row of biases."""
        kernel, bias = np.split(matrix * self.scale, [self.site.linear.input_dim], axis=-2)
        return np.concatenate([kernel, bias.sum(axis=-2, keepdims=True) + self.shift], axis=-2)

    def unfold(self, change: np.ndarray) -> np.ndarray:
        """What changes the folded matrix so. A channel whose scale has died cannot follow."""
        is_alive = np.abs(self.scale) > 1e-4 * np.abs(self.scale).max()
        return np.where(is_alive, change / np.where(is_alive, self.scale, 1), 0)
