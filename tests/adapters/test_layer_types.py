"""Every kind of layer: its adapter is exact, and it learns a task without losing the last."""

import keras
import layer_kinds
import numpy as np
import pytest
import two_tasks
from helpers import answers, fit, learn, logits_loss, python, toy
from keras import layers, ops
from layer_kinds import FAMILIES, Kind
from numpy.testing import assert_allclose, assert_array_equal
from two_tasks import adam, assert_learns_and_keeps, predict

import keras_conceptor as kc
from keras_conceptor import adapters as maps
from keras_conceptor.adapters import convolution
from keras_conceptor.methods import low_rank
from keras_conceptor.observation.batches import Batch
from keras_conceptor.observation.observer import Observer
from keras_conceptor.protection import structure
from keras_conceptor.protection.protection import Protection
from keras_conceptor.state.diagonal_site import DiagonalSite
from keras_conceptor.state.output_loss import OutputLoss

MARKS = {
    "matrices": [pytest.mark.jax_only],
    "convolutions": [pytest.mark.tensorflow_only],
    "recurrent": [pytest.mark.jax_only],
    "tables_and_scales": [pytest.mark.tensorflow_only],
    "lora": [pytest.mark.tensorflow_only],
}
KINDS = [
    pytest.param(family, name, marks=MARKS[family], id=name)
    for family, kinds in FAMILIES.items()
    for name in kinds
]


