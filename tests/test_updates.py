"""One output for all: new classes, and many small updates, at the default setting."""

import copy

import keras
import numpy as np
import pytest
from helpers import answers, fit, learn, logits_loss, mlp
from keras import layers

import keras_conceptor as kc
from keras_conceptor.algebra import discriminant
from keras_conceptor.observation import losses
from keras_conceptor.replay import bank, catching_up, outputs, planning

pytestmark = pytest.mark.jax_only


def learned(x, y, units, activation=None, loss=None):
    stack = [keras.Input((196,)), layers.Dense(48, "relu"), layers.Dense(units, activation)]
    model = kc.protect(keras.Sequential(stack), trained=False)
    model.compile(keras.optimizers.Adam(0.003), loss or logits_loss(), metrics=["accuracy"])
    fit(model, x, y, 6, 64)
    model.consolidate(x, verbose=0)
    return model


def score(model, x, y):
    return kc.scenarios.accuracy(answers(model, x), y)


@pytest.fixture(scope="module")
def seven_classes(digits):
    """Shared, since `add_classes` makes a copy."""
    keras.utils.set_random_seed(0)
    (old,) = kc.scenarios.split_by_class(digits.flat(), [list(range(7))], relabel=False)
    return learned(*old.train, 7)


@pytest.mark.parametrize("case", ["added", "one_hot", "there_already", "few_old", "no_draws"])
def test_new_classes_join_the_old_ones(case, digits, seven_classes, monkeypatch):
    data = digits.flat()
    old, new = kc.scenarios.split_by_class(data, [list(range(7)), [7, 8, 9]], relabel=False)
    (old_x, old_y), (x, y), y_test = old.train, new.train, data.y_test
    if case == "no_draws":
        monkeypatch.setattr(planning, "MAX_DISTANCE", 0)
    if case == "few_old":
        x, y = np.vstack([x, old_x[:20]]), np.concatenate([y, old_y[:20]])
    if case == "one_hot":
        model = learned(old_x, np.eye(7)[old_y], 7, "softmax", "categorical_crossentropy")
        y, y_test = np.eye(10)[y], np.eye(10)[y_test]
    else:
        model = learned(old_x, old_y, 10) if case == "there_already" else seven_classes
    before = score(model, *old.test)
    if case != "there_already":
        with pytest.raises(ValueError, match=r"add_classes\(model, 3\)"):
            fit(model, x, y)
        model = kc.add_classes(model, 3)
    logs = fit(model, x, y, 12, 64, validation_data=(data.x_test, y_test))
    # Plain training ends with none of the old classes.
    assert score(model, *old.test) > before - 10 and score(model, *new.test) > 75
    served = score(kc.strip(model), data.x_test, data.y_test)
    assert 100 * logs["val_accuracy"][-1] == pytest.approx(served, abs=0.1)


@pytest.mark.filterwarnings("ignore::keras_conceptor.DriftWarning")
def test_new_classes_are_learned_at_a_rate_too_low_for_the_output_layer(digits, seven_classes):
    old, new = kc.scenarios.split_by_class(digits.flat(), [list(range(7)), [7, 8]], relabel=False)
    before, model = score(seven_classes, *old.test), kc.add_classes(seven_classes, 2)
    model.compile(keras.optimizers.Adam(1e-5), logits_loss())
    fit(model, *new.train, 1, 64, class_weight={7: 1.0, 8: 2.0})
    assert score(model, *new.test) < 20  # Weights of the user's own leave the layer to training.
    fit(model, *new.train, 1, 64)
    assert score(model, *old.test) > before - 10 and score(model, *new.test) > 75


@pytest.mark.filterwarnings("ignore::keras_conceptor.DriftWarning")
def test_a_layer_that_has_not_learned_is_solved_whatever_a_discriminant_says(
    digits, seven_classes, monkeypatch
):
    monkeypatch.setattr(catching_up, "_lags", lambda *_: False)
    monkeypatch.setattr(discriminant, "balancing", lambda *_: 0)
    old, new = kc.scenarios.split_by_class(digits.flat(), [list(range(7)), [7, 8]], relabel=False)
    before, model = score(seven_classes, *old.test), kc.add_classes(seven_classes, 2)
    model.compile(keras.optimizers.Adam(1e-5), logits_loss())
    fit(model, *new.train, 1, 64)
    assert score(model, *old.test) > before - 10 and score(model, *new.test) > 75


