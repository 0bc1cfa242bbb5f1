"""Each example and benchmark runs, on a little data, and reports what it should."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.jax_only]


@pytest.fixture
def run(tmp_path, digits, script):
    """Runs a script in this process, on the digits 0 to 3."""
    train, test = digits.y_train < 4, digits.y_test < 4
    arrays = {"x_train": digits.x_train[train], "y_train": digits.y_train[train]}
    np.savez(
        tmp_path / "four.npz", **arrays, x_test=digits.x_test[test], y_test=digits.y_test[test]
    )

    def run(path, *options):
        shared = [f"--data={tmp_path / 'four.npz'}", f"--output={tmp_path}", "--noprogress"]
        script(path, *shared, f"--json={tmp_path / 'out.json'}", *options)
        return json.loads((tmp_path / "out.json").read_text())

    return run


def test_disjoint_mnist_from_the_command_line(tmp_path):
    command = ["examples/disjoint_mnist.py", "--output", tmp_path, "--epochs=4", "--width=64"]
    environment = os.environ | {"KERAS_CONCEPTOR_DATA": "sample", "KERAS_BACKEND": "tensorflow"}
    del environment["TF_CPP_MIN_LOG_LEVEL"]
    done = subprocess.run(
        [sys.executable, *command], capture_output=True, text=True, cwd=ROOT, env=environment
    )
    printed = done.stdout
    assert "conceptor: accuracy (%) on MNIST sample" in printed
    # On some processors TensorFlow announces oneDNN, whatever its log level.
    assert all(re.search("oneDNN|absl::InitializeLog", x) for x in done.stderr.splitlines())
    assert re.search(r"Task 2 of 2: classes 5-9 \(about \d+ \w+ left\)", printed)
    assert re.search(r"finetune, seed 0, 1 to run \(about", printed) and "Epoch" not in printed
    assert f"Results: {tmp_path / 'disjoint_mnist.json'}" in printed
    report = json.loads((tmp_path / "disjoint_mnist.json").read_text())
    assert report["conceptor"]["accuracy"] > 80
    assert (
        report["finetune"]["runs"][0]["forgetting"] > report["conceptor"]["runs"][0]["forgetting"]
    )
    for name in ("disjoint_mnist.png", "disjoint_mnist.keras", "disjoint_mnist/saved_model.pb"):
        assert (tmp_path / name).exists()


def test_permuted_mnist_keeps_finished_seeds(run, capsys):
    options = ["examples/permuted_mnist.py", "--width=32", "--methods=cab", "--shared_head"]
    first = run(*options)["cab"]
    assert first["accuracy"] > 80
    capsys.readouterr()
    both = run(*options, "--seeds=2")["cab"]
    assert capsys.readouterr().out.count("done already") == 1
    assert both["runs"][0] == first["runs"][0] and both["std"] > 0
    run(*options, "--epochs=1")
    assert "done already" not in capsys.readouterr().out


def test_one_vs_all_mnist(run):
    options = ["--width=32", "--epochs=3", "--methods=joint,last_layer,conceptor"]
    report = run("examples/one_vs_all_mnist.py", *options)
    assert report["joint"]["accuracy"] > 85
    assert min(report[name]["accuracy"] for name in ("last_layer", "conceptor")) > 40


def test_one_vs_all_mnist_with_other_ingredients(run):
    options = ["examples/one_vs_all_mnist.py", "--width=16", "--epochs=3", "--methods=joint"]
    variations = ["--loss=squared", "--activation=tanh", "--optimizer=sgd"]
    scores = [run(*options, *each)["joint"]["accuracy"] for each in ([], *zip(variations))]
    assert len(set(scores)) == 4 and min(scores) > 40


def test_one_vs_all_mnist_is_smaller_on_the_sample_unless_told(run, capsys):
    report = run("examples/one_vs_all_mnist.py", "--data=sample", "--epochs=1", "--methods=joint")
    assert report["joint"]["settings"] == {"epochs": 1, "width": 200}
    assert "--width is 200 and not 800" in capsys.readouterr().out


def test_weight_decay(run, capsys, tmp_path):
    report = run("examples/weight_decay.py", "--width=64", "--epochs=40")
    tails = [
        np.mean(report[name]["runs"][0]["column_norms"][-16:])
        for name in ("weight_decay", "no_decay")
    ]
    assert tails[0] < 0.8 * tails[1]
    assert float(capsys.readouterr().out.split()[-1]) < 1e-8
    assert (tmp_path / "weight_decay.png").exists()


def test_class_incremental_mnist(run):
    assert run("examples/class_incremental_mnist.py", "--methods=ridge")["ridge"]["accuracy"] > 92


def test_split_cifar100_on_other_images(run):
    report = run("examples/split_cifar100.py", "--tasks=2", "--epochs=5", "--methods=two_sided")
    assert report["two_sided"]["accuracy"] > 85
