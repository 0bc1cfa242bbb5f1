"""The pieces of the objective, with no training."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from numpy.testing import assert_allclose, assert_array_equal

import keras_conceptor as kc
from keras_conceptor.algebra.features import FeatureMixture, Transport
from keras_conceptor.observation.batches import Batch
from keras_conceptor.observation.labels import Labels
from keras_conceptor.observation.sampling import Reservoir
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay import encoding, tally, terms
from keras_conceptor.replay.extras import OldAnswers, UnmarkedClasses
from keras_conceptor.replay.memory import memory_of
from keras_conceptor.state.output_loss import OutputLoss
from keras_conceptor.state.replay_memory import ReplayMemory

pytestmark = pytest.mark.jax_only
SOFTMAX, SIGMOID = OutputLoss("softmax"), OutputLoss("sigmoid")


def test_the_shift_is_the_log_of_a_class_in_training_over_the_same_in_retraining():
    new, old = np.array([0, 0.5, 0.5, 0]), np.array([0.5, 0.5, 0, 0])
    found = tally.shift(SOFTMAX, new, old, (1, 0.1), (1, 1))
    assert_allclose(found, np.log([0.1, 0.55, 1, 1]), atol=1e-6)
    same_mix = tally.shift(SIGMOID, new, new, (1, 0.1), (0.3, 1))[1:3]
    assert_allclose(same_mix, 0, atol=1e-6)


def test_doubtful_samples_count_less_only_as_far_as_the_classes_are_new():
    memory, old = ReplayMemory(components=[None], distance=1.0), np.array([5.0, 0, 1])
    labels = ([9, 0, 1], [1, 2, 1, 0], [0, 1, 0, 3], [0, 0, 0])
    found = [memory.trust(tally.novelty([(np.array(each), old)])) for each in labels]
    assert found == [1, 0.75, 0.5, 1]


def test_unmarked_classes_give_the_cross_entropy_with_the_old_models_targets():
    scores, targets = np.float32([[1, 2, 0.5, -1]]), np.float32([[1 - 0.7**3, 0.7**3, 0, 0]])
    classes = UnmarkedClasses(np.float32([0, 1, 0, 0]), np.float32([1, 0, 0, 0]))
    old = OldAnswers(np.log(np.float32([[0.3, 0.7, 5, 5]])), 1.0)
    merged, rest = terms.without_unmarked(SOFTMAX, ops.array(scores), classes, old)
    total = float(rest[0] - ops.log_softmax(merged)[0, 0])
    assert total == pytest.approx(float(terms.divergence(SOFTMAX, scores, targets)[0]), abs=1e-5)


@pytest.mark.parametrize("form", ["flat", "column", "one-hot"])
def test_labels_by_position_in_each_form(form):
    y = np.array([[0, 2], [2, 2]])
    given = {"flat": y, "column": y[..., None], "one-hot": np.eye(3)[y]}[form]
    labels = Labels.read(SOFTMAX, given, np.array([1.0, 10.0]), (2, 2, 3))
    assert labels.sums().tolist() == [1, 0, 21] and labels.classes(SOFTMAX).tolist() == y.tolist()


def test_a_sample_keeps_a_rare_class_whole_and_stands_for_all_rows():
    reservoir, groups = (
        Reservoir(np.random.default_rng(0), 400),
        1 * (np.arange(20_000) % 2000 == 0),
    )
    for rows in np.split(np.arange(20_000), 100):
        reservoir.add(Batch(rows[:, None]), groups[rows])
    batch, found, stands_for = reservoir.sample()
    assert len(batch) == 400 and stands_for[found == 1].tolist() == [1] * 10
    assert stands_for.sum() == pytest.approx(20_000, rel=0.15)
    assert batch.x[found == 0].mean() == pytest.approx(10_000, rel=0.1)


def test_few_classes_are_described_from_as_many_rows_as_ten():
    x, y = np.random.default_rng(0).normal(size=(12_000, 40)).astype("f"), np.arange(12_000) % 2
    model = kc.protect(keras.Sequential([keras.Input((40,)), layers.Dense(2, "softmax")]))
    model.compile("adam", "sparse_categorical_crossentropy")
    model.consolidate(x, y, verbose=0)
    assert len(memory_of(Protection.of(model)).components) > 50  # 1,500 rows a class allow 50.


def test_features_follow_a_linear_change_of_the_trunk():
    rng, y = np.random.default_rng(0), np.arange(2000) % 2
    rows, turn = (
        (3 * np.eye(4)[y] + rng.normal(size=(2000, 4))).astype("f"),
        rng.normal(size=(4, 4)),
    )
    others = rng.normal(size=(500, 4))
    mixture = FeatureMixture.of(rows, y, np.where(y, 3.0, 1.0), 2)
    drawn, labels, weights = mixture.moved(Transport.between(others, others @ turn + 1)).draw(
        8000, rng
    )
    assert weights[labels == 1].sum() == pytest.approx(0.75)
    assert_allclose(
        drawn[labels == 1].mean(axis=0), (rows[y == 1] @ turn + 1).mean(axis=0), atol=0.3
    )
    assert_allclose(drawn[labels == 1].std(axis=0), (rows[y == 1] @ turn).std(axis=0), rtol=0.15)


def test_a_few_draws_of_many_features_have_the_exact_means_of_their_classes():
    rng, y = np.random.default_rng(0), np.arange(3000) % 30
    rows = (rng.normal(size=(30, 64))[y] + 3 * rng.normal(size=(3000, 64))).astype("f")
    transport = Transport.between(rows, 2 * rows + rng.normal(size=rows.shape))
    drawn, labels, _ = FeatureMixture.of(rows, y, np.ones(3000), 1).draw(300, rng)
    moved = transport(drawn, rng)
    for label in range(30):
        wanted = rows[y == label].mean(axis=0) @ transport.turn + transport.offset
        assert_allclose(moved[labels == label].mean(axis=0), wanted, atol=1e-4)


def samples_of(x, *stack):
    model = kc.protect(
        keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype.name), *stack, layers.Dense(1)])
    )
    model.compile("adam", "mse")
    model.consolidate(x, keep=5, verbose=0)
    memory = memory_of(Protection.of(model))
    for row in encoding.decode(model, memory.codes, memory.kept.examples)[0]:
        assert (row == x).reshape(len(x), -1).all(axis=1).any()
    drawn = memory.draw(memory.masses, 500, 1.4, np.random.default_rng(0))[0]
    return encoding.decode(model, memory.codes, drawn)[0]


def test_samples_of_a_mixed_table_are_valid_rows():
    rng = np.random.default_rng(0)
    kinds = np.eye(3)[rng.choice(3, 600, p=[0.7, 0.2, 0.1])]
    columns = [rng.exponential(1000, 600), kinds, rng.random(600) < 0.3, rng.poisson(3, 600)]
    found = samples_of(np.column_stack(columns).astype("float32"))
    assert found.min() == 0 and not (found[:, 1:] % 1).any() and found[:, 4].max() == 1
    assert_array_equal(found[:, 1:4].sum(axis=1), 1)
    assert_allclose(found[:, 1:4].mean(axis=0), [0.7, 0.2, 0.1], atol=0.1)


@pytest.mark.parametrize("front", [False, True])
@pytest.mark.parametrize("kind", ["words", "numbers"])
def test_samples_are_padded_as_the_data_was(kind, front):
    rng = np.random.default_rng(0)
    is_real = (np.arange(8) < rng.integers(2, 8, (300, 1)))[:, :: -1 if front else 1]
    if kind == "words":
        found = samples_of(
            rng.integers(1, 9, (300, 8), "int32") * is_real,
            layers.Embedding(9, 2),
            layers.Flatten(),
        )
    else:
        x = (rng.exponential(size=(300, 8)) * is_real).astype("float32")[..., None]
        found = samples_of(x, layers.Masking(), layers.GlobalAveragePooling1D())[..., 0]
    real = (found != 0)[:, :: -1 if front else 1]
    assert (
        real[:, 0].all() and (real[:, :-1] >= real[:, 1:]).all() and 3.5 < real.sum(1).mean() < 5.5
    )


@pytest.mark.parametrize("users", [5, 10])
def test_ids_of_users_and_items_stay_in_their_columns(users):
    pairs = np.random.default_rng(0).integers([0, 10], [users, 20], (400, 2), "int32")
    found = samples_of(pairs, layers.Embedding(20, 2), layers.Flatten())
    assert found[:, 0].max() < 10 <= found[:, 1].min()


def test_rows_that_an_update_moved_on_purpose_hardly_move_the_old_features():
    rng = np.random.default_rng(0)
    old, new = rng.normal(size=(2, 2000, 4))
    before, after = np.vstack([old, new]), np.vstack([old, new + 1])

    def shift(weight):
        weights = np.append(np.ones(2000), np.full(2000, weight))
        return np.mean(Transport.between(before, after, weights)(old, rng) - old)

    assert [shift(0.1), shift(1.0)] == pytest.approx([1 / 11, 1 / 2], abs=0.02)
