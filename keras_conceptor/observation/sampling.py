"""A sample of bounded size from data that is seen once."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_conceptor.backend import processes
from keras_conceptor.observation.batches import Batch, each


class Reservoir:
    """A stratified sample: each group has an equal claim to the room, so a rare one is kept whole.

    Each row gets a random key, and each group keeps its rows below a bar that falls as the sample
    fills. That bar is the chance that one of the group's rows is in the sample.

    Args:
        rows, floats: The most that the sample holds.
        by_group: The rows that it makes room for at least, and for each group.
    """

    def __init__(
        self,
        rng: np.random.Generator,
        rows: int,
        floats: int = 2**25,
        by_group: tuple[int, int] | None = None,
    ) -> None:
        self.rng, self.rows, self.floats = rng, rows, floats
        self.by_group = by_group or (rows, rows)
        #: Rows, with the group, the key and the index in `shapes` of each.
        self.parts: list[tuple[Batch, np.ndarray, np.ndarray, np.ndarray]] = []
        self.shapes: dict[tuple[tuple[int, ...], ...], int] = {}
        #: For each group: its bar, the rows that have passed, and those that could be taken.
        self.bars, self.passed, self.eligible = np.ones(0), np.zeros(0), np.zeros(0)
        self.held = 0

    @property
    def seen(self) -> int:
        return int(self.passed.sum())

    @property
    def room(self) -> int:
        least, per_group = self.by_group
        return min(max(least, per_group * int(np.count_nonzero(self.passed))), self.rows)

    def add(
        self,
        batch: Batch,
        groups: np.ndarray | None = None,
        eligible: np.ndarray | None = None,
        convert: Callable[[Any], Any] | None = None,
    ) -> None:
        """Shows it a batch.

        Args:
            groups: A number from 0 for each row.
            eligible: Which rows may be taken. The rest of their group stand for the others.
            convert: Turns inputs into what is kept, which may stay on the device until it is read.
        """
        groups = np.zeros(len(batch), np.int64) if groups is None else groups
        eligible = np.ones(len(batch), bool) if eligible is None else eligible
        self._make_room_for(groups.max(initial=0) + 1)
        self.passed += np.bincount(groups, minlength=len(self.bars))
        self.eligible += np.bincount(groups, eligible, len(self.bars))
        keys = self.rng.random(len(groups))
        taken = np.flatnonzero(eligible & (keys < self.bars[groups]))
        self.held += len(taken)
        if len(taken):
            batch = batch[taken]
            batch.x = batch.x if convert is None else convert(batch.x)
            form = self.shapes.setdefault(tuple(batch.shapes), len(self.shapes))
            self.parts.append((batch, groups[taken], keys[taken], np.full(len(taken), form)))
            size = sum(map(math.prod, batch.shapes))
            self.rows = min(self.rows, max(self.floats // size, 8))
        if self.held > 1.5 * self.room:
            self.sample()

    def pooled(self) -> "Reservoir":
        """A sample of the data of all processes, the same in each. Alone, it is this one."""
        self._fetch()
        first, *others = processes.of_all(self)
        for other in others:
            first.absorb(other)
        return first

    def absorb(self, other: "Reservoir") -> None:
        """Becomes a sample of the other's data too."""
        self._make_room_for(len(other.bars))
        other._make_room_for(len(self.bars))
        self.bars, self.rows = np.minimum(self.bars, other.bars), min(self.rows, other.rows)
        self.passed, self.eligible = self.passed + other.passed, self.eligible + other.eligible
        forms = np.array([self.shapes.setdefault(x, len(self.shapes)) for x in other.shapes])
        parts, self.parts = [*self.parts, *((*x[:3], forms[x[3]]) for x in other.parts)], []
        for batch, groups, keys, form in parts:
            taken = keys < self.bars[groups]
            self.parts.append((batch[taken], groups[taken], keys[taken], form[taken]))
        self.held = sum(len(x[1]) for x in self.parts)

    def sample(self) -> tuple[Batch, np.ndarray, np.ndarray]:
        """The rows in random order, their groups, and how many rows each stands for.

        Sequences of several lengths are padded with zeros at the end.
        """
        self._fetch()
        batches, *numbers = zip(*self.parts, strict=True)
        groups, keys, forms = map(np.concatenate, numbers)
        order = np.lexsort((keys, groups))
        ranks = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
        order = order[np.lexsort((keys[order], ranks))]
        kept, dropped = order[: self.room], order[self.room :]
        np.minimum.at(self.bars, groups[dropped], keys[dropped])
        kept = kept[np.argsort(keys[kept] / self.bars[groups[kept]])]
        shapes = [np.max(sizes, axis=0) for sizes in zip(*(x.shapes for x in batches), strict=True)]
        batch = Batch.join([_resized(x, shapes) for x in batches])
        # Rows can be large, so there are at most two copies of them at a time.
        self.parts, batches = [(batch, groups, keys, forms)], ()
        if not np.array_equal(kept, np.arange(len(batch))):
            batch, groups = batch[kept], groups[kept]
        self.parts, self.held = [(batch, groups, keys[kept], forms[kept])], len(kept)
        return batch, groups, self.passed[groups] / self.eligible[groups] / self.bars[groups]

    def by_shape(self) -> list[tuple[Batch, np.ndarray]]:
        """The `sample` with no padding: the rows of each shape, and how many each stands for."""
        batch, _, stands_for = self.sample()
        forms, shapes = self.parts[0][3], list(self.shapes)
        if len(shapes) == 1:
            return [(batch, stands_for)]
        return [
            (_resized(batch[forms == form], shapes[form]), stands_for[forms == form])
            for form in np.unique(forms)
        ]

    def _fetch(self) -> None:
        for batch, *_ in self.parts:
            batch.x = each(np.asarray, batch.x)

    def _make_room_for(self, groups: int) -> None:
        if (missing := groups - len(self.bars)) > 0:
            self.bars = np.pad(self.bars, (0, missing), constant_values=1)
            self.passed = np.pad(self.passed, (0, missing))
            self.eligible = np.pad(self.eligible, (0, missing))


def _resized(batch: Batch, shapes: Sequence[Sequence[int]]) -> Batch:
    """Padded with zeros at the end of each axis, or cut."""
    if all(np.array_equal(*pair) for pair in zip(batch.shapes, shapes, strict=True)):
        return batch
    wanted = iter(shapes)

    def resized(array: np.ndarray) -> np.ndarray:
        shape = (len(array), *map(int, next(wanted)))
        array = array[tuple(map(slice, shape))]
        return np.pad(array, [(0, missing) for missing in np.subtract(shape, array.shape)])

    flat = [None if leaf is None else resized(leaf) for leaf in keras.tree.flatten(batch.parts)]
    return Batch(*keras.tree.pack_sequence_as(batch.parts, flat))
