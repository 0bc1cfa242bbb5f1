import atexit
import gc
import os
import runpy
import shutil
import tempfile
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# The two backends' runs share the machine, and the matrices here are small.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Compiling takes these tests far longer than running does.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
# A GPU multiplies in 10 bits by default, and these tests compare with NumPy to five digits.
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
# Many tests compile the same small step.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="jax_cache_")
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    atexit.register(shutil.rmtree, os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)

import keras
import pytest
import two_tasks

import keras_conceptor as kc

two_tasks.quick_compiling()
two_tasks.quick_tracing()


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Or each collection, such as the one in `update`, would walk all that earlier tests traced."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def eager_if_marked(request):
    """For a few steps, tracing costs TensorFlow far more than it saves."""
    if keras.backend.backend() != "tensorflow" or not request.node.get_closest_marker("eager"):
        yield
        return
    import tensorflow as tf

    tf.config.run_functions_eagerly(True)
    yield
    tf.config.run_functions_eagerly(False)


@pytest.fixture
def script(monkeypatch):
    """Runs an example in this process, as its command line would."""

    def run(name, *options):
        monkeypatch.setattr("sys.argv", [name, *options])
        runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"), {}, "__main__")

    return run


@pytest.fixture(scope="session")
def digits():
    """Real digits at a quarter of the pixels."""
    data = kc.scenarios.load("sample")
    train, test = (
        x.reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4)) for x in (data.x_train, data.x_test)
    )
    return kc.scenarios.Dataset(train[:4000], data.y_train[:4000], test, data.y_test)
