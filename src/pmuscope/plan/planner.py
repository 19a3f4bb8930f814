"""From events and places to a plan: sets for each PMU, and an engine for each rotation."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from pmuscope.durations import MS, US, format_duration
from pmuscope.errors import EventError, PmuscopeError
from pmuscope.events.model import Event
from pmuscope.events.pmus import Pmu
from pmuscope.plan.model import CounterSet, EngineName, Member, Place, Plan, Rotation
from pmuscope.plan.packing import Atom, pack

DEFAULT_SLICE_NS = 1 * MS
SHORTEST_SLICE_NS = 100 * US
MOST_SWITCHED_PLACES = 4  # beyond this, rotating from Python costs more than its better schedule is worth
_SHORTEST_LOOP_INTERVAL_NS = 10 * MS
_LARGEST_GROUP = 2000  # a group's read may not exceed 16 KiB


class Budget(Protocol):
    def fits(self, pmu: Pmu, members: CounterSet) -> bool:
        """Whether these events count at the same time."""

    def why_unfit(self, pmu: Pmu, members: CounterSet) -> str:
        """Why they do not."""


@dataclass(frozen=True)
class Wishes:
    """What the user asked of the plan."""

    slice_ns: int | None = None
    counters: int | None = None
    engine: str | None = None
    resolution_ns: int | None = DEFAULT_SLICE_NS  # the finest timeline wanted; None for totals only


def make_plan(
    events: Sequence[Event],
    places_of: Callable[[Pmu], tuple[Place, ...]],
    budget: Budget,
    wishes: Wishes,
    shortest_timer_ns: int = SHORTEST_SLICE_NS,
) -> Plan:
    if wishes.slice_ns and wishes.slice_ns < SHORTEST_SLICE_NS:
        raise PmuscopeError(
            f"The shortest slice is {format_duration(SHORTEST_SLICE_NS)}. Give a longer --slice."
        )
    if wishes.counters is not None and wishes.counters < 1:
        raise PmuscopeError("--counters must be at least 1.")
    plan = Plan(list(events), [], wishes.slice_ns or DEFAULT_SLICE_NS, wishes.slice_ns is not None)
    rotations = [one for one in _Packer(plan, places_of, budget, wishes.counters).rotations() if one.places]
    if wishes.resolution_ns and not wishes.slice_ns:
        finest = max(wishes.resolution_ns, SHORTEST_SLICE_NS)
        plan.slice_ns = min(finest, DEFAULT_SLICE_NS) if any(one.rotates for one in rotations) else finest
    switched_places = sum(len(one.places) for one in rotations if one.rotates)
    for rotation in rotations:
        engine, why = _choose_engine(rotation, plan, wishes, switched_places, shortest_timer_ns)
        slot_ns = _kernel_slot_ns(rotation.pmu, plan) if engine == "ring" and rotation.rotates else None
        plan.rotations.append(replace(rotation, engine=engine, why=why, slot_ns=slot_ns))
    counted = {member.event for one in plan.rotations for members in one.sets for member in members}
    for index, event in enumerate(plan.events):
        if index not in counted and not event.why_missing:
            plan.events[index] = replace(event, why_missing="its PMU serves none of the chosen CPUs")
    return plan


def spare_cpus(plan: Plan, spared: frozenset[int]) -> None:
    """Keep timers and switches away from these CPUs: their events are read once, at the end."""
    rotations = []
    for rotation in plan.rotations:
        quiet = tuple(place for place in rotation.places if place.cpu in spared and place.tid == -1)
        if rotation.engine == "read" or not quiet or (rotation.rotates and rotation.pmu.is_breakpoint):
            rotations.append(rotation)
            continue
        if others := tuple(place for place in rotation.places if place not in quiet):
            rotations.append(replace(rotation, places=others))
        alone = replace(rotation, places=quiet, engine="read", why="these CPUs are isolated", slot_ns=None)
        rotations += [replace(alone, sets=(one,), shares_counters=rotation.rotates) for one in rotation.sets]
        note = (
            "Isolated and nohz_full CPUs get totals but no timeline. Name them with -C to give them a timer."
        )
        plan.notes += [note] * (note not in plan.notes)
    plan.rotations = rotations


def _choose_engine(
    rotation: Rotation, plan: Plan, wishes: Wishes, switched_places: int, shortest_timer_ns: int
) -> tuple[EngineName, str]:
    if any(member.encoding.gpu_frequency == "xe" for members in rotation.sets for member in members):
        return "switch", "xe gives its frequency only at the moment of each read"
    if not (rotation.rotates or wishes.resolution_ns or wishes.slice_ns or wishes.engine):
        return "read", "only totals are wanted and nothing rotates"
    obstacle = None
    if rotation.places[0].tid != -1:
        obstacle = "a ring cannot follow a task's threads"
    elif rotation.rotates and rotation.pmu.is_breakpoint:
        obstacle = "the kernel does not rotate watchpoints"
    elif rotation.rotates and wishes.counters == max(map(len, rotation.sets)):
        obstacle = "the kernel would use more counters than --counters allows"
    elif rotation.rotates and rotation.pmu.is_software:
        obstacle = "the kernel does not rotate software events"
    elif plan.slice_ns < shortest_timer_ns:
        obstacle = "kernel.perf_event_max_sample_rate is too low for a timer this fast"
    if obstacle and wishes.engine == "ring":
        raise PmuscopeError(
            f"The ring engine cannot count {rotation.pmu.name} here: {obstacle}. Drop --engine."
        )
    if obstacle:
        return "switch", obstacle
    if wishes.engine:
        return "ring" if wishes.engine == "ring" else "switch", "--engine chose it"
    if rotation.rotates and switched_places <= MOST_SWITCHED_PLACES:
        return "switch", "there are few enough places for the adaptive schedule"
    if not rotation.rotates and plan.slice_ns >= _SHORTEST_LOOP_INTERVAL_NS:
        return "switch", "slices this long need no timer on each CPU"
    return "ring", "the kernel rotates and reads, with no Python per slice" if rotation.rotates else (
        "the kernel reads, with no Python per slice"
    )


def _kernel_slot_ns(pmu: Pmu, plan: Plan) -> int:
    current_ns = int(pmu.read("perf_event_mux_interval_ms") or 4) * MS
    return min(current_ns, max(plan.slice_ns // MS, 1) * MS) if plan.slice_is_explicit else current_ns


@dataclass
class _Packer:
    """Divides events among PMUs and packs each PMU's share. Events that cannot run are marked in the plan."""

    plan: Plan
    places_of: Callable[[Pmu], tuple[Place, ...]]
    budget: Budget
    counters: int | None

    def __post_init__(self) -> None:
        self._tried: dict[Hashable, bool] = {}

    def rotations(self) -> Iterator[Rotation]:
        always_on: list[Member] = []
        for pmu, atoms in self._atoms_by_pmu().items():
            members = [member for atom in atoms for member in atom.members]
            if pmu.is_software and len(members) <= (self.counters or len(members)):
                always_on += self._usable(members)
            elif self.places_of(pmu):
                yield from self._pack(pmu, atoms)
        # Software events always fit, so one group keeps every {group} simultaneous for the cost of one read.
        always_on.sort(key=lambda member: member.event)
        for chunk in itertools.batched(always_on, _LARGEST_GROUP, strict=False):
            yield Rotation(chunk[0].encoding.pmu, (chunk,), self.places_of(chunk[0].encoding.pmu))

    def _atoms_by_pmu(self) -> dict[Pmu, list[Atom]]:
        groups: dict[Hashable, list[Member]] = {}
        for index, event in enumerate(self.plan.events):
            key = ("alone", index) if event.group is None else event.group
            groups.setdefault(key, []).extend(Member(index, encoding) for encoding in event.encodings)
        atoms: dict[Pmu, list[Atom]] = {}
        for members in filter(None, groups.values()):
            weak = len(members) == 1 or self.plan.events[members[0].event].weak
            pmus = list(dict.fromkeys(member.encoding.pmu for member in members))
            hardware = [pmu for pmu in pmus if not pmu.is_software]
            # A group holds one hardware PMU. Software members join it unless that would count them twice.
            if not weak and (not hardware or (len(hardware) == 1 and hardware[0].is_core)):
                usable = [one for one in members if not one.encoding.pmu.is_software or self._usable([one])]
                atoms.setdefault((hardware or pmus)[0], []).append(Atom(tuple(usable), weak))
                continue
            for pmu in pmus:
                own = tuple(member for member in members if member.encoding.pmu is pmu)
                atoms.setdefault(pmu, []).append(Atom(own, weak))
        return atoms

    def _usable(self, members: list[Member]) -> list[Member]:
        return [
            one
            for one in members
            if self._runs(one.encoding.pmu, (one,)) or self._drop(one.encoding.pmu, one)
        ]

    def _drop(self, pmu: Pmu, member: Member) -> bool:
        event = self.plan.events[member.event]
        why = (
            self.budget.why_unfit(pmu, (member,)) or "the events that stay on all the time hold its counter."
        )
        others = tuple(encoding for encoding in event.encodings if encoding is not member.encoding)
        if others:
            self.plan.notes.append(f"{event.name} is not counted on {pmu.name}: {why}")
        self.plan.events[member.event] = replace(event, encodings=others, why_missing="" if others else why)
        return False

    def _runs(self, pmu: Pmu, members: CounterSet) -> bool:
        # Units of one family are alike, so one trial answers for all of them.
        kind = pmu.name if pmu.is_core else (pmu.family, pmu.identifier)
        shapes = (
            (one.config, one.config1, one.config2, one.config3, one.flags, one.bp_type) for _, one in members
        )
        types = tuple(None if one.type == pmu.type else one.type for _, one in members)
        key = (kind, types, *shapes)
        if key not in self._tried:
            self._tried[key] = self.budget.fits(pmu, members)
        return self._tried[key]

    def _pack(self, pmu: Pmu, atoms: list[Atom]) -> Iterator[Rotation]:
        def fits(members: CounterSet) -> bool:
            used = sum(pmu.is_software or not member.encoding.pmu.is_software for member in members)
            return used <= min(self.counters or used, _LARGEST_GROUP) and self._runs(pmu, members)

        packing = pack(atoms, fits)
        for member in packing.unfit:
            self._drop(pmu, member)
        for members in packing.split:
            names = ",".join(self.plan.events[member.event].name for member in members)
            note = f"{{{names}}} does not run as one group, so it was split."
            self.plan.notes += [note] * (note not in self.plan.notes)
        modifiers = {member.encoding.flags for members in packing.sets for member in members}
        if pmu.is_breakpoint and len(packing.sets) > 1 and len(modifiers) > 1:
            raise EventError("Watchpoints that take turns must have the same modifiers. Make them equal.")
        if packing.resident:
            yield Rotation(pmu, (packing.resident,), self.places_of(pmu), pinned=True)
        if packing.sets:
            yield Rotation(pmu, tuple(packing.sets), self.places_of(pmu))
