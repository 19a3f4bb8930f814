"""Totals: each channel is scaled by itself, and only then are channels added."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pmuscope.analysis.grouping import IGNORED, By, Grouping, merges_threads
from pmuscope.analysis.intervals import interval
from pmuscope.analysis.metrics import Metric, Values, with_metrics
from pmuscope.analysis.sums import Sums, reduce_at
from pmuscope.durations import SECOND
from pmuscope.recording.layout import EventInfo, Health, Layout
from pmuscope.recording.slices import Floats, Ints

_FEWEST_PAIRS = 4  # of neighbouring observations, for a closed interval
_USUAL = 4  # times the mean length of an unobserved stretch
_NOTABLY_HELD_UP = 1.5
_PARTS_AT_ONCE = 1 << 17  # pairs of event and channel; each takes some 400 bytes of working space


@dataclass
class Totals:
    """`rows` are the results. `cells` has each row's event or metric number, and its group's keys."""

    keys: tuple[str, ...]
    rows: list[dict[str, Any]]
    cells: list[tuple[int, tuple[Any, ...]]]


def compute_totals(sums: Sums, health: Health, by: By = None) -> Totals:
    layout = sums.layout
    grouping = Grouping(layout, by, final=True)
    groups = grouping.of_channels()
    if not grouping.keys:
        grouping.keys.append((None,) * len(grouping.names))
    regions, count = _region_numbers(layout), len(layout.events)
    at_once = max(_PARTS_AT_ONCE // max(len(groups), 1), 1)
    estimates, found = [], []
    for first in range(0, max(count, 1), at_once):
        wanted = range(first, min(first + at_once, count))
        parts = sums.parts(wanted, groups != IGNORED)
        # Parts can stand in for each other if they are of one event, and never if they are of different regions.
        parts["peers"] = parts["event"] * (regions.max(initial=0) + 1) + regions[parts["channel"]]
        shape = (len(wanted), len(grouping.keys))
        combined = partial(_combined, parts["event"] * shape[1] + groups[parts["channel"]], shape)
        estimates.append(_estimate(parts, combined, layout.events[first : wanted.stop], health))
        found.append(_facts(parts, combined))
    events = Values(*map(np.concatenate, zip(*estimates, strict=True)))
    facts = {name: np.concatenate([one[name] for one in found]) for name in found[0]}
    metrics = [Metric(info, layout) for info in layout.metrics]
    values = with_metrics(
        events, metrics, health.duration_ns / SECOND, sums.channels_by_group(grouping) if metrics else []
    )
    return _RowWriter(layout, grouping, values, facts, metrics).totals()


def _combined(cells: Ints, shape: tuple[int, int], values: Floats, combine: np.ufunc = np.add) -> Floats:
    return reduce_at(combine, cells, values, shape[0] * shape[1]).reshape(shape)


def _facts(parts: dict[str, Any], combined: Any) -> dict[str, Floats]:
    facts = {name: combined(parts[name]) for name in ("enabled", "offline", "suspect")}
    facts["speedup"] = combined(np.where(parts["count"] > 0, parts["speedup"], 0), np.maximum)
    facts["unseen"] = combined(parts["blind"] * (parts["running"] == 0))
    facts["parts"] = combined(np.ones(len(parts["event"])))
    facts["skew"] = np.maximum(
        *(combined(parts[edge], np.maximum) - combined(parts[edge], np.minimum) for edge in ("first", "last"))
    )
    return facts


def _region_numbers(layout: Layout) -> Ints:
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(keys.get("region"), len(numbers)) for keys in layout.channels], int)


def _estimate(parts: dict[str, Any], combined: Any, events: list[EventInfo], health: Health) -> Values:
    with np.errstate(all="ignore"):
        # Time before a channel's first observation is filled at its own mean rate, or failing that the event's.
        peers = parts["peers"]
        event_rate = (np.bincount(peers, parts["count"]) / np.bincount(peers, parts["running"]))[peers]
        rate = np.nan_to_num(np.where(parts["running"] > 0, parts["count"] / parts["running"], event_rate))
        fill = parts["fill"] + rate * parts["blind"]
        variance = parts["variance"] * np.where(
            parts["paired"] > 0, 1 + parts["unpaired"] / parts["paired"], 1
        )
        # An unusually long stretch can hide a phase that its neighbours give no sign of.
        usual_ns = (parts["enabled"] - parts["running"]) / np.maximum(parts["pairs"], 2 * _USUAL)
        variance += (rate * np.maximum(parts["stretch"] - _USUAL * usual_ns, parts["blind"])) ** 2
        count, enabled, running = (combined(parts[name]) for name in ("count", "enabled", "running"))
        below = combined(fill * (1 - 1 / parts["slowdown"]))
        above = combined(np.where(fill > 0, fill * (parts["speedup"] - 1), 0))
        # The kernel's switching time is inferred, and its error is the same for every turn and channel.
        misjudged = combined(fill * np.nan_to_num(parts["switching"] / parts["running"]) / 2)
        fill, variance = combined(fill), combined(variance) + misjudged**2
        # While sets are switched the target is partly held up, by an amount that cannot be seen.
        variance += (fill * health.switching_share / 3) ** 2
        low, high = interval(fill, variance, combined(parts["burst"], np.maximum))
        low, high = np.maximum(fill - np.hypot(fill - low, below), 0), fill + np.hypot(high - fill, above)
        estimable = enabled - combined(parts["offline"])
        seen_share = np.where(estimable > 0, running / estimable, 1)
        too_few = (combined(parts["pairs"]) < _FEWEST_PAIRS) & (seen_share < 0.5)
        high = np.where(too_few | ((count == 0) & (seen_share < 0.9)), np.inf, high + (seen_share < 1))
        high = np.where(combined(parts["blind"] * np.isnan(event_rate)) > 0, np.inf, high)
        low = np.where(too_few, 0, low)

        scale = np.c_[[event.scale for event in events]]
        is_level = np.c_[[event.level for event in events]].astype(bool)
        scale = np.where(is_level, scale / estimable, scale)
        has_slices = combined(parts["slices"]) > 0
        scale = np.where(has_slices & ((running > 0) | ((enabled == 0) & ~is_level)), scale, np.nan)
        coverage = np.where(enabled > 0, running / enabled, has_slices)
        return Values((count + fill) * scale, (count + low) * scale, (count + high) * scale, coverage)


class _RowWriter:
    def __init__(
        self,
        layout: Layout,
        grouping: Grouping,
        values: Values,
        facts: dict[str, Floats],
        metrics: list[Metric],
    ) -> None:
        self._layout, self._grouping, self._metrics = layout, grouping, metrics
        self._values = [array.tolist() for array in values]
        self._facts = {name: array.tolist() for name, array in facts.items()}
        self._order = grouping.in_order()
        self._merges_threads = merges_threads(layout, grouping.names)
        self._set_of = {event: events for events in reversed(layout.sets) for event in events}
        self._totals = Totals(grouping.names, [], [])

    def totals(self) -> Totals:
        layout = self._layout
        for index, event in enumerate(layout.events):
            if not event.hidden:
                self._add_rows(index, event.name, event.unit, [index], [event.note])
        for index, metric in enumerate(self._metrics, len(layout.events)):
            inputs = list(metric.inputs.values())
            notes = [metric.info.note, *(layout.events[event].note for event in inputs)]
            self._add_rows(index, metric.info.name, metric.info.unit, inputs, notes)
        return self._totals

    def _add_rows(self, index: int, name: str, unit: str, inputs: list[int], notes: list[str]) -> None:
        parts = self._facts["parts"]
        groups: list[int | None] = [
            group for group in self._order if all(parts[event][group] for event in inputs)
        ]
        for group in groups or [None]:
            key = (None,) * len(self._grouping.names) if group is None else self._grouping.keys[group]
            value, low, high, coverage = (
                np.nan if group is None else one[index][group] for one in self._values
            )
            missing = value != value
            quality = "missing" if missing else "exact" if low == high else "estimate"
            row = {"name": name, "value": value, "low": low, "high": high, "coverage": coverage, "unit": unit}
            row |= dict.fromkeys(("value", "low", "high")) if missing else {}
            row |= {"coverage": 0.0} if group is None else {}
            row |= dict(zip(self._grouping.names, key, strict=True))
            remarks = self._why_missing(inputs, group) if missing else self._remarks(inputs, group or 0)
            row["quality"] = "suspect" if "suspect" in remarks else quality
            row["parts"] = int(self._largest("parts", inputs, group))
            row["skew_ns"] = int(self._largest("skew", inputs, group))
            row["note"] = "; ".join(filter(None, dict.fromkeys([*notes, *remarks])))
            self._totals.rows.append(row)
            self._totals.cells.append((index, key))

    def _largest(self, fact: str, inputs: list[int], group: int | None) -> float:
        return 0 if group is None else max((self._facts[fact][event][group] for event in inputs), default=0)

    def _why_missing(self, inputs: list[int], group: int | None) -> list[str]:
        for event in inputs:
            info = self._layout.events[event]
            prefix = f"{info.name}: " if len(inputs) > 1 or info.hidden else ""
            if info.why_missing or not any(self._facts["parts"][event]):
                return [prefix + (info.why_missing.rstrip(".") or "it has no slices")]
            if group is not None and self._values[0][event][group] != self._values[0][event][group]:
                return [
                    prefix
                    + ("it was offline" if self._facts["offline"][event][group] else "it never had a counter")
                ]
        return ["its events are not all counted at this level" if group is None else "it divides by zero"]

    def _remarks(self, inputs: list[int], group: int) -> list[str]:
        rotated_sets = {self._set_of.get(event) for event in inputs if self._values[3][event][group] < 1}
        on_one_pmu = "pmu" in self._grouping.names
        checks = {
            "suspect": self._largest("suspect", inputs, group),
            "some parts never had a counter": self._largest("unseen", inputs, group),
            "partly offline": self._largest("offline", inputs, group),
            "counting it may slow the program": self._largest("speedup", inputs, group) > _NOTABLY_HELD_UP,
            "with those it started": self._merges_threads,
            "not simultaneous": len(rotated_sets) > 1,
            "did not run on these cores" if on_one_pmu else "did not run": inputs
            and not self._largest("enabled", inputs, group),
        }
        return [remark for remark, applies in checks.items() if applies]
