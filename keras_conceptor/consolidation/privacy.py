"""Blurring the default method's statistics, so that none gives a single row back."""

import heapq

import numpy as np

from keras_conceptor.algebra.mixtures import MIN_ROWS, MIN_TEXTS, row_hashes
from keras_conceptor.algebra.moments import Factored, Moment, Whole
from keras_conceptor.observation import batches
from keras_conceptor.observation.batches import Batch
from keras_conceptor.protection import structure
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay.memory import memory_of
from keras_conceptor.state.matrix_site import INPUT_SIDE


class RowCap:
    """Lets no row come more often, or weigh more with its copies, than `MIN_ROWS` rows do.

    A mean in which one row outweighs the others would be that row.

    Args:
        start: The first rows, whose usual weight is the limit until enough rows have passed.
    """

    def __init__(self, start: Batch) -> None:
        self._times, self._weights = _Cap(1.0), _Cap(float(np.median(start.row_weights)))

    def shares(self, batch: Batch) -> np.ndarray:
        """How much of each row's weight counts. It is 0 for a copy too many."""
        keys, weights = row_hashes(batches.arrays(batch.x)), batch.row_weights
        counts = self._times.granted(keys, np.ones(len(keys)))
        return self._weights.granted(keys, counts * weights) / weights


class _Cap:
    """Holds the sum for each key down to the `MIN_ROWS`th largest that was asked for so far."""

    #: No more keys than this are remembered. One among so many no longer stands out.
    MOST = 2**20

    def __init__(self, first_limit: float) -> None:
        self._limit = first_limit
        self._asked: dict[int, float] = {}
        self._granted: dict[int, float] = {}
        self._largest: list[int] = []

    def granted(self, keys: list[int], amounts: np.ndarray) -> np.ndarray:
        asked, pairs = self._asked, list(zip(keys, amounts.tolist(), strict=True))
        unknown = set(keys).difference(asked) if len(asked) >= self.MOST else set()
        for key, amount in pairs:
            asked[key] = asked.get(key, 0.0) + amount
        candidates = dict.fromkeys([*self._largest, *keys])  # Ties go to the earlier.
        self._largest = heapq.nlargest(MIN_ROWS, candidates, asked.__getitem__)
        if len(self._largest) == MIN_ROWS:
            self._limit = asked[self._largest[-1]]
        parts = []
        for key, amount in pairs:
            earlier = self._granted.get(key, 0.0)
            parts.append(max(min(amount, self._limit - earlier), 0.0))
            self._granted[key] = earlier + parts[-1]
        for key in unknown.difference(self._largest):
            del asked[key], self._granted[key]
        return np.array(parts)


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
