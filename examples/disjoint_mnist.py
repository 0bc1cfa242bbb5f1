"""Disjoint MNIST: learn the digits 0-4, then 5-9, with and without conceptor regularization."""

import functools
import os
import warnings
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # TensorFlow reads it when imported.

import keras
from harness import experiment
from harness.experiment import FLAGS, flags

import keras_conceptor as kc

flags.DEFINE_integer("epochs", 12, "Epochs per task.", lower_bound=1)
flags.DEFINE_integer("width", 400, "Neurons in each hidden layer.", lower_bound=1)
BATCH_SIZE, RATE = 128, 2e-3


def build(inputs: int, classes: int, protected: bool) -> keras.Model:
    model = kc.ConceptorSequential([keras.Input((inputs,))])
    for _ in range(2):
        regularizer = kc.ConceptorRegularizer() if protected else None
        model.add(keras.layers.Dense(FLAGS.width, "relu", kernel_regularizer=regularizer))
        if protected:
            model.add(kc.ConceptorMemory(aperture=4.0))
    model.add(kc.TaskHeads(classes, rate_factor=1))
    return model


def main(_: list[str]) -> None:
    trials = experiment.Experiment("disjoint_mnist")
    data = trials.data.flat()
    tasks = kc.scenarios.split_by_class(data, 2)

    def learn(protected: bool, seed: int, folder: Path) -> kc.scenarios.Results:
        model = build(data.x_train.shape[1], len(data.classes) // 2, protected)
        model.compile(
            experiment.cosine_adam(RATE, FLAGS.epochs, len(data.x_train) // 2, BATCH_SIZE),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            metrics=["accuracy"],
        )
        # For each task: model.fit(x, y), model.consolidate(x), then a test of every task so far.
        results = kc.scenarios.run(
            model,
            tasks,
            epochs=FLAGS.epochs,
            batch_size=BATCH_SIZE,
            checkpoint=folder,
            seed=seed,
            verbose=trials.verbose,
            progress=trials.progress,
        )
        if protected and seed == 0:
            model.save(folder / experiment.OUTPUTS / "disjoint_mnist.keras")
            model.export(folder / experiment.OUTPUTS / "disjoint_mnist")
            print(kc.capacity(model))
        return results

    # Fine-tuning is there to forget.
    warnings.simplefilter("ignore", kc.UnguardedWeightsWarning)
    trials.compare(
        {"conceptor": functools.partial(learn, True), "finetune": functools.partial(learn, False)},
        epochs=FLAGS.epochs,
        width=FLAGS.width,
    )
    trials.finish()


if __name__ == "__main__":
    experiment.start(main)
