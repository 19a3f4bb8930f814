"""The output of `perf stat -x` and `perf stat -j` as a source of slices."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from pmuscope.durations import SECOND
from pmuscope.errors import FormatError
from pmuscope.formats.perf_stat_lines import UNSUPPORTED, Lines, read_lines
from pmuscope.formats.perf_stat_topology import find_topology, read_topology_table
from pmuscope.recording.layout import EventInfo, Health, Key, Layout
from pmuscope.recording.slices import Floats, Ints, Slices, run_starts

# perf prints scaled values. Vendors' formulas want the counts behind them.
_SCALE_OF_UNIT = {"msec": 1e-6, "MiB": 2.0**-14, "Joules": 2.0**-32}
_DURATION = "duration_time"
_ROWS_PER_ROUND = 1 << 21
_LONGEST_NS = 1 << 56
_MOST_SERIES = 100_000  # of events, and of places
_LEVELS = {"S": "socket", "D": "die", "C": "core", "CLS": "cluster", "ID": "cache"}
_SEPARATORS_IN_NAMES = ":-./_= "


class PerfStatFile:
    """Each line becomes a slice. perf's scaling is undone, so that analysis knows what was observed."""

    def __init__(self, path: str) -> None:
        lines = read_lines(path)
        if lines.runs > 1 or (np.diff(lines.numbers["time"]) < 0).any():
            raise FormatError(f"{path} holds more than one run of perf stat. Give each a file of its own.")
        self.layout = Layout(about={"source": "perf stat"})
        self.health = Health(complete=True)
        self._path = path
        event, self._channel = self._identify(lines)
        self._start_ns, self._end_ns = self._spans(lines, event)
        self._running_ns, self._enabled_ns, self._counts = self._observations(lines, event)
        self._event = self._add_sets(lines, event)
        self._add_topology()
        if lines.ignored:
            self.health.note(
                f"Lines without a count were skipped: {lines.ignored:,}, the first being line {lines.first_ignored:,}."
            )

    def blocks(self) -> Iterator[Slices]:
        for first in range(0, len(self._event), _ROWS_PER_ROUND):
            events = self._event[first : first + _ROWS_PER_ROUND]
            order = np.argsort(events, kind="stable")
            for rows in np.split(first + order, run_starts(events[order])[1:]):
                if (event := int(self._event[rows[0]])) >= 0:
                    yield Slices.build(
                        event,
                        self._channel[rows],
                        self._start_ns[rows],
                        self._end_ns[rows],
                        self._counts[None, rows],
                        enabled_ns=self._enabled_ns[rows],
                        running_ns=self._running_ns[rows],
                    )

    def _identify(self, lines: Lines) -> tuple[Ints, Ints]:
        """Each row's index in `_infos`, and its channel. An event that was named twice is two events."""
        texts, codes = lines.texts, lines.codes
        labels = [_split_label(text, lines.separator) for text in texts["event"]]
        names = list(dict.fromkeys(name for name, _ in labels))
        keys = list(dict.fromkeys(keys for _, keys in labels))
        name_of, keys_of = ({one: index for index, one in enumerate(values)} for values in (names, keys))
        name = np.array([name_of[name] for name, _ in labels])[codes["event"]]
        own_keys = np.array([keys_of[keys] for _, keys in labels])[codes["event"]]
        firsts, channel = self._distinct("places", codes["place"], codes["cgroup"], own_keys)
        channels = [
            self.layout.channel(
                **_place_keys(texts["place"][codes["place"][row]]),
                **{"cgroup": texts["cgroup"][codes["cgroup"][row]] or None} | dict(keys[own_keys[row]]),
            )
            for row in firsts
        ]
        repeat = _count_earlier(np.nan_to_num(lines.numbers["time"]), channel * len(names) + name)
        firsts, event = self._distinct("events", name, repeat)
        units = (texts["unit"][codes["unit"][row]] for row in firsts)
        self._infos = [
            EventInfo(names[name[row]], unit, _SCALE_OF_UNIT.get(unit, 1.0), level=unit == "C")
            for row, unit in zip(firsts, units, strict=True)
        ]
        return event, np.array(channels)[channel]

    def _distinct(self, what: str, *columns: Any) -> tuple[Ints, Ints]:
        """The first row of each distinct combination, in order of appearance, and each row's combination."""
        if max(column.max() for column in columns) < _MOST_SERIES:
            packed = np.ravel_multi_index(columns, [_MOST_SERIES] * len(columns))
            _, firsts, inverse = np.unique(packed, return_index=True, return_inverse=True)
            if len(firsts) <= _MOST_SERIES:
                return np.sort(firsts), np.argsort(np.argsort(firsts))[inverse]
        raise FormatError(f"{self._path} has more than the limit of {_MOST_SERIES:,} {what}. Split it.")

    def _spans(self, lines: Lines, event: Ints) -> tuple[Ints, Ints]:
        times = lines.numbers["time"]
        if np.isnan(times[0]):
            edges = np.array([0, self._duration_ns(lines, event)])
            interval = np.zeros(len(times), np.int64)
        else:
            ends, interval = np.unique(times, return_inverse=True)
            edges = np.append(0, _whole_ns(ends * SECOND))
            self.health.slice_ns = int(np.median(np.diff(edges))) or None
        self.health.duration_ns = int(edges[-1])
        places = len(run_starts(np.sort(interval * len(lines.texts["place"]) + lines.codes["place"])))
        self.health.slices_due = self.health.slices_delivered = places
        return edges[interval], edges[interval + 1]

    def _duration_ns(self, lines: Lines, event: Ints) -> int:
        """Without -I, perf does not print the length of the run, but an event on a CPU is enabled for all of it."""
        numbers = lines.numbers
        told = numbers["value"][np.array([info.name == _DURATION for info in self._infos])[event]]
        if (told > 0).any():
            return int(_whole_ns(told.max()))
        cpus = np.array([float("cpu" in keys) for keys in self.layout.channels])[self._channel]
        cpus = np.where(numbers["cpus"] > 0, numbers["cpus"], cpus)
        usable = (cpus > 0) & (numbers["running"] > 0) & (numbers["share"] > 0)
        if usable.any() and not any("cgroup" in keys for keys in self.layout.channels):
            each = numbers["running"][usable] * 100 / numbers["share"][usable] / cpus[usable]
            # Where perf merged several uncore units, their times are added up too.
            return int(_whole_ns(np.median(each[each < 1.5 * each.min()])))
        self.health.note(
            "The file does not say how long perf ran, so rates are missing. Add -e duration_time."
        )
        return 0

    def _observations(self, lines: Lines, event: Ints) -> tuple[Ints, Ints, Floats]:
        value, share = lines.numbers["value"], np.nan_to_num(lines.numbers["share"], nan=100).clip(0, 100)
        span = np.maximum(self._end_ns - self._start_ns, 1)
        running = _whole_ns(np.nan_to_num(lines.numbers["running"]))
        running = np.where(value < 0, 0, np.where(running > 0, running, span))
        # "<not counted>" with 100% means that the task never ran; with 0%, that it had no counter.
        enabled = np.where(
            share > 0, _whole_ns(running * (100 / np.maximum(share, 0.01))), np.maximum(span, running)
        )
        scale = np.array([info.scale for info in self._infos])[event]
        observed = np.where(
            np.array([info.level for info in self._infos])[event], 1, running / np.maximum(enabled, 1)
        )
        return running, enabled, np.where(value < 0, 0, value / scale * observed)

    def _add_sets(self, lines: Lines, event: Ints) -> Ints:
        """Give each event a set. Returns each row's set, or -1 if the row says nothing."""
        size = len(self._infos)
        _, series = np.unique(self._channel * size + event, return_inverse=True)
        is_told = (np.bincount(series, self._enabled_ns) > 0)[series] & (
            lines.numbers["value"] != UNSUPPORTED
        )
        told = np.bincount(event, is_told, size)
        supported = np.bincount(event, lines.numbers["value"] != UNSUPPORTED, size)
        sets = []
        for index, info in enumerate(self._infos):
            why = (
                ""
                if told[index]
                else "perf did not count it"
                if supported[index]
                else "perf could not open it"
            )
            listed = EventInfo(info.name, info.unit, info.scale, info.level, why_missing=why)
            sets.append(
                -1 if info.name == _DURATION else self.layout.add_set([self.layout.add_event(listed)])
            )
        return np.where(is_told, np.array(sets)[event], -1)

    def _add_topology(self) -> None:
        if not any("cpu" in keys for keys in self.layout.channels):
            return
        if path := find_topology(self._path):
            self.layout.topology = read_topology_table(path)
            self.health.note(f"Sockets and cores are as {path} gives them.")
        else:
            self.health.note(
                f"To group by socket or core, save that machine's `lscpu -p` as {self._path}.topology."
            )


