"""Decoding runs of blocks, in one process."""

import ctypes
from collections import Counter, defaultdict
from collections.abc import Callable, Container
from dataclasses import dataclass, field

import numpy as np

from pmuscope.formats.perfdata.auxtrace import Table
from pmuscope.recording.slices import Ints
from pmuscope.trace import native, opencsd, state
from pmuscope.trace.code import CodeMap
from pmuscope.trace.model import BATCH_BYTES, Piece, Trace
from pmuscope.trace.profile import SourceKey, add_up
from pmuscope.trace.units import TRCCONFIGR_CONTEXT_ID_EL2, Unit

_Ask = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)
_BeginBlock = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_END_OF_TIME = (1 << 63) - 1
_TALLY_LIMIT = 1 << state.SLOT_BITS - 1  # half full keeps the probes short
_COUNTED_BY_CALLBACKS = ("ranges", "instructions", "pathless_instructions", "no_code_bytes")


@dataclass
class Counts:
    sources: dict[SourceKey, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    parts: list[Table] = field(default_factory=lambda: [np.zeros(0, state.TALLY)])

    def add(self, other: Counts) -> None:
        for key, counts in other.sources.items():
            self.sources[key].update(counts)
        for part in other.parts:
            self.add_tallies(part)

    def add_tallies(self, rows: Table) -> None:
        """Merging only when the rows have doubled keeps both the time and the memory in proportion."""
        self.parts.append(rows)
        if sum(map(len, self.parts[1:])) > max(len(self.parts[0]), _TALLY_LIMIT):
            self.parts = [self.tallies()]

    def tallies(self) -> Table:
        return add_up(np.concatenate(self.parts), state.TALLY_KEY)


class Worker:
    """`current_piece` always holds the number, within its run of blocks, of the piece that OpenCSD is at."""

    def __init__(self, trace: Trace, code: CodeMap, current_piece: Ints) -> None:
        self._trace, self._code, self._current_piece = trace, code, current_piece
        self._counts = Counts()
        self._slots = np.zeros(1 << state.SLOT_BITS, state.SLOT)
        self._table = np.zeros(1 + _TALLY_LIMIT, state.TALLY)
        self._decoders: dict[Unit, _UnitDecoder] = {}
        self._begun: dict[Unit, _UnitDecoder] = {}
        self._lost_sync_at: list[int] = []
        self._failure: Exception | None = None
        self._ask = _Ask(self._answer)
        self._state = np.zeros((), state.WORKER)
        for name, value in {
            "tallies": self._table.ctypes.data,
            "most_tallies": _TALLY_LIMIT,
            "slots": self._slots.ctypes.data,
            "mappings": code.mappings.ctypes.data,
            "shared_newest": code.shared_newest,
            "threads": code.threads.ctypes.data,
            "thread_count": len(code.threads),
            "images": code.loaded.ctypes.data,
            "ask": ctypes.cast(self._ask, ctypes.c_void_p).value,
        }.items():
            self._state[name] = value

    def decode(self, blocks: range, skipped: Container[int], progress: Callable[[int], None]) -> Counts:
        """Leaves out the pieces whose numbers are in `skipped`. `progress` gets bytes, about once a batch."""
        stretch, unreported = None, 0
        for number, piece in enumerate(self._trace.pieces(blocks)):
            if piece.stretch != stretch:
                stretch = piece.stretch
                self._end(*self._begun)
            unit = self._trace.unit_of(piece.block, piece.trace_id)
            if unit is None:
                self._counts.sources[piece.trace_id].update(bytes=piece.size, unattributed_bytes=piece.size)
            elif number in skipped:
                self._counts.sources[unit].update(bytes=piece.size, crash_bytes=piece.size)
                self._end(*self._begun.keys() & {unit})
            else:
                self._feed(unit, piece, number)
            if (unreported := unreported + piece.size) >= BATCH_BYTES // 2:
                progress(unreported)
                unreported = 0
        self._end(*self._begun)
        self._empty_table()
        counts, self._counts = self._counts, Counts()
        for unit, decoder in self._decoders.items():
            counts.sources[unit].update(decoder.take_counts())
        return counts

    def _feed(self, unit: Unit, piece: Piece, number: int) -> None:
        if unit not in self._decoders:
            self._decoders[unit] = _UnitDecoder(unit, native.callbacks(), self._state, self._lost_sync_at)
        decoder = self._decoders[unit]
        if unit not in self._begun:
            self._begun[unit] = decoder
            block = self._trace.split.blocks[piece.block]
            decoder.begin(int(block["tid"]), int(block["time_ns"]) if block["time_ns"] > 0 else _END_OF_TIME)
        self._current_piece[0] = decoder.last_piece = number
        decoder.feed(piece.data)
        if self._failure:
            raise self._failure

    def _end(self, *units: Unit) -> None:
        for unit in units:
            decoder = self._begun.pop(unit)
            self._current_piece[0] = decoder.last_piece
            decoder.end()

    def _empty_table(self) -> None:
        self._counts.add_tallies(self._table[1 : int(self._state["last_tally"]) + 1].copy())
        self._slots["tally"] = self._state["last_tally"] = 0

    def _answer(self, request: int, value: int) -> None:
        try:
            if request == state.LOST_SYNC:
                self._lost_sync_at.append(value)
            elif request == state.LOAD_IMAGE:
                self._code.loaded[value] = self._code.images[value].load()
            else:
                self._empty_table()
        except Exception as error:  # it cannot pass through the library
            self._failure = error


class _UnitDecoder:
    """Feeds one unit's trace to OpenCSD, and counts the bytes that go by while it waits for a sync packet."""

    def __init__(
        self, unit: Unit, callbacks: native.Callbacks, worker: Table, lost_sync_at: list[int]
    ) -> None:
        self._sync = unit.sync_packet
        self._lost_sync_at = lost_sync_at
        self._begin_block = _BeginBlock(callbacks.begin_block)
        self._state = np.zeros((), state.SOURCE)
        self._state["worker"], self._state["no_code_since"] = worker.ctypes.data, -1
        if unit.is_etmv4_family:  # in ETMv3, 32-bit kernels mix the pid with other bits
            at_el2 = unit.registers["TRCCONFIGR"] & TRCCONFIGR_CONTEXT_ID_EL2 == TRCCONFIGR_CONTEXT_ID_EL2
            self._state["tid_flag"] = opencsd.VMID_VALID if at_el2 else opencsd.CONTEXT_ID_VALID
        self._context = self._state.ctypes.data
        self._tree = opencsd.Tree(unit, callbacks.on_element, callbacks.read_code, self._context)
        self._bytes = self._unsynced_bytes = 0
        self.last_piece = 0

    def begin(self, tid: int, time_ns: int) -> None:
        self._begin_block(self._context, tid, time_ns)
        self._index = 0
        self._tail = b""  # of the previous bytes, in which a sync packet may begin
        self._synced_at = -1
        self._waiting_since: int | None = 0

    def feed(self, data: bytes) -> None:
        window, window_index = self._tail + data, self._index - len(self._tail)
        end = self._index + len(data)
        self._bytes += len(data)
        while self._index < end:
            self._find_sync(window, window_index)
            taken = self._tree.feed(data[self._index - end :], self._index)
            if taken is not None:
                self._tree.restart()
                self._lost_sync_at.append(self._index + taken)
            for index in self._lost_sync_at:
                if self._waiting_since is None and index > self._synced_at:
                    self._waiting_since = index
                    self._find_sync(window, window_index)
            self._lost_sync_at.clear()
            self._index = end if taken is None else self._index + max(taken, 1)
        self._tail = window[1 - len(self._sync) :]

    def _find_sync(self, window: bytes, window_index: int) -> None:
        if self._waiting_since is not None:
            at = window.find(self._sync, max(self._waiting_since - window_index, 0))
            if at >= 0:
                self._synced_at = window_index + at
                self._unsynced_bytes += self._synced_at - self._waiting_since
                self._waiting_since = None

    def end(self) -> None:
        """The next bytes do not follow from these. Without this, they would decode to code that never ran."""
        self._tree.restart()
        self._lost_sync_at.clear()
        stream_end = self._index
        if self._waiting_since is not None:
            stream_end = min(self._waiting_since, stream_end)
            self._unsynced_bytes += self._index - stream_end
        if self._state["no_code_since"] >= 0:
            self._state["no_code_bytes"] += max(stream_end - self._state["no_code_since"], 0)
            self._state["no_code_since"] = -1

    def take_counts(self) -> dict[str, int]:
        counts = {name: int(self._state[name]) for name in _COUNTED_BY_CALLBACKS}
        counts |= {"bytes": self._bytes, "unsynced_bytes": self._unsynced_bytes}
        self._state[list(_COUNTED_BY_CALLBACKS)] = self._bytes = self._unsynced_bytes = 0
        return counts
