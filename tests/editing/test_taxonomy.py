"""Classes are renamed, removed, merged and split, and the model's history says so."""

import pickle
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import answers, blobs, classifier
from keras import layers
from numpy.testing import assert_allclose

import keras_conceptor as kc
from keras_conceptor.protection.protection import Protection

NAMES, QUICK = np.array(list("abcde")), {"batch_size": 100, "verbose": 0}
X, Y = blobs(range(5), 500)


def ready(*head, loss="sparse_categorical_crossentropy", y=NAMES[Y], names=NAMES, keep=0):
    stack = [
        keras.Input((6,)),
        layers.Dense(16, "relu"),
        *(head or [layers.Dense(len(names), "softmax")]),
    ]
    model = kc.protect(keras.Sequential(stack), trained=False, class_names=names)
    model.compile(keras.optimizers.Adam(0.03), loss, metrics=["accuracy"])
    model.fit(X, y, epochs=10, **QUICK)
    model.consolidate(X, y, keep, verbose=0)
    return model


@pytest.fixture(scope="module")
def model():
    """Tests that share it must leave it as it was."""
    keras.utils.set_random_seed(0)
    return ready(keep=50)


def said(model, x=X):
    return np.array(model.class_names)[answers(model, x).argmax(axis=1)]


def test_a_removed_class_leaves_the_head_the_memory_and_the_exemplars(model, tmp_path):
    fewer, rest = kc.remove_classes(model, ["b"]), Y != 1
    before = np.delete(answers(model, X[rest]), 1, axis=1)
    assert_allclose(answers(fewer, X[rest]), before / before.sum(1, keepdims=True), atol=1e-5)
    old, new = (Protection.of(each).state.replay for each in (model, fewer))
    for then, now in ((old, new), (old.features[0], new.features[0])):
        staying = [
            (x.label - (x.label > 1), x.mean.tolist()) for x in then.components if x.label != 1
        ]
        assert [(x.label, x.mean.tolist()) for x in now.components] == staying
    assert new.kept_count == old.kept_count - np.sum(old.kept.marks[:, 1] == 1) < old.kept_count
    fewer.save(tmp_path / "m.keras")
    fewer = keras.saving.load_model(tmp_path / "m.keras")
    assert kc.update(fewer, X[Y > 2], NAMES[Y[Y > 2]], **QUICK).passed
    assert (
        fewer.class_names == list("acde") and np.mean(said(fewer, X[rest]) == NAMES[Y[rest]]) > 0.95
    )


@pytest.mark.jax_only
def test_a_merged_class_has_about_the_sum_of_the_probabilities(model):
    merged, before = kc.merge_classes(model, ["b", "d"], into="bd"), answers(model, X)
    assert merged.class_names == ["a", "bd", "c", "e"] and model.class_names == list(NAMES)
    assert np.abs(answers(merged, X)[:, 1] - before[:, [1, 3]].sum(axis=1)).mean() < 0.03
    kc.update(merged, X[Y == 0], NAMES[Y[Y == 0]], epochs=3, **QUICK)
    assert np.mean(said(merged, X[Y % 2 == 1]) == "bd") > 0.95
    assert kc.merge_classes(model, [0], into="c").class_names == list("bcde")


@pytest.mark.tensorflow_only
def test_the_parts_of_a_split_are_learned_and_a_rejection_loses_no_answer():
    coarse, rows = np.where(Y < 2, "ab", NAMES[Y]), Y < 2
    model = kc.split_class(ready(y=coarse, names=["ab", "c", "d", "e"]), "ab", ["a", "b"])
    with pytest.raises(kc.UpdateRejected):
        kc.update(model, X[rows], NAMES[Y[rows]], accept=lambda _: False, **QUICK)
    assert (
        model.class_names == list("cdeab")
        and np.isin(said(model, X[rows]), ["a", "b"]).mean() > 0.95
    )
    review = kc.update(model, X[rows], NAMES[Y[rows]], epochs=10, **QUICK)
    assert np.mean(said(model) == NAMES[Y]) > 0.95 and review.learned.by_class["a"].is_new


@pytest.mark.jax_only
def test_what_was_added_and_not_yet_taught_follows_and_can_still_be_taken_back(model):
    wider = kc.grow(kc.add_classes(model, ["f", "g"]), model.layers[0].name, 3)
    changed = kc.remove_classes(kc.rename_classes(wider, {"g": "h", 0: "z"}), ["c", "f"])
    assert changed.class_names == list("zbdeh") and changed.layers[0].units == 19
    kc.rollback(changed)
    assert changed.class_names == list("zbde") and changed.layers[0].units == 16
    assert_allclose(answers(changed, X), answers(kc.remove_classes(model, [2]), X), atol=1e-6)
    assert [x.change.split()[:1] for x in kc.history(changed)] == [[], ["renamed"], ["removed"]]


@pytest.mark.tensorflow_only
def test_weights_from_before_and_after_a_change_load_into_either_model(model, tmp_path):
    changed = kc.add_classes(kc.remove_classes(model, ["a", "b"]), ["x", "y"])
    for source, target in ((model, changed), (changed, model)):
        source.save_weights(tmp_path / "m.weights.h5")
        target = pickle.loads(pickle.dumps(target))
        target.load_weights(tmp_path / "m.weights.h5")
        assert target.class_names == source.class_names
        assert_allclose(answers(target, X), answers(source, X), atol=1e-6)


