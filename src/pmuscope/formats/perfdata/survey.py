"""What a first pass over a file learns: its samples' span of time, its losses, and the names of its tasks."""

import numpy as np

from pmuscope.formats.perfdata import constants as perf
from pmuscope.formats.perfdata.reader import PerfData
from pmuscope.formats.perfdata.records import Records
from pmuscope.formats.perfdata.sample_id import read_trailers
from pmuscope.formats.perfdata.samples import SampleDecoder
from pmuscope.formats.perfdata.task_names import TaskNames
from pmuscope.linux import abi
from pmuscope.recording.slices import Flag, Ints

LATEST_NS = 1 << 62  # a later time is damage, and would overflow when spans are added up


class Survey:
    """Pass each batch to `add`, then call `finish`."""

    def __init__(self, file: PerfData) -> None:
        self._file = file
        self._decoder = SampleDecoder(file)
        self.first_ns, self.last_ns = LATEST_NS, 0
        self.samples = self.records_lost = self.throttles = self._samples_lost = 0
        self.sampled_events: set[int] = set()
        self.read_events: set[int] = set()  # those whose counts some sample reads
        self.task_names = TaskNames()
        self._marks: dict[Flag, list[Ints]] = {Flag.LOST: [], Flag.THROTTLED: []}
        self._times_marked: dict[tuple[Flag, int], Ints] = {}

    def add(self, records: Records) -> None:
        for samples in self._decoder.decode(records):
            self.samples += len(samples)
            self._span(samples.column("time_ns"))
            if samples.reads:
                self.read_events.update(samples.reads.members)
            else:
                self.sampled_events.update(np.flatnonzero(np.bincount(samples.event)).tolist())
        others = records.take((records.types != abi.RECORD_SAMPLE) & (records.types < perf.RECORD_ATTR))
        if not len(others):
            return
        trailers = read_trailers(others, self._file.header)
        for kind, flag in ((abi.RECORD_LOST, Flag.LOST), (abi.RECORD_THROTTLE, Flag.THROTTLED)):
            marked = trailers[others.types == kind]
            self._marks[flag].append(np.stack([marked["cpu"], marked["time_ns"]]))
        self.throttles += int((others.types == abi.RECORD_THROTTLE).sum())
        self.records_lost += sum(others.of_type(abi.RECORD_LOST, least_bytes=24).field(16, "u8").tolist())
        dropped = others.of_type(abi.RECORD_LOST_SAMPLES, least_bytes=16)
        unasked = dropped.field(4, "u2") & perf.MISC_LOST_SAMPLES_BPF == 0  # not by a filter
        self._samples_lost += sum(dropped.field(8, "u8")[unasked].tolist())
        self.task_names.add(others, trailers["time_ns"])

    def finish(self) -> None:
        self.records_lost = max(self.records_lost, self._samples_lost)  # newer versions of perf give both
        self.first_ns = min(self.first_ns, self.last_ns)
        self.task_names.finish()

    def flags(self, cpu: int, starts_ns: Ints, ends_ns: Ints) -> Ints:
        """For spans on one CPU, or on any if it is -1: whether records were lost or sampling was throttled."""
        flags = np.zeros(len(ends_ns), np.int64)
        for flag, parts in self._marks.items():
            if (flag, cpu) not in self._times_marked:
                cpus, times = np.hstack([np.zeros((2, 0), np.int64), *parts])
                self._times_marked[flag, cpu] = np.sort(times[(cpus == cpu) | (cpus < 0) | (cpu < 0)])
            marks = self._times_marked[flag, cpu]
            flags[marks.searchsorted(ends_ns, "right") > marks.searchsorted(starts_ns, "right")] |= flag
        return flags

    def _span(self, times_ns: Ints | None) -> None:
        if times_ns is not None and len(real := times_ns[(times_ns > 0) & (times_ns < LATEST_NS)]):
            self.first_ns, self.last_ns = (
                min(self.first_ns, int(real.min())),
                max(self.last_ns, int(real.max())),
            )
