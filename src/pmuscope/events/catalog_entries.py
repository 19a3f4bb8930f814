"""Turning the files of Linux's tools/perf/pmu-events/arch into the rows of the catalog's index."""

import csv
import json
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pmuscope.errors import FormatError
from pmuscope.events.catalog import ANY_MODEL, CORE, CatalogMetric, Place
from pmuscope.events.catalog_cpuid import as_python_pattern

_TERMS = {
    "UMask": "umask",
    "CounterMask": "cmask",
    "EdgeDetect": "edge",
    "Invert": "inv",
    "AnyThread": "any",
    "PortMask": "ch_mask",
    "FCMask": "fc_mask",
    "NodeType": "type",
    **{key: key.lower() for key in ("RdWrMask", "EnAllCores", "EnAllSlices", "SliceId", "ThreadMask")},
}
_MSR_TERMS = {0x1A6: "offcore_rsp", 0x1A7: "offcore_rsp", 0x3F6: "ldlat", 0x3F7: "frontend"}
# Intel lists these under codes that only a fixed counter takes. These codes work on any counter.
_ARCHITECTURAL = {
    "inst_retired.any": "event=0xc0",
    "inst_retired.any_p": "event=0xc0",
    "cpu_clk_unhalted.thread": "event=0x3c",
    "cpu_clk_unhalted.core": "event=0x3c",
    "cpu_clk_unhalted.thread_any": "event=0x3c,any=0x1",
    "cpu_clk_unhalted.ref": "event=0x0,umask=0x3",
}
_PMU_OF_UNIT = {
    "": CORE,
    "core": CORE,
    "l3pmc": "amd_l3",
    "dfpmc": "amd_df",
    "umcpmc": "amd_umc",
    "cbo": "uncore_cbox",
    "sbo": "uncore_sbox",
    "qpi ll": "uncore_qpi",
    "upi ll": "uncore_upi",
    "imph-u": "uncore_arb",
}
_FIRST_FIXED_COUNTER = 32
type _Entry = dict[str, str]


class CatalogEvent(NamedTuple):
    key: str
    name: str
    terms: str
    scale: float
    unit: str
    counters: int  # a bit for each general counter that can hold it; 0 if all can
    fixed: bool
    description: str


@dataclass
class Rows:
    models: list[tuple[str, str]] = field(default_factory=list)  # CPU id pattern and model, in order
    events: list[tuple[Place, CatalogEvent]] = field(default_factory=list)
    metrics: list[tuple[Place, CatalogMetric]] = field(default_factory=list)
    budgets: dict[Place, int] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)  # entries in a form that this version does not know


def read_rows(files: Mapping[str, bytes]) -> Rows:
    """`files` are keyed by their path below arch/, such as "x86/mapfile.csv"."""
    rows = Rows()
    standard: dict[tuple[str, str], _Entry] = {}
    for path in sorted(files, key=lambda path: (path.count("/") > 1, path)):
        architecture, model = path.partition("/")[0], posixpath.dirname(path)
        if path.endswith(".csv"):
            rows.models += _mapfile(path, files[path])
            continue
        for entry in _entries(path, files[path]):
            name = entry.get("ArchStdEvent") or entry.get("EventName") or entry.get("MetricName", "")
            if model == architecture:
                standard[architecture, name.lower()] = entry
                continue
            try:
                base = standard[architecture, name.lower()] if "ArchStdEvent" in entry else {}
                _add(rows, ANY_MODEL if model.endswith("/sys") else model, base | entry)
            except KeyError, ValueError, re.error:
                rows.skipped.append(f"{name} in {path}")
    _keep_only_real_constraints(rows)
    return rows


def _mapfile(path: str, data: bytes) -> list[tuple[str, str]]:
    try:
        lines = [line for line in data.decode("utf-8-sig").splitlines() if not line.startswith("#")]
        table = [[cell.strip() for cell in row] for row in csv.reader(lines) if len(row) > 2]
        for row in table:
            re.compile(as_python_pattern(row[0]))
    except (ValueError, csv.Error, re.error) as error:
        raise FormatError(f"{path} in the catalog is damaged: {error}. Use an unchanged copy.") from None
    architecture = path.partition("/")[0]
    return [(row[0], f"{architecture}/{row[2]}") for row in table if row[0] not in ("", "Family-model")]


