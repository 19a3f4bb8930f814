"""One thread's counters: every set prepared once, and one reading of all that are on."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pmuscope.capture.groups import Group, Rotor
from pmuscope.capture.target import OWN_THREAD
from pmuscope.capture.watchpoints import WatchpointRotor, take_turns
from pmuscope.linux import access, syscalls
from pmuscope.plan.model import Place, Plan, Rotation

# A function and its two arguments, which is quicker to call than a partial.
type Reader = tuple[Callable[[Any, Any], bytes], Any, Any]


class Part(NamedTuple):
    """Where one rotation's words lie in a reading."""

    rotation: Rotation
    place: Place
    first_word: int  # the number of members in the group, which is 0 if it had lost its counters
    first_count: int
    members: tuple[int, ...]  # that number, for each set


class Bank:
    """A turn is one set of each rotation. With no plan, the bank is closed and reads nothing.

    Groups are pinned, so the kernel never multiplexes them: either a group counts throughout, or it reads empty.
    The descriptors close with the last reference, so a thread that is in the middle of a read keeps them.
    """

    def __init__(self, plan: Plan | None) -> None:
        self.is_closed = plan is None
        self.parts: list[Part] = []
        self.words = self.turn = 0
        self._rotors: list[Rotor] = []
        self.evictions: set[Group] = set()  # of several groups; a lone one shows by an empty reading
        with contextlib.ExitStack() as opened:
            if plan:
                self._open(plan, opened)
            self.close = weakref.finalize(self, opened.pop_all().close)
        self.close.atexit = False
        sizes = [len(part.rotation.sets) for part in self.parts]
        self.turns = max(sizes, default=1)
        self._rotating = [(rotor, size) for rotor, size in zip(self._rotors, sizes, strict=True) if size > 1]
        self._readers = [self._reader(turn) for turn in range(self.turns)]
        self.reader = self._readers[0]

    def _open(self, plan: Plan, opened: contextlib.ExitStack) -> None:
        access.reserve_descriptors(plan.descriptors)
        names = [event.name for event in plan.events]
        for rotation in plan.rotations:
            for place in rotation.places:
                own = place if place.tid == -1 else replace(place, tid=OWN_THREAD)
                kind = WatchpointRotor if take_turns(rotation.sets) else Rotor
                rotor = kind(rotation.sets, own, names, pinned=1)
                opened.callback(rotor.close)
                rotor.group.enable()
                members = tuple(len(_group(rotor, index).fds) for index in range(len(rotation.sets)))
                self._rotors.append(rotor)
                self.parts.append(Part(rotation, place, self.words, self.words + rotor.first_count, members))
                self.words += _size(rotor) // 8

    def _reader(self, turn: int) -> Reader:
        groups = [(_group(rotor, turn), _size(rotor)) for rotor in self._rotors]
        if len(groups) == 1:
            return syscalls.read, groups[0][0].fd, groups[0][0].size
        return _read_all, groups, self.evictions

    def read(self) -> bytes:
        read, source, size = self.reader
        return read(source, size)

    def switch_to(self, turn: int) -> None:
        for rotor, size in self._rotating:
            rotor.switch_to(turn % size)
        self.turn, self.reader = turn, self._readers[turn]

    def revive(self) -> None:
        """A pinned group that lost its counters stays off until it is enabled again."""
        self.evictions.clear()
        for rotor in self._rotors:
            rotor.group.enable()


def _group(rotor: Rotor, turn: int) -> Group:
    return rotor.groups[turn % len(rotor.groups)]


def _size(rotor: Rotor) -> int:
    return max(group.size for group in rotor.groups)


def _read_all(groups: Sequence[tuple[Group, int]], evictions: set[Group]) -> bytes:
    reading = b""
    for group, size in groups:
        part = syscalls.read(group.fd, size)
        if not part:
            evictions.add(group)
        reading += part.ljust(size, b"\0")
    return reading


CLOSED = Bank(None)
