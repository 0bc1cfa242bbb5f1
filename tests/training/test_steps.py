"""What a step of an update does not do: read from the device, copy a backbone, lose its scale."""

import gc
import threading

import keras
import numpy as np
import pytest
from helpers import BACKEND, answers, blobs, classifier, fit, logits_loss, values
from keras import layers
from keras.callbacks import LambdaCallback

import keras_conceptor as kc
from keras_conceptor.protection.protection import Protection

on_jax = pytest.mark.skipif(BACKEND != "jax", reason="Only JAX shows what is on the device.")
pytestmark = pytest.mark.filterwarnings("ignore::keras_conceptor.DriftWarning")


def consolidated(model, x, y, method=None, loss=None):
    model = kc.protect(keras.Sequential(model) if isinstance(model, list) else model, method)
    model.compile(keras.optimizers.SGD(0.1), loss)
    model.consolidate(x, y, verbose=0)
    return model


def with_new_class(stack, shape):
    """Six numbers for each position of that shape, the first three `blobs` old and one new."""

    def data(classes):
        x, y = blobs(classes, 160 * np.prod(shape, dtype=int))
        return x.reshape(160, *shape, 6), y.reshape(160, -1)[:, 0]

    stack = [keras.Input((*shape, 6)), *stack]
    model = consolidated([*stack, layers.Dense(3)], *data([0, 1, 2]), loss=logits_loss())
    return kc.add_classes(model, 1), data([0, 3])


def images():
    return with_new_class([layers.Conv2D(4, 2), layers.Flatten()], (3, 3))


def frozen_backbone():
    return with_new_class([layers.Conv2D(4, 2, trainable=False), layers.Flatten()], (3, 3))


def unmarked_tags():
    x, y = blobs([0, 0, 1, 2], 640)
    x, y = x.reshape(160, 4, 6), y.reshape(160, 4)
    model = consolidated([keras.Input((4, 6)), layers.Dense(3)], x, y, loss=logits_loss())
    return kc.add_classes(model, 1), (x, 3 * (y == 1))


class OwnLoss(keras.Model):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return keras.ops.mean(keras.ops.square(y_pred - y))


def own_loss():
    x, inputs = blobs([0, 1], 160)[0], keras.Input((6,))
    return consolidated(OwnLoss(inputs, layers.Dense(6)(inputs)), x, x), (x + 1, x)


@on_jax
@pytest.mark.jax_only
@pytest.mark.parametrize("case", [images, frozen_backbone, unmarked_tags, own_loss])
def test_a_warm_step_reads_nothing_back_to_the_host(case, monkeypatch):
    import jax

    (model, data), step, reads = case(), [None], set()

    def noting(function):
        def call(array, *args, **kwargs):
            # Keras reads the logs in another thread, where nothing waits for them.
            if isinstance(array, jax.Array) and threading.current_thread().name == "MainThread":
                reads.add(step[0])
            return function(array, *args, **kwargs)

        return call

    def begin(batch, logs=None):
        step[0] = batch

    for name in ("array", "asarray"):
        monkeypatch.setattr(np, name, noting(getattr(np, name)))
    concrete = type(jax.numpy.zeros(1))
    monkeypatch.setattr(concrete, "_value", property(noting(concrete._value.fget)))
    fit(model, *data, 1, 2, callbacks=[LambdaCallback(on_train_batch_begin=begin)])
    # Before the steps, in the first, which prepares samples, and after the last.
    assert reads == {None, 0, 79}


@on_jax
@pytest.mark.jax_only
def test_a_frozen_backbone_is_on_the_device_once():
    import jax

    def held():
        gc.collect()
        arrays = (each for each in jax.live_arrays() if not each.is_deleted())
        return sum({each.unsafe_buffer_pointer(): each.nbytes for each in arrays}.values())

    floor, (x, y), peaks = held(), blobs([0, 1, 2], 64), []
    backbone = [layers.Dense(units, "relu", trainable=False) for units in (512, 512, 8)]
    model = consolidated([keras.Input((6,)), *backbone, layers.Dense(3)], x, y, loss=logits_loss())
    del backbone

    def measure(*_, **__):
        peaks.append(held() - floor)

    watch = LambdaCallback(on_train_batch_begin=measure)
    watch.on_predict_batch_begin = measure
    fit(model, x + 0.1, y, callbacks=[watch])
    model.predict(x, verbose=0, callbacks=[watch])
    assert len(peaks) == 4 and max(peaks) < 1.3 * 4 * model.count_params()


