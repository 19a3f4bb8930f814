"""Files written by Intel's i915-perf-recorder and xe-perf-recorder."""

import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pmuscope.durations import SECOND
from pmuscope.errors import FormatError
from pmuscope.files import Path
from pmuscope.gpu.intel import metric_sets
from pmuscope.gpu.intel.clock import Clock
from pmuscope.gpu.intel.metric_sets import MetricSet
from pmuscope.gpu.intel.platforms import PLATFORMS, Gpu, Platform, parse_topology, platform_of
from pmuscope.gpu.intel.reports import FORMATS, MPEC8, RECORD_HEADER, TIME, Batch, ReportFormat, split_records
from pmuscope.gpu.intel.slicer import Slicer
from pmuscope.recording.layout import Health, Layout
from pmuscope.recording.slices import Slices

_FIRST_TYPES = {65536: "i915", 4: "xe"}
_DEVICE, _TOPOLOGY, _CORRELATION = 1, 2, 3  # added to the first record's type
_VERSION = struct.Struct("<I2xHI4x")
_DEVICE_RECORD = struct.Struct("<QIIII8xI256s40s4x")
_TIMES = struct.Struct("<qQ")
_CHUNK_BYTES = 4 << 20


class _Device(NamedTuple):
    hz: int
    pci_id: int
    revision: int
    min_hz: int
    max_hz: int
    format_id: int
    set_name: bytes
    uuid: bytes


