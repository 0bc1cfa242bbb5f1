"""`capacity`, `summary`, and `drift` beside the truth."""

import warnings

import keras
import numpy as np
import pytest
from helpers import answers, assert_same, fit, learn, mlp, toy
from numpy.testing import assert_allclose

import keras_conceptor as kc
from keras_conceptor.observation import losses
from keras_conceptor.reviewing.changes import ChangeCounts
from keras_conceptor.reviewing.comparing import pair_of

pytestmark = pytest.mark.tensorflow_only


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


@pytest.fixture
def unguarded(digits):
    """A model that knows one order of the pixels, and will forget it for the other."""
    old, new = kc.scenarios.permuted(digits.flat(), 2)
    model = mlp(kc.TwoSidedRegularizer(gamma=0), (32,), 196, 10, shared=True)
    learn(model, *old.train, epochs=3)
    return model, old.test[0], new


def test_drift_says_what_share_changed_and_fit_warns(unguarded, tmp_path):
    model, x, new = unguarded
    before = answers(model, x).argmax(axis=1)
    assert kc.drift(model).total == kc.drift(model).changed == 0
    monitor = kc.DriftMonitor()
    with pytest.warns(kc.DriftWarning, match="rollback"):
        logs = fit(model, *new.train, 5, callbacks=[monitor])
    changed, weights = answers(model, x).argmax(axis=1) != before, model.get_weights()
    exact, estimate = kc.drift(model, x), kc.drift(model)
    assert exact.is_exact and exact.changed == pytest.approx(changed.mean(), abs=1e-3)
    assert exact.by_class[3] == pytest.approx(changed[before == 3].mean(), abs=0.01)
    assert changed.mean() > 0.1 and 0.5 < estimate.changed / changed.mean() < 2
    assert "estimated" in str(estimate) and "shared" in str(estimate)
    assert estimate == monitor.reports[-1] and logs["changed"][-1] == estimate.changed

    points = kc.trade_off(model, *new.test, shares=(0, 0.5, 1))
    assert points.changed[0] == 0 < points.changed[1] < points.changed[2] == estimate.changed
    assert points.losses[0] > points.losses[1] > points.losses[2]
    assert points.plot(tmp_path / "trade.png").axes[0].lines
    assert_same(model.get_weights(), weights)


@pytest.mark.parametrize("rows", [120, 300])
def test_the_estimate_holds_after_consolidating_few_rows(digits, rows):
    old, new = kc.scenarios.split_by_class(digits.flat(), [list(range(8)), [8, 9]], relabel=False)
    model = mlp(None, (64,), 196, 8, shared=True, optimizer=keras.optimizers.Adam(0.003))
    fit(model, *old.train, 3, 64)
    model.consolidate(*(each[:rows] for each in old.train), verbose=0)
    model = kc.add_classes(model, 2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", kc.DriftWarning)
        fit(model, *new.train, 5)
    exact, estimate = kc.drift(model, old.test[0]).changed, kc.drift(model)
    assert exact > 0.1 and 0.5 < estimate.changed / exact < 2
    assert rows > 120 or "too few examples" in estimate.caveat


def test_a_limit_leaves_the_last_weights_that_were_within_it(unguarded):
    model, x, new = unguarded
    monitor = kc.DriftMonitor(limit=0.05)
    logs = fit(model, *new.train, 5, callbacks=[monitor])
    assert monitor.stopped and len(logs["loss"]) < 5
    assert 0 < kc.drift(model).changed <= 0.05 and kc.drift(model, x).changed < 0.1


def test_examples_are_kept_only_on_request_and_never_exported():
    x, y = toy(n=90)
    model = mlp(shared=True)
    learn(model, x, y)
    assert "no examples" in str(kc.summary(model)) and not kc.drift(model).is_exact
    fit(model, -x, y)
    model.consolidate(-x, y, keep=30, verbose=0)
    assert kc.summary(model).examples == 30 and kc.drift(model).is_exact

    def held(each):
        stored = b"".join(weight.tobytes() for weight in each.get_weights())
        return sum(row.tobytes() in stored for row in np.vstack([x, -x]))

    assert (held(model), held(kc.strip(model))) == (30, 0)


def test_a_name_stays_text_in_a_notebook():
    model = kc.protect(keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, name="<b>")]))
    for report in (kc.summary(model), kc.capacity(model), kc.drift(model)):
        assert "<td>&lt;b&gt;</td>" in report._repr_html_()


