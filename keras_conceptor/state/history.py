"""The record of what was done to a model."""

import dataclasses
import datetime


def _today() -> str:
    return datetime.date.today().isoformat()


@dataclasses.dataclass(frozen=True)
class Entry:
    """One consolidation, or one change of classes. What is not known is `None`.

    Attributes:
        name: The one that was given to `update`, or else that of the task.
        date: As "2026-02-28".
        rows: The number of examples that were consolidated.
        verdict: That of the review, if `update` made the entry.
        change: What became of the classes, in words. It is empty for a consolidation.
        figures: From the review: `changed`, and each metric afterwards, as "new loss".
        is_pending: Whether `rollback` would take it back.
    """

    name: str | None = None
    date: str | None = dataclasses.field(default_factory=_today)
    rows: int | None = None
    verdict: str | None = None
    change: str = ""
    figures: dict[str, float] = dataclasses.field(default_factory=dict)
    is_pending: bool = False


def with_consolidation(entries: list[Entry], name: str | None, rows: float) -> list[Entry]:
    """`update` has begun that entry, with its review. Added classes are now there to stay."""
    is_begun = bool(entries) and entries[-1].is_pending and not entries[-1].change
    *earlier, last = entries if is_begun else [*entries, Entry()]
    last = dataclasses.replace(last, name=last.name or name, rows=round(rows))
    return [dataclasses.replace(each, is_pending=False) for each in (*earlier, last)]
