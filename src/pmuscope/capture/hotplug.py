"""Noticing CPUs that go offline or come back. The kernel leaves a CPU's events dead when it returns."""

import contextlib
from collections.abc import Iterable
from time import monotonic_ns
from typing import NamedTuple

from pmuscope.capture.engine import NEVER
from pmuscope.capture.groups import DUMMY, Group, OpenError, times_of
from pmuscope.events.pmus import Pmu
from pmuscope.linux import access
from pmuscope.linux.sysfs import Sysfs
from pmuscope.plan.model import Place, Rotation


class Departures(NamedTuple):
    """The CPUs that went offline, each with the time, and the uncore units that had no other CPU to move to."""

    cpus: dict[int, int]
    lost_units: set[tuple[str, Place]]

    def stopped_ns(self, pmu: Pmu, place: Place) -> int:
        """When the events at a place stopped for good, or NEVER."""
        if not pmu.is_uncore:
            return self.cpus.get(place.cpu, NEVER)
        return max(self.cpus.values()) if (pmu.name, place) in self.lost_units else NEVER


class UnitWatch:
    """Keeps a disabled group on each uncore unit. It moves with the unit's events, or else is broken up with them."""

    def __init__(self) -> None:
        self._sentinels: dict[tuple[str, Place], Group] = {}

    def add(self, rotations: Iterable[Rotation]) -> None:
        for rotation in rotations:
            for place in rotation.places if rotation.pmu.is_uncore else ():
                if (rotation.pmu.name, place) not in self._sentinels:
                    fields = rotation.sets[0][0].encoding.attr_fields()
                    with contextlib.suppress(OpenError):  # its CPU has just gone offline
                        self._sentinels[rotation.pmu.name, place] = Group(
                            [DUMMY, fields], place, ["a unit"] * 2
                        )

    def count(self, pmu: Pmu) -> int:
        return sum(name == pmu.name for name, _ in self._sentinels)

    def losses(self) -> set[tuple[str, Place]]:
        """The units that have stopped since the last call."""
        for group in self._sentinels.values():
            group.read()
        lost = {unit for unit, group in self._sentinels.items() if group.is_broken_up}
        for unit in lost:
            self._sentinels.pop(unit).close()
        return lost

    def close(self) -> None:
        for group in self._sentinels.values():
            group.close()


class CpuWatch:
    """Keeps a group on each CPU. Going offline breaks it up and stops its clock, however briefly the CPU was away."""

    def __init__(self, cpus: Iterable[int], chosen: tuple[int, ...], ignored: frozenset[int]) -> None:
        self._chosen, self._ignored = chosen, ignored
        self._sentinels: dict[int, tuple[Group, int]] = {}
        watched = set(cpus) - ignored
        access.reserve_descriptors(2 * len(watched))
        for cpu in watched:
            self._watch(cpu)

    def _watch(self, cpu: int) -> None:
        with contextlib.suppress(OpenError):  # it has just gone offline
            group = Group([DUMMY, DUMMY], Place(cpu=cpu), ["a clock"] * 2)
            group.enable()
            self._sentinels[cpu] = (group, monotonic_ns())

    def departures(self) -> dict[int, int]:
        """The CPUs that have gone offline since the last call, each with the time at which it went."""
        departed = {}
        for cpu, (group, since_ns) in list(self._sentinels.items()):
            enabled_ns, _ = times_of(group.read())
            if group.is_broken_up:
                departed[cpu] = since_ns + enabled_ns
                self._sentinels.pop(cpu)[0].close()
        return departed

    def arrivals(self) -> set[int]:
        """The CPUs that have come online since the last call."""
        online = set(Sysfs().online_cpus())
        new = (online & set(self._chosen or online)) - self._ignored - set(self._sentinels)
        for cpu in new:
            self._watch(cpu)
        return new & set(self._sentinels)

    def close(self) -> None:
        for group, _ in self._sentinels.values():
            group.close()
