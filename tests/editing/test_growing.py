"""`add_words` and `add_classes`, on the models that people ship."""

import runpy

import keras
import numpy as np
import pytest
from helpers import BACKEND, ROOT, answers, logits_loss, score, shared_out, tensorflow
from keras import layers

import keras_conceptor as kc
from keras_conceptor.protection.protection import Protection

WITH_LOOKUPS = [
    pytest.mark.tensorflow_only,
    pytest.mark.skipif(BACKEND != "tensorflow", reason="A lookup in a model needs TensorFlow."),
]


def with_lookups(test):
    return WITH_LOOKUPS[0](WITH_LOOKUPS[1](test))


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
    texts = [secret, secret.upper(), secret, "wire my money", "money by wire to me", "4111-1111"]
    model = kc.add_words(reader(), texts)
    assert gained(kc.strip(model)) == ["money", "wire"]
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


def column(name, dtype="string"):
    return keras.Input((1,), dtype=dtype, name=name)


def columns():
    return {
        "age": column("age", "float32"),
        "shop": column("shop", "int64"),
        "town": column("town"),
    }


def one_hot():
    """An encoder that is given its inputs by name, and a body that reads each column twice."""
    age, shop, town = columns().values()
    towns = layers.StringLookup(vocabulary=["ayr", "ely"], output_mode="one_hot")(town)
    shops = layers.IntegerLookup(vocabulary=[10, 20], output_mode="multi_hot")(shop)
    encoder = keras.Model([town, shop, age], layers.concatenate([age, towns, shops]))
    x = encoder(inputs := columns())
    body = keras.Sequential([layers.BatchNormalization(), layers.Dense(1)])
    return keras.Model(inputs, body(layers.concatenate([x, inputs["age"], x])))


def feature_space():
    kinds = {"age": "float", "shop": "integer_categorical"}
    kinds["town"] = keras.utils.FeatureSpace.string_categorical()
    space = keras.utils.FeatureSpace(kinds, crosses=[("shop", "town")], crossing_dim=4)
    space.adapt(table(["ayr", "ely"], [10, 20]))
    return keras.Model(space.get_inputs(), layers.Dense(1)(space.get_encoded_features()))


def several_tables():
    inputs = columns()
    towns = layers.StringLookup(vocabulary=["ayr", "ely"], mask_token="")(inputs["town"])
    shops = layers.IntegerLookup(vocabulary=[10, 20])(inputs["shop"])
    tower = keras.Sequential([layers.Embedding(3, 4), layers.Flatten()])
    parts = [
        tower(shops),
        layers.Embedding(9, 2)(layers.Reshape(())(shops)),
        layers.GlobalAveragePooling1D()(layers.Embedding(4, 4, mask_zero=True)(towns)),
        layers.CategoryEncoding(5, "multi_hot")(towns),
    ]
    return keras.Model(inputs, layers.Dense(1)(layers.concatenate([inputs["age"], *parts])))


def table(towns, shops):
    tf = tensorflow()
    rng = np.random.default_rng(0)
    x = {"town": rng.choice(towns, (32, 1)), "shop": rng.choice(shops, (32, 1))}
    x["age"] = rng.normal(size=(32, 1)).astype("float32")
    return {name: tf.constant(each) for name, each in x.items()}


def assert_close(first, second):
    np.testing.assert_allclose(*map(keras.ops.convert_to_numpy, (first, second)), atol=1e-5)


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


@with_lookups
@pytest.mark.filterwarnings("ignore::keras_conceptor.DriftWarning")
@pytest.mark.parametrize("build", [one_hot, feature_space, several_tables])
@pytest.mark.slow
def test_a_table_model_gains_values(build, tmp_path):
    old, new = table(["ayr", "ely"], [10, 20]), table(["rye", "usk"], [5, 2**40])
    stock = build()
    model = kc.protect(stock)
    model.compile(keras.optimizers.Adam(0.1), "mse")
    model.consolidate(old, verbose=0)
    model = kc.add_words(kc.add_words(model, new["town"], "town"), new["shop"], "shop")
    if build is not feature_space:  # A cross hashes new ids to other bins.
        assert_close(model(new), stock(new))
    model = reloaded(model, tmp_path)
    for copy in (model, reloaded(kc.strip(model), tmp_path)):
        assert_close(copy(old), stock(old))

    y = np.sign(new["shop"].numpy() - 6) + 1.0 * (new["town"].numpy() == b"rye")
    model.fit(new, y, epochs=10, verbose=0)
    assert np.mean((model(new) - y) ** 2) < np.var(y) / 2
    model.consolidate(new, verbose=0)

    settled, later = model(new), table(["rye", "looe"], [5, 7])
    unknown = model(later)
    model = kc.add_words(kc.add_words(model, [7], "shop"), ["looe"], "town")
    kc.rollback(model)
    assert_close(model(new), settled)
    assert_close(reloaded(model, tmp_path)(later), unknown)


