"""Measuring a loss on real labels, where made-up ones cannot tell what it makes of a change.

Some channels of each row are given the answers of another row. The rise of the loss, beyond its
slope, is set against the divergence that training will use for those channels.
"""

import contextlib
import dataclasses
import functools
import warnings
from typing import Any

import keras
import numpy as np
from keras import ops
from scipy import special

from keras_conceptor import backend
from keras_conceptor.backend import training_internals
from keras_conceptor.backend.internals import Tensor
from keras_conceptor.consolidation import channels
from keras_conceptor.consolidation.channels import Channels
from keras_conceptor.observation import batches, curvature, forward, losses
from keras_conceptor.observation.batches import Batch
from keras_conceptor.observation.labels import Labels
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay import terms
from keras_conceptor.state.output_loss import STABILITY, OutputLoss, Part

#: A loss of the user's own that cannot be measured is held this many times as firmly as made-up
#: labels suggest. That is about how far they fell short for embeddings and detectors.
CAUTION = 32.0
# The most numbers in the outputs that are measured on, and the most channels of one output.
_FLOATS, _WIDTH = 2**22, 4096


def measured(
    protection: Protection, guesses: list[OutputLoss], batch: Batch, answers: forward.Answers
) -> list[OutputLoss]:
    """The loss of each output, from those that made-up labels gave and the answers to a batch."""
    model, result = protection.model, guesses
    if _is_needed(model, guesses, answers) and (batch.y is not None or losses.has_own_loss(model)):
        try:
            with np.errstate(all="ignore"):
                result = _Probe(protection, guesses, batch, answers).losses()
        except Exception as error:  # The user's code may refuse this batch in any way at all.
            if batch.y is not None and any(each.is_guess for each in guesses):
                text = f"The loss could not be measured on these labels: {error!r:.300}"
                warnings.warn(text, stacklevel=5)
    if losses.has_stock_loss(model):
        return result
    return [
        dataclasses.replace(x, factor=CAUTION * x.factor, is_measured=True)
        if x.is_guess and not x.is_measured
        else x
        for x in result
    ]


def _is_needed(model: keras.Model, guesses: list[OutputLoss], answers: forward.Answers) -> bool:
    is_done = any(x.is_measured and not x.is_guess or x.presence for x in guesses)
    if is_done or any(x.of_words or not x.aligned for x in guesses):
        return False
    grids = sum(each.ndim > 2 for each in batches.arrays(answers.outputs))
    is_odd = any(x.is_guess or x.of_classes and not losses.has_stock_loss(model) for x in guesses)
    return losses.has_own_loss(model) or losses.has_compiled_loss(model) and (is_odd or grids > 1)


