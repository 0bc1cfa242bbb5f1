"""Figure 1 of the paper: weight decay nulls the directions that the data does not use.

For a linear map that is exact, `W_L2 = W C`. For a layer in a deep network it is an observation.
"""

import argparse
import sys
from pathlib import Path

import keras
import numpy as np
from matplotlib.figure import Figure

import keras_conceptor as kc

APERTURE = 4.0


def column_norms(data: kc.scenarios.Dataset, l2: float, width: int, epochs: int) -> np.ndarray:
    """Trains a net, and gives its second layer's weight on each component of its inputs."""
    decay = keras.regularizers.L2(l2)
    first, second = (keras.layers.Dense(width, "relu", kernel_regularizer=decay) for _ in range(2))
    head = keras.layers.Dense(data.num_classes, kernel_regularizer=decay)
    model = keras.Sequential([keras.Input(data.x_train.shape[1:]), first, second, head])
    steps = epochs * int(np.ceil(len(data.x_train) / 128))
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(2e-3, steps)),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    model.fit(data.x_train, data.y_train, batch_size=128, epochs=epochs, verbose=0)

    correlation = kc.Correlation()
    for start in range(0, len(data.x_train), 5000):
        correlation.update(first(data.x_train[start : start + 5000]))
    components = np.linalg.eigh(correlation.matrix)[1][:, ::-1]
    return np.linalg.norm(np.array(second.kernel).T @ components, axis=0)


def ridge_identity_error(data: kc.scenarios.Dataset) -> float:
    """How far ridge regression from pixels to labels is from least squares times the conceptor."""
    x, y = data.x_train.astype(np.float64), np.eye(data.num_classes)[data.y_train]
    least_squares = np.linalg.lstsq(x, y)[0]
    ridge = np.linalg.solve(x.T @ x + len(x) / APERTURE**2 * np.eye(x.shape[1]), x.T @ y)
    conceptor = kc.Conceptor.from_data(x, APERTURE)
    return float(np.linalg.norm(conceptor(least_squares.T) - ridge.T) / np.linalg.norm(ridge))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="tfds:mnist", help="A folder, an .npz, or `sample`.")
    parser.add_argument("--width", type=int, default=800)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--output", type=Path, default=Path("saved_models"))
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    try:
        data = kc.scenarios.load(options.data).flat()
    except (OSError, ValueError, kc.scenarios.DownloadError) as error:
        sys.exit(f"{error}\nGive a local copy with --data, or `sample` for the bundled digits.")
    keras.utils.set_random_seed(0)

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for name, l2 in (("Weight decay", 5e-4), ("No decay", 0.0)):
        norms = column_norms(data, l2, options.width, options.epochs)
        axes.plot(norms, label=name)
        print(f"{name}: {norms[-len(norms) // 8 :].mean():.4f} on the weakest eighth", flush=True)
    axes.set(xlabel="principal component of the first hidden layer", ylabel="norm of column of W U")
    axes.legend()
    figure.savefig(options.output / "weight_decay.png")
    print(f"Linear map: |W_L2 - W C| / |W_L2| = {ridge_identity_error(data):.1e}")


if __name__ == "__main__":
    main()
