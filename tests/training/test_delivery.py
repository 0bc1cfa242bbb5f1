"""However the same batches reach a model, the update is the same."""

import itertools
import threading

import keras
import numpy as np
import pytest
from helpers import answers, logits_loss, shared_out, tensorflow
from keras import layers

import keras_conceptor as kc

SIZE, STEPS = 16, 6
QUIET = {"verbose": 0, "shuffle": False}


def drawn(seed, classes, rows):
    """Sorted by class, which is the worst order."""
    rng = np.random.default_rng([seed, rows])
    y = np.sort(rng.choice(classes, rows))
    centres = 2 * np.random.default_rng(seed).normal(size=(5, 6))
    return (centres[y] + rng.normal(size=(rows, 6))).astype("float32"), y


def batches(x, y):
    return ((x[i : i + SIZE], y[i : i + SIZE]) for i in range(0, len(x), SIZE))


def dataset(x, y):
    tf = tensorflow()
    return tf.data.Dataset.from_tensor_slices((x, y)).batch(SIZE)


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__(workers=2)
        self.items = list(batches(x, y))

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


def arrays(model, x, y, **options):
    model.fit(x, y, SIZE, **options, **QUIET)


def by_batch(model, x, y):
    for batch in batches(x, y):
        model.train_on_batch(*batch)


def of_unknown_length(model, x, y):
    model.fit(dataset(x, y).filter(lambda *_: True), **QUIET)


def opened_first(model, x, y):
    model.begin_task()
    arrays(model, x, y, initial_epoch=7, epochs=8)


def one_hot(model, x, y):
    model.compile(keras.optimizers.Adam(0.01), keras.losses.CategoricalCrossentropy(True))
    arrays(model, x, np.eye(5)[y])


def several_steps_at_once(model, x, y):
    model.compile(keras.optimizers.Adam(0.01), logits_loss(), steps_per_execution=4)
    arrays(model, x, y)


def looked_at(model, x, y):
    look = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda step, logs: step == 2 and look.model.get_weights()
    )
    arrays(model, x, y, callbacks=[look], validation_data=(x, y))


WAYS = {
    "dataset": lambda model, x, y: model.fit(dataset(x, y), **QUIET),
    "endless": lambda model, x, y: model.fit(
        dataset(x, y).repeat(), steps_per_epoch=STEPS, **QUIET
    ),
    "generator": lambda model, x, y: model.fit(batches(x, y), **QUIET),
    "PyDataset": lambda model, x, y: model.fit(Batches(x, y), **QUIET),
    "heavy": lambda model, x, y: arrays(model, x, y, sample_weight=np.full(len(x), 100.0)),
    "class_weight": lambda model, x, y: arrays(model, x, y, class_weight={3: 0.1, 4: 0.1}),
    **{
        each.__name__: each
        for each in (by_batch, of_unknown_length, opened_first, one_hot, looked_at)
    },
}


@pytest.fixture(scope="module", params=[0, pytest.param(1, marks=pytest.mark.slow)])
def updated(request):
    """Gives the probabilities after an update. Each seed is another net on other data."""
    seed = request.param
    keras.utils.set_random_seed(seed)
    stack = [keras.Input((6,)), layers.Dense(8 + seed, "tanh"), layers.Dense(3)]
    first, old = kc.protect(keras.Sequential(stack), trained=False), drawn(seed, [0, 1, 2], 192)
    first.compile(keras.optimizers.Adam(0.01), logits_loss())
    first.fit(*old, 64, 20, verbose=0)
    first.consolidate(*old, verbose=0)

    def update(way):
        model = kc.add_classes(first, 2)
        way(model, *drawn(seed, [3, 4], SIZE * STEPS))
        return keras.ops.convert_to_numpy(
            keras.ops.softmax(answers(model, drawn(seed, range(5), 200)[0]))
        )

    expected = update(arrays)
    assert np.mean(expected.argmax(axis=1) == drawn(seed, range(5), 200)[1]) > 0.8
    return lambda way: np.abs(update(way) - expected).max()


@pytest.mark.parametrize("way", shared_out(WAYS))
def test_delivery_does_not_change_the_update(updated, way):
    assert updated(way) < 0.01
    assert not [each for each in threading.enumerate() if each.name.startswith("Worker")]


@pytest.mark.short
@pytest.mark.parametrize("way", [by_batch, several_steps_at_once])
def test_nor_does_the_back_ends_own_way_of_stepping(updated, way):
    assert updated(way) < 0.01


@pytest.mark.tensorflow_only
def test_fit_reads_no_more_than_keras_does():
    def batches_read(model):
        count = itertools.count()
        x, y = drawn(0, [0, 1], SIZE)
        model.fit(((x, y) for _ in count), steps_per_epoch=3, **QUIET)
        return next(count)

    stock = keras.Sequential([keras.Input((6,)), layers.Dense(2)])
    model = kc.protect(stock)
    for each in (stock, model):
        each.compile("sgd", logits_loss())
    model.consolidate(*drawn(0, [0, 1], 64), verbose=0)
    # TensorFlow reads ahead in a thread of its own, by as many as it finds time for.
    assert batches_read(model) < batches_read(stock) + 100
    assert [each.name for each in model.variables if each.dtype == "int32"] == []
