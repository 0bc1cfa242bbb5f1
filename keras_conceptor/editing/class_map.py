"""The one operation behind every change of classes: a map from the old ones to the new.

The head, its statistics, the replay memory, the exemplars and the names all follow it.
"""

import dataclasses
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_conceptor.editing import classes, duplicate
from keras_conceptor.layers import RidgeHead
from keras_conceptor.observation import heads
from keras_conceptor.protection import class_names, paths, resizing, structure
from keras_conceptor.protection.anchors import Anchored
from keras_conceptor.protection.outputs import last_layers, live, losses_of
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay import answers, encoding, refit, samples
from keras_conceptor.replay.detectors import Detector
from keras_conceptor.state.continual import Change
from keras_conceptor.state.history import Entry
from keras_conceptor.training import attaching

# The rows on which a merged class is fitted: this many in all, or this many for each class.
_ROWS, _ROWS_PER_CLASS = 8192, 64
# So many samples show how the layer makes the scores.
_FEW = 8


@dataclasses.dataclass(frozen=True)
class Head:
    """The layer whose units are the classes of the output at `index`, for each of any `anchors`."""

    protection: Protection
    layer: keras.Layer
    index: int
    anchors: int | None = None

    @classmethod
    def of(cls, model: keras.Model, output: int | str | None) -> "Head":
        if (protection := attaching.adopt(model)).heads:
            raise ValueError(
                "This model has a head per task. Give new classes one with `begin_task`."
            )
        known = losses_of(protection, 0)
        if output is None and (detector := Detector.of(known)):
            output = live(protection, list(range(len(known))))[detector.output]
        anchored = Anchored.of_output(model, paths.output_index(model, output))
        layer = anchored.layer if anchored else paths.output_layer(model, output)
        if layer is None or not (paths.is_plain_matrix(layer) or isinstance(layer, RidgeHead)):
            raise ValueError(
                f"The output of model '{model.name}' does not come from a RidgeHead, or a Dense "
                "layer or convolution (not quantized, and with no tied weights), so classes cannot "
                "be added to it, or taken from it."
            )
        return cls(
            protection,
            layer,
            paths.output_index(model, output),
            anchored.count if anchored else None,
        )

    @property
    def width(self) -> int:
        return resizing.size_of(self.layer) // (self.anchors or 1)

    @property
    def names(self) -> list[str]:
        return class_names.of_output(self.protection, self.index)

    @property
    def place(self) -> int:
        """Among the outputs that have a loss, as the memory counts them."""
        return live(self.protection, list(range(self.index + 1))).index(self.index)

    def same_as_now(self) -> list[list[int]]:
        """The sources under which nothing changes."""
        return [[each] for each in range(self.width)]


def mapped(
    head: Head, sources: list[list[int]], names: list[str], change: str, old_labelled: bool = False
) -> keras.Model:
    """A copy of the model with other classes.

    Args:
        sources: For each of them, the present classes that it is made of. One with none is new,
            and comes last. One that shares its source starts as that, and has no old rows.
        names: For each of them; empty if they are to have none.
        change: What the history says of it.
    """
    model, is_sigmoid = head.protection.model, classes.are_labels(head.protection.model, head.layer)
    is_gain = [each for each in sources if each] == head.same_as_now()
    if is_gain:
        classes.require_consolidated(model)
    protection = duplicate.duplicate(model)
    place = next(i for i, each in enumerate(resizing.candidates(model)) if each is head.layer)
    head = Head(protection, resizing.candidates(protection.model)[place], head.index, head.anchors)
    entries, gain = protection.state.entries, dict[str, Any](sigmoid=is_sigmoid)
    gain["old_labelled"] = old_labelled
    if not is_gain:
        # What is taken away cannot come back, so this comes before all that `rollback` would undo.
        waiting = protection.state.unsettled
        resizing.match(protection, protection.state.growth[: protection.state.settled])
        known = [[each for each in group if each < head.width] for group in sources]
        order = sorted(range(len(sources)), key=lambda index: not known[index])
        names = [names[index] for index in order] if names else []
        _remake(head, list(filter(None, known)), is_sigmoid)
        gain["old_labelled"] = any(x.get("old_labelled") for x in waiting if x["layer"] == place)
        resizing.match(protection, [*protection.state.growth, *_but(place, waiting)])
    if len(sources) > head.width:
        gain |= {"named": class_names.key_of(protection, head.index)}
        gain |= {"had_names": bool(head.names) or not (names and is_gain)}
        gain |= {"anchors": head.anchors} if head.anchors else {}
        if (detector := Detector.of(losses_of(protection, 0))) and detector.output == head.place:
            gain["first_class"] = detector.first
        resizing.change(protection, head.layer, len(sources) * (head.anchors or 1), **gain)
    if names:
        class_names.store(protection, head.index, names)
    protection.commit(entries=[*entries, Entry(change=change, is_pending=is_gain)])
    duplicate.compile_like(protection.model, model)
    return protection.model


