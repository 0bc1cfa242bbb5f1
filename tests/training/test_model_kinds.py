"""Every kind of model learns a task without losing the last, and can be cut, grown and served."""

import dataclasses
import warnings

import keras
import model_kinds
import numpy as np
import pytest
import two_tasks
from helpers import python, tensorflow
from keras import layers, ops
from model_kinds import KINDS, hidden, out
from numpy.testing import assert_allclose, assert_array_equal
from two_tasks import adam, assert_learns_and_keeps, predict

import keras_conceptor as kc
from keras_conceptor.protection import structure
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay import answers, encoding

BACKEND = keras.backend.backend()
OLD_X, NEW_X, _ = two_tasks.inputs_of((6,))
MARKS = {
    "sequential": [pytest.mark.jax_only],
    "nested": [pytest.mark.jax_only],
    "subclassed": [pytest.mark.tensorflow_only],
    "configless": [pytest.mark.jax_only],
    "siamese": [pytest.mark.tensorflow_only],
    "autoencoder": [pytest.mark.short],
}
EACH_KIND = pytest.mark.parametrize("name", [pytest.param(k, marks=MARKS[k]) for k in KINDS])


def assert_close(first, second):
    pairs = zip(keras.tree.flatten(first), keras.tree.flatten(second), strict=True)
    for one, other in pairs:
        assert_allclose(one, other, atol=1e-5)


def consolidated(name):
    kind = KINDS[name]
    stock = kind.build()
    tasks = kind.tasks_for(stock)
    model = kind.compile(kc.protect(stock, in_place=kind.in_place))
    model.consolidate(tasks.old_x, verbose=0)
    assert (model is stock) == kind.in_place
    return model, tasks


def layer_of(model, name):
    return next(each for each in structure.layers_of(model, layers.Dense) if each.name == name)


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    folder, found = tmp_path_factory.mktemp("models"), {}
    items = [item for item in request.session.items if "outcomes" in item.fixturenames]
    for name in (item.callspec.params["name"] for item in items if item.module is request.module):
        (model, tasks), stock = consolidated(name), KINDS[name].compile(KINDS[name].build())
        if name == "configless":  # Keras cannot load such a model, but only its weights.
            model.save_weights(folder / "model.weights.h5")
            fresh = KINDS[name].compile(kc.protect(KINDS[name].build(), in_place=True))
            fresh.load_weights(folder / "model.weights.h5")
            found[name] = {"loaded": tasks.errors(fresh), "there": tasks.learn(fresh)}
        else:
            tasks.leave_with(model, folder / name)
        found.setdefault(name, {}).update(start=tasks.errors(stock), stock=tasks.learn(stock))
    python(two_tasks.__file__, "model_kinds", folder)
    for name, (loaded, there) in two_tasks.results_of(folder).items():
        found[name] |= {"loaded": loaded, "there": there}
    return found


@EACH_KIND
@pytest.mark.slow
def test_a_model_learns_and_keeps_in_a_new_process(name, outcomes):
    found = {k: np.array(list(map(keras.tree.flatten, v))) for k, v in outcomes[name].items()}
    assert_allclose(found["loaded"], found["start"], rtol=1e-4, atol=1e-9)
    for output in range(found["start"].shape[1]):
        assert_learns_and_keeps(*(found[key][:, output] for key in ("there", "start", "stock")))


@EACH_KIND
@pytest.mark.slow
def test_strip_grow_rollback_and_export(name, tmp_path):
    model, tasks = consolidated(name)
    stock = kc.strip(model)
    assert isinstance(model, type(KINDS[name].make()))
    assert type(stock) is type(KINDS[name].make()) and not structure.sites_of(stock)
    assert_close(predict(stock, tasks.old_x), tasks.old_y)

    grown = kc.grow(model, "hidden", 2) if name != "autoencoder" else kc.grow(model, "out", 1)
    if name == "autoencoder":
        assert_close(predict(grown, tasks.old_x)[:, :6], tasks.old_y)
    else:
        assert [layer_of(each, "hidden").units for each in (model, grown)] == [8, 10]
        assert_close(predict(grown, tasks.old_x), tasks.old_y)
        grown.train_on_batch(tasks.new_x, tasks.new_y)
        assert np.array(layer_of(grown, "out").kernel)[8:].any()
    kc.rollback(grown)
    assert [w.shape for w in grown.trainable_weights] == [w.shape for w in model.trainable_weights]
    assert_close(predict(grown, tasks.old_x), tasks.old_y)

    if BACKEND != "torch":
        tf = tensorflow()
        model.export(tmp_path / "served")
        served = tf.saved_model.load(tmp_path / "served")
        assert_close(served.serve(tasks.old_x), tasks.old_y)


