"""Models and labels that Keras would fail on in the middle of an epoch, or learn wrongly."""

import dataclasses
from typing import Any

import keras
import numpy as np

from keras_conceptor.backend import internals, training_internals
from keras_conceptor.layers import ridge
from keras_conceptor.layers.heads import TaskHeads
from keras_conceptor.observation import batches, losses
from keras_conceptor.protection import structure
from keras_conceptor.protection.outputs import last_with_weights, old_widths
from keras_conceptor.protection.protection import Protection


@dataclasses.dataclass(frozen=True)
class Limit:
    """The classes of an output under a cross-entropy.

    Attributes:
        width: Under `TaskHeads` that of the task which will train, or `None` if it cannot be told.
        is_stock: Whether the loss is Keras's. One of the user's own may take NaN as a mark.
    """

    width: int | None
    rank: int
    axis: int
    is_sparse: bool
    ignored: int | None
    is_stock: bool


def require_trainable(protection: Protection) -> None:
    """Covers the weights that a first task has gained, and raises if one would go unprotected."""
    model = protection.model
    ridge.refuse_fit(model)
    if not model.compiled:
        raise ValueError("You must call `compile()` before training the model.")
    if not protection.progress.finished:
        protection.cover()
    structure.check(model)


def label_limits(protection: Protection) -> tuple[Any, list[Limit | None]]:
    """The model's symbolic outputs, and a limit for each; none if they cannot be told."""
    model, outputs = protection.model, protection.state.outputs
    if not (structure.has_graph(model) or outputs):
        return [], []
    if structure.has_graph(model):
        outputs = internals.output_structure(model)
    elif protection.state.unsettled:
        outputs = model.compute_output_spec(protection.state.input_specs())
    else:
        outputs = protection.state.output_specs()
    compiled = losses.per_output(
        model, training_internals.compile_arguments(model).get("loss"), outputs
    )
    pairs = zip(keras.tree.flatten(outputs), compiled, strict=True)
    return outputs, [_limit(protection, output, loss) for output, loss in pairs]


def require_known_labels(
    protection: Protection, y: Any, limits: tuple[Any, list[Limit | None]]
) -> None:
    outputs, each = limits
    by_output = losses.per_output(protection.model, y, outputs) if each else []
    for limit, labels in zip(each, by_output, strict=True):
        if limit is None or labels is None or not labels.size or labels.dtype.kind not in "biuf":
            continue
        if limit.is_stock and labels.dtype.kind == "f":
            _require_classes(labels, limit.is_sparse)
        needed = labels.shape[limit.axis] if labels.ndim == limit.rank else 0
        if limit.is_sparse:
            needed = np.max(labels, where=labels != limit.ignored, initial=0) + 1
        if limit.width is not None and needed > limit.width:
            remedy = (
                f"model.begin_task(units={needed:.0f})"
                if protection.heads
                else f"model = keras_conceptor.add_classes(model, {needed - limit.width:.0f})"
            )
            raise ValueError(
                f"The labels have {needed:.0f} classes, and the model's output has {limit.width}. "
                f"Make room for them first: `{remedy}`."
            )


def require_labels(model: keras.Model, y: Any) -> None:
    """Raises if there are none, and the model's loss is one that Keras gives them to."""
    if y is None and losses.has_compiled_loss(model) and not losses.has_own_step(model):
        raise ValueError(
            f"The loss of model '{model.name}' needs labels, and the data has none. Give them as "
            "`y`, or give a dataset of `(x, y)` batches."
        )


def _require_classes(labels: np.ndarray, is_sparse: bool) -> None:
    if missing := np.count_nonzero(~np.isfinite(labels)):
        raise ValueError(
            f"The class labels hold NaN or infinity ({missing:,} of {labels.size:,} looked at). "
            "Leave out the rows whose label is missing."
        )
    if is_sparse and (fractions := labels[labels % 1 != 0]).size:
        raise ValueError(
            "A sparse cross-entropy takes the number of a class as its label, which is a whole "
            f"number. Received the label {fractions[0]:g}."
        )


def require_labels_of_arrays(protection: Protection, y: Any) -> None:
    """Labels that are at hand are checked before the first step."""
    y = (
        np.asarray(y)
        if isinstance(y, list) and y and np.isscalar(keras.tree.flatten(y[0])[0])
        else y
    )
    y, limits = batches.each(np.asarray, y), label_limits(protection)
    require_known_labels(protection, y, limits)
    if len(limits[1]) == 1 and (limit := limits[1][0]) and limit.is_sparse and limit.rank == 2:
        (labels,) = losses.per_output(protection.model, y, limits[0])
        is_first = not (protection.heads or protection.progress.started)
        if labels is not None and labels.dtype.kind in "iuf" and is_first:
            require_numbered_on(protection, np.isin(np.arange(limit.width or 0), labels))


def require_numbered_on(protection: Protection, is_marked: np.ndarray) -> None:
    """Refuses labels of one softmax that number the added classes from 0, as a new folder does."""
    widths = old_widths(protection) if protection.state.outputs else []
    added = len(is_marked) - widths[0] if len(widths) == 1 else 0
    if added > 0 and is_marked[:added].all() and not is_marked[added:].any():
        raise ValueError(
            f"The model has {added} new classes, numbered from {widths[0]}, but the labels go from "
            f"0 to {added - 1}, which would teach them as old ones. Add {widths[0]} to the labels: "
            f"for a dataset, `dataset.map(lambda x, y: (x, y + {widths[0]}))`."
        )


def _limit(protection: Protection, output: keras.KerasTensor, loss: Any) -> Limit | None:
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    axis = losses.setting(loss, "axis") or -1
    if "crossentropy" not in name.lower() or len(output.shape) < 2 or output.shape[axis] is None:
        return None
    ignored = losses.setting(loss, "ignore_class")
    is_stock = isinstance(loss, str) or str(getattr(loss, "__module__", "")).startswith("keras.")
    width = _head_width(protection, output, axis) if protection.heads else output.shape[axis]
    return Limit(width, len(output.shape), axis, "sparse" in name.lower(), ignored, is_stock)


def _head_width(protection: Protection, output: keras.KerasTensor, axis: int) -> int | None:
    """JAX would skip a label beyond it, and PyTorch on a GPU would lose the whole model."""
    heads = last_with_weights(output)
    if not isinstance(heads, TaskHeads) or axis not in (-1, len(output.shape) - 1):
        return None
    return heads.units if protection.progress.open is None else heads.widths()[0]
