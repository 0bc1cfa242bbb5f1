"""Solving an output layer on its features, for new data and for what stands in for the old."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_conceptor import backend
from keras_conceptor.algebra import features, lbfgs
from keras_conceptor.backend import internals
from keras_conceptor.backend.internals import Tensor
from keras_conceptor.observation import forward, heads, losses
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay import terms
from keras_conceptor.replay.extras import OldAnswers, UnmarkedClasses
from keras_conceptor.state import guard
from keras_conceptor.state.output_loss import OutputLoss

#: The pull towards the trained weights: the loss that half of a mean squared change of the scores
#: costs. It keeps the layer from fitting the noise of a few thousand rows.
PULL = 0.005
_STEPS, _TOLERANCE = 20, 1e-7
# Keras clips probabilities near here, which would leave a badly wrong row no gradient.
_CLIP = 12.0


class OldRows(NamedTuple):
    """Features with targets, as `terms.divergence` takes them."""

    features: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    among: np.ndarray


class NewRows(NamedTuple):
    """Features with labels for the compiled `loss`.

    Attributes:
        labels, dense: As that loss takes them, and as a row for each.
        unmarked: As `terms.without_unmarked` takes it, if there are such classes.
    """

    features: np.ndarray
    labels: np.ndarray
    dense: np.ndarray
    weights: np.ndarray
    unmarked: tuple[UnmarkedClasses, OldAnswers] | None
    loss: Callable[..., Tensor] | None


_Rows = tuple[OldRows, NewRows | None]


def is_free(layer: keras.Layer) -> bool:
    """Whether all of the layer trains, with no constraint."""
    guards = list(map(guard.guard_of, internals.own_weights(layer)))
    return all(x is not None and x.variable.trainable and not x.own_constraint for x in guards)


def solve(
    protection: Protection,
    layer: keras.Layer,
    head: heads.Head,
    loss: OutputLoss,
    old: OldRows,
    new: NewRows | None,
    news: float = 1.0,
) -> np.ndarray:
    """The layer's matrix at the least weighted loss, by L-BFGS from where it is.

    Args:
        news: See `Session.news`. A small update may not grow large weights along directions in
            which the features hardly vary: over many updates, those amplify every step's noise.
    """
    parts: list[OldRows | NewRows] = [old] if new is None else [old, new]
    start, total = heads.matrix_of(layer), sum(float(each.weights.sum()) for each in parts)
    if (size := loss.scale if new is None else _size(head, loss, new, start)) is None:
        return start
    has_bias = len(internals.own_weights(layer)) > 1
    # An update with little to teach is shrunk more, or many of them would add up their noise.
    basis = _basis(parts, has_bias, features.SHRINKAGE / news) / head.gain
    # A rare class has little curvature, so it takes larger steps.
    shares = old.weights @ old.targets + (0 if new is None else new.weights @ new.dense)
    strides = (shares / total + PULL) ** -0.5 if loss.of_classes else np.float32(loss.spread)
    pull = np.full(
        (basis.shape[1], 1),
        PULL / loss.spread**2 / (start.shape[1] if loss.family != "softmax" else 1),
    )
    pull[-1] /= 100  # The bias is nearly free.
    arrays = (old, None if new is None else new._replace(loss=None))
    rows = keras.tree.map_structure(_tensor, arrays)
    gradient = _gradient(protection, layer, head, loss, new, total, size)

    basis, strides, pull = (np.asarray(each, np.float32) for each in (basis, strides, pull))

    def evaluate(point: np.ndarray) -> tuple[float, np.ndarray]:
        step = point * strides
        gradients, value = gradient((start + basis @ step).astype(np.float32), rows)
        slope = (basis.T @ gradients["matrix"] + pull * step) * strides
        return float(value) + float(np.vdot(pull * step, step)) / 2, slope

    first = np.zeros((basis.shape[1], start.shape[1]), np.float32)
    return start + basis @ (strides * lbfgs.minimize(evaluate, first, _STEPS, _TOLERANCE))


def _size(head: heads.Head, loss: OutputLoss, new: NewRows, matrix: np.ndarray) -> float | None:
    """The loss's scale, without its reduction and its weight among the outputs."""
    scores = backend.to_device(head.scores(new.features[:64], matrix))
    outputs = ops.convert_to_numpy(terms.as_output(loss, scores, 2))
    factor = losses.size_on_rows(new.loss, loss, new.labels[:64], outputs)
    if factor and loss.is_measured:
        return loss.scale / loss.loss_weight
    return factor and factor * loss.scale / loss.factor


