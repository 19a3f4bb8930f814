"""From the ring's records to slices, with no Python per record."""

import itertools
import operator
import struct
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pmuscope.capture.engine import Outlet
from pmuscope.durations import MS, US
from pmuscope.linux import abi
from pmuscope.linux.ring import record_starts, record_types
from pmuscope.recording.layout import Health
from pmuscope.recording.slices import Flag, Ints, Slices, run_starts

# The words of a sample. The counts are those of the events and the witness, and last the timer's.
TID, TIME, ID, ENABLED, RUNNING, COUNTS = 1, 2, 3, 5, 6, 7
# The rows into which samples' heads are gathered. The last two count what the ring has reported so far.
_HEAD_ROWS = 7
_ENABLED, _RUNNING, _TID, _TIME, _WITNESS, _LOSSES, _THROTTLES = range(_HEAD_ROWS)
_LOST_COUNT = 2
_MISC = 0xFFFF << 32
_FEW_SAMPLES = 300
_OWN_READING = -1  # in place of a thread id


def sample_bytes(events: int) -> int:
    return 8 * (COUNTS + events + 2)


def as_sample(reading: bytes, events: int, event_id: int, time_ns: int) -> bytes:
    """A group's reading in the form of a ring sample, so that one decoder serves both."""
    size = sample_bytes(events)
    return (
        struct.pack("IHHqqq", abi.RECORD_SAMPLE, 0, size, _OWN_READING, time_ns, event_id) + reading
    ).ljust(size, b"\0")


def count_samples(data: bytes) -> Counter[tuple[int, int]]:
    """How many samples each timer wrote, by its id and whether its CPU was idle."""
    words = memoryview(data).cast("q")
    step = words[0] >> 51 & 0x1FFF
    # Usually there are a few samples of one size. Then NumPy, which is slow to warm up after a nap, is not needed.
    headers = set(words[::step]) if len(words) < _FEW_SAMPLES * step else ()
    if {header & ~_MISC for header in headers} == {abi.RECORD_SAMPLE | step << 51}:
        return Counter(zip(words[ID::step], map(operator.not_, words[TID::step]), strict=True))
    array = np.frombuffer(data, np.int64)
    starts = record_starts(array)
    starts = starts[record_types(array[starts]) == abi.RECORD_SAMPLE]
    kinds, counts = np.unique(array[starts + ID] * 2 + (array[starts + TID] == 0), return_counts=True)
    return Counter(
        {divmod(kind, 2): count for kind, count in zip(kinds.tolist(), counts.tolist(), strict=True)}
    )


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
        self.count_words = COUNTS + self.witness_leads + np.arange(self.events)
        # Of each stream's latest sample.
        self.last_heads = np.zeros((_HEAD_ROWS, len(self.rings)), np.int64)
        self.last_counts = np.zeros((self.events, len(self.rings)), np.int64)
        self.started = np.zeros(len(self.rings), bool)
        self.enabled_ns = self.scheduled_ns = self.gaps = 0


