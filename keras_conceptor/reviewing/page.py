"""A review as HTML. It loads nothing, and runs no script."""

import re
from html import escape

from keras_conceptor.reviewing.tables import Row, Section

_MEANINGS = {
    "passed": "The new data was learned, and the old side is within its limits.",
    "unverified": "No fault was found, but not all could be checked.",
    "rejected": "It should not be shipped.",
}
# Rows past this many are folded away.
_MAX_ROWS = 15
_STYLE = """
.kc{font:15px/1.5 system-ui,sans-serif;color:#1c2127;background:#fff;max-width:880px;margin:auto;
padding:16px;overflow-wrap:anywhere}
.kc header{border-left:8px solid #1a7f45;background:#edf8f1;padding:10px 18px}
.kc .rejected{border-color:#c2340a;background:#fdf0eb}
.kc .unverified{border-color:#a86a00;background:#fff7e3}
.kc h1{margin:0;font-size:28px}.kc h2{margin:28px 0 4px;font-size:19px}.kc p{margin:4px 0}
.kc ul{margin:8px 0;padding-left:20px}.kc li{margin:4px 0}
.kc summary{cursor:pointer;margin-top:12px;color:#1f66c1}
.kc table{border-collapse:collapse;width:100%;font-variant-numeric:tabular-nums;margin-top:8px}
.kc td,.kc th{text-align:right;padding:3px 8px;border-bottom:1px solid #dde1e6;white-space:nowrap}
.kc .word{text-align:left;white-space:normal;min-width:4em}
.kc .bad{color:#b02e08;font-weight:600}
"""


def document(model_name: str, content: str) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        f"<title>Review of {escape(model_name)}</title></head><body>{content}</body></html>\n"
    )


def body(verdict: str, facts: str, sentences: list[str], sections: list[Section]) -> str:
    items = (re.sub("`([^`]+)`", r"<code>\1</code>", escape(each)) for each in sentences)
    listed = f"<ul>{''.join(f'<li>{each}</li>' for each in items)}</ul>" if sentences else ""
    parts = [
        f'<style>{_STYLE}</style><div class="kc"><header class="{verdict}"><p>{escape(facts)}</p>',
        f"<h1>{verdict.capitalize()}</h1><p>{_MEANINGS[verdict]}</p>{listed}</header>",
    ]
    return "\n".join([*parts, *map(_section, sections), "</div>"])


def _section(section: Section) -> str:
    text, rows = f"<p>{escape(section.text)}</p>", section.rows
    if section.is_detail:
        return _folded(section.title, text + _table(section, rows))
    rest = rows[_MAX_ROWS:]
    more = _folded(f"{len(rest):,} more", _table(section, rest)) if rest else ""
    return f"<h2>{section.title}</h2>{text}{_table(section, rows[:_MAX_ROWS])}{more}"


def _folded(title: str, content: str) -> str:
    return f"<details><summary>{title}</summary>{content}</details>"


def _table(section: Section, rows: list[Row]) -> str:
    def line(tag: str, row: Row) -> str:
        kinds = ["word"] * section.words + ["figure"] * len(row.cells)
        cells = (
            f'<{tag} class="{k}">{escape(x)}</{tag}>'
            for k, x in zip(kinds, row.cells, strict=False)
        )
        return f'<tr class="{"bad" if row.is_bad else "plain"}">{"".join(cells)}</tr>'

    lines = [line("th", Row(section.header)), *(line("td", each) for each in rows)]
    return f"<table>{''.join(lines)}</table>" if rows else ""
