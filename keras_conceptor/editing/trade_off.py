"""What each share of an update gives on the new data, and costs on the old."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_conceptor import _display, _files
from keras_conceptor.editing.undo import blend
from keras_conceptor.protection import structure
from keras_conceptor.reviewing.drift import drift


@dataclass(frozen=True, repr=False)
class TradeOff(_display.Tabular):
    """For each share, the loss on the new data and the share of old predictions that changed."""

    shares: list[float]
    losses: list[float]
    changed: list[float]

    def cells(self) -> _display.Cells:
        points = zip(self.shares, self.losses, self.changed, strict=True)
        rows = [(f"{share:g}", f"{loss:.4g}", f"{changed:.1%}") for share, loss, changed in points]
        return ("Share", "Loss on new data", "Old predictions changed"), rows

    def plot(self, path: _files.PathLike | None = None) -> Any:
        """A matplotlib figure; saved if given a path."""
        figure, (axes,) = _display.panels(1)
        percent = [100 * each for each in self.changed]
        axes.plot(percent, self.losses, marker="o")
        for share, *point in zip(self.shares, percent, self.losses, strict=True):
            axes.annotate(f"{share:g}", point, (5, 5), textcoords="offset points")
        axes.set(xlabel="old predictions changed (%)", ylabel="loss on new data")
        axes.set(title="By the share of the update that is kept")
        return _display.save(figure, path)


def trade_off(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    old_x: Any = None,
    shares: Sequence[float] = (0, 0.2, 0.4, 0.6, 0.8, 1),
) -> TradeOff:
    """Tries `blend` with each share, and leaves the weights as they were.

    Args:
        model: A compiled model that has trained since its last `consolidate`.
        x, y: New data, as for `evaluate`; best held out.
        old_x: As `x` of `drift`.
        shares: The shares to try.

    Returns:
        For each share, the loss on the new data and `.changed`. Its `.plot(path)` draws them.
    """
    values = [(weight, np.array(weight)) for weight in structure.variables_of(model)]
    losses, changed = [], []
    try:
        for share in shares:
            blend(model, share)
            losses.append(float(model.evaluate(x, y, verbose=0, return_dict=True)["loss"]))
            changed.append(drift(model, old_x).changed)
    finally:
        for weight, value in values:
            weight.assign(value)
    return TradeOff(list(shares), losses, changed)
