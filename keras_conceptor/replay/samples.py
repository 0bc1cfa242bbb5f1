"""Generative replay: samples from the memory with the old model's answers, a block at a time."""

import dataclasses
import math

import keras
import numpy as np
from keras import ops

from keras_conceptor.algebra.mixtures import Examples
from keras_conceptor.backend.internals import Tensor
from keras_conceptor.observation import curvature, forward, stable
from keras_conceptor.protection import structure
from keras_conceptor.protection.outputs import live, losses_of, old_widths
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay import answers, encoding, terms
from keras_conceptor.replay.extras import Extras, Replayed
from keras_conceptor.state.output_loss import OutputLoss
from keras_conceptor.state.replay_memory import SPREAD, ReplayMemory

#: Under one softmax, the share of a target that is the sample's label. The rest is the old
#: model's answer, whose errors would add up over many updates. At a half, each update sharpens the
#: last layer, until ordinary months do harm.
LABEL_SHARE = 0.25
# The rows and the numbers of one block, and the blocks of a bank, which is prepared ahead.
_BLOCK_ROWS, _BLOCK_FLOATS, _BLOCKS = 1024, 2**21, 16
# A bank of this many rows comes round again. A smaller one is followed by a new one.
_ENOUGH_TO_REPEAT = 4096
_SPARE_ROWS, _SPARE_BLOCKS = 2048, 8


@dataclasses.dataclass(frozen=True)
class SampleBlock:
    """Samples, what the old model made of them, and the head and known label of each."""

    entries: list[np.ndarray]
    old: answers.Scores
    marks: np.ndarray


