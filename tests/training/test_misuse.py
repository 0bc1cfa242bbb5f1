"""Each mistake gets an error that names the layer, the cause and the fix."""

import keras
import numpy as np
import pytest
from helpers import (
    answers,
    assert_same,
    block,
    fit,
    learn,
    logits_loss,
    mlp,
    toy,
    values,
)
from keras import layers
from numpy.testing import assert_allclose

import keras_conceptor as kc

X, Y = toy()
pytestmark = [pytest.mark.tensorflow_only, pytest.mark.eager]


def compiled(*stack, cls=kc.ConceptorSequential):
    model = cls([keras.Input((6,)), *stack, kc.TaskHeads(3)])
    model.compile("adam", logits_loss())
    return model


def test_a_regularizer_with_no_memory():
    method = kc.ConceptorRegularizer()
    for cls, name in ((kc.ConceptorSequential, "lonely"), (keras.Sequential, "")):
        lonely = layers.Dense(4, kernel_regularizer=method, name="lonely")
        with pytest.raises((ValueError, RuntimeError), match=f"(?s){name}.*no ConceptorMemory"):
            fit(compiled(*block(4, method), lonely, cls=cls), X, Y)


def test_a_memory_with_no_regularizer():
    with pytest.raises(ValueError, match="'bare'.*no conceptor regularizer.*kernel_regularizer"):
        compiled(layers.Dense(4, name="bare"), kc.ConceptorMemory())
    with pytest.raises(ValueError, match="follows 'input.*cannot protect"):
        compiled(kc.ConceptorMemory())


def test_a_bias_regularizer():
    method = kc.TwoSidedRegularizer()
    with pytest.raises(ValueError, match="'odd'.*bias_regularizer.*kernel_regularizer"):
        compiled(layers.Dense(4, bias_regularizer=method, name="odd"), kc.ConceptorMemory())
    with pytest.raises(ValueError, match="'odd/bias'.*kernel_regularizer"):
        fit(compiled(layers.Dense(4, bias_regularizer=method, name="odd")), X, Y)


def test_a_layer_called_twice_is_remembered_in_both_uses():
    inputs, (dense, memory) = keras.Input((6,)), block(6, kc.TwoSidedRegularizer(), name="twice")
    model = kc.ConceptorModel(inputs, kc.TaskHeads(3)(dense(memory(dense(inputs)))))
    model.compile("adam", logits_loss())
    learn(model, X, Y)
    rows = np.vstack([answers(dense, X), answers(dense, answers(dense, X))])
    expected = kc.Conceptor.from_correlation(rows.T @ rows / len(rows), 4.0)
    assert_allclose(memory.conceptor.matrix, expected.matrix, atol=1e-4)


def test_a_branch_inside_a_block():
    inputs, (dense, memory) = keras.Input((6,)), block(6, kc.TwoSidedRegularizer(), None, "fork")
    x = dense(inputs)
    with pytest.raises(ValueError, match="'fork' branches"):
        kc.ConceptorModel(inputs, x + memory(layers.ReLU()(x))).consolidate(X)


def test_a_memory_shared_or_doubled():
    first, memory = block(4, kc.TwoSidedRegularizer(), name="first")
    x = first(keras.Input((6,)))
    with pytest.raises(ValueError, match="already closes 'first'"):
        memory(block(4, kc.TwoSidedRegularizer())[0](memory(x)))
    with pytest.raises(ValueError, match="'first'.*already closes"):
        kc.ConceptorMemory()(x)


def test_a_quantized_layer():
    model = mlp()
    model.layers[0].quantize("int8")
    with pytest.raises(ValueError, match="'hidden_0'.*quantized"):
        fit(model, X, Y)


def test_lora_trains_under_the_penalty():
    model = mlp(optimizer=keras.optimizers.SGD(0.1))
    learn(model, X, Y)
    dense, old = model.layers[0], answers(model, X)
    dense.enable_lora(2)
    model.compile(keras.optimizers.Adam(0.02), lambda y, p: 0 * p)
    dense.lora_kernel_b.assign(np.full((2, 8), 0.3, "float32"))
    before = np.abs(answers(model, X) - old).mean()
    fit(model, X, Y, epochs=5)
    assert np.abs(answers(model, X, 0) - old).mean() < 0.7 * before


