"""`merge`: one model from several that were trained apart."""

import re
import warnings
from types import SimpleNamespace

import keras
import layer_kinds
import numpy as np
import pytest
import two_tasks
from helpers import (
    ROOT,
    answers,
    assert_same,
    fit,
    logits_loss,
    rival,
    score,
    shared_out,
    snapshot,
    values,
)
from keras import layers
from numpy.testing import assert_allclose

import keras_conceptor as kc
from keras_conceptor.editing.duplicate import duplicate
from keras_conceptor.protection import lineage, structure
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay.memory import memory_of

TASKS = {name: rival(seed) for seed, name in enumerate(["base", "a", "b", "c"])}


def copy_of(model):
    return duplicate(model).model


def stock(head=None, width=32, middle=()):
    hidden = layers.Dense(width, None if middle else "relu", not middle, name="hidden")
    return keras.Sequential([keras.Input((24,)), hidden, *middle, head or kc.TaskHeads(3)])


def learn(model, name, x=None, y=None, units=None, **options):
    x, y = TASKS[name] if x is None else (x, y)
    model.compile(keras.optimizers.Adam(0.02), logits_loss())
    model.begin_task(name, units)
    fit(model, x, y, epochs=10)
    model.consolidate(x, y, verbose=0, **options)
    return model


def shown(model, name, x=None, **options):
    """Ends a task with no training: enough for what concerns the statistics alone."""
    model.begin_task(name)
    model.consolidate(TASKS[name][0] if x is None else x, verbose=0, **options)
    return model


def mean_of(models):
    """The first model, with the mean of the models' weights."""
    mean = copy_of(models[0])
    for layer, *others in zip(*map(lineage.stock_layers, (mean, *models)), strict=True):
        found = zip(*map(lineage.values_of, others), strict=True)
        for weight, each in zip(lineage.stock_weights(layer), found, strict=True):
            weight.assign(np.mean(each, axis=0))
        for factor in lineage.lora_factors(layer):
            factor.assign(np.zeros(factor.shape))
    return mean


def summary_of(model):
    return memory_of(Protection.of(model))


@pytest.fixture(scope="module")
def teams(tmp_path_factory):
    """A base with a task of its own, and two models that each learned one more from its file."""
    keras.utils.set_random_seed(0)
    path = tmp_path_factory.mktemp("teams") / "base.keras"
    base = learn(kc.protect(stock(), trained=False), "base", keep=12)
    base.save(path)
    a = learn(keras.saving.load_model(path), "a", keep=24)
    return base, a, learn(keras.saving.load_model(path), "b", units=4, keep=24)


@pytest.mark.short
def test_has_every_task_and_leaves_the_models_alone(teams):
    base, a, b = teams
    before = snapshot(a), snapshot(b)
    merged = kc.merge([a, b], base=base)
    assert merged.task_names == ["base", "a", "b"] and merged.open_task is None
    assert [answers(merged, TASKS["a"][0], task).shape[1] for task in range(3)] == [3, 3, 4]
    assert_same(snapshot(a), before[0])
    assert_same(snapshot(b), before[1])
    for name, learner in zip(merged.task_names, teams, strict=True):
        assert score(merged, *TASKS[name], name) > score(learner, *TASKS[name]) - 4 > 85
    # The base's kept examples and its description are there once, and each under its own head.
    summary = summary_of(merged)
    assert kc.summary(merged).examples == 36
    assert_allclose(np.bincount([x.head for x in summary.components], summary.masses), 1)
    for head, name in enumerate(merged.task_names):
        kept = summary.kept.examples.numbers[summary.kept.marks[:, 0] == head]
        assert len(kept) == 12 and np.isin(kept, TASKS[name][0]).all()
        own = [x for x in summary.components if x.head == head]
        assert_allclose(sum(x.mass * x.mean for x in own), TASKS[name][0].mean(axis=0), atol=0.03)


