"""Audits saved files: can rows be read back, or told from rows that were never trained on?

The attacks read the file's arrays by their keys
alone, so they work on every format from 2 on.
"""

import collections
import functools
import io
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np
from keras import layers
from scipy import stats

import keras_conceptor as kc
from benchmarks import corpora, runner
from benchmarks.runner import FLAGS

Arrays = dict[str, np.ndarray]
Data = tuple[np.ndarray, np.ndarray]
#: An update follows a first task of this many rows. Small tasks are repeated up to `MEMBERS` rows.
FIRST, MEMBERS, MOST_REPEATS = 2000, 100, 5
#: A value and a word that one row alone has.
PLANTED_VALUE, PLANTED_WORDS, WORDS = -8019.25, (2597, 2598, 2599), 2600


def data_of(root: str, kind: str) -> Data:
    if kind == "table":
        data = corpora.gases(root, (1, 2, 3, 4, 5, 6, 8, 9), False)
    else:
        data = (
            corpora.intents(root, False)
            if kind == "texts"
            else corpora.images(root, "mnist", False)
        )
    x, y = (
        np.concatenate([data.x_train[:9000], data.x_test]),
        np.concatenate([data.y_train[:9000], data.y_test]),
    )
    return (x.reshape(-1, 14, 2, 14, 2).mean((2, 4)).reshape(-1, 196) if kind == "images" else x), y


def net(x: np.ndarray, classes: int) -> keras.Model:
    first = [layers.Embedding(WORDS, 32, mask_zero=True), layers.GlobalAveragePooling1D()]
    stack = [
        *first[: 2 * (x.dtype.kind == "i")],
        layers.Dense(48, "relu"),
        layers.Dense(classes, "softmax"),
    ]
    model = kc.protect(
        keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype.name), *stack]), trained=False
    )
    model.compile(keras.optimizers.Adam(0.003), "sparse_categorical_crossentropy")
    return model


def learn(model: keras.Model, x: np.ndarray, y: np.ndarray) -> None:
    model.fit(x, y, batch_size=64, epochs=6, verbose=0)
    model.consolidate(x, y, verbose=0)


def arrays_in(model: keras.Model) -> Arrays:
    found: Arrays = {}

    def visit(key: str, item: object) -> None:
        if isinstance(item, h5py.Dataset):
            found[key] = np.asarray(item)

    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "model.keras"))
        with h5py.File(io.BytesIO(zipfile.Path(path, "model.weights.h5").read_bytes())) as file:
            file.visititems(visit)
    for key in [key for key in found if key.endswith("lineage_before")]:  # A file within the file.
        found |= {
            f"{key}/{name}": x for name, x in np.load(io.BytesIO(found[key].tobytes())).items()
        }
    for key in [key for key in found if key.endswith("_triangle")]:
        lower = np.tri(int(np.sqrt(2 * found[key].size)), dtype=bool)
        matrix = np.zeros(lower.shape)
        matrix[lower] = matrix.T[lower] = found.pop(key)
        found[key] = matrix
    return found


def one(arrays: Arrays, ending: str) -> np.ndarray | None:
    return next((each for key, each in arrays.items() if key.endswith(ending)), None)


def read_back(arrays: Arrays, weights: list[np.ndarray], x: np.ndarray) -> set[str]:
    """The arrays that give the first row back, or what was planted in it, weights aside."""
    found, row = set(), x[0].astype(np.float64)
    for key, array in arrays.items():
        name = key.rsplit("/", 1)[-1] if "optimizer" not in key else "optimizer"
        if array.dtype.kind not in "fi" or any(np.array_equal(array, each) for each in weights):
            continue
        if x.dtype.kind == "i":
            is_named = key.endswith("values") and np.isin(PLANTED_WORDS, array).any()
            # The planted words stand out, together, from the word before them, which no text has.
            by_word = (
                np.abs(array[WORDS - 4 : WORDS]).reshape(4, -1).sum(axis=1)
                if array.ndim and len(array) in (WORDS, WORDS + 1)
                else np.zeros(4)
            )
            found |= {name} if is_named or np.all(by_word[1:] > 1.01 * by_word[0]) else set()
            continue
        found |= {name} if np.any(array == PLANTED_VALUE) else set()
        for side in (array, array.T) if array.ndim == 2 else ():
            if side.shape[1] in (len(row), len(row) + 1) and side.any():
                side = side[:, 1 : len(row)].astype(np.float64)  # Without the planted value.
                lines = np.vstack([side, np.linalg.svd(side, full_matrices=False)[2][:1]])
                cosines = np.abs(lines @ row[1:]) / (np.linalg.norm(lines, axis=1) + 1e-300)
                found |= {name} if cosines.max() > 0.999 * np.linalg.norm(row[1:]) else set()
    return found


