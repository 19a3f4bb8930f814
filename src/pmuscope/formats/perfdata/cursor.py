"""Reading the variable-length parts of a header, without trusting any size in them."""

import ctypes
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pmuscope.errors import FormatError
from pmuscope.linux.abi import PerfEventAttr

SMALLEST_ATTR_BYTES = 64


class _BigEndianAttr(ctypes.BigEndianStructure):
    _fields_ = PerfEventAttr._fields_


class Cursor:
    """A position in some bytes of byte order `order` ("<" or ">"). Going past their end is a FormatError."""

    def __init__(self, data: bytes, order: str) -> None:
        self._data = data
        self._at = 0
        self.order = order

    @property
    def left(self) -> int:
        return len(self._data) - self._at

    def take(self, size: int) -> bytes:
        if not 0 <= size <= self.left:
            raise FormatError(f"a field of {size:,} bytes lies where only {self.left:,} are left")
        self._at += size
        return self._data[self._at - size : self._at]

    def unpack(self, layout: str) -> tuple[Any, ...]:
        layout = self.order + layout
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def u32(self) -> int:
        return int(self.unpack("I")[0])

    def u64(self) -> int:
        return int(self.unpack("Q")[0])

    def words(self, count: int) -> NDArray[np.uint64]:
        return np.frombuffer(self.take(8 * count), self.order + "u8").astype(np.uint64)

    def text(self, size: int) -> str:
        return until_nul(self.take(size))

    def string(self) -> str:
        return self.text(self.u32())

    def strings(self) -> list[str]:
        return [self.string() for _ in range(self.u32())]

    def attr(self, size: int | None = None) -> PerfEventAttr:
        """An attr that fills `size` bytes, or else as many as it says. Fields that it predates are 0."""
        start = self.take(8)
        if size is None:
            size = struct.unpack(self.order + "4xI", start)[0] or SMALLEST_ATTR_BYTES
        if size < SMALLEST_ATTR_BYTES:
            raise FormatError(f"an event's attr has {size} bytes, and the smallest has {SMALLEST_ATTR_BYTES}")
        data = (start + self.take(size - 8)).ljust(ctypes.sizeof(PerfEventAttr), b"\0")
        if self.order == "<":
            return PerfEventAttr.from_buffer_copy(data)
        swapped = _BigEndianAttr.from_buffer_copy(data)
        return PerfEventAttr(**{name: getattr(swapped, name) for name, *_ in PerfEventAttr._fields_})


def until_nul(data: bytes) -> str:
    return data.partition(b"\0")[0].decode(errors="replace")
