"""Sequences of tasks as the paper has them, for the default method and its rivals.

A rival with a setting is first tuned on validation data, with seed 0.
"""

import dataclasses
import functools
from typing import Any

import keras
import numpy as np
from keras import ops

import keras_conceptor as kc
from benchmarks import corpora, runner
from benchmarks.runner import FLAGS
from benchmarks.studies.rivals import RIVALS, climb
from benchmarks.studies.suites import SUITES, Suite
from keras_conceptor.scenarios import Dataset, accuracy

#: What the search chose, by rival and suite.
_SETTINGS: dict[tuple[str, int], float] = {}


def data_of(suite: Suite, validate: bool = False) -> Dataset:
    return corpora.images(FLAGS.data, suite.data, validate or FLAGS.validate)


def protected(suite: Suite, seed: int) -> runner.Figures:
    data = data_of(suite)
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
    results = kc.scenarios.run(model, tasks, seed=seed, verbose=0, **options)
    if suite.heads == "largest":
        return {"accuracy": kc.scenarios.largest_head_accuracy(model, data.x_test, data.y_test)}
    return {"accuracy": results.average_accuracy}


def rival_accuracy(name: str, setting: float, suite: Suite, data: Dataset, seed: int) -> float:
    keras.utils.set_random_seed(seed)
    tasks, learner = suite.make_tasks(data, seed), RIVALS[name](suite, data, setting)
    for task in tasks:
        learner.learn(*task.train)
    if suite.heads == "largest":
        scores = np.hstack([learner.logits(index, data.x_test) for index in range(len(tasks))])
        return accuracy(scores, data.y_test)
    tests = enumerate(task.test for task in tasks)
    return float(np.mean([accuracy(learner.logits(index, x), y) for index, (x, y) in tests]))


def rival(name: str, suite: Suite, seed: int) -> runner.Figures:
    if (key := (name, id(suite))) not in _SETTINGS:
        cheap, data = dataclasses.replace(suite, **suite.cheaper), data_of(suite, validate=True)
        score = functools.partial(rival_accuracy, name, suite=cheap, data=data, seed=0)
        tried = climb(RIVALS[name].grid, RIVALS[name].starts, score)
        _SETTINGS[key] = max(tried, key=lambda value: tried[value], default=0.0)
    setting = _SETTINGS[key]
    return {
        "accuracy": rival_accuracy(name, setting, suite, data_of(suite), seed),
        "setting": setting,
    }


def joint(suite: Suite, seed: int) -> runner.Figures:
    """All tasks' data at once, each example seen as often as the other methods see it.

    One-vs-all has one dataset, so this is an ordinary classifier, as in the paper.
    """
    data = data_of(suite)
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


def joint_plain_head(suite: Suite, seed: int) -> runner.Figures | None:
    return joint(dataclasses.replace(suite, head_rate=1), seed) if suite.head_rate != 1 else None


def main() -> None:
    jobs = {name: functools.partial(SUITES.__getitem__, name) for name in SUITES}
    methods: dict[str, Any] = {each.__name__: each for each in (protected, joint, joint_plain_head)}
    runner.compare("sequences", jobs, methods | {x: functools.partial(rival, x) for x in RIVALS})