def _whole_ns(times: Any) -> Any:
    return np.rint(np.clip(times, 0, _LONGEST_NS)).astype(np.int64)


def _count_earlier(times: Floats, series: Ints) -> Ints:
    """For each row, how many earlier ones have the same time and series."""
    order = np.lexsort((series, times))
    starts = np.flatnonzero(np.append(True, (np.diff(times[order]) > 0) | (np.diff(series[order]) != 0)))
    earlier = np.empty(len(order), np.int64)
    earlier[order] = np.arange(len(order)) - starts.repeat(np.diff(starts, append=len(order)))
    return earlier


def _split_label(text: str, separator: str | None) -> tuple[str, tuple[tuple[str, str], ...]]:
    """An event's name, and the keys that its text holds: a PMU, and in -x output perhaps a cgroup."""
    keys = {}
    if separator and separator not in _SEPARATORS_IN_NAMES:
        terms = re.match(r"[\w.*-]+/[^/]*/", text)
        cut = text.find(separator, terms.end() if terms else 0)
        if cut >= 0:
            text, keys["cgroup"] = text[:cut], text[cut + len(separator) :]
    if match := re.fullmatch(r"(.+) \[(\w+)\]", text):  # one unit of several, with --no-merge
        text, keys["pmu"] = match[1], match[2]
    elif match := re.match(r"([\w.-]+)/[^/]*/", text):
        keys["pmu"] = match[1]
    return text, tuple((name, value) for name, value in keys.items() if value)


def _place_keys(place: str) -> dict[str, Key]:
    """From "CPU3", "S0-D0-C3", "N1" or "comm-1234"."""
    if match := re.fullmatch(r"(CPU|N|)(\d{1,9})", place):
        return {"node" if match[1] == "N" else "cpu": int(match[2])}
    if match := re.fullmatch(r"S(\d{1,9})(?:-[A-Z]+-?\d+)*", place):
        parts = (part for part in re.finditer(r"([A-Z]+)-?\d+", place) if part[1] in _LEVELS)
        return {_LEVELS[part[1]]: place[: part.end()] for part in parts} | {"socket": int(match[1])}
    if match := re.fullmatch(r"(.*)-(\d{1,9})", place):
        return {"comm": match[1], "thread": int(match[2])}
    return {"thread": place} if place else {}