def test_order_decides_only_the_numbers(teams):
    base, a, b = teams
    one, other, x = kc.merge([a, b], base=base), kc.merge([b, base, a, b]), TASKS["c"][0]
    assert other.task_names == ["base", "b", "a"]
    assert_allclose(answers(one, x), answers(other, x), atol=1e-4)
    assert_same(values(one), values(kc.merge([b, a], base=base)))
    for name in one.task_names:
        assert_allclose(answers(one, x, name), answers(other, x, name), atol=1e-4)
    assert_same(values(kc.merge([base, a])), values(a))


@pytest.mark.short
def test_is_saved_goes_on_learning_and_rolls_back(teams, tmp_path):
    merged, x = kc.merge(teams[1:]), TASKS["c"][0]
    merged.save(tmp_path / "merged.keras")
    model = keras.saving.load_model(tmp_path / "merged.keras")
    assert kc.drift(model).changed == 0
    fit(model, *TASKS["c"], epochs=10)
    assert min(score(model, *TASKS[name], task) for task, name in enumerate(TASKS)) > 90
    kc.rollback(model)
    assert model.task_names == merged.task_names
    for task in range(3):
        assert_same(answers(model, x, task), answers(merged, x, task))


def input_moment(model):
    return structure.matrices_of(model)[0].moments["inputs"].dense()[:-1, :-1]


def moment_of(*inputs):
    return sum(x.T @ x / len(x) for x in inputs)


@pytest.mark.eager
def test_what_models_share_counts_once_in_any_family_tree(teams):
    base, a, b = teams
    x = {name: each for name, (each, _) in TASKS.items()}
    assert_allclose(
        input_moment(kc.merge([a, b], base=base)), moment_of(x["base"], x["a"], x["b"]), 1e-3
    )
    # Two share more than the third, and one of them has let that fade.
    cousins = [shown(copy_of(a), "c", decay=0.5), shown(copy_of(a), "d", -x["b"]), b]
    expected = moment_of(*x.values(), -x["b"])
    for merged in (
        kc.merge([*cousins, a], base=base),
        kc.merge([kc.merge(cousins[1:], base=base), cousins[0], a], base=base),
    ):
        assert sorted(merged.task_names) == ["a", "b", "base", "c", "d"]
        assert_allclose(input_moment(merged), expected, 1e-3)


