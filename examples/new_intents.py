"""A text classifier learns new intents and their words, without its old data, and is exported.

`--data` is a CSV file of `text,label`, of which every fifth row is held out; or a folder with
`train.csv` and `test.csv`, such as Banking77 (Casanueva and others, 2020), from
PolyAI-LDN/task-specific-datasets on GitHub. Text inside a model needs the TensorFlow back end.
"""

import argparse
import json
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import keras_conceptor as kc

Texts = tuple[np.ndarray, np.ndarray]


def read(path: Path, label: str | None) -> tuple[Texts, Texts]:
    """Texts with the names of their intents, to train and to test on."""
    column = label or ("category" if path.is_dir() else "label")
    files = [path / "train.csv", path / "test.csv"] if path.is_dir() else [path]
    tables = [kc.scenarios.read_table(file, ["text", column]) for file in files]
    x, y = (np.concatenate([t[key] for t in tables]).astype(object) for key in ("text", column))
    if len(set(y)) < 3:
        raise ValueError(f"'{path}' has {len(set(y))} labels. It takes 3 for some to come later.")
    rows = np.arange(len(x))
    is_test = rows >= len(tables[0]["text"]) if path.is_dir() else rows % 5 == 4
    return (x[~is_test], y[~is_test]), (x[is_test], y[is_test])


def build(texts: np.ndarray, classes: int) -> keras.Model:
    words = layers.TextVectorization(output_sequence_length=32)
    words.adapt(texts)
    return keras.Sequential(
        [
            keras.Input((), dtype="string"),
            words,
            layers.Embedding(words.vocabulary_size(), 64, mask_zero=True),
            layers.GlobalAveragePooling1D(),
            layers.Dense(128, "relu"),
            layers.Dropout(0.3),
            layers.Dense(classes, "softmax"),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--label", help="The labels' column: `label`, or `category` in a folder.")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--output", type=Path, default=Path("saved_models"))
    options = parser.parse_args()
    try:
        (x, y), (x_test, y_test) = read(options.data, options.label)
    except (OSError, ValueError) as error:
        sys.exit(f"{error}\n\n{__doc__}")
    keras.utils.set_random_seed(0)
    fitting = {"batch_size": 64, "epochs": options.epochs, "verbose": 0}

    # A third of the intents come later.
    names = np.random.default_rng(0).permutation(sorted(set(y))).tolist()
    known, later = names[: 2 * len(names) // 3], names[2 * len(names) // 3 :]
    is_old = np.isin(y, known)

    print(f"Training on {len(known)} intents", flush=True)
    model = kc.protect(build(x[is_old], len(known)), trained=False, class_names=known)
    model.compile(
        keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    model.fit(x[is_old], y[is_old], **fitting)
    model.consolidate(x[is_old], y[is_old], verbose=0)  # The old data is not needed again.

    print(f"Adding {len(later)} more, on their data alone", flush=True)
    model = kc.add_words(kc.add_classes(model, later), x[~is_old])
    print(kc.update(model, x[~is_old], y[~is_old], **fitting))
    model.export(path := options.output / "new_intents")

    # Serving needs only TensorFlow. The names of the classes come with the export.
    served = tf.saved_model.load(str(path))
    labels = json.loads((path / "assets.extra" / "class_names.json").read_bytes())
    answers = np.take(labels, served.serve(tf.constant(x_test)).numpy().argmax(axis=1))
    print(f"Served from {path}: {x_test[-1]!r} is '{answers[-1]}'")
    print(f"Accuracy: {100 * np.mean(answers == y_test):.1f}% on all intents")


if __name__ == "__main__":
    main()
