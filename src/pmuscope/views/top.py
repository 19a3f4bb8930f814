"""What `top` shows and what its keys do, apart from any terminal."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from pmuscope.analysis.grouping import key_order
from pmuscope.analysis.recent_board import HISTORY, Panel
from pmuscope.durations import MS, format_duration
from pmuscope.events.listing import matches
from pmuscope.recording.layout import Health, Layout
from pmuscope.views.json_output import plain
from pmuscope.views.terminal import format_health
from pmuscope.views.text import format_number, printable, sparkline

SORTS = ("now", "mean", "peak", "total", "name", "given")
_NUMBER_WIDTH = 9
_SHORTEST_TREND = 10
_FIXED_LINES = 4  # title, health, headings, keys
_PREFIXES = " kMGTPE"
type _Series = tuple[int, int]


@dataclass(frozen=True)
class Frame:
    whole: Panel
    parts: Panel
    health: Health


@dataclass
class View:
    """Keys are single characters, or up, down, left, right, pageup, pagedown, home, end, enter, escape, backspace."""

    layout: Layout
    by: tuple[str, ...]
    sort: str = "now"
    pattern: str = ""
    reverse: bool = False
    is_typing: bool = False
    is_paused: bool = False
    is_finished: bool = False
    opened: int | None = None  # the row that is drilled into
    frame: Frame | None = None
    _cursor: _Series | None = None  # follows its row as the order changes; None stays on the first line
    _scroll: int = 0
    _page: int = 1
    _order: list[_Series] = field(default_factory=list)

    def show(self, frame: Frame) -> None:
        if not self.is_paused:
            self.frame = frame

    def press(self, key: str) -> None:
        steps = {"up": -1, "down": 1, "pageup": -self._page, "pagedown": self._page}
        steps |= {"home": -len(self._order), "end": len(self._order)}
        if not self.is_typing:
            key = {"k": "up", "j": "down", "right": "enter", "left": "escape", "backspace": "escape"}.get(
                key, key
            )
        if key in steps and self._order:
            self._cursor = self._order[min(max(self._position() + steps[key], 0), len(self._order) - 1)]
        elif self.is_typing:
            self._type(key)
        elif key == "enter" and self.opened is None and self._order:
            self.opened, self._cursor = self._order[self._position()][0], None
        elif key == "escape" and self.opened is not None:
            self._cursor, self.opened = (self.opened, 0), None
        elif key in ("escape", "/"):
            self.pattern, self.is_typing, self.opened = "", key == "/", None
        elif key in ("s", "S"):
            self.sort, self._cursor = (
                SORTS[(SORTS.index(self.sort) + (1 if key == "s" else -1)) % len(SORTS)],
                None,
            )
        elif key == "r":
            self.reverse, self._cursor = not self.reverse, None
        elif key in (" ", "p"):
            self.is_paused = not self.is_paused
        elif key in ("q", "Q"):
            self.is_finished = True
        self._order = self._sorted()

    def _type(self, key: str) -> None:
        if key in ("enter", "escape"):
            self.is_typing, self.pattern = False, self.pattern if key == "enter" else ""
        elif key == "backspace":
            self.pattern = self.pattern[:-1]
        elif len(key) == 1 and key.isprintable():
            self.pattern += key

    def passes_filter(self, name: str) -> bool:
        """Brackets and stars may be part of a name, as well as of a glob."""
        return self.pattern.lower() in name.lower() or matches(self.pattern, name)

    def _position(self) -> int:
        return self._order.index(self._cursor) if self._cursor in self._order else 0

    def _panel(self) -> Panel | None:
        if self.frame is None:
            return None
        return self.frame.whole if self.opened is None else self.frame.parts

    def _sorted(self) -> list[_Series]:
        panel = self._panel()
        if panel is None:
            return []
        if self.opened is None:
            chosen = [one for one in panel.series if self.passes_filter(panel.names[one[0]])]
        else:
            chosen = [one for one in panel.series if one[0] == self.opened]
        if self.sort == "name":
            chosen.sort(key=lambda one: key_order([panel.names[one[0]].lower(), *panel.keys[one[1]]]))
        elif self.sort != "given":
            values = getattr(panel, self.sort).tolist()
            shown = {
                one: values[one[0]][one[1]] / (MS if panel.units[one[0]] == "ns" else 1) for one in chosen
            }
            chosen.sort(key=lambda one: math.inf if math.isnan(shown[one]) else -shown[one])
        return chosen[::-1] if self.reverse else chosen

    def lines(self, width: int, height: int | None = None) -> list[tuple[str, str]]:
        """Each line's text and role: title, heading, cursor, or "". With no height, all rows and no cursor."""
        panel, self._order = self._panel(), self._sorted()
        target = printable(self.layout.about.get("target", ""))
        if self.frame is None or panel is None:
            return [(f"pmuscope top: {target}", "title"), ("Counting…", "")]
        health = replace(self.frame.health, complete=True)  # still running is not cut off
        state = "  PAUSED" * self.is_paused
        subject = "" if self.opened is None else f"{printable(panel.names[self.opened])} of "
        title = f"pmuscope top, {format_duration(health.duration_ns)}{state}: {subject}{target}"
        notes = [f"note: {printable(note)}" for note in self._notes(health)]
        visible, cursor = self._order, None
        if height is not None:
            notes = notes[: height // 8]
            self._page, position = max(height - _FIXED_LINES - len(notes), 1), self._position()
            self._scroll = min(
                max(self._scroll, position - self._page + 1), position, max(len(visible) - self._page, 0)
            )
            visible, cursor = visible[self._scroll : self._scroll + self._page], position - self._scroll
        heading, *rows = self._table(panel, visible, width)
        lines = [
            (title, "title"),
            (format_health(health), ""),
            *((note, "") for note in notes),
            (heading, "heading"),
        ]
        lines += [(row, "cursor" if number == cursor else "") for number, row in enumerate(rows)]
        if height is not None:
            lines += [("", "")] * (height - len(lines) - 1) + [(self._footer(), "heading")]
        return lines

    def _notes(self, health: Health) -> list[str]:
        missing = [f"{event.name}: {event.why_missing}" for event in self.layout.events if event.why_missing]
        return [*health.notes, *missing]

    def _footer(self) -> str:
        if self.is_typing:
            return f"filter: {self.pattern}_   (Enter keeps it, Esc clears it)"
        enter = f"Enter by {','.join(self.by)}" if self.opened is None else "Esc back"
        count = f"{self._position() + 1}/{len(self._order)}" if self._order else "no rows"
        pattern = f"/ filter: {self.pattern}" if self.pattern else "/ filter"
        return f"{count}  {enter}  s sort: {self.sort}  r reverse  {pattern}  p pause  q quit"

    def _label(self, panel: Panel, series: _Series) -> str:
        if self.opened is None:
            return printable(panel.names[series[0]])
        return " ".join("-" if key is None else printable(key) for key in panel.keys[series[1]])

    def _table(self, panel: Panel, visible: list[_Series], width: int) -> Iterator[str]:
        columns = ["now", "mean", *["peak"] * (self.opened is None), "total"]
        heading = "event" if self.opened is None else ",".join(self.by)
        units = {row: _unit(panel, row) for row, _ in self._order}
        unit_width = min(max(map(len, ["unit", *units.values()])), 12)
        is_rotated = any(panel.coverage[one] < 1 for one in self._order)
        numbers_width = (_NUMBER_WIDTH + 1) * len(columns) + unit_width + 3 + 6 * is_rotated
        longest = max(len(label) for label in [heading, *(self._label(panel, one) for one in self._order)])
        label_width = min(longest, max(width - numbers_width - _SHORTEST_TREND, 12))
        trend_width = min(max(width - numbers_width - label_width - 1, 1), HISTORY)

        def line(label: str, numbers: list[str], unit: str, seen: str, trend: str) -> str:
            label = label if len(label) <= label_width else "…" + label[1 - label_width :]
            cells = "".join(f" {number:>{_NUMBER_WIDTH}}" for number in numbers)
            cells += f" {unit:{unit_width}.{unit_width}}" + f" {seen:>5}" * is_rotated
            return f"{label:{label_width}}{cells}  {trend}".rstrip()

        arrow = "▲" if self.reverse else "▼"
        yield line(
            heading, [arrow * (name == self.sort) + name for name in columns], "unit", "seen", "history"
        )
        for one in visible:
            factor = 1 / MS if panel.units[one[0]] == "ns" else 1
            numbers = [_short(getattr(panel, name)[one] * factor) for name in columns]
            seen = f"{panel.coverage[one]:.0%}" if panel.coverage[one] < 1 else ""
            trend = sparkline(panel.trend(*one, trend_width), trend_width)
            yield line(self._label(panel, one), numbers, units[one[0]], seen, trend)


def _unit(panel: Panel, row: int) -> str:
    return ("ms" if panel.units[row] == "ns" else printable(panel.units[row])) + "/s" * panel.is_count[row]


def _short(value: float) -> str:
    """At most nine characters."""
    if not 1e6 <= abs(value) < 1e21:
        return format_number(value) if not abs(value) >= 1e21 else f"{value:.2g}"
    power = int(math.log10(abs(value))) // 3
    return f"{value / 1000**power:.4g} {_PREFIXES[power]}"


def frame_json(frame: Frame, view: View) -> str:
    def rows(panel: Panel, columns: tuple[str, ...], key_names: tuple[str, ...]) -> list[dict[str, Any]]:
        tables = {name: getattr(panel, name).tolist() for name in columns}
        return [
            {"name": panel.names[row], **dict(zip(key_names, panel.keys[group], strict=True))}
            | {name: plain(table[row][group]) for name, table in tables.items()}
            | {"unit": panel.units[row]}
            for row, group in panel.series
            if view.passes_filter(panel.names[row])
        ]

    columns = ("now", "mean", "total", "coverage")
    return json.dumps(
        {
            "time_ns": frame.health.duration_ns,
            "rows": rows(frame.whole, (*columns, "peak"), ()),
            "parts": rows(frame.parts, columns, view.by),
            "health": dict(frame.health),
        }
    )
