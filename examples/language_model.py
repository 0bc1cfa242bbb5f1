"""distilgpt2 learns bank customers' queries with LoRA, and keeps its English with no old data.

`--data` is a folder with `train.csv` and `test.csv` that have a column `text`, such as Banking77
(Casanueva and others, 2020), from PolyAI-LDN/task-specific-datasets on GitHub. `--old_text` is a
folder of `.txt` files in ordinary English, such as the State of the Union addresses in
stdlib-js/datasets-sotu. It only measures forgetting: training never sees it.

It needs two extras: pip install ".[hub,pretrained]"
"""

import argparse
import re
import sys
from pathlib import Path

import keras
import numpy as np

import keras_conceptor as kc

PRESET, STEPS, RATE, BATCH_SIZE = "hf://distilbert/distilgpt2", 40, 0.005, 16
NEW_LENGTH, OLD_LENGTH = 24, 48
ADAPTED = ["query", "value", "feedforward_output_dense"]
Texts = dict[str, list[str]]


def read(folder: Path, old_text: Path, validate: bool = False) -> Texts:
    """With `validate`, a sixth of the training queries and every fourth file are the tests."""
    rng = np.random.default_rng(0)
    train, test = (
        rng.permutation(kc.scenarios.read_table(folder / name, "text")["text"]).tolist()
        for name in ("train.csv", "test.csv")
    )
    held_out, train = train[: len(train) // 6], train[len(train) // 6 :]
    files = sorted(old_text.glob("*.txt"))
    passages = [
        passage
        for index, file in enumerate(files)
        if (index % 4 == 3) == validate
        # Each starts with a sentence, and is long enough to need no padding.
        for passage in re.findall(
            rf"(?<=\. )[A-Z](?:\S*\s+){{{OLD_LENGTH}}}", file.read_text(encoding="utf-8")
        )
    ]
    if not (passages and train and test):
        raise ValueError("There is too little text in `--data` or `--old_text`.")
    new = (held_out if validate else test)[:192]
    return {"train": train, "new": new, "old": rng.permutation(passages)[:64].tolist()}


def load(
    preset: str = PRESET, rate: float = RATE, weight_decay: float | None = None
) -> keras.Model:
    try:
        import keras_hub
    except ImportError as error:
        sys.exit(f"{error}\n\n{__doc__}")
    model = keras_hub.models.CausalLM.from_preset(preset)
    model.backbone.enable_lora(8, target_layer_names=ADAPTED)
    for weight in model.trainable_weights:  # An adapter's file has no room for biases.
        weight.trainable = weight.name.startswith("lora_")
    schedule = keras.optimizers.schedules.CosineDecay(rate, STEPS)
    model.compile(
        keras.optimizers.Adam(schedule, weight_decay=weight_decay),
        weighted_metrics=[],
        sampler="random",
    )
    return model


def expect(model: keras.Model, kind: str) -> None:
    """A query ends. A passage of ordinary text is cut off."""
    model.preprocessor.sequence_length = NEW_LENGTH if kind == "new" else OLD_LENGTH
    model.preprocessor.add_end_token = kind == "new"


def remember(model: keras.Model) -> None:
    """The model writes some text, and is protected on that."""
    expect(model, "old")
    prompts = [""] * 128
    own_text = [
        text
        for start in range(0, len(prompts), 32)
        for text in model.generate(prompts[start : start + 32], max_length=OLD_LENGTH)
    ]
    kc.protect(model, in_place=True)
    model.consolidate(own_text, verbose=0)


def learn(model: keras.Model, texts: Texts, seed: int = 0) -> None:
    expect(model, "new")
    order = np.random.default_rng(seed).permutation(len(texts["train"]))
    chosen = [texts["train"][row] for row in np.resize(order, STEPS * BATCH_SIZE)]
    model.fit(chosen, batch_size=BATCH_SIZE, shuffle=False, verbose=0)


def losses(model: keras.Model, texts: Texts) -> dict[str, float]:
    """In nats per token. Keras's own mean counts the padding as tokens with no loss."""
    found = {}
    for name in ("new", "old"):
        expect(model, name)
        real = keras.ops.convert_to_numpy(model.preprocessor(texts[name])[2]).mean()
        found[name] = float(model.evaluate(texts[name], batch_size=8, verbose=0) / real)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--old_text", type=Path, default=Path("speeches"))
    parser.add_argument("--preset", default=PRESET, help="A KerasHub preset, or its folder.")
    parser.add_argument("--output", type=Path, default=Path("saved_models"))
    options = parser.parse_args()
    try:
        texts = read(options.data, options.old_text)
    except (OSError, ValueError) as error:
        sys.exit(f"{error}\n\n{__doc__}")
    options.output.mkdir(parents=True, exist_ok=True)
    keras.utils.set_random_seed(0)

    model = load(options.preset)
    print("Losses before:", losses(model, texts), flush=True)
    remember(model)
    learn(model, texts)
    print("Losses after:", losses(model, texts))
    print("It writes:", repr(model.generate("My card", max_length=NEW_LENGTH)))
    model.backbone.save_lora_weights(options.output / "language_model.lora.h5")


if __name__ == "__main__":
    main()
