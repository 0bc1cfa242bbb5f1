"""A price model on a table learns new towns and agents, without its old rows.

`--data` is a CSV file with the columns `town` (text), `agent` (an integer id), `area` and `price`.
Without it the rows are made up. Lookups inside a model need the TensorFlow back end.
"""

import argparse

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import keras_conceptor as kc


def made_up(rows: int = 4000) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    town, area = rng.integers(12, size=rows), rng.lognormal(4, 0.3, rows)
    agent = 3 * town + rng.integers(3, size=rows)
    price = 3 * area + rng.normal(200, 50, 12)[town] + rng.normal(0, 10, 36)[agent]
    names = np.array([f"town {number:02}" for number in town])
    return {"town": names, "agent": 1000 + agent, "area": area, "price": price}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data")
    parser.add_argument("--epochs", type=int, default=15)
    options = parser.parse_args()
    keras.utils.set_random_seed(0)

    # The last third of the towns come later. Every fifth row is held out.
    columns = {"town": str, "agent": int, "area": float, "price": float}
    table = kc.scenarios.read_table(options.data, columns) if options.data else made_up()
    towns, price = np.unique(table["town"]), table.pop("price")
    is_new = np.isin(table["town"], towns[2 * len(towns) // 3 :])
    is_test = np.arange(len(price)) % 5 == 4
    mean, spread = price[~is_new].mean(), price[~is_new].std()

    def rows(chosen: np.ndarray) -> tuple[dict[str, tf.Tensor], np.ndarray]:
        x = {name: tf.constant(column[chosen, None]) for name, column in table.items()}
        return x, (price[chosen, None] - mean) / spread

    def report(name: str, model: keras.Model) -> None:
        tests = (rows(is_test & ~is_new), rows(is_test & is_new))
        old, new = (spread * np.abs(model(x) - y).mean() for x, y in tests)
        print(f"{name}: mean error {old:.1f} in the old towns, {new:.1f} in the new")

    (old_x, old_y), (new_x, new_y) = rows(~is_test & ~is_new), rows(~is_test & is_new)

    # Train a stock model on the old towns.
    space = keras.utils.FeatureSpace(
        {"town": "string_categorical", "agent": "integer_categorical", "area": "float_normalized"}
    )
    space.adapt(tf.data.Dataset.from_tensor_slices(old_x).batch(256))
    hidden = layers.Dense(32, "relu")(space.get_encoded_features())
    trained = keras.Model(space.get_inputs(), layers.Dense(1)(hidden))
    trained.compile(keras.optimizers.Adam(0.01), "mse")
    trained.fit(old_x, old_y, epochs=options.epochs, verbose=0)
    report("Before", trained)

    # Protect it. The old rows are not needed after this.
    model = kc.protect(trained)
    model.compile(keras.optimizers.Adam(0.01), "mse")
    model.consolidate(old_x, verbose=0)

    # Give each lookup its new values, and train on the new rows alone.
    model = kc.add_words(model, new_x["town"], "town")
    model = kc.add_words(model, new_x["agent"], "agent")
    model.fit(new_x, new_y, epochs=options.epochs, verbose=0)
    report("After", model)


if __name__ == "__main__":
    main()
