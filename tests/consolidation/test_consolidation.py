"""`consolidate`: any data, and all or nothing."""

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import (
    METHODS,
    answers,
    assert_same,
    fit,
    learn,
    mlp,
    snapshot,
    tensorflow,
    toy,
)
from numpy.testing import assert_allclose

import keras_conceptor as kc
from keras_conceptor.state.matrix_site import MatrixSite

X = np.random.default_rng(0).integers(0, 5, (50, 6)).astype("float32")
Y = toy(n=50)[1]
pytestmark = pytest.mark.eager


class Batches(keras.utils.PyDataset):
    def __init__(self, count):
        super().__init__()
        self.count = count

    @property
    def num_batches(self):
        return self.count

    def __getitem__(self, index):
        rows = slice(index % 4 * 16, index % 4 * 16 + 16)
        return X[rows], Y[rows]


def dataset(*parts):
    tf = tensorflow()
    return tf.data.Dataset.from_tensor_slices(parts if len(parts) > 1 else parts[0]).batch(16)


def test_every_form_of_the_data_gives_the_same_memory():
    weights = np.r_[np.ones(50), np.zeros(50)]
    forms = {
        "uint8": (X.astype("uint8"), {}),
        "float64": (X.astype("float64"), {}),
        "lists": (X.tolist(), {}),
        "list of one input": ([X], {}),
        "frame": (pd.DataFrame(X).astype({0: "int64", 1: "Float64"}), {}),
        "dict": ({"features": X}, {}),
        "tensor": (keras.ops.convert_to_tensor(X), {}),
        "tf.data": (dataset(X), {}),
        "one-hot labels": (dataset(X, np.eye(3)[Y]), {}),
        "weights": (dataset(np.vstack([X, X + 9]), np.r_[Y, Y], weights), {}),
        "endless tf.data": (dataset(X, Y).repeat(), {"steps": 4}),
        "PyDataset": (Batches(4), {}),
        "endless PyDataset": (Batches(None), {"steps": 4}),
        "generator": ((X[i : i + 7] for i in range(0, 50, 7)), {}),
    }
    model = mlp()
    start = model.get_weights()
    model.consolidate(X, verbose=0)
    expected = model.layers[1].get_state()
    for name, (x, options) in forms.items():
        model.set_weights(start)
        model.consolidate(x, verbose=0, **options)
        for key, value in model.layers[1].get_state().items():
            assert_allclose(value, expected[key], rtol=1e-5, err_msg=f"{name}: {key}")


@pytest.mark.tensorflow_only
def test_the_batch_size_does_not_matter_and_progress_is_shown(capsys):
    conceptors = []
    for batch_size in (7, 64):
        keras.utils.set_random_seed(0)
        model = mlp()
        model.consolidate(X, batch_size=batch_size)
        conceptors.append(model.layers[1].conceptor.matrix)
        assert "50/50" in capsys.readouterr().out
    assert_allclose(*conceptors, atol=1e-3)


def failing(error):
    yield X
    raise error


def spoiled(value):
    x = X.copy()
    x[-1, -1] = value
    return x


@pytest.mark.tensorflow_only
def test_a_failure_leaves_the_model_as_it_was(monkeypatch):
    model = mlp(widths=(8, 8), extra=[keras.layers.BatchNormalization()])
    fit(model, X, Y)
    before = snapshot(model)
    for x, error, message in [
        (spoiled(np.nan), ValueError, "NaN"),
        (dataset(spoiled(np.inf)), ValueError, "infinity"),
        (spoiled(1e30), ValueError, "hidden_0.*overflow"),
        (X[:0], ValueError, "no examples"),
        ([], ValueError, "no examples"),
        (iter([]), ValueError, "no examples"),
        (X[:, :5], ValueError, r"\(None, 6\).*\(16, 5\)"),
        (dataset(X).unbatch(), ValueError, "batches of shape"),
        (dataset(X).repeat(), ValueError, "steps"),
        (Batches(None), ValueError, "steps"),
        (failing(OSError("disk")), OSError, "disk"),
        (failing(KeyboardInterrupt()), KeyboardInterrupt, None),
    ]:
        with pytest.raises(error, match=message):
            model.consolidate(x, verbose=0, batch_size=16)
        assert_same(snapshot(model), before)

    absorb, calls = MatrixSite.absorb, []

    def interrupted(site, *arguments):
        absorb(site, *arguments)
        calls.append(site)
        if len(calls) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(MatrixSite, "absorb", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.consolidate(X, verbose=0)
    assert_same(snapshot(model), before)
    model.consolidate(X, verbose=0)
    assert model.num_tasks == 1


@pytest.mark.tensorflow_only
def test_diverged_weights_are_refused():
    model = mlp()
    model.layers[2].bias.assign(np.full(3, np.nan, "float32"))
    with pytest.raises(ValueError, match="'heads'.*diverged"):
        model.consolidate(X)
    assert model.open_task == 0


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.tensorflow_only
def test_one_sample_constant_features_and_a_dead_layer(method):
    model = mlp(method(), widths=(8, 8))
    model.layers[0].bias.assign(np.full(8, -99, "float32"))
    model.consolidate(np.ones((1, 6)), verbose=0)
    logs = learn(model, X, Y)
    assert np.isfinite(logs["penalty"]).all() and np.isfinite(answers(model, X)).all()
    assert all(0 <= layer.quota <= 1 for layer in kc.capacity(model).values())


@pytest.mark.tensorflow_only
def test_an_update_counts_by_its_rows_unless_its_head_is_new():
    def counted(shared, reopened=None):
        model = mlp(kc.ConceptorRegularizer(), shared=shared)
        model.consolidate(X, verbose=0)
        model.begin_task(reopened)
        model.consolidate(X[:10] + 1, verbose=0)
        return model.layers[1].input_conceptor.matrix

    def expected(share):
        old, new = (np.c_[x, np.ones(len(x))] for x in (X, X[:10] + 1))
        total = old.T @ old / 50 + share * new.T @ new / 10
        return kc.Conceptor.from_correlation(total, 4.0).matrix

    assert_allclose(counted(shared=True), expected(0.2), atol=1e-4)
    assert_allclose(counted(shared=False, reopened=0), expected(0.2), atol=1e-4)
    assert_allclose(counted(shared=False), expected(1), atol=1e-4)
