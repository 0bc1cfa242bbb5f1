"""What the person who signs is shown."""

import json

import keras
import numpy as np
import pytest
from keras import layers

import keras_conceptor as kc
from keras_conceptor.reviewing.figures import Metric, Score, Side

pytestmark = pytest.mark.tensorflow_only


@pytest.mark.parametrize("classes", [4, 1000])
def test_a_review_is_saved_as_a_page_or_as_json_and_text_stays_text(classes, tmp_path):
    scores = {x: Score(50, 1.0, x / classes, x == 3, x == 2) for x in range(classes)}
    metrics = {"<u>": Metric(0.9, 0.5, (-0.5, -0.3), 0.8, True)}
    side = Side("<i>", True, scores, metrics=metrics, by_slice={"<a>": Side("", metrics=metrics)})
    review = kc.Review("<script>", ["<b> fell"], [], side, side, rows=1234, date="2026-02-28")
    review.save(tmp_path / "a.html", class_names=["<img>"] * classes)
    page = (tmp_path / "a.html").read_text(encoding="utf-8").split("</style>")[1]
    order = ["&lt;script&gt;", "1,234", "2026-02-28", "Rejected", "0.8, past it", "&lt;a&gt;"]
    order += [
        "New classes",
        "3: &lt;img&gt;",
        "that changed",
        "2: &lt;img&gt;",
        "<details>",
        "1: &lt;",
    ]
    assert sorted(order, key=page.index) == order
    for text in (page, review._repr_html_()):
        assert not any(x in text for x in ("<script", "<img", "<i>", "<b>", "<u>", "<a>", "http"))
    review.save(tmp_path / "a.json")
    saved = json.loads((tmp_path / "a.json").read_bytes())
    assert saved["verdict"] == "rejected" and len(saved["kept"]["by_class"]) == classes
    assert str(review).startswith("Rejected") and len(str(review).splitlines()) < 40
    with pytest.raises(ValueError, match="html"):
        review.save(tmp_path / "a.pdf")


def test_an_estimate_from_a_few_samples_is_no_figure():
    side = Side("samples", True, {0: Score(1, 1.0, 0.0)})
    page = kc.Review("model", [], [], side, Side("rows"), unknowns=["Why."])._repr_html_()
    assert "too few to judge" in page and "~0%" not in page and "Passed" not in page


def reviewed(stack, loss, x, y):
    model = kc.protect(keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype.name), *stack]))
    model.compile(keras.optimizers.Adam(0.03), loss)
    model.consolidate(x, y, verbose=0)
    model.fit(x, y, batch_size=50, epochs=3, verbose=0)
    return model, kc.review(model, x, y, old=(x, y))


def test_a_language_model_shows_its_perplexity_and_no_words():
    x = (np.arange(7) + np.random.default_rng(0).integers(300, size=(200, 1))) % 300
    stack = [layers.Embedding(300, 8), layers.Dense(300)]
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model, review = reviewed(stack, loss, x[:, :-1], x[:, 1:])
    true = np.exp(model.evaluate(x[:, :-1], x[:, 1:], verbose=0))
    assert review.learned.metrics["perplexity"].after == pytest.approx(true, rel=1e-3)
    assert "perplexity" in str(review) and "class " not in review._repr_html_()


def test_an_autoencoder_shows_its_error_and_no_pixels():
    x = (np.random.default_rng(0).random((200, 6)) < 0.3).astype("float32")
    _, review = reviewed([layers.Dense(6, "sigmoid")], "binary_crossentropy", x, x)
    assert "loss" in str(review) and "class " not in review._repr_html_()
    assert not (review.kept.by_class or review.learned.by_class)
