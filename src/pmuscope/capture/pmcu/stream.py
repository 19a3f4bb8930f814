"""The layout of what a PMCU writes: one header, then samples, in chunks."""

import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pmuscope.errors import FormatError

PMU_NAME = "hisi_pmcu"
MOST_EVENTS = 240
MOST_COUNTERS = 8
PADDING_EVENT = 0xC000
CLUSTER_SLOTS = 8
DEFAULT_PERIOD_MS = 3
PERIOD_SHIFT = 32  # in the event's config, above the sample count
LONGEST_HEADER_BYTES = 1024

_FIELDS = struct.Struct("<7I")
_MOST_SLOTS = 1024
_HEADER_ALIGNMENT = 16


@dataclass(frozen=True)
class StreamHeader:
    """A sample is one subsample for each `counters` events. A subsample has a value for each CPU slot."""

    chunk_bytes: int
    counters: int
    slots: int
    compatible: bool  # the unit leaves some counters alone, the cycle counter among them
    events: tuple[int, ...]  # with the padding that fills the last subsample

    @classmethod
    def parse(cls, data: bytes) -> StreamHeader:
        """Read the start of a stream. There is no magic, so that all its sizes agree has to stand for one."""
        if len(data) < _FIELDS.size:
            raise FormatError(f"its header is cut off after {len(data)} bytes")
        chunk_bytes, counters, slots, mode, subsample_bytes, subsamples, event_count = _FIELDS.unpack_from(
            data
        )
        if not 0 < counters <= MOST_COUNTERS or mode > 1:
            raise FormatError(f"its header gives {counters:,} counters and compatibility mode {mode}")
        if not 0 < slots <= _MOST_SLOTS or slots % CLUSTER_SLOTS:
            raise FormatError(f"its header gives {slots:,} CPUs, not a multiple of 8 up to {_MOST_SLOTS:,}")
        if not 0 < event_count <= MOST_EVENTS or event_count != counters * subsamples:
            raise FormatError(f"its header gives {event_count:,} events in {subsamples:,} sets of {counters}")
        if len(data) < _FIELDS.size + 4 * event_count:
            raise FormatError(f"its header is cut off after {len(data)} bytes")
        events = struct.unpack_from(f"<{event_count}I", data, _FIELDS.size)
        header = cls(chunk_bytes, counters, slots, bool(mode), events)
        if subsample_bytes != header.subsample_bytes:
            raise FormatError(
                f"its header gives subsamples {subsample_bytes:,} bytes, not {header.subsample_bytes:,}"
            )
        if header.size + header.sample_bytes > chunk_bytes:
            raise FormatError(f"its header gives chunks of {chunk_bytes:,} bytes, too small for a sample")
        return header

    @property
    def size(self) -> int:
        unpadded = _FIELDS.size + 4 * len(self.events)
        return unpadded + -unpadded % _HEADER_ALIGNMENT

    @property
    def subsamples(self) -> int:
        return len(self.events) // self.counters

    @property
    def subsample_bytes(self) -> int:
        return 8 * self.slots * (1 + self.counters + (not self.compatible))

    @property
    def sample_bytes(self) -> int:
        return self.subsamples * self.subsample_bytes

    @property
    def sample_dtype(self) -> np.dtype[Any]:
        """One sample, as an array of subsamples. The last axis of each field is in `slot_order`."""
        fields = [("contexts", "<u4", (2, self.slots)), ("counts", "<i8", (self.counters, self.slots))]
        cycles = [] if self.compatible else [("cycles", "<i8", (self.slots,))]
        return np.dtype((np.dtype([*fields, *cycles]), (self.subsamples,)))

    @property
    def slot_order(self) -> list[int]:
        """Which of the die's CPU slots each position holds: the first CPU of each cluster, then the second."""
        return list(np.arange(self.slots).reshape(-1, CLUSTER_SLOTS).T.ravel().tolist())

    def samples_in(self, data: bytes | memoryview) -> NDArray[np.void]:
        """The whole samples that lie back to back at the start of `data`, as [sample, subsample]."""
        return np.frombuffer(data, self.sample_dtype, len(data) // self.sample_bytes)

    def samples_before(self, position: int) -> int:
        """How many samples end at or before this position of the stream."""
        chunk, within = divmod(position, self.chunk_bytes)
        if not chunk:
            return max(within - self.size, 0) // self.sample_bytes
        return self._in_first_chunk + (chunk - 1) * self._per_chunk + within // self.sample_bytes

    def positions(self, samples: NDArray[np.int64]) -> NDArray[np.int64]:
        """Where these samples begin. None crosses a chunk's end: the bytes left there are skipped."""
        chunk, index = np.divmod(samples - self._in_first_chunk, self._per_chunk)
        later = (chunk + 1) * self.chunk_bytes + index * self.sample_bytes
        return np.where(samples < self._in_first_chunk, self.size + samples * self.sample_bytes, later)

    @property
    def _in_first_chunk(self) -> int:
        return (self.chunk_bytes - self.size) // self.sample_bytes

    @property
    def _per_chunk(self) -> int:
        return self.chunk_bytes // self.sample_bytes
