"""What a machine has to offer: PMU families with their units, events and metrics."""

import fnmatch
from collections.abc import Iterator
from typing import Any

from pmuscope.errors import AccessError
from pmuscope.events import generic
from pmuscope.events.pmus import Pmu, by_family
from pmuscope.events.resolver import Resolver
from pmuscope.events.units import served_cpus
from pmuscope.linux import abi
from pmuscope.linux.topology import read_topology

_GENERIC_KINDS = {abi.TYPE_HARDWARE: "hardware", abi.TYPE_HW_CACHE: "cache", abi.TYPE_SOFTWARE: "software"}


def matches(pattern: str | None, *texts: str) -> bool:
    """A glob must match a whole text. Anything else may match a part."""
    if not pattern:
        return True
    glob = pattern.lower() if any(character in pattern for character in "*?[") else f"*{pattern.lower()}*"
    return any(fnmatch.fnmatchcase(text.lower(), glob) for text in texts)


def list_families(resolver: Resolver) -> list[dict[str, Any]]:
    topology = read_topology(resolver.sysfs)
    families: dict[str, list[Pmu]] = {}
    for pmu in resolver.pmus:
        families.setdefault(pmu.family, []).append(pmu)
    listed = []
    for family, pmus in families.items():
        served = served_cpus(pmus, topology)
        units = [
            {
                "pmu": pmu.name,
                "type": pmu.type,
                "read_on": cpu,
                "cpus": list(served[name, cpu]),
                "device": pmu.device_at(cpu),
            }
            for pmu in pmus
            for name, cpu in served
            if name == pmu.name
        ] or [
            {
                "pmu": pmu.name,
                "type": pmu.type,
                "read_on": None,
                "cpus": list(pmu.cpus or topology),
                "device": None,
            }
            for pmu in pmus
        ]
        kind = (
            "core"
            if pmus[0].is_core
            else "uncore"
            if pmus[0].is_uncore
            else "software"
            if pmus[0].is_software
            else "other"
        )
        terms = [term for term in pmus[0].fields if not term.startswith("config")]
        listed.append({"family": family, "kind": kind, "terms": terms, "units": units})
    return listed


def list_events(resolver: Resolver, notes: list[str]) -> Iterator[dict[str, str]]:
    for name, (event_type, _) in generic.USUAL.items():
        if event_type == abi.TYPE_SOFTWARE or resolver.pmus.cores:
            yield _event(
                name, _GENERIC_KINDS[event_type], "software" if event_type == abi.TYPE_SOFTWARE else "cpu"
            )
    yield _event("mem:ADDRESS[/LENGTH][:rwx]", "watchpoint", "breakpoint")
    for family, pmus in by_family(resolver.pmus).items():
        owners = {
            name: pmu
            for pmu in reversed(pmus if pmus[0].is_core else pmus[:1])
            for name in resolver.alias_names(pmu)
        }
        for name, pmu in sorted(owners.items(), key=lambda item: item[0]):
            if alias := resolver.alias(pmu, name):
                yield _event(
                    name if pmu.is_core else f"{family}/{name}/", "pmu", family, alias.unit, alias.description
                )
    try:
        yield from (_event(name, "tracepoint", "tracepoint") for name in resolver.tracefs.all_names())
    except AccessError as error:
        notes.append(str(error))


def _event(name: str, kind: str, pmu: str, unit: str = "", description: str = "") -> dict[str, str]:
    return {"name": name, "kind": kind, "pmu": pmu, "unit": unit, "description": description}
