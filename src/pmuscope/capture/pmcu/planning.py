"""What `--engine pmcu` will count, where, and in which sets."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

from pmuscope.capture.pmcu import stream
from pmuscope.capture.pmcu.unit import Unit, find_units
from pmuscope.capture.request import Request
from pmuscope.durations import MS, format_duration
from pmuscope.errors import EventError, PmuscopeError
from pmuscope.events import generic
from pmuscope.events.model import Encoding, Event
from pmuscope.events.resolver import Resolver
from pmuscope.linux import abi
from pmuscope.plan.model import CounterSet, Member
from pmuscope.plan.packing import Atom, pack
from pmuscope.recording.layout import MetricInfo
lazy from pmuscope.events.metrics import resolve_metrics

LONGEST_PERIOD_MS = 85_899
_LARGEST_ID = 0xFFFF
# The ids that the kernel's arm_pmuv3 driver gives to the generic events.
_GENERIC_IDS = {
    "cycles": 0x11,
    "instructions": 0x08,
    "cache-references": 0x04,
    "cache-misses": 0x03,
    "branches": 0x21,
    "branch-misses": 0x10,
    "bus-cycles": 0x1D,
    "stalled-cycles-frontend": 0x23,
    "stalled-cycles-backend": 0x24,
    "L1-dcache-loads": 0x04,
    "L1-dcache-load-misses": 0x03,
    "L1-icache-loads": 0x14,
    "L1-icache-load-misses": 0x01,
    "LLC-loads": 0x36,
    "LLC-load-misses": 0x37,
    "dTLB-loads": 0x25,
    "dTLB-load-misses": 0x05,
    "iTLB-loads": 0x26,
    "iTLB-load-misses": 0x02,
    "branch-loads": 0x12,
    "branch-load-misses": 0x10,
}
_ID_OF_CODE = {generic.USUAL[name]: id for name, id in _GENERIC_IDS.items()}


@dataclass(frozen=True)
class Schedule:
    """A unit's event list. `members` has None where it is padded, to keep a group in one subsample."""

    members: list[Member | None]
    counters: int
    cycles: int | None  # the event that the cycle counter stands for

    @property
    def ids(self) -> list[int]:
        return [member.encoding.config if member else stream.PADDING_EVENT for member in self.members]

    @property
    def sets(self) -> list[CounterSet]:
        starts = range(0, len(self.members), self.counters)
        return [tuple(filter(None, self.members[start : start + self.counters])) for start in starts]


@dataclass(frozen=True)
class Work:
    """Everything that can be settled before the units are tried."""

    request: Request
    events: list[Event]
    metrics: list[MetricInfo]
    members: CounterSet
    units: list[Unit]
    core_types: dict[int, int]  # the type of each online CPU's core PMU
    period_ms: int

    @classmethod
    def of(cls, event_lists: list[str], metric_lists: list[str], request: Request) -> Work:
        target, resolver = request.target, Resolver(request.sysfs)
        if target.pids or target.tids or target.cgroups:
            raise PmuscopeError("The PMCU counts whole CPUs. Use -a or -C, and then `report --by pid`.")
        units = [
            unit for unit in find_units(resolver.pmus) if not target.cpus or set(unit.cpus) & set(target.cpus)
        ]
        if not units:
            raise PmuscopeError("No PMCU watches those CPUs. Leave out -C to count on all that are watched.")
        events: list[Event] = resolver.resolve_text(*event_lists)
        metrics: list[MetricInfo] = []
        if metric_lists:
            events, metrics = resolve_metrics(metric_lists, resolver, events)
        members = tuple(
            Member(index, _encoding(event)) for index, event in enumerate(events) if event.encodings
        )
        if not members:
            why = f" {events[0].name}: {events[0].why_missing}." if events else ""
            raise EventError(
                f"The PMCU has nothing to count.{why} Name core events with -e, or metrics with -M."
            )
        online = request.sysfs.online_cpus()
        types = {
            cpu: core.type for core in resolver.pmus.cores for cpu in core.cpus or online if cpu in online
        }
        return cls(request, events, metrics, members, units, types, _period_ms(request.wishes.slice_ns))

    def schedule(self, counters: int = stream.MOST_COUNTERS, *, compatible: bool = False) -> Schedule:
        """`cycles` takes the cycle counter, which is always on, unless a group or the mode rules that out."""
        spare = not compatible and len(self.members) > 1
        cycles = next((member.event for member in self.members if spare and self._is_cycles(member)), None)
        members = [member for member in self.members if member.event != cycles]
        size = min(counters, self.request.wishes.counters or counters)
        groups: dict[object, CounterSet] = {}
        for member in members:
            group = self.events[member.event].group
            key = member if group is None else group
            groups[key] = (*groups.get(key, ()), member)
        most = stream.MOST_EVENTS // counters * size
        if len(members) > most:
            raise EventError(
                f"The PMCU takes at most {most} events, and these are {len(members)}. Split the run."
            )
        sets = pack([Atom(group) for group in groups.values()], lambda some: len(some) <= size).sets
        if len(sets) * counters > stream.MOST_EVENTS:  # no room for the padding that keeps groups whole
            sets = list(itertools.batched(members, size, strict=False))
        width = counters if len(sets) > 1 else len(sets[0])
        return Schedule(
            [one for some in sets for one in [*some, *[None] * (width - len(some))]], width, cycles
        )

    def describe(self, schedule: Schedule) -> list[dict[str, Any]]:
        always_on = tuple(member for member in self.members if member.event == schedule.cycles)
        return [
            {
                "pmu": unit.pmu.name,
                "cpus": list(unit.cpus),
                "engine": "pmcu",
                "why": "the unit switches and reads the counters in hardware",
                "events": [
                    {"name": self.events[event].name, "pmu": encoding.pmu.name, **encoding.attr_fields()}
                    for event, encoding in members + always_on
                ],
            }
            for unit in self.units
            for members in schedule.sets
        ]

    def _is_cycles(self, member: Member) -> bool:
        event = self.events[member.event]
        code = (event.encodings[0].type, event.encodings[0].config)
        return code == generic.USUAL["cycles"] and event.group is None


def _encoding(event: Event) -> Encoding:
    """The event as the unit takes it: a bare 16-bit id."""
    first = event.encodings[0]
    if not first.pmu.is_core:
        raise EventError(
            f"The PMCU counts core events only, and {event.name} is of {first.pmu.name}. Leave it out."
        )
    if first.flags or first.config1 or first.config2 or first.config3:
        raise EventError(
            f"The PMCU takes bare event ids, so {event.name} cannot have modifiers or further terms."
        )
    id: int | None = first.config
    if first.type in (abi.TYPE_HARDWARE, abi.TYPE_HW_CACHE):
        id = _ID_OF_CODE.get((first.type, first.config & 0xFFFF_FFFF))
    if id is None or id > _LARGEST_ID or id == stream.PADDING_EVENT:
        raise EventError(f"{event.name} has no 16-bit id that the PMCU can count. Give one, as in r11.")
    return replace(first, type=abi.TYPE_RAW, config=id, fixed=False)


def _period_ms(slice_ns: int | None) -> int:
    period_ms, rest = divmod(slice_ns or MS, MS)
    if rest or not 1 <= period_ms <= LONGEST_PERIOD_MS:
        raise PmuscopeError(
            f"The PMCU cannot switch every {format_duration(slice_ns or 0)}. "
            f"Give --slice in whole milliseconds, from 1 to {LONGEST_PERIOD_MS:,}."
        )
    return period_ms
