"""What a change of one matrix costs earlier tasks, by its own statistics."""

from collections.abc import Mapping

import numpy as np
from keras import ops

from keras_conceptor.adapters.blocks import Block
from keras_conceptor.algebra import features
from keras_conceptor.algebra.moments import Moment

_PROBES = 512


def rise(block: Block, moments: Mapping[str, Moment], old: np.ndarray, new: np.ndarray) -> float:
    """`½ E[Δᵀ G Δ]` between two matrices, on probes other than those that training minimizes."""
    if np.array_equal(old, new):
        return 0.0
    mean, spread = features.gaussian(moments["probes"])
    dim = block.linear.input_dim
    if spread.rank:
        rng = np.random.default_rng(0)
        probes = mean + rng.standard_normal((_PROBES, spread.rank)) @ spread.factor.mT
        if spread.diagonal.any():
            probes += np.sqrt(spread.diagonal)[..., None, :] * rng.standard_normal(probes.shape)

        def respond(matrix: np.ndarray) -> np.ndarray:
            rows = probes @ matrix[..., :dim, :] + matrix[..., dim:, :].sum(-2, keepdims=True)
            if block.is_linear:
                return rows
            return ops.convert_to_numpy(block.activate(ops.convert_to_tensor(rows.astype("f4"))))

        change = (respond(new) - respond(old)) / _PROBES**0.5
    else:  # An embedding: one probe per word, as often as it was seen.
        change = (new - old)[..., :dim, :] * np.sqrt(spread.diagonal)[..., None]
    return float(np.vdot(moments["curvature"].times(change), change)) / 2
