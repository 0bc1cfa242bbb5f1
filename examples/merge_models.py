"""Five teams tune BERT-tiny apart, each on a fifth of the intents. Their models become one.

`--data` is a folder with `train.csv` and `test.csv` of Banking77 (Casanueva and others, 2020), from
PolyAI-LDN/task-specific-datasets on GitHub. BERT-tiny (Turc and others, 2019) is downloaded from
Hugging Face. It needs the extras `hub` and `pretrained`.
"""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np

import keras_conceptor as kc

BERT, LENGTH, BATCH_SIZE = "hf://google/bert_uncased_L-2_H-128_A-2", 32, 32
#: BERT-tiny comes without a tokenizer's settings. This preset has them, for the same words.
TOKENIZER = "hf://sentence-transformers/all-MiniLM-L6-v2"
Rows = tuple[dict[str, np.ndarray], np.ndarray]


@dataclass
class Team:
    """What one team has. Its labels count from 0."""

    name: str
    train: Rows
    validation: Rows
    test: Rows


def read(folder: Path, teams: int) -> list[Team]:
    """Deals the intents out. Every tenth training row is held out."""
    train, test = (
        kc.scenarios.read_table(folder / file, ["text", "category"])
        for file in ("train.csv", "test.csv")
    )
    import keras_hub

    encode = keras_hub.models.BertTextClassifierPreprocessor.from_preset(
        TOKENIZER, sequence_length=LENGTH
    )

    def rows(table: dict[str, np.ndarray], intents: np.ndarray, wanted: np.ndarray | bool) -> Rows:
        chosen = np.isin(table["category"], intents) & wanted
        x = {k: np.array(v, "int32") for k, v in encode(table["text"][chosen].tolist()).items()}
        return x, np.searchsorted(np.sort(intents), table["category"][chosen])

    held_out = np.arange(len(train["text"])) % 10 == 9
    intents = np.random.default_rng(0).permutation(np.unique(train["category"]))
    return [
        Team(
            f"team {i}",
            rows(train, own, ~held_out),
            rows(train, own, held_out),
            rows(test, own, True),
        )
        for i, own in enumerate(np.array_split(intents, teams))
    ]


def encoder() -> keras.Model:
    """The base that all teams start from: the mean of BERT's outputs over a text's tokens."""
    import keras_hub

    bert = keras_hub.models.BertBackbone.from_preset(BERT)
    x = {key: keras.Input((LENGTH,), dtype="int32", name=key) for key in bert.input}
    mean = keras.layers.GlobalAveragePooling1D()(bert(x)["sequence_output"], mask=x["padding_mask"])
    return keras.Model(x, mean)


def learn(team: Team, epochs: int = 3, rate: float = 5e-4) -> keras.Model:
    """All that a team does. Only the model leaves it."""
    (x, y), base = team.train, encoder()
    model = keras.Model(base.input, kc.TaskHeads(int(y.max()) + 1)(base.output))
    model = kc.protect(model, trained=False, in_place=True)
    steps = epochs * int(np.ceil(len(y) / BATCH_SIZE))
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, steps)),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    model.begin_task(team.name)
    model.fit(x, y, batch_size=BATCH_SIZE, epochs=epochs, verbose=0)
    model.consolidate(x, y, verbose=0)
    return model


def score(model: keras.Model, task: str, rows: Rows) -> float:
    model.select_task(task)
    return kc.scenarios.accuracy(model.predict_on_batch(rows[0]), rows[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--teams", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--rate", type=float, default=5e-4)
    options = parser.parse_args()
    try:
        teams = read(options.data, options.teams)
    except (OSError, ValueError, ImportError) as error:
        sys.exit(f"{error}\n\n{__doc__}")
    keras.utils.set_random_seed(0)

    models = [learn(team, options.epochs, options.rate) for team in teams]
    merged = kc.merge(models)
    for team, own in zip(teams, models, strict=True):
        apart, together = (score(each, team.name, team.test) for each in (own, merged))
        print(f"{team.name}: {apart:.1f}% in its own model, {together:.1f}% in the merged one")


if __name__ == "__main__":
    main()
