"""He and Jaeger's earlier method, which the paper compares with."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from keras import ops

from keras_conceptor.algebra.moments import Moment
from keras_conceptor.backend.internals import Tensor
from keras_conceptor.methods import base

if TYPE_CHECKING:
    from keras_conceptor.state.matrix_site import MatrixSite


@keras.saving.register_keras_serializable("keras_conceptor")
class ConceptorAidedBackprop(base.Method):
    """Conceptor-aided backpropagation (CAB).

    Each update of the kernel and bias is multiplied by NOT `A`, the conceptor of the layer's
    inputs on earlier tasks. It is the optimizer's finished update that is projected, since Adam's
    scaling would undo a projection of the gradient. That takes `fit`: a training loop of
    your own cannot apply it.

    ```python
    model.add(Dense(400, activation="relu", kernel_regularizer=ConceptorAidedBackprop()))
    model.add(ConceptorMemory(aperture=4.0))
    ```

    Args:
        l2: Weight decay on the increment.
        increment_regularizer: Another Keras regularizer, applied to the kernel's increment.
    """

    side = "input"
    needs = ("inputs", "probes", "curvature")

    def __init__(self, l2: float = 1e-5, increment_regularizer: Any = None) -> None:
        super().__init__(l2, increment_regularizer)

    def used_space(self, site: MatrixSite) -> Moment:
        return site.on_matrix_rows(site.moment("inputs")).scaled(site.aperture**2)

    def cache_shapes(self, site: MatrixSite) -> base.Shapes:
        return base.conceptor_shapes(site.layouts["inputs"], site.matrix_shape[-2])

    def prepare(self, site: MatrixSite, rng: np.random.Generator) -> base.Arrays:
        return base.conceptor_arrays(site.layouts["inputs"], self.used_space(site))

    def used_part(self, cache: dict[str, Tensor], update: Tensor) -> Tensor:
        """The part of an update (a matrix, bias in the last row) that must be taken back."""
        return ops.swapaxes(base.apply_conceptor(cache, ops.swapaxes(update, -1, -2)), -1, -2)
