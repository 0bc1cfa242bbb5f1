"""Ten permuted tasks (100-100, one head, 2 epochs) against Avalanche's EWC and SI, whole process.

Avalanche lives in an environment of its own, whose Python is given as `--avalanche`:

    python -m venv ../avalanche && ../avalanche/bin/pip install avalanche-lib==0.6.0 torchvision

Each side is a process that loads the same arrays, learns the tasks and tests once at the end.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
from absl import flags

from benchmarks import corpora, runner
from benchmarks.runner import FLAGS
from keras_conceptor import _display, _files

flags.DEFINE_string("avalanche", None, "The Python that has avalanche-lib.", required=True)
flags.DEFINE_list("sides", "two_sided,ewc=1000,si=100", "What to run, in turn, with its strength.")
flags.DEFINE_integer("rows", None, "Train on only this many examples, to choose a strength.")


def main() -> None:
    data = corpora.images(FLAGS.data, "mnist", FLAGS.validate).flat()
    # Run as a script, it would import this file in place of the library of the same name.
    process, runs = ("-m", "benchmarks.speed.permuted_process"), []
    with tempfile.TemporaryDirectory() as folder:
        arrays, rows = Path(folder, "data.npz"), slice(FLAGS.rows)
        np.savez(arrays, data.x_train[rows], data.y_train[rows], data.x_test, data.y_test)
        for seed in range(FLAGS.seeds):
            for side in FLAGS.sides:
                python = sys.executable if side == "two_sided" else FLAGS.avalanche
                start = time.perf_counter()
                output = subprocess.check_output([python, *process, side, str(seed), str(arrays)])
                seconds, accuracy = time.perf_counter() - start, json.loads(output.splitlines()[-1])
                runs.append((side, seed, round(accuracy, 2), round(seconds, 1)))
                print(*runs[-1], flush=True)
    header = ("method", "seed", "accuracy", "seconds")
    print(_display.table(header, runs))
    path = runner.results_path(f"avalanche_{keras.backend.backend()}")
    _files.write_json(path, [dict(zip(header, run, strict=True)) for run in runs])
