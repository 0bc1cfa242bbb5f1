"""What an open task gathers from its batches as they pass, and what it sends along with each."""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import Any

import numpy as np

from keras_conceptor.backend import processes, training_internals
from keras_conceptor.observation import batches, losses
from keras_conceptor.observation.batches import Batch
from keras_conceptor.observation.labels import Labels
from keras_conceptor.observation.sampling import Reservoir
from keras_conceptor.observation.trunk import FeatureCache, Trunk
from keras_conceptor.protection import structure
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay import answers, encoding, samples, tally
from keras_conceptor.replay.extras import Extras, FedBatch, OutputTerms
from keras_conceptor.replay.plan import Plan
from keras_conceptor.replay.unmarked import Unmarked
from keras_conceptor.training import checks
from keras_conceptor.training.refitting import Refit
from keras_conceptor.training.scaling import LossScale

_SAMPLE_ROWS = 2048
# After the first steps, when the counts still move quickly, batches wait to be counted together:
# this many, or as many as have this many numbers.
_FIRST_STEPS, _WAITING_BATCHES, _WAITING_FLOATS = 32, 16, 2**22


@dataclasses.dataclass(frozen=True)
class Terms:
    """What `update` asks of one `fit`.

    Attributes:
        fading: The factor, from 0 to 1, by which finished tasks count.
        least_weight: What the new data counts at least, if the largest task counts 1.
        is_update: Whether this is a part of `update`, which reviews the result or undoes it.
        different_rows: Where to count those, if the caller needs to know.
    """

    fading: float = 1.0
    least_weight: float = 0.0
    is_update: bool = False
    different_rows: tally.DifferentRows | None = None


