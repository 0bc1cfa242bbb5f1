"""Runs methods on jobs over seeds, saves each run as it ends, and prints the means."""

import json
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import keras
import numpy as np
from absl import flags

import keras_conceptor as kc
from keras_conceptor import _display, _files

FLAGS = flags.FLAGS
flags.DEFINE_string("data", ".", "The folder of data sets that the README describes.")
flags.DEFINE_list("jobs", None, "The jobs to run; by default all.")
flags.DEFINE_list("methods", None, "The methods to run; by default the usual ones.")
flags.DEFINE_integer("seeds", 1, "The number of runs, with seeds from 0.", lower_bound=1)
flags.DEFINE_bool("validate", False, "Score on validation data, to choose settings.")
flags.DEFINE_bool("fresh", False, "Make a run again even if it is saved.")
flags.DEFINE_string("output", "saved_models", "The folder for models, features and trial runs.")
flags.DEFINE_string("json", None, "Where the runs are saved; by default in benchmarks/results.")

Figures = dict[str, float]
#: By job, method and seed.
Runs = dict[str, dict[str, dict[str, Figures]]]
T = TypeVar("T")


def results_path(name: str) -> Path:
    """Runs on validation data are kept apart from the published ones."""
    folder = (
        Path(FLAGS.output, "validation") if FLAGS.validate else Path(__file__).parent / "results"
    )
    return Path(FLAGS.json or folder / f"{name}.json")


def chosen(flag: str, known: Iterable[str], usual: Iterable[str] | None = None) -> list[str]:
    """The names that `--jobs` or `--methods` gives."""
    names = FLAGS[flag].value or list(usual or known)
    if unknown := sorted(set(names) - set(known)):
        sys.exit(f"Unknown --{flag} {unknown}. Choose from {list(known)}.")
    return names


def compare(
    name: str,
    jobs: Mapping[str, Callable[[], T]],
    methods: Mapping[str, Callable[[T, int], Figures | None]],
    usual: Iterable[str] | None = None,
) -> Runs:
    """Returns all saved runs. A method takes a job and a seed, and gives `None` if it cannot."""
    path, rows = results_path(name), []
    job_names, method_names = chosen("jobs", jobs), chosen("methods", methods, usual)
    for category in (kc.CapacityWarning, kc.DriftWarning):
        warnings.simplefilter("ignore", category)
    for job_name in job_names:
        saved, job = _read(path).get(job_name, {}), None
        for seed in range(FLAGS.seeds):
            for method in method_names:
                if str(seed) in saved.get(method, {}) and not FLAGS.fresh:
                    continue
                job = jobs[job_name]() if job is None else job
                keras.utils.set_random_seed(seed)
                start = time.perf_counter()
                if (figures := methods[method](job, seed)) is None:
                    continue
                figures = {key: round(float(value), 4) for key, value in figures.items()}
                seconds = time.perf_counter() - start
                print(job_name, method, f"seed {seed}", figures, f"{seconds:.0f} s", flush=True)
                runs = _read(path)  # Another process may have added to it.
                runs.setdefault(job_name, {}).setdefault(method, {})[str(seed)] = figures
                _files.write_json(path, runs)
        keras.backend.clear_session()
        saved = _read(path).get(job_name, {})
        rows += [
            (job_name, method, len(saved[method]), _means(list(saved[method].values())))
            for method in method_names
            if method in saved
        ]
    print(_display.table(("Job", "Method", "Seeds", "Means"), rows))
    return _read(path)


def _means(runs: list[Figures]) -> str:
    return ", ".join(
        f"{key} {np.mean([run[key] for run in runs if key in run]):.4g}" for key in runs[0]
    )


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else {}
