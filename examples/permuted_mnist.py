"""Permuted MNIST: each task shuffles the pixels in its own way. The paper has two tasks."""

import functools
import os
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # TensorFlow reads it when imported.

import keras
from harness import experiment
from harness.experiment import FLAGS, flags

import keras_conceptor as kc

flags.DEFINE_integer("tasks", 2, "The number of tasks.", lower_bound=1)
flags.DEFINE_integer("epochs", 4, "Epochs per task.", lower_bound=1)
flags.DEFINE_integer("width", 400, "Neurons in each hidden layer.", lower_bound=1)
flags.DEFINE_bool("shared_head", False, "One protected output layer, in place of one per task.")
BATCH_SIZE, RATE = 128, 2e-3


def build(inputs: int, classes: int, method: Any) -> keras.Model:
    model = kc.ConceptorSequential([keras.Input((inputs,))])
    for _ in range(2):
        model.add(keras.layers.Dense(FLAGS.width, "relu", kernel_regularizer=method))
        model.add(kc.ConceptorMemory(aperture=4.0))
    if FLAGS.shared_head:
        model.add(keras.layers.Dense(classes, kernel_regularizer=method))
        model.add(kc.ConceptorMemory(aperture=4.0))
    else:
        model.add(kc.TaskHeads(classes, rate_factor=1))
    return model


def main(_: list[str]) -> None:
    trials = experiment.Experiment("permuted_mnist")
    pixels = trials.data.flat()

    def learn(
        method: Any, data: kc.scenarios.Dataset, seed: int, folder: Path
    ) -> kc.scenarios.Results:
        model = build(data.x_train.shape[1], data.num_classes, method)
        model.compile(
            experiment.cosine_adam(RATE, FLAGS.epochs, len(data.x_train), BATCH_SIZE),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            metrics=["accuracy"],
        )
        results = kc.scenarios.run(
            model,
            kc.scenarios.permuted(data, FLAGS.tasks, seed),
            epochs=FLAGS.epochs,
            batch_size=BATCH_SIZE,
            checkpoint=folder,
            seed=seed,
            verbose=trials.verbose,
            progress=trials.progress,
        )
        if seed == 0:
            kc.capacity(model).plot(
                folder / experiment.OUTPUTS / f"permuted_capacity_{type(method).__name__}.png"
            )
        return results

    trials.compare(
        {
            # Its probes are standard normal, so it does best on inputs of that scale.
            "conceptor": functools.partial(learn, kc.ConceptorRegularizer(), pixels.standardized()),
            "cab": functools.partial(learn, kc.ConceptorAidedBackprop(), pixels),
            "two_sided": functools.partial(learn, kc.TwoSidedRegularizer(), pixels),
        },
        tasks=FLAGS.tasks,
        epochs=FLAGS.epochs,
        width=FLAGS.width,
        shared_head=FLAGS.shared_head,
    )
    trials.finish(show_tasks=FLAGS.tasks <= 10)


if __name__ == "__main__":
    experiment.start(main)
