"""Files of each release open whole, on each back end."""

import shutil
import warnings
import zipfile

import h5py
import keras
import numpy as np
import pytest
from helpers import ROOT, answers, assert_same, fit
from numpy.testing import assert_allclose
from programs import golden_v1_models, write_golden

import keras_conceptor as kc
from keras_conceptor.state.records import FORMAT_VERSION

GOLDEN = ROOT / "tests" / "golden"
FILES = sorted(f"{path.parent.name}/{path.stem}" for path in GOLDEN.glob("*/*.keras"))
pytestmark = pytest.mark.eager


def opened(file, route):
    folder, name = file.split("/")
    path = GOLDEN / f"{file}.keras"
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        if route == "load_model":
            if "quantization_config" not in keras.layers.Dense(1).get_config():
                pytest.skip("This Keras refuses the configs that later ones write")
            return keras.saving.load_model(path)
        if folder == "v1_more":
            model, path = getattr(golden_v1_models, name)(), path.with_suffix(".weights.h5")
        else:
            model = write_golden.BUILDERS[name]()
        kc.select_task(model, 0)  # So that a plain model takes its optimizer's state too.
        model.load_weights(path)
        return model


def assert_whole(model, file):
    folder, name = file.split("/")
    expected = dict(np.load(GOLDEN / folder / "expected.npz"))
    if folder == "v1_more":
        kc.select_task(model, 1)  # A plain model has no attributes of tasks until such a call.
        assert model.task_names == ["old", "new"]
        assert_allclose(answers(model, golden_v1_models.X), expected[name], atol=1e-5)
    else:
        assert model.task_names == {"heads": ["first", None], "ridge": [None]}.get(name, [None] * 2)
        for task in range(len(model.task_names)):
            found = answers(model, expected["x"], task)
            assert_allclose(found, expected[f"{name}_task_{task}"], atol=1e-5)
    if name != "ridge":
        quotas = [layer.quota for layer in kc.capacity(model).values()]
        assert_allclose(quotas, expected[f"{name}_quota"], rtol=1e-4)
        assert int(model.optimizer.iterations.numpy()) == 1
    if f"{name}_drift" in expected:
        assert_allclose(list(kc.drift(model).values()), expected[f"{name}_drift"], rtol=0.2)
    return {"x": golden_v1_models.X, "y": golden_v1_models.Y, **expected}


def fixed_layers(model, file):
    """The layers that were frozen when the file was written."""
    kinds = (keras.layers.BatchNormalization,)
    if file.startswith("v1"):
        kinds += (keras.layers.LayerNormalization, keras.layers.GRU)
    return [layer for layer in model.layers if isinstance(layer, kinds)]


@pytest.mark.parametrize("file", FILES)
@pytest.mark.tensorflow_only
def test_fills_a_freshly_built_model(file):
    model = opened(file, "load_weights")
    assert_whole(model, file)
    assert not any(layer.trainable_weights for layer in fixed_layers(model, file))
    if file == "v1_more/protected":  # A fresh model protects the layers that the file has frozen.
        assert_goes_on(model, file)


@pytest.mark.parametrize(
    "file",
    [
        file if file == "v1_more/nested" else pytest.param(file, marks=pytest.mark.tensorflow_only)
        for file in FILES
    ],
)
def test_opens_whole_and_goes_on_learning(file):
    assert_goes_on(opened(file, "load_model"), file)


def assert_goes_on(model, file):
    name = file.split("/")[1]
    expected = assert_whole(model, file)
    x, y = expected["x"], expected["y"]
    if name == "ridge":
        model.consolidate(x[:9], y[:9], verbose=0)
        assert_allclose(answers(model, x), expected["ridge_next"], atol=1e-5)
        return
    fixed = [weight for layer in fixed_layers(model, file) for weight in layer.weights]
    before = list(map(np.array, fixed))
    y = 1 - y  # The file's last layer is already solved for its own labels.
    loss = float(model.loss(y, answers(model, -x, 1)))
    fit(model, -x, y, epochs=10)  # The first steps follow the saved momentum.
    assert float(model.loss(y, answers(model, -x, 1))) < loss
    assert_same(list(map(np.array, fixed)), before)
    if f"{name}_settled" in expected:
        kc.rollback(model)
        assert_allclose(answers(model, x), expected[f"{name}_settled"], atol=1e-5)
    else:
        model.consolidate(-x, verbose=0)
        assert model.num_tasks == 2


@pytest.mark.tensorflow_only
@pytest.mark.short
def test_the_memory_of_the_first_release_still_pulls_old_answers_back():
    model, x = opened("v1_more/plain", "load_weights"), golden_v1_models.X
    kc.rollback(model)
    old, kernel = answers(model, x), model.get_layer("first").kernel
    kc.begin_task(model)
    kc.select_task(model, 0)
    kernel.assign(np.array(kernel) + 0.3 * np.random.default_rng(0).normal(size=kernel.shape))
    error = np.abs(np.diff(answers(model, x) - old)).mean()
    estimate = kc.drift(model).total
    model.compile(keras.optimizers.Adam(0.02, beta_1=0.5), golden_v1_models.LOSS)
    fit(model, x, golden_v1_models.Y, batch_size=1, sample_weight=np.zeros(32))
    assert np.abs(np.diff(answers(model, x) - old)).mean() < 0.85 * error
    # A memory of 32 examples leaves some directions free, so the estimate falls further.
    assert kc.drift(model).total < 0.1 * estimate


@pytest.mark.tensorflow_only
def test_the_first_format_between_tasks_starts_from_the_rate_that_was_compiled(tmp_path):
    """That release saved the rate that a callback left, and put the first one back later."""
    shutil.copy(GOLDEN / "v1_more" / "nested.weights.h5", path := tmp_path / "m.weights.h5")

    def end_the_task(name, array):
        if name.endswith("/progress"):
            array[1] = -1
        if name == "optimizer/vars/1":
            array[...] = 1e-6

    with h5py.File(path, "r+") as file:
        file.visititems(end_the_task)
    model = golden_v1_models.nested()
    model.load_weights(path)
    assert model.open_task is None
    model.begin_task()
    assert float(model.optimizer.learning_rate.numpy()) == pytest.approx(1e-3)


@pytest.mark.tensorflow_only
def test_every_class_that_is_saved_has_a_golden_file():
    files = (GOLDEN / f"v{FORMAT_VERSION}").glob("*.keras")
    configs = "".join(zipfile.Path(file, "config.json").read_text() for file in files)
    ours = [
        name for name in keras.saving.get_custom_objects() if name.startswith("keras_conceptor>")
    ]
    assert len(ours) >= 8
    assert [name for name in ours if f'"{name}"' not in configs] == []
