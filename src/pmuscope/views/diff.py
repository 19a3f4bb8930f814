"""A comparison as text or JSON."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pmuscope.analysis.compare import Change, Side
from pmuscope.analysis.repeats import Sample
from pmuscope.durations import MS, format_duration
from pmuscope.views.json_output import plain
from pmuscope.views.terminal import format_spread
from pmuscope.views.text import format_number, format_table, printable


@dataclass
class Comparison:
    files: Sequence[str]
    sides: Sequence[Side]
    changes: Sequence[Change]
    failed: Sequence[bool]  # for each change
    notes: Sequence[str]


def format_comparison(comparison: Comparison) -> str:
    lines = [
        f"{label}: {printable(file)}, {_runs(side.elapsed)}"
        for label, file, side in zip("AB", comparison.files, comparison.sides, strict=True)
    ]
    numeric = ("A", "A spread", "B", "B spread", "change", "95% interval")
    headers = ["event", *comparison.sides[0].keys, *numeric[:4], "unit", *numeric[4:], "verdict", "note"]
    rows = [
        _row(change, failed) for change, failed in zip(comparison.changes, comparison.failed, strict=True)
    ]
    lines += ["", format_table(headers, rows, right=numeric)]
    lines += [""] * bool(comparison.notes) + [f"note: {printable(note)}" for note in comparison.notes]
    return "\n".join(lines) + "\n"


def _runs(elapsed: Sample) -> str:
    runs = "1 run" if elapsed.runs == 1 else f"{elapsed.runs} runs"
    return (
        f"{runs} of {format_duration(elapsed.mean)} {_spread(elapsed) or ''}".rstrip()
        if elapsed.mean
        else runs
    )


def _spread(sample: Sample | None) -> str | None:
    return format_spread(sample.mean, sample.stddev) if sample else None


def _row(change: Change, failed: bool) -> list[Any]:
    in_ns = change.unit in ("ns", "ns/s")
    bounds = change.interval()
    values = [
        cell
        for sample in (change.before, change.after)
        for cell in (format_number(sample.mean / (MS if in_ns else 1) if sample else None), _spread(sample))
    ]
    return [
        change.name,
        *("-" if key is None else key for key in change.key),
        *values,
        f"ms{change.unit[2:]}" if in_ns else change.unit,
        format_share(change.relative),
        " to ".join(map(format_share, bounds)) if bounds and bounds[0] != bounds[1] else None,
        _verdict(change) + ": FAILS" * failed,
        change.note,
    ]


def format_share(share: float | None) -> str:
    if share is None:
        return ""
    return f"{'+' if share > 0 else '-'}∞" if math.isinf(share) else f"{share:+,.1%}" if share else "0%"


def _verdict(change: Change) -> str:
    if not change.is_comparable:
        return ""
    if direction := change.direction:
        return ("higher" if direction > 0 else "lower") + "?" * (not change.knows_spread)
    return "same" if change.relative == 0 else "within noise"


def comparison_json(comparison: Comparison) -> str:
    sides = {
        label: {"file": file, "runs": side.elapsed.runs, "duration_ns": round(side.elapsed.mean)}
        for label, file, side in zip("ab", comparison.files, comparison.sides, strict=True)
    }
    changes = [
        _json_row(change, comparison.sides[0].keys) | {"fails": failed}
        for change, failed in zip(comparison.changes, comparison.failed, strict=True)
    ]
    return (
        json.dumps(sides | {"changes": changes, "fails": any(comparison.failed), "notes": comparison.notes})
        + "\n"
    )


def _json_row(change: Change, keys: Sequence[str]) -> dict[str, Any]:
    row: dict[str, Any] = {
        "name": change.name,
        **dict(zip(keys, change.key, strict=True)),
        "unit": change.unit,
    }
    for label, sample in (("a", change.before), ("b", change.after)):
        row |= {label: sample and sample.mean, f"{label}_stddev": sample and sample.stddev}
        row[f"{label}_runs"] = sample.runs if sample else 0
    low, high = change.interval() or (None, None)
    # With single runs, a change beyond the rotation error may still be ordinary variation.
    is_decided = change.is_comparable and (change.knows_spread or not change.direction)
    row |= {"change": change.relative, "low": low, "high": high}
    row |= {"significant": bool(change.direction) if is_decided else None, "note": change.note}
    return {name: plain(value) for name, value in row.items()}
