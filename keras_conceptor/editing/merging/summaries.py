"""Joining what stands in for the models' old data."""

import collections
import dataclasses
import functools
from collections.abc import Callable

import keras
import numpy as np

from keras_conceptor.algebra.features import FeatureMixture, Transport
from keras_conceptor.algebra.mixtures import Component, Examples
from keras_conceptor.editing.merging import recoding
from keras_conceptor.editing.merging.family import Family, Member
from keras_conceptor.editing.merging.numbering import Numbering
from keras_conceptor.observation import heads
from keras_conceptor.protection import structure
from keras_conceptor.protection.outputs import last_layers, live, losses_of, old_widths
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay import answers, encoding, refit
from keras_conceptor.replay.memory import memory_of, total_bytes
from keras_conceptor.state.replay_memory import SHARE_OF_BUDGET, SPREAD, Exemplars, ReplayMemory

_ROWS = 4096

Summaries = dict[Member, ReplayMemory]


def join(family: Family, numbering: Numbering, merged: Protection) -> ReplayMemory:
    """`merged` has its final trunk, through which the classes' Gaussians are carried."""
    own, shares = {x: memory_of(x.protection) for x in family.members}, family.shares()
    mass = family.mass(family.weights)

    def head(member: Member, task: int) -> int:
        return numbering.number(member, int(task)) if merged.heads else 0

    usable = recoding.in_one_code(merged.model, own)
    result = ReplayMemory(
        codes=next((each.codes for each in usable.values()), []),
        components=_components(family, usable, head),
        distance=float(shares @ [each.distance for each in own.values()]),
        withheld=float(shares @ [each.withheld for each in own.values()]),
        softness=float(shares @ [each.softness for each in own.values()]),
        margins=_margins(list(own.values()), shares),
        mass=mass,
        kept=_kept(usable, head),
        is_blurred=all(each.is_blurred for each in own.values()),
    )
    if bounds := [each.bounds for each in usable.values() if each.bounds is not None]:
        result = result.replace(
            bounds=np.stack([np.min(bounds, axis=0)[0], np.max(bounds, axis=0)[1]])
        )
    if layout := next((each.layout for each in usable.values() if each.layout), None):
        alike = [x for each in usable.values() if each.layout == layout for x in each.objects]
        objects = {_identity(each, 0): each for each in alike}  # The base's count once.
        result = result.replace(objects=list(objects.values()), layout=layout)
    if result.codes and not merged.heads:
        result = _with_classes(result, own, family, merged)
    return result.within(SHARE_OF_BUDGET * total_bytes(merged))


def _components(
    family: Family, own: Summaries, head: Callable[[Member, int], int]
) -> list[Component]:
    """Those that several models inherited count once. Each model's others make up its share."""
    holders = collections.Counter(
        key
        for x, summary in own.items()
        for key in {_identity(c, head(x, c.head)) for c in summary.components}
    )
    by_key: dict[bytes, Component] = {}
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
                mass += by_key[key].mass if key in by_key else 0
                by_key[key] = dataclasses.replace(each, head=head(member, task), mass=float(mass))
    return list(by_key.values())


def _identity(component: Component, head: int) -> bytes:
    counts = (array for pair in (*component.tokens, *component.lengths) for array in pair)
    arrays = (np.array([head, component.label]), component.mean, *counts)
    return b"".join(each.tobytes() for each in arrays)


def _kept(own: Summaries, head: Callable[[Member, int], int]) -> Exemplars | None:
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
    return Exemplars(examples[order], marks[order])


def _margins(summaries: list[ReplayMemory], shares: np.ndarray) -> list[float]:
    pairs = [(x.margins, share) for x, share in zip(summaries, shares, strict=True) if x.margins]
    if not pairs:
        return []
    margins, weights = map(np.array, zip(*pairs, strict=True))
    levels = (np.arange(count := margins.shape[1]) + 0.5) / count
    weights = np.repeat(weights, count)
    return np.quantile(margins.ravel(), levels, weights=weights, method="inverted_cdf").tolist()


def _with_classes(
    result: ReplayMemory, own: Summaries, family: Family, merged: Protection
) -> ReplayMemory:
    """The models' counts, with what all have once, and their features in the merged trunk."""
    counts, by_output, shares = [], {}, family.shares()
    common = family.mass(frozenset.intersection(*(each.stamps for each in own)))
    layers, widths = last_layers(merged), old_widths(merged)
    for index, (layer, width) in enumerate(zip(layers, widths, strict=True)):
        theirs = np.array([x.mass * x.shares(index, width, width) for x in own.values()])
        least = theirs.min(axis=0)
        least *= min(
            common * theirs.sum() / sum(x.mass for x in own.values()) / (least.sum() or 1), 1
        )
        counts.append(theirs.sum(axis=0) - (len(own) - 1) * least)
        parts = []
        for (member, memory), share in zip(own.items(), shares, strict=True):
            last = last_layers(member.protection)[index]
            if layer is not None and (mixture := memory.features_of(index, last)) and mixture.mass:
                moved = mixture.moved(_transport(member.protection, merged, memory, index))
                parts.append(moved.scaled(share * result.mass / mixture.mass))
        if parts:
            by_output[index] = functools.reduce(FeatureMixture.plus, parts)
    return result.replace(counts=counts, features=by_output)


def _transport(
    source: Protection, merged: Protection, memory: ReplayMemory, index: int
) -> Transport | None:
    if not memory.components:
        return None
    draws = memory.draw(memory.masses, _ROWS, SPREAD, np.random.default_rng(0))[0]
    entries = encoding.decode(merged.model, memory.codes, draws)
    before, after = (answers.find(x, entries).inputs[index] for x in (source, merged))
    if before is None:
        return None
    return Transport.between(*(x.reshape(-1, x.shape[-1]) for x in (before, after)))


def solve_new_classes(family: Family, merged: Protection) -> None:
    """If one model has classes that another has never seen, no mean of their layers weighs them."""
    memory, theirs = (
        memory_of(merged),
        [memory_of(x.protection) for x in family.members],
    )
    losses = live(merged, losses_of(merged, 0))
    for index, mixture in memory.features.items():
        layer, loss = last_layers(merged)[index], losses[index]
        width = old_widths(merged)[index]
        known = {tuple(each.shares(index, width, width) > 0) for each in theirs}
        if loss.family == "softmax" and len(known) > 1:
            rows, labels, weights = mixture.draw(max(_ROWS, 64 * width), np.random.default_rng(0))
            targets = (labels[:, None] == np.arange(width)).astype(np.float32)
            drawn = weights @ targets + 1e-30
            weights = weights * (targets @ (memory.shares(index, width, width) / drawn))
            old = refit.OldRows(rows, targets, weights, np.ones(width))
            plain = heads.Head(keras.activations.linear, 1.0, 0.0)
            heads.assign(layer, refit.solve(merged, layer, plain, loss, old, None))
            for site in structure.sites_of(layer):
                site.settle(site.live_values(), [])
