"""From the ring's records to slices, with no Python per record."""

from __future__ import annotations

import operator
import struct
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmuscope.capture.engine import Outlet
from pmuscope.durations import MS, US
from pmuscope.linux import abi
from pmuscope.linux.ring import record_starts, record_types
from pmuscope.recording.layout import Health
from pmuscope.recording.slices import Flag, Ints, Slices, run_starts

# The words of a sample. The counts are those of the events and the witness, and last the timer's.
TID, TIME, ID, ENABLED, RUNNING, COUNTS = 1, 2, 3, 5, 6, 7
_LOST_COUNT = 2
_MISC = 0xFFFF << 32
_OWN_READING = -1  # in place of a thread id


def sample_bytes(events: int) -> int:
    return 8 * (COUNTS + events + 2)


def as_sample(reading: bytes, events: int, event_id: int, time_ns: int) -> bytes:
    """A group's reading in the form of a ring sample, so that one decoder serves both."""
    size = sample_bytes(events)
    return (
        struct.pack("IHHqqq", abi.RECORD_SAMPLE, 0, size, _OWN_READING, time_ns, event_id) + reading
    ).ljust(size, b"\0")


def count_samples(data: bytes) -> Counter[tuple[int, bool]]:
    """How many samples each timer wrote, by its id and whether its CPU was idle."""
    words = memoryview(data).cast("q")
    step = words[0] >> 51 & 0x1FFF
    # Usually all are samples of one size. Then NumPy, which is slow to warm up after a nap, is not needed.
    if {header & ~_MISC for header in set(words[::step])} == {abi.RECORD_SAMPLE | step << 51}:
        return Counter(zip(words[ID::step], map(operator.not_, words[TID::step]), strict=True))
    array = np.frombuffer(data, np.int64)
    starts = record_starts(array)
    starts = starts[record_types(array[starts]) == abi.RECORD_SAMPLE]
    return Counter(zip(array[starts + ID].tolist(), (array[starts + TID] == 0).tolist(), strict=True))


@dataclass
class StreamSet:
    """One set at all its places: a stream each, numbered from `first_stream`."""

    outlet: Outlet
    first_stream: int
    rings: list[int]
    period_ns: int
    follows_wall_time: bool  # false for cgroups, which are counted only while they run
    witness_leads: bool

    def __post_init__(self) -> None:
        self.events = len(self.outlet.levels)
        self.witness = COUNTS if self.witness_leads else COUNTS + self.events
        self.counts = slice(COUNTS + self.witness_leads, COUNTS + self.witness_leads + self.events)
        # The latest sample of each stream, and its ring's counts of losses and throttles at that point.
        self.last = np.zeros((len(self.rings), COUNTS + self.events + 2), np.int64)
        self.last_trouble = np.zeros((len(self.rings), 2), np.int64)
        self.started = np.zeros(len(self.rings), bool)
        self.enabled_ns = self.scheduled_ns = self.gaps = 0


