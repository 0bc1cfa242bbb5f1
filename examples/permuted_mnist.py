"""Permuted MNIST: each task shuffles the pixels in its own way. The paper has two tasks."""

import argparse
import sys

import keras
import numpy as np

import keras_conceptor as kc

METHODS = {
    "conceptor": kc.ConceptorRegularizer,
    "cab": kc.ConceptorAidedBackprop,
    "two_sided": kc.TwoSidedRegularizer,
}


def learn(
    data: kc.scenarios.Dataset,
    method: str,
    seed: int = 0,
    count: int = 2,
    width: int = 400,
    epochs: int = 4,
) -> tuple[keras.Model, float]:
    """Returns the model, and its mean accuracy on all tasks at the end."""
    # The paper's probes are standard normal, so its regularizer does best on inputs of that scale.
    data = data.standardized() if method == "conceptor" else data
    tasks = kc.scenarios.permuted(data, count, seed)

    model = kc.ConceptorSequential([keras.Input(data.x_train.shape[1:])])
    for _ in range(2):
        model.add(keras.layers.Dense(width, "relu", kernel_regularizer=METHODS[method]()))
        model.add(kc.ConceptorMemory(aperture=4.0))
    model.add(kc.TaskHeads(data.num_classes, rate_factor=1))
    steps = epochs * int(np.ceil(len(data.x_train) / 128))
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(2e-3, steps)),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )

    for task in tasks:
        x, y = task.train
        model.fit(x, y, batch_size=128, epochs=epochs, verbose=0)
        model.consolidate(x, verbose=0)

    accuracies = []
    for index, task in enumerate(tasks):
        model.select_task(index)
        accuracies.append(model.evaluate(*task.test, batch_size=1000, verbose=0)[1])
    return model, 100 * float(np.mean(accuracies))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="tfds:mnist", help="A folder, an .npz, or `sample`.")
    parser.add_argument("--method", choices=METHODS, default="conceptor")
    parser.add_argument("--tasks", type=int, default=2)
    parser.add_argument("--width", type=int, default=400)
    parser.add_argument("--epochs", type=int, default=4, help="For each task.")
    options = parser.parse_args()
    try:
        data = kc.scenarios.load(options.data).flat()
    except (OSError, ValueError, kc.scenarios.DownloadError) as error:
        sys.exit(f"{error}\nGive a local copy with --data, or `sample` for the bundled digits.")
    keras.utils.set_random_seed(0)
    model, accuracy = learn(data, options.method, 0, options.tasks, options.width, options.epochs)
    print(kc.capacity(model))
    print(f"Accuracy: {accuracy:.2f}%")


if __name__ == "__main__":
    main()