@pytest.mark.jax_only
def test_labels_under_sigmoids_are_removed_merged_and_split():
    lists = [[NAMES[y], "e"][: 1 + (y == 0)] for y in Y]
    model = ready(layers.Dense(5, "sigmoid"), loss="binary_crossentropy", y=lists)
    before = answers(model, X)
    assert_allclose(answers(kc.remove_classes(model, ["a"]), X), before[:, 1:], atol=1e-6)
    merged = answers(kc.merge_classes(model, ["b", "c"], "bc"), X)
    assert np.mean((merged[:, 1] > 0.5) == np.isin(Y, [1, 2])) > 0.95
    split = kc.split_class(model, "e", ["x", "y"])
    assert split.class_names == list("abcdxy") and answers(split, X)[:, 4:].max() < 0.1


@pytest.mark.jax_only
@pytest.mark.parametrize("l2", [1.0, "auto"])
def test_a_ridge_head_stays_exact(l2):
    def solved(targets):
        model = kc.ConceptorSequential([keras.Input((6,)), kc.RidgeHead(targets.shape[1], l2)])
        model.consolidate(X, targets, verbose=0)
        return model

    hot = np.eye(5)[Y]
    model = solved(hot)
    either = np.hstack([hot[:, :1] + hot[:, 4:], hot[:, 1:4]])
    for changed, targets in (
        (kc.remove_classes(model, [1]), np.delete(hot, 1, axis=1)),
        (kc.merge_classes(model, [4], 0), either),
    ):
        assert_allclose(answers(changed, X), answers(solved(targets), X), atol=1e-5)
    with pytest.raises(ValueError, match="exactly"):
        kc.split_class(model, 0, 2)


@pytest.mark.tensorflow_only
def test_a_head_under_lora_loses_a_class_and_is_not_merged():
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model = ready(layers.Dense(5, lora_rank=2), layers.Rescaling(2.0), loss=loss)
    assert_allclose(answers(kc.remove_classes(model, [0]), X), answers(model, X)[:, 1:], atol=1e-4)
    with pytest.raises(ValueError, match="LoRA"):
        kc.merge_classes(model, ["a", "b"], "ab")


@pytest.mark.jax_only
def test_bad_arguments_are_refused_and_leave_the_model_alone(model):
    for call, arguments, message in [
        (kc.remove_classes, ["a"], "list of names"),
        (kc.remove_classes, [["B "]], "nearest is 'b'"),
        (kc.remove_classes, [[5]], "0 to 4"),
        (kc.remove_classes, [list("abcd")], "Too few"),
        (kc.merge_classes, [["a"], "a"], "two classes"),
        (kc.split_class, ["a", ["x"]], "two parts"),
        (kc.split_class, ["a", ["x", "b"]], "name 'b'"),
        (kc.rename_classes, [{"a": "b"}], "name 'b'"),
        (kc.add_classes, [["a"]], "name 'a'"),
        (kc.add_classes, [2], "2 more names"),
        (kc.add_classes, ["fg"], "list of names"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(model, *arguments)
    opened = pickle.loads(pickle.dumps(model))
    opened.begin_task()
    with pytest.raises(RuntimeError, match="task is open"):
        kc.remove_classes(opened, ["a"])
    assert model.class_names == list(NAMES) and len(kc.history(model)) == 1


@pytest.mark.jax_only
def test_the_history_is_saved_and_a_name_counts_once(model, tmp_path):
    wider, (x, y) = (
        kc.add_classes(model, ["f"]),
        (X + 9 * (Y == 0)[:, None], np.where(Y, NAMES[Y], "f")),
    )
    review = kc.update(wider, x, y, name="<May>", epochs=5, **QUICK)
    with pytest.raises(kc.UpdateRejected):
        kc.update(wider, x, y, name="June", accept=lambda _: False, **QUICK)
    wider.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    first, added, last = history = kc.history(loaded)
    assert (first.rows, first.verdict, added.change) == (500, None, "added 'f'")
    assert (last.name, last.rows, last.verdict, last.date) == ("<May>", 500, "passed", review.date)
    assert last.figures["new accuracy"] == pytest.approx(
        review.learned.metrics["accuracy"].after, abs=1e-3
    )
    assert "| <May> |" in str(history) and "&lt;May&gt;" in history._repr_html_()
    wider = kc.add_classes(loaded, ["g"])
    with pytest.raises(ValueError, match="<May>"):
        kc.update(wider, x, y, name="<May>", **QUICK)
    assert wider.class_names[-1] == "g"


@pytest.mark.tensorflow_only
def test_a_file_of_an_older_format_has_its_tasks_as_its_history():
    path = sorted((Path(__file__).parents[1] / "golden" / "v3").glob("*.keras"))[0]
    model = keras.saving.load_model(path)
    entries = kc.history(model)
    assert len(entries) >= model.num_tasks > 0 and model.class_names is None
    assert all(each.date is None and each.rows is None for each in entries)


@pytest.mark.jax_only
def test_rollback_takes_away_the_names_that_an_addition_gave():
    model = kc.add_classes(classifier(), ["new"])
    kc.rollback(model)
    assert model.class_names is None and kc.add_classes(model, 1).output_shape == (None, 4)
