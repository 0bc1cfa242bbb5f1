"""Split CIFAR-100: ten tasks of ten classes, each with its own head on one convolutional net."""

import argparse
import sys

import keras
import numpy as np
from keras import layers

import keras_conceptor as kc


def stock_trunk(shape: tuple[int, ...]) -> keras.Model:
    trunk = keras.Sequential([keras.Input(shape)])
    for filters in (32, 64, 96):
        trunk.add(layers.Conv2D(filters, 3, padding="same"))
        trunk.add(layers.BatchNormalization(momentum=0.9))
        trunk.add(layers.ReLU())
        trunk.add(layers.MaxPooling2D())
    trunk.add(layers.Flatten())
    trunk.add(layers.Dropout(0.2))
    trunk.add(layers.Dense(256, "relu"))
    trunk.add(layers.Dropout(0.3))
    return trunk


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="tfds:cifar100", help="A folder, an .npz, or `sample`.")
    parser.add_argument("--tasks", type=int, default=10)
    parser.add_argument("--epochs", type=int, default=6, help="For each task.")
    options = parser.parse_args()
    try:
        data = kc.scenarios.load(options.data).with_channels()
    except (OSError, ValueError, kc.scenarios.DownloadError) as error:
        sys.exit(f"{error}\nGive a local copy with --data, or `sample` for the bundled digits.")
    keras.utils.set_random_seed(0)
    tasks, shape = kc.scenarios.split_by_class(data, options.tasks), data.x_train.shape[1:]

    trunk = kc.protect(stock_trunk(shape), trained=False)
    heads = kc.TaskHeads(len(data.classes) // len(tasks))
    model = kc.ConceptorSequential([keras.Input(shape), trunk, heads])
    steps = options.epochs * int(np.ceil(len(data.x_train) / len(tasks) / 64))
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(1e-3, steps)),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    print(kc.summary(model))

    for task in tasks:
        print(f"Learning {task.name}", flush=True)
        model.fit(*task.train, batch_size=64, epochs=options.epochs, verbose=0)
        model.consolidate(*task.train, verbose=0)

    accuracies = []
    for index, task in enumerate(tasks):
        model.select_task(index)
        accuracies.append(100 * model.evaluate(*task.test, verbose=0)[1])
    print(f"Accuracy: {np.mean(accuracies):.2f}% (each task: {np.round(accuracies, 1)})")


if __name__ == "__main__":
    main()
