"""Opening what format version 1 saved of a model. `memory/migration.py` converts its sites."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_conceptor import _keras, backend
from keras_conceptor.memory import records
from keras_conceptor.memory.progress import Progress
from keras_conceptor.memory.records import State
from keras_conceptor.protection import freezing, optimizers, structure
from keras_conceptor.protection.state import Notes, Protection

#: What a Conceptor model of that version kept beside its layers, apart from its own weights.
_MODEL_KEYS = ("format_version", "tasks", "initial_rate", "head_widths", "trainable", "seeds")


def read_model_store(model: keras.Model, saved: State) -> State:
    """The model's own store in today's form. That version's keys are kept for `set_state`."""
    if not all(key in saved for key in _MODEL_KEYS):
        return saved
    _keras.set_untracked(model, "_protection_version_1", saved)
    return records.part("own_", saved)


def set_state(protection: Protection, progress: Progress) -> None:
    """That version had no sites outside memories, and froze the rest. Plain models saved none."""
    model = protection.model
    saved: Mapping[str, np.ndarray] = vars(model).pop("_protection_version_1", {})
    protection.notes, protection.checkpoint, protection.summary = Notes(), {}, {}
    protection.lineage = {}
    if progress.finished:
        for site in structure.sites_of(model):
            if site.memory is None:
                site.unbind()
        layers = freezing.unguarded_layers(model)
        if len(saved.get("trainable", ())) == len(layers):
            for layer, trainable in zip(layers, saved.get("trainable", ()), strict=True):
                layer.trainable = bool(trainable)
        else:
            freezing.freeze_unguarded(model)
    with backend.variable_scope(model):
        for heads, width in zip(protection.heads, saved.get("head_widths", ()), strict=False):
            heads.resize_open_head(int(width))
    for seed, value in zip(_keras.seed_states(model), saved.get("seeds", ()), strict=False):
        seed.assign(value.astype(seed.dtype))
    if np.isfinite(saved.get("initial_rate", np.nan)):
        for optimizer in optimizers.leaves(model):
            optimizers.rates(optimizer)["initial"] = float(saved["initial_rate"])
            if progress.open is None:
                _end_task_once_loaded(optimizer)
    protection.follow()


def _end_task_once_loaded(optimizer: keras.Optimizer) -> None:
    """Between tasks, the file holds the rate that a callback left."""

    def load_own_variables(store: Any) -> None:
        del vars(optimizer)["load_own_variables"]
        optimizer.load_own_variables(store)
        optimizers.end_task(optimizer)

    _keras.set_untracked(optimizer, "load_own_variables", load_own_variables)
