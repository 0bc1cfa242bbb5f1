"""A causal language model of plain Keras layers. KerasHub's own are in `test_hub.py`."""

import tracemalloc

import keras
import numpy as np
import pytest
from keras import layers, ops
from numpy.testing import assert_allclose

import keras_conceptor as kc
from keras_conceptor import backend
from keras_conceptor.methods import low_rank
from keras_conceptor.observation import forward, sizes
from keras_conceptor.protection import structure
from keras_conceptor.protection.protection import Protection

# So many words that, as with a real vocabulary, only the layers' penalties protect the model.
WORDS, LENGTH, WIDTH = 2100, 8, 16


def build(words=WORDS, mask_zero=False, lora=True, **loss):
    keras.utils.set_random_seed(0)
    inputs = {
        name: keras.Input((None,), dtype="int32", name=name)
        for name in ("token_ids", "padding_mask")
    }
    table = layers.Embedding(words, WIDTH, "random_normal", mask_zero=mask_zero)
    x = layers.LayerNormalization()(table(inputs["token_ids"]))
    attention = layers.MultiHeadAttention(2, WIDTH // 2)
    is_real = ops.expand_dims(inputs["padding_mask"] > 0, 1)
    x = layers.Add()([x, attention(x, x, attention_mask=is_real, use_causal_mask=True)])
    mixer = layers.Dense(WIDTH, name="mixer")
    head = layers.Dense(words, kernel_initializer=keras.initializers.RandomNormal(0, 1))
    model = keras.Model(inputs, head(mixer(x)))
    if lora:
        for layer in model.layers:
            layer.trainable = False
        for layer in (attention.value_dense, mixer):
            layer.trainable = True
            layer.enable_lora(4)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, **loss)
    model.compile(keras.optimizers.Adam(0.02), loss)
    return model


def text(words, rows=64, padding=0, filler=0):
    ids = np.random.default_rng(0).choice(words, (rows, LENGTH)).astype("int32")
    ends = ((0, 0), (0, padding))
    mask = np.pad(np.ones_like(ids), ends)
    return {"token_ids": np.pad(ids, ends, constant_values=filler), "padding_mask": mask}


OLD, NEW = np.arange(1, 7), np.arange(7, 11)


def log_probabilities(model, x):
    return ops.convert_to_numpy(ops.log_softmax(model.predict_on_batch(x)))


@pytest.mark.short
@pytest.mark.filterwarnings("error::keras_conceptor.CapacityWarning")
@pytest.mark.slow
def test_lora_learns_new_text_and_keeps_the_old():
    old, new = text(OLD), text(NEW)
    labels = new["token_ids"] + 1
    plain, model = build(), kc.protect(build(), in_place=True)
    before = log_probabilities(plain, old)
    model.consolidate(old, verbose=0)
    assert all(map(low_rank.applies, structure.matrices_of(model)))

    def loss(model):
        return -np.take_along_axis(log_probabilities(model, new), labels[..., None], -1).mean()

    start, gains, harms = loss(plain), [], []
    for each in (plain, model):
        each.fit(new, labels, batch_size=8, epochs=12, verbose=0)
        gains.append(start - loss(each))
        harms.append(np.sum(np.exp(before) * (before - log_probabilities(each, old)), -1).mean())
    assert gains[1] > 0.95 * gains[0] > 0 and harms[1] < 0.25 * harms[0]

    after = log_probabilities(model, old)
    changed = np.mean(before.argmax(-1) != after.argmax(-1))
    assert kc.drift(model, text(OLD, padding=8, filler=7)).changed == pytest.approx(changed)


def statistics_after(model, *data, **options):
    """Of the mixer: its mean input, and its curvature's size before the measured factor."""
    kc.protect(model, in_place=True).consolidate(*data, verbose=0, **options)
    site = structure.matrices_of(model)[-1]
    mean = site.quadratic(site.moments).inputs.dense()[-1]
    return mean, site.energy("curvature").sum() / site.curvature_scale, site


@pytest.fixture(scope="module")
def unpadded():
    return statistics_after(build(), text(OLD, 128))


