"""What is stored in the place of the old data."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from keras_conceptor.algebra import mixtures
from keras_conceptor.algebra.discriminant import Gaussians
from keras_conceptor.algebra.mixtures import Component, Examples
from keras_conceptor.memory import budget, records
from keras_conceptor.memory.records import State
from keras_conceptor.protection import structure
from keras_conceptor.protection.state import Protection
from keras_conceptor.replay.encoding import Code

#: The most of the budget that the summary takes.
SHARE_OF_BUDGET = 1 / 3
# A component of low rank is narrower than its examples, so it is drawn this much wider.
SPREAD = 1.4


@dataclasses.dataclass
class Kept:
    """The user's own examples. `marks` has the head, label and priority of each."""

    examples: Examples
    marks: np.ndarray


@dataclasses.dataclass
class ReplayMemory:
    """All of it is optional: a model may have inputs or outputs that it cannot describe.

    Attributes:
        codes: How the inputs are encoded.
        components: The mixture that describes them.
        bounds: The least and the largest value of each number.
        distance: How far the model sees the mixture's draws from real inputs, relative to the
            distance between classes.
        gaussians: The classes of a shared output layer, by `Answers.context`.
        margins: Quantiles of how near the old predictions were to changing.
        softness: The rise of the loss for a change of every logit by 1, over the loss's scale.
        mass: The sum of the weights of the tasks.
    """

    codes: list[Code] = dataclasses.field(default_factory=list)
    components: list[Component] = dataclasses.field(default_factory=list)
    bounds: np.ndarray | None = None
    distance: float = 0.0
    gaussians: Gaussians | None = None
    margins: list[float] = dataclasses.field(default_factory=list)
    softness: float = 0.0
    mass: float = 0.0
    kept: Kept | None = None

    @classmethod
    def of(cls, protection: Protection) -> Self:
        return cls.from_state(protection.summary) if protection.summary else cls()

    def draw(
        self, weights: np.ndarray, count: int, spread: float, rng: np.random.Generator
    ) -> tuple[Examples, np.ndarray]:
        """Look-alikes of old inputs, with the head and the label of each."""
        examples, source = mixtures.draw(self.components, weights, count, spread, rng)
        assert self.bounds is not None
        np.clip(examples.numbers, *self.bounds, out=examples.numbers)
        return examples, np.array([(each.head, each.label) for each in self.components])[source]

    @property
    def masses(self) -> np.ndarray:
        return np.array([each.mass for each in self.components])

    def get_state(self) -> State:
        small = ("codes", "distance", "margins", "softness", "mass")
        state = {"about": records.to_json({name: getattr(self, name) for name in small})}
        state |= records.under("mixture_", mixtures.get_state(self.components))
        if self.components and self.bounds is not None:
            state["bounds"] = self.bounds
        if self.gaussians is not None:
            state |= {f"classes_{k}": v.astype(np.float32) for k, v in vars(self.gaussians).items()}
        if self.kept is not None:
            state |= {"kept_marks": self.kept.marks, "kept_numbers": self.kept.examples.numbers}
            state |= {f"kept_sequence_{i}": x for i, x in enumerate(self.kept.examples.sequences)}
        return state

    @classmethod
    def from_state(cls, state: Mapping[str, np.ndarray]) -> Self:
        found: dict[str, Any] = {**records.from_json(state["about"]), "bounds": state.get("bounds")}
        if classes := records.part("classes_", state):
            found["gaussians"] = Gaussians(**{k: v.astype(np.float64) for k, v in classes.items()})
        if "kept_marks" in state:
            sequences = records.part("kept_sequence_", state)
            ordered = [sequences[str(index)] for index in range(len(sequences))]
            found["kept"] = Kept(Examples(state["kept_numbers"], ordered), state["kept_marks"])
        return cls(components=mixtures.from_state(records.part("mixture_", state)), **found)


def total_bytes(protection: Protection) -> float:
    """The budget for all statistics."""
    given = [each.total_mb for _, each in protection.coverages() if each.total_mb]
    return 2**20 * (sum(given) or budget.default_total_mb(structure.variables_of(protection.model)))


def stored_bytes(protection: Protection) -> int:
    return sum(
        each.nbytes for key, each in protection.summary.items() if not key.startswith("kept_")
    )


def kept_count(protection: Protection) -> int:
    return len(protection.summary.get("kept_marks", ()))
