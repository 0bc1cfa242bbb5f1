import keras
import numpy as np
import pytest
from helpers import (
    answers,
    assert_same,
    fit,
    logits_loss,
    score,
    tensorflow,
    toy,
)
from numpy.testing import assert_allclose

import keras_conceptor as kc
from keras_conceptor.backend import internals

X, Y = toy(n=200, classes=4)
pytestmark = [pytest.mark.tensorflow_only, pytest.mark.eager]


def build():
    features = keras.layers.Dense(20, "tanh", kernel_initializer=keras.initializers.HeNormal(0))
    return kc.ConceptorSequential([keras.Input((6,)), features, kc.RidgeHead(4, l2=3.0)])


@pytest.mark.parametrize("order", [[[0], [1], [2], [3]], [[3, 1], [2, 0]]])
def test_equals_ridge_regression_on_all_the_data_in_any_order(order):
    model = build()
    for index, classes in enumerate(order):
        rows = np.isin(Y, classes)
        model.consolidate(X[rows], np.eye(4)[Y[rows]] if index else Y[rows], verbose=0)
    features = np.hstack([answers(model.layers[0], X), np.ones((200, 1))])
    ridge = np.linalg.solve(features.T @ features + 3 * np.eye(21), features.T @ np.eye(4)[Y])
    assert_allclose(answers(model, X), features @ ridge, atol=1e-5)
    assert_allclose(answers(kc.strip(model), X), features @ ridge, atol=1e-5)
    least_squares = np.linalg.lstsq(features, np.eye(4)[Y])[0]
    assert_allclose(model.layers[1].conceptor.matrix @ least_squares, ridge, atol=1e-5)
    assert not model.layers[0].trainable


def test_bad_labels_and_repeats_change_nothing():
    model = build()
    model.consolidate(X, Y, verbose=0)
    before = model.get_weights()
    for y, message in ((None, "needs labels"), (Y + 1, "0 to 3"), (Y[:5], "same number of")):
        with pytest.raises(ValueError, match=message):
            model.consolidate(X, y, verbose=0)
    with pytest.raises(RuntimeError, match="count twice"):
        model.consolidate(X, Y, verbose=0)
    assert_same(model.get_weights(), before)


def solver(units=2, cls=kc.ConceptorSequential, dim=6, **options):
    keras.utils.set_random_seed(0)
    head = kc.RidgeHead(units, name="head", **{"random_features": 40, **options})
    return cls([keras.Input((dim,)), keras.layers.Dense(dim, "tanh"), head])


def taught(model, classes, **options):
    rows = np.isin(Y, classes)
    kc.consolidate(model, X[rows], Y[rows], verbose=0, **options)
    return model


@pytest.mark.parametrize(
    "options", [{}, {"l2": 2.0}, {"random_features": 0}, {"random_features": 0, "l2": "auto"}]
)
def test_added_classes_end_as_if_all_had_come_at_once(options):
    first = taught(solver(**options), [0, 1])
    wider = kc.add_classes(first, 2)
    assert_same([answers(wider, X).argmax(axis=1)], [answers(first, X).argmax(axis=1)])
    taught(wider, [2, 3], batch_size=8)
    at_once = taught(solver(4, **options), [0, 1, 2, 3])
    assert_allclose(answers(wider, X), answers(at_once, X), atol=1e-4)
    assert wider.layers[-1].chosen_l2 == pytest.approx(at_once.layers[-1].chosen_l2, rel=1e-4)
    assert first.output_shape == (None, 2) and wider.output_shape == (None, 4)


def test_random_features_tell_apart_what_no_line_can():
    x = toy(n=1500, dim=3)[0]
    y = (x[:, 0] * x[:, 1] > 0).astype(int)
    scores = []
    for count in (0, 100):
        model = solver(dim=3, random_features=count)
        model.consolidate(x[:1100], y[:1100], batch_size=128, verbose=0)
        scores.append(score(model, x[1100:], y[1100:]))
    assert scores[0] < 65 and scores[1] > 88