class RingDecoder:
    def __init__(self, sets: Sequence[StreamSet], rings: int, health: Health) -> None:
        self._sets, self._health = sets, health
        self._drained: list[list[bytes]] = [[] for _ in range(rings)]
        self._trouble = np.zeros((rings, 2), np.int64)
        self._ids: dict[int, tuple[int, int, int]] = {}
        self._retired: list[int] = []
        self._slices_due = 0.0

    def register(self, event_id: int, stream: int, base_times: tuple[int, int] = (0, 0)) -> None:
        self._ids[event_id] = (stream, *base_times)

    def retire(self, event_id: int) -> None:
        """Forget an id once the records already drained, and those of the next drain, are decoded."""
        self._retired.append(event_id)

    def add(self, ring: int, records: bytes) -> None:
        self._drained[ring].append(records)

    def decode(self) -> list[Slices]:
        drained, self._drained = self._drained, [[] for _ in self._drained]
        words = np.frombuffer(b"".join(records for ring in drained for records in ring), np.int64)
        if not len(words):
            return []
        starts = record_starts(words)
        types = record_types(words[starts])
        ring_ends = np.cumsum([sum(map(len, ring)) // 8 for ring in drained])
        trouble = self._count_trouble(words, starts, types, np.searchsorted(ring_ends, starts, "right"))

        is_sample = types == abi.RECORD_SAMPLE
        starts, trouble = starts[is_sample], trouble[is_sample]
        ids = sorted(self._ids)
        known = np.array([self._ids[event_id] for event_id in ids])[np.searchsorted(ids, words[starts + ID])]
        order = np.argsort(known[:, 0], kind="stable")
        starts, trouble, known = starts[order], trouble[order], known[order]
        for event_id in self._retired:
            del self._ids[event_id]
        self._retired.clear()

        blocks = []
        for stream_set in self._sets:
            first = stream_set.first_stream
            rows = slice(*np.searchsorted(known[:, 0], [first, first + len(stream_set.rings)]))
            if rows.start < rows.stop:
                windows = np.lib.stride_tricks.sliding_window_view(words, stream_set.last.shape[1])
                samples = windows[starts[rows]]
                samples[:, ENABLED : RUNNING + 1] += known[rows, 1:]
                blocks += self._slices(stream_set, known[rows, 0] - first, samples, trouble[rows])
        return blocks

    def _count_trouble(self, words: Ints, starts: Ints, types: Ints, rings: Ints) -> Ints:
        """For each record, how many loss records and how many throttle records its ring has had so far."""
        lost, throttled = types == abi.RECORD_LOST, types == abi.RECORD_THROTTLE
        marks = np.stack([lost, throttled | (types == abi.RECORD_UNTHROTTLE)], axis=1)
        counts: Ints = self._trouble[rings]
        if marks.any():
            self._health.records_lost += int(words[starts[lost] + _LOST_COUNT].sum())
            self._health.throttles += int(throttled.sum())
            firsts = run_starts(rings)
            running = np.cumsum(marks, axis=0)
            counts += running - (running - marks)[firsts].repeat(np.diff(firsts, append=len(rings)), axis=0)
            np.maximum.at(self._trouble, rings, counts)
        return counts

    def _slices(self, stream_set: StreamSet, place: Ints, samples: Ints, trouble: Ints) -> list[Slices]:
        firsts = run_starts(place)
        lasts, places = np.append(firsts[1:], len(place)) - 1, place[firsts]
        opening = firsts[~stream_set.started[places]]
        deltas = _since_previous(samples, stream_set.last, firsts, lasts, places)
        lost, throttled = (_since_previous(trouble, stream_set.last_trouble, firsts, lasts, places) > 0).T
        stream_set.started[places] = True
        deltas[opening] = 0

        # The time at which a CPU went offline is inferred, and can come out before its last sample.
        span = np.maximum(deltas[:, TIME], 0)
        end = samples[:, TIME] + span - deltas[:, TIME]
        enabled = span if stream_set.follows_wall_time else deltas[:, ENABLED]
        scheduled = np.clip(enabled - (deltas[:, ENABLED] - deltas[:, RUNNING]), 0, enabled)
        # The witness is a clock that stops when the group is throttled, which running time does not show. It is
        # trusted only where that may have happened: a reading can be delayed by more than a short throttle.
        witnessed = deltas[:, stream_set.witness]
        unsure = lost | ((samples[:, TID] == _OWN_READING) & (scheduled > 4 * stream_set.period_ns))
        stopped = scheduled - witnessed > np.where(throttled, 20 * US, 5 * MS + scheduled // 500)
        stopped &= throttled | unsure
        running = np.where(stopped, np.maximum(witnessed, 0), scheduled)

        self._account(stream_set, enabled, scheduled, samples)
        counts = stream_set.counts
        values = deltas[:, counts]
        values[:, stream_set.outlet.levels] = samples[:, counts][:, stream_set.outlet.levels]
        # A throttle begins at a sample. Under rotation the timer pauses with its group, somewhere inside.
        gap = np.where(enabled > running, span - running, 0)
        # A last reading nearly always finds a rotated group off, so there the gap comes at the end.
        gap_at = np.where(samples[:, TID] == _OWN_READING, running, running // 2)
        gap_at[stopped | (gap == 0)] = 0
        flags = lost * Flag.LOST.value | stopped * Flag.THROTTLED.value
        block = Slices(0, place, end - span, end, enabled, running, gap_at, gap, flags, values.T)
        if len(opening):
            block = block.take(np.delete(np.arange(len(place)), opening))
        return stream_set.outlet.publish(block) if len(block) else []

    def _account(self, stream_set: StreamSet, enabled: Ints, scheduled: Ints, samples: Ints) -> None:
        stream_set.enabled_ns += int(enabled.sum())
        stream_set.scheduled_ns += int(scheduled.sum())
        stream_set.gaps += int((enabled - scheduled > MS // 2).sum())
        due = self._slices_due + int(scheduled.sum()) / stream_set.period_ns
        self._health.slices_due += int(due) - int(self._slices_due)
        self._health.slices_delivered += int((samples[:, TID] != _OWN_READING).sum())
        self._slices_due = due


def _since_previous(rows: Ints, last: Ints, firsts: Ints, lasts: Ints, places: Ints) -> Any:
    """Each row less the one before it in its stream. `last` carries that from call to call."""
    deltas = np.empty_like(rows)
    np.subtract(rows[1:], rows[:-1], out=deltas[1:])
    deltas[firsts] = rows[firsts] - last[places]
    last[places] = rows[lasts]
    return deltas
