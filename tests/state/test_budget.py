"""`total_mb` and `budget_mb`."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_conceptor as kc
from keras_conceptor.state import budget

pytestmark = pytest.mark.tensorflow_only

RNG = np.random.default_rng(0)
X = RNG.normal(size=(100, 8)) @ RNG.normal(size=(8, 64)) + 0.01 * RNG.normal(size=(100, 64))
# The least that the two moments of each layer take if they are whole.
WHOLE_MB = 4 * (3 * 64 * 65 + 2 * 3) / 2 / 2**20


def consolidated(**options):
    stack = [keras.Input((64,)), layers.Dense(64, "tanh", name="hidden"), layers.Dense(2)]
    model = kc.protect(keras.Sequential(stack), **options)
    model.consolidate(X, verbose=0)
    return model


@pytest.mark.short
@pytest.mark.parametrize("in_place", [False, True])
def test_the_total_is_kept_to_and_spent(in_place):
    total = WHOLE_MB / 3
    assert (
        0.8 * total < kc.summary(consolidated(total_mb=total, in_place=in_place)).size_mb <= total
    )


def test_an_explicit_budget_wins_over_the_total():
    rows = kc.summary(consolidated(total_mb=WHOLE_MB / 3, budget_mb=1))
    assert rows.size_mb >= WHOLE_MB and all("full" in row.detail for row in rows)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("option", ["total_mb", "budget_mb"])
def test_a_loaded_memory_never_shrinks(option, in_place, tmp_path):
    saved = consolidated(in_place=in_place)
    saved.save_weights(tmp_path / "model.weights.h5")
    model = kc.protect(kc.strip(saved), in_place=in_place, **{option: WHOLE_MB / 10})
    model.load_weights(tmp_path / "model.weights.h5")
    model.begin_task()
    model.consolidate(-X, verbose=0)
    assert all("full" in row.detail for row in kc.summary(model))


def test_the_default_grows_with_the_model():
    def weights(count):
        return [keras.KerasTensor((count, 2**18))]

    small, large = (budget.default_total_mb(weights(count)) for count in (1, 100))
    assert 1 < small < large == 100
