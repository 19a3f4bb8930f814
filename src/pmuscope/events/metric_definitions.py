"""Where metrics come from: the user, the catalog, and a built-in set."""

import fnmatch
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from pmuscope.errors import EventError
from pmuscope.events.catalog import CatalogMetric
from pmuscope.files import read_text

MOST_METRICS = 5000
_LARGEST_FILE_BYTES = 1 << 20
_OWN_FORMULA = re.compile(r"([^=\[\]]*?)\s*(?:\[([^\[\]]*)\])?\s*=(.*)", re.DOTALL)
_LIST_TOKEN = re.compile(r"\\.|\b\w+@[^@\s]*@|\b\w+/[\w.=,-]*=[\w.=,-]*/|.", re.DOTALL)


@dataclass(frozen=True, eq=False)
class Definition:
    """One way to work out a metric. A name may have several, for different PMUs."""

    name: str
    formula: str
    origin: Literal["user", "recording", "catalog", "built-in"]
    unit: str = ""
    scale: float = 1.0
    groups: tuple[str, ...] = ()
    description: str = ""
    pmu: str = ""  # the type of core, or the uncore family, that its events are on; empty for any
    on_cores: bool = False  # `pmu` is one of several types of core
    grouping: str = ""  # its MetricConstraint
    line: str = ""  # "FILE, line N: " for messages

    @classmethod
    def from_catalog(cls, metric: CatalogMetric, pmu: str, on_cores: bool) -> Definition:
        name, formula, scale, unit, groups, grouping, description = metric
        members_of = tuple(filter(None, groups.split(";")))
        return cls(name, formula, "catalog", unit, scale, members_of, description, pmu, on_cores, grouping)

    @property
    def full_name(self) -> str:
        return f"{self.pmu}/{self.name}/" if self.on_cores else self.name


def _built_in(group: str, name: str, unit: str, description: str, *formulas: str) -> list[Definition]:
    scale = 100 if unit == "%" else 1
    return [Definition(name, formula, "built-in", unit, scale, (group,), description) for formula in formulas]


def _bandwidth(*byte_counts: str) -> list[str]:
    return [f"{count} / 1e6 / duration_time" for count in byte_counts]


def _slot_share(kind: str) -> str:
    kinds = ("retiring", r"bad\-spec", r"fe\-bound", r"be\-bound")
    return rf"topdown\-{kind} / (" + " + ".join(rf"topdown\-{one}" for one in kinds) + ")"


_CLOCKS = (r"task\-clock", r"cpu\-clock")
# fmt: off
BUILT_IN = [
    *_built_in("Core", "ipc", "", "Instructions per cycle", "instructions / cycles"),
    *_built_in("Core", "cpi", "", "Cycles per instruction", "cycles / instructions"),
    *_built_in("Core", "frequency", "GHz", "Cycles per second on a CPU",
               *(f"cycles / {one}" for one in _CLOCKS)),
    *_built_in("Misses", "branch_miss_rate", "%", "Branches that were mispredicted",
               r"branch\-misses / branches"),
    *_built_in("Misses", "cache_miss_rate", "%", "Cache references that missed",
               r"cache\-misses / cache\-references"),
    *_built_in("Misses", "l1d_miss_rate", "%", "Loads that missed the first data cache",
               r"L1\-dcache\-load\-misses / L1\-dcache\-loads"),
    *_built_in("Misses", "llc_miss_rate", "%", "Last-level cache loads that missed",
               r"LLC\-load\-misses / LLC\-loads"),
    *_built_in("Misses", "dtlb_miss_rate", "%", "Loads that missed the data TLB",
               r"dTLB\-load\-misses / dTLB\-loads"),
    *_built_in("Kernel", "cpus_utilized", "CPUs", "CPU time per elapsed time",
               *(f"{one} / 1e9 / duration_time" for one in _CLOCKS)),
    *_built_in("Kernel", "page_fault_rate", "/s", "Page faults per second", r"page\-faults / duration_time"),
    *_built_in("Kernel", "context_switch_rate", "/s", "Context switches per second",
               r"context\-switches / duration_time"),
    *_built_in("Memory", "memory_read_bandwidth", "MB/s", "Bytes read from DRAM", *_bandwidth(
        "64 * uncore_imc@cas_count_read@",
        "64 * (uncore_imc@cas_count_read_sch0@ + uncore_imc@cas_count_read_sch1@)",
        "64 * uncore_imc@data_reads@",
        "64 * uncore_imc_free_running@data_read@",
        "32 * hisi_sccl_ddrc@flux_rd@",
        r"64 * amd_umc@event\=0xa\,rdwrmask\=1@",
        "64 * ali_drw@hif_rd@",
        "64 * UNC_M_CAS_COUNT.RD",
    )),
    *_built_in("Memory", "memory_write_bandwidth", "MB/s", "Bytes written to DRAM", *_bandwidth(
        "64 * uncore_imc@cas_count_write@",
        "64 * (uncore_imc@cas_count_write_sch0@ + uncore_imc@cas_count_write_sch1@)",
        "64 * uncore_imc@data_writes@",
        "64 * uncore_imc_free_running@data_write@",
        "32 * hisi_sccl_ddrc@flux_wr@",
        r"64 * amd_umc@event\=0xa\,rdwrmask\=2@",
        "64 * (ali_drw@hif_wr@ + ali_drw@hif_rmw@)",
        "64 * UNC_M_CAS_COUNT.WR",
    )),
    *_built_in("Memory", "memory_bandwidth", "MB/s", "Bytes read from and written to DRAM",
               "memory_read_bandwidth + memory_write_bandwidth"),
    *_built_in("TopdownL1", "retiring", "%", "Slots that did useful work", _slot_share("retiring")),
    *_built_in("TopdownL1", "bad_speculation", "%", "Slots whose work was thrown away",
               _slot_share(r"bad\-spec")),
    *_built_in("TopdownL1", "frontend_bound", "%", "Slots that got no instruction",
               _slot_share(r"fe\-bound")),
    *_built_in("TopdownL1", "backend_bound", "%", "Slots that waited for execution",
               _slot_share(r"be\-bound")),
]
# fmt: on


