"""The terms of an update's loss, on tensors. The step and the refit share them."""

from collections.abc import Callable

import keras
from keras import ops

from keras_conceptor.backend.internals import Tensor
from keras_conceptor.observation import curvature
from keras_conceptor.replay.extras import OldAnswers, UnmarkedClasses
from keras_conceptor.state.output_loss import PROBE_DISTANCE, OutputLoss

#: A logit this far below the others takes no part in a softmax, and a sigmoid of it is off.
OUT = -30.0
#: Where the label is the background, the old model's probability of an unmarked class is raised to
#: this power. Its unsure answers on new data are mostly wrong.
SURENESS = 3


def divergence(loss: OutputLoss, scores: Tensor, targets: Tensor, among: Tensor = 1.0) -> Tensor:
    """At each position, how far the scores are from their targets, over the loss's scale.

    Args:
        targets: Probabilities, or real numbers.
        among: What each class counts. Under a softmax it is 0 or 1.
    """
    if loss.parts:
        return _of_parts(divergence, loss, scores, targets, among)
    cost, least = error(loss, scores, targets, among), _entropy_part(targets)
    if loss.family == "softmax":
        return cost + ops.sum(least, axis=-1)
    if loss.family == "sigmoid":
        return cost + _mean_among(least + _entropy_part(1 - targets), among)
    return cost


def error(loss: OutputLoss, scores: Tensor, targets: Tensor, among: Tensor) -> Tensor:
    """The `divergence` plus the entropy of the targets, which is quicker and has its gradient."""
    if loss.parts:
        return _of_parts(error, loss, scores, targets, among)
    if loss.family == "softmax":
        return -ops.sum(targets * ops.log_softmax(ops.where(among > 0, scores, -1e4)), axis=-1)
    if loss.family == "sigmoid":
        return _mean_among(ops.softplus(scores) - targets * scores, among)
    # The parabola holds for small changes only: absolute error rises far less after that.
    distance = ops.abs(scores - targets) / loss.spread
    flattening = ops.power(ops.maximum(distance / PROBE_DISTANCE, 1), loss.power - 2)
    return _mean_among(ops.square(distance) * flattening, among)


def mean(values: Tensor, mask: Tensor | None) -> Tensor:
    """Over the positions that are not padding."""
    if mask is None or len(mask.shape) != len(values.shape):
        return ops.mean(values)
    mask = ops.cast(mask, "bool")
    return ops.sum(ops.where(mask, values, 0)) / ops.maximum(ops.sum(ops.cast(mask, "float32")), 1)


def without_unmarked(
    loss: OutputLoss, scores: Tensor, classes: UnmarkedClasses, old: OldAnswers
) -> tuple[Tensor, Tensor]:
    """Keeps labels that leave some old classes unmarked from counting against those.

    Under a softmax the labels' loss sees the background and those classes as one, and the old
    model says how to divide it (Cermelli and others, 2020). Under sigmoids it gives their targets.

    Returns:
        The scores for the labels' loss, and the distillation loss at each position.
    """
    unmarked, background = classes
    targets = ops.sigmoid(old.scores)
    if loss.family == "softmax":
        targets = ops.softmax(ops.where(unmarked + background > 0, old.scores, -1e4))
        targets = unmarked * targets**SURENESS
        targets = ops.where(targets > 1e-12, targets, 0)  # Subnormal numbers are slow.
        targets += background * ops.relu(1 - ops.sum(targets, axis=-1, keepdims=True))
    distilled = old.weights * divergence(loss, scores, targets, unmarked + background)
    if loss.family == "sigmoid":
        return ops.where(unmarked > 0, OUT, scores), distilled * ops.mean(unmarked)
    together = ops.logsumexp(ops.where(unmarked + background > 0, scores, -1e4), -1, keepdims=True)
    scores = ops.where(unmarked > 0, ops.stop_gradient(together) + OUT, scores)
    return ops.where(background > 0, together, scores), distilled


def as_output(loss: OutputLoss, scores: Tensor, rank: int) -> Tensor:
    """The inverse of `curvature.scores`, for an output of that rank."""
    scores = (
        scores[:, 0]
        if rank == 1
        else ops.moveaxis(scores, -1, loss.axis)
        if loss.axis != -1
        else scores
    )
    if not loss.squashed:
        return scores
    is_softmax = loss.family == "softmax"
    return (
        keras.activations.softmax(scores, loss.axis)
        if is_softmax
        else keras.activations.sigmoid(scores)
    )


def _of_parts(
    cost: Callable[..., Tensor], loss: OutputLoss, scores: Tensor, targets: Tensor, among: Tensor
) -> Tensor:
    total, among = 0.0, ops.ones_like(scores) * among
    for channels, part, is_gated in loss.split(scores.shape[-1]):
        own = cost(part, *(each[..., channels] for each in (scores, targets, among)))
        total += part.factor * own * (curvature.gate_of(loss, targets)[..., 0] if is_gated else 1.0)
    return total


def _mean_among(values: Tensor, among: Tensor) -> Tensor:
    among = ops.ones_like(values) * among
    return ops.sum(values * among, axis=-1) / ops.maximum(ops.sum(ops.sign(among), axis=-1), 1)


def _entropy_part(p: Tensor) -> Tensor:
    return p * ops.log(ops.maximum(p, 1e-30))
