"""Writes the golden files of the current format version. Never rewrite those of a released one."""

from pathlib import Path

import keras
import numpy as np
from keras import layers

import keras_conceptor as kc
from keras_conceptor.state.records import FORMAT_VERSION

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@keras.saving.register_keras_serializable("golden")
class Reader(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.gru, self.norm, self.out = layers.GRU(3), layers.BatchNormalization(), layers.Dense(2)

    def build(self, shape):
        self.call(keras.ops.zeros((1, *shape[1:])))

    def call(self, x):
        return self.out(self.norm(self.gru(x)))


def heads():
    model = kc.ConceptorSequential([keras.Input((4, 3)), layers.Flatten()])
    for method in (kc.TwoSidedRegularizer, kc.ConceptorRegularizer, kc.ConceptorAidedBackprop):
        model.add(layers.Dense(4, "tanh", kernel_regularizer=method()))
        model.add(kc.ConceptorMemory(budget_mb=0.0003))  # The first layer's inputs are a sketch.
    model.add(layers.Dropout(0.1))
    model.add(kc.TaskHeads(2))
    model.compile("adam", LOSS)
    return model


def protected():
    inputs = keras.Input((4, 3))
    hidden = layers.BatchNormalization()(layers.DepthwiseConv1D(2)(inputs))
    model = kc.protect(keras.Model(inputs, layers.Dense(2)(layers.Flatten()(hidden))))
    model.compile("sgd", LOSS)
    return model


def ridge():
    return kc.ConceptorSequential([keras.Input((4, 3)), layers.Flatten(), kc.RidgeHead(2)])


def in_place():
    model = Reader()
    model(np.zeros((1, 4, 3), "float32"))
    kc.protect(model, in_place=True).compile("adam", LOSS)
    return model


def kept():
    stack = [layers.Flatten(), layers.Dense(4), layers.LayerNormalization(), layers.Dense(2)]
    model = kc.protect(keras.Sequential([keras.Input((4, 3)), *stack]))
    model.compile("adam", LOSS)
    return model


def more_classes():
    model = kept()
    model.consolidate(np.ones((1, 4, 3)), verbose=0)
    return kc.add_classes(model, 1)


#: Each makes a model that `load_weights` can fill from the file of its name.
BUILDERS = {x.__name__: x for x in (heads, protected, ridge, in_place, kept, more_classes)}


def write(folder):
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((32, 4, 3)).astype("float32"), rng.integers(2, size=32)
    expected = {"x": x, "y": y}
    for name, build in BUILDERS.items():
        model = kept() if name == "more_classes" else build()
        if name == "heads":
            model.begin_task("first", units=3)
            model.fit(x, y, verbose=0)
        model.consolidate(-x if name == "ridge" else x, y, keep=8 * (name == "kept"), verbose=0)
        if name != "ridge":
            expected[f"{name}_settled"] = model(x)
            model = kc.add_classes(model, 1) if name == "more_classes" else model
            model.fit(-x, y + (name == "more_classes"), verbose=0)
        model.save(folder / f"{name}.keras")
        for task in range(len(model.task_names)):
            model.select_task(task)
            expected[f"{name}_task_{task}"] = model(x)
        if name == "ridge":
            model.consolidate(x[:9], y[:9], verbose=0)
            expected["ridge_next"] = model(x)
        else:
            expected[f"{name}_quota"] = [layer.quota for layer in kc.capacity(model).values()]
            expected[f"{name}_drift"] = list(kc.drift(model).values())
    np.savez(
        folder / "expected.npz", **{k: keras.ops.convert_to_numpy(x) for k, x in expected.items()}
    )


if __name__ == "__main__":
    path = Path(__file__).parent.parent / "golden" / f"v{FORMAT_VERSION}"
    path.mkdir(exist_ok=True)
    write(path)
