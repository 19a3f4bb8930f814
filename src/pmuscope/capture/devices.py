"""Counters that a device collects by itself, outside the ring and switch engines.

Each entry names a module, imported only when it is asked for, with

    plan_device(events: list[str], metrics: list[str], request: Request) -> DevicePlan
"""

from __future__ import annotations

from typing import Any, Protocol

from pmuscope.capture.engine import Engine
from pmuscope.recording.layout import Health, Layout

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
