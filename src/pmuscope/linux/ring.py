"""An event's ring buffer, and finding the records in what it held."""

import errno
import mmap
import os
import threading
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from pmuscope.errors import AccessError
from pmuscope.linux import abi, access

_fence = threading.Lock()


def memory_fence() -> None:
    """Order earlier loads before later accesses. Python has no barrier, but a release then an acquire is one."""
    with _fence:
        pass
    with _fence:
        pass


class Ring:
    """The data ring of one event. It shrinks to what the locked-memory limit allows, down to `least_bytes`."""

    def __init__(self, fd: int, wanted_bytes: int, least_bytes: int = mmap.PAGESIZE) -> None:
        self._map = map_shrinking(
            lambda size: mmap.mmap(fd, mmap.PAGESIZE + size), wanted_bytes, least_bytes, _refusal
        )
        self.size = len(self._map) - mmap.PAGESIZE
        self.page = abi.PerfEventMmapPage.from_buffer(self._map)

    @classmethod
    def share_limit(
        cls, fds: list[int], wanted_bytes: list[int], least_bytes: int = mmap.PAGESIZE
    ) -> list[Ring]:
        """Several rings that shrink together, so that the first ones do not use up the limit."""
        access.reserve_descriptors(len(fds))  # Python's mmap keeps a duplicate of each
        shift = 0
        while True:
            sizes = [max(wanted >> shift, least_bytes) for wanted in wanted_bytes]
            rings: list[Ring] = []
            try:
                for fd, size in zip(fds, sizes, strict=True):
                    rings.append(cls(fd, size, size))
                return rings
            except AccessError:
                for ring in rings:
                    ring.close()
                if max(sizes) <= least_bytes:
                    raise
            shift += 1

    def drain(self) -> bytes:
        """Take every record written so far."""
        head, tail = self.page.data_head, self.page.data_tail
        if head == tail:
            return b""
        memory_fence()
        data = read_wrapped(self._map, mmap.PAGESIZE, self.size, tail, head)
        memory_fence()
        self.page.data_tail = head
        return data

    def close(self) -> None:
        del self.page  # it pins the mapping
        self._map.close()


def map_shrinking(
    map_bytes: Callable[[int], mmap.mmap], wanted_bytes: int, least_bytes: int, refusal: Callable[[int], str]
) -> mmap.mmap:
    """Map a power of two bytes, halving until memory allows it. `refusal` words the last errno."""
    least_bytes = max(least_bytes, mmap.PAGESIZE)
    size = 1 << (max(wanted_bytes, least_bytes) - 1).bit_length()
    while True:
        try:
            return map_bytes(size)
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.ENOMEM):
                raise
            size //= 2
            if size < least_bytes:
                raise AccessError(refusal(error.errno)) from None


def _refusal(code: int) -> str:
    return (
        f"The locked-memory limit leaves no room for a ring buffer ({os.strerror(code)}). "
        "Raise it with `ulimit -l`, or stop other profilers run by this user."
    )


def read_wrapped(memory: mmap.mmap, base: int, size: int, tail: int, head: int) -> bytes:
    """The bytes from `tail` to `head` of a circular buffer that lies at `base`."""
    start = tail % size
    end = start + head - tail
    if end <= size:
        return memory[base + start : base + end]
    return memory[base + start : base + size] + memory[base : base + end - size]


def record_starts(words: NDArray[np.int64]) -> NDArray[np.int64]:
    """The index of each record's header, in a whole number of kernel records seen as 64-bit words.

    A header is a small type and a size that is a multiple of 8, which few payload words resemble. So take
    all that look like one, and walk record by record only if they do not form an unbroken chain.
    """
    step = int(words[0]) >> 51 & 0x1FFF if len(words) else 0
    if step and not len(words) % step and (record_words(words[::step]) == step).all():
        return np.arange(0, len(words), step)
    likely: NDArray[np.int64] = np.flatnonzero(words >> 48)
    headers = words[likely]
    likely = likely[(headers & 0x0007_0000_FFFF_FF00 == 0) & (headers & 0xFF != 0)]
    ends = likely + record_words(words[likely])
    if len(likely) and likely[0] == 0 and ends[-1] == len(words) and (ends[:-1] == likely[1:]).all():
        return np.asarray(likely)
    starts, at = [], 0
    while at < len(words):
        starts.append(at)
        at += max(int(words[at]) >> 51 & 0x1FFF, 1)
    return np.array(starts, np.int64)


def record_words(headers: NDArray[np.int64]) -> NDArray[np.int64]:
    return headers >> 51 & 0x1FFF


def record_types(headers: NDArray[np.int64]) -> NDArray[np.int64]:
    return headers & 0xFFFF_FFFF
