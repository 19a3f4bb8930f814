"""The records that say which tasks ran and what they had mapped."""

import mmap
from dataclasses import dataclass, field

from pmuscope.errors import FormatError
from pmuscope.formats.perfdata.constants import BUILD_ID_BYTES
from pmuscope.formats.perfdata.cursor import Cursor
from pmuscope.formats.perfdata.reader import PerfData
from pmuscope.formats.perfdata.records import Records
from pmuscope.formats.perfdata.sample_id import read_trailers
from pmuscope.linux import abi


@dataclass(frozen=True, slots=True)
class Mmap:
    pid: int  # -1 for the kernel and its modules
    tid: int
    start: int
    length: int
    file_offset: int
    path: str
    executable: bool = True
    kernel: bool = False
    build_id: bytes = b""
    time_ns: int = -1  # 0 or -1 for what was mapped before the recording began


@dataclass(frozen=True, slots=True)
class Comm:
    pid: int
    tid: int
    name: str
    exec: bool = False  # the task has a new address space from here on
    time_ns: int = -1


@dataclass(frozen=True, slots=True)
class Fork:
    pid: int
    parent_pid: int
    tid: int
    parent_tid: int
    time_ns: int


@dataclass
class SideBand:
    """Collects from the batches passed to `add`, in file order: `read_aux(file, also=side_band.add)`."""

    file: PerfData
    mmaps: list[Mmap] = field(default_factory=list)
    comms: list[Comm] = field(default_factory=list)
    forks: list[Fork] = field(default_factory=list)

    def add(self, records: Records) -> None:
        records = records.of_type(abi.RECORD_MMAP, abi.RECORD_MMAP2, abi.RECORD_COMM, abi.RECORD_FORK)
        times = read_trailers(records, self.file.header)["time_ns"].tolist()
        for (kind, misc, body), time_ns in zip(records.bodies(), times, strict=True):
            try:
                if kind == abi.RECORD_FORK:
                    self.forks.append(Fork(*body.unpack("iiiiq")))
                elif kind == abi.RECORD_COMM:
                    pid, tid = body.unpack("ii")
                    is_exec = bool(misc & abi.RECORD_MISC_COMM_EXEC)
                    self.comms.append(Comm(pid, tid, body.text(body.left), is_exec, time_ns))
                else:
                    self.mmaps.append(_read_mmap(kind, misc, body, time_ns))
            except FormatError:
                self.file.note_problem("Some records of tasks and mappings are damaged.")


def _read_mmap(kind: int, misc: int, body: Cursor, time_ns: int) -> Mmap:
    pid, tid, start, length, file_offset = body.unpack("iiQQQ")
    executable, build_id = not misc & abi.RECORD_MISC_MMAP_DATA, b""
    if kind == abi.RECORD_MMAP2:
        id_size, id_bytes, protection, _ = body.unpack(f"B3x{BUILD_ID_BYTES}sII")
        if misc & abi.RECORD_MISC_MMAP_BUILD_ID:
            build_id = id_bytes[:id_size]
        if protection:  # simpleperf does not mark data in misc, and old versions of perf leave this 0
            executable = bool(protection & mmap.PROT_EXEC)
    kernel = misc & abi.RECORD_MISC_CPUMODE_MASK == abi.RECORD_MISC_KERNEL
    return Mmap(
        pid, tid, start, length, file_offset, body.text(body.left), executable, kernel, build_id, time_ns
    )
