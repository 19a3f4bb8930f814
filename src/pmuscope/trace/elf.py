"""What decoding and address filters need from an ELF file. Places in it are file offsets throughout."""

import contextlib
import ctypes
import functools
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
lazy from elftools.common.exceptions import ELFError
lazy from elftools.construct import ConstructError
lazy from elftools.elf.elffile import ELFFile

from pmuscope.errors import FormatError, PmuscopeError
from pmuscope.formats.perfdata.auxtrace import Table
from pmuscope.recording.slices import Ints

MAGIC = b"\x7fELF"
INSTALL_EXTRA = 'Run `pip install ".[trace]"`.'
_SYMBOL_LAYOUTS = {
    32: [("name", "u4"), ("value", "u4"), ("size", "u4"), ("info", "u1"), ("other", "u1"), ("section", "u2")],
    64: [("name", "u4"), ("info", "u1"), ("other", "u1"), ("section", "u2"), ("value", "u8"), ("size", "u8")],
}
_STT_NOTYPE, _STT_FUNC, _STT_GNU_IFUNC = 0, 2, 10
_PF_X, _PF_W = 1, 2
_MOST_HEADERS = 1 << 12
_LONGEST_MANGLED_NAME = 1 << 10


@dataclass(frozen=True)
class Segment:
    address: int
    file_offset: int
    size: int


@dataclass(frozen=True)
class Symbols:
    """The labels in a file's code, in order. A label with no size reaches to the next."""

    starts: Ints
    ends: Ints
    name_offsets: Ints
    strings: bytes

    def at(self, offsets: Ints) -> Ints:
        """The index of the symbol that holds each file offset, or -1."""
        nearest = self.starts.searchsorted(offsets, side="right") - 1
        return np.where(offsets < np.append(self.ends, 0)[nearest], nearest, -1)

    def name(self, index: int) -> str:
        start = int(self.name_offsets[index])
        return _demangled(self.strings[start : self.strings.find(b"\0", start)]).decode(errors="replace")

    def named(self, name: str) -> list[tuple[int, int]]:
        """The distinct starts and sizes of the symbols with this name."""
        rows = _rows_named(self.name_offsets, self.strings, name)
        return sorted({(int(self.starts[row]), int(self.ends[row] - self.starts[row])) for row in rows})


def open_regular(path: str) -> BinaryIO:
    """Open a file that another file named. Opening a device may act on it, and a pipe would block."""
    if "\0" in path or not stat.S_ISREG(os.stat(path).st_mode):
        raise FormatError(f"{path!r} is not a regular file")
    return open(path, "rb")


def build_id(path: str) -> bytes:
    """Empty if the file has none."""
    with _parsed(path) as elf:
        notes = (note for segment in elf.iter_segments("PT_NOTE") for note in _untyped(segment).iter_notes())
        return next((bytes.fromhex(note.n_desc) for note in notes if note.n_type == "NT_GNU_BUILD_ID"), b"")


def check_arm_code(path: str) -> None:
    """Other bytes in place of the code would decode without error, to wrong counts."""
    with _parsed(path) as elf:
        if elf["e_machine"] not in ("EM_AARCH64", "EM_ARM"):
            raise FormatError(f"{path} holds code for {elf.get_machine_arch()}, not for Arm")
        text = (one for one in elf.iter_segments("PT_LOAD") if one["p_flags"] & (_PF_X | _PF_W) == _PF_X)
        if any(segment["p_filesz"] < segment["p_memsz"] for segment in text):
            raise FormatError(f"{path} holds only debugging information, and no code")


def code_segments(path: str) -> list[Segment]:
    with _parsed(path) as elf:
        return _code_segments(elf)


def symbol_address(path: str, name: str) -> int:
    with _parsed(path) as elf:
        rows, strings = _symbol_table(elf)
    if not (found := _rows_named(rows["name"], strings, name)):
        raise FormatError(f"{path} has no symbol {name!r}. Name the kernel's own vmlinux, with its symbols.")
    return int(rows["value"][found[0]])


