"""Each thread's share of a task's counts.

An inherited event is read as one sum, but with `inherit_stat` the kernel also reports each thread's count as
it exits. That takes a ring, which an inherited event can have only if it is tied to a CPU. Reports are written
from whichever CPU the thread exits on, and only one event's are serialised, so every event has its own ring.
"""

import collections
import contextlib
import os
import struct
from collections.abc import Iterator
from time import monotonic_ns

import numpy as np

from pmuscope.capture.engine import NEVER
from pmuscope.capture.groups import COUNTS, DUMMY, RUNNING, Group, open_event
from pmuscope.capture.lanes import Lane, Station
from pmuscope.durations import MS
from pmuscope.errors import AccessError
from pmuscope.linux import abi, access, syscalls
from pmuscope.linux.ring import Ring, record_starts, record_types
from pmuscope.plan.model import Place, Rotation
from pmuscope.recording.layout import Health, Layout
from pmuscope.recording.slices import Ints, Slices, run_starts

_ALL_RINGS_BYTES = 2 << 20
_NAP_NS = 20 * MS
_NAME_BYTES = 15  # the kernel cuts names to this


def member_fields() -> dict[str, int]:
    """What makes an event report each thread's count.

    When two threads of a task follow each other on a CPU, the kernel exchanges their counts to save a full switch,
    and a read in the middle of that is off by a whole thread. From Linux 6.12 this sample type turns that off.
    """
    no_exchange = {"sample_type": abi.SAMPLE_READ | abi.SAMPLE_TID}
    is_refused = access.try_open(0, -1, inherit=1, exclude_kernel=1, **no_exchange)
    return {"inherit_stat": 1} | ({} if is_refused else no_exchange)


def can_split(rotation: Rotation) -> bool:
    """Reprogrammed watchpoints mix their counts."""
    return any(place.inherit for place in rotation.places) and not (
        rotation.rotates and rotation.pmu.is_breakpoint
    )


