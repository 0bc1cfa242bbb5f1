"""Joining what stands in for the models' old data."""

import collections
import dataclasses
import functools
from typing import Any

import numpy as np

from keras_conceptor.algebra import mixtures
from keras_conceptor.algebra.discriminant import Gaussians
from keras_conceptor.algebra.mixtures import Component, Examples
from keras_conceptor.merging import recoding
from keras_conceptor.merging.family import Family, Member
from keras_conceptor.merging.numbering import Numbering
from keras_conceptor.protection.state import Protection
from keras_conceptor.replay import answers, encoding, features
from keras_conceptor.replay.memory import SHARE_OF_BUDGET, SPREAD, Kept, ReplayMemory, total_bytes

Summaries = dict[Member, ReplayMemory]


def join(family: Family, numbering: Numbering, merged: Protection) -> ReplayMemory:
    """`merged` has its final trunk, through which the classes' Gaussians are carried."""
    own, shares = {x: ReplayMemory.of(x.protection) for x in family.members}, family.shares()
    result = ReplayMemory(mass=family.mass(family.weights), gaussians=_classes(family, own, merged))
    result.distance = float(shares @ [each.distance for each in own.values()])
    result.softness = float(shares @ [each.softness for each in own.values()])
    result.margins = _margins(list(own.values()), shares)

    def head(member: Member, task: int) -> int:
        return numbering.number(member, int(task)) if merged.heads else 0

    own = recoding.in_one_code(merged.model, own)
    result.codes = next((each.codes for each in own.values()), [])
    result.kept = _kept(own, head)
    if bounds := [each.bounds for each in own.values() if each.bounds is not None]:
        result.bounds = np.stack([np.min(bounds, axis=0)[0], np.max(bounds, axis=0)[1]])
        room = SHARE_OF_BUDGET * total_bytes(merged) - result.bounds.nbytes
        room -= (
            sum(x.nbytes // 2 for x in vars(result.gaussians).values()) if result.gaussians else 0
        )
        result.components = mixtures.shrink(_components(family, own, head), room)
    return result


def _components(family: Family, own: Summaries, head: Any) -> list[Component]:
    """Those that several models inherited count once. Each model's others make up its share."""
    holders = collections.Counter(
        key
        for x, summary in own.items()
        for key in {_identity(c, head(x, c.head)) for c in summary.components}
    )
    found: dict[bytes, Component] = {}
    for member, summary in own.items():
        for task in sorted({each.head for each in summary.components}):
            stamps = member.stamps_of(task) if member.protection.heads else member.stamps
            group = [each for each in summary.components if each.head == task]
            keys = [_identity(each, head(member, task)) for each in group]
            counts, masses = np.array([holders[k] for k in keys]), np.array([x.mass for x in group])
            fair = masses.sum() * family.fair_mass(member, stamps) / (member.mass(stamps) or 1)
            masses, alone = masses / counts, counts == 1
            if masses[alone].sum() and (left := fair - masses[~alone].sum()) > 0:
                masses[alone] *= left / masses[alone].sum()
            for key, each, mass in zip(keys, group, masses, strict=True):
                mass += found[key].mass if key in found else 0
                found[key] = dataclasses.replace(each, head=head(member, task), mass=float(mass))
    return list(found.values())


def _identity(component: Component, head: int) -> bytes:
    counts = (array for pair in (*component.tokens, *component.lengths) for array in pair)
    arrays = (np.array([head, component.label]), component.mean, *counts)
    return b"".join(each.tobytes() for each in arrays)


def _kept(own: Summaries, head: Any) -> Kept | None:
    """All the models' examples, and those of the base once."""
    kept = {member: each.kept for member, each in own.items() if each.kept is not None}
    if not kept:
        return None
    examples = Examples.join([each.examples for each in kept.values()])
    marks = np.array(
        [(head(x, row[0]), *row[1:]) for x, each in kept.items() for row in each.marks]
    )
    rows = np.hstack([marks[:, :2], examples.numbers, *examples.sequences])
    unique = np.sort(np.unique(rows, axis=0, return_index=True)[1])
    order = unique[np.argsort(marks[unique, 2], kind="stable")]
    return Kept(examples[order], marks[order])


def _margins(summaries: list[ReplayMemory], shares: np.ndarray) -> list[float]:
    pairs = [(x.margins, share) for x, share in zip(summaries, shares, strict=True) if x.margins]
    if not pairs:
        return []
    margins, weights = map(np.array, zip(*pairs, strict=True))
    levels = (np.arange(count := margins.shape[1]) + 0.5) / count
    weights = np.repeat(weights, count)
    return np.quantile(margins.ravel(), levels, weights=weights, method="inverted_cdf").tolist()


def _classes(family: Family, own: Summaries, merged: Protection) -> Gaussians | None:
    found = []
    for member, summary in own.items():
        if (classes := summary.gaussians) is None:
            return None
        if summary.components:
            rng = np.random.default_rng(0)
            draws = summary.draw(summary.masses, features.ROWS, SPREAD, rng)[0]
            entries = encoding.decode(merged.model, summary.codes, draws)
            before, after = (answers.find(x, entries).context for x in (member.protection, merged))
            classes = classes.carried(before, after)
        layer = answers.last_layer(merged)
        assert layer is not None
        missing = layer.units - len(classes.counts)
        found.append(
            Gaussians(
                np.pad(classes.counts, (0, missing)),
                np.pad(classes.means, ((0, missing), (0, 0))),
                classes.covariance,
            )
        )
    # The examples of a base are in every model's counts, up to the base's share of its tasks.
    shared = min(
        x.mass(frozenset.intersection(*(y.stamps for y in own))) / x.mass(x.stamps) for x in own
    )
    least = np.min([each.counts for each in found], axis=0)
    least *= min(shared * np.mean([x.counts.sum() for x in found]) / (least.sum() or 1), 1)
    repeated = least * (1 - 1 / len(found))
    found = [dataclasses.replace(each, counts=each.counts - repeated) for each in found]
    return functools.reduce(Gaussians.plus, found)


def know_other_classes(family: Family) -> bool:
    """Whether one of the models has never seen a class that another has."""
    found = [ReplayMemory.of(member.protection).gaussians for member in family.members]
    return len({tuple(np.flatnonzero(x.counts)) for x in found if x is not None}) > 1
