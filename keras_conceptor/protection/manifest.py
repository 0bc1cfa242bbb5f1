"""All that is stored about a model as a whole, for files, copies and undoing."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NotRequired, Self, TypedDict

import keras
import numpy as np

from keras_conceptor import adapters, backend
from keras_conceptor.backend import internals
from keras_conceptor.protection import coverage, freezing, optimizers, resizing, structure
from keras_conceptor.protection.protection import Protection
from keras_conceptor.state import records
from keras_conceptor.state.continual import ContinualState
from keras_conceptor.state.matrix_site import MatrixSite
from keras_conceptor.state.records import Arrays
from keras_conceptor.state.site import Site


class Placement(TypedDict):
    """Where a site is: at one `weight` or one `map` of the layer in that place."""

    layer: int
    method: dict[str, object]
    weight: NotRequired[int]
    map: NotRequired[int]
    aperture: NotRequired[float]


@dataclasses.dataclass(frozen=True)
class Manifest:
    """All but the weights, and what the library's layers hold themselves.

    Attributes:
        site_arrays, sites: Of the sites that no memory holds. With `None` the model keeps its own.
        earlier_values: By place, the weights that have changed since the last `consolidate` and
            that no site anchors, as they were then.
        coverages: For the model and each one in it, the arguments of `protect`.
        frozen_layers, frozen_weights: Whether each is frozen.
        free_layers: If those are not known, whether each layer that nothing guards trains.
        adapters: For each layer with weights, the rank and the alpha of its LoRA.
        head_widths, rates, seeds: For each `TaskHeads`, optimizer and random layer.
    """

    state: ContinualState
    site_arrays: list[Arrays]
    earlier_values: dict[int, np.ndarray]
    sites: list[Placement] | None
    head_widths: Sequence[int]
    rates: Sequence[dict[str, float]]
    seeds: Sequence[list[int]]
    coverages: Sequence[dict[str, object] | None] = ()
    frozen_layers: Sequence[bool] | None = None
    frozen_weights: Sequence[bool] = ()
    free_layers: Sequence[bool] = ()
    adapters: Sequence[list[float] | None] = ()

    @classmethod
    def of(cls, protection: Protection) -> Self:
        model = protection.model
        layers, weights = structure.weighted_layers(model), structure.variables_of(model)
        sites = [site for site in structure.sites_of(model) if site.memory is None]
        nested = [Protection.peek(each) for each in structure.layers_of(model, keras.Model)]
        # Keras folds LoRA into the kernel when it saves, so a file's weights are not the model's.
        folded = {id(w) for x in layers if _adapter_of(x) for w in internals.own_weights(x)}
        earlier = {}
        for place, weight in enumerate(weights):
            value = protection.earlier_values.get(id(weight), (None, None))[1]
            if value is not None and (id(weight) in folded or not np.array_equal(value, weight)):
                earlier[place] = value
        return cls(
            state=protection.state,
            site_arrays=[site.get_state() for site in sites],
            earlier_values=earlier,
            sites=[_placement(site, layers) for site in sites],
            head_widths=[heads.widths()[0] for heads in protection.heads],
            rates=[dict(optimizers.rates(each)) for each in optimizers.leaves(model)],
            seeds=[np.array(seed).tolist() for seed in internals.seed_states(model)],
            coverages=[x.coverage.get_config() if x and x.coverage else None for x in nested],
            frozen_layers=[not layer.trainable for layer in _flagged(model)],
            frozen_weights=[not weight.trainable for weight in weights],
            adapters=[_adapter_of(layer) for layer in layers],
        )

    def to_arrays(self) -> Arrays:
        notes, arrays = self.state.to_file()
        apart = ("state", "site_arrays", "earlier_values", "free_layers")
        about = {name: value for name, value in vars(self).items() if name not in apart}
        arrays["about"] = records.to_json({"notes": notes, **about})
        for index, site in enumerate(self.site_arrays):
            arrays |= records.under(f"site_{index}_", site)
        return arrays | {f"checkpoint_{place}": x for place, x in self.earlier_values.items()}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        about = records.from_json(arrays["about"])
        state = ContinualState.from_file(about.pop("notes"), arrays)
        sites = [records.part(f"site_{i}_", arrays) for i in range(len(about["sites"] or ()))]
        earlier = {int(place): x for place, x in records.part("checkpoint_", arrays).items()}
        return cls(state, sites, earlier, **about)

    def is_of_a_model_around(self, model: keras.Model) -> bool:
        return len(self.coverages) > len(structure.layers_of(model, keras.Model))

    def apply(self, protection: Protection) -> None:
        """Gives the model these tasks, and the widths, flags and sites that go with them."""
        model = protection.model
        if self.frozen_layers is not None and len(self.frozen_layers) != len(_flagged(model)):
            raise structure.other_layers(model)
        protection.commit(inputs=self.state.inputs or protection.state.inputs)
        resizing.match(protection, self.state.growth)
        weights = self._weights_as_saved(model)
        protection.trained, protection.session = None, None
        protection.earlier_values = {
            id(weights[place]): (weights[place], value)
            for place, value in self.earlier_values.items()
        }
        nested = structure.layers_of(model, keras.Model)
        for each, config in zip(nested, self.coverages, strict=False):
            if config is not None or Protection.peek(each):
                Protection.start(each).coverage = (
                    None if config is None else coverage.Coverage.from_config(config)
                )
        self._freeze(model, weights)
        with backend.variable_scope(model):
            for heads, width in zip(protection.heads, self.head_widths, strict=False):
                if heads.built:
                    heads.resize_open_head(width)
            sites = [] if self.sites is None else _sites_like(model, self.sites)
            protection.commit(self.state)
            for site, arrays in zip(sites, self.site_arrays, strict=True):
                site.set_state(arrays)
        if self.frozen_layers is None and protection.progress.finished:
            freezing.freeze_unguarded(model, self.free_layers)
        for seed, value in zip(internals.seed_states(model), self.seeds, strict=False):
            seed.assign(np.array(value, np.int64).astype(seed.dtype))
        protection.follow()
        with backend.variable_scope(model):
            for site in sites:
                site.resume()
        for optimizer, rates in zip(optimizers.leaves(model), self.rates, strict=False):
            optimizers.rates(optimizer).clear()
            optimizers.rates(optimizer).update(rates)

    def _freeze(self, model: keras.Model, weights: list[keras.Variable]) -> None:
        for layer, is_frozen in zip(_flagged(model), self.frozen_layers or (), strict=False):
            layer.trainable = not is_frozen
        for weight, is_frozen in zip(weights, self.frozen_weights, strict=False):
            weight.trainable = not is_frozen
        for layer, adapter in zip(structure.weighted_layers(model), self.adapters, strict=False):
            if _adapter_of(layer) and not adapter:
                internals.own_weights(layer)[0].trainable = False

    def _weights_as_saved(self, model: keras.Model) -> list[keras.Variable]:
        """Turns LoRA on where it was, which no config says of a layer inside another.

        Adapters that the model has and the file has not are left out.
        """
        extra = set()
        for layer, adapter in zip(structure.weighted_layers(model), self.adapters, strict=False):
            if adapter and not _adapter_of(layer):
                with backend.variable_scope(model):
                    layer.enable_lora(*adapter)
            elif _adapter_of(layer) and not adapter:
                extra |= {id(w) for w in internals.own_weights(layer) if w.name.startswith("lora_")}
        internals.list_adapters(model)
        return [weight for weight in structure.variables_of(model) if id(weight) not in extra]


def _flagged(model: keras.Model) -> list[keras.Layer]:
    """The layers whose `trainable` matters, parents first."""
    return [layer for layer in internals.all_layers(model) if structure.variables_of(layer)]


def _adapter_of(layer: keras.Layer) -> list[float] | None:
    return [layer.lora_rank, layer.lora_alpha] if getattr(layer, "lora_enabled", False) else None


def _place(item: object, items: Sequence[object]) -> int:
    return next(index for index, each in enumerate(items) if each is item)


def _placement(site: Site, layers: list[keras.Layer]) -> Placement:
    layer, method = _place(site.layer, layers), keras.regularizers.serialize(site.method)
    if not isinstance(site, MatrixSite):
        weight = _place(site.weights[0], internals.own_weights(site.layer))
        return Placement(layer=layer, method=method, weight=weight)
    siblings = [each for each in structure.matrices_of(site.layer) if each.layer is site.layer]
    return Placement(layer=layer, method=method, map=_place(site, siblings), aperture=site.aperture)


def _sites_like(model: keras.Model, placements: list[Placement]) -> list[Site]:
    """Makes these the model's sites outside memories. Any that it has already are used again."""
    layers = structure.weighted_layers(model)
    present = [site for site in structure.sites_of(model) if site.memory is None]
    if [_placement(site, layers) for site in present] == placements:
        return present
    for site in present:
        site.unbind()
    chains = structure.followers(model)
    maps_of = functools.cache(adapters.maps_of)  # The matrices of one layer know each other.
    sites: list[Site] = []
    for each in placements:
        layer, method = layers[each["layer"]], keras.regularizers.deserialize(each["method"])
        if "weight" in each:
            weight = internals.own_weights(layer)[each["weight"]]
            sites.append(coverage.add_diagonal(layer, weight, method))
        else:
            linear, chain = maps_of(layer)[each["map"]], chains.get(id(layer), [])
            sites.append(coverage.add_matrix(linear, chain, method, each["aperture"], None))
    return sites
