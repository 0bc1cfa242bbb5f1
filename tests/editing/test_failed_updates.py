"""An `update` that is not kept leaves nothing behind, in the model or on disk."""

import os

import keras
import numpy as np
import pytest
from helpers import answers, assert_same, blobs, classifier, values

import keras_conceptor as kc
from keras_conceptor.protection import optimizers

pytestmark = pytest.mark.eager
NEW, QUIET = blobs([3, 4], 160), {"batch_size": 80, "verbose": 0}


@pytest.fixture(scope="module")
def first():
    return classifier()


@pytest.mark.parametrize("opened", [False, pytest.param(True, marks=pytest.mark.jax_only)])
def test_a_diverging_update_takes_its_new_classes_with_it(first, opened):
    model = kc.add_classes(first, 2)
    model.compile(keras.optimizers.SGD(1e30), model.loss)
    if opened:
        model.begin_task()
    with pytest.raises(FloatingPointError):
        kc.update(model, *NEW, epochs=4, **QUIET)
    assert model.open_task is None
    assert_same(values(model), values(first))


@pytest.mark.tensorflow_only
def test_an_interrupted_rollback_can_be_repeated(first, monkeypatch):
    model = kc.add_classes(first, 2)
    model.fit(*NEW, **QUIET)

    def interrupt(*_):
        raise KeyboardInterrupt

    for owner, name in ((keras.Variable, "assign"), (optimizers, "note_task_end")):
        real = getattr(owner, name)

        def once(*_, owner=owner, name=name, real=real):
            monkeypatch.setattr(owner, name, real)
            interrupt()

        monkeypatch.setattr(owner, name, once)
        with pytest.raises(KeyboardInterrupt):
            kc.rollback(model)
    kc.rollback(model)
    assert_same(values(model), values(first))


@pytest.mark.jax_only
def test_checkpoints_of_a_rejected_update_are_taken_back(first, tmp_path):
    model, path = kc.add_classes(first, 2), tmp_path / "model.keras"
    first.save(path)
    before = path.read_bytes()
    best = keras.callbacks.ModelCheckpoint(path, "loss", save_best_only=True)
    numbered = keras.callbacks.ModelCheckpoint(
        tmp_path / "{epoch}.weights.h5", save_weights_only=True
    )
    options = {"epochs": 3, "callbacks": [best, numbered], **QUIET}
    with pytest.raises(kc.UpdateRejected):
        kc.update(model, *NEW, accept=lambda review: False, **options)
    assert os.listdir(tmp_path) == ["model.keras"] and path.read_bytes() == before
    assert best.best is None

    model = kc.add_classes(model, 2)
    kc.update(model, *NEW, **{**options, "callbacks": [keras.callbacks.ModelCheckpoint(path)]})
    assert_same([answers(keras.saving.load_model(path), NEW[0])], [answers(model, NEW[0])])


@pytest.mark.jax_only
@pytest.mark.skipif(not hasattr(keras.callbacks, "OrbaxCheckpoint"), reason="Keras is too old")
def test_so_are_those_of_orbax(first, tmp_path):
    pytest.importorskip("orbax.checkpoint")
    (tmp_path / "notes.txt").write_text("mine")
    keep = keras.callbacks.OrbaxCheckpoint(str(tmp_path), save_on_background=False)
    with pytest.raises(kc.UpdateRejected):
        kc.update(kc.add_classes(first, 2), *NEW, accept=lambda _: False, callbacks=[keep], **QUIET)
    assert os.listdir(tmp_path) == ["notes.txt"]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (None, "needs labels"),
        (np.where(np.arange(160) == 90, np.nan, NEW[1]), "NaN.*missing"),
        (np.where(np.arange(160) == 90, 3.5, NEW[1]), "whole number.*3.5"),
    ],
)
def test_labels_that_are_no_classes_are_refused_and_change_nothing(first, labels, message):
    model = kc.add_classes(first, 2)
    before = values(model)
    batch = (NEW[0],) if labels is None else (NEW[0], labels)
    calls = [lambda: kc.update(model, *batch, **QUIET)]
    if labels is not None:  # Keras's own `fit` says that there are none.
        calls.append(lambda: model.fit((batch for _ in range(2)), verbose=0))
    for call in calls:
        with pytest.raises(ValueError, match=message):
            call()
        assert model.open_task is None
        assert_same(values(model), before)


@pytest.mark.jax_only
def test_the_trials_of_a_decay_leave_the_learning_rate_as_it_was(first):
    model, rates = kc.add_classes(first, 2), []
    halve = keras.callbacks.LearningRateScheduler(lambda _, rate: rates.append(rate) or rate / 2)
    kc.update(model, *NEW, decay="auto", epochs=2, callbacks=[halve], **QUIET)
    assert rates == pytest.approx([0.03, 0.015] * 4)
    assert float(model.optimizer.learning_rate.numpy()) == pytest.approx(0.03)
