"""Decoding a trace block by block, on every core. OpenCSD and the callbacks run without Python's lock."""

from __future__ import annotations

import ctypes
import os
import queue
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from pmuscope.errors import FormatError
from pmuscope.formats.perfdata.auxtrace import Table
from pmuscope.trace import native, opencsd, state
from pmuscope.trace.code import CodeMap
from pmuscope.trace.model import BATCH_BYTES, CORESIGHT, Piece, Trace
from pmuscope.trace.profile import Profile, SourceKey, add_up
from pmuscope.trace.units import TRCCONFIGR_CONTEXT_ID_EL2, Unit

_Ask = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)
_BeginBlock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_END_OF_TIME = (1 << 63) - 1
_TALLY_LIMIT = 1 << state.TALLY_BITS - 1  # half full keeps the probes short
_JOBS_PER_THREAD = 8  # at least, so that all threads finish at about the same time


def decode(
    trace: Trace, *, threads: int | None = None, progress: Callable[[int], None] | None = None
) -> Profile:
    """Count what ran. `progress` is called in this thread, with each number of stored bytes that is done."""
    if trace.kind != CORESIGHT:
        raise FormatError(
            f"{trace.path} holds {trace.kind} data, and pmuscope decodes only CoreSight. Use `perf script`."
        )
    opencsd.library()
    callbacks, code = native.callbacks(), trace.map_code()
    threads = threads or len(os.sched_getaffinity(0))
    jobs = _jobs(trace.split.blocks["size"], threads)
    waiting, stopping = iter(jobs), threading.Event()
    reports: queue.SimpleQueue[int | BaseException | None] = queue.SimpleQueue()
    workers = [_Worker(trace, code, callbacks) for _ in jobs[:threads]]

    def work(worker: _Worker) -> None:
        try:
            for job in waiting:
                for done_bytes in worker.decode(job):
                    if stopping.is_set():
                        return
                    reports.put(done_bytes)
        except BaseException as error:
            reports.put(error)
        finally:
            worker.close()
            reports.put(None)

    for worker in workers:
        threading.Thread(target=work, args=(worker,), name="pmuscope-decode", daemon=True).start()
    try:
        for _ in workers:
            while (report := reports.get()) is not None:
                if isinstance(report, BaseException):
                    raise report
                if progress:
                    progress(report)
    finally:
        stopping.set()
    sources: dict[SourceKey, Counter[str]] = defaultdict(Counter)
    for worker in workers:
        for key, counts in worker.sources.items():
            sources[key].update(counts)
    return Profile(trace, code.images, _merged([worker.tallies for worker in workers]), dict(sources))


def _jobs(sizes: np.typing.NDArray[np.int64], threads: int) -> list[range]:
    """Runs of blocks, each of about one batch."""
    job_bytes = max(min(BATCH_BYTES, int(sizes.sum()) // (threads * _JOBS_PER_THREAD)), 1)
    firsts = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // job_bytes, prepend=-1)).tolist()
    return [range(first, end) for first, end in zip(firsts, [*firsts[1:], len(sizes)], strict=False)]


def _merged(tallies: list[Table]) -> Table:
    return add_up(np.concatenate([np.zeros(0, state.TALLY), *tallies]), state.TALLY_KEY)


class _Worker:
    """What one thread decodes with, and what it has counted."""

    def __init__(self, trace: Trace, code: CodeMap, callbacks: native.Callbacks) -> None:
        self._trace, self._code, self._callbacks = trace, code, callbacks
        self.tallies = np.zeros(0, state.TALLY)
        self.sources: dict[SourceKey, Counter[str]] = defaultdict(Counter)
        self._table = np.zeros(1 << state.TALLY_BITS, state.TALLY)
        self._decoders: dict[Unit, _UnitDecoder] = {}
        self._lost_sync_at: list[int] = []
        self._failure: Exception | None = None
        self._ask = _Ask(self._answer)
        self._state = np.zeros((), state.WORKER)
        for name, value in {
            "tallies": self._table.ctypes.data,
            "free_tallies": _TALLY_LIMIT,
            "mappings": code.mappings.ctypes.data,
            "shared_newest": code.shared_newest,
            "threads": code.threads.ctypes.data,
            "thread_count": len(code.threads),
            "images": code.loaded.ctypes.data,
            "ask": ctypes.cast(self._ask, ctypes.c_void_p).value,
        }.items():
            self._state[name] = value

    def decode(self, blocks: range) -> Iterator[int]:
        """Yields the stored bytes done since the last time, about once a batch."""
        stretch, begun, unreported = None, set[_UnitDecoder](), 0
        left = int(self._trace.split.blocks["size"][blocks.start : blocks.stop].sum())
        for piece in self._trace.pieces(blocks):
            if piece.stretch != stretch:
                stretch = piece.stretch
                while begun:
                    begun.pop().end()
            self._take(piece, begun)
            if self._failure:
                raise self._failure
            if (unreported := unreported + piece.size) >= BATCH_BYTES // 2:
                yield unreported
                left, unreported = left - unreported, 0
        while begun:
            begun.pop().end()
        yield left

    def _take(self, piece: Piece, begun: set[_UnitDecoder]) -> None:
        unit = self._trace.unit_of(piece.block, piece.trace_id)
        if unit is None:
            self.sources[piece.trace_id].update(bytes=piece.size, unattributed_bytes=piece.size)
            return
        if unit not in self._decoders:
            self._decoders[unit] = _UnitDecoder(unit, self._callbacks, self._state, self._lost_sync_at)
        decoder = self._decoders[unit]
        if decoder not in begun:
            begun.add(decoder)
            block = self._trace.split.blocks[piece.block]
            decoder.begin(int(block["tid"]), int(block["time_ns"]) if block["time_ns"] > 0 else _END_OF_TIME)
        decoder.feed(piece.data)

    def close(self) -> None:
        for unit, decoder in self._decoders.items():
            self.sources[unit].update(decoder.close())
        self._empty_table()

    def _empty_table(self) -> None:
        used = np.flatnonzero(self._table["count"])
        rows = self._table[used]
        self._table[used], self._state["free_tallies"] = 0, _TALLY_LIMIT
        self.tallies = _merged([self.tallies, rows])

    def _answer(self, request: int, value: int) -> None:
        try:
            if request == state.LOST_SYNC:
                self._lost_sync_at.append(value)
            elif request == state.LOAD_IMAGE:
                self._code.load(value)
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

    def close(self) -> dict[str, int]:
        self._tree.close()
        names = ("ranges", "instructions", "pathless_instructions", "no_code_bytes")
        counted = {name: int(self._state[name]) for name in names}
        return counted | {"bytes": self._bytes, "unsynced_bytes": self._unsynced_bytes}
