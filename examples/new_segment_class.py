"""A segmenter learns a new class from masks in which that class alone is drawn.

`--data` is an `.npz` file with `images` (count, height, width, channels), from 0 to 1 and of even
height and width, and `masks` (count, height, width), of class numbers. Class 0 is the background,
and the last class comes later. Without `--data` the images are made up.
"""

import argparse

import keras
import numpy as np
from keras import layers

import keras_conceptor as kc


def made_up(count: int = 600, size: int = 16) -> dict[str, np.ndarray]:
    """A red, a green and a blue square on noise."""
    rng = np.random.default_rng(0)
    masks = np.zeros((count, size, size), "int32")
    for mask in masks:
        for label in rng.permutation([1, 2, 3]):
            top, left = rng.integers(size - 4, size=2)
            mask[top : top + 5, left : left + 5] = label
    images = 0.6 * np.eye(4)[masks][..., 1:] + 0.4 * rng.random((*masks.shape, 3))
    return {"images": images, "masks": masks}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data")
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()
    keras.utils.set_random_seed(0)

    # The old masks show only the old classes, and the new ones only the new class.
    data = np.load(options.data) if options.data else made_up()
    x, y = data["images"].astype("float32"), data["masks"].astype("int32")
    new_class = int(y.max())
    old, new, test = (np.isin(np.arange(len(x)) % 5, part) for part in ([0, 1], [2, 3], [4]))
    old_y, new_y = np.where(y == new_class, 0, y)[old], np.where(y == new_class, y, 0)[new]

    def report(name: str, model: keras.Model) -> None:
        found = model.predict(x[test], verbose=0).argmax(axis=-1)
        pairs = [(found == label, y[test] == label) for label in range(new_class + 1)]
        print(f"{name}: IoU by class", *(f"{(a & b).sum() / (a | b).sum():.0%}" for a, b in pairs))

    # Train a stock U-Net of one level on the old classes.
    images = keras.Input(x.shape[1:])
    fine = layers.Conv2D(16, 3, padding="same", activation="relu")(images)
    coarse = layers.Conv2D(16, 3, 2, padding="same", activation="relu")(fine)
    both = layers.concatenate([fine, layers.UpSampling2D()(coarse)])
    trained = keras.Model(images, layers.Conv2D(new_class, 1, activation="softmax")(both))
    trained.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    trained.fit(x[old], old_y, epochs=options.epochs, verbose=0)
    report("Before", trained)

    # Protect it. The old images are not needed after this.
    model = kc.protect(trained)
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    model.consolidate(x[old], old_y, verbose=0)

    # The new masks never show an old class, so those count as not annotated.
    model = kc.add_classes(model, 1)
    model.fit(x[new], new_y, epochs=options.epochs, verbose=0)
    report("After", model)


if __name__ == "__main__":
    main()
