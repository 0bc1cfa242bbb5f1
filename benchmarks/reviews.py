"""`update` on sound and spoiled data: its verdicts, and its estimate of drift beside the truth.

`--data` is the folder that `corpora.py` describes. Each job's first update is made in each way.
"""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import job_runner
import keras
import numpy as np
import unlike_jobs
from harness import experiment
from harness.experiment import FLAGS
from job_runner import Data, Scores
from jobs import JOBS
from ledger import Ledger

import keras_conceptor as kc
from keras_conceptor import _display

#: The jobs on which the review's limits were set.
TUNING = (
    *("intents", "emotions_some", "slots", "bank", "photos", "masks_unmarked"),
    *("shallow", "transformer", "regression", "recurrent", "sensors"),
)
#: A spoiled update is harmful if any of its scores is this far below the sound update's.
HARM = 10
_UPDATE = importlib.import_module("keras_conceptor.editing.update")


@dataclass(frozen=True)
class Trial:
    """A trained stock model, and the update that it is to get.

    Attributes:
        held: Old inputs that it was not trained on.
        ready: Compiles a model.
        added: The number of new classes.
    """

    model: keras.Model
    old: Data
    held: np.ndarray
    new: Data
    ready: Callable[[keras.Model], keras.Model]
    score: Callable[[keras.Model], Scores]
    options: dict[str, Any]
    added: int = 0


def of_user(name: str, seed: int) -> Trial:
    job = JOBS[name](slice(int(FLAGS.validate), None, 2))
    is_held = np.random.default_rng(seed).random(len(job.parts[0][1])) < 0.1
    x, y = job_runner.rows(job.parts[0], ~is_held)
    _, (new_x, new_y) = next(job.updates())
    return Trial(
        job.fit(job.ready(job.build(job.widths[0])), (x, y), 0),
        (x, job.narrow(y, 0)),
        job.parts[0][0][is_held],
        (new_x, job.narrow(new_y, 1)),
        job.ready,
        lambda model: job.score(functools.partial(model.predict, batch_size=500, verbose=0), 1),
        {"epochs": job.epochs, "batch_size": 32 if job.feed else job.batch},
        job.widths[1] - job.widths[0],
    )


def of_unlike(name: str, seed: int) -> Trial:
    job = unlike_jobs.JOBS[name]
    old, new = job.tasks()
    return Trial(
        job.to_protect(seed),
        (old.x_train, old.y_train),
        old.x_test[:2000],
        (new.x_train, new.y_train),
        functools.partial(job.ready, rows=len(new.x_train)),
        job.scores,
        {"epochs": job.epochs, "batch_size": 64},
    )


def unshifted(trial: Trial) -> Data | None:
    (x, y), width = trial.new, trial.model.output_shape[-1]
    if not trial.added:
        return None
    if y.dtype.kind == "f":
        return x, np.pad(y[:, width:], ((0, 0), (0, width)))
    return x, np.where(y >= width, y - width, y)


def rescaled(trial: Trial) -> Data | None:
    x, y = trial.new
    is_bytes = x.min() >= 0 and 200 < x.max() <= 255
    return (x / 255 if is_bytes else x * 255, y) if x.dtype.kind == "f" else None


def swapped(trial: Trial) -> Data | None:
    """Two columns of a table or a series, or red and blue."""
    x, y = trial.new
    if x.dtype.kind != "f" or x.shape[-1] < 3 or x.shape[1:] == (14, 14):
        return None
    return x[..., [2, 1, 0, *range(3, x.shape[-1])]], y


#: The new data in each way, or `None` where that way does not apply.
WAYS: dict[str, Callable[[Trial], Data | None]] = {
    "sound": lambda trial: trial.new,
    "sample": lambda trial: trial.new,  # After consolidating 300 rows.
    "unprotected": lambda trial: trial.new,
    "shuffled": lambda trial: (trial.new[0], np.random.default_rng(0).permutation(trial.new[1])),
    "zeros": lambda trial: (trial.new[0], 0 * trial.new[1]),
    "unshifted": unshifted,
    "rescaled": rescaled,
    "swapped": swapped,
}


def run(trial: Trial, way: str, data: Data) -> dict[str, float]:
    method = kc.TwoSidedRegularizer(gamma=0) if way == "unprotected" else None
    model = trial.ready(kc.protect(trial.model, method))
    rows = np.random.default_rng(0).permutation(len(trial.old[1]))[
        : 300 if way == "sample" else None
    ]
    model.consolidate(*job_runner.rows(trial.old, rows), weight=1, verbose=0)
    model = kc.add_classes(model, trial.added) if trial.added else model
    found: dict[str, float] = {"passed": 0}

    def look(_: keras.Model) -> None:
        if model.optimizer.iterations.numpy():
            found.update({f"score {key}": each for key, each in trial.score(model).items()})
            found["truth"] = 100 * kc.drift(model, trial.held).changed

    def refuse(_: kc.Review) -> bool:
        found["passed"] = 1
        return False

    # Every update is refused, so that it can be scored in the place of being rolled back.
    with mock.patch.object(_UPDATE, "rollback", look):
        try:
            kc.update(model, *data, accept=refuse, verbose=0, **trial.options)
        except kc.UpdateRejected as error:
            said = error.review.notes if found["passed"] else error.review.reasons
            print(*(f"  {each[:150]}" for each in said), sep="\n")
            found |= {"estimate": 100 * error.review.changed} if "truth" in found else {}
        except FloatingPointError:
            pass
    return found


def summary(jobs: list[dict[str, Any]]) -> tuple[str, ...]:
    sound, harmful, estimates = [], [], []
    for job in jobs:
        for seed, base in job["sound"].items():
            for way, run in ((way, runs[seed]) for way, runs in job.items() if seed in runs):
                costs = [x - run.get(key, -np.inf) for key, x in base.items() if "score" in key]
                if way == "sound":
                    sound.append(run["passed"])
                elif way != "sample" and max(costs) > HARM:
                    harmful.append(1 - run["passed"])
                estimates += [(run["estimate"], run["truth"])] if "estimate" in run else []
    said, truth = np.array(estimates).T
    is_near = (np.abs(said - truth) <= 1) | ((said <= 2 * truth) & (truth <= 2 * said))
    counts = (sound, harmful, is_near, (said < 5)[truth > 20])
    return tuple(f"{np.sum(each):.0f} of {len(each)}" for each in counts)


def main(_: list[str]) -> None:
    ledger, names = Ledger("reviews"), [*list(JOBS)[:12], *unlike_jobs.JOBS]
    for name in FLAGS.jobs or names:
        for seed in range(FLAGS.seeds):
            keras.utils.set_random_seed(seed)
            trial = (of_user if name in JOBS else of_unlike)(name, seed)
            for way in FLAGS.methods or WAYS:
                if (data := WAYS[way](trial)) is not None:
                    ledger.once(name, way, seed, functools.partial(run, trial, way, data))
    halves = {
        title: [job for name, job in ledger.runs.items() if (name in TUNING) is is_tuning]
        for title, is_tuning in (("Used to set the limits", True), ("The others", False))
    }
    titles = ("Sound, passed", "Harmful, rejected", "Estimate near", "Under 5% where over 20%")
    print(_display.table(("Jobs", *titles), [(k, *summary(x)) for k, x in halves.items() if x]))


if __name__ == "__main__":
    experiment.start(main)
