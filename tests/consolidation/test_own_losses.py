"""Losses of the user's own are measured on real labels: embeddings, towers and detectors."""

import keras
import numpy as np
import pytest
from helpers import answers, blobs, fit
from keras import layers, ops
from numpy.testing import assert_allclose

import keras_conceptor as kc
from keras_conceptor.consolidation.own_loss import CAUTION
from keras_conceptor.protection.protection import Protection
from keras_conceptor.reviewing.changes import ChangeCounts
from keras_conceptor.reviewing.comparing import pair_of
from keras_conceptor.state.output_loss import OutputLoss

MARKS = np.random.default_rng(0).normal(size=(4, 2, 2, 3)).astype("float32")


def recorded(model):
    return Protection.of(model).state.losses[0]


def protected(net, loss, x, y, epochs=0, weights=None, **options):
    if epochs:
        net.compile(keras.optimizers.Adam(0.02), loss)
        fit(net, x, y, epochs, 50, sample_weight=weights)
    model = kc.protect(net, **options)
    model.compile(keras.optimizers.Adam(0.01), loss)
    model.consolidate(x, y, sample_weight=weights, verbose=0)
    return model


def scenes(classes, width, rows=400, seed=0, objects=2):
    """Some of 16 cells have the mark of a class. Labels are presence, a size and the classes."""
    rng = np.random.default_rng(seed)
    x, y = rng.normal(0, 0.2, (rows, 4, 4, 2, 2, 3)), np.zeros((rows, 4, 4, 2 + width), "float32")
    for row, (down, across) in ((r, rng.integers(4, size=2)) for r in [*range(rows)] * objects):
        label, size = rng.choice(classes), rng.uniform(1, 2)
        x[row, down, across], y[row, down, across] = size * MARKS[label], 0
        y[row, down, across, [0, 1, 2 + label]] = 1, size, 1
    return x.swapaxes(2, 3).reshape(rows, 8, 8, 3).astype("float32"), y


def grid_loss(y, p, family="softmax"):
    kind = ops.sum(ops.binary_crossentropy(y[..., 2:], p[..., 2:], from_logits=True), -1)
    if family == "softmax":
        kind = -ops.sum(y[..., 2:] * ops.log_softmax(p[..., 2:]), -1)
    rest = 5 * ops.square(y[..., 1] - p[..., 1]) + 2 * kind
    return ops.binary_crossentropy(y[..., 0], p[..., 0], from_logits=True) + y[..., 0] * rest


def grid_net(*head):
    body = layers.Conv2D(24, 2, 2, activation="relu")
    return keras.Sequential([keras.Input((8, 8, 3)), body, *(head or [layers.Conv2D(5, 1)])])


def found(outputs, y):
    """The share of the old objects, and of the new ones, that get their class."""
    truth = np.where(y[..., 0] > 0, y[..., 2:].argmax(-1), -1)
    is_right = (outputs[..., 0] > 0) & (outputs[..., 2:].argmax(-1) == truth)
    return is_right[(truth >= 0) & (truth < 3)].mean(), is_right[truth == 3].mean()


OLD, TEST, MIXED = (
    scenes(range(3), 3),
    scenes(range(4), 4, seed=1),
    scenes([0, 1, 2, 3, 3], 4, seed=2),
)
UNMARKED = MIXED[0], MIXED[1] * MIXED[1][..., -1:]


@pytest.mark.parametrize("family", ["softmax", "sigmoid"])
def test_the_parts_of_a_packed_output_get_the_weights_that_the_loss_gives_them(family):
    (loss,) = recorded(protected(grid_net(), lambda y, p: grid_loss(y, p, family), *OLD, 10))
    kinds = [(x.start, x.family, x.is_gated) for x in loss.parts]
    assert kinds == [(0, "sigmoid", False), (1, "other", True), (2, family, True)]
    assert_allclose([loss.scale * x.weight for x in loss.parts], [1, 5, 2], rtol=0.25)


@pytest.mark.short
def test_a_packed_detector_gains_a_class_beside_unmarked_objects(tmp_path):
    model = protected(grid_net(), grid_loss, *OLD, 12)
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras", custom_objects={"grid_loss": grid_loss})
    assert recorded(loaded) == recorded(model)
    wider, before = kc.add_classes(loaded, 1), answers(model, TEST[0])
    assert_allclose(answers(wider, TEST[0])[..., -1], before[..., 2:].mean(-1), atol=1e-4)
    review = kc.update(wider, *UNMARKED, epochs=12, batch_size=50, verbose=0)
    assert review.passed and list(review.kept.by_class) == [0, 1, 2, None]  # The last is the boxes.
    assert min(found(answers(wider, TEST[0]), TEST[1])) > 0.95
    # Told that the old objects are really absent, it unlearns them, and the review sees it.
    wider = kc.add_classes(model, 1, old_labelled=True)
    with pytest.raises(kc.UpdateRejected, match="lost"):
        kc.update(wider, *UNMARKED, gamma=0.1, epochs=12, batch_size=50, verbose=0)


