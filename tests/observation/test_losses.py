"""The loss is read rightly, whatever its spelling, reduction or scale."""

import functools

import keras
import numpy as np
import pytest
from helpers import answers, block, fit, learn, logits_loss, mlp, rival, score, toy
from keras import layers, losses, ops
from numpy.testing import assert_allclose

import keras_conceptor as kc
from keras_conceptor.observation.losses import read
from keras_conceptor.replay import terms

X, Y = toy(n=120)  # Too few rows for `consolidate` to measure a factor of its own.
OLD, NEW = rival(0), rival(1)


def curvature(model, *data, **options):
    model.consolidate(*data, verbose=0, **options)
    memories = (each for each in model.layers if isinstance(each, kc.ConceptorMemory))
    return [memory.sites[0].moment("curvature").dense() for memory in memories]


def one_layer(activation=None, scale=1.0, shape=(6,), after=(), dtype=None):
    keras.utils.set_random_seed(0)
    dense = layers.Dense(3, activation, kernel_regularizer=kc.TwoSidedRegularizer(), dtype=dtype)
    model = kc.ConceptorSequential(
        [keras.Input(shape), dense, kc.ConceptorMemory(dtype=dtype), *after]
    )
    dense.kernel.assign(scale * np.array(dense.kernel))
    return model


def curvature_of(loss, activation=None, data=(X,), **options):
    model = one_layer(activation, shape=data[0].shape[1:], **options)
    model.compile("sgd", loss)
    return curvature(model, *data)[0]


@functools.cache
def usual(family):
    cls = {"softmax": losses.CategoricalCrossentropy, "sigmoid": losses.BinaryCrossentropy}[family]
    return curvature_of(cls(from_logits=True))


def own_entropy(y, logits):
    return -ops.take_along_axis(ops.log_softmax(logits), ops.cast(y, "int32")[:, None], 1)[:, 0]


def own_on_probabilities(y, p):
    return -ops.sum(y * ops.log(p + 1e-9), axis=-1)


def sparse_focal(y, logits):
    entropy = own_entropy(y, logits)
    return (1 - ops.exp(-entropy)) ** 2 * entropy


SPELLINGS = {
    "name": ("sparse_categorical_crossentropy", "softmax", "softmax", 1),
    "alias": ("crossentropy", "softmax", "softmax", 1),
    "logits of a softmax": (logits_loss(), "softmax", "softmax", 1),
    "sum": (logits_loss(reduction="sum"), None, "softmax", 1),
    "function": (own_entropy, None, "softmax", 1),
    "function of probabilities": (own_on_probabilities, "softmax", "softmax", 1),
    "scaled": (lambda y, z: 50 * own_entropy(y, z), None, "softmax", 50),
    "divergence": ("kl_divergence", "softmax", "softmax", 1),
    "focal": (losses.CategoricalFocalCrossentropy(), "softmax", "softmax", 1 / 9),
    "own sparse focal": (sparse_focal, None, "softmax", 4 / 9),
    "binary": ("binary_crossentropy", "sigmoid", "sigmoid", 1),
    "logits of a sigmoid": (losses.BinaryCrossentropy(from_logits=True), "sigmoid", "sigmoid", 1),
    "binary focal": (losses.BinaryFocalCrossentropy(from_logits=True), None, "sigmoid", 1 / 4),
}
if hasattr(losses, "SparseCategoricalFocalCrossentropy"):
    SPELLINGS["sparse focal"] = (
        losses.SparseCategoricalFocalCrossentropy(),
        "softmax",
        "softmax",
        1 / 9,
    )


@pytest.mark.tensorflow_only
@pytest.mark.eager
class TestCurvature:
    @pytest.mark.short
    @pytest.mark.parametrize("name", SPELLINGS)
    def test_of_each_spelling_is_the_usual_one_times_its_size(self, name):
        loss, activation, family, size = SPELLINGS[name]
        assert 0.1 < np.trace(usual(family)) < 1
        assert_allclose(curvature_of(loss, activation) / size, usual(family), atol=1e-3)

    def test_of_regression_follows_its_units(self):
        data = toy(n=4096)[:1]
        assert_allclose(curvature_of("mse", data=data, scale=100), 2 / 3 * np.eye(3), atol=0.04)
        own = curvature_of(lambda y, p: 5 * ops.sum((y - p) ** 2, axis=-1), data=data)
        assert_allclose(own, 10 * np.eye(3), atol=0.6)
        # Absolute error grows with the scale and a squared change with its square.
        absolute = curvature_of("mae")
        assert_allclose(absolute, 100 * curvature_of("mae", scale=100), rtol=1e-3)
        assert np.trace(absolute) > 1 and np.trace(curvature_of("hinge")) > 0.01

    def test_follows_the_axis_of_the_classes(self):
        data = (X.reshape(30, 4, 6),)
        loss = losses.CategoricalCrossentropy(from_logits=True, axis=1)
        first = curvature_of(loss, data=data, after=[layers.Permute((2, 1))])
        assert_allclose(first, curvature_of(logits_loss(), data=data), atol=1e-5)

    def test_leaves_out_an_ignored_class(self):
        x, y = X.reshape(30, 4, 6).copy(), Y.reshape(30, 4).copy()
        y[:, 2:], loss = 255, logits_loss(ignore_class=255)
        expected = curvature_of(loss, data=(x, y))
        x[:, 2:] *= 100
        assert np.trace(expected) > 0.05
        assert_allclose(curvature_of(loss, data=(x, y)), expected, atol=1e-5)
        unpadded = curvature_of(logits_loss(), data=(x[:, :2],))
        assert np.trace(expected) == pytest.approx(np.trace(unpadded), rel=0.25)
        model = one_layer(shape=(4, 6))
        model.compile("sgd", loss)
        assert np.isfinite(fit(model, x, y)["loss"]).all()

    def test_follows_sample_weights_and_loss_weights_per_output(self):
        def traces(loss_weights=None, **options):
            keras.utils.set_random_seed(0)
            inputs, outputs = keras.Input((6,)), {}
            for name in "ab":
                dense, memory = block(1, kc.TwoSidedRegularizer(), None)
                outputs[name] = memory(dense(inputs))
            model = kc.ConceptorModel(inputs, outputs)
            model.compile("sgd", dict.fromkeys("ab", "mse"), loss_weights)
            return [np.trace(each) for each in curvature(model, X, **options)]

        weights = {"a": np.ones(120), "b": np.repeat([1.0, 0.0], [30, 90])}
        assert_allclose(traces(sample_weight=weights), [2, 0.5], rtol=1e-3)
        assert_allclose(traces({"a": 3.0, "b": 1.0}), [6, 2], rtol=1e-3)

    def test_is_that_of_the_loss_that_keras_keeps(self):
        model = one_layer()
        model.compile("sgd", logits_loss())
        model.compile("adam")
        assert_allclose(curvature(model, X)[0], usual("softmax"), atol=1e-5)


