"""Metrics over events that are already recorded, however their names were spelt."""

import contextlib
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pmuscope.errors import EventError, suggestion
from pmuscope.events import generic
from pmuscope.events.catalog import CORE, Catalog
from pmuscope.events.catalog_cpuid import read_cpu_id
from pmuscope.events.metric_definitions import BUILT_IN, Definition, Definitions, parse_metric_lists
from pmuscope.events.metric_inlining import Inliner, Operand
from pmuscope.events.pmus import family_of
from pmuscope.events.resolver import UnknownName
from pmuscope.events.syntax import MODIFIERS, parse_number, parse_terms
from pmuscope.linux.sysfs import Sysfs
from pmuscope.recording.layout import EventInfo, Layout, MetricInfo

_COUNTING_MODIFIERS = frozenset("ukhIGH")
_GENERIC_NAMES = {
    "inst_retired.any": "instructions",
    "inst_retired": "instructions",
    "ex_ret_instr": "instructions",
    "cpu_clk_unhalted.thread": "cycles",
    "cpu_clk_unhalted.core": "cycles",
    "cpu_cycles": "cycles",
    "ls_not_halted_cyc": "cycles",
    "cpu_clk_unhalted.ref_tsc": "ref-cycles",
    "br_inst_retired.all_branches": "branches",
    "br_misp_retired.all_branches": "branch-misses",
    "topdown.slots": "slots",
}


def metrics_for_recording(texts: Sequence[str], layout: Layout) -> list[MetricInfo]:
    """The metrics that `texts` name, over the events of a recording or of an imported file."""
    requests = parse_metric_lists(texts)
    if not requests:
        return []
    recording = _Recording(layout)
    own = [request.definition for request in requests if request.definition]
    recorded = [
        Definition(one.name, one.formula, "recording", one.unit, one.scale)
        for one in layout.metrics
        if one.formula != "NaN"
    ]
    definitions = Definitions([*own, *recorded, *recording.definitions()])
    return [metric.info for metric in Inliner(definitions, recording).select(requests)]


class _Meaning(NamedTuple):
    """One way to say what an event counts."""

    pmu: str  # empty for a bare name, which may be on any
    terms: frozenset[tuple[str, object]]
    modifiers: frozenset[str]