class OaRecording:
    """A source of slices. Opening it finds the clock correlations, which follow the reports that need them."""

    _format: ReportFormat

    def __init__(self, path: Path) -> None:
        self._path = os.fspath(path)
        self.health = Health()
        self._notes = self.health.notes
        try:
            device = self._read_head()
            topology, correlations, first_timestamp = self._survey()
            eus = parse_topology(topology)
        except FormatError as error:
            raise FormatError(f"{path} is a damaged or unsupported OA recording: {error}.") from None
        set_name, uuid = (text.partition(b"\0")[0].decode(errors="replace") for text in device[-2:])
        platform, metric_set = self._identify(device.pci_id, set_name, uuid)
        self._clock = _make_clock(device.hz, platform, correlations)
        if not correlations:
            self.health.note("The recording has no clock correlation, so its times are the GPU's own.")
        name = f"{platform.chipset} {device.pci_id:#06x}".strip()
        self._gpu = Gpu(name, platform, self._clock.hz, eus, device.revision, device.min_hz, device.max_hz)
        start_ns = int(self._clock.cpu_ns(np.array([self._clock.first_ticks(first_timestamp)]))[0])
        about = {"source": f"{self._driver} OA recording", "target": f"{name}, metric set {set_name}"}
        self.layout = Layout(start_ns, about=about)
        self._format, self._set_id = metric_sets.add_to_layout(
            self.layout, self._gpu, self._format, metric_set
        )

    def blocks(self) -> Iterator[Slices]:
        return self.summed_blocks(0)

    def summed_blocks(self, width_ns: int) -> Iterator[Slices]:
        """As `blocks`, with fewer slices that give the same totals and the same buckets of `width_ns`."""
        health = Health(notes=list(self._notes), complete=self._whole)
        slicer = Slicer(self._gpu, self._format, self._clock, self.layout, health, self._set_id)
        for batch in self._batches(self._end):
            if block := slicer.feed(batch, width_ns):
                yield block
        health.duration_ns = slicer.end_ns - self.layout.start_ns
        health.slice_ns = health.revisit_ns = slicer.period_ticks * SECOND // self._clock.hz or None
        vars(self.health).update(vars(health))

    def _read_head(self) -> _Device:
        """The version and device records, which say how to read the rest."""
        self._start = _VERSION.size + RECORD_HEADER.size + _DEVICE_RECORD.size
        with open(self._path, "rb") as file:
            head = file.read(self._start)
        if len(head) < self._start:
            raise FormatError("it ends before its device record does")
        self._first_type, _, version = _VERSION.unpack_from(head)
        if self._first_type not in _FIRST_TYPES or version != 1:
            raise FormatError("it does not begin with a record of version 1")
        expected = (self._first_type + _DEVICE, RECORD_HEADER.size + _DEVICE_RECORD.size)
        if RECORD_HEADER.unpack_from(head, _VERSION.size) != expected:
            raise FormatError("its second record does not describe the device")
        device = _Device(*_DEVICE_RECORD.unpack(head[-_DEVICE_RECORD.size :]))
        self._driver = _FIRST_TYPES[self._first_type]
        formats = {one.i915_id if self._driver == "i915" else one.xe_file_id: one for one in FORMATS}
        if device.format_id not in formats:
            known = ", ".join(one.name for number, one in formats.items() if number)
            raise FormatError(f"its report format is number {device.format_id}, and pmuscope reads {known}")
        if not 1_000_000 <= device.hz <= SECOND:
            raise FormatError(f"no GPU's timestamp runs at {device.hz:,} Hz")
        self._format = formats[device.format_id]
        return device

    def _batches(self, end: int) -> Iterator[Batch]:
        """The records up to `end`. Each batch's reports are overwritten by the next."""
        buffer = memoryview(bytearray(_CHUNK_BYTES))
        with open(self._path, "rb", buffering=0) as file:
            self._reached = at = self._start
            while size := os.preadv(file.fileno(), [buffer[: end - at]], at):
                batch, used = split_records(buffer[:size], self._format.size)
                if not used:
                    break
                self._reached = at = at + used
                yield batch

    def _survey(self) -> tuple[bytes, list[tuple[int, int, int]], int]:
        """The topology, each correlation with its position among the reports, and the first timestamp."""
        topology, correlations, first_timestamp, reports = b"", [], 0, 0
        size = os.path.getsize(self._path)
        for batch in self._batches(size):
            for kind, position, payload in batch.records:
                if kind == self._first_type + _TOPOLOGY:
                    topology = payload
                elif kind == self._first_type + _CORRELATION:
                    if len(payload) != _TIMES.size or not 0 <= _TIMES.unpack(payload)[0] < 1 << 61:
                        raise FormatError("a clock correlation is malformed")
                    cpu_ns, stamp = _TIMES.unpack(payload)
                    correlations.append((cpu_ns, stamp, reports + position))
            if len(batch.reports) and not reports:
                first_timestamp = int(batch.reports[0, self._format.counters[TIME].offset // 4])
            reports += len(batch.reports)
        if reports < 2:
            raise FormatError("it has fewer than two reports, so nothing was counted. Record for longer")
        self._end, self._whole = self._reached, self._reached == size
        if not self._whole:
            self.health.note("The recording ends in the middle of a record. What comes before that is shown.")
        return topology, correlations, first_timestamp

    def _identify(self, pci_id: int, set_name: str, uuid: str) -> tuple[Platform, MetricSet | None]:
        """The UUID names a set's registers exactly, so it also identifies a chip with an unknown PCI id."""
        platform = platform_of(pci_id)
        for candidate in [platform] if platform else PLATFORMS:
            for metric_set in metric_sets.catalog_sets(candidate.chipset, self._driver, holding=uuid):
                if metric_set.uuid == uuid:
                    return candidate, metric_set
        if platform is None:
            alike = [one for one in PLATFORMS if self._format in (one.report_format, MPEC8)]
            platform = Platform("", alike[-1].version)
        for metric_set in metric_sets.catalog_sets(platform.chipset, self._driver):
            if metric_set.name == set_name:
                self.health.note(
                    f"The catalog's {set_name} is another revision than the one recorded, so some of its metrics "
                    "may be wrong. Add the metric sets of the IGT release that made the recording."
                )
                return platform, metric_set
        self.health.note(
            f"Only raw counters are shown: the catalog has no metric set {set_name!r} for this GPU. "
            f"{metric_sets.HOW_TO_ADD}"
        )
        return platform, None


def _make_clock(stated_hz: int, platform: Platform, correlations: list[tuple[int, int, int]]) -> Clock:
    """Where reports tick faster than the correlated timestamp, a file may state either rate. The correlations tell."""
    ratio = platform.timestamp_ratio
    hz = stated_hz * ratio
    if ratio > 1 and len(correlations) > 1:
        (cpu_ns, stamp, _), (next_cpu_ns, next_stamp, _) = correlations[:2]
        faster = round(stated_hz * (next_cpu_ns - cpu_ns) / SECOND / max((next_stamp - stamp) % (1 << 36), 1))
        if faster in (2, 4, 8):
            hz, ratio = stated_hz, faster
    clock = Clock(hz, ratio)
    for correlation in correlations:
        clock.correlate(*correlation)
    return clock
