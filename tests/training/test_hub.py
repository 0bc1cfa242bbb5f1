"""KerasHub's task models, as they are."""

import keras
import numpy as np
import pytest
from helpers import ROOT, python

import keras_conceptor as kc
from keras_conceptor.protection.protection import Protection

keras_hub = pytest.importorskip("keras_hub")

pytestmark = [pytest.mark.slow, pytest.mark.short]

SIZES = {"num_heads": 2, "hidden_dim": 16, "intermediate_dim": 16, "max_sequence_length": 8}


def reviews(words, seed):
    """Half of the words are good, and the majority gives the label."""
    ids = np.random.default_rng(seed).choice(words, (512, 4)).astype("int32")
    ids[:, 0] = 1
    x = {"token_ids": ids, "segment_ids": 0 * ids, "padding_mask": np.ones_like(ids)}
    return x, (np.sum(ids[:, 1:] % 2, axis=1) > 1).astype("int32")


def accuracy(model, x, y):
    return np.mean(model.predict_on_batch(x).argmax(axis=1) == y)


def compiled(model):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer=keras.optimizers.Adam(0.005), loss=loss, metrics=[], jit_compile=False)
    return model


@pytest.fixture(scope="module")
def trained():
    keras.utils.set_random_seed(0)
    backbone = keras_hub.models.BertBackbone(20, num_layers=2, dropout=0.0, **SIZES)
    model = compiled(keras_hub.models.BertTextClassifier(backbone, 2, dropout=0.0))
    model.fit(*reviews(np.arange(2, 10), 0), epochs=5, batch_size=32, verbose=0)
    return model


@pytest.mark.parametrize("in_place", [False, True])
def test_bert_learns_a_second_task_in_all_its_encoder_layers(trained, in_place, tmp_path):
    old, (new_x, new_y) = reviews(np.arange(2, 10), 0), reviews(np.arange(10, 20), 1)
    model = compiled(kc.protect(trained, in_place=in_place))
    assert (model is trained) == in_place and isinstance(model, keras_hub.models.BertTextClassifier)
    model.consolidate(old[0], verbose=0)
    if not in_place:
        model.save(tmp_path / "bert.keras")
        model = keras.saving.load_model(tmp_path / "bert.keras")
    encoders = model.backbone.transformer_layers
    kernels = [w for each in encoders for w in each.weights if w.name == "kernel"]
    before = list(map(np.array, kernels))
    model.fit(new_x, 1 - new_y, epochs=6, batch_size=32, verbose=0)
    assert len(kernels) == 12
    assert all(abs(a - b.numpy()).max() > 0.01 for a, b in zip(before, kernels, strict=True))
    assert accuracy(model, *old) > 0.97 and accuracy(model, new_x, 1 - new_y) > 0.9
    assert {row.status for row in kc.summary(model)} == {"protected"}
    assert accuracy(kc.strip(model), *old) == accuracy(model, *old)


def gpt2():
    """It reads letters."""
    keras.utils.set_random_seed(0)
    words = ["!", "<|endoftext|>", "Ġ", *"abcdefgh", "ab"]
    tokenizer = keras_hub.models.GPT2Tokenizer({w: i for i, w in enumerate(words)}, ["a b"])
    preprocessor = keras_hub.models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=8)
    # With room for more, so that the model is too large for replay, as a real one is.
    backbone = keras_hub.models.GPT2Backbone(16_400, num_layers=1, dropout=0.0, **SIZES)
    return keras_hub.models.GPT2CausalLM(backbone, preprocessor)


def with_lora(model):
    model.backbone.enable_lora(2)
    for weight in model.trainable_weights:
        weight.trainable = weight.name.startswith("lora_")
    return model


def for_text(model):
    model.compile(
        keras.optimizers.Adam(0.02), weighted_metrics=[], sampler="greedy", jit_compile=False
    )
    return model


PROMPT = {"token_ids": np.int32([[1, 3, 5, 0, 0, 0, 0, 0]]), "padding_mask": np.arange(8)[None] < 3}
OLD_TEXT, NEW_TEXT = ["abc", "ba c", "c", "dd ca"] * 8, ["ef", "gh", "fg", "he"] * 8


def logits(model):
    return keras.ops.convert_to_numpy(model(keras.tree.map_structure(np.int32, PROMPT)))


def test_gpt2_learns_text_and_its_adapter_is_saved_alone(tmp_path):
    original = with_lora(gpt2())
    original.preprocessor(OLD_TEXT)
    model = for_text(kc.protect(original))
    start = logits(model)
    model.consolidate(OLD_TEXT, verbose=0)
    model.save(tmp_path / "memory.keras")
    history = model.fit(NEW_TEXT, batch_size=8, epochs=3, verbose=0).history
    assert history["loss"][-1] < history["loss"][0] and history["penalty"][-1] > 0
    # Three of the eight positions have a next token, and Keras divides the loss by all eight.
    assert Protection.of(model).session.tally.usual_weight == pytest.approx(3 / 8)
    tuned = logits(model)
    assert abs(tuned - start).max() > 0.01

    model.backbone.save_lora_weights(tmp_path / "new.lora.h5")
    model.save(tmp_path / "tuned.keras")
    stock, memory = gpt2(), keras.saving.load_model(tmp_path / "memory.keras")
    for each in (stock, memory):
        each.backbone.load_lora_weights(tmp_path / "new.lora.h5")
    loaded = keras.saving.load_model(tmp_path / "tuned.keras")
    for each in (stock, memory, loaded):
        np.testing.assert_allclose(logits(each), tuned, atol=1e-5)
    for each in (memory, loaded):
        assert kc.drift(each).total == pytest.approx(kc.drift(model).total, rel=1e-3)


