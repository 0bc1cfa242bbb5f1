"""Runs one benchmark for the two-sided method, at its defaults, and for its rivals.

A rival with a setting is first tuned on validation data, with seed 0.
Results are merged into `--results/BENCHMARK.json`, from which `table.py` makes the docs' table.
"""

import dataclasses
import functools
import json
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
from harness import experiment
from harness.experiment import FLAGS, flags
from keras import ops
from rivals import RIVALS, FineTuning, climb
from suites import SUITES, Suite

import keras_conceptor as kc
from keras_conceptor import _files
from keras_conceptor.scenarios import Dataset, Results, accuracy

flags.DEFINE_enum("benchmark", "disjoint", list(SUITES), "The benchmark.")
flags.DEFINE_integer("epochs", None, "Epochs per task, if not the benchmark's.", lower_bound=1)
flags.DEFINE_string("results", str(Path(__file__).parent / "results"), "Where results are kept.")


def two_sided(suite: Suite, data: Dataset, seed: int, folder: Path) -> dict[str, Any]:
    tasks, trunk = suite.make_tasks(data, seed), suite.trunk(data)
    inputs = keras.Input(data.x_train.shape[1:])
    if suite.heads == "shared":
        stock = keras.Sequential([inputs, trunk, keras.layers.Dense(suite.units)])
        model = kc.protect(stock, trained=False)
    else:
        stack = [
            inputs,
            kc.protect(trunk, trained=False),
            kc.TaskHeads(suite.units, rate_factor=suite.head_rate),
        ]
        model = kc.ConceptorSequential(stack)
    suite.compile(
        model, suite.optimizer(np.mean([len(task.train[1]) for task in tasks[:10]])), suite.loss()
    )
    options: dict[str, Any] = {"epochs": suite.epochs, "batch_size": suite.batch_size}
    result = kc.scenarios.run(
        model, tasks, checkpoint=folder, seed=seed, verbose=0, **options
    ).to_dict()
    result["capacity"] = {
        name: {task: round(float(spectrum.mean()), 3) for task, spectrum in layer.history.items()}
        for name, layer in kc.capacity(model).items()
    }
    if suite.heads == "largest":
        result["accuracy"] = kc.scenarios.largest_head_accuracy(model, data.x_test, data.y_test)
    return result


def rival(
    cls: type[FineTuning], setting: float, suite: Suite, data: Dataset, seed: int, folder: Path
) -> dict[str, Any]:
    tasks, learner = suite.make_tasks(data, seed), cls(suite, data, setting)
    results = Results([task.name for task in tasks])
    for index, task in enumerate(tasks):
        start = time.perf_counter()
        learner.learn(*task.train)
        results.seconds.append(round(time.perf_counter() - start, 2))
        tests = (each.test for each in tasks[: index + 1])
        row = [accuracy(learner.logits(i, x), y) for i, (x, y) in enumerate(tests)]
        results.rows.append([*row, *[None] * (len(tasks) - len(row))])
    if suite.heads != "largest":
        return results.to_dict()
    scores = np.hstack([learner.logits(i, data.x_test) for i in range(len(tasks))])
    return {**results.to_dict(), "accuracy": accuracy(scores, data.y_test)}


def joint(suite: Suite, data: Dataset, seed: int, folder: Path) -> dict[str, Any]:
    """All tasks' data at once, each example seen as often as the other methods see it.

    One-vs-all has one dataset, so this is an ordinary classifier, as in the paper.
    """
    tasks = suite.make_tasks(data, seed)
    if suite.heads == "largest":
        tasks, suite = (
            [kc.scenarios.Task("all", data)],
            dataclasses.replace(suite, units=len(tasks)),
        )
    head_of = [index if suite.heads == "separate" else 0 for index in range(len(tasks))]
    parts = [task.train for task in tasks]
    x = np.concatenate([each for each, _ in parts])
    y = np.concatenate(
        [labels + suite.units * head for (_, labels), head in zip(parts, head_of, strict=True)]
    )
    width = suite.units * (head_of[-1] + 1)

    def own_head_loss(labels: Any, logits: Any) -> Any:
        labels = ops.cast(ops.reshape(labels, (-1,)), "int32")
        is_own = ops.equal(ops.arange(width)[None] // suite.units, labels[:, None] // suite.units)
        return ops.sparse_categorical_crossentropy(labels, ops.where(is_own, logits, -1e9), True)

    model = keras.Sequential([keras.Input(x.shape[1:]), suite.trunk(data), suite.head(width)])
    suite.compile(model, suite.optimizer(len(x)), own_head_loss)
    model.fit(x, y, suite.batch_size, suite.epochs, verbose=0)
    scores = []
    for task, head in zip(tasks, head_of, strict=True):
        x, y = task.test
        logits = model.predict(x, batch_size=1000, verbose=0)
        scores.append(accuracy(logits[:, head * suite.units : (head + 1) * suite.units], y))
    return {"accuracy": float(np.mean(scores))}


def tune(trials: experiment.Experiment, method: str, suite: Suite) -> dict[float, float]:
    suite = dataclasses.replace(suite, **suite.cheaper)

    def score(value: float) -> float:
        trial = functools.partial(rival, RIVALS[method], value, suite, trials.data.validation())
        run = trials.once(f"{method}_{value:g}_validation", trial, 0, {"epochs": suite.epochs})
        return float(run["accuracy"])

    return climb(RIVALS[method].grid, RIVALS[method].starts, score)


def main(_: list[str]) -> None:
    suite = SUITES[FLAGS.benchmark]
    suite = dataclasses.replace(suite, epochs=FLAGS.epochs or suite.epochs)
    trials = experiment.Experiment(FLAGS.benchmark, suite.data)
    data, path = trials.data, Path(FLAGS.results) / f"{FLAGS.benchmark}.json"

    untuned = {"two_sided": (two_sided, suite), "joint": (joint, suite)}
    if suite.head_rate != 1:
        untuned["joint_plain_head"] = (joint, dataclasses.replace(suite, head_rate=1))

    for method in trials.chosen([*untuned, *RIVALS]):
        settings: dict[str, Any] = {"epochs": suite.epochs}
        if method in RIVALS:
            cls, tried = RIVALS[method], tune(trials, method, suite)
            best = max(tried, key=lambda value: tried[value], default=0.0)
            settings |= {"setting": best, "validation": sorted(tried.items())} if tried else {}
            trial = functools.partial(rival, cls, best, suite, data)
        else:
            function, variant = untuned[method]
            trial = functools.partial(function, variant, data)
        trials.repeat(method, trial, **settings)
        if not FLAGS.validate and "sample" not in data.name:
            kept = json.loads(path.read_bytes()) if path.exists() else {}
            _files.write_json(path, {**kept, method: trials.report[method]})
    trials.finish(show_tasks=False)


if __name__ == "__main__":
    experiment.start(main)
