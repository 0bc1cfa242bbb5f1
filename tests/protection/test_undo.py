"""`rollback` and `blend`, alone and in random company."""

import re

import keras
import numpy as np
import pytest
from helpers import Crash, answers, assert_same, fit, learn, logits_loss, mlp, snapshot, toy, values
from keras import layers
from numpy.testing import assert_allclose, assert_array_equal

import keras_conceptor as kc
from keras_conceptor.consolidation import fullness, statistics
from keras_conceptor.protection.protection import Protection
from keras_conceptor.reviewing import judging
from keras_conceptor.reviewing.figures import Side

X, Y = toy()
pytestmark = pytest.mark.eager


def protected(optimizer=None, normalizes=True, method=None):
    stack = [
        layers.Dense(8, name="hidden_0"),
        layers.BatchNormalization(),
        layers.LayerNormalization(),
    ]
    stack = stack if normalizes else stack[:2]  # Neurons cannot be added before a layer norm.
    stock = keras.Sequential([keras.Input((6,)), *stack, layers.Dense(3)])
    model = kc.protect(stock, method, trained=False)
    model.compile(optimizer or keras.optimizers.Adam(0.01), logits_loss())
    return model


@pytest.mark.short
@pytest.mark.tensorflow_only
@pytest.mark.filterwarnings("ignore::keras_conceptor.UnguardedWeightsWarning")
def test_rollback_is_exact_also_from_a_file(tmp_path):
    model = protected()
    learn(model, X, Y)
    before = values(model)
    model.layers[1].trainable = True  # No memory holds what this layer's weights were.
    model = kc.add_classes(model, 2)
    fit(model, X, Y + 2)
    model.save(tmp_path / "model.keras")
    for each in (model, keras.saving.load_model(tmp_path / "model.keras")):
        kc.rollback(each)
        assert_same(values(each), before)
        assert (each.num_tasks, each.open_task, each.output_shape) == (1, None, (None, 3))
    first, second = fit(each, X, Y, epochs=2)["loss"]
    assert second < first


@pytest.mark.tensorflow_only
def test_rollback_ends_a_task_opened_by_mistake():
    model = mlp()
    with pytest.raises(RuntimeError, match="there was none"):
        kc.rollback(model)
    model.begin_task("cats")
    learn(model, X, Y)
    before = model.predict(X, verbose=0)
    for name, units in (("cast", 7), ("cats", None)):
        model.begin_task(name, units)
        fit(model, *toy(1))
        kc.rollback(model)
        assert (model.task_names, model.open_task, model.selected_task) == (["cats"], None, 0)
        assert_array_equal(model.predict(X, verbose=0), before)
    assert model.begin_task("dogs") == 1 and answers(model, X).shape == (64, 3)


@pytest.mark.tensorflow_only
def test_blend_keeps_a_share_and_can_be_called_again():
    model = protected()
    learn(model, X, Y)
    old = values(model)
    fit(model, *toy(1))
    new = values(model)
    for share in (0.25, 0, 1, 0.5):
        kc.blend(model, share)
        for found, a, b in zip(values(model), old, new, strict=True):
            assert_allclose(found, a + share * (b - a), atol=1e-6)
    fit(model, *toy(1))
    newer = values(model)
    kc.blend(model, 1)
    assert_same(values(model), newer)
    with pytest.raises(ValueError, match="`share` must"):
        kc.blend(model, 1.5)


@pytest.mark.tensorflow_only
def test_blend_spares_a_new_head_and_not_a_reopened_one():
    model = mlp()
    learn(model, X, Y)
    old = answers(model, X)
    model.begin_task(0)
    fit(model, *toy(1))
    kc.blend(model, 0)
    assert_array_equal(answers(model, X), old)
    kc.rollback(model)
    fit(model, *toy(1))
    head = model.layers[-1].head(1)
    kc.blend(model, 0)
    assert_array_equal(model.layers[-1].head(1), head)
    assert_array_equal(answers(model, X, 0), old)


@pytest.mark.tensorflow_only
def test_a_moving_average_does_not_bring_back_what_blend_removed():
    model = protected(
        keras.optimizers.SGD(0.5, use_ema=True), method=kc.TwoSidedRegularizer(refit=False)
    )
    model.consolidate(X, verbose=0)
    fit(model, *toy(1))
    kc.blend(model, 0)
    before = answers(model, X)
    model.optimizer.learning_rate = 0.0
    fit(model, *toy(1))
    assert_allclose(answers(model, X), before, atol=1e-5)


