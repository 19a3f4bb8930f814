"""The PMUs that sysfs describes: their kinds, families, units, format fields and aliases."""

import fnmatch
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from pmuscope.errors import EventError
from pmuscope.linux import abi
from pmuscope.linux.sysfs import PMU_DIRECTORY, Sysfs

_SOFTWARE_PMUS = ("software", "tracepoint", "msr", "kprobe", "uprobe")
_SIDE_FILES = (".scale", ".unit", ".per-pkg", ".snapshot")
_PCI_ADDRESS = r"[0-9a-f]{4}[:_][0-9a-f]{2}[:_][0-9a-f]{2}\.[0-7]"
_UNIT_SUFFIX = re.compile(rf"(_{_PCI_ADDRESS}|(_\d+|_(?=[a-f]*\d)[0-9a-f]{{3,}})+)$")
_NAMED_BY_HEX_ADDRESS = re.compile(r"(smmuv3_pmcg|dwc_rootport|ali_drw)_[0-9a-f]+")


@dataclass(frozen=True)
class Alias:
    """A name for a list of terms, from sysfs or from a catalog."""

    name: str
    terms: str  # "event=0x3c,umask=0x1"
    unit: str = ""
    scale: float = 1.0
    level: bool = False
    counters: frozenset[int] | None = None  # the general counters that can hold it, if not all
    fixed: bool = False  # a dedicated counter may hold it
    description: str = ""


@dataclass(frozen=True)
class Field:
    """Where a term's value goes: the bits of one config word, lowest first."""

    word: str
    bits: tuple[int, ...]

    def place(self, value: int) -> int:
        return sum((value >> index & 1) << bit for index, bit in enumerate(self.bits))


@dataclass(frozen=True, eq=False)
class Pmu:
    name: str
    type: int
    sysfs: Sysfs
    cpus: tuple[int, ...] | None = None  # the cores it is built into, where there are several kinds
    cpumask: tuple[int, ...] | None = None  # one CPU for each of its units, if it is outside the cores

    def __repr__(self) -> str:
        return f"Pmu({self.name})"

    def read(self, *parts: str) -> str | None:
        return self.sysfs.read(PMU_DIRECTORY, self.name, *parts)

    def cpu_list(self, file: str) -> tuple[int, ...] | None:
        """A list of CPUs as it is now: drivers move their units when CPUs come and go."""
        return _cpu_list(self.sysfs, self.name, file)

    def path(self, *parts: str) -> str:
        return self.sysfs.path(PMU_DIRECTORY, self.name, *parts)

    @property
    def is_core(self) -> bool:
        return self.name == "cpu" or self.cpus is not None

    @property
    def is_uncore(self) -> bool:
        return self.cpumask is not None and not self.is_core

    @property
    def is_software(self) -> bool:
        """Whether it has no counters to run out of, and its events can join any other PMU's group."""
        return self.name in _SOFTWARE_PMUS

    @property
    def is_breakpoint(self) -> bool:
        return self.name == "breakpoint"

    @cached_property
    def family(self) -> str:
        return family_of(self.name)

    @cached_property
    def identifier(self) -> str | None:
        return self.read("identifier")

    @cached_property
    def device(self) -> str | None:
        """The PCI bus or device, or the platform device, that this unit watches."""
        if match := re.search(_PCI_ADDRESS, self.name):
            return match[0].replace("_", ":")
        if bus := self.read("bus"):  # HiSilicon PCIe
            return f"bus {bus}"
        parent = os.path.basename(os.path.realpath(self.path("device")))
        return parent if os.path.exists(self.path("device")) else None

    def device_at(self, cpu: int) -> str | None:
        """As `device`, for PMUs such as Intel's IIO, which has a different root bus behind it on each die."""
        if self.cpumask and cpu in self.cpumask:
            return self.read(f"die{self.cpumask.index(cpu)}") or self.device
        return self.device

    @cached_property
    def fields(self) -> dict[str, Field]:
        fields = {word: Field(word, tuple(range(64))) for word in ("config", "config1", "config2", "config3")}
        for name in self.sysfs.names(PMU_DIRECTORY, self.name, "format"):
            match = re.fullmatch(r"(?:(config[1-3]?):)?([\d,-]+)", self.read("format", name) or "")
            if match:
                ranges = re.findall(r"(\d{1,2})(?:-(\d{1,2}))?", match[2])
                bits = {bit for first, last in ranges for bit in range(int(first), int(last or first) + 1)}
                fields[name] = Field(match[1] or "config", tuple(sorted(bits)))
        return fields

    @cached_property
    def alias_names(self) -> dict[str, str]:
        """The events that sysfs names, by their lower-case spelling."""
        names = self.sysfs.names(PMU_DIRECTORY, self.name, "events")
        return {name.lower(): name for name in names if not name.endswith(_SIDE_FILES)}

    def alias(self, spelling: str) -> Alias | None:
        name = self.alias_names.get(spelling.lower())
        if name is None:
            return None
        scale, unit, snapshot = (
            self.read("events", name + side) for side in (".scale", ".unit", ".snapshot")
        )
        try:
            return Alias(
                name, self.read("events", name) or "", unit or "", float(scale or 1), snapshot == "1"
            )
        except ValueError:
            raise EventError(
                f"{self.path('events', name)}.scale holds {scale!r}, which is no number."
            ) from None


