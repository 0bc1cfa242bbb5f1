"""After an error, NaN or Ctrl-C the model works, and holds what `consolidate` left."""

import keras
import numpy as np
import pytest
from helpers import BACKEND, answers, assert_same, fit, learn, mlp, rival, score, values
from keras import callbacks
from numpy.testing import assert_allclose

import keras_conceptor as kc
from keras_conceptor.backend.interception import intercept

OLD, NEW = rival(0), rival(1)
WITH_NAN = (np.where(np.arange(256)[:, None] == 70, np.nan, NEW[0]).astype("float32"), NEW[1])


def build():
    return mlp(widths=(16,), dim=24, optimizer=keras.optimizers.AdamW(0.01))


@pytest.fixture(scope="module")
def trained():
    keras.utils.set_random_seed(0)
    model = build()
    learn(model, *OLD, epochs=8)
    assert score(model, *OLD) > 90
    return model, model.get_weights()


@pytest.fixture
def model(trained):
    """One model for all, so that it is compiled once."""
    model, weights = trained
    model.set_weights(weights)
    model.begin_task()
    return model


def assert_goes_on(model):
    assert score(model, *OLD, task=0) > 88
    logs = fit(model, *NEW, epochs=2)
    assert logs["loss"][1] < logs["loss"][0]
    assert model.num_tasks == 1 and score(model, *OLD, task=0) > 88


@pytest.mark.short
@pytest.mark.parametrize("in_batches", [False, True])
def test_a_label_out_of_range(model, in_batches):
    x, y = NEW[0], np.where(np.arange(256) == 70, 3, NEW[1])
    batches = ((x[i : i + 32], y[i : i + 32]) for i in range(0, 256, 32))
    with pytest.raises(ValueError, match=r"4 classes.*begin_task\(units=4\)"):
        model.fit(batches, verbose=0) if in_batches else fit(model, x, y)
    assert_goes_on(model)


def test_inputs_of_the_wrong_shape(model):
    before = values(model)
    for call in (model.fit, model.evaluate):
        with pytest.raises(Exception, match="(?i)shape|dimension|size"):
            call(NEW[0][:, :4], NEW[1], verbose=0)
    assert_same(values(model), before)


@pytest.mark.skipif(BACKEND == "jax", reason="A JAX step changes no weight in place")
@pytest.mark.eager
@pytest.mark.parametrize("assignments", [1, 2])
def test_ctrl_c_while_the_frozen_part_is_off(trained, assignments):
    model = build()
    model.set_weights(trained[1])
    model.begin_task()
    bias, before, calls = model.layers[0].bias, values(model), []
    assign = bias.assign

    def interrupted(value):
        calls.append(value)
        if len(calls) == assignments:
            raise KeyboardInterrupt
        return assign(value)

    with intercept(bias, "assign", interrupted), pytest.raises(KeyboardInterrupt):
        fit(model, *NEW)
    assert_same(values(model), before)


@pytest.mark.short
@pytest.mark.parametrize(("when", "error"), [("epoch", FloatingPointError), (1, ValueError)])
def test_nan_does_not_cost_the_only_save(model, when, error, tmp_path):
    model.save(path := tmp_path / "model.keras")
    with pytest.raises(error, match="NaN"):
        fit(model, *WITH_NAN, callbacks=[callbacks.ModelCheckpoint(path, save_freq=when)])
    assert score(keras.saving.load_model(path), *OLD, task=0) > 88
    assert_goes_on(model)


def test_nan_does_not_reach_a_state_tree(model):
    trees = []
    keep = callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **logs: trees.append(keep.model.get_state_tree("numpy_array"))
    )
    with pytest.raises(ValueError, match="NaN"):
        fit(model, *WITH_NAN, callbacks=[keep])
    assert len(trees) == 2 and all(np.isfinite(x).all() for x in keras.tree.flatten(trees))


def test_terminate_on_nan_returns_sound_weights(model):
    # Under oneDNN a ReLU turns NaN into 0, so a NaN input would never reach the loss.
    before, weights = values(model), 1 + 0 * WITH_NAN[0][:, 0]
    with pytest.warns(UserWarning, match="NaN.*back as they were"):
        watch = [callbacks.TerminateOnNaN()]
        logs = fit(model, *NEW, epochs=3, callbacks=watch, sample_weight=weights)
    assert len(logs["loss"]) == 1
    assert_same(values(model), before)
    assert_goes_on(model)


def test_nan_in_train_on_batch(model):
    model.train_on_batch(NEW[0][:32], NEW[1][:32])
    before = values(model)
    with pytest.raises(FloatingPointError, match="NaN"):
        model.train_on_batch(WITH_NAN[0][64:96], NEW[1][64:96])
    assert_same(values(model), before)
    assert_goes_on(model)


@pytest.mark.skipif(BACKEND != "jax", reason="Only JAX gives its arrays away")
@pytest.mark.parametrize(
    ("kind", "steps", "call"),
    [
        ("train", 1, lambda model: fit(model, *NEW)),
        ("train", 11, lambda model: fit(model, *NEW, epochs=2)),
        ("test", 2, lambda model: fit(model, *NEW, validation_data=NEW)),
        ("train", 1, lambda model: model.train_on_batch(NEW[0][:32], NEW[1][:32])),
        ("test", 2, lambda model: model.evaluate(*NEW, verbose=0)),
        ("predict", 2, lambda model: model.predict(NEW[0], verbose=0)),
        ("predict", 1, lambda model: model.predict_on_batch(NEW[0][:32])),
    ],
)
def test_ctrl_c_after_the_arrays_were_donated(model, kind, steps, call):
    call(model)
    function, calls = getattr(model, f"{kind}_function"), []

    def interrupted(state, data):
        calls.append(result := function(state, data))
        if len(calls) == steps:
            raise KeyboardInterrupt
        return result

    with (
        intercept(model, f"{kind}_function", interrupted),
        pytest.raises(KeyboardInterrupt),
    ):
        call(model)
    assert_goes_on(model)
    kc.select_task(model, 1)
    assert_allclose(model.predict(NEW[0], verbose=0), answers(model, NEW[0]), atol=1e-5)
