"""A plan as JSON values."""

from collections.abc import Sequence
from typing import Any

from pmuscope.plan.model import Plan


def describe_plan(plan: Plan, devices: Sequence[Any] = ()) -> dict[str, Any]:
    """`devices` are the plans of devices that count beside it, with slice_ns, revisit_ns and describe()."""
    sets: list[dict[str, Any]] = [
        {
            "pmu": rotation.pmu.name,
            "cpus": sorted({cpu for place in rotation.places for cpu in place.only_on or (place.cpu,)}),
            "engine": rotation.engine,
            "why": rotation.why,
            "rotation": number,
            "events": [
                {"name": plan.events[event].name, "pmu": encoding.pmu.name, **encoding.attr_fields()}
                for event, encoding in members
            ],
        }
        for number, rotation in enumerate(plan.rotations)
        for members in rotation.sets
    ]
    sets += [one for device in devices for one in device.describe()]
    slots = [rotation.slot_ns for rotation in plan.rotations if rotation.slot_ns]
    timings = [(max(slots, default=plan.slice_ns), plan.revisit_ns)] * bool(plan.rotations)
    timings += [(device.slice_ns, device.revisit_ns) for device in devices]
    return {
        "slice_ns": max(slice_ns for slice_ns, _ in timings),
        "revisit_ns": max(revisit_ns for _, revisit_ns in timings),
        "engine": "+".join(dict.fromkeys(one["engine"] for one in sets)),
        "descriptors": plan.descriptors,
        "sets": sets,
        "unavailable": [{"name": one.name, "why": one.why_missing} for one in plan.events if one.why_missing]
        + [{"name": one.name, "why": one.note} for one in plan.metrics if one.formula == "NaN"],
        "notes": plan.notes,
    }
