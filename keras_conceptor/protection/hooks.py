"""Noticing the calls that would change a protected model from outside: `quantize`, `adapt`, and
the step of a PyTorch optimizer."""

import functools
from typing import TYPE_CHECKING, Any

import keras

from keras_conceptor.backend import internals
from keras_conceptor.backend.interception import Hook
from keras_conceptor.state import guard

if TYPE_CHECKING:
    from keras_conceptor.protection.protection import Protection


def install(protection: "Protection") -> None:
    for layer in internals.all_layers(protection.model):
        if internals.own_weights(layer):
            Hook.on(layer, "quantize").add(protection, _before_quantize)
        if hasattr(type(layer), "adapt"):
            Hook.on(layer, "adapt").add(protection, _before_adapt)
    if keras.backend.backend() == "torch":
        _watch_torch_optimizers()


def refuse_quantize(model: keras.Model) -> None:
    raise ValueError(
        f"Model '{model.name}' is protected, so neither it nor its layers can be quantized: its "
        "memory is of the weights as they are. Quantize a stock copy: "
        "`served = keras_conceptor.strip(model)`, then `served.quantize(...)`."
    )


def _before_quantize(protection: "Protection", layer: keras.Layer) -> None:
    refuse_quantize(protection.model)


def _before_adapt(protection: "Protection", layer: keras.Layer) -> None:
    if not protection.progress.finished:
        return
    if not internals.own_weights(layer):
        raise ValueError(
            f"Layer '{layer.name}' cannot `adapt` again: the finished tasks of model "
            f"'{protection.model.name}' depend on how it numbers its inputs, and `rollback` could "
            "not bring that back. To extend a vocabulary, use "
            "`keras_conceptor.add_words(model, texts)`."
        )
    protection.last_values()  # Keeps what is about to be overwritten.


@functools.cache
def _watch_torch_optimizers() -> None:
    """PyTorch has one list of hooks for the optimizers of the whole process."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    register_optimizer_step_pre_hook(_check_torch_step)


def _check_torch_step(optimizer: Any, *arguments: Any) -> None:
    updated = {id(each) for group in optimizer.param_groups for each in group["params"]}
    for guarded in guard.all_guards:
        if guarded.sites and guarded.variable.trainable and id(guarded.variable.value) in updated:
            guarded.require_penalty("Add `sum(model.losses)` to the loss of your training loop.")
