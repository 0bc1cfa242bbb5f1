"""The models and the data that the files in `golden/v1_more` were written from."""

import keras
import numpy as np
from keras import layers

import keras_conceptor as kc

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((32, 4, 3)).astype("float32"), RNG.integers(2, size=32)
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def protected():
    """Some of its layers were beyond that release, which froze them."""
    inputs = keras.Input((4, 3))
    x = layers.LayerNormalization(name="norm")(layers.Dense(4, "tanh", name="first")(inputs))
    x = layers.GRU(3, name="gru")(layers.MultiHeadAttention(1, 2)(x, x))
    model = kc.protect(keras.Model(inputs, layers.Dense(2, name="out")(x)), trained=False)
    model.compile("adam", LOSS)
    return model


def plain():
    dense = layers.Dense(4, kernel_regularizer=kc.TwoSidedRegularizer(), name="first")
    stack = [dense, layers.BatchNormalization(name="norm"), layers.ReLU(), kc.ConceptorMemory()]
    model = keras.Sequential([keras.Input((4, 3)), layers.Flatten(), *stack, kc.TaskHeads(2)])
    model.compile("adam", LOSS)
    return model


def nested():
    stock = [keras.Input((4, 3)), layers.Flatten(), layers.Dense(4, "relu", name="first")]
    trunk = kc.protect(keras.Sequential(stock), kc.ConceptorRegularizer(), trained=False)
    model = kc.ConceptorSequential([keras.Input((4, 3)), trunk, kc.TaskHeads(2)])
    model.compile("adam", LOSS)
    return model