def _cpu_list(sysfs: Sysfs, pmu: str, file: str) -> tuple[int, ...] | None:
    # amdgpu has no cpumask, and every CPU would read the same counter.
    if file == "cpumask" and pmu.startswith("amdgpu_"):
        return sysfs.online_cpus()[:1]
    return sysfs.cpus(PMU_DIRECTORY, pmu, file)


class Pmus:
    """Every PMU of one machine."""

    def __init__(self, sysfs: Sysfs) -> None:
        self.sysfs = sysfs
        self.by_name: dict[str, Pmu] = {}
        for name in sysfs.names(PMU_DIRECTORY):
            type_text = sysfs.read(PMU_DIRECTORY, name, "type") or ""
            if type_text.isdecimal():
                cpus, cpumask = (_cpu_list(sysfs, name, file) for file in ("cpus", "cpumask"))
                self.by_name[name] = Pmu(name, int(type_text), sysfs, cpus, cpumask)
        self.cores = [pmu for pmu in self.by_name.values() if pmu.is_core]
        # Containers may hide sysfs, but these three have fixed numbers.
        self.software, self.tracepoint, self.breakpoint = (
            self.by_name.setdefault(name, Pmu(name, number, sysfs))
            for name, number in (
                ("software", abi.TYPE_SOFTWARE),
                ("tracepoint", abi.TYPE_TRACEPOINT),
                ("breakpoint", abi.TYPE_BREAKPOINT),
            )
        )

    def __iter__(self) -> Iterator[Pmu]:
        return iter(self.by_name.values())

    def matching(self, pattern: str) -> list[Pmu]:
        """The PMUs that a unit's name, a family's name or a glob selects. `uncore_` may be left out."""
        for prefix in ("", "uncore_"):
            wanted = prefix + pattern.lower()
            found = [pmu for pmu in self if wanted in (pmu.name.lower(), pmu.family.lower())]
            found = found or [pmu for pmu in self if fnmatch.fnmatchcase(pmu.name.lower(), wanted)]
            if found:
                return found
        if pattern == "cpu":
            return self.cores
        return [pmu for pmu in self if pmu.read("alias") == pattern]


def family_of(name: str) -> str:
    """A PMU's name without the numbers that tell units apart: uncore_imc, hisi_sccl_l3c."""
    if match := _NAMED_BY_HEX_ADDRESS.fullmatch(name):
        return match[1]
    family = _UNIT_SUFFIX.sub("", name)
    return re.sub(r"\d+(?=_|$)", "", family) if family.startswith("hisi_") else family


def by_family(pmus: Iterable[Pmu]) -> dict[str, list[Pmu]]:
    """Units whose counts add up. All kinds of core are one family here."""
    families: dict[str, list[Pmu]] = {}
    for pmu in pmus:
        families.setdefault("cpu" if pmu.is_core else pmu.family, []).append(pmu)
    return families
