"""Seeing forgetting, with or without the old data."""

import warnings
from typing import Any

import keras
import numpy as np

from keras_conceptor import _checks, _display
from keras_conceptor.observation.batches import Batch
from keras_conceptor.protection import structure
from keras_conceptor.protection.loading import opened
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay.memory import memory_of
from keras_conceptor.reviewing import changes, comparing, estimating


class DriftWarning(UserWarning):
    """Training seems to have cost the finished tasks, or one class, more than retraining would."""


class DriftReport(_display.Tabular, dict[str, float]):
    """By layer, the estimated rise of the finished tasks' mean loss. It prints as a table.

    Attributes:
        changed: The share, from 0 to 1, of examples whose answer differs from that at the last
            `consolidate`, in any old label; or of real positions, where labels are per position.
            For real numbers, the change relative to the outputs' spread.
        by_class: For each class that was predicted then, the share of those answers that it lost.
            The keys are `(task, class)` over several heads, and `(output, class)` over outputs.
        is_exact: Whether it was counted on real inputs, not estimated.
        caveat: Why the estimate cannot be relied on; empty if it can.
    """

    changed, is_exact, basis, caveat = 0.0, False, "estimated", ""
    by_class: dict[Any, float] = {}

    @property
    def total(self) -> float:
        return float(sum(self.values()))

    def cells(self) -> _display.Cells:
        rows = [(name, f"{value:.4g}") for name, value in (*self.items(), ("total", self.total))]
        return ("Layer", "Rise in old loss"), rows

    def caption(self) -> str:
        share = f"{self.changed:.1%}" if self.is_exact else f"About {self.changed:.1%}"
        text = f"{share} of old predictions changed ({self.basis})"
        if any(self.by_class.values()):
            worst = max(self.by_class, key=lambda key: self.by_class[key])
            text += f"; most in {changes.describe(worst)} ({self.by_class[worst]:.1%})"
        return (
            f"{text}. {self.caveat} Give `drift` old inputs to know." if self.caveat else f"{text}."
        )


def drift(model: keras.Model, x: Any = None) -> DriftReport:
    """Says how much the finished tasks' predictions have changed since the last `consolidate`.

    Call it before consolidating the open task, which makes today's weights the reference. It
    works with every method, and with `gamma=0`.

    Args:
        model: A protected model.
        x: Old inputs, if you have any, on which to count. Otherwise it counts on the examples
            that `consolidate` kept, and if there are none, it estimates.

    Returns:
        A report. `.changed` is the share of examples, or of positions, whose old answer changed;
        for regression it is the change over the outputs' spread, at most 1. `.by_class` is the
        share of its answers that each class lost. `.is_exact` says whether they were counted, and
        `.caveat` why an estimate cannot be relied on. As a dict, the report has the estimated rise
        of the old loss by layer, with its `.total`.

    Example:

    ```python
    model.fit(new_x, new_y)
    if max(drift(model).by_class.values()) > 0.2:
        rollback(model)
    ```
    """
    structure.named_sites(model)  # It says best what a model without any lacks.
    protection, sites = opened(model), structure.named_sites(model)
    report = DriftReport(
        (name, site.rise() / (site.task_weight or 1)) for name, site in sites.items()
    )
    memory = memory_of(protection)
    if not protection.progress.finished:
        return report
    if x is not None:
        inputs = (Batch(each.x, None, each.weights) for each in comparing.read(model, Batch(x)))
        task = comparing.old_task(protection)
        tally = changes.ChangeCounts(
            x.pairs + x.unlabelled for x in comparing.on_batches(protection, inputs, task)
        )
        if not (tally.classes or tally.numbers):
            raise ValueError("`drift` received no examples in `x`.")
        report.basis = "exact, on the inputs given"
    elif memory.kept is not None:
        tally, count = estimating.on_kept(protection, memory), len(memory.kept.marks)
        report.basis = f"exact, on the {count:,} kept examples, which training replays"
    else:
        estimate = estimating.estimate(protection, memory)
        report.changed, report.by_class = estimate.changed, estimate.tally.by_class()
        report.caveat = estimate.caveat
        return report
    report.changed, report.by_class, report.is_exact = tally.share(), tally.by_class(), True
    return report


def warn_if_large(protection: Protection) -> None:
    """Warns of harm after a `fit`."""
    if not (protection.progress.finished and structure.sites_of(protection.model)):
        return
    memory = memory_of(protection)
    if estimating.seems_harmless(protection, memory):
        return
    if harms := estimating.estimate(protection, memory).harms():
        warnings.warn(
            f"In this update {harms[0].text} (an estimate). `drift(model)` says more, "
            "`blend(model, share)` keeps less of the update, and `rollback(model)` undoes it.",
            DriftWarning,
            stacklevel=3,
        )


class DriftMonitor(keras.callbacks.Callback):
    """Adds `drift` (the total) and `changed` to each epoch's logs. Put it before their readers.

    Args:
        limit: If `changed` passes this, training stops, and the weights are the last ones that were
            within it. It is then checked during epochs too, often at first.
        x: As for `drift`.

    Attributes:
        reports: The `DriftReport` of each epoch of the latest `fit`.
        stopped: Whether the limit ended that `fit`.
    """

    def __init__(self, limit: float | None = None, x: Any = None) -> None:
        super().__init__()
        self.limit, self.x = None if limit is None else _checks.share("limit", limit), x

    def on_train_begin(self, logs: Any = None) -> None:
        self.reports: list[DriftReport] = []
        self.stopped, self._calls, self._due = False, 0, 1
        self._good: list[tuple[keras.Variable, np.ndarray]] = []
        if self.limit is not None:
            self._good = (
                Protection.of(self.model).last_values()
                if Protection.of(self.model).progress.finished
                else []
            )
            self._check()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._calls += 1
        if self.limit is not None and self._calls >= self._due:
            self._due = self._calls + min(
                self._calls, max((self.params.get("steps") or 400) // 4, 16)
            )
            self._check()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.reports.append(self._check())
        if logs is not None:
            logs.update(drift=self.reports[-1].total, changed=self.reports[-1].changed)

    def on_train_end(self, logs: Any = None) -> None:
        if self.limit is not None:  # Moving averages may have taken the weights' place.
            self._check()

    def _check(self) -> DriftReport:
        if session := Protection.of(self.model).session:
            session.refit_layers()  # The limit is on the model that would ship.
        report = drift(self.model, self.x)
        if self.limit is None:
            return report
        if report.changed <= self.limit:
            self._good = [
                (weight, np.array(weight)) for weight in structure.variables_of(self.model)
            ]
            return report
        Protection.of(self.model).assign(self._good)
        self.model.stop_training = self.stopped = True
        return drift(self.model, self.x)
