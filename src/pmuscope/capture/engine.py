"""What all engines share: their interface, and the way from a set's columns to slices."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from pmuscope.plan.model import CounterSet, Place
from pmuscope.recording.layout import Health, Layout
from pmuscope.recording.slices import Slices

NEVER = 1 << 62


class Engine(Protocol):
    """A live producer of slices. It adds to the run's Layout and Health, and stamps CLOCK_MONOTONIC."""

    due_ns: int  # when `step` is next wanted; NEVER if it is not

    def start(self) -> None: ...

    def step(self, now_ns: int) -> None:
        """Do the timed work, quickly, and move `due_ns` on."""

    def flush(self) -> list[Slices]:
        """The slices since the last call. It is called at least once a second, and once after `stop`."""

    def stop(self) -> None:
        """Take the last reading."""

    def close(self) -> None: ...


class Outlet:
    """Names the slices of one set. An engine numbers channels by place; this gives them the layout's numbers.

    A group may hold events of several PMUs. Each PMU's events become a set on channels of their own.
    """

    def __init__(self, layout: Layout, members: CounterSet, places: Sequence[Place]) -> None:
        # A GPU's frequency is a level that is found from the difference of two readings.
        self.levels = np.array(
            [layout.events[one.event].level and not one.encoding.gpu_frequency for one in members]
        )
        self._per_second = np.array([member.encoding.gpu_frequency == "i915" for member in members])
        rows_of: dict[str, list[int]] = {}
        for row, member in enumerate(members):
            rows_of.setdefault(member.encoding.pmu.name, []).append(row)
        self._parts = []
        for pmu, rows in rows_of.items():
            events = tuple(members[row].event for row in rows)
            set_id = layout.sets.index(events) if events in layout.sets else layout.add_set(events)
            channels = np.array([layout.channel(pmu=pmu, **dict(place.keys)) for place in places], np.int64)
            self._parts.append((set_id, channels, rows if len(rows_of) > 1 else slice(None)))

    def publish(self, block: Slices) -> list[Slices]:
        if self._per_second.any():
            seconds = np.where(self._per_second[:, None], np.maximum(block.running_ns, 1) / 1e9, 1)
            block = replace(block, values=block.values / seconds)
        return [
            replace(
                block, set_id=set_id, channel=channels[block.channel], values=block.values[rows]
            ).by_channel()
            for set_id, channels, rows in self._parts
        ]


def note_contention(
    health: Health, pmu: str, lost_ns: float, planned_ns: float, tolerance: float = 0.0
) -> None:
    if lost_ns > planned_ns * tolerance:
        health.note(
            f"Someone else took counters on {pmu} for {min(lost_ns / planned_ns, 1):.1%} of their planned time "
            "(another profiler, or the NMI watchdog). That time is estimated, and the intervals are wider."
        )


def round_up_slice(ns: float) -> int:
    """The next of 1, 2, 5, 10, 20… nanoseconds."""
    return int(next(step * 10**power for power in range(19) for step in (1, 2, 5) if step * 10**power >= ns))
