"""Blurring the default method's statistics, so that none gives a single row back."""

import numpy as np

from keras_conceptor.algebra.mixtures import MIN_ROWS, MIN_TEXTS
from keras_conceptor.algebra.moments import Factored, Moment, Whole
from keras_conceptor.observation import batches
from keras_conceptor.observation.batches import Batch
from keras_conceptor.protection import structure
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay.memory import memory_of
from keras_conceptor.state.matrix_site import INPUT_SIDE


class WeightCap:
    """Lets no row count more than the `MIN_ROWS` heaviest so far all do.

    A mean in which one row outweighs the others would be that row.
    """

    def __init__(self) -> None:
        self._heaviest = np.zeros(0, np.float32)

    def __call__(self, batch: Batch) -> Batch:
        if batch.weights is None:
            return batch
        weights = batch.row_weights
        self._heaviest = np.sort(np.append(self._heaviest, weights))[-MIN_ROWS:]
        factors = np.minimum(self._heaviest[0] / weights, 1)
        return Batch(batch.x, batch.y, batches.each(lambda x: (x.T * factors).T, batch.weights))


def moments(
    exact: dict[str, Moment], examples: float, rows: float, weighted: float, support: np.ndarray
) -> dict[str, Moment]:
    """One task's moments of one matrix.

    Args:
        examples, rows: How many the task has. An example has a row for each position.
        weighted: The effective number of rows, where they count by the loss's sensitivity.
        support: For each input, the effective number of rows in which it is not 0.
    """
    blurred = {}
    for name, moment in exact.items():
        is_input = name in INPUT_SIDE
        is_rare = np.full(moment.full_diagonal().shape, examples < MIN_ROWS)
        if is_input:
            is_rare |= support < MIN_TEXTS - 0.5
            is_rare[..., -1] = False  # The constant 1.
        count = rows if name in ("inputs", "outputs") else weighted
        blurred[name] = _blurred(moment, int(count // MIN_ROWS), is_rare, is_input)
    return blurred


def numbers(squares: np.ndarray, examples: float) -> np.ndarray:
    """The squared gradients of a weight that is not a matrix."""
    return squares if examples >= MIN_ROWS else np.full_like(squares, _rounded(squares.mean()))


def blur_older_format(protection: Protection, rows: float) -> None:
    """Blurs statistics that were loaded unblurred, as an older file has them.

    `rows` is the size of its largest task, or 0 if it does not say.
    """
    if not protection.progress.finished or memory_of(protection).is_blurred or not rows:
        return
    for site in structure.matrices_of(protection.model):
        if site.method.weighs_by_loss and site.moments:
            count = rows * site.task_weight
            blurred = moments(site.moments, count, count, count, np.array(count))
            site.moments = {name: each.astype(np.float32) for name, each in blurred.items()}
    protection.commit(replay=memory_of(protection).blurred(rows).as_stored())


def _blurred(moment: Moment, rank: int, is_rare: np.ndarray, with_mean: bool) -> Moment:
    """Rare coordinates share one rounded variance, and the rest keep `rank` directions."""
    is_whole, diagonal = isinstance(moment, Whole), moment.full_diagonal()
    shared = is_rare * _rounded(diagonal[is_rare].mean()) if is_rare.any() else 0 * diagonal
    if isinstance(moment, Whole):
        moment = Whole(moment.matrix * ~(is_rare[..., None] | is_rare[..., None, :]))
    else:
        moment = Factored(moment.factor * ~is_rare[..., None], moment.diagonal * ~is_rare)
    if rank < moment.rank:
        moment = moment.truncated(max(rank, with_mean), with_mean)
    moment = moment.plus(Factored.of_diagonal(shared))
    return Whole(moment.dense()) if is_whole else moment


def _rounded(value: float) -> float:
    return float(2.0 ** np.rint(np.log2(value))) if value > 0 else 0.0
