"""What protection costs, as ratios to plain Keras. Run it on an idle machine.

The things compared take turns, and each ratio is the median over the rounds.
"""

import functools
import os
import tempfile
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
from absl import flags
from keras import layers

import keras_conceptor as kc
from benchmarks import runner
from benchmarks.runner import FLAGS
from benchmarks.speed import nets
from benchmarks.speed.timing import Ratios, epoch, timed, turn_about
from benchmarks.studies import suites
from keras_conceptor import _display, _files

flags.DEFINE_integer("rounds", 15, "Turns that each side takes.", lower_bound=1)
flags.DEFINE_integer("width", 800, "Neurons in each hidden layer.", lower_bound=1)
flags.DEFINE_integer("examples", 12_000, "Examples to consolidate.", lower_bound=128)
flags.DEFINE_integer("tasks", 50, "The late task to compare with task 2.", lower_bound=2)
flags.DEFINE_bool("xla", None, "jit_compile; by default Keras's choice.")


def noise(count: int, shape: tuple[int, ...] = (784,)) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.random((count, *shape), np.float32), rng.integers(10, size=count)


def build(method: Any) -> keras.Model:
    """The net of 784-800-800-10."""
    stack, shape = suites.mlp(FLAGS.width)()[1:], (784,)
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


def heads() -> Ratios:
    """A step with a new head, by the default method and by the paper's."""
    data, plain = noise(128 * 32), build(None)
    two_sided = in_later_task(build(kc.TwoSidedRegularizer()), data)
    paper = in_later_task(build(kc.ConceptorRegularizer()), data)
    return turn_about(
        lambda: epoch(plain, data),
        FLAGS.rounds,
        two_sided=lambda: epoch(two_sided, data),
        conceptor=lambda: epoch(paper, data),
    )


def updating(plain: keras.Model, data: Any) -> keras.Model:
    """A protected copy of the model, which has learned `data`."""
    recompile(plain)
    epoch(plain, data, 64)
    model = kc.protect(plain)
    recompile(model)
    model.consolidate(*data, verbose=0)
    return model


def stock(stack: list[Any], x: np.ndarray) -> keras.Model:
    inputs = keras.Input(x.shape[1:], dtype=x.dtype.name)
    return keras.Sequential([inputs, *stack, layers.Dense(10)])


def steps(stack: list[Any], data: Any) -> Ratios:
    """Steps on the old classes, and on ten new ones."""
    plain = stock(stack, data[0])
    model = updating(plain, data)
    wide, wide_plain = kc.add_classes(model, 10), nets.widened(plain, 10)
    recompile(wide_plain)
    new = (data[0].max() - data[0], data[1] + 10)
    return turn_about(
        lambda: epoch(plain, data, 64), FLAGS.rounds, step=lambda: epoch(model, data, 64)
    ) | turn_about(
        lambda: epoch(wide_plain, new, 64), FLAGS.rounds, new_classes=lambda: epoch(wide, new, 64)
    )


def consolidation(stack: list[Any], data: Any) -> Ratios:
    """Of an update, against one plain epoch."""
    plain = stock(stack, data[0])
    model = updating(plain, data)

    def after_steps() -> float:
        epoch(model, [each[:256] for each in data], 64)
        return timed(lambda: model.consolidate(*data, verbose=0))

    return turn_about(lambda: epoch(plain, data, 64), 3, consolidate=after_steps)


def loading(stack: list[Any], data: Any) -> Ratios:
    """Loading a file and predicting one batch: between tasks, and with a task open."""
    plain = stock(stack, data[0])
    model = updating(plain, data)

    def use(path: Path) -> None:
        keras.saving.load_model(path).predict(data[0][:32], verbose=0)

    with tempfile.TemporaryDirectory() as folder:

        def saved(each: keras.Model, name: str) -> Callable[[], float]:
            each.save(path := Path(folder, f"{name}.keras"))
            return functools.partial(timed, functools.partial(use, path))

        uses = {"load": saved(model, "closed")}
        epoch(model, data, 64)
        return turn_about(saved(plain, "plain"), 5, **uses, load_mid_task=saved(model, "open"))


def all_costs(name: str, make: Callable[[int], Any], batches: int) -> Ratios:
    """For one of the nets of `update_cost.py`, on made-up data of the same shape."""
    stack, few = nets.NETS[name].stack, make(64 * batches)
    many = make(FLAGS.examples)
    return steps(stack(), few) | consolidation(stack(), many) | loading(stack(), few)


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


def dense() -> Ratios:
    return all_costs("dense", functools.partial(grouped, shape=(28, 28)), 128)


def convolutional() -> Ratios:
    return all_costs("convolutional", functools.partial(grouped, shape=(28, 28)), 48)


def text() -> Ratios:
    return all_costs("text", texts, 32)


def recurrent() -> Ratios:
    return steps([layers.LSTM(128)], grouped(64 * 16, (28, 28)))


def attention() -> Ratios:
    return steps([transformer(64)], texts(64 * 8))


def lora() -> Ratios:
    return steps([transformer(128, rank=8)], texts(64 * 6))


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


OTHERS = (heads, recurrent, attention, lora, tasks, streaming, export)
PARTS = {each.__name__: each for each in (dense, convolutional, text, *OTHERS)}


def main() -> None:
    parts = runner.chosen("jobs", PARTS)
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
    path = runner.results_path(f"ratios_{keras.backend.backend()}")
    _files.write_json(path, ratios)