def observe(model, x, sites):
    """One batch, with these sites tapped and all other layers as Keras runs them."""
    protection = Protection.of(model)
    protection.caches.functions.clear()
    observer = Observer(protection, [OutputLoss("other")], np.zeros((5, 2)))
    observer.sites = sites
    return observer.see(Batch(x), 5, seed=0)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param("matrices", marks=[pytest.mark.tensorflow_only, pytest.mark.short]),
        pytest.param("convolutions", marks=pytest.mark.jax_only),
        pytest.param("recurrent", marks=[pytest.mark.tensorflow_only, pytest.mark.short]),
        pytest.param("tables_and_scales", marks=pytest.mark.jax_only),
        pytest.param("lora", marks=pytest.mark.jax_only),
    ],
)
def test_adapters_are_exact(family, monkeypatch):
    monkeypatch.setattr(convolution, "POSITIONS_PER_EXAMPLE", 1000)
    kinds, rng = FAMILIES[family], np.random.default_rng(0)
    trunk = layer_kinds.side_by_side(kinds)
    joined = ops.concatenate([layers.Flatten()(each) for each in trunk.outputs], axis=1)
    model = kc.protect(keras.Model(trunk.input, layers.Dense(2)(joined)), in_place=True)
    layer_kinds.randomize(model)
    x = {name: each[:5] for name, each in layer_kinds.inputs_of(kinds)[1].items()}
    x = {k: v if kinds[k].words else rng.normal(size=v.shape).astype("f4") for k, v in x.items()}
    sites = structure.matrices_of(model)
    tapped, plain = observe(model, x, sites), observe(model, x, sites[-1:])
    # The last layer reads the outputs of all others.
    assert_allclose(tapped.uses[-1][0][0], plain.uses[-1][0][0], atol=1e-5)

    def respond(site, rows):
        return ops.convert_to_numpy(site.block.activate(ops.convert_to_tensor(rows, "float32")))

    sums = {}
    for site, uses in zip(sites[:-1], tapped.uses, strict=False):
        linear, matrix = site.linear, site.join(site.live_values())
        for use in uses:
            rows = linear.rows(*use, rng)
            is_table = isinstance(linear.layer, layers.Embedding)
            inputs = np.eye(linear.input_dim)[rows.inputs[..., 0]] if is_table else rows.inputs
            inputs = inputs.reshape(*linear.groups, -1, linear.input_dim)
            if linear.bias is not None:
                inputs = np.concatenate([inputs, np.ones_like(inputs[..., :1])], axis=-1)
            z = inputs @ matrix
            assert_allclose(respond(site, z), rows.outputs.reshape(z.shape), atol=1e-5)
            slope = (respond(site, z + 0.005) - respond(site, z - 0.005)) / 0.01
            slope = 1 if site.block.is_linear else slope
            parts = site.split(inputs.mT @ (rows.gradients.reshape(z.shape) * slope))
            for weight, part in zip(site.weights, parts, strict=True):
                sums[id(weight)] = sums.get(id(weight), 0) + part
    hidden = set()
    for name in kinds:
        for weight in model.get_layer(f"{name}_branch").weights:
            if id(weight) in plain.unseen:
                true = plain.unseen[id(weight)]
                found = sums.get(id(weight), 0) + tapped.unseen.get(id(weight), 0)
                assert_allclose(found, true, atol=1e-6 + 2e-3 * abs(true).max(), err_msg=name)
                hidden |= {name} if id(weight) in tapped.unseen else set()
            else:
                assert "lora" in weight.name or not weight.trainable, weight.path
    diagonal = {"own_cell", "tied", "reversible", "layer_norm", "own_weights", "position_table"}
    assert hidden == diagonal & set(kinds)


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """By family that a selected test needs, the errors at the start and after each training."""
    folder, found = tmp_path_factory.mktemp("layers"), {}
    items = [item for item in request.session.items if "outcomes" in item.fixturenames]
    items = [item for item in items if item.module is request.module]
    for family in dict.fromkeys(item.callspec.params["family"] for item in items):
        keras.utils.set_random_seed(0)
        kinds = FAMILIES[family]
        stock = layer_kinds.side_by_side(kinds)
        tasks, model = layer_kinds.tasks_for(stock, kinds), kc.protect(stock)
        model.compile(adam(), dict.fromkeys(kinds, "mse"))
        start = tasks.errors(stock)
        model.consolidate(tasks.old_x, verbose=0)
        for each in (stock, model):
            layer_kinds.enable_lora(each, kinds, "after")
        stock.compile(adam(), dict.fromkeys(kinds, "mse"))
        tasks.leave_with(model, folder / family)
        found[family] = {"start": start, "stock": tasks.learn(stock)}
        if family == "lora":  # A file merges adapters, so only here is the loaded model another.
            found[family]["here"] = tasks.learn(model)
    python(two_tasks.__file__, "layer_kinds", folder)
    for family, (loaded, there) in two_tasks.results_of(folder).items():
        found[family] |= {"loaded": loaded, "there": there}
    return found


@pytest.mark.parametrize(("family", "name"), KINDS)
@pytest.mark.slow
def test_a_layer_learns_and_keeps_in_a_new_process(family, name, outcomes):
    errors = {key: [each[name] for each in pair] for key, pair in outcomes[family].items()}
    assert_allclose(errors["loaded"], errors["start"], rtol=1e-4, atol=1e-9)
    for where in errors.keys() & {"here", "there"}:
        assert_learns_and_keeps(errors[where], errors["start"], errors["stock"])


@pytest.mark.tensorflow_only
@pytest.mark.short
def test_the_low_rank_penalty_is_the_full_one():
    model = kc.protect(
        layer_kinds.branch("only", Kind((3, 6), layer_kinds.attention)), in_place=True
    )
    model.consolidate(two_tasks.inputs_of((3, 6))[1], verbose=0)
    sites, rng = structure.matrices_of(model), np.random.default_rng(0)
    for site in sites:
        site.layer.enable_lora(2, lora_alpha=3)
    model.begin_task()
    # The kernels too, as when a file has merged an adapter into them.
    for weight in structure.variables_of(model):
        weight.assign(np.array(weight) + 0.1 * rng.normal(size=weight.shape))
    model.begin_task(1)
    for site in sites:
        assert low_rank.applies(site)
        change = site.join(site.live_values()) - site.frozen_matrix()
        factor, rest = (np.array(site.cache[key]) for key in ("curvature", "curvature_rest"))
        outputs = factor @ factor.T + np.diag(rest[0])
        inputs = site.quadratic(site.moments).inputs.dense()
        full = np.trace(change.T @ inputs @ change @ outputs)
        assert_allclose(ops.convert_to_numpy(low_rank.cost(site)), full, rtol=1e-4)


