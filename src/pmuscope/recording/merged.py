"""Several sources as one, on wall-clock time."""

import heapq
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from pmuscope.durations import format_duration
from pmuscope.linux import access
from pmuscope.recording.layout import EventInfo, Health, Key, Layout, Source, SplitsOnRequest
from pmuscope.recording.slices import Slices

_TOPOLOGY_KEYS = ("core", "cluster", "die", "socket", "node")
_NARROWING_KEYS = frozenset({"thread", "pid", "cgroup", "region"})
_LEAST_OVERLAP = 0.9  # of the whole span; with less, rates over that span mislead
_MOST_NAMED = 3


class Merged:
    """Events of one name are one event. Channels stay apart, and gain the keys `host`, `file` and `rank`.

    Time runs from the earliest start, or from `wall_start_ns` if that is given.
    """

    def __init__(self, sources: Mapping[str, Source], wall_start_ns: int | None = None) -> None:
        access.reserve_descriptors(len(sources))
        for source in sources.values():
            next(source.blocks(), None)  # a source may learn when it began only with its first block
        if wall_start_ns is None:
            starts = [source.layout.wall_start_ns for source in sources.values()]
            wall_start_ns = min((start for start in starts if start is not None), default=None)
        self.layout, self.health = Layout(wall_start_ns=wall_start_ns), Health()
        tables = _Tables(self.layout)
        self._parts = [_Part(path, source, tables) for path, source in sources.items()]
        self._splitting = [source for source in sources.values() if isinstance(source, SplitsOnRequest)]
        self._describe()

    def blocks(self) -> Iterator[Slices]:
        yield from heapq.merge(*(part.blocks() for part in self._parts), key=lambda block: block.end_ns.max())
        self._describe()
        self._add_up_health()

    @property
    def split_by_thread(self) -> bool:
        return all(source.split_by_thread for source in self._splitting)

    @split_by_thread.setter
    def split_by_thread(self, wanted: bool) -> None:
        for source in self._splitting:
            source.split_by_thread = wanted

    def by_host(self) -> dict[str, Merged]:
        """A source for each host, all on this one's clock."""
        sources: dict[str, dict[str, Source]] = {}
        for part in self._parts:
            sources.setdefault(part.host, {})[part.path] = part.source
        return {host: Merged(own, self.layout.wall_start_ns) for host, own in sources.items()}

    def _describe(self) -> None:
        first, *others = (part.source.layout for part in self._parts)
        hosts = list(dict.fromkeys(part.host for part in self._parts))
        if all(layout.topology == first.topology for layout in others):
            self.layout.topology = first.topology
        self.layout.about = {
            name: value
            for name, value in first.about.items()
            if all(layout.about.get(name) == value for layout in others)
        }
        self.layout.about["hosts"] = hosts
        abouts = [layout.about for layout in (first, *others)]
        self.layout.about["threads_merged"] = any(about.get("threads_merged") for about in abouts)
        runs = [about.get("run_durations_ns") for about in abouts]
        if all(isinstance(own, list) and all(isinstance(ns, int) for ns in own) for own in runs):
            # A run counts if it finished everywhere, and lasts as long as its slowest part.
            self.layout.about["run_durations_ns"] = list(map(max, zip(*runs, strict=False)))
        if others:
            target = self.layout.about.get("target")
            place = f"{len(hosts)} hosts" if len(hosts) > 1 else hosts[0]
            count = f"{len(self._parts)} recordings from {place}"
            self.layout.about["target"] = f"{target}: {count}" if target else count

    def _add_up_health(self) -> None:
        health, healths = self.health, [part.source.health for part in self._parts]
        ends_ns = [part.begins_ns + part.source.health.duration_ns for part in self._parts]
        health.complete = all(one.complete for one in healths)
        health.duration_ns = max(ends_ns)
        for name in ("slices_due", "slices_delivered", "records_lost", "throttles", "cpu_time_ns"):
            known = [one[name] for one in healths if one[name] is not None]
            setattr(health, name, sum(known) if known else None)
        for name in ("slice_ns", "revisit_ns", "switching_share"):
            setattr(health, name, max((one[name] for one in healths if one[name] is not None), default=None))

        told: dict[str, list[str]] = {}
        for part in self._parts:
            for note in part.notes():
                told.setdefault(note, []).append(part.path)
        for note, paths in told.items():
            health.note(note if len(paths) == len(self._parts) else f"{_some_of(paths)}: {note}")
        overlap_ns = max(min(ends_ns) - max(part.begins_ns for part in self._parts), 0)
        if len(self._parts) > 1 and overlap_ns < _LEAST_OVERLAP * health.duration_ns:
            together = f"for only {format_duration(overlap_ns)}" if overlap_ns else "at no time"
            health.note(
                f"All the recordings ran together {together} in their {format_duration(health.duration_ns)}. "
                "Rates in totals are over that whole span."
            )
        if doubled := self._hosts_counted_twice():
            health.note(
                f"Several recordings count the same events on the CPUs of {_some_of(doubled)} at once, so their "
                "sum counts them more than once. Use --by file, or record with -a only once on each host."
            )

    def _hosts_counted_twice(self) -> list[str]:
        busy_until_ns: dict[tuple[str, int, Key], int] = {}
        doubled: dict[str, None] = {}
        for part in sorted(self._parts, key=lambda part: part.begins_ns):
            channels = part.source.layout.channels
            cpus = {keys["cpu"] for keys in channels if "cpu" in keys and _NARROWING_KEYS.isdisjoint(keys)}
            for place in ((part.host, event, cpu) for event in part.events for cpu in cpus):
                if busy_until_ns.get(place, -1) > part.begins_ns:
                    doubled[part.host] = None
                busy_until_ns[place] = part.begins_ns + part.source.health.duration_ns
        return list(doubled)


