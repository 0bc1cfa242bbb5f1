"""The paper's method."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from keras import ops

from keras_conceptor import _checks
from keras_conceptor.algebra.moments import Moment
from keras_conceptor.backend import internals
from keras_conceptor.backend.internals import Tensor
from keras_conceptor.methods import base

if TYPE_CHECKING:
    from keras_conceptor.state.matrix_site import MatrixSite


@keras.saving.register_keras_serializable("keras_conceptor")
class ConceptorRegularizer(base.Method):
    """Conceptor regularization: equation 5 of the paper.

    The penalty is `l2 ‖W - W_old‖² + gamma E‖A (f(W ε) - f(W_old ε))‖²`. `W` includes the bias,
    `f` is the activation, `A` is the conceptor of the layer's outputs on earlier tasks, and the
    probes `ε` are standard normal, drawn afresh at each step, with 1 as their bias coordinate.

    ```python
    model.add(Dense(400, activation="relu", kernel_regularizer=ConceptorRegularizer()))
    model.add(ConceptorMemory())
    ```

    Args:
        gamma: Weight of the change inside the used space.
        l2: Weight decay on the increment. It is what leaves neurons free for later tasks.
        num_probes: Probes per step. More make the estimate calmer and the step slower.
        increment_regularizer: Another Keras regularizer, applied to the kernel's increment.
    """

    needs = ("outputs", "probes", "curvature")

    def __init__(
        self,
        gamma: float = 0.1,
        l2: float = 1e-4,
        num_probes: int = 8,
        increment_regularizer: Any = None,
    ) -> None:
        super().__init__(l2, increment_regularizer)
        self.gamma = _checks.number("gamma", gamma)
        self.num_probes = base.probe_count(num_probes)

    def used_space(self, site: MatrixSite) -> Moment:
        return site.moment("outputs").scaled(site.aperture**2)

    def cache_shapes(self, site: MatrixSite) -> base.Shapes:
        return base.conceptor_shapes(site.layouts["outputs"], site.linear.output_dim)

    def prepare(self, site: MatrixSite, rng: np.random.Generator) -> base.Arrays:
        arrays = base.conceptor_arrays(site.layouts["outputs"], self.used_space(site))
        if "conceptor" in arrays:  # Cached as A², which gives value and gradient in one product.
            arrays["conceptor"] = arrays["conceptor"] @ arrays["conceptor"]
        return arrays

    def probes(self, site: MatrixSite) -> Tensor:
        """The probes of the coming step, without their bias coordinate."""
        shape = (*site.linear.groups, self.num_probes, site.linear.input_dim)
        return internals.noise(
            keras.random.normal, shape, site.clock, dtype=site.frozen_kernel.dtype
        )

    def interference(self, site: MatrixSite, kernel: Tensor) -> Tensor:
        if not self.gamma:
            return 0.0
        probes, activate = self.probes(site), site.block.activate
        new = activate(site.respond(probes, kernel, site.linear.bias))
        old = activate(site.respond(probes, site.frozen_kernel, site.frozen_bias))
        cache, change = site.cached(), new - old
        pull = base.apply_conceptor(cache, ops.stop_gradient(change))
        if "conceptor" not in cache:
            pull = base.apply_conceptor(cache, pull)
        # Δ A² Δᵀ with one Δ held fixed has the right value and half the gradient.
        half = ops.sum(change * ops.stop_gradient(pull))
        return self.gamma / self.num_probes * (2 * half - ops.stop_gradient(half))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "gamma": self.gamma, "num_probes": self.num_probes}
