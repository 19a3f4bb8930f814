"""Decoding SAMPLE records into columns."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pmuscope.formats.perfdata.constants import RECORD_HEADER_BYTES
from pmuscope.formats.perfdata.reader import PerfData
from pmuscope.formats.perfdata.records import Records, gather, spread
from pmuscope.formats.perfdata.sample_id import split_by
from pmuscope.linux import abi
from pmuscope.recording.slices import Ints

# The 8-byte fields that begin a sample, in order. READ and CALLCHAIN follow; what comes after them is not read.
_FIXED_FIELDS = (
    abi.SAMPLE_IDENTIFIER,
    abi.SAMPLE_IP,
    abi.SAMPLE_TID,
    abi.SAMPLE_TIME,
    abi.SAMPLE_ADDR,
    abi.SAMPLE_ID,
    abi.SAMPLE_STREAM_ID,
    abi.SAMPLE_CPU,
    abi.SAMPLE_PERIOD,
)
_COLUMNS = {
    "ip": (abi.SAMPLE_IP, 0, "u8"),
    "pid": (abi.SAMPLE_TID, 0, "i4"),
    "tid": (abi.SAMPLE_TID, 4, "i4"),
    "time_ns": (abi.SAMPLE_TIME, 0, "i8"),
    "cpu": (abi.SAMPLE_CPU, 0, "i4"),
    "period": (abi.SAMPLE_PERIOD, 0, "i8"),
}
_FIRST_MARKER = (1 << 64) - 4095  # from here up, an entry of a call chain says whose addresses follow
_MARKER_DEFERRED = (1 << 64) - 640  # followed by a cookie, which is no address either


@dataclass(slots=True)
class Reads:
    """The running counts that samples carry when their event has `:S`."""

    members: tuple[int, ...]  # indexes into the file's events
    counter: Ints  # tells apart the CPUs or threads on which the group was opened
    enabled_ns: Ints | None
    running_ns: Ints | None
    values: Ints  # [member, sample]


@dataclass(slots=True)
class Samples:
    """Samples that have the same fields. With `reads`, they are also of the same event."""

    records: Records
    event: Ints  # indexes into the file's events
    sample_type: int
    callchain_at: int
    reads: Reads | None = None

    def __len__(self) -> int:
        return len(self.records)

    def column(self, name: str) -> NDArray[Any] | None:
        """One of ip, pid, tid, time_ns, cpu and period; None if it was not recorded."""
        bit, shift, kind = _COLUMNS[name]
        if not self.sample_type & bit:
            return None
        return self.records.field(_offset_of(bit, self.sample_type) + shift, kind)

    def callchains(self) -> tuple[Ints, NDArray[np.uint64]] | None:
        """Where each sample's addresses begin, with one more entry for the end; and the addresses."""
        if not self.sample_type & abi.SAMPLE_CALLCHAIN:
            return None
        records = self.records
        room = ((records.sizes - self.callchain_at) // 8 - 1).astype(np.uint64)
        counts = np.minimum(records.field(self.callchain_at, "u8"), room).astype(np.int64)
        offsets = spread(records.starts + self.callchain_at + 8, counts, 8)
        entries = gather(records.data, records.order + "u8", offsets).astype(np.uint64, copy=False)
        dropped = entries >= _FIRST_MARKER
        dropped[1:] |= entries[:-1] == _MARKER_DEFERRED
        bounds = np.append(0, np.cumsum(counts))
        return bounds - np.flatnonzero(dropped).searchsorted(bounds), entries[~dropped]


class SampleDecoder:
    def __init__(self, file: PerfData) -> None:
        self._file = file
        self._events_known = 0

    def decode(self, records: Records) -> Iterator[Samples]:
        """The samples among `records`. Those that are too short, or of no known event, are a file problem."""
        records = records.of_type(abi.RECORD_SAMPLE)
        if not len(records):
            return
        self._learn_events()
        events = self._events_of(records)
        for model, rows in split_by(self._models[events]):
            if model < 0:
                self._file.note_problem("Some samples belong to no event that the file describes.")
                continue
            attr = self._file.header.events[model].attr
            yield from self._decode_alike(records.take(rows), events[rows], attr)

    def periods(self, samples: Samples) -> Ints:
        """How many events each sample stands for; -1 where the file does not say."""
        recorded = samples.column("period")
        return self._fixed_periods[samples.event] if recorded is None else recorded

    def _learn_events(self) -> None:
        """For each event, the first that has the same fields, so that hundreds are decoded together."""
        attrs = [event.attr for event in self._file.header.events]
        if len(attrs) == self._events_known:
            return
        self._events_known = len(attrs)
        firsts: dict[int, int] = {}
        models = [
            index if attr.sample_type & abi.SAMPLE_READ else firsts.setdefault(attr.sample_type, index)
            for index, attr in enumerate(attrs)
        ]
        self._models = np.array([*models, -1], np.int16)  # the last is that of event -1
        periods = [-1 if attr.freq or attr.sample_period >> 63 else attr.sample_period for attr in attrs]
        self._fixed_periods = np.array(periods, np.int64)

    def _events_of(self, records: Records) -> Ints:
        """perf makes sure that the id lies at the same place in all events, so the first shows where."""
        header = self._file.header
        at = _id_offset(header.events[0].attr.sample_type)
        if at is None or len(header.events) == 1:
            return np.zeros(len(records), np.int64)
        has_id = records.sizes >= at + 8
        return np.where(has_id, header.events_of(records.field(at * has_id, "u8")), -1)

    def _decode_alike(self, records: Records, events: Ints, attr: abi.PerfEventAttr) -> Iterator[Samples]:
        read_at = _offset_of(None, attr.sample_type)
        chain_bytes = 8 * bool(attr.sample_type & abi.SAMPLE_CALLCHAIN)
        if not attr.sample_type & abi.SAMPLE_READ:
            kept = self._whole(records, read_at + chain_bytes)
            if len(whole := records.take(kept)):
                yield Samples(whole, events[kept], attr.sample_type, read_at)
            return
        records = records.take(self._whole(records, read_at + 8))
        grouped = attr.read_format & abi.FORMAT_GROUP
        counts = records.field(read_at).clip(0, 1 << 13) if grouped else np.ones(len(records), np.int64)
        for count, rows in split_by(counts):
            places = _ReadPlaces(attr.read_format, read_at, count)
            alike = records.take(rows)
            alike = alike.take(self._whole(alike, places.end + chain_bytes))
            if len(alike) and count:
                reads = self._reads(alike, int(events[0]), attr, places)
                yield Samples(alike, events[: len(alike)], attr.sample_type, places.end, reads)

    def _whole(self, records: Records, size: int) -> NDArray[np.bool_] | slice:
        whole = records.sizes >= size
        if whole.all():
            return slice(None)
        self._file.note_problem("Some samples are too short for their fields.")
        return whole

    def _reads(self, records: Records, event: int, attr: abi.PerfEventAttr, places: _ReadPlaces) -> Reads:
        header = self._file.header
        if places.ids is not None:
            ids = gather(records.data, records.order + "u8", records.starts[0] + places.ids)
            members = header.events_of(ids.astype(np.uint64))
            counter_at: int | None = int(places.ids[0])
        else:  # a group's members follow its leader in the file
            members = event + np.arange(len(places.values))
            counter_at = _id_offset(attr.sample_type)
            if counter_at is None and attr.sample_type & abi.SAMPLE_CPU:
                counter_at = _offset_of(abi.SAMPLE_CPU, attr.sample_type)
        if len(header.events) == 1:
            members[0] = 0
        known = (members >= 0) & (members < len(header.events))
        values = gather(records.data, records.order + "i8", places.values[known, None] + records.starts)
        enabled, running = (
            None if at is None else records.field(at) for at in (places.enabled, places.running)
        )
        counter = np.zeros(len(records), np.int64) if counter_at is None else records.field(counter_at)
        return Reads(
            tuple(members[known].tolist()), counter, enabled, running, values.astype(np.int64, copy=False)
        )


class _ReadPlaces:
    """The offsets of the parts of a READ field that begins at `start` and has `count` members."""

    def __init__(self, read_format: int, start: int, count: int) -> None:
        bits = (abi.FORMAT_TOTAL_TIME_ENABLED, abi.FORMAT_TOTAL_TIME_RUNNING, abi.FORMAT_ID, abi.FORMAT_LOST)
        enabled, running, ids, lost = (8 * bool(read_format & bit) for bit in bits)
        self.enabled = start + 8 if enabled else None
        self.running = start + 8 + enabled if running else None
        after_times = start + 8 + enabled + running
        if read_format & abi.FORMAT_GROUP:
            self.values = after_times + (8 + ids + lost) * np.arange(count)
            self.ids = self.values + 8 if ids else None
            self.end = after_times + (8 + ids + lost) * count
        else:
            self.values = np.array([start])
            self.ids = np.array([after_times]) if ids else None
            self.end = after_times + ids + lost


def _offset_of(field: int | None, sample_type: int) -> int:
    """Where a fixed field lies, or with None, where they end."""
    before = _FIXED_FIELDS[: _FIXED_FIELDS.index(field)] if field else _FIXED_FIELDS
    return RECORD_HEADER_BYTES + 8 * sum(bool(sample_type & bit) for bit in before)


def _id_offset(sample_type: int) -> int | None:
    bit = next((bit for bit in (abi.SAMPLE_IDENTIFIER, abi.SAMPLE_ID) if sample_type & bit), None)
    return _offset_of(bit, sample_type) if bit else None
