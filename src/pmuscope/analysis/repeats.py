"""Repeated runs: each run's totals by themselves, and their mean with its spread."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pmuscope.analysis.grouping import By, key_order, parse_by
from pmuscope.analysis.repeats_student import t_quantile
from pmuscope.analysis.summary import Summary
from pmuscope.analysis.totals import Totals, compute_totals
from pmuscope.recording.layout import Health, Key, Layout
from pmuscope.recording.slices import Slices

TAIL = 0.025  # on each side of a 95% interval
type Row = dict[str, Any]


def summary_for(layout: Layout) -> Summary:
    return (RepeatedSummary if "run_durations_ns" in layout.about else Summary)(layout)


@dataclass(frozen=True)
class Sample:
    """One event or metric over the runs that have a value for it."""

    runs: int
    mean: float
    stddev: float | None  # between runs; unknown for one
    below: float  # how far rotation alone may have moved the mean, at 95%
    above: float
    floor: float  # no run can have been below this

    @classmethod
    def of(cls, rows: Iterable[Row]) -> Sample | None:
        known = [row for row in rows if row["value"] is not None]
        if not known:
            return None
        runs, values = len(known), [row["value"] for row in known]
        mean = values[0] + math.fsum(value - values[0] for value in values) / runs
        stddev = math.hypot(*(value - mean for value in values)) / math.sqrt(runs - 1) if runs > 1 else None
        below, above = (
            math.hypot(*(row[end] - row["value"] for row in known)) / runs for end in ("low", "high")
        )
        return cls(
            runs, mean, stddev, below, above, 0 if min(row["low"] for row in known) >= 0 else -math.inf
        )

    def interval(self) -> tuple[float, float]:
        """95% bounds for the mean of very many runs."""
        spread = t_quantile(TAIL, self.runs - 1) * self.stddev / math.sqrt(self.runs) if self.stddev else 0
        low = self.mean - math.hypot(spread, self.below)
        return max(low, self.floor), self.mean + math.hypot(spread, self.above)


class RepeatedSummary(Summary):
    """A summary of all the runs together that also sums each as if it had been the only one."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._layout = layout
        self._summaries: dict[Key | None, Summary] = {}
        self._spans_ns: dict[Key | None, tuple[int, int]] = {}
        self._within_run: list[int] = []  # each channel's number among those of its run
        self._arrays = np.zeros((2, 0), np.int64)  # that number, and the position of the run in _summaries

    def add(self, blocks: Iterable[Slices]) -> None:
        for block in blocks:
            super().add([block])
            self._follow_channels()
            numbers, positions = self._arrays[:, block.channel]
            for position in np.unique(positions).tolist():
                own = positions == position
                part = replace(block, channel=numbers).take(slice(None) if own.all() else own)
                run = self._layout.channels[block.channel[own.argmax()]].get("run")
                self._summaries[run].add([part])
                first, last = self._spans_ns.get(run, (1 << 63, -1 << 63))
                self._spans_ns[run] = min(first, int(part.start_ns.min())), max(last, int(part.end_ns.max()))

    def _follow_channels(self) -> None:
        layout, known = self._layout, self._arrays.shape[1]
        if known == len(layout.channels):
            return
        for keys in layout.channels[known:]:
            if keys.get("run") not in self._summaries:
                self._summaries[keys.get("run")] = Summary(replace(layout, channels=[]))
            channels = self._summaries[keys.get("run")].sums.layout.channels
            restated = keys.get("restates")
            is_valid = isinstance(restated, int) and 0 <= restated < len(self._within_run)
            self._within_run.append(len(channels))
            channels.append(keys | {"restates": self._within_run[int(restated or 0)]} if is_valid else keys)
        position_of = {run: position for position, run in enumerate(self._summaries)}
        positions = [position_of[keys.get("run")] for keys in layout.channels[known:]]
        self._arrays = np.hstack([self._arrays, [self._within_run[known:], positions]])

    def each_run(self, health: Health, by: By = None) -> list[Totals]:
        """The totals of each finished run. A run that was cut off counts only if it is the sole one."""
        self._follow_channels()
        listed = self._layout.about.get("run_durations_ns")
        durations_ns: dict[Key | None, int] = {
            run: ns
            for run, ns in enumerate(listed if isinstance(listed, list) else [], 1)
            if isinstance(ns, int) and 0 <= ns < 1 << 63 and run in self._summaries
        }
        durations_ns = durations_ns or {run: last - first for run, (first, last) in self._spans_ns.items()}
        return [
            timed(compute_totals(self._summaries[run].sums, replace(health, duration_ns=ns), by), ns)
            for run, ns in durations_ns.items()
        ] or [timed(compute_totals(self.sums, health, by), 0)]

    def mean_totals(self, health: Health, by: By = None) -> Totals:
        """The mean run. Rows gain `runs`, `stddev` and `duration_ns`. By "run", each row is of one run."""
        keys = parse_by(by, self._layout)
        runs = self.each_run(health, keys)
        rows_of: dict[tuple[int, tuple[Any, ...]], list[Row]] = defaultdict(list)
        for totals in runs:
            for cell, row in zip(totals.cells, totals.rows, strict=True):
                rows_of[cell].append(row)
        cells = sorted(rows_of, key=lambda cell: (cell[0], key_order(cell[1])))
        expected = 1 if "run" in keys else len(runs)
        # A program that did not run counted 0.
        if "comm" in keys and {"run", "thread", "pid"}.isdisjoint(keys):
            for (index, _), rows in rows_of.items():
                if self._layout.is_count(index) and rows[0]["value"] is not None:
                    rows += [rows[0] | {"value": 0.0, "low": 0.0, "high": 0.0}] * (expected - len(rows))
        return Totals(keys, [_mean_row(rows_of[cell], expected) for cell in cells], cells)


def timed(totals: Totals, duration_ns: int) -> Totals:
    """The same totals, each row with the length of its run."""
    return replace(totals, rows=[row | {"duration_ns": duration_ns} for row in totals.rows])


def _mean_row(rows: list[Row], expected_runs: int) -> Row:
    sample = Sample.of(rows)
    if sample is None:
        return rows[0] | {"runs": 0, "stddev": None}
    known = [row for row in rows if row["value"] is not None]
    low, high = sample.interval()
    notes = [note for row in known for note in row["note"].split("; ")]
    notes += [f"in {sample.runs} of {expected_runs} runs"] * (sample.runs < expected_runs)
    is_suspect = any(row["quality"] == "suspect" for row in known)
    return known[0] | {
        "value": sample.mean,
        "low": low,
        "high": high,
        "coverage": math.fsum(row["coverage"] for row in known) / sample.runs,
        "quality": "suspect" if is_suspect else "exact" if low == high else "estimate",
        "parts": max(row["parts"] for row in known),
        "skew_ns": max(row["skew_ns"] for row in known),
        "note": "; ".join(filter(None, dict.fromkeys(notes))),
        "duration_ns": sum(row["duration_ns"] for row in known) // sample.runs,
        "runs": sample.runs,
        "stddev": sample.stddev,
    }
