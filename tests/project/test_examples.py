"""Each example on images runs, on a little data, and reports what it should."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.jax_only]


@pytest.fixture
def run(tmp_path, digits, script, capsys, monkeypatch):
    """Runs an example on the digits 0 to 3, and returns what it printed."""
    train, test = digits.y_train < 4, digits.y_test < 4
    arrays = {"x_train": digits.x_train[train], "y_train": digits.y_train[train]}
    np.savez(
        tmp_path / "four.npz", **arrays, x_test=digits.x_test[test], y_test=digits.y_test[test]
    )
    monkeypatch.chdir(tmp_path)

    def run(name, *options):
        script(name, "--data=four.npz", *options)
        return capsys.readouterr().out

    return run


def accuracy(printed):
    return float(re.search(r"Accuracy: ([\d.]+)", printed)[1])


def test_disjoint_mnist_from_the_command_line(tmp_path):
    command = ["examples/disjoint_mnist.py", "--output", tmp_path, "--epochs=4", "--width=64"]
    environment = os.environ | {"KERAS_CONCEPTOR_DATA": "sample", "KERAS_BACKEND": "tensorflow"}
    del environment["TF_CPP_MIN_LOG_LEVEL"]
    done = subprocess.run(
        [sys.executable, *command], capture_output=True, text=True, cwd=ROOT, env=environment
    )
    assert "conceptor: accuracy (%) on MNIST sample" in done.stdout
    # On some processors TensorFlow announces oneDNN, whatever its log level.
    assert all(re.search("oneDNN|absl::InitializeLog", x) for x in done.stderr.splitlines())
    last_rows = re.findall(r"^\W*classes 5-9\W+([\d.]+)\W+([\d.]+)", done.stdout, re.MULTILINE)
    protected, tuned = np.array(last_rows, float)
    assert protected.min() > 80 and protected[0] > tuned[0]
    for name in ("disjoint_mnist.png", "disjoint_mnist.keras", "disjoint_mnist/saved_model.pb"):
        assert (tmp_path / name).exists()


def test_permuted_mnist(run):
    assert accuracy(run("permuted_mnist", "--width=32", "--method=cab")) > 80


@pytest.mark.parametrize(
    ("method", "least"), [("joint", 85), ("last_layer", 40), ("conceptor", 40)]
)
def test_one_vs_all_mnist(run, method, least):
    printed = run("one_vs_all_mnist", "--width=32", "--epochs=3", f"--method={method}")
    assert accuracy(printed) > least


def test_one_vs_all_mnist_with_other_ingredients(run):
    options = ["one_vs_all_mnist", "--width=16", "--epochs=3", "--method=joint"]
    variations = ["--loss=squared", "--activation=tanh", "--optimizer=sgd"]
    scores = [accuracy(run(*options, *each)) for each in ([], *zip(variations))]
    assert len(set(scores)) == 4 and min(scores) > 40


def test_weight_decay(run, tmp_path):
    printed = run("weight_decay", "--width=64", "--epochs=40")
    decayed, plain = map(float, re.findall(r"decay: ([\d.]+)", printed))
    assert decayed < 0.8 * plain and float(printed.split()[-1]) < 1e-8
    assert (tmp_path / "saved_models" / "weight_decay.png").exists()


def test_class_incremental_mnist(run):
    assert accuracy(run("class_incremental_mnist")) > 92


def test_split_cifar100_on_other_images(run):
    assert accuracy(run("split_cifar100", "--tasks=2", "--epochs=5")) > 85
