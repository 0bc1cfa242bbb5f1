"""Each of Keras's routes brings back the tasks, their names, the memories and what is frozen."""

import functools

import keras
import numpy as np
import pytest
from helpers import answers, assert_same, fit, learn, logits_loss, mlp, shared_out, toy, values
from keras import layers
from numpy.testing import assert_array_equal

import keras_conceptor as kc

X, Y = toy()
pytestmark = pytest.mark.eager


class Net(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.stack = [layers.Dense(8), layers.BatchNormalization(), layers.Dense(3)]

    def call(self, x):
        return functools.reduce(lambda h, layer: layer(h), self.stack, x)


def build(kind):
    if kind == "in place":
        model = Net()
        model(X)
        model = kc.protect(model, trained=False, in_place=True)
        model.compile(keras.optimizers.Adam(0.01), logits_loss())
        return model
    cls = keras.Sequential if kind == "plain" else kc.ConceptorSequential
    return mlp(widths=(8, 8), cls=cls, extra=[layers.BatchNormalization()])


@functools.cache
def saved(kind):
    """In the middle of its second task, which has a wider head if there are heads."""
    keras.utils.set_random_seed(1)
    model = build(kind)
    kc.begin_task(model, "first")
    learn(model, X, Y)
    old = answers(model, X)
    kc.begin_task(model, "second", units=None if kind == "in place" else 4)
    fit(model, *toy(1))
    return model, old


def by_list(model, fresh, folder):
    fresh.set_weights(model.get_weights())


def by_file(model, fresh, folder):
    model.save_weights(folder / "model.weights.h5")
    fresh.load_weights(folder / "model.weights.h5")


def by_tree(model, fresh, folder):
    fresh.set_state_tree(model.get_state_tree("numpy_array"))


def assert_restored(fresh, model, old):
    assert fresh.task_names == ["first", "second"] and fresh.open_task == 1
    assert [w.trainable for w in fresh.weights] == [w.trainable for w in model.weights]
    assert_same(values(fresh), values(model))
    assert list(kc.drift(fresh).values()) == pytest.approx(list(kc.drift(model).values()))
    kc.rollback(fresh)
    assert_array_equal(answers(fresh, X), old)


@pytest.mark.short
@pytest.mark.parametrize("route", [by_list, by_file, by_tree])
@pytest.mark.parametrize("kind", shared_out(["ours", "plain", "in place"]))
def test_a_fresh_model_takes_all_that_was_saved(kind, route, tmp_path):
    (model, old), fresh = saved(kind), build(kind)
    kc.begin_task(fresh)  # A plain model takes a wider head and an optimizer's state only so.
    route(model, fresh, tmp_path)
    if route is not by_list:
        assert_same(*([np.array(v) for v in x.optimizer.variables] for x in (fresh, model)))
    assert_restored(fresh, model, old)


@pytest.mark.tensorflow_only
@pytest.mark.filterwarnings("ignore:Skipping variable loading")
def test_an_untouched_plain_model_holds_its_tasks_until_the_next_call(tmp_path):
    (model, old), fresh, third = saved("plain"), build("plain"), build("plain")
    with pytest.raises(ValueError, match="begin_task.*set_state_tree"):
        by_tree(model, fresh, tmp_path)
    by_file(model, fresh, tmp_path)
    with pytest.raises(RuntimeError, match="has loaded finished tasks.*begin_task"):
        fit(fresh, X, Y)
    assert kc.drift(fresh).total == pytest.approx(kc.drift(model).total)
    by_file(fresh, third, tmp_path)  # It passes them on.
    kc.select_task(third, 1)
    assert_restored(third, model, old)


@pytest.mark.jax_only
@pytest.mark.parametrize("is_touched", [True, False])
def test_a_plain_model_around_a_protected_trunk(is_touched, tmp_path):
    def around():
        stack = [keras.Input((6,)), layers.Dense(8), layers.LayerNormalization()]
        trunk = kc.protect(keras.Sequential(stack), trained=False)
        return keras.Sequential([keras.Input((6,)), trunk, kc.TaskHeads(3)])

    model, fresh = around(), around()
    kc.consolidate(model if is_touched else model.layers[0], X, verbose=0)
    kc.summary(model)  # The heads learn of the trunk's task.
    by_file(model, fresh, tmp_path)
    for each in (model, fresh):
        kc.begin_task(each)
    assert [row.status for row in kc.summary(fresh)] == ["protected", "protected", "head"]
    assert_same(values(fresh), values(model))
    assert kc.summary(fresh).size_mb == kc.summary(model).size_mb


@pytest.mark.tensorflow_only
def test_the_state_tree_of_a_plain_model_in_its_first_task():
    model = build("plain")
    fit(model, X, Y)
    tree, before = model.get_state_tree("numpy_array"), answers(model, X)
    fit(model, X, Y)
    model.set_state_tree(tree)
    assert_array_equal(answers(model, X), before)


@pytest.mark.tensorflow_only
def test_a_state_tree_of_another_model_changes_nothing():
    model = mlp()
    before = values(model)
    with pytest.raises(ValueError, match="does not have the layers"):
        model.set_state_tree(saved("ours")[0].get_state_tree("numpy_array"))
    assert_same(values(model), before)
    assert model.num_tasks == 0


@pytest.mark.jax_only
@pytest.mark.skipif(not hasattr(keras.callbacks, "OrbaxCheckpoint"), reason="Keras is too old")
def test_orbax_checkpoints(tmp_path):
    pytest.importorskip("orbax.checkpoint")
    (source, old), model, fresh = saved("ours"), build("ours"), build("ours")
    model.set_weights(source.get_weights())
    keep = keras.callbacks.OrbaxCheckpoint(str(tmp_path), save_on_background=False)
    fit(model, *toy(1), callbacks=[keep])
    fresh.load_weights(str(tmp_path))
    for each in (fresh, keras.saving.load_model(str(tmp_path))):
        assert_restored(each, model, old)
