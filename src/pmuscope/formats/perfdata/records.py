"""Finding the records in a stretch of bytes, and reading a field of many records at once."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pmuscope.formats.perfdata import constants as perf
from pmuscope.formats.perfdata.cursor import Cursor
from pmuscope.recording.slices import Ints

_HEADER = perf.RECORD_HEADER_BYTES
# Types that are exactly as long as their header says, and so can be found in bulk.
_IS_PLAIN = np.zeros(256, bool)
_IS_PLAIN[1:] = True
_IS_PLAIN[[perf.RECORD_TRACING_DATA, perf.RECORD_AUXTRACE, perf.RECORD_COMPRESSED]] = False


@dataclass(slots=True)
class Records:
    """Some records that lie whole in `data`, in file order."""

    data: bytes
    order: str  # "<" or ">"
    file_offset: int | None  # of `data`; None for records that were compressed, or lie in another file
    starts: Ints
    types: Ints
    sizes: Ints

    @classmethod
    def at(cls, data: bytes, order: str, file_offset: int | None, starts: Ints) -> Records:
        types = gather(data, order + "u4", starts).astype(np.int64)
        sizes = gather(data, order + "u2", starts + 6).astype(np.int64)
        return cls(data, order, file_offset, starts, types, sizes)

    def __len__(self) -> int:
        return len(self.starts)

    def take(self, rows: NDArray[Any] | slice) -> Records:
        return Records(
            self.data, self.order, self.file_offset, self.starts[rows], self.types[rows], self.sizes[rows]
        )

    def of_type(self, *types: int, least_bytes: int = _HEADER) -> Records:
        """The records of these types, less any that are too short to hold their fields."""
        wanted = np.logical_or.reduce([self.types == kind for kind in types]) & (self.sizes >= least_bytes)
        return self if wanted.all() else self.take(wanted)

    def field(self, offset: int | Ints, kind: str = "i8") -> NDArray[Any]:
        """A number from each record, `offset` bytes from its header's start, which must be inside it."""
        return gather(self.data, self.order + kind, self.starts + offset).astype(kind, copy=False)

    def bodies(self) -> Iterator[tuple[int, int, Cursor]]:
        """The type, misc field and body of each record, for those that are too irregular for `field`."""
        columns = (self.starts, self.sizes, self.types, self.field(4, "u2"))
        for start, size, kind, misc in zip(*(column.tolist() for column in columns), strict=True):
            yield kind, misc, Cursor(self.data[start + _HEADER : start + size], self.order)


def gather(data: bytes, dtype: str, offsets: Ints) -> NDArray[Any]:
    """The numbers at these byte offsets, aligned or not."""
    size = np.dtype(dtype).itemsize
    if not np.bitwise_or.reduce(offsets, axis=None) % size:  # the usual case, and several times faster
        return np.frombuffer(data, dtype, len(data) // size).take(offsets >> size.bit_length() - 1)
    return np.ndarray((max(len(data) - size + 1, 0),), dtype, data, strides=(1,))[offsets]


@dataclass(slots=True)
class Walk:
    starts: Ints
    end: int  # where the next record begins: past the data if a payload follows the last record found
    damaged: bool  # what lies at `end` cannot be a record


def walk(data: bytes, order: str, *, pipe: bool) -> Walk:
    """Follow the chain of records from the start of `data`, for as long as they are whole."""
    header = struct.Struct(order + "IHH")
    runs_by_alignment: dict[int, _Runs] = {}
    found: list[Ints] = []
    single: list[int] = []
    at, damaged = 0, False
    while at + _HEADER <= len(data):
        kind, misc, size = header.unpack_from(data, at)
        if kind in perf.SIMPLEPERF_RECORDS:
            size |= misc << 16
        damaged = size < (perf.AUXTRACE_RECORD_BYTES if kind == perf.RECORD_AUXTRACE else _HEADER)
        if damaged or (at + size > len(data) and kind not in perf.SIMPLEPERF_RECORDS):
            break
        if kind < len(_IS_PLAIN) and _IS_PLAIN[kind] and size % 8 == 0:
            if at % 8 not in runs_by_alignment:
                runs_by_alignment[at % 8] = _Runs(data, order, at)
            starts, at = runs_by_alignment[at % 8].follow(at)
            found.append(starts)
            continue
        single.append(at)
        # These two are followed by a payload that their size leaves out. simpleperf's TRACING_DATA is not.
        if kind == perf.RECORD_AUXTRACE:
            size += struct.unpack_from(order + "Q", data, at + _HEADER)[0]
        elif kind == perf.RECORD_TRACING_DATA and size >= _HEADER + 4 and (pipe or size <= 2 * _HEADER):
            size += struct.unpack_from(order + "I", data, at + _HEADER)[0]
        at += size
    starts = np.concatenate([*found, np.array(single, np.int64)])
    return Walk(np.sort(starts, kind="stable") if single else starts, at, damaged)


class _Runs:
    """Every word from `first` on that looks like the header of a plain record, linked into runs.

    A payload word may look like one too, but then the chain steps over it, which only ends a run early.
    """

    def __init__(self, data: bytes, order: str, first: int) -> None:
        words = np.frombuffer(data, "<u8", (len(data) - first) // 8, first)
        # Whatever the byte order: a type below 256 and a size that is a multiple of 8, but not 0.
        zero_bits = np.frombuffer(struct.pack(order + "IHH", 0xFFFF_FF00, 0, 7), "<u8")[0]
        likely = first + 8 * np.flatnonzero((words & zero_bits == 0) & (words >= 1 << 48))
        candidates = Records.at(data, order, None, likely)
        ends = likely + candidates.sizes
        plain = _IS_PLAIN[candidates.types] & (ends <= len(data))
        self._starts, self._ends = likely[plain], ends[plain]
        lasts = np.flatnonzero(np.append(self._ends[:-1] != self._starts[1:], True))
        # For each run, the candidate at which the chain goes on, and the run which that one belongs to.
        onward = np.searchsorted(self._starts, self._ends[lasts]).clip(max=len(self._starts) - 1)
        linked = self._starts[onward] == self._ends[lasts]
        self._lasts, self._onward = lasts, onward
        self._next_run = np.where(linked, np.searchsorted(lasts, onward), -1).tolist()

    def follow(self, at: int) -> tuple[Ints, int]:
        """The plain records that follow each other from the one at `at`, and where they end."""
        first = int(self._starts.searchsorted(at))
        runs = [int(self._lasts.searchsorted(first))]
        while (run := self._next_run[runs[-1]]) >= 0:
            runs.append(run)
        lasts = self._lasts[runs]
        end = int(self._ends[lasts[-1]])
        if len(runs) == 1:
            return self._starts[first : lasts[0] + 1], end
        firsts = np.append(first, self._onward[runs[:-1]])
        return self._starts[spread(firsts, lasts - firsts + 1)], end


def spread(firsts: Ints, counts: Ints, step: int = 1) -> Ints:
    """For each first and count, that many numbers from the first on, `step` apart; all in one array."""
    ends = np.cumsum(counts)
    numbers: Ints = np.repeat(firsts - step * (ends - counts), counts)
    numbers += np.arange(0, step * len(numbers), step)
    return numbers
