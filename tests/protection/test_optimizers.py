"""Every optimizer learns the next task, keeps the last, and keeps its settings."""

import functools

import keras
import numpy as np
import pytest
from helpers import (
    answers,
    assert_same,
    fit,
    learn,
    mlp,
    rival,
    score,
    shared_out,
    toy,
    values,
)
from keras import optimizers
from numpy.testing import assert_allclose

import keras_conceptor as kc

X, Y = toy()
TASKS = [rival(seed) for seed in range(3)]
HAS_MULTI = hasattr(optimizers, "MultiOptimizer")
RATES = {
    "Adadelta": 3.0,
    "Adafactor": 0.03,
    "Adagrad": 0.1,
    "Ftrl": 0.1,
    "Lion": 0.003,
    "SGD": 0.05,
}
HALVE = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)


def per_group(default, hidden):
    return optimizers.MultiOptimizer(optimizers.OptimizerMap(default, {".*hidden_0/.*": hidden}))


def shipped(name):
    if name == "LossScaleOptimizer":
        return optimizers.LossScaleOptimizer(optimizers.Adam(0.01))
    if name == "MultiOptimizer":
        return per_group(optimizers.Adam(0.01), optimizers.SGD(0.05))
    return getattr(optimizers, name)(RATES.get(name, 0.01))


MAKERS = {
    name: functools.partial(shipped, name)
    for name, cls in sorted(vars(optimizers).items())
    if isinstance(cls, type) and issubclass(cls, keras.Optimizer) and cls is not keras.Optimizer
}
MAKERS["overwriting"] = lambda: optimizers.Adam(
    0.01, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=3
)


def build(optimizer, method=None):
    return mlp(method, widths=(6,), dim=24, optimizer=optimizer)


@pytest.fixture(scope="module")
def first_task():
    keras.utils.set_random_seed(0)
    model = build(optimizers.Adam(0.01))
    learn(model, *TASKS[0], epochs=8)
    return model.get_weights(), score(model, *TASKS[0])


@pytest.mark.parametrize("make", shared_out(MAKERS))
@pytest.mark.slow
def test_learns_a_second_task_and_keeps_the_first(make, first_task):
    model, (weights, before) = build(make()), first_task
    model.set_weights(weights)
    fit(model, *TASKS[1], epochs=12)
    assert score(model, *TASKS[1], task=1) > 85
    assert score(model, *TASKS[0], task=0) > before - 6


@pytest.mark.jax_only
def test_ftrl_learns_the_first_task_under_heads():
    model = build(shipped("Ftrl"))
    fit(model, *TASKS[0], epochs=12)
    assert score(model, *TASKS[0]) > 85


def three_tasks(method):
    model, peaks = build(optimizers.AdamW(0.01, weight_decay=0.5), method), []
    for task in TASKS:
        learn(model, *task, epochs=12)
        peaks.append(score(model, *task))
    ends = [score(model, *task, index) for index, task in enumerate(TASKS)]
    return min(peaks), max(np.subtract(peaks, ends))


@pytest.mark.short
def test_three_tasks_under_adamw_are_kept_on_every_back_end():
    learned, lost = three_tasks(kc.TwoSidedRegularizer())
    assert learned > 90 and lost < 3


@pytest.mark.jax_only
def test_those_tasks_are_lost_without_the_penalty():
    assert three_tasks(kc.TwoSidedRegularizer(gamma=0))[1] > 9


@pytest.mark.parametrize(
    "make",
    shared_out(
        [
            lambda: optimizers.SGD(0.1, weight_decay=5.0, use_ema=True, ema_momentum=0.5),
            lambda: optimizers.AdamW(0.1, weight_decay=5.0),
            lambda: optimizers.Lamb(0.1, weight_decay=5.0),
        ]
    ),
)
def test_weight_decay_shrinks_the_increment_and_not_the_frozen_part(make):
    model = mlp(kc.TwoSidedRegularizer(gamma=0), optimizer=make(), loss=lambda y, p: 0 * p)
    model.consolidate(X, verbose=0)
    frozen = np.array(model.layers[0].kernel)
    model.layers[0].kernel.assign(frozen + 0.5)
    fit(model, X, Y, batch_size=2)
    assert_allclose(np.array(model.layers[0].kernel), frozen, atol=1e-4)


@pytest.mark.eager
def test_a_fit_of_no_steps_leaves_the_weights_under_ema():
    model = mlp(optimizer=optimizers.Adam(use_ema=True))
    learn(model, X, Y)
    model.begin_task()
    before = values(model)
    fit(model, X, Y, epochs=2, initial_epoch=2)
    assert_same(values(model), before)


@pytest.mark.tensorflow_only
@pytest.mark.eager
@pytest.mark.skipif("ScheduleFreeAdamW" not in MAKERS, reason="Keras is too old")
def test_an_optimizer_that_copies_the_weights_starts_from_those_that_were_set():
    source, model = mlp(), mlp(optimizer=optimizers.ScheduleFreeAdamW(0.0))
    model.set_weights(source.get_weights())
    fit(model, X, Y)
    assert_allclose(answers(model, X), answers(source, X), atol=1e-4)


