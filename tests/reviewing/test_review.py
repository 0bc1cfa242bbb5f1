"""`review` and `update`: sound updates pass, and spoiled ones change nothing."""

import pickle

import keras
import numpy as np
import pytest
from helpers import CENTRES, answers, assert_same, blobs, fit, mlp, tensorflow
from keras import layers

import keras_conceptor as kc
from keras_conceptor.editing.update import choose_decay
from keras_conceptor.observation.batches import Batch
from keras_conceptor.protection.outputs import losses_of
from keras_conceptor.protection.protection import Protection
from keras_conceptor.protection.structure import sites_of
from keras_conceptor.reviewing import changes, holding_out
from keras_conceptor.reviewing.comparing import pair_of
from keras_conceptor.state.output_loss import OutputLoss

pytestmark = pytest.mark.jax_only
QUICK = {"epochs": 4, "batch_size": 90, "verbose": 0}


def trained(**options):
    model = mlp(widths=(16,), optimizer=keras.optimizers.Adam(0.03), **options)
    fit(model, *blobs([0, 1, 2], 360), 6, 90)
    model.consolidate(*blobs([0, 1, 2]), verbose=0)
    return model


@pytest.fixture(scope="module")
def model():
    """Tests that share it must leave it as it was."""
    keras.utils.set_random_seed(0)
    return trained(shared=True)


def rejected(model, *data, **options):
    before, tasks = answers(model, CENTRES)[:, :3], model.num_tasks
    with pytest.raises(kc.UpdateRejected) as caught:
        kc.update(model, *data, **{**QUICK, **options})
    np.testing.assert_allclose(answers(model, CENTRES), before, atol=1e-5)
    assert (model.num_tasks, model.open_task) == (tasks, None) and not caught.value.review.passed
    return caught.value


def test_new_classes_are_kept_and_measured_on_old_data(model):
    wider, old = kc.add_classes(model, 2), blobs([0, 1, 2], seed=2)
    review = kc.update(wider, *blobs([3, 4]), old=old, **{**QUICK, "epochs": 10})
    assert review.passed and wider.num_tasks == 2 and wider.open_task is None
    was, now = (answers(each, old[0]).argmax(1) == old[1] for each in (model, wider))
    kept, learned = review.kept, review.learned
    assert (kept.right_to_wrong, kept.wrong_to_right) == (sum(was & ~now), sum(~was & now))
    assert kept.by_class[1].after == pytest.approx(now[old[1] == 1].mean())
    assert not (kept.is_estimate or learned.is_estimate) and "40 held-out" in learned.basis
    assert learned.by_class[3].before == 0 and learned.by_class[3].after > 0.9
    assert learned.calibration[1] < learned.calibration[0]


def test_corrections_count_for_more_than_their_number(model):
    x, y = blobs([3], 30)
    wrong = (answers(model, x).argmax(1)[0] + 1) % 3 + 0 * y
    assert "not learned" in str(rejected(model, x, wrong, corrections=True, epochs=0))
    fixed, (old_x, old_y) = pickle.loads(pickle.dumps(model)), blobs([0, 1, 2], seed=2)
    review = kc.update(fixed, x, wrong, corrections=True, epochs=20, verbose=0)
    assert review.learned.wrong_to_right > 25
    assert np.mean(answers(fixed, old_x).argmax(1) == old_y) > 0.95


def test_spoiled_updates_are_rejected(model):
    x, y = blobs([0, 1, 2], seed=3)
    assert "Nothing was learned" in str(rejected(model, x, np.random.default_rng(0).permutation(y)))
    assert "every label is class 0" in str(rejected(model, x, 0 * y))
    assert "class 0 is labelled as class 1" in str(rejected(model, x, (y + 1) % 3))
    error = rejected(model, x, y, accept=lambda review: review.changed > 1)
    assert "`accept`" in str(pickle.loads(pickle.dumps(error)))
    error = rejected(kc.add_classes(model, 2), x, y % 2)
    assert "add 3 to them" in str(error) and not error.review.learned.by_class


def test_review_changes_nothing_and_marks_its_estimates(model):
    x, y = blobs([0, 1, 2], 360)
    with pytest.raises(RuntimeError, match="No update is open"):
        kc.review(model, x, y)
    fit(model, x, y, 1, 90)
    before, review = model.get_weights(), kc.review(model, x, y)
    assert_same(model.get_weights(), before)
    kc.rollback(model)
    assert review.passed and review.kept.is_estimate and "| ~" in str(review)


