"""The size of the loss that is being minimized, to which the penalty is scaled."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_conceptor.backend import training_internals
from keras_conceptor.observation import batches, forward, losses
from keras_conceptor.observation.batches import Batch
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay.tally import Tally
from keras_conceptor.state.output_loss import OutputLoss

# The loss is read again when the spread of a new head's labels has moved by this factor.
_MOVED = 1.25


class LossScale:
    """Reads the loss from the first batch. So a next task may have another loss, size or reduction.

    Attributes:
        losses: One for each of the model's `outputs`.
        by_output: The scale of each.
        places: Of the outputs that are counted: those that the old tasks had a loss on.
    """

    def __init__(self, protection: Protection, weights: forward.Values) -> None:
        self.protection, self.model, self.weights = protection, protection.model, weights
        self.known = protection.state.losses.get(protection.head_key(protection.progress.open))
        self.losses: list[OutputLoss] = []
        self.by_output: list[float] = []
        self.outputs: Any = []
        self.places: list[int] = []
        self._padded: int | None = None
        self.is_by_weight = self.is_masked = False

    def read(self, batch: Batch, size: int) -> list[tuple[int, ...]]:
        """Returns the shape of the scores of each output that is counted.

        `batch` may be a part of one that has `size` rows.
        """
        if not self.weights:  # The paper's methods are not in the units of the loss.
            return []
        x = batches.shaped(self.model, forward.first_rows(self.model, batch, 64).x)
        self.answers = forward.answers(self.protection, x, self.weights)
        self.outputs, self.batch_size = self.answers.outputs, size
        self._read()
        compiled = keras.tree.flatten(training_internals.compile_arguments(self.model).get("loss"))[
            0
        ]
        self.is_by_weight = getattr(compiled, "reduction", None) == "mean_with_sample_weight"
        self.is_masked = self.answers.mask is not None or self.losses[0].ignored is not None
        mask = self.answers.mask
        masks = [mask is not None and np.array_equal(_real(a), mask) for a in batches.arrays(x)]
        self._padded = masks.index(True) if any(masks) else None
        known = self.known or self.losses
        self.places = [place for place, loss in enumerate(known) if loss.family != "none"]
        return [self.answers.scores(place, known[place]).shape for place in self.places]

    def mask_of(self, batch: Batch) -> np.ndarray | None:
        """That of the output, if it is off where one of the inputs is 0."""
        if self._padded is None:
            return None
        return _real(batches.arrays(batches.shaped(self.model, batch.x))[self._padded])

    def weights_of(self, batch: Batch) -> tuple[float, float]:
        """The sum of a batch's sample weights, and the number by which Keras divides it."""
        weights = [] if self.is_by_weight else batches.arrays(batch.weights)
        if not weights:
            return len(batch), len(batch)
        total = np.mean([each.mean(dtype=np.float64) for each in weights])
        # Keras leaves masked positions out of a mean, and counts those of weight 0.
        share = np.mean([np.mean(x != 0) if self.is_masked and x.ndim > 1 else 1 for x in weights])
        return len(batch) * float(total), len(batch) * float(share)

    def of(self, tally: Tally) -> float:
        """Roughly the loss of a model that knows nothing. A new head's labels give their spread."""
        state = self.protection.state
        if not self.known and self.losses:
            counts = iter(tally.counts)
            spreads = [next(counts).spread if x.family != "none" else 0 for x in self.losses]
            pairs = zip(self.losses, spreads, strict=True)
            if any(
                x.family == "other" and s and not 1 / _MOVED < s / x.spread < _MOVED
                for x, s in pairs
            ):
                self._read([each or None for each in spreads])
        is_known = losses.has_compiled_loss(self.model) or any(x.is_measured for x in self.losses)
        own = 0.0 if is_known else state.own_loss_scale
        return own or sum(self.by_output) or state.loss_unit or 1.0

    def _read(self, spreads: Sequence[float | None] = ()) -> None:
        self.losses = self.answers.read_losses(self.model, self.known or (), spreads)
        self.by_output = [x.scale * (self.batch_size if x.summed else 1) for x in self.losses]


def _real(steps: np.ndarray) -> np.ndarray:
    return np.any(steps != 0, axis=tuple(range(2, steps.ndim)))
