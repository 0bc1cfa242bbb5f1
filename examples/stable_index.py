"""An embedding of texts learns new classes, and the vectors that are in its index stay usable.

`--data` is a folder with `train.csv` and `test.csv`, with the columns `text` and `category`.
Banking77 (Casanueva and others, 2020) is one, from PolyAI-LDN/task-specific-datasets on GitHub.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers, ops

import keras_conceptor as kc


def contrastive(labels: Any, vectors: Any) -> Any:
    """Supervised contrastive loss (Khosla and others, 2020), at a temperature of 0.1."""
    others = 1 - ops.eye(ops.shape(vectors)[0])
    pairs = others * ops.cast(
        ops.reshape(labels, (-1, 1)) == ops.reshape(labels, (1, -1)), "float32"
    )
    logits = ops.where(others > 0, 10 * ops.matmul(vectors, ops.transpose(vectors)), -1e4)
    return -ops.sum(pairs * ops.log_softmax(logits), axis=1) / (ops.sum(pairs, axis=1) + 1e-6)


def encoder(words: int, length: int, width: int = 64) -> keras.Model:
    mean = [layers.Embedding(words, 64, mask_zero=True), layers.GlobalAveragePooling1D()]
    top = [layers.Dense(128, "relu"), layers.Dense(width), layers.UnitNormalization()]
    return keras.Sequential([keras.Input((length,), dtype="int32"), *mean, *top])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()
    keras.utils.set_random_seed(0)
    try:
        train, test = (
            kc.scenarios.read_table(options.data / name, ["text", "category"])
            for name in ("train.csv", "test.csv")
        )
    except (OSError, ValueError) as error:
        sys.exit(f"{error}\n\n{__doc__}")
    words = layers.TextVectorization(output_sequence_length=32)
    words.adapt(train["text"])
    rng = np.random.default_rng(0)
    names, rows = (
        rng.permutation(np.unique(train["category"])).tolist(),
        rng.permutation(len(train["text"])),
    )
    (x, y), (queries, wanted) = (
        (np.array(words(part["text"]), "int32"), np.array(list(map(names.index, part["category"]))))
        for part in (train, test)
    )
    x, y, known = x[rows], y[rows], 2 * len(names) // 3
    is_old, fitting = y < known, {"batch_size": 256, "epochs": options.epochs, "verbose": 0}

    trained = encoder(words.vocabulary_size(), 32)
    trained.compile(keras.optimizers.Adam(3e-3), contrastive)
    trained.fit(x[is_old], y[is_old], **fitting)
    old_vectors = trained.predict(x, 500, verbose=0)

    def report(when: str, model: keras.Model) -> None:
        """The index keeps its old vectors, and gains those of the new classes from this model."""
        index = np.where(is_old[:, None], old_vectors, model.predict(x, 500, verbose=0))
        hits = y[(model.predict(queries, 500, verbose=0) @ index.T).argmax(axis=1)] == wanted
        print(f"Old {when}: {100 * hits[wanted < known].mean():.1f}% of queries find their class")
        print(f"New {when}: {100 * hits[wanted >= known].mean():.1f}%")

    report("before", trained)
    model = kc.protect(trained)
    model.compile(keras.optimizers.Adam(3e-3), contrastive)
    model.consolidate(x[is_old], y[is_old], verbose=0)  # The labels let it measure the loss.
    print(kc.update(model, x[~is_old], y[~is_old], **fitting))
    report("after", model)


if __name__ == "__main__":
    main()
