"""Writing an AUX capture as it happens, in a form that perf 6.1 opens."""

import fcntl
import io
import mmap
import os
import struct
from collections.abc import Sequence
from typing import Any, BinaryIO, Self

from pmuscope.errors import PmuscopeError
from pmuscope.formats.perfdata import constants as perf
from pmuscope.formats.perfdata.constants import Feature
from pmuscope.formats.perfdata.header import TEXT_FEATURES, Header
from pmuscope.formats.perfdata.sample_id import trailer_fields
from pmuscope.formats.perfdata.sideband import Comm, Mmap
from pmuscope.linux import abi

_NAME_ALIGNMENT = 64


def this_machine() -> Header:
    """A header that describes the running machine, and has no events yet."""
    system = os.uname()
    return Header(
        hostname=system.nodename, os_release=system.release, arch=system.machine, cpu_count=os.cpu_count()
    )


class PerfDataWriter:
    """Appends records to a new file, and takes it over. One that is never closed reads as cut off.

    The events of `header` are written at once, and the rest of it (texts, cpu_count, command_line, pmu_names,
    build_ids, the events' names) on `close`. With several events, each needs SAMPLE_IDENTIFIER and its ids.
    `perf script` wants SAMPLE_IP as well.
    """

    def __init__(self, output: BinaryIO, header: Header) -> None:
        if not output.seekable() or fcntl.fcntl(output, fcntl.F_GETFL) & os.O_APPEND:
            raise PmuscopeError("perf.data cannot be written to a pipe or a device. Name a regular file.")
        self.header = header
        raw: Any = output
        self._file = io.BufferedWriter(raw)
        self._index: list[int] = []
        self._attr_bytes = max(abi.ATTR_SIZE_VER7, *(event.attr.size for event in header.events))
        ids, entries = b"", b""
        for event in header.events:
            place = struct.pack("<QQ", perf.FILE_HEADER_BYTES + len(ids), 8 * len(event.ids))
            entries += self._packed_attr(event.attr) + place
            ids += _words(event.ids)
        self._attrs = (perf.FILE_HEADER_BYTES + len(ids), len(entries))
        self._data_start = sum(self._attrs)
        self._file.write(self._file_header(0, []) + ids + entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def write_records(self, data: bytes) -> None:
        """Whole records, as a ring gave them."""
        self._file.write(data)

    def write_record(self, kind: int, body: bytes, *, misc: int = 0, **trailer: int) -> None:
        """A record of the first event. Kernel types get a trailer, from `pid`, `tid`, `cpu` and `time_ns`."""
        body = _padded(body, 8) + (self._trailer(**trailer) if kind < perf.RECORD_ATTR else b"")
        self._file.write(_record(kind, misc, body))

    def write_auxtrace_info(self, kind: int, words: Sequence[int]) -> None:
        """This must come before the first payload."""
        self.write_record(perf.RECORD_AUXTRACE_INFO, struct.pack("<I4x", kind) + _words(words))

    def write_auxtrace(self, data: bytes, *, offset: int, idx: int, cpu: int = -1, tid: int = -1) -> None:
        """What ring number `idx` held from its running byte count `offset` on."""
        self._index.append(self._file.tell())
        padding = -len(data) % 8
        reference = len(self._index)  # `perf report -D` tells payloads apart by it
        fields = struct.pack("<QQQIii4x", len(data) + padding, offset, reference, idx, tid, cpu)
        self.write_record(perf.RECORD_AUXTRACE, fields)
        self._file.write(data)
        self._file.write(bytes(padding))

    def write_comm(self, comm: Comm) -> None:
        """The name of a task from before the recording, which the kernel does not report."""
        body = struct.pack("<ii", comm.pid, comm.tid) + os.fsencode(comm.name) + b"\0"
        misc = abi.RECORD_MISC_COMM_EXEC * comm.exec
        self.write_record(abi.RECORD_COMM, body, misc=misc, pid=comm.pid, tid=comm.tid, time_ns=comm.time_ns)

    def write_mmap(self, mapping: Mmap) -> None:
        """A mapping from before the recording, which the kernel does not report."""
        misc = abi.RECORD_MISC_KERNEL if mapping.kernel else abi.RECORD_MISC_USER
        misc |= abi.RECORD_MISC_MMAP_BUILD_ID * bool(mapping.build_id)
        misc |= abi.RECORD_MISC_MMAP_DATA * (not mapping.executable)
        protection = mmap.PROT_READ | mmap.PROT_EXEC * mapping.executable
        body = struct.pack(
            "<iiQQQ", mapping.pid, mapping.tid, mapping.start, mapping.length, mapping.file_offset
        )
        body += struct.pack(
            "<B3x20sII", len(mapping.build_id), mapping.build_id, protection, mmap.MAP_PRIVATE
        )
        body += os.fsencode(mapping.path) + b"\0"
        self.write_record(
            abi.RECORD_MMAP2, body, misc=misc, pid=mapping.pid, tid=mapping.tid, time_ns=mapping.time_ns
        )

    def finish_round(self) -> None:
        """Call after draining every ring once. perf sorts by time up to here, and it survives a kill."""
        self.write_record(perf.RECORD_FINISHED_ROUND, b"")
        self._file.flush()

    def close(self) -> None:
        if self._file.closed:
            return
        with self._file:
            self.finish_round()
            data_end = self._file.tell()
            features = dict(sorted(self._features().items()))
            at = data_end + 16 * len(features)
            for content in features.values():
                self._file.write(struct.pack("<QQ", at, len(content)))
                at += len(content)
            self._file.writelines(features.values())
            self._file.seek(0)
            self._file.write(self._file_header(data_end - self._data_start, list(features)))

    def _file_header(self, data_bytes: int, feature_bits: list[Feature]) -> bytes:
        sizes = (
            perf.FILE_HEADER_BYTES,
            self._attr_bytes + 16,
            *self._attrs,
            self._data_start,
            data_bytes,
            0,
            0,
        )
        return perf.MAGIC + _words(sizes) + sum(1 << bit for bit in feature_bits).to_bytes(32, "little")

    def _packed_attr(self, attr: abi.PerfEventAttr) -> bytes:
        packed = bytes(attr)
        return packed[:4] + struct.pack("<I", self._attr_bytes) + packed[8 : self._attr_bytes]

    def _trailer(self, pid: int = -1, tid: int = -1, cpu: int = -1, time_ns: int = 0) -> bytes:
        known = {
            abi.SAMPLE_TID: struct.pack("<ii", pid, tid),
            abi.SAMPLE_TIME: struct.pack("<q", max(time_ns, 0)),
            abi.SAMPLE_CPU: struct.pack("<i4x", cpu),
        }
        return b"".join(known.get(bit, bytes(8)) for bit in trailer_fields(self.header.events[0].attr))

    def _features(self) -> dict[Feature, bytes]:
        header = self.header
        texts = {bit: getattr(header, name) for bit, name in TEXT_FEATURES.items()}
        features = {bit: _string(text) for bit, text in texts.items() if text}
        if header.cpu_count:
            features[Feature.NRCPUS] = struct.pack("<II", header.cpu_count, header.cpu_count)
        if header.command_line:
            features[Feature.CMDLINE] = _counted([_string(word) for word in header.command_line])
        if header.pmu_names:
            pmus = [struct.pack("<I", kind) + _string(name) for kind, name in header.pmu_names.items()]
            features[Feature.PMU_MAPPINGS] = _counted(pmus)
        if header.build_ids:
            features[Feature.BUILD_ID] = b"".join(_build_id(*entry) for entry in header.build_ids.items())
        features[Feature.EVENT_DESC] = struct.pack("<II", len(header.events), self._attr_bytes) + b"".join(
            self._packed_attr(event.attr)
            + struct.pack("<I", len(event.ids))
            + _string(event.name)
            + _words(event.ids)
            for event in header.events
        )
        entries = (word for at in self._index for word in (at, perf.AUXTRACE_RECORD_BYTES))
        features[Feature.AUXTRACE] = _words([len(self._index), *entries])
        return features


def _record(kind: int, misc: int, body: bytes) -> bytes:
    size = perf.RECORD_HEADER_BYTES + len(body)
    if size >= 1 << 16:
        raise PmuscopeError(
            f"A {perf.RECORD_NAMES[kind]} record of {size:,} bytes is more than perf.data can hold."
        )
    return struct.pack("<IHH", kind, misc, size) + body


def _build_id(path: str, build_id: bytes) -> bytes:
    kernel = path.startswith("[kernel") or path.endswith(".ko")
    misc = perf.MISC_BUILD_ID_SIZE | (abi.RECORD_MISC_KERNEL if kernel else abi.RECORD_MISC_USER)
    fields = struct.pack("<i20sB3x", -1, build_id, min(len(build_id), perf.BUILD_ID_BYTES))
    return _record(0, misc, fields + _padded(os.fsencode(path) + b"\0", _NAME_ALIGNMENT))


def _words(values: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(values)}Q", *(value % (1 << 64) for value in values))


def _padded(data: bytes, alignment: int) -> bytes:
    return data + bytes(-len(data) % alignment)


def _string(text: str) -> bytes:
    data = _padded(os.fsencode(text) + b"\0", _NAME_ALIGNMENT)
    return struct.pack("<I", len(data)) + data


def _counted(items: list[bytes]) -> bytes:
    return struct.pack("<I", len(items)) + b"".join(items)
