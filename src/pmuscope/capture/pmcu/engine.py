"""`--engine pmcu`: each die's unit counts by itself, and pmuscope collects a few times a second."""

import contextlib
import mmap
import time
from dataclasses import replace
from time import monotonic_ns
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pmuscope.capture.pmcu.planning import Work
from pmuscope.capture.pmcu.reservation import Reservation
from pmuscope.capture.pmcu.slicer import Slicer
from pmuscope.capture.pmcu.stream import StreamHeader
from pmuscope.capture.pmcu.unit import LARGEST_CHUNK_BYTES, Capture, Chunk, Unit
from pmuscope.capture.request import Request
from pmuscope.durations import MS, SECOND, format_duration
from pmuscope.errors import AccessError
from pmuscope.linux.sysfs import format_cpu_list
from pmuscope.recording.layout import EventInfo, Health, Layout
from pmuscope.recording.slices import Flag, Slices

_CHECK_NS = 100 * MS
_CHUNK_NS = 125 * MS  # a chunk is sized to fill in one or two of these
_ENDLESS_SAMPLES = (1 << 31) - 1
_SWITCH_ALLOWANCE_NS = 1 * MS  # the series does not say how long a switch takes
_WAIT_MARGIN_NS = 200 * MS
_LONGEST_WAIT_NS = 30 * SECOND


def plan_device(events: list[str], metrics: list[str], request: Request) -> PmcuPlan:
    return PmcuPlan(Work.of(events, metrics, request))


