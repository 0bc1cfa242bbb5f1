"""Where a model came from, so that `merge` can tell what several models have in common.

A stamp names one `consolidate`. Models that left the same base have its stamps in common.
"""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_conceptor.backend import internals
from keras_conceptor.layers import RidgeHead
from keras_conceptor.layers.base import TaskLayer
from keras_conceptor.protection import structure
from keras_conceptor.protection.protection import Protection
from keras_conceptor.state.matrix_site import MatrixSite
from keras_conceptor.state.records import Arrays
from keras_conceptor.state.site import Site

_NOT_SUMS = ("anchor", "offset", "clock", "seed", "history", "allowance", "budget_mb")


def stock_layers(model: keras.Model) -> list[keras.Layer]:
    """The layers with weights, but for the library's. Copies of a model agree on their order."""
    return [x for x in structure.weighted_layers(model) if not isinstance(x, TaskLayer)]


def stock_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Its own weights without LoRA's, which only some copies may have."""
    return [
        weight for weight in internals.own_weights(layer) if not weight.name.startswith("lora_")
    ]


def values_of(layer: keras.Layer) -> list[np.ndarray]:
    """The values of `stock_weights`, with LoRA folded in unless the kernel is quantized."""
    values = list(map(np.array, stock_weights(layer)))
    if (factors := lora_factors(layer)) and values[0].dtype.kind not in "iu":
        change = layer.lora_alpha / layer.lora_rank * np.matmul(*map(np.array, factors))
        values[0] = values[0] + change.astype(values[0].dtype)
    return values


def lora_factors(layer: keras.Layer) -> list[keras.Variable]:
    return [weight for weight in internals.own_weights(layer) if weight.name.startswith("lora_")]


def keyed_sites(model: keras.Model) -> dict[str, Site]:
    """Each site, under a key that is the same in all copies. It starts with its layer's place."""
    places = {id(layer): place for place, layer in enumerate(stock_layers(model))}
    sites: dict[str, Site] = {}
    for site in structure.sites_of(model):
        # A recurrent layer's kernels belong to its cell, so they come after its own weights.
        weight = list(map(id, stock_weights(site.layer) + site.weights)).index(id(site.weights[0]))
        key = f"{places[id(site.layer)]}_{weight}_{'m' if isinstance(site, MatrixSite) else 'd'}"
        while key in sites:  # The gates of a recurrent layer share a kernel.
            key += "m"
        sites[key] = site
    return sites


def note_origin(protection: Protection) -> None:
    """To be called as `fit` begins."""
    progress = protection.progress
    if not (progress.finished or progress.started or protection.usage.by_hand):
        sums = [_stamp(values_of(layer)) % 2**32 for layer in stock_layers(protection.model)]
        protection.commit(origin=np.array(sums, np.uint32))


def history(protection: Protection) -> np.ndarray:
    """Rows of stamp, task and weight, in order."""
    progress, known = protection.progress, protection.state.history
    if len(known) == (count := progress.consolidations):
        return known
    # The tasks left no stamps here, as when a trunk finished them before it joined this model.
    sites = structure.sites_of(protection.model)
    anchors = [value for site in sites for value in site.anchor]
    ridges = structure.layers_of(protection.model, RidgeHead)
    root = _stamp(anchors or [np.array(ridge.kernel) for ridge in ridges])
    weight = max((site.task_weight for site in sites), default=count) / max(count, 1)
    rows = [(_stamp([root, i]), min(i, progress.finished - 1), weight) for i in range(count)]
    return np.array(rows, np.float64).reshape(-1, 3)


def sums_of(site: Site) -> Arrays:
    return {key: each for key, each in site.get_state().items() if not key.startswith(_NOT_SUMS)}


def ridge_sums(ridge: RidgeHead) -> Arrays:
    state = ridge.get_state()
    return {key: state[key] for key in ridge.empty_sums()}


@contextlib.contextmanager
def recording(
    protection: Protection, weight: float, decay: float, rows: float, data: Iterable[np.ndarray]
) -> Iterator[None]:
    """Around the end of a task. `data` is any statistics that tell its data from other data."""
    earlier, was_pretrained = history(protection) * [1, 1, decay], protection.progress.pretrained
    yield
    layers = structure.weighted_layers(protection.model)
    weights = (_stamp(values_of(layer)) for layer in layers if stock_weights(layer))
    # What a trained model knew is one task, whichever sample of data each copy was shown.
    stamp = _stamp([earlier[:, 0], *weights, *([] if was_pretrained else [rows, *data])])
    protection.commit(history=np.vstack([earlier, [stamp, protection.progress.last, weight]]))


def _stamp(arrays: Iterable[Any]) -> int:
    """48 bits, which a float64 holds exactly."""
    digest = hashlib.blake2b(digest_size=6)
    for array in arrays:
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return int.from_bytes(digest.digest())
