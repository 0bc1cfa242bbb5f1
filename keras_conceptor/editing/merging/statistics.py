"""Dividing the models' sums into the family's parts, and adding them up again, each once."""

import warnings

import numpy as np

from keras_conceptor.algebra.moments import Factored, Moment, Whole
from keras_conceptor.editing.merging import differences
from keras_conceptor.editing.merging.family import Family, Memory, Part
from keras_conceptor.layers import RidgeHead
from keras_conceptor.state import records
from keras_conceptor.state.diagonal_site import DiagonalSite
from keras_conceptor.state.matrix_site import INPUT_SIDE, OUTPUT_SIDE, MatrixSite, Statistics
from keras_conceptor.state.records import Arrays
from keras_conceptor.state.site import Site

#: A site's statistics by name. Numbers and arrays of them are diagonal moments.
Sums = dict[str, Moment]


def divide(family: Family, key: str) -> dict[Part, Sums]:
    """Each part's share of the statistics of one site."""
    known = {x: _read(x, key, family.unit) for x in (*family.members, *family.ancestors)}
    shares: dict[Part, Sums] = {}
    for part in (each for each in family.parts if family.mass(each.stamps)):
        sources = {each: known[each] for each in family.sources(part)}
        if sources:
            estimates = [_own(family, part, sums, x, shares) for x, sums in sources.items() if sums]
        else:
            common = _estimate(family, part, known)
            estimates = [_own(family, part, common, family, shares)] if common else []
        if estimates:
            shares[part] = _added([_scaled(each, 1 / len(estimates)) for each in estimates])
    return shares


def store(site: Site, shares: dict[Part, Sums]) -> None:
    if not shares:
        return
    sums = _added(list(shares.values()))
    if isinstance(site, DiagonalSite):
        site.curvature = numbers(sums, site).astype(np.float32)
    elif isinstance(site, MatrixSite):
        moments = {name: _compact(sums[name]) for name in site.layouts}
        site.moments, site.loss_scale = {}, 0.0
        site.add(Statistics(moments, differences.trace(sums["loss_scale"])), 1.0, 1.0)
    site.task_weight = differences.trace(sums["task_weight"])


def numbers(sums: Sums, site: Site) -> np.ndarray:
    """The curvature of a `DiagonalSite`, in the shape of its weight."""
    return sums["curvature"].full_diagonal().reshape(site.weights[0].shape)


def merge_ridge(family: Family, key: str, ridge: RidgeHead) -> None:
    """Solves the head on the sums of all parts. One that finds its own ridge does so anew."""
    shares: dict[Part, Arrays] = {}
    for part in (each for each in family.parts if family.mass(each.stamps)):
        sources = family.sources(part)
        if not sources:
            warnings.warn(
                f"The models have tasks in common whose share of the sums of RidgeHead "
                f"'{ridge.name}' is not known, so it will only be near the solution on all data. "
                "Give `merge` the model that they left as `base`, and it will be exact.",
                stacklevel=4,
            )
        estimates = []
        for each in sources or [x for x in part.holders if x.mass(part.stamps)]:
            sums = each.sums(key)
            above = [other for other in part.above if other in shares]
            for other in above:
                counted = each.mass(other.stamps) / family.mass(other.stamps)
                taken = _reweighted(shares[other], counted)
                sums = {name: sums[name] - taken[name] for name in sums}
            left = each.mass(each.stamps.difference(*(other.stamps for other in above)))
            estimates.append(_reweighted(sums, family.mass(part.stamps) / left))
        shares[part] = {
            name: np.mean([x[name] for x in estimates], axis=0) for name in estimates[0]
        }
    empty = ridge.empty_sums()
    ridge.absorb(
        {name: sum((x[name] for x in shares.values()), empty[name]) for name in empty}, 1, 0
    )


def _reweighted(sums: Arrays, factor: float) -> Arrays:
    return {k: x * factor ** (2 if k == "squared_weights" else 1) for k, x in sums.items()}


def _read(memory: Memory, key: str, unit: float) -> Sums:
    state = memory.sums(key)
    sums: Sums = {
        name: Factored.of_diagonal(np.ravel(state[name]).astype(np.float64))
        for name in ("task_weight", "loss_scale", "curvature")
        if name in state
    }
    if "loss_scale" in state:
        sums |= {name: records.read_moment(name, state) for name in (*INPUT_SIDE, *OUTPUT_SIDE)}
    for name in sums.keys() & {"curvature", "loss_scale"} if memory.unit else ():
        sums[name] = sums[name].scaled(unit / memory.unit)
    return sums


def _own(
    family: Family, part: Part, sums: Sums, source: Memory | Family, shares: dict[Part, Sums]
) -> Sums:
    """What is left of the sums of `part.common` without the parts above."""
    above = [
        _scaled(shares[other], source.mass(other.stamps) / family.mass(other.stamps))
        for other in part.above
        if other in shares
    ]
    if above:
        taken = _added(above)
        sums = {name: differences.minus(each, taken[name]) for name, each in sums.items()}
    return _scaled(sums, family.mass(part.stamps) / source.mass(part.stamps))


def _estimate(family: Family, part: Part, known: dict[Memory, Sums]) -> Sums:
    """The sums of what the part's models have in common, from theirs alone."""
    holders = [each for each in part.holders if each.mass(part.stamps)]
    if not all(known[each] for each in holders):
        return {}
    mass = family.mass(part.common)
    undecayed = [_scaled(known[each], mass / each.mass(part.common)) for each in holders]
    estimate = {}
    for name in undecayed[0]:
        size = np.mean([differences.trace(known[x][name]) / x.mass(x.stamps) for x in holders])
        estimate[name] = differences.overlap([each[name] for each in undecayed], mass * float(size))
    return estimate


def _scaled(sums: Sums, factor: float) -> Sums:
    return {name: each.scaled(factor) for name, each in sums.items()}


def _added(terms: list[Sums]) -> Sums:
    return {name: differences.total(each[name] for each in terms) for name in terms[0]}


def _compact(moment: Moment) -> Moment:
    is_wide = isinstance(moment, Factored) and 2 * moment.rank >= moment.diagonal.shape[-1]
    return Whole(moment.dense()) if is_wide else moment
