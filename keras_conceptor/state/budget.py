"""One budget for all of a model's statistics."""

import math

import keras
import numpy as np

from keras_conceptor.state.matrix_site import INPUT_SIDE, MatrixSite, moment_bytes
from keras_conceptor.state.site import Site

# Small models get this much: their statistics are larger than their weights, and still small.
MIN_TOTAL_MB = 12.0


def default_total_mb(weights: list[keras.Variable]) -> float:
    return max(MIN_TOTAL_MB, sum(math.prod(weight.shape) for weight in weights) / 2**18)


def fit_within(sites: list[Site], size: float) -> None:
    """Cuts moments down to `size` bytes in all. A site with a budget of its own is left alone.

    Moments that a method needs come first. Among them, the directions that hold the largest share
    of their moment per byte are kept; the rest remain as a diagonal, so nothing goes unguarded.
    """
    shared = [s for s in sites if isinstance(s, MatrixSite) and s.budget_mb is None and s.moments]
    size -= sum(site.stored_bytes() for site in sites if not isinstance(site, MatrixSite))
    slots = [(site, name) for site in shared for name in site.moments]
    extras = [(site, name) for site, name in slots if name not in site.method.needs]
    reserve = sum(moment_bytes(site.moments[name], 1) for site, name in extras)
    size -= _cut(
        [(site, name) for site, name in slots if name in site.method.needs], size - reserve
    )
    _cut(extras, size)


def _cut(slots: list[tuple[MatrixSite, str]], size: float) -> int:
    """Returns the bytes that these moments take afterwards."""
    moments = [site.moments[name] for site, name in slots]
    if sum(map(moment_bytes, moments)) > size and moments:
        worth = []
        for moment in moments:
            spectra = moment.spectrum()
            share = spectra.reshape(-1, spectra.shape[-1]).sum(axis=0) / (spectra.sum() or 1)
            worth.append(share[: moment.rank] / spectra.size)

        def ranks(price: float) -> list[int]:
            return [max(int(np.sum(each > price)), 1) for each in worth]

        low, high = -30.0, 0.0
        for _ in range(40):
            middle = (low + high) / 2
            too_large = sum(map(moment_bytes, moments, ranks(10**middle))) > size
            low, high = (middle, high) if too_large else (low, middle)
        for (site, name), moment, rank in zip(slots, moments, ranks(10**high), strict=True):
            if moment_bytes(moment, rank) < moment_bytes(moment):
                cut = moment.truncated(rank, with_mean=name in INPUT_SIDE)
                site.moments = {**site.moments, name: cut.astype(np.float32)}
    return sum(moment_bytes(site.moments[name]) for site, name in slots)
