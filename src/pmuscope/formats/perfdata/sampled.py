"""The slices of `perf record`: each sample's period, or the counts that it read from a group."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from pmuscope.formats.perfdata.deltas import Deltas, channels_of, counter_keys, distinct, sort_by
from pmuscope.formats.perfdata.names import pmu_name
from pmuscope.formats.perfdata.reader import PerfData
from pmuscope.formats.perfdata.sample_id import split_by
from pmuscope.formats.perfdata.samples import Reads, SampleDecoder, Samples
from pmuscope.formats.perfdata.survey import LATEST_NS, Survey
from pmuscope.recording.layout import NO_THREAD, Layout
from pmuscope.recording.slices import Ints, Slices, run_starts

_SAMPLES_AT_ONCE = 1 << 17
_EVENT, _CPU, _PID, _TID, _NAME, _TIME, _PERIOD = range(7)  # the rows of a table of samples


class SampledSlices:
    """`events` has the layout's index for each of the file's events that is wanted."""

    def __init__(self, file: PerfData, survey: Survey, layout: Layout, events: dict[int, int]) -> None:
        self._file, self._survey, self._layout, self._events = file, survey, layout, events
        self._pmus = {index: pmu_name(file.header.events[index], file.header) for index in events}
        self._set_of = functools.cache(layout.add_set)
        self._channel = functools.cache(self._add_channel)

    def blocks(self) -> Iterator[Slices]:
        decoder, deltas = SampleDecoder(self._file), Deltas()
        quiet: dict[int, _Quiet] = {}
        held: list[Ints] = []
        for records in self._file.batches():
            for samples in decoder.decode(records):
                place = [_column(samples, name) for name in ("cpu", "pid", "tid")]
                times = _column(samples, "time_ns").clip(self._survey.first_ns, self._survey.last_ns)
                place.append(self._survey.task_names.at(place[-1], times))
                if samples.reads:
                    yield from self._read_slices(samples, samples.reads, place, times, deltas)
                else:
                    held.append(np.stack([samples.event, *place, times, decoder.periods(samples)]))
            if sum(part.shape[1] for part in held) >= _SAMPLES_AT_ONCE:
                yield from self._period_slices(np.hstack(held), quiet)
                held = []
        if held:
            yield from self._period_slices(np.hstack(held), quiet)
        for one in quiet.values():
            yield one.until(self._survey.last_ns + 1, list(one.channels))

    def _period_slices(self, table: Ints, quiet: dict[int, _Quiet]) -> Iterator[Slices]:
        """A sample is a slice of one nanosecond, so that a timeline has it where `perf script` does."""
        table = table if table[_PERIOD].min() >= 0 else table[:, table[_PERIOD] >= 0]
        for event, rows in split_by(table[_EVENT].astype(np.int16)):
            if event not in self._events or event in self._survey.read_events:
                continue
            own = table if len(rows) == table.shape[1] else table[:, rows]
            order, firsts = sort_by((own[_PID] << 32 | own[_TID] & 0xFFFF_FFFF, own[_NAME], own[_CPU]))
            places = distinct(list(own[_CPU:_TIME]), order[firsts])
            set_id, times = self._set_of((self._events[event],)), own[_TIME, order]
            channels = np.empty(len(places), np.int64)
            for at in np.argsort(times[firsts]).tolist():  # views call a task by its newest channel's name
                channels[at] = self._channel(self._pmus[event], *places[at])
            between = quiet.setdefault(event, _Quiet(set_id, self._survey.first_ns))
            cpus = sorted({place[0] for place in places})
            by_cpu = {cpu: self._quiet_channel(self._pmus[event], cpu) for cpu in cpus}
            between.channels = by_cpu | between.channels
            yield between.until(int(times.max()) + 1, by_cpu)
            column = np.repeat(channels, np.diff(firsts, append=len(order)))
            yield Slices.build(set_id, column, times, times + 1, own[_PERIOD, order][None])

    def _read_slices(
        self, samples: Samples, reads: Reads, place: list[Ints], times: Ints, deltas: Deltas
    ) -> Iterator[Slices]:
        """A slice runs from one read of a counter to the next. Each PMU's members make a set of their own."""
        elapsed_ns = times - self._layout.start_ns + 1
        enabled_ns = elapsed_ns if reads.enabled_ns is None else reads.enabled_ns
        running_ns = enabled_ns if reads.running_ns is None else reads.running_ns
        readings = np.vstack([elapsed_ns, enabled_ns, running_ns, reads.values])
        changes = deltas.of(reads.members, counter_keys(samples, self._file.header), readings).clip(
            0, LATEST_NS
        )
        (spans, enabled, running), counts = changes[:3], changes[3:]
        rows_of: dict[str, dict[int, int]] = {}
        for row, member in enumerate(reads.members):
            if member in self._events:
                rows_of.setdefault(self._pmus[member], {})[self._events[member]] = row
        for pmu, rows in rows_of.items():
            block = Slices.build(
                self._set_of(tuple(rows)),
                channels_of([reads.counter, *place], functools.partial(self._channel_of_counter, pmu)),
                times + 1 - spans,
                times + 1,
                counts[list(rows.values())],
                enabled_ns=enabled,
                running_ns=np.minimum(running, enabled),
            )
            yield self._qualified(block)

    def _qualified(self, block: Slices) -> Slices:
        flags, enabled = block.flags.copy(), block.enabled_ns.copy()
        firsts = run_starts(block.channel).tolist()
        for rows in map(slice, firsts, [*firsts[1:], len(block)], strict=False):
            keys = self._layout.channels[block.channel[rows.start]]
            flags[rows] = self._survey.flags(
                int(keys.get("cpu", -1)), block.start_ns[rows], block.end_ns[rows]
            )
            # Its enabled time includes what the task ran on other CPUs.
            if "cpu" in keys and "thread" in keys:
                enabled[rows] = block.running_ns[rows]
        return replace(block, flags=flags, enabled_ns=enabled)

    def _channel_of_counter(self, pmu: str, counter: int, cpu: int, pid: int, tid: int, name: int) -> int:
        """What a CPU counted between two reads is not the doing of the task that the second one interrupted."""
        # Without an index of ids, the target shows only in that perf records the CPU if it watches CPUs.
        own_cpu, own_tid = self._file.header.places.get(counter, (cpu, tid if cpu < 0 else -1))
        return self._channel(pmu, own_cpu, *((pid, tid, name) if own_tid >= 0 else (-1, -1, 0)))

    def _quiet_channel(self, pmu: str, cpu: int) -> int:
        return self._layout.channel(pmu=pmu, cpu=cpu if cpu >= 0 else None, thread=NO_THREAD)

    def _add_channel(self, pmu: str, cpu: int, pid: int, tid: int, name: int) -> int:
        task = {"pid": pid, "thread": tid, "comm": self._survey.task_names.names[name]} if tid >= 0 else {}
        return self._layout.channel(pmu=pmu, cpu=cpu if cpu >= 0 else None, **task)


class _Quiet:
    """Slices of 0 for the time between one event's samples, which was watched too and so is not unknown."""

    def __init__(self, set_id: int, start_ns: int) -> None:
        self.channels: dict[int, int] = {}  # by CPU
        self._set_id, self._start_ns = set_id, start_ns
        self._told_to_ns: dict[int, int] = {}

    def until(self, end_ns: int, cpus: Iterable[int]) -> Slices:
        starts = {cpu: self._told_to_ns.get(cpu, self._start_ns) for cpu in cpus}
        starts = {cpu: start_ns for cpu, start_ns in starts.items() if start_ns < end_ns}
        self._told_to_ns |= dict.fromkeys(starts, end_ns)
        channels, zeros = [self.channels[cpu] for cpu in starts], np.zeros((1, len(starts)), np.int64)
        return Slices.build(self._set_id, channels, list(starts.values()), end_ns, zeros)


def _column(samples: Samples, name: str) -> Ints:
    column = samples.column(name)
    return np.full(len(samples), -1) if column is None else column.astype(np.int64, copy=False)