def likeness(
    arrays: Arrays, x: np.ndarray, features: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    """For each kind of statistic, how much like a member each row looks."""
    for key, array in arrays.items():
        for rows in (x, features) if x.dtype.kind == "f" else (features,):
            if (
                key.endswith(("inputs_triangle", "probes_triangle"))
                and len(array) == rows.shape[1] + 1
            ):
                ones = np.column_stack([rows, np.ones(len(rows))])
                inverse = np.linalg.inv(
                    array + 1e-6 * np.trace(array) / len(array) * np.eye(len(array))
                )
                name = key.split("_")[-2] + (
                    " of the first layer" if rows is x else " of the last layer"
                )
                yield name, -np.sum(ones @ inverse * ones, axis=1)
        if key.endswith("inputs_diagonal") and len(array) == WORDS + 1:
            yield "word counts", np.where(x > 0, array[x], np.inf).min(axis=1)
    for prefix, rows, name in (
        ("summary_mixture_", x, "input mixture"),
        ("summary_features_0_", features, "feature mixture"),
    ):
        means, factors, kinds = (
            one(arrays, prefix + each) for each in ("means", "factors", "kinds")
        )
        if means is not None and factors is not None and kinds is not None and means.size:
            rests = []
            for mean, factor in zip(
                means, np.split(factors, np.cumsum(kinds[:-1, 2])), strict=True
            ):
                axes = np.linalg.qr(factor.astype(np.float64).T)[0]
                rests.append(np.sum((rows - mean) ** 2, 1) - np.sum(((rows - mean) @ axes) ** 2, 1))
            yield name, -np.min(rests, axis=0)
    values, ends = (one(arrays, "summary_mixture_" + each) for each in ("values", "ends"))
    if values is not None and ends is not None:
        shares = [
            (np.isin(x, words) & (x > 0)).sum(1) / (x > 0).sum(1)
            for words in np.split(values, ends[:-1])[::2]
        ]
        yield "input mixture", np.max(shares, axis=0)


def auc(scores: list[np.ndarray]) -> float:
    """Each array has the members first, and as many others. Ranks are within one file."""
    found = [
        stats.mannwhitneyu(*np.split(each, 2)).statistic / (len(each) / 2) ** 2 for each in scores
    ]
    return round(float(np.mean(found)), 3)


def audit(data: Data, rows: int, start: Callable[[], keras.Model]) -> dict[str, Any]:
    leaks, scores = set(), collections.defaultdict(list)
    for repeat in range(min(-(-MEMBERS // rows), MOST_REPEATS)):
        keras.utils.set_random_seed(repeat)
        order = FIRST + np.random.default_rng(repeat).permutation(len(data[0]) - FIRST)
        (x, y), judged = (each[order] for each in data), min(rows, len(order) - rows)
        x[0, : 3 if x.dtype.kind == "i" else 1] = (
            PLANTED_WORDS if x.dtype.kind == "i" else PLANTED_VALUE if rows > 1 else x[0, 0]
        )
        learn(model := start(), x[:rows], y[:rows])
        stock, arrays = kc.strip(model), arrays_in(model)
        leaks |= read_back(arrays, stock.get_weights(), x)
        x, y = (np.concatenate([each[rows - judged : rows], each[-judged:]]) for each in (x, y))
        features = np.array(keras.Model(stock.inputs[0], stock.layers[-1].input)(x))
        scores["loss"].append(np.array(stock(x))[np.arange(len(y)), y])
        for name, each in dict(likeness(arrays, x, features)).items():
            scores[name].append(each)
    return {"read back": sorted(leaks), "auc": {name: auc(each) for name, each in scores.items()}}


def prepared(kind: str) -> tuple[Data, keras.Model, dict[str, list[np.ndarray]]]:
    """The data, the model, and its weights before a first task and before an update."""
    x, y = data_of(FLAGS.data, kind)
    order = np.random.default_rng(0).permutation(len(x))
    x, y = x[order], y[order]
    keras.utils.set_random_seed(0)
    model = net(x, int(y.max()) + 1)
    blank = model.get_weights()
    learn(model, x[:FIRST], y[:FIRST])
    return (x, y), model, {"first task": blank, "update": model.get_weights()}


def audited(stage: str, rows: int, job: tuple, seed: int) -> runner.Figures:
    data, model, starts = job

    def restored() -> keras.Model:
        model.set_weights(starts[stage])
        return model

    findings = audit(data, min(rows, len(data[1]) - FIRST - 500), restored)
    for key in findings["read back"]:
        print(f"Read back from {key}")
    return {"read back": len(findings["read back"]), **findings["auc"]}


def main() -> None:
    jobs = {kind: functools.partial(prepared, kind) for kind in ("table", "texts", "images")}
    settings = {
        f"{stage} of {rows}": functools.partial(audited, stage, rows)
        for stage in ("update", "first task")
        for rows in (1, 20, 200, 5000)
    }
    runner.compare("privacy", jobs, settings)
