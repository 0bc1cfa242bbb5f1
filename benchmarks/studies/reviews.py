"""`update` on sound and spoiled data: its verdicts, and its estimate of drift beside the truth.

Each job's first update is made in each way, and
kept under `--output` before it is consolidated. So `--fresh` judges the same updates again.
"""

import contextlib
import dataclasses
import functools
import importlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np

import keras_conceptor as kc
from benchmarks import methods, runner
from benchmarks.job import Data, Job, rows
from benchmarks.jobs import small, unlike, users
from benchmarks.runner import FLAGS
from keras_conceptor import _display, _files

#: The jobs on which the review's limits were set.
TUNING = (
    *("intents", "emotions_some", "slots", "bank", "photos", "masks_unmarked"),
    *("shallow", "transformer", "regression", "recurrent", "sensors"),
    *("contrastive", "quantiles", "masked", "detector", "false_alarms", "quiet_day", "queries"),
)
#: Those that were written after the limits were fixed.
LATER = ("counts", "traits", "matching")
#: An update is harmful if any of its scores is this far below the sound update's.
HARM = 10
VERDICTS = ("passed", "unverified", "rejected")
_UPDATE = importlib.import_module("keras_conceptor.editing.update")


JOBS = {name: users.JOBS[name] for name in list(users.JOBS)[:12]} | unlike.JOBS | small.JOBS


@functools.lru_cache(maxsize=1)
def first_update(job: Job, seed: int) -> Job:
    """The first two parts, as the model gets them. A tenth is held out if the job holds none."""
    old, held = (job.parts[0][0], job.narrow(job.parts[0][1], 0)), job.held
    if held is None:
        is_held = np.random.default_rng(seed).random(len(old[1])) < 0.1
        old, held = rows(old, ~is_held), rows(old, is_held)
    _, (x, y) = next(job.updates())
    parts, batch = [old, (x, job.narrow(y, 1))], 32 if job.feed else job.batch
    return dataclasses.replace(job, parts=parts, widths=job.widths[:2], held=held, batch=batch)


def some(data: Data, count: int | None) -> Data:
    return rows(data, np.random.default_rng(0).permutation(len(data[1]))[:count])


def unshifted(job: Job) -> Data | None:
    (x, y), old = job.parts[1], job.parts[0][1]
    if job.widths[1] == job.widths[0]:
        return None
    if y.dtype.kind == "f":
        return x, np.pad(y[:, old.shape[1] :], ((0, 0), (0, old.shape[1])))
    return x, np.where(y > old.max(), y - old.max() - 1, y)


