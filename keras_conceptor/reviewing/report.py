"""The result of a review."""

import dataclasses
import datetime
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from keras_conceptor import _display, _files
from keras_conceptor.reviewing import page, tables
from keras_conceptor.reviewing.changes import describe
from keras_conceptor.reviewing.figures import Side

# A printed table has no more rows than this.
_MAX_ROWS = 12


@dataclasses.dataclass(frozen=True, repr=False)
class Review:
    """Whether an update is safe to ship. It prints as a table, and shows in a notebook.

    Attributes:
        model_name: The model's name.
        reasons: Why it failed, in sentences that name the class, the likely cause and what to do.
        notes: What is odd, but fails nothing.
        kept, learned: The old side and the new. Each has `.metrics` (the loss and each metric by
            name, with `.before`, `.after`, `.interval` and `.limit`), `.by_slice`, `.by_class` (a
            score with `.count`, `.before` and `.after`), `.is_estimate`, `.basis`, and where there
            are classes `.right_to_wrong`, `.wrong_to_right` and `.calibration`.
        changed: The share of old answers that changed, as in `drift`.
        decay: The decay of the update: the one that was chosen, if it was "auto".
        unknowns: What could not be judged, and what would settle it.
        rows: The number of examples in the update's data; `None` from `review`, which sees a part.
        date: The day of the review, as "2026-02-28".

    Example:

    ```python
    review = update(model, new_x, new_y, epochs=5)
    print(review.verdict, review.learned.metrics["loss"].after)
    review.save("review.html")
    ```
    """

    model_name: str
    reasons: list[str]
    notes: list[str]
    kept: Side
    learned: Side
    changed: float = 0.0
    decay: float = 1.0
    unknowns: list[str] = dataclasses.field(default_factory=list)
    rows: int | None = None
    date: str = dataclasses.field(default_factory=lambda: datetime.date.today().isoformat())

    @property
    def verdict(self) -> str:
        """It is "passed", "rejected", or "unverified" where a side could not be judged."""
        return "rejected" if self.reasons else "unverified" if self.unknowns else "passed"

    @property
    def passed(self) -> bool:
        return self.verdict == "passed"

    def save(self, path: _files.PathLike, *, class_names: Sequence[str] | None = None) -> None:
        """Writes one self-contained page, or JSON.

        Args:
            path: It ends in `.html` or `.json`.
            class_names: Names to show beside the classes' numbers, for a model with one output.
        """
        suffix, names = Path(path).suffix.lower(), self._names(class_names)
        if suffix not in (".html", ".htm", ".json"):
            raise ValueError(f"`path` must end in '.html' or '.json'. Received: path={path!r}")
        if suffix == ".json":
            content = {"verdict": self.verdict, "passed": self.passed, **vars(self)}
            content |= {key: _plain(content[key], names) for key in ("kept", "learned")}
            _files.write_json(path, keras.tree.map_structure(_finite, content))
            return
        with _files.replacing(path, folder=False) as scratch:
            text = page.document(self.model_name, self._body(names))
            Path(scratch).write_text(text, encoding="utf-8")

    def __repr__(self) -> str:
        lines = [f"{self.verdict.capitalize()}. {self._facts()}"]
        lines += [f"- {each}" for each in self._sentences()]
        for section in tables.sections(self.kept, self.learned, {}):
            rows, more = section.rows[:_MAX_ROWS], len(section.rows) - _MAX_ROWS
            if not section.is_detail:
                lines += ["", f"{section.title}. {section.text}".strip()]
                lines += [_display.table(section.header, [x.cells for x in rows])] if rows else []
                lines += [f"And {more:,} more."] if more > 0 else []
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return self._body({})

    def _facts(self) -> str:
        rows = f", on {self.rows:,} new rows" if self.rows else ""
        return f"The update of '{self.model_name}'{rows}, reviewed on {self.date}."

    def _sentences(self) -> list[str]:
        return [*self.reasons, *self.unknowns, *(f"Note: {each}" for each in self.notes)]

    def _body(self, names: dict[Any, str]) -> str:
        sections = tables.sections(self.kept, self.learned, names)
        return page.body(self.verdict, self._facts(), self._sentences(), sections)

    def _names(self, class_names: Sequence[str] | None) -> dict[Any, str]:
        if class_names is None:
            return {}
        keys = [*self.kept.by_class, *self.learned.by_class]
        needed = max((key + 1 for key in keys if isinstance(key, int)), default=0)
        if isinstance(class_names, str | dict) or len(class_names) < needed:
            raise ValueError(
                f"`class_names` must be a list of at least {needed} names. "
                f"Received: a {type(class_names).__name__} of length {len(class_names)}"
            )
        return {index: f"{index}: {name}" for index, name in enumerate(class_names)}


def _plain(side: Side, names: dict[Any, str]) -> dict[str, Any]:
    rows = [
        {"class": key, "name": names.get(key, describe(key)), **vars(score)}
        for key, score in side.by_class.items()
    ]
    metrics = {name: vars(each) for name, each in side.metrics.items()}
    by_slice = {str(name): _plain(each, names) for name, each in side.by_slice.items()}
    return {**vars(side), "by_class": rows, "metrics": metrics, "by_slice": by_slice}


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
