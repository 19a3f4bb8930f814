"""Opening a perf.data file and streaming its records."""

from __future__ import annotations

import mmap
import os
import stat
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Self

import numpy as np

from pmuscope.errors import FormatError, PmuscopeError
from pmuscope.files import Path
from pmuscope.formats.perfdata import constants as perf
from pmuscope.formats.perfdata.constants import Feature
from pmuscope.formats.perfdata.cursor import Cursor
from pmuscope.formats.perfdata.header import HEADER_RECORDS, MOST_EVENTS, Header
from pmuscope.formats.perfdata.records import Records, walk

WINDOW_BYTES = 2 << 20
_LARGEST_FEATURE_BYTES = 64 << 20
_MOST_IDS = 1 << 21
_EVENT_TYPE_BYTES = 72
_HEADER_BEFORE_FEATURES_BYTES = 72
# zstd expands its input at most 32,768 times, so this bounds the memory that a crafted file can claim.
_ZSTD_STEP_BYTES = 1024
_PERF_SAYS = b"[ perf record:"  # ends a file made with `perf record -o - >FILE 2>&1`
_DECODED_FEATURES = frozenset(Feature) - {Feature.AUXTRACE}


class PerfData:
    """An open perf.data file. Each call of `batches` reads it once, in constant memory.

    `problems` holds a sentence for each way in which the file is cut off or damaged. It and `record_counts`
    are final after one full pass.
    """

    def __init__(self, path: Path) -> None:
        self.path = os.fspath(path)
        self.header = Header()
        self.problems: list[str] = []
        self.record_counts: Counter[int] = Counter()
        self._fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self.close = weakref.finalize(self, os.close, self._fd)
        self._mapping: mmap.mmap | None = None
        self._header_read_to = 0
        status = os.fstat(self._fd)
        self.size = status.st_size
        if not stat.S_ISREG(status.st_mode):
            raise FormatError(
                f"{self.path} is not a regular file. Save the recording to a file, and name that."
            )
        start = self.read(0, perf.FILE_HEADER_BYTES)
        if start[:8] not in perf.MAGICS:
            raise FormatError(f"{self.path} is not a perf.data file: it does not begin with PERFILE2.")
        self.order = ">" if start.startswith(perf.MAGIC[::-1]) else "<"
        try:
            self._read_header(Cursor(start[8:], self.order))
        except FormatError as error:
            raise FormatError(f"The header of {self.path} is cut off or damaged: {error}.") from None
        # Pipe mode has its header in records, and file mode has some of it there. Both put those first.
        for records in self.batches():
            if (records.types < perf.RECORD_ATTR).any():
                break
        if not self.header.events:
            raise FormatError(
                f"{self.path} describes no events: it is cut off, or the recording never began."
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def read(self, file_offset: int, size: int) -> bytes:
        """A copy of some of the file, shorter if the file ends first."""
        size = min(size, self.size - file_offset)
        return os.pread(self._fd, size, file_offset) if size > 0 else b""

    def view(self, file_offset: int, size: int) -> memoryview:
        """Some of the file, without a copy. It stays valid after `close`."""
        if self._mapping is None:
            self._mapping = mmap.mmap(self._fd, self.size, access=mmap.ACCESS_READ)
        return memoryview(self._mapping)[file_offset : file_offset + size]

    def note_problem(self, text: str) -> None:
        if text not in self.problems:
            self.problems.append(text)

    def batches(self) -> Iterator[Records]:
        """Every record, whatever its type. Compressed ones follow the batch that held them."""
        counts: Counter[int] = Counter()
        for records in self._all_batches():
            types, tally = np.unique(records.types, return_counts=True)
            counts.update(dict(zip(types.tolist(), tally.tolist(), strict=True)))
            yield records
        self.record_counts = counts

    def _all_batches(self) -> Iterator[Records]:
        inflater: _Inflater | None = None
        for records in self._stored_batches():
            yield records
            compressed = records.of_type(perf.RECORD_COMPRESSED, perf.RECORD_COMPRESSED2)
            if len(compressed):
                inflater = inflater or _Inflater(self)
                yield from inflater.inflate(compressed)
        if inflater and inflater.unfinished:
            self.note_problem("The compressed data ends in the middle of a record.")

    def _stored_batches(self) -> Iterator[Records]:
        at = self._data_start
        while at < self._data_end:
            data = self.read(at, min(WINDOW_BYTES, self._data_end - at))
            found = walk(data, self.order, pipe=self.pipe)
            records = Records.at(data, self.order, at, found.starts)
            if at >= self._header_read_to:
                self._read_header_records(records)
                self._header_read_to = at + found.end
            if len(records):
                yield records
            at += found.end
            if found.damaged:
                self.note_problem(f"The record at byte {at:,} is damaged, so the rest cannot be read.")
                return
            if not found.end:
                break
        if at != self._data_end and not (self.pipe and self.read(at, len(_PERF_SAYS)) == _PERF_SAYS):
            self.note_problem("The file is cut off in the middle of a record.")

    def _read_header(self, fields: Cursor) -> None:
        header_size = fields.u64()
        self.pipe = header_size == perf.PIPE_HEADER_BYTES
        self._data_start, self._data_end = perf.PIPE_HEADER_BYTES, self.size
        if self.pipe:
            return
        if header_size < _HEADER_BEFORE_FEATURES_BYTES:
            raise FormatError(f"it gives its own size as {header_size} bytes")
        entry_size, attrs_at, attrs_size, self._data_start, data_size, names_at, names_size = fields.unpack(
            "7Q"
        )
        self._read_attrs(attrs_at, attrs_size, entry_size)
        names = Cursor(
            self.read(names_at, min(names_size, _EVENT_TYPE_BYTES * len(self.header.events))), self.order
        )
        while names.left >= _EVENT_TYPE_BYTES:
            self.header.read_event_type(Cursor(names.take(_EVENT_TYPE_BYTES), self.order))
        self._data_start = min(self._data_start, self.size)
        if not data_size:
            self.note_problem("The recorder did not finish this file; it may have been killed.")
        elif self._data_start + data_size > self.size:
            self.note_problem(
                f"The file is cut off: it has {self.size:,} of {self._data_start + data_size:,} bytes."
            )
        else:
            self._data_end = self._data_start + data_size
            if header_size >= perf.FILE_HEADER_BYTES:
                self._read_features(_feature_bits(fields.take(32), self.order))

    def _read_attrs(self, attrs_at: int, attrs_size: int, entry_size: int) -> None:
        if not 16 < entry_size <= mmap.PAGESIZE or attrs_size // entry_size > MOST_EVENTS:
            raise FormatError(f"its table of events has {attrs_size:,} bytes, in entries of {entry_size:,}")
        table = Cursor(self.read(attrs_at, attrs_size), self.order)
        ids_left = min(_MOST_IDS, self.size // 8)
        for _ in range(attrs_size // entry_size):
            attr = table.attr(entry_size - 16)
            ids_at, ids_size = table.unpack("QQ")
            if (ids_left := ids_left - ids_size // 8) < 0:
                raise FormatError(
                    f"its events have more ids than fit in it, or than the limit of {_MOST_IDS:,}"
                )
            self.header.add_event(
                attr, Cursor(self.read(ids_at, ids_size), self.order).words(ids_size // 8).tolist()
            )

    def _read_features(self, bits: list[int]) -> None:
        table = Cursor(self.read(self._data_end, 16 * len(bits)), self.order)
        self.header.feature_bits.update(bits)
        for bit in bits:
            offset, size = table.unpack("QQ") if table.left >= 16 else (self.size, 1)
            if offset + size > self.size:
                self.note_problem(
                    "The file is cut off after its records, so names and topology may be missing."
                )
            elif bit in _DECODED_FEATURES:
                body = Cursor(self.read(offset, min(size, _LARGEST_FEATURE_BYTES)), self.order)
                try:
                    self.header.read_feature(bit, body)
                except FormatError as error:
                    self.note_problem(f"The header's {Feature(bit).name} section is damaged: {error}.")

    def _read_header_records(self, records: Records) -> None:
        for kind, misc, body in records.of_type(*HEADER_RECORDS).bodies():
            try:
                self.header.read_record(kind, misc, body)
            except FormatError:
                self.note_problem(f"A record of type {perf.RECORD_NAMES.get(kind, kind)} is damaged.")


def _feature_bits(bitmap: bytes, order: str) -> list[int]:
    """The bitmap is an array of the writer's `long`. Big-endian, only the bit of HOSTNAME shows how wide."""
    for word_bytes in (8, 4):
        words = np.frombuffer(bitmap, f"{order}u{word_bytes}").astype(f"<u{word_bytes}")
        bits = np.unpackbits(words.view(np.uint8), bitorder="little")
        if bits[Feature.HOSTNAME]:
            break
    return list(np.flatnonzero(bits).tolist())


class _Inflater:
    """Compressed records are pieces of one zstd stream, and a record inside it may span two of them."""

    def __init__(self, file: PerfData) -> None:
        try:
            import zstandard
        except ImportError:
            raise PmuscopeError(
                f'{file.path} is compressed. Run `pip install ".[zstd]"` to read it.'
            ) from None
        self._file = file
        self._zstd_error = zstandard.ZstdError
        self._stream = zstandard.ZstdDecompressor().decompressobj(read_across_frames=True)
        self._held = bytearray()
        self._skip = 0  # of a record that began in an earlier batch and is too long to hold
        self._damaged = False

    @property
    def unfinished(self) -> bool:
        return not self._damaged and bool(self._held or self._skip)

    def inflate(self, compressed: Records) -> Iterator[Records]:
        try:
            for kind, _, body in compressed.bodies():
                data = body.take(body.u64() if kind == perf.RECORD_COMPRESSED2 else body.left)
                for at in range(0, len(data), _ZSTD_STEP_BYTES):
                    if self._damaged:
                        return
                    self._held += self._stream.decompress(data[at : at + _ZSTD_STEP_BYTES])
                    yield from self._release(WINDOW_BYTES)
        except (FormatError, self._zstd_error):
            yield from self._release(1)
            self._give_up()
        yield from self._release(1)

    def _release(self, least_bytes: int) -> Iterator[Records]:
        while not self._damaged and len(self._held) >= least_bytes:
            if not self._skip:
                data = bytes(self._held[:WINDOW_BYTES])
                found = walk(data, self._file.order, pipe=False)
                if len(found.starts):
                    yield Records.at(data, self._file.order, None, found.starts)
                if found.damaged:
                    self._give_up()
                if not found.end:
                    return
                self._skip = found.end
            skipped = min(self._skip, len(self._held))
            del self._held[:skipped]
            self._skip -= skipped

    def _give_up(self) -> None:
        self._damaged = True
        self._file.note_problem("The compressed data is damaged, so the rest of it cannot be read.")
