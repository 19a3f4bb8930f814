"""Opening a perf.data file and streaming its records."""

import itertools
import os
import stat
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Self

import numpy as np

from pmuscope.errors import FormatError
from pmuscope.files import Path
from pmuscope.formats.perfdata import constants as perf
from pmuscope.formats.perfdata.compressed import Inflater
from pmuscope.formats.perfdata.constants import Feature
from pmuscope.formats.perfdata.cursor import Cursor
from pmuscope.formats.perfdata.header import HEADER_RECORDS, MOST_EVENTS, Header
from pmuscope.formats.perfdata.records import Records, walk
from pmuscope.recording.naming import main_file

WINDOW_BYTES = 2 << 20
_LARGEST_FEATURE_BYTES = 64 << 20
_LARGEST_ATTR_ENTRY_BYTES = 4096
_MOST_IDS = 1 << 21
_EVENT_TYPE_BYTES = 72
_HEADER_BEFORE_FEATURES_BYTES = 72
_PERF_SAYS = b"[ perf record:"  # ends a file made with `perf record -o - >FILE 2>&1`
_DECODED_FEATURES = frozenset(Feature) - {Feature.AUXTRACE}


class PerfData:
    """An open perf.data file. Each call of `batches` reads it once, in constant memory.

    `problems` holds a sentence for each way in which the file is cut off or damaged. It and `record_counts`
    are final after one full pass.
    """

    def __init__(self, path: Path) -> None:
        self.path = main_file(os.fspath(path))
        self.header = Header()
        self.problems: list[str] = []
        self.record_counts: Counter[int] = Counter()
        self._fd = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        self.close = weakref.finalize(self, os.close, self._fd)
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
        yield from self._inflated(self._stored_batches(self._fd, self._data_start, self._data_end), self.size)
        # `perf record --threads` makes a directory, in which data.0, data.1… beside this file hold the samples.
        for number in itertools.count() if Feature.DIR_FORMAT in self.header.feature_bits else ():
            if not os.path.isfile(f"{self.path}.{number}"):
                if not number:
                    self.note_problem(f"Its samples are in {self.path}.0 and so on, which are missing.")
                return
            with open(f"{self.path}.{number}", "rb") as part:
                size = os.fstat(part.fileno()).st_size
                yield from self._inflated(self._stored_batches(part.fileno(), 0, size), size)

    def _inflated(self, stored: Iterator[Records], stored_bytes: int) -> Iterator[Records]:
        inflater: Inflater | None = None
        for records in stored:
            yield records
            compressed = records.of_type(perf.RECORD_COMPRESSED, perf.RECORD_COMPRESSED2)
            if len(compressed):
                inflater = inflater or Inflater(self.order, stored_bytes, WINDOW_BYTES)
                yield from inflater.inflate(compressed)
        if inflater and inflater.problem:
            self.note_problem(inflater.problem)

    def _stored_batches(self, fd: int, at: int, end: int) -> Iterator[Records]:
        while at < end:
            data = os.pread(fd, min(WINDOW_BYTES, end - at), at)
            found = walk(data, self.order, pipe=self.pipe)
            records = Records.at(data, self.order, at if fd == self._fd else None, found.starts)
            if fd == self._fd and at >= self._header_read_to:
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
        if at != end and not (self.pipe and self.read(at, len(_PERF_SAYS)) == _PERF_SAYS):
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
        # Even an unfinished file has the bits, which say whether its samples lie in other files.
        bits = _feature_bits(fields.take(32), self.order) if header_size >= perf.FILE_HEADER_BYTES else []
        self.header.feature_bits.update(bits)
        if not data_size:
            self.note_problem("The recorder did not finish this file; it may have been killed.")
        elif self._data_start + data_size > self.size:
            self.note_problem(
                f"The file is cut off: it has {self.size:,} of {self._data_start + data_size:,} bytes."
            )
        else:
            self._data_end = self._data_start + data_size
            self._read_features(bits)

    def _read_attrs(self, attrs_at: int, attrs_size: int, entry_size: int) -> None:
        if not 16 < entry_size <= _LARGEST_ATTR_ENTRY_BYTES or attrs_size // entry_size > MOST_EVENTS:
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
