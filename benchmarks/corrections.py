"""Correcting 30 wrong answers of the `photos` net: the share fixed, and the points lost elsewhere.

`--data` is the folder that `corpora.py` describes. The corrections are held-out photographs, of any
class or of the class with the most errors, and the cost is counted on all the others.
"""

import functools

import job_runner
import jobs
import numpy as np
from harness import experiment
from harness.experiment import FLAGS
from ledger import Ledger

import keras_conceptor as kc


def corrected(job: job_runner.Job, of_one_class: bool, seed: int) -> dict[str, float]:
    model = job.ready(kc.protect(job_runner.first_model(job, seed)))
    model.consolidate(*job.parts[0], verbose=0)
    data = np.load(jobs.folder("photos") / "cifar11.npz")
    x, y = job_runner.rows((data["x_test"], data["y_test"]), data["y_test"] < job.widths[0])

    def is_right() -> np.ndarray:
        return model.predict(x, batch_size=500, verbose=0).argmax(axis=1) == y

    before, passed = is_right(), True
    is_chosen = ~before & (y == np.bincount(y[~before]).argmax() if of_one_class else True)
    rows = np.random.default_rng(seed).permutation(np.flatnonzero(is_chosen))[:30]
    try:
        kc.update(model, x[rows], y[rows], corrections=True, epochs=20, verbose=0)
    except kc.UpdateRejected as error:
        print(error)
        passed = False
    after = is_right()
    cost = np.delete(before, rows).mean() - np.delete(after, rows).mean()
    return {
        "rows": len(rows),
        "passed": passed,
        "fixed": 100 * after[rows].mean(),
        "cost": 100 * cost,
    }


def main(_: list[str]) -> None:
    ledger, job = Ledger("corrections"), jobs.photos(slice(None))
    for seed in range(FLAGS.seeds):
        for kind in ("any class", "one class"):
            run = functools.partial(corrected, job, kind == "one class", seed)
            ledger.once("photos", kind, seed, run)


if __name__ == "__main__":
    experiment.start(main)
