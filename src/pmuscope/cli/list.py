"""pmuscope list"""

import argparse
import importlib
import json
from typing import Any

from pmuscope.capture import devices
from pmuscope.cli import options
from pmuscope.errors import PmuscopeError, suggestion
from pmuscope.events.listing import list_events, list_families, matches
from pmuscope.events.metrics import list_metrics
from pmuscope.events.resolver import Resolver
from pmuscope.linux.sysfs import format_cpu_list
from pmuscope.views.text import format_table

_DESCRIPTION_WIDTH = 90


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pattern", nargs="?", help="part of a name, a glob, or a kind such as tracepoint")
    options.add_sysfs(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    resolver, pattern = Resolver(args.sysfs), args.pattern
    notes: list[str] = []
    known = list(list_events(resolver, notes))
    events = [one for one in known if matches(pattern, one["name"], one["pmu"]) or pattern == one["kind"]]
    for prefix, module in devices.PREFIX_MODULES.items():
        if pattern and pattern.startswith(prefix):
            events += importlib.import_module(module).list_device(pattern)
    families = [
        one
        for one in list_families(resolver)
        if matches(pattern, one["family"], one["kind"], *(unit["pmu"] for unit in one["units"]))
    ]
    metrics = [
        {"name": one.full_name, "unit": one.unit, "groups": list(one.groups), "description": one.description}
        for one in list_metrics(resolver)
        if matches(pattern, one.full_name, *one.groups) or pattern in ("metric", "metrics")
    ]
    if args.json:
        print(json.dumps({"pmus": families, "events": events, "metrics": metrics, "notes": notes}))
        return 0
    if not (families or events or metrics):
        raise PmuscopeError(
            " ".join(
                [f"Nothing matches {pattern!r}.{suggestion(pattern, (one['name'] for one in known))}", *notes]
            )
        )
    if not pattern and (tracepoints := sum(one["kind"] == "tracepoint" for one in events)):
        events = [one for one in events if one["kind"] != "tracepoint"]
        notes.append(
            f"There are also {tracepoints:,} tracepoints: `pmuscope list tracepoint`, or `pmuscope list sched:`."
        )
    tables = [
        format_table(
            ["PMU family", "unit", "serves CPUs", "read on CPU", "device", "terms"], _unit_rows(families)
        ),
        format_table(
            ["event", "kind", "unit", "description"],
            [[one["name"], one["kind"], one["unit"], _brief(one)] for one in events],
        ),
        format_table(
            ["metric", "unit", "description"], [[one["name"], one["unit"], _brief(one)] for one in metrics]
        ),
    ]
    print("\n\n".join(filter(None, tables + notes)))
    return 0


def _unit_rows(families: list[dict[str, Any]]) -> list[list[Any]]:
    return [
        [
            None if number else family["family"],
            unit["pmu"],
            format_cpu_list(unit["cpus"]),
            unit["read_on"],
            unit["device"],
            None if number else ", ".join(family["terms"]),
        ]
        for family in families
        for number, unit in enumerate(family["units"])
    ]


def _brief(entry: dict[str, Any]) -> str:
    text: str = entry["description"]
    return text if len(text) <= _DESCRIPTION_WIDTH else text[: _DESCRIPTION_WIDTH - 1] + "…"
