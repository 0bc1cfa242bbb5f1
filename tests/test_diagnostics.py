import keras
import numpy as np
import pytest
from helpers import assert_same, fit, learn, mlp, toy
from numpy.testing import assert_allclose

import keras_conceptor as kc


def test_capacity_reports_each_layers_spectrum_task_by_task(tmp_path):
    model = mlp(kc.ConceptorRegularizer(), widths=(32,))
    for task in range(20):
        model.begin_task()
        model.consolidate(toy(task, n=1)[0], verbose=0)
    report = kc.capacity(model)
    layer = report["hidden_0"]
    assert_allclose(layer.spectrum, model.layers[1].conceptor.spectrum, atol=1e-4)
    assert len(layer.history) == 16 and {0, 19} <= set(layer.history)
    assert layer.history[0].mean() == pytest.approx(1 / 32, rel=0.1)
    assert (np.diff([spectrum.mean() for spectrum in layer.history.values()]) > 0).all()
    assert f"{layer.quota:.0%}" in str(report) and "hidden_0" in str(report)
    assert len(report.plot(tmp_path / "capacity.png").axes[0].lines) == 16
    assert (tmp_path / "capacity.png").read_bytes().startswith(b"\x89PNG")


def test_drift_tracks_the_real_loss_on_an_old_task(digits):
    old, new = kc.scenarios.permuted(digits.flat(), 2)
    adam = keras.optimizers.Adam(3e-3)
    model = mlp(kc.TwoSidedRegularizer(gamma=0), (32,), 196, 10, shared=True, optimizer=adam)
    learn(model, *old.train, epochs=5)
    assert kc.drift(model).total == 0
    model.compile(keras.optimizers.Adam(1e-3), model.loss)
    start = model.evaluate(*old.test, verbose=0)
    monitor = kc.DriftMonitor()
    logs = fit(model, *new.train, 6, 256, validation_data=old.test, callbacks=[monitor])
    rise = np.array(logs["val_loss"]) - start
    assert np.corrcoef(rise, logs["drift"])[0, 1] > 0.95
    assert 0.25 < logs["drift"][-1] / rise[-1] < 4
    before = model.get_weights()
    assert kc.drift(model) == monitor.reports[-1]
    assert_same(model.get_weights(), before)
    assert "shared" in str(kc.drift(model))
