"""Totals: each channel is scaled by itself, and only then are channels added."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmuscope.analysis.estimate import Estimated, Fill, grown
from pmuscope.analysis.grouping import IGNORED, By, Grouping
from pmuscope.analysis.intervals import interval
from pmuscope.analysis.metrics import Metric, Values, with_metrics
from pmuscope.durations import SECOND
from pmuscope.recording.layout import Health, Layout
from pmuscope.recording.slices import Flag, Floats, Ints, run_starts

_FEWEST_PAIRS = 4  # of neighbouring observations, for a closed interval
_PER_EVENT = ("count", "fill", "variance", "burst")
_PER_CHANNEL = (
    "slices",
    "enabled",
    "running",
    "offline",
    "suspect",
    "blind",
    "pairs",
    "paired",
    "unpaired",
    "stretch",
    "first",
    "last",
)
_USUAL = 4  # times the mean length of an unobserved stretch
_SATURATED = 2
_NOTABLY_HELD_UP = 1.5


class Sums:
    """What the totals need to know of every slice so far, per set and channel."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._sets: dict[tuple[int, ...], dict[str, Floats]] = {}

    def add(self, estimated: Estimated) -> None:
        block = estimated.block
        sums = self._sums_of(estimated.events, int(block.channel[-1]) + 1)
        firsts = run_starts(block.channel)
        channels, lasts = block.channel[firsts], np.append(firsts[1:], len(block)) - 1
        sums["first"][channels] = np.where(
            sums["slices"][channels] > 0,
            sums["first"][channels],
            block.start_ns[firsts] - self.layout.start_ns,
        )
        sums["last"][channels] = block.end_ns[lasts] - self.layout.start_ns
        sums["slices"][channels] += lasts - firsts + 1
        columns = {"count": block.values, "enabled": block.enabled_ns, "running": block.running_ns}
        if block.flags.any():
            columns["offline"] = (block.enabled_ns - block.running_ns) * (
                block.flags & Flag.OFFLINE.value > 0
            )
            columns["suspect"] = block.flags & Flag.SUSPECT.value
        for name, column in columns.items():
            sums[name][..., channels] += np.add.reduceat(column, firsts, axis=-1)
        if estimated.fill and len(estimated.fill.rows):
            _add_fill(sums, estimated.fill, block.channel[estimated.fill.rows])

    def _sums_of(self, events: tuple[int, ...], channels: int) -> dict[str, Floats]:
        if events not in self._sets:
            self._sets[events] = {name: np.zeros((len(events), 0)) for name in _PER_EVENT}
            self._sets[events] |= {name: np.zeros(0) for name in _PER_CHANNEL}
        sums = self._sets[events]
        if len(sums["slices"]) < channels:
            sums.update({name: grown(array, channels) for name, array in sums.items()})
        return sums

    def channels_by_group(self, grouping: Grouping) -> list[dict[int, set[int]]]:
        """For each group, the channels on which each event has slices."""
        groups = grouping.of_channels().tolist()
        found: list[dict[int, set[int]]] = [defaultdict(set) for _ in grouping.keys]
        for events, sums in self._sets.items():
            for channel in np.flatnonzero(sums["slices"]).tolist():
                for event in events if groups[channel] != IGNORED else ():
                    found[groups[channel]][event].add(channel)
        return found

    def parts(self) -> dict[str, Any]:
        """Flat columns with an entry for each event on each of its channels."""
        columns: dict[str, list[Any]] = defaultdict(list)
        speedups = self._speedups()
        for events, sums in self._sets.items():
            channels = np.flatnonzero(sums["slices"])
            columns["key"].append((np.c_[list(events)] << 32 | channels).ravel())
            for name, array in (sums | {"speedup": speedups[events]}).items():
                columns[name].append(
                    np.broadcast_to(array[..., channels], (len(events), len(channels))).ravel()
                )
        keys, entry = np.unique(np.concatenate([np.zeros(0, np.int64), *columns["key"]]), return_inverse=True)
        parts: dict[str, Any] = {"event": keys >> 32, "channel": keys & 0xFFFF_FFFF}
        for name in (*_PER_EVENT, *_PER_CHANNEL, "speedup"):  # an event may have been in more than one set
            combine = (
                np.minimum
                if name == "first"
                else np.maximum
                if name in ("burst", "stretch", "last", "speedup")
                else np.add
            )
            parts[name] = _reduce(combine, entry, np.concatenate([np.zeros(0), *columns[name]]), len(keys))
        return parts

    def _speedups(self) -> dict[tuple[int, ...], Floats]:
        """For each set and channel, by what factor the program's speed may have differed while the other sets were on.

        Counting a tracepoint or watchpoint holds the program up, so it is slower while its busy events are watched.
        """
        size = max((len(sums["slices"]) for sums in self._sets.values()), default=0)
        rotated = [
            events
            for events, sums in self._sets.items()
            if any(self.layout.events[event].hit_cost_ns for event in events)
            and (sums["running"] < sums["enabled"]).any()
        ]
        held_up, running = np.zeros((2, len(rotated), size))
        for row, events in enumerate(rotated):
            sums = self._sets[events]
            costs_ns = np.array([self.layout.events[event].hit_cost_ns for event in events], float)
            held_up[row, : len(sums["slices"])] = costs_ns @ sums["count"]
            running[row, : len(sums["slices"])] = sums["running"]
        with np.errstate(all="ignore"):
            own = np.nan_to_num(held_up / running)
            others = np.nan_to_num((held_up.sum(axis=0) - held_up) / (running.sum(axis=0) - running))
        # A program that does little but trap shows the same rate of hits whatever its true one.
        ratios = dict(zip(rotated, 1 + abs(own - others) + np.maximum(own - _SATURATED, 0), strict=True))
        return {
            events: ratios.get(events, np.ones(size))[: len(sums["slices"])]
            for events, sums in self._sets.items()
        }


