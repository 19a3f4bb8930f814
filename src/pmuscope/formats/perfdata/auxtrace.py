"""Where a file's AUX data lies, and the records that describe it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pmuscope.formats.perfdata import constants as perf
from pmuscope.formats.perfdata.header import Header
from pmuscope.formats.perfdata.reader import PerfData
from pmuscope.formats.perfdata.records import Records
from pmuscope.formats.perfdata.sample_id import SAMPLE_ID_COLUMNS, read_trailers
from pmuscope.linux import abi

type Table = NDArray[np.void]
type _Fields = dict[str, tuple[int, str]]  # a column's offset in the record, and its type

_AUX: _Fields = {"offset": (8, "i8"), "size": (16, "i8"), "flags": (24, "i8")}
_ITRACE_START: _Fields = {"traced_pid": (8, "i4"), "traced_tid": (12, "i4")}
_HW_ID: _Fields = {"hw_id": (8, "u8")}
_AUXTRACE: _Fields = {
    "size": (8, "i8"),
    "offset": (16, "i8"),
    "reference": (24, "u8"),
    "idx": (32, "i4"),
    "tid": (36, "i4"),
    "cpu": (40, "i4"),
}


@dataclass(frozen=True)
class AuxtraceInfo:
    type: int  # see constants.AuxtraceType
    words: tuple[int, ...]


@dataclass(frozen=True)
class AuxData:
    """Structured arrays, in file order. All but `payloads` also have event, pid, tid, cpu and time_ns.

    Those come from the record's trailer, and are -1 where it lacks them. Only `file_offset` and `size` of
    `payloads` are checked; every other number is as the file gives it.
    """

    info: AuxtraceInfo | None
    # AUXTRACE: file_offset (of the first payload byte), size (padding included; less if the file is cut off),
    # offset (the ring's running byte count), reference, idx (the ring), tid, cpu (-1 in per-thread mode)
    payloads: Table
    aux: Table  # AUX: offset, size, flags
    itrace_starts: Table  # ITRACE_START: traced_pid, traced_tid
    hw_ids: Table  # AUX_OUTPUT_HW_ID: hw_id


def read_aux(file: PerfData, also: Callable[[Records], None] | None = None) -> AuxData:
    """Read the file once, stepping over payloads; `also` sees each batch. The file's index is not needed."""
    info = None
    nothing = Records.at(b"", file.order, 0, np.zeros(0, np.int64))
    parts = [_tables(nothing, file)]
    for records in file.batches():
        for _, _, body in records.of_type(perf.RECORD_AUXTRACE_INFO, least_bytes=16).bodies():
            info = info or AuxtraceInfo(body.unpack("I4x")[0], tuple(body.words(body.left // 8).tolist()))
        parts.append(_tables(records, file))
        if also:
            also(records)
    return AuxData(info, *(np.concatenate(tables) for tables in zip(*parts, strict=True)))


def _tables(records: Records, file: PerfData) -> tuple[Table, ...]:
    return (
        _payloads(records, file.size),
        _with_trailers(records.of_type(abi.RECORD_AUX, least_bytes=32), _AUX, file.header),
        _with_trailers(records.of_type(abi.RECORD_ITRACE_START, least_bytes=16), _ITRACE_START, file.header),
        _with_trailers(records.of_type(abi.RECORD_AUX_OUTPUT_HW_ID, least_bytes=16), _HW_ID, file.header),
    )


def _payloads(records: Records, file_size: int) -> Table:
    stored = records.file_offset is not None
    records = records.of_type(perf.RECORD_AUXTRACE) if stored else records.take(slice(0))
    table = _table(records, _AUXTRACE, [("file_offset", "i8")])
    table["file_offset"] = (records.file_offset or 0) + records.starts + records.sizes
    table["size"] = np.minimum(records.field(8, "u8"), (file_size - table["file_offset"]).astype(np.uint64))
    return table


def _with_trailers(records: Records, fields: _Fields, header: Header) -> Table:
    table = _table(records, fields, SAMPLE_ID_COLUMNS)
    table[[name for name, _ in SAMPLE_ID_COLUMNS]] = read_trailers(records, header)
    return table


def _table(records: Records, fields: _Fields, more: list[Any]) -> Table:
    table = np.zeros(len(records), [(name, kind) for name, (_, kind) in fields.items()] + more)
    for name, (offset, kind) in fields.items():
        table[name] = records.field(offset, kind)
    return table