@pytest.mark.jax_only
def test_lora_resumes_from_the_middle_of_a_task(tmp_path):
    kinds = {"lora": Kind((3, 6), layer_kinds.attention, lora="after")}
    stock = layer_kinds.side_by_side(kinds)
    tasks, model = layer_kinds.tasks_for(stock, kinds), kc.protect(stock)
    model.compile(adam(), "mse")
    model.consolidate(tasks.old_x, verbose=0)
    layer_kinds.enable_lora(model, kinds, "after")
    fit(model, tasks.new_x, tasks.new_y)
    halfway = tasks.errors(model)[1]["lora"]
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert [w.shape for w in loaded.trainable_weights] == [w.shape for w in model.trainable_weights]
    old, new = tasks.learn(loaded)
    assert new["lora"] < 0.25 * halfway and old["lora"] < 0.05 * halfway
    kc.rollback(loaded)
    assert tasks.errors(loaded)[0]["lora"] < 1e-10


@pytest.mark.tensorflow_only
def test_a_table_of_as_many_positions_as_a_batch_has_rows():
    model = kc.protect(
        layer_kinds.branch("only", Kind((8, 2), layer_kinds.of(layer_kinds.Positions, 1)))
    )
    model.consolidate(np.ones((5, 8, 2)) + np.arange(5)[:, None, None], batch_size=8, verbose=0)
    (site,) = structure.sites_of(model)
    assert not isinstance(site, DiagonalSite) and site.energy("probes").all()


def errors_with(kind, method, **options):
    kinds = {"only": kind}
    stock = layer_kinds.side_by_side(kinds)
    tasks, model = layer_kinds.tasks_for(stock, kinds), kc.protect(stock, method, **options)
    for each in (stock, model):
        each.compile(adam(), "mse")
    start = tasks.errors(stock)
    model.consolidate(tasks.old_x, verbose=0)
    found = (tasks.learn(model), start, tasks.learn(stock))
    return model, [[each["only"] for each in pair] for pair in found]


@pytest.mark.parametrize(
    ("family", "name"),
    [
        pytest.param("convolutions", "grouped", marks=pytest.mark.jax_only),
        pytest.param("tables_and_scales", "embedding", marks=pytest.mark.tensorflow_only),
    ],
)
def test_the_papers_methods_on_other_layers(family, name):
    kind = FAMILIES[family][name]
    assert_learns_and_keeps(*errors_with(kind, kc.ConceptorAidedBackprop(), aperture=100)[1])
    kept, _, unprotected = errors_with(kind, kc.ConceptorRegularizer(1.0))[1]
    assert kept[0] < 0.5 * unprotected[0]


@pytest.mark.jax_only
def test_a_low_rank_memory_keeps_to_its_budget_and_protects():
    budget = 37 * 12 * 4 / 2**20
    model, errors = errors_with(FAMILIES["convolutions"]["conv2d"], None, budget_mb=budget)
    (row,) = kc.summary(model)
    assert "low-rank" in row.detail and row.size_mb < 2.1 * budget
    assert_learns_and_keeps(*errors)


def test_channels_first_rows():
    last, first = (layers.Conv1D(4, 2, data_format=f"channels_{end}") for end in ("last", "first"))
    x, y = np.random.default_rng(0).random((2, 3, 5, 4))
    last.build(x.shape)
    first.build(x.mT.shape)
    rows = [
        maps.maps_of(layer)[0].rows(a, b, b, np.random.default_rng(0))
        for layer, a, b in ((last, x, y[:, :4]), (first, x.mT, y[:, :4].mT))
    ]
    assert_array_equal(rows[0].inputs, rows[1].inputs)
    assert_array_equal(rows[0].outputs, rows[1].outputs)


