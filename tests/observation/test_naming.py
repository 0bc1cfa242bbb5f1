"""Labels may be names wherever they may be numbers."""

import json

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import blobs, tensorflow
from keras import layers

import keras_conceptor as kc
from keras_conceptor.observation import naming

NAMES, SPARSE = np.array(["ant", "bee", "cat"]), "sparse_categorical_crossentropy"
X, Y = blobs(range(3), 300)


def named(loss=SPARSE, units=3, activation="softmax", shape=(6,), names=NAMES):
    stock = keras.Sequential([keras.Input(shape), layers.Dense(units, activation)])
    model = kc.protect(stock, trained=False, class_names=names)
    model.compile(keras.optimizers.Adam(0.1), loss)
    return model


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return X[index::3], NAMES[Y[index::3]]


def dataset(y, class_names=None):
    tf = tensorflow()
    data = tf.data.Dataset.from_tensor_slices((X, y)).batch(100)
    if class_names:
        data.class_names = class_names
    return data


@pytest.mark.parametrize("loss", [SPARSE, "categorical_crossentropy"])
def test_every_form_of_names_gives_the_loss_that_numbers_give(loss):
    model, names = named(loss), NAMES[Y]
    wanted = model.evaluate(X, Y if loss == SPARSE else np.eye(3)[Y], 100, 0)
    columns = pd.Series(names), pd.Series(names, dtype="category"), pd.DataFrame({"y": names})
    for y in (names, names.tolist(), names.astype(bytes), *columns):
        assert model.evaluate(X, y, 100, 0) == pytest.approx(wanted, rel=1e-5)
    folders = (dataset(y, ["cat", "bee", "ant"]) for y in (2 - Y, np.eye(3)[2 - Y]))
    for data in (dataset(names), Batches(), *folders):
        assert model.evaluate(data, verbose=0) == pytest.approx(wanted, rel=1e-5)
    model.reset_metrics()
    assert model.test_on_batch(X, names) == pytest.approx(wanted, rel=1e-5)


def test_training_reviews_and_warnings_take_and_give_names():
    model, names = named(), NAMES[Y]
    model.train_on_batch(X[:100], names[:100])
    model.fit(X, names, 100, 5, 0, validation_data=(X, names), class_weight={"bee": 2})
    model.consolidate(Batches(), class_weight={"bee": 2}, verbose=0)
    review = kc.update(
        model, dataset(names), old=(X, pd.Series(names)), validation_data=Batches(), verbose=0
    )
    assert (
        review.passed
        and list(review.kept.by_class) == list(NAMES)
        and "'bee'" in str(kc.summary(model))
    )
    with pytest.warns(kc.DriftWarning, match="'(bee|cat)' lost"):
        model.fit(X, ["ant"] * len(X), 100, 20, 0)
    assert set(kc.drift(model).by_class) == set(NAMES)


@pytest.mark.jax_only
def test_an_unknown_name_is_refused_and_nothing_is_lost():
    model = named()
    model.consolidate(X, NAMES[Y], verbose=0)
    wider, wrong = kc.add_classes(model, ["dog"]), np.where(np.arange(300) == 299, "Bee ", NAMES[Y])
    for data in ((X, wrong), (dataset(wrong),), (dataset(Y, ["ant", "Bee ", "cat"]),)):
        with pytest.raises(ValueError, match="no class 'Bee '. The nearest is 'bee'"):
            kc.update(wider, *data, verbose=0)
    for gap in (
        pd.Series([np.nan, "ant"]),
        ["ant", None],
        pd.Series([None, "ant"], dtype="string"),
    ):
        with pytest.raises(ValueError, match="A label is missing"):
            wider.fit(X[:2], gap, verbose=0)
    assert wider.class_names == [*NAMES, "dog"]
    for names in ("abc", ["a", "b"], ["a", "a", "b"], [1, 2, 3], {"x": NAMES}):
        with pytest.raises(ValueError, match="name"):
            named(names=names)


@pytest.mark.jax_only
def test_sigmoids_take_lists_and_positions_take_tags():
    many = named("binary_crossentropy", activation="sigmoid")
    assert naming.numbers(many, [[], ["cat", "ant"], "bee"]).tolist() == [
        [0, 0, 0],
        [1, 0, 1],
        [0, 1, 0],
    ]
    one = named("binary_crossentropy", 1, "sigmoid", names=["ham", "spam"])
    assert naming.numbers(one, ["spam", "ham"]).tolist() == [1, 0]
    tagger = named(keras.losses.SparseCategoricalCrossentropy(ignore_class=-1), shape=(2, 6))
    assert naming.numbers(tagger, [["cat", ""], ["bee", "ant"]]).tolist() == [[2, -1], [1, 0]]
    with pytest.raises(ValueError, match="Pad them"):
        naming.numbers(tagger, [["cat"], ["bee", "ant"]])


@pytest.mark.tensorflow_only
def test_several_outputs_have_their_own_names_which_go_with_a_stripped_or_exported_model(tmp_path):
    given, names = keras.Input((6,)), {"kind": list(NAMES)}
    outputs = [layers.Dense(1, name="size")(given), layers.Dense(3, "softmax", name="kind")(given)]
    model = kc.protect(keras.Model(given, outputs), trained=False, class_names=names)
    model.compile(keras.optimizers.Adam(0.1), ["mse", SPARSE])
    model.fit(X, [X[:, 0], NAMES[Y]], 100, 9, 0)
    model.consolidate(X, {"size": X[:, 0], "kind": NAMES[Y].tolist()}, verbose=0)
    model = kc.remove_classes(kc.add_classes(model, ["dog"], "kind"), ["ant"], "kind")
    model.export(tmp_path / "served")
    served = json.loads((tmp_path / "served/assets.extra/class_names.json").read_bytes())
    assert (
        model.class_names
        == kc.strip(model).class_names
        == served
        == {"kind": ["bee", "cat", "dog"]}
    )
    assert np.mean(np.argmax(model(X[Y > 0])[1], axis=1) == Y[Y > 0] - 1) > 0.9


class Own(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.hidden, self.head = layers.Dense(8, "relu"), layers.Dense(3, "softmax")

    def call(self, x):
        return self.head(self.hidden(x))


@pytest.mark.jax_only
def test_a_subclassed_model_keeps_its_names_and_its_changes_in_a_file(tmp_path):
    model = Own()
    model(X)
    model = kc.protect(model, trained=False, in_place=True, class_names=NAMES)
    model.compile(keras.optimizers.Adam(0.1), SPARSE)
    model.fit(X, NAMES[Y], 100, 5, 0)
    model.consolidate(X, NAMES[Y], verbose=0)
    model = kc.remove_classes(model, ["ant"])
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras", {"Own": Own})
    assert loaded.class_names == ["bee", "cat"]
    for each in (loaded, kc.strip(model)):
        assert np.mean(np.argmax(each(X[Y > 0]), axis=1) == Y[Y > 0] - 1) > 0.9
