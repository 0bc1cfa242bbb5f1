"""What happens to each weight when a new task is learned, and what remembering costs."""

import collections
import math
import reprlib
from dataclasses import dataclass
from typing import Any

import keras

from keras_conceptor import _display
from keras_conceptor.layers import RidgeHead
from keras_conceptor.protection import freezing, structure
from keras_conceptor.protection.class_names import Public, public
from keras_conceptor.protection.loading import opened
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay.plan import Plan
from keras_conceptor.state.matrix_site import MatrixSite
from keras_conceptor.state.site import Site

_FEW = reprlib.Repr()
_FEW.maxlist, _FEW.maxstring = 12, 60


@dataclass(frozen=True)
class LayerStatus:
    """`status` is "protected", "frozen", "free" or "head". `size_mb` is that of its statistics."""

    name: str
    kind: str
    status: str
    parameters: int
    detail: str
    size_mb: float = 0.0


class Summary(_display.Tabular, list[LayerStatus]):
    """One entry for each layer with weights. It prints as a table.

    Attributes:
        examples: How many of the user's examples the model holds.
        size_mb: The size of all that is stored about finished tasks, those examples aside.
        plan: What the next `fit` will do to keep finished tasks.
        class_names: Those of the model.
    """

    examples, size_mb, plan = 0, 0.0, ""
    class_names: Public = None

    def cells(self) -> _display.Cells:
        rows = [
            (x.name, x.kind, x.status, f"{x.parameters:,}", f"{x.size_mb:.2f}", x.detail)
            for x in self
        ]
        return ("Layer", "Type", "Status", "Weights", "Memory (MiB)", "Detail"), rows

    def caption(self) -> str:
        held = f"{self.examples:,} of your examples" if self.examples else "no examples"
        size = f"The memory takes {self.size_mb:.1f} MiB in all."
        classes = self.class_names and f" Its classes are {_FEW.repr(self.class_names)}."
        return f"{size} The model holds {held}.{classes or ''} {self.plan}".rstrip()


def summary(model: keras.Model) -> Summary:
    """Says of each layer whether it is protected, frozen or free during the next new task.

    Returns:
        A list with each layer's `.name`, `.status`, `.detail` and `.size_mb`. The list's
        `.examples` is the number of examples that the model holds, and its `.plan` says what the
        next `fit` will do.
    """
    protection, rows = opened(model), Summary()
    will_freeze = not protection.progress.finished and freezing.freezes(model)

    def add(item: Any, status: str, detail: str = "", size: int = 0) -> None:
        weights = structure.variables_of(item) if isinstance(item, keras.Layer) else [item]
        count = sum(math.prod(w.shape) for w in (weights[:2] if status == "head" else weights))
        rows.append(
            LayerStatus(item.name, type(item).__name__, status, count, detail, size / 2**20)
        )

    groups, layers = collections.defaultdict(list), {}
    for site in structure.sites_of(model):
        layer = site.layer if site.memory is None else site.memory.protected_layer()
        layers[id(layer)] = layer
        groups[id(layer)].append(site)
    for key, sites in groups.items():
        status = "protected" if any(site.carrier is not None for site in sites) else "frozen"
        add(layers[key], status, _describe(sites), sum(site.stored_bytes() for site in sites))
    for item in freezing.unguarded(model):
        if not item.trainable:
            add(item, "frozen")
        elif will_freeze:
            add(item, "frozen", "once the first task is consolidated")
        else:
            add(item, "free", "nothing protects it")
    for heads in protection.heads:
        add(heads, "head", "one per task; finished ones are frozen")
    for ridge in structure.layers_of(model, RidgeHead):
        add(
            ridge,
            "head",
            "solved from all tasks, of which it keeps exact sums",
            sum(x.nbytes for x in ridge.get_state().values()),
        )
    rows.class_names = public(protection)
    rows.examples = protection.state.replay.kept_count
    rows.size_mb = sum(x.size_mb for x in rows) + protection.state.replay.nbytes / 2**20
    rows.plan = _plan(protection) if protection.progress.finished and groups else ""
    return rows


def _plan(protection: Protection) -> str:
    plan = Plan(protection)
    terms = ["the layers' penalties"]
    if plan.replay is not None:
        terms.append(f"replay at a weight of {plan.replay_weight:g}")
    if any(loss.of_classes and loss.aligned for loss in plan.losses):
        terms.append("a shift of the logits by class counts")
    if layers := plan.solvable_layers():
        terms.append("a refit of " + " and ".join(f"'{each.name}'" for each in layers.values()))
    return f"`fit` will use {', '.join(terms)}."


def _describe(sites: list[Site]) -> str:
    matrices = [site for site in sites if isinstance(site, MatrixSite)]
    cut = [(s, name) for s in matrices for name in s.method.needs if not s.is_whole(name)]
    is_diagonal = all(site.layouts[name].rank == 0 for site, name in cut)
    form = "full" if matrices and not cut else "diagonal" if is_diagonal else "low-rank"
    exact = "" if sites[0].method.weighs_by_loss else " of exact sums"
    return f"{type(sites[0].method).__name__}, {form} memory{exact}"
