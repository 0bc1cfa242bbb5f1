"""distilgpt2 learns bank customers' queries with LoRA, and keeps its English with no old data.

`--data` is a folder with `train.csv` and `test.csv` that have a column `text`, such as Banking77
(Casanueva and others, 2020), from PolyAI-LDN/task-specific-datasets on GitHub. `--old_text` is a
folder of `.txt` files in ordinary English, such as the State of the Union addresses in
stdlib-js/datasets-sotu. It only measures forgetting: no method sees it.

It needs two extras: pip install ".[hub,pretrained]"
"""

import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # TensorFlow reads it when imported.

import keras
import numpy as np
from harness import experiment
from harness.experiment import FLAGS, flags

import keras_conceptor as kc
from keras_conceptor import _display, _files

flags.DEFINE_string("old_text", None, "A folder of .txt files on which to measure forgetting.")
flags.DEFINE_string("preset", "hf://distilbert/distilgpt2", "A KerasHub preset, or its folder.")
flags.DEFINE_integer("steps", 40, "Training steps, of 16 texts each.", lower_bound=1)
flags.DEFINE_float("rate", 0.005, "The first learning rate.", lower_bound=0)
flags.DEFINE_integer("samples", 128, "Texts that the model writes to remember.", lower_bound=1)
flags.DEFINE_integer("tests", 64, "Old passages to test on; thrice as many new.", lower_bound=1)
BATCH_SIZE, RANK, NEW_LENGTH, OLD_LENGTH = 16, 8, 24, 48
LOWER_RATE, SHARES = 0.5, (0.85, 0.7, 0.55)
ADAPTED = ["query", "value", "feedforward_output_dense"]
Texts = dict[str, list[str]]
Run = dict[str, Any]


def read() -> Texts:
    """With `--validate`, a sixth of the training queries and every fourth file are the tests."""
    rng, folder = np.random.default_rng(0), Path(FLAGS.data or "banking77").expanduser()
    train, test = (
        rng.permutation(kc.scenarios.read_table(folder / name, "text")["text"]).tolist()
        for name in ("train.csv", "test.csv")
    )
    held_out, train = train[: len(train) // 6], train[len(train) // 6 :]
    files = sorted(Path(FLAGS.old_text or "speeches").expanduser().glob("*.txt"))
    passages = [
        passage
        for index, file in enumerate(files)
        if (index % 4 == 3) == FLAGS.validate
        # Each starts with a sentence, and is long enough to need no padding.
        for passage in re.findall(
            rf"(?<=\. )[A-Z](?:\S*\s+){{{OLD_LENGTH}}}", file.read_text(encoding="utf-8")
        )
    ]
    if not (passages and train and test):
        raise ValueError("There is too little text in `--data` or `--old_text`.")
    new = (held_out if FLAGS.validate else test)[: 3 * FLAGS.tests]
    return {"train": train, "new": new, "old": rng.permutation(passages)[: FLAGS.tests].tolist()}


def load(rate: float) -> keras.Model:
    try:
        import keras_hub
    except ImportError as error:
        sys.exit(f"{error}\n\n{__doc__}")
    model = keras_hub.models.CausalLM.from_preset(FLAGS.preset)
    model.backbone.enable_lora(RANK, target_layer_names=ADAPTED)
    for weight in model.trainable_weights:  # An adapter's file has no room for biases.
        weight.trainable = weight.name.startswith("lora_")
    schedule = keras.optimizers.schedules.CosineDecay(rate, FLAGS.steps)
    model.compile(keras.optimizers.Adam(schedule), weighted_metrics=[], sampler="random")
    return model


def expect(model: keras.Model, kind: str) -> None:
    """A query ends. A passage of ordinary text is cut off."""
    model.preprocessor.sequence_length = NEW_LENGTH if kind == "new" else OLD_LENGTH
    model.preprocessor.add_end_token = kind == "new"


def remember(model: keras.Model) -> None:
    """All that protection takes."""
    expect(model, "old")
    prompts = [""] * FLAGS.samples
    own_text = [
        text
        for start in range(0, len(prompts), 32)
        for text in model.generate(prompts[start : start + 32], max_length=OLD_LENGTH)
    ]
    kc.protect(model, in_place=True)
    model.consolidate(own_text, verbose=0)


def learn(model: keras.Model, texts: Texts, seed: int) -> float:
    """Returns the processor time of a usual step."""
    expect(model, "new")
    order = np.random.default_rng(seed).permutation(len(texts["train"]))
    chosen = [texts["train"][row] for row in np.resize(order, FLAGS.steps * BATCH_SIZE)]
    times = [time.process_time()]
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: times.append(time.process_time())
    )
    model.fit(chosen, batch_size=BATCH_SIZE, shuffle=False, callbacks=[clock], verbose=0)
    return float(np.median(np.diff(times)))


