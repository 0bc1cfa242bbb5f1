"""The columns of a table that take only some values, which a Gaussian sample must be brought to."""

from typing import Any

import numpy as np

from keras_conceptor.algebra.mixtures import MIN_TEXTS

#: `whole` and `binary` list columns. `groups` has the start and end of each one-hot run of them.
Columns = dict[str, list[Any]]


def kinds_of(table: np.ndarray) -> Columns:
    table = np.nan_to_num(table)  # A value that is missing rules out no kind.
    is_binary = np.all((table == 0) | (table == 1), axis=0)
    groups, start = [], 0
    while start < len(is_binary):
        end, on = start, np.zeros(len(table))
        while end < len(is_binary) and is_binary[end] and on.min() < 1 and on.max() <= 1:
            on, end = on + table[:, end], end + 1
        is_group = end - start > 1 and bool(np.all(on == 1))
        groups += [[start, end]] if is_group else []
        start = end if is_group else start + 1
    whole = np.all(table == np.rint(table), axis=0) & ~is_binary
    return {"whole": _listed(whole), "binary": _listed(is_binary), "groups": groups}


def still_true(columns: Columns, table: np.ndarray) -> Columns:
    """Those that hold of this table too."""
    table = np.nan_to_num(table)
    is_binary, is_whole = (
        np.all((table == 0) | (table == 1), axis=0),
        np.all(table == np.rint(table), axis=0),
    )
    binary = [each for each in columns["binary"] if is_binary[each]]
    whole = [x for x in sorted({*columns["whole"], *columns["binary"]} - {*binary}) if is_whole[x]]
    groups = [
        [start, end]
        for start, end in columns["groups"]
        if is_binary[start:end].all() and np.all(table[:, start:end].sum(axis=1) == 1)
    ]
    return {"whole": whole, "binary": binary, "groups": groups}


def make_valid(columns: Columns, table: np.ndarray, rng: np.random.Generator) -> None:
    """In place. A binary column's value is taken as the chance that it is on."""
    races = [
        (table[:, start:end].clip(0) + 1e-9) / rng.exponential(size=(len(table), end - start))
        for start, end in columns["groups"]
    ]
    table[:, columns["whole"]] = np.rint(table[:, columns["whole"]])
    chances = table[:, columns["binary"]]
    table[:, columns["binary"]] = rng.random(chances.shape, np.float32) < chances
    for (start, end), race in zip(columns["groups"], races, strict=True):
        table[:, start:end] = race.argmax(axis=1)[:, None] == np.arange(end - start)


def missing_rates(table: np.ndarray, earlier: list[float]) -> list[float]:
    """By column, the rounded share of rows with NaN: here or `earlier`, whichever is more.

    As with words, it takes several rows. The list is empty if no column has that many.
    """
    counts = np.isnan(table).sum(axis=0)
    rates = np.maximum(counts * (counts >= MIN_TEXTS) / len(table), earlier or 0)
    return [float(f"{rate:.1g}") for rate in rates] if rates.any() else []


def filled(table: np.ndarray, labels: np.ndarray | None = None) -> np.ndarray:
    """With each NaN at its column's mean, among the rows of the same label if those have one."""
    is_missing = np.isnan(table)
    if not is_missing.any():
        return table
    known, result = np.nan_to_num(table), table.copy()
    groups = [] if labels is None else [labels == each for each in np.unique(labels)]
    for rows in (*groups, np.ones(len(table), bool)):
        counts = np.sum(~is_missing[rows], axis=0)
        means = np.where(counts, known[rows].sum(axis=0) / np.maximum(counts, 1), np.nan)
        result[rows] = np.where(np.isnan(result[rows]), means, result[rows])
    return np.nan_to_num(result)


def _listed(flags: np.ndarray) -> list[int]:
    return np.flatnonzero(flags).tolist()