def test_bad_arguments_change_nothing(model):
    (x, y), wider = blobs([3]), kc.add_classes(model, 1)
    for data, options, message in [
        ((iter([(x, y)]),), {}, "only once"),
        ((x, y[:5]), {}, "same number of rows"),
        ((x, y + 1), {}, "add_classes"),
        ((x, y), {"decay": "fast"}, "'auto'"),
        ((x, y), {"accept": True}, "`accept`"),
        ((x, y), {"gamma": -1}, "`gamma`"),
        ((x, y), {"slices": ["north"]}, "`slices`"),
        ((x, y), {"slices": lambda x: x[:, 0]}, "up to 100"),
        ((x, y), {"slices": lambda x: x > 0}, "one name for each row"),
        ((x, y), {"old": (x, np.ones((len(x), 7)))}, "do not fit"),
        ((x, y), {"epoch": 2}, "epoch"),
        ((x, y), {"old": (x[:, :2], y)}, "shape"),
        ((x, y), {"old": [x, y]}, "tuple"),
        ((x, y), {"epochs": "3"}, "str"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            kc.update(wider, *data, **options)
    assert wider.output_shape == (None, 4)
    with pytest.raises(RuntimeError, match="consolidate"):
        kc.update(mlp(), x, y)


def test_a_new_head_from_few_rows():
    model, (x, y) = trained(), blobs([3, 4], 90)
    model.begin_task("later", units=2)
    with pytest.warns(kc.UnverifiedWarning, match="Nothing was held out.*validation_data"):
        review = kc.update(model, x.tolist(), (y - 3).tolist(), **QUICK)
    assert model.task_names == [None, "later"] and model.open_task is None
    assert review.verdict == "unverified" and not review.passed and "Passed" not in str(review)
    assert review.learned.metrics["loss"].before is None
    assert review.learned.is_estimate and review.learned.by_class[1].before is None
    assert set(review.kept.by_class) == {(0, 0), (0, 1), (0, 2)}


def test_several_outputs_with_a_decay_that_is_chosen():
    given = keras.Input((6,), name="x")
    outputs = {"tags": layers.Dense(2, "sigmoid")(given), "size": layers.Dense(1)(given)}
    model = kc.protect(keras.Model({"x": given}, outputs), trained=False)
    model.compile(keras.optimizers.Adam(0.1), {"tags": "binary_crossentropy", "size": "mse"})
    x = np.random.default_rng(0).normal(size=(400, 6)).astype("float32")
    y = {"tags": 1.0 * (x[:, :2] > 0), "size": x[:, 2]}
    model.fit({"x": x}, y, **QUICK)
    model.consolidate({"x": x}, verbose=0)
    review = kc.update(model, {"x": x}, y, decay="auto", sample_weight=np.ones(400), **QUICK)
    assert set(review.learned.by_class) == {("size", None), ("tags", 0), ("tags", 1)}
    assert review.learned.by_class["size", None].after > 0.8 and model.num_tasks == 2


def noisy(seed, slope=1):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(900, 6)).astype("float32")
    return x, (slope * x[:, 0] / 3 + rng.normal(size=900)).astype("float32")


def regressor(units, loss, slope=1):
    stock = keras.Sequential([keras.Input((6,)), layers.Dense(16, "relu"), layers.Dense(units)])
    model = kc.protect(stock, trained=False)
    model.compile(keras.optimizers.Adam(0.01), loss)
    model.fit(*noisy(0, slope), **{**QUICK, "epochs": 10})
    model.consolidate(*noisy(0, slope), verbose=0)
    return model


def test_a_noisy_regression_may_move_as_a_retraining_would_but_not_lose_what_it_knew():
    model, old = regressor(1, "mse"), noisy(2)
    before = model.evaluate(*old, verbose=0)
    # The labels' noise has nine times the variance of what can be learned.
    assert 3 < losses_of(Protection.of(model), 0)[0].noise < 20

    def is_near(review):
        return review.changed == pytest.approx(kc.drift(model, old[0]).changed, rel=0.3)

    review = kc.update(model, *noisy(1), accept=is_near, **QUICK)
    assert review.changed**2 > changes.LIMIT and model.evaluate(*old, verbose=0) < before
    with pytest.raises(kc.UpdateRejected, match="moved by"):
        kc.update(model, *noisy(3, -3), **QUICK)


def test_real_numbers_may_move_further_under_noisy_labels_up_to_a_limit():
    old = np.random.default_rng(0).normal(size=(500, 1))

    def is_harm(variance, noise):
        pair = pair_of(None, OutputLoss("other", noise=noise), old, old + variance**0.5)
        return bool(changes.ChangeCounts([[pair]]).harms())

    assert is_harm(0.25, noise=0) and not is_harm(0.25, noise=2) and is_harm(0.45, noise=100)


def test_labels_that_only_the_loss_can_read_are_judged_by_it():
    def pinball(y, found):
        error, levels = keras.ops.reshape(y, (-1, 1)) - found, np.float32([0.1, 0.5, 0.9])
        return keras.ops.mean(keras.ops.maximum(levels * error, (levels - 1) * error), axis=-1)

    model, (x, y) = regressor(3, pinball, 5), noisy(1, 5)
    with pytest.raises(kc.UpdateRejected, match="Nothing was learned"):
        kc.update(model, x, y[::-1], **{**QUICK, "epochs": 1})
    review = kc.update(model, x, y, **{**QUICK, "epochs": 1})
    assert review.passed and not review.learned.by_class


def test_the_largest_decay_within_noise_of_the_best_is_chosen():
    noise = np.random.default_rng(0).normal(size=(3, 400))
    noise -= noise.mean(axis=1, keepdims=True)
    assert choose_decay(dict(zip((1, 0.3, 0.1), noise + [[0.5], [0.02], [0]], strict=True))) == 0.3
    assert choose_decay(dict(zip((1, 0.3, 0.1), noise + [[0.5], [0.3], [0]], strict=True))) == 0.1
    assert choose_decay({1: [0.5], 0.1: [0.5]}) == 1


def test_rows_are_held_out_by_class():
    y = np.repeat([0, 1, 2], [899, 100, 1])
    split = holding_out.split(Batch(np.arange(1000), y), None)
    assert np.bincount(split.held.y).tolist() in ([90, 10], [91, 9])
    assert sorted([*split.train.x, *split.held.x]) == list(range(1000))
    assert holding_out.split(Batch(np.arange(1000), y), None, latest=True).held.x.min() == 900


def test_batches_are_held_out_only_if_they_stay_the_same():
    tf = tensorflow()

    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return 20

        def __getitem__(self, index):
            return (np.arange(20) + 20 * index,)

    rows = tf.data.Dataset.range(400).map(lambda row: (row,))
    for data in (rows.batch(20), Batches()):
        split = holding_out.split(Batch(data), None)
        train, held = (np.ravel(list(each.x)).tolist() for each in (split.train, split.held))
        assert len(held) == 40 and sorted(train + held) == list(range(400))
    assert holding_out.split(Batch(rows.shuffle(400).batch(20)), None).not_held_out
    with pytest.raises(ValueError, match="steps_per_epoch"):
        holding_out.checked(Batch(rows.repeat()), None)


@pytest.mark.parametrize("place", [2, 4])
def test_a_class_that_lies_in_one_batch_is_not_held_out(model, place):
    tf = tensorflow()
    parts = [blobs([4 if index == place else 3], 90, index) for index in range(5)]
    data = tf.data.Dataset.from_tensor_slices(tuple(map(np.concatenate, zip(*parts, strict=True))))
    wider = kc.add_classes(model, 2)
    review = kc.update(wider, data.batch(90), epochs=10, verbose=0)
    assert np.mean(answers(wider, blobs([4], 90, 9)[0]).argmax(axis=1) == 4) > 0.9
    # Of five batches, the last is the one that would be held out.
    assert any("most of a class" in note for note in review.unknowns) == (place == 4)


def test_held_out_rows_give_logs_and_progress_names_each_stage(model, capsys):
    stop, copy = keras.callbacks.EarlyStopping(min_delta=10), pickle.loads(pickle.dumps(model))
    keras.config.enable_interactive_logging()
    kc.update(copy, *blobs([0, 1, 2], 200, 3), epochs=9, batch_size=90, callbacks=[stop], verbose=2)
    printed = capsys.readouterr().out
    places = [printed.index(x) for x in ("Training:", "val_loss", "Reviewing:", "Consolidating:")]
    assert stop.stopped_epoch == 1 and places == sorted(places)


def test_gamma_holds_for_one_update_alone(model):
    (x, y), changed = blobs([3, 4]), {}
    for gamma in (0, None):
        wider = kc.add_classes(model, 2)
        try:
            changed[gamma] = kc.update(wider, x, y, gamma=gamma, **{**QUICK, "epochs": 10}).changed
        except kc.UpdateRejected as error:
            changed[gamma] = error.review.changed
            assert "higher `gamma`" in str(error)
        assert {site.method.gamma for site in sites_of(wider)} == {0.5}
    assert changed[0] > 0.3 and changed[None] < 0.15


def test_class_weights_are_consolidated_as_sample_weights(model):
    (x, y), counts = blobs([0, 1, 2], 200, 3), []
    for options in ({"class_weight": {1: 5}}, {"sample_weight": 1 + 4.0 * (y == 1)}, {}):
        copy = pickle.loads(pickle.dumps(model))
        copy.begin_task()
        copy.consolidate(x, y, verbose=0, **options)
        counts.append(Protection.of(copy).state.replay.counts[0])
    copy = pickle.loads(pickle.dumps(model))
    kc.update(copy, x, y, class_weight={1: 5}, **{**QUICK, "epochs": 1})
    for weighted in (counts[0], Protection.of(copy).state.replay.counts[0]):
        np.testing.assert_allclose(weighted, counts[1], rtol=1e-5)
    assert counts[0][1] > 1.2 * counts[2][1]
    with pytest.raises(ValueError, match="class_weight"):
        copy.begin_task()
        copy.consolidate(x, class_weight={1: 5})


def test_labels_that_are_mostly_zero_are_held_out_with_their_share_of_others():
    y = np.random.default_rng(0).uniform(1, 2, 400) * (np.arange(400) % 2)
    held = holding_out.split(Batch(np.zeros((400, 1)), y), None).held
    assert np.count_nonzero(held.y) == 20 and len(held.y) == 40
