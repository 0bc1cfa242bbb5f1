"""All that a model knows of its tasks, beside the statistics in its sites."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NotRequired, Self, TypedDict

import keras
import numpy as np

from keras_conceptor.state import records
from keras_conceptor.state.history import Entry
from keras_conceptor.state.output_loss import OutputLoss
from keras_conceptor.state.progress import Progress
from keras_conceptor.state.records import Arrays
from keras_conceptor.state.replay_memory import ReplayMemory

# The fields that JSON holds as they are, with their keys in a file.
_KEYS = {
    "loss_unit": "unit",
    "own_loss_scale": "own_scale",
    "largest_rows": "rows",
    "curvature_scale": "strength",
    "last_selected": "selected",
    **{name: name for name in ("inputs", "outputs", "growth", "settled", "trunk", "tally")},
    **{name: name for name in ("class_names", "stable")},
}


class Change(TypedDict):
    """One layer's change of neurons, classes or words.

    Attributes:
        layer: Its place among the layers that can change.
        sources: For each class the earlier ones that it is made of, unless it only gains some.
        named: Of a gain of classes that have names, their key in `ContinualState.class_names`.
        had_names: Whether the earlier classes had any.
        anchors: How many times the layer has each class, if it is a head with anchors.
        first_class: The place of that among the channels of a packed output.
    """

    layer: int
    old: int
    new: int
    sources: NotRequired[list[list[int]]]
    named: NotRequired[str]
    had_names: NotRequired[bool]
    anchors: NotRequired[int]
    first_class: NotRequired[int]
    sigmoid: NotRequired[bool]
    old_labelled: NotRequired[bool]
    words: NotRequired[list[str | int]]
    rows: NotRequired[list[int]]
    max_tokens: NotRequired[int | None]


@dataclasses.dataclass(frozen=True, eq=False)
class ContinualState:
    """Nothing in it is ever written into, so keeping an old one is enough to go back to it.

    Attributes:
        progress: Which tasks are finished, open and selected.
        replay: What stands in for the old data.
        losses: By head, how the loss of each output was read. A shared head is 0.
        loss_unit: The scale of the loss in which the statistics are kept; 0 if not known.
        own_loss_scale: The largest first loss that a model with no compiled loss has logged.
        largest_rows: The rows of the largest task, which count as 1; 0 if not known.
        curvature_scale: The factor that `consolidate` last measured for the curvature.
        last_selected: The task that was selected at the last `consolidate`.
        inputs, outputs: The model's, as serialized symbolic tensors.
        growth: The changes of width, in order. The first `settled` were consolidated.
        trunk: The last layer of the frozen part behind which the inputs are described, if any.
        tally: The counts of the open task's labels: see `replay.tally`.
        origin: A checksum of each layer, from before the first task was trained.
        history: The stamp, the task and the present weight of each `consolidate`.
        class_names: By the name of an output, or under "" for a model's only one.
        entries: What `keras_conceptor.history` shows.
        stable: By name, the layers whose outputs are held, with their spread; 0 if not known.
    """

    progress: Progress = Progress()
    replay: ReplayMemory = dataclasses.field(default_factory=ReplayMemory)
    losses: Mapping[int, list[OutputLoss]] = dataclasses.field(default_factory=dict)
    loss_unit: float = 0.0
    own_loss_scale: float = 0.0
    largest_rows: float = 0.0
    curvature_scale: float = 1.0
    last_selected: int = 0
    inputs: object = None
    outputs: object = None
    growth: list[Change] = dataclasses.field(default_factory=list)
    settled: int = 0
    trunk: str | None = None
    tally: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    origin: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.uint32))
    history: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 3)))
    class_names: Mapping[str, list[str]] = dataclasses.field(default_factory=dict)
    entries: list[Entry] = dataclasses.field(default_factory=list)
    stable: Mapping[str, float] = dataclasses.field(default_factory=dict)

    @property
    def unsettled(self) -> list[Change]:
        """The changes of width since the last `consolidate`."""
        return self.growth[self.settled :]

    def without_unsettled(self) -> Self:
        """With the widths, the classes and the record of the last `consolidate`."""
        names = dict(self.class_names)
        for change in (each for each in self.unsettled[::-1] if each.get("named") in names):
            known = names.pop(change["named"])[: change["old"] // change.get("anchors", 1)]
            names |= {change["named"]: known} if change.get("had_names", True) else {}
        entries = [each for each in self.entries if not each.is_pending]
        growth = self.growth[: self.settled]
        return dataclasses.replace(self, growth=growth, class_names=names, entries=entries)

    def input_specs(self) -> Any:
        """Symbolic tensors in the structure of the model's inputs; `None` if not known."""
        return keras.saving.deserialize_keras_object(self.inputs)

    def output_specs(self) -> Any:
        return keras.saving.deserialize_keras_object(self.outputs)

    def to_file(self) -> tuple[dict[str, Any], Arrays]:
        """The part that JSON holds, and the arrays."""
        notes = {key: getattr(self, name) for name, key in _KEYS.items()}
        notes["losses"] = {str(k): list(map(dataclasses.asdict, x)) for k, x in self.losses.items()}
        notes["entries"] = list(map(dataclasses.asdict, self.entries))
        arrays = self.progress.get_state() | records.under("summary_", self.replay.get_state())
        return notes, arrays | {"lineage_origin": self.origin, "lineage_history": self.history}

    @classmethod
    def from_file(cls, notes: Mapping[str, Any], arrays: Arrays) -> Self:
        fields = {name: notes[key] for name, key in _KEYS.items() if key in notes}
        fields["entries"] = [Entry(**each) for each in notes.get("entries", ())]
        lineage, replay = records.part("lineage_", arrays), records.part("summary_", arrays)
        fields |= {name: lineage[name] for name in ("origin", "history") if name in lineage}
        losses = {
            int(k): list(map(OutputLoss.from_json, x)) for k, x in notes.get("losses", {}).items()
        }
        memory = ReplayMemory.from_state(replay) if replay else ReplayMemory()
        return cls(Progress.from_state(arrays), memory, losses, **fields)
