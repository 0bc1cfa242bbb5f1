"""Figure 1 of the paper: weight decay nulls the directions that the data does not use.

For a linear map that is exact, `W_L2 = W C`. For a layer in a deep network it is an observation.
"""

import functools
import os
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # TensorFlow reads it when imported.

import keras
import numpy as np
from harness import experiment
from harness.experiment import FLAGS, flags

import keras_conceptor as kc

flags.DEFINE_integer("epochs", 8, "Epochs.", lower_bound=1)
flags.DEFINE_integer("width", 800, "Neurons in each hidden layer.", lower_bound=1)
BATCH_SIZE, RATE, L2, APERTURE = 128, 2e-3, 5e-4, 4.0


def ridge_identity_error(data: kc.scenarios.Dataset) -> float:
    """How far ridge regression from pixels to labels is from least squares times the conceptor."""
    x, y = data.x_train.astype(np.float64), np.eye(data.num_classes)[data.y_train]
    least_squares = np.linalg.lstsq(x, y)[0]
    ridge = np.linalg.solve(x.T @ x + len(x) / APERTURE**2 * np.eye(x.shape[1]), x.T @ y)
    conceptor = kc.Conceptor.from_data(x, APERTURE)
    return float(np.linalg.norm(conceptor(least_squares.T) - ridge.T) / np.linalg.norm(ridge))


def main(_: list[str]) -> None:
    trials = experiment.Experiment("weight_decay")
    data = trials.data.flat()

    def learn(l2: float, seed: int, folder: Path) -> dict[str, Any]:
        decay = keras.regularizers.L2(l2)
        first, second = (
            keras.layers.Dense(FLAGS.width, "relu", kernel_regularizer=decay) for _ in "12"
        )
        head = keras.layers.Dense(data.num_classes, kernel_regularizer=decay)
        model = keras.Sequential([keras.Input(data.x_train.shape[1:]), first, second, head])
        model.compile(
            experiment.cosine_adam(RATE, FLAGS.epochs, len(data.x_train), BATCH_SIZE),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        )
        experiment.fit(
            model,
            data.x_train,
            data.y_train,
            batch_size=BATCH_SIZE,
            epochs=FLAGS.epochs,
            verbose=trials.verbose,
        )

        correlation = kc.Correlation()
        for start in range(0, len(data.x_train), 5000):
            correlation.update(first(data.x_train[start : start + 5000]))
        components = np.linalg.eigh(correlation.matrix)[1][:, ::-1]
        weights = np.array(second.kernel).T
        unused = (~correlation.conceptor(APERTURE))(weights)
        return {
            "accuracy": kc.scenarios.accuracy(experiment.predict(model, data.x_test), data.y_test),
            "column_norms": np.linalg.norm(weights @ components, axis=0).round(5).tolist(),
            "share_outside_conceptor": float(np.linalg.norm(unused) / np.linalg.norm(weights)),
        }

    trials.compare(
        {"weight_decay": functools.partial(learn, L2), "no_decay": functools.partial(learn, 0.0)},
        epochs=FLAGS.epochs,
        width=FLAGS.width,
    )
    trials.finish()

    with trials.figure("weight_decay.png") as axes:
        for name, entry in trials.report.items():
            axes.plot(entry["runs"][0]["column_norms"], label=name)
            share = np.mean([run["share_outside_conceptor"] for run in entry["runs"]])
            print(f"{name}: |W - W C| / |W| = {share:.3f} between the hidden layers")
        axes.set(
            xlabel="principal component of the first hidden layer", ylabel="norm of column of W U"
        )
        axes.legend()
    print(f"Linear map: |W_L2 - W C| / |W_L2| = {ridge_identity_error(data):.1e}")


if __name__ == "__main__":
    experiment.start(main)
