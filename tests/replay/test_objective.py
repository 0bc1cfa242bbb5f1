"""One output for all: new classes, and many small updates, at the default setting."""

import keras
import numpy as np
import pytest
from helpers import answers, fit, logits_loss
from keras import layers

import keras_conceptor as kc
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay.memory import memory_of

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


@pytest.mark.parametrize("case", ["added", "one_hot", "there_already", "few_old"])
def test_new_classes_join_the_old_ones(case, digits, seven_classes):
    data = digits.flat()
    old, new = kc.scenarios.split_by_class(data, [list(range(7)), [7, 8, 9]], relabel=False)
    (old_x, old_y), (x, y), y_test = old.train, new.train, data.y_test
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


def test_a_new_label_among_labels_that_do_not_exclude_each_other(digits):
    data = digits.flat()
    old, new = kc.scenarios.split_by_class(data, [list(range(4)), [4]], relabel=False)
    model = learned(old.train[0], np.eye(4)[old.train[1]], 4, "sigmoid", "binary_crossentropy")
    before = score(model, *old.test)
    model = kc.add_classes(model, 1, old_labelled=True)
    fit(model, new.train[0], np.eye(5)[new.train[1]], 12, 64)
    assert score(model, *old.test) > before - 6 and score(model, *new.test) > 80


@pytest.mark.parametrize(
    ("updates", "size", "epochs", "least"),
    [(100, 30, 10, 80), (12, 250, 5, 80)],
    ids=["a handful of rows", "about as many rows as inputs"],
)
@pytest.mark.slow
def test_small_updates_do_not_wear_the_first_task_away(updates, size, epochs, least, digits):
    old, new = kc.scenarios.permuted(digits.flat(), 2)
    model, (x, y) = learned(*old.train, 10), new.train
    before = score(model, *old.test)
    for rows in np.arange(updates * size).reshape(updates, size):
        fit(model, x[rows], y[rows], epochs, 64)
        model.consolidate(x[rows], verbose=0)
    assert score(model, *old.test) > before - 2 and score(model, *new.test) > least


def curve(start, rows=512):
    x = np.random.default_rng(start).uniform(start, start + 1, (rows, 2)).astype("float32")
    return x, np.sin(2 * x[:, :1]) + x[:, 1:]


def updated_curve(data, loss="mse", method=None, **options):
    """The last steps at this rate are far from the optimum."""
    stack = [keras.Input((2,)), layers.Dense(24, "tanh"), layers.Dense(1)]
    model = kc.protect(keras.Sequential(stack), method, trained=False)
    model.compile(keras.optimizers.Adam(0.03), loss)
    fit(model, *curve(0), 20, 64)
    model.consolidate(curve(0)[0], verbose=0)
    before = answers(model, curve(0)[0])
    model.compile(keras.optimizers.Adam(0.1), loss)
    logs = fit(model, *data, 8, 64, **options)
    return model, logs, np.mean((answers(model, curve(0)[0]) - before) ** 2)


@pytest.mark.filterwarnings("ignore::keras_conceptor.DriftWarning")
@pytest.mark.parametrize("loss", ["mse", "huber"])
def test_a_regression_ends_at_the_best_output_layer_for_old_and_new(loss):
    def errors(method):
        keras.utils.set_random_seed(0)
        model, logs, change = updated_curve(curve(1), loss, method, validation_data=curve(1))
        assert logs["val_loss"][-1] == pytest.approx(model.evaluate(*curve(1), verbose=0), rel=1e-3)
        return change + np.mean((answers(model, curve(1)[0]) - curve(1)[1]) ** 2)

    assert errors(None) < 0.5 * errors(kc.TwoSidedRegularizer(refit=False))


@pytest.mark.filterwarnings("ignore::keras_conceptor.DriftWarning")
def test_the_refit_keeps_what_was_learned_under_a_loss_with_a_kink(digits):
    old = digits.flat().x_train[:2000]
    new = 1 - old[:, ::-1]

    def error(method):
        keras.utils.set_random_seed(0)
        stack = [keras.Input((196,)), *(layers.Dense(n, "relu") for n in (64, 24, 64))]
        stack.append(layers.Dense(196))
        model = kc.protect(keras.Sequential(stack), method, trained=False)
        model.compile(keras.optimizers.Adam(0.003), "mae")
        fit(model, old, old, 4, 50)
        model.consolidate(old, verbose=0)
        fit(model, new, new, 10, 50)
        return sum(np.abs(answers(model, x) - x).mean() for x in (old, new))

    assert error(None) < 1.02 * error(kc.TwoSidedRegularizer(refit=False))


