"""Separating the sources that a CoreSight formatter wove into 16-byte frames.

An even byte of a frame either names a new source or is data, whose lowest bit is in the frame's last byte.
Doing this here rather than in OpenCSD is faster, and gives the bytes of each source without a decoder.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from pmuscope.formats.perfdata.records import spread
from pmuscope.recording.slices import Ints

FRAME_BYTES = 16
UNKNOWN_ID = 0x80  # of the bytes that come before the first id
_ID_BITS = 8
_PAYLOAD_BYTES = FRAME_BYTES - 1
_RESERVED_IDS = slice(0x70, 0x80)
_FRAME_SYNC = 0x7FFF_FFFF
_BARRIER_HALF = _FRAME_SYNC << 32 | _FRAME_SYNC
_DSTREAM_PACKET_BYTES, _DSTREAM_TRAILER_BYTES = 512, 8

_CARRIES_TRACE = np.ones(UNKNOWN_ID + 1, bool)
_CARRIES_TRACE[0] = _CARRIES_TRACE[_RESERVED_IDS] = False  # 0 is padding


class Frames:
    """Some frames, cut into segments: one starts at each of `block_starts` and at each barrier.

    Segment 0 is what comes before the first of those. It continues earlier frames, whose last id was `open_id`.
    """

    def __init__(self, data: bytes, block_starts: Ints, open_id: int) -> None:
        self._frames = np.frombuffer(data, np.uint8).reshape(-1, FRAME_BYTES)
        halves = self._frames.view("<u8")
        barriers = np.flatnonzero((halves[:, 0] == _BARRIER_HALF) & (halves[:, 1] == _BARRIER_HALF))
        breaks = np.union1d(block_starts // FRAME_BYTES, barriers)
        self.segment_starts = np.append(0, breaks * FRAME_BYTES)

        names_id = (self._frames.view("<u2") & 1).astype(bool)
        names_id[barriers] = False
        frame, pair = np.divmod(np.flatnonzero(names_id), FRAME_BYTES // 2)
        id_at = frame * _PAYLOAD_BYTES + 2 * pair
        # With its flag set, an id takes effect one byte late, so that byte and the id change places.
        is_late = (self._frames[frame, -1] >> pair & 1).astype(bool) & (pair < 7)
        self._late_at = id_at[is_late]

        # A run is the bytes from one change of source to the next.
        slots = np.searchsorted(id_at, breaks * _PAYLOAD_BYTES)
        after_barrier = breaks + np.isin(breaks, barriers)
        self._starts = np.append(0, np.insert(id_at + is_late + 1, slots, after_barrier * _PAYLOAD_BYTES))
        ends = np.insert(id_at + is_late, slots, breaks * _PAYLOAD_BYTES)
        self._sizes = np.append(ends, len(self._frames) * _PAYLOAD_BYTES) - self._starts
        ids = np.insert(self._frames[frame, 2 * pair] >> 1, slots, UNKNOWN_ID)
        ids = np.append(np.int64(open_id), ids)
        self.open_id = int(ids[-1])
        segments = np.cumsum(np.append(0, np.insert(np.zeros_like(id_at), slots, 1)))

        kept = np.flatnonzero(_CARRIES_TRACE[ids] & (self._sizes > 0))
        keys = (segments << _ID_BITS | ids)[kept]
        order = np.argsort(keys, kind="stable")
        self._starts, self._sizes = self._starts[kept[order]], self._sizes[kept[order]]
        firsts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        self._keys = keys[order[firsts]]
        self._totals = np.add.reduceat(self._sizes, firsts)

    def sizes(self) -> Iterator[tuple[int, int, int]]:
        """For each source in each segment, in order: the segment, the trace id and its number of bytes."""
        segments, ids = np.divmod(self._keys, 1 << _ID_BITS)
        return zip(segments.tolist(), ids.tolist(), self._totals.tolist(), strict=True)

    def streams(self) -> Iterator[tuple[int, int, bytes]]:
        """As `sizes`, with the bytes themselves."""
        data, at = self._payload()[spread(self._starts, self._sizes)].tobytes(), 0
        for segment, trace_id, size in self.sizes():
            yield segment, trace_id, data[at : at + size]
            at += size

    def _payload(self) -> NDArray[np.uint8]:
        low_bits = np.unpackbits(self._frames[:, -1], bitorder="little").reshape(-1, FRAME_BYTES // 2)
        pairs = (self._frames.view("<u2") & 0xFFFE | low_bits).astype("<u2", copy=False)
        payload: NDArray[np.uint8] = pairs.view(np.uint8)[:, :_PAYLOAD_BYTES].flatten()
        payload[self._late_at] = payload[self._late_at + 1]
        return payload


def frames_from_dstream(data: bytes) -> bytes:
    """The frames in what Arm's DSTREAM probe took from a trace port, without its trailers and frame syncs."""
    whole = len(data) // _DSTREAM_PACKET_BYTES * _DSTREAM_PACKET_BYTES
    packets = np.frombuffer(data, np.uint8, whole).reshape(-1, _DSTREAM_PACKET_BYTES)
    port = packets[:, :-_DSTREAM_TRAILER_BYTES].tobytes()
    sync = _FRAME_SYNC.to_bytes(4, "little")
    return port.partition(sync)[2].replace(sync, b"")