def tally(family, old, new, **more):
    return ChangeCounts([[pair_of(None, losses.OutputLoss(family), old, new, **more)]])


def test_many_labels_count_by_example_and_by_their_positives():
    old = np.where(np.arange(1000)[:, None] % 50 == np.arange(20), 4.0, -4.0)
    new = np.where(np.arange(20) == 7, -4.0, old)
    found = tally("sigmoid", old, new)
    assert found.share() == 0.02 and found.by_class() == {x: float(x == 7) for x in range(20)}
    assert found.harms()[0].text == "class 7 lost 100% of its old answers"
    flooded = tally("sigmoid", old, np.where(np.arange(20) == 3, 4.0, old))
    assert "now get class 3" in flooded.harms()[0].text


def test_harm_allows_for_what_retraining_would_change():
    rng = np.random.default_rng(0)
    old = 3 * rng.standard_normal((2000, 5))
    unsure = tally("softmax", old, old + rng.standard_normal(old.shape))
    assert unsure.share() > 0.15 and not unsure.harms()
    some, most = (
        tally("softmax", old, np.c_[old, 99 * np.sign(share - rng.random(2000))])
        for share in (0.2, 0.6)
    )
    assert not some.harms() and most.harms()[0].to_new_classes
    assert not tally("softmax", old[:2], -old[:2]).harms()  # Too few to tell.


def consolidated(layers, loss, x):
    model = kc.protect(keras.Sequential(layers))
    model.compile("adam", loss)
    model.consolidate(x, verbose=0)
    return model


def test_padding_is_left_out_and_a_table_of_words_is_never_full():
    ids = np.random.default_rng(0).integers(1, 30, (400, 12)) * (np.arange(12) < 3)
    table, out = keras.layers.Embedding(30, 2, mask_zero=True), keras.layers.Dense(3, "softmax")
    with warnings.catch_warnings(action="error", category=kc.CapacityWarning):
        layers = [keras.Input((12,), dtype="int32"), table, out]
        model = consolidated(layers, "sparse_categorical_crossentropy", ids)
    before = answers(model, ids).argmax(-1)
    model.get_layer(out.name).bias.assign([30, 0, 0])
    changed = np.mean(before[ids > 0] != 0)
    assert kc.drift(model, ids).changed == pytest.approx(changed) and changed > 0.3
    assert kc.drift(model).changed == pytest.approx(changed, abs=0.05)


def test_an_estimate_says_when_it_cannot_know():
    model = mlp(kc.ConceptorRegularizer(), shared=True)
    model.consolidate(toy()[0], verbose=0)
    assert "no description of the old inputs" in str(kc.drift(model))
    assert not kc.drift(model, toy()[0]).caveat


@pytest.mark.parametrize(
    ("loss", "family"),
    [
        ("mse", "other"),
        ("mae", "other"),
        ("binary_focal_crossentropy", "sigmoid"),
        (keras.losses.BinaryCrossentropy(label_smoothing=0.2), "sigmoid"),
        ("dice", "sigmoid"),
    ],
)
def test_a_rating_behind_a_sigmoid_is_a_real_number(loss, family):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, "sigmoid")])
    model.compile("sgd", loss)
    outputs = np.linspace(0.6, 0.9, 8, dtype="float32")[:, None]
    assert losses.read(model, outputs, [True], [None])[0].family == family
