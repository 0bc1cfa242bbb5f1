"""The private parts of Keras that `_keras.py` leans on. A failure here names what has moved."""

import keras
import numpy as np
import pytest
from keras import layers

from keras_conceptor import _keras

pytestmark = pytest.mark.short


def test_graphs():
    inputs, dense, drop = keras.Input((2,)), layers.Dense(3), layers.Dropout(0.5)
    hidden = dense(inputs)
    model = keras.Model({inputs.name: inputs}, [drop(hidden)])
    assert _keras.producer(hidden) == (dense, [inputs])
    assert [node.operation for node in _keras.nodes(model)][1:] == [dense, drop]
    assert list(_keras.input_structure(model)) == [inputs.name]
    assert isinstance(_keras.output_structure(model), list)
    assert [weight.name for weight in _keras.own_weights(dense)] == ["kernel", "bias"]
    assert _keras.seed_states(model)[0] is drop.seed_generator.state


def test_masks_and_seeds():
    mask = _keras.mask_of(layers.Embedding(3, 2, mask_zero=True)(np.array([[1, 0]])))
    assert np.array(mask).tolist() == [[True, False]]
    draws = [
        float(keras.random.normal((), seed=_keras.FixedSeed(np.array(pair))))
        for pair in ([1, 2], [1, 2], [1, 3])
    ]
    assert draws[0] == draws[1] != draws[2]


def test_weights_and_layers_can_be_replaced():
    dense = layers.Dense(3)
    dense.build((None, 2))
    path, new = dense.bias.path, keras.Variable(np.zeros(5, "float32"))
    _keras.replace_weight(dense, dense.bias, new)
    assert dense.bias is new is dense.trainable_weights[1] and new.path == path

    parent = layers.TimeDistributed(dense)
    with _keras.replacing_sublayer(parent, dense):
        parent.layer = other = layers.Dense(1)
    assert _keras.sublayers(parent) == [other] and _keras.named_sublayers(parent) == {
        "layer": other
    }


def test_what_a_layer_holds():
    dense = layers.Dense(3, "softmax")
    assert _keras.logits_of(dense(np.zeros((1, 2)))).shape == (1, 3)
    kernel = dense.kernel
    dense.enable_lora(1)
    assert _keras.stored_weight(dense, "kernel") is kernel is _keras.parameters(dense)[0]
    assert _keras.lambda_shape(layers.Lambda(abs, output_shape=(2,))) == (2,)
    assert {"_remat_mode", "_build_shapes_dict"} <= set(vars(dense))


def test_optimizers_and_compile():
    model = keras.Sequential([keras.Input((2,)), layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.5), "mse")
    optimizer, kernel = model.optimizer, model.layers[0].kernel
    optimizer.build(model.trainable_variables)
    assert _keras.compile_arguments(model)["loss"] == "mse"
    assert _keras.optimizer_variables(optimizer)[0] is kernel
    assert float(_keras.learning_rate_source(optimizer).numpy()) == 0.5
    assert _keras.count_of(optimizer) is optimizer.variables[0]
    assert hasattr(optimizer, _keras.DECAY_METHOD) and hasattr(optimizer, _keras.UPDATE_METHOD)
    with _keras.unbuilt(optimizer):
        optimizer.build([kernel])
    assert [each.shape for each in optimizer.variables] == [(), (), (2, 1), (2, 1)]
    assert hasattr(model, "_initial_epoch") and hasattr(model, "_compile_metrics")
    syncs = hasattr(model, "state_sync") or hasattr(model, "jax_state_sync")
    assert syncs or keras.backend.backend() != "jax"


def test_a_layer_can_tell_which_model_is_saving_it(tmp_path):
    class Curious(keras.Layer):
        def save_own_variables(self, store):
            found.append(_keras.model_in_file())

        def load_own_variables(self, store):
            found.append(_keras.model_in_file())

        def call(self, x):
            return x

    found, model = [], keras.Sequential([keras.Input((2,)), Curious(), layers.Dense(1)])
    model.save_weights(tmp_path / "model.weights.h5")
    model.load_weights(tmp_path / "model.weights.h5")
    assert found == [model, model]
