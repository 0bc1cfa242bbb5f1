"""The two-sided penalty of a linear block under LoRA, exactly and with no probes.

With the increment `D + U V`, where `D` does not train, `tr(ΔWᵀ A ΔW G)` is a constant, a term
that is linear in `U V`, and `tr(UᵀAU · VGVᵀ)`. A bias is one more column of `U` and row of `V`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from keras import ops

from keras_conceptor.algebra.moments import Factored
from keras_conceptor.backend.internals import Tensor
from keras_conceptor.methods import base

if TYPE_CHECKING:
    from keras_conceptor.state.matrix_site import MatrixSite


def applies(site: MatrixSite) -> bool:
    linear = site.linear
    order = list(getattr(linear, "order", ()))
    is_plain = not linear.groups and order == sorted(order) and site.layouts["probes"].rank != 0
    return (
        bool(linear.adapter) and is_plain and site.block.is_linear and not linear.kernel.trainable
    )


def cache_shapes(site: MatrixSite) -> base.Shapes:
    rows = site.matrix_shape[0]
    return {
        "input_factor": (rows, site.layouts["probes"].factor_width),
        "input_rest": (rows, 1),
        "fixed_cost": (),
        "fixed_pull": site.matrix_shape,
    }


def prepare(site: MatrixSite, curvature: Factored) -> base.Arrays:
    inputs = site.quadratic(site.moments).inputs.factored()
    fixed = site.join([np.array(site.linear.kernel), *site.centre()[1:]]) - site.frozen_matrix()
    pull = curvature.times(inputs.times(fixed.T).T) if fixed.any() else fixed
    return {
        "input_factor": inputs.factor,
        "input_rest": inputs.diagonal[:, None],
        "fixed_cost": np.array(np.vdot(pull, fixed)),
        "fixed_pull": pull,
    }


def cost(site: MatrixSite) -> Tensor:
    cache, (u, v) = site.cached(), _factors(site)
    # `A` and `G` are symmetric, so half of the gradient passes through them and the other half is
    # the same. Doubling that one spares the backward pass its only large products.
    weighed_u = _times(ops.stop_gradient(u), cache["input_factor"], cache["input_rest"])
    weighed_v = _times(ops.stop_gradient(v), cache["curvature"], cache["curvature_rest"])
    grams = ops.matmul(weighed_u, ops.transpose(u)) * ops.matmul(weighed_v, ops.transpose(v))
    square = 2 * ops.sum(grams) - ops.stop_gradient(ops.sum(grams))
    return cache["fixed_cost"] + 2 * _along(site, cache["fixed_pull"]) + square


def _along(site: MatrixSite, pull: Tensor) -> Tensor:
    """The inner product of `U V` with `pull`, which is `A D G`."""
    linear = site.linear
    down, up = (ops.convert_to_tensor(factor) for factor in linear.adapter)
    rank, width = up.shape
    pulled = ops.matmul(ops.reshape(pull[: linear.input_dim], (-1, width)), ops.transpose(up))
    total = linear.layer.lora_alpha / rank * ops.sum(ops.reshape(down, (-1, rank)) * pulled)
    if site.frozen_bias is None:
        return total
    return total + ops.sum(linear.bias_row(linear.bias - site.frozen_bias, ops) * pull[-1:])


def _factors(site: MatrixSite) -> tuple[Tensor, Tensor]:
    """`Uᵀ` and `V`."""
    linear = site.linear
    down, up = (ops.convert_to_tensor(factor) for factor in linear.adapter)
    scale = linear.layer.lora_alpha / linear.layer.lora_rank
    u = scale * ops.reshape(down, (linear.input_dim, -1))
    # Attention has a first factor for each head, and one second factor for all.
    heads = np.eye(linear.output_dim // up.shape[-1], dtype=np.float32)
    v = ops.reshape(ops.einsum("hg,rk->hrgk", heads, up), (-1, linear.output_dim))
    if site.frozen_bias is not None:
        corner = np.zeros((linear.input_dim + 1, u.shape[1] + 1), np.float32)
        corner[-1, -1] = 1
        u = ops.add(ops.pad(u, ((0, 1), (0, 1))), corner)
        v = ops.concatenate([v, linear.bias_row(linear.bias - site.frozen_bias, ops)])
    return ops.transpose(u), v


def _times(rows: Tensor, factor: Tensor, rest: Tensor) -> Tensor:
    """`rows (factor factorᵀ + diag(rest))`."""
    strong = ops.matmul(ops.matmul(rows, factor), ops.transpose(factor))
    return strong + rows * ops.reshape(rest, (1, -1))
