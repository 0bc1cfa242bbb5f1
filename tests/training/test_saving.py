"""Saving, loading and resuming."""

import json
import zipfile

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    METHODS,
    ROOT,
    Crash,
    answers,
    assert_same,
    block,
    fit,
    learn,
    logits_loss,
    mlp,
    python,
    shared_out,
    snapshot,
    toy,
    values,
)
from keras import callbacks, layers
from numpy.testing import assert_array_equal

import keras_conceptor as kc
from keras_conceptor.state import records

X, Y = toy()


def noisy(method=None, seed=0):
    keras.utils.set_random_seed(seed)
    return mlp(method, extra=[layers.BatchNormalization(), layers.Dropout(0.3, seed=seed)])


def go_on(model):
    learn(model, *toy(1))
    learn(model, *toy(2))
    return snapshot(model)


@pytest.mark.parametrize(
    ("method", "mid_task"),
    shared_out([(METHODS[0], True), (METHODS[1], False), (METHODS[2], True)]),
)
@pytest.mark.eager
def test_training_goes_on_bit_for_bit(method, mid_task, tmp_path):
    model = noisy(method())
    model.begin_task("first", units=4)
    learn(model, X, Y)
    if mid_task:
        fit(model, *toy(1), callbacks=[callbacks.LearningRateScheduler(lambda _, rate: rate / 2)])
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    expected = go_on(model)

    loaded = keras.saving.load_model(tmp_path / "model.keras", safe_mode=True)
    assert type(loaded) is kc.ConceptorSequential and loaded.task_names[0] == "first"
    assert_same(go_on(loaded), expected)
    rebuilt = noisy(method(), seed=1)
    rebuilt.load_weights(tmp_path / "model.weights.h5")
    assert_same(go_on(rebuilt), expected)


@pytest.mark.jax_only
def test_a_protected_model_saves_clones_and_stays_protected(tmp_path):
    inputs = keras.Input((2, 3))
    x = layers.MultiHeadAttention(1, 2)(inputs, inputs)
    head = keras.Sequential([layers.Flatten(), layers.Dense(3)])
    model = kc.protect(keras.Model(inputs, head(layers.LayerNormalization()(x))))
    model.compile("adam", logits_loss())
    x = X.reshape(-1, 2, 3)
    model.consolidate(x, verbose=0)
    model.save(tmp_path / "model.keras")
    clone = keras.models.clone_model(model, recursive=True)
    clone.set_weights(model.get_weights())
    expected = fit(model, x, Y)
    assert expected["penalty"][0] > 0
    for copy in (keras.saving.load_model(tmp_path / "model.keras"), clone):
        assert fit(copy, x, Y) == expected


@pytest.mark.tensorflow_only
@pytest.mark.eager
def test_a_clone_takes_all_heads():
    model = mlp()
    learn(model, X, Y)
    model.begin_task("wide", units=5)
    learn(model, X, Y)
    model.select_task(0)
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    for task in (None, "wide", 0):
        assert_array_equal(answers(clone, X, task), answers(model, X, task))


@pytest.mark.tensorflow_only
@pytest.mark.eager
@pytest.mark.filterwarnings("ignore:Skipping variable loading")  # Other weights trained then.
@pytest.mark.slow
def test_backup_and_restore(tmp_path):
    def backup():
        return callbacks.BackupAndRestore(tmp_path / "backup")

    model = noisy()
    learn(model, X, Y)
    model.save(tmp_path / "model.keras")
    for task in (1, 2):
        learn(model, *toy(task), epochs=3)

    resumed = keras.saving.load_model(tmp_path / "model.keras")
    with pytest.raises(KeyboardInterrupt):
        fit(resumed, *toy(1), epochs=3, callbacks=[backup(), Crash()])
    with pytest.raises(ValueError, match="checkpoint is from task 1"):
        fit(noisy(), X, Y, callbacks=[backup()])
    resumed = keras.saving.load_model(tmp_path / "model.keras")
    epochs = [
        len(learn(resumed, *toy(task), epochs=3, callbacks=[backup()])["loss"]) for task in (1, 2)
    ]
    assert epochs == [1, 3]
    assert_same(snapshot(resumed), snapshot(model))


