"""A tagger gains a class on one device and on four. It prints how many rows each device ran."""

import contextlib
import json
import os
import sys
import warnings
from pathlib import Path

os.environ["XLA_FLAGS"] = os.getenv("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=4"
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # The rows are noted while compiling.
sys.path.append(str(Path(__file__).parents[1]))

import keras
import numpy as np
from two_tasks import quick_compiling, quick_tracing

import keras_conceptor as kc

quick_compiling()
quick_tracing()
warnings.simplefilter("ignore", kc.DriftWarning)
IS_JAX, rows = keras.backend.backend() == "jax", set()
if IS_JAX:
    import jax

    spread = keras.distribution.DataParallel().scope
else:
    import tensorflow as tf

    quarters = [tf.config.LogicalDeviceConfiguration()] * 4
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], quarters)
    spread = tf.distribute.MirroredStrategy([f"CPU:{index}" for index in range(4)]).scope


class Noting(keras.layers.Identity):
    def call(self, x):
        if IS_JAX and isinstance(x, jax.core.Tracer):
            jax.debug.inspect_array_sharding(
                x, callback=lambda sharding: rows.add(sharding.shard_shape(x.shape)[0])
            )
        elif not IS_JAX:
            rows.add(x.shape[0])
        return x


def update(scope):
    rng = np.random.default_rng(0)
    y = rng.choice([0, 0, 1, 2], (256, 3))
    x = (rng.normal(0, 2, (3, 4))[y] + rng.normal(size=(256, 3, 4))).astype("float32")
    with scope():
        keras.utils.set_random_seed(0)
        stack = [keras.Input((3, 4)), keras.layers.Dense(6, "tanh"), Noting()]
        model = kc.protect(keras.Sequential([*stack, keras.layers.Dense(3)]))
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    with scope() if IS_JAX else contextlib.nullcontext():
        model.consolidate(x, y, verbose=0)
        model = kc.add_classes(model, 1)
        start, in_steps = np.array(model.trainable_weights[0]), set()
        watch = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda *_, **__: rows.clear(),
            on_train_batch_end=lambda *_, **__: in_steps.update(rows),
        )
        model.fit(x, 3 * (y == 1), 128, 3, verbose=0, shuffle=False, callbacks=[watch])
        change = np.array(model.trainable_weights[0]) - start
    return {"rows": sorted(filter(None, in_steps)), "change": change.tolist()}


print(json.dumps([update(contextlib.nullcontext), update(spread)]), flush=True)
os._exit(0)  # TensorFlow would take long to tear its replicas' graphs down.
