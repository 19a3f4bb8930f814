"""A Perfetto trace: a counter track for each series, and regions as slices on their threads.

Field numbers are those of Perfetto's protos/perfetto/trace/perfetto_trace.proto. Events are encoded with NumPy,
all at one width, which protobuf allows: a varint may have leading zeros.
"""

import itertools
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from pmuscope.analysis.grouping import By
from pmuscope.analysis.timeline import Buckets
from pmuscope.durations import format_duration
from pmuscope.recording.layout import Layout
from pmuscope.recording.slices import Floats, Ints
from pmuscope.run import Run
from pmuscope.views.region_spans import PLACE_KEYS, region_channels, region_spans

COMFORTABLE_POINTS = 5_000_000  # the viewer holds a whole trace in a browser tab

_VARINT, _FIXED64, _BYTES = range(3)
_TRACE_PACKET = 1
_PACKET_CLOCK_SNAPSHOT, _PACKET_TIMESTAMP, _PACKET_SEQUENCE_ID, _PACKET_TRACK_EVENT = 6, 8, 10, 11
_PACKET_SEQUENCE_FLAGS, _PACKET_TRACK_DESCRIPTOR = 13, 60
_SNAPSHOT_CLOCK, _CLOCK_ID, _CLOCK_TIMESTAMP = 1, 1, 2
_TRACK_UUID, _TRACK_NAME, _TRACK_PARENT_UUID, _TRACK_COUNTER = 1, 2, 5, 8
_COUNTER_UNIT_NAME = 6
_EVENT_TYPE, _EVENT_TRACK_UUID, _EVENT_NAME, _EVENT_DOUBLE_COUNTER_VALUE = 9, 11, 23, 44
_SLICE_BEGIN, _SLICE_END, _COUNTER = 1, 2, 4
_REALTIME, _BOOTTIME = 1, 6
_INCREMENTAL_STATE_CLEARED = 1

_Part = bytes | NDArray[np.uint8]  # the same for every packet, or a row for each


def write_perfetto(file: BinaryIO, run: Run, width_ns: int, by: By = None) -> int:
    """Write the trace, and return the number of tracks."""
    layout, trace = run.layout, _Trace(file)
    trace.begin(layout.wall_start_ns)
    _write_regions(trace, run)
    counters = None
    for buckets in run.buckets(width_ns, by):
        counters = counters or _Counters(trace, layout, buckets, width_ns)
        counters.write(buckets)
    if counters:
        counters.end()
    return trace.tracks


def _write_regions(trace: _Trace, run: Run) -> None:
    tracks: dict[int, int] = {}
    of_place: dict[str, int] = {}
    for channel in region_channels(run.layout):
        keys = run.layout.channels[channel]
        place = ", ".join(f"{name} {keys[name]}" for name in PLACE_KEYS if name in keys) or "regions"
        if place not in of_place:
            of_place[place] = trace.add_track(place, trace.folder(["regions"]))
        tracks[channel] = of_place[place]
    for channels, start_ns, end_ns in region_spans(run):
        for channel in np.unique(channels).tolist():
            rows = channels == channel
            name = str(run.layout.channels[channel]["region"])
            trace.write_slices(tracks[channel], name, start_ns[rows], end_ns[rows])


class _Counters:
    """A counter holds its value until the next, so a stretch with no value is marked on a track beside it."""

    def __init__(self, trace: _Trace, layout: Layout, buckets: Buckets, width_ns: int) -> None:
        self._trace, self._width_ns, self._end_ns = trace, width_ns, 0
        self._rows, self._groups = np.array(buckets.series, np.int64).reshape(-1, 2).T
        self._places, tracks = [], []
        for row, group in buckets.series:
            keys = zip(buckets.key_names, buckets.keys[group], strict=True)
            folder = trace.folder(["counters", *(f"{name} {key}" for name, key in keys if key is not None)])
            unit = buckets.units[row]
            if layout.is_count(row):
                unit = f"{unit} per {format_duration(width_ns)}".strip()
            self._places.append((buckets.names[row], folder))
            tracks.append(trace.add_track(buckets.names[row], folder, unit))
        self._tracks = np.array(tracks, np.int64)
        self._last = np.full(len(tracks), np.nan)
        self._has_begun = np.zeros(len(tracks), bool)
        self._gap_since_ns = np.full(len(tracks), -1)
        self._gap_tracks: dict[int, int] = {}

    def write(self, buckets: Buckets) -> None:
        if not len(buckets.time_ns):
            return
        values = np.vstack([self._last, buckets.values.value[self._rows, self._groups].T])
        known = np.isfinite(values)
        at, series = np.nonzero(known[1:] & ((values[1:] != 0) | (values[:-1] != 0)))
        self._trace.write_counts(self._tracks[series], buckets.time_ns[at], values[1:][at, series])
        for one in np.flatnonzero((known[1:] != known[:-1]).any(axis=0)).tolist():
            self._mark_gaps(one, np.diff(known[:, one].astype(np.int8)), buckets.time_ns)
        self._last, self._end_ns = values[-1], int(buckets.time_ns[-1]) + self._width_ns

    def _mark_gaps(self, series: int, steps: NDArray[Any], time_ns: Ints) -> None:
        """`steps` is -1 where values stop, and 1 where they resume. The time before the first is no gap."""
        edges = time_ns[steps != 0]
        if self._gap_since_ns[series] >= 0:
            edges = np.append(self._gap_since_ns[series], edges)
        elif not self._has_begun[series]:
            edges = edges[1:]
        self._has_begun[series] = True
        self._gap_since_ns[series] = edges[-1] if len(edges) % 2 else -1
        self._write_gaps(series, edges[:-1:2], edges[1::2])

    def _write_gaps(self, series: int, start_ns: Ints, end_ns: Ints) -> None:
        if len(start_ns):
            if series not in self._gap_tracks:
                name, folder = self._places[series]
                self._gap_tracks[series] = self._trace.add_track(f"{name} (gaps)", folder)
            self._trace.write_slices(self._gap_tracks[series], "no data", start_ns, end_ns)

    def end(self) -> None:
        for series in np.flatnonzero(self._gap_since_ns >= 0).tolist():
            self._write_gaps(series, self._gap_since_ns[[series]], np.array([self._end_ns]))


