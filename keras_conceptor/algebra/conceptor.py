"""Jaeger's conceptors: soft projections with a Boolean algebra."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from keras_conceptor import _checks

Aperture = float | Literal["auto"]

# Eigenvalues this near to 0 or 1 are rounding errors of a hard projector.
_ROUNDING = 1e-12
# Slack for matrices that come from outside, perhaps through float32.
_SLACK = 1e-6


class Conceptor:
    """A symmetric matrix with eigenvalues in [0, 1] that describes where data lies.

    From data, `C = R (R + aperture**-2 I)**-1`, with `R` the mean of `x xᵀ`. A conceptor is an
    immutable value. It has NOT, OR and AND as `~a`, `a | b` and `a & b`. `a <= b` says whether
    `b` takes in `a`, and `a(x)` projects the rows of `x`.

    ```python
    a = Conceptor.from_data(cats, aperture=4.0)
    b = Conceptor.from_data(dogs, aperture=4.0)
    free = ~(a | b)
    ```
    """

    __slots__ = ("_basis", "_matrix", "_spectrum")
    __array_ufunc__ = None  # `array | conceptor` must fail, not broadcast.

    def __init__(self, matrix: ArrayLike) -> None:
        spectrum, basis = _decompose("matrix", matrix)
        if spectrum[-1] < -_SLACK or spectrum[0] > 1 + _SLACK:
            raise ValueError(
                "`matrix` must have eigenvalues in [0, 1]. "
                f"Received eigenvalues from {spectrum[-1]:.6g} to {spectrum[0]:.6g}."
            )
        self._set(spectrum, basis)

    @classmethod
    def from_data(cls, x: ArrayLike, aperture: Aperture = 4.0) -> Conceptor:
        """The conceptor of the rows of `x`. `aperture="auto"` takes `best_aperture`."""
        return Correlation().update(x).conceptor(aperture)

    @classmethod
    def from_correlation(cls, correlation: ArrayLike, aperture: Aperture = 4.0) -> Conceptor:
        """The conceptor of data whose mean of `x xᵀ` is `correlation`."""
        energy, basis = _correlation_spectrum(correlation)
        if aperture == "auto":
            aperture = _best_aperture(energy)
        aperture = _checks.number("aperture", aperture, positive=True)
        return cls._from_parts(saturate(energy, aperture), basis)

    @classmethod
    def _from_parts(cls, spectrum: np.ndarray, basis: np.ndarray) -> Conceptor:
        conceptor = cls.__new__(cls)
        conceptor._set(spectrum, basis)
        return conceptor

    def _set(self, spectrum: np.ndarray, basis: np.ndarray) -> None:
        self._spectrum = np.clip(spectrum, 0.0, 1.0)
        self._basis = basis
        matrix = (basis * self._spectrum) @ basis.T
        self._matrix = (matrix + matrix.T) / 2
        self._spectrum.flags.writeable = self._matrix.flags.writeable = False

    @property
    def matrix(self) -> np.ndarray:
        return self._matrix.view()

    @property
    def spectrum(self) -> np.ndarray:
        """The eigenvalues, largest first."""
        return self._spectrum.view()

    @property
    def dim(self) -> int:
        return len(self._spectrum)

    @property
    def quota(self) -> float:
        """The share of the space that is taken, from 0 to 1: the mean eigenvalue."""
        return float(self._spectrum.mean())

    def __invert__(self) -> Conceptor:
        return self._from_parts(1 - self._spectrum[::-1], self._basis[:, ::-1])

    def __and__(self, other: Conceptor) -> Conceptor:
        if not self._accepts(other):
            return NotImplemented
        # (A⁻¹ + B⁻¹ - I)⁻¹ = A (A + B - BA)⁻¹ B. The middle factor is singular only where both
        # conceptors vanish, so its pseudo-inverse gives the limit for singular ones.
        a, b = self._matrix, other._matrix
        left, values, right = np.linalg.svd(a + b - b @ a)
        kept = values > _ROUNDING
        product = (a @ right[kept].T / values[kept]) @ (left[:, kept].T @ b)
        return self._from_parts(*_decompose("matrix", (product + product.T) / 2))

    def __or__(self, other: Conceptor) -> Conceptor:
        if not self._accepts(other):
            return NotImplemented
        return ~(~self & ~other)

    def __le__(self, other: Conceptor) -> bool:
        """Whether `other - self` is positive semidefinite, up to rounding. A partial order."""
        if not self._accepts(other):
            return NotImplemented
        return bool(np.linalg.eigvalsh(other._matrix - self._matrix)[0] >= -1e-9)

    def __lt__(self, other: Conceptor) -> bool:
        if not self._accepts(other):
            return NotImplemented
        return self <= other and not other <= self

    def __eq__(self, other: object) -> bool:
        """Equality up to rounding: each is `<=` the other."""
        if not isinstance(other, Conceptor):
            return NotImplemented
        return self.dim == other.dim and self <= other <= self

    def __hash__(self) -> int:
        return hash(self.dim)  # Anything finer would part conceptors that are equal up to rounding.

    def adapt(self, factor: float) -> Conceptor:
        """The conceptor of the same data at `factor` times the aperture.

        Eigenvalues of 0 and 1 stay. A factor of 0 or infinity gives a hard projector.
        """
        spectrum = self._spectrum.copy()
        spectrum[spectrum < _ROUNDING] = 0.0
        spectrum[spectrum > 1 - _ROUNDING] = 1.0
        soft = (spectrum > 0) & (spectrum < 1)
        if factor == math.inf:
            spectrum[soft] = 1.0
        else:
            energy = spectrum[soft] / (1 - spectrum[soft])
            spectrum[soft] = saturate(energy, _checks.number("factor", factor))
        return self._from_parts(spectrum, self._basis)

    def similarity(self, other: Conceptor) -> float:
        """`tr(AB) / (‖A‖ ‖B‖)`: 1 for equal conceptors, 0 for orthogonal or empty ones."""
        if not self._accepts(other):
            raise TypeError(f"`other` must be a Conceptor. Received: {type(other).__name__}")
        norms = np.linalg.norm(self._spectrum) * np.linalg.norm(other._spectrum)
        return float(np.clip(np.vdot(self._matrix, other._matrix) / norms, 0, 1)) if norms else 0.0

    def evidence(self, x: ArrayLike) -> np.ndarray:
        """`xᵀ C x` for each row of `x`: how much of its energy lies inside the conceptor."""
        return np.sum(self(x) * np.asarray(x, np.float64), axis=-1)

    def __call__(self, x: ArrayLike) -> np.ndarray:
        """Projects each row of `x`."""
        rows = np.asarray(x, np.float64)
        if rows.shape[-1:] != (self.dim,):
            raise ValueError(f"`x` must have rows of length {self.dim}. Received: {rows.shape}")
        return rows @ self._matrix

    def __repr__(self) -> str:
        return f"<Conceptor dim={self.dim} quota={self.quota:.3f}>"

    def _accepts(self, other: object) -> bool:
        if isinstance(other, Conceptor) and other.dim != self.dim:
            raise ValueError(f"Conceptors must be of one size. Received: {self.dim}, {other.dim}")
        return isinstance(other, Conceptor)


class Correlation:
    """The mean of `x xᵀ`, gathered batch by batch.

    ```python
    correlation = Correlation()
    for batch in batches:
        correlation.update(batch)
    conceptor = correlation.conceptor(aperture="auto")
    ```
    """

    def __init__(self) -> None:
        self.count = 0
        self._sum: np.ndarray | None = None

    def update(self, x: ArrayLike) -> Correlation:
        """Adds the rows of `x`. A batch that is refused changes nothing."""
        rows = np.asarray(x, np.float64)
        if rows.ndim != 2 or not rows.shape[1]:
            raise ValueError(f"`x` must have shape (samples, features). Received: {rows.shape}")
        if self._sum is not None and rows.shape[1] != len(self._sum):
            raise ValueError(f"`x` must have {len(self._sum)} features. Received: {rows.shape}")
        if not np.isfinite(rows).all():
            raise ValueError("`x` must be finite, but it holds NaN or infinity.")
        self._sum = rows.T @ rows + (0.0 if self._sum is None else self._sum)
        self.count += len(rows)
        return self

    @property
    def matrix(self) -> np.ndarray:
        if self._sum is None or not self.count:
            raise ValueError("A correlation needs at least one sample. Received none.")
        return self._sum / self.count

    def conceptor(self, aperture: Aperture = 4.0) -> Conceptor:
        return Conceptor.from_correlation(self.matrix, aperture)


def best_aperture(x: ArrayLike) -> float:
    """The aperture at which the conceptor of the rows of `x` is most sensitive to the data.

    This is Jaeger's criterion: the peak of `d‖C‖² / d log(aperture)`.
    """
    return _best_aperture(_correlation_spectrum(Correlation().update(x).matrix)[0])


def saturate(energy: np.ndarray, aperture: float) -> np.ndarray:
    """A conceptor's eigenvalues from those of the correlation."""
    scaled = energy * aperture**2
    return scaled / (scaled + 1)


