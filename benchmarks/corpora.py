"""The public data sets, read from one folder. Each has a part held out."""

import datetime
import functools
import gzip
import re
import sys
from pathlib import Path

import numpy as np

from keras_conceptor import scenarios
from keras_conceptor.scenarios import Dataset

SOURCES = {
    "mnist": "the four IDX files of MNIST",
    "fashion": "the four IDX files of Fashion-MNIST",
    "cifar100": "CIFAR-100 as class folders, or cifar100.npz beside it",
    "banking77": "train.csv and test.csv of PolyAI-LDN/task-specific-datasets on GitHub",
    "clinc150": "CLINC150 (clinc/oos-eval on GitHub) as train.csv.gz and test.csv.gz: text, intent",
    "goemotions": "GoEmotions as train.csv.gz and test.csv.gz: text, emotions (names, with spaces)",
    "snips": "Snips (MiuLab/SlotGated-SLU) as train.csv.gz and test.csv.gz: text, tags, domain",
    "bank": "bank-full.csv of UCI's Bank Marketing data as calls.csv.gz, its label `subscribed`",
    "electricity": "elec.csv of scikit-multiflow/streaming-datasets as prices.csv.gz",
    "photos": "eleven classes of CIFAR-100 as cifar11.npz",
    "gas": "the batch files of UCI's Gas Sensor Array Drift data",
    "speeches": "State of the Union addresses (stdlib-js/datasets-sotu) as .txt files",
    "bikes": "hour.csv of UCI's Bike Sharing data",
}
WORDS = 32


def folder(root: str, name: str) -> Path:
    for path in (Path(root, f"{name}.npz").expanduser(), Path(root, name).expanduser()):
        if path.exists():
            return path
    sys.exit(f"Put {SOURCES[name]} in '{Path(root, name)}', or give another --data.")


@functools.cache
def images(root: str, name: str, validate: bool) -> Dataset:
    data = scenarios.load(folder(root, name))
    return data.validation() if validate else data


@functools.cache
def intents(root: str, validate: bool) -> Dataset:
    """Word ids from 2, with 1 for an unknown word; the intents are numbered in a random order."""
    train, test = (
        scenarios.read_table(folder(root, "banking77") / name, ["text", "category"])
        for name in ("train.csv", "test.csv")
    )
    if validate:
        held = np.random.default_rng(1).random(len(train["text"])) < 0.2
        train, test = ({k: v[rows] for k, v in train.items()} for rows in (~held, held))
    names = np.unique(train["category"])[np.random.default_rng(0).permutation(77)].tolist()
    texts = [
        [re.sub(r"[^\w\s]", "", x.lower()).split() for x in part["text"]] for part in (train, test)
    ]
    ids = {word: i + 2 for i, word in enumerate(sorted({w for text in texts[0] for w in text}))}
    arrays = []
    for part, words in zip((train, test), texts, strict=True):
        rows = [([ids.get(word, 1) for word in text] + [0] * WORDS)[:WORDS] for text in words]
        arrays += [np.array(rows, np.int32), np.array(list(map(names.index, part["category"])))]
    return Dataset(arrays[0], arrays[1], arrays[2], arrays[3], "Banking77")


@functools.cache
def gases(root: str, batches: tuple[int, ...], validate: bool) -> Dataset:
    """`arcsinh` of the readings, standardized on the first batch. Every fifth row is held out."""

    def read(number: int) -> np.ndarray:
        path = next(folder(root, "gas").glob(f"batch{number}.dat*"))
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as lines:
            return np.loadtxt(re.sub(r";\S+|\d+:", "", line) for line in lines)

    first, rows = np.arcsinh(read(1)[:, 1:]), np.vstack(list(map(read, batches)))
    x = ((np.arcsinh(rows[:, 1:]) - first.mean(axis=0)) / first.std(axis=0)).astype(np.float32)
    return _every_fifth(x, rows[:, 0].astype(int) - 1, np.arange(len(x)), validate)


@functools.cache
def rentals(root: str, working_days: bool, validate: bool) -> Dataset:
    """From the 24 hours before, the next one's rentals in hundreds. Every fifth day is held out."""
    columns = ("cnt", "hr", "workingday", "temp", "hum", "windspeed", "weathersit")
    table = scenarios.read_table(
        folder(root, "bikes") / "hour.csv",
        {**dict.fromkeys(columns, float), "dteday": datetime.date.fromisoformat},
    )
    angle = 2 * np.pi * table["hr"] / 24
    rows = np.stack(
        [table["cnt"] / 100, np.sin(angle), np.cos(angle), *(table[x] for x in columns[2:])], 1
    )
    hours = np.flatnonzero(table["workingday"][24:] == working_days) + 24
    x = rows[hours[:, None] + np.arange(-24, 0)].astype(np.float32)
    days = np.array([day.day for day in table["dteday"][hours]])
    return _every_fifth(x, rows[hours, :1].astype(np.float32), days, validate)


def _every_fifth(x: np.ndarray, y: np.ndarray, count: np.ndarray, validate: bool) -> Dataset:
    held = count % 5 == int(validate)
    train = ~held & (count % 5 != 0)
    return Dataset(x[train], y[train], x[held], y[held])
