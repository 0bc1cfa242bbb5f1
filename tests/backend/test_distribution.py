"""Several devices and processes give what one device gives."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from helpers import ROOT, python
from numpy.testing import assert_allclose

pytestmark = pytest.mark.slow

PROGRAM = ROOT / "tests" / "programs" / "distributed.py"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("distributed")
    python(PROGRAM, path)
    return path


def assert_as_on_one_device(folder, name):
    assert_allclose(np.load(folder / f"{name}.npy"), np.load(folder / "one.npy"), atol=1e-4)
    one, other = (keras.saving.load_model(folder / f"{each}.keras") for each in ("one", name))
    assert other.num_tasks == 2
    for expected, found in zip(one.layers, other.layers, strict=True):
        saved = [{}, {}]
        expected.save_own_variables(saved[0])
        found.save_own_variables(saved[1])
        for key, value in saved[0].items():
            assert_allclose(np.array(saved[1][key]), np.array(value), atol=1e-4, err_msg=key)


def test_two_devices(folder):
    assert_as_on_one_device(folder, "several")


def test_new_classes_drift_and_undoing_on_two_devices_as_on_one_under_xla(folder):
    one, several = (dict(np.load(folder / f"{name}.npz")) for name in ("one", "several"))
    for seen in (one, several):
        assert seen["stopped"] and seen["accuracy"] > 90 and seen["classes_penalty"].min() > 0
        assert_allclose(seen["rollback"], seen["start"], atol=0)
    for key, value in one.items():
        # The refit stops within 1e-6 of the least loss, which leaves the last layer's 28 weights
        # free by up to 1e-2. Drift sums the squares of their changes. All else must agree closely.
        limits = np.full(np.shape(value), 1e-4)
        if key in ("classes", "blend", "limit", "again"):
            limits[-28:] = 1e-2
        limits += (0.02 if key.endswith("_drift") else 1e-3) * np.abs(value)
        is_counted = key.endswith("changed") or key == "accuracy"
        assert np.all(np.abs(1.0 * several[key] - value) <= limits + 3e-3 * is_counted), key


def test_each_of_four_devices_replays_a_quarter():
    one, four = json.loads(python(PROGRAM.with_name("four_devices.py")).splitlines()[-1])
    # A batch has 128 rows and its samples 32. The old model answers 256 of those at a time.
    assert set(four["rows"]) - {64, 256} <= {32, 8} and 8 in four["rows"]
    assert np.abs(one["change"]).max() > 1e-3
    assert_allclose(four["change"], one["change"], atol=1e-5)


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="Keras splits weights only on JAX")
def test_new_classes_with_the_weights_split_between_devices(folder):
    one, sharded = (np.load(folder / f"{name}_classes.npy") for name in ("one", "sharded"))
    assert_allclose(sharded, one, atol=0.01)


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="Keras spans processes only on JAX")
def test_two_processes_each_with_its_own_shard(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda process: python(PROGRAM, folder, port, process), (0, 1)))
    for process in (0, 1):
        assert_as_on_one_device(folder, f"process_{process}")
    one, first, second = (
        np.load(folder / f"{name}_classes.npy") for name in ("one", "process_0", "process_1")
    )
    assert_allclose(first, second, atol=0)
    assert np.abs(first - one).mean() < 0.01
    # From the same file, the steps are the same. The refit has the same rows in another order.
    alone, shared = (np.load(folder / f"{name}_update.npz") for name in ("one", "process_1"))
    assert_allclose(shared["kernel"], alone["kernel"], atol=1e-5)
    assert_allclose(shared["found"], alone["found"], atol=5e-3)
    assert np.mean(first.argmax(axis=1) == np.arange(512) % 4) > 0.9
