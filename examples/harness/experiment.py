"""Running methods over seeds for the examples and benchmarks. It needs the `examples` extra."""

import ast
import contextlib
import functools
import hashlib
import inspect
import json
import shutil
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from harness.command_line import FLAGS, app, flags, logging, start
from keras_conceptor import _display, _files
from keras_conceptor._version import __version__
from keras_conceptor.scenarios import data as datasets
from keras_conceptor.scenarios.devices import fit, predict
from keras_conceptor.scenarios.results import Results, plot
from keras_conceptor.scenarios.runner import time_left

__all__ = [
    "FLAGS",
    "OUTPUTS",
    "Experiment",
    "Trial",
    "app",
    "cosine_adam",
    "fit",
    "flags",
    "logging",
    "predict",
    "start",
]

#: What a trial writes under this name in its folder goes to `--output`, if its seed is 0.
OUTPUTS = "outputs"

#: Runs one method, given the seed and a folder for checkpoints. A dict must hold "accuracy".
Trial = Callable[[int, Path], Results | dict[str, Any]]


class Experiment:
    """Runs methods over seeds, saving as it goes, and reports them.

    Attributes:
        data: The dataset that `--data` names.
        on_sample: Whether that is the small sample that comes with the package.
        report: Each method's `accuracy` (the mean over seeds), `std`, `seconds` and `runs`.
        verbose: For `fit`.
        progress: For `scenarios.run`.
    """

    def __init__(self, name: str, default_data: str = "tfds:mnist") -> None:
        try:
            self.name, self.output = name, _files.output_path(FLAGS.output, folder=True)
            self._json = _files.output_path(
                FLAGS.json or self.output / f"{name}.json", folder=False
            )
        except OSError as error:
            sys.exit(str(error))
        self.progress = FLAGS.progress
        self.verbose = 1 if self.progress and sys.stdout.isatty() else 2 if FLAGS.epoch_log else 0
        self._took: dict[str, list[float]] = {}
        self._to_come: list[str] = []  # The method of each run that has not begun.
        logging.set_verbosity(logging.WARNING)  # Exporting is chatty.
        self._scope = _distribute(FLAGS.strategy)
        self.data = _load(FLAGS.data or default_data)
        self.on_sample = self.data.name == datasets.SAMPLE_NAME
        self.data = self.data.validation() if FLAGS.validate else self.data
        self.report: dict[str, dict[str, Any]] = {}
        sizes = f"{len(self.data.x_train):,} to train on, {len(self.data.x_test):,} to test on"
        print(f"Data: {self.data.name} ({sizes})", flush=True)

    def compare(self, trials: Mapping[str, Trial], **settings: Any) -> None:
        """Runs the methods that `--methods` picks. Saved runs with the same `settings` are kept."""
        methods = self.chosen(list(trials))
        self._to_come = [
            method
            for method in methods
            for seed in range(FLAGS.seeds)
            if FLAGS.fresh
            or not (self._folder(method, trials[method], seed, settings) / "done.json").exists()
        ]
        for method in methods:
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
        _files.write_json(self._json, self._earlier_report() | self.report)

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
        if self.report:
            others = ", ".join(name for name in self._earlier_report() if name not in self.report)
            kept = f" (also {others} from earlier, each with its own settings)" if others else ""
            print(f"Results: {self._json}{kept}")

    @contextlib.contextmanager
    def figure(self, name: str) -> Iterator[Any]:
        """Yields matplotlib axes to draw on, and saves the figure in `--output`."""
        figure, (axes,) = _display.panels(1)
        yield axes
        _display.save(figure, self.output / name)
        print(f"Plot: {self.output / name}")

    def once(self, method: str, trial: Trial, seed: int, settings: Any) -> dict[str, Any]:
        """One run, or its saved result."""
        folder = self._folder(method, trial, seed, settings)
        unverified = folder.with_name(f"{method}-{self._key(settings)}-seed{seed}")
        if unverified.exists() and not folder.exists():
            unverified.rename(folder)
            if not FLAGS.fresh:
                warnings.warn(
                    f"The saved run of {method}, seed {seed}, does not record its script and "
                    "backend, so they cannot be verified. --fresh runs it again.",
                    stacklevel=2,
                )
        if FLAGS.fresh:
            shutil.rmtree(folder, ignore_errors=True)
        done = folder / "done.json"
        if done.exists():
            print(f"{method}, seed {seed}: done already (--fresh runs it again)")
        else:
            _files.write_json(done, self._run(method, trial, seed, folder))
            (folder / "model.weights.h5").unlink(missing_ok=True)
        for item in sorted(folder.glob(f"{OUTPUTS}/[!.]*")) if seed == 0 else ():
            _files.copy(item, self.output / item.name)
            print(f"Saved: {self.output / item.name}")
        return dict(json.loads(done.read_bytes()))

    def _run(self, method: str, trial: Trial, seed: int, folder: Path) -> dict[str, Any]:
        print(f"\n{method}, seed {seed}{self._time_left()}", flush=True)
        if method in self._to_come:
            self._to_come.remove(method)
        keras.utils.set_random_seed(seed)
        began = time.perf_counter()
        with self._scope():
            outcome = trial(seed, folder)
        seconds = time.perf_counter() - began
        result = outcome.to_dict() if isinstance(outcome, Results) else outcome
        result = {"seed": seed, "seconds": round(seconds, 2), **result}
        # A resumed run took longer than this process saw.
        self._took.setdefault(method, []).append(max(seconds, float(np.sum(result["seconds"]))))
        print(f"{method}, seed {seed}: {result['accuracy']:.2f}%", flush=True)
        return result

    def _time_left(self) -> str:
        """Each run to come is judged by those of its method, or failing that by all so far."""
        everything = [seconds for each in self._took.values() for seconds in each]
        if not (everything and self._to_come):
            return ""
        guesses = [float(np.mean(self._took.get(method, everything))) for method in self._to_come]
        return f", {len(guesses)} to run{time_left(guesses, len(guesses))}"

    def _earlier_report(self) -> dict[str, Any]:
        try:
            saved = dict(json.loads(self._json.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return {}
        return {
            name: each for name, each in saved.items() if isinstance(each, dict) and "runs" in each
        }

    def _folder(self, method: str, trial: Trial, seed: int, settings: Any) -> Path:
        """A folder for each combination of data, settings, script and backend."""
        rest = [_code_of(trial), keras.backend.backend(), self.data.x_train.shape]
        key = f"{self._key(settings)}{hashlib.sha256(json.dumps(rest).encode()).hexdigest()[:6]}"
        return self.output / "runs" / self.name / f"{method}-{key}-seed{seed}"

    def _key(self, settings: Any) -> str:
        return _digest(json.dumps([__version__, settings], sort_keys=True), self.data)


@functools.lru_cache(maxsize=1)
def _digest(settings: str, data: datasets.Dataset) -> str:
    digest = hashlib.sha256(settings.encode())
    for array in (data.x_train, data.y_train, data.x_test, data.y_test):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:8]


def _code_of(trial: Any) -> str:
    """The script that defines a trial, without its comments. Its constants are settings too."""
    while isinstance(trial, functools.partial):
        trial = trial.func
    return _parsed(inspect.getfile(trial)) if inspect.isfunction(trial) else ""


@functools.cache  # A script that is edited while it runs is still the one that was started.
def _parsed(path: str) -> str:
    return ast.unparse(ast.parse(Path(path).read_bytes())) if Path(path).is_file() else ""


def cosine_adam(rate: float, epochs: int, examples: int, batch_size: int) -> keras.Optimizer:
    """Adam with a learning rate that falls to 0 over one task."""
    steps = epochs * -(-examples // batch_size)
    return keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, steps))


def _load(source: str) -> datasets.Dataset:
    options = {
        name: FLAGS[f"data_{name}"].value for name in ("size", "scale", "prefix", "background")
    }
    try:
        return datasets.load(source, **options)
    except datasets.DownloadError as error:
        if source != "tfds:mnist":
            sys.exit(f"{error}\nGive a local copy with --data.")
        print(f"{error}\nRunning on the bundled MNIST sample instead; --data takes a local copy.")
        return datasets.load("sample", **options)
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
