"""How an update's inputs differ from those that the memory describes."""

import itertools
import math

import numpy as np

from keras_conceptor.algebra import mixtures
from keras_conceptor.reviewing.changes import ratio
from keras_conceptor.reviewing.findings import Finding
from keras_conceptor.state.replay_memory import ReplayMemory

#: A dark camera or a worn sensor changes sizes by less than the first factor, which earns a note.
#: Past the second it is another unit, and the model would fail on inputs in the right one.
SCALE_FACTOR, UNIT_FACTOR = 4.0, 10.0
#: A column has moved if its mean is this many standard deviations off, or its spread that factor.
FAR = 2.0
# A column that hardly varies, as a rare flag, is measured against this share of the usual spread.
_FLOOR = 0.25
_FEW, _ALIKE = 6, 0.2

#: By column, the mean and the standard deviation.
Moments = tuple[np.ndarray, np.ndarray]


def compare(
    memory: ReplayMemory, numbers: np.ndarray, are_features: bool, has_new_classes: bool
) -> list[Finding]:
    """The oddities of these encoded rows."""
    shares = memory.masses / memory.masses.sum()
    mean = shares @ [each.mean for each in memory.components]
    old = mean, np.sqrt(mixtures.variances(memory.components))
    new = numbers.mean(axis=0, dtype=np.float64), numbers.std(axis=0, dtype=np.float64)
    shapes = [code["shape"] for code in memory.codes if code["kind"] == "numbers"]
    findings, start = [], 0
    for index, shape in enumerate(shapes):
        part, start = slice(start, start + math.prod(shape)), start + math.prod(shape)
        name = f"numeric input {index}" if len(shapes) > 1 else "the input"
        before, now = ((x[0][part], x[1][part]) for x in (old, new))
        if len(shape) > 1:
            before, now = (_by_channel(each, shape[-1]) for each in (before, now))
        if are_features:  # Their columns mean nothing to the user.
            findings += _rescaled("the frozen layers' output", before, now)
        else:
            findings += oddities(name, before, now, len(numbers), has_new_classes)
    return findings


def oddities(
    name: str, old: Moments, new: Moments, rows: int, has_new_classes: bool = False
) -> list[Finding]:
    """Another scale as a whole, two columns swapped, or some that moved.

    New classes can differ from old ones just as if two columns were swapped, so that fails nothing.
    """
    floor = _floor(old)
    distances = _distance(old, new, floor, rows)
    far = [x for x in np.argsort(-distances).tolist() if distances[x] > 1]
    moved = np.flatnonzero(distances > 0.5).tolist()
    # Among many columns that moved, two would have changed places by chance.
    for pair in map(list, itertools.combinations(moved, 2)) if len(moved) <= _FEW else ():
        crossed = (old[0][pair], old[1][pair]), (new[0][pair[::-1]], new[1][pair[::-1]])
        if _distance(*crossed, floor, rows).max() < min(distances[pair].min() / 3, 0.5):
            text = f"Columns {pair[0]} and {pair[1]} of {name} each look as the other did."
            text += " Check the order of the columns."
            return [Finding(text, "clue" if has_new_classes else "fault")]
    if (rescaled := _rescaled(name, old, new)) or not far:
        return rescaled
    column, more = far[0], f", and {len(far) - 1} more moved too" if far[1:] else ""
    now, then = (f"{x[0][column]:.3g} ± {x[1][column]:.2g}" for x in (new, old))
    text = f"Column {column} of {name} is {now} and was {then}{more}."
    # Another unit multiplies a column's mean and its spread alike, and leaves the others alone.
    factor = ratio(new[1][column], old[1][column])
    is_alike = abs(new[0][column] - factor * old[0][column]) < _ALIKE * (
        new[1][column] + abs(new[0][column])
    )
    is_unit = is_alike and not 1 / SCALE_FACTOR < factor < SCALE_FACTOR and factor > 0
    if is_unit and len(far) <= 2 and not has_new_classes:
        return [Finding(f"{text} Check its unit.", "note")]
    return [Finding(text, "clue")]


def _rescaled(name: str, old: Moments, new: Moments) -> list[Finding]:
    factor = float(ratio(*(math.sqrt(np.sum(x[0] ** 2 + x[1] ** 2)) for x in (new, old))))
    if not np.any(old) or 1 / SCALE_FACTOR < factor < SCALE_FACTOR:
        return []
    text = f"The values of {name} are {factor:.3g} times as large as the old ones."
    fails = not 1 / UNIT_FACTOR < factor < UNIT_FACTOR
    return [
        Finding(f"{text} Check that the inputs are scaled as before.", "fault" if fails else "note")
    ]


def _by_channel(moments: Moments, channels: int) -> Moments:
    """The columns of a series or an image are those of its last axis."""
    mean, spread = (each.reshape(-1, channels) for each in moments)
    return mean.mean(axis=0), np.sqrt(mean.var(axis=0) + np.mean(spread**2, axis=0))


def _floor(old: Moments) -> float:
    varying = old[1][old[1] > 0]
    return _FLOOR * float(np.median(varying)) if len(varying) else 1e-30


def _shift(old: Moments, new: Moments, floor: float) -> np.ndarray:
    return np.abs(new[0] - old[0]) / np.sqrt((old[1] ** 2 + new[1] ** 2) / 2 + floor**2)


def _distance(old: Moments, new: Moments, floor: float, rows: int) -> np.ndarray:
    """Past 1 where a column has moved by more than noise. Few rows say little of a spread."""
    noise = 1 + 3 / math.sqrt(rows)
    stretch = np.abs(np.log((new[1] + floor) / (old[1] + floor))) / math.log(SCALE_FACTOR)
    return np.maximum(_shift(old, new, floor) / FAR, stretch) / noise
