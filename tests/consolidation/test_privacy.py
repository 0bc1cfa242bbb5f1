"""One consolidated file gives no row back, by the attacks of `benchmarks/privacy.py`."""

import importlib

import keras
import numpy as np
import pytest
from helpers import ROOT, fit

import keras_conceptor as kc
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay.memory import memory_of

pytestmark = pytest.mark.jax_only


@pytest.fixture(scope="module")
def audit():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "benchmarks")
        return importlib.import_module("privacy")


def rows_of(kind, count, seed):
    rng, y = np.random.default_rng(seed), np.arange(count) % 3
    if kind == "texts":
        return rng.integers(1, 40, (count, 20), "int32") + np.int32(40 * y[:, None]), y
    return (np.eye(3, 24)[y] + rng.normal(size=(count, 24))).astype("float32"), y


@pytest.mark.filterwarnings("ignore::keras_conceptor.DriftWarning")
@pytest.mark.parametrize("kind", ["table", "texts"])
def test_no_row_is_read_back_after_tasks_of_any_size(audit, kind):
    model = audit.net(rows_of(kind, 3, 0)[0], 4)
    for seed, count in enumerate([1, 192, 1, 20]):
        x, y = rows_of(kind, count, seed)
        y[0] = 3  # A class of one row.
        x[0, : 3 if kind == "texts" else count > 1] = (
            audit.PLANTED_WORDS if kind == "texts" else audit.PLANTED_VALUE
        )
        x = x if kind == "table" or seed in (0, 3) else np.where(x > 200, 1, x)
        fit(model, x, y, 2, 64)
        model.consolidate(x, y, verbose=0)
        assert audit.read_back(audit.arrays_in(model), kc.strip(model).get_weights(), x) == set()
        assert not any(np.array(each).any() for each in model.optimizer.variables[2:])


def test_the_audit_finds_a_row_that_an_exact_method_keeps(audit):
    x, y = rows_of("table", 1, 0)
    stock = keras.Sequential([keras.Input((24,)), keras.layers.Dense(3)])
    model = kc.protect(stock, kc.ConceptorAidedBackprop())
    model.consolidate(x, y, verbose=0)
    assert audit.read_back(audit.arrays_in(model), stock.get_weights(), x)
    assert "exact sums" in str(kc.summary(model))


def test_a_file_of_format_2_loses_its_exact_bounds_at_its_next_consolidate():
    model = keras.saving.load_model(ROOT / "tests/golden/v2/kept.keras")
    x = np.load(ROOT / "tests/golden/v2/expected.npz")["x"]

    def has_a_value():
        return np.isin(memory_of(Protection.of(model)).bounds, x).any()

    assert has_a_value()
    model.consolidate(x / 4, verbose=0)
    assert not has_a_value() and kc.summary(model).examples == 8


def test_a_heavily_weighted_row_does_not_stand_out():
    (x, y), weights = rows_of("table", 300, 0), np.ones(300)
    weights[200] = 1000
    model = kc.protect(keras.Sequential([keras.Input((24,)), keras.layers.Dense(3)]))
    model.consolidate(x, y, sample_weight=weights, batch_size=64, verbose=0)
    moment = model.layers[1].sites[0].moment("probes").dense()
    for direction in (np.linalg.eigh(moment[:24, :24])[1][:, -1], moment[-1, :24]):
        assert abs(direction @ x[200]) < 0.6 * np.linalg.norm(direction) * np.linalg.norm(x[200])
