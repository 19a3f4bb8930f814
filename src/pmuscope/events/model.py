"""An event once its name is resolved."""

from dataclasses import dataclass

from pmuscope.events.pmus import Pmu


@dataclass(frozen=True)
class Encoding:
    """How one PMU counts an event."""

    pmu: Pmu
    type: int
    config: int
    config1: int = 0
    config2: int = 0
    config3: int = 0
    bp_type: int = 0
    flags: frozenset[str] = frozenset()  # the attr bits that modifiers set, such as "exclude_kernel"
    counters: frozenset[int] | None = None  # the general counters that can hold it, if a catalog says
    fixed: bool = False  # a dedicated counter may hold it
    leads: bool = False  # it works only as the leader of its group

    @property
    def gpu_frequency(self) -> str | None:
        """The driver, if this is a GPU's frequency: i915 counts MHz-seconds, and xe adds the MHz at each read."""
        codes = {"i915": (0xF_FFFF_FFFF, 0x100000, 0x100001), "xe": (0xFFF, 4, 5)}
        mask, *frequencies = codes.get(self.pmu.family, (0,))
        return self.pmu.family if self.config & mask in frequencies else None

    def attr_fields(self) -> dict[str, int]:
        names = ("type", "config", "config1", "config2", "config3", "bp_type")
        return {name: getattr(self, name) for name in names} | dict.fromkeys(sorted(self.flags), 1)


@dataclass(frozen=True, eq=False)
class Event:
    """One row of the results. Naming an event twice makes two of these, and it is counted twice."""

    name: str
    encodings: tuple[Encoding, ...]  # one per unit of its family, or per type of core
    unit: str = ""
    scale: float = 1.0
    level: bool = False
    group: int | None = None  # events with the same number were written in one {group}
    weak: bool = False  # its group may be split if it does not fit
    hidden: bool = False  # counted only because a metric needs it
    note: str = ""
    why_missing: str = ""  # set when there are no encodings
