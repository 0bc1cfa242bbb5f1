"""What a layer's own statistics miss, because a new task moves the whole model at once.

Each allowance is added to a task's statistics before they are stored.
"""

import keras
import numpy as np

from keras_conceptor import _keras
from keras_conceptor.algebra.moments import Factored
from keras_conceptor.layers import ConceptorMemory
from keras_conceptor.layers.site import Site
from keras_conceptor.layers.state import State
from keras_conceptor.maps.embedding import Lookup
from keras_conceptor.training import structure

# Probes widen from none to full between these numbers of protected layers before theirs. In
# shallower nets widening costs more room than it saves forgetting.
WIDENING_DEPTHS = (2, 6)


def apply(model: keras.Model, site_means: list[State], coherences: list[float]) -> None:
    """Changes the statistics in place.

    Args:
        model: The model whose sites they belong to.
        site_means: Each site's statistics.
        coherences: For each site, the factor by which a change's effect is larger because its
            positions add up before they are squared.
    """
    sites, depths = structure.sites_of(model), _depths(model)
    # Layers add up in the same way. If all n pulled equally the factor would be n. About
    # half of that fits the forgetting that is measured.
    together = max((len(sites) - 1) / 2, 1)
    for site, means, coherence in zip(sites, site_means, coherences, strict=True):
        means["curvature"] *= together * coherence
        means["loss_scale"] *= together
        amount = float(np.interp(depths.get(id(site), 0), WIDENING_DEPTHS, (0, 1)))
        if amount and not isinstance(site.linear, Lookup):
            means["probes"] = _widened(site, means, amount)


def _widened(site: Site, means: State, amount: float) -> np.ndarray:
    """Probes that also cover where a layer's inputs may move.

    One layer can write into a direction that nothing read, and the next begin to read a direction
    that nothing wrote. Neither change does harm alone, so neither would be penalized.
    In full, half of the probes ignore sensitivity, and white noise doubles their energy.
    """
    layout = site.layouts["probes"]
    total = layout.diagonal(means["probes"])[..., -1:, None]
    probes = (1 - amount / 2) * means["probes"] + amount / 2 * total * means["inputs"]
    spread = np.zeros((*layout.groups, layout.dim))
    energy = layout.diagonal(probes)[..., :-1].mean(axis=-1, keepdims=True)
    spread[..., :-1] = amount * energy
    return probes + layout.encode(Factored(np.zeros((*spread.shape, 0)), spread))


def _depths(model: keras.Model) -> dict[int, int]:
    """By the `id` of a site, the most protected layers that stand on a path to its layer."""
    depths: dict[int, int] = {}

    def after(layer: keras.Layer, depth: int) -> int:
        if isinstance(layer, ConceptorMemory):
            depths.update({id(site): depth for site in layer.sites})
            return depth + 1
        reached: dict[int, int] = {}
        for node in _keras.nodes(layer):
            before = max(
                (reached.get(id(tensor), depth) for tensor in node.input_tensors), default=depth
            )
            reached |= dict.fromkeys(map(id, node.outputs), after(node.operation, before))
        if not reached and isinstance(layer, keras.Layer):  # No graph: take its parts as a chain.
            for inner in _keras.sublayers(layer):
                depth = after(inner, depth)
        return max(reached.values(), default=depth)

    after(model, 0)
    return depths
