"""A text classifier goes through twelve months, as a pipeline would take it.

Each month loads the last file, changes the classes, learns from that month's rows alone, writes a
page, and archives the result. New words and classes come, two classes merge, one splits, one is
retired, and one month's labels are spoiled.

`--data` is a folder with `train.csv` and `test.csv`, with the columns `text` and `category`, of
twelve classes or more. Banking77 (Casanueva and others, 2020) is one, from
PolyAI-LDN/task-specific-datasets on GitHub. Text inside a model needs the TensorFlow back end.
"""

import argparse
import warnings
from pathlib import Path

import keras
import numpy as np
from keras import layers

import keras_conceptor as kc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, required=True)
parser.add_argument("--output", type=Path, default=Path("saved_models/monthly_pipeline"))
parser.add_argument("--epochs", type=int, default=15)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
keras.utils.set_random_seed(args.seed)
rng = np.random.default_rng(args.seed)
warnings.filterwarnings("ignore", "No word was added")  # Some months have none.
MERGE, SPLIT, SPOILED, RETIRE = 4, 6, 7, 9  # The months in which those happen.


def read(name: str) -> tuple[np.ndarray, np.ndarray]:
    try:
        table = kc.scenarios.read_table(args.data / name, ["text", "category"])
    except (OSError, ValueError) as error:
        parser.error(f"{error}\n\n{__doc__}")
    return table["text"].astype(object), table["category"].astype(object)


# The year is made up. Half of the rows are there at the start, and the others come month by month.
(texts, intents), (test_texts, test_intents) = read("train.csv"), read("test.csv")
names = rng.permutation(np.unique(intents)).tolist()
if len(names) < 12:
    parser.error(f"The data has {len(names)} classes, and it takes twelve.")
twins, parts, retired, late = names[:2], names[2:4], names[4], names[-(len(names) // 6) :]
arrival = np.where(rng.random(len(texts)) < 0.5, 0, rng.integers(1, 13, len(texts)))
arrival[np.isin(intents, parts) & (arrival > 0)] = SPLIT
arrival[intents == retired] = np.minimum(arrival[intents == retired], RETIRE - 1)
for name in late:
    arrival[intents == name] = rng.choice([1, 2, 3, 5, 8, 10])


def labels_in(month: int, intents: np.ndarray) -> np.ndarray:
    """What the team calls these intents in that month."""
    labels = np.where(np.isin(intents, twins) & (month >= MERGE), "merged", intents)
    return np.where(np.isin(intents, parts) & (month < SPLIT), "not yet split", labels)


def compiled(model: keras.Model) -> keras.Model:
    model.compile(
        keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    return model


def trained(x: np.ndarray, labels: np.ndarray) -> keras.Model:
    words, classes = layers.TextVectorization(output_sequence_length=32), sorted(set(labels))
    words.adapt(x)
    net = keras.Sequential(
        [
            keras.Input((), dtype="string"),
            words,
            layers.Embedding(words.vocabulary_size(), 64, mask_zero=True),
            layers.GlobalAveragePooling1D(),
            layers.Dense(128, "relu"),
            layers.Dropout(0.3),
            layers.Dense(len(classes), "softmax"),
        ],
        name="intents",
    )
    model = compiled(kc.protect(net, trained=False, class_names=classes))
    model.fit(x, labels, batch_size=64, epochs=args.epochs, verbose=0)
    return model


def updated(path: Path, month: int, x: np.ndarray, labels: np.ndarray) -> kc.Review:
    """One run of the pipeline. It archives the model unless the update is rejected."""
    model = keras.saving.load_model(path)
    if month == MERGE:
        model = kc.merge_classes(model, twins, into="merged")
    if month == SPLIT:
        model = kc.split_class(model, "not yet split", parts)
    if month == RETIRE:
        model = kc.remove_classes(model, [retired])
    # Here the data is trusted to bring new classes. A real team would list them, to catch typos.
    if new := sorted(set(labels) - set(model.class_names)):
        model = kc.add_classes(model, new)
    model = kc.add_words(model, x)
    options = {"batch_size": 64, "epochs": args.epochs, "verbose": 0}
    try:
        review = kc.update(model, x, labels, name=f"month {month}", **options)
    except kc.UpdateRejected as error:
        return error.review
    model.save(args.output / f"month_{month:02}.keras")
    return review


args.output.mkdir(parents=True, exist_ok=True)
x, labels = texts[arrival == 0], labels_in(0, intents[arrival == 0])
model, path = trained(x, labels), args.output / "month_00.keras"
model.consolidate(x, labels, verbose=0)
model.save(path)

is_learned = arrival == 0
for month in range(1, 13):
    x, labels = texts[arrival == month], labels_in(month, intents[arrival == month])
    review = updated(path, month, x, rng.permutation(labels) if month == SPOILED else labels)
    review.save(args.output / f"month_{month:02}.html")
    print(f"Month {month}: {review.verdict}.", *(review.reasons or review.unknowns)[:1], flush=True)
    if review.verdict != "rejected":
        path, is_learned = args.output / f"month_{month:02}.keras", is_learned | (arrival == month)

model = keras.saving.load_model(path)
print(kc.history(model))
# `rollback` goes back only to the last `consolidate`. Anything earlier takes an archived file.
earlier = keras.saving.load_model(args.output / "month_00.keras")
print(f"The first file still has {retired!r}: {retired in earlier.class_names}")

is_tested, is_learned = test_intents != retired, is_learned & (intents != retired)
test = test_texts[is_tested], labels_in(12, test_intents[is_tested])
print(f"Updated:   {100 * model.evaluate(*test, verbose=0)[1]:.1f}%", flush=True)
retrained = trained(texts[is_learned], labels_in(12, intents[is_learned]))
print(f"Retrained: {100 * retrained.evaluate(*test, verbose=0)[1]:.1f}%")
