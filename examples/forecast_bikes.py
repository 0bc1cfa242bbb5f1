"""A GRU forecasts the next hour's bike rentals, and is updated each quarter without earlier data.

`--data` is `hour.csv` of the Bike Sharing data (Fanaee-T and Gama, 2013; Capital Bikeshare), from
the UCI Machine Learning Repository, or its folder.
"""

import datetime
import sys
from pathlib import Path

import keras
import numpy as np
from harness import experiment
from harness.experiment import FLAGS, flags
from keras import layers

import keras_conceptor as kc
from keras_conceptor import _files

flags.DEFINE_integer("epochs", 15, "Epochs per quarter, and in all for retraining.", lower_bound=1)
HOURS, WEATHER = 24, ("workingday", "temp", "hum", "windspeed", "weathersit")
flags.DEFINE_bool("auto", False, "Also run `update` with decay='auto'.")
Examples = tuple[np.ndarray, np.ndarray]


def read(path: Path) -> tuple[list[Examples], Examples]:
    """Each quarter's training examples, and every fifth day of all of them to test on."""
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
    is_test = fifth == FLAGS.validate  # To choose settings, other days are held out as well.
    parts = ((fifth > FLAGS.validate) & (quarter == each) for each in np.unique(quarter))
    return [(x[part], y[part]) for part in parts], (x[is_test], y[is_test])


def build() -> keras.Model:
    stack = [layers.GRU(32), layers.Dense(32, "relu"), layers.Dense(1)]
    return keras.Sequential([keras.Input((HOURS, 3 + len(WEATHER))), *stack])


def fit(model: keras.Model, x: np.ndarray, y: np.ndarray) -> keras.Model:
    model.compile(keras.optimizers.Adam(0.003), "mse")
    model.fit(x, y, batch_size=64, epochs=FLAGS.epochs, verbose=0)
    return model


def protected(quarters: list[Examples]) -> keras.Model:
    model = kc.protect(build(), trained=False)
    for x, y in quarters:
        fit(model, x, y).consolidate(x, verbose=0)  # The quarter's data can go now.
    return model


def fading(quarters: list[Examples]) -> keras.Model:
    model = fit(kc.protect(build(), trained=False), *quarters[0])
    model.consolidate(*quarters[0], verbose=0)
    for x, y in quarters[1:]:
        try:
            kc.update(model, x, y, decay="auto", batch_size=64, epochs=FLAGS.epochs, verbose=0)
        except kc.UpdateRejected as error:
            print(error)
    return model


def finetuned(quarters: list[Examples]) -> keras.Model:
    model = build()
    for x, y in quarters:
        fit(model, x, y)
    return model


def retrained(quarters: list[Examples]) -> keras.Model:
    return fit(build(), *map(np.concatenate, zip(*quarters, strict=True)))


def main(_: list[str]) -> None:
    try:
        quarters, (x, y) = read(Path(FLAGS.data or "hour.csv").expanduser())
    except (OSError, ValueError) as error:
        sys.exit(f"{error}\n\n{__doc__}")
    print("Mean absolute error, in rentals an hour, over all quarters")
    results = {}
    for method in (protected, finetuned, retrained, *[fading] * FLAGS.auto):
        errors = []
        for seed in range(FLAGS.seeds):
            keras.utils.set_random_seed(seed)
            forecast = method(quarters).predict(x, batch_size=1000, verbose=0)
            errors.append(100 * np.abs(forecast - y).mean())
        each = " ".join(f"{error:.1f}" for error in errors)
        print(f"{method.__name__:10} {np.mean(errors):.1f} (each seed: {each})", flush=True)
        results[method.__name__] = [round(float(each), 2) for each in errors]
    if FLAGS.json:
        _files.write_json(FLAGS.json, results)


if __name__ == "__main__":
    experiment.start(main)
