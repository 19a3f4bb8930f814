"""Decoding a trace on every core.

The work is done in child processes, because OpenCSD can crash on damaged trace: version 1.3.3 does on a stray
mispredict packet. A crash costs only the piece of trace that caused it.
"""

import contextlib
import faulthandler
import mmap
import os
import resource
import signal
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from multiprocessing import connection

import numpy as np

from pmuscope.errors import FormatError, PmuscopeError
from pmuscope.linux import syscalls
from pmuscope.recording.slices import Ints
from pmuscope.trace import native, opencsd, state
from pmuscope.trace.code import CodeMap
from pmuscope.trace.model import BATCH_BYTES, CORESIGHT, Trace
from pmuscope.trace.profile import Profile
from pmuscope.trace.worker import Counts, Worker

_SMALLEST_JOB_BYTES, _LARGEST_JOB_BYTES = 32 << 10, 4 << 20
_MOST_JOBS = 1024
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)
_MOST_CRASHES = 16  # in one job, which starts over after each. Then the rest of it is skipped.


@dataclass(frozen=True)
class _Job:
    blocks: range
    size: int
    crashed_at: tuple[int, ...] = ()  # numbers of pieces

    def __contains__(self, piece: object) -> bool:
        """Whether to skip the piece."""
        is_given_up = len(self.crashed_at) >= _MOST_CRASHES and piece not in range(max(self.crashed_at))
        return is_given_up or piece in self.crashed_at


def decode(
    trace: Trace, *, jobs: int | None = None, progress: Callable[[int], None] = lambda size: None
) -> Profile:
    """Count what ran, in `jobs` processes. `progress` gets each number of stored bytes that is done, or undone."""
    if jobs is not None and not 1 <= jobs <= _MOST_JOBS:
        raise PmuscopeError(f"--jobs {jobs} is out of range. Give a number from 1 to {_MOST_JOBS}.")
    if trace.kind != CORESIGHT:
        raise FormatError(
            f"{trace.path} holds {trace.kind} data, and pmuscope decodes only CoreSight. Use `perf script`."
        )
    opencsd.library()
    native.callbacks()
    code, counts, sizes = trace.map_code(), Counts(), trace.split.blocks["size"]
    jobs = jobs or os.process_cpu_count() or 1
    # Large jobs cost less to hand out, and small ones at the end let all processes finish together.
    waiting = deque(_cut(sizes, range(len(sizes)), lambda left: min(left // (3 * jobs), _LARGEST_JOB_BYTES)))
    busy: dict[object, _Child] = {}
    idle: list[_Child] = []
    with contextlib.ExitStack() as children:
        while waiting or busy:
            while waiting and len(busy) < jobs:
                child = idle.pop() if idle else children.enter_context(_Child(trace, code))
                child.start(waiting.popleft())
                busy[child.link] = child
            for link in connection.wait([child.link for child in busy.values()]):
                child = busy[link]
                report = child.receive()
                if isinstance(report, int):
                    progress(report)
                elif report is None:
                    progress(-child.reported_bytes)
                    waiting.extend(_after_crash(busy.pop(link), sizes))
                else:
                    progress(child.job.size - child.reported_bytes)
                    counts.add(report)
                    idle.append(busy.pop(link))
    tallies = counts.tallies()
    for number in np.unique(tallies["shape"] >> state.IMAGE_SHIFT).tolist():
        code.images[number].find()
    return Profile(trace, code.images, tallies, dict(counts.sources))


def _cut(sizes: Ints, blocks: range, wanted_bytes: Callable[[int], int]) -> list[_Job]:
    """Runs of blocks. `wanted_bytes` gives the size of the next from the bytes that are left."""
    edges = np.append(0, np.cumsum(sizes[blocks.start : blocks.stop]))
    jobs, first = [], 0
    while first < len(blocks):
        wanted = max(wanted_bytes(int(edges[-1] - edges[first])), _SMALLEST_JOB_BYTES)
        end = max(int(edges.searchsorted(edges[first] + wanted, side="right")) - 1, first + 1)
        jobs.append(_Job(blocks[first:end], int(edges[end] - edges[first])))
        first = end
    return jobs


def _after_crash(child: _Child, sizes: Ints) -> list[_Job]:
    """A large job is first cut up, so that little is done again for each further crash."""
    job, piece = child.job, int(child.current_piece[0])
    if job.size > BATCH_BYTES and len(job.blocks) > 1:
        return _cut(sizes, job.blocks, lambda left: BATCH_BYTES)
    if piece < 0 or piece in job:
        raise PmuscopeError(f"The decoder keeps crashing near block {job.blocks.start}. Try a newer OpenCSD.")
    return [replace(job, crashed_at=(*job.crashed_at, piece))]


class _Child(contextlib.AbstractContextManager["_Child"]):
    def __init__(self, trace: Trace, code: CodeMap) -> None:
        self.current_piece = np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), np.int64)  # shared with the child
        self.link, far_end = connection.Pipe()
        self._pid = syscalls.fork()
        if not self._pid:
            try:
                _serve(Worker(trace, code, self.current_piece), far_end)
            except Exception as error:
                far_end.send(error)
            finally:
                os._exit(0)
        far_end.close()

    def __exit__(self, *_: object) -> None:
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
            self._reap()

    def _reap(self) -> int:
        self.link.close()
        pid, self._pid = self._pid, 0
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def start(self, job: _Job) -> None:
        self.job, self.reported_bytes, self.current_piece[0] = job, 0, -1
        self.link.send(job)

    def receive(self) -> int | Counts | None:
        """Some bytes of progress, the job's result, or None if the library crashed."""
        try:
            report: int | Counts | Exception = self.link.recv()
        except EOFError, OSError:
            if -(status := self._reap()) in _CRASHES:
                return None
            raise PmuscopeError(
                f"A decoding process ended with status {status}. If memory is short, lower --jobs."
            ) from None
        if isinstance(report, Exception):
            raise report
        self.reported_bytes += report if isinstance(report, int) else 0
        return report


def _serve(worker: Worker, link: connection.Connection) -> None:
    syscalls.signal_on_parent_death(signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets it too, and ends this process
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while True:
        job = link.recv()
        link.send(worker.decode(job.blocks, job, link.send))