@pytest.mark.filterwarnings("ignore::keras_conceptor.DriftWarning")
def test_rows_that_are_split_off_for_validation_teach_nothing():
    x, y = curve(1)
    model, logs, _ = updated_curve((x, np.vstack([y[:384], y[384:] + 10])), validation_split=0.25)
    assert np.abs(answers(model, x) - y).mean() < 0.5 and logs["val_loss"][-1] > 90


CENTRES = 4.5 * np.eye(5, 8)


def blobs(classes, rows=400, seed=1):
    rng = np.random.default_rng(seed)
    y = rng.choice(classes, rows)
    return (CENTRES[y] + rng.normal(size=(rows, 8))).astype("float32"), y


def consolidated(model, loss, x, y, epochs=10, rate=0.02, **options):
    model = kc.protect(keras.Sequential(model) if isinstance(model, list) else model, trained=False)
    model.compile(keras.optimizers.Adam(rate), loss)
    fit(model, x, y, epochs, 100)
    model.consolidate(x, y, verbose=0, **options)
    return model


def test_probabilities_follow_how_common_each_class_is():
    """The classes have the same inputs, so only their counts can tell them apart."""
    x = blobs([0], 1000)[0]
    model = consolidated(
        [keras.Input((8,)), layers.Dense(2)], logits_loss(), x[:800], 1 * (np.arange(800) % 4 == 0)
    )
    model = kc.add_classes(model, 1)
    fit(model, x[800:], np.full(200, 2), 10, 100)
    assert np.mean(keras.ops.softmax(model(x)), axis=0) == pytest.approx([0.6, 0.2, 0.2], abs=0.04)


def test_a_class_of_four_rows_outlasts_the_next_update():
    model = consolidated(
        [keras.Input((8,)), layers.Dense(3)], logits_loss(), *blobs([0, 1, 2], 100), 60
    )
    for label, rows in ((3, 4), (4, 40)):
        model = kc.add_classes(model, 1)
        fit(model, *blobs([label], rows), 10)
        model.consolidate(*blobs([label], rows), verbose=0)
    assert (
        score(model, *blobs([3], seed=2)) > 80 and score(model, *blobs([0, 1, 2, 4], seed=2)) > 95
    )


def test_the_classes_are_still_known_after_grow():
    stack = [keras.Input((8,)), layers.Dense(12, "relu", name="hidden"), layers.Dense(3)]
    model = kc.add_classes(
        kc.grow(consolidated(stack, logits_loss(), *blobs([0, 1, 2])), "hidden", 4), 2
    )
    model.compile(keras.optimizers.Adam(1e-5), logits_loss())
    fit(model, *blobs([3, 4]), 1, 100)
    assert score(model, *blobs(range(5), seed=2)) > 88


@pytest.mark.parametrize("how", ["frozen", "constrained", "turned off"])
def test_the_refit_leaves_some_layers_alone(how):
    limit = keras.constraints.MaxNorm(9) if how == "constrained" else None
    stack = [
        keras.Input((8,)),
        layers.Dense(8),
        layers.Dense(3, kernel_constraint=limit, name="out"),
    ]
    model = kc.protect(keras.Sequential(stack), kc.TwoSidedRegularizer(refit=how != "turned off"))
    model.compile(keras.optimizers.SGD(0.0), logits_loss())
    model.consolidate(*blobs([0, 1]), verbose=0)
    model.get_layer("out").trainable, before = how != "frozen", answers(model, CENTRES)
    fit(model, *blobs([2], 100), 1, 100)
    assert answers(model, CENTRES) == pytest.approx(before, abs=1e-5)