class Session:
    """It lasts from `fit` to `fit` until the task ends, and is never saved: it holds real rows.

    Attributes:
        step: The number of batches that the task has had.
        last_step: The last that `fit` will take, as far as it knows, so that samples can be ready.
        sample: Of the new data, for the refit: of its `features`, if the model has a frozen trunk.
    """

    def __init__(self, protection: Protection) -> None:
        self.protection, self.model, self.terms = protection, protection.model, Terms()
        self.state = protection.state
        self.plan, self.key = Plan(protection), _key(protection)
        self.sites = structure.sites_of(self.model)
        self.mass = max((site.task_weight for site in self.sites), default=0.0)
        self.teacher = answers.last_state(protection) if self.plan.old_data_weight else {}
        self.scale = LossScale(protection, self.teacher)
        self.limits = checks.label_limits(protection)
        self.samples: samples.Samples | None = None
        self.stream: samples.Stream | None = None
        self.shapes: list[tuple[int, ...]] = []
        self.old_shares: list[np.ndarray] = []
        self.unmarked: list[Unmarked | None] = []
        self.tally: tally.Tally | None = None
        self.different_rows = tally.DifferentRows()
        self.sample = Reservoir(np.random.default_rng(0), _SAMPLE_ROWS)
        trunk = Trunk.of(protection)
        self.features = FeatureCache(protection, trunk, self.teacher) if trunk else None
        self.refit = Refit(self)
        self.step = max((int(np.array(site.clock)[1]) for site in self.sites), default=0)
        self.last_step: float = 0
        self._waiting: list[tuple[Batch, int]] = []
        self._extras: Extras | None = None
        self.counts_by_rows = self.plan.old_data_weight and not (
            protection.heads and protection.progress.open == protection.progress.finished
        )

    @classmethod
    def of(cls, protection: Protection, terms: Terms) -> Session:
        """Goes on with the task's session, or starts one. The variables must be readable."""
        session = protection.session
        if not isinstance(session, Session) or session.key != _key(protection):
            session = protection.session = cls(protection)
        session.terms, session._extras = terms, None
        session.different_rows = terms.different_rows or session.different_rows
        # As far as samples are like real inputs, replay takes its share of the old loss from the
        # penalty, and shows the harm for which the curvature was scaled up.
        plan = session.plan
        sample_gap = plan.memory.sample_gap if plan.replay else 1.0
        for site in session.sites:
            site.strength.assign(
                sample_gap + (1 - sample_gap) * (1 - plan.replay_weight) / site.curvature_scale
            )
        return session

    @property
    def old_weight(self) -> float:
        """What the old data counts, if the largest task counts 1."""
        return self.plan.old_data_weight * self.terms.fading * self.mass

    @property
    def new_weight(self) -> float:
        if not (self.counts_by_rows and self.state.largest_rows and self.tally):
            return 1.0
        return min(max(self.tally.rows / self.state.largest_rows, self.terms.least_weight), 1.0)

    @property
    def novelty(self) -> float:
        """The share of the labels so far that are of new classes."""
        assert self.tally is not None
        pairs = [
            (self.tally.counts[index].total * self._new_shares(index), old)
            for index, old in enumerate(self.old_shares)
            if self.plan.losses[index].of_classes
        ]
        return tally.novelty(pairs)

    @property
    def news(self) -> float:
        """How much the update has to teach: its size, or up to 1 as far as its classes are new."""
        return self.new_weight + self.novelty * (1 - self.new_weight)

    @property
    def trust(self) -> float:
        """In the samples, by the labels so far."""
        return self.plan.memory.trust(self.novelty)

    def refit_layers(self, exact: bool = True) -> None:
        if self.protection.session is self:  # It is not if other weights have been loaded.
            training_internals.take_state_back(self.model)
            self._count_waiting()
            self.refit.run(exact)

    def end_epoch(self) -> None:
        self._count_waiting()
        if self.tally is not None:
            self.tally.epoch_rows = 0
            kinds = [
                (x.family, len(s)) for x, s in zip(self.plan.losses, self.shapes, strict=False)
            ]
            if kinds == [("softmax", 2)]:
                checks.require_numbered_on(self.protection, self.tally.counts[0].marked > 0)
        self.note()

    def note(self) -> None:
        """Leaves the counts where a file will have them."""
        if self.tally is not None and self.protection.session is self:
            self._count_waiting()
            self.protection.commit(tally=self.tally.to_json())

    def feed(self, data: Any, size: int, devices: int = 1) -> FedBatch:
        """Takes note of a batch, and returns what its step needs.

        Args:
            data: The rows that this process has of it, in NumPy.
            size, devices: The rows of the whole batch, and among how many devices they are split.
        """
        with processes.failing_together("fit"):  # A batch that is refused must leave no trace.
            batch = batches.unpacked(self.model, data)
            checks.require_labels(self.model, batch.y)
            checks.require_known_labels(self.protection, batch.y, self.limits)
            batch.x = batches.shaped(self.model, batch.x) if self.teacher else batch.x
        if self.tally is None:
            self._start(processes.of_all(batch)[0], size, devices)
        self._waiting.append((batch, size))
        self.refit.is_due = True
        by_row, marks_more = self._beside_unmarked(batch)
        floats = len(self._waiting) * sum(each.size for each in batches.arrays(batch.parts))
        is_full = self.step % _WAITING_BATCHES == 0 or floats > _WAITING_FLOATS
        if self._extras is None or self.step < _FIRST_STEPS or is_full or marks_more:
            self._extras = self._next_extras()
        # Samples of no weight are left out, unless the steps of one execution must be alike.
        is_replayed = self._extras.replay_weight or self.model.steps_per_execution > 1
        replayed = self.stream.at(self.step, self.last_step) if self.stream and is_replayed else ()
        self.step += 1
        return FedBatch((), self._extras, by_row, replayed)

    def _beside_unmarked(self, batch: Batch) -> tuple[list[Any], bool]:
        """`FedBatch.by_row`, and whether the batch is the first to mark an old class."""
        if not any(self.unmarked):
            return [()] * len(self.unmarked), False
        pairs = list(zip(self.unmarked, self.labels_of(batch), strict=False))
        marks = sum(x.classes @ labels.sums() for x, labels in pairs if x and labels)
        by_row = [x.weights(labels) if x and labels else () for x, labels in pairs]
        return by_row, bool(processes.summed(np.array(marks, np.float64)))

    def _next_extras(self) -> Extras:
        assert self.tally is not None
        size_before = self.tally.rows
        self._count_waiting()
        # While the count of rows still grows, the update is not known to be a small one.
        news = 1.0 if self.tally.rows > size_before else self.news
        own = tally.step_weight(self.new_weight, news) if self.old_weight else 1.0
        scale = self.scale.of(self.tally) * self.tally.usual_weight
        replayed = self.old_weight * self.plan.replay_weight * self.trust if self.stream else 0
        penalty = self.terms.fading * scale / (self.state.loss_unit or scale)
        return Extras(
            np.array(penalty, np.float32),
            np.array(own, np.float32),
            np.array(scale * replayed, np.float32),
            [self._output_terms(index, own, replayed) for index in range(len(self.unmarked))],
            self.stream.kind.finished_heads if self.stream else (),
        )

    def _count_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        for each, _ in waiting:
            self.different_rows.add(each)
        for _, alike in itertools.groupby(waiting, lambda pair: pair[0].shapes):
            parts, sizes = zip(*alike, strict=True)
            labels = self.labels_of(batch := Batch.join(list(parts)))
            self._count(batch, labels, sum(sizes))
            if self.refit.layers and len(batch):
                self.sample.add(*self._for_sample(batch.x, labels), convert=self.features)

    def _start(self, batch: Batch, size: int, devices: int) -> None:
        """The first batch shows the model's outputs, and the size of a batch."""
        plan, memory = self.plan, self.plan.memory
        self.shapes = self.scale.read(batch, size)
        self.tally = tally.Tally.resumed(self.state.tally, [shape[-1] for shape in self.shapes])
        if plan.losses or plan.replay:
            self.samples = samples.Samples(
                self.protection, memory, self.teacher, sum(math.prod(x[1:]) for x in self.shapes)
            )
        if plan.replay is not None and self.samples is not None:
            self.stream = samples.Stream(self.samples, plan.replay, size, devices)
        outputs = zip(plan.losses, plan.old_widths, self.shapes, strict=False)
        for index, (loss, old_width, shape) in enumerate(outputs):
            self.old_shares.append(shares := memory.shares(index, old_width, shape[-1]))
            unmarked = Unmarked.of(loss, self.tally.counts[index], shares, old_width, len(shape))
            self.unmarked.append(None if plan.is_old_labelled or plan.detector else unmarked)

    def entries(self, x: Any) -> list[np.ndarray] | None:
        return encoding.entries(self.model, batches.shaped(self.model, x))

    def labels_of(self, batch: Batch) -> list[Labels | None]:
        """For each output that is counted."""
        if not self.shapes:
            return []
        by_output = (
            losses.per_output(self.model, x, self.scale.outputs) for x in (batch.y, batch.weights)
        )
        (y, weights), mask, labels = by_output, self.scale.mask_of(batch), list[Labels | None]()
        for place, shape in zip(self.scale.places, self.shapes, strict=True):
            loss = self.scale.losses[place]
            each = Labels.read(loss, y[place], weights[place], shape)
            labels.append(None if each is None or loss.family == "none" else each.masked(mask))
        return labels

    def _count(self, batch: Batch, labels: list[Labels | None], size: int) -> None:
        """Of each process's rows, the others learn only sums."""
        assert self.tally is not None
        widths = [*self.plan.old_widths, *(shape[-1] for shape in self.shapes)]
        parts: list[Any] = [
            [len(batch), *self.scale.weights_of(batch), self.different_rows.count],
            [each is None for each in labels],
            *map(tally.Count.sums_of, self.tally.counts, labels, widths),
        ]
        sums = processes.summed(np.concatenate(parts))
        sums *= size / (sums[0] or 1)  # Processes that split the weights have the same rows.
        ends = list(itertools.accumulate(map(len, parts)))
        self.tally.add_rows(size, *sums[1:4].tolist())
        for count, start, end in zip(self.tally.counts, ends[1:], ends[2:], strict=False):
            count.add(sums[start:end])
        if unlabelled := [index for index in self.refit.layers if sums[4 + index]]:
            self.refit.layers = {k: x for k, x in self.refit.layers.items() if k not in unlabelled}
            self.sample = Reservoir(self.sample.rng, _SAMPLE_ROWS)

    def _for_sample(self, x: Any, labels: list[Labels | None]) -> tuple[Batch, np.ndarray]:
        """The inputs with their `Labels`, and for each row the last class that it has."""
        solved = [each if index in self.refit.layers else None for index, each in enumerate(labels)]
        pairs = [(None, None) if each is None else (each.values, each.weights) for each in solved]
        batch = Batch(x, *map(list, zip(*pairs, strict=True)))
        if labels[0] is None:
            return batch, np.zeros(len(batch), np.int64)
        classes = labels[0].classes(self.plan.losses[0])
        return batch, classes.reshape(len(classes), -1).max(axis=1) + 1

    def _new_shares(self, index: int) -> np.ndarray:
        assert self.tally is not None
        return (self.unmarked[index] or self.tally.counts[index]).shares

    def _output_terms(self, index: int, own: float, replayed: float) -> OutputTerms:
        assert self.tally is not None
        loss, count = self.plan.losses[index], self.tally.counts[index]
        among = count.negatives(loss, self.plan.old_widths[index])
        shift: np.ndarray = np.zeros(len(among))
        if loss.of_classes and count.total:
            replayed = (
                replayed * among * self.stream.covers(index, len(shift)) if self.stream else 0.0
            )
            true = (self.new_weight, self.old_weight * among)
            shares = (self._new_shares(index), self.old_shares[index])
            shift = tally.shift(loss, *shares, (own, replayed), true)
        elif loss.parts and loss.parts[-1].family == "softmax" and self.old_weight:
            # Its labels cannot be counted, so the new classes are taken to be all that they have.
            is_new = np.arange(len(shift)) >= self.plan.old_widths[index]
            shift = is_new * np.log(own * self.old_weight / self.new_weight / (replayed + 1e-9))
        place, unmarked = self.scale.places[index], self.unmarked[index]
        numbers = (shift, among, self.scale.by_output[place], self.scale.losses[place].power)
        shift, among, scale, power = (np.asarray(each, np.float32) for each in numbers)
        return OutputTerms(shift, among, scale, power, unmarked.by_class() if unmarked else ())


def _key(protection: Protection) -> tuple[Any, ...]:
    """Differs whenever a session can no longer go on."""
    model = protection.model
    flags = [(id(each), each.trainable) for each in structure.variables_of(model)]
    gammas = [site.method.gamma for site in structure.sites_of(model)]
    return (
        protection.progress.moment,
        id(training_internals.compile_arguments(model)),
        flags,
        gammas,
    )
