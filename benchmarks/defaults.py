"""The default setting on ten unlike jobs, and the estimate of `drift` beside the truth.

`--data` is the folder that `corpora.py` describes.
"""

import functools
from typing import Any

import keras
import numpy as np
from harness import experiment
from harness.experiment import FLAGS, flags
from keras import layers, ops
from ledger import Ledger
from unlike_jobs import JOBS, Job

import keras_conceptor as kc
from keras_conceptor import _display
from keras_conceptor.scenarios import Dataset, accuracy

flags.DEFINE_list("jobs", None, "The jobs to run; by default all.")
flags.DEFINE_list("total_mb", [], "Budgets at which to run the default setting too.")
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
GAMMAS = {"default": None, "weak": 0.01, "off": 0.0}


def fit(
    job: Job, model: keras.Model, x: np.ndarray, y: np.ndarray, loss: Any = None
) -> keras.Model:
    steps = job.epochs * -(-len(x) // 64)
    rate = keras.optimizers.schedules.CosineDecay(job.rate, steps) if job.decays else job.rate
    optimizer = keras.optimizers.SGD(rate, 0.9) if job.uses_sgd else keras.optimizers.Adam(rate)
    model.compile(optimizer, loss or ("mse" if job.units == 1 else LOSS))
    model.fit(x, y, batch_size=64, epochs=job.epochs, verbose=0)
    return model


def build(job: Job, data: Dataset, head: keras.Layer) -> keras.Model:
    inputs = keras.Input(data.x_train.shape[1:], dtype=data.x_train.dtype.name)
    return keras.Model(inputs, head(job.trunk(inputs)))


def score(model: keras.Model, data: Dataset, columns: slice = slice(None)) -> float:
    """Accuracy, or 100 R² for regression."""
    found, y = model.predict(data.x_test, batch_size=1000, verbose=0)[:, columns], data.y_test
    if found.shape[1] > 1:
        return accuracy(found, y)
    return float(100 * (1 - np.mean((found.ravel() - y.ravel()) ** 2) / y.var()))


@functools.lru_cache(maxsize=1)
def trained(job: Job, seed: int) -> keras.Model:
    """Every update starts from this stock model, and leaves it as it is."""
    keras.utils.set_random_seed(seed)
    old = job.tasks()[0]
    return fit(job, build(job, old, layers.Dense(job.units)), old.x_train, old.y_train)


def retrained(job: Job, seed: int) -> dict[str, float]:
    (old, new), units = job.tasks(), job.units
    offset = units * job.has_heads

    def own_head(y: Any, logits: Any) -> Any:
        is_own = ops.equal(
            ops.arange(2 * units) // units, ops.cast(ops.reshape(y, (-1, 1)), "int32") // units
        )
        return ops.sparse_categorical_crossentropy(y, ops.where(is_own, logits, -1e9), True)

    x, y = (
        np.concatenate([old.x_train, new.x_train]),
        np.concatenate([old.y_train, new.y_train + offset]),
    )
    model = fit(
        job, build(job, old, layers.Dense(units + offset)), x, y, own_head if offset else None
    )
    return {"old": score(model, old, slice(units)), "new": score(model, new, slice(offset, None))}


def finetuned(job: Job, seed: int) -> dict[str, float]:
    (old, new), start = job.tasks(), trained(job, seed)
    model = updated = keras.models.clone_model(start)
    model.set_weights(start.get_weights())
    if job.has_heads:
        updated = keras.Model(model.input, layers.Dense(job.units)(model.layers[-1].input))
    fit(job, updated, new.x_train, new.y_train)
    return {"before": score(start, old), "old": score(model, old), "new": score(updated, new)}


def protected(gamma: float | None, job: Job, seed: int, **options: Any) -> dict[str, float]:
    (old, new), model = job.tasks(), trained(job, seed)
    keras.utils.set_random_seed(seed)
    if job.has_heads:
        weights, model = model.get_weights(), build(job, old, kc.TaskHeads(job.units))
        for variable, value in zip(model.trainable_variables, weights, strict=True):
            variable.assign(value)
    method = None if gamma is None else kc.TwoSidedRegularizer(gamma)
    model = kc.protect(model, method, **options)
    model.compile("adam", "mse" if job.units == 1 else LOSS)
    model.consolidate(old.x_train, verbose=0)
    fit(job, model, new.x_train, new.y_train)
    learned = score(model, new)
    model.select_task(0)
    report = {
        "estimate": 100 * kc.drift(model).changed,
        "truth": 100 * kc.drift(model, old.x_test).changed,
    }
    return {"old": score(model, old), "new": learned, **report}


METHODS: dict[str, Any] = {
    "retrained": retrained,
    "finetuned": finetuned,
    **{name: functools.partial(protected, gamma) for name, gamma in GAMMAS.items()},
}


def main(_: list[str]) -> None:
    ledger = Ledger("defaults")
    for name in FLAGS.jobs or JOBS:
        for seed in range(FLAGS.seeds):
            for size in FLAGS.total_mb:
                run = functools.partial(protected, None, JOBS[name], seed, total_mb=float(size))
                ledger.once(name, f"total_mb={size}", seed, run)
            for method in FLAGS.methods or METHODS:
                ledger.once(
                    name, method, seed, functools.partial(METHODS[method], JOBS[name], seed)
                )

    def pair(job: str, method: str, figures: tuple[str, str]) -> str:
        return " / ".join(ledger.mean(job, method, figure) for figure in figures)

    scored = ("default", "retrained", "finetuned")
    rows = [
        (
            job.about,
            *(pair(name, x, ("old", "new")) for x in scored),
            *(pair(name, x, ("estimate", "truth")) for x in GAMMAS),
        )
        for name, job in JOBS.items()
    ]
    print(_display.table(("Job", *scored, *(f"changed, {each}" for each in GAMMAS)), rows))
    runs = (run for job in ledger.runs.values() for x in GAMMAS for run in job.get(x, {}).values())
    said, truth = np.array([(run["estimate"], run["truth"]) for run in runs]).reshape(-1, 2).T
    is_near = (np.abs(said - truth) <= 0.5) | ((said <= 2 * truth) & (truth <= 2 * said))
    print(
        f"The estimate is within a factor of 2, or half a point, in {is_near.sum()} of {len(said)}."
    )
    print(f"It says under 2% when over 10% changed in {np.sum((said < 2) & (truth > 10))}.")


if __name__ == "__main__":
    experiment.start(main)
