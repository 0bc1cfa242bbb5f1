"""Ten permuted tasks with a few kept examples, against plain rehearsal of the very same ones.

`--data` is the folder that `corpora.py` describes.
"""

import functools

import corpora
import keras
import numpy as np
from harness import experiment
from harness.experiment import FLAGS, flags
from ledger import Ledger
from suites import SUITES

import keras_conceptor as kc
from keras_conceptor import _display
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay.memory import memory_of
from keras_conceptor.scenarios import Task, accuracy

flags.DEFINE_integer("keep", 200, "Examples to keep, of all tasks together.", lower_bound=1)
SUITE = SUITES["permuted"]
#: The shares of the rival's training rows that are kept examples.
SHARES = (0.03, 0.25)
Examples = tuple[np.ndarray, np.ndarray]


def start(seed: int) -> tuple[list[Task], keras.Model]:
    keras.utils.set_random_seed(seed)
    data = corpora.images(FLAGS.data, "mnist", FLAGS.validate)
    stack = [keras.Input(data.x_train.shape[1:]), SUITE.trunk(data), keras.layers.Dense(10)]
    return SUITE.make_tasks(data, seed), keras.Sequential(stack)


def fit(model: keras.Model, x: np.ndarray, y: np.ndarray) -> None:
    SUITE.compile(model, SUITE.optimizer(len(x)), SUITE.loss())
    model.fit(x, y, SUITE.batch_size, SUITE.epochs, verbose=0)


def score(model: keras.Model, tasks: list[Task]) -> dict[str, float]:
    found = [accuracy(model.predict(x, 1000, verbose=0), y) for x, y in (t.test for t in tasks)]
    return {"accuracy": float(np.mean(found))}


@functools.lru_cache(maxsize=1)
def protected(seed: int) -> tuple[dict[str, float], list[Examples]]:
    """The score, and what the model held after each task."""
    (tasks, stock), held = start(seed), []
    model = kc.protect(stock, trained=False)
    for x, y in (task.train for task in tasks):
        fit(model, x, y)
        model.consolidate(x, y, keep=FLAGS.keep, verbose=0)
        kept = memory_of(Protection.of(model)).kept
        assert kept is not None
        held.append((kept.examples.numbers.reshape(-1, *x.shape[1:]), kept.marks[:, 1].astype(int)))
    return score(model, tasks), held


def rehearsed(share: float, seed: int) -> dict[str, float]:
    held = protected(seed)[1]
    tasks, model = start(seed)
    fit(model, *tasks[0].train)
    for task, (old_x, old_y) in zip(tasks[1:], held, strict=False):
        x, y = task.train
        rows = np.resize(np.arange(len(old_y)), round(len(y) * share / (1 - share)))
        fit(model, np.concatenate([x, old_x[rows]]), np.concatenate([y, old_y[rows]]))
    return score(model, tasks)


def main(_: list[str]) -> None:
    ledger, job = Ledger("kept_examples"), f"keep={FLAGS.keep}"
    methods = {"protected": lambda seed: protected(seed)[0]}
    methods |= {f"rehearsal {x:g}": functools.partial(rehearsed, x) for x in SHARES}
    for seed in range(FLAGS.seeds):
        for name, method in methods.items():
            ledger.once(job, name, seed, functools.partial(method, seed))
    print(_display.table(("Method", job), [(x, ledger.mean(job, x, "accuracy")) for x in methods]))


if __name__ == "__main__":
    experiment.start(main)
