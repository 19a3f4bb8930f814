"""The layouts of OA reports, the records that carry them, and the differences between adjacent reports."""

import struct
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from pmuscope.errors import FormatError
from pmuscope.recording.slices import Ints

type Words = NDArray[np.uint32]

RECORD_HEADER = struct.Struct("<I2xH")  # type, and size with this header
SAMPLE, REPORT_LOST, BUFFER_LOST = 1, 2, 3
_HIGH_BYTES = 160  # the offset of the table of bits 32 to 39
HEADER_WORDS = 5  # they hold any format's reason, timestamp and context
TIME = 0  # the timestamp is every format's first counter
# This many are transposed at a time, so that they stay in the processor's nearest cache.
_STRIP_WORDS = 1 << 14


class Counter(NamedTuple):
    name: str  # as Intel's equations read it: "A7", "GPU_TIME0"
    offset: int  # of the low 32 bits
    bits: int = 32
    high_offset: int = 0

    @property
    def event_name(self) -> str:
        return f"oa/{self.name.removesuffix('0') if self.name.startswith('GPU') else self.name}/"


@dataclass(frozen=True)
class ReportFormat:
    name: str
    size: int
    context_offset: int | None
    counters: tuple[Counter, ...]
    i915_id: int | None = None
    xe_file_id: int | None = None
    xe_stream_id: int | None = None

    def keeping(self, event_names: Container[str]) -> ReportFormat:
        """The same format, read for these counters and the timestamp only."""
        time, *others = self.counters
        return replace(self, counters=(time, *(one for one in others if one.event_name in event_names)))

    def wrapping_pairs(self, reports: Words) -> Ints:
        """Every pair in which a counter may have wrapped, with repeats: a word falls, or a high byte changes."""
        # One long comparison is faster than one for each report, even with the record headers between them.
        stride = reports.strides[0] // 4
        words = as_strided(reports, ((len(reports) - 1) * stride + reports.shape[1],), (4,))
        found: Ints = np.flatnonzero(words[stride:] < words[:-stride]) // stride
        if any(counter.bits == 40 for counter in self.counters):
            # Four high bytes share a word, so its order says nothing about theirs.
            high = np.ascontiguousarray(reports[:, _HIGH_BYTES // 4 : _HIGH_BYTES // 4 + 8]).view(np.uint64)
            return np.append(found, np.flatnonzero(high[1:] != high[:-1]) // high.shape[1])
        return found

    def deltas(self, columns: Words) -> Ints:
        """[counter, pair] from [word, report]. Counters run freely, and each wraps at its own width."""
        deltas = np.empty((len(self.counters), columns.shape[1] - 1), np.int64)
        earlier, later = columns[:, :-1], columns[:, 1:]
        wide = {row: counter for row, counter in enumerate(self.counters) if counter.bits > 32}
        carries = np.zeros(deltas.shape[1], bool)
        for row, counter in enumerate(self.counters):
            before, after = earlier[counter.offset // 4], later[counter.offset // 4]
            deltas[row] = after - before
            if row in wide:
                carries |= after < before
        for word in {counter.high_offset // 4 for counter in wide.values()}:
            carries |= later[word] != earlier[word]
        # Few pairs involve the high bits, so only those get the slower arithmetic.
        if len(pairs := np.flatnonzero(carries)):
            _, offsets, bits, high_offsets = map(np.array, zip(*wide.values(), strict=True))
            before, after = (
                words[:, high_offsets // 4] >> high_offsets % 4 * 8 << 32 | words[:, offsets // 4]
                for words in (side[:, pairs].T.astype(np.int64) for side in (earlier, later))
            )
            masks = np.where(bits < 64, (1 << 40) - 1, -1)
            deltas[np.c_[list(wide)], pairs] = ((after - before) & masks).T
        return deltas


def transposed(first: Words, reports: Words) -> Words:
    """[word, report] for one report followed by many."""
    columns = np.empty((len(first), len(reports) + 1), np.uint32)
    columns[:, 0] = first
    strip = _STRIP_WORDS // len(first)
    for at in range(0, len(reports), strip):
        columns[:, at + 1 : at + 1 + strip] = reports[at : at + strip].T
    return columns


def _bank(name: str, offset: int, count: int, wide: Iterable[int] = ()) -> list[Counter]:
    """32-bit counters in a row. Those in `wide` have eight more bits, in a table further on."""
    wide = set(wide)
    return [
        Counter(f"{name}{i}", offset + 4 * i, 40 if i in wide else 32, _HIGH_BYTES + i) for i in range(count)
    ]


def _u64(name: str, offset: int) -> Counter:
    return Counter(name, offset, 64, offset + 4)


_HEADER_32 = (Counter("GPU_TIME0", 4), Counter("GPU_CLOCK0", 12))
_HEADER_64 = (_u64("GPU_TIME0", 8), _u64("GPU_CLOCK0", 24))
_B8_C8 = (*_bank("B", 192, 8), *_bank("C", 224, 8))
_A38 = (*_bank("A", 16, 37, wide=[*range(4, 24), *range(28, 32)]), Counter("A37", 184))
_MPEC8 = (*_bank("A", 32, 8), *_bank("B", 64, 8), *_bank("C", 96, 8))
_PEC64 = tuple(_u64(f"PEC{i}", 32 + 8 * i) for i in range(64))

A45 = ReportFormat("A45_B8_C8", 256, None, (_HEADER_32[TIME], *_bank("A", 12, 45), *_B8_C8), 5)
A32U40 = ReportFormat(
    "A32u40_A4u32_B8_C8", 256, 8, (*_HEADER_32, *_bank("A", 16, 36, wide=range(32)), *_B8_C8), 10, 4, 0x500
)
A24U40 = ReportFormat("A24u40_A14u32_B8_C8", 256, 8, (*_HEADER_32, *_A38, *_B8_C8), 12, 6, 0x500)
MPEC8 = ReportFormat("MPEC8u32_B8_C8", 128, 16, (*_HEADER_64, *_MPEC8), 14, 10, 0x204)
PEC64 = ReportFormat("PEC64u64", 576, 16, (*_HEADER_64, *_PEC64), None, 11, 0x010105)
FORMATS = (A45, A32U40, A24U40, MPEC8, PEC64)


class Record(NamedTuple):
    """Anything in a stream that is not a report."""

    type: int
    position: int  # how many reports came before it
    payload: bytes = b""


class Batch(NamedTuple):
    reports: Words  # [report, word]
    records: list[Record]


def split_records(data: memoryview, report_size: int) -> tuple[Batch, int]:
    """The whole records at the start of `data`, and their length. The reports may be a view of `data`."""
    stride = RECORD_HEADER.size + report_size
    runs: list[Words] = []
    records: list[Record] = []
    at = position = 0
    while at + RECORD_HEADER.size <= len(data):
        kind, size = RECORD_HEADER.unpack_from(data, at)
        if size != stride if kind == SAMPLE else size < RECORD_HEADER.size:
            raise FormatError(f"a record of type {kind} has the impossible size {size}")
        if at + size > len(data):
            break
        if kind == SAMPLE:
            runs.append(_run_of_reports(data[at:], stride))
            position += len(runs[-1])
            at += len(runs[-1]) * stride
        else:
            records.append(Record(kind, position, bytes(data[at + RECORD_HEADER.size : at + size])))
            at += size
    reports = (
        runs[0] if len(runs) == 1 else np.concatenate([np.empty((0, report_size // 4), np.uint32), *runs])
    )
    return Batch(reports, records), at


def _run_of_reports(data: memoryview, stride: int) -> Words:
    """The reports up to the first record with another header. The search widens, so a short run is cheap."""
    rows = np.frombuffer(data, np.uint32, len(data) // stride * stride // 4).reshape(-1, stride // 4)
    headers = rows.view(np.uint64)[:, 0]
    count = 1
    while count < len(rows):
        differs = headers[count : count * 64] != headers[0]
        if differs.any():
            return rows[: count + int(differs.argmax()), 2:]
        count *= 64
    return rows[:, 2:]
