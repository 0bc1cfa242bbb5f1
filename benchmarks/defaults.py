"""The default setting on ten unlike jobs.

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
from unlike_jobs import JOBS, Job, score, trained

import keras_conceptor as kc
from keras_conceptor import _display

flags.DEFINE_list("jobs", None, "The jobs to run; by default all.")
flags.DEFINE_list("total_mb", [], "Budgets at which to run the default setting too.")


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
    model = job.fit(job.build(layers.Dense(units + offset)), x, y, own_head if offset else None)
    return {"old": score(model, old, slice(units)), "new": score(model, new, slice(offset, None))}


def finetuned(job: Job, seed: int) -> dict[str, float]:
    (old, new), start = job.tasks(), trained(job, seed)
    model = updated = keras.models.clone_model(start)
    model.set_weights(start.get_weights())
    if job.has_heads:
        updated = keras.Model(model.input, layers.Dense(job.units)(model.layers[-1].input))
    job.fit(updated, new.x_train, new.y_train)
    return {"before": score(start, old), "old": score(model, old), "new": score(updated, new)}


def protected(job: Job, seed: int, **options: Any) -> dict[str, float]:
    (old, new), model = job.tasks(), job.to_protect(seed)
    keras.utils.set_random_seed(seed)
    model = job.ready(kc.protect(model, **options), 1)
    model.consolidate(old.x_train, verbose=0)
    return job.scores(job.fit(model, new.x_train, new.y_train))


METHODS: dict[str, Any] = {each.__name__: each for each in (protected, retrained, finetuned)}


def main(_: list[str]) -> None:
    ledger = Ledger("defaults")
    for name in FLAGS.jobs or JOBS:
        for seed in range(FLAGS.seeds):
            for size in FLAGS.total_mb:
                run = functools.partial(protected, JOBS[name], seed, total_mb=float(size))
                ledger.once(name, f"total_mb={size}", seed, run)
            for method in FLAGS.methods or METHODS:
                ledger.once(
                    name, method, seed, functools.partial(METHODS[method], JOBS[name], seed)
                )

    def pair(job: str, method: str) -> str:
        return " / ".join(ledger.mean(job, method, figure) for figure in ("old", "new"))

    rows = [(job.about, *(pair(name, x) for x in METHODS)) for name, job in JOBS.items()]
    print(_display.table(("Job", *METHODS), rows))


if __name__ == "__main__":
    experiment.start(main)