@pytest.mark.jax_only
def test_early_stopping_and_checkpoints_restore_the_best_epoch(tmp_path):
    model = noisy()
    learn(model, X, Y)
    head = model.layers[-1].head(0)
    stop = callbacks.EarlyStopping(patience=2, restore_best_weights=True)
    best = callbacks.ModelCheckpoint(tmp_path / "best.keras", save_best_only=True)
    wrong = (X, (Y + 1) % 3)
    logs = fit(model, X, Y, epochs=40, validation_data=wrong, callbacks=[stop, best])
    assert len(logs["loss"]) < 40
    for each in (model, keras.saving.load_model(tmp_path / "best.keras")):
        assert each.evaluate(*wrong, verbose=0) == pytest.approx(min(logs["val_loss"]))
        assert (each.num_tasks, each.open_task) == (1, 1)
        assert_array_equal(each.layers[-1].head(0), head)


@pytest.mark.tensorflow_only
@pytest.mark.eager
def test_a_newer_format_is_refused(tmp_path, monkeypatch):
    model = mlp()
    with monkeypatch.context() as patch:
        patch.setattr(records, "FORMAT_VERSION", records.FORMAT_VERSION + 1)
        model.save(tmp_path / "new.keras")
        model.save_weights(tmp_path / "new.weights.h5")
    with pytest.raises(ValueError, match="format version 5.*Upgrade"):
        keras.saving.load_model(tmp_path / "new.keras")
    with pytest.raises(ValueError, match="format version 5.*Upgrade"):
        model.load_weights(tmp_path / "new.weights.h5")


@pytest.mark.tensorflow_only
@pytest.mark.eager
def test_weights_that_do_not_fit_change_nothing(tmp_path):
    other = mlp(widths=(8, 4))
    learn(other, X, Y)
    other.save_weights(tmp_path / "other.weights.h5")
    model = mlp(widths=(8, 5))
    fit(model, X, Y)
    before = snapshot(model)
    with pytest.raises(ValueError):
        model.load_weights(tmp_path / "other.weights.h5")
    assert_same(snapshot(model), before)


@pytest.mark.parametrize(("name", "write"), [("m.keras", "save"), ("m.weights.h5", "save_weights")])
@pytest.mark.tensorflow_only
@pytest.mark.eager
def test_a_failed_save_leaves_the_old_file(name, write, tmp_path, monkeypatch):
    model = mlp()
    getattr(model, write)(tmp_path / name)
    before = (tmp_path / name).read_bytes()

    def full_disk(self, store):
        raise OSError("No space left")

    monkeypatch.setattr(kc.TaskHeads, "save_own_variables", full_disk)
    with pytest.raises(OSError, match="No space"):
        getattr(model, write)(tmp_path / name)
    assert (tmp_path / name).read_bytes() == before
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.tensorflow_only
@pytest.mark.eager
def test_a_file_holds_no_code_and_no_probes(tmp_path):
    model = kc.ConceptorSequential([keras.Input((6,)), *block(8, kc.TwoSidedRegularizer())])
    model.consolidate(X, verbose=0)
    model.save(tmp_path / "model.keras")
    with zipfile.ZipFile(tmp_path / "model.keras") as archive:
        assert set(archive.namelist()) == {"metadata.json", "config.json", "model.weights.h5"}
        assert "__lambda__" not in json.dumps(json.loads(archive.read("config.json")))
        cache = sum(np.array(w).nbytes for w in model.layers[1].sites[0].cache.values())
        assert archive.getinfo("model.weights.h5").file_size < cache
    with pytest.raises(ValueError, match=r"\.keras"):
        model.save(tmp_path / "model.h5")


