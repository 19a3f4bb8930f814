"""From what -M names to formulas, and to the events that they need."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from pmuscope.errors import EventError
from pmuscope.events.catalog import CORE
from pmuscope.events.metric_definitions import BUILT_IN, Definition, Definitions, parse_metric_lists
from pmuscope.events.metric_inlining import Inlined, Inliner, Operand
from pmuscope.events.metric_recorded import metrics_for_recording
from pmuscope.events.model import Event
from pmuscope.events.resolver import Resolver
from pmuscope.events.syntax import Spec, refuse_too_many
from pmuscope.linux.sysfs import CPU_DIRECTORY, read_setting
from pmuscope.linux.topology import read_topology
from pmuscope.recording.layout import MetricInfo

__all__ = ["list_metrics", "metrics_for_recording", "resolve_metrics"]

_FEWEST_COUNTERS = 4  # assumed where the catalog does not say


def resolve_metrics(
    texts: Sequence[str], resolver: Resolver, events: Sequence[Event], *, core_wide: bool = False
) -> tuple[list[Event], list[MetricInfo]]:
    """Return `events` followed by the hidden ones that the metrics need as well, and the metrics.

    Each metric's events become a weak group, as far as they are not in a group already. `core_wide`
    says that every thread of every core is counted.
    """
    requests = parse_metric_lists(texts)
    if not requests:
        return list(events), []
    machine = _Machine(resolver, events, core_wide)
    own = [request.definition for request in requests if request.definition]
    metrics = Inliner(Definitions([*own, *_definitions(resolver)]), machine).select(requests)
    helpers = dict.fromkeys(machine.by_name[name] for metric in metrics for name in metric.events)
    every = [*events, *(event for event in helpers if event not in machine.given)]
    refuse_too_many(len(every))
    groups = _group(metrics, machine, max((event.group or 0 for event in events), default=0))
    grouped = [replace(one, group=groups[one], weak=True) if one in groups else one for one in every]
    return grouped, [metric.info for metric in metrics]


def list_metrics(resolver: Resolver) -> list[Definition]:
    """The catalog's metrics for this machine, and the built-in ones that its events allow."""
    definitions = _definitions(resolver)
    inliner = Inliner(Definitions(definitions), _Machine(resolver, ()))
    listed: dict[str, Definition] = {}
    for one in definitions:
        if one.full_name.lower() not in listed and (one.origin == "catalog" or not inliner.lacking(one)):
            listed[one.full_name.lower()] = one
    return list(listed.values())


def _definitions(resolver: Resolver) -> list[Definition]:
    catalog, cores = resolver.catalog, resolver.pmus.cores
    found = []
    for place, metric in catalog.metrics():
        if place.compat:
            if any(catalog.is_for(place, pmu) for pmu in resolver.pmus):
                found.append(Definition.from_catalog(metric, place.pmu, on_cores=False))
        elif place.pmu == CORE:
            own = [pmu.name for pmu in cores if catalog.is_for(place, pmu)]
            some = own if len(own) < len(cores) else []  # big.LITTLE: each type of core has its own model
            found += [Definition.from_catalog(metric, pmu, bool(some)) for pmu in some or [""]]
        else:
            found.append(Definition.from_catalog(metric, place.pmu, place.pmu.startswith(CORE)))
    return found + BUILT_IN


def _group(metrics: list[Inlined], machine: _Machine, last_number: int) -> dict[Event, int]:
    """Number the groups. Metrics that share an event share a group too, while it is sure to fit."""
    numbers: dict[Event, int] = {}
    members: dict[int, list[Event]] = {}
    for metric in metrics:
        needed = [machine.by_name[name] for name in metric.events]
        if len(needed) < 2 or not machine.may_group(metric.definition):
            continue
        free = [event for event in needed if event.group is None and event not in numbers]
        shared = dict.fromkeys(numbers[event] for event in needed if event in numbers)
        number = next(
            (one for one in shared if machine.fit(members[one] + free)), last_number + len(members) + 1
        )
        members.setdefault(number, []).extend(free)
        numbers |= dict.fromkeys(free, number)
    return numbers


def _identity(event: Event) -> Hashable:
    """Equal for events that count the same thing, however they are spelt."""
    codes = (
        (one.pmu.name, one.type, one.config, one.config1, one.config2, one.config3, one.bp_type, one.flags)
        for one in event.encodings
    )
    return tuple(codes) or event.name.lower()


