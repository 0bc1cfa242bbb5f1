"""Giving a site to each weight of a model that `protect` was called on."""

import dataclasses
import random
import warnings
from typing import Any, Self

import keras

from keras_conceptor import adapters
from keras_conceptor.adapters.blocks import Block
from keras_conceptor.backend import internals
from keras_conceptor.layers.base import TaskLayer
from keras_conceptor.methods import Method
from keras_conceptor.protection import structure
from keras_conceptor.state import guard
from keras_conceptor.state.diagonal_site import DiagonalSite
from keras_conceptor.state.matrix_site import MatrixSite
from keras_conceptor.state.site import Site

# They freeze: while they train, their moving statistics follow the new data, whatever the penalty.
_WRITE_THEIR_WEIGHTS = (keras.layers.BatchNormalization, keras.layers.SpectralNormalization)


@dataclasses.dataclass(frozen=True)
class Coverage:
    """The arguments of `protect`."""

    method: Method
    aperture: float
    budget_mb: float | None
    total_mb: float | None

    def get_config(self) -> dict[str, Any]:
        return {**vars(self), "method": keras.regularizers.serialize(self.method)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**{**config, "method": keras.regularizers.deserialize(config["method"])})

    def extend(self, model: keras.Model) -> None:
        """Protects the trainable weights that have no site yet."""
        chains, layers = structure.followers(model), structure.weighted_layers(model)
        spared = [w for x in layers if isinstance(x, TaskLayer) for w in internals.own_weights(x)]
        for layer in structure.layers_of(model, _WRITE_THEIR_WEIGHTS):
            spared += structure.variables_of(layer)
        left_out = set(map(id, spared))
        for layer in layers:
            for linear in _open_maps(layer):
                if id(linear.kernel) not in left_out:
                    own = linear.kernel.regularizer
                    method = own if isinstance(own, Method) else self.method
                    settings = (self.aperture, self.budget_mb)
                    add_matrix(linear, chains.get(id(layer), []), method, *settings)
        for site in structure.sites_of(model):
            site.bind()  # LoRA may have been turned on since.
        for layer in layers if self.method.weighs_by_loss else ():
            for weight in internals.own_weights(layer):
                if weight.trainable and "float" in weight.dtype and id(weight) not in left_out:
                    if guard.guard_of(weight) is None:
                        add_diagonal(layer, weight, self.method)


def add_matrix(
    linear: adapters.LinearMap,
    followers: list[keras.Layer],
    method: Method,
    aperture: float,
    budget_mb: float | None,
) -> Site:
    block = Block(linear, followers, method.excluded_activations)
    site = MatrixSite(block, method, random.randrange(2**30), aperture, budget_mb)
    site.require_room()
    site.bind()
    return site


def add_diagonal(layer: keras.Layer, weight: keras.Variable, method: Method) -> DiagonalSite:
    site = DiagonalSite(layer, weight, method, 0)
    site.bind()
    return site


def _open_maps(layer: keras.Layer) -> list[adapters.LinearMap]:
    """The layer's matrices, if it trains and they are not protected yet."""
    weights = structure.variables_of(layer)
    if not (adapters.adapted_class(layer) and layer.built and any(w.trainable for w in weights)):
        return []
    try:
        maps = adapters.maps_of(layer)
    except adapters.UnsupportedLayer as reason:
        if type(layer) is not keras.layers.RNN and not guard.sites_on(weights):
            warnings.warn(
                f"Layer '{layer.name}' cannot be protected as a matrix: {reason}. What trains in "
                "it is protected weight by weight, or else frozen.",
                stacklevel=6,
            )
        return []
    return [] if guard.sites_on([linear.kernel for linear in maps]) else maps
