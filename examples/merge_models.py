"""Five teams tune BERT-tiny apart, each on a fifth of the intents. Their models become one.

`--data` is a folder with `train.csv` and `test.csv` of Banking77 (Casanueva and others, 2020), from
PolyAI-LDN/task-specific-datasets on GitHub. BERT-tiny (Turc and others, 2019) is downloaded from
Hugging Face. It needs the extras `hub` and `pretrained`. Each team's file stays in `--output`, and
is used again by a later run with the same settings.
"""

import functools
import sys
import time
import zlib
from dataclasses import dataclass
from pathlib import Path

import keras
import merge_rivals
import numpy as np
from harness import experiment
from harness.experiment import FLAGS, flags
from merge_rivals import Inputs, Weights

import keras_conceptor as kc
from keras_conceptor import _checks, _files
from keras_conceptor.scenarios import accuracy

flags.DEFINE_integer("teams", 5, "The number of models to merge.", lower_bound=2)
flags.DEFINE_integer("epochs", 3, "Epochs for each team.", lower_bound=1)
flags.DEFINE_float("rate", 5e-4, "The learning rate, before its cosine decay.")
flags.DEFINE_string("bert", "google/bert_uncased_L-2_H-128_A-2", "A name on the hub, or a folder.")
LENGTH, BATCH = 32, 32
Rows = tuple[Inputs, np.ndarray]


@dataclass
class Team:
    """What one team has. Its labels count from 0."""

    name: str
    train: Rows
    validation: Rows
    test: Rows


def bert_folder() -> Path:
    if Path(FLAGS.bert).is_dir():
        return Path(FLAGS.bert)
    hub = _checks.optional_module("huggingface_hub", "pretrained")
    patterns = ["config.json", "vocab.txt", "model.safetensors"]
    return Path(hub.snapshot_download(FLAGS.bert, allow_patterns=patterns))


def read(folder: Path) -> list[Team]:
    """Deals the intents out. Every tenth training row is held out, to choose the rivals' scales."""
    train, test = (
        kc.scenarios.read_table(folder / file, ["text", "category"])
        for file in ("train.csv", "test.csv")
    )
    models = _checks.optional_module("keras_hub", "hub").models
    words = models.BertTokenizer(str(bert_folder() / "vocab.txt"), lowercase=True)
    encode = models.BertTextClassifierPreprocessor(words, sequence_length=LENGTH)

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
        for i, own in enumerate(np.array_split(intents, FLAGS.teams))
    ]


def read_or_exit() -> list[Team]:
    try:
        return read(Path(FLAGS.data or "banking77").expanduser())
    except (OSError, ValueError, ImportError) as error:
        sys.exit(f"{error}\n\n{__doc__}")


def encoder() -> keras.Model:
    """The base that all teams start from: the mean of BERT's outputs over a text's tokens."""
    hub = _checks.optional_module("keras_hub", "hub")
    bert = hub.models.BertBackbone.from_preset(str(bert_folder()))
    x = {key: keras.Input((LENGTH,), dtype="int32", name=key) for key in bert.input}
    mean = keras.layers.GlobalAveragePooling1D()(bert(x)["sequence_output"], mask=x["padding_mask"])
    return keras.Model(x, mean)


def fit(model: keras.Model, x: Inputs, y: np.ndarray) -> None:
    rate = keras.optimizers.schedules.CosineDecay(FLAGS.rate, FLAGS.epochs * -(-len(y) // BATCH))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(rate), loss)
    model.fit(x, y, batch_size=BATCH, epochs=FLAGS.epochs, verbose=0)


def learn(team: Team, path: Path) -> None:
    """All that a team does. Only the file leaves it."""
    (x, y), base = team.train, encoder()
    model = keras.Model(base.input, kc.TaskHeads(int(y.max()) + 1)(base.output))
    model = kc.protect(model, trained=False, in_place=True)
    model.begin_task(team.name)
    fit(model, x, y)
    model.consolidate(x, y, verbose=0)
    model.save(path)


def compare(teams: list[Team], paths: list[Path], stock: keras.Model) -> dict[str, float]:
    """The mean accuracy over the teams, each with its own head."""
    models = [keras.saving.load_model(path, compile=False) for path in paths]
    merged, found = kc.merge(models), []
    held = [team.validation if FLAGS.validate else team.test for team in teams]
    for team, (x, y) in zip(teams, held, strict=True):
        merged.select_task(team.name)
        found.append(accuracy(merged.predict_on_batch(x), y))

    # The rivals merge the same teams' encoders, and keep the same heads.
    heads = [model.layers[-1].head(0) for model in models]
    tuned = [[w for x in model.layers[:-1] for w in x.get_weights()] for model in models]

    def score(rows: list[Rows], *encoders: Weights) -> float:
        scores = []
        for index, ((x, y), head) in enumerate(zip(rows, heads, strict=True)):
            stock.set_weights(encoders[index % len(encoders)])
            features = stock.predict_on_batch(x)
            scores.append(accuracy(features @ head[:-1] + head[-1], y))
        return float(np.mean(scores))

    base = stock.get_weights()
    results = {"kept apart": score(held, *tuned), "kc.merge": float(np.mean(found))}
    on_validation = functools.partial(score, [team.validation for team in teams])
    inputs = [team.train[0] for team in teams]
    for name, candidates in merge_rivals.candidates(stock, base, tuned, inputs).items():
        setting, weights = max(candidates, key=lambda pair: on_validation(pair[1]))
        results[name] = score(held, weights)
        print(f"  {name}: {setting}", flush=True)
    stock.set_weights(base)
    return results


def paths_of(teams: list[Team], seed: int) -> list[Path]:
    """The teams' files, in a folder for this data and these settings."""
    data = b"".join(
        team.train[0]["token_ids"].tobytes() + team.train[1].tobytes() for team in teams
    )
    key = zlib.crc32(f"{FLAGS.bert} {FLAGS.epochs} {FLAGS.rate}".encode() + data)
    folder = _files.output_path(Path(FLAGS.output) / f"merge_{key:08x}", folder=True)
    return [folder / f"seed_{seed}_team_{index}.keras" for index in range(len(teams))]


def team_files(teams: list[Team], seed: int) -> list[Path]:
    """Trains the teams whose files are missing."""
    paths = paths_of(teams, seed)
    for index, (team, path) in enumerate(zip(teams, paths, strict=True)):
        if FLAGS.fresh or not path.exists():
            keras.utils.set_random_seed(100 * seed + index)
            start = time.perf_counter()
            learn(team, path)
            print(f"Seed {seed}: {team.name} took {time.perf_counter() - start:.0f} s", flush=True)
    return paths


def main(_: list[str]) -> None:
    teams, stock = read_or_exit(), encoder()
    runs = [compare(teams, team_files(teams, seed), stock) for seed in range(FLAGS.seeds)]
    report = {name: [run[name] for run in runs] for name in runs[0]}
    for name, scores in report.items():
        print(f"{name:16}{np.mean(scores):6.1f}%   by seed: {np.round(scores, 1).tolist()}")
    _files.write_json(Path(FLAGS.json or Path(FLAGS.output) / "merge_models.json"), report)


if __name__ == "__main__":
    experiment.start(main)