class OwnMetrics(keras.Sequential):
    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        return super().compute_metrics(x, y, y_pred, sample_weight)


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(keras.Sequential, marks=pytest.mark.tensorflow_only),
        pytest.param(OwnMetrics, marks=pytest.mark.jax_only),
    ],
)
def test_replay_has_the_same_gradient_in_half_precision(kind):
    """The loss is so small that its gradient needs the scale, and the new rows count nothing."""

    def change(dtype):
        keras.utils.set_random_seed(0)
        stack = [layers.Dense(8, "tanh", dtype=dtype), layers.Dense(3, dtype=dtype)]
        method = kc.TwoSidedRegularizer(refit=False)
        model = kc.protect(kind([keras.Input((6,)), *stack]), method)
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1e5))
        model.compile(optimizer, logits_loss(), loss_weights=[1e-6])
        model.consolidate(*blobs([0, 1, 2]), verbose=0)
        before = values(model)[0]
        fit(model, *blobs([0, 1, 2], 64), 1, 64, sample_weight=np.zeros(64))
        return values(model)[0] - before

    half, full = change("mixed_float16"), change("float32")
    assert np.linalg.norm(half - full) < 0.05 * np.linalg.norm(full) > 1e-5


@pytest.mark.jax_only
def test_batches_that_wait_to_be_counted_are_all_counted_as_they_were():
    model, (x, y) = kc.add_classes(classifier(), 2), blobs([3, 4], 180)
    y[-4:], x_buffer, y_buffer = 0, np.empty((4, 6), "float32"), np.empty(4, int)

    def refilled():
        yield from ((x[i : i + 4], y[i : i + 4]) for i in (0, 4))  # Keras reads these ahead.
        for start in range(8, 180, 4):
            x_buffer[:], y_buffer[:] = x[start : start + 4], y[start : start + 4]
            yield x_buffer, y_buffer

    model.fit(refilled(), verbose=0, shuffle=False)
    session = Protection.of(model).session
    assert session.tally.counts[0].marked.tolist() == np.bincount(y).tolist()
    assert sorted(session.sample.sample()[0].x[:, 0]) == sorted(x[:, 0])
    assert answers(model, x[:100]).argmax(axis=1).tolist() == y[:100].tolist()


class Quiet(layers.Layer):
    def __init__(self, factor, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor

    def call(self, x):
        self.add_loss(self.factor * keras.ops.mean(keras.ops.square(x)))
        return x


@pytest.mark.short
def test_asking_the_old_model_keeps_the_layers_own_losses_in_the_step():
    def activity(factor):
        keras.utils.set_random_seed(0)
        hidden = [layers.Dense(4), Quiet(factor)]
        x, y = blobs([0, 0, 1, 2], 256)
        x, y = x.reshape(64, 4, 6), y.reshape(64, 4)
        method, stack = (
            kc.TwoSidedRegularizer(0.01),
            [keras.Input((4, 6)), *hidden, layers.Dense(3)],
        )
        model = kc.add_classes(consolidated(stack, x, y, method, logits_loss()), 1)
        fit(model, x, 3 * (y == 1), 3, 16)
        return np.abs(x @ values(model)[0]).mean()

    assert activity(1.0) < 0.5 * activity(0.0)


@pytest.mark.jax_only
def test_an_old_class_counts_as_marked_from_the_first_batch_that_marks_it():
    model, (x, y) = unmarked_tags()
    fit(model, x[:80], y[:80], 1, 2)
    session = Protection.of(model).session
    fed = [session.feed((x[:2], np.full((2, 4), label)), 2) for label in (3, 2)]
    assert [each.extras.outputs[0].classes.unmarked[2] for each in fed] == [1, 0]


@pytest.mark.jax_only
def test_a_checkpoint_in_the_middle_of_a_long_epoch_behind_a_frozen_backbone(tmp_path):
    (model, (x, y)), path = frozen_backbone(), tmp_path / "model.keras"
    fit(
        model, x[:80], y[:80], 1, 2, callbacks=[keras.callbacks.ModelCheckpoint(path, save_freq=40)]
    )
    np.testing.assert_allclose(answers(keras.saving.load_model(path), x), answers(model, x), 1e-5)
