"""`protect`, `strip` and `grow`."""

import keras
import numpy as np
import pytest
from helpers import METHODS, answers, assert_same, block, fit, learn, logits_loss, mlp, toy
from keras import layers
from layer_kinds import Gain
from numpy.testing import assert_allclose, assert_array_equal

import keras_conceptor as kc

X, Y = toy()


def tangled():
    """Two inputs and outputs, a nested model, a residual connection, and layers of many kinds."""
    table, series = keras.Input((6,), name="table"), keras.Input((4, 2), name="series")
    scaler = layers.Normalization()
    scaler.adapt(3 * X + 1)
    inner = keras.Sequential(
        [layers.Dense(6, name="inner"), layers.BatchNormalization(name="norm")]
    )
    x = table + inner(scaler(table))
    x = layers.Concatenate()(
        [layers.Lambda(lambda t: 2 * t)(x), layers.LSTM(3, name="lstm")(series)]
    )
    x = Gain(name="gain")(layers.Dense(8, "relu", name="joint")(x))
    outputs = [layers.Dense(3, "softmax", name="kind")(x), layers.Dense(1, name="size")(x)]
    return keras.Model({"table": table, "series": series}, outputs)


@pytest.mark.tensorflow_only
def test_protect_a_tangled_model():
    original = tangled()
    x = {"table": X, "series": np.random.default_rng(0).random((64, 4, 2))}
    weights, expected = original.get_weights(), answers(original, x)
    model = kc.protect(original)
    for copy in (model, kc.strip(model)):
        assert_same(answers(copy, x), expected)

    model.compile("adam", {"kind": "sparse_categorical_crossentropy", "size": "mae"})
    y = {"kind": Y, "size": X[:, :1]}
    with pytest.raises(RuntimeError, match="consolidate"):
        fit(model, x, y)
    model.consolidate(x, verbose=0)
    assert_same(answers(model, x), expected)
    status = {row.name: row.status for row in kc.summary(model)}
    moving = ("inner", "lstm", "gain", "joint", "kind", "size")
    assert {status[name] for name in moving} == {"protected"} and status["norm"] == "frozen"

    assert "kind_loss" in fit(model, x, y)
    for name in ("lstm", "gain", "joint", "kind"):
        old, new = (each.get_layer(name).get_weights()[0] for each in (original, model))
        assert not np.array_equal(old, new)
    assert_same(original.get_weights(), weights)
    assert all(layer.trainable for layer in original.layers)


@pytest.mark.jax_only
def test_a_layer_set_free_is_reported():
    model = mlp(extra=[Gain(name="gain")])
    learn(model, X, Y)
    model.get_layer("gain").trainable = True
    before = model.get_layer("gain").get_weights()[0]
    assert "free" in str(kc.summary(model))
    with pytest.warns(kc.UnguardedWeightsWarning, match="gain"):
        fit(model, X, Y)
    assert not np.array_equal(model.get_layer("gain").get_weights()[0], before)


@pytest.mark.short
def test_the_users_regularizers_and_constraints_act_on_the_increment():
    dense = layers.Dense(
        3,
        bias_initializer="ones",
        kernel_regularizer=keras.regularizers.L2(1.0),
        bias_regularizer=keras.regularizers.L2(1.0),
        kernel_constraint=keras.constraints.MaxNorm(0.01),
    )
    model = kc.protect(keras.Sequential([keras.Input((6,)), dense]), kc.TwoSidedRegularizer(0))
    model.compile(keras.optimizers.SGD(0.25), lambda y, p: 0 * p)
    model.consolidate(X, verbose=0)
    model.layers[0].set_weights([weight + 0.5 for weight in dense.get_weights()])
    fit(model, X, Y, batch_size=2)
    for old, new in zip(dense.get_weights(), model.layers[0].get_weights(), strict=True):
        assert_allclose(new, old, atol=1e-5)
    assert isinstance(kc.strip(model).layers[0].kernel_regularizer, keras.regularizers.L2)


@pytest.mark.jax_only
def test_a_consolidated_trunk_goes_under_new_heads():
    trunk = kc.protect(
        keras.Sequential([keras.Input((6,)), layers.Dense(8, "relu")]), kc.TwoSidedRegularizer(10)
    )
    trunk.consolidate(X, verbose=0)
    before = answers(trunk, X)
    model = kc.ConceptorSequential([keras.Input((6,)), trunk, kc.TaskHeads(3)])
    model.compile(keras.optimizers.Adam(0.01), logits_loss())
    learn(model, *toy(1), epochs=20)
    assert model.num_tasks == 2
    assert np.mean((answers(trunk, X) - before) ** 2) < 0.05 * before.var()
    assert_allclose(answers(kc.strip(model), X), answers(model, X), atol=1e-6)
    with pytest.raises(ValueError, match="no head for task 0"):
        model.select_task(0)


@pytest.mark.short
def test_strip_gives_one_head_or_all():
    model = mlp()
    learn(model, X, Y)
    model.begin_task("wide", units=4)
    each = [answers(model, X, task) for task in (0, 1)]
    assert_allclose(answers(kc.strip(model, "wide"), X), each[1], atol=1e-6)
    assert_allclose(answers(kc.strip(model), X), np.hstack(each), atol=1e-6)
    assert "keras_conceptor" not in kc.strip(model).to_json()


