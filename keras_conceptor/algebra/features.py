"""The inputs of an output layer as a mixture of Gaussians, which follows a trunk that moves."""

from __future__ import annotations

import dataclasses

import numpy as np

from keras_conceptor.algebra import mixtures
from keras_conceptor.algebra.mixtures import Component, Examples
from keras_conceptor.algebra.moments import Factored, Moment, Whole

# The share of the mean variance that is added to every direction before inverting. With less, many
# updates grow large weights where the features hardly vary, which amplify the noise of each step.
SHRINKAGE = 0.05


@dataclasses.dataclass(frozen=True)
class Transport:
    """The affine map that best turns features before an update into those after it.

    This is semantic drift compensation (Yu and others, 2020), with a linear map for the drift.

    Attributes:
        noise: Rows whose outer products add up to the covariance of what the map misses.
    """

    turn: np.ndarray
    offset: np.ndarray
    noise: np.ndarray

    @classmethod
    def between(
        cls, before: np.ndarray, after: np.ndarray, weights: np.ndarray | None = None
    ) -> Transport | None:
        """`None` if nothing moved. With few rows, most directions are left as they are."""
        if np.allclose(before, after, rtol=1e-4, atol=1e-5 * np.abs(before).max()):
            return None
        shares = np.ones(len(before)) if weights is None else weights.astype(np.float64)
        shares = (shares / shares.sum()).astype(np.float32)
        start, end, root = shares @ before, shares @ after, np.sqrt(shares)[:, None]
        source, target = root * (before - start), root * (after - end)
        gram = _shrunk(source.T @ source, max(SHRINKAGE / 3, len(start) * (shares @ shares) / 10))
        turn = np.eye(len(start)) + np.linalg.solve(gram, source.T @ (target - source))
        missed = target - source @ turn.astype(np.float32)
        noise = Whole(missed.T @ missed).factored().factor.T
        return cls(*(each.astype(np.float32) for each in (turn, end - start @ turn, noise)))

    def __call__(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Moves what `FeatureMixture.draw` gave, and keeps its pairs opposite."""
        noise = rng.standard_normal((len(rows) // 2, len(self.noise)), np.float32) @ self.noise
        return rows @ self.turn + self.offset + np.vstack([noise, -noise])


@dataclasses.dataclass(frozen=True)
class FeatureMixture:
    """Components of low rank, and one covariance for all that their directions leave out."""

    components: list[Component]
    residual: Moment

    @classmethod
    def of(
        cls, rows: np.ndarray, labels: np.ndarray, masses: np.ndarray, most: int
    ) -> FeatureMixture:
        """Up to `most` components a class. `masses` is what each row counts."""
        components, rests = [], [rows[:0]]
        for each, members in mixtures.describe(Examples(rows, []), labels, masses, most, 0):
            components.append(each)
            rests.append(mixtures.rest_of(each, rows[members]))
        rest = np.vstack(rests).astype(np.float64)
        residual: Moment = Whole(rest.T @ rest / max(len(rest), 1))
        if (rank := len(mixtures.originals([rest])) // mixtures.MIN_ROWS) < residual.rank:
            residual = residual.truncated(rank)
        return cls(components, residual)

    @classmethod
    def of_gaussian(cls, mean: np.ndarray, covariance: Moment, mass: float) -> FeatureMixture:
        return cls([point(mean, -1, mass)], covariance)

    @property
    def mass(self) -> float:
        return sum(each.mass for each in self.components)

    @property
    def dim(self) -> int:
        return len(self.residual.full_diagonal())

    def scaled(self, factor: float) -> FeatureMixture:
        return FeatureMixture(mixtures.scaled(self.components, factor), self.residual)

    def plus(self, other: FeatureMixture) -> FeatureMixture:
        share = self.mass / (self.mass + other.mass or 1)
        residual = self.residual.scaled(share).plus(other.residual.scaled(1 - share))
        return FeatureMixture([*self.components, *other.components], residual)

    def take(self, index: np.ndarray) -> FeatureMixture:
        """Features by index. An index of -1 makes a new one, which is always 0."""
        components = [
            dataclasses.replace(
                x, mean=x.mean[index] * (index >= 0), factor=x.factor[:, index] * (index >= 0)
            )
            for x in self.components
        ]
        return FeatureMixture(components, self.residual.take(index))

    def moved(self, transport: Transport | None) -> FeatureMixture:
        if transport is None:
            return self
        turn, noise = transport.turn, transport.noise
        components = [
            dataclasses.replace(x, mean=x.mean @ turn + transport.offset, factor=x.factor @ turn)
            for x in self.components
        ]
        return FeatureMixture(
            components, Whole(self.residual.times(turn.T) @ turn + noise.T @ noise)
        )

    def within(self, size: float) -> FeatureMixture:
        """Cut down towards `size` bytes. Every class keeps its mean, whatever that takes."""
        residual, floats = self.residual, size / 8
        if self.dim * (self.dim + 1) / 2 <= floats:
            residual = Whole(residual.dense())
        elif residual.rank > (rank := max(int(floats / self.dim) - 1, 0)):
            residual = residual.truncated(rank)
        return FeatureMixture(mixtures.shrink(self.components, size / 2), residual)

    def with_class(
        self, label: int, mass: float, logit: np.ndarray, level: float
    ) -> FeatureMixture:
        """Adds a class that is known only by its weights: the likeliest point at that level.

        Args:
            logit: The weights of the class's logit, relative to the mean of the others.
            level: Their product with the class's mean.
        """
        mean, covariance = np.zeros(self.dim), np.eye(self.dim)
        if self.components:
            shares = np.array([each.mass for each in self.components]) / (self.mass or 1)
            mean = shares @ [each.mean for each in self.components]
            pairs = zip(shares, self.components, strict=True)
            rows = np.vstack([s**0.5 * np.vstack([x.mean - mean, x.factor]) for s, x in pairs])
            covariance = _shrunk(self.residual.dense() + rows.T @ rows, SHRINKAGE)
        way = covariance @ logit
        component = point(mean + way * (level - mean @ logit) / (way @ logit or 1), label, mass)
        return FeatureMixture([*self.components, component], self.residual)

    def draw(
        self, count: int, rng: np.random.Generator, with_guesses: bool = True
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Rows, labels, and weights that add up to 1. Light components get extra rows.

        The second half mirrors the first about each component's mean (antithetic sampling). With
        more features than rows a class, the error of its mean would rival the distance to the next.
        """
        masses = np.array([each.mass for each in self.components]) + 1e-30
        count = max(count // 2, 3 * len(masses))  # So that none is missed.
        odds = masses / masses.sum() + 1 / len(masses)
        examples, source = mixtures.draw(self.components, odds, count, 1.0, rng)
        residual = self.residual.factored().astype(np.float32)
        rows = (
            examples.numbers + rng.standard_normal((count, residual.rank), "f") @ residual.factor.T
        )
        if residual.diagonal.any():
            rows += np.sqrt(residual.diagonal) * rng.standard_normal(rows.shape, "f")
        means = np.array([each.mean for each in self.components])
        rows, source = np.vstack([rows, 2 * means[source] - rows]), np.tile(source, 2)
        weights = masses[source] / np.bincount(source)[source]
        labels = np.array([x.label if with_guesses else x.known_label for x in self.components])[
            source
        ]
        return rows, labels, weights / weights.sum()


def point(mean: np.ndarray, label: int, mass: float) -> Component:
    """A component with no directions of its own."""
    return Component(0, label, mass, mean.astype("f"), np.zeros((0, len(mean)), "f"), [], [])


def gaussian(moment: Moment) -> tuple[np.ndarray, Factored]:
    """The mean (as a row) and the covariance of inputs that end in the constant 1, without it."""
    moment = moment.factored()
    total = moment.full_diagonal()[..., -1:]
    total = np.where(total > 0, total, 1)
    factor = moment.factor / np.sqrt(total[..., None])
    factor, constant = factor[..., :-1, :], factor[..., -1:, :]
    mean = factor @ constant.mT
    return mean.mT, Factored(factor - mean @ constant, moment.diagonal[..., :-1] / total)


def whitening(covariance: np.ndarray, shrinkage: float) -> np.ndarray:
    """Rows with that covariance, times this, have the identity for theirs."""
    return np.linalg.inv(np.linalg.cholesky(_shrunk(covariance, shrinkage))).T


def _shrunk(matrix: np.ndarray, share: float) -> np.ndarray:
    return matrix + share * (np.trace(matrix) / len(matrix) or 1.0) * np.eye(len(matrix))
