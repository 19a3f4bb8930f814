"""Counter budgets by trial on the running kernel, which has the last word."""

import contextlib
import errno
import functools
import os
from collections.abc import Iterator

from pmuscope.capture.groups import COUNTS, Group, OpenError, times_of
from pmuscope.capture.target import OWN_THREAD, Places
from pmuscope.events.model import Encoding
from pmuscope.events.pmus import Pmu
from pmuscope.linux import abi, access
from pmuscope.plan.model import CounterSet, Place

PRETENDED_PMU = "the core PMU accepts events but counts nothing: the hypervisor only pretends to have one"
_NOT_ABOUT_THE_EVENT = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class TrialBudget:
    """An open that succeeds proves nothing, so a trial also checks that running time advances."""

    def __init__(self, places: Places) -> None:
        self._places = places
        self._may_watch_cpus = not access.try_open(-1, places.cpus[0])
        self._largest_everywhere: dict[str, int] = {}
        self._trial_places = functools.cache(self._find_places)

    def fits(self, pmu: Pmu, members: CounterSet) -> bool:
        # Someone may hold counters on only some CPUs, so each new size of set is tried on all of them.
        is_new_size = len(members) > self._largest_everywhere.get(pmu.name, 0)
        return not self.why_unfit(pmu, members, everywhere=is_new_size)

    def why_unfit(self, pmu: Pmu, members: CounterSet, *, everywhere: bool = True) -> str:
        # Closing a tracepoint takes milliseconds, and it needs no counter.
        members = tuple(member for member in members if member.encoding.type != abi.TYPE_TRACEPOINT)
        if not members:
            return ""
        if pmu.is_breakpoint:  # each cgroup's watchpoints hold registers of their own
            members *= len(set(self._places.target.cgroups)) or 1
        places = self._trial_places(pmu)
        if pmu.is_software or not everywhere:
            places = places[:1]
        for place in places:
            with _running_on(place.only_on) if place.only_on else contextlib.nullcontext():
                if why := _try(members, place):
                    return why
        self._largest_everywhere[pmu.name] = max(len(members), self._largest_everywhere.get(pmu.name, 0))
        return ""

    def _find_places(self, pmu: Pmu) -> list[Place]:
        cpus = tuple(cpu for cpu in self._places.cpus if pmu.cpus is None or cpu in pmu.cpus)
        if pmu.is_uncore or not self._places.target.watches_tasks:
            cpus = tuple(dict.fromkeys(place.cpu for place in self._places.of(pmu)))
        elif not (pmu.is_core and self._may_watch_cpus):
            return [Place(OWN_THREAD, only_on=cpus if pmu.cpus else ())]
        return [
            Place(cpu=cpu) for cpu in [cpu for cpu in cpus if cpu not in self._places.spared_cpus] or cpus
        ]


def only_pretends(cycles: Encoding) -> bool:
    """Whether this thread's cycles stay at 0 while they run. Some hypervisors accept every event and count none."""
    with (
        contextlib.suppress(OpenError),
        contextlib.closing(Group([cycles.attr_fields()], Place(OWN_THREAD), ["cycles"])) as group,
    ):
        group.enable()
        sum(range(1000))
        reading = group.read()
        return times_of(reading)[1] > 0 and not any(reading[8 * COUNTS :])
    return False


def _try(members: CounterSet, place: Place) -> str:
    fields = [member.encoding.attr_fields() for member in members]
    try:
        # Pinned, it goes on at once or not at all. Otherwise it would queue behind others' flexible groups.
        group = Group(fields, place, ["an event"] * len(fields), pinned=1)
    except OpenError as error:
        if error.errno in _NOT_ABOUT_THE_EVENT:
            raise
        if error.errno == errno.EINVAL and members[0].encoding.pmu.is_breakpoint:
            return (
                "a watchpoint's address must be a multiple of its length, and x86 cannot watch reads alone."
            )
        return error.cause
    with contextlib.closing(group):
        group.enable()
        if times_of(group.read())[1] > 0:
            return ""
    return "it never got a counter: pinned events, such as another profiler's, hold them all."


@contextlib.contextmanager
def _running_on(cpus: tuple[int, ...]) -> Iterator[None]:
    """Move this thread to the kind of core that is being tried."""
    before = os.sched_getaffinity(0)
    moved = not before <= set(cpus)
    if moved:
        with contextlib.suppress(OSError):  # outside this cpuset, so the target cannot run there either
            os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        if moved:
            os.sched_setaffinity(0, before)