def losses(model: keras.Model, texts: Texts) -> dict[str, float]:
    """In nats per token. Keras's own mean counts the padding as tokens with no loss."""
    found = {}
    for name in ("new", "old"):
        expect(model, name)
        real = keras.ops.convert_to_numpy(model.preprocessor(texts[name])[2]).mean()
        found[name] = float(model.evaluate(texts[name], batch_size=8, verbose=0) / real)
    return found


def run(method: str, seed: int, texts: Texts, output: Path) -> Run:
    keras.utils.set_random_seed(seed)
    model = load(FLAGS.rate * (LOWER_RATE if method == "lower_rate" else 1))
    if method == "before":
        return losses(model, texts)
    result: Run = {}
    if method == "protected":
        began = time.process_time()
        remember(model)
        result["remember_seconds"] = time.process_time() - began
    result["step_seconds"] = learn(model, texts, seed)
    result |= losses(model, texts)
    if method == "protected":
        model.backbone.save_lora_weights(output / "language_model.lora.h5")
        print("It writes:", repr(model.generate("My card", max_length=NEW_LENGTH)))
    if method == "plain":
        factors = [(w, w.numpy()) for w in model.trainable_weights if w.name == "lora_kernel_b"]
        result["scaled"] = []
        for share in SHARES:
            for weight, trained in factors:
                weight.assign(share * trained)
            result["scaled"].append(losses(model, texts))
    return result


def report(runs: dict[str, Run], seed: int) -> None:
    """A rival's rise at the protected model's gain is interpolated between its settings."""
    before = runs["before"]
    plain, lower, ours = (runs.get(f"{x} {seed}") for x in ("plain", "lower_rate", "protected"))
    scaled = plain["scaled"] if plain else []
    named = {"Before": before, "Plain LoRA": plain, f"{LOWER_RATE:g} of the rate": lower}
    named |= {f"{x:g} of the adapter": each for x, each in zip(SHARES, scaled, strict=False)}
    if plain and ours:
        for name, settings in (("Lower rate", [lower] if lower else []), ("Scaled", scaled)):
            curve = sorted((each["new"], each["old"]) for each in (before, plain, *settings))
            old = np.interp(ours["new"], *np.transpose(curve))
            named[f"{name}, same gain"] = {"new": ours["new"], "old": old} if settings else None
    rows = []
    for name, each in (named | {"Protected": ours}).items():
        if each:
            gain, rise = before["new"] - each["new"], each["old"] - before["old"]
            step = f"{each['step_seconds']:.2f}" if "step_seconds" in each else ""
            rows.append((name, *(f"{x:.3f}" for x in (each["new"], gain, each["old"], rise)), step))
    header = (f"Seed {seed}", "New text", "Gain", "Old text", "Rise", "Seconds a step")
    print(f"\n{_display.table(header, rows)}")


def main(_: list[str]) -> None:
    methods = ["plain", "lower_rate", "protected"]
    if unknown := sorted(set(FLAGS.methods or ()) - set(methods)):
        sys.exit(f"Unknown --methods {unknown}. Choose from {methods}.")
    try:
        texts, output = read(), _files.output_path(FLAGS.output, folder=True)
        path = _files.output_path(FLAGS.json or output / "language_model.json", folder=False)
        saved = json.loads(path.read_bytes()) if path.exists() and not FLAGS.fresh else {}
    except (OSError, ValueError) as error:
        sys.exit(f"{error}\n\n{__doc__}")
    experiment.logging.set_verbosity(experiment.logging.WARNING)  # Downloading is chatty.
    output.mkdir(parents=True, exist_ok=True)
    names = ("data", "old_text", "preset", "steps", "rate", "samples", "tests", "validate")
    settings = {name: FLAGS[name].value for name in names} | {"backend": keras.backend.backend()}
    runs = saved["runs"] if saved.get("settings") == settings else {}
    for seed in range(FLAGS.seeds):
        for method in ("before", *(FLAGS.methods or methods)):
            if (key := method if method == "before" else f"{method} {seed}") not in runs:
                print(f"{method}, seed {seed}", flush=True)
                runs[key] = run(method, seed, texts, output)
                _files.write_json(path, {"settings": settings, "runs": runs})
                keras.utils.clear_session()
        report(runs, seed)
    print(f"Results: {path}")


if __name__ == "__main__":
    experiment.start(main)
