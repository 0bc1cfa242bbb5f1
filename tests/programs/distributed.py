"""Learns and updates on one device or several: distributed.py FOLDER [PORT PROCESS]."""

import contextlib
import os
import sys
import warnings
from pathlib import Path

os.environ["XLA_FLAGS"] = os.getenv("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=2"
sys.path.append(str(Path(__file__).parents[1]))
folder, *cluster = sys.argv[1:]
if cluster:
    import jax

    jax.distributed.initialize(
        f"127.0.0.1:{cluster[0]}",
        2,
        int(cluster[1]),
        coordinator_bind_address=f"127.0.0.1:{cluster[0]}",
    )

import keras
import numpy as np
import pytest
from scipy import special
from two_tasks import quick_compiling, quick_tracing

import keras_conceptor as kc

quick_compiling()
if keras.backend.backend() == "tensorflow":
    import tensorflow as tf

    halves = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], halves)
    spread = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope
else:
    spread = keras.distribution.DataParallel(auto_shard_dataset=False).scope


def sharded():
    """Every kernel is split between the two devices."""
    mesh = keras.distribution.DeviceMesh((1, 2), ["batch", "model"])
    layouts = keras.distribution.LayoutMap(mesh)
    layouts[".*dense.*kernel"] = (None, "model")
    return keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch")


def after(scope):
    """A model under tf.distribute remembers its strategy; on JAX the scope must stay."""
    return scope() if keras.backend.backend() == "jax" else contextlib.nullcontext()


def learn(scope, name, process=None):
    rng = np.random.default_rng(0)
    with scope():
        keras.utils.set_random_seed(0)
        model = kc.ConceptorSequential([keras.Input((6,))])
        for method in (
            kc.ConceptorRegularizer(1),
            kc.TwoSidedRegularizer(),
            kc.ConceptorAidedBackprop(),
        ):
            model.add(keras.layers.Dense(8, "tanh", kernel_regularizer=method))
            model.add(kc.ConceptorMemory())
        model.add(keras.layers.LayerNormalization())
        model.add(kc.TaskHeads(1))
        loss = keras.losses.BinaryCrossentropy(from_logits=True)
        model.compile(keras.optimizers.SGD(0.1, momentum=0.5, weight_decay=0.1), loss)

    with after(scope):
        for task in range(2):
            x = rng.standard_normal((32, 6)).astype("float32")
            y = (x[:, [task]] > 0).astype("float32")
            mine = slice(None) if process is None else slice(16 * process, 16 * process + 16)
            logs = model.fit(x[mine], y[mine], len(x[mine]), 3, verbose=0, shuffle=False).history
            uneven = slice(None) if process is None else (slice(5), slice(5, None))[process]
            model.consolidate(x[uneven], verbose=0)
        model.save(f"{folder}/{name}.keras")
    np.save(f"{folder}/{name}.npy", [logs["loss"], logs["penalty"]])


