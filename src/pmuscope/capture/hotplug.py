"""Noticing CPUs that go offline or come back. The kernel leaves a CPU's events dead when it returns."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from time import monotonic_ns

from pmuscope.capture.groups import DUMMY, Group, OpenError, times_of
from pmuscope.linux import access
from pmuscope.linux.sysfs import Sysfs
from pmuscope.plan.model import Place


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