@pytest.mark.tensorflow_only
@pytest.mark.parametrize("method", METHODS)
def test_grow_changes_no_output(method):
    model = kc.ConceptorSequential(
        [
            keras.Input((3, 2)),
            layers.Conv1D(3, 2, kernel_regularizer=method(), name="conv"),
            layers.BatchNormalization(),
            layers.Activation("sigmoid"),
            kc.ConceptorMemory(),
            layers.Flatten(),
            *block(4, method(), name="dense"),
            kc.TaskHeads(3),
        ]
    )
    model.compile("adam", logits_loss())
    x = X.reshape(-1, 3, 2)
    learn(model, x, Y)
    learn(model, -x, Y)
    grown = kc.grow(kc.grow(model, "conv", 2), "dense", 5)
    assert grown.get_layer("dense").kernel.shape == (10, 9)
    for task in (0, 1):
        assert_allclose(answers(grown, x, task), answers(model, x, task), atol=1e-6)
    assert kc.capacity(grown)["dense"].quota < kc.capacity(model)["dense"].quota
    learn(grown, x, Y)
    assert (grown.num_tasks, model.num_tasks) == (3, 2)


@pytest.mark.jax_only
@pytest.mark.parametrize(
    "method",
    [kc.ConceptorRegularizer(10, 1e-3, 64), kc.TwoSidedRegularizer(30)],
    ids=["paper", "two"],
)
def test_a_full_layer_learns_again_once_grown(method):
    x = toy(n=512)[0]
    labels = [(x[:, axis] > 0).astype(int) for axis in range(3)]
    model = mlp(method, widths=(2,), classes=4)
    with pytest.warns(kc.CapacityWarning, match="grow.*hidden_0"):
        fit(model, x, 2 * labels[0] + labels[1], epochs=25)
        model.consolidate(x, verbose=0)
    old = kc.scenarios.accuracy(answers(model, x), 2 * labels[0] + labels[1])
    grown = kc.grow(model, "hidden_0", 6)
    for each in (model, grown):
        fit(each, x, labels[2], epochs=10)
    assert kc.scenarios.accuracy(answers(model, x), labels[2]) < 70
    assert kc.scenarios.accuracy(answers(grown, x), labels[2]) > 95
    assert kc.scenarios.accuracy(answers(grown, x, 0), 2 * labels[0] + labels[1]) > old - 2 > 85


@pytest.mark.tensorflow_only
@pytest.mark.parametrize(("dense", "expected"), [([], 1), ([64], 0)], ids=["alone", "with_room"])
def test_a_full_convolution_warns_only_if_no_layer_has_room(dense, expected, recwarn):
    method = kc.ConceptorRegularizer()
    filters = layers.Conv1D(2, 2, kernel_regularizer=method, name="filters")
    stack = [keras.Input((3, 2)), filters, kc.ConceptorMemory(aperture=64), layers.Flatten()]
    stack += [layer for width in dense for layer in block(width, method, None)]
    model = kc.ConceptorSequential([*stack, kc.TaskHeads(3)])
    model.consolidate(X.reshape(-1, 3, 2), verbose=0)
    assert kc.capacity(model)["filters"].quota > 0.99
    assert sum(each.category is kc.CapacityWarning for each in recwarn) == expected


@pytest.mark.short
@pytest.mark.jax_only
def test_classes_can_be_added_to_a_shared_head():
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=512)
    x = (3 * np.eye(6)[y] + 0.3 * rng.standard_normal((512, 6))).astype("float32")
    model = mlp(widths=(16,), classes=2, shared=True)
    learn(model, x[y < 2], y[y < 2], epochs=5)
    grown = kc.grow(model, "shared", 2)
    assert_array_equal(answers(grown, x).argmax(axis=1), answers(model, x).argmax(axis=1))
    fit(grown, x[y >= 2], y[y >= 2], epochs=15)
    assert kc.scenarios.accuracy(answers(grown, x), y) > 90


def test_grow_refuses_what_would_change_outputs():
    model = mlp(extra=[layers.LayerNormalization(name="across")])
    with pytest.raises(ValueError, match="'hidden_0' cannot grow.*'across'"):
        kc.grow(model, "hidden_0", 1)
    with pytest.raises(ValueError, match=r"\['hidden_0'\].*'nope'"):
        kc.grow(model, "nope", 1)


def test_absurd_sizes_are_refused_before_anything_is_allocated():
    stack = [keras.Input((2,), dtype="int32"), layers.Embedding(5, 4, name="table")]
    stack += [layers.Flatten(), layers.Dense(4, name="hidden"), layers.Dense(3)]
    model = kc.protect(keras.Sequential(stack))
    for attempt in (
        lambda: kc.grow(model, "hidden", 10**12),
        lambda: kc.grow(model, "table", 10**13),
        lambda: kc.add_classes(model, 10**12),
        lambda: kc.grow(model, "hidden", 10**400),
        lambda: mlp().begin_task(units=10**13),
    ):
        with pytest.raises(ValueError, match="GiB"):
            attempt()
    with pytest.raises(ValueError, match="num_probes"):
        kc.TwoSidedRegularizer(num_probes=10**12)
    wide = keras.Sequential([keras.Input((3, 40_000)), layers.Conv1D(1, 3)])
    with pytest.raises(ValueError, match="GiB.*num_probes"):
        kc.protect(wide, kc.TwoSidedRegularizer(num_probes=2**20), in_place=True)
    assert wide.layers[0].kernel.regularizer is None


def test_grow_refuses_a_layer_whose_reader_also_reads_another():
    first, second, shared = keras.Input((6,)), keras.Input((4,)), layers.Dense(2)
    outputs = shared(layers.Dense(4, name="hidden")(first)) + shared(second)
    with pytest.raises(ValueError, match="'hidden' cannot grow"):
        kc.grow(kc.protect(keras.Model([first, second], outputs)), "hidden", 1)


def test_grow_refuses_a_hidden_softmax():
    stack = [keras.Input((6,)), layers.Dense(4, "softmax", name="hidden"), layers.Dense(2)]
    with pytest.raises(ValueError, match="softmax"):
        kc.grow(kc.protect(keras.Sequential(stack)), "hidden", 1)