def update(scope, name, jit_compile="auto"):
    """Takes a recurrent net with LoRA through new classes, and notes what a user would see."""
    rng, seen = np.random.default_rng(0), {}
    y = np.arange(256) % 4
    x = (rng.normal(0, 1, (4, 3, 4))[y] + rng.normal(0, 0.2, (256, 3, 4))).astype("float32")
    old, new = (x[y < 2], y[y < 2]), (x[y >= 2], y[y >= 2])
    with scope():
        keras.utils.set_random_seed(0)
        stack = [keras.layers.GRU(6), keras.layers.Dense(6, "tanh"), keras.layers.Dense(2)]
        stock = keras.Sequential([keras.Input((3, 4)), *stack])
        stack[1].enable_lora(2)
        first = kc.protect(stock, trained=False)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        first.compile(keras.optimizers.SGD(0.1, momentum=0.5), loss, jit_compile=jit_compile)

    def note(stage, model):
        seen[stage] = np.concatenate([np.ravel(np.array(w)) for w in model.trainable_weights])

    def fit(stage, model, data, **options):
        logs = model.fit(*data, 32, 8, verbose=0, shuffle=False, **options).history
        seen.update({f"{stage}_{key}": value for key, value in logs.items()})
        assert jit_compile == "auto" or model.jit_compile
        note(stage, model)

    with after(scope), warnings.catch_warnings(action="ignore", category=kc.DriftWarning):
        first.fit(*old, 32, 5, verbose=0, shuffle=False)
        first.consolidate(*old, keep=8, verbose=0)
        note("start", first)
        model = kc.add_classes(first, 2)
        fit("classes", model, new, callbacks=[kc.DriftMonitor()])
        seen["changed"] = [kc.drift(model, each).changed for each in (None, old[0])]
        kc.blend(model, 0.5)
        note("blend", model)
        kc.rollback(model)
        note("rollback", model)

        monitor = kc.DriftMonitor(limit=0.3)
        fit(
            "limit",
            model,
            (np.tile(old[0], (4, 1, 1)), np.tile(1 - old[1], 4)),
            callbacks=[monitor],
        )
        seen["stopped"] = monitor.stopped

        model = kc.add_classes(first, 2)
        fit("again", model, new)
        seen["accuracy"] = kc.scenarios.accuracy(model.predict(x, 256, verbose=0), y)
    np.savez(f"{folder}/{name}.npz", **seen)


def classes(scope, name, process=None):
    """Each process has other classes in its shard."""
    rng, y = np.random.default_rng(0), np.arange(512) % 4
    x = (rng.normal(0, 2, (4, 6))[y] + rng.normal(size=(512, 6))).astype("float32")

    def shard(is_part):
        rows = np.flatnonzero(is_part)[slice(None) if process is None else slice(process, None, 2)]
        return x[rows], y[rows]

    def probabilities(model):
        kernel, bias, last, offset = (np.array(each) for each in model.trainable_weights)
        return special.softmax(np.tanh(x @ kernel + bias) @ last + offset, axis=1)

    with scope():
        keras.utils.set_random_seed(0)
        stack = [keras.Input((6,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(2, "softmax")]
        model = kc.protect(keras.Sequential(stack), trained=False)
        model.compile(keras.optimizers.SGD(0.3), "sparse_categorical_crossentropy")
        options = {"batch_size": 32 if process is None else 16, "epochs": 5, "shuffle": False}
        model.fit(*shard(y < 2), verbose=0, **options)
        model.consolidate(*shard(y < 2), verbose=0)
        if name == "one":
            model.save(f"{folder}/first.keras")
        saved = kc.add_classes(keras.saving.load_model(f"{folder}/first.keras"), 2)
        # Only one process has a callback that looks at the model, and all must refit for it.
        looks = [keras.callbacks.LambdaCallback(on_epoch_end=lambda *_, **__: None)] * (not process)
        saved.fit(*shard(y >= 2), verbose=0, callbacks=looks, **options)
        kernel = np.array(saved.trainable_weights[0])
        np.savez(f"{folder}/{name}_update.npz", kernel=kernel, found=probabilities(saved))
        if process is not None:  # A label that one process refuses stops both.
            with pytest.raises(ValueError if process else RuntimeError):
                saved.train_on_batch(x[:16], y[:16] + 9 * process)
        model = kc.add_classes(model, 2)
        model.fit(*shard(y >= 2), verbose=0, **options)
        model.consolidate(*shard(y >= 2), verbose=0)
        assert name != "sharded" or not model.trainable_weights[0].value.is_fully_replicated
        np.save(f"{folder}/{name}_classes.npy", probabilities(model))


if cluster:
    assert jax.device_count() == 4
    learn(spread, f"process_{cluster[1]}", int(cluster[1]))
    classes(spread, f"process_{cluster[1]}", int(cluster[1]))
else:
    learn(contextlib.nullcontext, "one")
    learn(spread, "several")
    quick_tracing()
    update(contextlib.nullcontext, "one", jit_compile=True)
    update(spread, "several")
    if keras.backend.backend() == "jax":
        classes(contextlib.nullcontext, "one")
        classes(sharded().scope, "sharded")
    os._exit(0)  # TensorFlow would take a minute to tear its replicas' graphs down.
