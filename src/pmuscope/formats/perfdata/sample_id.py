"""Which event a record belongs to, and the task, time and CPU in the trailer of a side-band record."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from pmuscope.formats.perfdata.constants import RECORD_HEADER_BYTES
from pmuscope.formats.perfdata.header import Header
from pmuscope.formats.perfdata.records import Records
from pmuscope.linux import abi

TRAILER_FIELDS = (
    abi.SAMPLE_TID,
    abi.SAMPLE_TIME,
    abi.SAMPLE_ID,
    abi.SAMPLE_STREAM_ID,
    abi.SAMPLE_CPU,
    abi.SAMPLE_IDENTIFIER,
)
# -1 stands for a field that the file does not have.
SAMPLE_ID_COLUMNS = [("event", "i4"), ("pid", "i4"), ("tid", "i4"), ("cpu", "i4"), ("time_ns", "i8")]


def trailer_fields(attr: abi.PerfEventAttr) -> tuple[int, ...]:
    """The sample_type bits of the 8-byte fields that end this event's side-band records, in order."""
    return tuple(bit for bit in TRAILER_FIELDS if attr.sample_id_all and attr.sample_type & bit)


def read_trailers(records: Records, header: Header) -> NDArray[np.void]:
    """A row of SAMPLE_ID_COLUMNS for each side-band record."""
    rows = np.full(len(records), -1, SAMPLE_ID_COLUMNS)
    if not len(records):
        return rows
    rows["event"] = _events_of(records, header)
    for event, chosen in split_by(rows["event"].clip(min=0)):
        fields = trailer_fields(header.events[event].attr)
        chosen = chosen[records.sizes[chosen] >= RECORD_HEADER_BYTES + 8 * len(fields)]
        some = records.take(chosen)
        offsets = {bit: some.sizes - 8 * (len(fields) - index) for index, bit in enumerate(fields)}
        if abi.SAMPLE_TID in offsets:
            rows["pid"][chosen] = some.field(offsets[abi.SAMPLE_TID], "i4")
            rows["tid"][chosen] = some.field(offsets[abi.SAMPLE_TID] + 4, "i4")
        if abi.SAMPLE_TIME in offsets:
            rows["time_ns"][chosen] = some.field(offsets[abi.SAMPLE_TIME])
        if abi.SAMPLE_CPU in offsets:
            rows["cpu"][chosen] = some.field(offsets[abi.SAMPLE_CPU], "i4")
    return rows


def _events_of(records: Records, header: Header) -> NDArray[np.int64]:
    """perf makes sure that the id lies equally far from the end in all events, so the first shows where."""
    from_end = trailer_fields(header.events[0].attr)[::-1]
    bit = next((bit for bit in (abi.SAMPLE_IDENTIFIER, abi.SAMPLE_ID) if bit in from_end), None)
    if bit is None or len(header.events) == 1:
        return np.zeros(len(records), np.int64)
    return header.events_of(records.field((records.sizes - 8 * (from_end.index(bit) + 1)).clip(min=0), "u8"))


def split_by(keys: NDArray[np.integer]) -> Iterator[tuple[int, NDArray[np.int64]]]:
    """Each key that occurs, with the indexes at which it does."""
    order = np.argsort(keys, kind="stable")
    if len(order):
        for rows in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
            yield int(keys[rows[0]]), rows
