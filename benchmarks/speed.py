"""What protection costs, as ratios to plain Keras. Run it on an idle machine.

The things compared take turns, and each ratio is the median over the rounds.
"""

import functools
import os
import tempfile
import tracemalloc
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np
import suites
from harness.experiment import FLAGS, app, flags
from keras import layers
from timing import Ratios, epoch, timed, turn_about

import keras_conceptor as kc
from keras_conceptor import _display, _files
from keras_conceptor.training.refitting import Refit

flags.DEFINE_list("parts", None, "What to measure; by default all.")
flags.DEFINE_integer("rounds", 15, "Turns that each side takes.", lower_bound=1)
flags.DEFINE_integer("width", 800, "Neurons in each hidden layer.", lower_bound=1)
flags.DEFINE_integer("examples", 60_000, "Examples to consolidate.", lower_bound=128)
flags.DEFINE_integer("tasks", 50, "The late task to compare with task 2.", lower_bound=2)
flags.DEFINE_bool("xla", None, "jit_compile; by default Keras's choice.")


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
        FLAGS.rounds,
        two_sided=lambda: epoch(two_sided, data),
        conceptor=lambda: epoch(paper, data),
    )


def updating(plain: keras.Model, data: Any, new_classes: int = 0) -> keras.Model:
    """A protected copy that is to learn `data`. Both freeze their batch normalization."""
    recompile(plain)
    epoch(plain, data, 64)
    model = kc.protect(plain)
    recompile(model)
    model.consolidate(*data, verbose=0)
    for layer in plain.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.trainable = False
    recompile(plain)
    assert len(plain.trainable_weights) == len(model.trainable_weights), "Both must train alike."
    return kc.add_classes(model, new_classes) if new_classes else model


def step_of(stack: list[Any], data: Any, new_classes: int = 0) -> Ratios:
    plain = keras.Sequential([keras.Input(data[0].shape[1:], dtype=data[0].dtype.name), *stack])
    model = updating(plain, data, new_classes)
    new = (1 - data[0], data[1] + new_classes) if new_classes else data

    def steps() -> float:
        # The timer is a callback, so the model would be refitted for it after these few steps.
        with mock.patch.object(Refit, "run"):
            return epoch(model, new, 64)

    def refit() -> float:
        steps()
        return timed(model.get_weights)

    base = functools.partial(epoch, plain, data, 64)
    return turn_about(base, FLAGS.rounds, step=steps) | turn_about(base, 3, refit=refit)