@pytest.mark.parametrize(
    "marked_by",
    [
        pytest.param("padding_mask", marks=pytest.mark.tensorflow_only),
        pytest.param("mask_zero", marks=pytest.mark.jax_only),
        pytest.param("ignore_class", marks=pytest.mark.tensorflow_only),
    ],
)
@pytest.mark.slow
def test_padding_changes_neither_the_memory_nor_the_balance(marked_by, unpadded):
    x = text(OLD, 128, padding=2 * LENGTH)
    ignores = {"ignore_class": 0} if marked_by == "ignore_class" else {}
    model, y = build(mask_zero=marked_by == "mask_zero", **ignores), x["token_ids"]
    mean, curvature, site = statistics_after(model, x, y)
    assert_allclose(mean, unpadded[0], atol=0.2)
    assert_allclose(
        [curvature, site.curvature_scale], [unpadded[1], unpadded[2].curvature_scale], rtol=0.2
    )

    # The penalty shrinks with the loss, by whatever Keras makes of the padding.
    real = -np.take_along_axis(log_probabilities(model, x), y[..., None], -1)[:, :LENGTH].mean()
    weights = x["padding_mask"].astype("float32")
    logged = model.fit(x, y, sample_weight=weights, batch_size=128, verbose=0).history["loss"][0]
    session = Protection.of(model).session
    scale = session.scale.of(session.tally) * session.tally.usual_weight / session.state.loss_unit
    assert_allclose(scale, logged / real, rtol=1e-3)


@pytest.mark.tensorflow_only
def test_a_large_vocabulary_takes_little_memory(monkeypatch):
    """Tuned whole, so that the table and the output layer have memories too."""
    words, rows_run, fill = 12_000, [], forward.filled_up
    x = text(np.arange(words), rows=6, padding=56)
    monkeypatch.setattr(sizes, "MAX_OUTPUT_FLOATS", 2 * 64 * words)
    monkeypatch.setattr(forward, "filled_up", lambda x, n: rows_run.append(n) or fill(x, n))
    model = kc.protect(build(words, lora=False), in_place=True, budget_mb=1)
    tracemalloc.start()
    try:
        model.consolidate(x, verbose=0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert max(rows_run) == 2 and peak < 4 * words**2 / 2
    assert structure.matrices_of(model)[0].curvature_scale > 1  # Few rows, but enough positions.
    assert {row.status for row in kc.summary(model)} == {"protected"}


@pytest.mark.short
def test_the_gradient_of_the_low_rank_penalty_is_the_full_one():
    rng = np.random.default_rng(0)
    layer = layers.EinsumDense("abc,cde->abde", (None, 2, 3), bias_axes="de", lora_rank=2)
    model = kc.protect(keras.Sequential([keras.Input((4, 5)), layer]), in_place=True)
    model.consolidate(rng.normal(size=(32, 4, 5)), verbose=0)
    (site,) = structure.matrices_of(model)
    for weight in site.guarded:  # The kernel too, as when a file has merged an adapter into it.
        weight.assign(np.array(weight) + 0.3 * rng.normal(size=weight.shape))
    model.begin_task()
    weights = dict(zip(("bias", "down", "up"), site.guarded[1:], strict=True))

    def run(tap, values):
        tapped = {name: tap(name, value) for name, value in values.items()}
        with keras.StatelessScope([(weights[name], value) for name, value in tapped.items()]):
            return low_rank.cost(site), tapped, ()

    values = {name: np.array(weight) for name, weight in weights.items()}
    found = backend.to_host(backend.differentiate_taps(run)(values)[0])
    factor, rest = (np.array(site.cache[key]) for key in ("curvature", "curvature_rest"))
    change = site.join(site.live_values()) - site.frozen_matrix()
    inputs = site.quadratic(site.moments).inputs.dense()
    kernel, bias = site.split(2 * inputs @ change @ (factor @ factor.T + np.diag(rest[0])))
    down, up = kernel @ values["up"].T, np.einsum("chr,chk->rk", values["down"], kernel)
    for name, expected in {"bias": bias, "down": down, "up": up}.items():
        assert_allclose(found[name], expected, atol=1e-4 * abs(expected).max())