def _best_aperture(energy: np.ndarray) -> float:
    energy = energy[energy > 0]
    if not energy.size:
        raise ValueError("An aperture cannot be chosen for data that is all zero.")
    # A direction's share of the slope, 4 s² (1 - s), peaks where energy * aperture² = 2.
    apertures = np.geomspace(np.sqrt(2 / energy[0]), np.sqrt(2 / energy[-1]), 1000)
    spectra = saturate(np.outer(apertures**2, energy), 1.0)
    return float(apertures[np.argmax(np.sum(spectra**2 * (1 - spectra), axis=1))])


def _correlation_spectrum(correlation: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    energy, basis = _decompose("correlation", correlation)
    if energy[-1] < -10 * _SLACK * abs(energy[0]):
        raise ValueError(
            f"`correlation` must be positive semidefinite. Received eigenvalue {energy[-1]:.6g}."
        )
    noise = energy[0] * len(energy) * np.finfo(np.float64).eps
    return np.where(energy > noise, energy, 0.0), basis


def _decompose(name: str, matrix: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    square = np.asarray(matrix, np.float64)
    if square.ndim != 2 or square.shape[0] != square.shape[1] or not square.size:
        raise ValueError(f"`{name}` must be a square matrix. Received shape {square.shape}.")
    if not np.isfinite(square).all():
        raise ValueError(f"`{name}` must be finite, but it holds NaN or infinity.")
    if np.abs(square - square.T).max() > _SLACK * max(1.0, np.abs(square).max()):
        raise ValueError(f"`{name}` must be symmetric, but it differs from its transpose.")
    values, vectors = np.linalg.eigh((square + square.T) / 2)
    return values[::-1], vectors[:, ::-1]
