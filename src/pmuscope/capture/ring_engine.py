"""The ring engine: a kernel timer on each CPU writes whole groups into that CPU's ring."""

import collections
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic_ns

import numpy as np

from pmuscope.capture.engine import NEVER, Outlet, note_contention, round_up_slice
from pmuscope.capture.groups import DUMMY, RUNNING, Group, OpenError, open_event, times_of
from pmuscope.capture.hotplug import Departures
from pmuscope.capture.ring_decoder import (
    COUNTS,
    RingDecoder,
    StreamSet,
    as_sample,
    count_samples,
    sample_bytes,
)
from pmuscope.capture.spacers import SHIFT_INTERVAL_NS, Spacers
from pmuscope.capture.timers import CPU_CLOCK, Limits, Timer
from pmuscope.durations import MS, SECOND, format_duration
from pmuscope.linux import abi, syscalls
from pmuscope.linux.ring import Ring
from pmuscope.plan.model import Place, Plan, Rotation
from pmuscope.recording.layout import Health, Layout
from pmuscope.recording.slices import Slices

MOST_INTERRUPT_SHARE = 0.03  # of a monitored CPU
_LONGEST_NAP_NS = 100 * MS
_LARGEST_RING_BYTES = 8 << 20
_BYTES_PER_FLUSH = 4 << 20
_SAMPLES_PER_SLOT = 2.5  # so that each turn of a set has a slice with no switch in it


@dataclass
class _Stream:
    """One set at one place."""

    number: int
    group: Group
    ring: int
    stream_set: StreamSet
    leader_id: int
    rotates: bool
    timer: Timer | None = None
    origin_ns: int = 0  # when its enabled time was 0
    has_ended: bool = False


