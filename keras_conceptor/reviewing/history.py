"""`history`: what was done to a model."""

import keras

from keras_conceptor import _display
from keras_conceptor.protection import lineage
from keras_conceptor.protection.loading import opened
from keras_conceptor.state.history import Entry

# A table shows no more letters of a change than this.
_LETTERS = 70


class History(_display.Tabular, list[Entry]):
    """The entries, from the first to the latest. It prints as a table."""

    def cells(self) -> _display.Cells:
        return ("Date", "Name", "What", "Rows", "Verdict", "Figures"), list(map(_cells, self))


def history(model: keras.Model) -> History:
    """An entry for each consolidation and each change of classes. It holds no row of data.

    Each has `.name`, `.date`, `.rows`, `.verdict`, `.change` and `.figures`. Of what was done
    before version 0.4, a model knows only the tasks and their names.

    ```python
    update(model, x, y, name="2026-02")
    print(history(model))
    ```
    """
    protection = opened(model)
    entries, tasks = protection.state.entries, lineage.history(protection)[:, 1]
    missing = max(len(tasks) - sum(not (x.change or x.is_pending) for x in entries), 0)
    earlier = [Entry(protection.progress.name(int(task)), None) for task in tasks[:missing]]
    return History([*earlier, *entries])


def _cells(entry: Entry) -> tuple[str, ...]:
    what = entry.change or ("updated" if entry.verdict else "consolidated")
    what = what if len(what) <= _LETTERS else f"{what[: _LETTERS - 1]}…"
    figures = ", ".join(f"{name} {value:.3g}" for name, value in entry.figures.items())
    rows = "" if entry.rows is None else f"{entry.rows:,}"
    return entry.date or "", entry.name or "", what, rows, entry.verdict or "", figures
