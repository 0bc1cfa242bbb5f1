"""Objects in scenes, described by the patches around them.

A Gaussian of whole scenes blurs objects that move about. One of patches, centred on them, does not.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from keras_conceptor.algebra import mixtures
from keras_conceptor.algebra.mixtures import Component

# Patches hold this share of the objects whole. They are of no use above this share of the scene.
_WHOLE, _LARGEST = 0.9, 0.6
# A scene gets no more objects than this.
_MOST = 16


class Layout(NamedTuple):
    """The size of a patch, and that of one cell of the model's output, in the scene's positions."""

    height: int
    width: int
    cell_height: int
    cell_width: int


@dataclasses.dataclass(frozen=True)
class Objects:
    """For each, its scene, its class, and its bounding box in cells: top, left, bottom, right."""

    scenes: np.ndarray
    labels: np.ndarray
    boxes: np.ndarray

    @classmethod
    def of(cls, classes: np.ndarray, are_pixels: bool) -> "Objects":
        """From the class of each cell, or -1. Pixels that touch are of one object."""
        found = []
        for scene, cells in enumerate(classes):
            marks = ndimage.label(cells >= 0, np.pad([[1]], 1, constant_values=are_pixels))[0]
            for mark, (down, across) in enumerate(ndimage.find_objects(marks), 1):
                own = cells[down, across][marks[down, across] == mark]
                box = (down.start, across.start, down.stop, across.stop)
                found.append((-len(own), scene, np.bincount(own).argmax(), *box))
        table = np.array(sorted(found), int).reshape(-1, 7)
        return cls(table[:, 1], table[:, 2], table[:, 3:])

    def layout(self, grid: tuple[int, ...], scene: tuple[int, ...]) -> Layout | None:
        """With a cell to spare on each side. `None` if the objects fill too much of a scene."""
        cell, rest = np.divmod(scene, grid)
        if not len(self.scenes) or rest.any():
            return None
        extent = np.quantile(self.boxes[:, 2:] - self.boxes[:, :2], _WHOLE, axis=0, method="lower")
        size = np.minimum(extent + 2, grid)
        return (
            Layout(*map(int, (*size * cell, *cell)))
            if size.prod() <= _LARGEST * np.prod(grid)
            else None
        )

    def cut(self, scenes: np.ndarray, layout: Layout) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Patches as rows, their classes, and how many objects each stands for.

        A scene gives only its largest object of each class, so that no statistic rests on it.
        """
        pairs = np.stack([self.scenes, self.labels], axis=1)
        _, chosen, counts = np.unique(pairs, axis=0, return_index=True, return_counts=True)
        size, cell = np.array(layout[:2]), np.array(layout[2:])
        corners = (self.boxes[chosen, :2] + self.boxes[chosen, 2:] - size // cell + 1) // 2 * cell
        rows = []
        for scene, corner in zip(self.scenes[chosen], corners, strict=True):
            down, across = (
                np.clip(a + np.arange(n), 0, most - 1)
                for a, n, most in zip(corner, size, scenes.shape[1:3], strict=True)
            )
            rows.append(scenes[scene][down[:, None], across].ravel())
        return np.array(rows, np.float32), self.labels[chosen], counts


def paste(
    scenes: np.ndarray,
    patches: list[Component],
    layout: Layout,
    per_scene: float,
    spread: float,
    bounds: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Puts objects at random cells of the scenes, in place. `bounds` are those of each channel."""
    count = int(np.ceil(len(scenes) * min(per_scene, _MOST)))
    masses = np.array([each.mass for each in patches]) + 1e-30
    drawn = mixtures.draw(patches, masses, count, spread, rng)[0].numbers
    drawn = np.clip(drawn.reshape(count, layout.height, layout.width, -1), *bounds)
    size, cell, whole = np.array(layout[:2]), np.array(layout[2:]), np.array(scenes.shape[1:3])
    # The cell that a patch has to spare may hang over the edge.
    corners = rng.integers(-1, (whole - size) // cell + 2, (count, 2)) * cell
    for index, (patch, corner) in enumerate(zip(drawn, corners, strict=True)):
        start, stop = np.maximum(corner, 0), np.minimum(corner + size, whole)
        inside = patch[tuple(map(slice, start - corner, stop - corner))]
        scenes[index % len(scenes)][tuple(map(slice, start, stop))] = inside
