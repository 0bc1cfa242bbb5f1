"""The teams of `examples/merge_models.py`, merged by `kc.merge` and by its rivals.

The figure is the mean accuracy over the teams, each with its own head. The rivals merge the same
encoders, and their settings are chosen on rows that no team trained on.
"""

import functools
from pathlib import Path

import keras
import numpy as np

import keras_conceptor as kc
from benchmarks import runner
from benchmarks.jobs.parts import folder
from benchmarks.runner import FLAGS
from benchmarks.studies import merge_rivals
from examples import merge_models
from examples.merge_models import Rows, Team
from keras_conceptor.scenarios import accuracy


def team_model(team: Team, index: int, seed: int) -> keras.Model:
    """Its file is kept in `--output`, so a run that was stopped can go on."""
    path = Path(FLAGS.output, "merging", f"seed_{seed}_team_{index}.keras")
    if FLAGS.fresh or not path.exists():
        keras.utils.set_random_seed(100 * seed + index)
        merge_models.learn(team).save(path)
    return keras.saving.load_model(path, compile=False)


def compare(teams: list[Team], seed: int) -> runner.Figures:
    models = [team_model(team, index, seed) for index, team in enumerate(teams)]
    held = [team.validation if FLAGS.validate else team.test for team in teams]
    merged, stock = kc.merge(models), merge_models.encoder()
    heads = [model.layers[-1].head(0) for model in models]
    tuned = [[w for x in model.layers[:-1] for w in x.get_weights()] for model in models]
    base = stock.get_weights()

    def score(rows: list[Rows], *encoders: merge_rivals.Weights) -> float:
        scores = []
        for index, ((x, y), head) in enumerate(zip(rows, heads, strict=True)):
            stock.set_weights(encoders[index % len(encoders)])
            scores.append(accuracy(stock.predict_on_batch(x) @ head[:-1] + head[-1], y))
        return float(np.mean(scores))

    ours = [merge_models.score(merged, team.name, x) for team, x in zip(teams, held, strict=True)]
    figures = {"kept apart": score(held, *tuned), "kc.merge": float(np.mean(ours))}
    on_validation = functools.partial(score, [team.validation for team in teams])
    inputs = [team.train[0] for team in teams]
    for name, candidates in merge_rivals.candidates(stock, base, tuned, inputs).items():
        setting, weights = max(candidates, key=lambda pair: on_validation(pair[1]))
        figures[name] = score(held, weights)
        print(f"  {name}: {setting}", flush=True)
    return figures


def main() -> None:
    jobs = {"banking77": lambda: merge_models.read(folder("banking77"), teams=5)}
    runner.compare("merging", jobs, {"all": compare})
