"""Table 1 of the paper: ten yes-or-no tasks on the same images, scored by the largest head."""

import functools
from pathlib import Path
from typing import Any

import keras

import keras_conceptor as kc
from keras_conceptor.scenarios import experiment
from keras_conceptor.scenarios.experiment import FLAGS, app, flags

flags.DEFINE_integer("epochs", 9, "Epochs per task, and in all for joint training.", lower_bound=1)
flags.DEFINE_integer("width", 400, "Neurons in each hidden layer.", lower_bound=1)
BATCH_SIZE, RATE, GAMMA, L2, PROBES = 128, 2e-3, 0.1, 2e-4, 32


def build(inputs: int, method: Any, aperture: float) -> keras.Model:
    model = kc.ConceptorSequential([keras.Input((inputs,))])
    for _ in range(2):
        model.add(keras.layers.Dense(FLAGS.width, "relu", kernel_regularizer=method))
        model.add(kc.ConceptorMemory(aperture))
    model.add(kc.TaskHeads(1, l2=L2, rate_factor=1))
    return model


def freeze_hidden_layers(model: keras.Model, task: int) -> None:
    for layer in model.layers[:-1]:
        layer.trainable = False


def main(_: list[str]) -> None:
    trials = experiment.Experiment("one_vs_all_mnist")
    data = trials.data.flat().standardized()
    inputs = data.x_train.shape[1]
    fit_options = {"epochs": FLAGS.epochs, "batch_size": BATCH_SIZE, "verbose": trials.verbose}

    def adam() -> keras.Optimizer:
        return experiment.cosine_adam(RATE, FLAGS.epochs, len(data.x_train), BATCH_SIZE)

    def learn(
        method: Any, aperture: float, seed: int, folder: Path, after_task: Any = None
    ) -> dict[str, Any]:
        model = build(inputs, method, aperture)
        model.compile(adam(), keras.losses.BinaryCrossentropy(from_logits=True))
        tasks = kc.scenarios.one_vs_all(data)
        results = kc.scenarios.run(
            model, tasks, checkpoint=folder, seed=seed, after_task=after_task, **fit_options
        )
        if seed == 0 and isinstance(method, kc.ConceptorRegularizer) and not after_task:
            print(kc.capacity(model))
            kc.capacity(model).plot(trials.output / "one_vs_all_capacity.png")
            model.export(trials.output / "one_vs_all_mnist")
        accuracy = kc.scenarios.largest_head_accuracy(model, data.x_test, data.y_test)
        return {**results.to_dict(), "accuracy": accuracy}

    def joint(seed: int, folder: Path) -> dict[str, Any]:
        hidden = [keras.layers.Dense(FLAGS.width, "relu") for _ in range(2)]
        model = keras.Sequential(
            [keras.Input((inputs,)), *hidden, keras.layers.Dense(data.num_classes)]
        )
        model.compile(adam(), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        model.fit(data.x_train, data.y_train, **fit_options)
        return {
            "accuracy": kc.scenarios.accuracy(model.predict(data.x_test, verbose=0), data.y_test)
        }

    cab, no_penalty = kc.ConceptorAidedBackprop(), kc.ConceptorRegularizer(gamma=0, l2=0)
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
    )
    trials.finish(show_tasks=False)


if __name__ == "__main__":
    app.run(main)
