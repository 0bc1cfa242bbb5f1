"""Updates whose data or model is not of the usual kind."""

import keras
import numpy as np
import pytest
from helpers import answers, fit, logits_loss, score, toy
from keras import layers
from numpy.testing import assert_allclose, assert_array_equal

import keras_conceptor as kc
from keras_conceptor.algebra import mixtures
from keras_conceptor.observation.batches import Batch
from keras_conceptor.observation.sampling import Reservoir
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay import encoding
from keras_conceptor.replay.memory import memory_of

pytestmark = pytest.mark.jax_only


def replay_memory(model):
    return memory_of(Protection.of(model))


def protected(stock, x, y, loss=None, epochs=1):
    model = kc.protect(stock, trained=False)
    model.compile(keras.optimizers.Adam(0.02), loss or logits_loss())
    fit(model, x, y, epochs)
    model.consolidate(x, y, verbose=0)
    return model


def two_outputs():
    hidden = layers.Dense(8, "tanh")(given := keras.Input((6,)))
    return keras.Model(given, {"a": layers.Dense(2)(hidden), "b": layers.Dense(3)(hidden)})


def tagger():
    stack = [layers.Embedding(12, 4, mask_zero=True), layers.Dense(3)]
    return keras.Sequential([keras.Input((6,), dtype="int32"), *stack])


def words(rows=64, length=3):
    x = np.random.default_rng(0).integers(1, 12, (rows, 6), "int32") * (np.arange(6) < length)
    return x.astype("int32"), (x > 0) * (1 + x % 2)


def test_outputs_may_gain_and_lose_their_loss():
    (x, b), a = toy(), toy(classes=2)[1]
    model = protected(two_outputs(), x, {"b": b}, {"b": logits_loss()}, epochs=20)
    before, counts = answers(model, x)["b"].argmax(1), replay_memory(model).counts[0]
    for labels in ({"a": a}, {"a": a, "b": b}):
        model.compile(keras.optimizers.Adam(0.02), {name: logits_loss() for name in labels})
        fit(model, x, labels, 10)
        model.consolidate(x, labels, verbose=0)
        assert np.mean(answers(model, x)["b"].argmax(1) == before) > 0.9
    found = replay_memory(model)
    assert_allclose(found.counts[1] / found.mass, counts, atol=0.05)
    assert np.mean(answers(model, x)["a"].argmax(1) == a) > 0.8


def test_an_output_that_counts_nothing_in_a_task_keeps_its_classes():
    (x, b), a = toy(), toy(classes=2)[1]
    model = protected(two_outputs(), x, {"a": a, "b": b}, dict.fromkeys("ab", logits_loss()))
    before = replay_memory(model)
    model.begin_task()
    weights = {"a": np.zeros(64), "b": np.ones(64)}
    model.consolidate(x, {"a": 0 * a, "b": b}, sample_weight=weights, verbose=0)
    after = replay_memory(model)
    assert after.features[0].mass == pytest.approx(before.features[0].mass)
    assert {each.label for each in after.components[len(before.components) :]} == {-1}