class RingEngine:
    def __init__(self, plan: Plan, rotations: Sequence[Rotation], layout: Layout, health: Health) -> None:
        self.due_ns = NEVER
        self._health = health
        self._limits = Limits.read()
        self._resources = contextlib.ExitStack()
        self._streams: list[_Stream] = []
        self._sets_of: list[tuple[Rotation, list[StreamSet]]] = []
        self._moved_pmus: set[str] = set()  # they lost time to the move, not to a competitor
        self._by_timer: dict[int, _Stream] = {}
        self._cpus = sorted({place.cpu for rotation in rotations for place in rotation.places})
        try:
            for rotation in rotations:
                self._open_groups(rotation, layout)
            self._spacers = Spacers(rotations, self._resources)
            self._slice_ns = (
                plan.slice_ns if plan.slice_is_explicit else self._affordable_slice(plan.slice_ns)
            )
            self._open_rings()
        except BaseException:
            self.close()
            raise

    def _open_groups(self, rotation: Rotation, layout: Layout) -> None:
        rings = [self._cpus.index(place.cpu) for place in rotation.places]
        follows_wall_time = rotation.places[0].cgroup_directory is None
        self._sets_of.append((rotation, []))
        for members in rotation.sets:
            outlet = Outlet(layout, members, rotation.places)
            # A timer that joins a running software group is started only if the leader is a cpu-clock too.
            witness_leads = not members[0].encoding.leads
            stream_set = StreamSet(outlet, len(self._streams), rings, 0, follows_wall_time, witness_leads)
            self._sets_of[-1][1].append(stream_set)
            fields = [member.encoding.attr_fields() for member in members]
            names = [layout.events[member.event].name for member in members]
            fields.insert(stream_set.witness - COUNTS, CPU_CLOCK)
            names.insert(stream_set.witness - COUNTS, "a clock")
            for place, ring in zip(rotation.places, rings, strict=True):
                group = Group(fields, place, names, pinned=rotation.pinned)
                self._resources.callback(group.close)
                leader_id = syscalls.event_id(group.fd)
                self._streams.append(
                    _Stream(len(self._streams), group, ring, stream_set, leader_id, rotation.rotates)
                )

    def _affordable_slice(self, wanted_ns: int) -> int:
        """A read from here costs about what the timer's interrupt will: both stop the CPU and read the group."""
        costs_ns: collections.Counter[int] = collections.Counter()
        for _, stream_sets in self._sets_of:
            group = self._streams[stream_sets[0].first_stream].group
            group.enable()
            cost_ns = min(_time_read(group) for _ in range(5))
            group.disable()
            costs_ns.update(dict.fromkeys(stream_sets[0].rings, cost_ns))
        least_ns = max(costs_ns.values()) / MOST_INTERRUPT_SHARE
        if least_ns <= wanted_ns:
            return wanted_ns
        slice_ns = round_up_slice(least_ns)
        self._health.note(
            f"The slice was lengthened to {format_duration(slice_ns)}, to take under "
            f"{MOST_INTERRUPT_SHARE:.0%} of a monitored CPU. --slice overrides this."
        )
        return slice_ns

    def _open_rings(self) -> None:
        bytes_per_second = np.zeros(len(self._cpus))
        self._nap_ns = _LONGEST_NAP_NS
        for rotation, stream_sets in self._sets_of:
            period_ns = min(self._slice_ns, int((rotation.slot_ns or NEVER) / _SAMPLES_PER_SLOT))
            self._nap_ns = min(self._nap_ns, period_ns * self._limits.allowance // 5)
            if rotation.rotates:
                self._nap_ns = min(self._nap_ns, SHIFT_INTERVAL_NS)
            for stream_set in stream_sets:
                stream_set.period_ns = period_ns
            widest = max(stream_set.events for stream_set in stream_sets)
            bytes_per_second[stream_sets[0].rings] += sample_bytes(widest) * SECOND / period_ns
        stream_sets = [stream_set for _, some in self._sets_of for stream_set in some]
        self._largest_sample = sample_bytes(max(stream_set.events for stream_set in stream_sets))
        # Decoding must not outlast the timers' allowance, and small batches stay in the cache.
        self.flush_ns = max(int(_BYTES_PER_FLUSH / bytes_per_second.sum() * SECOND), 20 * MS)
        self._decoder = RingDecoder(stream_sets, len(self._cpus), self._health)
        self._ring_fds = [open_event(DUMMY | {"disabled": 1}, Place(cpu=cpu), "a ring") for cpu in self._cpus]
        for fd in self._ring_fds:
            self._resources.callback(syscalls.close, fd)
        self._rings = Ring.share_limit(
            self._ring_fds,
            [min(int(rate * 0.5), _LARGEST_RING_BYTES) for rate in bytes_per_second],
            4 * self._largest_sample,
        )
        for ring, rate in zip(self._rings, bytes_per_second, strict=True):
            self._resources.callback(ring.close)
            self._nap_ns = min(self._nap_ns, int(ring.size / rate * SECOND / 3))
        for stream in self._streams:
            self._decoder.register(stream.leader_id, stream.number)
            # Throttle records go to the leader's ring.
            syscalls.ioctl(stream.group.fd, abi.EVENT_IOC_SET_OUTPUT, self._ring_fds[stream.ring])
            self._add_timer(stream)

    def _add_timer(self, stream: _Stream) -> None:
        # A cgroup's timer runs only while the cgroup does, and then there are ticks.
        allowance = self._limits.allowance if stream.stream_set.follows_wall_time else None
        stream.timer = Timer(
            stream.group, self._ring_fds[stream.ring], stream.stream_set.period_ns, allowance
        )
        self._decoder.register(stream.timer.id, stream.number, stream.timer.base_times)
        self._by_timer[stream.timer.id] = stream

    def _remove_timer(self, stream: _Stream) -> None:
        if stream.timer:
            stream.group.remove_last()
            del self._by_timer[stream.timer.id]
            self._decoder.retire(stream.timer.id)
            stream.timer = None

    def start(self) -> None:
        openings = []
        for stream in self._streams:
            reading = stream.group.read()
            before_ns = monotonic_ns()
            stream.group.enable()
            enabled_ns = (before_ns + monotonic_ns()) // 2
            stream.origin_ns = enabled_ns - times_of(reading)[0]
            openings.append((stream, reading, before_ns))
        for stream, reading, before_ns in openings:
            if stream.rotates:
                # Each enable halts the PMU, so what ran meanwhile counted short. Only its enabled time is kept.
                reading = reading[: 8 * RUNNING] + stream.group.read()[8 * RUNNING :]
                self._decoder.skip_samples(stream.number, monotonic_ns())
            self._log(stream, reading, before_ns)
        self._report_timing()
        self.due_ns = monotonic_ns() + self._nap_ns

    def _log(self, stream: _Stream, reading: bytes, time_ns: int) -> None:
        self._decoder.add(
            stream.ring, as_sample(reading, stream.stream_set.events, stream.leader_id, time_ns)
        )

    def step(self, now_ns: int) -> None:
        self.due_ns = now_ns + self._nap_ns
        self._spacers.shift_some(now_ns)
        overflowed = self._drain()
        for stream in self._streams:
            timer = stream.timer
            if timer is None:
                self._read(stream)
            elif stream.stream_set.follows_wall_time:
                uncounted = stream.ring in overflowed
                if uncounted or not timer.renew(self._limits, stream.stream_set.period_ns):
                    self._replace_timer(stream)

    def _replace_timer(self, stream: _Stream) -> None:
        self._remove_timer(stream)
        try:
            self._add_timer(stream)
        except OpenError:
            self._health.note("A unit's CPU went offline. From then on its slices are longer.")
            self._drain()

    def _drain(self) -> set[int]:
        """Empty the rings, count each timer's samples, and return the rings that may have lost some."""
        overflowed = set()
        for index, ring in enumerate(self._rings):
            if not (data := ring.drain()):
                continue
            self._decoder.add(index, data)
            if len(data) > ring.size - 2 * self._largest_sample:
                overflowed.add(index)
            for (timer_id, was_idle), count in count_samples(data).items():
                if (stream := self._by_timer.get(timer_id)) and stream.timer:
                    stream.timer.samples += count
                    stream.timer.idle_samples += count * was_idle
        return overflowed

    def _read(self, stream: _Stream) -> None:
        if not stream.has_ended:
            reading = stream.group.read()
            stream.has_ended = stream.group.is_broken_up  # its CPU went offline, which froze its enabled time
            frozen = stream.has_ended and stream.stream_set.follows_wall_time
            self._log(stream, reading, stream.origin_ns + times_of(reading)[0] if frozen else monotonic_ns())

    def close_out(self, departures: Departures) -> None:
        """Take the last reading of the groups that stopped when CPUs went offline."""
        self._drain()
        for rotation, _ in self._sets_of:
            if rotation.pmu.is_uncore and any(place.cpu in departures.cpus for place in rotation.places):
                self._moved_pmus.add(rotation.pmu.name)
        for stream in self._streams:
            if not stream.has_ended:
                stream.group.read()
                if stream.group.is_broken_up:
                    self._remove_timer(stream)
                    self._read(stream)

    def flush(self) -> list[Slices]:
        self._drain()
        blocks = self._decoder.decode()
        self._report_timing()
        return blocks

    def stop(self) -> None:
        self.due_ns = NEVER
        readings = []
        for stream in self._streams:
            if stream.timer:
                stream.timer.stop()  # or a sample could follow the last reading
                reading = stream.group.read()
                if not stream.group.is_broken_up:
                    readings.append((stream, reading, monotonic_ns()))
                    stream.has_ended = True
        self._drain()
        for entry in readings:
            self._log(*entry)
        for stream in self._streams:
            self._read(stream)

    def _report_timing(self) -> None:
        health = self._health
        health.slice_ns = health.slice_ns or self._slice_ns
        for rotation, stream_sets in self._sets_of:
            enabled_ns = sum(stream_set.enabled_ns for stream_set in stream_sets) / len(stream_sets)
            scheduled_ns = sum(stream_set.scheduled_ns for stream_set in stream_sets)
            gaps = sum(stream_set.gaps for stream_set in stream_sets)
            if rotation.rotates and gaps:
                health.slice_ns = scheduled_ns // gaps
                health.revisit_ns = int(enabled_ns * len(stream_sets) / gaps)
            if self.due_ns == NEVER and enabled_ns and rotation.pmu.name not in self._moved_pmus:
                tolerance = 0.12 if rotation.rotates else 0.001  # spacers take up to a tenth
                note_contention(health, rotation.pmu.name, enabled_ns - scheduled_ns, enabled_ns, tolerance)

    def close(self) -> None:
        self._resources.close()


def _time_read(group: Group) -> int:
    before_ns = monotonic_ns()
    group.read()
    return monotonic_ns() - before_ns
