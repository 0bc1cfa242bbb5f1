"""Which terms of the objective the next update will use, and what they count."""

import keras
import numpy as np

from keras_conceptor.observation import losses
from keras_conceptor.protection import structure
from keras_conceptor.protection.outputs import last_layers, live, losses_of, old_widths
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay import refit, samples
from keras_conceptor.replay.detectors import Detector
from keras_conceptor.replay.memory import memory_of


class Plan:
    """The parts of the objective that are the same for all steps.

    Attributes:
        old_data_weight: What old data counts, relative to retraining; 1 at the default `gamma`.
        replay_weight: The share of that which is replayed.
        replay: How samples are scored, if there are any.
        losses: Those of the outputs that all tasks share, if the objective has a say in them.
        detector: Where the outputs have their classes, if they are a detector's.
        spares_objects: Whether objects of old classes may be in the new data, unmarked.
        key: Differs between two plans that would trace differently.
    """

    def __init__(self, protection: Protection) -> None:
        self.protection, self.memory = protection, memory_of(protection)
        model, memory = protection.model, self.memory
        methods = [x.method for x in structure.matrices_of(model) if x.method.weighs_by_loss]
        self.old_data_weight, self.replay_weight = float(memory.kept is not None), 1.0
        self.refits = bool(methods) and all(each.refit for each in methods)
        if methods:
            self.old_data_weight = 2 * float(np.median([each.gamma for each in methods]))
            self.replay_weight = float(np.median([each.replay_weight for each in methods]))
        self.replay: samples.SharedHead | samples.TaskHeadsReplay | None = None
        if (
            self.old_data_weight
            and self.replay_weight
            and (memory.components or memory.kept is not None)
        ):
            self.replay = (
                samples.TaskHeadsReplay(protection, memory)
                if protection.heads
                else samples.SharedHead(protection)
            )
        is_shared = (
            self.old_data_weight and (memory.codes or memory.features) and not protection.heads
        )
        self.losses = live(protection, losses_of(protection, 0)) if is_shared else []
        self.old_widths = old_widths(protection) if is_shared else []
        added = protection.state.unsettled
        self.is_old_labelled = any(entry.get("old_labelled") for entry in added)
        self.detector = Detector.of(losses_of(protection, 0)) if is_shared else None
        has_gained = any("first_class" in entry for entry in added)
        self.spares_objects = bool(self.detector and has_gained and not self.is_old_labelled)
        # A normalization that was set free must not take its statistics from samples.
        norms = structure.layers_of(model, keras.layers.BatchNormalization)
        self.trains = not any(each.trainable for each in norms)
        self.key = (
            self.replay and self.replay.key,
            self.losses,
            self.trains,
            self.spares_objects,
            protection.state.trunk,
        )

    def solvable_layers(self) -> dict[int, keras.Layer]:
        """By output, the last layers that are to be refitted."""
        model = self.protection.model
        is_known = losses.has_compiled_loss(model) and not losses.has_own_step(model)
        last = last_layers(self.protection) if self.refits and self.losses and is_known else []
        # The refit would take labels that leave old objects unmarked at their word.
        presence = self.detector.presence if self.detector and self.spares_objects else None
        return {
            index: layer
            for index, layer in enumerate(last)
            if layer is not None and last.count(layer) == 1
            if refit.is_free(layer) and self.losses[index].aligned
            if not (self.losses[index].packs_classes or presence and presence[0] == index)
        }
