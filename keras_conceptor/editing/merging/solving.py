"""Giving the merged model its weights and statistics, site by site."""

import functools

import keras
import numpy as np

from keras_conceptor.editing.merging import normalization, statistics, terms, weights
from keras_conceptor.editing.merging.family import Family, Member, Part
from keras_conceptor.editing.merging.normalization import Affine
from keras_conceptor.editing.merging.statistics import Sums
from keras_conceptor.editing.merging.weights import Versions
from keras_conceptor.protection import lineage
from keras_conceptor.state import guard
from keras_conceptor.state.matrix_site import MatrixSite
from keras_conceptor.state.site import Site

Shares = dict[Part, Sums]


class Solver:
    """Finds the values of a copy's weights from those of the members.

    Attributes:
        values: By `id`. They start as the mean.
    """

    def __init__(self, family: Family, merged: Member) -> None:
        self.family = family
        self.places = {
            id(weight): (place, index)
            for place, layer in enumerate(merged.layers)
            for index, weight in enumerate(lineage.stock_weights(layer))
        }
        self.values: dict[int, np.ndarray] = {}
        for layer in merged.layers:
            for weight in lineage.stock_weights(layer):
                mean = weights.mean(family, self.versions(weight))
                self.values[id(weight)] = np.asarray(mean).astype(weight.dtype)
            if pair := normalization.moments_of(layer):
                self._pool(*pair)

    def read(self, member: Member, weight: keras.Variable) -> np.ndarray:
        """The member's value of one of the copy's weights."""
        place, index = self.places[id(weight)]
        return lineage.values_of(member.layers[place])[index]

    def versions(self, weight: keras.Variable) -> Versions:
        return {member: self.read(member, weight) for member in self.family.members}

    def solve_numbers(self, site: Site, shares: Shares) -> None:
        (weight,) = site.weights
        start = self.values[id(weight)]
        self._move(weight, weights.by_curvature(site, shares, self.versions(weight), start) - start)

    def solve_matrix(
        self, key: str, site: MatrixSite, shares: Shares, unseen: dict[Part, np.ndarray]
    ) -> None:
        """`unseen` is the curvature of any use of the matrix that its statistics do not cover."""
        members, start = self.family.members, site.join([self.values[id(w)] for w in site.weights])
        versions = {
            x: site.join([self.read(x, weight) for weight in site.weights]) for x in members
        }
        layer = normalization.behind(site)
        if layer is None or unseen or self._agree(layer.weights):
            costs = [(x, terms.of_matrix(x.holders[0].matrix(key), shares[x])) for x in shares]
            costs += [(part, terms.ByNumber.of(each)) for part, each in unseen.items()]
            change = weights.by_quadratics(costs, versions, start) - start
        else:
            pooled = Affine.of(site, layer, lambda weight: self.values[id(weight)])
            own = {x: Affine.of(site, layer, functools.partial(self.read, x)) for x in members}
            change = pooled.unfold(
                self._solve_folded(key, shares, own, versions) - pooled.fold(start)
            )
            if site.linear.bias is None:  # The normalization's mean does its job.
                self._move(layer.moving_mean, -change[..., -1, :].ravel())
        for weight, each in zip(site.weights, site.split(change), strict=True):
            self._move(weight, each)

    def _solve_folded(
        self, key: str, shares: Shares, own: dict[Member, Affine], versions: Versions
    ) -> np.ndarray:
        """Merges a matrix and the batch normalization behind it as one map."""
        folded = {member: own[member].fold(matrix) for member, matrix in versions.items()}
        costs = [
            (part, terms.of_matrix(part.holders[0].matrix(key), sums, own[part.holders[0]].scale))
            for part, sums in shares.items()
        ]
        return weights.by_quadratics(costs, folded, weights.mean(self.family, folded))

    def _pool(self, mean: keras.Variable, variance: keras.Variable) -> None:
        """The variance of all the data has the spread of the models' means in it."""
        apart = {x: (each - self.values[id(mean)]) ** 2 for x, each in self.versions(mean).items()}
        self._move(variance, weights.mean(self.family, apart))

    def _agree(self, variables: list[keras.Variable]) -> bool:
        versions = (list(self.versions(each).values()) for each in variables)
        return all(np.array_equal(first, each) for first, *others in versions for each in others)

    def _move(self, weight: keras.Variable, change: np.ndarray) -> None:
        self.values[id(weight)] = np.asarray(self.values[id(weight)] + change).astype(weight.dtype)


def merge_sites(family: Family, merged: Member) -> None:
    solver = Solver(family, merged)
    diagonals = {
        id(site.weights[0]): (site, statistics.divide(family, key))
        for key, site in merged.sites.items()
        if not isinstance(site, MatrixSite)
    }
    for key, site in merged.sites.items():
        is_matrix = isinstance(site, MatrixSite)
        shares = statistics.divide(family, key) if is_matrix else diagonals[id(site.weights[0])][1]
        if shares:
            if isinstance(site, MatrixSite):
                solver.solve_matrix(key, site, shares, _unseen(site, diagonals))
            elif len(guard.sites_on(site.weights)) == 1:
                solver.solve_numbers(site, shares)
        statistics.store(site, shares)
        site.curvature_scale = float(
            family.shares() @ [x.sites[key].curvature_scale for x in family.members]
        )
    _assign(merged, solver.values)


def _unseen(site: MatrixSite, diagonals: dict[int, tuple[Site, Shares]]) -> dict[Part, np.ndarray]:
    """The curvature of the matrix's other uses, as where a table is also the output layer."""
    by_part: dict[Part, list[np.ndarray]] = {}
    for index, weight in enumerate(site.weights):
        if id(weight) in diagonals:
            diagonal, shares = diagonals[id(weight)]
            for part, sums in shares.items():
                arrays = by_part.setdefault(part, [np.zeros(each.shape) for each in site.weights])
                arrays[index] = statistics.numbers(sums, diagonal)
    return {part: site.join(arrays) for part, arrays in by_part.items()}


def _assign(merged: Member, values: dict[int, np.ndarray]) -> None:
    for layer in merged.layers:
        for weight in lineage.stock_weights(layer):
            weight.assign(values[id(weight)].copy())
        # The merged change has no low rank, so it is in the kernel, and LoRA starts blank again.
        for factor in lineage.lora_factors(layer)[1:]:
            factor.assign(np.zeros(factor.shape, factor.dtype))
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()
    for site in (each for each in merged.sites.values() if each.task_weight):
        site.settle([values[id(weight)] for weight in site.weights], [])
