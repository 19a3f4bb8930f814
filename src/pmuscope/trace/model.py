"""A trace, wherever it came from: blocks of bytes, the units that wrote them, and the code they followed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from pmuscope.trace.blocks import Split
from pmuscope.trace.code import CodeMap
from pmuscope.trace.frames import FRAME_BYTES, UNKNOWN_ID, Frames
from pmuscope.trace.units import Unit

CORESIGHT = "CoreSight"
BATCH_BYTES = 256 << 10  # bounds what a reader holds, however large a block is


@dataclass(frozen=True)
class Piece:
    """Some bytes of one source. Decoding carries on from its previous piece only if `stretch` is the same."""

    block: int
    stretch: int
    trace_id: int | None  # None for raw trace, which has one source
    size: int
    data: bytes


@dataclass
class Trace:
    path: str
    kind: str  # CORESIGHT, or the name of another kind of AUX data
    split: Split
    read: Callable[[int, int], bytes]  # from an extent's file offset and size
    units: list[Unit]
    map_code: Callable[[], CodeMap]
    problems: list[str] = field(default_factory=list)

    def unit_of(self, block: int, trace_id: int | None) -> Unit | None:
        """Who wrote these bytes. The ring that a framed block arrived in only tells which sink it is from."""
        own = self._by_cpu.get(int(self.split.blocks["cpu"][block]))
        if trace_id is None:
            return own or next(iter(self.units), None)
        return self._by_id.get((own.sink if own else None, trace_id))

    @cached_property
    def _by_cpu(self) -> dict[int, Unit]:
        return {unit.cpu: unit for unit in self.units if unit.cpu >= 0}

    @cached_property
    def _by_id(self) -> dict[tuple[int | None, int], Unit]:
        return {(sink, unit.trace_id): unit for unit in reversed(self.units) for sink in (None, unit.sink)}

    def block_bytes(self, block: int) -> Iterator[bytes]:
        """A block's bytes as they were stored, a batch at a time."""
        row = self.split.blocks[block]
        for offset, size in self.split.extents[row["first_extent"] :][: row["extents"]].tolist():
            for at in range(0, size, BATCH_BYTES):
                yield self.read(offset + at, min(BATCH_BYTES, size - at))

    def bytes_by_trace_id(self) -> list[dict[int | None, int]]:
        """For each block, the bytes of each source. The key is None where the source is unknown."""
        found: list[dict[int | None, int]] = [{} for _ in self.split.blocks]
        for piece in self.pieces(range(len(found)), with_data=False):
            trace_id = None if piece.trace_id == UNKNOWN_ID else piece.trace_id
            if piece.trace_id is None and (unit := self.unit_of(piece.block, None)):
                trace_id = unit.trace_id
            found[piece.block][trace_id] = found[piece.block].get(trace_id, 0) + piece.size
        return found

    def pieces(self, blocks: range, *, with_data: bool = True) -> Iterator[Piece]:
        """The trace of each source in these blocks, with no frames and no padding."""
        framed = self.split.blocks["framed"][blocks.start : blocks.stop]
        raw_blocks, framed_blocks = (
            (np.flatnonzero(kind) + blocks.start).tolist() for kind in (~framed, framed)
        )
        for block in raw_blocks:
            if with_data:
                yield from (
                    Piece(block, -1 - block, None, len(data), data) for data in self.block_bytes(block)
                )
            else:
                yield Piece(block, -1 - block, None, int(self.split.blocks["size"][block]), b"")
        open_id, stretch = UNKNOWN_ID, 0
        for data, starts, owners in self._frame_batches(framed_blocks):
            frames = Frames(data, np.array(starts, np.int64), open_id)
            block_of = [owners[at] for at in np.searchsorted(starts, frames.segment_starts, "right").tolist()]
            block_of[0] = owners[0]
            if with_data:
                for segment, trace_id, stream in frames.streams():
                    yield Piece(block_of[segment], stretch + segment, trace_id, len(stream), stream)
            else:
                for segment, trace_id, size in frames.sizes():
                    yield Piece(block_of[segment], stretch + segment, trace_id, size, b"")
            open_id, stretch = frames.open_id, stretch + len(block_of) - 1

    def _frame_batches(self, blocks: list[int]) -> Iterator[tuple[bytes, list[int], list[int]]]:
        """Whole frames; where blocks start in them; and the block that they continue, then those that start."""
        held, starts, owners = bytearray(), [], [-1]
        for block in blocks:
            if self.split.blocks["size"][block] < FRAME_BYTES:
                continue
            starts.append(len(held))
            owners.append(block)
            for data in self.block_bytes(block):
                held += data
                whole = len(held) // FRAME_BYTES * FRAME_BYTES
                if whole >= BATCH_BYTES:
                    yield bytes(held[:whole]), starts, owners
                    held, starts, owners = held[whole:], [], [block]
            del held[len(held) // FRAME_BYTES * FRAME_BYTES :]
        if held:
            yield bytes(held), starts, owners
