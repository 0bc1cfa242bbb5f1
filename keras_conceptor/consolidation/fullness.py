"""Telling the user that a layer is running out of room."""

import warnings

from keras_conceptor.adapters.convolution import Convolution
from keras_conceptor.adapters.embedding import Lookup
from keras_conceptor.adapters.recurrent import Gates
from keras_conceptor.protection import structure
from keras_conceptor.protection.protection import Protection

NEARLY_FULL = 0.9


class CapacityWarning(UserWarning):
    """A layer has little room left for new tasks."""


def warn_if_full(protection: Protection) -> None:
    sites = structure.matrices_of(protection.model)
    # All of an output layer's few units are always in use, and it learns all the same.
    last = None if protection.heads or not sites else sites[-1]
    quotas = {
        site: float(site.history[protection.progress.finished - 1].mean())
        for site in sites
        if not (site is last and site.method.side == "output")
        if not site.linear.adapter  # A pretrained layer is full, and LoRA needs few directions.
        if not isinstance(site.linear, Lookup)  # Each word has a row of its own to learn in.
    }
    # Early convolutions fill up at once, and new tasks reuse their filters while others have room.
    has_room = any(quota <= NEARLY_FULL for quota in quotas.values())
    for site, quota in quotas.items():
        if quota > NEARLY_FULL and not (has_room and isinstance(site.linear, Convolution | Gates)):
            name = site.layer.name
            remedy = f"Add neurons with `grow(model, '{name}', units)`"
            if site.method.side == "input":
                remedy = "Lower the aperture, `grow` the layer before it"
            warnings.warn(
                f"Layer '{name}' is nearly full: earlier tasks take {quota:.0%} of its "
                f"{site.method.side} space, so new ones will be hard to learn. {remedy}, or let "
                "old tasks fade with `consolidate(..., decay=)`.",
                CapacityWarning,
                stacklevel=5,
            )
