"""New classes with no task id at test time: a `RidgeHead` on fixed features.

The digits arrive two at a time, and the model must always choose among all that it has seen.
"""

import functools
import os
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # TensorFlow reads it when imported.

import keras
from harness import experiment
from harness.experiment import FLAGS, flags
from keras import layers

import keras_conceptor as kc

flags.DEFINE_integer("filters", 64, "Random filters; each gives 36 features.", lower_bound=1)


def random_convolution() -> list[keras.Layer]:
    """Features that know nothing about any class, and so favour none."""
    return [
        layers.Conv2D(FLAGS.filters, 5, activation="relu"),
        layers.AveragePooling2D(4),
        layers.Flatten(),
    ]


def random_dense() -> list[keras.Layer]:
    return [layers.Flatten(), layers.Dense(36 * FLAGS.filters, "relu")]


def main(_: list[str]) -> None:
    trials = experiment.Experiment("class_incremental_mnist")
    data = trials.data
    tasks = kc.scenarios.split_by_class(data, len(data.classes) // 2, relabel=False)
    shape = data.x_train.shape[1:]

    def learn(features: str, seed: int, folder: Path) -> dict[str, object]:
        stack = random_dense() if features == "dense" else random_convolution()
        trunk = keras.Sequential([keras.Input(shape), layers.Reshape((*shape[:2], -1)), *stack])
        if features == "first_task":
            teacher = keras.Sequential([trunk, layers.Dense(data.num_classes)])
            teacher.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
            experiment.fit(
                teacher, *tasks[0].train, batch_size=128, epochs=2, verbose=trials.verbose
            )
        trunk.trainable = False
        model = kc.ConceptorSequential(
            [keras.Input(shape), trunk, kc.RidgeHead(data.num_classes, l2=0.1)]
        )
        # There is nothing to fit, so each task is one call of model.consolidate(x, y).
        results = kc.scenarios.run(
            model, tasks, checkpoint=folder, verbose=trials.verbose, progress=trials.progress
        )
        scores = experiment.predict(model, data.x_test)
        return {**results.to_dict(), "accuracy": kc.scenarios.accuracy(scores, data.y_test)}

    trials.compare(
        {
            "ridge": functools.partial(learn, "convolution"),
            "ridge_dense": functools.partial(learn, "dense"),
            "ridge_first_task": functools.partial(learn, "first_task"),
        },
        filters=FLAGS.filters,
    )
    trials.finish()


if __name__ == "__main__":
    experiment.start(main)
