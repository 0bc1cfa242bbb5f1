"""Small models and data that many tests share."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_conceptor as kc

ROOT = Path(__file__).parent.parent
METHODS = [kc.ConceptorRegularizer, kc.TwoSidedRegularizer, kc.ConceptorAidedBackprop]
BACKEND = keras.backend.backend()


def logits_loss(**options):
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True, **options)


def shared_out(cases):
    """Parameters of which TensorFlow and JAX each run half. A dict gives them names."""
    marks = (pytest.mark.jax_only, pytest.mark.tensorflow_only)
    pairs = cases.items() if isinstance(cases, dict) else [(None, case) for case in cases]
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=marks[i % 2], id=name)
        for i, (name, case) in enumerate(pairs)
    ]


def toy(seed=0, n=64, dim=6, classes=3):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((n, dim)).astype("float32")
    return x, (x @ rng.standard_normal((dim, classes))).argmax(axis=1)


def rival(seed, n=256):
    """Tasks of 24 inputs and 3 classes that one net can hold, though each wears down the others."""
    rng = np.random.default_rng(seed)
    causes = rng.standard_normal((n, 4))
    x = causes @ rng.standard_normal((4, 24)) / 2 + 1
    return x.astype("float32"), causes[:, :3].argmax(axis=1)


CENTRES = 2 * np.random.default_rng(0).normal(size=(5, 6))


def blobs(classes, rows=400, seed=1):
    rng = np.random.default_rng(seed)
    y = rng.choice(classes, rows)
    return (CENTRES[y] + rng.normal(size=(rows, 6)) / 2).astype("float32"), y


def classifier(rate=0.03):
    """It has consolidated the first three `blobs`, and is compiled with that learning rate."""
    keras.utils.set_random_seed(0)
    model = mlp(widths=(16,), shared=True, optimizer=keras.optimizers.Adam(0.03))
    fit(model, *blobs([0, 1, 2], 360), 6, 90)
    model.consolidate(*blobs([0, 1, 2], 360), verbose=0)
    model.optimizer.learning_rate = rate
    return model


def score(model, x, y, task=None):
    return 100 * np.mean(answers(model, x, task).argmax(axis=-1) == y)


def block(width, method, activation="relu", name=None, **memory):
    dense = keras.layers.Dense(width, activation, kernel_regularizer=method, name=name)
    return [dense, kc.ConceptorMemory(**memory)]


def mlp(
    method=None,
    widths=(8,),
    dim=6,
    classes=3,
    *,
    cls=kc.ConceptorSequential,
    shared=False,
    extra=(),
    optimizer=None,
    loss=None,
    **options,
):
    method = method or kc.TwoSidedRegularizer()
    layers = [keras.Input((dim,))]
    for index, width in enumerate(widths):
        layers += block(width, method, name=f"hidden_{index}")
    head = (
        block(classes, method, None, "shared") if shared else [kc.TaskHeads(classes, name="heads")]
    )
    model = cls([*layers, *extra, *head])
    model.compile(optimizer or keras.optimizers.Adam(0.01), loss or logits_loss(), **options)
    return model


def fit(model, x, y, epochs=1, batch_size=32, **options):
    options = {"verbose": 0, "shuffle": False, **options}
    return model.fit(x, y, epochs=epochs, batch_size=batch_size, **options).history


def learn(model, x, y, **options):
    history = fit(model, x, y, **options)
    kc.consolidate(model, x, verbose=0)
    return history


def answers(model, x, task=None):
    if task is not None:
        kc.select_task(model, task)
    return keras.tree.map_structure(keras.ops.convert_to_numpy, model(x))


def snapshot(model):
    optimizer = model.optimizer.variables if model.compiled else []
    flags = [np.array(layer.trainable) for layer in model.layers]
    return [np.array(weight) for weight in (*model.weights, *optimizer)] + flags


def values(model):
    """The weights that are variables, without the records of tasks."""
    return [np.array(weight) for weight in model.weights if isinstance(weight, keras.Variable)]


class Crash(keras.callbacks.Callback):
    """Ctrl-C before the third epoch."""

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 2:
            raise KeyboardInterrupt


def assert_same(first, second):
    assert len(first) == len(second)
    for a, b in zip(first, second, strict=True):
        np.testing.assert_array_equal(a, b)


def tensorflow():
    """A machine with an accelerator may have only JAX or PyTorch, and skips what needs this."""
    return pytest.importorskip("tensorflow")


def python(*arguments, executable=sys.executable, cwd=ROOT, **environment):
    """Runs Python in a new process and returns what it printed."""
    done = subprocess.run(
        [executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env={**os.environ, **environment},
        timeout=500,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-5000:]
    return done.stdout