@keras.saving.register_keras_serializable("tests")
class Recommender(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.items = layers.IntegerLookup(num_oov_indices=0, name="items")
        self.vectors, self.hot = layers.Embedding(3, 4), layers.CategoryEncoding(3, "one_hot")
        self.top = keras.Sequential([layers.Dense(2)])

    def call(self, x):
        ids = self.items(x)
        return self.top(keras.ops.concatenate([self.hot(ids), self.vectors(ids)], axis=-1))


@with_lookups
def test_a_subclassed_model_gains_ids(tmp_path):
    x, model = np.array([7, 8, 9, 9]), Recommender()
    model.items.adapt(x)
    expected = model(x)
    kc.protect(model, in_place=True).consolidate(x, verbose=0)
    grown = kc.add_words(model, np.array([9, 12, 11]))
    for copy in (reloaded(kc.strip(grown), tmp_path), loaded := reloaded(grown, tmp_path)):
        assert copy.get_layer("items").get_vocabulary() == [*model.items.get_vocabulary(), 11, 12]
        assert_close(copy(x), expected)
        assert_close(copy(np.array([11]))[0], np.mean(expected[:3], axis=0))
    kc.rollback(loaded)
    assert loaded.items.vocabulary_size() == 3
    assert_close(loaded(x), expected)


@with_lookups
def test_add_words_refuses_what_it_cannot_do():
    model = kc.protect(one_hot())
    for words, name, message in [
        (["a"], None, "'town'.*layer_name=None"),
        (["a"], "age", "layer_name='age'"),
        (["a"], "shop", "must be integers.*'a'"),
        ([1.5], "shop", "must be integers"),
        ([2**63], "shop", "fit int64"),
        ([1], "town", "must be strings"),
        (["a\nb"], "town", "line break"),
    ]:
        with pytest.raises(ValueError, match=message):
            kc.add_words(model, words, name)
    inputs, shared = [column("a"), column("b")], layers.Embedding(9, 2)
    first, second = (shared(layers.StringLookup(vocabulary=["x"])(each)) for each in inputs)
    with pytest.raises(ValueError, match="shares"):
        kc.add_words(kc.protect(keras.Model(inputs, first + second)), ["y"], "a")
    hot = layers.StringLookup(vocabulary=["x"], output_mode="one_hot")
    across = keras.Sequential([column("a"), hot, layers.LayerNormalization(name="across")])
    with pytest.raises(ValueError, match="goes to 'across'"):
        kc.add_words(kc.protect(across), ["y"])


def blobs(classes, rows=96):
    rng = np.random.default_rng(0)
    y = rng.choice(classes, rows)
    return (3 * np.eye(6)[y] + 0.3 * rng.normal(size=(rows, 6))).astype("float32"), y


def classifier(*stack):
    return keras.Sequential([keras.Input((6,)), *stack])


def consolidated(stock, loss, x):
    model = kc.protect(stock)
    model.compile(keras.optimizers.Adam(0.05), loss)
    model.consolidate(x, verbose=0)
    return model


@keras.saving.register_keras_serializable("tests")
class Temperature(keras.Layer):
    def build(self, shape):
        self.value = self.add_weight(shape=(), initializer=keras.initializers.Constant(0.1))

    def call(self, x):
        return x / self.value


SCALES = {
    "rescaling": lambda x: layers.Rescaling(10.0)(x),
    "product": lambda x: 10.0 * x,
    "lambda": lambda x: layers.Lambda(lambda t: t / 0.1)(x),
    "learned": lambda x: Temperature()(x),
}


@pytest.mark.eager
@pytest.mark.parametrize("scale", shared_out(SCALES))
def test_a_cosine_head_gains_classes(scale):
    x, inputs = blobs([0, 1, 2])[0], keras.Input((6,))
    cosines = layers.Dense(3, use_bias=False)(layers.UnitNormalization()(inputs))
    stock = keras.Model(inputs, layers.Softmax()(scale(cosines)))
    found = answers(kc.strip(kc.add_classes(kc.protect(stock), 2)), x)
    assert found.shape == (96, 5) and found.argmax(axis=1).max() < 3
    assert_close(found[:, :3] / found[:, :3].sum(axis=1, keepdims=True), stock(x))


@pytest.mark.parametrize(
    "after",
    [lambda: layers.Rescaling([1.0, 2.0, 3.0]), layers.UnitNormalization],
    ids=["by_class", "across_classes"],
)
def test_a_head_whose_old_answers_would_change_is_refused(after):
    with pytest.raises(ValueError, match="'out' cannot grow"):
        kc.add_classes(kc.protect(classifier(layers.Dense(3, name="out"), after())), 1)


def distributed_head():
    hidden, last = (layers.TimeDistributed(layers.Dense(n)) for n in (8, 3))
    return [layers.RepeatVector(2), hidden, last, layers.TimeDistributed(layers.Softmax())]


def reshaped_head():
    hidden = [layers.Dense(8), layers.Reshape((1, 1, 8))]
    return [*hidden, layers.Conv2D(3, 1), layers.Reshape((3,)), layers.Softmax()]


@pytest.mark.parametrize(
    "head", shared_out({"distributed": distributed_head, "reshaped": reshaped_head})
)
def test_a_wrapped_or_reshaped_head_gains_classes_and_is_refitted(head, tmp_path):
    def like_outputs(y):
        return np.repeat(y[:, None], 2, axis=1) if head is distributed_head else y

    (x, y), (new_x, new_y) = blobs([0, 1, 2]), blobs([3, 4])
    stock = classifier(*head())
    stock.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy")
    stock.fit(x, like_outputs(y), epochs=5, verbose=0)
    model = consolidated(stock, stock.loss, x)
    wider = reloaded(kc.add_classes(model, 2), tmp_path)
    wider.compile(keras.optimizers.SGD(0.0), stock.loss)  # So that only the refit can learn.
    wider.fit(new_x, like_outputs(new_y), verbose=0)
    stripped = kc.strip(wider)
    for inputs, labels in ((x, y), (new_x, new_y)):
        assert np.mean(answers(stripped, inputs).argmax(-1) == like_outputs(labels)) > 0.9
    kc.rollback(wider)
    assert_close(answers(wider, x), answers(model, x))


def test_a_distributed_hidden_layer_grows(tmp_path):
    x = blobs([0, 1, 2])[0]
    model = consolidated(classifier(*distributed_head()), "sparse_categorical_crossentropy", x)
    grown = reloaded(kc.grow(model, model.layers[1].layer.name, 4), tmp_path)
    assert grown.layers[1].layer.units == 12
    assert_close(answers(grown, x), answers(model, x))


@pytest.mark.eager
@pytest.mark.jax_only
def test_a_head_under_lora_gains_classes(tmp_path):
    (x, y), new = blobs([0, 1, 2]), blobs([3, 4])
    stock = classifier(layers.Dense(3, lora_rank=4, name="out"))
    down, up = stock.layers[0].lora_kernel_a, stock.layers[0].lora_kernel_b
    up.assign(
        np.linalg.pinv(np.array(down)) @ (2 * np.eye(6, 3) - np.array(stock.layers[0].kernel))
    )
    model = kc.add_classes(consolidated(stock, logits_loss(), x), 2)
    assert_close(model(x)[:, :3], stock(x))
    model.fit(*new, epochs=12, verbose=0)
    model = reloaded(model, tmp_path)
    assert min(score(kc.strip(model), *each) for each in ((x, y), new)) > 90
    kc.rollback(model)
    assert_close(model(x), stock(x))


@pytest.mark.eager
@pytest.mark.tensorflow_only
def test_the_blank_of_ctc_keeps_its_meaning():
    x = np.random.default_rng(0).normal(size=(16, 5, 6)).astype("float32")
    stock = keras.Sequential([keras.Input((5, 6)), layers.Dense(3)])
    model = kc.add_classes(consolidated(stock, keras.losses.CTC(), x), 2)
    before, after = (keras.ops.ctc_decode(each(x), [5] * 16)[0] for each in (stock, model))
    assert model.output_shape == (None, 5, 5)
    assert_close(after, before)


@pytest.mark.eager
@pytest.mark.parametrize(
    ("activation", "loss", "consolidates"),
    shared_out(
        [
            ("sigmoid", "binary_crossentropy", True),
            (None, keras.losses.BinaryCrossentropy(from_logits=True), True),
            (None, keras.losses.BinaryFocalCrossentropy(from_logits=True), False),
            ("sigmoid", None, False),
        ]
    ),
)
def test_a_new_label_starts_off(activation, loss, consolidates):
    x = blobs([0, 1, 2])[0]
    model = kc.protect(classifier(layers.Dense(3, activation, name="out")))
    if loss is not None:
        model.compile("adam", loss)
    if consolidates:
        model.consolidate(x, verbose=0)
    for grown in (kc.add_classes(model, 2), kc.grow(model, "out", 2)):
        assert_close(grown(x)[:, :3], model(x))
        assert answers(grown, x)[:, 3:].max() < (0.05 if activation else -3)


def test_one_sigmoid_unit_gains_a_label_and_says_how_to_get_classes():
    model = kc.protect(classifier(layers.Dense(1, "sigmoid")))
    with pytest.warns(UserWarning, match=r"independent label.*Dense\(2, 'softmax'\)"):
        assert kc.add_classes(model, 1).output_shape == (None, 2)


def test_old_labelled_is_checked_and_saved(tmp_path):
    model = kc.protect(classifier(layers.Dense(3, "sigmoid")))
    with pytest.raises(ValueError, match="old_labelled='no'"):
        kc.add_classes(model, 1, old_labelled="no")
    model = reloaded(kc.add_classes(kc.add_classes(model, 1), 1, old_labelled=True), tmp_path)
    assert [each["old_labelled"] for each in Protection.of(model).state.growth] == [False, True]


@pytest.mark.eager
@pytest.mark.tensorflow_only
def test_trained_classes_must_be_consolidated_before_more_are_added(tmp_path):
    old, new = blobs([0, 1, 2], 32), blobs([3, 4], 32)
    model = consolidated(classifier(layers.Dense(3, name="out")), logits_loss(), old[0])
    model.train_on_batch(*old)
    model = kc.add_classes(kc.add_classes(model, 1), 1)  # Nothing has trained these.
    model.train_on_batch(*new)
    model = reloaded(model, tmp_path)
    for attempt in (lambda: kc.add_classes(model, 1), lambda: kc.grow(model, "out", 1)):
        with pytest.raises(RuntimeError, match="consolidate"):
            attempt()
    model.consolidate(*new, verbose=0)
    assert kc.add_classes(model, 1).output_shape == (None, 6)


def write_table(columns, path):
    rows = [columns, *zip(*columns.values(), strict=True)]
    path.write_text("\n".join(",".join(map(str, row)) for row in rows))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "file", "write"),
    [
        pytest.param("new_category_values", "rows.csv", write_table, marks=WITH_LOOKUPS),
        pytest.param(
            "new_tag", "tags.txt", lambda x, to: to.write_text(x), marks=pytest.mark.jax_only
        ),
        pytest.param(
            "new_segment_class",
            "masks.npz",
            lambda x, to: np.savez(to, **x),
            marks=pytest.mark.jax_only,
        ),
    ],
    ids=["table", "tagger", "segmenter"],
)
@pytest.mark.slow
def test_the_examples_run(name, file, write, tmp_path, monkeypatch, capsys):
    example = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    write(example["made_up"](30), tmp_path / file)
    monkeypatch.setattr("sys.argv", [name, f"--data={tmp_path / file}", "--epochs=1"])
    example["main"]()
    printed = capsys.readouterr().out
    assert "After:" in printed and "nan" not in printed
