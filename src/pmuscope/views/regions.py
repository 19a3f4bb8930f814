"""The summary of a program's regions, as text and as a notebook's HTML."""

import html
import itertools
from collections.abc import Sequence
from typing import Any

from pmuscope.durations import SECOND, format_duration
from pmuscope.views.text import format_number, format_table, printable

type Row = dict[str, Any]
_HEADERS = ("event", "total", "95% interval", "coverage", "mean", "median", "p99", "unit", "note")
_NUMBERS = _HEADERS[1:-2]
_NOTHING = "No region has ended yet."


def format_regions(rows: Sequence[Row], notes: Sequence[str]) -> str:
    lines = format_table(_HEADERS, list(map(_cells, rows)), right=_NUMBERS).split("\n")
    remaining = iter(lines[1:])
    parts = [
        "\n  ".join([printable(title), lines[0], *itertools.islice(remaining, len(own))])
        for title, own in _by_region(rows)
    ]
    remarks = "\n".join(f"note: {printable(note)}" for note in notes)
    return "\n\n".join(filter(None, [*(parts or [_NOTHING]), remarks]))


def regions_html(rows: Sequence[Row], notes: Sequence[str]) -> str:
    shown = [column for column, cells in enumerate(zip(*map(_cells, rows), strict=True)) if any(cells)]

    def line(tag: str, cells: Sequence[str]) -> str:
        sides = ["right" if header in _NUMBERS else "left" for header in _HEADERS]
        inside = (f'<{tag} style="text-align:{sides[n]}">{_escaped(cells[n])}</{tag}>' for n in shown)
        return f"<tr>{''.join(inside)}</tr>"

    lines = []
    for title, own in _by_region(rows):
        lines.append(f'<tr><th colspan="{len(shown)}" style="text-align:left">{_escaped(title)}</th></tr>')
        lines += [line("td", _cells(row)) for row in own]
    table = f"<table><thead>{line('th', _HEADERS)}</thead><tbody>{''.join(lines)}</tbody></table>"
    return (table if rows else f"<p>{_NOTHING}</p>") + "".join(f"<p>{_escaped(note)}</p>" for note in notes)


def _escaped(text: str) -> str:
    return html.escape(printable(text))


def _by_region(rows: Sequence[Row]) -> list[tuple[str, list[Row]]]:
    groups = itertools.groupby(rows, lambda row: (row["region"], row["executions"]))
    return [
        (f"{region}: {count:,} execution{'s' * (count != 1)}", list(own)) for (region, count), own in groups
    ]


def _cells(row: Row) -> list[str]:
    ns_per_unit = {"ns": 1, "s": SECOND}.get(row["unit"])

    def number(value: float | None) -> str:
        if value is not None and ns_per_unit and 0 <= value < float("inf"):
            return format_duration(round(value * ns_per_unit))
        return format_number(value)

    is_estimate = row["value"] is not None and row["low"] != row["high"]
    return [
        row["name"],
        number(row["value"]),
        f"{number(row['low'])} to {number(row['high'])}" if is_estimate else "",
        f"{row['coverage']:.1%}" if is_estimate else "",
        *("" if row[name] is None else number(row[name]) for name in ("mean", "median", "p99")),
        "" if ns_per_unit else row["unit"],
        row["note"],
    ]