@pytest.mark.jax_only
def test_loading_weights_brings_back_the_selected_head(tmp_path):
    model = mlp()
    learn(model, X, Y)
    model.begin_task(units=5)
    expected = answers(model, X, 0)
    model.save_weights(tmp_path / "model.weights.h5")
    model.select_task(1)
    model.predict(X, verbose=0)
    model.load_weights(tmp_path / "model.weights.h5")
    np.testing.assert_allclose(model.predict(X, verbose=0), expected, atol=1e-6)


@pytest.mark.tensorflow_only
@pytest.mark.eager
def test_saving_unzipped_deletes_no_other_file(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(ValueError, match="notes.txt"):
        mlp().save(tmp_path, zipped=False)


@pytest.mark.tensorflow_only
@pytest.mark.eager
def test_backup_and_restore_in_a_plain_model(tmp_path):
    model, backup = mlp(cls=keras.Sequential), callbacks.BackupAndRestore(tmp_path / "backup")
    learn(model, X, Y)
    with pytest.raises(KeyboardInterrupt):
        fit(model, X, Y, epochs=3, callbacks=[kc.BeginTask(), backup, Crash()])
    with pytest.raises(ValueError, match="checkpoint is from task 1"):
        fit(mlp(cls=keras.Sequential), X, Y, epochs=3, callbacks=[kc.BeginTask(), backup])
    with pytest.raises(RuntimeError, match="has loaded finished tasks"):
        fit(mlp(cls=keras.Sequential), X, Y, epochs=3, callbacks=[backup])
    assert len(learn(model, X, Y, epochs=3, callbacks=[backup])["loss"]) == 1
    kc.begin_task(model)
    assert len(fit(model, X, Y, epochs=3)["loss"]) == 3


@pytest.mark.tensorflow_only
@pytest.mark.eager
@pytest.mark.parametrize(("cls", "next_task"), [(keras.Sequential, 1), (kc.ConceptorSequential, 0)])
def test_a_stale_backup_does_not_undo_a_consolidate(cls, next_task, tmp_path):
    model, backup = mlp(cls=cls), callbacks.BackupAndRestore(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        fit(model, X, Y, epochs=3, callbacks=[backup, Crash()])
    learn(model, X, Y)
    kc.begin_task(model, next_task)
    before = values(model)
    with pytest.raises(ValueError, match="checkpoint is from task 0.*backup folder"):
        fit(model, X, Y, epochs=3, callbacks=[backup])
    assert (model.num_tasks, model.open_task) == (1, next_task)
    assert_same(values(model), before)


@pytest.mark.jax_only
def test_a_plain_model_resumes_its_first_task_from_a_backup(tmp_path):
    whole, backup = mlp(cls=keras.Sequential), callbacks.BackupAndRestore(tmp_path / "backup")
    with pytest.raises(KeyboardInterrupt):
        fit(whole, X, Y, epochs=3, callbacks=[backup, Crash()])
    fit(whole, X, Y)
    resumed = mlp(cls=keras.Sequential)
    assert len(fit(resumed, X, Y, epochs=3, callbacks=[backup])["loss"]) == 1
    assert_same(values(resumed), values(whole))


GO_ON = """
import sys, keras, numpy as np
sys.path.append("training")
from test_saving import X, answers, go_on
model = keras.saving.load_model(f"{sys.argv[1]}/model.keras")
np.savez(f"{sys.argv[1]}/there.npz", answers(model, X), *go_on(model))
"""


@pytest.mark.jax_only
@pytest.mark.slow
def test_a_new_tensorflow_process_goes_on_from_a_file_of_either_backend(tmp_path):
    model = noisy()
    learn(model, X, Y)
    fit(model, *toy(1))
    model.save(tmp_path / "model.keras")
    python("-c", GO_ON, tmp_path, cwd=ROOT / "tests", KERAS_BACKEND="tensorflow")
    with np.load(tmp_path / "there.npz") as file:
        predictions, *state_there = file.values()
    np.testing.assert_allclose(predictions, answers(model, X), atol=1e-5)
    if BACKEND == "tensorflow":
        assert_same(state_there, go_on(model))