def test_batch_normalization_stops_moving_and_looking_at_the_batch():
    stack = [keras.Input((6,)), layers.Dense(4), layers.BatchNormalization(name="norm")]
    model = kc.protect(keras.Sequential(stack), trained=False)
    model.compile("adam", "mse")
    x, y, norm = toy()[0], np.ones((64, 4)), model.get_layer("norm")
    fit(model, x, y)
    assert np.array(norm.moving_mean).any()
    model.consolidate(x, verbose=0)
    before = norm.get_weights()
    fit(model, 3 * x + 5, y)
    for old, new in zip(before, norm.get_weights(), strict=True):
        assert_array_equal(old, new)
    found = keras.ops.convert_to_numpy(model(x[:2], training=True))
    assert_allclose(found, predict(model, x)[:2], atol=1e-5)


def transformer(dropout=0.0):
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Dropout(dropout)(layers.Embedding(41, 16, mask_zero=True)(tokens))
    mask = keras.ops.not_equal(tokens, 0)
    x = layers.LayerNormalization()(layers.Add()([x, layers.MultiHeadAttention(2, 8)(x, x)]))
    x = layers.LayerNormalization()(
        layers.Add()([x, layers.Dense(16)(layers.Dense(32, "gelu")(x))])
    )
    return keras.Model(tokens, layers.GlobalAveragePooling1D()(x, mask=mask))


@pytest.mark.tensorflow_only
def test_padding_and_dropout_do_not_distort_statistics():
    tokens = np.random.default_rng(0).integers(1, 10, (16, 4))
    stored = []
    for dropout, padding in ((0.0, 0), (0.5, 3)):
        keras.utils.set_random_seed(0)
        original = transformer(dropout)
        layer_kinds.randomize(original)
        model = kc.protect(original)
        model.consolidate(np.pad(tokens, [(0, 0), (0, padding)]), verbose=0)
        sites = structure.matrices_of(model)
        stored.append([site.energy(key) for site in sites for key in ("inputs", "outputs")])
    assert len(stored[0]) == 14
    for plain, padded in zip(*stored, strict=True):
        assert_allclose(plain, padded, atol=1e-4)


@pytest.mark.jax_only
@pytest.mark.slow
def test_a_transformer_classifier_keeps_its_first_task():
    rng = np.random.default_rng(0)

    def reviews(words):
        """Each word is good or bad, in each task anew, and the majority gives the label."""
        tone = np.zeros(41)
        tone[words] = rng.permutation(np.resize([-1, 1], len(words)))
        tokens = rng.choice(words, (1536, 7))
        labels = (tone[tokens].sum(axis=1) > 0).astype(int)
        return (tokens[:1024], labels[:1024]), (tokens[1024:], labels[1024:])

    (old, old_test), (new, new_test) = reviews(np.arange(1, 27)), reviews(np.arange(15, 41))
    scores = {}
    for name, method in (("default", None), ("none", kc.TwoSidedRegularizer(0))):
        keras.utils.set_random_seed(0)
        trunk = kc.protect(transformer(), method, trained=False)
        model = kc.ConceptorSequential([trunk.input, trunk, kc.TaskHeads(2)])
        model.compile(keras.optimizers.Adam(0.003), logits_loss())
        learn(model, *old, epochs=4)
        fit(model, *new, epochs=4)
        scores[name] = [
            kc.scenarios.accuracy(answers(model, x, task), y)
            for task, (x, y) in enumerate((old_test, new_test))
        ]
    assert scores["default"][0] > 99 and scores["default"][1] > 90 and scores["none"][0] < 90, (
        scores
    )
