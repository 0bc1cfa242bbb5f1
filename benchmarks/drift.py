"""How well `drift` tracks the real rise in an old task's test loss, which it never sees."""

import functools
from pathlib import Path
from typing import Any

import keras
import numpy as np
from harness import experiment
from harness.experiment import app
from suites import mlp

import keras_conceptor as kc

GAMMAS, EPOCHS, BATCH_SIZE = (0.0, 0.003, 0.03, 0.5), 3, 128


def main(_: list[str]) -> None:
    trials = experiment.Experiment("drift")

    def learn(gamma: float, seed: int, folder: Path) -> dict[str, Any]:
        old, new = kc.scenarios.permuted(trials.data, 2, seed)
        stack = [keras.Input(old.data.x_train.shape[1:]), *mlp(100)(), keras.layers.Dense(10)]
        model = kc.protect(keras.Sequential(stack), kc.TwoSidedRegularizer(gamma), trained=False)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile("adam", loss, metrics=["accuracy"])
        model.fit(*old.train, BATCH_SIZE, EPOCHS, verbose=0)
        model.consolidate(old.train[0], verbose=0)
        start = model.evaluate(*old.test, verbose=0)[0]
        watch = {"validation_data": old.test, "callbacks": [kc.DriftMonitor()]}
        logs = model.fit(*new.train, BATCH_SIZE, EPOCHS, verbose=0, **watch).history
        rise = [value - start for value in logs["val_loss"]]
        return {"accuracy": 100 * logs["val_accuracy"][-1], "drift": logs["drift"], "rise": rise}

    trials.compare({f"gamma_{gamma:g}": functools.partial(learn, gamma) for gamma in GAMMAS})
    with trials.figure("drift.png") as axes:
        for name, entry in trials.report.items():
            drift, rise = (
                np.ravel([run[key] for run in entry["runs"]]) for key in ("drift", "rise")
            )
            print(f"{name}: drift {drift.round(4)}, real rise {rise.round(4)}")
            axes.loglog(drift, rise, "o", label=name)
        axes.axline((0.01, 0.01), (1, 1), color="grey", linewidth=1)
        axes.set(xlabel="drift", ylabel="real rise in the old task's test loss")
        axes.legend()


if __name__ == "__main__":
    app.run(main)
