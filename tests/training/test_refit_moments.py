"""Training calls refit the last layer. Reading, saving or reviewing a model never does."""

import copy
from unittest import mock

import keras
import numpy as np
import pytest
from helpers import answers, assert_same, blobs, classifier, score, tensorflow, values
from keras.callbacks import LambdaCallback

import keras_conceptor as kc
from keras_conceptor.replay import refit

NEW, QUIET = blobs([3, 4], 160), {"batch_size": 20, "verbose": 0, "shuffle": False}


@pytest.fixture(scope="module")
def first():
    return classifier(rate=0.002)


@pytest.mark.jax_only
def test_every_route_saves_the_refitted_model_after_single_batches(first, tmp_path):
    model = kc.add_classes(first, 2)
    for start in range(0, 160, 16):
        model.train_on_batch(NEW[0][start : start + 16], NEW[1][start : start + 16])
    before = values(model)
    keras.saving.save_model(model, tmp_path / "model.keras")
    for saved in (keras.saving.load_model(tmp_path / "model.keras"), copy.deepcopy(model)):
        assert_same(values(saved), before)
    assert score(model, *NEW) > 85
    model.predict(NEW[0], verbose=0), kc.drift(model), kc.strip(model), kc.review(model, *NEW)
    model.consolidate(*NEW, verbose=0)
    assert_same(values(model), before)


@pytest.mark.jax_only
def test_checkpoints_within_an_epoch_and_interrupted_fits_are_refitted(first, tmp_path):
    def interrupt(batch, logs):
        if batch == 6:
            raise KeyboardInterrupt

    model, path = kc.add_classes(first, 2), tmp_path / "model.keras"
    watch = [keras.callbacks.ModelCheckpoint(path, save_freq=4)]
    with pytest.raises(KeyboardInterrupt):
        model.fit(*NEW, callbacks=[*watch, LambdaCallback(on_train_batch_begin=interrupt)], **QUIET)
    assert min(score(each, *NEW) for each in (model, keras.saving.load_model(path))) > 85


@pytest.mark.jax_only
def test_an_update_without_decay_ships_the_model_that_was_reviewed(first):
    model, reviewed = kc.add_classes(first, 2), []
    model.optimizer.learning_rate = 0.03
    kc.update(
        model, *NEW, decay=0, epochs=3, accept=lambda _: not reviewed.extend(values(model)), **QUIET
    )
    model.predict(NEW[0], verbose=0)
    assert_same(values(model), reviewed)


def test_callbacks_that_only_look_or_clear_the_session_change_nothing(first):
    def updated(**hooks):
        model = kc.add_classes(first, 2)
        hooks = {name: lambda *_, act=act, **__: act(model) for name, act in hooks.items()}
        model.fit(*NEW, epochs=2, callbacks=[LambdaCallback(**hooks)] if hooks else [], **QUIET)
        return answers(model, NEW[0])

    watched = updated(
        on_epoch_begin=lambda model: keras.backend.clear_session(free_memory=False),
        on_train_batch_begin=lambda model: (model.get_weights(), model(NEW[0])),
    )
    np.testing.assert_allclose(watched, updated(), atol=1e-3)


@pytest.mark.jax_only
@pytest.mark.parametrize("is_endless", [True, False])
def test_short_epochs_give_the_same_update_and_all_is_consolidated(first, is_endless):
    data = tensorflow().data.Dataset.from_tensor_slices(NEW).batch(20)
    data, found = data.repeat() if is_endless else data, []
    for steps in (8, 2):
        model = kc.add_classes(first, 2)
        kc.update(model, data, steps_per_epoch=steps, epochs=16 // steps, verbose=0)
        found.append(answers(model, NEW[0]))
        assert model.layers[1].sites[0].task_weight == pytest.approx(1 + 160 / 360)
    np.testing.assert_allclose(*found, atol=1e-3)


@pytest.mark.jax_only
def test_restoring_the_best_epoch_does_not_shorten_what_is_consolidated(first):
    model, data = (
        kc.add_classes(first, 2),
        tensorflow().data.Dataset.from_tensor_slices(NEW).batch(20),
    )
    best = keras.callbacks.EarlyStopping("loss", patience=8, restore_best_weights=True)
    kc.update(model, data.repeat(), steps_per_epoch=2, epochs=4, callbacks=[best], verbose=0)
    assert model.layers[1].sites[0].task_weight == pytest.approx(1 + 160 / 360)


@pytest.mark.jax_only
def test_a_batch_that_is_refused_leaves_no_trace_in_the_refit(first):
    def updated(spoils):
        model = kc.add_classes(first, 2)
        for start in range(0, 64, 16):
            x, y = (part[start : start + 16] for part in NEW)
            model.train_on_batch(x, y)
            if spoils and not start:
                with pytest.raises(ValueError, match="shape"):
                    model.train_on_batch(x[:, :-1], y)
        return answers(model, NEW[0])

    np.testing.assert_allclose(updated(True), updated(False), atol=1e-4)


class Logger(keras.callbacks.CSVLogger):
    """It might look at the model."""


@pytest.mark.jax_only
def test_an_epoch_ends_in_a_refit_only_if_a_callback_may_look_at_the_model(first, tmp_path):
    def refits(*callbacks):
        with mock.patch.object(refit, "solve", wraps=refit.solve) as solve:
            model.fit(*NEW, epochs=2, callbacks=list(callbacks), **QUIET)
        return solve.call_count

    model, stock, ignore = kc.add_classes(first, 2), keras.callbacks, mock.Mock()
    blind = (stock.CSVLogger(tmp_path / "log"), stock.TerminateOnNaN(), stock.EarlyStopping("loss"))
    assert refits(*blind, LambdaCallback(on_train_batch_end=ignore)) == 1
    assert refits(stock.EarlyStopping("loss", restore_best_weights=True, patience=5)) == 2
    assert refits(Logger(tmp_path / "log")) == refits(LambdaCallback(on_epoch_end=ignore)) == 2
