"""A text classifier learns new intents and their words, without its old data, and is exported.

`--data` is a CSV file of `text,label`, of which every fifth row is held out; or a folder with
`train.csv` and `test.csv`, such as Banking77 (Casanueva and others, 2020), from
PolyAI-LDN/task-specific-datasets on GitHub. Text inside a model needs the TensorFlow back end.
"""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from harness import experiment
from harness.experiment import FLAGS, flags
from keras import layers

import keras_conceptor as kc
from keras_conceptor import _files
from keras_conceptor.scenarios import accuracy

flags.DEFINE_integer("epochs", 15, "Epochs for the old intents, and for the new.", lower_bound=1)
flags.DEFINE_float("new_share", 0.35, "The share of the labels that come later.", 0, 1)
flags.DEFINE_string("label", None, "The labels' column: `label`, or `category` in a folder.")
Texts = tuple[np.ndarray, np.ndarray]


def read(path: Path) -> tuple[Texts, Texts, list[str]]:
    """Texts with the numbers of their labels, to train and to test on, and the labels' names."""
    column = FLAGS.label or ("category" if path.is_dir() else "label")
    files = [path / "train.csv", path / "test.csv"] if path.is_dir() else [path]
    tables = [kc.scenarios.read_table(file, ["text", column]) for file in files]
    texts, labels = (np.concatenate([table[key] for table in tables]) for key in ("text", column))
    rows = np.arange(len(texts))
    is_test = rows >= len(tables[0]["text"]) if path.is_dir() else rows % 5 == 4
    names, y = np.unique(labels, return_inverse=True)
    if len(names) < 3:
        raise ValueError(f"'{path}' has {len(names)} labels. It takes 3 for some to come later.")
    order = np.random.default_rng(0).permutation(len(names))
    x, y = texts.astype(object), np.argsort(order)[y]
    return (x[~is_test], y[~is_test]), (x[is_test], y[is_test]), names[order].tolist()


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


def fit(model: keras.Model, x: np.ndarray, y: np.ndarray) -> keras.Model:
    model.compile(keras.optimizers.Adam(0.003), "sparse_categorical_crossentropy")
    model.fit(x, y, batch_size=64, epochs=FLAGS.epochs, verbose=0)
    return model


def main(_: list[str]) -> None:
    try:
        (x, y), (x_test, y_test), names = read(Path(FLAGS.data or "intents.csv").expanduser())
        output = _files.output_path(FLAGS.output, folder=True) / "new_intents"
    except (OSError, ValueError) as error:
        sys.exit(f"{error}\n\n{__doc__}")
    keras.utils.set_random_seed(0)
    known = int(np.clip(round(len(names) * (1 - FLAGS.new_share)), 2, len(names) - 1))
    old = y < known
    print(f"Training on {known} intents", flush=True)
    trained = fit(build(x[old], known), x[old], y[old])

    print(f"Adding {len(names) - known} more, on their data alone", flush=True)
    model = kc.protect(trained, class_names=names[:known])
    model.compile("adam", "sparse_categorical_crossentropy")
    model.consolidate(x[old], y[old], verbose=0)  # The old data is not needed again.
    model = kc.add_words(kc.add_classes(model, names[known:]), x[~old])
    fit(model, x[~old], y[~old])
    print(kc.drift(model).caption())
    model.export(output)

    served = tf.saved_model.load(str(output))
    scores = served.serve(tf.constant(x_test)).numpy()
    print(f"Served from {output}: {x_test[-1]!r} is {names[scores[-1].argmax()]!r}")
    print(f"Updated:   {accuracy(scores, y_test):.1f}% on all intents", flush=True)
    scores = fit(build(x, len(names)), x, y).predict(x_test, verbose=0)
    print(f"Retrained: {accuracy(scores, y_test):.1f}%")


if __name__ == "__main__":
    experiment.start(main)
