"""The slices of `perf stat record`: running counts for each CPU and thread, in rounds that give the time."""

import contextlib
from collections.abc import Iterator

import numpy as np

from pmuscope.errors import FormatError
from pmuscope.formats.perfdata import constants as perf
from pmuscope.formats.perfdata.deltas import Deltas, channels_of
from pmuscope.formats.perfdata.header import read_cpu_map
from pmuscope.formats.perfdata.names import pmu_name
from pmuscope.formats.perfdata.reader import PerfData
from pmuscope.formats.perfdata.records import Records
from pmuscope.formats.perfdata.sample_id import split_by
from pmuscope.formats.perfdata.survey import LATEST_NS
from pmuscope.recording.layout import Layout
from pmuscope.recording.slices import Ints, Slices

_READINGS_AT_ONCE = 1 << 19
_STAT_BYTES, _ROUND_BYTES = 48, 24
_CONFIG_INTERVAL = 1
_EVENT, _CPU, _THREAD, _VALUE, _ENABLED, _RUNNING, _TIME = range(7)  # the rows of a table of readings


class StatRounds:
    """Pass each batch of a first pass to `add`; then `blocks` reads the file again."""

    def __init__(self, file: PerfData) -> None:
        self._file = file
        self.rounds = self.duration_ns = self.interval_ms = 0
        self.counted_events: set[int] = set()
        self._cpus = np.zeros(0, np.int16)
        self._threads: list[tuple[int, str]] = []
        self._by_index: dict[int, bool] = {}

    def add(self, records: Records) -> None:
        for kind, _, body in records.of_type(
            perf.RECORD_CPU_MAP, perf.RECORD_THREAD_MAP, perf.RECORD_STAT_CONFIG
        ).bodies():
            with contextlib.suppress(FormatError):  # the counts are still right without it
                if kind == perf.RECORD_CPU_MAP:
                    self._cpus = read_cpu_map(body)
                elif kind == perf.RECORD_THREAD_MAP:
                    self._threads = [(body.unpack("q")[0], body.text(16)) for _ in range(body.u64())]
                else:
                    settings = dict(body.unpack("QQ") for _ in range(body.u64()))
                    self.interval_ms = settings.get(_CONFIG_INTERVAL, 0) & 0xFFFF_FFFF
        times = _round_times(records)[1]
        self.rounds += len(times)
        self.duration_ns = int(times.max(initial=self.duration_ns))
        stats = records.of_type(perf.RECORD_STAT, least_bytes=_STAT_BYTES)
        if len(stats):
            events = self._file.header.events_of(stats.field(8, "u8"))
            self.counted_events.update(np.unique(events[stats.field(32) > 0]).tolist())

    def blocks(self, layout: Layout, sets: dict[int, int]) -> Iterator[Slices]:
        """`sets` has the layout's set for each of the file's events that is wanted."""
        deltas = Deltas()
        for readings in self._timed_readings():
            for event, rows in split_by(readings[_EVENT]):
                if event in sets:
                    yield self._slices(layout, event, sets[event], readings[:, rows], deltas)

    def _timed_readings(self) -> Iterator[Ints]:
        """A round's record follows its readings. perf ignores readings after the last round, and so does this."""
        timed: list[Ints] = []
        waiting: list[Ints] = []
        latest_ns = 0
        for records in self._file.batches():
            stats = records.of_type(perf.RECORD_STAT, least_bytes=_STAT_BYTES)
            round_starts, times = _round_times(records)
            times = np.maximum.accumulate(np.maximum(times, latest_ns))
            rounds = round_starts.searchsorted(stats.starts)
            columns = [
                self._file.header.events_of(stats.field(8, "u8")),
                stats.field(16, "i4"),
                stats.field(20, "i4"),
            ]
            columns += [stats.field(24), stats.field(32), stats.field(40), np.append(times, 0)[rounds]]
            readings = np.stack(columns)
            if len(times):
                for earlier in waiting:
                    earlier[_TIME] = times[0]
                timed += [*waiting, readings[:, rounds < len(times)]]
                waiting, latest_ns = [], int(times[-1])
            waiting.append(readings[:, rounds == len(times)])
            if sum(part.shape[1] for part in timed) >= _READINGS_AT_ONCE:
                yield np.hstack(timed)
                timed = []
        if timed:
            yield np.hstack(timed)

    def _slices(self, layout: Layout, event: int, set_id: int, readings: Ints, deltas: Deltas) -> Slices:
        header = self._file.header
        own_cpus = header.events[event].cpus
        cpus = self._cpus if own_cpus is None else own_cpus
        # Before Linux 5.17, perf wrote a CPU's place in the list, not its number.
        by_index = self._by_index.setdefault(event, not np.isin(readings[_CPU], cpus).all())
        pmu = pmu_name(header.events[event], header)

        def channel(cpu: int, thread: int) -> int:
            cpu = int(cpus[cpu]) if by_index and 0 <= cpu < len(cpus) else cpu
            tid, name = self._threads[thread] if 0 <= thread < len(self._threads) else (-1, "")
            keys = {"thread": tid, "comm": name or None} if tid >= 0 else {}
            return layout.channel(pmu=pmu, cpu=cpu if cpu >= 0 else None, **keys)

        keys = (readings[_CPU], readings[_THREAD])
        counts, enabled, running, spans = deltas.of(event, keys, readings[_VALUE:]).clip(0, LATEST_NS)
        ends = readings[_TIME]
        return Slices.build(
            set_id,
            channels_of(keys, channel),
            ends - spans,
            ends,
            counts[None],
            enabled_ns=enabled,
            running_ns=np.minimum(running, enabled),
        )


def _round_times(records: Records) -> tuple[Ints, Ints]:
    rounds = records.of_type(perf.RECORD_STAT_ROUND, least_bytes=_ROUND_BYTES)
    return rounds.starts, rounds.field(16).clip(0, LATEST_NS)
