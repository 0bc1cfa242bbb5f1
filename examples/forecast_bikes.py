"""A GRU forecasts the next hour's bike rentals, and is updated each quarter without earlier data.

`--data` is `hour.csv` of the Bike Sharing data (Fanaee-T and Gama, 2013; Capital Bikeshare), from
the UCI Machine Learning Repository, or its folder.
"""

import argparse
import datetime
import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers

import keras_conceptor as kc

HOURS, WEATHER = 24, ("workingday", "temp", "hum", "windspeed", "weathersit")
Examples = tuple[np.ndarray, np.ndarray]


def read(path: Path, test_day: int = 0) -> tuple[list[Examples], Examples]:
    """Each quarter's training examples, and every fifth day of all of them to test on.

    With `test_day=1` the days after those are the tests, and neither kind is trained on.
    """
    columns = {
        **dict.fromkeys(("cnt", "hr", *WEATHER), float),
        "dteday": datetime.date.fromisoformat,
    }
    table = kc.scenarios.read_table(path / "hour.csv" if path.is_dir() else path, columns)
    angle = 2 * np.pi * table["hr"] / 24
    features = [table["cnt"] / 100, np.sin(angle), np.cos(angle), *(table[x] for x in WEATHER)]
    rows = np.stack(features, axis=1).astype("float32")
    x, y = rows[np.arange(len(rows) - HOURS)[:, None] + np.arange(HOURS)], rows[HOURS:, :1]
    days = table["dteday"][HOURS:]
    quarter = np.array([4 * day.year + (day.month - 1) // 3 for day in days])
    fifth = np.array([day.day % 5 for day in days])
    is_test = fifth == test_day
    parts = ((fifth > test_day) & (quarter == each) for each in np.unique(quarter))
    return [(x[part], y[part]) for part in parts], (x[is_test], y[is_test])


def build() -> keras.Model:
    stack = [layers.GRU(32), layers.Dense(32, "relu"), layers.Dense(1)]
    return keras.Sequential([keras.Input((HOURS, 3 + len(WEATHER))), *stack])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=15, help="For each quarter.")
    parser.add_argument("--auto", action="store_true", help="Let old quarters fade if that helps.")
    options = parser.parse_args()
    try:
        (first, *later), test = read(options.data)
    except (OSError, ValueError) as error:
        sys.exit(f"{error}\n\n{__doc__}")
    keras.utils.set_random_seed(0)
    fitting = {"batch_size": 64, "epochs": options.epochs, "verbose": 0}

    model = kc.protect(build(), trained=False)
    model.compile(keras.optimizers.Adam(0.003), "mse", metrics=["mae"])
    model.fit(*first, **fitting)
    model.consolidate(*first, verbose=0)  # The quarter's data can go now.

    for number, (x, y) in enumerate(later, 2):
        try:
            review = kc.update(model, x, y, decay="auto" if options.auto else 1, **fitting)
        except kc.UpdateRejected as error:
            review = error.review
        print(f"Quarter {number}: {review.verdict}.", *review.reasons, flush=True)

    print(
        f"Error: {100 * model.evaluate(*test, verbose=0)[1]:.1f} rentals an hour, over all quarters"
    )


if __name__ == "__main__":
    main()