@pytest.mark.short
@pytest.mark.tensorflow_only
@pytest.mark.parametrize("name", ["nested", "subclassed", "configless"])
def test_added_classes_are_saved_stripped_and_taken_back(name, tmp_path):
    model, tasks = consolidated(name)
    grown = kc.add_classes(model, 2, "main" if name == "nested" else None)
    kc.strip(grown).save(tmp_path / "stock.keras")
    copies = [grown, keras.saving.load_model(tmp_path / "stock.keras")]
    if name != "configless":
        grown.save(tmp_path / "grown.keras")
        copies.append(keras.saving.load_model(tmp_path / "grown.keras"))
    for copy in copies:
        found = keras.tree.flatten(predict(copy, tasks.old_x))[0]
        assert found.shape[1] == 5
        assert_close(found[:, :3], keras.tree.flatten(tasks.old_y)[0])
    kc.rollback(last := copies[-1 if name != "configless" else 0])
    assert_close(predict(last, tasks.old_x), tasks.old_y)


@pytest.mark.jax_only
def test_a_subclassed_model_trains_after_it_has_gained_classes():
    model, tasks = consolidated("subclassed")
    grown = kc.add_classes(model, 1)
    before = predict(grown, tasks.old_x)
    grown.fit(tasks.old_x, before + np.float32([0, 0, 0, 1]), verbose=0)
    assert np.mean(predict(grown, tasks.old_x) - before, axis=0)[3] > 0.2


def test_the_error_names_in_place_which_keeps_the_object():
    stock = KINDS["configless"].build()
    with pytest.raises(ValueError, match="in_place=True"):
        kc.protect(stock)
    assert not structure.sites_of(stock)
    assert kc.protect(stock, in_place=True) is stock
    assert isinstance(stock, model_kinds.Configless) and stock.describe() == "mine"


class Assembled(keras.Model):
    def __init__(self, parts):
        inputs = keras.Input((6,))
        super().__init__(inputs, parts.out(parts.hidden(inputs)))
        self.hidden, self.beta = parts.hidden, 3


class Weighted(keras.Model):
    def __init__(self, *args, beta=1, **kwargs):
        super().__init__(*args, **kwargs)
        self.beta = beta


@pytest.mark.short
@pytest.mark.tensorflow_only
@pytest.mark.parametrize("has_config", [False, True])
def test_a_graph_with_a_constructor_of_its_own_keeps_its_attributes(has_config):
    stock = Assembled(model_kinds.Parts(hidden(), out()))
    stock = Weighted(stock.input, stock.output, beta=3) if has_config else stock
    expected = predict(stock, OLD_X)
    model = kc.protect(stock, in_place=not has_config)
    for copy in (model, kc.strip(model), grown := kc.grow(model, "hidden", 2)):
        assert copy.beta == 3 and type(copy).__name__ == type(stock).__name__
        assert_close(predict(copy, OLD_X), expected)
    assert [each.get_layer("hidden").units for each in (model, grown)] == [8, 10]
    assert has_config or grown.hidden is grown.get_layer("hidden")


@pytest.mark.jax_only
def test_an_unbuilt_model_is_protected_once_it_is_built():
    with pytest.raises(ValueError, match="trained=False"):
        kc.protect(model_kinds.Subclassed())
    tasks = KINDS["subclassed"].tasks_for(KINDS["subclassed"].build())
    model = kc.protect(model_kinds.Subclassed(), trained=False)
    model.compile(adam(), "mse")
    dataclasses.replace(tasks, new_x=tasks.old_x, new_y=tasks.old_y).learn(model)
    model.consolidate(tasks.old_x, verbose=0)
    stock = kc.strip(model)
    stock.compile(adam(), "mse")
    start = tasks.errors(stock)
    assert_learns_and_keeps(tasks.learn(model), start, tasks.learn(stock))


