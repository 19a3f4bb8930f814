"""Opening sets of events as kernel groups, and switching between them."""

import contextlib
import errno
import os
import struct
import time
from collections.abc import Sequence

from pmuscope.errors import AccessError
from pmuscope.linux import abi, access, syscalls
from pmuscope.plan.model import CounterSet, Place

READ_TIMES = abi.FORMAT_TOTAL_TIME_ENABLED | abi.FORMAT_TOTAL_TIME_RUNNING
# A reading is 64-bit words: the number of members, then these two times, then the counts.
ENABLED, RUNNING, COUNTS = 1, 2, 3
DUMMY = {"type": abi.TYPE_SOFTWARE, "config": abi.COUNT_SW_DUMMY, "exclude_kernel": 1, "exclude_hv": 1}
_LEADER_ONLY = ("pinned", "exclusive")
_PATIENCE_SECONDS = 2.0
_OPEN_ATTEMPTS = 50


class OpenError(AccessError):
    """The kernel refused one event."""

    def __init__(self, code: int, subject: str, place: Place, fields: dict[str, int]) -> None:
        self.errno = code
        self.cause = access.cause(code, place.tid, not fields.get("exclude_kernel"))
        super().__init__(f"Cannot count {subject} ({access.error_name(code)}): {self.cause}")


def open_event(fields: dict[str, int], place: Place, subject: str, group_fd: int = -1) -> int:
    defaults = {"inherit": place.inherit, "use_clockid": 1, "clockid": time.CLOCK_MONOTONIC}
    attr = abi.make_attr(**defaults | fields)
    try:
        if place.cgroup_directory is None:
            return syscalls.perf_event_open(attr, place.tid, place.cpu, group_fd)
        directory = os.open(place.cgroup_directory, os.O_RDONLY)
        try:
            return syscalls.perf_event_open(attr, directory, place.cpu, group_fd, abi.FLAG_PID_CGROUP)
        finally:
            os.close(directory)
    except OSError as error:
        raise OpenError(error.errno or errno.EINVAL, subject, place, fields) from None


