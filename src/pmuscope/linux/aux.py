"""An event's AUX area: the second ring, into which hardware writes its own format."""

import errno
import mmap
import os

from pmuscope.linux.ring import Ring, map_shrinking, memory_fence, read_wrapped


class AuxRing:
    """The AUX area of the event that owns `ring`. Map it before enabling the event; close it first.

    The size is rounded up to a power of two, and shrinks to what memory allows, down to `least_bytes`.
    A driver that refuses the event's settings does so here, with an OSError.
    """

    def __init__(self, fd: int, ring: Ring, wanted_bytes: int, least_bytes: int = mmap.PAGESIZE) -> None:
        self._ring = ring
        ring.page.aux_offset = mmap.PAGESIZE + ring.size

        def map_bytes(size: int) -> mmap.mmap:
            self.size = ring.page.aux_size = size
            # Writable, or the kernel takes it for snapshot mode and overwrites what is still unread.
            return mmap.mmap(fd, size, offset=ring.page.aux_offset)

        self._map = map_shrinking(
            map_bytes, wanted_bytes, least_bytes, lambda code: _refusal(code, self.size)
        )

    def drain(self) -> tuple[int, bytes]:
        """Take all that was written so far: the running byte count at its first byte, and the bytes."""
        page = self._ring.page
        head, tail = page.aux_head, page.aux_tail
        if head == tail:
            return tail, b""
        memory_fence()
        first = max(tail, head - self.size)  # a driver that overran the reader has overwritten the rest
        data = read_wrapped(self._map, 0, self.size, first, head)
        memory_fence()
        page.aux_tail = head
        return first, data

    def close(self) -> None:
        self._map.close()


def _refusal(code: int, size: int) -> str:
    if code == errno.EPERM:
        fix = "Raise the locked-memory limit with `ulimit -l`, or run as root."
    else:  # the kernel reports any failure of the driver's setup_aux() as ENOMEM
        fix = "Memory is short, or the driver refused the event's settings: `dmesg` may say which."
    return f"The kernel refused an AUX buffer of {size >> 10:,} KiB ({os.strerror(code)}). {fix}"
