"""How much a loss cares about a change of the outputs.

A random vector whose covariance is the loss's Hessian at the outputs, sent backwards through the
model, arrives at each layer with that layer's Gauss-Newton matrix as its covariance.
"""

import keras
import numpy as np
from keras import ops
from scipy import special

from keras_conceptor.backend import internals
from keras_conceptor.backend.internals import Tensor
from keras_conceptor.state.output_loss import OutputLoss

# A classifier that has learned its data by heart has no curvature left, though its loss climbs
# steeply a little further out. Softened probabilities see that far, and the floor holds beyond.
TEMPERATURE = 2.0
FLOOR = 0.01


def scores(loss: OutputLoss, output: Tensor, logits: Tensor | None = None) -> Tensor:
    """Logits, or else the real numbers, in float32 with the classes last."""
    logits = internals.logits_of(output) if logits is None else logits
    values = ops.cast(logits if loss.squashed and logits is not None else output, "float32")
    if loss.squashed and logits is None:
        rest = ops.log(ops.maximum(1 - values, 1e-30)) if loss.family != "softmax" else 0.0
        values = ops.log(ops.maximum(values, 1e-30)) - rest
    if len(values.shape) == 1:
        return values[:, None]
    return values if loss.axis == -1 else ops.moveaxis(values, loss.axis, -1)


def pull(loss: OutputLoss, output: Tensor, weights: Tensor, seed: Tensor, mock: Tensor) -> Tensor:
    """A scalar whose gradient is the random vector, for a loss of factor 1.

    Args:
        loss, output: One of the model's outputs, with its loss.
        weights: By example, or by example and position.
        seed: A pair of integers.
        mock: If above 0, the gradient is that of another task on the same inputs instead.
    """
    mask, values = internals.mask_of(output), scores(loss, output)
    # Signs, not normal noise: the same covariance with less spread, and none for one output.
    uniform = internals.noise(keras.random.uniform, (2, *ops.shape(values)), seed)
    signs = ops.cast(uniform < 0.5, "float32") * 2 - 1
    vector, answer = _with_curvature(loss, values, signs)
    # That task gives each output the answer of its neighbour, or if there is none, the opposite.
    if not loss.of_words:  # A new kind of text also makes some words commoner everywhere.
        answer = answer - ops.mean(answer, axis=0, keepdims=True)  # PyTorch's `-=` alters `values`.
    other = -answer if values.shape[-1] == 1 else ops.roll(answer, 1, axis=-1)
    vector = ops.where(mock > 0, other - answer, vector)

    # Keras averages a loss over positions, and all but a softmax's over the last axis too.
    present = ops.ones_like(values[..., :1] if loss.family == "softmax" else values)
    if mask is not None:
        present *= _leading(ops.cast(mask, "float32"), values)
    weights, others = _leading(weights, values), tuple(range(1, len(values.shape)))
    terms = ops.sum(present, axis=others, keepdims=True)
    if loss.of_words:  # A row counts by its mean weight, even if a mask marks its padding too.
        usual = ops.mean(weights, axis=others, keepdims=True)
        terms = ops.sum(present * weights, axis=others, keepdims=True) / (usual + 1e-12)
    share = ops.sqrt(present * weights / (terms + 1e-12))
    return ops.sum(values * ops.stop_gradient(vector * share))


def _with_curvature(loss: OutputLoss, values: Tensor, signs: Tensor) -> tuple[Tensor, Tensor]:
    """Random vectors whose covariance is the Hessian at each position, and the answers there."""
    vector, answer = signs[0], values
    if loss.parts:
        vectors, width = [], values.shape[-1]
        for channels, part, is_gated in loss.split(width):
            own = _with_curvature(part, values[..., channels], signs[..., channels])[0]
            weight = (
                width * _relative(loss, part) / (1 if part.family == "softmax" else own.shape[-1])
            )
            gate = gate_of(loss, ops.sigmoid(values)) if is_gated else 1.0
            vectors.append(own * (weight * gate) ** 0.5)
        return ops.concatenate(vectors, axis=-1), values
    if loss.family == "softmax":
        answer = ops.softmax(values / _temperature(loss))
        vector = ops.sqrt(answer) * signs[0]
        vector -= answer * ops.sum(vector, axis=-1, keepdims=True)
        floor = signs[1] - ops.mean(signs[1], axis=-1, keepdims=True)
        vector += floor * ops.sqrt(FLOOR / ops.cast(ops.shape(values)[-1], "float32"))
    elif loss.family == "sigmoid":
        answer = ops.sigmoid(values / TEMPERATURE)
        vector *= ops.sqrt(answer * (1 - answer) + FLOOR / 4)
    return vector, answer


def gate_of(loss: OutputLoss, probabilities: Tensor) -> Tensor:
    """What the gated parts of a packed output count, in one channel."""
    assert loss.presence is not None
    return probabilities[..., loss.presence[1], None] + FLOOR


def _relative(loss: OutputLoss, part: OutputLoss) -> float:
    """The part's factor over the output's. A squared change has a curvature of 2."""
    return part.factor * loss.spread**2 / 2 * (1 if part.of_classes else 2)


def rise(loss: OutputLoss, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """`½ Δᵀ H Δ` between two `scores`, for a loss of factor 1, at each position."""
    change = new.astype(np.float64) - old
    if loss.parts:
        return sum(
            _relative(loss, part)
            * rise(part, old[..., channels], new[..., channels])
            * (gate_of(loss, special.expit(old))[..., 0] if is_gated else 1)
            for channels, part, is_gated in loss.split(old.shape[-1])
        ) + np.zeros(old.shape[:-1])
    if loss.family == "softmax":
        p = softmax(old / _temperature(loss))
        centred = change - np.sum(p * change, axis=-1, keepdims=True)
        return (np.sum(p * centred**2, axis=-1) + FLOOR * change.var(axis=-1)) / 2
    if loss.family == "sigmoid":
        change = change * np.sqrt((1 - np.tanh(old / TEMPERATURE / 2) ** 2 + FLOOR) / 4)
    return np.mean(change**2, axis=-1) / 2


def softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def _temperature(loss: OutputLoss) -> float:
    """A language model is seldom sure, and softening it would guard words that it never uses."""
    return 1.0 if loss.of_words else TEMPERATURE


def _leading(array: Tensor, like: Tensor) -> Tensor:
    """Aligns an array's axes with the first ones of another."""
    return array[(..., *[None] * (len(like.shape) - len(array.shape)))]
