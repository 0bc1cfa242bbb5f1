"""The command line that the examples and benchmarks share. It needs the `examples` extra."""

import contextlib
import hashlib
import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_conceptor import __version__, _checks, _display, _files
from keras_conceptor.scenarios import data as datasets
from keras_conceptor.scenarios.results import Results, plot

app = _checks.optional_module("absl.app", "examples")
flags = _checks.optional_module("absl.flags", "examples")
logging = _checks.optional_module("absl.logging", "examples")
FLAGS = flags.FLAGS

flags.DEFINE_string(
    "data",
    os.environ.get("KERAS_CONCEPTOR_DATA"),
    "A folder of IDX files or of class folders, an .npz, tfds:NAME, or sample.",
)
flags.DEFINE_integer("seeds", 1, "The number of runs, with seeds from 0.", lower_bound=1)
flags.DEFINE_string("json", None, "Where to write the results; by default in --output.")
flags.DEFINE_string("output", "saved_models", "The folder for exports, plots and checkpoints.")
flags.DEFINE_list("methods", None, "The methods to run; by default all.")
flags.DEFINE_bool("validate", False, "Test on a sixth of the training data, to choose settings.")
flags.DEFINE_bool("fresh", False, "Start again, even if a run with these settings was saved.")
flags.DEFINE_bool("progress", True, "Show the progress of training.")
flags.DEFINE_enum("strategy", "default", ["default", "gpu", "tpu"], "Train on all GPUs or a TPU.")

#: Runs one method, given the seed and a folder for checkpoints. A dict must hold "accuracy".
Trial = Callable[[int, Path], Results | dict[str, Any]]


