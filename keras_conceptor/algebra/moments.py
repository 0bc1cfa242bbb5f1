"""Second moments of any width: stored whole, or as a sketch when that would be too large.

Both forms are linear in the data, so batches, tasks and processes combine by addition. Arrays may
have one leading axis, for layers that are several independent matrices (grouped convolutions).
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

MAX_RANK = 256


@dataclass(frozen=True)
class Factored:
    """The positive semidefinite matrix `factor factorᵀ + diag(diagonal)`."""

    factor: np.ndarray
    diagonal: np.ndarray

    def dense(self) -> np.ndarray:
        eye = np.eye(self.diagonal.shape[-1])
        return self.factor @ self.factor.mT + self.diagonal[..., None] * eye

    def full_diagonal(self) -> np.ndarray:
        return np.sum(self.factor**2, axis=-1) + self.diagonal

    def scaled(self, scale: float) -> Factored:
        return Factored(self.factor * np.sqrt(scale), self.diagonal * scale)

    def first(self, dim: int) -> Factored:
        """The moment of the first `dim` coordinates."""
        return Factored(self.factor[..., :dim, :], self.diagonal[..., :dim])

    def spectrum(self) -> np.ndarray:
        """The eigenvalues of all groups, largest first; an estimate if there is a diagonal."""
        values = np.sort(self.diagonal, axis=-1)
        rank = min(self.factor.shape[-2:])
        if rank:
            values[..., -rank:] += np.linalg.eigvalsh(self.factor.mT @ self.factor)[..., -rank:]
        return np.sort(np.maximum(values, 0), axis=None)[::-1]

    def truncated(self, rank: int) -> Factored:
        """The strongest `rank` directions; the diagonal takes up the rest."""
        directions = np.linalg.eigh(self.factor.mT @ self.factor)[1][..., ::-1][..., :rank]
        factor = self.factor @ directions
        return Factored(factor, np.maximum(self.full_diagonal() - np.sum(factor**2, axis=-1), 0))

    def complement(self) -> tuple[np.ndarray, np.ndarray]:
        """`(I + self)⁻¹`, which is NOT of its conceptor, as `diag(d) - B Bᵀ`. Returns `B, d`."""
        diagonal = 1 / (1 + self.diagonal)
        factor = self.factor * diagonal[..., None]
        core = np.eye(factor.shape[-1]) + self.factor.mT @ factor
        return np.linalg.solve(np.linalg.cholesky(core), factor.mT).mT, diagonal

    def keep_free(self, rows: np.ndarray) -> np.ndarray:
        """Projects rows onto the space that this matrix's conceptor leaves free."""
        factor, diagonal = self.complement()
        return rows * diagonal[..., None, :] - rows @ factor @ factor.mT


@dataclass(frozen=True)
class Layout:
    """How one second moment `M` is stored.

    With `rank=None` the array is `M`. Otherwise it is `[M Ω, diag(M)]` for a fixed matrix `Ω` of
    `rank` columns, from which the Nyström formula recovers the strong directions.
    """

    groups: tuple[int, ...]
    dim: int
    rank: int | None = None

    @classmethod
    def within(cls, groups: tuple[int, ...], dim: int, max_floats: float) -> Layout | None:
        """The best layout that takes at most `max_floats` numbers, if there is one."""
        columns = int(max_floats // (dim * np.prod(groups)))
        if columns >= dim:
            return cls(groups, dim)
        return cls(groups, dim, min(columns - 1, MAX_RANK)) if columns >= 2 else None

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.groups, self.dim, self.dim if self.rank is None else self.rank + 1)

    @property
    def factor_width(self) -> int:
        return self.dim if self.rank is None else self.rank

    def of_rows(self, rows: np.ndarray) -> np.ndarray:
        """The sum of `x xᵀ` over rows."""
        if self.rank is None:
            return rows.mT @ rows
        sketch = rows.mT @ (rows @ _test_matrix(self.dim, self.rank))
        return np.concatenate([sketch, np.sum(rows**2, axis=-2)[..., None]], axis=-1)

    def diagonal(self, array: np.ndarray) -> np.ndarray:
        return np.diagonal(array, 0, -2, -1) if self.rank is None else array[..., -1]

    def encode(self, moment: Factored) -> np.ndarray:
        if self.rank is None:
            return moment.dense()
        test = _test_matrix(self.dim, self.rank)
        sketch = moment.factor @ (moment.factor.mT @ test) + moment.diagonal[..., None] * test
        return np.concatenate([sketch, moment.full_diagonal()[..., None]], axis=-1)

    def decode(self, array: np.ndarray) -> Factored:
        """Factors a stored moment. Roots are symmetric, so near arrays give near factors."""
        array = np.asarray(array, np.float64)
        if self.rank is None:
            values, vectors = np.linalg.eigh(array)
            root = (vectors * np.sqrt(np.maximum(values, 0))[..., None, :]) @ vectors.mT
            return Factored(root, np.zeros(array.shape[:-1]))
        sketch, diagonal = array[..., :-1], array[..., -1]
        core = _test_matrix(self.dim, self.rank).T @ sketch
        values, vectors = np.linalg.eigh((core + core.mT) / 2)
        # Below this the eigenvalues are the rounding of float32 storage.
        kept = values > 1e-6 * values[..., -1:]
        inverse_root = np.where(kept, 1 / np.sqrt(np.where(kept, values, 1)), 0)
        factor = sketch @ (vectors * inverse_root[..., None, :]) @ vectors.mT
        return Factored(factor, np.maximum(diagonal - np.sum(factor**2, axis=-1), 0))


@functools.lru_cache(maxsize=16)
def _test_matrix(dim: int, rank: int) -> np.ndarray:
    """Part of the file format, hence `RandomState`, whose stream NumPy never changes."""
    test = np.random.RandomState(0).standard_normal((dim, rank)).astype(np.float32) / dim**0.5
    # The last coordinate of a layer's input is the constant 1: this column keeps the mean exact.
    test[:, :1] = 0
    test[-1:, :1] = 1
    return test
