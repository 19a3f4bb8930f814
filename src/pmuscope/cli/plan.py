"""pmuscope plan"""

import argparse
import itertools
import json
from typing import Any

from pmuscope.capture.request import prepare
from pmuscope.cli import counting, options
from pmuscope.durations import format_duration
from pmuscope.linux.sysfs import format_cpu_list
from pmuscope.plan.describe import describe_plan
from pmuscope.plan.planner import DEFAULT_SLICE_NS
from pmuscope.views.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_what(parser)
    options.add_where(parser)
    options.add_sysfs(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    prepared = prepare(counting.request_of(args, resolution_ns=DEFAULT_SLICE_NS))
    description = describe_plan(prepared.plan, prepared.devices)
    print(json.dumps(description) if args.json else "\n".join(map(printable, _lines(description))))
    return 0


def _lines(plan: dict[str, Any]) -> list[str]:
    lines = [
        f"slice {format_duration(plan['slice_ns'])}, revisit period {format_duration(plan['revisit_ns'])}, "
        f"{plan['descriptors']:,} descriptors"
    ]
    # Units with the same sets are shown once.
    units: dict[tuple[str, ...], list[str]] = {}
    for _, group in itertools.groupby(plan["sets"], key=lambda one: (one["pmu"], one.get("rotation"))):
        sets = list(group)
        cpus = [cpu for cpu in sets[0]["cpus"] if cpu >= 0]
        turns = f"{len(sets)} sets take turns" if len(sets) > 1 else "always on"
        body = (
            f"  {turns}; {sets[0]['engine']} engine, because {sets[0]['why']}",
            *(
                f"  {number:3}: {', '.join(event['name'] for event in one['events'])}"
                for number, one in enumerate(sets, 1)
            ),
        )
        units.setdefault(body, []).append(
            sets[0]["pmu"] + (f" on CPU {format_cpu_list(cpus)}" if cpus else "")
        )
    for body, names in units.items():
        lines += [
            "",
            "; ".join(names if len(names) <= 4 else [names[0], f"… {names[-1]} ({len(names)} PMUs)"]),
            *body,
        ]
    remarks = [f"not counted: {one['name']}: {one['why']}" for one in plan["unavailable"]]
    remarks += [f"note: {note}" for note in plan["notes"]]
    return lines + [""] * bool(remarks) + remarks
