"""How much room each layer has left."""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_conceptor import _display, _files
from keras_conceptor.protection import structure
from keras_conceptor.protection.loading import opened
from keras_conceptor.state.matrix_site import MatrixSite


@dataclass(frozen=True)
class LayerCapacity:
    """One protected matrix.

    Attributes:
        side: Where its method runs out of room: "input" or "output".
        spectrum: The eigenvalues of the conceptor of the used space, largest first.
        history: By task, the spectrum after that task at 128 evenly spaced ranks. It holds 16
            tasks at most, spread over the sequence.
    """

    name: str
    side: str
    spectrum: np.ndarray
    history: dict[int, np.ndarray]

    @property
    def quota(self) -> float:
        """The share of the space that is taken, from 0 to 1."""
        return float(self.spectrum.mean())

    @property
    def free(self) -> int:
        """The number of directions that are less than half taken."""
        return int(np.sum(self.spectrum < 0.5))


class CapacityReport(_display.Tabular, dict[str, LayerCapacity]):
    """Each protected layer by name. It prints as a table."""

    def cells(self) -> _display.Cells:
        rows = [
            (name, layer.side, len(layer.spectrum), layer.free, f"{layer.quota:.0%}")
            for name, layer in self.items()
        ]
        return ("Layer", "Side", "Directions", "Free", "Used"), rows

    def plot(self, path: _files.PathLike | None = None) -> Any:
        """A matplotlib figure of each layer's spectrum, task by task; saved if given a path."""
        figure, panels = _display.panels(len(self))
        for axes, layer in zip(panels, self.values(), strict=True):
            for task, spectrum in layer.history.items():
                ranks = np.linspace(1, len(layer.spectrum), len(spectrum))
                colour = _display.shade(task / max(max(layer.history), 1))
                axes.plot(ranks, spectrum, color=colour, label=str(task))
            axes.set(title=layer.name, xlabel=f"{layer.side} direction", ylim=(-0.02, 1.02))
        panels[0].set(ylabel="share taken")
        if panels[0].lines:
            panels[0].legend(title="after task", fontsize="x-small", ncols=2)
        return _display.save(figure, path)


def capacity(model: keras.Model) -> CapacityReport:
    """How full each protected layer is after the finished tasks.

    Returns:
        A dict by layer, of `.quota` (the share that is used), `.free`, `.spectrum` and `.history`.
        Its `.plot(path)` draws the spectra, task by task.
    """
    if structure.sites_of(model):
        opened(model)
    return CapacityReport(
        (name, LayerCapacity(name, site.method.side, site.used_spectrum(), site.history))
        for name, site in structure.named_sites(model).items()
        if isinstance(site, MatrixSite)
    )