class ThreadSplit:
    """An engine that, when the run ends, restates the lanes' counts by thread."""

    def __init__(self, lanes: list[Lane], cpus: tuple[int, ...], layout: Layout, health: Health) -> None:
        self.due_ns = NEVER
        self._layout, self._health = layout, health
        self._resources = contextlib.ExitStack()
        self._stations = [
            (lane.rotation, station)
            for lane in lanes
            for station in lane.stations
            if station.place.inherit and can_split(lane.rotation)
        ]
        self._rings: dict[int, Ring] = {}  # by the descriptor of the event that writes to it
        self._records: dict[int, list[bytes]] = collections.defaultdict(list)
        self._overflowed = False
        self._blocks: list[Slices] = []
        try:
            self._open_rings(cpus)
        except AccessError as error:
            self.close()
            self._stations = []
            health.note(f"Counts are not split by thread. {error}")

    def _open_rings(self, cpus: tuple[int, ...]) -> None:
        roots = {station.place.tid for _, station in self._stations}
        for tid in roots:
            # If all are inherited, a context switch may hand the originals to a child, whose exit goes unreported.
            self._resources.callback(syscalls.close, open_event(DUMMY, Place(tid), "a task's threads"))
        self._journals: list[int] = []  # births, names and deaths
        for place in (Place(tid, cpu, inherit=True) for tid in roots for cpu in cpus):
            self._journals.append(open_event(DUMMY | {"task": 1, "comm": 1}, place, "a task's threads"))
            self._resources.callback(syscalls.close, self._journals[-1])
        groups = (
            group for _, station in self._stations for group in (*station.rotor.groups, *station.clocks)
        )
        fds = [fd for group in groups for fd in group.fds] + self._journals
        wanted = min(_ALL_RINGS_BYTES // max(len(fds), 1), 256 << 10)
        self._rings = dict(zip(fds, Ring.share_limit(fds, [wanted] * len(fds)), strict=True))
        for ring in self._rings.values():
            self._resources.callback(ring.close)

    def start(self) -> None:
        if self._stations:
            self.due_ns = monotonic_ns() + _NAP_NS

    def step(self, now_ns: int) -> None:
        self.due_ns = now_ns + _NAP_NS
        for fd, ring in self._rings.items():
            if data := ring.drain():
                self._records[fd].append(data)
                self._overflowed |= len(data) > ring.size - 128

    def stop(self) -> None:
        if self._stations:
            self.step(0)
        self.due_ns = NEVER

    def restate(self, end_ns: int) -> None:
        """Work out the slices for the next `flush`. The lanes must have stopped."""
        if not self._stations:
            return
        # Reports are taken first: a thread that ends in between stays in the remainder, and is not counted twice.
        self.stop()
        if self._overflowed:
            self._health.note(
                "Some threads' reports were lost. Totals are exact, but by thread some rows may be too low or "
                "absent, and the row with no thread has the rest."
            )
        threads = _Threads(b"".join(data for fd in self._journals for data in self._records[fd]))
        for rotation, station in self._stations:
            root = dict(station.place.keys)
            if threads.has_descendants(station.place.tid) or threads.renamed(root) != root:
                self._blocks += self._split(rotation, station, threads, end_ns)

    def _split(
        self, rotation: Rotation, station: Station, threads: _Threads, end_ns: int
    ) -> Iterator[Slices]:
        root = dict(station.place.keys)
        whole = not self._overflowed and not threads.has_living_descendants(station.place.tid)
        if not whole and not self._overflowed:
            self._health.note(
                "By thread, the row with no thread is the sum of those still running at the end."
            )
        clock = self._shares(station.clocks[0], 0) if station.clocks else None
        for members, group in zip(rotation.sets, station.rotor.groups, strict=True):
            for position, member in enumerate(members):
                tids, counts, running = self._shares(group, position)
                if clock:
                    known = dict(zip(clock[0].tolist(), clock[2].tolist(), strict=True))
                    enabled = np.maximum([known.get(tid, 0) for tid in tids.tolist()], running)
                else:
                    enabled = running
                pmu = member.encoding.pmu.name
                restates = self._layout.channel(pmu=pmu, **root)
                keys = [root | threads.keys(tid, root) for tid in tids[:-1].tolist()]
                keys.append(threads.renamed(root) if whole else {"cpu": root["cpu"]})
                channels = [self._layout.channel(pmu=pmu, restates=restates, **one) for one in keys]
                set_id = self._layout.add_set([member.event])
                yield Slices.build(
                    set_id,
                    channels,
                    *threads.lifetimes(tids, self._layout.start_ns, end_ns),
                    counts[None],
                    enabled_ns=enabled,
                    running_ns=running,
                )

    def _shares(self, group: Group, position: int) -> tuple[Ints, Ints, Ints]:
        """One member's threads, counts and running times. The last entry, thread 0, is the remainder."""
        words = np.frombuffer(b"".join(self._records[group.fds[position]]), np.int64)
        starts = record_starts(words)
        starts = starts[record_types(words[starts]) == abi.RECORD_READ]
        # A sibling reports count, enabled, running. A leader reports in the form of a group's reading.
        fields = words[starts[:, None] + 2 + ([0, 2] if position else [COUNTS, RUNNING])]
        tids = words[starts + 1] >> 32
        order = np.argsort(tids, kind="stable")
        firsts = run_starts(tids[order])
        ended = np.add.reduceat(fields[order], firsts) if len(firsts) else fields
        reading = np.frombuffer(group.read(), np.int64)
        remainder = np.maximum(reading[[COUNTS + position, RUNNING]] - ended.sum(axis=0), 0)
        counts, running = np.vstack([ended, remainder]).T
        return np.append(tids[order][firsts], 0), counts, running

    def flush(self) -> list[Slices]:
        blocks, self._blocks = self._blocks, []
        return blocks

    def close(self) -> None:
        self._resources.close()


class _Threads:
    """Who started whom, when, and under what name."""

    def __init__(self, journal: bytes) -> None:
        self._parent: dict[int, int] = {}
        self._pid: dict[int, int] = {}
        self._born_ns: dict[int, int] = {}
        self._died_ns: dict[int, int] = {}
        self._name: dict[int, str] = {}
        for start in (8 * record_starts(np.frombuffer(journal, np.int64))).tolist():
            kind, _, size = struct.unpack_from("IHH", journal, start)
            if kind == abi.RECORD_COMM:
                name = journal[start + 16 : start + size].partition(b"\0")[0]
                self._name[struct.unpack_from("I", journal, start + 12)[0]] = os.fsdecode(name)
            elif kind in (abi.RECORD_FORK, abi.RECORD_EXIT):
                pid, _, tid, parent, time_ns = struct.unpack_from("IIIIq", journal, start + 8)
                self._pid[tid] = pid
                if kind == abi.RECORD_FORK:
                    self._parent[tid], self._born_ns[tid] = parent, time_ns
                else:
                    self._died_ns[tid] = time_ns

    def _line(self, tid: int) -> Iterator[int]:
        """A thread and its ancestors. Reused ids could make a loop, so the depth is bounded."""
        for _ in range(256):
            yield tid
            if tid not in self._parent:
                return
            tid = self._parent[tid]

    def has_descendants(self, root: int) -> bool:
        return root in self._parent.values()

    def has_living_descendants(self, root: int) -> bool:
        return any(root in self._line(tid) for tid in self._parent.keys() - self._died_ns.keys())

    def keys(self, tid: int, root: dict[str, int | str]) -> dict[str, int | str]:
        name = next((self._name[one] for one in self._line(tid) if one in self._name), root["comm"])
        return {"thread": tid, "pid": self._pid.get(tid, tid), "comm": name}

    def renamed(self, root: dict[str, int | str]) -> dict[str, int | str]:
        """With its last name, as after `taskset` or `env` executes the real program."""
        first = os.fsdecode(os.fsencode(str(root["comm"]))[:_NAME_BYTES])
        last = self._name.get(int(root["thread"]), first)
        return root if last == first else root | {"comm": last}

    def lifetimes(self, tids: Ints, start_ns: int, end_ns: int) -> tuple[Ints, Ints]:
        born = np.clip([self._born_ns.get(tid, start_ns) for tid in tids.tolist()], start_ns, end_ns)
        return born, np.clip([self._died_ns.get(tid, end_ns) for tid in tids.tolist()], born, end_ns)
