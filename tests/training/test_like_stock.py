"""What a stock model takes, a protected one takes too."""

import pickle
import re

import keras
import numpy as np
import pytest
import scipy.sparse
from helpers import (
    ROOT,
    answers,
    assert_same,
    blobs,
    classifier,
    logits_loss,
    mlp,
    python,
    score,
    tensorflow,
)
from keras import layers, ops

import keras_conceptor as kc
from keras_conceptor.protection.protection import Protection

X, Y = blobs([3, 4], 320)
QUIET = {"epochs": 3, "verbose": 0}


@pytest.fixture(scope="module")
def first():
    return classifier()


@pytest.mark.jax_only
def test_the_name_of_a_users_function_changes_nothing(first, tmp_path):
    def fit(model):
        model.load_weights(tmp_path / "m.weights.h5")

    def set_weights(model, scale):
        return scale * len(model.weights)

    first.save_weights(tmp_path / "m.weights.h5")
    fit(model := mlp(widths=(16,), shared=True))
    assert model.num_tasks == 1
    plain = mlp(cls=keras.Sequential)
    assert set_weights(plain, 1) == len(plain.weights) and type(plain) is keras.Sequential


@pytest.mark.jax_only
def test_nothing_in_the_package_reads_the_stack_or_a_context_variable():
    for path in (ROOT / "keras_conceptor").rglob("*.py"):
        text = path.read_text()
        assert not re.search(r"_getframe|inspect\.(stack|currentframe)|contextvars", text), path


