"""The replay memory of format 2."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from keras_conceptor.algebra import mixtures
from keras_conceptor.algebra.features import FeatureMixture, point
from keras_conceptor.algebra.mixtures import Component, Counts
from keras_conceptor.algebra.moments import Whole


def features(classes: Mapping[str, np.ndarray], mass: float) -> FeatureMixture:
    """It has a count and a mean for each class, and one covariance."""
    masses = mass * classes["counts"] / classes["counts"].sum()
    found = [point(classes["means"][x], int(x), float(masses[x])) for x in np.flatnonzero(masses)]
    return FeatureMixture(found, Whole(classes["covariance"]))


def blurred(components: list[Component], rows: float) -> list[Component]:
    """Without what too few rows stand behind. A mass of 1 is taken to be that many `rows`."""

    def common(tokens: Counts, count: float) -> Counts:
        values = np.where(tokens[1] * count > mixtures.MIN_TEXTS - 0.5, tokens[0], mixtures.RARE)
        values, where = np.unique(values, return_inverse=True)
        return values, np.bincount(where, tokens[1])

    return [
        dataclasses.replace(
            each,
            factor=each.factor[: int(count // mixtures.ROWS_PER_DIRECTION)],
            tokens=[common(x, count) for x in each.tokens],
        )
        for each in components
        if (count := round(each.mass * rows)) >= mixtures.MIN_ROWS
    ]


def bounds(components: list[Component], exact: np.ndarray) -> np.ndarray:
    """Its bounds are single rows' values."""
    means = np.array([each.mean for each in components])
    reach = 3 * np.array([np.linalg.norm(each.factor, axis=0) for each in components])
    wide = np.stack([np.min(means - reach, axis=0), np.max(means + reach, axis=0)])
    return mixtures.rounded(np.clip(wide, *exact))