def step_by_hand(model, optimizer, x, y, with_losses):
    """A function that takes one step, written as the Keras guides do for this back end."""
    weights = model.trainable_variables

    def loss_of(outputs, losses):
        return ops.mean(ops.square(outputs - ops.convert_to_tensor(y))) + sum(losses)

    def loss():
        return loss_of(model(x, training=True), model.losses if with_losses else [])

    if BACKEND == "tensorflow":
        tf = tensorflow()

        @tf.function(autograph=False)
        def step():
            with tf.GradientTape() as tape:
                value = loss()
            optimizer.apply(tape.gradient(value, weights), weights)

    elif BACKEND == "torch":
        import torch

        def step():
            model.zero_grad()
            loss().backward()
            with torch.no_grad():
                optimizer.apply([weight.value.grad for weight in weights], weights)

    else:
        import jax

        def evaluate(trainable, fixed):
            found = model.stateless_call(
                trainable, fixed, x, training=True, return_losses=with_losses
            )
            return loss_of(found[0], found[2] if with_losses else []), found[1]

        @jax.jit
        def update(trainable, fixed, moments):
            gradients, fixed = jax.grad(evaluate, has_aux=True)(trainable, fixed)
            trainable, moments = optimizer.stateless_apply(moments, gradients, trainable)
            return trainable, fixed, moments

        def step():
            groups = (weights, model.non_trainable_variables, optimizer.variables)
            values = update(*([each.value for each in group] for group in groups))
            for variable, value in zip(*map(keras.tree.flatten, (groups, values)), strict=True):
                variable.assign(value)

    optimizer.build(weights)
    return step


@pytest.mark.short
def test_a_loop_by_hand_is_protected_or_fails():
    model, tasks = consolidated("subclassed")
    stock = kc.strip(model)
    start = tasks.errors(stock)
    model.begin_task()
    with pytest.raises(RuntimeError, match="model.losses|return_losses"):
        step_by_hand(model, adam(), tasks.new_x, tasks.new_y, with_losses=False)()
    kc.rollback(model)
    model.begin_task()
    for each in (model, stock):
        step = step_by_hand(each, adam(), tasks.new_x, tasks.new_y, with_losses=True)
        for _ in range(60):
            step()
    assert_learns_and_keeps(tasks.errors(model), start, tasks.errors(stock))


@pytest.mark.short
@pytest.mark.parametrize("kind", ["sequential", "subclassed"])
def test_a_file_with_an_open_task_gets_its_penalty_only_when_a_loop_asks(kind, tmp_path):
    model, tasks = consolidated(kind)
    model.begin_task()
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    loaded.predict(tasks.old_x, verbose=0)
    assert all(site.is_stale for site in structure.sites_of(loaded))
    for each in (model, loaded):
        step = step_by_hand(each, adam(), tasks.new_x, tasks.new_y, with_losses=True)
        for _ in range(10):
            step()
    assert_allclose(predict(loaded, tasks.old_x), predict(model, tasks.old_x), atol=1e-4)


@pytest.mark.short
@pytest.mark.skipif(BACKEND == "tensorflow", reason="Its optimizers are those of Keras.")
def test_a_loop_with_the_back_ends_own_optimizer_fails_without_the_penalty():
    model, tasks = consolidated("subclassed")
    model.begin_task()
    before = predict(model, tasks.old_x)

    def step(with_losses):
        if BACKEND == "torch":
            import torch

            (model(NEW_X).sum() + sum(model.losses if with_losses else [])).backward()
            return torch.optim.SGD(model.parameters(), 0.01).step()
        import jax

        fixed = [each.value for each in model.non_trainable_variables]
        return jax.grad(
            lambda w: model.stateless_call(w, fixed, NEW_X, return_losses=with_losses)[0].sum()
        )([each.value for each in model.trainable_variables])

    with pytest.raises(RuntimeError, match="earlier tasks would be forgotten"):
        step(with_losses=False)
    assert_close(predict(model, tasks.old_x), before)
    step(with_losses=True)


