"""Gas sensors drift for three years. A classifier follows them, and says what each update cost.

`--data` is the folder of the Gas Sensor Array Drift data (Vergara and others, 2012), from the UCI
Machine Learning Repository: `batch1.dat`, `batch2.dat`, ..., gzipped or not.
"""

import argparse
import gzip
import re
import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers

import keras_conceptor as kc

Examples = tuple[np.ndarray, np.ndarray]


def read(folder: Path) -> tuple[list[Examples], list[Examples]]:
    """Each batch of measurements, with every fifth row held out."""
    tables = []
    for path in sorted(folder.glob("batch*.dat*"), key=lambda x: (len(x.name), x.name)):
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as lines:
            tables.append(np.loadtxt((re.sub(r";\S+|\d+:", "", line) for line in lines), ndmin=2))
    if not tables:
        raise FileNotFoundError(f"There are no batch files in '{folder}'.")
    first, train, test = np.arcsinh(tables[0][:, 1:]), [], []
    for table in tables:
        x = ((np.arcsinh(table[:, 1:]) - first.mean(axis=0)) / first.std(axis=0)).astype("float32")
        y, is_test = table[:, 0].astype(int) - 1, np.arange(len(table)) % 5 == 0
        train.append((x[~is_test], y[~is_test]))
        test.append((x[is_test], y[is_test]))
    return train, test


def build() -> keras.Model:
    stack = [layers.Dense(128, "relu"), layers.Dense(64, "relu"), layers.Dense(6, "softmax")]
    return keras.Sequential([keras.Input((128,)), *stack])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=30, help="For each batch.")
    options = parser.parse_args()
    try:
        train, test = read(options.data)
    except (OSError, ValueError) as error:
        sys.exit(f"{error}\n\n{__doc__}")
    keras.utils.set_random_seed(0)
    fitting = {"batch_size": 64, "epochs": options.epochs, "verbose": 0}

    model = kc.protect(build(), trained=False)
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(*train[0], **fitting)
    model.consolidate(*train[0], verbose=0)

    for number, (x, y) in enumerate(train[1:], 1):
        try:
            review = kc.update(model, x, y, name=f"update {number}", **fitting)
        except kc.UpdateRejected as error:
            review = error.review
        print(
            f"Update {number}: {review.verdict}; about {review.changed:.1%} of old answers changed."
        )

    print(kc.history(model))
    x, y = map(np.concatenate, zip(*test, strict=True))
    print(f"Accuracy: {100 * model.evaluate(x, y, verbose=0)[1]:.1f}% over all batches")


if __name__ == "__main__":
    main()
