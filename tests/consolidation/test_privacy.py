"""One consolidated file gives no row back, by the attacks of `benchmarks/studies/privacy.py`."""

import importlib

import keras
import numpy as np
import pytest
from helpers import ROOT, fit

import keras_conceptor as kc
from keras_conceptor.consolidation import privacy
from keras_conceptor.consolidation.privacy import RowCap
from keras_conceptor.observation.batches import Batch
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay.memory import memory_of

pytestmark = pytest.mark.tensorflow_only


@pytest.fixture(scope="module")
def audit():
    return importlib.import_module("benchmarks.studies.privacy")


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


@pytest.mark.parametrize("order", ["first", "last", "shuffled"])
def test_a_row_that_comes_many_times_does_not_stand_out(order):
    x, y = rows_of("table", 300, 0)
    rows = np.r_[np.zeros(1000, int), 1:300]
    rows = np.random.default_rng(0).permutation(rows) if order == "shuffled" else rows
    rows = rows[::-1] if order == "last" else rows
    model = kc.protect(keras.Sequential([keras.Input((24,)), keras.layers.Dense(3)]))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.consolidate(x[rows], y[rows], batch_size=64, verbose=0)

    memory = memory_of(Protection.of(model))
    components = [*memory.components, *memory.features[0].components]
    directions = [line for each in components for line in (each.mean, *each.factor[:1])]
    for name in ("inputs", "probes"):
        moment = model.layers[1].sites[0].moment(name).dense()
        directions += [np.linalg.eigh(moment[:24, :24])[1][:, -1], moment[-1, :24]]
    cosines = np.abs(directions @ x[0]) / np.linalg.norm(directions, axis=1) / np.linalg.norm(x[0])
    assert cosines.max() < 0.8
    # The copies still count towards their class.
    labels, shares = [each.label for each in memory.components], np.bincount(y[rows]) / len(rows)
    np.testing.assert_allclose(np.bincount(labels, memory.masses), shares, rtol=1e-3)
    np.testing.assert_allclose(memory.counts[0], shares, rtol=1e-3)


def test_many_rows_that_are_oversampled_keep_their_weight():
    x, y = rows_of("table", 60, 0)
    rows = np.r_[0:60, np.tile(np.arange(20), 4)]
    cap = RowCap(Batch(x))
    assert cap.shares(Batch(x[rows], y[rows])).tolist() == [1] * len(rows)


def test_a_heavy_first_row_is_capped_in_batches_of_one():
    x, weights = rows_of("table", 20, 0)[0], np.float32([1000] + [1] * 19)
    cap = RowCap(batch := Batch(x, None, weights))
    counted = [cap.shares(batch[i : i + 1])[0] * weights[i] for i in range(20)]
    np.testing.assert_allclose(counted, 1)


def test_copies_of_little_weight_are_capped_by_their_number():
    x = rows_of("table", 50, 0)[0][np.r_[1:50, [0] * 100]]
    batch = Batch(x, None, np.float32([1] * 49 + [0.001] * 100))
    assert np.count_nonzero(RowCap(batch).shares(batch)) == 50


def test_the_cap_remembers_a_bounded_number_of_rows(monkeypatch):
    monkeypatch.setattr(privacy._Cap, "MOST", 30)
    x = rows_of("table", 100, 0)[0]
    cap = RowCap(Batch(x))
    assert all(cap.shares(Batch(rows)).all() for rows in np.split(x, 10))
    assert not cap.shares(Batch(x[:1])).any() and len(cap._times._asked) <= 40