@pytest.mark.filterwarnings("ignore::keras_conceptor.DriftWarning")
def test_the_last_step_does_not_tip_the_balance_to_the_new_classes(digits, seven_classes):
    old, new = kc.scenarios.split_by_class(digits.flat(), [list(range(7)), [7, 8]], relabel=False)
    before, model = score(seven_classes, *old.test), kc.add_classes(seven_classes, 2)
    bias = model.layers[-2].bias

    class Tip(keras.callbacks.Callback):
        steps = 0

        def on_train_batch_end(self, batch, logs=None):
            self.steps += 1
            if self.steps == 12 * self.params["steps"] and self.model is not None:
                bias.assign(np.array(bias) + 4.0 * (np.arange(9) >= 7))

    fit(model, *new.train, 12, 64, callbacks=[Tip()])
    assert score(model, *old.test) > before - 6 and score(model, *new.test) > 80


def test_balancing_finds_the_offsets_of_true_log_odds_and_leaves_absent_classes():
    rng, offsets = np.random.default_rng(0), np.array([2.0, -1.0, 0.0, -20.0])
    labels, means = np.arange(30_000) % 3, np.eye(4, 3)
    x = means[labels] + rng.normal(size=(len(labels), 3))
    weights = np.array([1.0, 1.0, 3.0])[labels]
    found = discriminant.balancing(x @ means.T + offsets, labels, weights)
    assert (found + offsets)[1:3] - (found + offsets)[0] == pytest.approx([0, np.log(3)], abs=0.05)
    assert found[3] == 0


@pytest.mark.filterwarnings("ignore::keras_conceptor.DriftWarning")
def test_fit_warns_if_the_budget_had_no_room_for_the_old_classes(monkeypatch):
    monkeypatch.setattr(planning, "MAX_DISTANCE", -1)
    x, y = curve(0, 64)[0], np.arange(64) % 2
    stack = [keras.Input((2,)), layers.Dense(64, "relu"), layers.Dense(2)]
    model = kc.protect(keras.Sequential(stack), total_mb=0.1)
    model.compile("adam", logits_loss())
    model.consolidate(x, y, verbose=0)
    with pytest.warns(UserWarning, match="not be kept in balance.*total_mb"):
        fit(kc.add_classes(model, 1), x, 0 * y + 2, 1)


def test_a_new_label_among_labels_that_do_not_exclude_each_other(digits):
    data = digits.flat()
    old, new = kc.scenarios.split_by_class(data, [list(range(4)), [4]], relabel=False)
    model = learned(old.train[0], np.eye(4)[old.train[1]], 4, "sigmoid", "binary_crossentropy")
    before = score(model, *old.test)
    model = kc.add_classes(model, 1)
    fit(model, new.train[0], np.eye(5)[new.train[1]], 12, 64)
    assert score(model, *old.test) > before - 6 and score(model, *new.test) > 80


@pytest.mark.parametrize(
    ("updates", "size", "epochs", "least"),
    [(25, 30, 10, 65), (12, 250, 5, 80)],
    ids=["a handful of rows", "about as many rows as inputs"],
)
def test_small_updates_do_not_wear_the_first_task_away(updates, size, epochs, least, digits):
    old, new = kc.scenarios.permuted(digits.flat(), 2)
    model, (x, y) = learned(*old.train, 10), new.train
    before = score(model, *old.test)
    for rows in np.arange(updates * size).reshape(updates, size):
        fit(model, x[rows], y[rows], epochs, 64)
        model.consolidate(x[rows], verbose=0)
    assert score(model, *old.test) > before - 2 and score(model, *new.test) > least


@pytest.mark.parametrize(("rows", "weighted"), [(30, False), (30, True), (2000, False)])
def test_the_draws_of_a_small_update_learn_their_labels(
    rows, weighted, digits, seven_classes, monkeypatch
):
    (data,) = kc.scenarios.split_by_class(digits.flat(), [list(range(7))], relabel=False)
    (x, y), model = (each[:rows] for each in data.train), copy.deepcopy(seven_classes)
    taught, plan = [], outputs.for_shared_head
    monkeypatch.setattr(
        outputs, "for_shared_head", lambda *given: taught.append(given[-1]) or plan(*given)
    )
    fit(model, x, y, 1, 64, sample_weight=np.ones(rows) if weighted else None)
    assert [each is not None for each in taught] == [rows == 30 and not weighted]