class Samples:
    """Block `i` depends on the saved state alone, so a resumed run repeats it."""

    def __init__(
        self, protection: Protection, memory: ReplayMemory, teacher: forward.Values, floats: int
    ) -> None:
        self.protection, self.memory, self.teacher = protection, memory, teacher
        self.site = structure.sites_of(protection.model)[0]
        shapes = [code["shape"] for code in memory.codes] or _input_shapes(protection)
        floats += sum(map(math.prod, shapes))
        self.rows = int(np.clip(2 ** int(np.log2(max(_BLOCK_FLOATS / floats, 1))), 8, _BLOCK_ROWS))
        self._at_once = min(self.rows, forward.batch_size(protection.model))

    def block(self, index: int, spread: float = SPREAD) -> SampleBlock:
        memory, parts = self.memory, []
        rng = self.site.random_generator(3, index)
        if memory.kept is not None:
            count = round(self.rows * memory.exemplar_share)
            rows = np.resize(rng.permutation(len(memory.kept.marks)), count)
            parts.append((memory.kept.examples[rows], memory.kept.marks[rows, :2].astype(int)))
        if count := self.rows - sum(len(x) for x, _ in parts):
            examples, marks = memory.draw(memory.masses, count, spread, rng)
            parts.append((examples, marks[:, ::2]))
        examples, marks = parts[0]
        if parts[1:]:
            order = rng.permutation(self.rows)
            examples = Examples.join([x for x, _ in parts])[order]
            marks = np.vstack([x for _, x in parts])[order]
        entries = encoding.decode(self.protection.model, memory.codes, examples)
        return SampleBlock(entries, self.answer(entries, self.teacher), marks)

    def spare_blocks(self) -> list[SampleBlock]:
        """Some that no step replays, as wide as the examples were."""
        exist = self.memory.components or self.memory.kept is not None
        count = min(_SPARE_ROWS // self.rows, _SPARE_BLOCKS) if exist else 0
        return [self.block(2**20 + index, 1.0) for index in range(count)]

    def answer(
        self, entries: list[np.ndarray], weights: bool | forward.Values = False
    ) -> answers.Scores:
        return answers.find(self.protection, entries, weights, self._at_once)


class SharedHead:
    """Replay for outputs that all tasks share."""

    def __init__(self, protection: Protection) -> None:
        self.losses = live(protection, losses_of(protection, 0))
        self.old_widths = old_widths(protection)
        self.held = stable.losses_of(protection)
        self.key = ("shared", tuple(self.losses), tuple(self.held.items()))
        self.finished_heads = ()

    def targets(self, block: SampleBlock) -> list[np.ndarray]:
        labels = [block.marks[:, 1], *[None] * len(self.losses)]
        held = [each for _, each in sorted(block.old.held.items())]
        return [*map(targets_of, self.losses, block.old.scores, self.old_widths, labels), *held]

    def loss(self, now: answers.Scores, replayed: Replayed, extras: Extras) -> Tensor:
        total, scale, outputs = 0.0, sum(loss.scale for loss in self.losses), extras.outputs
        for index, loss in enumerate(self.losses):
            scores, among = now.scores[index] + outputs[index].shift, outputs[index].among
            loss = dataclasses.replace(loss, power=outputs[index].power)
            divergence = terms.divergence(loss, scores, replayed.targets[index], among)
            total += loss.scale / scale * terms.mean(divergence, now.masks[index])
        for name, old in zip(sorted(now.held), replayed.targets[len(self.losses) :], strict=True):
            loss = self.held[name]
            total += loss.scale * ops.mean(terms.divergence(loss, now.held[name], old))
        return total


class TaskHeadsReplay:
    """Each sample is scored by its own task's head. All finished heads stand side by side."""

    def __init__(self, protection: Protection, memory: ReplayMemory) -> None:
        tasks = {each.head for each in memory.components}
        self.tasks = sorted(
            tasks | set([] if memory.kept is None else map(int, memory.kept.marks[:, 0]))
        )
        matrices = [protection.heads[0].finished_head(task) for task in self.tasks]
        losses = [losses_of(protection, task)[0] for task in self.tasks]
        widths = [matrix.shape[1] for matrix in matrices]
        # Real numbers are taken in units of their spread, so that all such heads are alike.
        matrix = np.hstack([m / x.spread for m, x in zip(matrices, losses, strict=True)])
        # Room for heads to come, so that few tasks need a new trace.
        spare = 2 ** int(np.ceil(np.log2(max(sum(widths), 4 * widths[0])))) - sum(widths)
        self.finished_heads = np.pad(matrix, ((0, 0), (0, spare))).astype(np.float32)
        self.owners = np.repeat([*self.tasks, -1], [*widths, spare])
        self.families = sorted({loss.family for loss in losses})
        self.family = np.array([self.families.index(loss.family) for loss in losses])
        self.key = ("heads", tuple(self.families))

    def targets(self, block: SampleBlock) -> list[np.ndarray]:
        tasks, matrix = block.marks[:, 0], self.finished_heads
        scores = block.old.features @ matrix[:-1] + matrix[-1]
        among = (tasks[:, None] == self.owners).reshape(len(tasks), *[1] * (scores.ndim - 2), -1)
        family = self.family[np.searchsorted(self.tasks, tasks)]
        targets = np.zeros_like(scores)
        for index, name in enumerate(self.families):
            rows, loss = family == index, OutputLoss(name)
            own = np.where(among[rows], scores[rows], -1e4 if loss.of_classes else 0)
            targets[rows] = targets_of(loss, own, scores.shape[-1], None)
        return [targets, among.astype(np.float32), family.astype(np.float32)]

    def loss(self, now: answers.Scores, replayed: Replayed, extras: Extras) -> Tensor:
        targets, among, family = replayed.targets
        matrix: Tensor = extras.finished_heads
        scores, total = ops.matmul(now.features, matrix[:-1]) + matrix[-1], 0.0
        for index, name in enumerate(self.families):
            own = ops.reshape(ops.equal(family, index), (-1, *[1] * (len(scores.shape) - 2)))
            each = terms.divergence(OutputLoss(name), scores, targets, among)
            total += terms.mean(ops.where(own, each, 0), now.masks[0])
        return total


class Stream:
    """A slice of samples and their targets for each step, which the devices can share equally."""

    def __init__(
        self, samples: Samples, kind: SharedHead | TaskHeadsReplay, batch_size: int, devices: int
    ) -> None:
        self.samples, self.kind = samples, kind
        size = min(replayed_rows(batch_size), samples.rows)
        self.size = max(size // devices, 1) * devices
        self._steps = max(samples.rows // self.size, 1)
        self._bank: dict[int, Replayed] = {}
        memory = samples.memory
        kept = np.zeros(0) if memory.kept is None else memory.kept.marks[:, 1]
        self._labels = np.unique([*(each.label for each in memory.components), *kept]).astype(int)

    def covers(self, index: int, width: int) -> np.ndarray:
        """Which classes of an output have samples. One of very few examples has none."""
        if index or -1 in self._labels or width == 1:
            return np.ones(width)
        return np.bincount(self._labels, minlength=width) > 0

    def at(self, step: int, last_step: float) -> Replayed:
        """If they are not ready, it prepares those up to the last step too, as far as they fit."""
        index, place = divmod(step, self._steps)
        if self._place(index) not in self._bank:
            count = min(max(last_step - step + place, 0) / self._steps + 1, _BLOCKS)
            ahead = [self._place(index + offset) for offset in range(int(count))]
            self._bank = self._bank if self._repeats else {}
            self._bank |= {each: self._drawn(each) for each in ahead if each not in self._bank}
        rows = np.arange(place * self.size, (place + 1) * self.size) % self.samples.rows
        return Replayed(*([x[rows] for x in part] for part in self._bank[self._place(index)]))

    @property
    def _repeats(self) -> bool:
        return _BLOCKS * self.samples.rows >= _ENOUGH_TO_REPEAT

    def _place(self, index: int) -> int:
        return index % _BLOCKS if self._repeats else index

    def _drawn(self, index: int) -> Replayed:
        block = self.samples.block(index)
        return Replayed(block.entries, self.kind.targets(block))


def replayed_rows(batch_size: int) -> int:
    """A quarter of a batch. A small one gets up to half, or its steps would be too noisy."""
    return max(batch_size // 4, min(batch_size // 2, 16), 8)


def _input_shapes(protection: Protection) -> list[tuple[int, ...]]:
    specs = keras.tree.flatten(protection.state.input_specs())
    return [each.shape[1:] for each in specs if each is not None]


def targets_of(
    loss: OutputLoss, scores: np.ndarray, old_width: int, labels: np.ndarray | None
) -> np.ndarray:
    """From the old model's scores on old inputs, which belong to no new class."""
    if loss.parts:
        by_part = [
            targets_of(part, scores[..., channels], old_width - channels.start, None)
            for channels, part, _ in loss.split(scores.shape[-1])
        ]
        return np.concatenate(by_part, axis=-1)
    if not loss.of_classes:
        return scores
    scores = np.where(np.arange(scores.shape[-1]) < old_width, scores, np.float32(-1e4))
    if loss.family == "sigmoid":
        return (1 + np.tanh(scores / 2)) / 2
    targets = curvature.softmax(scores)
    if labels is not None and scores.ndim == 2:
        rows = np.flatnonzero(labels >= 0)
        targets[rows] *= 1 - LABEL_SHARE
        targets[rows, labels[rows]] += LABEL_SHARE
    return np.where(targets > 1e-12, targets, np.float32(0))  # Subnormal numbers are slow.