def test_gpt2_consolidates_what_it_writes_and_still_generates():
    model = for_text(with_lora(gpt2()))
    model.preprocessor = None
    prompts = {name: np.repeat(each, 16, axis=0) for name, each in PROMPT.items()}
    prompts["token_ids"][:, 1] = np.arange(16)
    written = model.generate(prompts, stop_token_ids=None)
    kc.protect(model, in_place=True).consolidate(written, verbose=0)
    again = model.generate(prompts, stop_token_ids=None)
    np.testing.assert_array_equal(again["token_ids"], written["token_ids"])

    model.fit(written, np.full((16, 8), 7), batch_size=4, epochs=3, verbose=0)
    tuned, stock = (
        each.generate(prompts, stop_token_ids=None)["token_ids"]
        for each in (model, for_text(kc.strip(model)))
    )
    np.testing.assert_array_equal(tuned, stock)
    assert not np.array_equal(tuned, written["token_ids"])


def test_bert_gains_a_class_under_model_parallel_as_on_one_device(tmp_path):
    python(ROOT / "tests" / "programs" / "sharded_bert.py", tmp_path, KERAS_BACKEND="jax")
    one, sharded = (np.load(tmp_path / f"{name}.npz") for name in ("one", "sharded"))
    assert (one["split"], sharded["split"]) == (0, 5)
    assert np.mean(sharded["found"].argmax(axis=1) == sharded["y"]) > 0.98
    assert np.abs(sharded["found"] - one["found"]).mean() < 0.01


def test_a_preset_is_of_the_stock_model(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmno"]
    tokenizer = keras_hub.models.BertTokenizer(words)
    preprocessor = keras_hub.models.BertTextClassifierPreprocessor(tokenizer, sequence_length=4)
    backbone = keras_hub.models.BertBackbone(20, num_layers=1, **SIZES)
    model = compiled(kc.protect(keras_hub.models.BertTextClassifier(backbone, 2, preprocessor)))
    model.consolidate(texts := ["a b", "c d", "e"] * 4, verbose=0)
    model.save_to_preset(str(tmp_path))
    loaded = keras_hub.models.BertTextClassifier.from_preset(str(tmp_path))
    assert not hasattr(loaded, "begin_task")
    np.testing.assert_allclose(*(x.predict(texts, verbose=0) for x in (loaded, model)), atol=1e-5)


def test_a_tiny_retinanet_gains_a_class_and_is_updated_saved_and_loaded(tmp_path):
    def scenes(classes, seed):
        """A square whose colour is its class."""
        rng, x = np.random.default_rng(seed), np.zeros((128, 32, 32, 3), "float32")
        labels, corners = rng.choice(classes, (128, 1)), rng.integers(16, size=(128, 1, 2))
        for image, (label,), ((top, left),) in zip(x, labels, corners, strict=True):
            image[top : top + 16, left : left + 16, label] = 1
        return x, {
            "boxes": np.concatenate([corners, corners + 16], -1).astype("f"),
            "labels": labels,
        }

    def right(model, x, y):
        logits = keras.ops.convert_to_numpy(model(x)["cls_logits"])
        return np.mean(logits.max(axis=1).argmax(axis=1) == y["labels"][:, 0])

    def ready(model):
        model.compile(optimizer=keras.optimizers.Adam(1e-4), jit_compile=False)
        return model

    keras.utils.set_random_seed(0)
    encoder = keras_hub.models.ResNetBackbone(
        [64], [3], [64, 8], [1, 1], [1, 2], "basic_block", image_shape=(32, 32, 3)
    )
    for layer in encoder.layers:
        layer.momentum = 0.5
    backbone = keras_hub.models.RetinaNetBackbone(encoder, 2, 3, False, image_shape=(32, 32, 3))
    trained = keras_hub.models.RetinaNetObjectDetector(backbone, 2, pre_logits_num_conv_layers=0)
    old, new = scenes([0, 1], 0), scenes([2], 1)
    ready(trained).fit(*old, batch_size=16, epochs=5, verbose=0)
    model = ready(kc.protect(trained))
    model.consolidate(*old, verbose=0)

    model = kc.add_classes(model, 1)
    before, after = (
        keras.ops.convert_to_numpy(x(old[0][:2])["cls_logits"]) for x in (trained, model)
    )
    np.testing.assert_allclose(
        after, np.pad(before, [(0, 0), (0, 0), (0, 1)], constant_values=-4), atol=1e-4
    )
    kc.update(model, *new, batch_size=16, epochs=8, verbose=0)
    model.save(tmp_path / "detector.keras")
    loaded = keras.saving.load_model(tmp_path / "detector.keras")
    assert loaded.num_classes == 3 and loaded.num_tasks == 2
    assert min(right(loaded, *scenes([0, 1], 2)), right(loaded, *scenes([2], 3))) > 0.9
    assert loaded.predict(new[0][:2], verbose=0)["boxes"].shape[::2] == (2, 4)