def rate_of_next_fit(model):
    fit(model, X[:32], Y[:32])
    return pytest.approx(float(model.optimizer.learning_rate.numpy()))


@pytest.mark.short
@pytest.mark.jax_only
@pytest.mark.eager
def test_a_rate_set_by_hand_stays_and_one_left_by_a_callback_does_not(tmp_path):
    model = mlp()
    optimizer = model.optimizer
    optimizer.learning_rate = 0.02
    model.begin_task("first")
    learn(model, X, Y, callbacks=[HALVE])
    model.begin_task()
    state = {variable.name: np.array(variable) for variable in optimizer.variables}
    assert model.optimizer is optimizer and state.pop("learning_rate") == pytest.approx(0.02)
    assert not any(value.any() for value in state.values())

    learn(model, X, Y, callbacks=[HALVE])
    optimizer.learning_rate = 0.01  # Just what the callback left.
    assert rate_of_next_fit(model) == 0.01
    fit(model, X, Y, callbacks=[HALVE])
    model.save(tmp_path / "model.keras")
    assert float(kc.grow(model, "hidden_0", 1).optimizer.learning_rate.numpy()) == pytest.approx(
        0.01
    )
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert rate_of_next_fit(loaded) == 0.005
    kc.rollback(loaded)
    assert rate_of_next_fit(loaded) == 0.01
    kc.rollback(model)
    optimizer.learning_rate = 1e-5
    assert rate_of_next_fit(model) == 1e-5


@pytest.mark.tensorflow_only
@pytest.mark.eager
@pytest.mark.parametrize("grouped", [False, True] if HAS_MULTI else [False])
def test_what_is_excluded_from_weight_decay_stays_excluded(grouped):
    model = mlp(kc.TwoSidedRegularizer(gamma=0))
    model.layers[-1].l2 = 0
    by_name, by_list = (optimizers.SGD(0.1, weight_decay=5.0) for _ in range(2))
    by_list.exclude_from_weight_decay([model.layers[0].bias, model.layers[-1].bias])
    by_name.exclude_from_weight_decay(var_names=["bias"])
    model.compile(per_group(by_list, by_name) if grouped else by_list, lambda y, p: 0 * p)
    model.consolidate(X, verbose=0)
    model.begin_task(units=5)
    for each in (kc.grow(model, "hidden_0", 2), model):
        weights = [*each.layers[0].weights, *each.layers[-1].trainable_weights]
        for weight in weights:
            weight.assign(np.array(weight) + 1)
        before = list(map(np.array, weights))
        fit(each, X, Y)
        kept = [
            np.allclose(np.array(w), x, atol=1e-5) for w, x in zip(weights, before, strict=True)
        ]
        assert kept == [False, True, False, True]


@pytest.mark.tensorflow_only
@pytest.mark.eager
def test_an_optimizer_of_the_users_own_keeps_its_settings():
    class Signs(keras.Optimizer):
        def __init__(self, learning_rate=0.01, stride=1.0):
            super().__init__(learning_rate=learning_rate)
            self.stride = stride

        def update_step(self, gradient, variable, learning_rate):
            self.assign_sub(variable, self.stride * learning_rate * keras.ops.sign(gradient))

    model = mlp(optimizer=Signs(stride=3.0), extra=[keras.layers.BatchNormalization()])
    model.consolidate(X, verbose=0)  # It freezes a layer, so the optimizer is built again.
    for each in (kc.grow(model, "hidden_0", 2), model):
        each.begin_task()
        before = np.array(each.layers[0].kernel)
        fit(each, X[:32], Y[:32])
        assert np.abs(np.array(each.layers[0].kernel) - before).max() == pytest.approx(0.03, 1e-3)


@pytest.mark.tensorflow_only
@pytest.mark.eager
@pytest.mark.skipif(not HAS_MULTI, reason="Keras is too old")
def test_rates_per_group_survive_a_file_and_growth(tmp_path):
    model = mlp(optimizer=per_group(optimizers.SGD(0.1), optimizers.SGD(0.0)))
    learn(model, X, Y)
    model.save(tmp_path / "model.keras")
    for each in (kc.grow(model, "hidden_0", 2), keras.saving.load_model(tmp_path / "model.keras")):
        each.begin_task()
        before = np.array(each.layers[0].kernel), each.layers[-1].head(1)
        fit(each, X, Y)
        assert_allclose(np.array(each.layers[0].kernel), before[0], atol=1e-7)
        assert not np.allclose(each.layers[-1].head(1), before[1])


def test_the_first_variable_counts_batches_under_loss_scaling_too():
    """The guide's loop that can be started again reads it."""
    model = mlp(optimizer=keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam()))
    for _ in range(2):
        fit(model, *toy(), epochs=2)
        assert int(model.optimizer.variables[0].numpy()) == 4
        model.consolidate(toy()[0], verbose=0)
