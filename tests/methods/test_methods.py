"""Each method's mathematics, against NumPy that shares no code with it."""

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    METHODS,
    answers,
    block,
    fit,
    learn,
    mlp,
    score,
    shared_out,
    tensorflow,
    toy,
)
from numpy.testing import assert_allclose

import keras_conceptor as kc


def matrix(layer):
    return np.vstack([np.array(layer.kernel), np.array(layer.bias)]).astype("float64")


def with_one(x):
    return np.hstack([x, np.ones((len(x), 1))])


def conceptor(*tasks, aperture=4.0):
    r = sum(rows.T @ rows / len(rows) for rows in tasks)
    return r @ np.linalg.inv(r + np.eye(len(r)) / aperture**2)


def nudge(layer, size=0.3):
    rng = np.random.default_rng(1)
    for weight in layer.weights:
        weight.assign(np.array(weight) + size * rng.standard_normal(weight.shape).astype("float32"))


def idle_model(method, activation, cls=kc.ConceptorSequential, **options):
    """With a task loss of zero and plain SGD, a step subtracts exactly the penalty's gradient."""
    model = cls([keras.Input((6,)), *block(5, method, activation), kc.TaskHeads(1, l2=0)])
    model.compile(keras.optimizers.SGD(1.0), lambda y, p: 0 * p, **options)
    return model


@pytest.mark.parametrize(
    ("cls", "jit"),
    shared_out(
        [(keras.Sequential, True), (kc.ConceptorSequential, True), (kc.ConceptorSequential, False)]
    ),
)
def test_equation_5_and_its_gradient_with_fresh_probes(cls, jit):
    method = kc.ConceptorRegularizer(gamma=0.7, l2=0.01, num_probes=9)
    model = idle_model(method, "tanh", cls, jit_compile=jit and BACKEND != "torch")
    dense, site = model.layers[0], model.layers[1].sites[0]
    outputs = []
    for seed in range(2):
        nudge(dense)
        old = matrix(dense)
        outputs.append(np.tanh(with_one(toy(seed)[0]) @ old))
        kc.consolidate(model, toy(seed)[0], verbose=0)
        kc.begin_task(model)
    a = conceptor(*outputs)

    def draw():
        return method.probes(site)

    if jit and keras.backend.backend() == "tensorflow":
        tf = tensorflow()
        draw = tf.function(draw, jit_compile=True)  # XLA has a random generator of its own.

    seen = []
    for _ in range(2):
        nudge(dense)
        w, probes = matrix(dense), with_one(keras.ops.convert_to_numpy(draw()))
        used = (np.tanh(probes @ w) - np.tanh(probes @ old)) @ a
        value = 0.01 * np.sum((w - old) ** 2) + 0.7 * np.sum(used**2) / 9
        slope = 1 - np.tanh(probes @ w) ** 2
        gradient = 0.02 * (w - old) + 1.4 / 9 * probes.T @ (used @ a * slope)

        logs = model.train_on_batch(toy()[0], np.zeros((64, 1)), return_dict=True)
        assert logs.get("penalty", logs["loss"]) == pytest.approx(value, rel=1e-4)
        assert_allclose(w - matrix(dense), gradient, atol=2e-5)
        seen.append(probes)
    assert not np.allclose(*seen)


@pytest.mark.tensorflow_only
@pytest.mark.eager
def test_probes_are_standard_normal():
    method = kc.ConceptorRegularizer(num_probes=20000)
    probes = keras.ops.convert_to_numpy(method.probes(idle_model(method, None).layers[1].sites[0]))
    assert_allclose(probes.mean(axis=0), 0, atol=0.03)
    assert_allclose(np.cov(probes.T), np.eye(6), atol=0.04)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.tensorflow_only
@pytest.mark.eager
def test_the_first_task_gets_weight_decay_alone(method):
    model = idle_model(method(l2=0.05), "relu")
    nudge(model.layers[0])
    before = matrix(model.layers[0])
    logs = model.train_on_batch(toy()[0], np.zeros((64, 1)), return_dict=True)
    assert logs["penalty"] == pytest.approx(0.05 * np.sum(before**2), rel=1e-5)
    assert_allclose(matrix(model.layers[0]), 0.9 * before, atol=1e-6)


@pytest.mark.parametrize("optimizer", shared_out([keras.optimizers.Adam, keras.optimizers.SGD]))
@pytest.mark.short
@pytest.mark.eager
def test_cab_projects_the_finished_update(optimizer):
    (old_x, _), (x, y) = toy(0), toy(1)
    old_x[:, 3:] = 0
    model = mlp(kc.ConceptorAidedBackprop(l2=0), shared=True, optimizer=optimizer(0.1))
    model.consolidate(old_x, verbose=0)
    model.begin_task()
    free_twin = kc.strip(model)
    free_twin.compile(optimizer(0.1), model.loss)
    before = matrix(model.layers[0])
    for each in (model, free_twin):
        each.train_on_batch(x, y)
    expected = (np.eye(7) - conceptor(with_one(old_x))) @ (matrix(free_twin.layers[0]) - before)
    assert np.abs(expected).max() > 1e-3
    assert_allclose(matrix(model.layers[0]) - before, expected, atol=1e-5)


