"""Prints the table of all methods on all benchmarks, from the JSON that `accuracy.py` saved."""

import json
import sys
from pathlib import Path
from typing import Any

from keras_conceptor import _display

METHODS = (
    "two_sided",
    "joint",
    "joint_plain_head",
    "finetune",
    "last_layer",
    "ewc",
    "lwf",
    "gpm",
    "gpm_gradient",
)


def cell(entry: dict[str, Any] | None) -> str:
    if entry is None:
        return ""
    if entry["std"] is None:
        return f"{entry['accuracy']:.2f} (1)"
    return f"{entry['accuracy']:.2f} ± {entry['std']:.2f} ({len(entry['runs'])})"


def main(folder: Path) -> None:
    reports = {path.stem: json.loads(path.read_bytes()) for path in sorted(folder.glob("*.json"))}
    rows = [
        (method, *(cell(report.get(method)) for report in reports.values()))
        for method in METHODS
        if any(method in report for report in reports.values())
    ]
    print(_display.table(("Method", *reports), rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "results")
