"""The life of a task, and the training step."""

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    METHODS,
    answers,
    assert_same,
    block,
    fit,
    learn,
    logits_loss,
    mlp,
    shared_out,
    toy,
)
from keras import optimizers
from numpy.testing import assert_allclose, assert_array_equal

import keras_conceptor as kc

X, Y = toy()


@pytest.mark.parametrize("method", shared_out(METHODS))
def test_life_of_a_task(method):
    model = mlp(method(), optimizer=optimizers.AdamW(0.01, weight_decay=0.1))
    site, heads = model.layers[1].sites[0], model.layers[2]
    assert (model.num_tasks, model.open_task) == (0, 0)
    fit(model, X, Y)
    before = model.predict(X, verbose=0)
    model.consolidate(X, verbose=0)
    assert (model.num_tasks, model.open_task) == (1, None)
    assert_array_equal(model.predict(X, verbose=0), before)

    frozen, head = site.frozen_matrix(), heads.head(0)
    assert_array_equal(frozen[:-1], np.array(model.layers[0].kernel))
    fit(model, *toy(1))
    fit(model, *toy(1))
    assert (model.num_tasks, model.open_task, model.selected_task) == (1, 1, 1)
    assert int(np.array(model.optimizer.iterations)) == 4
    assert_array_equal(site.frozen_matrix(), frozen)
    assert_array_equal(heads.head(0), head)
    assert not np.allclose(frozen[:-1], np.array(model.layers[0].kernel))

    model.select_task(0)
    hidden = answers(model.layers[0], X)
    assert_allclose(model.predict(X, verbose=0), hidden @ head[:-1] + head[-1], atol=1e-5)


@pytest.mark.tensorflow_only
@pytest.mark.eager
def test_a_head_starts_smaller_and_moves_faster_by_its_rate_factor():
    x, y = toy()
    models = []
    for factor in (1, 4):
        keras.utils.set_random_seed(0)
        models.append(kc.ConceptorSequential([keras.Input((6,)), kc.TaskHeads(3, 0, factor)]))
        models[-1].compile(keras.optimizers.SGD(0.4 / factor), logits_loss())
    plain, fast = (model.layers[0] for model in models)
    assert_allclose(4 * fast.head(0), plain.head(0), rtol=1e-5)
    fast.kernel.assign(np.array(plain.kernel))
    for model in models:
        fit(model, x, y)
    assert_allclose(fast.head(0), plain.head(0), atol=1e-5)
    assert kc.TaskHeads.from_config(fast.get_config()).rate_factor == 4


@pytest.mark.skipif(BACKEND == "torch", reason="PyTorch traces nothing")
def test_nothing_is_traced_again_after_the_second_task():
    traces = []

    class Counter(keras.Layer):
        def call(self, x):
            traces.append(1)
            return x

    model = mlp(extra=[Counter()])
    sizes = []
    for task in range(4):
        learn(model, *toy(task))
        model.select_task(0)
        model.predict(X, verbose=0)
        sizes.append((len(traces), sum(np.prod(w.shape) for w in model.variables)))
    assert len(set(sizes[1:])) == 1


@pytest.mark.short
@pytest.mark.eager
def test_logs_keep_loss_and_penalty_apart():
    model = mlp(
        kc.ConceptorRegularizer(l2=1.0), optimizer=optimizers.SGD(0.0), metrics=["accuracy"]
    )
    weights = np.linspace(0, 2, len(X))
    logs = fit(model, X, Y, sample_weight=weights, validation_data=(X, Y))
    assert set(logs) == {"loss", "penalty", "accuracy", "val_loss", "val_accuracy"}
    logits = answers(model, X)
    assert logs["loss"][0] == pytest.approx(float(logits_loss()(Y, logits, weights)), rel=1e-5)
    assert logs["val_loss"][0] == pytest.approx(float(logits_loss()(Y, logits)), rel=1e-5)
    assert logs["penalty"][0] == pytest.approx(
        np.sum(np.array(model.layers[0].kernel) ** 2), rel=1e-3
    )
    loss, _ = model.evaluate(X, Y, verbose=0)
    assert loss == pytest.approx(logs["val_loss"][0])


@pytest.mark.tensorflow_only
@pytest.mark.eager
def test_fit_and_its_validation_use_the_open_task_whatever_is_selected():
    model = mlp()
    learn(model, X, Y)
    model.begin_task()
    model.select_task(0)
    logs = fit(model, X, Y, validation_data=(X, Y))
    assert model.selected_task == 0
    assert model.evaluate(X, Y, verbose=0) != pytest.approx(logs["val_loss"][0])
    model.select_task(1)
    assert model.evaluate(X, Y, verbose=0) == pytest.approx(logs["val_loss"][0])