@pytest.mark.tensorflow_only
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_base_unfrozen_before_or_after_consolidate(when):
    base = keras.Sequential([keras.Input((6,)), hidden()], name="base")
    base.trainable = False
    stock = keras.Sequential([keras.Input((6,)), base, out()])
    tasks, model = KINDS["sequential"].tasks_for(stock), kc.protect(stock)
    model.compile(adam(), "mse")
    model.get_layer("base").trainable = when == "before"
    model.consolidate(tasks.old_x, verbose=0)
    model.get_layer("base").trainable = stock.trainable = True
    if when == "after":
        with pytest.warns(kc.UnguardedWeightsWarning, match="hidden"):
            model.train_on_batch(tasks.new_x, tasks.new_y)
        assert not np.array_equal(layer_of(model, "hidden").kernel, base.layers[0].kernel)
        return
    stock.compile(adam(), "mse")
    start = tasks.errors(stock)
    with warnings.catch_warnings(action="error", category=kc.UnguardedWeightsWarning):
        assert_learns_and_keeps(tasks.learn(model), start, tasks.learn(stock))


class Maybe(keras.Layer):
    def call(self, x, extra=None):
        return x if extra is None else x + extra

    def compute_output_shape(self, x_shape, extra_shape=None):
        return x_shape


def test_an_optional_input_and_rematerialized_layers():
    x, extra = keras.Input((6,), name="x"), keras.Input((6,), name="extra", optional=True)
    # On TensorFlow, Keras itself cannot trace a rematerialized Dense layer.
    with keras.RematScope(None if BACKEND == "tensorflow" else "full"):
        first = hidden()
    stock = keras.Model({"x": x, "extra": extra}, out()(first(Maybe()(x, extra))))
    kind = model_kinds.Kind(None, arrange=lambda x: {"x": x, "extra": None})
    tasks, model = kind.tasks_for(stock), kind.compile(kc.protect(stock, in_place=True))
    start = tasks.errors(model)
    model.consolidate(tasks.old_x, verbose=0)
    assert len(structure.sites_of(model)) == len(structure.matrices_of(model)) == 2
    old, new = tasks.learn(model)
    assert new < 0.25 * start[1] and old < 0.03 * start[1]


class Counting(keras.Layer):
    def build(self, shape):
        self.steps = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self.steps.assign_add(1.0)
        return x


class Metered(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.level = keras.metrics.Mean(name="level")

    def call(self, x):
        self.level.update_state(ops.mean(ops.abs(x)))
        return x


def stock_and_protected(layer):
    stock = keras.Sequential([keras.Input((6,)), layer, out()])
    models = stock, kc.protect(stock, trained=False)
    for each in models:
        each.compile("sgd", "mse")
    return models


def two_steps(model):
    return model.fit(OLD_X, OLD_X[:, :3], batch_size=128, shuffle=False, verbose=0).history


@pytest.mark.short
@pytest.mark.jax_only
def test_a_layer_that_writes_its_own_weight_stops_at_consolidate():
    model = stock_and_protected(Counting())[1]
    two_steps(model)
    assert model.layers[0].steps.numpy() == 2
    model.consolidate(OLD_X, verbose=0)
    two_steps(model)
    assert model.layers[0].steps.numpy() == 2


@pytest.mark.short
def test_a_metric_inside_a_layer_behaves_as_in_keras():
    stock, model = stock_and_protected(Metered())

    def level(each):
        try:
            return two_steps(each)["level"]
        except TypeError:
            assert BACKEND == "jax"
            return "refused"

    expected = level(stock)
    assert level(model) == expected
    model.consolidate(OLD_X, verbose=0)
    assert level(model) == expected


def texts(words, seed):
    picks = np.random.default_rng(seed).choice(words, (two_tasks.ROWS, 2))
    return np.array([" ".join(each) for each in picks], object), picks


@pytest.mark.tensorflow_only
@pytest.mark.skipif(BACKEND != "tensorflow", reason="Text inside a model needs TensorFlow.")
@pytest.mark.slow
def test_text_in_every_mode_and_new_words(tmp_path):
    tf = tensorflow()
    modes = ("int", "multi_hot", "count", "tf_idf")
    (old_x, _), (new_x, picks) = texts(["ant", "bee", "cat"], 0), texts(["ant", "dog", "eel"], 1)
    inputs, outputs = keras.Input((), dtype="string"), {}
    for mode in modes:
        length = 2 if mode == "int" else None
        words = layers.TextVectorization(output_mode=mode, output_sequence_length=length, name=mode)
        words.adapt(old_x)
        x = words(inputs)
        x = layers.Flatten()(layers.Embedding(5, 4)(x)) if mode == "int" else x
        outputs[mode] = layers.Dense(1, name=f"{mode}_out")(x)
    stock = keras.Model(inputs, outputs)
    model = kc.protect(stock)
    model.compile(adam(), dict.fromkeys(modes, "mse"))
    model.consolidate(old_x, verbose=0)
    before = [predict(stock, tf.constant(x)) for x in (old_x, new_x)]
    for mode in modes:
        model = kc.add_words(model, ["Eel!", "Dog,", "ant"], mode)
        assert model.get_layer(mode).get_vocabulary()[-2:] == ["dog", "eel"]
    assert_close(predict(model, tf.constant(old_x)), before[0])
    assert_close(predict(model, tf.constant(new_x))["count"], before[1]["count"])

    if tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 16):
        model.save(tmp_path / "text.keras")  # Keras 3.12 can load no adapted tf-idf layer.
        model = keras.saving.load_model(tmp_path / "text.keras")
    shift = np.sum(1.0 * (picks == "dog") - (picks == "eel"), axis=1, keepdims=True)
    new_y = {mode: before[1][mode] + shift for mode in modes}
    model.fit(new_x, new_y, batch_size=8, epochs=3, verbose=0)
    found = [predict(model, tf.constant(x)) for x in (old_x, new_x)]
    for mode in modes:
        assert two_tasks.distance(found[1][mode], new_y[mode]) < 0.25 * np.mean(shift**2), mode
        assert two_tasks.distance(found[0][mode], before[0][mode]) < 0.02 * np.mean(shift**2), mode

    model.export(tmp_path / "served")
    served = tf.saved_model.load(tmp_path / "served")
    assert_close(served.serve(tf.constant(new_x)), found[1])
    kc.rollback(model)
    assert_array_equal(
        model.get_layer("int").get_vocabulary(), stock.get_layer("int").get_vocabulary()
    )
    assert_close(predict(model, tf.constant(new_x)), before[1])


