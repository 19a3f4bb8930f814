"""One die's PMCU, as its driver presents it: an event list in sysfs, and one run for each mapping."""

import contextlib
import mmap
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pmuscope.capture.groups import open_event
from pmuscope.capture.pmcu import stream
from pmuscope.capture.pmcu.stream import StreamHeader
from pmuscope.errors import AccessError, FormatError, PmuscopeError
from pmuscope.events.pmus import Pmu, Pmus
from pmuscope.linux import abi, syscalls
from pmuscope.linux.aux import AuxRing
from pmuscope.linux.ring import Ring, record_starts, record_types
from pmuscope.linux.settings import held_settings
from pmuscope.plan.model import Place

LARGEST_CHUNK_BYTES = 4 << 20  # the most that the page allocator gives in one piece
_CHUNKS = 64
_LARGEST_AREA_BYTES = 64 << 20
_RING_BYTES = 16 << 10
_LIST_FILE = "user_events"


@dataclass(frozen=True)
class Unit:
    pmu: Pmu
    cpus: tuple[int, ...]  # the die's, online or not

    @contextlib.contextmanager
    def listing(self, ids: Sequence[int]) -> Iterator[None]:
        """Give the unit this event list, and restore its own afterwards."""
        assert 0 < len(ids) <= stream.MOST_EVENTS  # the driver divides by zero on none, and drops any more
        words = [f"{id:#06x}" for id in ids]
        with held_settings({self.pmu.path(_LIST_FILE): " ".join(words)}):
            if (self.pmu.read(_LIST_FILE) or "").split() != words:
                raise AccessError(
                    f"{self.pmu.name} did not keep the list of {len(ids)} events that it was given."
                )
            yield

    def probe(self) -> StreamHeader:
        """A run that is stopped at once gives only the header, which nothing in sysfs foretells."""
        with (
            self.listing([stream.PADDING_EVENT] * stream.MOST_COUNTERS),
            Capture(self, period_ms=1, samples=1, chunk_bytes=LARGEST_CHUNK_BYTES, chunks=2) as capture,
        ):
            capture.enable()
            capture.disable()
            chunks = capture.drain()
        try:
            return StreamHeader.parse(chunks[0].data if chunks else b"")
        except FormatError as error:
            raise AccessError(f"{self.pmu.name} does not run: {error}. `dmesg` may say why.") from None


def find_units(pmus: Pmus) -> list[Unit]:
    units = []
    for pmu in pmus:
        if stream.PMU_NAME in pmu.name:
            cpus = pmu.cpu_list("monitored_cpus")
            if not cpus:
                raise AccessError(f"Cannot read {pmu.path('monitored_cpus')}. The PMCU needs root.")
            units.append(Unit(pmu, cpus))
    if not units:
        raise PmuscopeError(
            "This machine has no hisi_pmcu PMU: that takes a HiSilicon SoC and a kernel with the PMCU patches. "
            "Leave out --engine, and pmuscope rotates the events itself."
        )
    return units


@dataclass(frozen=True)
class Chunk:
    data: bytes
    time_ns: int  # when the driver handed it over
    truncated: bool  # the area was full, so the unit has stopped


class Capture(contextlib.ExitStack):
    """One run. Data arrives a chunk at a time: when one is full, and on `disable`."""

    def __init__(
        self, unit: Unit, *, period_ms: int, samples: int, chunk_bytes: int, chunks: int = _CHUNKS
    ) -> None:
        super().__init__()
        self._announced: deque[tuple[int, int, int]] = deque()
        self._unclaimed = bytearray()
        fields = {"type": unit.pmu.type, "config": period_ms << stream.PERIOD_SHIFT | samples, "disabled": 1}
        fields |= {"sample_period": 1, "sample_type": abi.SAMPLE_TIME, "sample_id_all": 1}
        fields["aux_watermark"] = chunk_bytes  # the kernel builds the area from pieces of this size
        area_bytes = min(chunks * chunk_bytes, _LARGEST_AREA_BYTES)
        try:
            self._fd = open_event(
                fields, Place(cpu=(unit.pmu.cpumask or unit.cpus)[0]), f"with {unit.pmu.name}"
            )
            self.callback(syscalls.close, self._fd)
            self._ring = self.enter_context(contextlib.closing(Ring(self._fd, _RING_BYTES)))
            aux = AuxRing(self._fd, self._ring, area_bytes, max(2 * chunk_bytes, mmap.PAGESIZE))
            self._aux = self.enter_context(contextlib.closing(aux))
        except BaseException:
            self.close()
            raise

    def enable(self) -> None:
        syscalls.ioctl(self._fd, abi.EVENT_IOC_ENABLE, 0)

    def disable(self) -> None:
        syscalls.ioctl(self._fd, abi.EVENT_IOC_DISABLE, 0)

    def drain(self) -> list[Chunk]:
        """Each AUX record announces a chunk. They may differ in size, if memory is fragmented."""
        if records := self._ring.drain():
            words = np.frombuffer(records, np.int64)
            starts = record_starts(words)
            for start in starts[record_types(words[starts]) == abi.RECORD_AUX].tolist():
                size, flags, time_ns = words[start + 2 : start + 5].tolist()
                self._announced.append((size, flags, time_ns))
        self._unclaimed += self._aux.drain()[1]
        chunks = []
        # A record precedes its bytes.
        while self._announced and self._announced[0][0] <= len(self._unclaimed):
            size, flags, time_ns = self._announced.popleft()
            chunks.append(Chunk(bytes(self._unclaimed[:size]), time_ns, bool(flags & abi.AUX_FLAG_TRUNCATED)))
            del self._unclaimed[:size]
        return chunks
