"""Taking second moments apart. Every result is positive semidefinite."""

import functools
from collections.abc import Iterable

import numpy as np

from keras_conceptor.algebra.moments import Factored, Moment, Whole


def total(moments: Iterable[Moment]) -> Moment:
    return functools.reduce(lambda a, b: a.plus(b), moments)


def minus(whole: Moment, part: Moment) -> Moment:
    """The positive part of the difference, which is all of it if `part` was added to `whole`."""
    diagonal = whole.full_diagonal()
    # In units of each coordinate's spread, so that a small one is not lost beside a large one.
    spread = np.sqrt(np.maximum(diagonal, part.full_diagonal()))[..., None]
    spread = np.where(spread > 0, spread, 1)
    if isinstance(whole, Whole):
        factor = spread * _positive_root((whole.dense() - part.dense()) / spread / spread.mT)
        return Whole(factor @ factor.mT)
    rest = np.maximum(diagonal - part.full_diagonal(), 0)
    if not whole.rank:
        return Factored.of_diagonal(rest)
    basis, both = np.linalg.qr(np.concatenate([whole.factor, part.factored().factor], -1) / spread)
    added, taken = np.split(both, [whole.rank], axis=-1)
    factor = spread * (
        basis @ _positive_root(added @ added.mT - taken @ taken.mT)[..., -whole.rank :]
    )
    # The two may have been cut to other directions, but their diagonals are exact.
    squares = np.sum(factor**2, axis=-1)
    factor *= np.sqrt(np.minimum(rest / np.maximum(squares, 1e-300), 1))[..., None]
    return Factored(factor, np.maximum(rest - squares, 0))


def overlap(moments: list[Moment], size: float) -> Moment:
    """What all the moments have, scaled down to the trace `size` if it has more.

    If each is a common term plus one of its own, this is the common term whenever the others are
    orthogonal to each other, or all in proportion to it.
    """
    overlap = functools.reduce(lambda a, b: minus(a, minus(a, b)), moments)
    return overlap.scaled(min(size / (trace(overlap) or 1.0), 1.0))


def trace(moment: Moment) -> float:
    return float(moment.full_diagonal().sum())


def _positive_root(matrix: np.ndarray) -> np.ndarray:
    """The strongest column is the last."""
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.sqrt(np.maximum(values, 0))[..., None, :]
