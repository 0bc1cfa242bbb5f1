"""Table 1 of the paper: ten yes-or-no tasks on the same images, scored by the largest head.

At full size it takes many minutes. For a quick look, give `--data sample --width 200 --epochs 4`.
"""

import argparse
import sys
from pathlib import Path

import keras
import numpy as np

import keras_conceptor as kc

L2 = 2e-4
#: The regularizer and the aperture of each row of the table.
METHODS = {
    "conceptor": (kc.ConceptorRegularizer(gamma=0.1, l2=L2, num_probes=32), 4.0),
    "cab": (kc.ConceptorAidedBackprop(), 0.15),
    "cab_6": (kc.ConceptorAidedBackprop(), 6.0),
    "cab_1e-7": (kc.ConceptorAidedBackprop(), 1e-7),
    "last_layer": (kc.ConceptorRegularizer(gamma=0, l2=0), 4.0),
}
OPTIMIZERS = {"adam": (keras.optimizers.Adam, 2e-3), "sgd": (keras.optimizers.SGD, 1e-2)}


def learn(
    data: kc.scenarios.Dataset,
    method: str,
    width: int = 800,
    epochs: int = 9,
    loss: str = "crossentropy",
    activation: str = "relu",
    optimizer: str = "adam",
    rate: float | None = None,
) -> tuple[keras.Model, float]:
    """Returns the model and its accuracy. The method "joint" is an ordinary classifier."""
    data, inputs = data.standardized(), keras.Input(data.x_train.shape[1:])
    kind, usual_rate = OPTIMIZERS[optimizer]
    steps = epochs * int(np.ceil(len(data.x_train) / 128))
    falling = kind(keras.optimizers.schedules.CosineDecay(rate or usual_rate, steps))
    options, is_squared = {"batch_size": 128, "epochs": epochs, "verbose": 0}, loss == "squared"

    if method == "joint":
        hidden = [keras.layers.Dense(width, activation) for _ in range(2)]
        model = keras.Sequential([inputs, *hidden, keras.layers.Dense(data.num_classes)])
        model.compile(falling, "mse" if is_squared else keras.losses.CategoricalCrossentropy(True))
        model.fit(data.x_train, keras.utils.to_categorical(data.y_train), **options)
        return model, kc.scenarios.accuracy(model.predict(data.x_test, verbose=0), data.y_test)

    regularizer, aperture = METHODS[method]
    model = kc.ConceptorSequential([inputs])
    for _ in range(2):
        model.add(keras.layers.Dense(width, activation, kernel_regularizer=regularizer))
        model.add(kc.ConceptorMemory(aperture))
    model.add(kc.TaskHeads(1, l2=L2, rate_factor=1))
    model.compile(falling, "mse" if is_squared else keras.losses.BinaryCrossentropy(True))

    for task in kc.scenarios.one_vs_all(data):
        print(f"Learning {task.name}", flush=True)
        x, y = task.train
        model.fit(x, y, **options)
        model.consolidate(x, verbose=0)
        if method == "last_layer":  # Only the first task trains the hidden layers.
            for layer in model.layers[:-1]:
                layer.trainable = False
    return model, kc.scenarios.largest_head_accuracy(model, data.x_test, data.y_test, data.classes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="tfds:mnist", help="A folder, an .npz, or `sample`.")
    parser.add_argument("--method", choices=[*METHODS, "joint"], default="conceptor")
    parser.add_argument("--width", type=int, default=800)
    parser.add_argument("--epochs", type=int, default=9, help="For each task.")
    parser.add_argument("--loss", choices=["crossentropy", "squared"], default="crossentropy")
    parser.add_argument("--activation", default="relu", help="By its name in Keras.")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adam")
    parser.add_argument("--rate", type=float, help="0.002 for adam, and 0.01 for sgd.")
    parser.add_argument("--output", type=Path, default=Path("saved_models"))
    options = parser.parse_args()
    try:
        data = kc.scenarios.load(options.data).flat()
    except (OSError, ValueError, kc.scenarios.DownloadError) as error:
        sys.exit(f"{error}\nGive a local copy with --data, or `sample` for the bundled digits.")
    keras.utils.set_random_seed(0)
    settings = {key: each for key, each in vars(options).items() if key not in ("data", "output")}
    model, accuracy = learn(data, **settings)
    if options.method != "joint":
        print(kc.capacity(model))
        kc.capacity(model).plot(options.output / "one_vs_all_capacity.png")
        model.export(options.output / "one_vs_all_mnist")
    print(f"Accuracy: {accuracy:.2f}%")


if __name__ == "__main__":
    main()