@pytest.mark.jax_only
def test_a_detector_with_named_outputs_gains_a_class_beside_unmarked_objects():
    def named(y):
        labels = {"presence": y[..., :1], "size": y[..., 1:2], "kind": y[..., 2:]}
        return labels, {"presence": 1 + 0 * y[..., 0], "size": y[..., 0], "kind": y[..., 0]}

    features = layers.Conv2D(24, 2, 2, activation="relu")(inputs := keras.Input((8, 8, 3)))
    heads = {"presence": (1, "sigmoid"), "size": (1, None), "kind": (3, "softmax")}
    outputs = {
        k: layers.Conv2D(n, 1, activation=a, name=k)(features) for k, (n, a) in heads.items()
    }
    loss = {"presence": "bce", "size": "mse", "kind": "categorical_crossentropy"}
    y, weights = named(OLD[1])
    model = kc.add_classes(protected(keras.Model(inputs, outputs), loss, OLD[0], y, 12, weights), 1)
    y, weights = named(UNMARKED[1])
    fit(model, UNMARKED[0], y, 12, 50, sample_weight=weights)
    said = answers(model, TEST[0])
    assert (
        min(
            found(np.concatenate([said["presence"] - 0.5, said["size"], said["kind"]], -1), TEST[1])
        )
        > 0.95
    )


@pytest.mark.tensorflow_only
def test_each_anchor_gains_the_class_and_rollback_takes_it_away():
    net = grid_net(layers.Conv2D(10, 1), layers.Reshape((4, 4, 2, 5)))
    model = protected(net, grid_loss, OLD[0], np.stack([OLD[1], 0 * OLD[1]], 3), 2)
    wider, before = kc.add_classes(model, 1), answers(model, TEST[0])
    wanted = np.concatenate([before, before[..., 2:].mean(-1, keepdims=True)], -1)
    assert_allclose(answers(wider, TEST[0]), wanted, atol=1e-4)
    fit(wider, UNMARKED[0], np.stack([UNMARKED[1], 0 * UNMARKED[1]], 3), 1, 50)
    with pytest.raises(RuntimeError, match="not consolidated"):
        kc.add_classes(wider, 1)
    kc.rollback(wider)
    assert_allclose(answers(wider, TEST[0]), before, atol=1e-5)


@pytest.mark.jax_only
@pytest.mark.parametrize(
    ("width", "loss", "y", "message"),
    [
        (5, lambda y, p: grid_loss(y, ops.flip(p, -1)), OLD[1], "Put the classes last"),
        (10, lambda y, p: grid_loss(y, p[..., :5]) + grid_loss(y, p[..., 5:]), OLD[1], "Reshape"),
        (5, grid_loss, None, "Give the first `consolidate` labels"),
    ],
)
def test_a_head_that_cannot_be_widened_rightly_is_refused(width, loss, y, message):
    model = protected(grid_net(layers.Conv2D(width, 1)), loss, OLD[0], y)
    with pytest.raises(ValueError, match=message):
        kc.add_classes(model, 1)


@pytest.mark.tensorflow_only
def test_samples_of_scenes_have_whole_objects():
    net = grid_net(layers.Conv2D(4, 1, activation="softmax"))
    x, y = scenes(range(3), 3, 600, objects=1)
    labels = (y[..., 0] * (1 + y[..., 2:].argmax(-1))).astype("int32")
    model = protected(net, "sparse_categorical_crossentropy", x, labels, 8)

    def classes(model):
        memory = Protection.of(model).state.replay
        drawn = memory.draw(memory.masses, 200, 1.0, np.random.default_rng(0))[0].numbers
        cells = drawn.reshape(-1, 4, 2, 4, 2, 3).swapaxes(2, 3).reshape(-1, 1, 12)
        marks = MARKS.reshape(4, 12)
        likeness = (
            np.sum(cells * marks, -1)
            / np.linalg.norm(marks, axis=1)
            / np.linalg.norm(cells, axis=-1)
        )
        return np.sum((likeness > 0.98) & (np.linalg.norm(cells, axis=-1) > 2), axis=0) / 200

    assert classes(model)[:3].min() > 0.25
    assert {x.label for x in Protection.of(kc.remove_classes(model, [1])).state.replay.objects} == {
        1,
        2,
    }


def contrastive(y, z):
    others = 1 - ops.eye(ops.shape(z)[0])
    pairs = others * ops.cast(ops.reshape(y, (-1, 1)) == ops.reshape(y, (1, -1)), "float32")
    logits = ops.where(others > 0, 10 * ops.matmul(z, ops.transpose(z)), -1e4)
    return -ops.sum(pairs * ops.log_softmax(logits), axis=1) / (ops.sum(pairs, axis=1) + 1e-6)


def tower():
    stack = [layers.Dense(16, "relu"), layers.Dense(8), layers.UnitNormalization()]
    return keras.Sequential([keras.Input((6,)), *stack], name="tower")


def moved(before, after):
    return np.sum((after - before) ** 2) / np.sum((before - before.mean(0)) ** 2)


