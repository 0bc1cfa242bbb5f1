"""How much a model's loss cares about its outputs, without labels.

A random vector whose covariance is the loss's Hessian at the outputs, sent backwards through the
model, arrives at each layer with that layer's Gauss-Newton matrix as its covariance.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import keras
import numpy as np
from keras import losses, ops

from keras_conceptor import _keras
from keras_conceptor._keras import Tensor
from keras_conceptor.training import structure

# A classifier that has learned its data by heart has no curvature left, though its loss climbs
# steeply a little further out. Softened probabilities see that far, and the floor holds beyond.
TEMPERATURE = 2.0
FLOOR = 0.01
# Other losses are probed at this share of the outputs' spread, so that a kink counts as curvature.
PROBE_DISTANCE = 0.25

_SOFTMAX = (
    losses.categorical_crossentropy,
    losses.sparse_categorical_crossentropy,
    losses.categorical_focal_crossentropy,
    losses.kl_divergence,
)
_SIGMOID = (losses.binary_crossentropy, losses.binary_focal_crossentropy)


@dataclass(frozen=True)
class OutputLoss:
    """The loss on one of the model's outputs."""

    family: Literal["softmax", "sigmoid", "other", "none"]
    weight: float = 1.0
    from_logits: bool = False
    function: Callable[..., Any] | None = None

    def random_direction(self, output: Tensor, seed: Tensor) -> Tensor:
        """A scalar whose gradient is the random vector, up to the factor from `scales`."""
        mask, values = _keras.mask_of(output), ops.cast(output, "float32")
        if not self.from_logits and self.family in ("softmax", "sigmoid"):
            logits = ops.log(ops.maximum(values, 1e-30))
            if self.family == "sigmoid":
                logits -= ops.log(ops.maximum(1 - values, 1e-30))
            values = logits

        # Signs, not normal noise: the same covariance with less spread, and none for one output.
        uniform = keras.random.uniform((2, *ops.shape(values)), seed=_keras.FixedSeed(seed))
        signs = ops.cast(uniform < 0.5, "float32") * 2 - 1
        vector = signs[0]
        if self.family == "softmax":
            p = ops.softmax(values / TEMPERATURE)
            vector = ops.sqrt(p) * signs[0]
            vector -= p * ops.sum(vector, axis=-1, keepdims=True)
            floor = signs[1] - ops.mean(signs[1], axis=-1, keepdims=True)
            vector += floor * ops.sqrt(FLOOR / ops.cast(ops.shape(values)[-1], "float32"))
        elif self.family == "sigmoid":
            p = ops.sigmoid(values / TEMPERATURE)
            vector *= ops.sqrt(p * (1 - p) + FLOOR / 4)

        # Keras averages a loss over positions, and all but a softmax's over the last axis too.
        present = ops.ones_like(values[..., :1] if self.family == "softmax" else values)
        if mask is not None:
            present *= ops.cast(mask, "float32")[..., None]
        terms = ops.sum(present, axis=tuple(range(1, len(values.shape))), keepdims=True)
        return ops.sum(values * ops.stop_gradient(vector * present / ops.sqrt(terms + 1e-12)))

    def scales(self, sample: np.ndarray | None) -> tuple[float, float]:
        """The factor on `random_direction`, and roughly the loss of a model that knows nothing.

        The family "other" needs a sample of the outputs.
        """
        if self.family == "none":
            return 0.0, 0.0
        if sample is None:
            return self.weight**0.5, self.weight
        y = sample.astype(np.float32)
        spread = float(np.sqrt(y.var(axis=0).mean()) or np.sqrt(np.mean(y**2)) or 1.0)
        measured = self.weight * _measure_curvature(self.function, y, spread)
        return measured**0.5, measured * spread**2 / 2