class Group:
    """Events that count together and are read in one call. It starts disabled."""

    def __init__(
        self,
        members: Sequence[dict[str, int]],
        place: Place,
        names: Sequence[str],
        **leader_fields: int,
    ) -> None:
        self.place = place
        self.fds: list[int] = []
        self.size = 8 * COUNTS
        self.is_broken_up = False
        self._may_misread = "inherit_stat" in members[0] and "sample_type" not in members[0]
        self.last_reading = b""
        for flag in _LEADER_ONLY:
            leader_fields[flag] = leader_fields.get(flag) or any(flag in fields for fields in members)
        try:
            leader = leader_fields | {"disabled": 1, "read_format": READ_TIMES | abi.FORMAT_GROUP}
            self.add(members[0] | leader, names[0])
            # Siblings are opened enabled: drivers leave disabled ones out when they check that a group fits.
            for fields, name in zip(members[1:], names[1:], strict=True):
                self.add(fields | {"read_format": READ_TIMES, "pinned": 0, "exclusive": 0}, name)
        except BaseException:
            self.close()
            raise
        self.fd = self.fds[0]

    def add(self, fields: dict[str, int], name: str) -> int:
        self.fds.append(open_event(fields, self.place, name, self.fds[0] if self.fds else -1))
        self.size += 8
        return self.fds[-1]

    def remove_last(self) -> None:
        syscalls.close(self.fds.pop())
        self.size -= 8

    def enable(self) -> None:
        syscalls.ioctl(self.fd, abi.EVENT_IOC_ENABLE)

    def disable(self) -> None:
        syscalls.ioctl(self.fd, abi.EVENT_IOC_DISABLE)

    def read(self) -> bytes:
        """A reading, always `size` bytes long."""
        if self._may_misread:  # see threads.member_fields
            words = zip(*(memoryview(self._read_once()).cast("q") for _ in range(3)), strict=True)
            return struct.pack(f"{self.size // 8}q", *(sorted(three)[1] for three in words))
        return self._read_once()

    def _read_once(self) -> bytes:
        try:
            data = syscalls.read(self.fd, self.size)
        except ChildProcessError:
            data = self._read_between_exits()
        if len(data) != self.size:
            data = self._repair(data)
        self.last_reading = data
        return data

    def _read_between_exits(self) -> bytes:
        """The kernel refuses a read while a thread's copy of the group is half built or half taken down."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.00001)
            try:
                return syscalls.read(self.fd, self.size)
            except ChildProcessError:
                pass
        raise AccessError(
            f"Task {self.place.tid} started a thread while it was being attached to. Try again."
        )

    def _repair(self, data: bytes) -> bytes:
        if not data:  # a pinned group that lost its counters stays off until it is enabled again
            self.enable()
            return self.last_reading if len(self.last_reading) == self.size else bytes(self.size)
        # An offline CPU, or on some kernels a task's exit, breaks the group up. Each member still has its count.
        self.is_broken_up = True
        counts = b"".join(syscalls.read(fd, self.size)[:8].ljust(8, b"\0") for fd in self.fds[1:])
        return data[: 8 * COUNTS + 8] + counts

    def close(self) -> None:
        while self.fds:
            syscalls.close(self.fds.pop(0))


def open_whole(
    members: Sequence[dict[str, int]], place: Place, names: Sequence[str], **leader_fields: int
) -> Group:
    """A group that nobody inherited half built. While such a child lives, the kernel refuses to read the group."""
    if not place.inherit or len(members) == 1:
        return Group(members, place, names, **leader_fields)
    with contextlib.ExitStack() as anchor, contextlib.ExitStack() as spoilt:
        # If all events are inherited, a context switch may hand the leader to a child before its siblings join.
        anchor.callback(syscalls.close, open_event(DUMMY, Place(place.tid), names[0]))
        for _ in range(_OPEN_ATTEMPTS):
            group = Group(members, place, names, **leader_fields)
            spoilt.close()  # only now: it has kept the tracepoints registered, which makes a second try quick
            spoilt.callback(group.close)
            with contextlib.suppress(ChildProcessError):
                syscalls.read(group.fd, group.size)
                spoilt.pop_all()
                return group
            if any(fields["type"] == abi.TYPE_BREAKPOINT for fields in members):  # it holds their registers
                spoilt.close()
            access.reserve_descriptors(len(members))
    raise AccessError(f"Task {place.tid} starts others too fast to be attached to. Count fewer events.")


def times_of(reading: bytes) -> tuple[int, int]:
    """A reading's enabled and running times."""
    enabled, running = struct.unpack_from("qq", reading, 8 * ENABLED)
    return enabled, running


class Rotor:
    """The sets of one rotation at one place, prepared once. The first is current."""

    def __init__(
        self,
        sets: Sequence[CounterSet],
        place: Place,
        names: Sequence[str],
        member_fields: dict[str, int] | None = None,
        **leader_fields: int,
    ) -> None:
        self.groups: list[Group] = []
        try:
            for members in sets:
                fields = [member.encoding.attr_fields() | (member_fields or {}) for member in members]
                self.groups.append(
                    open_whole(fields, place, [names[one.event] for one in members], **leader_fields)
                )
                leader_fields.pop("enable_on_exec", None)
        except BaseException:
            self.close()
            raise
        self.group = self.groups[0]
        self.first_count = COUNTS  # the word of a reading that holds the first event's count

    def switch_to(self, index: int) -> None:
        self.group.disable()
        self.turn_on(index)

    def turn_on(self, index: int) -> None:
        """The current set must be disabled."""
        self.group = self.groups[index]
        self.group.enable()

    def close(self) -> None:
        for group in self.groups:
            group.close()
