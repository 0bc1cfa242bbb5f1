"""The paper's three experiments, by the code of their examples, over seeds."""

import functools
from collections.abc import Callable

from benchmarks import corpora, runner
from benchmarks.runner import FLAGS
from examples import disjoint_mnist, one_vs_all_mnist, permuted_mnist
from keras_conceptor.scenarios import Dataset

#: For each experiment: its methods, and the final accuracy from the data, a method and a seed.
EXPERIMENTS: dict[str, tuple[list[str], Callable[[Dataset, str, int], float]]] = {
    "disjoint": (
        ["conceptor", "finetune"],
        lambda data, method, _: disjoint_mnist.learn(data, method)[1].average_accuracy,
    ),
    "permuted": (
        ["conceptor", "cab"],
        lambda data, method, seed: permuted_mnist.learn(data, method, seed)[1],
    ),
    "one_vs_all": (
        ["joint", *one_vs_all_mnist.METHODS],
        lambda data, method, _: one_vs_all_mnist.learn(data, method)[1],
    ),
}


def run(method: str, experiment: str, seed: int) -> runner.Figures | None:
    methods, learn = EXPERIMENTS[experiment]
    data = corpora.images(FLAGS.data, "mnist", FLAGS.validate).flat()
    return {"accuracy": learn(data, method, seed)} if method in methods else None


def main() -> None:
    jobs = {name: functools.partial(str, name) for name in EXPERIMENTS}
    methods = {x: functools.partial(run, x) for names, _ in EXPERIMENTS.values() for x in names}
    runner.compare("paper", jobs, methods)
