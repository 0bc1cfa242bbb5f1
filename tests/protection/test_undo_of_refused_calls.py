"""Ordinary calls that could lose a model. Each one works whole, or raises and changes nothing."""

import contextlib
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from helpers import BACKEND, answers, assert_same, fit, learn, logits_loss, mlp, shared_out, toy
from helpers import snapshot as state_of
from keras import layers
from numpy.testing import assert_allclose, assert_array_equal

import keras_conceptor as kc
from keras_conceptor.observation import forward
from keras_conceptor.protection.protection import Protection

X, Y = toy(n=32)
pytestmark = pytest.mark.eager


class Net(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.stack = [layers.Dense(8, name="hidden"), layers.Dense(3)]

    def call(self, x):
        return self.stack[1](self.stack[0](x))


def consolidated(*first, classes=3, stock=None, x=X):
    stack = [layers.Dense(8, name="hidden"), layers.BatchNormalization(), layers.Dense(classes)]
    model = kc.protect(stock or keras.Sequential([keras.Input((6,)), *first, *stack]))
    model.compile(keras.optimizers.Adam(0.01), logits_loss(), metrics=["accuracy"])
    model.consolidate(x, verbose=0)
    return model


def checkpoint(model, route, folder):
    """A function that restores the model, as it is now, into another."""
    if route == "file":
        model.save_weights(path := folder / f"{len(list(folder.iterdir()))}.weights.h5")
        return lambda other: other.load_weights(path)
    if route == "list":
        weights = model.get_weights()
        return lambda other: other.set_weights(weights)
    tree = model.get_state_tree("numpy_array")
    return lambda other: other.set_state_tree(tree)


@contextlib.contextmanager
def refused(model, error=ValueError, match=None, x=X):
    before = [*state_of(model), answers(model, x)]
    with pytest.raises(error, match=match):
        yield
    assert_same([*state_of(model), answers(model, x)], before)


@pytest.mark.parametrize(
    "route", [pytest.param("file", marks=pytest.mark.short), *shared_out(["list", "tree"])]
)
def test_checkpoints_from_before_and_after_growth(route, tmp_path):
    old = consolidated()
    new = kc.add_classes(kc.grow(old, "hidden", 2), 2)
    learn(new, X, Y + 2)
    new.save(tmp_path / "new.keras")
    model = keras.saving.load_model(tmp_path / "new.keras")
    for source in (old, new, old):
        checkpoint(source, route, tmp_path)(model)
        assert_same(model.get_weights(), source.get_weights())
        assert_array_equal(model.predict(X, verbose=0), source.predict(X, verbose=0))
    model.save(tmp_path / "old.keras")
    learn(keras.saving.load_model(tmp_path / "old.keras"), X, Y)


@pytest.mark.tensorflow_only
def test_a_checkpoint_of_a_subclassed_model_from_before_add_classes(tmp_path):
    (stock := Net())(X)
    old = consolidated(stock=stock)
    model = kc.add_classes(old, 1)
    checkpoint(old, "file", tmp_path)(model)
    assert_array_equal(answers(model, X), answers(old, X))


@pytest.mark.tensorflow_only
def test_checkpoints_with_other_words(tmp_path):
    words = layers.TextVectorization(output_sequence_length=2, vocabulary=["card", "lost"])
    stack = [words, layers.Embedding(4, 4), layers.Flatten(), layers.Dense(3)]
    texts = np.array(["card lost", "pin fee", "lost pin"] * 4, object)
    old = consolidated(stock=keras.Sequential([keras.Input((), dtype="string"), *stack]), x=texts)
    model = kc.add_words(old, ["pin"])
    for source in (kc.add_words(old, ["fee"]), old):
        checkpoint(source, "file", tmp_path)(model)
        assert model.layers[0].get_vocabulary() == source.layers[0].get_vocabulary()
        assert_same(model.get_weights(), source.get_weights())
    with pytest.raises(ValueError, match="add_words"):
        model.layers[0].adapt(texts)
    assert model.layers[0].get_vocabulary() == words.get_vocabulary()


@pytest.mark.parametrize(
    "route", [pytest.param("file", marks=pytest.mark.short), *shared_out(["list", "tree"])]
)
def test_a_foreign_checkpoint_changes_nothing(route, tmp_path):
    model = kc.add_classes(consolidated(), 2)
    fit(model, X, Y + 2)
    for other in (kc.grow(consolidated(classes=4), "hidden", 1), mlp()):
        restore = checkpoint(other, route, tmp_path)
        with refused(model):
            restore(model)
    learn(model, X, Y + 2)
    model.save(tmp_path / "model.keras")
    assert keras.saving.load_model(tmp_path / "model.keras").output_shape == (None, 5)


def test_a_refused_file_does_not_leave_its_lora_on(tmp_path):
    def build(outputs):
        stack = [keras.Input(X.shape[1:]), layers.Dense(5, name="hidden"), layers.Dense(outputs)]
        model = kc.protect(keras.Sequential(stack))
        model.compile("adam", "mse")
        model.consolidate(X, verbose=0)
        return model

    other, model = build(2), build(3)
    other.get_layer("hidden").enable_lora(2)
    other.save_weights(path := tmp_path / "other.weights.h5")
    layer, before = model.get_layer("hidden"), model.get_weights()
    with pytest.raises(ValueError):
        model.load_weights(path)
    assert_same(model.get_weights(), before)
    assert [weight.name for weight in layer.trainable_weights] == ["kernel", "bias"]
    model.fit(X, X[:, :3], verbose=0)
    assert not np.array_equal(layer.kernel, before[0])
    model.save(tmp_path / "model.keras")
    assert not keras.saving.load_model(tmp_path / "model.keras").get_layer("hidden").lora_enabled


@pytest.mark.jax_only
@pytest.mark.filterwarnings("ignore:A total of", "ignore:Skipping")
def test_skip_mismatch_does_not_load_half_a_memory(tmp_path):
    model = consolidated()
    consolidated(classes=4).save_weights(tmp_path / "other.weights.h5")
    with refused(model, match="Build the model as it was"):
        model.load_weights(tmp_path / "other.weights.h5", skip_mismatch=True)


@pytest.mark.short
def test_quantize_is_refused_until_the_model_is_stripped(tmp_path):
    model = consolidated()
    model.save(tmp_path / "model.keras")
    for each in (model, keras.saving.load_model(tmp_path / "model.keras")):
        for part in (each, each.get_layer("hidden")):
            with refused(each, match="strip"):
                part.quantize("int8")
    served = kc.strip(model).get_layer("hidden")
    served.quantize("int8")
    assert served.quantization_mode == "int8"


@pytest.mark.jax_only
def test_a_layer_is_free_again_once_its_model_has_gone():
    encoder = layers.Dense(4, trainable=False)
    model = kc.ConceptorSequential([keras.Input((6,)), encoder, kc.RidgeHead(3)])
    model.consolidate(X, Y, verbose=0)
    del model
    gc.collect()
    encoder.quantize("int8")


@pytest.mark.jax_only
def test_a_model_that_would_not_load_is_not_saved(tmp_path):
    model = mlp()
    model.layers[0].quantize("int8")
    (path := tmp_path / "model.keras").write_text("good")
    with pytest.raises(ValueError, match="strip"):
        model.save(path)
    assert path.read_text() == "good"


def normalized():
    (norm := layers.Normalization(name="norm")).adapt(X)
    return consolidated(norm)


@pytest.mark.short
def test_a_second_adapt_is_undone(tmp_path):
    model = normalized()
    model.save(tmp_path / "model.keras")
    model, weights = keras.saving.load_model(tmp_path / "model.keras"), model.get_weights()
    before = model.predict(X, verbose=0)
    for undo in (kc.rollback, lambda m: kc.blend(m, 0), lambda m: m.set_weights(weights)):
        model.get_layer("norm").adapt(3 * X + 1)
        assert not np.allclose(model.predict(X, verbose=0), before)
        undo(model)
        assert_array_equal(model.predict(X, verbose=0), before)


def test_the_old_answers_are_those_from_before_a_second_adapt():
    model = normalized()
    before, protection = answers(model, X), Protection.of(model)
    model.get_layer("norm").adapt(3 * X + 1)
    old = {id(weight): value for weight, value in protection.last_values()}
    assert_allclose(forward.answers(protection, X, old).outputs, before, atol=1e-5)
    assert_allclose(forward.answers(protection, X).outputs, answers(model, X), atol=1e-5)
    assert kc.drift(model, X).changed > 0


def test_a_call_may_end_before_one_that_began_later():
    model = consolidated()
    inside, finished, second = threading.Event(), threading.Event(), []
    wait = keras.callbacks.LambdaCallback(on_test_end=lambda _: (inside.set(), finished.wait(30)))
    with ThreadPoolExecutor() as pool:

        def overlap(logs):
            second.append(pool.submit(model.evaluate, X, Y, verbose=0, callbacks=[wait]))
            inside.wait(30)

        start = keras.callbacks.LambdaCallback(on_predict_end=overlap)
        try:
            model.predict(X, verbose=0, callbacks=[start])
        finally:
            finished.set()
        assert second[0].result() == model.evaluate(X, Y, verbose=0)
    assert "penalty" in fit(model, X, Y)


@pytest.mark.skipif(BACKEND == "jax", reason="There Keras's own loop takes the weights away")
def test_predict_from_many_threads():
    model = consolidated()
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: model.predict(X, verbose=0), range(8)))
    assert_same(found, [answers(model, X)] * 8)


@pytest.mark.short
def test_a_fit_that_takes_no_step_changes_nothing():
    model, twin = mlp(), mlp()
    learn(model, X, Y)
    twin.set_weights(model.get_weights())
    for call in (
        lambda: fit(model, X, Y[:-1]),
        lambda: fit(model, X[:, :4], Y),
        lambda: fit(model, X, Y, callbacks=[kc.BeginTask("wide", 5)], validation_data=(X,) * 4),
        lambda: model.train_on_batch(X[:, :4], Y),
    ):
        with refused(model, Exception):
            call()
        assert model.open_task is None
    assert fit(model, X, Y) == fit(twin, X, Y)
    assert_same(model.get_weights(), twin.get_weights())


def test_a_refused_first_fit_leaves_an_unbuilt_model_usable():
    stack = [layers.Dense(4, kernel_regularizer=kc.TwoSidedRegularizer()), kc.ConceptorMemory()]
    model = kc.ConceptorSequential([*stack, kc.TaskHeads(3)])
    model.compile("adam", logits_loss())
    with pytest.raises(ValueError, match="cardinality"):
        fit(model, X[:, :4], Y[:-1])
    learn(model, X, Y)
    assert model.num_tasks == 1
