"""Runs one benchmark: `python -m benchmarks NAME --data FOLDER`."""

import functools
import importlib
import sys
from types import ModuleType

from absl import app, logging

from benchmarks import methods, runner

#: Each of these has `JOBS`, which the methods of `methods.py` take.
JOB_SETS = ("users", "unlike", "new_classes", "periods", "encoders")
STUDIES = (
    *("taxonomy", "corrections", "reviews", "privacy"),
    *("merging", "language_model", "paper", "sequences"),
)
SPEED = ("update_cost", "ratios", "scaling", "avalanche")
FOLDERS = (
    dict.fromkeys(JOB_SETS, "jobs")
    | dict.fromkeys(STUDIES, "studies")
    | dict.fromkeys(SPEED, "speed")
)


def main(name: str, module: ModuleType, arguments: list[str]) -> None:
    if arguments[1:]:
        sys.exit(f"No flag takes {arguments[1:]}. Write a list with commas and no spaces.")
    logging.set_verbosity(logging.WARNING)  # Downloading and exporting are chatty.
    if name in JOB_SETS:
        scored = {each: functools.partial(methods.scores, each) for each in methods.METHODS}
        runner.compare(name, module.JOBS, scored, usual=["protected", "retrained", "tuned"])
    else:
        module.main()


if __name__ == "__main__":
    name = sys.argv.pop(1) if sys.argv[1:] else None
    if name not in FOLDERS:
        sys.exit(f"{__doc__}\nThe names are {', '.join(FOLDERS)}.")
    module = importlib.import_module(f"benchmarks.{FOLDERS[name]}.{name}")  # It may add flags.
    app.run(functools.partial(main, name, module))