def errors_on_new_data(seen, scale, noise):
    """That of the head, and those of a range of ridges, from none to a large one."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2000, 60)) / np.sqrt(np.arange(1, 61))
    y = x @ rng.standard_normal((60, 5)) + noise * rng.standard_normal((2000, 5))
    x = (scale * x).astype("float32")
    model = kc.ConceptorSequential([keras.Input((60,)), kc.RidgeHead(5, l2="auto")])
    for part in np.array_split(seen, 3):
        model.consolidate(x[part], y[part], verbose=0)
    rows = np.hstack([x, np.ones((2000, 1))])
    gram, cross = rows[seen].T @ rows[seen], rows[seen].T @ y[seen]
    ridges = scale**2 * np.logspace(-6, 4, 41)
    found = [rows @ np.linalg.solve(gram + l2 * np.eye(61), cross) for l2 in ridges]
    return [np.mean((each - y)[200:] ** 2) for each in (answers(model, x), *found)]


@pytest.mark.parametrize(("rows", "scale", "noise"), [(150, 1e-3, 0.1), (70, 1, 2), (40, 1e3, 2)])
def test_the_ridge_that_it_finds_is_nearly_the_best_for_new_data(rows, scale, noise):
    own, *others = errors_on_new_data(np.arange(rows), scale, noise)
    assert own < 1.15 * min(others)


def test_repeated_rows_do_not_make_it_drop_the_ridge():
    own, with_none, *_ = errors_on_new_data(np.tile(np.arange(70), 2), 1, 2)
    assert own < with_none / 2


def test_weights_count_by_their_ratios_and_a_decay_of_0_forgets():
    plain = taught(solver(4), [2, 3])
    weighted = taught(taught(solver(4), [0, 1]), [2, 3], weight=50.0, decay=0.0)
    assert_allclose(answers(weighted, X), answers(plain, X), atol=1e-4)
    rows = np.isin(Y, [2, 3])
    by_rows = solver(4)
    by_rows.consolidate(X, Y, sample_weight=0.01 * rows, verbose=0)
    assert_allclose(answers(by_rows, X), answers(plain, X), atol=1e-4)


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.encoder = keras.layers.Dense(6, "tanh")
        self.head = kc.RidgeHead(2, random_features=40)

    def call(self, x):
        return self.head(self.encoder(x))


def nested():
    inputs = keras.Input((6,))
    return keras.Model(inputs, keras.layers.Softmax()(solver(cls=keras.Sequential)(inputs)))


@pytest.mark.parametrize("make", [solver, nested, Subclassed])
def test_a_grown_head_is_saved_stripped_and_goes_on(make, tmp_path):
    model = taught(kc.add_classes(taught(make(), [0, 1]), 1), [2])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", {"Subclassed": Subclassed})
    model, loaded = (taught(kc.add_classes(each, 1), [3]) for each in (model, loaded))
    assert_allclose(answers(loaded, X), answers(model, X), atol=1e-6)
    assert score(loaded, X, Y) > 80
    stock = kc.strip(loaded)
    assert_allclose(answers(stock, X), answers(model, X), atol=1e-5)
    assert "RidgeHead" not in {type(layer).__name__ for layer in internals.all_layers(stock)}


def test_export_serves_the_random_features(tmp_path):
    tf = tensorflow()
    model = taught(kc.grow(taught(solver(), [0, 1]), "head", 2), [2, 3])
    model.export(tmp_path / "served")
    served = tf.saved_model.load(str(tmp_path / "served"))
    assert_allclose(served.serve(X), answers(model, X), atol=1e-5)


def test_strip_finds_a_grown_layer_beside_the_head():
    inputs = keras.Input((6,))
    wide, narrow = kc.RidgeHead(4, random_features=3)(inputs), keras.layers.Dense(2)(inputs)
    model = kc.ConceptorModel(inputs, [wide, narrow])
    model = kc.add_classes(kc.add_classes(model, 3, output=1), 2, output=0)
    assert kc.strip(model).output_shape == [(None, 6), (None, 5)]


def test_rollback_takes_added_classes_away():
    model = taught(solver(), [0, 1])
    wider = kc.add_classes(model, 2)
    kc.rollback(wider)
    assert_same([answers(wider, X)], [answers(model, X)])
    assert_same(*([answers(taught(each, [1]), X)] for each in (wider, model)))


@pytest.mark.parametrize("cls", [kc.ConceptorSequential, keras.Sequential])
def test_fit_and_protect_point_to_consolidate(cls):
    model = solver(4, cls)
    model.compile("adam", logits_loss())
    for call in (lambda: fit(model, X, Y), lambda: kc.protect(model)):
        with pytest.raises(ValueError, match=r"consolidate\(model, x, y\)"):
            call()
    assert score(taught(model, [0, 1, 2, 3]), X, Y) > 80
    with pytest.raises(ValueError, match="solved, not trained"):
        fit(model, X, Y)
    assert model.open_task is None


def test_misuse_of_a_growing_head_is_refused(tmp_path):
    model = taught(solver(), [0, 1])
    before = answers(model, X)
    with pytest.raises(ValueError, match="add_classes"):
        taught(model, [2, 3])
    with pytest.raises(RuntimeError, match="count twice"):
        taught(kc.add_classes(model, 2), [0, 1])
    with pytest.raises(ValueError, match="GiB"):
        kc.add_classes(model, 10**12)
    with pytest.raises(ValueError, match="one unit"):
        kc.add_classes(taught(solver(1), [0]), 1)
    solver(random_features=30).save_weights(tmp_path / "other.weights.h5")
    with pytest.raises(ValueError, match="as it was when it was saved"):
        model.load_weights(tmp_path / "other.weights.h5")
    assert_same([answers(model, X)], [before])
    for name, value in (("l2", "best"), ("random_features", -1), ("random_features", 2.5)):
        with pytest.raises(ValueError, match=name):
            kc.RidgeHead(2, **{name: value})
