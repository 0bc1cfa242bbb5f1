"""An ImageNet ResNet-18 at 224×224 learns new classes of photographs, a folder at a time.

`--data` has a folder for each step (`0`, `1`, `2`, ...), and in that a folder of images for each of
its classes. A third of the images are held out. The weights are those of `timm/resnet18.a1_in1k`
(Wightman, Touvron and Jégou, "ResNet strikes back", 2021), which need the `pretrained` extra.
"""

import argparse
import functools
import sys
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

import keras_conceptor as kc

MEAN, DEVIATION = 255 * np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], "float32")


def read(folder: Path, first_label: int, size: int) -> tuple[Any, Any, int]:
    """Training and held-out images, and the number of classes. A folder's labels start at 0."""
    parts = keras.utils.image_dataset_from_directory(
        folder,
        image_size=(size, size),
        validation_split=1 / 3,
        subset="both",
        seed=0,
        verbose=False,
    )
    train, held = (x.map(lambda x, y: ((x - MEAN) / DEVIATION, y + first_label)) for x in parts)
    return train, held, len(parts[0].class_names)


def build(classes: int, size: int) -> keras.Model:
    try:
        import keras_hub
    except ImportError:
        sys.exit('This example needs the `pretrained` extra: pip install ".[pretrained]"')
    preset = "hf://timm/resnet18.a1_in1k"
    backbone = keras_hub.models.Backbone.from_preset(preset, image_shape=(size, size, 3))
    for layer in backbone.layers:
        layer.trainable = False
    features = layers.GlobalAveragePooling2D()(backbone.output)
    return keras.Model(backbone.input, layers.Dense(classes, "softmax")(features))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--tuned", action="store_true", help="Train the last stage too.")
    parser.add_argument("--retrain", action="store_true", help="Train on everything, to compare.")
    options = parser.parse_args()
    keras.utils.set_random_seed(0)

    steps: list[tuple[Any, Any, int]] = []
    while (folder := options.data.expanduser() / str(len(steps))).is_dir():
        steps.append(read(folder, sum(count for _, _, count in steps), options.size))
    if len(steps) < 2:
        sys.exit(f"There are no folders '0' and '1' in '{options.data}'.\n\n{__doc__}")
    trains, helds, counts = zip(*steps, strict=True)
    quiet = {"epochs": options.epochs, "verbose": 0, "shuffle": False}

    def ready(model: keras.Model, is_tuned: bool = options.tuned) -> keras.Model:
        optimizer = keras.optimizers.Adam(1e-4 if is_tuned else 1e-2)
        model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
        return model

    def trained(classes: int, data: Any) -> keras.Model:
        model = build(classes, options.size)
        if options.tuned:  # A random head would wreck the backbone, so it goes first.
            ready(model, False).fit(data, **{**quiet, "epochs": 1})
            for layer in model.layers:
                if layer.name.startswith("stack3") and isinstance(layer, layers.Conv2D):
                    layer.trainable = True
        ready(model).fit(data, **quiet)
        return model

    def joined(parts: Any) -> Any:
        return functools.reduce(lambda a, b: a.concatenate(b), parts)

    if options.retrain:
        model = trained(sum(counts), joined(trains).unbatch().shuffle(1024).batch(32))
    else:
        model = ready(kc.protect(trained(counts[0], trains[0])))
        model.consolidate(trains[0], verbose=0)  # The first folder is not needed after this.
        for step in range(1, len(steps)):
            model = kc.add_classes(model, counts[step])
            # A folder is shuffled in each epoch, so the review needs held-out images of both sides.
            held = {"validation_data": helds[step], "old": joined(helds[:step])}
            print(kc.update(model, trains[step], **held, **quiet))
    print(f"Accuracy on all classes: {model.evaluate(joined(helds), verbose=0)[1]:.1%}")


if __name__ == "__main__":
    main()
