"""Totals, timelines and health as text."""

import math
from collections.abc import Iterator
from typing import Any

from pmuscope.analysis.grouping import THREAD_KEYS, merges_threads
from pmuscope.analysis.timeline import Buckets, Timeline
from pmuscope.analysis.totals import Totals
from pmuscope.durations import MS, SECOND, format_duration
from pmuscope.recording.layout import Health, Layout
from pmuscope.views.text import format_number, format_table, printable, sparkline

_SPARKLINE_WIDTH = 24
_NOTABLE_SKEW = 0.01  # of the run


def format_report(layout: Layout, health: Health, totals: Totals, outline: Timeline | None = None) -> str:
    target = layout.about.get("target")
    title = (
        f"{printable(target)}, {format_duration(health.duration_ns)}"
        if target
        else format_duration(health.duration_ns)
    )
    notes = [*health.notes, *_missing_keys(layout, totals)]
    if (runs := max((row.get("runs", 1) for row in totals.rows), default=1)) > 1:
        mean_ns = next(row["duration_ns"] for row in totals.rows if row["runs"] == runs)
        title += f": the mean of {runs} runs of {format_duration(mean_ns)}"
        notes.append("The spread is the standard deviation between runs. The interval is that of their mean.")
    if merges_threads(layout, totals.keys):
        fix = "Only a finished run parts them."
        if health.complete:
            fix = "To part them, let pmuscope start the program, and count with --by thread."
        notes.append(f"Each row includes the threads and children that it started. {fix}")
    lines = [title, "", _totals_table(layout, health, totals, outline), "", format_health(health)]
    return "\n".join(lines + [f"note: {printable(note)}" for note in notes]) + "\n"


def _totals_table(layout: Layout, health: Health, totals: Totals, outline: Timeline | None) -> str:
    is_restated = not THREAD_KEYS.isdisjoint(totals.keys) and any(
        "restates" in keys for keys in layout.channels
    )
    lines = _sparklines(outline) if outline and not is_restated else {}  # a started thread has only its total
    names = (
        {keys.get("thread"): keys.get("comm") for keys in layout.channels}
        if totals.keys in (("thread",), ("pid",))
        else {}
    )
    names.pop(None, None)
    rows = []
    for row, cell in zip(totals.rows, totals.cells, strict=True):
        is_count = layout.is_count(cell[0])
        factor, unit = (1 / MS, "ms") if row["unit"] == "ns" and is_count else (1, row["unit"])
        whole = is_count and not unit and layout.events[cell[0]].scale == 1 and not row.get("stddev")
        value = None if row["value"] is None else round(row["value"]) if whole else row["value"] * factor
        duration_ns = row.get("duration_ns", health.duration_ns)  # of one run, if there are several
        rate = value * SECOND / duration_ns if is_count and value is not None and duration_ns else None
        notes = [row["note"]] + [f"parts up to {format_duration(row['skew_ns'])} apart"] * (
            row["skew_ns"] > max(health.duration_ns * _NOTABLE_SKEW, MS) and "cpu" in layout.channels[0]
        )
        rows.append(
            [
                row["name"],
                *("-" if key is None else key for key in cell[1]),
                names.get(cell[1][0]) if names else None,
                format_number(value),
                unit,
                format_spread(row["value"], row.get("stddev")),
                _interval(row, factor),
                f"{row['coverage']:.1%}" if row["coverage"] < 1 and value is not None else None,
                None if rate is None else format_number(float(f"{rate:.4g}")),
                lines.get(cell),
                "; ".join(filter(None, notes)),
            ]
        )
    headers = [
        "event",
        *totals.keys,
        "name",
        "value",
        "unit",
        "spread",
        "95% interval",
        "coverage",
        "per second",
        "over time",
        "note",
    ]
    return format_table(headers, rows, right=("value", "spread", "95% interval", "coverage", "per second"))


def format_spread(mean: float | None, stddev: float | None) -> str | None:
    return f"±{stddev / abs(mean):.1%}" if mean and stddev is not None else None


def _interval(row: dict[str, Any], factor: float) -> str | None:
    value, low, high = row["value"], row["low"], row["high"]
    if value is None or low == high:
        return None
    if math.isinf(high) or not value or high - low > abs(value):
        return f"{format_number(low * factor)} to {format_number(high * factor)}"
    return f"-{(value - low) / abs(value):.1%} +{(high - value) / abs(value):.1%}"


def _sparklines(outline: Timeline) -> dict[tuple[int, tuple[Any, ...]], str]:
    buckets = outline.take(max(outline.pending() - 1, 0))  # the last is partly beyond the end
    if len(buckets.time_ns) < 2:
        return {}
    values = buckets.values.value
    return {
        (row, buckets.keys[group]): sparkline(values[row, group], _SPARKLINE_WIDTH)
        for row, group in buckets.series
    }


def _missing_keys(layout: Layout, totals: Totals) -> list[str]:
    fixes = {
        "cpu": " Record with -a, -C or --by cpu.",
        "thread": " Record a command, -p or -t.",
        "cgroup": " Record with -G.",
    }
    return [
        f"These counts have no {key}.{fixes.get(key, '')}"
        for key in totals.keys
        if all(row[key] is None for row in totals.rows) and not any(key in keys for keys in layout.channels)
    ]


def format_health(health: Health) -> str:
    parts = [] if health.complete else ["INCOMPLETE: the source ends early"]
    if health.slice_ns:
        revisit_ns = health.revisit_ns or 0
        revisit = (
            f", each set seen every {format_duration(revisit_ns)}" if revisit_ns > health.slice_ns else ""
        )
        parts.append(f"slice {format_duration(health.slice_ns)}{revisit}")
    if health.slices_due:
        share = min(health.slices_delivered / health.slices_due, 1)
        parts.append(f"{health.slices_delivered:,} of {health.slices_due:,} slices ({share:.1%})")
    parts.append(f"{health.records_lost:,} records lost, {health.throttles:,} throttles")
    if health.cpu_time_ns is not None:
        parts.append(f"pmuscope used {format_duration(health.cpu_time_ns)} of CPU")
    return "health: " + "; ".join(parts)


def format_buckets(buckets: Buckets, *, header: bool) -> str:
    """A line per bucket and series. Widths are fixed, so that stretches printed one after another line up."""
    cells = [("event", *buckets.key_names)]
    cells += [
        tuple(printable("-" if one is None else one) for one in (buckets.names[row], *buckets.keys[group]))
        for row, group in buckets.series
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    heading, *labels = ("  ".join(map(str.ljust, line, widths, strict=True)) for line in cells)
    lines = [f"{'time (s)':>12}  {heading}  {'value':>18}"] if header else []
    rows, groups = zip(*buckets.series, strict=True) if buckets.series else ((), ())
    columns: Iterator[list[Any]] = (
        array[rows, groups].T.tolist() if rows else [] for array in buckets.values
    )
    for time_ns, *series in zip(buckets.time_ns.tolist(), *columns, strict=False):
        for label, row, value, low, high, coverage in zip(labels, rows, *series, strict=True):
            unit = buckets.units[row]
            if unit == "ns":
                value, low, high, unit = value / MS, low / MS, high / MS, "ms"
            line = f"{time_ns / SECOND:12.6f}  {label}  {format_number(value):>18} {printable(unit)}"
            if coverage < 1 and value == value:
                line += f"  ({coverage:.0%} observed; {format_number(low)} to {format_number(high)})"
            lines.append(line.rstrip())
    return "".join(line + "\n" for line in lines)
