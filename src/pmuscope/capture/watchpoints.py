"""Rotating watchpoints. Each holds a debug register once it is opened, so the same few are reprogrammed."""

import errno
import time
from collections.abc import Sequence

from pmuscope.capture.groups import COUNTS, DUMMY, READ_TIMES, Group, Rotor, open_whole
from pmuscope.linux import abi, syscalls
from pmuscope.plan.model import CounterSet, Place


def take_turns(sets: Sequence[CounterSet]) -> bool:
    return len(sets) > 1 and sets[0][0].encoding.pmu.is_breakpoint


def _attrs(sets: Sequence[CounterSet], place: Place, **as_opened: int) -> list[list[bytes]]:
    """For each set, what each register is to watch. The kernel wants every other field to be as it was."""
    widest = max(sets, key=len)
    fixed = {"inherit": place.inherit, "use_clockid": 1, "clockid": time.CLOCK_MONOTONIC} | as_opened
    return [
        [
            bytes(abi.make_attr(**member.encoding.attr_fields() | fixed | {"disabled": at >= len(members)}))
            for at, member in enumerate(members + widest[len(members) :])
        ]
        for members in sets
    ]


class WatchpointRotor(Rotor):
    """One group, for a thread that switches its own."""

    def __init__(
        self, sets: Sequence[CounterSet], place: Place, names: Sequence[str], **leader_fields: int
    ) -> None:
        widest = max(sets, key=len)
        self._attrs = _attrs(sets, place, read_format=READ_TIMES)
        fields = [DUMMY, *(member.encoding.attr_fields() for member in widest)]
        self.group = open_whole(
            fields, place, ["watchpoints", *(names[one.event] for one in widest)], **leader_fields
        )
        self.groups = [self.group]
        self.first_count = COUNTS + 1
        self._program(0)

    def _program(self, index: int) -> None:
        for fd, attr in zip(self.group.fds[1:], self._attrs[index], strict=True):
            syscalls.ioctl(fd, abi.EVENT_IOC_MODIFY_ATTRIBUTES, attr)

    def turn_on(self, index: int) -> None:
        self._program(index)
        self.group.enable()


class Registers:
    """Separate events that are read like a group, for a program that runs on while they are switched.

    They are switched one at a time. Freed of all its traps at once, a busy program would race ahead unseen.
    """

    first_count = COUNTS

    def __init__(
        self, sets: Sequence[CounterSet], place: Place, names: Sequence[str], enable_on_exec: int
    ) -> None:
        read_format = READ_TIMES | abi.FORMAT_GROUP
        self._attrs = _attrs(sets, place, read_format=read_format)
        self._attrs_before_exec = _attrs(sets, place, read_format=read_format, enable_on_exec=1)
        self._first_size = len(sets[0])
        self.group = self
        self.groups: list[Group] = []
        try:
            for at, member in enumerate(sets[0] + max(sets, key=len)[self._first_size :]):
                on_exec = enable_on_exec and at < self._first_size
                fields = [member.encoding.attr_fields()]
                self.groups.append(Group(fields, place, [names[member.event]], enable_on_exec=on_exec))
        except BaseException:
            self.close()
            raise

    def enable(self) -> None:
        for register in self.groups[: self._first_size]:
            register.enable()

    def disable(self) -> None:
        for register in self.groups:
            register.disable()

    def read(self) -> bytes:
        return _as_one([register.read() for register in self.groups])

    def switch_to(self, index: int) -> bytes:
        """Returns the reading that ends one turn and begins the next."""
        readings = []
        for at, register in enumerate(self.groups):
            register.disable()
            readings.append(register.read())
            self._program(register.fd, self._attrs[index][at], self._attrs_before_exec[index][at])
        return _as_one(readings)

    @staticmethod
    def _program(fd: int, attr: bytes, before_exec: bytes) -> None:
        """The kernel clears `enable_on_exec` at the exec, which may come at any moment up to the last try."""
        for attempt in (attr, before_exec):
            try:
                syscalls.ioctl(fd, abi.EVENT_IOC_MODIFY_ATTRIBUTES, attempt)
                return
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
        syscalls.ioctl(fd, abi.EVENT_IOC_MODIFY_ATTRIBUTES, attr)

    def close(self) -> None:
        for register in self.groups:
            register.close()


def _as_one(readings: list[bytes]) -> bytes:
    """The first register is in every set, so its times serve for all."""
    return readings[0] + b"".join(reading[8 * COUNTS :] for reading in readings[1:])
