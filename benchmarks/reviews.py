"""`update` on sound and spoiled data: its verdicts, and its estimate of drift beside the truth.

`--data` is the folder that `corpora.py` describes. Each job's first update is made in each way, and
kept under `--output` before it is consolidated. So `--fresh` judges the same updates again.
"""

import contextlib
import functools
import importlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np
from harness import experiment
from harness.experiment import FLAGS
from job_runner import Data, rows
from ledger import Ledger
from review_jobs import NAMES, Trial, trial_of

import keras_conceptor as kc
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


def some(data: Data, count: int | None) -> Data:
    return rows(data, np.random.default_rng(0).permutation(len(data[1]))[:count])


def unshifted(trial: Trial) -> Data | None:
    (x, y), old = trial.new, trial.old[1]
    if not trial.added:
        return None
    if y.dtype.kind == "f":
        return x, np.pad(y[:, old.shape[1] :], ((0, 0), (0, old.shape[1])))
    return x, np.where(y > old.max(), y - old.max() - 1, y)


def renumbered(trial: Trial) -> Data | None:
    """All but the first quarter of the classes move up by one, as if one was sorted in."""
    (x, y), count = trial.new, int(trial.old[1].max()) + 1
    moved = np.where(y < count // 4, y, np.where(y == count - 1, count // 4, y + 1))
    return (x, moved.astype(y.dtype)) if trial.is_familiar else None


def rescaled(trial: Trial) -> Data | None:
    x, y = trial.new
    is_bytes = x.min() >= 0 and 200 < x.max() <= 255
    return (x / 255 if is_bytes else x * 255, y) if x.dtype.kind == "f" else None


def swapped(trial: Trial) -> Data | None:
    """Two columns of a table or a series, or red and blue."""
    x, y = trial.new
    if x.dtype.kind != "f" or x.shape[-1] < 3 or x.shape[-1] in (14, 196):  # Not grey pixels.
        return None
    return x[..., [2, 1, 0, *range(3, x.shape[-1])]], y


#: The new data in each way, or `None` where that way does not apply.
WAYS: dict[str, Callable[[Trial], Data | None]] = {
    "sound": lambda trial: trial.new,
    "few": lambda trial: some(trial.new, 500) if len(trial.new[1]) > 1000 else None,
    "sample": lambda trial: trial.new,  # After consolidating 300 rows.
    "unprotected": lambda trial: trial.new,
    "shuffled": lambda trial: (trial.new[0], some(trial.new, None)[1]),
    "zeros": lambda trial: (trial.new[0], 0 * trial.new[1]),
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


def train(trial: Trial, way: str, data: Data, path: Path) -> None:
    """Saves the open update, and its scores beside it unless it was refused or has diverged."""
    gamma = 0 if way == "unprotected" else 0.5
    model = trial.ready(kc.protect(trial.trained(), kc.TwoSidedRegularizer(gamma)))
    model.consolidate(*some(trial.old, 300 if way == "sample" else None), weight=1, verbose=0)
    model = kc.add_classes(model, trial.added) if trial.added else model
    figures = {"diverged": 1.0}
    with contextlib.suppress(FloatingPointError):
        tried(model, data, **trial.options)
        model.save(path.with_suffix(".keras"))
        figures = {}
        if model.optimizer.iterations.numpy():
            figures = {f"score {key}": float(each) for key, each in trial.score(model).items()}
            figures["truth"] = 100 * kc.drift(model, trial.held[0]).changed
    _files.write_json(path, figures)


def usual_metrics(loss: Any) -> list[Any]:
    name = getattr(loss, "name", loss)
    by_loss = {
        "sparse_categorical_crossentropy": ["accuracy"],
        "binary_crossentropy": ["binary_accuracy", keras.metrics.AUC(curve="PR", name="pr_auc")],
        "mse": ["mae"],
    }
    return by_loss.get(name, [])


def run(trial: Trial, way: str, data: Data, path: Path) -> dict[str, float]:
    if not path.exists():
        train(trial, way, data, path)
    figures = json.loads(path.read_bytes())
    if "diverged" in figures:
        return dict.fromkeys(("verdict", "verdict with old"), VERDICTS.index("rejected"))
    model = trial.ready(keras.saving.load_model(path.with_suffix(".keras"), compile=False))
    model.compile(model.optimizer, model.loss, metrics=usual_metrics(model.loss))
    for key, old in (("verdict", None), ("verdict with old", trial.held)):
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


def main(_: list[str]) -> None:
    ledger, folder = (
        Ledger("reviews"),
        Path(FLAGS.output, "reviews" + "_validation" * FLAGS.validate),
    )
    folder.mkdir(parents=True, exist_ok=True)
    for name in FLAGS.jobs or NAMES:
        for seed in range(FLAGS.seeds):
            trial = trial_of(name, seed)
            for way in FLAGS.methods or WAYS:
                if (data := WAYS[way](trial)) is not None:
                    path = folder / f"{name}_{way}_{seed}.json"
                    ledger.once(name, way, seed, functools.partial(run, trial, way, data, path))
            keras.backend.clear_session()
    groups: dict[str, list[dict[str, Any]]] = {}
    for name, job in ledger.runs.items():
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


if __name__ == "__main__":
    experiment.start(main)
