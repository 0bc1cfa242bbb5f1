"""Prints the table of all methods on all benchmarks, from the JSON that `accuracy.py` saved."""

import json
import sys
from pathlib import Path
from typing import Any

from keras_conceptor import _display

METHODS = ("two_sided", "joint", "finetune", "last_layer", "ewc", "lwf", "gpm")


def cell(entry: dict[str, Any] | None) -> str:
    if entry is None:
        return "not run"
    spread = "" if entry["std"] is None else f" ± {entry['std']:.2f}"
    return f"{entry['accuracy']:.2f}{spread} ({len(entry['runs'])})"


def main(folder: Path) -> None:
    reports = {path.stem: json.loads(path.read_bytes()) for path in sorted(folder.glob("*.json"))}
    methods = [each for each in METHODS if any(each in report for report in reports.values())]
    rows = [
        (name, *(cell(report.get(each)) for each in methods)) for name, report in reports.items()
    ]
    print(_display.table(("Benchmark", *methods), rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "results")
