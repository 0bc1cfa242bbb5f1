"""A tagger learns a new tag from sentences in which that tag alone is annotated.

`--data` is a text file with a word and its tag on each line, and an empty line after each sentence.
The tag `O` is no entity, and the last of the others in the alphabet comes later. Without `--data`
the sentences are made up.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
from keras import layers

import keras_conceptor as kc


def made_up(sentences: int = 1500) -> str:
    rng = np.random.default_rng(0)
    tags = ["O"] * 5 + ["PERSON", "PLACE", "PRODUCT"]
    return "\n\n".join(
        "\n".join(f"{tag.lower()}{rng.integers(30)} {tag}" for tag in rng.choice(tags, length))
        for length in rng.integers(5, 12, sentences)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--epochs", type=int, default=8)
    options = parser.parse_args()
    keras.utils.set_random_seed(0)

    # Number the words from 1, since 0 is padding, and the tags from `O`.
    text = options.data.read_text("utf-8") if options.data else made_up()
    blocks = filter(str.strip, text.split("\n\n"))
    sentences = [[line.split() for line in block.strip().splitlines()] for block in blocks]
    words = {w: i for i, w in enumerate(sorted({t[0] for s in sentences for t in s}), 1)}
    tags = ["O", *sorted({token[-1] for each in sentences for token in each} - {"O"})]
    x = keras.utils.pad_sequences([[words[t[0]] for t in s] for s in sentences], padding="post")
    y = keras.utils.pad_sequences(
        [[tags.index(t[-1]) for t in s] for s in sentences], padding="post"
    )

    # The old sentences have only the old tags annotated, and the new ones only the new tag.
    new_tag = len(tags) - 1
    old, new, test = (np.isin(np.arange(len(x)) % 5, part) for part in ([0, 1], [2, 3], [4]))
    old_y, new_y = np.where(y == new_tag, 0, y)[old], np.where(y == new_tag, y, 0)[new]

    def report(name: str, model: keras.Model) -> None:
        found, is_word = model.predict(x[test], verbose=0).argmax(axis=-1), x[test] > 0
        recalls = [np.mean(found[is_word & (y[test] == i)] == i) for i in range(len(tags))]
        print(f"{name}:", *(f"{tag} {x:.0%}" for tag, x in zip(tags, recalls, strict=True)))

    # Train a stock tagger on the old tags.
    trained = keras.Sequential(
        [
            keras.Input(x.shape[1:], dtype="int32"),
            layers.Embedding(len(words) + 1, 32),
            layers.Conv1D(64, 3, padding="same", activation="relu"),
            layers.Dense(new_tag, "softmax"),
        ]
    )
    trained.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    trained.fit(x[old], old_y, epochs=options.epochs, verbose=0)
    report("Before", trained)

    # Protect it. The old sentences are not needed after this.
    model = kc.protect(trained)
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    model.consolidate(x[old], old_y, verbose=0)

    # The new labels never mark an old tag, so those count as not annotated.
    model = kc.add_classes(model, 1)
    model.fit(x[new], new_y, epochs=options.epochs, verbose=0)
    report("After", model)


if __name__ == "__main__":
    main()