def test_a_class_and_a_box():
    def targets(x, y):
        return {"kind": y, "box": x[:, :2] / 2}

    inputs, old, new = keras.Input((8,)), blobs([0, 1, 2]), blobs([3, 4])
    hidden = layers.Dense(24, "relu")(inputs)
    outputs = {"box": layers.Dense(2)(hidden), "kind": layers.Dense(3)(hidden)}
    losses = {"box": "mse", "kind": logits_loss()}
    model = consolidated(keras.Model(inputs, outputs), losses, old[0], targets(*old), 20)
    model = kc.add_classes(model, 2, "kind")
    fit(model, new[0], targets(*new), 10, 100)
    x, y = blobs(range(5), seed=2)
    found = answers(model, x)
    assert np.mean(found["kind"].argmax(1) == y) > 0.95
    assert np.mean((found["box"] - x[:, :2] / 2) ** 2) < 0.1 * x[:, :2].var() / 4


def tagged(count, kinds, marked):
    """Words from 30 on are names, ten to a kind. Kinds that are not `marked` are tagged 0."""
    rng = np.random.default_rng(count)
    x, is_name = rng.integers(1, 30, (count, 20)), rng.random((count, 20)) < 0.3
    x[is_name] = rng.integers(30, 30 + 10 * kinds, is_name.sum())
    x *= np.arange(20) < rng.integers(5, 21, (count, 1))
    y = np.where(x >= 30, (x - 20) // 10, 0)
    return x, np.where(np.isin(y, marked), y, 0)


@pytest.mark.filterwarnings("ignore::keras_conceptor.DriftWarning")
@pytest.mark.parametrize("old_labelled", [False, True])
@pytest.mark.parametrize("kind", ["tags", "labels"])
def test_old_classes_that_new_data_never_marks(kind, old_labelled):
    """They are kept, unless the user says that they are really absent, and the new data is more."""

    def data(count, kinds, marked):
        x, y = tagged(count, kinds, marked)
        return (
            (x, y)
            if kind == "tags"
            else (x[:, :4], 1.0 * (y[:, :4, None] == np.arange(1, kinds + 1)).any(1))
        )

    stack = [
        keras.Input((20 if kind == "tags" else 4,), dtype="int32"),
        layers.Embedding(60, 8, mask_zero=True),
    ]
    if kind == "tags":
        stack, loss = [*stack, layers.Dense(3, "softmax")], "sparse_categorical_crossentropy"
    else:
        stack, loss = [*stack, layers.GlobalAveragePooling1D(), layers.Dense(2, "sigmoid")], "bce"
    model = consolidated(stack, loss, *data(400, 2, [1, 2]), 25, 0.05, weight=0.2)
    model = kc.add_classes(model, 1, old_labelled=old_labelled)
    fit(model, *data(500, 3, [3]), 15, 100)
    x, y = data(300, 3, [1, 2, 3])
    said = answers(model, x)
    said, y = (
        (np.eye(4)[each][..., 1:] for each in (said.argmax(-1), y)) if kind == "tags" else (said, y)
    )
    found = np.sum((said > 0.5) * y, axis=tuple(range(y.ndim - 1))) / y.sum(
        axis=tuple(range(y.ndim - 1))
    )
    assert found[2] > 0.9 and (found[:2].min() > 0.9) != old_labelled


def test_labels_that_number_new_classes_from_zero_are_refused():
    model = consolidated([keras.Input((8,)), layers.Dense(3)], logits_loss(), *blobs([0, 1, 2]), 1)
    model, (x, y) = kc.add_classes(model, 2), blobs([3, 4], 64)
    before = answers(model, x)
    for data in ((x, y - 3), (iter([(x, y - 3)] * 2).__iter__(), None)):
        with pytest.raises(ValueError, match="Add 3 to the labels"):
            model.fit(
                data[0] if data[1] is not None else (each for each in data[0]), data[1], verbose=0
            )
        assert np.array_equal(answers(model, x), before)


@pytest.mark.filterwarnings("ignore::keras_conceptor.UnguardedWeightsWarning")
@pytest.mark.parametrize("is_nested", [True, False])
def test_behind_a_frozen_trunk_the_memory_is_of_its_features(is_nested, tmp_path):
    def pictures(classes, seed=1):
        """Random signs, which the trunk takes off, so that no Gaussian of pixels is like them."""
        x, y = blobs(classes, seed=seed)
        signs = np.random.default_rng(seed).choice([-1, 1], (len(x), 6, 6, 8))
        return ((x[:, None, None] + 5) * signs).astype("float32"), y

    picking = np.hstack([np.eye(8), -np.eye(8)]) / 3
    trunk = [
        layers.Conv2D(
            16,
            1,
            activation="relu",
            kernel_initializer=keras.initializers.Constant(picking.tolist()),
            trainable=False,
            name="trunk",
        )
    ]
    trunk = (
        [keras.Sequential([keras.Input((6, 6, 8)), *trunk], name="outer")] if is_nested else trunk
    )
    stack = [
        layers.GlobalAveragePooling2D(),
        layers.Dropout(0.1),
        layers.Dense(16, "tanh"),
        layers.Dense(3),
    ]
    model = consolidated(
        [keras.Input((6, 6, 8)), *trunk, *stack], logits_loss(), *pictures([0, 1, 2]), 30
    )
    assert memory_of(Protection.of(model)).components[0].mean.shape == (16,)
    model.save(tmp_path / "model.keras")
    model = kc.add_classes(keras.saving.load_model(tmp_path / "model.keras"), 2)
    assert kc.update(model, *pictures([3, 4]), epochs=15, batch_size=90, verbose=0).passed
    assert score(model, *pictures(range(5), 2)) > 90

    model.layers[0].trainable = True
    model.compile(keras.optimizers.Adam(1e-4), logits_loss())
    fit(model, *pictures([3, 4]), 2, 100)
    model.consolidate(*pictures([3, 4]), verbose=0)
    assert score(model, *pictures(range(5), 2)) > 90
    assert memory_of(Protection.of(model)).components[0].mean.shape == (6 * 6 * 8,)


def stamped(count, seed):
    """Each class is a small pattern at any place, which no Gaussian of the pixels can draw."""
    stamps = np.random.default_rng(0).choice([-1.0, 1.0], (8, 3, 3))
    rng, y = np.random.default_rng(seed), np.arange(count) % 8
    x = rng.normal(0, 0.5, (count, 12, 12, 1)).astype("float32")
    for image, label, (top, left) in zip(x, y, rng.integers(10, size=(count, 2)), strict=True):
        image[top : top + 3, left : left + 3, 0] += stamps[label]
    return x, y


@pytest.mark.filterwarnings("ignore::keras_conceptor.DriftWarning")
@pytest.mark.slow
def test_steps_of_new_classes_stay_in_balance_where_samples_are_poor():
    (x, y), test = stamped(2400, 1), stamped(1600, 2)
    stack = [layers.Conv2D(24, 3, activation="relu"), layers.GlobalMaxPooling2D(), layers.Dense(4)]
    model = kc.protect(keras.Sequential([keras.Input(x.shape[1:]), *stack]), trained=False)
    model.compile(keras.optimizers.Adam(0.01), logits_loss())
    fit(model, x[y < 4], y[y < 4], 8, 60)
    for start, end in ((0, 4), (4, 6)):
        old, new = (y >= start) & (y < end), (y >= end) & (y < end + 2)
        model.consolidate(x[old], y[old], verbose=0)
        model = kc.add_classes(model, 2)
        fit(model, x[new], y[new], 8, 60)
    counts = np.bincount(answers(model, test[0]).argmax(axis=1))
    assert score(model, *test) > 80 and counts.min() > 150 and counts.max() < 250

    def sent_with(*batch):
        return Protection.of(model).session.feed(batch, len(batch[0]))

    assert not sent_with(x[new][:60], y[new][:60]).replayed  # Samples would count nothing.
    for steps in (2, 1):  # An old class brings them back, in the middle of an execution too.
        kc.rollback(model)
        model = kc.add_classes(model, 2)
        model.compile(keras.optimizers.Adam(0.01), logits_loss(), steps_per_execution=steps)
        fit(model, x[:240][np.argsort(-y[:240])], np.sort(y[:240])[::-1], 1, 60)
        assert sent_with(x[new][:60], y[new][:60]).replayed
    model.consolidate(x[new], y[new], verbose=0)
    fit(model, x[:60] / 2, y[:60], 1, 60)
    assert sent_with(x[:60] / 2, y[:60]).extras.replay_weight > 0.3
