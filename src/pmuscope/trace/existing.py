"""The tasks and code that were there before a recording began, of which the kernel sends no records."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator

from pmuscope.errors import FormatError
from pmuscope.formats.perfdata.sideband import Comm, Mmap
from pmuscope.linux import tasks
from pmuscope.trace import elf

KERNEL = "[kernel.kallsyms]"
_KERNEL_START = "_stext"  # some arm64 kernels do not list _text
_EXECUTABLE_MAPPING = re.compile(rb"^(\w+)-(\w+) ..x. (\w+) (\S+ \d+) *(.*)$", re.MULTILINE)
_BUILD_ID_NOTE = re.compile(rb"\x04\0\0\0([\x01-\x14])\0\0\0\x03\0\0\0GNU\0(.{20})", re.DOTALL)


def every_process() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def describe_processes(pids: Iterable[int]) -> Iterator[Comm | Mmap]:
    """Those that end meanwhile, or that this user may not inspect, are left out."""
    build_ids: dict[bytes, bytes] = {}
    for pid in pids:
        yield from (Comm(pid, tid, tasks.name_of(tid) or "") for tid in tasks.threads_of(pid))
        try:
            with open(f"/proc/{pid}/maps", "rb") as file:
                mappings = _EXECUTABLE_MAPPING.findall(file.read())
        except OSError:
            continue
        for *numbers, inode, name in mappings:
            start, end, offset = (int(number, 16) for number in numbers)
            path = os.fsdecode(name) or "//anon"
            if inode not in build_ids:
                build_ids[inode] = _build_id(f"/proc/{pid}/root{path}")
            yield Mmap(pid, pid, start, end - start, offset, path, build_id=build_ids[inode])


def describe_kernel() -> Iterator[Mmap]:
    """Nothing if this user may not see its addresses. As in perf, the offset is the address of the symbol."""
    if span := kernel_symbol(_KERNEL_START):
        start, name, build_id = span[0], KERNEL + _KERNEL_START, _build_id("/sys/kernel/notes")
        yield Mmap(-1, 0, start, (1 << 64) - 1 - start, start, name, kernel=True, build_id=build_id)


def kernel_symbol(name: str) -> tuple[int, int] | None:
    """Its address, and the distance to the next."""
    with contextlib.suppress(OSError), open("/proc/kallsyms") as file:
        symbols = ((int(address, 16), label) for address, _, label, *_ in map(str.split, file))
        if start := next((address for address, label in symbols if label == name), 0):
            return start, next((address for address, _ in symbols if address > start), start) - start
    return None


def _build_id(path: str) -> bytes:
    """From the first page, where the kernel too looks for it. Recording thus needs no ELF library."""
    with contextlib.suppress(OSError, FormatError), elf.open_regular(path) as file:
        if note := _BUILD_ID_NOTE.search(file.read(4096) + bytes(20)):
            return note[2][: note[1][0]]
    return b""