def _some_of(names: list[str]) -> str:
    rest = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + rest


class _Tables:
    """Finds the merged layout's row for a source's event or set, and adds it if it is new."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._events: dict[tuple[object, ...], int] = {}
        self._sets: dict[tuple[int, ...], int] = {}

    def event(self, event: EventInfo, occurrence: int) -> int:
        identity = (event.name, occurrence, event.unit, event.scale, event.level)
        if identity not in self._events:
            self._events[identity] = self.layout.add_event(event)
        index = self._events[identity]
        known = self.layout.events[index]
        notes = dict.fromkeys([*known.note.split("; "), *event.note.split("; ")])
        self.layout.events[index] = replace(
            known,
            hidden=known.hidden and event.hidden,
            why_missing=known.why_missing and event.why_missing,
            note="; ".join(filter(None, notes)),
        )
        return index

    def set(self, events: tuple[int, ...]) -> int:
        if events not in self._sets:
            self._sets[events] = self.layout.add_set(events)
        return self._sets[events]


class _Part:
    """One source, with its numbers and times turned into those of the whole."""

    def __init__(self, path: str, source: Source, tables: _Tables) -> None:
        self.path, self.source, self._tables = path, source, tables
        own, origin_ns = source.layout, tables.layout.wall_start_ns
        self.host = str(own.about.get("host") or os.path.basename(path))
        self.begins_ns = (
            0 if own.wall_start_ns is None or origin_ns is None else own.wall_start_ns - origin_ns
        )
        self.events: list[int] = []
        self._names: Counter[str] = Counter()
        self._sets: list[int] = []
        self._channels: list[int] = []
        self._metrics = 0
        self._follow_layout()

    def blocks(self) -> Iterator[Slices]:
        shift_ns, channels = self.begins_ns - self.source.layout.start_ns, np.zeros(0, np.int64)
        for block in filter(len, self.source.blocks()):
            self._follow_layout()
            if len(channels) < len(self._channels):
                channels = np.array(self._channels, np.int64)
            yield replace(
                block,
                set_id=self._sets[block.set_id],
                channel=channels[block.channel],
                start_ns=block.start_ns + shift_ns,
                end_ns=block.end_ns + shift_ns,
            )
        self._follow_layout()

    def _follow_layout(self) -> None:
        own, whole = self.source.layout, self._tables.layout
        for event in own.events[len(self.events) :]:
            self._names[event.name] += 1
            self.events.append(self._tables.event(event, self._names[event.name]))
        for events in own.sets[len(self._sets) :]:
            self._sets.append(self._tables.set(tuple(self.events[event] for event in events)))
        for metric in own.metrics[self._metrics :]:
            if all(metric.name != known.name for known in whole.metrics):
                whole.metrics.append(metric)
        self._metrics = len(own.metrics)
        for channel in range(len(self._channels), len(own.channels)):
            self._channels.append(len(whole.channels))
            whole.channels.append(self._keys_of(channel))

    def _keys_of(self, channel: int) -> dict[str, Key]:
        own = self.source.layout
        keys = {name: own.key_of(channel, name) for name in _TOPOLOGY_KEYS}
        rank = own.about.get("rank")
        keys |= {"host": self.host, "file": self.path, "rank": rank if isinstance(rank, int) else None}
        keys |= own.channels[channel]
        restated = keys.get("restates")
        if isinstance(restated, int):
            keys["restates"] = self._channels[restated] if 0 <= restated < channel else -1
        return {name: key for name, key in keys.items() if key is not None}

    def notes(self) -> Iterator[str]:
        own = self.source.layout
        yield from self.source.health.notes
        if not self.source.health.complete:
            yield "The source ends early."
        if "run_durations_ns" in own.about.keys() - self._tables.layout.about.keys():
            yield "Not every file was made with -r, so these runs are added up, not averaged."
        if own.wall_start_ns is None:
            yield "There is no wall-clock time in the file, so it is placed at the start."
        formulas = {metric.name: metric.formula for metric in self._tables.layout.metrics}
        for metric in own.metrics:
            if formulas[metric.name] != metric.formula:
                yield f"{metric.name} was recorded with another formula. Report on this file alone to see it."
