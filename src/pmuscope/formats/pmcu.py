"""Recorded PMCU streams: a raw file of AUX bytes, or the payloads in a perf.data file."""

import bisect
import itertools
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from pmuscope.capture.pmcu import stream
from pmuscope.capture.pmcu.slicer import Slicer
from pmuscope.capture.pmcu.stream import StreamHeader
from pmuscope.durations import MS, format_duration
from pmuscope.errors import FormatError
from pmuscope.files import Path
from pmuscope.formats.perfdata.auxtrace import AuxData
from pmuscope.formats.perfdata.constants import MAGICS, AuxtraceType
from pmuscope.formats.perfdata.header import FileEvent, Header
from pmuscope.formats.perfdata.reader import PerfData
from pmuscope.formats.perfdata.sample_id import split_by
from pmuscope.recording.layout import EventInfo, Health, Layout
from pmuscope.recording.slices import Slices, run_starts

WINDOW_BYTES = 24 << 20
ALWAYS_SPLIT_BYTES = 4 << 20  # a larger stream is split by thread only on request
_MOST_STREAMS = 64


@dataclass
class Stream:
    """One unit's bytes, which lie in a file in pieces."""

    path: str
    pmu: str
    period_ns: int
    size: int = 0
    has_hole: bool = False  # the file has later bytes too, after some that are missing
    _positions: list[int] = field(default_factory=list)
    _file_offsets: list[int] = field(default_factory=list)

    def append(self, position: int, file_offset: int, size: int) -> None:
        """Add the next piece. It may overlap the one before, whose last bytes are then padding."""
        self.has_hole |= not 0 <= position <= self.size
        if not self.has_hole and position + size > self.size:
            self._positions.append(position)
            self._file_offsets.append(file_offset)
            self.size = position + size

    def read_into(self, fd: int, position: int, target: memoryview) -> None:
        piece = bisect.bisect_right(self._positions, position) - 1
        while target:
            end = self._positions[piece + 1] if piece + 1 < len(self._positions) else self.size
            part = target[: end - position]
            if os.preadv(fd, [part], self._file_offsets[piece] + position - self._positions[piece]) < len(
                part
            ):
                raise FormatError(f"{self.path} became shorter while it was being read.")
            position, target, piece = position + len(part), target[len(part) :], piece + 1

    def start(self) -> bytes:
        """Enough of the first bytes to hold any header."""
        data = bytearray(min(self.size, stream.LONGEST_HEADER_BYTES))
        with open(self.path, "rb") as file:
            self.read_into(file.fileno(), 0, memoryview(data))
        return bytes(data)

    def header(self) -> StreamHeader:
        try:
            return StreamHeader.parse(self.start())
        except FormatError as error:
            raise FormatError(f"{self.path} does not hold a PMCU stream from its start: {error}.") from None

    def extent(self, header: StreamHeader) -> tuple[int, bool]:
        """How many whole subsamples there are, and whether a sample is left unfinished."""
        samples = header.samples_before(self.size)
        rest = max(self.size - int(header.positions(np.array(samples))), 0)
        return samples * header.subsamples + rest // header.subsample_bytes, rest > 0

    def windows(self, header: StreamHeader) -> Iterator[tuple[int, NDArray[np.void]]]:
        """The subsamples, some megabytes at a time, each lot with its first's number. The next overwrites it."""
        count = self.extent(header)[0]
        samples = -(-count // header.subsamples)
        per_window = max(min(WINDOW_BYTES // header.sample_bytes, samples), 1)
        buffer = np.empty(per_window * header.sample_bytes, np.uint8).data
        with open(self.path, "rb") as file:
            # The first sample goes alone, so that in all others each turn follows an equal gap.
            for first, after in itertools.pairwise(
                [0, *range(1, samples, per_window), samples] * bool(samples)
            ):
                positions = header.positions(np.arange(first, after))
                firsts = run_starts(positions // header.chunk_bytes).tolist()
                for start, end in zip(firsts, [*firsts[1:], len(positions)], strict=True):
                    target = buffer[start * header.sample_bytes : end * header.sample_bytes]
                    self.read_into(
                        file.fileno(), int(positions[start]), target[: self.size - positions[start]]
                    )
                number = first * header.subsamples
                yield number, header.samples_in(buffer)[: after - first].ravel()[: count - number]


def raw_stream(path: Path, slice_ns: int | None = None) -> Stream:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise FormatError(f"{path} is not a regular file. Save the stream to a file, and name that.")
    whole = Stream(os.fspath(path), stream.PMU_NAME, slice_ns or stream.DEFAULT_PERIOD_MS * MS)
    whole.append(0, 0, status.st_size)
    if whole.start().startswith(MAGICS):
        raise FormatError(f"{path} is perf.data, not a raw stream. Leave out --format.")
    return whole


def open_raw(path: Path, slice_ns: int | None = None) -> PmcuSource:
    layout = Layout(about={"source": "PMCU stream", "target": "PMCU stream"})
    source = PmcuSource([raw_stream(path, slice_ns)], layout, Health(complete=True))
    if not slice_ns:
        source.health.note(
            f"A raw stream does not hold its period, so times assume the driver's default of "
            f"{stream.DEFAULT_PERIOD_MS} ms. Give the real one with --slice."
        )
    return source


def streams_in(file: PerfData, aux: AuxData) -> list[Stream]:
    """The PMCU streams of a perf.data file, if it has any: each ring's payloads, joined by offset."""
    header = file.header
    event = _pmcu_event(header, aux)
    if event is None:
        return []
    streams: list[Stream] = []
    for _, rows in split_by(aux.payloads["idx"]):
        if len(streams) == _MOST_STREAMS:
            raise FormatError(f"{file.path} has more PMCU streams than the limit of {_MOST_STREAMS}.")
        payloads = np.sort(aux.payloads[rows], order=["offset", "file_offset"])
        own = _event_of_ring(header, aux, int(payloads["cpu"][0])) or event
        period_ns = (own.attr.config >> stream.PERIOD_SHIFT or stream.DEFAULT_PERIOD_MS) * MS
        streams.append(Stream(file.path, header.pmu_names.get(own.attr.type, stream.PMU_NAME), period_ns))
        for position, file_offset, size in payloads[["offset", "file_offset", "size"]].tolist():
            streams[-1].append(position, file_offset, size)
    if not streams:
        raise FormatError(f"{file.path} is a PMCU recording without data. The unit may not have started.")
    return streams


def _pmcu_event(header: Header, aux: AuxData) -> FileEvent | None:
    """The AUXTRACE type is not the PMCU's alone, so it decides only if the file has lost its PMU names."""
    if aux.info is None or not aux.info.words:
        return None
    pmu_type = aux.info.words[0]
    nameless = not header.pmu_names and aux.info.type == AuxtraceType.HISI_PMCU
    if nameless or stream.PMU_NAME in header.pmu_names.get(pmu_type, ""):
        return next((event for event in header.events if event.attr.type == pmu_type), None)
    return None


def _event_of_ring(header: Header, aux: AuxData, cpu: int) -> FileEvent | None:
    """With several dies in one file, a ring's AUX records say whose it is."""
    events = (
        header.events[index] for index in np.unique(aux.aux["event"][aux.aux["cpu"] == cpu]) if index >= 0
    )
    return next(
        (event for event in events if stream.PMU_NAME in header.pmu_names.get(event.attr.type, "")), None
    )


class PmcuSource:
    """The slices of some streams. Nothing in a stream names an event, a CPU or a time."""

    def __init__(self, streams: list[Stream], layout: Layout, health: Health) -> None:
        self.layout, self.health = layout, health
        self.split_by_thread = sum(one.size for one in streams) <= ALWAYS_SPLIT_BYTES
        self._event_ids: dict[tuple[str, int], int] = {}
        self._streams = [(one, one.header()) for one in streams]
        for one, header in self._streams:
            self._account_for(one, header)
            self._slicer(one, header)
        health.note(
            "A PMCU stream numbers CPUs within their die, and has all 8 of each cluster, present or not."
        )

    def blocks(self) -> Iterator[Slices]:
        by_task = self.split_by_thread
        for one, header in self._streams:
            slicer = self._slicer(one, header)
            for first, subsamples in one.windows(header):
                ends_ns = one.period_ns * np.arange(first + 1, first + 1 + len(subsamples))
                yield from slicer.slices(subsamples, ends_ns, by_task=by_task)
            yield from slicer.close(one.period_ns * one.extent(header)[0], by_task=by_task)

    def _account_for(self, one: Stream, header: StreamHeader) -> None:
        health = self.health
        count, unfinished = one.extent(header)
        if count * one.period_ns >> 62:
            raise FormatError(
                f"With a period of {format_duration(one.period_ns)}, {one.path} would last for centuries."
            )
        health.duration_ns = max(health.duration_ns, count * one.period_ns)
        health.slice_ns, health.revisit_ns = one.period_ns, one.period_ns * header.subsamples
        health.slices_due += count * header.slots
        health.slices_delivered += count * header.slots
        if unfinished or one.has_hole:
            health.complete = False
            what = (
                "has a hole, and is read up to it" if one.has_hole else "is cut off in the middle of a sample"
            )
            health.note(f"The stream of {one.pmu} {what}.")
        if not count:
            health.note(
                f"{one.pmu} gave only a header. Stopping the unit early loses the batch that is under way."
            )
        if header.compatible:
            health.note(f"{one.pmu} was in compatibility mode, in which the driver's data is unconfirmed.")

    def _slicer(self, one: Stream, header: StreamHeader) -> Slicer:
        ids = header.events
        events = [
            None if id == stream.PADDING_EVENT else self._event(f"r{id:x}", ids[:position].count(id))
            for position, id in enumerate(ids)
        ]
        cycles = None if header.compatible else self._event("cycles", 0)
        channels = {
            slot: self.layout.channel(pmu=one.pmu, cpu=slot, cluster=slot // stream.CLUSTER_SLOTS)
            for slot in header.slot_order
        }
        return Slicer(self.layout, header, events, cycles, channels, one.period_ns, 0)

    def _event(self, name: str, repeat: int) -> int:
        """All dies share an event, but one that a list repeats is counted, and shown, each time."""
        if (name, repeat) not in self._event_ids:
            self._event_ids[name, repeat] = self.layout.add_event(EventInfo(name))
        return self._event_ids[name, repeat]
