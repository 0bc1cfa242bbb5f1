"""The time, peak memory and file size of one job of `merge_models.py`, or of plain Keras's match.

Run `merge_models.py` first, then this once for each `--job`, with the same other flags: a process
has only one peak. `mean` takes the file that `plain` wrote for that of every team.
"""

import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path

import keras
import merge_models
import merge_rivals
from harness import experiment
from harness.experiment import FLAGS, flags
from merge_models import Team

import keras_conceptor as kc

flags.DEFINE_enum("job", "merge", ["plain", "protected", "mean", "merge"], "What to measure.")


def plain(team: Team, path: Path) -> None:
    (x, y), base = team.train, merge_models.encoder()
    model = keras.Model(base.input, keras.layers.Dense(int(y.max()) + 1)(base.output))
    merge_models.fit(model, x, y)
    model.save(path)


def mean(files: list[Path], path: Path) -> None:
    models = [keras.saving.load_model(file, compile=False) for file in files]
    models[0].set_weights(merge_rivals.mean([model.get_weights() for model in models]))
    models[0].save(path)


def merge(files: list[Path], path: Path) -> None:
    kc.merge([keras.saving.load_model(file, compile=False) for file in files]).save(path)


def main(_: list[str]) -> None:
    teams = merge_models.read_or_exit()
    files = merge_models.paths_of(teams, seed=0)
    path, plain_file = (files[0].with_name(f"{job}.keras") for job in (FLAGS.job, "plain"))
    for file in {"mean": [plain_file], "merge": files}.get(FLAGS.job, []):
        if not file.exists():
            sys.exit(f"{file} is missing.\n\n{__doc__}")
    jobs: dict[str, Callable[[], None]] = {
        "plain": lambda: plain(teams[0], path),
        "protected": lambda: merge_models.learn(teams[0], path),
        "mean": lambda: mean([plain_file] * len(teams), path),
        "merge": lambda: merge(files, path),
    }
    start = time.process_time()
    jobs[FLAGS.job]()
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    size = path.stat().st_size
    print(f"{FLAGS.job}: {seconds:.0f} s, peak {peak / 2**20:.0f} MiB, file {size / 2**20:.1f} MiB")


if __name__ == "__main__":
    experiment.start(main)