@keras.saving.register_keras_serializable("tests")
class Net(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.out = layers.Dense(3)

    def build(self, shape):
        self.out.build(shape)

    def call(self, x):
        return self.out(x)


@pytest.mark.jax_only
@pytest.mark.parametrize("build", [Net, lambda: keras.Sequential([layers.Dense(3)])])
def test_a_model_of_any_class_can_be_pickled(build):
    (model := build())(X)
    kc.protect(model, in_place=True).consolidate(X, verbose=0)
    copy = pickle.loads(pickle.dumps(model))
    assert copy.num_tasks == 1
    assert_same(copy.get_weights(), model.get_weights())


FORMS = {
    "sparse matrix": lambda tf: {"x": scipy.sparse.coo_matrix(X), "y": Y},
    "sparse dataset": lambda tf: {
        "x": tf.data.Dataset.from_tensor_slices((tf.sparse.from_dense(X), Y)).batch(16)
    },
    "validation list": lambda tf: {"x": X, "y": Y, "validation_data": [X, Y]},
    "distributed": lambda tf: {
        "x": tf.distribute.OneDeviceStrategy("cpu").experimental_distribute_dataset(
            tf.data.Dataset.from_tensor_slices((X, Y)).batch(32)
        )
    },
}


@pytest.mark.tensorflow_only
@pytest.mark.parametrize("form", FORMS)
def test_update_takes_what_fit_takes(first, form):
    model = kc.add_classes(first, 2)
    kc.update(model, **FORMS[form](tensorflow()), **QUIET)
    assert score(model, X, Y) > 90


@pytest.mark.jax_only
def test_a_stateful_model_with_a_fixed_batch():
    stack = [layers.SimpleRNN(8, stateful=True), layers.Dense(5)]
    model = kc.protect(keras.Sequential([keras.Input(batch_shape=(16, 1, 6)), *stack]))
    model.compile(keras.optimizers.Adam(0.03), logits_loss())
    model.consolidate(blobs([0, 1], 64)[0][:, None], verbose=0)
    options = {"batch_size": 16, "shuffle": False, "decay": 0, **QUIET}
    review = kc.update(model, X[:, None], Y, **options)
    assert "32 held-out" in review.learned.basis and review.learned.by_class[3].after > 0.8


class Filled(keras.Layer):
    def call(self, x):
        return ops.concatenate([ops.nan_to_num(x), ops.cast(ops.isnan(x), "float32")], -1)


@pytest.mark.jax_only
def test_nan_that_the_model_fills_in_itself(first):
    def gappy(classes, seed):
        x, y = blobs(classes, 300, seed)
        return np.where(np.random.default_rng(seed).random(x.shape) < 0.1, np.nan, x), y

    stack = [keras.Input((6,)), Filled(), layers.Dense(16, "relu"), layers.Dense(3)]
    model = kc.protect(keras.Sequential(stack), trained=False)
    model.compile(keras.optimizers.Adam(0.03), logits_loss())
    model.fit(*gappy([0, 1, 2], 1), batch_size=100, epochs=8, verbose=0)
    model.consolidate(*gappy([0, 1, 2], 1), verbose=0)
    memory = Protection.of(model).state.replay
    drawn = memory.draw(memory.masses, 500, 1.0, np.random.default_rng(0))[0]
    assert np.isnan(drawn.numbers).mean() == pytest.approx(0.1, abs=0.03)
    kc.update(model := kc.add_classes(model, 2), *gappy([3, 4], 2), batch_size=90, **QUIET)
    assert score(model, *gappy(range(5), 3)) > 90
    with pytest.raises(ValueError, match="NaN that the model does not fill in"):
        kc.update(kc.add_classes(first, 2), *gappy([3, 4], 2), **QUIET)


class Siamese(keras.Model):
    def __init__(self):
        super().__init__()
        self.tower = keras.Sequential([keras.Input((6,)), layers.Dense(4, "tanh")])

    def call(self, triplet):
        anchor, near, far = (self.tower(triplet[k]) for k in range(3))
        return ops.sum((anchor - near) ** 2, -1), ops.sum((anchor - far) ** 2, -1)

    def train_step(self, triplet):
        with tensorflow().GradientTape() as tape:
            near, far = self(triplet)
            loss = ops.mean(ops.relu(near - far + 0.5))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


@pytest.mark.tensorflow_only
def test_batches_of_triplets_under_an_own_step():
    tf = tensorflow()
    old, new = ((x, x + 0.1, x[::-1]) for x in (X[:128], -X[:128]))
    changes = []
    for gamma in (0, 50):
        keras.utils.set_random_seed(0)
        (model := Siamese())(old)
        kc.protect(model, kc.TwoSidedRegularizer(gamma), in_place=True).compile("adam")
        model.consolidate(tf.data.Dataset.from_tensor_slices(old).batch(32), verbose=0)
        before = answers(model, old)[1]
        model.fit(tf.data.Dataset.from_tensor_slices(new[::-1]).batch(32), epochs=8, verbose=0)
        changes.append(np.abs(answers(model, old)[1] - before).mean())
    assert changes[1] < changes[0] / 2


@pytest.mark.jax_only
@pytest.mark.parametrize("validation_split", [0, 0.1])
def test_update_reads_a_dataset_once_an_epoch_and_twice_more(first, validation_split):
    tf, reads = tensorflow(), []

    def batches():
        for start in range(0, 320, 4):
            reads.append(start)
            yield X[start : start + 4], Y[start : start + 4].astype("int32")

    spec = tf.TensorSpec((None, 6)), tf.TensorSpec((None,), "int32")
    data = tf.data.Dataset.from_generator(batches, output_signature=spec)
    review = kc.update(kc.add_classes(first, 2), data, validation_split=validation_split, **QUIET)
    assert reads.count(316) == 3 + 2 and "32 held-out" in review.learned.basis


IN_NNX_MODE = """
import keras, keras_conceptor as kc
from helpers import blobs, classifier, score
assert keras.config.is_nnx_enabled()
model = kc.add_classes(classifier(), 2)
model.compile(keras.optimizers.AdamW(0.03), model.loss)
kc.update(model, *blobs([3, 4]), epochs=3, verbose=0)
model.save(path := __import__("sys").argv[1] + "/m.keras")
print(score(keras.saving.load_model(path), *blobs(range(5), seed=2)))
"""


@pytest.mark.jax_only
@pytest.mark.slow
def test_keras_in_nnx_mode(tmp_path):
    pytest.importorskip("flax.nnx")
    printed = python("-c", IN_NNX_MODE, tmp_path, cwd=ROOT / "tests", KERAS_NNX_ENABLED="true")
    assert float(printed.split()[-1]) > 95
