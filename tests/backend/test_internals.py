"""The private parts of Keras that `internals.py` leans on. A failure here names what has moved."""

import keras
import numpy as np
import pytest
from keras import layers

from keras_conceptor.backend import internals, optimizer_internals, training_internals

pytestmark = pytest.mark.short


def test_graphs():
    inputs, dense, drop = keras.Input((2,)), layers.Dense(3), layers.Dropout(0.5)
    hidden = dense(inputs)
    model = keras.Model({inputs.name: inputs}, [drop(hidden)])
    assert internals.producer(hidden) == (dense, [inputs])
    assert [node.operation for node in internals.nodes(model)][1:] == [dense, drop]
    assert list(internals.input_structure(model)) == [inputs.name]
    assert isinstance(internals.output_structure(model), list)
    assert [weight.name for weight in internals.own_weights(dense)] == ["kernel", "bias"]
    assert internals.seed_states(model)[0] is drop.seed_generator.state


def test_masks_and_seeds():
    mask = internals.mask_of(layers.Embedding(3, 2, mask_zero=True)(np.array([[1, 0]])))
    assert keras.ops.convert_to_numpy(mask).tolist() == [[True, False]]
    draws = [
        float(keras.random.normal((), seed=internals.FixedSeed(np.array(pair))))
        for pair in ([1, 2], [1, 2], [1, 3])
    ]
    assert draws[0] == draws[1] != draws[2]


def test_weights_and_layers_can_be_replaced():
    dense = layers.Dense(3)
    dense.build((None, 2))
    path, new = dense.bias.path, keras.Variable(np.zeros(5, "float32"))
    internals.replace_weight(dense, dense.bias, new)
    assert dense.bias is new is dense.trainable_weights[1] and new.path == path

    parent = layers.TimeDistributed(dense)
    with internals.replacing_sublayer(parent, dense):
        parent.layer = other = layers.Dense(1)
    assert internals.sublayers(parent) == [other] and internals.named_sublayers(parent) == {
        "layer": other
    }


def test_what_a_layer_holds():
    dense = layers.Dense(3, "softmax")
    assert internals.logits_of(dense(np.zeros((1, 2)))).shape == (1, 3)
    kernel = dense.kernel
    dense.enable_lora(1)
    assert internals.stored_weight(dense, "kernel") is kernel is internals.parameters(dense)[0]
    assert internals.lambda_shape(layers.Lambda(abs, output_shape=(2,))) == (2,)
    assert {"_remat_mode", "_build_shapes_dict"} <= set(vars(dense))


def test_optimizers_and_compile():
    model = keras.Sequential([keras.Input((2,)), layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.5), "mse")
    optimizer, kernel = model.optimizer, model.layers[0].kernel
    optimizer.build(model.trainable_variables)
    assert training_internals.compile_arguments(model)["loss"] == "mse"
    assert optimizer_internals.optimizer_variables(optimizer)[0] is kernel
    assert float(optimizer_internals.learning_rate_source(optimizer).numpy()) == 0.5
    assert optimizer_internals.count_of(optimizer) is optimizer.variables[0]
    assert hasattr(optimizer, optimizer_internals.DECAY_METHOD) and hasattr(
        optimizer, optimizer_internals.UPDATE_METHOD
    )
    with optimizer_internals.unbuilt(optimizer):
        optimizer.build([kernel])
    assert [each.shape for each in optimizer.variables] == [(), (), (2, 1), (2, 1)]
    assert hasattr(model, "_initial_epoch") and hasattr(model, "_compile_metrics")
    syncs = hasattr(model, "state_sync") or hasattr(model, "jax_state_sync")
    assert syncs or keras.backend.backend() != "jax"


def test_a_model_and_then_its_layers_are_shown_the_same_store(tmp_path):
    class Noting:
        def save_own_variables(self, store):
            seen.append((self, store))

        load_own_variables = save_own_variables

    class Layer(Noting, layers.Identity): ...

    class Model(Noting, keras.Sequential): ...

    seen, model = [], Model([keras.Input((2,)), layer := Layer(), layers.Dense(1)])
    model.save_weights(tmp_path / "model.weights.h5")
    model.load_weights(tmp_path / "model.weights.h5")
    owners, stores = zip(*seen, strict=True)
    assert owners == (model, layer) * 2 and stores[0] is stores[1] and stores[2] is stores[3]
