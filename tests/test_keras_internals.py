"""The private parts of Keras that `_keras.py` leans on. A failure here names what has moved."""

import keras
import numpy as np
from keras import layers

from keras_conceptor import _keras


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


def test_weights_can_be_replaced():
    dense = layers.Dense(3)
    dense.build((None, 2))
    with _keras.replacing_weights(dense, [dense.bias]):
        dense.add_weight(shape=(5,))
    assert [weight.shape for weight in dense.weights] == [(2, 3), (5,)]


def test_optimizers_and_compile():
    model = keras.Sequential([keras.Input((2,)), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.5, use_ema=True), "mse")
    model.optimizer.build(model.trainable_variables)
    kernel = model.layers[0].kernel
    assert _keras.compile_arguments(model)["loss"] == "mse"
    assert _keras.optimizer_variables(model.optimizer)[0] is kernel
    assert float(_keras.learning_rate_source(model.optimizer).numpy()) == 0.5
    assert _keras.moving_average(model.optimizer, kernel).shape == kernel.shape
    assert hasattr(model, "_initial_epoch") and hasattr(model, "_compile_metrics")
    assert keras.backend.backend() != "jax" or hasattr(model, "_purge_model_variables")