@pytest.mark.tensorflow_only
@pytest.mark.eager
def test_two_sided_is_the_rise_in_loss_of_a_linear_model():
    x = (toy(n=500)[0] * [3, 2, 1, 1, 0.1, 0] + 1).astype("float32")
    method = kc.TwoSidedRegularizer(gamma=0.5, num_probes=1024)
    model = kc.ConceptorSequential([keras.Input((6,)), *block(1, method, None)])
    model.compile("sgd", "mse")
    y = answers(model, x)
    model.consolidate(x, verbose=0)
    model.begin_task()
    nudge(model.layers[0])
    rise = np.mean((answers(model, x) - y) ** 2)
    assert float(model.layers[1].sites[0].penalty()) == pytest.approx(rise, rel=0.1)
    # From 512 random probes, which gives a standard error of 6%.
    assert kc.drift(model).total == pytest.approx(rise, rel=0.2)


@pytest.mark.tensorflow_only
@pytest.mark.eager
def test_two_sided_pulls_a_dead_unit_back():
    model = kc.ConceptorSequential([keras.Input((6,)), *block(1, kc.TwoSidedRegularizer())])
    model.compile(keras.optimizers.SGD(1e-4), "mse")
    dense, x = model.layers[0], toy()[0]
    dense.bias.assign(np.ones(1, "float32"))
    model.consolidate(x, verbose=0)
    model.begin_task()
    dense.bias.assign(np.full(1, -12, "float32"))
    assert not answers(model, x).any()
    model.train_on_batch(x, np.zeros((len(x), 1)))
    assert np.array(dense.bias)[0] > -12 + 1e-5


@pytest.mark.tensorflow_only
@pytest.mark.eager
def test_the_memory_holds_the_or_of_each_tasks_conceptor():
    model, inputs, outputs = mlp(kc.ConceptorRegularizer()), [], []
    for seed, n in ((0, 70), (1, 3)):
        x, y = toy(seed, n)
        learn(model, x, y)
        inputs.append(with_one(x))
        outputs.append(np.maximum(inputs[-1] @ matrix(model.layers[0]), 0))
    assert_allclose(model.layers[1].conceptor.matrix, conceptor(*outputs), atol=1e-4)
    assert_allclose(model.layers[1].input_conceptor.matrix, conceptor(*inputs), atol=1e-4)


@pytest.mark.tensorflow_only
@pytest.mark.eager
def test_weight_and_decay_scale_what_tasks_count():
    model, first, second = mlp(), toy(0, 90)[0], toy(1, 90)[0]
    model.consolidate(first, verbose=0, weight=2)
    curvature = model.layers[1].sites[0].energy("curvature").sum()
    model.begin_task()
    model.consolidate(second, verbose=0, weight=1e-4, decay=0.25)
    expected = conceptor(0.5**0.5 * with_one(first), 0.01 * with_one(second))
    assert_allclose(model.layers[1].input_conceptor.matrix, expected, atol=1e-4)
    assert model.layers[1].sites[0].energy("curvature").sum() == pytest.approx(
        curvature / 4, rel=0.01
    )


@pytest.mark.tensorflow_only
@pytest.mark.eager
def test_the_random_increment_lies_in_the_free_space():
    model = mlp(kc.ConceptorRegularizer())
    model.layers[0].bias.assign(np.array([9.0] * 4 + [-99.0] * 4, "float32"))
    model.consolidate(5 * toy()[0], verbose=0)
    before = matrix(model.layers[0])
    model.begin_task()
    size = np.abs(matrix(model.layers[0]) - before).mean(axis=0)
    assert size[4:].min() > 10 * size[:4].max() > 0


@pytest.mark.parametrize("method", METHODS)
def test_config_round_trip(method):
    original = method(l2=0.25, increment_regularizer="l1")
    copy = keras.regularizers.deserialize(keras.regularizers.serialize(original))
    assert type(copy) is method and copy.l2 == 0.25
    assert isinstance(copy.increment_regularizer, keras.regularizers.L1)
    assert copy.get_config() == original.get_config()


def old_and_new_accuracy(method, digits, **options):
    tasks = kc.scenarios.permuted(digits.flat(), 2)
    model = mlp(method, (64, 64), 196, 10, optimizer=keras.optimizers.Adam(3e-3), **options)
    learn(model, *tasks[0].train, epochs=4)
    kc.begin_task(model)
    fit(model, *tasks[1].train, epochs=5)
    return [score(model, *task.test, index) for index, task in enumerate(tasks)]


@pytest.mark.jax_only
@pytest.mark.parametrize(
    ("shared", "cases"),
    [
        (False, [(kc.ConceptorRegularizer(gamma=0.3), keras.Sequential)]),
        (True, [(method(), kc.ConceptorSequential) for method in METHODS[1:]]),
    ],
)
@pytest.mark.slow
def test_old_digits_survive_with_each_method_and_not_without(digits, shared, cases):
    lost = old_and_new_accuracy(kc.ConceptorRegularizer(gamma=0, l2=0), digits, shared=shared)
    for method, cls in cases:
        kept = old_and_new_accuracy(method, digits, shared=shared, cls=cls)
        assert min(kept) > 80
        assert lost[0] < kept[0] - 8


@pytest.mark.tensorflow_only
@pytest.mark.eager
def test_the_random_increment_spares_a_layer_whose_normalization_magnifies_it():
    x = toy(n=256)[0]
    dense, norm = keras.layers.Dense(8), keras.layers.BatchNormalization(epsilon=1e-8)
    stock = keras.Sequential([keras.Input((6,)), dense, norm, kc.TaskHeads(8)])
    dense.kernel.assign(np.array(dense.kernel) * [0, 1, 1, 1, 1, 1, 1, 1])
    norm.moving_variance.assign(np.array([0, 1, 1, 1, 1, 1, 1, 1], "float32"))
    model = kc.protect(stock)
    model.consolidate(x, verbose=0)
    before = answers(model, x)
    model.begin_task()
    assert 0 < np.mean((answers(model, x, 0) - before) ** 2) < 0.01 * before.var()