def test_an_embedding_keeps_its_index_and_the_review_says_so():
    old, new = blobs([0, 1, 2]), blobs([3, 4])
    model = protected(tower(), contrastive, *old, 3)
    before = answers(model, old[0])
    with pytest.raises(kc.UpdateRejected, match="moved") as error:
        kc.update(model, *blobs([0, 3, 4]), gamma=0, epochs=30, batch_size=50, verbose=0)
    assert error.value.review.kept.index_can_stay is not None
    review = kc.update(model, *new, epochs=5, batch_size=50, verbose=0)
    assert review.kept.index_can_stay and "can stay" in str(review)
    assert recorded(model)[0].is_embedding and moved(before, answers(model, old[0])) < 0.02


@pytest.mark.jax_only
def test_the_measure_follows_the_size_of_the_loss_and_errs_towards_keeping():
    net, (x, y) = tower(), blobs([0, 1, 2])
    usual, larger, unlabelled = (
        recorded(protected(net, loss, x, labels))[0].scale
        for loss, labels in (
            (contrastive, y),
            (lambda y, z: 50 * contrastive(y, z), y),
            (contrastive, None),
        )
    )
    assert larger == pytest.approx(50 * usual, rel=0.01) and unlabelled == pytest.approx(
        CAUTION / 2
    )


@pytest.mark.short
def test_a_stable_tower_is_held_and_reviewed(tmp_path):
    def pairs(classes):
        (a, first), (b, second) = blobs(classes, seed=1), blobs(classes, seed=2)
        return [a, b], (first == second).astype("float32")

    inputs, shared = [keras.Input((6,)), keras.Input((6,))], tower()
    net = keras.Model(inputs, layers.Dense(1, "sigmoid")(layers.Dot(1)(list(map(shared, inputs)))))
    old, new = pairs([0, 1, 2]), pairs([3, 4])
    free, held = protected(net, "bce", *old, 5), protected(net, "bce", *old, stable="tower")
    held.save(tmp_path / "m.keras")
    held, before = keras.saving.load_model(tmp_path / "m.keras"), answers(shared, old[0][0])
    for model in (free, held):
        fit(model, *new, 6, 50)
    changes = [moved(before, answers(x.get_layer("tower"), old[0][0])) for x in (free, held)]
    assert changes[1] < min(changes[0] / 3, 0.02)
    assert [kc.review(x, *new).kept.index_can_stay for x in (free, held)] == [None, True]
    # Turning all vectors round changes no answer of the model, and ruins an index.
    for weight in next(
        x for x in held.get_layer("tower").layers[::-1] if hasattr(x, "kernel")
    ).trainable_weights:
        weight.assign(-weight.value)
    for old_rows in (None, old):
        review = kc.review(held, *new, old=old_rows)
        assert review.kept.index_can_stay is False and "must be rebuilt" in " ".join(review.reasons)
    with pytest.raises(ValueError, match="`stable` must name layers.*'tower'"):
        kc.protect(net, stable="towr")


@pytest.mark.jax_only
def test_the_measure_follows_a_loss_that_is_compiled_on_another_scale():
    model = protected(tower(), contrastive, *blobs([0, 1, 2]))
    before = recorded(model)[0].scale
    for loss, weight, ratio in ((lambda y, z: 50 * contrastive(y, z), 1, 50), (contrastive, 3, 3)):
        model.compile("adam", loss, loss_weights=float(weight))
        model.begin_task()
        model.consolidate(*blobs([3, 4]), verbose=0)
        assert recorded(model)[0].scale == pytest.approx(ratio * before, rel=1e-3)


@pytest.mark.jax_only
def test_empty_scenes_measure_nothing_and_a_later_task_does():
    model = protected(grid_net(), grid_loss, OLD[0], 0 * OLD[1])
    assert recorded(model)[0].is_guess
    model.begin_task()
    model.consolidate(*OLD, verbose=0)
    assert recorded(model)[0].packs_classes


@pytest.mark.tensorflow_only
def test_a_classifier_with_its_own_compute_loss_is_still_a_classifier():
    class Classifier(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return 2 * ops.mean(ops.sparse_categorical_crossentropy(y, y_pred, from_logits=True))

    model = protected(
        Classifier([keras.Input((6,)), layers.Dense(3)]), None, *blobs([0, 1, 2]), in_place=True
    )
    (loss,) = recorded(model)
    assert (loss.family, loss.factor) == ("softmax", pytest.approx(2, rel=0.01))


def test_the_check_of_an_index_does_not_depend_on_the_order_of_the_rows():
    old, y = blobs([0, 1, 2], 3072)
    new = old + np.random.default_rng(0).normal(0, 0.5, old.shape)
    loss = OutputLoss("other", is_embedding=True)
    for order in (np.arange(len(y)), np.argsort(y)):
        chunks = ([pair_of(None, loss, old[x], new[x])] for x in np.split(order, 3))
        assert ChangeCounts(chunks).astray()[None] < 0.02


@pytest.mark.tensorflow_only
def test_the_vectors_of_a_stable_layer_cannot_grow_longer():
    net = keras.Sequential([keras.Input((6,)), layers.Dense(4, name="code"), layers.Dense(3)])
    with pytest.raises(ValueError, match="would no longer fit those in an index"):
        kc.grow(kc.protect(net, stable="code"), "code", 1)