def _add_fill(sums: dict[str, Floats], fill: Fill, channel: Ints) -> None:
    firsts = run_starts(channel)
    channels, weight = channel[firsts], fill.unobserved_ns * fill.stretch_ns
    added = {"fill": fill.values, "variance": fill.variance, "blind": fill.unobserved_ns * fill.blind}
    added |= {"pairs": fill.paired * fill.unobserved_ns / fill.stretch_ns, "paired": weight * fill.paired}
    added["unpaired"] = weight * ~(fill.paired | fill.blind)
    for name, column in added.items():
        sums[name][..., channels] += np.add.reduceat(column, firsts, axis=-1)
    for name, column in (("burst", fill.values), ("stretch", fill.stretch_ns)):
        sums[name][..., channels] = np.maximum(
            sums[name][..., channels], np.maximum.reduceat(column, firsts, axis=-1)
        )


def _reduce(combine: np.ufunc, cells: Ints, values: Floats, size: int) -> Floats:
    result = np.zeros(size)
    if combine is not np.add:
        result[cells] = values
    combine.at(result, cells, values)
    return result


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
    parts = sums.parts()
    parts = {name: column[groups[parts["channel"]] != IGNORED] for name, column in parts.items()}
    shape = (len(layout.events), len(grouping.keys))
    cells = parts["event"] * shape[1] + groups[parts["channel"]]

    def combined(values: Floats, combine: np.ufunc = np.add) -> Floats:
        return _reduce(combine, cells, values, shape[0] * shape[1]).reshape(shape)

    events = _estimate(parts, combined, layout, health)
    metrics = [Metric(info, layout) for info in layout.metrics]
    values = with_metrics(
        events, metrics, health.duration_ns / SECOND, sums.channels_by_group(grouping) if metrics else []
    )
    facts = {name: combined(parts[name]) for name in ("enabled", "offline", "suspect")}
    facts["speedup"] = combined(parts["speedup"] * (parts["count"] > 0), np.maximum)
    facts["parts"] = combined(np.ones(len(cells)))
    facts["skew"] = np.maximum(
        *(combined(parts[edge], np.maximum) - combined(parts[edge], np.minimum) for edge in ("first", "last"))
    )
    return _RowWriter(layout, grouping, values, facts, metrics).totals()


def _peers(parts: dict[str, Any], layout: Layout) -> Ints:
    """Numbers the parts that can stand in for each other: those of one event, and never of different regions."""
    numbers: dict[object, int] = {}
    regions = np.array(
        [numbers.setdefault(keys.get("region"), len(numbers)) for keys in layout.channels], int
    )
    peers: Ints = parts["event"] * len(numbers) + regions[parts["channel"]]
    return peers


def _estimate(parts: dict[str, Any], combined: Any, layout: Layout, health: Health) -> Values:
    with np.errstate(all="ignore"):
        # Time before a channel's first observation is filled at its own mean rate, or failing that the event's.
        peers = _peers(parts, layout)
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
        below, above = combined(fill * (1 - 1 / parts["speedup"])), combined(fill * (parts["speedup"] - 1))
        fill, variance = combined(fill), combined(variance)
        # While sets are switched the target is partly held up, by an amount that cannot be seen.
        variance += (fill * health.switching_share / 2) ** 2
        low, high = interval(fill, variance, combined(parts["burst"], np.maximum))
        low, high = np.maximum(low - below, 0), high + above
        estimable = enabled - combined(parts["offline"])
        seen_share = np.where(estimable > 0, running / estimable, 1)
        too_few = (combined(parts["pairs"]) < _FEWEST_PAIRS) & (seen_share < 0.5)
        high = np.where(too_few | ((count == 0) & (seen_share < 0.9)), np.inf, high + (seen_share < 1))
        high = np.where(combined(parts["blind"] * np.isnan(event_rate)) > 0, np.inf, high)
        low = np.where(too_few, 0, low)

        scale = np.c_[[event.scale for event in layout.events]]
        is_level = np.c_[[event.level for event in layout.events]].astype(bool)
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
            "partly offline": self._largest("offline", inputs, group),
            "counting it may slow the program": self._largest("speedup", inputs, group) > _NOTABLY_HELD_UP,
            "not simultaneous": len(rotated_sets) > 1,
            "did not run on these cores" if on_one_pmu else "did not run": inputs
            and not self._largest("enabled", inputs, group),
        }
        return [remark for remark, applies in checks.items() if applies]