class PmcuPlan:
    """It assumes eight counters: only a run shows whether the driver chooses compatibility mode."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self._schedule = work.schedule()
        self.slice_ns = work.period_ms * MS
        self.revisit_ns = self.slice_ns * len(self._schedule.sets)

    def describe(self) -> list[dict[str, Any]]:
        return self._work.describe(self._schedule)

    def open(self, layout: Layout, health: Health) -> PmcuEngine:
        return PmcuEngine(self._work, layout, health)


class PmcuEngine(contextlib.ExitStack):
    def __init__(self, work: Work, layout: Layout, health: Health) -> None:
        super().__init__()
        self.due_ns = 0
        self._health = health
        self._stop_ns: int | None = None
        first_event = len(layout.events)
        note = "system-wide" if work.request.target.watches_tasks else ""
        for event in work.events:
            layout.add_event(
                EventInfo(event.name, event.unit, event.scale, False, event.hidden, note, event.why_missing)
            )
        layout.metrics += work.metrics
        try:
            cpus = ([cpu for cpu in unit.cpus if cpu in work.core_types] for unit in work.units)
            held = [
                self.enter_context(Reservation({cpu: work.core_types[cpu] for cpu in own})) for own in cpus
            ]
            self._dies = [
                _Die(self, work, unit, reservation, layout, health, first_event)
                for unit, reservation in zip(work.units, held, strict=True)
            ]
        except BaseException:
            self.close()
            raise
        health.slice_ns = work.period_ms * MS
        health.revisit_ns = health.slice_ns * max(die.header.subsamples for die in self._dies)
        health.note("The PMCU's user_events list is changed for this run, and is then restored.")

    def start(self) -> None:
        for die in self._dies:
            die.start()

    def step(self, now_ns: int) -> None:
        self.due_ns = now_ns + _CHECK_NS
        for die in self._dies:
            die.collect()

    def stop(self) -> None:
        """The units run on until the last `flush`: disabling one loses the batch that it is working on."""
        self._stop_ns = monotonic_ns()

    def flush(self) -> list[Slices]:
        if self._stop_ns is None:
            return [block for die in self._dies for block in die.slices()]
        self.step(monotonic_ns())
        while any(die.is_worth_waiting_for(self._stop_ns) for die in self._dies):
            time.sleep(_CHECK_NS / 10 / SECOND)
            self.step(monotonic_ns())
        return [block for die in self._dies for block in die.finish(self._stop_ns)]


class _Die:
    """One unit's run. Its resources belong to `owner`."""

    def __init__(
        self,
        owner: contextlib.ExitStack,
        work: Work,
        unit: Unit,
        reservation: Reservation,
        layout: Layout,
        health: Health,
        first_event: int,
    ) -> None:
        self._work, self._unit, self._reservation = work, unit, reservation
        self._layout, self._health = layout, health
        self._period_ns = work.period_ms * MS
        self._by_task = work.request.split_by_thread is not False
        offered = unit.probe()
        if offered.compatible:
            health.note(
                f"{unit.pmu.name} is in compatibility mode, in which the driver's data is unconfirmed."
            )
        schedule = work.schedule(offered.counters, compatible=offered.compatible)
        self._events = [first_event + member.event if member else None for member in schedule.members]
        self._cycles = None if schedule.cycles is None else first_event + schedule.cycles
        self.header = replace(offered, counters=schedule.counters, events=tuple(schedule.ids))
        sample_ns = self._period_ns * self.header.subsamples
        self.header = replace(self.header, chunk_bytes=self._chunk_bytes(sample_ns, offered.chunk_bytes))
        duration_ns = work.request.duration_ns
        self._samples_left = (
            min(-(-duration_ns // sample_ns), _ENDLESS_SAMPLES) if duration_ns else _ENDLESS_SAMPLES
        )
        owner.enter_context(unit.listing(schedule.ids))
        self._capture = owner.enter_context(
            Capture(
                unit,
                period_ms=work.period_ms,
                samples=self._samples_left,
                chunk_bytes=self.header.chunk_bytes,
            )
        )
        self._subsamples: list[NDArray[np.void]] = []
        self._ends_ns: list[NDArray[np.int64]] = []
        self._header_seen = self._overrun = False
        self._pace_ns = float(self._period_ns)
        self._slicer: Slicer | None = None

    def _chunk_bytes(self, sample_ns: int, largest_bytes: int) -> int:
        """Small chunks bring the data soon, and bound the wait for the last one."""
        least = self.header.size + self.header.sample_bytes
        if least > largest_bytes:
            raise AccessError(
                f"A sample of these events takes {least:,} bytes, and the kernel gives {self._unit.pmu.name} pieces of "
                f"{largest_bytes:,}. Count fewer events, or give its driver PERF_PMU_CAP_AUX_PREFER_LARGE."
            )
        wanted = max(least, _CHUNK_NS * self.header.sample_bytes // sample_ns, mmap.PAGESIZE)
        return min(1 << (wanted - 1).bit_length(), largest_bytes, LARGEST_CHUNK_BYTES)

    def start(self) -> None:
        self._reservation.check()
        self._capture.enable()
        self._start_ns = self._seen_to_ns = monotonic_ns()

    def collect(self, *, last: bool = False) -> None:
        chunks = self._capture.drain()
        for chunk in chunks:
            self._take(chunk, is_timed=not last or chunk is not chunks[-1])
        self._reservation.check()  # after the drain, so that it vouches for all that was drained

    def _take(self, chunk: Chunk, *, is_timed: bool) -> None:
        """Spread a chunk's subsamples over the time since the one before, which shows what switching costs."""
        self._overrun |= chunk.truncated
        data = memoryview(chunk.data)
        if data and not self._header_seen:
            if StreamHeader.parse(chunk.data).events != self.header.events:
                raise AccessError(
                    f"Someone changed the event list of {self._unit.pmu.name} as it started. Try again."
                )
            data, self._header_seen = data[self.header.size :], True
        samples = self.header.samples_in(data)
        if not samples.size:
            return
        if is_timed:
            self._pace_ns = max((chunk.time_ns - self._seen_to_ns) / samples.size, self._period_ns)
        ends_ns = self._seen_to_ns + (self._pace_ns * np.arange(1, samples.size + 1)).astype(np.int64)
        self._subsamples.append(samples.ravel())
        self._ends_ns.append(ends_ns)
        self._seen_to_ns = int(ends_ns[-1])
        self._samples_left -= len(samples)

    def is_worth_waiting_for(self, stop_ns: int) -> bool:
        """Whether the batch that holds `stop_ns` is still under way. Reaching the sample count gives no sign."""
        samples = min(self._samples_left, self.header.chunk_bytes // self.header.sample_bytes)
        batch_ns = samples * self.header.subsamples * (self._pace_ns + _SWITCH_ALLOWANCE_NS)
        done_ns = self._seen_to_ns + batch_ns + _WAIT_MARGIN_NS
        return (
            self._seen_to_ns < stop_ns
            and not self._overrun
            and monotonic_ns() < done_ns < stop_ns + _LONGEST_WAIT_NS
        )

    def slices(self, stop_ns: int | None = None) -> list[Slices]:
        """What was collected, without the subsamples that began after `stop_ns`."""
        if not self._subsamples:
            return []
        subsamples, ends_ns = np.concatenate(self._subsamples), np.concatenate(self._ends_ns)
        self._subsamples, self._ends_ns = [], []
        self._slicer = self._slicer or self._make_slicer(subsamples)
        starts_ns = ends_ns - self._period_ns
        kept = len(ends_ns) if stop_ns is None else int(starts_ns.searchsorted(stop_ns))
        flags = self._reservation.in_doubt(starts_ns[:kept], ends_ns[:kept]) * np.int64(Flag.SUSPECT)
        self._health.slices_due += kept * self._slicer.cpus
        self._health.slices_delivered += kept * self._slicer.cpus
        return list(self._slicer.slices(subsamples[:kept], ends_ns[:kept], flags, by_task=self._by_task))

    def finish(self, stop_ns: int) -> list[Slices]:
        self._capture.disable()
        self.collect(last=True)
        blocks = self.slices(stop_ns)
        name, slicer = self._unit.pmu.name, self._slicer or self._make_slicer(None)
        missed = int((stop_ns - self._seen_to_ns) // self._pace_ns)
        if missed > 0 and self._samples_left > 0:
            self._health.slices_due += missed * slicer.cpus
            why = "its buffer was full" if self._overrun else "it had not completed its batch"
            self._health.note(
                f"{name} gave nothing for the last {format_duration(stop_ns - self._seen_to_ns)}: {why}."
            )
        if self._reservation.lost_cpus:
            cpus = format_cpu_list(self._reservation.lost_cpus)
            self._health.note(
                f"The PMCU lost its reservation of the counters of CPU {cpus} for a while, so someone else "
                "may have used them. The slices of that time are marked as suspect."
            )
        return [*blocks, *slicer.close(stop_ns, by_task=self._by_task)]

    def _make_slicer(self, subsamples: NDArray[np.void] | None) -> Slicer:
        name, wanted = self._unit.pmu.name, self._work.request.target.cpus
        cpus = self._cpus_of_slots(subsamples)
        if cpus is None:
            self._health.note(
                f"It is unknown which CPU is in which slot of {name}, so its counts have no CPU."
            )
            channels = {slot: self._layout.channel(pmu=name, slot=slot) for slot in range(self.header.slots)}
        else:
            kept = {slot: cpu for slot, cpu in cpus.items() if not wanted or cpu in wanted}
            channels = {slot: self._layout.channel(pmu=name, cpu=cpu) for slot, cpu in kept.items()}
        return Slicer(
            self._layout, self.header, self._events, self._cycles, channels, self._period_ns, self._start_ns
        )

    def _cpus_of_slots(self, subsamples: NDArray[np.void] | None) -> dict[int, int] | None:
        """Where clusters are not full, the slots that show any life are taken to be the die's CPUs, in order."""
        if len(self._unit.cpus) == self.header.slots or subsamples is None:
            return dict(enumerate(self._unit.cpus[: self.header.slots]))
        fields = (subsamples[field].reshape(-1, self.header.slots) for field in subsamples.dtype.names or ())
        alive = np.logical_or.reduce([field.any(axis=0) for field in fields])
        slots = sorted(np.array(self.header.slot_order)[alive].tolist())
        online = [cpu for cpu in self._unit.cpus if cpu in self._work.core_types]
        return dict(zip(slots, online, strict=True)) if len(slots) == len(online) else None
