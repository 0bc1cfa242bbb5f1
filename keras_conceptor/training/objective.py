"""What a step minimizes beside the compiled loss: the layers' penalties, replay, and the shift."""

import contextlib
from collections.abc import Callable, Iterator

import keras
from keras import ops

from keras_conceptor import backend
from keras_conceptor.backend import internals
from keras_conceptor.backend.internals import Tensor
from keras_conceptor.observation import batches, curvature, forward
from keras_conceptor.observation.trunk import Trunk
from keras_conceptor.protection import structure
from keras_conceptor.protection.outputs import live
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay import answers, terms
from keras_conceptor.replay.extras import FedBatch, OldAnswers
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
        gammas = [site.method.gamma for site in self.sites]
        self.key = (list(map(id, (*self.heads, *self.sites))), gammas, self.plan and self.plan.key)
        self._features: list[Tensor] = []

    @property
    def shifts(self) -> bool:
        """Whether the gradient is that of the loss on `shifted` outputs."""
        return self.plan is not None and any(
            x.of_classes or x.packs_classes for x in self.plan.losses
        )

    @contextlib.contextmanager
    def noting_features(self) -> Iterator[None]:
        """Around a step, so that a frozen trunk need not run again for the old model's answers."""
        trunk = Trunk.of(self.protection) if self.shifts else None
        try:
            with trunk.noting(self._features) if trunk else contextlib.nullcontext():
                yield
        finally:
            self._features.clear()

    def penalty(self, batch: FedBatch | None) -> Tensor:
        """All that keeps earlier tasks: the penalty of each layer, and the loss on samples."""
        parts = [heads.penalty() for heads in self.heads]
        if batch is None:
            parts += [site.penalty(remembers=False) for site in self.sites]
        else:
            parts += [site.penalty(factor=batch.extras.penalty_weight) for site in self.sites]
            parts.append(self._replay_loss(batch))
        total = sum((ops.convert_to_tensor(x, "float32") for x in parts), ops.zeros((), "float32"))
        if self.tracker is not None:
            self.tracker.update_state(ops.stop_gradient(total))
        return total

    def shifted(
        self, outputs: Tensor, batch: FedBatch, loss_of: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The outputs as the labels' loss is to see them, and the loss on unmarked classes."""
        assert self.plan is not None
        plan, flat, distilled = self.plan, keras.tree.flatten(outputs), 0.0
        places = live(self.protection, list(range(len(flat))))
        masks, by_output = [internals.mask_of(flat[x]) for x in places], batch.extras.outputs

        def packed(scores: list[Tensor]) -> Tensor:
            changed = list(flat)
            for place, loss, each, mask in zip(places, plan.losses, scores, masks, strict=True):
                if loss.aligned and (loss.of_classes or loss.packs_classes or loss.presence):
                    changed[place] = terms.as_output(loss, each, len(flat[place].shape))
                    internals.set_mask(changed[place], mask)
            return keras.tree.pack_sequence_as(outputs, changed)

        scores = [
            curvature.scores(loss, flat[place]) + own.shift
            for place, loss, own in zip(places, plan.losses, by_output, strict=True)
        ]
        rests: list[Tensor | None] = [None] * len(scores)
        if plan.detector and plan.spares_objects:
            slopes = backend.gradient_at(
                lambda x: loss_of(packed(x)), list(map(ops.zeros_like, scores))
            )
            width = plan.old_widths[plan.detector.output]
            scores, rests = plan.detector.without_unmarked(
                scores, self._old_answers(batch), slopes, width
            )
        for index, old in enumerate(self._old_scores(batch, [flat[place] for place in places])):
            if old and (classes := by_output[index].classes):
                loss = plan.losses[index]
                scores[index], rests[index] = terms.without_unmarked(
                    loss, scores[index], classes, old
                )
        for own, rest, mask in zip(by_output, rests, masks, strict=True):
            distilled += 0.0 if rest is None else own.loss_scale * terms.mean(rest, mask)
        return packed(scores), distilled / backend.num_replicas()

    def _old_answers(self, batch: FedBatch) -> list[Tensor]:
        x = batches.unpacked(self.protection.model, batch.data).x
        features = self._features[-1] if self._features else None
        return list(map(ops.stop_gradient, answers.of_frozen_parts(self.protection, x, features)))

    def _old_scores(self, batch: FedBatch, outputs: list[Tensor]) -> list[OldAnswers | None]:
        """For the outputs that can have unmarked classes. The old model runs only if one has."""
        assert self.plan is not None
        pairs = zip(batch.extras.outputs, batch.by_row, strict=True)
        wanted = {
            index: (own.classes.unmarked, weights)
            for index, (own, weights) in enumerate(pairs)
            if own.classes and not isinstance(weights, tuple)
        }
        if not wanted:
            return [None] * len(outputs)
        blanks = [ops.zeros_like(curvature.scores(self.plan.losses[i], outputs[i])) for i in wanted]

        def run() -> list[Tensor]:
            scores = self._old_answers(batch)
            return [scores[index] for index in wanted]

        is_needed = sum(ops.sum(unmarked) for unmarked, _ in wanted.values()) > 0
        found = zip(wanted.items(), ops.cond(is_needed, run, lambda: blanks), strict=True)
        old = {i: OldAnswers(ops.stop_gradient(scores), rows) for (i, (_, rows)), scores in found}
        return list(map(old.get, range(len(outputs))))

    def _replay_loss(self, batch: FedBatch) -> Tensor:
        if not (batch.replayed and self.plan and self.plan.replay):
            return 0.0
        # Dropout makes replicas wait for each other, which they must not do inside this block.
        training = self.plan.trains and backend.num_replicas() == 1
        with forward.uncounted(self.protection.model.metrics):
            now = answers.run(self.protection, batch.replayed.entries, training)
        return batch.extras.replay_weight * self.plan.replay.loss(now, batch.replayed, batch.extras)


def showing(shown: Tensor, minimized: Tensor) -> Tensor:
    """A loss with the value of the first, which is logged, and the gradient of the second."""
    return ops.stop_gradient(shown) + (minimized - ops.stop_gradient(minimized))