@pytest.mark.eager
@pytest.mark.parametrize("budget_mb", shared_out([None, 0.001]))
def test_a_base_is_given_or_estimated(budget_mb):
    x = [TASKS["a"][0] * (np.arange(24) // 8 == part).astype("f4") for part in range(3)]
    base = shown(kc.protect(stock(), trained=False, budget_mb=budget_mb), "base", x[0])
    models = [shown(copy_of(base), name, each) for name, each in zip("ab", x[1:], strict=True)]
    # In units of the base: counted twice, it would be off by 1.
    given, estimated = (
        np.linalg.norm(input_moment(merged) - moment_of(*x)) / np.linalg.norm(moment_of(x[0]))
        for merged in (kc.merge(models, base=base), kc.merge(models))
    )
    assert given < (0.3 if budget_mb else 1e-3) and estimated < 0.3


@pytest.mark.eager
@pytest.mark.tensorflow_only
def test_a_file_of_the_first_release_is_a_base():
    from programs import golden_v1_models

    base = golden_v1_models.plain()
    base.load_weights(ROOT / "tests/golden/v1_more/plain.weights.h5")
    kc.rollback(base)
    merged = kc.merge(
        [shown(copy_of(base), name, s * golden_v1_models.X) for name, s in (("a", 2), ("b", -1))]
    )
    assert merged.task_names == ["old", "a", "b"]


@pytest.mark.eager
def test_ridge_heads_give_the_solution_on_all_data():
    def solved(model, *names):
        for name in names:
            model.consolidate(*TASKS[name], verbose=0)
        return model

    base = solved(
        kc.ConceptorSequential([keras.Input((24,)), kc.RidgeHead(3, name="ridge")]), "base"
    )
    expected = values(solved(copy_of(base), "a", "b", "c"))[0]
    models = [solved(copy_of(base), "a"), solved(copy_of(base), "b", "c")]
    assert_allclose(values(kc.merge(models, base=base))[0], expected, atol=1e-6)
    models = [solved(copy_of(base), name) for name in "abc"]
    assert_allclose(values(kc.merge(models, base=base))[0], expected, atol=1e-6)
    with pytest.warns(UserWarning, match="RidgeHead 'ridge'.*`base`"):
        assert np.corrcoef(values(kc.merge(models))[0].ravel(), expected.ravel())[0, 1] > 0.9


@pytest.mark.eager
@pytest.mark.tensorflow_only
def test_random_features_find_their_ridge_for_all_data_and_take_more_classes():
    def start():
        head = kc.RidgeHead(3, random_features=40, name="ridge")
        return kc.ConceptorSequential([keras.Input((24,)), head])

    def solved(model, *names, offset=2):
        for name in names:
            model.consolidate(TASKS[name][0], TASKS[name][1] + offset, verbose=0)
        return model

    base = solved(start(), "base", offset=0)
    joint, *models = (solved(kc.add_classes(base, 2), *names) for names in ("ab", "a", "b"))
    merged = kc.merge(models, base=base)
    assert merged.layers[0].chosen_l2 == pytest.approx(joint.layers[0].chosen_l2)
    assert_allclose(values(merged)[0], values(joint)[0], atol=1e-6)
    assert_allclose(values(solved(merged, "c"))[0], values(solved(joint, "c"))[0], atol=1e-6)
    wider = kc.merge([kc.add_classes(each, 1) for each in models], base=base)
    assert answers(wider, TASKS["a"][0]).shape[1] == 6
    with pytest.raises(ValueError, match=r"Layer 'ridge' of models\[0\].*other random features"):
        kc.merge([base, solved(start(), "a", offset=0)])


@pytest.mark.jax_only
def test_classes_that_were_learned_apart_share_one_softmax(digits):
    x, y = digits.x_train.reshape(-1, 196), digits.y_train
    start = keras.Sequential([keras.Input((196,)), layers.Dense(64, "relu"), layers.Dense(2)])
    base = learn(kc.protect(start, trained=False), "base", x[y < 2][:640], y[y < 2][:640])
    with warnings.catch_warnings(action="ignore", category=kc.DriftWarning):
        rows = {name: np.flatnonzero(y // 2 == pair)[:640] for pair, name in ((1, "a"), (2, "b"))}
        models = [
            learn(kc.add_classes(base, 4), name, x[own], y[own]) for name, own in rows.items()
        ]
    held = digits.x_test.reshape(-1, 196)[digits.y_test < 6], digits.y_test[digits.y_test < 6]
    merged = kc.merge(models, base=base)
    assert score(merged, *held) > max(88, score(mean_of(models), *held) + 5)
    assert_allclose(summary_of(merged).counts[0], 0.5, rtol=0.3)


@pytest.mark.jax_only
def test_models_that_were_tuned_before_they_were_protected_with_their_own_normalization():
    start, models = (
        stock(layers.Dense(3), middle=[layers.BatchNormalization(momentum=0.7), layers.ReLU()]),
        [],
    )
    tasks = [(3 * TASKS["a"][0] + 4, TASKS["a"][1]), (TASKS["b"][0] - 3, TASKS["b"][1])]
    for x, y in tasks:
        tuned = keras.models.clone_model(start)
        tuned.set_weights(start.get_weights())
        tuned.compile(keras.optimizers.Adam(0.01), logits_loss())
        fit(tuned, x, y, epochs=10)
        models.append(kc.protect(tuned, in_place=True))
        tuned.consolidate(x, verbose=0)
    merged, mean = kc.merge(models), mean_of(models)
    assert min(score(merged, *task) for task in tasks) > 88
    assert min(score(mean, *task) for task in tasks) < 70
    assert not merged.layers[1].trainable


@pytest.mark.parametrize("family", shared_out(list(layer_kinds.FAMILIES)))
# Ids with zeros among them are read as a padded text, and the shifted ones as columns.
@pytest.mark.filterwarnings("ignore:The inputs of .* had another shape")
@pytest.mark.slow
def test_every_kind_of_layer(family):
    """Each model changes every weight, and has inputs in every other channel alone."""
    kinds = layer_kinds.FAMILIES[family]
    base = kc.protect(layer_kinds.side_by_side(kinds), trained=False, in_place=True)
    layer_kinds.enable_lora(base, kinds, "after")
    old = layer_kinds.inputs_of(kinds)[0]
    other = {k: x + 6 if kinds[k].words else np.roll(x, 1, kinds[k].axis) for k, x in old.items()}
    tasks, rng = [(copy_of(base), old), (base, other)], np.random.default_rng(0)
    for model, x in tasks:
        for weight in model.trainable_weights:
            size = 0.01 if "bias" in weight.name or "beta" in weight.name else 0.1
            weight.assign(np.array(weight) + rng.normal(0, size, weight.shape))
        model.consolidate(keras.tree.map_structure(lambda a: a[:120], x), verbose=0, batch_size=8)
    models = [model for model, _ in tasks]
    both = keras.tree.map_structure(lambda *parts: np.concatenate(parts), old, other)
    own = [model.predict_on_batch(both) for model in models]
    wanted = keras.tree.map_structure(lambda a, b: np.concatenate([a[:256], b[256:]]), *own)
    merged, mean = (
        two_tasks.distance(model.predict_on_batch(both), wanted)
        for model in (kc.merge(models), mean_of(models))
    )
    ratios = {name: round(merged[name] / mean[name], 2) for name in kinds}
    assert max(ratios.values()) < 0.9, ratios


@pytest.mark.eager
@pytest.mark.jax_only
def test_lora_is_folded_in_and_trains_again(teams):
    base, a, _ = teams
    tuned = copy_of(base)
    tuned.get_layer("hidden").enable_lora(4)
    models = [learn(tuned, "b"), shown(copy_of(tuned), "c")]
    assert score(kc.merge([a, tuned]), *TASKS["b"], "b") > 90
    merged = kc.merge([models[1], shown(copy_of(tuned), "a")])
    hidden, before = merged.get_layer("hidden"), answers(merged, TASKS["b"][0], "b")
    assert score(merged, *TASKS["b"], "b") > 90 and not np.array(hidden.lora_kernel_b).any()
    merged.compile("adam", logits_loss())
    fit(merged, *TASKS["c"])
    assert np.array(hidden.lora_kernel_b).any()
    kc.rollback(merged)
    assert_same(answers(merged, TASKS["b"][0], "b"), before)


@pytest.mark.eager
@pytest.mark.tensorflow_only
def test_texts_that_were_encoded_in_other_ways():
    """One model's texts all begin with the same token, which it took for a marker."""
    parts = [layers.Embedding(20, 4), layers.GlobalAveragePooling1D(), kc.TaskHeads(2)]
    base = kc.protect(
        keras.Sequential([keras.Input((None,), dtype="int32"), *parts]), trained=False
    )
    rng = np.random.default_rng(0)
    a, b = rng.integers(2, 10, (40, 4)), rng.integers(10, 20, (40, 6))
    a[:, 0] = 1
    merged = kc.merge([shown(copy_of(base), name, x, keep=5) for name, x in (("a", a), ("b", b))])
    summary = summary_of(merged)
    words = {word for x in summary.components if x.head == 0 for word in x.tokens[0][0]}
    assert words == set(range(1, 10)) and summary.codes[0]["shape"] == [6]
    kept = summary.kept.examples.sequences[0][summary.kept.marks[:, 0] == 0]
    assert len(kept) == 5 and all(row in a.tolist() for row in kept[:, :4].tolist())


@pytest.mark.eager
@pytest.mark.tensorflow_only
def test_a_reopened_task_keeps_the_newer_head(teams):
    base, a, _ = teams
    again = copy_of(base)
    again.begin_task("base")
    again.layers[-1].kernel.assign(2 * np.array(again.layers[-1].kernel))
    again.consolidate(TASKS["base"][0], verbose=0)
    merged = kc.merge([again, a])
    assert merged.task_names == ["base", "a"]
    assert_same(merged.layers[-1].head(0), again.layers[-1].head(0))


@pytest.mark.eager
@pytest.mark.tensorflow_only
def test_what_cannot_be_merged(teams):
    base, a, b = teams
    keras.utils.set_random_seed(1)
    stranger, wider = kc.protect(stock(), trained=False), kc.grow(b, "hidden", 2)
    stranger.compile("sgd", logits_loss())
    stranger.train_on_batch(*TASKS["c"])
    stranger.consolidate(TASKS["c"][0], verbose=0)
    unrecorded, unfinished = kc.protect(stock()), copy_of(b)
    unrecorded.consolidate(TASKS["c"][0], verbose=0)
    unfinished.begin_task()
    twin, before = shown(copy_of(base), "a", TASKS["c"][0]), snapshot(a)
    for models, options, message in [
        ([a, stranger], {}, r"Layer 'hidden' of models\[0\].*same base"),
        ([a, unrecorded], {}, r"Layer 'hidden' of models\[0\].*same base"),
        ([a, wider], {}, r"Layer 'hidden' of models\[0\].*\(24, 32\).*\(24, 34\)"),
        ([a, unfinished], {}, r"Task 2 of models\[1\] is still open"),
        ([a, stock(layers.Dense(3))], {}, "`keras_conceptor.protect"),
        ([a, "b.keras"], {}, r"models\[1\] must be a protected Keras model"),
        (a, {}, "must be a list"),
        ([], {}, "is empty"),
        ([a, b], {"base": stranger}, "`base` has finished tasks that none"),
        ([a, twin], {}, "Two different tasks have the name 'a'"),
        ([a, twin], {"names": ["one"]}, "list of 3 strings"),
    ]:
        with pytest.raises(ValueError, match=message):
            kc.merge(models, **options)
    assert_same(snapshot(a), before)
    assert kc.merge([a, twin], names=["base", "a", None]).task_names == ["base", "a", None]


@pytest.mark.tensorflow_only
@pytest.mark.slow
def test_the_example_and_its_benchmark_on_a_tiny_random_encoder(monkeypatch, tmp_path, capsys):
    from benchmarks.studies import merging
    from examples import merge_models as example

    def encoder():
        x = {key: keras.Input((3,), dtype="int32", name=key) for key in rows(0, 0)[0]}
        seeded = [keras.initializers.RandomNormal(stddev=0.3, seed=seed) for seed in range(2)]
        words = layers.Embedding(12, 8, seeded[0], name="token_embedding")(x["token_ids"])
        tokens = layers.Dense(8, kernel_initializer=seeded[1])(words)
        return keras.Model(x, layers.GlobalAveragePooling1D()(tokens, mask=x["padding_mask"]))

    def rows(team, seed):
        """Each team has words of its own, and the majority of odd ones gives the label."""
        ids = np.random.default_rng(seed).integers(6, size=(96, 3), dtype="int32") + 6 * team
        return {"token_ids": ids, "padding_mask": np.ones_like(ids)}, np.sum(ids % 2, axis=1) // 2

    teams = [example.Team(f"team {i}", *(rows(i, seed) for seed in range(3))) for i in range(2)]
    learn = example.learn
    monkeypatch.setattr(example, "encoder", encoder)
    monkeypatch.setattr(example, "read", lambda *_: teams)
    monkeypatch.setattr(example, "learn", lambda team, *_: learn(team, rate=0.05))
    monkeypatch.setattr(merging, "FLAGS", SimpleNamespace(output=tmp_path, fresh=0, validate=0))
    report = merging.compare(teams, seed=0)
    rivals = ["mean of weights", "task arithmetic", "TIES", "RegMean"]
    assert list(report) == ["kept apart", "kc.merge", *rivals]
    assert min(report["kept apart"], report["kc.merge"]) > 95
    assert min(report[name] for name in rivals) > 70
    assert "TIES: keeps" in capsys.readouterr().out

    monkeypatch.setattr("sys.argv", ["", f"--data={tmp_path}"])
    example.main()
    merged = re.findall(r"([\d.]+)% in the merged one", capsys.readouterr().out)
    assert len(merged) == 2 and min(map(float, merged)) > 90
