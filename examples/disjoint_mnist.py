"""Disjoint MNIST: learn the digits 0-4, then 5-9, with and without conceptor regularization.

It prints the accuracy after each task, plots it, and exports the protected model. It needs the
`examples` extra. If MNIST cannot be downloaded, it runs on the sample that the package bundles.
"""

import argparse
import os
import sys
import warnings
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # TensorFlow reads it when imported.

import keras
import numpy as np

import keras_conceptor as kc


def learn(
    data: kc.scenarios.Dataset, method: str, width: int = 400, epochs: int = 12, verbose: int = 0
) -> tuple[keras.Model, kc.scenarios.Results]:
    """`method` is "conceptor", or "finetune" for no protection."""
    tasks = kc.scenarios.split_by_class(data, 2)

    # Each hidden layer gets the regularizer and a memory. Each task gets its own head.
    model = kc.ConceptorSequential([keras.Input(data.x_train.shape[1:])])
    for _ in range(2):
        regularizer = kc.ConceptorRegularizer() if method == "conceptor" else None
        model.add(keras.layers.Dense(width, "relu", kernel_regularizer=regularizer))
        if regularizer:
            model.add(kc.ConceptorMemory(aperture=4.0))
    model.add(kc.TaskHeads(len(data.classes) // 2, rate_factor=1))

    # The schedule starts again with each task.
    steps = epochs * int(np.ceil(len(data.x_train) / 2 / 128))
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(2e-3, steps)),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )

    results = kc.scenarios.Results([task.name for task in tasks])
    for index, task in enumerate(tasks):
        x, y = task.train
        model.fit(x, y, batch_size=128, epochs=epochs, verbose=verbose)
        model.consolidate(x, verbose=verbose)  # The task's data is not needed after this.

        row: list[float | None] = [None] * len(tasks)
        for learned in range(index + 1):
            model.select_task(learned)
            row[learned] = 100 * model.evaluate(*tasks[learned].test, 1000, verbose=0)[1]
        results.rows.append(row)
    return model, results


def read(source: str) -> kc.scenarios.Dataset:
    try:
        return kc.scenarios.load(source).flat()
    except kc.scenarios.DownloadError as error:
        if source != "tfds:mnist":
            sys.exit(f"{error}\nGive a local copy with --data.")
        print(f"{error}\nRunning on the bundled MNIST sample instead; --data takes a local copy.")
        return kc.scenarios.load("sample").flat()
    except (OSError, ValueError) as error:
        sys.exit(str(error))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data",
        default=os.environ.get("KERAS_CONCEPTOR_DATA", "tfds:mnist"),
        help="A folder of IDX files or of class folders, an .npz, tfds:NAME, or `sample`.",
    )
    parser.add_argument("--output", type=Path, default=Path("saved_models"))
    parser.add_argument("--width", type=int, default=400)
    parser.add_argument("--epochs", type=int, default=12, help="For each task.")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    data, results = read(options.data), {}
    warnings.simplefilter("ignore", kc.UnguardedWeightsWarning)  # Fine-tuning is there to forget.

    for method in ("conceptor", "finetune"):
        print(f"\n{method}: accuracy (%) on {data.name}, after each task", flush=True)
        keras.utils.set_random_seed(0)
        verbose = int(sys.stdout.isatty())
        model, results[method] = learn(data, method, options.width, options.epochs, verbose)
        print(results[method])
        if method == "conceptor":
            print(kc.capacity(model))
            model.save(options.output / "disjoint_mnist.keras")
            model.export(options.output / "disjoint_mnist")

    kc.scenarios.plot(results, options.output / "disjoint_mnist.png", f"Disjoint {data.name}")
    print(f"\nThe plot, the model and its export are in {options.output}.")


if __name__ == "__main__":
    main()
