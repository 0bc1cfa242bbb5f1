"""The nets and data on which speed is measured."""

from collections.abc import Callable
from dataclasses import dataclass

import keras
import numpy as np
from keras import layers

from benchmarks import corpora
from benchmarks.runner import FLAGS
from keras_conceptor.scenarios import Dataset


@dataclass(frozen=True)
class Net:
    """A classifier, with all but its last layer in `stack`. An update adds `added` classes."""

    data: Callable[[], Dataset]
    stack: Callable[[], list[keras.Layer]]
    added: int
    epochs: int
    batch_size: int = 64

    def build(self, x: np.ndarray, classes: int) -> keras.Model:
        inputs = keras.Input(x.shape[1:], dtype=x.dtype.name)
        return ready(keras.Sequential([inputs, *self.stack(), layers.Dense(classes)]))


def ready(model: keras.Model) -> keras.Model:
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def widened(model: keras.Model, added: int) -> keras.Model:
    """What a user of stock Keras does in the place of `add_classes`."""
    *stack, last = model.layers
    wide = keras.Sequential([*stack, layers.Dense(last.units + added, name="wider")])
    wide.build(model.input_shape)
    kernel, bias = last.get_weights()
    wide.layers[-1].set_weights([np.pad(kernel, ((0, 0), (0, added))), np.pad(bias, (0, added))])
    return ready(wide)


def pictures() -> Dataset:
    """Digits and clothes in turn, so that the last two classes are 9 and the ankle boot."""
    parts = [corpora.images(FLAGS.data, name, FLAGS.validate) for name in ("mnist", "fashion")]
    return Dataset(
        np.concatenate([each.x_train for each in parts]),
        np.concatenate([2 * each.y_train + index for index, each in enumerate(parts)]),
        np.concatenate([each.x_test for each in parts]),
        np.concatenate([2 * each.y_test + index for index, each in enumerate(parts)]),
    )


def intents() -> Dataset:
    return corpora.intents(FLAGS.data, FLAGS.validate)


def clouds(classes: int, each: int, shape: tuple[int, ...], noise: float) -> Dataset:
    """Made-up data: a Gaussian for each class, with a tenth more for testing."""
    rng, count = np.random.default_rng(0), classes * each
    y = np.arange(count + count // 10) % classes
    x = noise * rng.standard_normal((len(y), *shape), np.float32)
    x += rng.standard_normal((classes, *shape), np.float32)[y]
    return Dataset(x[:count], y[:count], x[count:], y[count:])


def many_clouds() -> Dataset:
    return clouds(1100, 100, (64,), 1.5)


def large_clouds() -> Dataset:
    return clouds(8, 60, (224, 224, 3), 0.5)


def dense() -> list[keras.Layer]:
    return [layers.Flatten(), layers.Dense(400, "relu"), layers.Dense(400, "relu")]


def convolutions() -> list[keras.Layer]:
    stack = [layers.Reshape((28, 28, 1))]
    for filters in (16, 32):
        stack += [layers.Conv2D(filters, 3, activation="relu"), layers.MaxPooling2D()]
    return [*stack, layers.Flatten(), layers.Dense(64, "relu")]


def words() -> list[keras.Layer]:
    stack = [layers.Embedding(2600, 128), layers.Conv1D(256, 3, activation="relu")]
    return [*stack, layers.GlobalMaxPooling1D(), layers.Dropout(0.3)]


def one_layer() -> list[keras.Layer]:
    return [layers.Dense(256, "relu")]


def resnet() -> list[keras.Layer]:
    """A ResNet-18 with random weights, of which the convolutions of the last stage train."""

    def convolved(x: keras.KerasTensor, filters: int, *window: int) -> keras.KerasTensor:
        x = layers.Conv2D(filters, *window, "same", use_bias=False, trainable=filters == 512)(x)
        return layers.BatchNormalization(trainable=False)(x)

    def block(x: keras.KerasTensor, filters: int, stride: int) -> keras.KerasTensor:
        inner = convolved(layers.ReLU()(convolved(x, filters, 3, stride)), filters, 3, 1)
        return layers.ReLU()(inner + (x if stride == 1 else convolved(x, filters, 1, stride)))

    images = keras.Input((224, 224, 3))
    x = layers.MaxPooling2D(3, 2, "same")(layers.ReLU()(convolved(images, 64, 7, 2)))
    for filters, stride in ((64, 1), (128, 2), (256, 2)):
        x = block(block(x, filters, stride), filters, 1)
    features = keras.Input(x.shape[1:])
    stage = keras.Model(features, block(block(features, 512, 2), 512, 1))
    return [keras.Model(images, x), stage, layers.GlobalAveragePooling2D()]


NETS = {
    "dense": Net(pictures, dense, 2, 6),
    "convolutional": Net(pictures, convolutions, 2, 3),
    "text": Net(intents, words, 8, 15),
    "many_classes": Net(many_clouds, one_layer, 100, 6),
    "resnet": Net(large_clouds, resnet, 3, 1, 32),
}