def read_symbols(path: str) -> Symbols:
    with _parsed(path) as elf:
        rows, strings = _symbol_table(elf)
        segments, has_thumb_bit = _code_segments(elf), elf["e_machine"] == "EM_ARM"
    initials = np.frombuffer(strings, np.uint8)[np.minimum(rows["name"], len(strings) - 1)]
    is_code = np.isin(rows["info"] & 0xF, (_STT_NOTYPE, _STT_FUNC, _STT_GNU_IFUNC)) & (rows["section"] != 0)
    rows = rows[is_code & (initials != 0) & (initials != ord("$"))]  # $x and $d only mark code and data
    addresses = rows["value"].astype(np.uint64) & ~np.uint64(has_thumb_bit)
    starts, limits = np.full((2, len(rows)), -1)
    for segment in segments:
        inside = addresses - np.uint64(segment.address) < segment.size
        starts[inside] = (addresses[inside] - np.uint64(segment.address)).astype(
            np.int64
        ) + segment.file_offset
        limits[inside] = segment.file_offset + segment.size
    sizes = rows["size"].astype(np.int64)
    # Of several at one place, the last is the one shown: one with a size, and global rather than local.
    order = np.lexsort((rows["info"] >> 4 == 1, sizes > 0, starts))[np.count_nonzero(starts < 0) :]
    starts, sizes = starts[order], sizes[order]
    following = np.append(starts, np.iinfo(np.int64).max)[starts.searchsorted(starts, side="right")]
    ends = np.where(sizes > 0, starts + sizes, np.minimum(following, limits[order]))
    # A bare label inside a function is not a function.
    sized_until = np.maximum.accumulate(np.where(sizes > 0, ends, 0))
    kept = (sizes > 0) | (starts >= sized_until)
    return Symbols(starts[kept], ends[kept], rows["name"][order][kept].astype(np.int64), strings)


@contextlib.contextmanager
def _parsed(path: str) -> Iterator[ELFFile]:
    try:
        parse = ELFFile
    except ImportError:
        raise PmuscopeError(f"Reading ELF files needs pyelftools. {INSTALL_EXTRA}") from None
    with open_regular(path) as file:
        try:
            elf = parse(file)
            if elf.num_segments() > _MOST_HEADERS:
                raise ELFError(f"it has more segments than the limit of {_MOST_HEADERS:,}")
            yield elf
        except (ELFError, ConstructError, ValueError, OverflowError, AssertionError, OSError) as error:
            raise FormatError(f"{path} is not a sound ELF file: {error}.") from None


def _symbol_table(elf: ELFFile) -> tuple[Table, bytes]:
    """The rows and their names. An object for each of a kernel's symbols would take seconds to make."""
    layout = np.dtype(_SYMBOL_LAYOUTS[elf.elfclass]).newbyteorder("<" if elf.little_endian else ">")
    table = next(elf.iter_sections("SHT_SYMTAB"), None) or next(elf.iter_sections("SHT_DYNSYM"), None)
    data, strings = (
        (_section_bytes(elf, one) for one in (table, _untyped(table).stringtable)) if table else (b"", b"")
    )
    return np.frombuffer(data, layout, len(data) // layout.itemsize), strings + b"\0"


def _rows_named(name_offsets: Ints, strings: bytes, name: str) -> list[int]:
    wanted = os.fsencode(name) + b"\0"
    return [row for row, at in enumerate(name_offsets.tolist()) if strings.startswith(wanted, at)]


def _code_segments(elf: ELFFile) -> list[Segment]:
    loaded = (segment for segment in elf.iter_segments("PT_LOAD") if segment["p_flags"] & _PF_X)
    found = (Segment(segment["p_vaddr"], segment["p_offset"], segment["p_filesz"]) for segment in loaded)
    return [segment for segment in found if segment.file_offset + segment.size <= elf.stream_len]


def _section_bytes(elf: ELFFile, section: Any) -> bytes:
    return os.pread(elf.stream.fileno(), min(section["sh_size"], elf.stream_len), section["sh_offset"])


@functools.cache
def _cpp_runtime() -> ctypes.CDLL:
    runtime = ctypes.CDLL("libstdc++.so.6")  # which NumPy needs too
    runtime.__cxa_demangle.restype = ctypes.c_void_p
    return runtime


def _demangled(name: bytes) -> bytes:
    if not name.startswith(b"_Z") or len(name) > _LONGEST_MANGLED_NAME:
        return name
    if not (address := _cpp_runtime().__cxa_demangle(name, None, None, None)):
        return name
    readable = ctypes.string_at(address)
    _cpp_runtime().free(ctypes.c_void_p(address))
    return readable


def _untyped(part: object) -> Any:
    """pyelftools chooses a subclass by the type that was asked for, which its annotations cannot say."""
    return part