def output_losses(model: keras.Model) -> list[OutputLoss]:
    """The loss on each output. With no loss at all, the outputs are features to be kept."""
    arguments = _keras.compile_arguments(model)
    if arguments.get("loss") is None:
        return [OutputLoss(_squashing(tensor) or "other") for tensor in model.outputs]
    given = _per_output(model, arguments["loss"])
    weights = _per_output(model, arguments.get("loss_weights"))
    return [
        _classify(loss, 1.0 if weight is None else float(weight), output)
        for loss, weight, output in zip(given, weights, model.outputs, strict=True)
    ]


def _per_output(model: keras.Model, value: Any) -> list[Any]:
    if not keras.tree.is_nested(value):
        return [value] * len(model.outputs)
    if not isinstance(value, dict):
        return keras.tree.flatten(value)
    outputs = _keras.output_structure(model)
    if isinstance(outputs, dict) and set(value) <= set(outputs):
        return [value.get(key) for key in sorted(outputs)]
    return [value.get(name) for name in structure.output_names(model)]


def _classify(loss: Any, weight: float, output: keras.KerasTensor) -> OutputLoss:
    if loss is None:
        return OutputLoss("none")
    if loss in ("crossentropy", "ce"):
        loss = "categorical_crossentropy"
    loss = losses.get(loss)
    function = getattr(loss, "fn", loss)
    if function not in _SOFTMAX + _SIGMOID:
        return OutputLoss("other", weight, function=getattr(loss, "call", loss))
    from_logits = isinstance(loss, keras.Loss) and bool(loss.get_config().get("from_logits"))
    from_logits = from_logits and not _squashing(output)  # Keras overlooks that mistake too.
    return OutputLoss("softmax" if function in _SOFTMAX else "sigmoid", weight, from_logits)


def _squashing(output: keras.KerasTensor) -> Literal["softmax", "sigmoid"] | None:
    layer, inputs = _keras.producer(output)
    while len(inputs) == 1 and hasattr(layer, "protected_layer"):
        layer, inputs = _keras.producer(inputs[0])
    activation = getattr(layer, "activation", None)
    if isinstance(layer, keras.layers.Softmax) or activation is keras.activations.softmax:
        return "softmax"
    return "sigmoid" if activation is keras.activations.sigmoid else None


def _measure_curvature(function: Callable[..., Any] | None, y: np.ndarray, spread: float) -> float:
    """The second difference of a loss around the model's own answers.

    The form of the labels is unknown, so each usual one is tried, and the one that best puts the
    answers at the bottom of the loss is taken. For squared error the result is exact. If nothing
    fits, the loss is taken to be the squared error relative to the outputs' variance.
    """
    distance = PROBE_DISTANCE * spread
    step = distance * np.random.default_rng(0).choice(np.array([-1, 1], np.float32), y.shape)
    best_tilt, curvature = np.inf, 1 / spread**2
    for target in _likely_targets(y) if function else ():
        assert function is not None
        try:
            low, middle, high = (
                np.array(function(ops.convert_to_tensor(target), ops.convert_to_tensor(y + move)))
                for move in (-step, 0, step)
            )
        except Exception:  # A user's loss may refuse labels of the wrong form in any way at all.
            continue
        bend = float(np.mean(low.astype(np.float64) + high - 2 * middle))
        if bend > 1e-5 * np.mean(np.abs(middle)) and np.isfinite(bend):
            tilt = float(np.mean(np.abs(high - low))) / bend
            if tilt < best_tilt:
                best_tilt, curvature = tilt, bend / distance**2
    return curvature


def _likely_targets(y: np.ndarray) -> list[np.ndarray]:
    softmax = np.exp(y - y.max(axis=-1, keepdims=True))
    candidates = (
        y,
        softmax / softmax.sum(axis=-1, keepdims=True),
        (1 + np.tanh(y / 2)) / 2,
        np.sign(y),
        y == y.max(axis=-1, keepdims=True),
        y.argmax(axis=-1),
    )
    return [candidate.astype(np.float32) for candidate in candidates]
