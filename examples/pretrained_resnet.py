"""An ImageNet ResNet-18 learns new tasks from a few images each, and keeps the first.

The weights are those of `timm/resnet18.a1_in1k` (Wightman, Touvron and Jégou, "ResNet strikes
back", 2021). KerasHub loads them, which needs the `pretrained` extra.
"""

import functools
import os
import sys
import warnings
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # TensorFlow reads it when imported.

import keras
import numpy as np
from harness import experiment
from harness.experiment import FLAGS, flags
from keras import layers

import keras_conceptor as kc

flags.DEFINE_integer("tasks", 3, "The number of tasks.", lower_bound=1)
flags.DEFINE_integer("classes", 10, "Classes per task.", lower_bound=2)
flags.DEFINE_integer("images", 50, "Training images per class.", lower_bound=1)
flags.DEFINE_integer("size", 64, "The side to which images are resized.", lower_bound=32)
flags.DEFINE_integer("epochs", 4, "Epochs per task.", lower_bound=1)
BATCH_SIZE, RATE = 32, 1e-4


def resnet18(shape: tuple[int, ...]) -> keras.Model:
    """A stock Keras model from images between 0 and 1 to 512 features."""
    try:
        import keras_hub
    except ImportError:
        sys.exit('This example needs the `pretrained` extra: pip install ".[pretrained]"')
    backbone = keras_hub.models.Backbone.from_preset("hf://timm/resnet18.a1_in1k")
    for layer in backbone.layers:
        # Frozen, as usual when there are few images: it keeps ImageNet's statistics.
        layer.trainable = not isinstance(layer, layers.BatchNormalization)
    mean, deviation = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
    return keras.Sequential(
        [
            keras.Input(shape),
            layers.Resizing(FLAGS.size, FLAGS.size),
            layers.Rescaling((1 / deviation).tolist(), (-mean / deviation).tolist()),
            backbone,
            layers.GlobalAveragePooling2D(),
        ]
    )


def main(_: list[str]) -> None:
    trials = experiment.Experiment("pretrained_resnet", default_data="tfds:cifar100")
    data = trials.data.with_channels()
    rows = [np.flatnonzero(data.y_train == c)[: FLAGS.images] for c in data.classes]
    few = np.concatenate(rows)
    data = kc.scenarios.Dataset(data.x_train[few], data.y_train[few], data.x_test, data.y_test)
    if len(data.classes) < FLAGS.tasks * FLAGS.classes:
        sys.exit(f"The data has {len(data.classes)} classes. Lower --tasks or --classes.")
    groups = np.reshape(data.classes[: FLAGS.tasks * FLAGS.classes], (FLAGS.tasks, -1)).tolist()
    tasks, shape = kc.scenarios.split_by_class(data, groups), data.x_train.shape[1:]

    def learn(protected: bool, seed: int, folder: Path) -> kc.scenarios.Results:
        trunk = resnet18(shape)
        if protected:
            # ImageNet's images are not at hand, so the first task to keep is the first one here.
            trunk = kc.protect(trunk, trained=False, budget_mb=2)
        model = kc.ConceptorSequential([keras.Input(shape), trunk, kc.TaskHeads(FLAGS.classes)])
        model.compile(
            experiment.cosine_adam(RATE, FLAGS.epochs, FLAGS.classes * FLAGS.images, BATCH_SIZE),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            metrics=["accuracy"],
        )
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
    settings = {
        name: FLAGS[name].value for name in ("tasks", "classes", "images", "size", "epochs")
    }
    trials.compare(
        {"two_sided": functools.partial(learn, True), "finetune": functools.partial(learn, False)},
        **settings,
    )
    trials.finish()


if __name__ == "__main__":
    experiment.start(main)
