"""A review as HTML, with its plots in SVG. It loads nothing, and runs no script."""

import re
from html import escape
from typing import Any

from keras_conceptor.reviewing.changes import describe
from keras_conceptor.reviewing.scoring import Side

HEADER = ("Class", "Examples", "Before", "After")
# Up to this many classes each has a row of the plot; of more, only the worst.
_MAX_ROWS, _MAX_LETTERS = 20, 22
_WIDTH, _LEFT, _RIGHT, _ROW, _HEIGHT = 760, 200, 630, 24, 160
_STYLE = """
.kc{font:15px/1.5 system-ui,sans-serif;color:#1c2127;background:#fff;max-width:760px;margin:auto;
padding:16px;overflow-wrap:anywhere}
.kc header{border-left:8px solid #1a7f45;background:#edf8f1;padding:10px 18px}
.kc header.rejected{border-color:#c2340a;background:#fdf0eb}
.kc h1{margin:0;font-size:28px}.kc h2{margin:28px 0 4px;font-size:19px}.kc p{margin:4px 0}
.kc ul{margin:8px 0;padding-left:20px}.kc li{margin:4px 0}.kc summary{cursor:pointer}
.kc svg{width:100%;height:auto;font-size:13px}.kc text{fill:#1c2127}.kc .grid{stroke:#dde1e6}
.kc .up{stroke:#1f66c1;fill:#1f66c1}.kc .down{stroke:#c2340a;fill:#c2340a}
.kc .before{stroke:#59636e;fill:#fff;stroke-width:1.5}.kc .key{color:#59636e;font-size:13px}
.kc table{border-collapse:collapse;width:100%}.kc tr>:first-child{text-align:left}
.kc td,.kc th{text-align:right;padding:2px 8px;border-bottom:1px solid #dde1e6}
"""


def document(model_name: str, content: str) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        f"<title>Review of {escape(model_name)}</title></head><body>{content}</body></html>\n"
    )


def body(
    model_name: str,
    reasons: list[str],
    notes: list[str],
    sides: dict[str, Side],
    names: dict[Any, str],
) -> str:
    verdict = "Rejected" if reasons else "Passed"
    finding = "should not be shipped" if reasons else "shows no sign of harm or of failing to learn"
    parts = [
        f'<style>{_STYLE}</style><div class="kc"><header class="{verdict.lower()}">',
        f"<h1>{verdict}</h1><p>This update of <b>{escape(model_name)}</b> {finding}.</p>",
        f"{_list(reasons)}{_list([f'Note: {each}' for each in notes])}</header>",
    ]
    for title, side in sides.items():
        parts.append(f"<h2>{title}</h2><p>{escape(summary(side))}</p>")
        parts.append(_figures(side, names) if side.by_class else "")
    return "\n".join([*parts, "</div>"])


def summary(side: Side) -> str:
    text = f"{'Estimated on' if side.is_estimate else 'Measured on'} {side.basis}."
    if side.right_to_wrong is not None:
        text += (
            f" Right to wrong: {side.right_to_wrong:,}. Wrong to right: {side.wrong_to_right:,}."
        )
    if side.calibration is not None:
        before, after = side.calibration
        then = "" if before is None else f"{before:.1%} before, "
        text += f" Calibration error: {then}{after:.1%} after."
    return text


def cells(side: Side, key: Any) -> tuple[str, str, str]:
    """An estimate is marked with a tilde."""
    score = side.by_class[key]
    before = "-" if score.before is None else f"{score.before:.0%}"
    return f"{score.count:,}", before, f"{'~' * side.is_estimate}{score.after:.0%}"


def worst_first(side: Side) -> list[Any]:
    """Those that fell, by how much; then the others, from the lowest."""

    def rank(key: Any) -> tuple[float, float]:
        score = side.by_class[key]
        return min(score.after - (score.before or 0), 0), score.after

    return sorted(side.by_class, key=rank)


def _list(sentences: list[str]) -> str:
    items = (re.sub("`([^`]+)`", r"<code>\1</code>", escape(each)) for each in sentences)
    return f"<ul>{''.join(f'<li>{each}</li>' for each in items)}</ul>" if sentences else ""