class RingDecoder:
    def __init__(self, sets: Sequence[StreamSet], rings: int, health: Health) -> None:
        self._sets, self._health = sets, health
        self._drained: list[list[bytes]] = [[] for _ in range(rings)]
        self._trouble = np.zeros((2, rings), np.int64)
        self._witness_words = np.repeat([one.witness for one in sets], [len(one.rings) for one in sets])
        self._stream_type = np.min_scalar_type(len(self._witness_words))
        self._ids: dict[int, tuple[int, int, int]] = {}
        self._retired: list[int] = []
        self._skipped_until_ns = np.zeros(len(self._witness_words), np.int64)
        self._slices_due = 0.0

    def register(self, event_id: int, stream: int, base_times: tuple[int, int] = (0, 0)) -> None:
        self._ids[event_id] = (stream, *base_times)

    def retire(self, event_id: int) -> None:
        """Forget an id once the records already drained, and those of the next drain, are decoded."""
        self._retired.append(event_id)

    def skip_samples(self, stream: int, until_ns: int) -> None:
        """Ignore what a stream's timer wrote up to this time. It must be in the ring by the next drain."""
        self._skipped_until_ns[stream] = until_ns

    def add(self, ring: int, records: bytes) -> None:
        self._drained[ring].append(records)

    def decode(self) -> list[Slices]:
        drained, self._drained = self._drained, [[] for _ in self._drained]
        words = np.frombuffer(b"".join([*ring for ring in drained]), np.int64)
        if not len(words):
            return []
        starts = record_starts(words)
        types = record_types(words[starts])
        ring_ends = np.cumsum([sum(map(len, ring)) // 8 for ring in drained])
        trouble = self._count_trouble(words, starts, types, np.searchsorted(starts, ring_ends))

        samples = np.flatnonzero(types == abi.RECORD_SAMPLE)
        ids = sorted(self._ids)
        known = np.array([self._ids[event_id] for event_id in ids]).T
        timer = np.searchsorted(ids, words[starts[samples] + ID])
        # Small types sort by radix.
        order = np.argsort(known[0].astype(self._stream_type)[timer], kind="stable")
        if self._skipped_until_ns.any():
            at, until_ns = starts[samples[order]], self._skipped_until_ns[known[0][timer[order]]]
            order = order[(words[at + TIME] > until_ns) | (words[at + TID] == _OWN_READING)]
            self._skipped_until_ns[:] = 0
        samples, known = samples[order], known.take(timer[order], axis=1)
        starts, stream = starts[samples], known[0]
        for event_id in self._retired:
            del self._ids[event_id]
        self._retired.clear()

        heads = np.empty((_HEAD_ROWS, len(starts)), np.int64)
        for row, word in enumerate((ENABLED, RUNNING, TID, TIME, self._witness_words[stream])):
            heads[row] = words[starts + word]
        heads[_ENABLED : _RUNNING + 1] += known[1:]
        heads[_LOSSES:] = trouble.take(samples, axis=1)
        edges = np.searchsorted(stream, [one.first_stream for one in self._sets]).tolist()
        blocks = []
        for one, (first, last) in zip(self._sets, itertools.pairwise([*edges, len(stream)]), strict=True):
            if first < last:
                rows = slice(first, last)
                runs = _Runs(stream[rows] - one.first_stream)
                blocks += self._slices(one, runs, heads[:, rows], _values(one, runs, words, starts[rows]))
        return blocks

    def _count_trouble(self, words: Ints, starts: Ints, types: Ints, ring_ends: Ints) -> Ints:
        """For each record, how many loss records and how many throttle records its ring has had so far."""
        lost, throttled = types == abi.RECORD_LOST, types == abi.RECORD_THROTTLE
        marks = np.stack([lost, throttled | (types == abi.RECORD_UNTHROTTLE)])
        sizes = np.diff(ring_ends, prepend=0)
        counts: Ints = self._trouble.repeat(sizes, axis=1)
        if marks.any():
            self._health.records_lost += int(words[starts[lost] + _LOST_COUNT].sum())
            self._health.throttles += int(throttled.sum())
            running = np.pad(np.cumsum(marks, axis=1), ((0, 0), (1, 0)))
            before = running[:, ring_ends - sizes]
            counts += running[:, 1:] - before.repeat(sizes, axis=1)
            self._trouble += running[:, ring_ends] - before
        return counts

    def _slices(self, stream_set: StreamSet, runs: _Runs, heads: Ints, values: Ints) -> list[Slices]:
        opening = runs.firsts[~stream_set.started[runs.places]]
        stream_set.started[runs.places] = True
        deltas = runs.since_previous(heads, stream_set.last_heads)
        deltas[:, opening] = 0
        lost, throttled = deltas[_LOSSES:] > 0
        is_reading = heads[_TID] == _OWN_READING

        # The time at which a CPU went offline is inferred, and can come out before its last sample.
        span = np.maximum(deltas[_TIME], 0)
        end = heads[_TIME] + span - deltas[_TIME]
        # The kernel's clock for a cgroup sometimes runs away, to hundreds of times the time that passed.
        enabled = span if stream_set.follows_wall_time else np.clip(deltas[_ENABLED], 0, span)
        # Linux 6.1 stops both times while it reschedules. A group that took turns was off for nearly all of that.
        took_turns = deltas[_ENABLED] > deltas[_RUNNING]
        scheduled = np.where(took_turns, np.minimum(np.maximum(deltas[_RUNNING], 0), enabled), enabled)
        # The witness is a clock that stops when the group is throttled or moved, which running time may not show.
        # It is trusted only where that may have happened: a reading can be delayed by more than a short throttle.
        witnessed = deltas[_WITNESS]
        stopped = throttled | lost | (scheduled > 4 * stream_set.period_ns)
        running = scheduled
        if stopped.any():
            stopped &= scheduled - witnessed > np.where(throttled, 20 * US, 5 * MS + scheduled // 500)
            running = np.where(stopped, np.maximum(witnessed, 0), scheduled)

        self._account(stream_set, enabled, scheduled, is_reading)
        # A throttle begins at a sample. Under rotation the timer pauses with its group, somewhere inside.
        gap = np.where(enabled > running, span - running, 0)
        # A last reading nearly always finds a rotated group off, so there the gap comes at the end.
        gap_at = np.where(is_reading, running, running // 2)
        gap_at[stopped | (gap == 0)] = 0
        flags = lost * Flag.LOST.value | stopped * Flag.THROTTLED.value
        block = Slices(0, runs.place, end - span, end, enabled, running, gap_at, gap, flags, values)
        if len(opening):
            block = block.take(np.delete(np.arange(len(block)), opening))
        return stream_set.outlet.publish(block) if len(block) else []

    def _account(
        self, stream_set: StreamSet, enabled: Ints, scheduled: Ints, is_reading: NDArray[np.bool_]
    ) -> None:
        scheduled_ns = int(scheduled.sum())
        stream_set.enabled_ns += int(enabled.sum())
        stream_set.scheduled_ns += scheduled_ns
        stream_set.gaps += int(np.count_nonzero(enabled - scheduled > MS // 2))
        due = self._slices_due + scheduled_ns / stream_set.period_ns
        self._health.slices_due += int(due) - int(self._slices_due)
        self._health.slices_delivered += len(is_reading) - int(np.count_nonzero(is_reading))
        self._slices_due = due


class _Runs:
    """Where each place's samples lie among a set's, which are sorted by place."""

    def __init__(self, place: Ints) -> None:
        self.place, self.firsts = place, run_starts(place)
        self.lasts, self.places = np.concatenate([self.firsts[1:], [len(place)]]) - 1, place[self.firsts]

    def since_previous(self, rows: Ints, last: Ints) -> Ints:
        """Each column less the one before it at its place. `last` carries that from call to call."""
        deltas = np.empty(rows.shape, np.int64)
        np.subtract(rows[:, 1:], rows[:, :-1], out=deltas[:, 1:])
        deltas[:, self.firsts] = rows[:, self.firsts] - last[:, self.places]
        last[:, self.places] = rows[:, self.lasts]
        return deltas


def _values(stream_set: StreamSet, runs: _Runs, words: Ints, starts: Ints) -> Ints:
    """[event, sample]. Counts only grow, so the latest samples show which events need decoding at all."""
    count_words, levels = stream_set.count_words[:, None], stream_set.outlet.levels
    latest = words[count_words + starts[runs.lasts]]
    fired = np.flatnonzero(levels | (latest != stream_set.last_counts[:, runs.places]).any(axis=1))
    counts = words.take(count_words[fired] + starts)
    values = np.zeros((stream_set.events, len(starts)), np.int64)
    values[fired] = runs.since_previous(counts, stream_set.last_counts[fired])
    values[levels] = counts[levels[fired]]
    stream_set.last_counts[:, runs.places] = latest
    return values
