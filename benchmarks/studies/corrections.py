"""Correcting 30 wrong answers of the `photos` net: the share fixed, and the points lost elsewhere.

The corrections are held-out photographs, of any
class or of the class with the most errors, and the cost is counted on all the others.
"""

import functools

import numpy as np

import keras_conceptor as kc
from benchmarks import methods, runner
from benchmarks.job import Job, rows
from benchmarks.jobs import parts, users


def corrected(of_one_class: bool, job: Job, seed: int) -> dict[str, float]:
    model = methods.protected_first(job, seed)
    model.consolidate(*job.parts[0], verbose=0)
    data = np.load(parts.folder("photos") / "cifar11.npz")
    x, y = rows((data["x_test"], data["y_test"]), data["y_test"] < job.widths[0])

    def is_right() -> np.ndarray:
        return model.predict(x, batch_size=500, verbose=0).argmax(axis=1) == y

    before, passed = is_right(), True
    is_chosen = ~before & (y == np.bincount(y[~before]).argmax() if of_one_class else True)
    wrong = np.random.default_rng(seed).permutation(np.flatnonzero(is_chosen))[:30]
    try:
        kc.update(model, x[wrong], y[wrong], corrections=True, epochs=20, verbose=0)
    except kc.UpdateRejected as error:
        print(error)
        passed = False
    after = is_right()
    cost = np.delete(before, wrong).mean() - np.delete(after, wrong).mean()
    return {
        "rows": len(wrong),
        "passed": passed,
        "fixed": 100 * after[wrong].mean(),
        "cost": 100 * cost,
    }


def main() -> None:
    kinds = {"any class": False, "one class": True}
    ways = {kind: functools.partial(corrected, of_one) for kind, of_one in kinds.items()}
    runner.compare("corrections", {"photos": users.photos}, ways)