@pytest.mark.parametrize("method", [kc.ConceptorAidedBackprop, kc.TwoSidedRegularizer])
def test_a_plain_model_trains_as_ours_does_after_any_call(method):
    results = []
    for cls in (keras.Sequential, kc.ConceptorSequential):
        keras.utils.set_random_seed(0)
        model = mlp(method(), cls=cls, optimizer=keras.optimizers.AdamW(0.01, weight_decay=1.0))
        kc.consolidate(model, X, verbose=0)
        fit(model, *toy(1), callbacks=[kc.BeginTask()])
        results.append(values(model))
    assert_same(*results)


def test_a_trunk_called_with_training_false_keeps_its_penalty():
    inputs, trunk = keras.Input((6,)), keras.Sequential(block(4, kc.TwoSidedRegularizer()))
    model = keras.Model(inputs, kc.TaskHeads(3)(trunk(inputs, training=False)))
    model.compile(keras.optimizers.SGD(0.1), logits_loss())
    kc.consolidate(model, X, verbose=0)
    model.compile(keras.optimizers.Adam(0.02), lambda y, p: 0 * p)
    kc.begin_task(model)
    kernel = trunk.layers[0].kernel
    kernel.assign(np.array(kernel) + 0.3)
    before = kc.drift(model).total
    fit(model, X, Y, epochs=5)
    assert kc.drift(model).total < 0.7 * before


def test_tasks_out_of_order():
    model = mlp()
    fit(model, X, Y)
    with pytest.raises(RuntimeError, match="Task 0 is still open.*consolidate"):
        model.begin_task()
    learn(model, X, Y)
    with pytest.raises(RuntimeError, match="already consolidated.*begin_task"):
        model.consolidate(X)
    for task in (1, -1, "cats", 0.0, True):
        with pytest.raises(ValueError, match="Unknown task.*0 to 0"):
            model.select_task(task)
    with pytest.raises(ValueError, match="Unknown task 5"):
        model.begin_task(5)
    with pytest.raises(ValueError, match="head of 3 units"):
        model.begin_task(0, units=4)
    with pytest.raises(ValueError, match="protect"):
        kc.consolidate(kc.strip(model), X)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: kc.ConceptorRegularizer(gamma=-1), "gamma"),
        (lambda: kc.TwoSidedRegularizer(num_probes=0), "num_probes"),
        (lambda: kc.ConceptorAidedBackprop(l2=float("nan")), "l2"),
        (lambda: kc.ConceptorMemory(aperture=0), "aperture"),
        (lambda: kc.TaskHeads(2.5), "units"),
        (lambda: kc.RidgeHead(2, l2=0), "l2"),
        (lambda: mlp().consolidate(X, weight=0), "weight"),
        (lambda: mlp().consolidate(X, decay=2), "decay"),
        (lambda: kc.protect(kc.strip(mlp()), "l2"), "regularizer"),
    ],
)
def test_invalid_settings(call, name):
    with pytest.raises(ValueError, match=f"`{name}` must"):
        call()


def test_a_memory_that_would_not_fit_is_refused_before_it_is_allocated():
    inputs = keras.Input((2_000_000,))
    x = layers.Dense(1, kernel_regularizer=kc.TwoSidedRegularizer(), name="wide")(inputs)
    with pytest.raises(ValueError, match="'wide' would need.*smaller `budget_mb`"):
        kc.ConceptorMemory(budget_mb=1e9)(x)
    with pytest.raises(ValueError, match="'wide' is too wide.*larger `budget_mb`"):
        kc.ConceptorMemory(budget_mb=1)(x)
    with pytest.raises(ValueError, match="'ridge' would need.*fewer features"):
        kc.RidgeHead(1, name="ridge")(inputs)


def test_a_constraint_that_would_blow_up_the_increment():
    def ones(shape, dtype):
        return keras.ops.ones(shape, dtype)

    dense = layers.Dense(3, kernel_initializer=ones, name="unit", kernel_constraint="unit_norm")
    model = kc.protect(keras.Sequential([keras.Input((6,)), dense]))
    model.compile("adam", logits_loss())
    model.consolidate(X, verbose=0)
    with pytest.raises(ValueError, match="'unit/kernel'.*small increment"):
        fit(model, X, Y)
