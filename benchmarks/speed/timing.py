"""Timing things in turn, so that a machine that speeds up or slows down affects all alike."""

import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import keras

from keras_conceptor.training.refitting import Refit

Ratios = dict[str, float]


class StepTimer(keras.callbacks.Callback):
    """Times the steps of an epoch, without what `fit` does once before and after them."""

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.start = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.seconds = time.perf_counter() - self.start


def epoch(model: keras.Model, data: Any, batch_size: int = 128) -> float:
    timer = StepTimer()
    with mock.patch.object(Refit, "run"):  # It would come before the timer's end of the epoch.
        model.fit(*data, batch_size=batch_size, verbose=0, callbacks=[timer])
    return timer.seconds


def timed(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def turn_about(base: Callable[[], float], rounds: int, **others: Callable[[], float]) -> Ratios:
    """The median of each of the others' time over the mean of the base's just before and after."""
    for warm_up in (base, *others.values()):
        warm_up()
    ratios: dict[str, list[float]] = {name: [] for name in others}
    before = base()
    for _ in range(rounds):
        for name, other in others.items():
            seconds, after = other(), base()
            ratios[name].append(2 * seconds / (before + after))
            before = after
    return {name: statistics.median(values) for name, values in ratios.items()}