def _basis(parts: list[OldRows | NewRows], has_bias: bool, shrinkage: float) -> np.ndarray:
    """Changes of the matrix that each move the scores by 1, and independently of each other."""
    rows, weights = (
        np.concatenate([getattr(x, k) for x in parts]) for k in ("features", "weights")
    )
    shares = (weights / weights.sum()).astype(np.float32)
    centre = shares @ rows * has_bias
    scaled = (rows - centre) * np.sqrt(shares)[:, None]
    white = features.whitening((scaled.T @ scaled).astype(np.float64), shrinkage)
    bias = np.append(np.zeros(len(white)), has_bias)
    return np.column_stack([np.vstack([white, -centre @ white]), bias])


def _tensor(array: np.ndarray | None) -> Tensor:
    if array is None:
        return None
    return backend.to_device(array.astype(np.float32 if array.dtype.kind == "f" else np.int32))


def _gradient(
    protection: Protection,
    layer: keras.Layer,
    head: heads.Head,
    loss: OutputLoss,
    new: NewRows | None,
    total: float,
    size: float,
) -> Callable[[np.ndarray, _Rows], Any]:
    own = None if new is None else new.loss
    guards = [x for x in map(guard.guard_of, internals.own_weights(layer)) if x is not None]

    def run(tap: Any, matrix: Tensor, rows: _Rows, numbers: Tensor, anchor: Tensor) -> Any:
        matrix = tap("matrix", matrix)
        gain, offset, size, total = (numbers[index] for index in range(4))

        def scores(part: OldRows | NewRows) -> Tensor:
            linear = ops.matmul(part.features, matrix[:-1]) + matrix[-1]
            return gain * head.activation(linear) + offset

        (old, new), value = rows, 0.0
        rise = terms.error(loss, scores(old), old.targets, old.among)
        if new is not None:
            value += ops.sum(new.weights * _new_loss(loss, own, size, scores(new), new))
        value = (value + ops.sum(old.weights * rise)) / total
        change = matrix - anchor
        for each, increment in zip(guards, (change[:-1], change[-1]), strict=False):
            for regularizer in _regularizers(each):
                value += regularizer(ops.reshape(increment, each.variable.shape)) / loss.scale
        return value, {"matrix": matrix}, value

    key = (loss, loss.power, own, head.activation, new is not None and new.unmarked is None)
    function = forward.traced_once(
        protection, f"refit {id(layer)}", key, lambda: backend.differentiate_taps(run)
    )
    anchor = heads.matrix_of(layer, {id(x.variable): x.frozen for x in guards}).astype(np.float32)
    numbers = np.array([head.gain, head.offset, size, total], np.float32)
    return lambda matrix, rows: backend.to_host(function(matrix, rows, numbers, anchor))


def _regularizers(guarded: guard.Guard) -> list[keras.Regularizer]:
    """The user's own, which act on the increment."""
    of_kernel = [
        x.method.increment_regularizer for x in guarded.sites if x.weights[0] is guarded.variable
    ]
    return [each for each in (guarded.own, *of_kernel[:1]) if each is not None]


def _new_loss(loss: OutputLoss, own: Any, size: Tensor, scores: Tensor, new: NewRows) -> Tensor:
    """By row, over the loss's scale."""
    rest = 0.0
    if new.unmarked is not None:
        scores, rest = terms.without_unmarked(loss, scores, *new.unmarked)
    if loss.family == "softmax":
        scores = ops.log_softmax(scores)
        rest += ops.sum(new.dense * ops.relu(-_CLIP - scores), axis=-1)
        scores = ops.maximum(scores, -_CLIP)
    elif loss.family == "sigmoid":
        low, high = ops.relu(-_CLIP - scores), ops.relu(scores - _CLIP)
        rest += ops.mean(new.dense * low + (1 - new.dense) * high, axis=-1)
        scores = ops.clip(scores, -_CLIP, _CLIP)
    function = own.call if isinstance(own, keras.Loss) else own
    values = function(ops.cast(new.labels, "float32"), terms.as_output(loss, scores, 2))
    values = ops.cast(values, "float32")
    return rest + (ops.mean(values, axis=-1) if len(values.shape) > 1 else values) / size
