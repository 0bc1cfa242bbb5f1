"""The job of `examples/language_model.py`, protected and under other ways to tune gently.

Figures are losses in nats per token, on the new kind of text and on the old. Each rival is given
at several settings, since each trades the one for the other.
"""

import functools
from typing import Any

import keras

from benchmarks import runner
from benchmarks.jobs.parts import folder
from benchmarks.runner import FLAGS
from examples import language_model as example

#: Shares of a plain adapter to try, after it is trained.
SHARES = (0.85, 0.7, 0.55)


def before(texts: example.Texts, seed: int) -> runner.Figures:
    return example.losses(example.load(), texts)


def protected(texts: example.Texts, seed: int) -> runner.Figures:
    model = example.load()
    example.remember(model)
    example.learn(model, texts, seed)
    return example.losses(model, texts)


def plain(texts: example.Texts, seed: int, shares: tuple = (), **optimizer: Any) -> runner.Figures:
    model = example.load(**optimizer)
    example.learn(model, texts, seed)
    figures = example.losses(model, texts)
    factors = [(w, w.numpy()) for w in model.trainable_weights if w.name == "lora_kernel_b"]
    for share in shares:
        for weight, trained in factors:
            weight.assign(share * trained)
        figures |= {f"{k} at {share}": x for k, x in example.losses(model, texts).items()}
    keras.utils.clear_session()
    return figures


def main() -> None:
    jobs = {
        "queries": lambda: example.read(folder("banking77"), folder("speeches"), FLAGS.validate)
    }
    methods: dict[str, Any] = {
        "before": lambda texts, seed: None if seed else before(texts, seed),
        "protected": protected,
        "plain": functools.partial(plain, shares=SHARES),
        "half_rate": functools.partial(plain, rate=example.RATE / 2),
        "decay_10": functools.partial(plain, weight_decay=10),
        "decay_40": functools.partial(plain, weight_decay=40),
    }
    runner.compare("language_model", jobs, methods)
