"""The flags that the examples and benchmarks share. They need the `examples` extra."""

import os
import sys
from collections.abc import Callable

from keras_conceptor import _checks

app = _checks.optional_module("absl.app", "examples")
flags = _checks.optional_module("absl.flags", "examples")
logging = _checks.optional_module("absl.logging", "examples")
FLAGS = flags.FLAGS

flags.DEFINE_string(
    "data",
    os.environ.get("KERAS_CONCEPTOR_DATA"),
    "A folder of IDX files or of class folders, an .npz, tfds:NAME, or sample.",
)
flags.DEFINE_integer("seeds", 1, "The number of runs, with seeds from 0.", lower_bound=1)
flags.DEFINE_string("json", None, "Where to write the results; by default in --output.")
flags.DEFINE_string("output", "saved_models", "The folder for exports, plots and checkpoints.")
flags.DEFINE_list("methods", None, "The methods to run; by default all.")
flags.DEFINE_bool("validate", False, "Test on a sixth of the training data, to choose settings.")
flags.DEFINE_bool("fresh", False, "Start again, even if a run with these settings was saved.")
flags.DEFINE_bool("progress", True, "Show the progress of training.")
flags.DEFINE_enum("strategy", "default", ["default", "gpu", "tpu"], "Train on all GPUs or a TPU.")
flags.DEFINE_bool("epoch_log", False, "Print a line per epoch when the output is not a terminal.")
flags.DEFINE_integer("data_size", None, "The side to which to resize images.", lower_bound=1)
flags.DEFINE_float("data_scale", None, "What to divide the inputs by; by default 255 for pixels.")
flags.DEFINE_string("data_prefix", None, "Which of several IDX sets in a folder to read.")
flags.DEFINE_string("data_background", "white", "The colour behind transparent images.")


def start(main: Callable[[list[str]], None]) -> None:
    """Runs a script's `main` as `app.run` does, but refuses any word that no flag took."""

    def checked(arguments: list[str]) -> None:
        if arguments[1:]:
            sys.exit(
                f"No flag takes {arguments[1:]}. Write a switch as --name, --noname or "
                "--name=false, and a list with commas and no spaces."
            )
        try:
            main(arguments)
        except KeyboardInterrupt:
            print("\nStopped. Run it again, without --fresh, to go on.", file=sys.stderr)
            sys.exit(130)

    app.run(checked)