@keras.saving.register_keras_serializable("tests")
class Reader(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.words = layers.TextVectorization(output_sequence_length=2, name="words")
        self.rest = keras.Sequential([layers.Flatten(), out()])
        self.table = layers.Embedding(5, 4, name="table")

    def call(self, x):
        return self.rest(self.table(self.words(x)))


@pytest.mark.tensorflow_only
@pytest.mark.skipif(BACKEND != "tensorflow", reason="Text inside a model needs TensorFlow.")
def test_a_subclassed_model_with_new_words_is_copied_and_loaded(tmp_path):
    old_x, model = texts(["ant", "bee", "cat"], 0)[0], Reader()
    model.words.adapt(old_x)
    expected = model(x := ops.convert_to_tensor(["ant dog", "cat bee"]))
    kc.protect(model, in_place=True).consolidate(old_x, verbose=0)
    grown = kc.add_words(model, ["dog"])
    grown.save(tmp_path / "text.keras")
    kc.strip(grown).save(tmp_path / "stock.keras")
    loaded = [keras.saving.load_model(tmp_path / name) for name in ("text.keras", "stock.keras")]
    for copy in (grown, *loaded):
        assert copy.get_layer("words").get_vocabulary() == [*model.words.get_vocabulary(), "dog"]
        assert copy.get_layer("table").input_dim == 6
        assert_close(copy(x), expected)


@pytest.mark.tensorflow_only
@pytest.mark.skipif(BACKEND != "tensorflow", reason="Text inside a model needs TensorFlow.")
def test_bags_of_words_take_a_byte_each_and_run_in_batches_of_any_size():
    x, _ = texts(["ant", "bee", "cat"], 0)
    bag = layers.TextVectorization(output_mode="multi_hot", vocabulary=["ant", "bee", "cat"])
    model = kc.protect(keras.Sequential([keras.Input((), dtype="string"), bag, layers.Dense(2)]))
    model.compile(adam(), "mse")
    model.consolidate(x, verbose=0)
    entries = encoding.entries(model, x)
    assert entries[0].itemsize == 1
    for size in (8, 16, 32):  # TensorFlow ends by tracing for a batch of unknown size.
        (scores,) = answers.find(Protection.of(model), entries, size=size).scores
        assert_close(scores, model.predict(x, verbose=0))