@pytest.mark.filterwarnings("ignore::keras_conceptor.DriftWarning")
@pytest.mark.parametrize(("is_soft", "added"), [(False, 0), (True, 0), (False, 3)])
def test_on_faithful_draws_the_noise_of_the_last_steps_is_solved_away(is_soft, added):
    rng, y = np.random.default_rng(0), np.arange(600) % 3
    old, new = rng.normal(0, 1, (2, 3, 196))[:, y] + rng.normal(0, 0.05, (2, 600, 196))
    model = learned(old, np.eye(3)[y], 3, "softmax", "categorical_crossentropy")
    model = kc.add_classes(model, added) if added else model
    last, epochs = model.layers[-2], 4 if added else 1

    class Stumble(keras.callbacks.Callback):
        """Mixes up the first three classes at the last step."""

        steps = 0

        def on_train_batch_end(self, batch, logs=None):
            self.steps += 1
            if self.steps == 10 * epochs and self.model is not None:
                last.kernel.assign(np.array(last.kernel)[:, [2, 0, 1, *range(3, 3 + added)]])

    targets = np.eye(3 + added)[y + added]
    fit(model, new, targets * 0.7 + 0.1 if is_soft else targets, epochs, 64, callbacks=[Stumble()])
    assert (min(score(model, old, y), score(model, new, y + added)) > 99) != is_soft


def curve(start, rows=512):
    x = np.random.default_rng(start).uniform(start, start + 1, (rows, 2)).astype("float32")
    return x, np.sin(2 * x[:, :1]) + x[:, 1:]


def updated_curve(data, **options):
    """The last steps at this rate are far from the optimum."""
    stack = [keras.Input((2,)), layers.Dense(24, "tanh"), layers.Dense(1)]
    model = kc.protect(keras.Sequential(stack), trained=False)
    model.compile(keras.optimizers.Adam(0.03), "mse")
    fit(model, *curve(0), 20, 64)
    model.consolidate(curve(0)[0], verbose=0)
    before = answers(model, curve(0)[0])
    model.compile(keras.optimizers.Adam(0.1), "mse")
    logs = fit(model, *data, 8, 64, **options)
    return model, logs, np.mean((answers(model, curve(0)[0]) - before) ** 2)


@pytest.mark.filterwarnings("ignore::keras_conceptor.DriftWarning")
def test_a_regression_ends_at_the_best_output_layer_for_old_and_new(monkeypatch):
    model, logs, change = updated_curve(curve(1), validation_data=curve(1))
    error = np.mean((answers(model, curve(1)[0]) - curve(1)[1]) ** 2)
    assert logs["val_loss"][-1] == pytest.approx(error, rel=1e-3)
    monkeypatch.setattr(planning, "_least_squares", lambda *_: [])
    keras.utils.set_random_seed(0)
    _, logs, unsolved = updated_curve(curve(1), validation_data=curve(1))
    assert change + error < 0.5 * (unsolved + logs["val_loss"][-1])


@pytest.mark.filterwarnings("ignore::keras_conceptor.DriftWarning")
def test_rows_that_are_split_off_for_validation_teach_nothing():
    x, y = curve(1)
    model, logs, _ = updated_curve((x, np.vstack([y[:384], y[384:] + 10])), validation_split=0.25)
    assert np.abs(answers(model, x) - y).mean() < 0.5 and logs["val_loss"][-1] > 90


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        ("mse", True),
        (lambda y, z: 7 * keras.ops.sum((y - z) ** 2, axis=-1), True),
        ("mae", False),
        ("huber", False),
        (lambda y, z: keras.ops.mean((y - z) ** 2 * np.float32([1, 9]), axis=-1), False),
    ],
)
def test_only_squared_error_is_solved(loss, expected):
    model = keras.Sequential([keras.Input((2,)), layers.Dense(2)])
    model.compile("sgd", loss)
    assert losses.is_squared_error(model, curve(0)[0]) is expected


@pytest.mark.parametrize(
    "change", ["none", "shuffled pixels", "shifted", "scaled", "other classes", "few", "old head"]
)
def test_a_new_head_on_the_same_inputs_rehearses_those(digits, change, monkeypatch):
    data, order = digits.flat(), np.random.default_rng(0).permutation(len(digits.y_train))
    x, y = (data.x_train - data.x_train.mean(axis=0))[order], data.y_train[order]
    model = mlp(widths=(16,), dim=196, classes=2)
    learn(model, x[::2], y[::2] % 2, batch_size=500)
    rows = {"other classes": y < 5, "few": np.arange(len(y)) < 200}.get(change, slice(1, None, 2))
    changed = {"shuffled pixels": np.roll(x, 50, axis=1), "shifted": x + 0.1, "scaled": 2 * x}
    new = changed.get(change, x)[rows].astype(np.float32)

    rehearsed, fill = [], bank.Rehearsal.fill
    monkeypatch.setattr(
        bank.Rehearsal, "fill", lambda it, *given: (rehearsed.extend(given[0][0]), fill(it, *given))
    )
    model.begin_task(0 if change == "old head" else None)
    fit(model, new, (y[rows] > 2).astype(int), batch_size=500)
    real = {row.tobytes() for row in new}
    assert any(row.tobytes() in real for row in rehearsed) == (change == "none")
