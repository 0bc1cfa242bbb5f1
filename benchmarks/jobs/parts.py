"""The reading and scoring that jobs share."""

import collections
import functools
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd

from benchmarks import corpora
from benchmarks.job import Data, rows
from benchmarks.runner import FLAGS

Array = np.ndarray


def folder(name: str) -> Path:
    return corpora.folder(FLAGS.data, name)


def half() -> slice:
    """Half of a job's held-out rows give its figures, and with `--validate` the other half."""
    return slice(int(FLAGS.validate), None, 2)


def words_of(text: str) -> list[str]:
    return re.findall(r"[a-z']+|[?!]", text.lower())


def tables(name: str) -> list[pd.DataFrame]:
    return [
        pd.read_csv(folder(name) / f"{part}.csv.gz", keep_default_na=False)
        for part in ("train", "test")
    ]


def token_ids(
    train: Iterable[str],
    others: Iterable[str],
    size: int,
    length: int,
    split: Callable[[str], list[str]] = words_of,
) -> list[Array]:
    counts = collections.Counter(word for text in train for word in split(text))
    index = {word: i + 2 for i, (word, _) in enumerate(counts.most_common(size - 2))}
    lists = (
        [[index.get(word, 1) for word in split(text)] or [1] for text in part]
        for part in (train, others)
    )
    return [
        keras.utils.pad_sequences(each, length, padding="post", truncating="post") for each in lists
    ]


def right(scores: Array, y: Array) -> float:
    return 100 * np.mean(scores.argmax(-1) == y)


def f1(said: Array, true: Array) -> float:
    return 200 * np.sum(said & true) / max(said.sum() + true.sum(), 1)


def class_f1(said: Array, true: Array, classes: Any) -> float:
    """Over all positions, of the classes in this range."""
    inside = functools.partial(np.isin, test_elements=classes)
    return (
        200
        * np.sum((said == true) & inside(true))
        / max(inside(said).sum() + inside(true).sum(), 1)
    )


def by_class(x: Array, y: Array, widths: list[int]) -> list[Data]:
    return [
        rows((x, y), (y >= low) & (y < high))
        for low, high in zip([0, *widths], widths, strict=False)
    ]
