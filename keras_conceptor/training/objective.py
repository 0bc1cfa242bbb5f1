"""What a later task's step minimizes beside the layers' penalties.

All that changes from step to step comes with the batch, from the `Session`.
"""

import contextlib
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_conceptor import _keras, backend
from keras_conceptor._keras import Tensor
from keras_conceptor.memory import guard
from keras_conceptor.observation import curvature, forward, losses
from keras_conceptor.protection import structure
from keras_conceptor.protection.state import Protection
from keras_conceptor.replay import answers, objective, refit, samples
from keras_conceptor.replay.memory import ReplayMemory


class Objective:
    """The parts of the objective that are the same for all steps.

    Attributes:
        dial: What old data counts, relative to retraining. It is 1 at the default `gamma`.
        replay_weight: The share of that which is replayed.
        replay: How samples are scored, if there are any.
        losses: Those of the outputs that all tasks share, if the objective has a say in them.
        key: Differs between two objectives that would trace differently.
    """

    def __init__(self, protection: Protection) -> None:
        self.protection, self.memory = protection, ReplayMemory.of(protection)
        model, memory = protection.model, self.memory
        methods = [x.method for x in structure.matrices_of(model) if x.method.weighs_by_loss]
        self.dial, self.replay_weight = float(memory.kept is not None), 1.0
        self.refits = bool(methods) and all(each.refit for each in methods)
        if methods:
            self.dial = 2 * float(np.median([each.gamma for each in methods]))
            self.replay_weight = float(np.median([each.replay_weight for each in methods]))
        self.replay: samples.SharedHead | samples.TaskHeadsReplay | None = None
        if self.dial and self.replay_weight and (memory.components or memory.kept is not None):
            self.replay = (
                samples.TaskHeadsReplay(protection, memory)
                if protection.heads
                else samples.SharedHead(protection)
            )
        is_shared = self.dial and (memory.codes or memory.features) and not protection.heads
        self.losses = (
            answers.live(protection, answers.losses_of(protection, 0)) if is_shared else []
        )
        self.old_widths = answers.old_widths(protection) if is_shared else []
        added = protection.notes.growth[protection.notes.settled :]
        self.is_old_labelled = any(entry.get("old_labelled") for entry in added)
        # A normalization that was set free must not take its statistics from samples.
        norms = structure.layers_of(model, keras.layers.BatchNormalization)
        self.trains = not any(each.trainable for each in norms)
        self.key = (
            self.replay and self.replay.key,
            self.losses,
            self.trains,
            protection.notes.trunk,
        )

    def solvable_layers(self) -> dict[int, keras.Layer]:
        """By output, the last layers that are to be refitted."""
        model = self.protection.model
        is_known = losses.has_compiled_loss(model) and not losses.has_own_step(model)
        found = (
            answers.last_layers(self.protection) if self.refits and self.losses and is_known else []
        )
        return {
            index: layer
            for index, layer in enumerate(found)
            if layer is not None and found.count(layer) == 1
            if refit.is_free(layer) and self.losses[index].aligned
        }

    def replay_loss(self) -> Tensor:
        step, model = guard.current_step.get(), self.protection.model
        assert step is not None and self.replay is not None
        given = step.extras["shared"]
        if "entries" not in given:
            return 0.0
        # Dropout makes replicas wait for each other, which they must not do inside this block.
        with forward.uncounted(model.metrics):
            found = answers.run(
                self.protection, given["entries"], self.trains and backend.num_replicas() == 1
            )
        return given["scales"][2] * self.replay.loss(found, given)

    def in_the_loss(self) -> contextlib.AbstractContextManager[None]:
        """Has the compiled loss keep its value, and take the gradient of the adjusted one."""
        compiled = _keras.compiled_loss(self.protection.model)
        if compiled is None or not any(loss.of_classes for loss in self.losses):
            return contextlib.nullcontext()
        call = compiled.call

        def adjusted(y: Any, outputs: Any, sample_weight: Any = None) -> Tensor:
            value, step = call(y, outputs, sample_weight), guard.current_step.get()
            if step is None:
                return value
            flat, rest = self._adjusted(keras.tree.flatten(outputs), step.extras)
            with forward.uncounted(compiled.metrics):
                other = call(y, keras.tree.pack_sequence_as(outputs, flat), sample_weight)
            other += ops.cast(rest, other.dtype) / backend.num_replicas()
            return ops.stop_gradient(value) + (other - ops.stop_gradient(other))

        return _keras.overriding(compiled, "call", adjusted)

    def _adjusted(self, outputs: list[Tensor], extras: Any) -> tuple[list[Tensor], Tensor]:
        places, rest = answers.live(self.protection, list(range(len(outputs)))), 0.0
        for index, (place, loss) in enumerate(zip(places, self.losses, strict=True)):
            if not (loss.of_classes and loss.aligned):
                continue
            output, given = outputs[place], extras["shared"]["outputs"][index]
            scores, mask = curvature.scores(loss, output) + given["shift"], _keras.mask_of(output)
            if rows := extras["rows"][index]:
                scores, distilled = objective.without_unmarked(loss, scores, {**given, **rows})
                rest += given["scale"] * objective.mean(distilled, mask)
            outputs[place] = objective.as_output(loss, scores, len(output.shape))
            _keras.set_mask(outputs[place], mask)
        return outputs, rest