def grouped(count: int, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Ten clouds."""
    x, y = noise(count, shape)
    return (x / 4 + noise(10, shape)[0][y]).astype(np.float32), y


def texts(count: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    y = rng.integers(10, size=count)
    return (1 + 200 * y[:, None] + rng.integers(200, size=(count, 32))).astype(np.int32), y


def transformer(width: int, rank: int = 0) -> keras.Model:
    ids = keras.Input((32,), dtype="int32")
    x = layers.Embedding(2001, width)(ids)
    blocks = [layers.MultiHeadAttention(4, width // 4) for _ in range(2)]
    for attention in blocks:
        x = layers.LayerNormalization()(x + attention(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(width)(layers.Dense(4 * width, "gelu")(x)))
    trunk = keras.Model(ids, layers.GlobalAveragePooling1D()(x))
    if rank:
        trunk.trainable = False
        for dense in (each for x in blocks for each in (x.query_dense, x.value_dense)):
            dense.trainable = True
            dense.enable_lora(rank)
    return trunk


def convolutional() -> Ratios:
    return step_of([*suites.convnet(), layers.Dense(10)], grouped(64 * 8, (32, 32, 3)))


def recurrent() -> Ratios:
    return step_of([layers.LSTM(128), layers.Dense(10)], grouped(64 * 16, (28, 28)))


def attention() -> Ratios:
    return step_of([transformer(64), layers.Dense(10)], texts(64 * 8))


def lora() -> Ratios:
    return step_of([transformer(128, rank=8), layers.Dense(10)], texts(64 * 6))


def classes() -> Ratios:
    return step_of([*suites.mlp(FLAGS.width)(), layers.Dense(10)], grouped(64 * 32, (784,)), 10)


def tasks() -> Ratios:
    data = noise(128 * 32)
    early = in_later_task(build(kc.TwoSidedRegularizer()), data)
    late = in_later_task(build(kc.TwoSidedRegularizer()), data, FLAGS.tasks - 1)
    sizes = [
        sum(w.nbytes for layer in m.layers[:-1] for w in layer.get_weights()) for m in (early, late)
    ]
    ratios = turn_about(
        lambda: epoch(early, data), FLAGS.rounds, late_step=lambda: epoch(late, data)
    )
    return {**ratios, "late_memory": sizes[1] / sizes[0]}


def consolidating(model: keras.Model, x: Any) -> float:
    model.begin_task()
    return timed(lambda: model.consolidate(x, verbose=0))


def consolidate() -> Ratios:
    data, plain, model = noise(FLAGS.examples), build(None), build(kc.TwoSidedRegularizer())
    return turn_about(
        lambda: epoch(plain, data), 3, plain_epochs=lambda: consolidating(model, data[0])
    )


def streaming() -> Ratios:
    """`consolidate` on ten times the rows."""
    data, model = noise(FLAGS.examples), build(kc.TwoSidedRegularizer())

    def stream(repeats: int) -> Iterator[np.ndarray]:
        for _ in range(repeats):
            yield from (
                data[0][start : start + 500].copy() for start in range(0, FLAGS.examples, 500)
            )

    consolidating(model, data[0][:4096])
    times, peaks = [], []
    for repeats in (1, 10):
        tracemalloc.start()
        times.append(consolidating(model, stream(repeats)))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    return {"tenfold_time": times[1] / times[0], "tenfold_peak_memory": peaks[1] / peaks[0]}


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

    ratios = turn_about(lambda: serve(plain), FLAGS.rounds, inference=lambda: serve(protected))
    return {**ratios, "size": sizes[1] / sizes[0]}


def load() -> Ratios:
    """Loading a file and predicting one batch. With a task open, loading prepares to train."""
    nets = {(784,): suites.mlp(FLAGS.width)(), (32, 32, 3): suites.convnet()}
    ratios: Ratios = {}
    for name, (shape, stack) in zip(("dense", "convolutional"), nets.items(), strict=True):
        data = grouped(256, shape)
        plain = keras.Sequential([keras.Input(shape), *stack, layers.Dense(10)])
        model = updating(plain, data)
        with tempfile.TemporaryDirectory() as folder:

            def saved(each: keras.Model, file: str, x: np.ndarray = data[0][:32]) -> Any:
                each.save(path := Path(folder, f"{file}.keras"))
                return functools.partial(timed, functools.partial(use, path, x))

            epoch(plain, data)
            epoch(model, data)
            uses = {f"{name}_open": saved(model, "open")}
            model.consolidate(*data, verbose=0)
            uses[name] = saved(model, "closed")
            ratios |= turn_about(saved(plain, "plain"), 5, **uses)
    return ratios


def use(path: Path, x: np.ndarray) -> None:
    keras.saving.load_model(path).predict(x, verbose=0)


STEPS = (step, convolutional, recurrent, attention, classes, lora, tasks)
PARTS = {each.__name__: each for each in (*STEPS, consolidate, streaming, load, export)}
PARTS["conv"] = convolutional


def main(_: list[str]) -> None:
    parts = FLAGS.parts or [name for name, part in PARTS.items() if name == part.__name__]
    if unknown := set(parts) - set(PARTS):
        raise app.UsageError(f"Unknown --parts {sorted(unknown)}. Choose from {list(PARTS)}.")
    warnings.simplefilter("ignore", kc.CapacityWarning)
    warnings.simplefilter("ignore", kc.DriftWarning)
    keras.utils.set_random_seed(0)
    ratios = {f"{part}/{name}": value for part in parts for name, value in PARTS[part]().items()}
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
