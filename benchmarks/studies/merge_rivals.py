"""Other ways to merge, for `merging.py`. Each gives weights for each of its settings."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_conceptor.backend import internals
from keras_conceptor.backend.interception import intercept

Inputs = dict[str, np.ndarray]
Weights = list[np.ndarray]
Candidates = Iterator[tuple[str, Weights]]


def candidates(
    stock: keras.Model, base: Weights, tuned: list[Weights], inputs: list[Inputs]
) -> dict[str, Candidates]:
    """`stock` is a model that takes these weights. `inputs` is what each was tuned on."""
    return {
        "mean of weights": iter([("nothing to choose", mean(tuned))]),
        "task arithmetic": task_arithmetic(base, tuned),
        "TIES": ties(base, tuned),
        "RegMean": regmean(stock, tuned, inputs),
    }


def mean(tuned: list[Weights]) -> Weights:
    return [np.mean(each, axis=0) for each in zip(*tuned, strict=True)]


def task_arithmetic(base: Weights, tuned: list[Weights]) -> Candidates:
    """Ilharco and others (2023): the base plus a share of the sum of the changes."""
    total = _changes(base, tuned).sum(axis=0)
    for scale in (0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 1.0):
        yield f"scale {scale}", _moved(base, scale * total)


def ties(base: Weights, tuned: list[Weights]) -> Candidates:
    """Yadav and others (2023): keep the largest changes, elect a sign, average those that agree.

    Most rows of the table of words do not change, so the share kept is of the changes that are
    not 0: a fifth of all would trim nothing.
    """
    changes = _changes(base, tuned)
    for kept in (0.2, 0.5, 1.0):
        least = [[np.quantile(np.abs(each[each != 0]), 1 - kept)] for each in changes]
        trimmed = changes * (np.abs(changes) >= least)
        agrees = trimmed * np.sign(trimmed.sum(axis=0)) > 0
        change = (trimmed * agrees).sum(axis=0) / np.maximum(agrees.sum(axis=0), 1)
        for scale in (0.4, 0.6, 0.8, 1.0, 1.3):
            yield f"keeps {kept}, scale {scale}", _moved(base, scale * change)


def regmean(stock: keras.Model, tuned: list[Weights], inputs: list[Inputs]) -> Candidates:
    """Jin and others (2023): each linear layer by least squares on its inputs; the rest, the mean.

    The paper averages the table of words. Least squares weighs each row by its count, so that is
    tried too.
    """
    grams = [_grams(stock, *pair) for pair in zip(tuned, inputs, strict=True)]
    table = next(i for i, w in enumerate(stock.weights) if "token_embedding" in w.path)
    size = len(tuned[0][table])
    counts = np.array([np.bincount(x["token_ids"].ravel(), minlength=size) for x in inputs]) + 1e-6
    by_count = np.einsum("tw,twd->wd", counts / counts.sum(axis=0), [x[table] for x in tuned])
    for alpha, counts_words in itertools.product((0.5, 0.7, 0.9, 0.99), (False, True)):
        merged = mean(tuned)
        for place in grams[0]:
            shrunk = [alpha * x[place] + (1 - alpha) * np.diag(np.diag(x[place])) for x in grams]
            pairs = zip(shrunk, tuned, strict=True)
            right = sum(gram @ weights[place].reshape(len(gram), -1) for gram, weights in pairs)
            merged[place] = np.linalg.solve(sum(shrunk), right).reshape(merged[place].shape)
        merged[table] = by_count if counts_words else merged[table]
        yield f"alpha {alpha}, words {'by count' if counts_words else 'averaged'}", merged


def _grams(stock: keras.Model, weights: Weights, x: Inputs) -> dict[int, np.ndarray]:
    """By the place of each kernel that reads tokens, the mean of `x xᵀ` over the real ones."""
    stock.set_weights(weights)
    places = {id(weight): place for place, weight in enumerate(stock.weights)}
    grams: dict[int, np.ndarray] = {}
    total, batch = int(x["padding_mask"].sum()), x

    def noting(call: Callable[..., Any], place: int) -> Callable[..., Any]:
        def noted(inputs: Any, **kwargs: Any) -> Any:
            rows = keras.ops.convert_to_numpy(inputs)[batch["padding_mask"] > 0]
            rows = rows.reshape(len(rows), -1)
            grams[place] = grams.get(place, 0) + (rows.T @ rows).astype(np.float64) / total
            return call(inputs, **kwargs)

        return noted

    with contextlib.ExitStack() as stack:
        for layer in internals.all_layers(stock):
            is_linear = isinstance(layer, keras.layers.Dense | keras.layers.EinsumDense)
            if is_linear and layer.name != "pooled_dense":  # Nothing reads the pooler here.
                hook = noting(layer.call, places[id(layer.kernel)])
                stack.enter_context(intercept(layer, "call", hook))
        for start in range(0, len(x["token_ids"]), 256):
            rows = np.arange(start, start + 256)
            # One shape for all batches: rows past the end are repeats, marked as padding.
            batch = {key: each.take(rows, axis=0, mode="clip") for key, each in x.items()}
            batch["padding_mask"] = batch["padding_mask"] * (rows < len(x["token_ids"]))[:, None]
            stock(batch)
    return grams


def _changes(base: Weights, tuned: list[Weights]) -> np.ndarray:
    flat = np.stack([np.concatenate([w.ravel() for w in each]) for each in (base, *tuned)])
    return flat[1:] - flat[0]


def _moved(base: Weights, change: np.ndarray) -> Weights:
    parts = np.split(change, np.cumsum([weight.size for weight in base])[:-1])
    return [weight + part.reshape(weight.shape) for weight, part in zip(base, parts, strict=True)]
