"""One pass over a task's data, which gathers statistics and changes nothing."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import keras
import numpy as np

from keras_conceptor.adapters.embedding import Lookup
from keras_conceptor.algebra.moments import Layout
from keras_conceptor.backend import processes
from keras_conceptor.consolidation import privacy
from keras_conceptor.consolidation.census import Census
from keras_conceptor.layers.ridge import RidgeSums
from keras_conceptor.methods.two_sided import DAMPING
from keras_conceptor.observation.batches import Batch
from keras_conceptor.observation.observer import Observer
from keras_conceptor.state.matrix_site import MatrixSite, Statistics
from keras_conceptor.state.records import Arrays


@dataclass
class Gathered:
    """One task, over all processes.

    Attributes:
        matrices: For each `MatrixSite`, the task's means.
        diagonals: By `id`, the curvature in each number of a weight that no adapter saw.
        ridges: For each `RidgeHead`, its sums.
        sample: Some of its examples, in random order.
    """

    matrices: list[Statistics]
    diagonals: dict[int, np.ndarray]
    ridges: list[Arrays]
    sample: Batch | None
    rows: float

    def scale(self, factor: float) -> None:
        for each in self.matrices:
            each.moments["curvature"] = each.moments["curvature"].scaled(factor)
            each.loss_scale *= factor
        self.diagonals = {key: factor * each for key, each in self.diagonals.items()}


class MatrixSums:
    """The statistics of one matrix, summed over batches in float64."""

    def __init__(self, site: MatrixSite) -> None:
        self.linear, self.layouts = site.linear, site.layouts
        self.sums = {name: np.zeros(layout.shape) for name, layout in self.layouts.items()}
        self.sums |= {"rows": np.zeros(()), "shift": np.zeros(2), "behind": np.zeros(2)}
        # For how many rows stand behind each input, and behind the sums that are weighted.
        self.diagonal = Layout(site.linear.groups, self.layouts["inputs"].dim, 0)
        self.sums |= {"fourth": np.zeros(self.diagonal.shape), "sensitivity": np.zeros(2)}
        self.is_exact = not site.method.weighs_by_loss

    def add(
        self,
        use: tuple[np.ndarray, np.ndarray, np.ndarray],
        examples: int,
        rng: np.random.Generator,
    ) -> None:
        linear, layouts, sums = self.linear, self.layouts, self.sums
        rows = linear.rows(*use, rng)
        gradients = rows.gradients * np.float32(rows.stands_for**0.5)
        sensitivity = np.einsum("...i,...i->...", gradients, gradients)
        present, outputs = np.ones_like(sensitivity), rows.outputs
        if linear.may_be_padded and sensitivity.shape[-1] > 1:
            # Padding is whatever has no effect on the model's outputs, however it was masked.
            present *= np.any(sensitivity > 0, axis=tuple(range(len(linear.groups))))
            outputs = outputs * present[..., None]

        flat = (*linear.groups, -1, linear.output_dim)
        sums["inputs"] += linear.input_moment(layouts["inputs"], rows.inputs, present)
        sums["probes"] += linear.input_moment(layouts["probes"], rows.inputs, sensitivity)
        sums["outputs"] += layouts["outputs"].of_rows(outputs.reshape(flat))
        sums["curvature"] += layouts["curvature"].of_rows(gradients.reshape(flat))
        sums["rows"] += present.sum() / math.prod(linear.groups)
        # A use that has no axis of examples, such as a table of positions, is of them all.
        sums["behind"] += [examples if len(use[0]) % examples else 1, 1]
        if not self.is_exact:
            # An id stands for a row of ones and zeros, which is its own square.
            squares = (
                rows.inputs if isinstance(linear, Lookup) else np.square(rows.inputs).clip(0, 1e15)
            )
            sums["fourth"] += linear.input_moment(self.diagonal, squares, present)
            sums["sensitivity"] += [np.sum(sensitivity.astype(np.float64) ** n) for n in (1, 2)]
        if sensitivity.shape[-1] > 1:
            sums["shift"] += [each.sum() for each in rows.shift_effects()]

    def means(
        self, total_weight: float, loss_scale: float, examples: float, share: float
    ) -> Statistics:
        """Spaces are means over positions. Curvature adds up over them, as the loss does.

        A change that is the same at every position adds up before it is squared, which pooling
        and attention make costlier by a factor that is measured here.

        Args:
            examples, share: How many are no copy of another, and their share of all.
        """
        together, apart = self.sums["shift"]
        coherence = together / apart if together > apart > 0 else 1.0
        rows = max(float(self.sums["rows"]), 1.0)
        divisors = {"probes": total_weight, "curvature": total_weight / coherence}
        moments = {
            name: layout.decode(self.sums.pop(name) / divisors.get(name, rows))
            for name, layout in self.layouts.items()
        }
        if not self.is_exact:
            support = (rows * moments["inputs"].full_diagonal()) ** 2 / (
                self.sums["fourth"][..., 0] + 1e-300
            )
            share *= self.sums["behind"][0] / (self.sums["behind"][1] or 1)
            total, squares = self.sums["sensitivity"]
            weighted = total**2 / (squares or 1) / math.prod(self.linear.groups)
            moments = privacy.moments(
                moments, examples, share * rows, share * weighted, share * support
            )
        return Statistics(moments, loss_scale, float(coherence))


def gather(
    observer: Observer,
    source: Iterable[Batch],
    batch_size: int,
    census: Census,
    cap: privacy.RowCap,
    bar: keras.utils.Progbar,
) -> Gathered:
    matrices = [MatrixSums(site) for site in observer.sites]
    ridge_sums = [RidgeSums(ridge) for ridge in observer.ridges]
    squares: dict[int, np.ndarray] = {}
    reservoir, rng, total_weight = census.inputs, census.rng, 0.0
    is_private = not all(each.is_exact for each in matrices)

    with processes.failing_together("consolidate"), np.errstate(over="ignore", invalid="ignore"):
        for batch in source:
            shares = cap.shares(batch) if is_private else np.ones(len(batch))
            if not shares.all():
                order = np.argsort(shares == 0, kind="stable")
                batch, shares = batch[order], shares[order]
            seen = observer.see(batch, batch_size, int(rng.integers(2**30)), shares=shares)
            for sums, uses in zip(matrices, seen.uses, strict=True):
                for use in uses if shares.any() else ():
                    sums.add(use, int(np.count_nonzero(shares)), rng)
            for ridge, rows in zip(ridge_sums, seen.features, strict=True):
                ridge.add(rows, batch.y, batch.row_weights)
            # Examples' signs are independent, so the square of their sum is the sum of squares.
            for index, gradient in seen.unseen.items():
                squares[index] = squares.get(index, 0) + np.square(gradient, dtype=np.float64)
            total_weight += float(shares @ batch.row_weights)
            census.add(batch, seen, shares > 0)
            if reservoir.seen != bar.target:
                bar.update(reservoir.seen, finalize=False)
        bar.update(reservoir.seen, finalize=True)
        ridges = [ridge.total() for ridge in ridge_sums]

    census.pool()
    total_weight = float(processes.summed(np.array(total_weight)))
    reservoir, count, originals = census.inputs, census.inputs.seen, census.originals
    share = originals / reservoir.eligible.sum()
    by_id = {id(weight): weight for weight in observer.weights}
    names = [f"layer '{x.name}'" for x in (*(s.layer for s in observer.sites), *observer.ridges)]
    every: list[dict] = [*(each.sums for each in matrices), *ridges, squares]
    for name, totals in zip([*names, "a weight"], every, strict=True):
        totals.update({key: processes.summed(np.asarray(value)) for key, value in totals.items()})
        if not all(np.isfinite(value).all() for value in totals.values()):
            raise ValueError(
                f"The activations or gradients of {name} are NaN or overflow on this data. "
                "Check the scale of the inputs, and that training did not diverge."
            )
    scale = sum(loss.scale for loss in observer.losses)
    return Gathered(
        [each.means(total_weight, scale, originals, share) for each in matrices],
        {
            k: _smoothed(privacy.numbers(each, originals) / total_weight, by_id[k], scale)
            for k, each in squares.items()
        },
        ridges,
        reservoir.sample()[0] if observer.sites or squares else None,
        float(count),
    )


def _smoothed(squares: np.ndarray, weight: keras.Variable, loss_scale: float) -> np.ndarray:
    """A batch gives one sample of each number, so half comes from its row and column."""
    usual = squares.mean()
    if squares.ndim > 1 and usual:
        columns = squares.mean(axis=tuple(range(squares.ndim - 1)))
        usual = squares.mean(axis=-1, keepdims=True) * columns / usual
    # A sample this far below the others is no accident: the task leaves that number free.
    usual = np.minimum(usual, 1e4 * squares)
    size = max(float(np.sum(np.square(np.array(weight), dtype=np.float64))), squares.size)
    return (squares + usual) / 2 + DAMPING * loss_scale / size