class _Recording:
    """The surroundings of metrics that are asked for afterwards."""

    def __init__(self, layout: Layout) -> None:
        cpu_id = os.environ.get("PERF_CPUID") or _spell_cpu_id(str(layout.about.get("cpuid") or ""))
        # This machine's model is then only a guess: good for matching vendors' names, but not raw codes.
        self._model_is_sure = bool(cpu_id) or layout.about.get("host") == os.uname().nodename
        self.catalog = Catalog(cpu_id or read_cpu_id(Sysfs()))
        self._layout = layout
        self._events = {event.name: event for event in reversed(layout.events)}
        self._by_terms: dict[frozenset[tuple[str, object]], list[tuple[_Meaning, EventInfo]]] = {}
        meanings = [
            (one, event) for event in reversed(self._events.values()) for one in self._meanings(event.name)
        ]
        for meaning, event in meanings:
            self._by_terms.setdefault(meaning.terms, []).append((meaning, event))
        self._core_types = sorted({one.pmu for one, _ in meanings if one.pmu.startswith(("cpu_", "armv"))})
        # Without privilege, perf adds :u to every event.
        self._implied = frozenset("u" if all("u" in one.modifiers for one, _ in meanings) else "")

    def definitions(self) -> list[Definition]:
        vendors = [
            Definition.from_catalog(
                metric, "" if place.pmu == CORE else place.pmu, place.pmu.startswith("cpu_")
            )
            for place, metric in self.catalog.metrics()
        ]
        # perf counts each type of core apart and scales both up, so their sum would mean nothing.
        by_core = [replace(one, pmu=pmu, on_cores=True) for pmu in self._core_types for one in BUILT_IN]
        return vendors + BUILT_IN + by_core

    def operands(self, name: str, definition: Definition) -> list[Operand]:
        if name in self._events:
            found = [self._events[name]]
        else:
            found = next(filter(None, (self._find(one, definition) for one in self._meanings(name))), [])
        if not found:
            raise UnknownName(lambda: suggestion(name, self._events))
        is_merged = self._layout.about.get("source") == "perf stat" and not self._has_units(found)
        # perf prints the clocks in ms, but a formula gets them in ns from every source.
        return [
            Operand(one.name, one.scale, 1 if one.unit == "msec" else one.scale, not is_merged)
            for one in found
        ]

    def _has_units(self, events: list[EventInfo]) -> bool:
        """Whether perf printed each unit apart, under a name of its own or with its PMU in brackets."""
        pmus = [str(keys.get("pmu", "")) for keys in self._layout.channels]
        return len(events) > 1 or ("/" not in events[0].name and any(family_of(one) != one for one in pmus))

    def _find(self, wanted: _Meaning, definition: Definition) -> list[EventInfo]:
        """The recorded events with this meaning: one, or one for each unit of a family."""
        pmu = definition.pmu if definition.on_cores and wanted.pmu in ("", CORE) else wanted.pmu
        by_pmu: dict[str, EventInfo] = {}
        for meaning, event in self._by_terms.get(wanted.terms, ()):
            if meaning.modifiers in (wanted.modifiers, wanted.modifiers | self._implied):
                by_pmu.setdefault(meaning.pmu, event)
        if whole := by_pmu.get(pmu) or (None if definition.on_cores else by_pmu.get("")):
            return [whole]
        if pmu in ("", CORE):
            cores = [event for name, event in by_pmu.items() if name == CORE or name in self._core_types]
            if cores or pmu:
                return cores if len(cores) == 1 else []
            return [event for name, event in by_pmu.items() if name == family_of(name)][:1] or [
                *by_pmu.values()
            ]
        return [event for name, event in by_pmu.items() if family_of(name) == pmu]

    def _meanings(self, text: str) -> list[_Meaning]:
        """The event as it is written, and then as its encoding if the catalog knows that."""
        if match := re.fullmatch(r"([^/]+)/([^/]*)/:?(\w*)", text):
            pmu, term_text, letters = match[1].lower().removeprefix("uncore_"), match[2], match[3]
        elif match := re.fullmatch(rf"(.+?)(?::([{MODIFIERS}]+))?", text, re.DOTALL):
            pmu, term_text, letters = "", match[1], match[2] or ""
        else:
            return []
        modifiers = _COUNTING_MODIFIERS & set(letters)
        terms = parse_terms(term_text.lower())
        if self.catalog.events_named(pmu):  # UNC_X/thresh=1/
            pmu, terms = "", [(pmu, None), *terms]
        if len(terms) == 1 and (raw := re.fullmatch(r"r(?:0x)?([0-9a-f]{1,16})", terms[0][0])):
            code = int(raw[1], 16)
            is_x86 = not self.catalog.cpu_id.startswith("0x") and code <= 0xFFFF
            fields = {"event": code & 0xFF, "umask": code >> 8} if is_x86 else {"event": code}
            pmu, terms = pmu or CORE, [(name, str(value)) for name, value in fields.items()]
        meanings = [_Meaning(pmu, _normal(terms), modifiers)]
        word = terms[0][0] if terms and self._model_is_sure else ""
        names = [word, *(vendors for vendors, usual in _GENERIC_NAMES.items() if usual == word)]
        for place, alias in (entry for name in names for entry in self.catalog.events_named(name)):
            home = place.pmu.removeprefix("uncore_")
            if not pmu or home in (CORE, pmu, family_of(pmu)):
                meanings.append(
                    _Meaning(pmu or home, _normal(parse_terms(alias.terms) + terms[1:]), modifiers)
                )
        return meanings

    def literal(self, name: str, definition: Definition) -> float | None:
        cpus = self._layout.topology.values()
        if name == "#smt_on" and cpus and all("core" in keys for keys in cpus):
            return len({keys["core"] for keys in cpus}) < len(cpus)
        return False if name in ("#core_wide", "#has_pmem") else None

    def per_package(self, key: str, event_names: Sequence[str]) -> float | None:
        cpus = self._layout.topology
        if not cpus or not all(name.lower().startswith(("unc", "cha/", "cbox/")) for name in event_names):
            return None
        return len({keys.get(key, cpu) for cpu, keys in cpus.items()}) / len(
            {k.get("socket") for k in cpus.values()}
        )

    def advice(self) -> str:
        if self._model_is_sure or self.catalog.source is None:
            return self.catalog.advice()
        return " If the file is from another model of CPU, name it, as in PERF_CPUID=GenuineIntel-6-8F-4."

    def explain(self, metric: str, lacking: dict[str, EventError]) -> str:
        hint = str(next(iter(lacking.values()))).strip() or f"Record with -M {metric}.{self.advice()}"
        return f"The metric {metric} needs what this file did not record: {', '.join(lacking)}. {hint}"


def _normal(terms: list[tuple[str, str | None]]) -> frozenset[tuple[str, object]]:
    """Terms without their order, their zeros, or the spelling of their numbers and of generic events."""
    values: dict[str, object] = {}
    for name, text in terms:
        name = _GENERIC_NAMES.get(name, name)
        if name in generic.SPELLINGS:
            values[""] = generic.SPELLINGS[name]
        elif name not in ("period", "name"):
            values[name] = 1 if text is None else text
            with contextlib.suppress(EventError):
                values[name] = parse_number(text or "1")
    return frozenset((name, value) for name, value in values.items() if value != 0)


def _spell_cpu_id(text: str) -> str:
    """perf.data has "GenuineIntel,6,85,4" where a catalog has "GenuineIntel-6-55-4"."""
    match = re.fullmatch(r"(\w+),(\d{1,3}),(\d{1,3}),(\d{1,3})", text)
    return f"{match[1]}-{match[2]}-{int(match[3]):X}-{int(match[4]):X}" if match else text
