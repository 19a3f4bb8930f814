"""Counters that a device collects by itself, outside the ring and switch engines.

Each entry names a module, imported only when it is asked for, with

    plan_device(events: list[str], metrics: list[str], request: Request) -> DevicePlan

A module whose events can be counted in the regions of pmuscope.Counters also has

    plan_regions(events: list[str], metrics: list[str], request: Request) -> RegionPlan
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

lazy from pmuscope.capture.engine import Engine
lazy from pmuscope.recording.layout import Health, Key, Layout

# `--engine NAME` hands this module all of -e and -M.
ENGINE_MODULES: dict[str, str] = {"pmcu": "pmuscope.capture.pmcu.engine"}

# Events and metrics written PREFIX/…/ go to this module, beside the others. For `pmuscope list PREFIX…` it also has
#     list_device(pattern: str) -> list[dict]   with the keys name, kind, pmu, unit and description
PREFIX_MODULES: dict[str, str] = {"oa": "pmuscope.gpu.intel.device", "cuda": "pmuscope.gpu.nvidia.device"}


class DevicePlan(Protocol):
    slice_ns: int
    revisit_ns: int

    def describe(self) -> list[dict[str, Any]]:
        """Its sets, as `plan --json` gives them: pmu, cpus, engine, why, and events that each have a name."""

    def open(self, layout: Layout, health: Health) -> Engine:
        """Add its events and metrics to `layout`, and get ready to count."""


class RegionPlan(Protocol):
    def open_regions(self, layout: Layout, health: Health) -> Sequence[RegionDevice]:
        """Add its events and metrics to `layout`, and get each of its devices ready to count."""


class RegionDevice(Protocol):
    """A device that takes its next pass at each region entry.

    Calls come in pairs, for one region at a time, on the thread that runs it. Their own cost is outside the
    region's CPU counts. Counters makes the slices, and scales what was seen by the number of executions.
    """

    events: Sequence[int]  # indexes into Layout.events; a ratio or rate is a `level`, and so is averaged
    keys: Mapping[str, Key]  # of its channels, such as pmu and device
    passes: int  # the executions of one region that it takes to give a value for every event

    def enter(self, region: str) -> None:
        """Start the next pass for this name. Each name has a rotation of its own."""

    def leave(self, region: str) -> Mapping[int, float]:
        """End the pass, and give the events that it completed, each as the value for one execution.

        An event that is left out, or NaN, was not observed in this execution.
        """

    def close(self) -> None: ...
