"""What a change of one matrix costs some tasks, as a quadratic."""

import dataclasses
from typing import Self

import numpy as np
from keras import ops

from keras_conceptor.algebra import features
from keras_conceptor.algebra.moments import Factored, Moment, Whole
from keras_conceptor.algebra.quadratics import Quadratic
from keras_conceptor.editing.merging.statistics import Sums
from keras_conceptor.state.matrix_site import MatrixSite

# The quadratics hold only near each model's own weights. Taken at their word, they would move the
# matrix far along directions that seem free. So each side gives this share to its diagonal,
INPUT_SHRINKAGE, OUTPUT_SHRINKAGE = 0.01, 0.25
# and every unit counts at least this share of the mean.
FLOOR = 0.05
_PROBES = 512


def of_matrix(site: MatrixSite, sums: Sums, scale: np.ndarray | None = None) -> Quadratic:
    """Its inputs end in the constant 1.

    Args:
        site: That of a model that has the tasks.
        sums: Their statistics.
        scale: A row by which the matrix's columns will have been multiplied.
    """
    total = sums["probes"].full_diagonal()[..., -1]
    inputs = sums["probes"].scaled(1 / np.where(total > 0, total, 1))
    outputs = sums["curvature"]
    if not site.block.is_linear and inputs.rank:
        slopes = _slopes(site, inputs)
        if scale is not None:
            slopes = np.divide(slopes, scale, out=np.zeros_like(slopes), where=scale != 0)
        outputs = _before_activation(outputs, slopes)
    return Quadratic(_shrunk(inputs, INPUT_SHRINKAGE), _shrunk(outputs, OUTPUT_SHRINKAGE, FLOOR))


@dataclasses.dataclass(frozen=True)
class ByNumber(Quadratic):
    """A curvature for each number. Its two sides are only near that, to precondition with."""

    curvature: np.ndarray

    @classmethod
    def of(cls, curvature: np.ndarray) -> Self:
        rows = curvature.sum(axis=-1) / (curvature.sum() or 1.0)
        return cls(Factored.of_diagonal(rows), Factored.of_diagonal(curvature.sum(-2)), curvature)

    def __call__(self, matrix: np.ndarray) -> np.ndarray:
        return self.curvature * matrix


def on_rows(term: Quadratic, rows: np.ndarray) -> Quadratic:
    """For a change of these rows of the matrix alone."""
    if isinstance(term, ByNumber):
        return ByNumber.of(term.curvature[..., rows, :])
    return Quadratic(term.inputs.take(rows), term.outputs)


def _slopes(site: MatrixSite, inputs: Moment) -> np.ndarray:
    """The slope of each unit's activation, on probes like the inputs."""
    mean, spread = features.gaussian(inputs)
    rng = np.random.default_rng(0)
    probes = mean + rng.standard_normal((_PROBES, spread.rank)) @ spread.factor.mT
    probes += np.sqrt(spread.diagonal)[..., None, :] * rng.standard_normal(probes.shape)
    kernel, bias = np.split(site.join(site.live_values()), [site.linear.input_dim], axis=-2)
    responses = probes @ kernel + bias.sum(axis=-2, keepdims=True)
    nudge = 0.1 * responses.std(axis=-2, keepdims=True) + 1e-3 * (np.abs(responses).mean() or 1)

    def activate(rows: np.ndarray) -> np.ndarray:
        return ops.convert_to_numpy(site.block.activate(ops.convert_to_tensor(rows.astype("f4"))))

    return (activate(responses + nudge) - activate(responses - nudge)) / (2 * nudge)


def _before_activation(curvature: Moment, slopes: np.ndarray) -> Moment:
    """It is stored for the block's outputs. A unit that is off on a task is no concern of it."""
    if isinstance(curvature, Whole):
        return Whole(curvature.matrix * (slopes.mT @ slopes) / slopes.shape[-2])
    factor = curvature.factor * slopes.mean(axis=-2)[..., None]
    diagonal = curvature.full_diagonal() * np.mean(slopes**2, axis=-2)
    return Factored(factor, np.maximum(diagonal - np.sum(factor**2, axis=-1), 0))


def _shrunk(moment: Moment, share: float, floor: float = 0.0) -> Moment:
    diagonal = moment.full_diagonal()
    rest = share * diagonal + floor * diagonal.mean(axis=-1, keepdims=True)
    return moment.scaled(1 - share).plus(Factored.of_diagonal(rest))
