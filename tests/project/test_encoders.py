"""An encoder, frozen or tuned, under a Dense head that gains classes step by step."""

import keras
import numpy as np
import pytest
from helpers import answers, assert_same, logits_loss, score, values
from numpy.testing import assert_allclose

import keras_conceptor as kc

pytestmark = pytest.mark.slow

CLASSES = 6


def texts(seed):
    """Each class has four words of its own, and a fifth of the words are any."""
    rng = np.random.default_rng(seed)
    y = np.arange(600) % CLASSES
    own = 1 + 4 * y[:, None] + rng.integers(4, size=(600, 6))
    ids = np.where(rng.random(own.shape) < 0.8, own, rng.integers(1, 25, own.shape))
    return ids.astype("int32"), y


def points(seed):
    y, centres = np.arange(600) % CLASSES, np.random.default_rng(9).standard_normal((CLASSES, 16))
    return (centres[y] + np.random.default_rng(seed).normal(0, 0.6, (600, 16))).astype("f"), y


def encoder_for(x):
    stack = [keras.Input(x.shape[1:], dtype=x.dtype.name)]
    if x.dtype.kind == "i":
        table = keras.layers.Embedding(25, 16, embeddings_initializer="he_normal")
        stack += [table, keras.layers.GlobalAveragePooling1D()]
    stack += [keras.layers.Dense(32, "tanh"), keras.layers.LayerNormalization()]
    return keras.Sequential(stack)


def learn(model, x, y, step, given=lambda x: x):
    rows = y // 2 == step
    model.compile(optimizer=keras.optimizers.Adam(0.01), loss=logits_loss(), metrics=[])
    model.fit(given(x[rows]), y[rows], epochs=8, verbose=0)
    return given(x[rows]), y[rows]


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(texts, marks=pytest.mark.jax_only),
        pytest.param(points, marks=pytest.mark.tensorflow_only),
    ],
)
def test_a_dense_head_on_a_frozen_encoder_keeps_old_classes(data):
    x, y = data(0)
    encoder = encoder_for(x)
    encoder.trainable = False
    model = kc.protect(keras.Sequential([encoder, keras.layers.Dense(2)]), trained=False)
    old = learn(model, x, y, 0)
    for step in (1, 2):
        model.consolidate(*old, verbose=0)
        model = kc.add_classes(model, 2)
        old = learn(model, x, y, step)
    assert score(model, *data(1)) > 90
    assert_same(values(model.layers[0]), values(encoder))


def bert():
    keras_hub = pytest.importorskip("keras_hub")
    sizes = {"hidden_dim": 32, "intermediate_dim": 16, "max_sequence_length": 6}
    return keras_hub, keras_hub.models.BertBackbone(25, 1, 2, dropout=0.0, **sizes)


def packed(ids):
    return {"token_ids": ids, "segment_ids": 0 * ids, "padding_mask": np.ones_like(ids)}


@pytest.mark.short
def test_a_bert_classifier_gains_classes_and_loads_as_a_stock_one(tmp_path):
    keras_hub, backbone = bert()
    (x, y), (test_x, test_y) = texts(0), texts(1)
    model = kc.protect(keras_hub.models.BertTextClassifier(backbone, 2), trained=False)
    model.consolidate(*learn(model, x, y, 0, packed), verbose=0)
    model = kc.add_classes(model, 2)
    learn(model, x, y, 1, packed)
    assert score(model, packed(test_x[test_y < 4]), test_y[test_y < 4]) > 80
    for each in (kc.strip(model), model):
        each.save(tmp_path / "bert.keras")
        loaded = keras.saving.load_model(tmp_path / "bert.keras")
        assert loaded.num_classes == 4
        assert_allclose(answers(loaded, packed(x)), answers(model, packed(x)), atol=1e-5)
    kc.rollback(loaded)
    assert loaded.num_classes == 2 and answers(loaded, packed(x)).shape == (600, 2)


@pytest.mark.short
def test_a_ridge_head_grows_on_a_bert_backbone():
    backbone, (x, y), (test_x, test_y) = bert()[1], texts(0), texts(1)
    pooled = keras.layers.GlobalAveragePooling1D()(backbone(backbone.input)["sequence_output"])
    model = kc.ConceptorModel(backbone.input, kc.RidgeHead(3, random_features=100)(pooled))
    model.consolidate(packed(x[y < 3]), y[y < 3], verbose=0)
    model = kc.add_classes(model, 3)
    model.consolidate(packed(x[y >= 3]), y[y >= 3], verbose=0)
    assert score(kc.strip(model), packed(test_x), test_y) > 90