class _Machine:
    """The surroundings of metrics that are about to be counted."""

    def __init__(self, resolver: Resolver, events: Sequence[Event], core_wide: bool = False) -> None:
        self.catalog = resolver.catalog
        self.given = frozenset(events)
        self.by_name = {event.name: event for event in reversed(events)}
        self._by_identity = {_identity(event): event for event in reversed(self.by_name.values())}
        self._resolver = resolver
        self._core_wide = core_wide
        self._operands: dict[tuple[str, str, bool], list[Operand]] = {}

    def operands(self, name: str, definition: Definition) -> list[Operand]:
        is_own = definition.origin == "user"
        if is_own and (event := self.by_name.get(name)) in self.given:  # perhaps by its name= term
            assert event
            return [Operand(name, event.scale, event.scale)]
        key = (name, definition.pmu, is_own)
        if key not in self._operands:
            self._operands[key] = [self._adopt(event) for event in self._resolve(name, definition)]
        return self._operands[key]

    def _resolve(self, name: str, definition: Definition) -> list[Event]:
        if name.endswith(("/R", ":R")):
            raise EventError(f"{name} is a retirement latency, which needs sampling. Choose another metric.")
        found = self._resolver.resolve_one(Spec(name))
        if definition.origin == "user":
            return found
        # Vendors mean the metric's own PMU, or else the cores, where several have an event of this name.
        on_cores = [event for event in found if event.encodings and event.encodings[0].pmu.is_core]
        if not definition.on_cores:
            own = [one for one in found if one.encodings and definition.pmu in one.encodings[0].pmu.name]
            return (own or on_cores or found) if definition.pmu else (on_cores or found)
        if "/" in name or not on_cores:
            return found
        bare, _, modifiers = name.partition(":")
        return self._resolver.resolve_one(Spec(f"{definition.pmu}/{bare}/{modifiers}"))

    def _adopt(self, event: Event) -> Operand:
        identity = _identity(event)
        if identity not in self._by_identity:
            name = event.name
            while name in self.by_name:
                name += "'"
            self.by_name[name] = self._by_identity[identity] = replace(event, name=name, hidden=True)
        counted = self._by_identity[identity]
        return Operand(counted.name, counted.scale, event.scale)

    def literal(self, name: str, definition: Definition) -> float | None:
        sysfs = self._resolver.sysfs
        if name == "#smt_on":
            return sysfs.read(CPU_DIRECTORY, "smt/active") == "1"
        if name == "#core_wide":
            return self._core_wide
        if name == "#has_pmem":
            return "NFIT" in sysfs.names("firmware/acpi/tables")
        if name == "#slots":
            cores = (pmu for pmu in self._resolver.pmus.cores if definition.pmu in ("", pmu.name))
            text = next((pmu.read("caps/slots") for pmu in cores), None) or ""
            return (int(text, 16) or None) if text.startswith("0x") and text[2:].isalnum() else None
        return None

    def per_package(self, key: str, event_names: Sequence[str]) -> float | None:
        pmus = [one.pmu for name in event_names for one in self.by_name[name].encodings]
        cpus = read_topology(self._resolver.sysfs) if pmus and all(pmu.is_uncore for pmu in pmus) else {}
        packages = {keys["socket"] for keys in cpus.values()}
        return len({keys.get(key, cpu) for cpu, keys in cpus.items()}) / len(packages) if cpus else None

    def advice(self) -> str:
        return self.catalog.advice()

    def explain(self, metric: str, lacking: dict[str, EventError]) -> str:
        if any(name.startswith("uncore_imc/cas_count") for name in lacking):  # the first of many alternatives
            return (
                f"The metric {metric} needs a memory controller's PMU: uncore_imc, amd_umc, hisi_sccl_ddrc "
                "or ali_drw. Virtual machines have none. `pmuscope list` shows this machine's PMUs."
            )
        return f"The metric {metric} needs {', '.join(lacking)}. {next(iter(lacking.values()))}"

    def may_group(self, definition: Definition) -> bool:
        if definition.grouping == "NO_GROUP_EVENTS_SMT":
            return not self.literal("#smt_on", definition)
        if definition.grouping in ("NO_GROUP_EVENTS_NMI", "NO_NMI_WATCHDOG"):
            return self._resolver.sysfs.is_live and read_setting("/proc/sys/kernel/nmi_watchdog") != "1"
        return definition.grouping != "NO_GROUP_EVENTS"

    def fit(self, events: list[Event]) -> bool:
        pmus = [one.pmu for event in events for one in event.encodings[:1] if not one.fixed]
        return all(
            pmu.is_software or pmus.count(pmu) <= (self._resolver.counter_budget(pmu) or _FEWEST_COUNTERS)
            for pmu in set(pmus)
        )
