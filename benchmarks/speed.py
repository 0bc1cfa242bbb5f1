"""What protection costs, as ratios to plain Keras. Run it on an idle machine.

The things compared take turns, and each ratio is the median over the rounds.
"""

import os
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import suites

import keras_conceptor as kc
from keras_conceptor import _display, _files
from keras_conceptor.scenarios.experiment import FLAGS, app, flags

flags.DEFINE_list("parts", "step,conv,tasks,consolidate,export", "What to measure.")
flags.DEFINE_integer("rounds", 15, "Turns that each side takes.", lower_bound=1)
flags.DEFINE_integer("width", 800, "Neurons in each hidden layer.", lower_bound=1)
flags.DEFINE_integer("examples", 60_000, "Examples to consolidate.", lower_bound=128)
flags.DEFINE_integer("tasks", 50, "The late task to compare with task 2.", lower_bound=2)
flags.DEFINE_bool("xla", None, "jit_compile; by default Keras's choice.")

Ratios = dict[str, float]


def noise(count: int, shape: tuple[int, ...] = (784,)) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.random((count, *shape), np.float32), rng.integers(10, size=count)


def build(method: Any, shape: tuple[int, ...] = (784,)) -> keras.Model:
    """The net of 784-800-800-10 for flat inputs, and the CIFAR net for images."""
    stack = suites.mlp(FLAGS.width)()[1:] if len(shape) == 1 else suites.convnet()
    if method is None:
        model = keras.Sequential([keras.Input(shape), *stack, keras.layers.Dense(10)])
    else:
        trunk = kc.protect(keras.Sequential([keras.Input(shape), *stack]), method, trained=False)
        model = kc.ConceptorSequential([keras.Input(shape), *trunk.layers, kc.TaskHeads(10)])
    recompile(model)
    return model


def recompile(model: keras.Model) -> None:
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, jit_compile="auto" if FLAGS.xla is None else FLAGS.xla)


class StepTimer(keras.callbacks.Callback):
    """Times the steps of an epoch, without what `fit` does once before them."""

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.start = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.seconds = time.perf_counter() - self.start


def epoch(model: keras.Model, data: Any, batch_size: int = 128) -> float:
    timer = StepTimer()
    model.fit(*data, batch_size=batch_size, verbose=0, callbacks=[timer])
    return timer.seconds


def timed(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def turn_about(base: Callable[[], float], rounds: int = 0, **others: Callable[[], float]) -> Ratios:
    """Each of the others' time over the mean of the base's just before and after."""
    for warm_up in (base, *others.values()):
        warm_up()
    ratios: dict[str, list[float]] = {name: [] for name in others}
    before = base()
    for _ in range(rounds or FLAGS.rounds):
        for name, other in others.items():
            seconds, after = other(), base()
            ratios[name].append(2 * seconds / (before + after))
            before = after
    return {name: statistics.median(values) for name, values in ratios.items()}


def in_later_task(model: keras.Model, data: Any, finished: int = 1) -> keras.Model:
    for _ in range(finished):
        epoch(model, [part[:128] for part in data])
        model.consolidate(data[0][:1024], verbose=0)
    return model


def step() -> Ratios:
    data, plain = noise(128 * 32), build(None)
    two_sided = in_later_task(build(kc.TwoSidedRegularizer()), data)
    paper = in_later_task(build(kc.ConceptorRegularizer()), data)
    return turn_about(
        lambda: epoch(plain, data),
        two_sided=lambda: epoch(two_sided, data),
        conceptor=lambda: epoch(paper, data),
    )


def conv() -> Ratios:
    """Later tasks freeze batch normalization, which saves time, so the plain net's is too."""
    shape = (32, 32, 3)
    data, plain = noise(64 * 4, shape), build(None, shape)
    for layer in plain.layers:
        layer.trainable = not isinstance(layer, keras.layers.BatchNormalization)
    recompile(plain)
    model = in_later_task(build(kc.TwoSidedRegularizer(), shape), data)
    return turn_about(lambda: epoch(plain, data, 64), two_sided=lambda: epoch(model, data, 64))


def tasks() -> Ratios:
    data = noise(128 * 32)
    early = in_later_task(build(kc.TwoSidedRegularizer()), data)
    late = in_later_task(build(kc.TwoSidedRegularizer()), data, FLAGS.tasks - 1)
    sizes = [
        sum(w.nbytes for layer in m.layers[:-1] for w in layer.get_weights()) for m in (early, late)
    ]
    ratios = turn_about(lambda: epoch(early, data), late_step=lambda: epoch(late, data))
    return {**ratios, "late_memory": sizes[1] / sizes[0]}


def consolidate() -> Ratios:
    data, plain, model = noise(FLAGS.examples), build(None), build(kc.TwoSidedRegularizer())

    def seconds(x: Any) -> float:
        model.begin_task()
        return timed(lambda: model.consolidate(x, verbose=0))

    def stream(repeats: int) -> Iterator[np.ndarray]:
        for _ in range(repeats):
            yield from (
                data[0][start : start + 500].copy() for start in range(0, FLAGS.examples, 500)
            )

    ratios = turn_about(lambda: epoch(plain, data), rounds=3, plain_epochs=lambda: seconds(data[0]))
    times, peaks = [], []
    for repeats in (1, 10):
        tracemalloc.start()
        times.append(seconds(stream(repeats)))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    return {
        **ratios,
        "tenfold_time": times[1] / times[0],
        "tenfold_peak_memory": peaks[1] / peaks[0],
    }


def export() -> Ratios:
    import tensorflow as tf

    data = noise(1024)
    models = (build(None), in_later_task(build(kc.TwoSidedRegularizer()), data))
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("plain", "protected")]
        for model, path in zip(models, paths, strict=True):
            model.export(path, verbose=False)
        sizes = [sum(f.stat().st_size for f in path.rglob("*") if f.is_file()) for path in paths]
        plain, protected = (tf.saved_model.load(path) for path in paths)
    x = tf.constant(data[0][:128])

    def serve(loaded: Any) -> float:
        return timed(lambda: [loaded.serve(x).numpy() for _ in range(40)])

    ratios = turn_about(lambda: serve(plain), inference=lambda: serve(protected))
    return {**ratios, "size": sizes[1] / sizes[0]}


PARTS = {each.__name__: each for each in (step, conv, tasks, consolidate, export)}


def main(_: list[str]) -> None:
    if unknown := set(FLAGS.parts) - set(PARTS):
        raise app.UsageError(f"Unknown --parts {sorted(unknown)}. Choose from {list(PARTS)}.")
    keras.utils.set_random_seed(0)
    ratios = {
        f"{part}/{name}": value for part in FLAGS.parts for name, value in PARTS[part]().items()
    }
    print(f"{keras.backend.backend()}, {os.cpu_count()} cores, {keras.distribution.list_devices()}")
    print(
        _display.table(
            ("What", "Ratio"), [(name, f"{value:.2f}") for name, value in ratios.items()]
        )
    )
    if FLAGS.json:
        _files.write_json(FLAGS.json, ratios)


if __name__ == "__main__":
    app.run(main)
