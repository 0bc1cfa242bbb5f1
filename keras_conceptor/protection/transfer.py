"""A `Protection` to and from arrays, for files, copies and undoing."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_conceptor import _keras, backend
from keras_conceptor import sites as adapters
from keras_conceptor.memory import records
from keras_conceptor.memory.matrix import MatrixSite
from keras_conceptor.memory.progress import Progress
from keras_conceptor.memory.records import State
from keras_conceptor.memory.site import Site
from keras_conceptor.protection import coverage, optimizers, snapshot, structure
from keras_conceptor.protection.state import Notes, Protection


def get_state(protection: Protection) -> State:
    """All but the weights and what the library's layers hold themselves."""
    model = protection.model
    layers, weights = structure.weighted_layers(model), structure.variables_of(model)
    sites: list[Site] = [site for site in structure.sites_of(model) if site.memory is None]
    nested = [Protection.peek(each) for each in structure.layers_of(model, keras.Model)]
    about = {
        "notes": vars(protection.notes),
        "sites": [_describe(site, layers) for site in sites],
        "coverages": [x.coverage.get_config() if x and x.coverage else None for x in nested],
        "frozen_layers": [not layer.trainable for layer in _flagged(model)],
        "frozen_weights": [not weight.trainable for weight in weights],
        "adapters": [_adapter_of(layer) for layer in layers],
        "head_widths": [heads.widths()[0] for heads in protection.heads],
        "rates": [optimizers.rates(each) for each in optimizers.leaves(model)],
        "seeds": [np.array(seed).tolist() for seed in _keras.seed_states(model)],
    }
    state = {**protection.progress.get_state(), "about": records.to_json(about)}
    for index, site in enumerate(sites):
        state |= records.under(f"site_{index}_", site.get_state())
    # Keras folds LoRA into the kernel when it saves, so there a file's weights are not the model's.
    folded = {id(w) for x in layers if getattr(x, "lora_enabled", 0) for w in _keras.own_weights(x)}
    for index, weight in enumerate(weights):
        value = protection.checkpoint.get(id(weight), (None, None))[1]
        if value is not None and (id(weight) in folded or not np.array_equal(value, weight)):
            state[f"checkpoint_{index}"] = value
    state |= records.under("lineage_", protection.lineage)
    return state | records.under("summary_", protection.summary)


def notes_in(state: Mapping[str, np.ndarray]) -> Notes:
    return Notes(**records.from_json(state["about"])["notes"])


def other_layers(model: keras.Model) -> ValueError:
    return ValueError(
        f"Model '{model.name}' does not have the layers of the one that was saved. Build it as it "
        "was then."
    )


def set_state(protection: Protection, state: Mapping[str, np.ndarray]) -> None:
    model, about = protection.model, records.from_json(state["about"])
    if len(about["frozen_layers"]) != len(_flagged(model)):
        raise other_layers(model)
    weights = _weights_as_saved(model, about["adapters"])
    protection.ledger.progress = Progress.from_state(state)
    protection.notes, protection.trained = Notes(**about["notes"]), None
    protection.summary = records.part("summary_", state)
    protection.lineage = records.part("lineage_", state)
    saved = records.part("checkpoint_", state)
    protection.checkpoint = {id(weights[int(i)]): (weights[int(i)], x) for i, x in saved.items()}
    for each, config in zip(
        structure.layers_of(model, keras.Model), about["coverages"], strict=False
    ):
        if config is not None or Protection.peek(each):
            Protection.start(each).coverage = config and coverage.Coverage.from_config(config)
            Protection.start(each).ledger = protection.ledger
    for layer, is_frozen in zip(_flagged(model), about["frozen_layers"], strict=True):
        layer.trainable = not is_frozen
    for weight, is_frozen in zip(weights, about["frozen_weights"], strict=False):
        weight.trainable = not is_frozen
    for layer, adapter in zip(structure.weighted_layers(model), about["adapters"], strict=False):
        if _adapter_of(layer) and not adapter:
            _keras.own_weights(layer)[0].trainable = False
    with backend.variable_scope(model):
        for heads, width in zip(protection.heads, about["head_widths"], strict=True):
            if heads.built:
                heads.resize_open_head(width)
        for index, site in enumerate(_sites_like(model, about["sites"])):
            site.ledger = protection.ledger
            site.set_state(records.part(f"site_{index}_", state))
            if protection.progress.open is not None:
                site.refresh()
    for seed, value in zip(_keras.seed_states(model), about["seeds"], strict=False):
        seed.assign(np.array(value, np.int64).astype(seed.dtype))
    protection.follow()
    for optimizer, rates in zip(optimizers.leaves(model), about["rates"], strict=False):
        optimizers.rates(optimizer).clear()
        optimizers.rates(optimizer).update(rates)


def all_or_nothing(protection: Protection) -> contextlib.AbstractContextManager[Any]:
    """Puts everything back if the block fails or is interrupted."""
    return snapshot.all_or_nothing(protection.model)


def _flagged(model: keras.Model) -> list[keras.Layer]:
    """The layers whose `trainable` matters, parents first."""
    return [layer for layer in _keras.all_layers(model) if structure.variables_of(layer)]


def _adapter_of(layer: keras.Layer) -> list[float] | None:
    return [layer.lora_rank, layer.lora_alpha] if getattr(layer, "lora_enabled", False) else None


def _weights_as_saved(model: keras.Model, saved: list[Any]) -> list[keras.Variable]:
    """Turns LoRA on where it was, which no config says of a layer inside another.

    Adapters that the model has and the file has not are left out.
    """
    extra = set()
    for layer, adapter in zip(structure.weighted_layers(model), saved, strict=False):
        if adapter and not _adapter_of(layer):
            with backend.variable_scope(model):
                layer.enable_lora(*adapter)
        elif _adapter_of(layer) and not adapter:
            extra |= {id(w) for w in _keras.own_weights(layer) if w.name.startswith("lora_")}
    _keras.list_adapters(model)
    return [weight for weight in structure.variables_of(model) if id(weight) not in extra]


def _place(item: Any, items: list[Any]) -> int:
    return next(index for index, each in enumerate(items) if each is item)


def _describe(site: Site, layers: list[keras.Layer]) -> dict[str, Any]:
    about = {
        "layer": _place(site.layer, layers),
        "method": keras.regularizers.serialize(site.method),
    }
    if not isinstance(site, MatrixSite):
        return {**about, "weight": _place(site.weights[0], _keras.own_weights(site.layer))}
    siblings = [each for each in structure.matrices_of(site.layer) if each.layer is site.layer]
    return {**about, "map": _place(site, siblings), "aperture": site.aperture}


def _sites_like(model: keras.Model, described: list[dict[str, Any]]) -> list[Site]:
    """Makes these the model's sites outside memories. Any that it has already are used again."""
    layers = structure.weighted_layers(model)
    present = [site for site in structure.sites_of(model) if site.memory is None]
    known = [_describe(site, layers) for site in present]
    if known == described:
        return present
    for site in present:
        site.unbind()
    chains = structure.followers(model)
    maps_of = functools.cache(adapters.maps_of)  # The matrices of one layer know each other.
    sites: list[Site] = []
    for about in described:
        layer, method = layers[about["layer"]], keras.regularizers.deserialize(about["method"])
        if "weight" in about:
            weight = _keras.own_weights(layer)[about["weight"]]
            sites.append(coverage.add_diagonal(layer, weight, method))
        else:
            linear, chain = maps_of(layer)[about["map"]], chains.get(id(layer), [])
            sites.append(coverage.add_matrix(linear, chain, method, about["aperture"], None))
    return sites