@pytest.mark.eager
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_saturated_probabilities_keep_the_curvature_of_their_logits(activation):
    loss = {"softmax": losses.CategoricalCrossentropy, "sigmoid": losses.BinaryCrossentropy}[
        activation
    ]
    sure = curvature_of(loss(), activation, scale=1e4)
    assert np.trace(sure) > 1e-3
    assert_allclose(sure, curvature_of(loss(from_logits=True), scale=1e4), atol=1e-5)


def test_a_softmax_in_half_precision():
    options = {"activation": "softmax", "scale": 10}
    half = curvature_of("sparse_categorical_crossentropy", dtype="mixed_float16", **options)
    assert_allclose(half, curvature_of("sparse_categorical_crossentropy", **options), atol=2e-3)


@pytest.mark.jax_only
def test_an_optional_input_given_none_and_rematerialized_layers():
    class Maybe(keras.Layer):
        def call(self, x, extra=None):
            return x if extra is None else x + extra

    keras.utils.set_random_seed(0)
    inputs = [keras.Input((6,)), keras.Input((3,), optional=True)]
    with keras.RematScope():
        dense, memory = block(3, kc.TwoSidedRegularizer(), None)
    dense.build((None, 6))
    dense.kernel.assign(np.array(one_layer().layers[0].kernel))
    model = kc.ConceptorModel(inputs, Maybe()(memory(dense(inputs[0])), inputs[1]))
    model.compile("sgd", logits_loss())
    assert_allclose(curvature(model, [X, None])[0], usual("softmax"), atol=0.05)
    assert np.isfinite(model.train_on_batch([X, None], Y)).all()


@pytest.mark.jax_only
def test_a_summed_loss_is_protected_like_the_mean():
    def old_answers(reduction):
        keras.utils.set_random_seed(0)
        model = mlp(widths=(16,), dim=24, shared=True, loss=logits_loss(reduction=reduction))
        learn(model, *OLD, epochs=8)
        fit(model, *NEW, epochs=8)
        return answers(model, OLD[0])

    # Adam does not see the scale of a loss, so only a penalty out of scale could tell them apart.
    assert np.abs(old_answers("sum") - old_answers("sum_over_batch_size")).mean() < 0.05


@pytest.mark.jax_only
def test_the_next_loss_is_on_a_far_larger_scale():
    model = mlp(widths=(16,), dim=24)
    learn(model, *OLD, epochs=8)
    before = score(model, *OLD)
    model.begin_task("price", units=1)
    model.compile(keras.optimizers.Adam(0.01), "mse")
    logs = fit(model, NEW[0], 100.0 * NEW[1], epochs=20)
    assert logs["loss"][-1] < 0.6 * logs["loss"][0]
    assert score(model, *OLD, task=0) > before - 2


@pytest.mark.jax_only
@pytest.mark.parametrize("name", ["mse", "mae"])
def test_far_from_its_target_a_replayed_number_costs_what_the_loss_says(name):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Identity()])
    model.compile(loss=name)
    y = np.random.default_rng(0).normal(size=(64, 3)).astype("float32")
    (loss,) = read(model, y, [False], [None])
    cost = loss.scale * np.array(terms.divergence(loss, y + 3, y))
    np.testing.assert_allclose(cost, keras.losses.get(name)(y, y + 3), rtol=0.01)


@pytest.mark.jax_only
def test_a_loss_that_only_runs_eagerly_is_read_too():
    def picking(y, logits):
        return losses.sparse_categorical_crossentropy(y[y >= 0], logits[y >= 0], from_logits=True)

    model = keras.Sequential([keras.Input((3,)), layers.Identity()])
    model.compile(loss=picking, run_eagerly=True)
    assert read(model, toy(dim=3)[0], [False], [None])[0].family == "softmax"
