"""Keeping the kernel's rotation from falling into step with a periodic program.

The kernel rotates in strict order on a fixed timer, so a program with a matching period would always show a set
the same phase, and nothing in the data would reveal it. A spacer is a spare copy of a set. While it is disabled it
drifts to the head of the kernel's queue. Enabling it for an instant ends the current slot without moving the
queue on, which delays the whole rotation by one slot.
"""

import contextlib
import random
from collections.abc import Sequence

from pmuscope.capture.groups import Group
from pmuscope.durations import MS
from pmuscope.plan.model import Rotation

SHIFT_INTERVAL_NS = 40 * MS
SHIFT_CHANCE = 0.6


class Spacers:
    def __init__(self, rotations: Sequence[Rotation], resources: contextlib.ExitStack) -> None:
        self._groups = []
        self._due_ns = 0
        for rotation in rotations:
            fields = [member.encoding.attr_fields() for member in max(rotation.sets, key=len)]
            for place in rotation.places if rotation.rotates else ():
                self._groups.append(Group(fields, place, ["a spare set"] * len(fields)))
                resources.callback(self._groups[-1].close)

    def shift_some(self, now_ns: int) -> None:
        if now_ns >= self._due_ns:
            self._due_ns = now_ns + SHIFT_INTERVAL_NS
            for group in self._groups:
                if random.random() < SHIFT_CHANCE:
                    group.enable()
                    group.disable()
