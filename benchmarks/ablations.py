"""Patches that take a term or a constant out of the objective, to show what it is worth."""

from typing import Any
from unittest.mock import patch

from keras_conceptor.algebra import features
from keras_conceptor.replay import refit, samples, tally, terms
from keras_conceptor.state.replay_memory import ReplayMemory
from keras_conceptor.state.site import Site
from keras_conceptor.training import refitting

#: By the name of its method. Each is in force during the `fit` of an update.
PATCHES: dict[str, Any] = {
    "no_penalty": patch.object(Site, "scale", lambda *_: 0.0),
    "no_shift": patch.object(tally, "shift", lambda _, new, *rest: 0 * new),
    "no_power": patch.object(tally, "step_weight", lambda size, _: size),
    "no_doubt": patch.object(ReplayMemory, "trust", lambda *_: 1.0),
    "no_pull": patch.object(refit, "PULL", 1e-6),  # It also keeps a division finite.
    "less_shrinkage": patch.object(features, "SHRINKAGE", 0.01),
    "full_novel_rows": patch.object(refitting, "_NOVEL_ROWS", 1.0),
    "full_negatives": patch.multiple(tally, NEGATIVES_POWER=0.0, NEGATIVES_WEIGHT=1.0),
    "no_sureness": patch.object(terms, "SURENESS", 1),
    "no_label_share": patch.object(samples, "LABEL_SHARE", 0.0),
    "half_label_share": patch.object(samples, "LABEL_SHARE", 0.5),
}
