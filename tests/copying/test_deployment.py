"""Exports, each run by its real runtime."""

import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import answers, learn, mlp, python, tensorflow, toy
from numpy.testing import assert_allclose

import keras_conceptor as kc

pytestmark = pytest.mark.slow

X, Y = toy(dim=200)


@pytest.fixture(scope="module")
def model():
    keras.utils.set_random_seed(0)
    model = mlp(widths=(300, 300), dim=200, optimizer="adam")
    model.consolidate(X, verbose=0)
    model.begin_task(units=5)
    learn(model, -X, Y)
    return model


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


SERVE = """
import sys, numpy as np, tensorflow as tf
sys.modules["keras_conceptor"] = None
served, x = tf.saved_model.load("served"), np.load("x.npy")
assert served.task_0(x[:1]).shape == (1, 3)
np.savez("y.npz", **{k: list(f(tf.constant(x)).values())[0] for k, f in served.signatures.items()})
"""


def test_a_saved_model_serves_every_task_with_tensorflow_alone(model, tmp_path):
    each = [answers(model, X, task) for task in (0, 1)]
    model.export(tmp_path / "served")
    (tmp_path / "served" / "variables" / "notes").touch()
    model.select_task(0)
    model.export(tmp_path / "served")
    assert (tmp_path / "served" / "variables" / "notes").exists()
    np.save(tmp_path / "x.npy", X)
    python("-c", SERVE, cwd=tmp_path)
    expected = {"task_0": each[0], "task_1": each[1], "all_tasks": np.hstack(each)}
    expected |= {"serve": each[0], "serving_default": each[0]}
    with np.load(tmp_path / "y.npz") as served:
        assert set(served) == set(expected)
        for name, value in expected.items():
            assert_allclose(served[name], value, atol=1e-5, rtol=0)

    dense = [keras.layers.Dense(units, "relu") for units in (300, 300, 8)]
    keras.Sequential([keras.Input((200,)), *dense]).export(tmp_path / "plain", verbose=False)
    assert size(tmp_path / "served") < 1.1 * size(tmp_path / "plain")


@pytest.mark.tensorflow_only
def test_saved_model_cli(model, tmp_path):
    model.export(tmp_path / "served")
    np.save(tmp_path / "x.npy", X)
    command = [Path(sys.executable).with_name("saved_model_cli"), "run", "--dir", "served"]
    command += ["--tag_set", "serve", "--signature_def", "task_1", "--outdir", "out"]
    command += ["--inputs", f"{model.get_config()['layers'][0]['config']['name']}=x.npy"]
    python(*command, cwd=tmp_path)
    assert_allclose(np.load(tmp_path / "out" / "output_0.npy"), answers(model, X, 1), atol=1e-5)


def test_export_does_not_replace_a_folder_of_other_files(model, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="folder of its own"):
        model.export(tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"


LOAD = """
import sys, numpy as np, keras
sys.modules["keras_conceptor"] = None
np.save("y.npy", keras.saving.load_model("stock.keras")(np.load("x.npy")))
"""


@pytest.mark.tensorflow_only
def test_a_stripped_model_loads_without_this_package(model, tmp_path):
    kc.strip(model, 0).save(tmp_path / "stock.keras")
    np.save(tmp_path / "x.npy", X)
    python("-c", LOAD, cwd=tmp_path)
    assert_allclose(np.load(tmp_path / "y.npy"), answers(model, X, 0), atol=1e-5)


@pytest.mark.tensorflow_only
def test_litert(model, tmp_path):
    from ai_edge_litert.interpreter import Interpreter

    kc.strip(model, 0).export(tmp_path / "model.tflite", format="litert")
    run = Interpreter(str(tmp_path / "model.tflite")).get_signature_runner()
    (found,) = run(**dict.fromkeys(run.get_input_details(), X)).values()
    assert_allclose(found, answers(model, X, 0), atol=1e-4)


@pytest.mark.tensorflow_only
def test_onnx(model, tmp_path):
    import onnxruntime

    kc.strip(model, 0).export(tmp_path / "0.onnx", format="onnx")
    model.select_task(1)
    model.export(tmp_path / "1.onnx", format="onnx")
    for task in (0, 1):
        session = onnxruntime.InferenceSession(tmp_path / f"{task}.onnx")
        (found,) = session.run(None, {session.get_inputs()[0].name: X})
        assert_allclose(found, answers(model, X, task), atol=1e-4)


@pytest.mark.jax_only
def test_export_with_a_layer_after_the_heads(tmp_path):
    tf = tensorflow()
    model = kc.ConceptorSequential(
        [keras.Input((200,)), kc.TaskHeads(4), keras.layers.Reshape((2, 2))]
    )
    model.consolidate(X, verbose=0)
    model.begin_task()
    model.export(tmp_path / "served")
    served = tf.saved_model.load(tmp_path / "served")
    assert_allclose(served.task_0(X), answers(model, X, 0), atol=1e-5)


@pytest.mark.jax_only
@pytest.mark.skipif(keras.backend.backend() != "jax", reason="Only JAX lowers for a platform.")
def test_a_jax_export_is_lowered_for_every_platform(model, tmp_path):
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    model.export(tmp_path / "served")
    saved = SavedModel.FromString((tmp_path / "served" / "saved_model.pb").read_bytes())
    functions = saved.meta_graphs[0].graph_def.library.function
    calls = [node for each in functions for node in each.node_def if node.op == "XlaCallModule"]
    assert {tuple(node.attr["platforms"].list.s) for node in calls} == {(b"CPU", b"CUDA", b"TPU")}