def test_a_subclassed_model_with_a_small_class_and_a_box():
    class Detector(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.kind, self.box = layers.Dense(6), layers.Dense(4)

        def call(self, x):
            return {"kind": self.kind(x), "box": self.box(x)}

    x, y = toy()
    y[0], stock = 5, Detector()
    stock(x)
    labels = {"kind": y, "box": x[:, :4]}
    model = protected(stock, x, labels, {"kind": logits_loss(), "box": "mse"})
    assert np.isfinite(fit(model, x, labels)["loss"]).all()


def test_a_loss_of_whole_images_is_not_refitted_by_pixel():
    x = np.random.default_rng(0).normal(size=(32, 4, 4, 1)).astype("float32")
    stack = [keras.Input((4, 4, 1)), layers.Conv2D(3, 1), layers.Conv2D(1, 1, activation="sigmoid")]
    model = protected(keras.Sequential(stack), x, 1.0 * (x > 0), keras.losses.Dice(axis=(1, 2)))
    first, *_, last = fit(model, x, 1.0 * (x > 0), 10)["loss"]
    assert last < first


def test_classes_of_another_length_than_the_first_tasks_are_counted_and_described():
    stack = [layers.Dense(8, "tanh"), layers.GlobalAveragePooling1D(), layers.Dense(3)]
    x = np.random.default_rng(0).normal(size=(64, 5, 2)).astype("float32")
    y = 1 * (x.mean(axis=(1, 2)) > 0)
    model = protected(keras.Sequential([keras.Input((None, 2)), *stack]), x, y)
    fit(model, x[:, :3] + 3, 0 * y + 2)
    model.consolidate(x[:, :3] + 3, 0 * y + 2, verbose=0)
    found = replay_memory(model)
    assert found.counts[0][2] == pytest.approx(1)
    assert {each.label for each in found.features[0].components} == {0, 1, 2}


def test_a_sample_gives_rows_of_several_lengths_back_as_they_were():
    reservoir = Reservoir(np.random.default_rng(0), 100)
    for length in (2, 5, 2):
        reservoir.add(Batch(np.ones((4, length)), np.full(4, length)))
        reservoir.sample()
    (short, _), (long, _) = reservoir.by_shape()
    assert_array_equal(short.x, np.ones((8, 2)))
    assert long.x.shape == (4, 5) and set(short.y) == {2} and set(long.y) == {5}


def test_padding_is_no_class():
    model = protected(tagger(), *words())
    fit(model, *words())
    assert Protection.of(model).session.tally.counts[0].marked[0] == 0


@pytest.mark.filterwarnings("ignore:The structure of `inputs`")
def test_inputs_in_another_form_and_an_empty_batch_go_on_with_the_task():
    model = kc.add_classes(protected(tagger(), *words()), 1)
    x, y = words(32)
    fit(model, x, 3 * (y == 1))
    fit(model, [x], 3 * (y == 1))
    session = Protection.of(model).session
    session.feed((x[:0], y[:0]), 0)
    assert session.sample.seen == 64


def test_whole_numbers_that_reach_no_table_are_not_words():
    ids, counts = keras.Input((20,), dtype="int32"), keras.Input((20,))
    mean = layers.GlobalAveragePooling1D()(layers.Embedding(12, 4)(ids))
    model = kc.protect(
        keras.Model([ids, counts], layers.Dense(3)(layers.concatenate([mean, counts])))
    )
    x = list(np.random.default_rng(0).integers(0, 12, (2, 64, 20)))
    assert [each["kind"] for each in encoding.choose(model, x)] == ["tokens", "numbers"]


def test_a_text_without_the_usual_first_word_keeps_its_own():
    code = {"kind": "tokens", "first": 7, "last": 9, "shape": [4], "dtype": "int32"}
    (found,) = encoding.encode([code], [np.array([[7, 2, 9, 0], [3, 4, 5, 0]])]).sequences
    assert found.tolist() == [[2, 0, 0, 0], [3, 4, 5, 0]]


@pytest.mark.parametrize("copies", [1, 64])
def test_a_first_task_of_one_text_names_no_word(copies):
    x, y = (np.repeat(each, copies, axis=0) for each in words(1))
    found = replay_memory(protected(tagger(), x, y))
    assert not (found.codes or found.components)


def test_copies_of_a_row_do_not_make_a_class_large_enough_to_describe():
    x, y = toy(n=200)
    x, y = np.vstack([x, *[x[:1] + 5] * 150]), np.append(y, [3] * 150)
    model = protected(keras.Sequential([keras.Input((6,)), layers.Dense(4)]), x, y)
    found = replay_memory(model)
    means = [each.mean for each in (*found.components, *found.features[0].components)]
    assert np.abs(means - x[-1]).max(axis=1).min() > 0.1 and found.bounds.max() < x[-1].max()
    assert 3 in {each.label for each in found.features[0].components}


def test_copies_of_a_text_do_not_make_its_words_common():
    texts = np.array([[1, 2 + row % 3, 5 + row // 3] for row in range(12)] + [[1, 2, 99]] * 30)
    examples = mixtures.Examples(np.zeros((42, 0), "f"), [texts])
    ((found, _),) = mixtures.describe(examples, np.zeros(42, int), np.ones(42), 8, 0)
    assert 99 not in found.tokens[0][0] and 5 in found.tokens[0][0]


def test_a_decay_of_0_forgets_all():
    (x, y), stack = toy(), [keras.Input((6,)), layers.Dense(3)]
    model = protected(keras.Sequential(stack), x, y)
    model.begin_task()
    model.consolidate(x[:3], y[:3], decay=0, verbose=0)
    fit(model, x, y, 30)
    model.consolidate(x, y, verbose=0)
    assert score(model, x, y) > 80
