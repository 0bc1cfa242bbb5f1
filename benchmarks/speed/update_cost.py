"""An update that adds classes, against fine-tuning a stock model and against retraining.

Each side runs in a new process, and is timed
from its first use of Keras to its saved file. Run it on an idle machine.
"""

import contextlib
import importlib
import multiprocessing
import re
import statistics
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
from absl import flags

import keras_conceptor as kc
from benchmarks import runner
from benchmarks.runner import FLAGS
from benchmarks.speed.nets import NETS, Net, ready, widened
from keras_conceptor import _display, _files
from keras_conceptor.scenarios import accuracy

SIDES = ["fine_tuning", "update", "logged", "reviewed", "retraining"]
flags.DEFINE_list("sides", SIDES, "What to run. The ratios are to the first.")
flags.DEFINE_integer("rounds", 1, "Turns that each side takes.", lower_bound=1)

Figures = dict[str, float]


@dataclass(frozen=True)
class Run:
    """Each side is a method that returns its model. `folder` has the data and the first models."""

    net: Net
    folder: Path

    def rows(self, part: str) -> list[np.ndarray]:
        return list(np.load(self.folder / f"{part}.npz").values())

    def prepare(self) -> None:
        data = self.net.data()
        is_new = data.y_train >= data.num_classes - self.net.added
        self.folder.mkdir(parents=True, exist_ok=True)
        for part, rows in (("old", ~is_new), ("new", is_new), ("all", slice(None))):
            np.savez(self.folder / part, data.x_train[rows], data.y_train[rows])
        np.savez(self.folder / "test", data.x_test, data.y_test)
        self.apart("first")

    @property
    def options(self) -> dict[str, Any]:
        return {"batch_size": self.net.batch_size, "epochs": self.net.epochs, "verbose": 0}

    def loaded(self, side: str) -> keras.Model:
        # It is compiled anew, since a file keeps the `jit_compile` of the back end that saved it.
        return keras.saving.load_model(self.folder / f"{side}.keras", compile=False)

    def retraining(self, x: np.ndarray, y: np.ndarray) -> keras.Model:
        model = self.net.build(x, int(y.max()) + 1)
        model.fit(x, y, **self.options)
        return model

    def first(self, x: np.ndarray, y: np.ndarray) -> keras.Model:
        stock = self.retraining(x, y)
        stock.save(self.folder / "stock.keras")
        model = ready(kc.protect(stock))
        model.consolidate(x, y, verbose=0)
        return model

    def fine_tuning(self, x: np.ndarray, y: np.ndarray) -> keras.Model:
        model = widened(self.loaded("stock"), self.net.added)
        model.fit(x, y, **self.options)
        return model

    def update(self, x: np.ndarray, y: np.ndarray, *callbacks: object) -> keras.Model:
        model = kc.add_classes(ready(self.loaded("first")), self.net.added)
        model.fit(x, y, callbacks=list(callbacks), **self.options)
        model.consolidate(x, y, verbose=0)
        return model

    def logged(self, x: np.ndarray, y: np.ndarray) -> keras.Model:
        return self.update(x, y, keras.callbacks.CSVLogger(self.folder / "log.csv"))

    def reviewed(self, x: np.ndarray, y: np.ndarray) -> keras.Model:
        model = kc.add_classes(ready(self.loaded("first")), self.net.added)
        kc.update(model, x, y, **self.options)
        return model

    def measured(self, side: str) -> Figures:
        for category in (kc.CapacityWarning, kc.DriftWarning):
            warnings.simplefilter("ignore", category)
        keras.utils.set_random_seed(0)
        with contextlib.suppress(ImportError):  # Keras tries it on loading, whatever the back end.
            importlib.import_module("tensorflow")
        data = self.rows({"first": "old", "retraining": "all"}.get(side, "new"))
        start = time.perf_counter()
        model = getattr(self, side)(*data)
        model.save(self.folder / f"{side}.keras")
        figures = {"seconds": time.perf_counter() - start, "peak": peak_mib()}
        x, y = self.rows("test")
        return figures | {"accuracy": accuracy(model.predict(x, 256, verbose=0), y)}

    def apart(self, side: str) -> Figures:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply(self.measured, [side])


def peak_mib() -> float:
    """Of this process, on Linux. `getrusage` would count the process that started it too."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def compare(name: str) -> dict[str, Figures]:
    """For each side, the medians over the rounds."""
    run = Run(NETS[name], Path(FLAGS.output, "update_cost" + "_validation" * FLAGS.validate, name))
    if FLAGS.fresh or not (run.folder / "first.keras").exists():
        run.prepare()
    runs: dict[str, list[Figures]] = {side: [] for side in FLAGS.sides}
    for _ in range(FLAGS.rounds):
        for side, found in runs.items():
            found.append(run.apart(side))
            base = runs[FLAGS.sides[0]][-1]
            found[-1] |= {f"{key}_ratio": found[-1][key] / base[key] for key in ("seconds", "peak")}
    return {
        side: {key: round(statistics.median(each[key] for each in found), 2) for key in found[0]}
        for side, found in runs.items()
    }


def main() -> None:
    results = {name: compare(name) for name in runner.chosen("jobs", NETS, list(NETS)[:3])}
    keys = ("seconds", "seconds_ratio", "peak", "peak_ratio", "accuracy")
    rows = [
        (name, side, *(f"{each[key]:.4g}" for key in keys))
        for name, sides in results.items()
        for side, each in sides.items()
    ]
    header = (keras.backend.backend(), "", "Seconds", "Ratio", "Peak MiB", "Ratio", "Accuracy")
    print(_display.table(header, rows))
    path = runner.results_path(f"update_cost_{keras.backend.backend()}")
    _files.write_json(path, results)
