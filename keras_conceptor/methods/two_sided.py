"""The recommended method: probes shaped like old inputs, changes weighed by the old loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from keras import ops

from keras_conceptor import _checks, backend
from keras_conceptor.algebra import features
from keras_conceptor.algebra.moments import Factored, Moment
from keras_conceptor.backend.internals import Tensor
from keras_conceptor.methods import base, gauge, low_rank

if TYPE_CHECKING:
    from keras_conceptor.state.matrix_site import MatrixSite

# The step keeps this many directions of the curvature exactly, and the rest as a diagonal.
CURVATURE_RANK = 128
# Probes are prepared ahead, in a bank. There are this many for each input direction.
PROBES_PER_DIRECTION = 2
MIN_BANK = 1024
# A direction is half taken when a change as large as the layer's usual output costs this much.
NOTICEABLE_PENALTY = 0.01
# Curvature is local, and can vanish where a layer saturates. So any change as large as a layer's
# whole output is taken to cost at least this share of what forgetting everything would.
DAMPING = 0.02
# The random increment of silent neurons and of the others, relative to the size of the weights.
WAKE, STIR = 0.3, 0.01
# It is scaled down to cost at most this share of what forgetting everything would. A silent filter
# of a pretrained net can have a normalization behind it that magnifies any noise a hundredfold.
MAX_START_COST = 0.002
# The slope of the activation is taken over this share of the way from the old response to the new.
_FIRST_STRETCH = 1 / 16


@keras.saving.register_keras_serializable("keras_conceptor")
class TwoSidedRegularizer(base.Method):
    """Penalizes the rise of the old tasks' loss, as estimated from both sides of the layer.

    The penalty is `l2 ‖W - W_old‖² + gamma E[Δᵀ G Δ]` with `Δ = f(W ε) - f(W_old ε)`. The probes
    `ε` are Gaussian with the mean and covariance of the layer's earlier inputs, and `G` is the
    curvature of the earlier tasks' loss with respect to the layer's output. It is in the units of
    the loss, so the defaults carry over between models and data.

    ```python
    model.add(Dense(400, activation="relu", kernel_regularizer=TwoSidedRegularizer()))
    model.add(ConceptorMemory())
    ```

    Args:
        gamma: How much old tasks count against the new one.
        l2: Weight decay on the increment. Unlike `gamma`, it depends on the scale of the data.
        num_probes: Probes per step. A convolution draws 8 times as many, since one of its probes
            costs as little as one position of one example.
        increment_regularizer: Another Keras regularizer, applied to the kernel's increment.
        replay_weight: What a replayed sample counts in `fit`, relative to the real example that it
            stands for. It is below 1 so that samples cannot teach the hidden layers much, and
            beside new classes it falls as far as the model can tell them from real inputs.
        refit: Whether `fit` ends by solving the output layer for old and new data together.
    """

    # Where a sigmoid saturates, the curvature of its output grows without bound.
    excluded_activations = (keras.activations.sigmoid,)
    weighs_by_loss = True

    def __init__(
        self,
        gamma: float = 0.5,
        l2: float = 0.0,
        num_probes: int = 16,
        increment_regularizer: Any = None,
        *,
        replay_weight: float = 0.3,
        refit: bool = True,
    ) -> None:
        super().__init__(l2, increment_regularizer)
        self.replay_weight, self.refit = _checks.share("replay_weight", replay_weight), bool(refit)
        self.gamma = _checks.number("gamma", gamma)
        self.num_probes = base.probe_count(num_probes)

    def used_space(self, site: MatrixSite) -> Moment:
        energy = site.energy("outputs").mean() / max(site.task_weight, 1e-30)
        return site.moment("curvature").scaled(self.gamma * energy / NOTICEABLE_PENALTY)

    def random_increment(self, site: MatrixSite, rng: np.random.Generator) -> np.ndarray:
        """Wakes the silent neurons and barely stirs the rest, relative to the weights' size."""
        energy = site.energy("outputs")[..., None, :]
        share = np.where(energy < 1e-3 * energy.mean(), WAKE, STIR)
        frozen = site.frozen_matrix()
        noise = share * np.sqrt(np.mean(np.square(frozen))) * rng.standard_normal(frozen.shape)
        cost = 2 * gauge.rise(site.block, site.moments, frozen, frozen + noise)
        limit = MAX_START_COST * site.loss_scale
        return noise * np.sqrt(limit / cost) if cost > limit else noise

    def cache_shapes(self, site: MatrixSite) -> base.Shapes:
        linear, inputs = site.linear, site.layouts["probes"]
        groups, rank = linear.groups, min(site.layouts["curvature"].factor_width, CURVATURE_RANK)
        shapes = {
            "curvature": (*groups, linear.output_dim, rank),
            "curvature_rest": (*groups, 1, linear.output_dim),
        }
        if low_rank.applies(site):
            return shapes | low_rank.cache_shapes(site)
        if inputs.rank != 0:
            per_step = self.num_probes * linear.probe_factor
            rows = max(MIN_BANK, PROBES_PER_DIRECTION * inputs.factor_width)
            steps = -(-rows // per_step)
            for name, width in (("probe", linear.input_dim), ("response", linear.output_dim)):
                shapes[f"{name}_bank"] = (steps, *groups, per_step, width)
        if not site.is_whole("probes"):
            shapes["variance_rest"] = (*groups, linear.input_dim, 1)
        return shapes

    def prepare(self, site: MatrixSite, rng: np.random.Generator) -> base.Arrays:
        shapes = self.cache_shapes(site)
        curvature = site.moment("curvature").truncated(CURVATURE_RANK)
        energy = site.energy("outputs").sum() / site.task_weight
        damping = DAMPING * site.loss_scale / energy if energy else 0.0
        rest = curvature.diagonal[..., None, :] + damping
        cache = {"curvature": curvature.factor, "curvature_rest": rest}
        if low_rank.applies(site):
            return cache | low_rank.prepare(site, Factored(curvature.factor, rest[0]))
        mean, spread = features.gaussian(site.moment("probes"))
        if "variance_rest" in shapes:
            cache["variance_rest"] = spread.diagonal[..., None]
        if "probe_bank" in shapes:
            steps, per_step = shapes["probe_bank"][0], shapes["probe_bank"][-2]
            noise = _white_noise(rng, steps * per_step, spread.factor.shape[-1])
            probes = noise @ spread.factor.mT.astype(np.float32) + mean.astype(np.float32)
            kernel, bias = np.split(site.frozen_matrix(), [site.linear.input_dim], axis=-2)
            responses = probes @ kernel + (bias if bias.size else 0)
            for name, rows in (("probe_bank", probes), ("response_bank", responses)):
                by_step = rows.reshape(*site.linear.groups, steps, per_step, -1)
                cache[name] = np.moveaxis(by_step, -3, 0)
        return cache

    def interference(self, site: MatrixSite, kernel: Tensor) -> Tensor:
        if not self.gamma:
            return 0.0
        cost = low_rank.cost(site) if "fixed_cost" in site.cache else self._cost(site, kernel)
        return self.gamma * cost

    def _cost(self, site: MatrixSite, kernel: Tensor) -> Tensor:
        cache = site.cached()
        total, old = 0.0, None
        if "probe_bank" in cache:
            turn = backend.row(site.clock.value, 1) % cache["probe_bank"].shape[0]
            probes, old = (
                backend.row(cache[f"{name}_bank"], turn) for name in ("probe", "response")
            )
            new = site.respond(probes, kernel, site.linear.bias)
            change = new - old if site.block.is_linear else _change(site.block.activate, old, new)
            # `G` is symmetric, so the gradient is twice that through one side of the product.
            held, factor = ops.stop_gradient(change), cache["curvature"]
            strong = ops.einsum("...nr,...dr->...nd", ops.matmul(held, factor), factor)
            half = ops.sum(change * (strong + held * cache["curvature_rest"])) / probes.shape[-2]
            total = 2 * half - ops.stop_gradient(half)
        if "variance_rest" in cache:
            total += self._diagonal_term(site, kernel, old)
        return total

    def _diagonal_term(self, site: MatrixSite, kernel: Tensor, responses: Tensor | None) -> Tensor:
        """For the input variance that a low-rank memory keeps as a diagonal: weight by weight."""
        cache, activate = site.cached(), site.block.activate
        strong = ops.sum(ops.square(cache["curvature"]), axis=-1)
        per_unit = ops.expand_dims(strong, -2) + cache["curvature_rest"]
        if responses is not None:
            nudge = 0.01 * ops.max(ops.abs(responses)) + 1e-12
            slope = (activate(responses + nudge) - activate(responses - nudge)) / (2 * nudge)
            per_unit *= ops.mean(ops.square(slope), axis=-2, keepdims=True)
        increment = site.linear.kernel_matrix(kernel - site.frozen_kernel, ops)
        return ops.sum(ops.square(increment) * cache["variance_rest"] * per_unit)

    def get_config(self) -> dict[str, Any]:
        own = ("gamma", "num_probes", "replay_weight", "refit")
        return {**super().get_config(), **{name: getattr(self, name) for name in own}}


def _change(activate: Callable[[Tensor], Tensor], old: Tensor, new: Tensor) -> Tensor:
    """`f(new) - f(old)`, or what the slope at `old` makes of it, whichever is larger.

    A unit that was pushed to where `f` is flat, like a dead ReLU, would have no gradient back.
    """
    start = activate(old)
    true = activate(new) - start
    straight = (activate(old + _FIRST_STRETCH * (new - old)) - start) / _FIRST_STRETCH
    return ops.where(ops.abs(straight) > ops.abs(true), straight, true)


def _white_noise(rng: np.random.Generator, count: int, dim: int) -> np.ndarray:
    """Gaussian rows whose mean is exactly 0, and whose mean of `x xᵀ` is exactly I.

    A finite bank of probes then leaves no direction underweighted for the optimizer to exploit.
    """
    noise = rng.standard_normal((count, dim), np.float32)
    noise -= noise.mean(axis=0)
    return noise @ np.linalg.inv(np.linalg.cholesky(noise.T @ noise / count)).T
