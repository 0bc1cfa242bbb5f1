import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# The two backends' runs share the machine, and the matrices here are small.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Compiling takes these tests far longer than running does.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")

import keras
import pytest

import keras_conceptor as kc


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


@pytest.fixture(scope="session")
def digits():
    """Real digits at a quarter of the pixels."""
    data = kc.scenarios.load("sample")
    train, test = (
        x.reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4)) for x in (data.x_train, data.x_test)
    )
    return kc.scenarios.Dataset(train[:4000], data.y_train[:4000], test, data.y_test)
