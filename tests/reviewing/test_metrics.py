"""A review measures with the compiled loss and metrics, as `evaluate` does, and knows the noise."""

import json

import keras
import numpy as np
import pytest
from helpers import blobs
from keras import layers, ops

import keras_conceptor as kc
from keras_conceptor.reviewing import findings
from keras_conceptor.reviewing.measuring import Reading

QUICK = {"batch_size": 100, "verbose": 0}


def ready(stack, loss, data, epochs=8, metrics=None, **options):
    given = keras.Input(data[0].shape[1:], options.pop("fixed", None), dtype=data[0].dtype.name)
    model = kc.protect(keras.Sequential([given, *stack]), trained=False)
    model.compile(keras.optimizers.Adam(0.03), loss, metrics=metrics)
    model.fit(*data, epochs=epochs, **{**QUICK, **options})
    model.consolidate(*data, verbose=0)
    return model


def regions(seed, rows=2000):
    """The last column marks the south, which is a twentieth of the rows."""
    x = np.random.default_rng(seed).normal(size=(rows, 3)).astype("float32")
    x[:, 2] = np.arange(rows) % 20 == 0
    return x, (x[:, 0] + 0.3 * x[::-1, 1] > 0.5).astype("float32")


def region_of(x):
    return np.where(x[:, 2] > 0, "<south>", "north")


@pytest.fixture(scope="module")
def detector():
    """Tests that share it must leave it as it was."""
    keras.utils.set_random_seed(0)
    stack, auc = (
        [layers.Dense(16, "relu"), layers.Dense(1, "sigmoid")],
        keras.metrics.AUC(name="auc"),
    )
    return ready(stack, "binary_crossentropy", regions(0), metrics=["accuracy", auc])


def test_the_figures_are_those_of_evaluate_and_a_slice_is_judged_on_its_own(detector, tmp_path):
    old, (x, y) = regions(1), regions(2)
    south = tuple(each[::20] for each in old)
    before = [detector.evaluate(*each, return_dict=True, **QUICK) for each in (old, south)]
    detector.fit(
        x, np.where(x[:, 2] > 0, 1 - y, y), sample_weight=1 + 9 * x[:, 2], epochs=6, **QUICK
    )
    after = [detector.evaluate(*each, return_dict=True, **QUICK) for each in (old, south)]
    review = kc.review(detector, x[1::20], y[1::20], old=old, slices=region_of)
    kc.rollback(detector)
    for side, then, now in zip(
        (review.kept, review.kept.by_slice["<south>"]), before, after, strict=True
    ):
        assert list(side.metrics) == ["loss", "accuracy", "auc"]
        for name, metric in side.metrics.items():
            assert (metric.before, metric.after) == pytest.approx((then[name], now[name]), rel=1e-3)
            assert metric.interval[0] < metric.after - metric.before < metric.interval[1]
    assert review.verdict == "rejected" and "<south>" in " ".join(review.reasons)
    assert not review.kept.metrics["accuracy"].is_past_limit
    assert review.kept.by_slice["<south>"].metrics["accuracy"].is_past_limit
    assert not review.kept.by_slice["north"].metrics["accuracy"].is_past_limit
    review.save(tmp_path / "review.json")
    saved = json.loads((tmp_path / "review.json").read_bytes())
    assert saved["kept"]["by_slice"]["<south>"]["metrics"]["auc"]["after"] < 0.5


@pytest.mark.jax_only
@pytest.mark.parametrize("rows", [200, 9000])
def test_an_interval_is_as_wide_as_the_rows_own_differences_say(detector, rows):
    def losses(x, y):
        return np.array(keras.losses.binary_crossentropy(y[:, None], detector(x)))

    old = regions(1, rows)
    before = losses(*old)
    detector.fit(regions(2)[0], 1 - regions(2)[1], **QUICK)
    error = np.std(losses(*old) - before) / rows**0.5
    low, high = kc.review(detector, *regions(3, 200), old=old).kept.metrics["loss"].interval
    kc.rollback(detector)
    assert high - low == pytest.approx(2 * 1.96 * error, rel=0.3)


@pytest.mark.jax_only
def test_few_old_rows_verify_nothing_and_negatives_alone_are_a_sound_update(detector):
    (x, y), reviews = regions(2), []
    for old in (regions(1, 12), regions(1, 200)):
        with pytest.raises(kc.UpdateRejected, match="accept"):
            kc.update(
                detector, x[y == 0][:300], y[y == 0][:300], old=old, accept=reviews.append, **QUICK
            )
    assert [each.verdict for each in reviews] == ["unverified", "passed"]
    assert "12 old rows are too few" in str(reviews[0]) and "too few to judge" in str(reviews[0])


@pytest.mark.tensorflow_only
def test_a_loss_that_compares_rows_and_gives_one_number_tells_shuffled_labels():
    def together(y, vectors):
        alike = ops.cast(ops.reshape(y, (-1, 1)) == ops.reshape(y, (1, -1)), "float32")
        return ops.mean(ops.square(ops.matmul(vectors, ops.transpose(vectors)) - alike))

    stack = [layers.Dense(16, "relu"), layers.Dense(4), layers.UnitNormalization()]
    model, (x, y) = ready(stack, together, blobs([0, 1, 2], 600)), blobs([0, 1, 2], 600, 2)
    with pytest.raises(kc.UpdateRejected, match="Nothing was learned"):
        kc.update(model, x, np.random.default_rng(0).permutation(y), **QUICK)
    assert kc.update(model, x, y, old=blobs([0, 1, 2], seed=3), **QUICK).passed


