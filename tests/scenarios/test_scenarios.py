import json

import keras
import numpy as np
import pytest
from helpers import assert_same, mlp, toy
from numpy.testing import assert_allclose, assert_array_equal

from keras_conceptor import scenarios
from keras_conceptor.scenarios import Dataset, Results

pytestmark = pytest.mark.jax_only
IMAGES = np.random.default_rng(0).random((8, 5, 5), "float32")
DATA = Dataset(IMAGES, np.arange(8) % 4, IMAGES[:4], np.arange(4))


def test_split_by_class():
    _, second = scenarios.split_by_class(DATA, 2)
    assert_array_equal(second.train[0], IMAGES[[2, 3, 6, 7]])
    assert second.train[1].tolist() == [0, 1, 0, 1]
    assert scenarios.split_by_class(DATA, [[3, 0]])[0].test[1].tolist() == [1, 0]
    assert scenarios.split_by_class(DATA, [[3, 0]], relabel=False)[0].test[1].tolist() == [0, 3]
    with pytest.raises(ValueError, match="3 equal groups"):
        scenarios.split_by_class(DATA, 3)


def test_permuted_rotated_and_one_vs_all():
    first, second = scenarios.permuted(DATA, 2)
    assert_array_equal(first.train[0], IMAGES)
    assert_array_equal(second.train[0][:4], second.test[0])
    assert_array_equal(np.sort(second.train[0].reshape(8, -1)), np.sort(IMAGES.reshape(8, -1)))
    assert not np.array_equal(second.train[0], IMAGES)
    assert_allclose(
        scenarios.rotated(DATA, [90])[0].train[0], np.rot90(IMAGES, axes=(1, 2)), atol=1e-6
    )
    assert scenarios.one_vs_all(DATA)[2].test[1].ravel().tolist() == [0, 0, 1, 0]


def test_metrics_by_hand(tmp_path):
    rows = [[90, 20, None], [94, 80, 40], [70, 76, 100]]
    results = Results(["a", "b", "c"], rows, initial=[10, 12, 8])
    assert results.averages == [90, 87, 82]
    assert results.forgetting == (24 + 4) / 2
    assert results.backward_transfer == (-20 - 4) / 2
    assert results.forward_transfer == (8 + 32) / 2
    results.save(tmp_path / "results.json")
    assert json.loads((tmp_path / "results.json").read_text())["accuracy"] == 82
    assert Results.load(tmp_path / "results.json") == results
    figure = scenarios.plot({"method": results})
    assert figure.axes[1].lines[0].get_ydata().tolist() == [90, 94, 70]


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.slow
def test_a_run_goes_on_from_its_last_task(tmp_path, shared):
    tasks, seen = scenarios.permuted(Dataset(*toy(n=128), *toy(n=128)), 3), []

    def run(folder, crash_after=None):
        def after_task(model, index):
            seen.append(index)
            if index == crash_after:
                raise KeyboardInterrupt

        keras.utils.set_random_seed(0)
        model = mlp(shared=shared)
        options = {"checkpoint": tmp_path / folder, "seed": 1, "after_task": after_task}
        return scenarios.run(model, tasks, epochs=8, verbose=0, **options), model.get_weights()

    whole, weights = run("whole")
    with pytest.raises(KeyboardInterrupt):
        run("broken", crash_after=1)
    resumed, resumed_weights = run("broken")
    assert seen == [0, 1, 2, 0, 1, 1, 2]
    assert resumed.rows == whole.rows and whole.rows[0][0] > 60
    assert_same(resumed_weights, weights)
    assert (whole.forward_transfer is not None) == shared
