"""What all methods share."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from keras import ops

from keras_conceptor import _checks
from keras_conceptor.algebra.moments import Layout, Moment
from keras_conceptor.backend.internals import Tensor

if TYPE_CHECKING:
    from keras_conceptor.state.matrix_site import MatrixSite

Shapes = dict[str, tuple[int, ...]]
Arrays = dict[str, np.ndarray]
MAX_PROBES = 2**20


class Method(keras.regularizers.Regularizer):
    """Settings and mathematics, with no state: a `ConceptorMemory` holds that, in a site.

    One instance may therefore serve many layers. Whatever a method needs during a step it derives
    from the site's statistics in `prepare`. That cache is all zero before the first task ends,
    and is never saved.

    Args:
        l2: Weight of the squared norm of the increment, bias included.
        increment_regularizer: Another Keras regularizer, applied to the kernel's increment.
    """

    #: Activations that probes do not pass through.
    excluded_activations: tuple[Callable[..., Any], ...] = ()
    #: The side of the layer on which the method runs out of room: "input" or "output".
    side = "output"
    #: The moments that it reads, with those that `drift` does.
    needs: tuple[str, ...] = ("probes", "curvature")
    #: Whether its penalty is in the units of the loss. If so it also covers weights that are not
    #: matrices, and the whole model's outputs; if not, those weights freeze.
    weighs_by_loss = False
    #: How much old tasks count against the new one.
    gamma = 0.0

    def __init__(self, l2: float, increment_regularizer: Any = None) -> None:
        self.l2 = _checks.number("l2", l2)
        self.increment_regularizer = keras.regularizers.get(increment_regularizer)

    def __call__(self, kernel: Tensor) -> Tensor:
        bound = getattr(kernel, "regularizer", None)
        if bound is not None and not isinstance(bound, Method):
            return bound(kernel)
        raise ValueError(self.unbound_message(getattr(kernel, "path", f"of shape {kernel.shape}")))

    def unbound_message(self, weight: str) -> str:
        return (
            f"The weight {weight} has a {type(self).__name__}, but no ConceptorMemory closes its "
            "layer, so nothing would protect it. Give the regularizer as `kernel_regularizer` (it "
            "covers the bias too) and put a ConceptorMemory after the layer."
        )

    def cache_shapes(self, site: MatrixSite) -> Shapes:
        raise NotImplementedError

    def prepare(self, site: MatrixSite, rng: np.random.Generator) -> Arrays:
        raise NotImplementedError

    def used_space(self, site: MatrixSite) -> Moment:
        """The matrix `S` for which `S (S + I)⁻¹` is the conceptor of what earlier tasks took."""
        raise NotImplementedError

    def interference(self, site: MatrixSite, kernel: Tensor) -> Tensor:
        """The method's own term of the penalty."""
        return 0.0

    def random_increment(self, site: MatrixSite, rng: np.random.Generator) -> np.ndarray:
        """A new task's start, bias in the last row: Glorot noise inside the free space."""
        linear = site.linear
        scale = np.sqrt(2 / (linear.input_dim + linear.output_dim))
        noise = scale * rng.standard_normal(site.matrix_shape)
        used = self.used_space(site)
        return used.keep_free(noise) if self.side == "output" else used.keep_free(noise.mT).mT

    def get_config(self) -> dict[str, Any]:
        extra = self.increment_regularizer
        return {
            "l2": self.l2,
            "increment_regularizer": keras.regularizers.serialize(extra) if extra else None,
        }


def probe_count(num_probes: int) -> int:
    if (count := _checks.count("num_probes", num_probes)) > MAX_PROBES:
        raise ValueError(f"`num_probes` must be at most {MAX_PROBES:,}. Received: {count:,}")
    return count


def conceptor_shapes(layout: Layout, dim: int) -> Shapes:
    """Room for a conceptor of the first `dim` coordinates of a moment."""
    if layout.rank is None:
        return {"conceptor": (*layout.groups, dim, dim)}
    return {"factor": (*layout.groups, dim, layout.rank), "diagonal": (*layout.groups, 1, dim)}


def conceptor_arrays(layout: Layout, used: Moment) -> Arrays:
    if layout.rank is None:
        eye = np.eye(used.full_diagonal().shape[-1])
        return {"conceptor": eye - used.keep_free(eye)}
    factor, free = used.factored().complement()
    return {"factor": factor, "diagonal": 1 - free[..., None, :]}


def apply_conceptor(cache: dict[str, Tensor], rows: Tensor) -> Tensor:
    if "conceptor" in cache:
        return ops.matmul(rows, cache["conceptor"])
    factor = cache["factor"]
    low_rank = ops.einsum("...nr,...dr->...nd", ops.matmul(rows, factor), factor)
    return low_rank + rows * cache["diagonal"]
