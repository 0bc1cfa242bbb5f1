"""`scenarios.run` on saved runs, several devices and other kinds of target."""

import json

import keras
import numpy as np
import pytest
from helpers import ROOT, assert_same, mlp, python, toy

import keras_conceptor as kc
from keras_conceptor import scenarios
from keras_conceptor.scenarios import Dataset

pytestmark = pytest.mark.tensorflow_only
X, Y = toy(n=32)


def run(folder, model=None, data=None, **options):
    tasks = scenarios.permuted(data or Dataset(X, Y, X, Y), options.pop("tasks", 1))
    return scenarios.run(model or mlp(), tasks, checkpoint=folder, verbose=0, **options)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    keras.utils.set_random_seed(7)
    return folder, run(folder)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda: {"data": Dataset(X * 0, Y, X, Y)}, "training data of task 0"),
        (lambda: {"data": Dataset(X, Y, X, Y[::-1])}, "test data of task 0"),
        (lambda: {"epochs": 2}, "epochs was 1, and is now 2"),
        (lambda: {"seed": 1}, "seed"),
        (lambda: {"model": mlp(widths=(4,))}, "units was 8"),
        (lambda: {"model": mlp(kc.TwoSidedRegularizer(3))}, "gamma"),
        (lambda: {"model": mlp(optimizer=keras.optimizers.Adam(0.1))}, "learning_rate"),
        (lambda: {"model": mlp(loss="sparse_categorical_crossentropy")}, "loss"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused(saved, change, named):
    with pytest.raises(ValueError, match=f"another run.*{named}"):
        run(saved[0], **change())


@pytest.mark.filterwarnings("error:.*cannot be verified")
def test_the_same_run_with_other_first_weights_resumes(saved):
    assert run(saved[0], epochs=1, batch_size=32) == saved[1]


def test_a_checkpoint_that_records_no_settings_is_refused(saved, tmp_path):
    (tmp_path / "model.weights.h5").write_bytes((saved[0] / "model.weights.h5").read_bytes())
    (tmp_path / "results.json").write_text(json.dumps(saved[1].to_dict()))
    with pytest.raises(ValueError, match="does not record its data and settings"):
        run(tmp_path)


@pytest.mark.filterwarnings("error:Skipping variable loading")
def test_layers_frozen_between_tasks_stay_frozen_on_resuming(tmp_path):
    def freeze(model, index):
        model.get_layer("hidden_0").trainable = False
        kernels.append(np.array(model.get_layer("hidden_0").kernel))
        if len(kernels) == 2:
            raise KeyboardInterrupt

    kernels = []
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, tasks=2, after_task=freeze)
    run(tmp_path, tasks=2, after_task=freeze)
    assert_same(kernels[2:], kernels[:1])


def test_mistakes_are_found_before_training(tmp_path):
    model, data = mlp(), Dataset(X, Y, X[Y < 2], Y[Y < 2])
    with pytest.raises(ValueError, match="'classes 2' has no test examples"):
        scenarios.run(model, scenarios.split_by_class(data, [[0, 1], [2]]))
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="is a file"):
        run(tmp_path / "file", model)
    assert model.task_names == mlp().task_names and model.optimizer.iterations == 0


def test_real_targets_are_scored_by_the_variance_explained():
    y, model = X.sum(axis=1), mlp(classes=1, loss="mse")
    score = run(None, model, Dataset(X, y, X, y), epochs=5).average_accuracy
    error = np.mean((np.array(model(X))[:, 0] - y) ** 2)
    assert score == pytest.approx(100 * (1 - error / y.var()), abs=1e-2)


def test_heads_stand_for_labels_that_count_from_one():
    model = mlp()
    run(None, model)
    expected = scenarios.accuracy(np.array(model(X)), Y)
    assert scenarios.largest_head_accuracy(model, X, Y + 1) == expected
    assert scenarios.largest_head_accuracy(model, X, 2 - Y, classes=[2, 1, 0]) == expected


UNEVEN = """
import random, keras, numpy as np
from helpers import mlp, toy
from keras_conceptor import scenarios
random.seed(0)
x, y = toy(n=46)
with keras.distribution.DataParallel().scope():
    model, tasks = mlp(), [scenarios.Task("all", scenarios.Dataset(x, y, x[:7], y[:7]))]
    options = dict(validation_split=0.1, sample_weight=np.ones(46), batch_size=20, verbose=0)
    score = scenarios.run(model, tasks, **options).average_accuracy
    assert score == scenarios.accuracy(model.predict(x[:9], verbose=0)[:7], y[:7])
print(len(keras.distribution.list_devices()))
"""


@pytest.mark.slow
def test_rows_that_the_devices_do_not_divide():
    three = {"XLA_FLAGS": "--xla_force_host_platform_device_count=3", "JAX_PLATFORMS": "cpu"}
    printed = python("-c", UNEVEN, cwd=ROOT / "tests", KERAS_BACKEND="jax", **three)
    assert printed.split() == ["3"]