class Experiment:
    """Runs methods over seeds, saving as it goes, and reports them.

    Attributes:
        data: The dataset that `--data` names.
        report: Each method's `accuracy` (the mean over seeds), `std`, `seconds` and `runs`.
    """

    def __init__(self, name: str, default_data: str = "tfds:mnist") -> None:
        self.name, self.output = name, Path(FLAGS.output)
        self.verbose = (1 if sys.stdout.isatty() else 2) if FLAGS.progress else 0
        logging.set_verbosity(logging.WARNING)  # Exporting is chatty.
        self._scope = _distribute(FLAGS.strategy)
        self.data = _load(FLAGS.data or default_data)
        self.data = self.data.validation() if FLAGS.validate else self.data
        self.report: dict[str, dict[str, Any]] = {}
        sizes = f"{len(self.data.x_train):,} to train on, {len(self.data.x_test):,} to test on"
        print(f"Data: {self.data.name} ({sizes})", flush=True)

    def compare(self, trials: Mapping[str, Trial], **settings: Any) -> None:
        """Runs the methods that `--methods` picks. Saved runs with the same `settings` are kept."""
        for method in self.chosen(list(trials)):
            self.repeat(method, trials[method], **settings)

    def chosen(self, methods: list[str]) -> list[str]:
        if unknown := sorted(set(FLAGS.methods or ()) - set(methods)):
            sys.exit(f"Unknown --methods {unknown}. Choose from {methods}.")
        return list(FLAGS.methods or methods)

    def repeat(self, method: str, trial: Trial, **settings: Any) -> None:
        runs = [self.once(method, trial, seed, settings) for seed in range(FLAGS.seeds)]
        accuracies = [run["accuracy"] for run in runs]
        self.report[method] = {
            "accuracy": float(np.mean(accuracies)),
            "std": float(np.std(accuracies, ddof=1)) if len(runs) > 1 else None,
            "seconds": float(np.mean([np.sum(run["seconds"]) for run in runs])),
            "data": self.data.name,
            "backend": keras.backend.backend(),
            "settings": settings,
            "runs": runs,
        }
        _files.write_json(FLAGS.json or self.output / f"{self.name}.json", self.report)

    def finish(self, show_tasks: bool = True) -> None:
        """Prints the results, and plots them. Tables and plots of tasks are of seed 0."""
        first = {method: entry["runs"][0] for method, entry in self.report.items()}
        by_task = {method: Results.from_dict(run) for method, run in first.items() if "rows" in run}
        for method, results in by_task.items() if show_tasks else ():
            print(f"\n{method}: accuracy (%) on {self.data.name}, after each task\n{results}")
        rows = [
            (
                method,
                f"{entry['accuracy']:.2f}",
                " ".join(f"{run['accuracy']:.2f}" for run in entry["runs"]),
                f"{entry['seconds']:.0f}",
            )
            for method, entry in self.report.items()
        ]
        print(f"\nFinal accuracy (%) on {self.data.name}")
        print(_display.table(("Method", "Mean", "Each seed", "Seconds a seed"), rows))
        if by_task:
            plot(by_task, self.output / f"{self.name}.png", f"{self.name}, on {self.data.name}")
            print(f"Plot: {self.output / self.name}.png")

    @contextlib.contextmanager
    def figure(self, name: str) -> Iterator[Any]:
        """Yields matplotlib axes to draw on, and saves the figure in `--output`."""
        figure, (axes,) = _display.panels(1)
        yield axes
        _display.save(figure, self.output / name)
        print(f"Plot: {self.output / name}")

    def once(self, method: str, trial: Trial, seed: int, settings: Any) -> dict[str, Any]:
        """One run, or its saved result."""
        folder = self.output / "runs" / self.name / f"{method}-{self._key(settings)}-seed{seed}"
        done = folder / "done.json"
        if FLAGS.fresh:
            shutil.rmtree(folder, ignore_errors=True)
        if done.exists():
            print(f"{method}, seed {seed}: done already (--fresh runs it again)")
            return dict(json.loads(done.read_bytes()))
        print(f"\n{method}, seed {seed}", flush=True)
        keras.utils.set_random_seed(seed)
        start = time.perf_counter()
        with self._scope():
            outcome = trial(seed, folder)
        result = outcome.to_dict() if isinstance(outcome, Results) else outcome
        result = {"seed": seed, "seconds": round(time.perf_counter() - start, 2), **result}
        _files.write_json(done, result)
        (folder / "model.weights.h5").unlink(missing_ok=True)
        print(f"{method}, seed {seed}: {result['accuracy']:.2f}%", flush=True)
        return result

    def _key(self, settings: Any) -> str:
        digest = hashlib.sha256(json.dumps([__version__, settings], sort_keys=True).encode())
        for array in (self.data.x_train, self.data.y_train, self.data.x_test, self.data.y_test):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:8]


def cosine_adam(rate: float, epochs: int, examples: int, batch_size: int) -> keras.Optimizer:
    """Adam with a learning rate that falls to 0 over one task."""
    steps = epochs * -(-examples // batch_size)
    return keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, steps))


def _load(source: str) -> datasets.Dataset:
    try:
        return datasets.load(source)
    except datasets.DownloadError as error:
        if source != "tfds:mnist":
            sys.exit(f"{error}\nGive a local copy with --data.")
        print(f"{error}\nRunning on the bundled MNIST sample instead; --data takes a local copy.")
        return datasets.load("sample")
    except (OSError, ValueError) as error:
        sys.exit(str(error))


def _distribute(strategy: str) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    if strategy == "default":
        return contextlib.nullcontext
    try:
        if keras.backend.backend() == "jax":
            return keras.distribution.DataParallel(
                devices=keras.distribution.list_devices(strategy)
            ).scope
        import tensorflow as tf

        if strategy == "gpu":
            if not tf.config.list_logical_devices("GPU"):
                raise RuntimeError("TensorFlow sees no GPU")
            return tf.distribute.MirroredStrategy().scope
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver.connect(tpu="local")
        return tf.distribute.TPUStrategy(resolver).scope
    except Exception as error:  # Each backend reports missing hardware in a way of its own.
        sys.exit(f"--strategy={strategy} found no such device: {error}")
