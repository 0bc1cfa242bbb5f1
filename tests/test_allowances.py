"""What is added to a layer's statistics because its positions and its neighbours move too."""

import keras
import numpy as np
import pytest
from helpers import answers, toy
from keras import layers
from numpy.testing import assert_allclose

import keras_conceptor as kc
from keras_conceptor.training import allowances, structure

pytestmark = pytest.mark.jax_only


def consolidated(stack, x):
    model = kc.protect(keras.Sequential([keras.Input(x.shape[1:]), *stack]))
    model.compile("sgd", "mse")
    model.consolidate(x, verbose=0)
    return model


@pytest.mark.parametrize("make", [lambda: layers.Dense(1), lambda: layers.Conv1D(1, 1)])
@pytest.mark.parametrize("pooled", [True, False])
def test_a_shift_of_all_positions_costs_what_it_does_to_the_loss(make, pooled):
    x = np.random.default_rng(0).standard_normal((512, 24, 2)).astype("float32")
    model = consolidated([make(), *([layers.GlobalAveragePooling1D()] if pooled else [])], x)
    before = answers(model, x)
    model.layers[0].bias.assign_add(np.array([0.5], "float32"))
    assert_allclose(kc.drift(model).total, np.mean((answers(model, x) - before) ** 2), rtol=0.15)


def test_deep_layers_guard_directions_that_no_input_took():
    x = toy(dim=2)[0] * [1, 0]
    stack = [layers.Dense(2, kernel_initializer="identity") for _ in range(7)]
    sites = structure.sites_of(consolidated(stack, x.astype("float32")))
    unused = [site.energy("probes")[1] / site.energy("probes")[:2].sum() for site in sites]
    assert_allclose(unused, [0, 0, 0, 0.1, 1 / 6, 3 / 14, 0.25], atol=1e-5)
    # Three times the Hessian of the mean squared error of two outputs.
    assert_allclose([site.energy("curvature") for site in sites], 3, rtol=1e-3)


def test_depth_follows_branches_and_nested_models():
    left, right = keras.Input((2,)), keras.Input((2,))
    inner = keras.Sequential([keras.Input((2,)), *(layers.Dense(2, name=n) for n in "bc")])
    branches = [inner(layers.Dense(2, name="a")(left)), layers.Dense(2, name="other")(right)]
    model = kc.protect(
        keras.Model([left, right], layers.Dense(2, name="d")(layers.Add()(branches)))
    )
    depths = allowances._depths(model)
    found = {name: depths[id(site)] for name, site in structure.named_sites(model).items()}
    assert found == {"a": 0, "b": 1, "c": 2, "d": 3, "other": 0}
