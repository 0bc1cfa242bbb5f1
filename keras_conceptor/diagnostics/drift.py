"""Seeing forgetting, with or without the old data."""

import warnings
from typing import Any

import keras
import numpy as np

from keras_conceptor import _checks, _display
from keras_conceptor.diagnostics import changes
from keras_conceptor.protection import structure
from keras_conceptor.protection.state import Protection
from keras_conceptor.replay.memory import ReplayMemory

#: `fit` warns from this share of changed predictions, or of the variance of real numbers.
LARGE = 0.1
# If this many draws show under half of that, more are not needed: one large change in 700 would.
_GLANCE = 256


class DriftWarning(UserWarning):
    """Training seems to have changed many of the finished tasks' predictions."""


class DriftReport(_display.Tabular, dict[str, float]):
    """By layer, the estimated rise of the finished tasks' mean loss. It prints as a table.

    Attributes:
        changed: The share, from 0 to 1, of old predictions that differ from those at the last
            `consolidate`. For real numbers, the change relative to the outputs' spread.
        by_class: That share, by the class that was predicted then; by `(task, class)` if it is
            over several heads.
        is_exact: Whether it was counted on real inputs, not estimated.
    """

    changed, is_exact, basis = 0.0, False, "estimated"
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
        if self.by_class and self.changed:
            worst = max(self.by_class, key=lambda key: self.by_class[key])
            where = (
                "task {}, class {}".format(*worst) if isinstance(worst, tuple) else f"class {worst}"
            )
            text += f"; most in {where} ({self.by_class[worst]:.1%})"
        return f"{text}."


def drift(model: keras.Model, x: Any = None) -> DriftReport:
    """Says how much the finished tasks' predictions have changed since the last `consolidate`.

    Call it before consolidating the open task, which makes today's weights the reference. It
    works with every method, and with `gamma=0`.

    Args:
        model: A protected model.
        x: Old inputs, if you have any, on which to count. Otherwise it counts on the examples
            that `consolidate` kept, and if there are none, it estimates.
    """
    sites = structure.named_sites(model)
    protection = Protection.of(model)
    report = DriftReport(
        (name, site.rise() / (site.task_weight or 1)) for name, site in sites.items()
    )
    summary = ReplayMemory.of(protection)
    if not protection.progress.finished:
        return report
    if x is None and summary.kept is None:
        report.changed, report.by_class = estimate(protection, summary, report.total)
        return report
    if summary.kept is not None and x is None:
        heads = summary.kept.marks[:, 0].astype(int)
        tally = changes.on_examples(protection, summary, summary.kept.examples, heads)
        report.basis = f"exact, on the {len(heads):,} kept examples, which training rehearses"
    else:
        tally, report.basis = changes.on_inputs(protection, x), "exact, on the inputs given"
    report.changed, report.by_class, report.is_exact = tally.share(), tally.by_class(), True
    return report


def estimate(
    protection: Protection, summary: ReplayMemory, rise: float | None = None
) -> tuple[float, dict[Any, float]]:
    if not summary.components:
        if rise is None:
            rise = sum(
                site.rise() / (site.task_weight or 1)
                for site in structure.sites_of(protection.model)
            )
        return changes.from_rise(protection, summary, rise), {}
    tally = changes.on_draws(protection, summary)
    return tally.share(), tally.by_class()


def warn_if_large(protection: Protection) -> None:
    if protection.progress.finished and structure.sites_of(protection.model):
        summary = ReplayMemory.of(protection)
        of_classes = summary.margins or not protection.notes.losses
        if summary.components:
            glance = changes.on_draws(protection, summary, _GLANCE).share()
            if (glance if of_classes else glance**2) < LARGE / 2:
                return
        share, _ = estimate(protection, summary)
        if of_classes:
            size, what = share, f"about {share:.0%} of the old predictions"
        else:  # Real numbers: the share of their variance.
            size, what = share**2, f"the old predictions by about {share:.0%} of their spread"
        if size >= LARGE:
            warnings.warn(
                f"This update has changed {what} (an estimate). "
                "`drift(model)` says more, `blend(model, share)` keeps less of the update, and "
                "`rollback(model)` undoes it.",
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
            rehearsal = Protection.of(self.model).scratch.get("rehearsal")
            if rehearsal is None or rehearsal.key != "features":  # Or the head is yet to be solved.
                self._check()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.reports.append(self._check())
        if logs is not None:
            logs.update(drift=self.reports[-1].total, changed=self.reports[-1].changed)

    def on_train_end(self, logs: Any = None) -> None:
        if self.limit is not None:  # Moving averages may have taken the weights' place.
            self._check()

    def _check(self) -> DriftReport:
        report = drift(self.model, self.x)
        if self.limit is None:
            return report
        if report.changed <= self.limit:
            self._good = [
                (weight, np.array(weight)) for weight in structure.variables_of(self.model)
            ]
            return report
        for weight, value in self._good:
            weight.assign(value.copy())
        self.model.stop_training = self.stopped = True
        return drift(self.model, self.x)
