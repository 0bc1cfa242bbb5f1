"""What the units of an output layer mean."""

import math
import re

import keras
from keras import layers

from keras_conceptor import _checks
from keras_conceptor.backend import internals, training_internals
from keras_conceptor.layers import RidgeHead
from keras_conceptor.observation import losses
from keras_conceptor.protection import paths, resizing
from keras_conceptor.protection.anchors import Anchored
from keras_conceptor.protection.protection import Protection
from keras_conceptor.state.output_loss import OutputLoss


def are_labels(model: keras.Model, layer: keras.Layer) -> bool:
    """Whether each unit has a sigmoid of its own, in the model or in its loss."""
    if isinstance(layer, RidgeHead):
        return False
    protection, head = Protection.of(model), Anchored.of_layer(model, layer)
    path = paths.Path(model, outputs=[head.output]) if head else paths.follow(model, layer)
    recorded = protection.state.losses.get(protection.head_key(), [])
    families = {
        (x.parts[-1] if x.parts else x).family for i, x in enumerate(recorded) if i in path.outputs
    }
    if families & {"sigmoid", "softmax"}:
        return "sigmoid" in families
    # `consolidate` has read no loss of classes, so the names of the loss and the activation decide.
    compiled = training_internals.compile_arguments(model).get("loss")
    compiled = losses.per_output(model, compiled, internals.output_structure(path.graph))
    names = [_name(x) for i, x in enumerate(compiled) if i in path.outputs]
    names += [_name(getattr(x, "activation", x)) for x in (layer, *path.between)]
    return any(re.fullmatch("sigmoid|bce|binary.*crossentropy", name) for name in names)


def require_consolidated(model: keras.Model) -> None:
    """Raises if added classes have been trained since the last `consolidate`.

    Nothing remembers those yet, so an update on further classes would erase them.
    """
    protection, changeable = Protection.of(model), resizing.candidates(model)
    for entry in protection.state.unsettled if protection.progress.started else ():
        layer = changeable[entry["layer"]]
        is_head = (
            "anchors" in entry
            or paths.is_plain_matrix(layer)
            and paths.follow(model, layer).is_output
        )
        if is_head and resizing.has_learned(layer, entry):
            raise RuntimeError(
                f"The classes that were last added to layer '{layer.name}' are trained but not "
                "consolidated, so training further ones would erase them. Call "
                "`model.consolidate(x, y)` with their data first, or `rollback(model)`."
            )


def require_last(layer: keras.Layer, loss: OutputLoss, width: int) -> None:
    """Raises unless a channel that is added to this output would be a class to its loss."""
    if loss.is_guess and loss.is_measured:
        raise ValueError(
            f"It is not known which channels of layer '{layer.name}' are classes to this loss. "
            "Give the first `consolidate` labels, with objects in its first rows, or give the "
            "classes an output of their own, under a stock cross-entropy."
        )
    if not loss.packs_classes:
        return
    *others, last = [(part.family, x.stop - x.start) for x, part, _ in loss.split(width)]
    is_presence = loss.presence is not None and loss.presence[1] == loss.parts[-1].start
    if last[0] == "other" or is_presence or last[1] > 1 and last in others:
        raise ValueError(
            f"The loss reads the channels of layer '{layer.name}' as packed, and not with one set "
            "of classes at the end, where a new one would go. Put the classes last, or in an "
            "output of their own. With anchors, end in `Reshape((..., anchors, channels))`."
        )


def require_room(layer: keras.Layer, units: int) -> None:
    width = resizing.size_of(layer)
    if isinstance(layer, RidgeHead):
        layer.require_room(layer.kernel.shape[0], width + units)
        return
    # Each weight has a frozen part, a gradient and an optimizer's state; its moments are square.
    each = math.prod(internals.own_weights(layer)[0].shape) // width
    square = 0 if isinstance(layer, layers.Embedding) else (width + units) ** 2
    _checks.room(layer.name, 32 * each * (width + units) + 8 * square, "Add fewer `units`.")


def _name(item: object) -> str:
    name = item if isinstance(item, str) else getattr(item, "__name__", type(item).__name__)
    return name.lower()
