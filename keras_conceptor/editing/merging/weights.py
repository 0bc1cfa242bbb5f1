"""The weights at which the estimated rise of all tasks' losses is least."""

import numpy as np

from keras_conceptor.algebra import quadratics
from keras_conceptor.editing.merging import statistics, terms
from keras_conceptor.editing.merging.family import Family, Member, Part
from keras_conceptor.editing.merging.statistics import Sums
from keras_conceptor.state.site import Site

STEPS = 25
#: The values of one weight, or of one matrix, in each model.
Versions = dict[Member, np.ndarray]


def mean(family: Family, versions: Versions) -> np.ndarray:
    """Exactly their value wherever they agree."""
    first = versions[family.members[0]]
    if all(np.array_equal(first, each) for each in versions.values()):
        return first
    if first.dtype.kind in "biu":  # A counter.
        return np.max(list(versions.values()), axis=0)
    with np.errstate(invalid="ignore"):  # A mask may hold infinity.
        changes = [np.where(versions[x] == first, 0.0, versions[x] - first) for x in family.members]
    return first + np.tensordot(family.shares(), changes, axes=1)


def by_curvature(
    site: Site, shares: dict[Part, Sums], versions: Versions, start: np.ndarray
) -> np.ndarray:
    """For a `DiagonalSite`: each number is the mean weighted by its curvature."""
    curvatures = {part: statistics.numbers(sums, site) for part, sums in shares.items()}
    pull = sum(each * (_centre(part, versions) - start) for part, each in curvatures.items())
    return start + pull / np.maximum(sum(curvatures.values()), 1e-300)


def by_quadratics(
    costs: list[tuple[Part, quadratics.Quadratic]], versions: Versions, start: np.ndarray
) -> np.ndarray:
    """Solves `Σₜ Aₜ (W - Wₜ) Gₜ = 0`, and stays at `start` along directions that no task uses.

    Rows on which all models agree, such as a frozen bias, stay too.
    """
    first, count = next(iter(versions.values())), start.shape[-2]
    differs = np.any([(each != first).any(axis=-1) for each in versions.values()], axis=0)
    is_used = sum(term.inputs.full_diagonal()[..., :count] for _, term in costs) > 0
    rows = np.flatnonzero((differs & is_used).reshape(-1, count).any(axis=0))
    solution = start.astype(np.float64)
    if rows.size:
        kept = {member: each[..., rows, :] for member, each in versions.items()}
        solution[..., rows, :] = quadratics.centre(
            [terms.on_rows(term, rows) for _, term in costs],
            [_centre(part, kept) for part, _ in costs],
            solution[..., rows, :],
            STEPS,
        )
    return solution


def _centre(part: Part, versions: Versions) -> np.ndarray:
    """A task that several models share was kept by each of them, so their mean serves it."""
    return np.array([versions[each] for each in part.holders], np.float64).mean(axis=0)
