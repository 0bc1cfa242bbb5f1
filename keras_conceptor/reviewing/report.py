"""The result of a review."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keras_conceptor import _display, _files
from keras_conceptor.reviewing import page
from keras_conceptor.reviewing.changes import describe
from keras_conceptor.reviewing.scoring import Side

# A printed table shows no more classes of a side than this.
_MAX_ROWS = 12


@dataclasses.dataclass(frozen=True, repr=False)
class Review:
    """Whether an update is safe to ship. It prints as a table, and shows in a notebook.

    Attributes:
        model_name: The model's name.
        reasons: Why it failed, in sentences that name the class, the likely cause and what to do.
        notes: What is odd or not known, but fails nothing.
        kept, learned: The old side and the new. Each has `.by_class` (a score with `.count`,
            `.before` and `.after`), `.is_estimate`, `.basis`, and where there are labels
            `.right_to_wrong`, `.wrong_to_right` and `.calibration`.
        changed: The share of old answers that changed, as in `drift`.
        decay: The decay of the update: the one that was chosen, if it was "auto".

    Example:

    ```python
    review = update(model, new_x, new_y, epochs=5)
    print(review.kept.by_class[3].after)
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

    @property
    def passed(self) -> bool:
        return not self.reasons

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
            content = {"passed": self.passed, **vars(self)}
            _files.write_json(
                path, content | {k: _plain(content[k], names) for k in ("kept", "learned")}
            )
            return
        with _files.replacing(path, folder=False) as scratch:
            text = page.document(self.model_name, self._body(names))
            Path(scratch).write_text(text, encoding="utf-8")

    def __repr__(self) -> str:
        lines = ["Passed." if self.passed else "Rejected."]
        lines += [f"- {x}" for x in self.reasons] + [f"- Note: {x}" for x in self.notes]
        rows: list[Sequence[str]] = []
        for title, side in self._sides().items():
            lines.append(f"{title}: {page.summary(side)}")
            keys = list(side.by_class)
            shown = keys if len(keys) <= _MAX_ROWS else page.worst_first(side)[:_MAX_ROWS]
            rows += [(title, describe(key), *page.cells(side, key)) for key in shown]
            rows += [(title, f"{len(keys) - len(shown):,} more", "", "", "")] * (keys != shown)
        table = _display.table(("Side", *page.HEADER), rows) if rows else ""
        return "\n".join([*lines, "", table]).rstrip()

    def _repr_html_(self) -> str:
        return self._body({})

    def _sides(self) -> dict[str, Side]:
        return {"Kept": self.kept, "Learned": self.learned}

    def _body(self, names: dict[Any, str]) -> str:
        return page.body(self.model_name, self.reasons, self.notes, self._sides(), names)

    def _names(self, class_names: Sequence[str] | None) -> dict[Any, str]:
        if class_names is None:
            return {}
        keys = [key for side in self._sides().values() for key in side.by_class]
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
    return {**vars(side), "by_class": rows}
