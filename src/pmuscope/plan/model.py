"""A plan: which events count together, where, and by which engine."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pmuscope.events.model import Encoding, Event
from pmuscope.events.pmus import Pmu
from pmuscope.recording.layout import Key, MetricInfo

# "read" takes one reading at each end of the run.
type EngineName = Literal["ring", "switch", "read"]


class Member(NamedTuple):
    event: int  # index into Plan.events
    encoding: Encoding


type CounterSet = tuple[Member, ...]


@dataclass(frozen=True)
class Place:
    """Where one copy of a set is opened: a task, a CPU, or a cgroup on a CPU."""

    tid: int = -1
    cpu: int = -1
    cgroup_directory: str | None = None
    inherit: bool = False
    only_on: tuple[int, ...] = ()  # a task that is counted only while it runs on these CPUs
    keys: tuple[tuple[str, Key], ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class Rotation:
    """The sets that take turns on one PMU. A single set is always on."""

    pmu: Pmu
    sets: tuple[CounterSet, ...]
    places: tuple[Place, ...]
    engine: EngineName = "read"
    why: str = ""
    slot_ns: int | None = None  # how long a set stays on, where the kernel rotates
    pinned: bool = False
    trap_ns: int = 0  # how long each hit of a watchpoint holds the program up
    shares_counters: bool = False  # the kernel multiplexes it with other rotations of this plan

    @property
    def rotates(self) -> bool:
        return len(self.sets) > 1

    @property
    def descriptors(self) -> int:
        sizes = [len(members) for members in self.sets]
        if self.engine == "ring":
            return (sum(sizes) + 2 * len(sizes) + 1 + max(sizes) * self.rotates) * len(self.places)
        counters = max(sizes) + 1 if self.pmu.is_breakpoint else sum(sizes)
        return sum(counters + (len(place.only_on) or self.rotates or self.pinned) for place in self.places)


@dataclass
class Plan:
    events: list[Event]
    rotations: list[Rotation]
    slice_ns: int
    slice_is_explicit: bool = False
    metrics: list[MetricInfo] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def is_sliced(self) -> bool:
        return any(rotation.engine != "read" for rotation in self.rotations)

    @property
    def revisit_ns(self) -> int:
        """The mean time from one turn of a set to its next, in the longest rotation."""
        rotating = (rotation for rotation in self.rotations if rotation.rotates)
        return max(
            (len(one.sets) * (one.slot_ns or self.slice_ns) for one in rotating), default=self.slice_ns
        )

    @property
    def descriptors(self) -> int:
        return sum(rotation.descriptors for rotation in self.rotations)
