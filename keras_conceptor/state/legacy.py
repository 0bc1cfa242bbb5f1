"""Upgrading the arrays of older files as they load. No other module knows what a version held.

Format 1 has a matrix's frozen weights as `frozen_kernel` and `frozen_bias`, its moments as they
were summed, and a few facts about the model in the model's own store. Format 2 has one Gaussian
for each class's features, and statistics that are not blurred.
"""

import dataclasses

import numpy as np

from keras_conceptor.algebra import mixtures
from keras_conceptor.algebra.features import point
from keras_conceptor.algebra.mixtures import Component, Counts
from keras_conceptor.algebra.moments import Layout, Whole
from keras_conceptor.state import records
from keras_conceptor.state.records import Arrays

_MOMENTS = ("inputs", "probes", "outputs", "curvature")
_MODEL_KEYS_OF_1 = {"format_version", "tasks", "initial_rate", "head_widths", "trainable", "seeds"}


def upgrade_config(config: dict[str, object]) -> dict[str, object]:
    """The config of one of the library's layers."""
    return {key: value for key, value in config.items() if key != "task_names"}


def upgrade_layer(arrays: Arrays, budget_mb: float) -> Arrays:
    """What a layer or a model saved. `budget_mb` is the limit on each moment that it has now."""
    arrays = dict(arrays)
    if len(progress := arrays.get("progress", np.zeros(0))) == 5:
        arrays["progress"] = np.append(progress, [progress[0], max(progress[0] - 1, 0)])
    for key in list(arrays):
        if key.endswith("frozen_kernel"):
            prefix = key.removesuffix("frozen_kernel")
            arrays |= records.under(prefix, _site_of_1(records.part(prefix, arrays), budget_mb))
        elif key.endswith("task_weight"):
            arrays.setdefault(key.replace("task_weight", "allowance"), np.array(1.0))
    if classes := records.part("model.summary_classes_", arrays):
        mass = records.from_json(arrays["model.summary_about"])["mass"]
        arrays |= records.under("model.summary_features_0_", _features_of_2(classes, mass))
    for key in [key for key in arrays if key.endswith("_kinds")]:
        guessed = np.zeros(len(arrays[key]), np.uint8)
        arrays.setdefault(key.removesuffix("kinds") + "guessed", guessed)
    return arrays


def split_model_store(arrays: Arrays) -> tuple[Arrays, Arrays]:
    """The model's own weights, and what `manifest` needs of its store."""
    return (
        (records.part("own_", arrays), arrays) if set(arrays) >= _MODEL_KEYS_OF_1 else (arrays, {})
    )


def manifest(layer: Arrays, model: Arrays) -> Arrays:
    """The arrays of a `Manifest`, for a file that has none. Format 1 froze all outside memories.

    Args:
        layer: Those of any of the library's layers.
        model: The second result of `split_model_store`.
    """
    finished, *_, last = layer["progress"].tolist()
    rate = float(model.get("initial_rate", np.nan))
    about = {
        "notes": {"selected": last},
        "sites": [] if finished else None,
        "free_layers": model["trainable"].tolist() if model else [],
        "head_widths": model["head_widths"].tolist() if model else [],
        "seeds": model["seeds"].tolist() if model else [],
        "rates": [{"initial": rate}] if np.isfinite(rate) else [],
    }
    return {"progress": layer["progress"], "names": layer["names"], "about": records.to_json(about)}


def implied_manifest(layer: Arrays) -> Arrays:
    """For a layer in a plain Keras model that stored none. From format 2 on, another layer has."""
    return manifest(layer, {}) if layer["format_version"] == 1 else {}


def _site_of_1(site: Arrays, budget_mb: float) -> Arrays:
    """Its statistics are of today's kind. Each memory had a budget of its own, which it keeps."""
    largest = max(site[name].nbytes for name in ("inputs", "outputs")) / 2**20
    added = {"seed": site["clock"][0], "budget_mb": np.array(max(budget_mb, largest))}
    if not site["task_weight"]:
        return added
    frozen = [site[name] for name in ("frozen_kernel", "frozen_bias") if name in site]
    added |= {f"anchor_{index}": each for index, each in enumerate(frozen)}
    for name in _MOMENTS:
        moment = Layout.of_array(site[name]).decode(site[name])
        added |= records.moment_state(name, moment.astype(np.float32))
    return added


def _features_of_2(classes: Arrays, mass: float) -> Arrays:
    masses = mass * classes["counts"] / classes["counts"].sum()
    points = [point(classes["means"][x], int(x), float(masses[x])) for x in np.flatnonzero(masses)]
    residual = records.moment_state("residual", Whole(classes["covariance"]).astype(np.float32))
    return mixtures.get_state(points) | residual


# A replay memory of format 2 is blurred at its next `consolidate`, so that it opens whole.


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