class Definitions:
    """Every definition that a machine has, by name. The user's come first, and the built-in ones last."""

    def __init__(self, definitions: Iterable[Definition]) -> None:
        self.by_name: dict[str, list[Definition]] = {}
        self.groups: dict[str, list[Definition]] = {}
        for definition in definitions:
            self.by_name.setdefault(definition.name.lower(), []).append(definition)
            for group in definition.groups:
                members = self.groups.setdefault(group.lower(), [])
                if not members or members[0].origin == definition.origin:
                    members.append(definition)

    def named(self, text: str) -> list[Definition]:
        """The definitions of "name", or of "pmu/name/"."""
        if text.lower() not in self.by_name and (match := re.fullmatch(r"(\w+)/(.+)/", text)):
            return [one for one in self.named(match[2]) if one.pmu == match[1]]
        found = self.by_name.get(text.lower(), [])
        return found[:1] if found and found[0].origin in ("user", "recording") else found

    def members(self, text: str) -> list[str]:
        """The names of the metrics in a group, or of those that a glob matches."""
        found = self.groups.get(text.lower())
        found = found or [self.by_name[name][0] for name in fnmatch.filter(self.by_name, text.lower())]
        return list(dict.fromkeys(one.name for one in found))

    def all_names(self) -> set[str]:
        return {name for same in self.by_name.values() for one in same for name in (one.name, *one.groups)}


@dataclass(frozen=True)
class Request:
    """One item of a -M list."""

    name: str
    line: str = ""
    definition: Definition | None = None


def parse_metric_lists(texts: Iterable[str]) -> list[Request]:
    """Split lists such as "ipc,TopdownL1,mine[unit]=a/b,@FILE"."""
    requests: list[Request] = []
    for item, line in (pair for text in texts for pair in _items(text)):
        requests.append(_request(item, line))
        if len(requests) > MOST_METRICS:
            raise EventError(f"That is more than the limit of {MOST_METRICS:,} metrics. Ask for fewer.")
    formulas: dict[str, str] = {}
    for one in (request.definition for request in requests if request.definition):
        if formulas.setdefault(one.name.lower(), one.formula) != one.formula:
            raise EventError(f"{one.line}The metric {one.name!r} has two formulas. Rename one.")
    return requests


def _items(text: str) -> Iterator[tuple[str, str]]:
    for item in _split(text):
        if not item.startswith("@"):
            yield item, ""
            continue
        lines = enumerate(read_text(item[1:], _LARGEST_FILE_BYTES).splitlines(), 1)
        found = [
            (one, f"{item[1:]}, line {number}: ")
            for number, line in lines
            for one in _split(re.sub(r"^\s*#.*|#(?!\w).*", "", line))
        ]
        if not found:
            raise EventError(f"{item[1:]} names no metrics. Write a name, or name=formula, on each line.")
        yield from found


def _split(text: str) -> list[str]:
    """Split at the commas and semicolons that are outside brackets and event names."""
    items: list[list[str]] = [[]]
    depth = 0
    for token in _LIST_TOKEN.findall(text):
        depth += (token in ("(", "[")) - (token in (")", "]"))
        if token in (",", ";") and depth <= 0:
            items.append([])
        else:
            items[-1].append(token)
    return [item for tokens in items if (item := "".join(tokens).strip().strip('"'))]


def _request(item: str, line: str) -> Request:
    match = _OWN_FORMULA.fullmatch(item) if "=" in item else None
    if not match:
        return Request(item, line)
    if not match[1]:
        raise EventError(f"{line}The formula {item[:80]!r} has no name. Write name=formula.")
    definition = Definition(match[1], match[3].strip(), "user", (match[2] or "").strip(), line=line)
    return Request(match[1], line, definition)
