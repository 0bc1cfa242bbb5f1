"""What ten times the pixels, classes, vocabulary and outputs cost, beside a plain `fit`.

Each size runs on made-up data in a new TensorFlow process, whose memory is capped.
"""

import multiprocessing
import resource
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from absl import flags
from keras import layers

import keras_conceptor as kc
from benchmarks import runner
from benchmarks.runner import FLAGS
from benchmarks.speed.timing import timed
from keras_conceptor import _display, _files

flags.DEFINE_integer("cap_gb", 6, "The most data that a process may allocate.", lower_bound=1)
Case = tuple[list[Any], np.ndarray, np.ndarray]


def pixels(times: int, rng: np.random.Generator) -> Case:
    side, y = round(40 * times**0.5), rng.integers(10, size=1000)
    x = rng.random((10, side, side, 3), "f")[y] + rng.random((len(y), side, side, 3), "f")
    stack = [layers.Conv2D(16, 3, 2, activation="relu"), layers.Conv2D(32, 3, 2, activation="relu")]
    head = [layers.GlobalAveragePooling2D(), layers.Dense(10, "softmax")]
    return [keras.Input(x.shape[1:]), *stack, *head], x, y


def classes(times: int, rng: np.random.Generator) -> Case:
    y = rng.integers(100 * times, size=20_000)
    x = rng.standard_normal((100 * times, 64), "f")[y] + rng.standard_normal((len(y), 64), "f")
    return (
        [keras.Input((64,)), layers.Dense(64, "relu"), layers.Dense(100 * times, "softmax")],
        x,
        y,
    )


def vocabulary(times: int, rng: np.random.Generator) -> Case:
    words, y = [f"w{index}" for index in range(2000 * times)], rng.integers(10, size=2000)
    ids = 10 * rng.integers(len(words) // 10, size=(len(y), 12)) + y[:, None]
    x = np.array([" ".join(words[each] for each in row) for row in ids], object)
    bag = layers.TextVectorization(vocabulary=words, output_mode="multi_hot")
    stack = [bag, layers.Dense(32, "relu"), layers.Dense(10, "softmax")]
    return [keras.Input((), dtype="string"), *stack], x, y


def outputs(times: int, rng: np.random.Generator) -> Case:
    x = rng.standard_normal((10_000, 64), "f")
    y = x @ rng.standard_normal((64, 100 * times), "f") > 12
    stack = [keras.Input((64,)), layers.Dense(64, "relu"), layers.Dense(100 * times, "sigmoid")]
    return stack, x, y.astype("float32")


JOBS = {each.__name__: each for each in (pixels, classes, vocabulary, outputs)}


def costs(
    job: Callable[[int, np.random.Generator], Case], times: int, cap: int
) -> dict[str, float]:
    """Seconds of each stage, and the peak of the process in MiB by its end."""
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    warnings.simplefilter("ignore")
    keras.utils.set_random_seed(0)
    stack, x, y = job(times, np.random.default_rng(0))
    plain, found = keras.Sequential(stack), {}
    loss = "binary_crossentropy" if y.ndim > 1 else "sparse_categorical_crossentropy"
    options = {"batch_size": 64, "epochs": 5, "verbose": 0}

    def stage(name: str, action: Callable[[], Any]) -> None:
        found[f"{name} s"] = timed(action)
        found[f"{name} MiB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    plain.compile("adam", loss)
    stage("fit", lambda: plain.fit(x, y, **options))
    model = kc.protect(plain)
    model.compile("adam", loss)
    stage("consolidate", lambda: model.consolidate(x, y, verbose=0))
    stage("update", lambda: model.fit(x, y, **options))
    return found


def main() -> None:
    results = {}
    for name in runner.chosen("jobs", JOBS):
        for times in (1, 10):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                found = pool.apply(costs, (JOBS[name], times, FLAGS.cap_gb * 2**30))
            results[f"{name} × {times}"] = {key: round(each, 1) for key, each in found.items()}
    rows = [(name, *map(str, each.values())) for name, each in results.items()]
    print(_display.table(("Job", *found), rows))
    path = runner.results_path("scaling")
    _files.write_json(path, results)