class _Probe:
    """The loss of one batch, as a function of the scores of the outputs that have one."""

    def __init__(
        self,
        protection: Protection,
        guesses: list[OutputLoss],
        batch: Batch,
        answers: forward.Answers,
    ) -> None:
        self.protection, self.model, self.guesses = protection, protection.model, guesses
        floats = sum(each[0].size for each in batches.arrays(answers.outputs))
        rows = slice(batches.fixed_size(self.model) or max(_FLOATS // floats, 4))
        self.batch, self.outputs = batch[rows], batches.each(lambda x: x[rows], answers.outputs)
        self.links, self.scores = dict[int, OutputLoss](), dict[int, np.ndarray]()
        for index, output in enumerate(keras.tree.flatten(self.outputs)):
            if guesses[index].family != "none" and output.shape[-1] <= _WIDTH:
                is_one = output.shape[1:] and np.allclose(output.sum(axis=-1), 1, atol=0.02)
                family: Any = "softmax" if is_one and output.shape[-1] > 1 else "sigmoid"
                self.links[index] = OutputLoss(family, squashed=answers.logits[index] is not None)
                self.scores[index] = answers.scores(index, self.links[index])[rows]
        self.weights = forward.state_of(self.model) if losses.has_own_loss(self.model) else []
        self.x = self.batch.x if losses.has_own_loss(self.model) else None
        self.other_rows = np.random.default_rng(0).permutation(len(self.batch))
        if len(self.guesses) > 1 and not training_internals.has_built_metrics(self.model):
            with backend.variable_scope(self.model):  # Keras now makes a metric for each output.
                self._loss(*batches.each(batches.as_tensor, self._arguments({})))
        self.function = backend.differentiate_taps(self._tapped)
        self.value, self.slopes = self({})

    def __call__(self, changes: dict[int, np.ndarray]) -> tuple[float, dict[int, np.ndarray]]:
        gradients, value = backend.to_host(self.function(*self._arguments(changes)))
        return float(value), {int(key): each for key, each in gradients.items()}

    def losses(self) -> list[OutputLoss]:
        by_output = {
            index: Channels.of(functools.partial(self._gradient, index), scores)
            for index, scores in self.scores.items()
        }
        presence, result = channels.presence(by_output), list(self.guesses)
        for index, own in by_output.items():
            runs = own.runs(presence[1] if presence and presence[0] == index else None)
            objects = presence and by_output[presence[0]].is_on[..., presence[1]]
            gated = [np.array_equal(run.counts, objects) for run in runs]  # type: ignore[arg-type]
            is_mixed = len(runs) > 1 and any(run.family != "other" for run in runs)
            if is_mixed or self._is_unread(index):
                gate = presence[1] if presence and presence[0] == index else None
                result[index] = self._measured(index, runs, gated, gate) or result[index]
            if any(gated) or presence and presence[0] == index:
                result[index] = dataclasses.replace(result[index], presence=presence)
        is_whole = all(x.is_measured or x.family == "none" for x in result)
        return result if is_whole or losses.has_compiled_loss(self.model) else self.guesses

    def _is_unread(self, index: int) -> bool:
        """Whether the guess is no more than that."""
        guess = self.guesses[index]
        if not losses.has_own_loss(self.model):
            return guess.is_guess
        is_told = guess.of_classes or losses.has_compiled_loss(self.model) and not guess.is_guess
        return self._labels(index, guess) is None or not is_told

    def _labels(self, index: int, loss: OutputLoss) -> Labels | None:
        y = losses.per_output(self.model, self.batch.y, self.outputs)[index]
        return Labels.read(loss, y, None, self.scores[index].shape)

    def _measured(
        self, index: int, runs: list[channels.Run], gated: list[bool], gate: int | None
    ) -> OutputLoss | None:
        guess, scores, link = self.guesses[index], self.scores[index], self.links[index]
        if not all(run.counts.any() for run in runs):  # As in scenes without any object.
            return None
        is_embedding = self._is_embedding(index)
        has_classes = not is_embedding and any(run.family != "other" for run in runs)
        if (
            guess.of_classes
            and not has_classes
            or has_classes
            and link.squashed
            and link.family == "softmax"
        ):
            return None
        values = (
            scores if has_classes else keras.tree.flatten(self.outputs)[index].reshape(scores.shape)
        )
        parts, scales = [], []
        for run, is_gated in zip(runs, gated, strict=True):
            own = slice(None) if is_embedding else run.channels
            apart = _divergence(run.family, values[..., own], values[self.other_rows][..., own])
            if is_gated := is_gated and gate is not None and has_classes:
                apart = apart * (special.expit(scores[..., gate]) + curvature.FLOOR)
            rise = max(self._rise(index, own, scores[self.other_rows]), 0)
            # Sure mistakes cost without end, so classes count by what an open answer costs.
            is_open = run.family != "other" and not is_embedding
            scales.append(self._rise(index, own, 0 * scores) if is_open else rise / 2)
            parts.append(Part(run.channels.start, run.family, rise / (apart.mean() or 1), is_gated))
            if is_embedding:
                break
        if not 0 < (scale := sum(scales)) < np.inf:
            return None
        whole = parts[0].weight * (1 if parts[0].family == "softmax" else scores.shape[-1])
        parts = [x._replace(weight=float(f"{x.weight / scale:.3g}")) for x in parts]
        if is_embedding:  # A batch of one class shows no rise, and its loss is still the unit.
            scale = STABILITY * max(scale, abs(self.value))
        spread, is_summed = losses.spread_of(values), self._is_summed()
        divisor = float(self.batch.row_weights.mean()) * (len(self.batch) if is_summed else 1)
        measure: dict[str, Any] = {
            "summed": is_summed,
            "loss_weight": guess.loss_weight,
            "mark": guess.mark,
        }
        plain = OutputLoss(
            parts[0].family, float(whole) / divisor, link.squashed, is_measured=True, **measure
        )
        if has_classes and len(parts) == 1 and self._labels(index, plain) is not None:
            return plain
        return OutputLoss(
            "other",
            2 * float(scale) / divisor / spread**2,
            has_classes and link.squashed,
            spread=spread,
            is_measured=True,
            is_embedding=is_embedding,
            parts=tuple(parts) if has_classes or len(parts) > 1 else (),
            **measure,
        )

    def _rise(self, index: int, own: slice, others: np.ndarray) -> float:
        scores, moved = self.scores[index], self.scores[index].copy()
        moved[..., own] = others[..., own]
        return (
            self({index: moved})[0]
            - self.value
            - float(np.sum(self.slopes[index] * (moved - scores)))
        )

    def _is_embedding(self, index: int) -> bool:
        """Whether turning all its vectors round, alone or with other outputs', changes nothing."""
        tolerance = 1e-4 * abs(self._rise(index, slice(None), self.scores[index][self.other_rows]))
        turned = [{each: -self.scores[each] for each in x} for x in ([index], self.scores)]
        return any(abs(self(each)[0] - self.value) < tolerance for each in turned)

    def _is_summed(self) -> bool:
        values, *arguments = self._arguments({})
        twice = batches.each(lambda x: np.concatenate([x, x]), arguments)
        with contextlib.suppress(Exception):
            value = float(backend.to_host(self.function(values, *twice))[1])
            return abs(value) > 1.5 * abs(self.value)
        return False

    def _gradient(self, index: int, scores: np.ndarray) -> np.ndarray:
        return np.nan_to_num(self({index: scores})[1][index])

    def _arguments(self, changes: dict[int, np.ndarray]) -> tuple[Any, ...]:
        scores = {str(k): x.astype(np.float32) for k, x in (self.scores | changes).items()}
        given = (self.outputs, self.x, self.batch.y, self.batch.weights)
        return forward.values_of(self.weights), scores, *given

    def _tapped(self, tap: Any, values: list[Tensor], scores: dict[str, Tensor], *rest: Any) -> Any:
        scores = {key: tap(key, each) for key, each in scores.items()}
        value = self._loss(values, scores, *rest)
        return value, scores, value

    def _loss(
        self,
        values: list[Tensor],
        scores: dict[str, Tensor],
        outputs: Any,
        x: Any,
        y: Any,
        weights: Any,
    ) -> Tensor:
        flat, model = keras.tree.flatten(outputs), self.model
        for index, link in self.links.items():
            flat[index] = terms.as_output(link, scores[str(index)], len(flat[index].shape))
        outputs = keras.tree.pack_sequence_as(outputs, flat)
        scope = keras.StatelessScope(list(zip(self.weights, values, strict=True)))
        with scope, forward.managed(self.protection), forward.uncounted(model.metrics):
            if losses.has_own_loss(model):
                return ops.cast(model.compute_loss(x, y, outputs, weights), "float32")
            compiled: Any = training_internals.compiled_loss(model)
            return ops.cast(compiled(y, outputs, weights), "float32") * backend.num_replicas()


def _divergence(family: str, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """By position, over all channels. A cross-entropy rises by this whatever the label."""
    old, new = old.astype(np.float64), new.astype(np.float64)
    if family == "softmax":
        old, new = (special.log_softmax(each, axis=-1) for each in (old, new))
        return np.sum(np.exp(old) * (old - new), axis=-1)
    if family == "sigmoid":
        return np.sum(
            np.logaddexp(0, new) - np.logaddexp(0, old) - special.expit(old) * (new - old), -1
        )
    return np.sum((new - old) ** 2, axis=-1)