def _entries(path: str, data: bytes) -> list[_Entry]:
    try:
        content: Any = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} in the catalog is not JSON: {error}. Use an unchanged copy.") from None
    objects = [item for item in content if isinstance(item, dict)] if isinstance(content, list) else []
    return [{key: str(value) for key, value in item.items() if value not in ("", None)} for item in objects]


def _add(rows: Rows, model: str, entry: _Entry) -> None:
    place = Place(model, _pmu_of(entry.get("Unit", "")), re.compile(entry.get("Compat", "")).pattern)
    description = entry.get("BriefDescription") or entry.get("PublicDescription", "")
    description = " ".join(description.encode(errors="replace").decode().split())
    scale, unit = _split_scale(entry.get("ScaleUnit", "1"))
    if "CountersNumGeneric" in entry:
        rows.budgets[place] = min(int(entry["CountersNumGeneric"]), _FIRST_FIXED_COUNTER)
    if name := entry.get("EventName"):
        terms = _ARCHITECTURAL.get(name.lower()) or _terms(entry)
        counters, fixed = _counters(entry.get("Counter", ""), place)
        event = CatalogEvent(name.lower(), name, terms, scale, unit, counters, fixed, description)
        rows.events.append((place, event))
    if "MetricExpr" in entry and "MetricName" in entry:
        groups, grouping = entry.get("MetricGroup", ""), entry.get("MetricConstraint", "")
        metric = CatalogMetric(
            entry["MetricName"], entry["MetricExpr"], scale, unit, groups, grouping, description
        )
        rows.metrics.append((place, metric))


def _pmu_of(unit: str) -> str:
    unit = unit.lower()
    if unit.startswith(("cpu", "hisi_", "arm_", "ali_", "imx", "uncore_")):
        return unit.replace(",", "_")
    return _PMU_OF_UNIT.get(unit, f"uncore_{unit}")


def _split_scale(text: str) -> tuple[float, str]:
    match = re.match(r"\s*(\d*\.?\d+(?:[eE][-+]?\d+)?)?", text)
    assert match
    return float(match[1] or 1) or 1.0, text[match.end() :].strip()


def _number(entry: _Entry, key: str) -> int:
    """The first of a list: the alternatives differ only in which of two equal registers they use."""
    text = entry.get(key, "0").partition(",")[0].strip().lower()
    return int(text, 16 if text.startswith("0x") else 10)


def _terms(entry: _Entry) -> str:
    if "ConfigCode" in entry:
        values = {"config": _number(entry, "ConfigCode")}
    elif "EventidCode" in entry:
        values = {"eventid": _number(entry, "EventidCode")}
    else:
        values = {"event": _number(entry, "EventCode") | _number(entry, "ExtSel") << 8}
    values |= {term: value for key, term in _TERMS.items() if key in entry and (value := _number(entry, key))}
    if register := _number(entry, "MSRIndex"):
        values[_MSR_TERMS[register]] = _number(entry, "MSRValue")
    terms = [f"{term}={value:#x}" for term, value in values.items()]
    return ",".join([*terms, entry["Filter"]] if "Filter" in entry else terms)


def _counters(text: str, place: Place) -> tuple[int, bool]:
    """The mask of general counters, and whether the event has a counter of its own."""
    numbers = {int(number) for number in re.findall(r"\d{1,3}", text)}
    if (
        "fixed" in text.lower()
        or "free_running" in place.pmu
        or max(numbers, default=0) >= _FIRST_FIXED_COUNTER
    ):
        return 0, True
    return sum(1 << number for number in numbers), False


def _keep_only_real_constraints(rows: Rows) -> None:
    """An event that may use all of a PMU's counters is free, even where a core has more without SMT."""
    seen: dict[Place, int] = {}
    for place, event in rows.events:
        seen[place] = max(seen.get(place, 0), event.counters.bit_length())
    rows.budgets = {place: count for place, count in [*seen.items(), *rows.budgets.items()] if count}
    rows.events = [
        (
            place,
            event._replace(counters=0) if event.counters + 1 == 1 << rows.budgets.get(place, 0) else event,
        )
        for place, event in rows.events
    ]
