"""The two tests that any loss and metric allow: did it get worse, and is it better than chance."""

import dataclasses
import math
from typing import Literal

from keras_conceptor.reviewing.changes import errors_allowed
from keras_conceptor.reviewing.figures import Metric
from keras_conceptor.reviewing.measuring import PERPLEXITY, Reading

#: Fewer examples than this may well be all of one class, or all of them hard.
ENOUGH = 30
#: It takes this many rows with other labels than the commonest to tell a model from chance.
TELLING_ROWS = 10
#: How far a figure may go from its old value towards that of answers given by chance. For a loss
#: this is on a scale of ratios, since its chance value is mostly a few sure mistakes.
LOSS_LIMIT, METRIC_LIMIT = 0.25, 0.15
# On that scale a loss is taken to be this share of the way from 0, or a perfect one could not move.
_FLOOR = 0.02
#: A model that has learned its labels leads chance by at least this share of its loss, and by this
#: share of the lead's spread from row to row.
LEAST_SKILL, LEAST_EFFECT = 0.2, 0.35


@dataclasses.dataclass(frozen=True)
class Finding:
    """A sentence for the user.

    Attributes:
        kind: A "fault" rejects the update, and an "unknown" leaves it unverified. A "clue" is a
            possible cause, which is told only beside a fault. A "doubt" is a clue beside a fault,
            and else an unknown. A "note" is always told.
    """

    text: str
    kind: Literal["fault", "unknown", "clue", "doubt", "note"]


@dataclasses.dataclass(frozen=True)
class Fall:
    """How much worse one figure got, in units of its limit, and the standard error of that."""

    name: str
    metric: Metric
    size: float = 0.0
    error: float = 0.0

    def is_sure(self, tests: int = 1) -> bool:
        """Whether it is past the limit, and noise cannot explain even the second half of that."""
        return self.size > 1 and self.size - errors_allowed(tests) * self.error > 0.5

    def __str__(self) -> str:
        before, after, limit = self.metric.before, self.metric.after, self.metric.limit
        return f"`{self.name}` went from {before:.3g} to {after:.3g}, and its limit is {limit:.3g}"


def fall_of(name: str, reading: Reading, leeway: float = 0.0) -> Fall:
    """Which way is worse, and how far it is to knowing nothing, are told by the chance answers."""
    (change, error), before = reading.difference("after", "before"), reading["before"]
    lead, lead_error = reading.difference("before by chance", "before")
    interval = (change - errors_allowed() * error, change + errors_allowed() * error)
    metric, size, is_loss = Metric(before, reading["after"], interval), 0.0, is_a_loss(name)
    if leeway < 1 and (lead if is_loss else abs(lead)) > errors_allowed() * lead_error:
        allowed = allowed_change(is_loss, before, lead, leeway)
        size = change / allowed if math.isfinite(change) else math.inf
        metric = dataclasses.replace(metric, limit=before + allowed, is_past_limit=size > 1)
        error = error / abs(allowed)
    return Fall(
        name, _exponential(metric) if name == PERPLEXITY else metric, size, error * bool(size)
    )


def is_learned(loss: Reading, telling_rows: int, noise: float = 0.0) -> bool | None:
    """Whether the answers suit their own labels better than others; `None` if it cannot be told.

    Under labels that had much `OutputLoss.noise`, even a good model leads by little in each row.
    """
    lead, error = loss.difference("after by chance", "after")
    least = LEAST_SKILL * abs(loss["after"])
    if (
        lead > error * (1.65 if lead > least / 2 else 3) + least / 1e4
    ):  # A slight lead must be sure.
        return True
    least = max(least, LEAST_EFFECT * error * math.sqrt(telling_rows / (1 + noise)))
    return None if lead + errors_allowed() * error > least else False


def allowed_change(is_loss: bool, value: float, lead: float, leeway: float) -> float:
    """The change that a figure of this value and this lead over chance may make.

    With a rare class the lead is a sliver of the figure, which drifts more with the class's rate.
    """
    if not is_loss:
        return math.copysign(max(abs(lead), abs(value) / 2), lead) * (METRIC_LIMIT + leeway)
    if value < 0:  # It has an offset, as a likelihood does, so its ratios mean nothing.
        return lead * (METRIC_LIMIT + leeway)
    span = max(lead, value, 1e-30)
    start = value + _FLOOR * span
    return start * ((1 + span / start) ** LOSS_LIMIT - 1) + leeway * span


def is_a_loss(name: str) -> bool:
    return name in ("loss", PERPLEXITY) or name.endswith("_loss")


def _exponential(metric: Metric) -> Metric:
    def raised(value: float) -> float:
        return math.exp(min(value, 700))

    assert metric.before is not None and metric.interval is not None
    before, (low, high) = raised(metric.before), metric.interval
    interval = (before * (raised(low) - 1), before * (raised(high) - 1))
    limit = None if metric.limit is None else raised(metric.limit)
    return Metric(before, raised(metric.after), interval, limit, metric.is_past_limit)
