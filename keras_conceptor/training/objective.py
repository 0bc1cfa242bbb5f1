"""What a step minimizes beside the compiled loss: the layers' penalties, replay, and the shift."""

import keras
from keras import ops

from keras_conceptor import backend
from keras_conceptor.backend import internals
from keras_conceptor.backend.internals import Tensor
from keras_conceptor.observation import curvature, forward
from keras_conceptor.protection import structure
from keras_conceptor.protection.outputs import live
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay import answers, terms
from keras_conceptor.replay.extras import ByRow, Extras
from keras_conceptor.replay.plan import Plan


class Objective:
    """The same for all steps of a task. What changes between them is in each batch's `Extras`.

    Attributes:
        plan: `None` in the first task, which has only the penalties that need no statistics.
        key: Differs between two objectives that would trace differently.
    """

    def __init__(self, protection: Protection, tracker: keras.Metric | None) -> None:
        self.protection, self.tracker, self.heads = protection, tracker, protection.heads
        self.sites = [x for x in structure.sites_of(protection.model) if x.carrier is not None]
        self.plan = Plan(protection) if protection.progress.finished else None
        self.key = (list(map(id, (*self.heads, *self.sites))), self.plan and self.plan.key)

    @property
    def shifts(self) -> bool:
        """Whether the gradient is that of the loss on `shifted` outputs."""
        return self.plan is not None and any(loss.of_classes for loss in self.plan.losses)

    def penalty(self, extras: Extras | None) -> Tensor:
        """All that keeps earlier tasks: the penalty of each layer, and the loss on samples."""
        parts = [heads.penalty() for heads in self.heads]
        if extras is None:
            parts += [site.penalty(remembers=False) for site in self.sites]
        else:
            parts += [site.penalty(factor=extras.penalty_weight) for site in self.sites]
            parts.append(self._replay_loss(extras))
        total = sum((ops.convert_to_tensor(x, "float32") for x in parts), ops.zeros((), "float32"))
        if self.tracker is not None:
            self.tracker.update_state(ops.stop_gradient(total))
        return total

    def shifted(self, outputs: Tensor, extras: Extras, by_row: ByRow) -> tuple[Tensor, Tensor]:
        """The outputs as the labels' loss is to see them, and the loss on unmarked classes."""
        assert self.plan is not None
        flat, distilled = keras.tree.flatten(outputs), 0.0
        places = live(self.protection, list(range(len(flat))))
        for place, loss, own, rows in zip(
            places, self.plan.losses, extras.outputs, by_row, strict=True
        ):
            if not (loss.of_classes and loss.aligned):
                continue
            output = flat[place]
            scores, mask = curvature.scores(loss, output) + own.shift, internals.mask_of(output)
            if rows and own.classes:
                scores, by_position = terms.without_unmarked(loss, scores, own.classes, rows)
                distilled += own.loss_scale * terms.mean(by_position, mask)
            flat[place] = terms.as_output(loss, scores, len(output.shape))
            internals.set_mask(flat[place], mask)
        return keras.tree.pack_sequence_as(outputs, flat), distilled / backend.num_replicas()

    def _replay_loss(self, extras: Extras) -> Tensor:
        if not (extras.replayed and self.plan and self.plan.replay):
            return 0.0
        # Dropout makes replicas wait for each other, which they must not do inside this block.
        training = self.plan.trains and backend.num_replicas() == 1
        with forward.uncounted(self.protection.model.metrics):
            now = answers.run(self.protection, extras.replayed.entries, training)
        return extras.replay_weight * self.plan.replay.loss(now, extras.replayed, extras.outputs)


def showing(shown: Tensor, minimized: Tensor) -> Tensor:
    """A loss with the value of the first, which is logged, and the gradient of the second."""
    return ops.stop_gradient(shown) + (minimized - ops.stop_gradient(minimized))
