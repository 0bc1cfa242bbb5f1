"""Where a model stands in its sequence of tasks."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import numpy as np

from keras_conceptor.state import records
from keras_conceptor.state.records import Arrays


@dataclasses.dataclass(frozen=True)
class Progress:
    finished: int = 0
    open: int | None = 0
    selected: int = 0
    #: The weights came trained, so training before `consolidate` would lose what they know.
    pretrained: bool = False
    #: The open task has been trained, so it must not be mistaken for a blank one.
    started: bool = False
    names: tuple[str | None, ...] = ()
    #: More than `finished`, if tasks were reopened.
    consolidations: int = 0
    #: The task that was consolidated last.
    last: int = 0

    @property
    def count(self) -> int:
        """The number of tasks that exist, finished or open."""
        return self.finished + (self.open == self.finished)

    @property
    def moment(self) -> tuple[int, int | None]:
        """Equal for two saves only if no task began or ended between them."""
        return self.consolidations, self.open

    def name(self, task: int) -> str | None:
        return self.names[task] if task < len(self.names) else None

    def index(self, task: int | str) -> int:
        known = [self.name(i) for i in range(self.count)]
        if isinstance(task, str) and task in known:
            return known.index(task)
        if isinstance(task, int | np.integer) and not isinstance(task, bool):
            if 0 <= task < self.count:
                return int(task)
        named = f", named {known}" if any(known) else ""
        raise ValueError(
            f"Unknown task {task!r}. This model has tasks 0 to {self.count - 1}{named}. "
            "`begin_task` opens a new one."
        )

    def require_trainable(self) -> None:
        if self.pretrained:
            raise RuntimeError(
                "The trained weights are not consolidated yet, so training would overwrite what "
                "they know. Call `model.consolidate(old_x)` first. If they hold nothing worth "
                "keeping, use `protect(model, trained=False)`."
            )
        if self.open is None:
            raise RuntimeError(
                "No task is open. A plain Keras model, or a training loop of your own, needs "
                "`keras_conceptor.begin_task(model)` before it trains on the next task. `fit` "
                "also takes the `BeginTask` callback."
            )

    def get_state(self) -> Arrays:
        current = -1 if self.open is None else self.open
        numbers = (self.finished, current, self.selected, self.pretrained, self.started)
        numbers_too = (self.consolidations, self.last)
        return {
            "progress": np.array([*numbers, *numbers_too], np.int64),
            "names": records.to_json([self.name(task) for task in range(self.count)]),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, np.ndarray]) -> Self:
        *numbers, consolidations, last = state["progress"].tolist()
        finished, current, selected, pretrained, started = numbers
        names = tuple(records.from_json(state["names"]))
        current = None if current < 0 else current
        flags = (bool(pretrained), bool(started))
        return cls(finished, current, selected, *flags, names, consolidations, last)