@pytest.mark.short
@pytest.mark.jax_only
def test_heads_differ_in_name_width_and_loss_and_can_be_reopened():
    model = mlp(metrics=["accuracy"])
    model.begin_task("colours")
    learn(model, X, Y, epochs=5)
    model.begin_task("size", units=1)
    model.compile(optimizers.Adam(0.01), "mse")
    logs = learn(model, X, X[:, :1], epochs=10)
    assert logs["loss"][-1] < logs["loss"][0] / 2
    assert model.task_names == ["colours", "size"]
    assert model.predict(X, verbose=0).shape == (64, 1)
    model.select_task("colours")
    before, other = model.predict(X, verbose=0), model.layers[2].head(1)
    assert before.shape == (64, 3)

    assert model.begin_task("colours") == 0
    assert_allclose(model.predict(X, verbose=0), before, atol=1e-6)
    model.compile(optimizers.Adam(0.01), logits_loss())
    loss = model.evaluate(X, Y, verbose=0)
    learn(model, X, Y, epochs=5)
    assert model.evaluate(X, Y, verbose=0) < loss
    assert model.num_tasks == 2
    assert_array_equal(model.layers[2].head(1), other)


@pytest.mark.parametrize("cls", shared_out([keras.Model, kc.ConceptorModel]))
@pytest.mark.eager
def test_functional_models(cls):
    inputs = x = keras.Input((6,))
    for layer in [*block(8, kc.ConceptorRegularizer(l2=0.1)), kc.TaskHeads(3)]:
        x = layer(x)
    model = cls(inputs, x)
    model.compile("adam", logits_loss())
    learn(model, X, Y)
    head = model.layers[-1].head(0)
    logs = fit(model, *toy(1), callbacks=[kc.BeginTask()], validation_data=(X, Y))
    assert logs["val_loss"][0] == pytest.approx(
        float(logits_loss()(Y, answers(model, X, 1))), rel=1e-5
    )
    assert_array_equal(model.layers[-1].head(0), head)


@pytest.mark.tensorflow_only
@pytest.mark.eager
def test_a_plain_model_does_not_train_without_an_open_task(tmp_path):
    model = mlp(cls=keras.Sequential)
    learn(model, X, Y)
    model.save(tmp_path / "plain.keras")
    before = model.get_weights()
    for each in (model, keras.saving.load_model(tmp_path / "plain.keras")):
        with pytest.raises(RuntimeError, match="begin_task"):
            fit(each, X, Y)
    assert_same(model.get_weights(), before)


@pytest.mark.tensorflow_only
@pytest.mark.eager
def test_a_model_with_no_input_layer():
    model = kc.ConceptorSequential([*block(8, kc.TwoSidedRegularizer()), kc.TaskHeads(3)])
    model.compile("adam", logits_loss())
    learn(model, X, Y)
    assert fit(model, *toy(1))["penalty"][0] > 0
    assert model.layers[1].conceptor.quota > 0.5


@pytest.mark.parametrize(
    ("policy", "method"),
    [
        *shared_out([("mixed_float16", each) for each in METHODS]),
        pytest.param("mixed_bfloat16", kc.TwoSidedRegularizer, marks=pytest.mark.jax_only),
    ],
)
@pytest.mark.skipif(BACKEND == "torch", reason="PyTorch has no XLA")
@pytest.mark.slow
def test_mixed_precision_under_xla(policy, method):
    logs = {}
    for each in (policy, "float32"):
        keras.utils.set_random_seed(0)
        keras.config.set_dtype_policy(each)
        try:
            model = mlp(method(), widths=(16,), jit_compile=each == policy or BACKEND == "jax")
        finally:
            keras.config.set_dtype_policy("float32")
        learn(model, X, Y, epochs=5)
        logs[each] = fit(model, *toy(1), epochs=10)
        assert model.layers[1].sites[0].frozen_kernel.dtype == "float32"
    assert logs[policy]["loss"][-1] < 0.95 * logs[policy]["loss"][0]
    for key in ("loss", "penalty"):
        assert logs[policy][key][-1] == pytest.approx(logs["float32"][key][-1], rel=0.15)


@pytest.mark.tensorflow_only
@pytest.mark.skipif(BACKEND != "tensorflow", reason="Only TensorFlow has float64 by default")
def test_a_float64_model_is_updated_as_a_float32_one_is():
    found, matrix = [], np.random.default_rng(0).normal(size=(X.shape[1], 3))
    for policy in ("float64", "float32"):
        keras.utils.set_random_seed(0)
        head = keras.layers.Dense(3, "softmax", dtype=policy)
        stock = keras.Sequential([keras.Input(X.shape[1:], dtype=policy), head])
        head.kernel.assign(matrix)
        model = kc.protect(stock)
        model.compile("adam", "sparse_categorical_crossentropy")
        model.consolidate(X, (X @ matrix).argmax(axis=1), verbose=0)
        model = kc.add_classes(model, 1)
        model.fit(X + 3, np.full(len(X), 3), verbose=0)
        found.append(np.mean(np.argmax(model(X + 3), axis=1) == 3))
    assert found[0] == pytest.approx(found[1], abs=0.05) and found[0] > 0.8


