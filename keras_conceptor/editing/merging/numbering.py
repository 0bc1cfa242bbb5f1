"""The tasks of the merged model: their numbers, names and heads."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from keras_conceptor.editing.merging.family import Family, Member
from keras_conceptor.protection.protection import Protection
from keras_conceptor.state.progress import Progress


class Numbering:
    """Tasks that all models have come first; then the others, in the order of the list."""

    def __init__(self, members: list[Member]) -> None:
        #: By the stamp that began each task: the models that have it, and its number in each.
        self.holders: dict[int, dict[Member, int]] = collections.defaultdict(dict)
        for member in members:
            for task in range(member.protection.progress.finished):
                self.holders[member.stamps_of(task)[0]][member] = task
        self.order = sorted(self.holders, key=lambda stamp: len(self.holders[stamp]) < len(members))

    def number(self, member: Member, task: int) -> int:
        return self.order.index(member.stamps_of(task)[0])

    def names(self, chosen: Sequence[str | None] | None) -> tuple[str | None, ...]:
        names = [self._name(stamp) for stamp in self.order] if chosen is None else chosen
        if (
            not isinstance(names, list | tuple)
            or len(names) != len(self.order)
            or not all(isinstance(name, str | None) for name in names)
        ):
            raise ValueError(
                f"`names` must be a list of {len(self.order)} strings or None, one for each task "
                f"of the merged model. Received: names={chosen!r}"
            )
        for name in (each for each in names if each is not None and names.count(each) > 1):
            raise ValueError(
                f"Two different tasks have the name '{name}'. Give `merge` a list of `names` to "
                f"take the place of {list(names)}."
            )
        return tuple(names)

    def latest(self, family: Family, stamp: int) -> dict[Member, int]:
        """The models that have a task, but for those whose version of it another has continued."""
        holders = {x: self.holders[stamp][x] for x in family.members if x in self.holders[stamp]}
        stamps = {member: set(member.stamps_of(task)) for member, task in holders.items()}
        return {
            x: task
            for x, task in holders.items()
            if not any(map(stamps[x].__lt__, stamps.values()))
        }

    def _name(self, stamp: int) -> str | None:
        names = (x.protection.progress.name(task) for x, task in self.holders[stamp].items())
        return min((name for name in names if name is not None), default=None)


def carry_tasks(
    family: Family, numbering: Numbering, names: tuple[str | None, ...], merged: Protection
) -> None:
    """`merged` is a copy of the first member, and keeps its selected task."""
    first, versions = family.members[0], [numbering.latest(family, x) for x in numbering.order]
    selected, last = (
        numbering.number(first, x) for x in (merged.progress.selected, merged.progress.last)
    )
    progress = Progress(
        len(names), None, selected, names=names, consolidations=len(family.weights), last=last
    )
    for index, heads in enumerate(merged.heads):
        state = {key: x for key, x in heads.get_state().items() if not key.startswith("head_")}
        for task, holders in enumerate(versions):
            # A task that a trunk finished before it got its heads has one of no width.
            matrices = [x.protection.heads[index].finished_head(own) for x, own in holders.items()]
            state[f"head_{task}"] = np.array(matrices, np.float64).mean(axis=0)
        matrix = state[f"head_{last}"].astype(heads.variable_dtype)
        state |= {"kernel": matrix[:-1], "bias": matrix[-1]} if matrix.size else {}
        heads.set_state(state | progress.get_state())
    merged.commit(progress=progress)

    theirs, losses = [member.protection.state for member in family.members], merged.state.losses
    if merged.heads:
        losses = {
            task: member.protection.state.losses[own]
            for task, holders in enumerate(versions)
            for member, own in holders.items()
            if own in member.protection.state.losses
        }
    history = {
        stamp: (stamp, numbering.number(member, task), family.weights[stamp])
        for member in family.members
        for stamp, task in member.tasks.items()
    }
    entries = list(theirs[0].entries)
    for other in theirs[1:]:  # After the past that they share.
        pairs = itertools.takewhile(
            lambda x: x[0] == x[1], zip(entries, other.entries, strict=False)
        )
        entries += other.entries[len(list(pairs)) :]
    merged.commit(
        entries=[dataclasses.replace(each, is_pending=False) for each in entries],
        losses=losses,
        stable=theirs[0].stable,
        loss_unit=family.unit,
        last_selected=selected,
        settled=len(merged.state.growth),
        largest_rows=max(each.largest_rows for each in theirs),
        own_loss_scale=max(each.own_loss_scale for each in theirs),
        curvature_scale=float(family.shares() @ [each.curvature_scale for each in theirs]),
        history=np.array(list(history.values()), np.float64),
    )
