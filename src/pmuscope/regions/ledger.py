"""Where the threads' logs meet: the shared analysis, the distribution and the file."""

import contextlib
import copy
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from pmuscope.analysis.coalescing import Coalescer
from pmuscope.analysis.grouping import By
from pmuscope.analysis.summary import Summary
from pmuscope.analysis.totals import Totals, compute_totals
from pmuscope.durations import SECOND
from pmuscope.errors import PmuscopeError
from pmuscope.files import Path, create_output
from pmuscope.recording.file import RecordingWriter
from pmuscope.recording.layout import Health, Key, Layout
from pmuscope.recording.slices import Slices
from pmuscope.regions.bank import Bank
from pmuscope.regions.calibration import Overhead
from pmuscope.regions.distribution import Distribution
from pmuscope.regions.log import REGION, ThreadLog
from pmuscope.regions.passes import Passes
from pmuscope.regions.slicing import Slicer

_LOST_COUNTERS = (
    "Someone else took the counters during some executions (another profiler, or other Counters). "
    "Those executions are estimated."
)


class Ledger:
    """The counts of one process. `names` lists the regions by number, and may grow."""

    def __init__(
        self, layout: Layout, health: Health, names: Sequence[str], overhead: Overhead, passes: Passes
    ) -> None:
        self.layout, self.health, self.passes = layout, health, passes
        self.executions: Counter[int] = Counter()  # by region
        self.distribution = Distribution(len(layout.events))
        self.listeners: list[Callable[[list[Slices]], None]] = []
        self._names, self._overhead = names, overhead
        self._summary, self._coalescer = Summary(layout), Coalescer()  # as for the file, so both agree
        self._slicers: dict[ThreadLog, Slicer] = {}
        self._writer: RecordingWriter | None = None
        self._write_error: PmuscopeError | None = None
        self._lock = threading.RLock()
        self._pid = os.getpid()
        layout.start_ns, layout.wall_start_ns = time.monotonic_ns(), time.time_ns()

    def write_to(self, path: Path) -> None:
        self._path = path
        try:
            file = create_output(
                path, kept_as=lambda old: self.health.note(f"The earlier file is now {old}.")
            )
            self._writer = RecordingWriter(file, self.layout, self.health)
        except OSError as error:
            raise PmuscopeError(f"Cannot write {path}: {error.strerror or error}.") from None

    def add_thread(self, bank: Bank, open_at_fork: int) -> ThreadLog:
        """A log for the calling thread."""
        log = ThreadLog(bank, self.passes, self._drain_own, open_at_fork)
        name = threading.current_thread().name
        keys: dict[str, Key] = {"thread": threading.get_native_id(), "pid": self._pid, "comm": name}
        with self._lock:
            if self.health.complete:
                log.close()
            else:
                log.own_counts = self._overhead.own[1:].T
                self._slicers[log] = Slicer(
                    self.layout, bank.parts, self.passes.devices, keys, self._overhead
                )
                self._schedule(log)
        return log

    def end_thread(self, log: ThreadLog) -> None:
        if os.getpid() != self._pid:  # a fork ends the other threads in the child, before any hook runs
            return
        with self._lock:
            if log in self._slicers:
                blocks = self._take(log, by_owner=False)
                for frame in log.stack:
                    self.health.note(f"An execution of {frame[0].name!r} had not ended, and is left out.")
                self._add(blocks + self._slicers.pop(log).remainders())
            log.close()

    def _drain_own(self, log: ThreadLog) -> None:
        with self._lock:
            if log in self._slicers:
                self._schedule(log)
                self._add(self._take(log, by_owner=True))
            else:  # closed meanwhile
                log.take_rows(by_owner=True)

    def _schedule(self, log: ThreadLog) -> None:
        if self._writer:
            log.due_ns = time.monotonic_ns() + SECOND

    def _take(self, log: ThreadLog, *, by_owner: bool) -> list[Slices]:
        words, on_devices = log.take_rows(by_owner=by_owner)
        while log.notes:
            self.health.note(log.notes.pop())
        if not words.size:
            return []
        slicer = self._slicers[log]
        blocks = slicer.slices(words, on_devices, self._names, self.distribution)
        executions = np.bincount(words[REGION])
        self.executions.update(
            {int(region): int(executions[region]) for region in np.flatnonzero(executions)}
        )
        self.health.slices_due = self.health.slices_delivered = self.health.slices_due + words.shape[1]
        if slicer.lost_counters:
            self.health.note(_LOST_COUNTERS)
        return blocks

    def _add(self, blocks: list[Slices]) -> None:
        self.health.duration_ns = time.monotonic_ns() - self.layout.start_ns
        if blocks:
            self._summary.add(self._coalescer.add(blocks))
            for listener in self.listeners:
                listener(blocks)
            self._write(blocks)

    def _write(self, blocks: list[Slices], *, last: bool = False) -> None:
        """A full disk ends the file, not the program that is being measured."""
        writer = self._writer
        if not writer:
            return
        try:
            writer.write(blocks)
            if last:
                writer.close()
        except OSError as error:
            self._write_error = PmuscopeError(
                f"Recording to {self._path} stopped early: {error.strerror or error}. What was written still "
                "opens, and the totals are whole. Free some space, or write elsewhere."
            )
            with contextlib.suppress(OSError, ValueError):
                writer.close()
        if last or self._write_error:
            self._writer = None

    @contextlib.contextmanager
    def up_to_date(self) -> Iterator[None]:
        """Take in every execution that has ended, and let no more in meanwhile."""
        with self._lock:
            for log in list(self._slicers):
                self._add(self._take(log, by_owner=False))
            yield

    def totals(self, by: By, *, with_wall_time: bool = False) -> Totals:
        with self.up_to_date():
            *events, wall_time = self.layout.events
            shown = replace(wall_time, hidden=False) if with_wall_time else wall_time
            summary = copy.deepcopy(
                self._summary, {id(self.layout): replace(self.layout, events=[*events, shown])}
            )
            remainders = (block for slicer in self._slicers.values() for block in slicer.remainders())
            summary.add(copy.deepcopy(self._coalescer).finish(remainders))
            return compute_totals(summary.sums, self.health, by)

    def has_seen_every_set(self) -> bool:
        with self.up_to_date():
            return all(slicer.has_seen_every_set() for slicer in self._slicers.values())

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self.health.complete:
                return
            for log in list(self._slicers):
                self.end_thread(log)
            self._add([])
            self.health.complete = True
            self._write([], last=True)
        self.passes.close()
        if self._write_error:
            raise self._write_error

    def abandon(self) -> None:
        """In a forked child: let go of the parent's counters, without touching them."""
        for log in self._slicers:
            log.bank.close()
            log.close()
