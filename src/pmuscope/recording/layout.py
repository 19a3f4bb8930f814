"""What slices refer to: events, sets, channels, and the facts about a run."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Protocol, runtime_checkable

from pmuscope.recording.slices import Slices

type Key = int | str
NO_THREAD = -1  # the `thread` of a channel of zeros, which only says that time was watched


@dataclass(frozen=True)
class EventInfo:
    """How to present one event's raw values."""

    name: str  # as the user wrote it; two events may share one
    unit: str = ""
    scale: float = 1.0
    level: bool = False  # a reading such as a temperature: averaged over time, never added up
    hidden: bool = False  # counted only because a metric needs it
    note: str = ""  # a label such as "user space only"
    why_missing: str = ""  # known in advance never to count
    hit_cost_ns: int = 0  # the most that counting one occurrence holds the program up


@dataclass(frozen=True)
class MetricInfo:
    """A formula over events, complete in itself so that a recording opens without a catalog."""

    name: str
    formula: str  # perf's MetricExpr language; each name is an EventInfo.name or duration_time
    unit: str = ""
    scale: float = 1.0
    note: str = ""


@dataclass
class Layout:
    """The tables that slices index. They only ever grow, and may grow while slices are being produced.

    A channel is one place where a set counts, described by open-ended keys: `pmu`, `cpu`, `thread`, `pid`,
    `comm`, `cgroup`, `region`, `context`, `device`, `host`. `topology` adds keys such as `core` and `socket`
    to a channel with a `cpu`, unless it has its own. An event is counted once per channel, and its total is
    the sum over channels.

    Two keys are not for grouping. `spans` lists the topology keys ("core cluster") of which an uncore unit
    serves several values, so that it has none. `restates` is the index of a channel whose counts this one
    and others split up by thread; they take its place when grouping by thread or pid, and are otherwise ignored.

    A region's channel has `within`, the name of the region around it, if it was nested. That one has its counts
    too, so it is ignored unless grouping by region.
    """

    start_ns: int = 0  # when the run began, on the slices' clock (CLOCK_MONOTONIC when live)
    wall_start_ns: int | None = None  # the same instant as Unix time
    events: list[EventInfo] = field(default_factory=list)
    sets: list[tuple[int, ...]] = field(default_factory=list)  # indexes into events
    channels: list[dict[str, Key]] = field(default_factory=list)
    metrics: list[MetricInfo] = field(default_factory=list)
    topology: dict[int, dict[str, Key]] = field(default_factory=dict)
    about: dict[str, Any] = field(default_factory=dict)  # JSON values: host, target, plan, source
    _channel_ids: dict[frozenset[tuple[str, Key]], int] = field(
        default_factory=dict, repr=False, compare=False
    )

    def add_event(self, event: EventInfo) -> int:
        self.events.append(event)
        return len(self.events) - 1

    def add_set(self, events: Iterable[int]) -> int:
        self.sets.append(tuple(events))
        return len(self.sets) - 1

    def channel(self, **keys: Key | None) -> int:
        """The index of the channel with these keys, added if it is new. None means no such key."""
        present = {name: value for name, value in keys.items() if value is not None}
        index = self._channel_ids.setdefault(frozenset(present.items()), len(self.channels))
        if index == len(self.channels):
            self.channels.append(present)
        return index

    def is_count(self, row: int) -> bool:
        """Whether a row of the results adds up over time. Levels do not, nor metrics, which follow the events."""
        return row < len(self.events) and not self.events[row].level

    def key_of(self, channel: int, name: str) -> Key | None:
        """A channel's own key, or else that of its CPU, or else the run's host."""
        keys = self.channels[channel]
        if name in keys:
            return keys[name]
        if name == "host":
            return self.about.get("host")
        cpu = None if name in str(keys.get("spans", "")).split() else keys.get("cpu")
        return self.topology.get(cpu, {}).get(name) if isinstance(cpu, int) else None


@dataclass
class Health(Mapping[str, Any]):
    """How well the measuring went. Fields read as attributes or as keys."""

    complete: bool = False  # the source ended as it should
    duration_ns: int = 0
    slice_ns: int | None = None  # as achieved; None if the counters were only read at the end
    revisit_ns: int | None = None  # how often a rotated event was seen
    slices_due: int = 0  # one per slice period on each CPU, unit or task
    slices_delivered: int = 0
    records_lost: int = 0
    throttles: int = 0
    switching_share: float = 0.0  # of the run, spent between one set and the next
    cpu_time_ns: int | None = None  # pmuscope's own
    notes: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        """Tell the user something, once."""
        if text not in self.notes:
            self.notes.append(text)

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return (entry.name for entry in fields(self))

    def __len__(self) -> int:
        return len(fields(self))


class Source(Protocol):
    """Anything that yields slices: a recording, or another program's file.

    `layout` covers each block by the time it is yielded, and `health` is final after one full pass.
    Every pass yields the same blocks, in roughly increasing time, each of a few million values at most.
    """

    layout: Layout
    health: Health

    def blocks(self) -> Iterator[Slices]: ...


@runtime_checkable
class SplitsOnRequest(Protocol):
    """A source that restates its counts by thread only while this is set, because that is most of the work."""

    split_by_thread: bool


@dataclass
class HeldSource:
    """A source whose slices are in memory."""

    layout: Layout
    health: Health
    held: list[Slices] = field(default_factory=list)

    def blocks(self) -> Iterator[Slices]:
        return iter(self.held)
