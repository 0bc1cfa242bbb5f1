"""Results of runs, saved one by one, and the flags of the benchmarks that keep them so."""

import json
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from harness.experiment import FLAGS

import keras_conceptor as kc
from keras_conceptor import _files


class Ledger:
    """`runs[job][method][seed]` is a dict of figures. A saved run is kept unless `--fresh`."""

    def __init__(self, name: str) -> None:
        kept = Path(FLAGS.output) / f"{name}_validation.json" if FLAGS.validate else None
        self.path = Path(FLAGS.json or kept or Path(__file__).parent / "figures" / f"{name}.json")
        self.runs = self._read()
        for category in (kc.CapacityWarning, kc.DriftWarning):
            warnings.simplefilter("ignore", category)

    def once(self, job: str, method: str, seed: int, run: Callable[[], dict[str, Any]]) -> None:
        if FLAGS.fresh or str(seed) not in self.runs.get(job, {}).get(method, {}):
            keras.utils.set_random_seed(seed)
            start = time.perf_counter()
            result = {key: round(float(value), 4) for key, value in run().items()}
            print(
                job,
                method,
                f"seed {seed}",
                result,
                f"{time.perf_counter() - start:.0f} s",
                flush=True,
            )
            self.runs = self._read()
            self.runs.setdefault(job, {}).setdefault(method, {})[str(seed)] = result
            _files.write_json(self.path, self.runs)

    def mean(self, job: str, method: str, figure: str) -> str:
        found = [run[figure] for run in self.runs.get(job, {}).get(method, {}).values()]
        return f"{np.mean(found):.1f}" if found else ""

    def _read(self) -> dict[str, Any]:
        return json.loads(self.path.read_bytes()) if self.path.exists() else {}
