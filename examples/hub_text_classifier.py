"""A KerasHub text classifier learns new intents from their examples alone.

`--data` is a folder with `train.csv` and `test.csv`, with the columns `text` and `category`.
Banking77 (Casanueva and others, 2020) is one, from PolyAI-LDN/task-specific-datasets on GitHub.
BERT-tiny (Turc and others, 2019) is downloaded. It needs the extras `hub` and `pretrained`.
"""

import argparse
import sys
from pathlib import Path

import keras
import keras_hub
import numpy as np

import keras_conceptor as kc

BERT = "hf://google/bert_uncased_L-2_H-128_A-2"
#: BERT-tiny comes without a tokenizer's settings. This preset has them, for the same words.
TOKENIZER = "hf://sentence-transformers/all-MiniLM-L6-v2"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--rate", type=float, default=5e-4)
    parser.add_argument("--output", type=Path, default=Path("saved_models"))
    options = parser.parse_args()
    try:
        train, test = (
            kc.scenarios.read_table(options.data / name, ["text", "category"])
            for name in ("train.csv", "test.csv")
        )
    except (OSError, ValueError) as error:
        sys.exit(f"{error}\n\n{__doc__}")
    keras.utils.set_random_seed(0)
    rng, fitting = np.random.default_rng(0), {"batch_size": 64, "epochs": options.epochs}

    # KerasHub's `fit` does not shuffle, so the rows are shuffled here. A third of the intents wait.
    order = rng.permutation(len(train["text"]))
    x, y = train["text"][order], train["category"][order]
    names = rng.permutation(np.unique(y)).tolist()
    known, later = names[: 2 * len(names) // 3], names[2 * len(names) // 3 :]
    is_old = np.isin(y, known)

    words = keras_hub.models.TextClassifierPreprocessor.from_preset(TOKENIZER, sequence_length=32)
    backbone = keras_hub.models.Backbone.from_preset(BERT)
    classifier = keras_hub.models.BertTextClassifier(backbone, len(known), words)
    model = kc.protect(classifier, trained=False, class_names=known)
    model.compile(
        keras.optimizers.Adam(options.rate),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    model.fit(x[is_old].tolist(), y[is_old], verbose=2, **fitting)
    model.consolidate(x[is_old].tolist(), y[is_old], verbose=0)  # The old texts can go now.

    model = kc.add_classes(model, later)
    print(kc.update(model, x[~is_old].tolist(), y[~is_old], verbose=2, **fitting))
    model.save(options.output / "hub_text_classifier.keras")

    accuracy = model.evaluate(test["text"].tolist(), test["category"], verbose=0)[1]
    print(f"Accuracy: {100 * accuracy:.1f}% on all intents")


if __name__ == "__main__":
    main()
