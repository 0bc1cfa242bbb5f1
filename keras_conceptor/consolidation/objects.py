"""Finding the objects in a task's scenes. The model's answers do it, whatever form labels have."""

import keras
import numpy as np
from scipy import special

from keras_conceptor.algebra import mixtures
from keras_conceptor.algebra.patches import Layout, Objects
from keras_conceptor.protection.outputs import live, losses_of
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay import answers
from keras_conceptor.replay.detectors import Detector
from keras_conceptor.state.replay_memory import ReplayMemory

# No more scenes are looked at than this, or than have this many numbers in their outputs.
_SCENES, _FLOATS = 2048, 2**24


def in_scenes(
    protection: Protection, memory: ReplayMemory, entries: list[np.ndarray]
) -> tuple[Layout, np.ndarray, np.ndarray, np.ndarray] | None:
    """The layout, the patches, their classes, and the objects for each scene that they stand for.

    `None` unless the model has one image or map of features, and finds classes on a grid over it.
    """
    specs = live(protection, keras.tree.flatten(protection.state.output_specs()))
    if (
        protection.heads
        or [x.ndim for x in entries] != [4]
        or "padding" in memory.codes[0]
        or specs[0].ndim < 4
    ):
        return None
    floats = sum(np.prod([x or 1 for x in each.shape]) for each in specs)
    scenes = entries[0][: int(min(_SCENES, _FLOATS // floats))]
    scenes = scenes[mixtures.originals([scenes])]
    detector = Detector.of(losses_of(protection, 0))
    classes = _classes(protection, detector, answers.find(protection, [scenes]).scores)
    if classes is None or not np.isfinite(scenes).all():
        return None
    found = Objects.of(classes, are_pixels=detector is None)
    layout = memory.layout or found.layout(classes.shape[1:], scenes.shape[1:3])
    if layout is None or not len(found.scenes):
        return None
    rows, labels, counts = found.cut(scenes, layout)
    return layout, rows, labels, counts / len(scenes)


def _classes(
    protection: Protection, detector: Detector | None, scores: list[np.ndarray]
) -> np.ndarray | None:
    """Of each cell, or -1 for the background, which under one softmax is the commonest class."""
    loss = live(protection, losses_of(protection, 0))[0]
    family = detector.family if detector else loss.family
    if family == "other":
        return None
    chances = detector.detections(scores) if detector else special.expit(scores[0])
    if family == "softmax" and not (detector and detector.presence):
        chances = chances if detector else special.softmax(scores[0], -1)
        chances[..., np.bincount(chances.argmax(-1).ravel()).argmax()] = 0
    chances = chances.reshape(*chances.shape[:3], -1, chances.shape[-1]).max(axis=3)  # Of anchors.
    return np.where(chances.max(axis=-1) > 0.5, chances.argmax(axis=-1), -1)
