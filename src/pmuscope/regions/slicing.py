"""From one thread's log to slices, in which `enabled_ns` and `running_ns` count executions.

Scaling by executions is exact where each counts the same. Scaling by time is not: being counted, or being
preempted, changes how long an execution takes.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pmuscope.capture.devices import RegionDevice
from pmuscope.recording.layout import Key, Layout
from pmuscope.recording.slices import Ints, Slices, run_starts
from pmuscope.regions.bank import Part
from pmuscope.regions.calibration import Overhead
from pmuscope.regions.distribution import Distribution
from pmuscope.regions.log import NESTED, NO_OUTER, NO_TURN, OUTER, REGION, SWITCHES, TURN, edges_of
from pmuscope.regions.passes import DeviceValues

type Rows = Ints | slice
_ALL = slice(None)


class _Executions(NamedTuple):
    """Columns. A track is one region inside one other, and its executions are together and in order."""

    track: Ints
    number: Ints  # of the execution on its track, from 1
    start_ns: Ints
    end_ns: Ints


def _no_tracks() -> Ints:
    return np.zeros(0, np.int64)


@dataclass
class _Lane:
    """One set at one place, and how far its slices have come on each track."""

    set_id: int
    keys: Mapping[str, Key]
    channel: Ints = field(default_factory=_no_tracks)
    number: Ints = field(default_factory=_no_tracks)
    end_ns: Ints = field(default_factory=_no_tracks)

    def slices(self, seen: _Executions, values: NDArray[Any]) -> Slices:
        """A slice for each execution, with a gap that holds those before it that this set did not see."""
        firsts = run_starts(seen.track)
        tracks, lasts = seen.track[firsts], np.append(firsts[1:], len(seen.track)) - 1
        number, end_ns = np.roll(seen.number, 1), np.roll(seen.end_ns, 1)
        number[firsts], end_ns[firsts] = self.number[tracks], self.end_ns[tracks]
        self.number[tracks], self.end_ns[tracks] = seen.number[lasts], seen.end_ns[lasts]
        executions = seen.number - number
        gap_ns = np.maximum(seen.start_ns - end_ns, 1) * (executions > 1)
        span = (self.channel[seen.track], seen.start_ns - gap_ns, seen.end_ns)
        return Slices.build(self.set_id, *span, values, enabled_ns=executions, running_ns=1, gap_ns=gap_ns)

    def remainder(self, whole: _Lane, events: int) -> Slices:
        """Slices for the executions since this set's last, which `whole` saw."""
        behind = np.flatnonzero(self.number < whole.number)
        start_ns, end_ns = self.end_ns[behind], whole.end_ns[behind]
        return Slices.build(
            self.set_id,
            self.channel[behind],
            start_ns,
            end_ns,
            np.zeros((events, len(behind)), np.int64),
            enabled_ns=(whole.number - self.number)[behind],
            running_ns=0,
            gap_ns=end_ns - start_ns,
        )


