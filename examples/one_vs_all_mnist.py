"""Table 1 of the paper: ten yes-or-no tasks on the same images, scored by the largest head."""

import functools
import os
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # TensorFlow reads it when imported.

import keras
import numpy as np
from harness import experiment
from harness.experiment import FLAGS, flags

import keras_conceptor as kc

flags.DEFINE_integer("epochs", 9, "Epochs per task, and in all for joint training.", lower_bound=1)
flags.DEFINE_integer("width", 800, "Neurons in each hidden layer.", lower_bound=1)
flags.DEFINE_enum("loss", "crossentropy", ["crossentropy", "squared"], "Squared aims at 1 and 0.")
flags.DEFINE_string("activation", "relu", "Of the hidden layers, by its name in Keras.")
flags.DEFINE_enum("optimizer", "adam", ["adam", "sgd"], "Its rate falls to 0 over each task.")
flags.DEFINE_float("rate", None, "The first learning rate; 0.002 for adam, 0.01 for sgd.", 0)
flags.register_validator(
    "activation", lambda name: hasattr(keras.activations, name), "not in Keras"
)
BATCH_SIZE, GAMMA, L2, PROBES = 128, 0.1, 2e-4, 32
OPTIMIZERS = {"adam": (keras.optimizers.Adam, 2e-3), "sgd": (keras.optimizers.SGD, 1e-2)}
SMALLER_FOR_THE_SAMPLE = {"width": 200, "epochs": 4}


def build(inputs: int, method: Any, aperture: float) -> keras.Model:
    model = kc.ConceptorSequential([keras.Input((inputs,))])
    for _ in range(2):
        model.add(keras.layers.Dense(FLAGS.width, FLAGS.activation, kernel_regularizer=method))
        model.add(kc.ConceptorMemory(aperture))
    model.add(kc.TaskHeads(1, l2=L2, rate_factor=1))
    return model


def freeze_hidden_layers(model: keras.Model, task: int) -> None:
    for layer in model.layers[:-1]:
        layer.trainable = False


def main(_: list[str]) -> None:
    trials = experiment.Experiment("one_vs_all_mnist")
    data = trials.data.flat().standardized()
    for name, value in SMALLER_FOR_THE_SAMPLE.items() if trials.on_sample else ():
        if FLAGS[name].using_default_value:
            print(f"On the sample, --{name} is {value} and not {FLAGS[name].value}, to save time.")
            FLAGS[name].value = value
    inputs, squared = data.x_train.shape[1], FLAGS.loss == "squared"
    fit_options = {"epochs": FLAGS.epochs, "batch_size": BATCH_SIZE, "verbose": trials.verbose}

    def optimizer() -> keras.Optimizer:
        kind, rate = OPTIMIZERS[FLAGS.optimizer]
        steps = FLAGS.epochs * -(-len(data.x_train) // BATCH_SIZE)
        return kind(keras.optimizers.schedules.CosineDecay(FLAGS.rate or rate, steps))

    def learn(
        method: Any, aperture: float, seed: int, folder: Path, after_task: Any = None
    ) -> dict[str, Any]:
        model = build(inputs, method, aperture)
        loss = "mse" if squared else keras.losses.BinaryCrossentropy(from_logits=True)
        model.compile(optimizer(), loss)
        tasks = kc.scenarios.one_vs_all(data)
        results = kc.scenarios.run(
            model,
            tasks,
            checkpoint=folder,
            seed=seed,
            after_task=after_task,
            metric=functools.partial(kc.scenarios.accuracy, threshold=0.5 if squared else 0.0),
            progress=trials.progress,
            **fit_options,
        )
        if seed == 0 and isinstance(method, kc.ConceptorRegularizer) and not after_task:
            print(kc.capacity(model))
            kc.capacity(model).plot(folder / experiment.OUTPUTS / "one_vs_all_capacity.png")
            model.export(folder / experiment.OUTPUTS / "one_vs_all_mnist")
        accuracy = kc.scenarios.largest_head_accuracy(model, data.x_test, data.y_test, data.classes)
        return {**results.to_dict(), "accuracy": accuracy}

    def joint(seed: int, folder: Path) -> dict[str, Any]:
        hidden = [keras.layers.Dense(FLAGS.width, FLAGS.activation) for _ in range(2)]
        model = keras.Sequential(
            [keras.Input((inputs,)), *hidden, keras.layers.Dense(data.num_classes)]
        )
        if squared:
            loss, y = "mse", np.eye(data.num_classes, dtype="float32")[data.y_train]
        else:
            loss, y = keras.losses.SparseCategoricalCrossentropy(from_logits=True), data.y_train
        model.compile(optimizer(), loss)
        experiment.fit(model, data.x_train, y, **fit_options)
        return {
            "accuracy": kc.scenarios.accuracy(experiment.predict(model, data.x_test), data.y_test)
        }

    cab, no_penalty = kc.ConceptorAidedBackprop(), kc.ConceptorRegularizer(gamma=0, l2=0)
    variations = [FLAGS[name] for name in ("loss", "activation", "optimizer", "rate")]
    trials.compare(
        {
            "joint": joint,
            "cab_6": functools.partial(learn, cab, 6.0),
            "cab_1e-7": functools.partial(learn, cab, 1e-7),
            "cab": functools.partial(learn, cab, 0.15),
            "last_layer": functools.partial(
                learn, no_penalty, 4.0, after_task=freeze_hidden_layers
            ),
            "conceptor": functools.partial(learn, kc.ConceptorRegularizer(GAMMA, L2, PROBES), 4.0),
        },
        epochs=FLAGS.epochs,
        width=FLAGS.width,
        **{flag.name: flag.value for flag in variations if flag.value != flag.default},
    )
    trials.finish(show_tasks=False)


if __name__ == "__main__":
    experiment.start(main)