def _figures(side: Side, names: dict[Any, str]) -> str:
    keys = list(side.by_class)
    names = {key: names.get(key) or describe(key) for key in keys}
    is_numbers = [key is None or isinstance(key, tuple) and key[1] is None for key in keys]
    shown = ["the share of each class that the model gets"] * (not all(is_numbers))
    shown += ["the variance that the model explains"] * any(is_numbers)
    text = f'<p class="key">○ before and ● after: {", or ".join(shown)}.</p>'
    if len(keys) > _MAX_ROWS:
        keys = worst_first(side)
        text += f"{_overview(side, keys)}<p>The {_MAX_ROWS} worst of {len(keys):,} classes:</p>"
    head = "".join(f"<th>{each}</th>" for each in HEADER)
    rows = "".join(
        f"<tr>{''.join(f'<td>{escape(x)}</td>' for x in (names[key], *cells(side, key)))}</tr>"
        for key in side.by_class
    )
    table = f"<details><summary>All figures</summary><table><tr>{head}</tr>{rows}</table></details>"
    return text + _rows(side, keys[:_MAX_ROWS], names) + table


def _rows(side: Side, keys: list[Any], names: dict[Any, str]) -> str:
    """A row for each class, with a line from before to after."""

    def place(share: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * max(share, 0)

    bottom, parts = _ROW * (len(keys) + 1), []
    for share in (0, 0.25, 0.5, 0.75, 1):
        parts.append(_line("grid", place(share), _ROW - 4, place(share), bottom))
        parts.append(_text(place(share), 14, f"{share:.0%}", "middle"))
    for row, key in enumerate(keys):
        score, y, name = side.by_class[key], _ROW * (row + 1.5), names[key]
        short = name if len(name) <= _MAX_LETTERS else f"{name[: _MAX_LETTERS - 1]}…"
        trend, (_, before, after) = _trend(side, key), cells(side, key)
        parts.append(f"<g><title>{escape(name)}</title>{_text(_LEFT - 14, y + 4, short, 'end')}")
        if score.before is not None:
            parts.append(_line(trend, place(score.before), y, place(score.after), y, 2.5))
            parts.append(f'<circle class="before" cx="{place(score.before):.1f}" cy="{y}" r="6"/>')
        parts.append(f'<circle class="{trend}" cx="{place(score.after):.1f}" cy="{y}" r="4"/>')
        parts.append(f"{_text(_WIDTH - 4, y + 4, f'{before} → {after}', 'end')}</g>")
    return _svg(bottom + 4, "Each class before and after", parts)


def _overview(side: Side, keys: list[Any]) -> str:
    """All classes side by side, each an upright line from before to after."""

    def place(share: float) -> float:
        return 10 + _HEIGHT * (1 - max(share, 0))

    left, parts = 48, []
    step = (_WIDTH - 4 - left) / len(keys)
    for share in (0, 0.5, 1):
        parts.append(_line("grid", left, place(share), _WIDTH, place(share)))
        parts.append(_text(left - 8, place(share) + 4, f"{share:.0%}", "end"))
    for column, key in enumerate(keys):
        score, x, trend = side.by_class[key], left + step * (column + 0.5), _trend(side, key)
        start = place(score.after if score.before is None else score.before)
        parts.append(_line(trend, x, start, x, place(score.after), min(step / 2, 2.5)))
        parts.append(
            f'<circle class="{trend}" cx="{x:.1f}" cy="{place(score.after):.1f}" r="1.5"/>'
        )
    parts.append(_text(left, _HEIGHT + 30, f"All {len(keys):,} classes, the worst first", "start"))
    return _svg(_HEIGHT + 38, "All classes before and after", parts)


def _trend(side: Side, key: Any) -> str:
    score = side.by_class[key]
    return "down" if score.before is not None and score.after < score.before else "up"


def _svg(height: float, label: str, parts: list[str]) -> str:
    start = f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{label}">'
    return f"{start}{''.join(parts)}</svg>"


def _line(kind: str, x1: float, y1: float, x2: float, y2: float, width: float = 1) -> str:
    ends = f'x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"'
    return f'<line class="{kind}" {ends} stroke-width="{width:.2g}"/>'


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'