class Slicer:
    """The layout's last event is the wall time, which every execution has."""

    def __init__(
        self,
        layout: Layout,
        parts: Sequence[Part],
        devices: Sequence[RegionDevice],
        keys: Mapping[str, Key],
        overhead: Overhead,
    ) -> None:
        self.lost_counters = False
        self._layout, self._keys, self._overhead = layout, keys, overhead
        self._tracks: dict[tuple[int, int], int] = {}
        self._lanes: list[_Lane] = []
        self._clock = self._lane([len(layout.events) - 1], {})
        self._sets = [
            (part, [list(self._lanes_of(part, index)) for index in range(len(part.members))])
            for part in parts
        ]
        self._devices = [{event: self._lane([event], one.keys) for event in one.events} for one in devices]
        places = Counter(event for lane in self._lanes for event in layout.sets[lane.set_id])
        self._in_parts = {event: count for event, count in places.items() if count > 1}

    def _lane(self, events: Sequence[int], keys: Mapping[str, Key]) -> _Lane:
        sets = self._layout.sets
        set_id = sets.index(tuple(events)) if tuple(events) in sets else self._layout.add_set(events)
        self._lanes.append(_Lane(set_id, keys))
        return self._lanes[-1]

    def _lanes_of(self, part: Part, index: int) -> Iterator[tuple[_Lane, Ints]]:
        """A lane for each PMU in a set, with the words of its events among an execution's deltas."""
        members = part.rotation.sets[index]
        keys = dict(part.place.keys) if part.place.tid == -1 else {}
        for pmu in dict.fromkeys(member.encoding.pmu.name for member in members):
            own = [row for row, member in enumerate(members) if member.encoding.pmu.name == pmu]
            lane = self._lane([members[row].event for row in own], keys | {"pmu": pmu})
            yield lane, 1 + part.first_count + np.array(own)

    def slices(
        self, words: Ints, on_devices: dict[int, DeviceValues], names: Sequence[str], spread: Distribution
    ) -> list[Slices]:
        nesting = (words[REGION] << 32) + words[OUTER]
        order = np.argsort(nesting, kind="stable")
        firsts = run_starts(nesting[order])
        words = words.take(order, axis=1) if len(firsts) > 1 else words
        executions = self._number(words, firsts, names)
        observed = [*self._on_cpu(words), *self._on_devices(on_devices, order)]
        self._add_to(spread, words[REGION], observed)
        return [
            lane.slices(_Executions(*(column[own] for column in executions)), values)
            for lane, own, values in observed
        ]

    def remainders(self) -> list[Slices]:
        """What is still owed if nothing more comes. It is held back so that gaps lie between two observations."""
        blocks = (lane.remainder(self._clock, len(self._layout.sets[lane.set_id])) for lane in self._lanes)
        return [block for block in blocks if len(block)]

    def has_seen_every_set(self) -> bool:
        return all(lane.number.any() for lane in self._lanes)

    def _number(self, words: Ints, firsts: Ints, names: Sequence[str]) -> _Executions:
        start_ns, end_ns = edges_of(words)[:, 0]
        pairs = list(zip(words[REGION, firsts].tolist(), words[OUTER, firsts].tolist(), strict=True))
        if new := {
            pair: first for pair, first in zip(pairs, firsts, strict=True) if pair not in self._tracks
        }:
            self._add_tracks(list(new), start_ns[list(new.values())], names)
        tracks, lengths = (
            np.array([self._tracks[pair] for pair in pairs]),
            np.diff(firsts, append=len(end_ns)),
        )
        number = np.arange(1, len(end_ns) + 1) + (self._clock.number[tracks] - firsts).repeat(lengths)
        return _Executions(tracks.repeat(lengths), number, start_ns, end_ns)

    def _add_tracks(self, pairs: list[tuple[int, int]], start_ns: Ints, names: Sequence[str]) -> None:
        self._tracks |= {pair: track for track, pair in enumerate(pairs, len(self._tracks))}
        keys = [
            {**self._keys, "region": names[region], "within": None if outer == NO_OUTER else names[outer]}
            for region, outer in pairs
        ]
        for lane in self._lanes:
            lane.channel = np.append(lane.channel, [self._layout.channel(**lane.keys, **one) for one in keys])
            lane.number, lane.end_ns = np.pad(lane.number, (0, len(pairs))), np.append(lane.end_ns, start_ns)

    def _on_cpu(self, words: Ints) -> Iterator[tuple[_Lane, Rows, Ints]]:
        before, after = edges_of(words)
        turn, counts, overhead = words[TURN], after - before, self._overhead
        for times, cost in (
            (np.True_, overhead.own),
            (words[NESTED], overhead.nested),
            (words[SWITCHES], overhead.switch),
        ):
            if times.any():
                counts -= (cost.take(turn, axis=1) if cost.shape[1] > 1 else cost) * times
        np.maximum(counts, 0, out=counts)
        yield self._clock, _ALL, counts[:1]
        for part, sets in self._sets:
            set_of = (
                np.where(turn == NO_TURN, NO_TURN, turn % len(sets)) if len(sets) > 1 else np.zeros_like(turn)
            )
            members = np.take(part.members, set_of)
            is_lost = (before[1 + part.first_word] != members) | (after[1 + part.first_word] != members)
            is_lost &= set_of != NO_TURN
            self.lost_counters |= bool(is_lost.any())
            set_of[is_lost] = NO_TURN
            for index in np.flatnonzero(np.bincount(set_of + 1)[1:]).tolist():
                rows = np.flatnonzero(set_of == index)
                own: Rows = _ALL if len(rows) == len(turn) else rows
                for lane, own_words in sets[index]:
                    levels = [self._layout.events[event].level for event in self._layout.sets[lane.set_id]]
                    values = counts[own_words][:, own]
                    values[levels] = after[own_words[levels]][:, own]
                    yield lane, own, np.ascontiguousarray(values)

    def _on_devices(
        self, by_row: dict[int, DeviceValues], order: Ints
    ) -> Iterator[tuple[_Lane, Rows, NDArray[Any]]]:
        for device, lanes in enumerate(self._devices):
            for event, lane in lanes.items():
                values = np.full(len(order), np.nan)
                values[list(by_row)] = [given[device].get(event, np.nan) for given in by_row.values()]
                values = values[order]
                if len(own := np.flatnonzero(np.isfinite(values))):
                    yield lane, own, values[None, own]

    def _add_to(
        self, spread: Distribution, regions: Ints, observed: list[tuple[_Lane, Rows, NDArray[Any]]]
    ) -> None:
        """An event on several units, or kinds of core, has a count for an execution only if all of them saw it."""
        sums = {event: np.zeros((2, len(regions))) for event in self._in_parts}
        for lane, own, values in observed:
            events = self._layout.sets[lane.set_id]
            if whole := [row for row, event in enumerate(events) if event not in sums]:
                spread.add([events[row] for row in whole], regions[own], values[whole])
            for row, event in enumerate(events):
                if event in sums:
                    sums[event][0, own] += values[row]
                    sums[event][1, own] += 1
        for event, (total, parts) in sums.items():
            if (is_whole := parts == self._in_parts[event]).any():
                spread.add([event], regions[is_whole], total[None, is_whole])
