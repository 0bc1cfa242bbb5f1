"""Plots accuracy and capacity over 50 permuted tasks, from the JSON that `accuracy.py` saved."""

import json
import sys
from pathlib import Path

import numpy as np

from keras_conceptor import _display

RESULTS = Path(__file__).parent / "results" / "permuted_50.json"


def main(picture: Path) -> None:
    report = json.loads(RESULTS.read_bytes())
    figure, (scores, capacity) = _display.panels(2)
    for method, entry in report.items():
        if rows := entry["runs"][0].get("rows"):
            counts = np.arange(1, len(rows) + 1)
            means = [np.mean(row[:count]) for count, row in zip(counts, rows, strict=True)]
            scores.plot(counts, means, label=f"{method}: mean of all tasks so far")
            if method == "two_sided":
                scores.plot(counts, np.diagonal(rows), ":", label=f"{method}: newest task")
    for layer, quotas in report["two_sided"]["runs"][0]["capacity"].items():
        capacity.plot([int(task) + 1 for task in quotas], list(quotas.values()), label=layer)
    scores.set(xlabel="tasks learned", ylabel="accuracy (%)")
    capacity.set(xlabel="tasks learned", ylabel="share of the layer taken", ylim=(0, 1))
    scores.legend()
    capacity.legend()
    _display.save(figure, picture)


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "permuted_50.png"))
