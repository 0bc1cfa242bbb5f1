"""New classes with no task id at test time: a `RidgeHead` on fixed features.

The digits arrive two at a time, and the model must always choose among all that it has seen.
"""

import argparse
import sys

import keras
from keras import layers

import keras_conceptor as kc


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="tfds:mnist", help="A folder, an .npz, or `sample`.")
    options = parser.parse_args()
    try:
        data = kc.scenarios.load(options.data).with_channels()
    except (OSError, ValueError, kc.scenarios.DownloadError) as error:
        sys.exit(f"{error}\nGive a local copy with --data, or `sample` for the bundled digits.")
    keras.utils.set_random_seed(0)

    # Random filters know nothing about any class, and so favour none.
    model = kc.ConceptorSequential(
        [
            keras.Input(data.x_train.shape[1:]),
            layers.Conv2D(64, 5, activation="relu", trainable=False),
            layers.AveragePooling2D(4),
            layers.Flatten(),
            kc.RidgeHead(data.num_classes, l2=0.1),
        ]
    )

    # There is nothing to fit: `consolidate` solves the head for all the data so far.
    for task in kc.scenarios.split_by_class(data, len(data.classes) // 2, relabel=False):
        print(f"Learning {task.name}", flush=True)
        model.consolidate(*task.train, verbose=0)
    scores = model.predict(data.x_test, batch_size=500, verbose=0)
    print(f"Accuracy: {kc.scenarios.accuracy(scores, data.y_test):.2f}%")


if __name__ == "__main__":
    main()