class _Trace:
    def __init__(self, file: BinaryIO) -> None:
        self.tracks = 0
        self._file = file
        self._uuids = itertools.count(1)
        self._folders: dict[tuple[str, ...], int] = {}

    def begin(self, wall_start_ns: int | None) -> None:
        """The trace's own clock starts with the run."""
        fields = _field(_PACKET_SEQUENCE_FLAGS, _INCREMENTAL_STATE_CLEARED)
        if wall_start_ns is not None and wall_start_ns > 0:
            clocks = (
                _field(_SNAPSHOT_CLOCK, _field(_CLOCK_ID, clock) + _field(_CLOCK_TIMESTAMP, time_ns))
                for clock, time_ns in ((_BOOTTIME, 0), (_REALTIME, wall_start_ns))
            )
            fields += _field(_PACKET_CLOCK_SNAPSHOT, b"".join(clocks))
        self._write_packet(fields)

    def folder(self, path: Sequence[str]) -> int:
        if path and tuple(path) not in self._folders:
            self._folders[tuple(path)] = self._describe(path[-1], self.folder(path[:-1]), b"")
        return self._folders.get(tuple(path), 0)

    def add_track(self, name: str, parent: int, unit: str | None = None) -> int:
        """A counter track if it has a unit, even an empty one. Otherwise, a track of slices."""
        self.tracks += 1
        counter = b"" if unit is None else _field(_TRACK_COUNTER, _field(_COUNTER_UNIT_NAME, unit))
        return self._describe(name, parent, counter)

    def _describe(self, name: str, parent: int, more: bytes) -> int:
        uuid = next(self._uuids)
        fields = _field(_TRACK_UUID, uuid) + _field(_TRACK_NAME, name) + more
        fields += _field(_TRACK_PARENT_UUID, parent) if parent else b""
        self._write_packet(_field(_PACKET_TRACK_DESCRIPTOR, fields))
        return uuid

    def _write_packet(self, fields: bytes) -> None:
        self._file.write(_field(_TRACE_PACKET, _field(_PACKET_SEQUENCE_ID, 1) + fields))

    def write_counts(self, tracks: Ints, time_ns: Ints, values: Floats) -> None:
        event: list[_Part] = [
            _field(_EVENT_TYPE, _COUNTER),
            _tag(_EVENT_TRACK_UUID, _VARINT),
            _varints(tracks),
        ]
        event += [_tag(_EVENT_DOUBLE_COUNTER_VALUE, _FIXED64), values.astype("<f8")[:, None].view(np.uint8)]
        self._file.write(_event_packets(time_ns, event).tobytes())

    def write_slices(self, track: int, name: str, start_ns: Ints, end_ns: Ints) -> None:
        on_track = _field(_EVENT_TRACK_UUID, track)
        begin = _field(_EVENT_TYPE, _SLICE_BEGIN) + on_track + _field(_EVENT_NAME, name)
        end = _field(_EVENT_TYPE, _SLICE_END) + on_track
        pairs = np.hstack([_event_packets(start_ns, [begin]), _event_packets(end_ns, [end])])
        self._file.write(pairs.tobytes())


def _event_packets(time_ns: Ints, event: list[_Part]) -> NDArray[np.uint8]:
    """A row of bytes for each time."""
    packet: list[_Part] = [
        _field(_PACKET_SEQUENCE_ID, 1),
        _tag(_PACKET_TIMESTAMP, _VARINT),
        _varints(time_ns),
    ]
    parts = _nested(_TRACE_PACKET, packet + _nested(_PACKET_TRACK_EVENT, event))
    columns = [np.frombuffer(part, np.uint8) if isinstance(part, bytes) else part for part in parts]
    return np.hstack([np.broadcast_to(column, (len(time_ns), column.shape[-1])) for column in columns])


def _nested(number: int, parts: list[_Part]) -> list[_Part]:
    size = sum(len(part) if isinstance(part, bytes) else part.shape[1] for part in parts)
    return [_tag(number, _BYTES) + _varint(size), *parts]


def _varints(numbers: Ints) -> NDArray[np.uint8]:
    width = len(_varint(int(numbers.max(initial=0))))
    encoded = (numbers[:, None] >> 7 * np.arange(width)).astype(np.uint8) | np.uint8(0x80)
    encoded[:, -1] &= 0x7F
    return encoded


def _field(number: int, value: int | bytes | str) -> bytes:
    if isinstance(value, int):
        return _tag(number, _VARINT) + _varint(value)
    data = value.encode(errors="backslashreplace") if isinstance(value, str) else value
    return _tag(number, _BYTES) + _varint(len(data)) + data


def _tag(number: int, wire_type: int) -> bytes:
    return _varint(number << 3 | wire_type)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