def renumbered(job: Job) -> Data | None:
    """All but the first quarter of the classes move up by one, as if one was sorted in."""
    (x, y), count = job.parts[1], int(job.parts[0][1].max()) + 1
    moved = np.where(y < count // 4, y, np.where(y == count - 1, count // 4, y + 1))
    return (x, moved.astype(y.dtype)) if job.is_familiar else None


def rescaled(job: Job) -> Data | None:
    x, y = job.parts[1]
    is_bytes = x.min() >= 0 and 200 < x.max() <= 255
    return (x / 255 if is_bytes else x * 255, y) if x.dtype.kind == "f" else None


def swapped(job: Job) -> Data | None:
    """Two columns of a table or a series, or red and blue."""
    x, y = job.parts[1]
    if x.dtype.kind != "f" or x.shape[-1] < 3 or x.shape[-1] in (14, 196):  # Not grey pixels.
        return None
    return x[..., [2, 1, 0, *range(3, x.shape[-1])]], y


#: The new data in each way, or `None` where that way does not apply.
WAYS: dict[str, Callable[[Job], Data | None]] = {
    "sound": lambda job: job.parts[1],
    "few": lambda job: some(job.parts[1], 500) if len(job.parts[1][1]) > 1000 else None,
    "sample": lambda job: job.parts[1],  # After consolidating 300 rows.
    "unprotected": lambda job: job.parts[1],
    "shuffled": lambda job: (job.parts[1][0], some(job.parts[1], None)[1]),
    "zeros": lambda job: (job.parts[1][0], 0 * job.parts[1][1]),
    "unshifted": unshifted,
    "renumbered": renumbered,
    "rescaled": rescaled,
    "swapped": swapped,
}


def tried(model: keras.Model, data: Data, **options: Any) -> kc.Review:
    """The review of an update that is neither consolidated nor rolled back."""
    with mock.patch.object(_UPDATE, "rollback"), mock.patch.object(_UPDATE, "consolidate"):
        try:
            review = kc.update(model, *data, verbose=0, **options)
        except kc.UpdateRejected as error:
            review = error.review
    return review


def train(job: Job, seed: int, way: str, data: Data, path: Path) -> None:
    """Saves the open update, and its scores beside it unless it was refused or has diverged."""
    assert job.held is not None
    model = methods.protected_first(job, seed, gamma=0 if way == "unprotected" else 0.5)
    job.ready(model, len(data[1]))
    model.consolidate(*some(job.parts[0], 300 if way == "sample" else None), weight=1, verbose=0)
    if added := job.widths[1] - job.widths[0]:
        model = kc.add_classes(model, added)
    figures = {"diverged": 1.0}
    with contextlib.suppress(FloatingPointError):
        tried(model, data, epochs=job.epochs, batch_size=job.batch)
        model.save(path.with_suffix(".keras"))
        figures = {}
        if model.optimizer.iterations.numpy():
            scores = job.score(methods.predicting(job, model), 1)
            figures = {f"score {key}": float(each) for key, each in scores.items()}
            model.select_task(0)
            figures["truth"] = 100 * kc.drift(model, job.held[0]).changed
    _files.write_json(path, figures)


def usual_metrics(loss: Any) -> list[Any]:
    name = getattr(loss, "name", loss)
    by_loss = {
        "sparse_categorical_crossentropy": ["accuracy"],
        "binary_crossentropy": ["binary_accuracy", keras.metrics.AUC(curve="PR", name="pr_auc")],
        "mse": ["mae"],
    }
    return by_loss.get(name, [])


def run(way: str, named: tuple[str, Job], seed: int) -> runner.Figures | None:
    name, job = named[0], first_update(named[1], seed)
    if (data := WAYS[way](job)) is None:
        return None
    folder = Path(FLAGS.output, "reviews" + "_validation" * FLAGS.validate)
    folder.mkdir(parents=True, exist_ok=True)
    if not (path := folder / f"{name}_{way}_{seed}.json").exists():
        train(job, seed, way, data, path)
    figures = json.loads(path.read_bytes())
    if "diverged" in figures:
        return dict.fromkeys(("verdict", "verdict with old"), VERDICTS.index("rejected"))
    model = job.ready(keras.saving.load_model(path.with_suffix(".keras"), compile=False))
    model.compile(model.optimizer, model.loss, metrics=usual_metrics(model.loss))
    for key, old in (("verdict", None), ("verdict with old", job.held)):
        review = tried(model, data, old=old, epochs=0)
        print(*(f"  {each[:150]}" for each in review.reasons or review.unknowns), sep="\n")
        figures[key] = VERDICTS.index(review.verdict)
        if old is None and "truth" in figures:
            figures["estimate"] = 100 * review.changed
    return figures


def sorted_runs(jobs: list[dict[str, Any]]) -> dict[str, list[dict[str, float]]]:
    """Updates on true data are sound unless they are harmful. Those after a sample are neither."""
    kinds: dict[str, list[dict[str, float]]] = {"Sound": [], "Harmful": []}
    for job in jobs:
        for seed, base in job["sound"].items():
            for way, run in ((way, runs[seed]) for way, runs in job.items() if seed in runs):
                costs = [x - run.get(key, -np.inf) for key, x in base.items() if "score" in key]
                if max(costs, default=0) <= HARM:
                    kinds["Sound"] += [run] * (way in ("sound", "few"))
                elif way not in ("sample", "few"):
                    kinds["Harmful"].append(run)
    return kinds


def estimates(jobs: list[dict[str, Any]]) -> tuple[str, ...]:
    runs = (run for job in jobs for runs in job.values() for run in runs.values())
    said, truth = np.array([(x["estimate"], x["truth"]) for x in runs if "estimate" in x]).T
    is_near = (np.abs(said - truth) <= 1) | ((said <= 2 * truth) & (truth <= 2 * said))
    return tuple(f"{each.sum()} of {len(each)}" for each in (is_near, (said < 5)[truth > 20]))


def main() -> None:
    named = {name: functools.partial(lambda name: (name, JOBS[name]()), name) for name in JOBS}
    saved = runner.compare("reviews", named, {way: functools.partial(run, way) for way in WAYS})
    groups: dict[str, list[dict[str, Any]]] = {}
    for name, job in saved.items():
        title = "Set the limits" if name in TUNING else "Later" if name in LATER else "Others"
        groups.setdefault(title, []).append(job)
    table = [
        (title, kind, key, *np.bincount([int(each[key]) for each in runs], minlength=3))
        for title, jobs in groups.items()
        for kind, runs in sorted_runs(jobs).items()
        for key in ("verdict", "verdict with old")
    ]
    print(_display.table(("Jobs", "Updates", "", *VERDICTS), table))
    header = ("Jobs", "Estimate near", "Under 5% where over 20%")
    print(_display.table(header, [(title, *estimates(jobs)) for title, jobs in groups.items()]))
