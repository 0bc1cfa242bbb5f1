"""Split CIFAR-100: ten tasks of ten classes, on a convolutional net with batch normalization.

`benchmarks/accuracy.py --benchmark split_cifar100` runs joint training and the rivals on this net.
"""

import functools
import os
import warnings
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # TensorFlow reads it when imported.

import keras
from harness import experiment
from harness.experiment import FLAGS, flags
from keras import layers

import keras_conceptor as kc

flags.DEFINE_integer("tasks", 10, "The number of equal groups of classes.", lower_bound=1)
flags.DEFINE_integer("epochs", 6, "Epochs per task.", lower_bound=1)
BATCH_SIZE, RATE = 64, 1e-3


def stock_trunk(shape: tuple[int, ...]) -> keras.Model:
    trunk = keras.Sequential([keras.Input(shape)])
    for filters in (32, 64, 96):
        trunk.add(layers.Conv2D(filters, 3, padding="same"))
        trunk.add(layers.BatchNormalization(momentum=0.9))
        trunk.add(layers.ReLU())
        trunk.add(layers.MaxPooling2D())
    trunk.add(layers.Flatten())
    trunk.add(layers.Dropout(0.2))
    trunk.add(layers.Dense(256, "relu"))
    trunk.add(layers.Dropout(0.3))
    return trunk


def main(_: list[str]) -> None:
    trials = experiment.Experiment("split_cifar100", default_data="tfds:cifar100")
    data = trials.data.with_channels()
    tasks = kc.scenarios.split_by_class(data, FLAGS.tasks)
    shape = data.x_train.shape[1:]

    def learn(protected: bool, seed: int, folder: Path) -> kc.scenarios.Results:
        trunk = stock_trunk(shape)
        if protected:
            trunk = kc.protect(trunk, trained=False)
        heads = kc.TaskHeads(len(data.classes) // FLAGS.tasks)
        model = kc.ConceptorSequential([keras.Input(shape), trunk, heads])
        model.compile(
            experiment.cosine_adam(RATE, FLAGS.epochs, len(data.x_train) // len(tasks), BATCH_SIZE),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            metrics=["accuracy"],
        )
        print(kc.summary(model))
        return kc.scenarios.run(
            model,
            tasks,
            epochs=FLAGS.epochs,
            batch_size=BATCH_SIZE,
            checkpoint=folder,
            seed=seed,
            verbose=trials.verbose,
            progress=trials.progress,
        )

    # Fine-tuning is there to forget.
    warnings.simplefilter("ignore", kc.UnguardedWeightsWarning)
    trials.compare(
        {"two_sided": functools.partial(learn, True), "finetune": functools.partial(learn, False)},
        tasks=FLAGS.tasks,
        epochs=FLAGS.epochs,
    )
    trials.finish()


if __name__ == "__main__":
    experiment.start(main)
