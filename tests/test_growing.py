"""`add_words` and `add_classes`, on the models that people ship."""

import keras
import numpy as np
import pytest
from helpers import BACKEND
from keras import layers

import keras_conceptor as kc

pytestmark = pytest.mark.eager


def with_lookups(test):
    reason = "A lookup inside a model needs TensorFlow."
    return pytest.mark.tensorflow_only(
        pytest.mark.skipif(BACKEND != "tensorflow", reason=reason)(test)
    )


def reader(**options):
    words = layers.TextVectorization(
        output_sequence_length=4, vocabulary=["card", "lost"], name="words", **options
    )
    stack = [keras.Input((), dtype="string"), words, layers.Embedding(4, 4), layers.Flatten()]
    return kc.protect(keras.Sequential([*stack, layers.Dense(2)]))


def gained(model):
    return model.get_layer("words").get_vocabulary()[4:]


@with_lookups
def test_a_file_shows_neither_the_order_of_a_text_nor_its_rare_words(tmp_path):
    secret = "wire money to Quillfeather, pin 7431 7431 7431"
    texts = [secret, secret.upper(), secret, "wire my money", "money by wire to me", "Visa!"]
    model = kc.add_words(reader(), texts)
    assert gained(kc.strip(model)) == ["money", "visa", "wire"]
    assert gained(kc.add_words(reader(), np.array(texts[::-1])[:, None])) == gained(model)
    model.save(tmp_path / "model.keras")
    assert b"quillfeather" not in (tmp_path / "model.keras").read_bytes().lower()
    with pytest.warns(UserWarning, match="No word was added.*3 different texts"):
        assert gained(kc.add_words(reader(), secret)) == []


@with_lookups
def test_max_tokens_is_never_passed():
    with pytest.warns(UserWarning, match="max_tokens=6.*commonest 2 of the 3"):
        model = kc.add_words(reader(max_tokens=6), ["zip", "zip", "zip", "fee", "pin", "pin"])
    assert gained(model) == ["pin", "zip"]
    assert gained(kc.add_words(model, ["pin"])) == ["pin", "zip"]
    with pytest.raises(ValueError, match="max_tokens=6 and is full"):
        kc.add_words(model, ["fee"])
