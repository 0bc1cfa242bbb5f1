"""What happens to each weight when a new task is learned."""

import math
from dataclasses import dataclass
from typing import Any

import keras

from keras_conceptor import _display
from keras_conceptor.layers import ConceptorMemory, RidgeHead, TaskHeads
from keras_conceptor.layers.site import Site
from keras_conceptor.training import structure, tasks


@dataclass(frozen=True)
class LayerStatus:
    """`status` is "protected", "frozen", "free" or "head"."""

    name: str
    kind: str
    status: str
    parameters: int
    detail: str


class Summary(list[LayerStatus]):
    """One entry for each layer with weights. It prints as a table."""

    def __repr__(self) -> str:
        rows = [(x.name, x.kind, x.status, f"{x.parameters:,}", x.detail) for x in self]
        return _display.table(("Layer", "Type", "Status", "Weights", "Detail"), rows)


def summary(model: keras.Model) -> Summary:
    """Says of each layer whether it is protected, frozen or free during the next new task."""
    will_freeze = not tasks.progress_of(model).finished and structure.freezes(model)
    rows = Summary()

    def add(item: Any, status: str, detail: str = "") -> None:
        weights = getattr(item, "variables", [item])
        weights = [item.kernel, item.bias] if status == "head" else weights
        size = sum(math.prod(weight.shape) for weight in weights if "seed" not in weight.name)
        rows.append(LayerStatus(item.name, type(item).__name__, status, size, detail))

    for memory in structure.layers_of(model, ConceptorMemory):
        layer = memory.protected_layer()
        add(layer, "protected" if layer.trainable else "frozen", _describe(memory.sites))
    for item in (*structure.unguarded_layers(model), *structure.loose_weights(model)):
        if not item.trainable:
            add(item, "frozen")
        elif will_freeze:
            add(item, "frozen", "once the first task is consolidated")
        else:
            add(item, "free", "nothing protects it")
    for heads in structure.layers_of(model, TaskHeads):
        add(heads, "head", "one per task; finished ones are frozen")
    for ridge in structure.layers_of(model, RidgeHead):
        add(ridge, "head", "solved from all tasks")
    return rows


def _describe(sites: list[Site]) -> str:
    ranks = {layout.rank for site in sites for layout in site.layouts.values()} - {None}
    form = "full" if not ranks else "diagonal" if ranks == {0} else "low-rank"
    size = sum(site.size_in_bytes() for site in sites) / 2**20
    return f"{type(sites[0].method).__name__}, {form} memory, {size:.1f} MiB"