@pytest.mark.jax_only
def test_steps_per_execution_changes_nothing():
    results = []
    for steps in (1, 2):
        keras.utils.set_random_seed(0)
        model = mlp(kc.ConceptorRegularizer(), steps_per_execution=steps)
        learn(model, X, Y)
        fit(model, *toy(1), epochs=2)
        results.append(answers(model, X))
    assert_allclose(*results, atol=1e-5)


@pytest.mark.tensorflow_only
@pytest.mark.eager
def test_a_trained_task_is_not_taken_for_a_blank_one_after_compile():
    model = mlp()
    fit(model, X, Y)
    model.compile("adam", logits_loss())
    with pytest.raises(RuntimeError, match="still open"):
        model.begin_task("next", units=2)


@pytest.mark.tensorflow_only
@pytest.mark.eager
def test_a_plain_model_validates_on_the_open_task():
    model = mlp(cls=keras.Sequential)
    learn(model, X, Y)
    kc.begin_task(model)
    kc.select_task(model, 0)
    logs = fit(model, X, Y, validation_data=(X, Y))
    assert logs["val_loss"][0] == pytest.approx(
        float(logits_loss()(Y, answers(model, X, 1))), rel=1e-5
    )


@pytest.mark.tensorflow_only
@pytest.mark.eager
def test_own_schedules_losses_and_metrics_follow_the_model():
    class Constant(optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.01

    def own(y, logits):
        return keras.losses.categorical_crossentropy(y, logits, from_logits=True)

    model = mlp(optimizer=optimizers.Adam(Constant()), loss=own, metrics=[keras.metrics.F1Score()])
    learn(model, X, np.eye(3)[Y])
    model = kc.grow(model, "hidden_0", 2)
    logs = fit(model, X, np.eye(4)[Y], callbacks=[kc.BeginTask("wide", units=4)])
    assert logs["f1_score"][0].shape == (4,) and model.task_names == [None, "wide"]
    look = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: model.select_task(0))
    with pytest.raises(RuntimeError, match="another width.*strip"):
        fit(model, X, np.eye(4)[Y], callbacks=[look])


@pytest.mark.tensorflow_only
@pytest.mark.eager
def test_callbacks_come_in_any_form_that_keras_takes():
    model, epochs = mlp(), []
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: epochs.append(epoch))
    ready = keras.callbacks.CallbackList([note], add_history=True, model=model)
    for given in (note, (note,), ready):
        model.fit(X, Y, 64, 1, 0, given)
    assert epochs == [0, 0, 0]
    model.consolidate(X, verbose=0)
    fit(model, X, Y, callbacks=kc.BeginTask("alone"))
    assert model.task_names == [None, "alone"]


@pytest.mark.eager
def test_a_compute_loss_of_four_arguments():
    class Own(kc.ConceptorSequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            return 2 * logits_loss()(y, y_pred)

    model = mlp(cls=Own, optimizer=optimizers.SGD(0.0))
    logs = learn(model, X, Y)
    assert logs["loss"][0] == pytest.approx(2 * float(logits_loss()(Y, answers(model, X))), 1e-5)


class Counting(keras.Layer):
    def build(self, shape):
        self.count = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self.count.assign_add(1.0)
        return x


def test_a_frozen_layer_does_not_write_its_own_weights():
    model = mlp(extra=[layer := Counting()])
    learn(model, X, Y)
    assert np.array(layer.count) == 2
    fit(model, X, Y)
    assert np.array(layer.count) == 2


@pytest.mark.jax_only
def test_a_metric_in_a_layer_does_what_it_does_in_keras():
    class Measuring(keras.Layer):
        def __init__(self):
            super().__init__()
            self.level = keras.metrics.Mean(name="level")

        def call(self, x):
            self.level.update_state(7.0)
            return x

        def compute_output_shape(self, shape):
            return shape

    def outcome(cls):
        head = keras.layers.Dense(3) if cls is keras.Sequential else kc.TaskHeads(3)
        model = cls([keras.Input((6,)), Measuring(), head])
        model.compile("sgd", logits_loss())
        try:
            return fit(model, X, Y)["level"]
        except (TypeError, ValueError) as error:
            return type(error)

    assert outcome(kc.ConceptorSequential) == outcome(keras.Sequential)
