"""Which of the models' tasks are the same ones, and which belong to one model alone."""

import collections
import dataclasses
from collections.abc import Iterable
from typing import Self

import numpy as np

from keras_conceptor.layers import RidgeHead
from keras_conceptor.protection import lineage, structure
from keras_conceptor.protection.protection import Protection
from keras_conceptor.state.matrix_site import MatrixSite
from keras_conceptor.state.records import Arrays

Stamps = frozenset[int]


class Memory:
    """Summed statistics, and the weight in them of each `consolidate`, by its stamp."""

    def __init__(self, history: np.ndarray, unit: float) -> None:
        self.weights = {int(stamp): float(weight) for stamp, _, weight in history}
        self.tasks = {int(stamp): int(task) for stamp, task, _ in history}
        self.stamps, self.unit = frozenset(self.weights), unit

    def mass(self, stamps: Iterable[int]) -> float:
        return sum(self.weights[stamp] for stamp in sorted(stamps))

    def sums(self, key: str) -> Arrays:
        """Those of one site or `RidgeHead`; empty if it has none."""
        raise NotImplementedError


class Member(Memory):
    """One of the models. `label` is what errors call it."""

    def __init__(self, protection: Protection, label: str) -> None:
        super().__init__(lineage.history(protection), protection.state.loss_unit)
        self.protection, self.model, self.label = protection, protection.model, label
        self.layers, self.sites = lineage.stock_layers(self.model), lineage.keyed_sites(self.model)
        ridges = structure.layers_of(self.model, RidgeHead)
        self.ridges = {f"ridge_{index}": ridge for index, ridge in enumerate(ridges)}

    def sums(self, key: str) -> Arrays:
        if key in self.ridges:
            return lineage.ridge_sums(self.ridges[key])
        site = self.sites.get(key)
        return lineage.sums_of(site) if site is not None and site.task_weight else {}

    def matrix(self, key: str) -> MatrixSite:
        site = self.sites[key]
        assert isinstance(site, MatrixSite)
        return site

    def stamps_of(self, task: int) -> list[int]:
        """More than one, if the task was reopened. The first names the task."""
        return [stamp for stamp, each in self.tasks.items() if each == task]


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """The tasks that just these models have.

    Attributes:
        common: All that those models have in common, these tasks included.
        above: The parts that make up the rest of it.
    """

    holders: list[Member]
    stamps: Stamps
    common: Stamps
    above: list["Part"]


@dataclasses.dataclass
class Family:
    """Models to merge.

    Attributes:
        members: In an order that does not depend on the one in which they were given, and without
            any that another one continues.
        ancestors: Earlier states whose sums are known.
        weights: By stamp. A task counts as in the model that has let it decay the least.
        parts: Each `consolidate` is in one. Those of more models come first.
        unit: The scale of the loss in which the merged statistics are kept.
    """

    members: list[Member]
    ancestors: list[Memory]
    weights: dict[int, float]
    parts: list[Part]
    unit: float

    @classmethod
    def of(cls, models: list[Member], base: Member | None) -> Self:
        ranked = {_rank(each): each for each in models}  # A model that is given twice counts once.
        models = [ranked[rank] for rank in sorted(ranked)]
        members = [x for x in models if not any(x.stamps < other.stamps for other in models)]
        ancestors: list[Memory] = [x for x in (base, *models) if x and x not in members]
        weights = {
            stamp: max(each.weights.get(stamp, 0.0) for each in members)
            for member in members
            for stamp in member.weights
        }
        return cls(members, ancestors, weights, _parts(members), max(x.unit for x in members))

    def mass(self, stamps: Iterable[int]) -> float:
        return sum(self.weights[stamp] for stamp in sorted(stamps))

    def sources(self, part: Part) -> list[Memory]:
        """The memories that hold just what the part's models have in common, and have kept it."""
        known = (*self.members, *self.ancestors)
        return [each for each in known if each.stamps == part.common and each.mass(part.stamps)]

    def fair_mass(self, member: Member, stamps: Iterable[int]) -> float:
        """The weight of these tasks, if models that have the same one share it equally."""
        parts = (part for part in self.parts if member in part.holders)
        wanted = frozenset(stamps)
        return sum(self.mass(part.stamps & wanted) / len(part.holders) for part in parts)

    def shares(self) -> np.ndarray:
        """How much each member counts where there are no statistics. They add up to 1."""
        masses = np.array([self.fair_mass(each, each.stamps) for each in self.members])
        return masses / masses.sum()


def _rank(member: Member) -> tuple[float, ...]:
    """Copies of a trained model have one stamp, though each may have seen other inputs."""
    matrices = structure.matrices_of(member.model)
    return (*member.weights, *(float(site.energy("inputs").sum()) for site in matrices))


def _parts(members: list[Member]) -> list[Part]:
    by_holders = collections.defaultdict(set)
    for stamp in (stamp for member in members for stamp in member.weights):
        by_holders[frozenset(i for i, x in enumerate(members) if stamp in x.stamps)].add(stamp)
    parts: dict[frozenset[int], Part] = {}
    for places in sorted(by_holders, key=len, reverse=True):
        holders = [members[place] for place in sorted(places)]
        common = frozenset.intersection(*(each.stamps for each in holders))
        above = [part for others, part in parts.items() if places < others]
        parts[places] = Part(holders, frozenset(by_holders[places]), common, above)
    return list(parts.values())