class Walk:
    """Calls made at random, beside a record of what the last `consolidate` left."""

    def __init__(self, model, seed, folder):
        self.model, self.rng, self.path = model, np.random.default_rng(seed), folder / "m.keras"
        self.has_heads = isinstance(model.layers[-1], kc.TaskHeads)
        self.checkpoints = []
        self.stages = list(self.rng.permutation([*self.STAGES, *self.INNER_STAGES]))
        self.fit()
        self.consolidate()
        self.save_weights()

    def data(self):
        return toy(int(self.rng.integers(9)), n=32)

    def view(self, model):
        """The tasks' names, the selected one, and each one's answers."""
        names, selected = model.task_names, model.selected_task
        assert len(model.class_names or ()) in (0, model.output_shape[-1])
        assert (
            sum(not x.change for x in kc.history(model))
            == Protection.of(model).progress.consolidations
        )
        found = [answers(model, X[:8], task) for task in range(len(names))]
        model.select_task(selected)
        return [np.array(list(map(str, names))), np.array(selected), *found]

    def state(self):
        """The `view`, and the weights below any heads."""
        below = (
            x
            for layer in self.model.layers[: -1 if self.has_heads else None]
            for x in values(layer)
        )
        return [*self.view(self.model), *below]

    def fit(self):
        fit(self.model, *self.data())

    def fit_on_nan(self):
        x, y = self.data()
        with pytest.raises(FloatingPointError):
            fit(self.model, x * np.nan, y)

    def fit_until_ctrl_c(self):
        with pytest.raises(KeyboardInterrupt):
            fit(self.model, *self.data(), epochs=3, initial_epoch=1, callbacks=[Crash()])

    def fit_on_too_few_labels(self):
        x, y = self.data()
        fit(self.model, x, y[:-1])

    def fit_on_too_few_columns(self):
        x, y = self.data()
        fit(self.model, x[:, :4], y)

    def consolidate(self):
        self.model.consolidate(self.data()[0], verbose=0)
        self.settled = self.state()

    def consolidate_nan(self):
        self.model.consolidate(self.data()[0] * np.nan, verbose=0)

    def begin_task(self):
        count = self.model.num_tasks
        if self.rng.random() < 0.4:
            self.model.begin_task(int(self.rng.integers(count)))
        else:
            units = int(self.rng.integers(3, 5)) if self.has_heads else None
            self.model.begin_task(f"task {count}", units)

    def select_task(self):
        self.model.select_task(int(self.rng.integers(self.model.num_tasks + 1)))

    def add_classes(self):
        self.model = kc.add_classes(self.model, self.one_more())

    def rename_classes(self):
        self.model = kc.rename_classes(self.model, {0: self.new_name()})

    def remove_classes(self):
        self.with_a_spare_class(lambda model, last: kc.remove_classes(model, [last]))

    def merge_classes(self):
        self.with_a_spare_class(lambda model, last: kc.merge_classes(model, [last], 1))

    def split_class(self):
        parts = [self.new_name(), self.new_name()]
        self.model = kc.split_class(self.model, self.model.output_shape[-1] - 1, parts)
        self.fit()
        self.consolidate()

    def one_more(self):
        return [self.new_name()] if self.model.class_names else 1

    def new_name(self):
        return f"class {self.rng.integers(10**9)}"

    def with_a_spare_class(self, change):
        """The labels of `data` must stay those of classes."""
        if not self.has_heads:
            self.rollback()
            self.split_class()
        self.model = change(self.model, self.model.output_shape[-1] - 1)
        kc.rollback(self.model)
        self.settled = self.state()

    def grow(self):
        self.model = kc.grow(self.model, "hidden_0", 1)

    def grow_and_learn_a_class(self):
        self.model = kc.add_classes(kc.grow(self.model, "hidden_0", 1), self.one_more())
        fit(self.model, self.data()[0], np.full(32, self.model.output_shape[-1] - 1))

    def quantize(self):
        (self.model if self.rng.random() < 0.5 else self.model.layers[0]).quantize("int8")

    def save_weights(self):
        path = self.path.with_name(f"{len(self.checkpoints)}.weights.h5")
        self.model.save_weights(path)
        self.checkpoints.append((path, self.model.get_weights(), self.settled))

    def load_weights(self):
        path, weights, settled = self.checkpoints[self.rng.integers(len(self.checkpoints))]
        self.model.load_weights(path)
        assert_same(self.model.get_weights(), weights)
        self.settled = settled

    def load_foreign_weights(self):
        mlp(widths=(5,)).save_weights(path := self.path.with_name("foreign.weights.h5"))
        self.model.load_weights(path)

    def blend(self):
        kc.blend(self.model, self.rng.random())

    def rollback(self):
        kc.rollback(self.model)
        assert_same(self.state(), self.settled)

    def update_that_fails(self):
        """At each stage in turn, and each time with something to take back."""
        x, y = self.data()
        stage = self.stages.pop()
        self.stages.insert(0, stage)
        print(stage)

        def interrupt(*_, **__):
            raise KeyboardInterrupt

        options, data = {"epochs": 2, "verbose": 0}, (x, y)
        with pytest.MonkeyPatch.context() as patch:
            if stage.startswith("on_"):
                options["callbacks"] = [keras.callbacks.LambdaCallback(**{stage: interrupt})]
            elif stage == "diverging":
                options["callbacks"] = [keras.callbacks.LearningRateScheduler(lambda *_: np.inf)]
            elif stage == "rejected":
                options["accept"] = lambda review: False
            else:
                owner, name = self.INNER_STAGES[stage]
                passed = kc.Review("", [], [], Side(""), Side(""))
                patch.setattr(judging, "judge", lambda *_: passed)
                patch.setattr(owner, name, interrupt)
            with pytest.raises((KeyboardInterrupt, FloatingPointError, kc.UpdateRejected)):
                kc.update(self.model, *data, **options)
        assert self.model.open_task is None
        assert_same(self.state(), self.settled)

    def grow_and_update_that_fails(self):
        if self.has_heads:
            self.fit()
        else:
            kc.rollback(self.model)
            self.add_classes()
        self.update_that_fails()

    INNER_STAGES = {
        "reading": (judging, "census"),
        "reviewing": (judging, "judge"),
        "consolidating": (statistics, "gather"),
        "closing": (fullness, "warn_if_full"),
    }
    STAGES = ("on_train_begin", "on_train_batch_end", "on_epoch_end", "diverging", "rejected")

    def save_and_load(self):
        self.model.save(self.path)
        loaded = keras.saving.load_model(self.path)
        assert_same(snapshot(loaded), snapshot(self.model))
        assert_same(self.view(loaded), self.view(self.model))
        self.model = loaded

    CALLS = (fit, fit_on_nan, fit_until_ctrl_c, consolidate, begin_task, select_task, add_classes)
    CALLS += (grow, grow_and_learn_a_class, blend, rollback, save_and_load, save_weights)
    CALLS += (rename_classes, remove_classes, merge_classes, split_class)
    CALLS += (load_weights, *[update_that_fails, grow_and_update_that_fails] * 2, update_that_fails)
    MAY_REFUSE = (
        "No task is open|still open|Unknown task|head per task|already has a head|cannot grow|"
        "consolidate"
    )
    #: The calls that must fail, and what they say.
    FAILING = {
        fit_on_too_few_labels: "cardinality",
        fit_on_too_few_columns: "shape",
        consolidate_nan: "NaN|No task is open",
        quantize: "strip",
        load_foreign_weights: "could not be loaded",
    }

    def run(self, rounds):
        """Each round makes every call once. One that raises must have changed nothing."""
        calls = (*self.CALLS, *self.FAILING)
        for call in (x for _ in range(rounds) for x in self.rng.permutation(calls)):
            print(call.__name__)
            before = [*self.view(self.model), *snapshot(self.model)]
            try:
                call(self)
            except (RuntimeError, ValueError) as error:
                assert re.search(self.FAILING.get(call, self.MAY_REFUSE), str(error)), error
                assert_same([*self.view(self.model), *snapshot(self.model)], before)
            else:
                assert call not in self.FAILING
        self.rollback()


def growable():
    return protected(normalizes=False)


@pytest.mark.parametrize(
    ("build", "seed"),
    [
        pytest.param(mlp, 0, marks=[pytest.mark.tensorflow_only, pytest.mark.short]),
        pytest.param(protected, 1, marks=pytest.mark.tensorflow_only),
        pytest.param(growable, 2, marks=pytest.mark.tensorflow_only),
        pytest.param(mlp, 3, marks=pytest.mark.jax_only),
        pytest.param(growable, 4, marks=pytest.mark.jax_only),
    ],
)
@pytest.mark.filterwarnings("ignore:Skipping variable loading")  # Other weights trained then.
def test_no_sequence_of_calls_loses_a_finished_task(build, seed, tmp_path):
    Walk(build(), seed, tmp_path).run(rounds=2)