@pytest.mark.jax_only
def test_a_loss_that_takes_only_the_batches_of_fit_leaves_the_update_unverified():
    def rigid(y, found):
        return ops.square(ops.reshape(y, (100,)) - ops.reshape(found, (100,)))

    model = ready([layers.Dense(1)], rigid, regions(0))
    with pytest.warns(kc.UnverifiedWarning, match="failed on a batch"):
        kc.update(model, *regions(1), **QUICK)


@pytest.mark.jax_only
def test_a_stateful_net_is_measured_with_its_states_and_not_passed_without_old_rows():
    def delayed(seed, sign=1):
        """Each label is the input of the batch before."""
        x = np.random.default_rng(seed).normal(size=(410, 1, 1)).astype("float32")
        return x[10:], sign * x[:-10, 0]

    options = {"batch_size": 10, "shuffle": False, "verbose": 0}
    stack = [layers.SimpleRNN(4, None, stateful=True), layers.Dense(1)]
    model = ready(stack, "mse", (delayed(0)[0], delayed(0)[0][:, 0]), 2, fixed=10, **options)
    model.fit(*delayed(1), epochs=1, **options)
    model.layers[0].reset_state()
    loss = model.evaluate(*delayed(2), batch_size=10, verbose=0)
    review = kc.review(model, *delayed(2))
    assert review.learned.metrics["loss"].after == pytest.approx(loss, rel=1e-3)
    assert any("What was kept is not known" in each for each in review.unknowns)


@pytest.mark.jax_only
def test_a_small_channel_that_decides_an_own_loss_is_not_taken_to_be_kept():
    def packed(y, found):
        """The first channel is large and counts little."""
        return ops.mean(ops.square((y - found) * np.float32([0.01, 1])), axis=-1)

    def rows(seed, sign):
        x = np.random.default_rng(seed).normal(size=(600, 2)).astype("float32")
        return x, x * np.float32([9, sign])

    model = ready([layers.Dense(2)], packed, rows(0, 1), 80)
    with pytest.warns(kc.UnverifiedWarning, match="matter to this loss"):
        review = kc.update(model, *rows(1, -1), gamma=0, epochs=30, **QUICK)
    assert review.kept.by_class[None].after > 0.9 and model.evaluate(*rows(2, 1), verbose=0) > 1


@pytest.mark.jax_only
def test_padding_does_not_make_random_tags_look_learned():
    def tagged(seed):
        rng = np.random.default_rng(seed)
        is_real = np.arange(9) < rng.integers(1, 10, (900, 1))
        return is_real * rng.integers(1, 20, (900, 9)), is_real * rng.integers(1, 4, (900, 9))

    stack = [layers.Embedding(20, 8, mask_zero=True), layers.Dense(4, "softmax")]
    model = ready(stack, "sparse_categorical_crossentropy", tagged(0), 3)
    with pytest.raises(kc.UpdateRejected, match="Nothing was learned"):
        kc.update(model, *tagged(1), **QUICK)


@pytest.mark.jax_only
def test_old_labels_that_tell_nothing_verify_nothing(detector):
    (x, y), reviews = regions(1), []
    with pytest.raises(kc.UpdateRejected, match="accept"):
        kc.update(detector, *regions(2), old=(x, np.roll(y, 7)), accept=reviews.append, **QUICK)
    assert "no better than chance on `old`" in reviews[0].unknowns[0]


class Pair(keras.Model):
    def __init__(self):
        super().__init__()
        self.first, self.second = layers.Dense(1), layers.Dense(1)

    def call(self, x):
        return {"a": self.first(x), "b": self.second(x)}


@pytest.mark.jax_only
def test_each_output_of_a_subclassed_model_must_be_learned():
    x, model = regions(0, 600)[0], Pair()
    y = {"a": 9 * x[:, :1], "b": x[:, 1:2]}
    model(x)
    model = kc.protect(model, trained=False, in_place=True)
    model.compile(keras.optimizers.SGD(0.1), {"a": "mse", "b": "mse"})
    model.fit(x, y, epochs=9, **QUICK)
    model.consolidate(x, y, verbose=0)
    with pytest.raises(kc.UpdateRejected, match="Nothing was learned: the loss of 'output 1'"):
        kc.update(model, x, y | {"b": y["b"][::-1]}, **QUICK)


def reading(before, after, chance, error=0.0):
    return Reading(np.array([before, after, chance, chance]), np.array([[0, error, 0, 0]]))


@pytest.mark.jax_only
def test_chance_tells_which_way_a_metric_is_better():
    def is_past(*values, name="own", leeway=0):
        return findings.fall_of(name, reading(*values), leeway).metric.is_past_limit

    assert is_past(0.9, 0.7, 0.1) and not is_past(0.9, 0.85, 0.1) and not is_past(0.7, 0.9, 0.1)
    assert (
        is_past(0.2, 0.6, 2) and not is_past(0.6, 0.2, 2) and not is_past(0.2, 0.6, 2, leeway=0.5)
    )
    assert not is_past(0.97, 0.96, 0.965) and not is_past(0.5, 0.1, 0.5)
    assert is_past(-0.9, -0.5, 0, name="loss") and is_past(0.1, np.nan, 1, name="loss")
    assert is_past(-166.5, -164, -164, name="loss") and findings.is_learned(
        reading(0, -7e3, -6999), 20
    )
    assert findings.fall_of("own", reading(0.9, 0.7, 0.1, 0.01)).is_sure()
    assert not findings.fall_of("own", reading(0.9, 0.7, 0.1, 0.1)).is_sure()


@pytest.mark.jax_only
def test_labels_are_called_unrelated_only_where_a_usual_skill_would_have_shown():
    cases = ((2, 0.1), (1, 0.01), (1, 0.3))
    assert [findings.is_learned(reading(1, 1, *each), 20) for each in cases] == [True, False, None]
    assert findings.is_learned(reading(1, 1, 1, 0.3), 100) is False