def _but(place: int, changes: list[Change]) -> list[Change]:
    return [each for each in changes if each["layer"] != place]


def _remake(head: Head, sources: list[list[int]], is_sigmoid: bool) -> None:
    """As if the last `consolidate` had ended with these classes."""
    if sources == head.same_as_now():
        return
    if len(sources) < 2 - is_sigmoid:
        raise ValueError("Too few of the classes that the model has learned would be left.")
    protection, layer, places = head.protection, head.layer, np.full(head.width, -1)
    for place, group in enumerate(sources):
        places[group] = place if sources.count(group) == 1 else -1
    is_merged = any(len(group) > 1 for group in sources) and not isinstance(layer, RidgeHead)
    lesson = _lesson(head, sources) if is_merged else None
    resizing.change(protection, layer, len(sources), sources=sources, sigmoid=is_sigmoid)
    state = protection.state
    specs = keras.tree.flatten(outputs := state.output_specs())
    shape, axis = list(specs[head.index].shape), losses_of(protection, 0)[head.index].axis
    shape[axis] = len(sources)
    specs[head.index] = keras.KerasTensor(shape, specs[head.index].dtype)
    protection.commit(
        outputs=keras.saving.serialize_keras_object(keras.tree.pack_sequence_as(outputs, specs)),
        replay=state.replay.with_classes(
            head.place, places, len(sources), not is_sigmoid
        ).as_stored(),
        settled=len(state.growth),
    )
    if isinstance(layer, RidgeHead):
        layer.solve()
    elif lesson is not None:
        loss = losses_of(protection, 0)[head.index]
        heads.assign(layer, lesson.start)
        heads.assign(layer, refit.solve(protection, layer, lesson.reading, loss, lesson.rows, None))
        for site in structure.matrices_of(layer):
            site.settle(site.live_values(), [])


class _Lesson(NamedTuple):
    """What a layer with merged classes is fitted to, since no one column gives their sum."""

    reading: heads.Head
    start: np.ndarray
    rows: refit.OldRows


def _lesson(head: Head, sources: list[list[int]]) -> _Lesson:
    """Features like the old ones, with the sum of the old probabilities as each class's target."""
    protection, layer, place = head.protection, head.layer, head.place
    memory, loss = protection.state.replay, losses_of(protection, 0)[head.index]
    is_solvable = last_layers(protection)[place] is layer and refit.is_free(layer) and loss.aligned
    reading, rng = None, np.random.default_rng(0)
    if is_solvable and place in memory.features and memory.components:
        examples = memory.draw(memory.masses, _FEW, 1.0, rng)[0]
        said = answers.find(protection, encoding.decode(protection.model, memory.codes, examples))
        matrix = heads.matrix_of(layer)
        reading = heads.Head.of(layer, loss, matrix, said.inputs[place], said.scores[place])
    if reading is None:
        raise ValueError(
            f"Merging refits layer '{layer.name}' on the memory of `TwoSidedRegularizer`. It "
            "cannot without that memory, or under LoRA, CTC, a constraint or a frozen layer. "
            "Remove one of the classes, and teach its examples as the other."
        )
    count = max(_ROWS, _ROWS_PER_CLASS * head.width)
    features, labels, weights = memory.features[place].draw(count, rng, with_guesses=False)
    old = samples.targets_of(loss, reading.scores(features, matrix), head.width, labels)
    if loss.family == "softmax":
        targets = [old[:, group].sum(axis=1) for group in sources]
    else:  # Either label.
        targets = [1 - np.prod(1 - old[:, group], axis=1) for group in sources]
    start = np.stack([matrix[:, group].mean(axis=1) for group in sources], axis=1)
    rows = refit.OldRows(features, np.stack(targets, axis=1), weights, np.ones(len(sources)))
    return _Lesson(reading, start, rows)
