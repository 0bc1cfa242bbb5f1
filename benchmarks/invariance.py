"""Whether the default setting holds when the scale of the data, the width or the batch changes."""

import dataclasses
import functools
from pathlib import Path

import keras
import numpy as np
from harness import experiment
from harness.experiment import app
from keras import layers
from suites import mlp

import keras_conceptor as kc
from keras_conceptor import _display
from keras_conceptor.scenarios import Results

TASKS, EPOCHS, RATE = 4, 1, 2e-3


@dataclasses.dataclass(frozen=True)
class Variant:
    """With a `target_scale`, the loss is the squared error on one-hot targets of that size."""

    input_scale: float = 1.0
    target_scale: float | None = None
    width: int = 100
    batch_size: int = 128
    gamma: float = kc.TwoSidedRegularizer().gamma


VARIANTS = {
    "reference": Variant(),
    "unprotected": Variant(gamma=0),
    "inputs_0.01": Variant(input_scale=0.01),
    "inputs_255": Variant(input_scale=255),
    "targets_1": Variant(target_scale=1),
    "targets_100": Variant(target_scale=100),
    "width_50": Variant(width=50),
    "width_400": Variant(width=400),
    "batch_32": Variant(batch_size=32),
    "batch_512": Variant(batch_size=512),
}


def main(_: list[str]) -> None:
    trials = experiment.Experiment("invariance")
    data = trials.data

    def learn(variant: Variant, seed: int, folder: Path) -> Results:
        tasks = kc.scenarios.permuted(data, TASKS, seed)
        stack = [keras.Input(data.x_train.shape[1:]), layers.Rescaling(variant.input_scale)]
        stock = keras.Sequential([*stack, *mlp(variant.width)(), layers.Dense(data.num_classes)])
        model = kc.protect(stock, kc.TwoSidedRegularizer(variant.gamma), trained=False)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        if variant.target_scale is not None:
            loss, targets = "mse", variant.target_scale * np.eye(data.num_classes, dtype="float32")
            pairs = ((task.name, task.train, task.test) for task in tasks)
            tasks = [
                kc.scenarios.Task(
                    name, kc.scenarios.Dataset(*train, *test), lambda x, y: (x, targets[y])
                )
                for name, train, test in pairs
            ]
        size = variant.batch_size
        model.compile(experiment.cosine_adam(RATE, EPOCHS, len(data.x_train), size), loss)
        return kc.scenarios.run(model, tasks, epochs=EPOCHS, batch_size=size, seed=seed, verbose=0)

    trials.compare({name: functools.partial(learn, each) for name, each in VARIANTS.items()})
    rows = []
    for name, entry in trials.report.items():
        learned = np.mean([np.diagonal(run["rows"]).astype(float) for run in entry["runs"]])
        rows.append((name, f"{learned:.2f}", f"{entry['accuracy']:.2f}"))
    print(_display.table(("Variant", "Each task when learned", "At the end"), rows))


if __name__ == "__main__":
    app.run(main)
