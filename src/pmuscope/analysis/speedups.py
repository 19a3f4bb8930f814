"""How much being watched changed a program's speed, which widens the intervals of rotated events."""

import numpy as np

from pmuscope.recording.layout import Layout
from pmuscope.recording.slices import Floats

_CLUSTERING = 0.2  # a turn tends to end among its own set's hits, because the program is slow there
_SATURATED = 2  # time in traps, over the program's own


def speedups(layout: Layout, sets: dict[tuple[int, ...], dict[str, Floats]]) -> dict[tuple[int, ...], Floats]:
    """For each set and channel, how many times faster, and slower, the program may have run between its turns.

    Counting a tracepoint or watchpoint holds the program up, so it is slower while its busy events are watched.
    """
    size = max((len(sums["slices"]) for sums in sets.values()), default=0)
    rotated = [
        events
        for events, sums in sets.items()
        if any(layout.events[event].hit_cost_ns for event in events)
        and (sums["running"] < sums["enabled"]).any()
    ]
    held_up, running = np.zeros((2, len(rotated), size))
    for row, events in enumerate(rotated):
        sums = sets[events]
        costs_ns = np.array([layout.events[event].hit_cost_ns for event in events], float)
        held_up[row, : len(sums["slices"])] = costs_ns @ sums["count"]
        running[row, : len(sums["slices"])] = sums["running"]
    with np.errstate(all="ignore"):
        own = np.nan_to_num(held_up / running)
        others = np.nan_to_num((held_up.sum(axis=0) - held_up) / (running.sum(axis=0) - running))
        excess = np.maximum(own - others, 0)
        # If traps could explain a set's whole time, the program may run any number of times faster. They are
        # also taken out of the times, at a cost that may be too high, so there the error can go either way.
        traps = [keys.get("pmu") == "breakpoint" for keys in layout.channels[:size]]
        is_trapped = np.pad(np.array(traps, bool), (0, size - len(traps)))
        either_way = np.where(own > others, 1 / np.maximum(1 - excess, 0), 1 + others - own)
        faster = np.where(is_trapped, either_way, 1 + excess + excess**2)
        slower = np.where(is_trapped, either_way, 1 + np.maximum(others - own, 0))
    # A program that does little but trap shows the same rate of hits whatever its true one.
    both = np.stack([faster, slower], axis=1) + (_CLUSTERING * own + np.maximum(own - _SATURATED, 0))[:, None]
    ratios = dict(zip(rotated, both, strict=True))
    return {
        events: ratios.get(events, np.ones((2, size)))[:, : len(sums["slices"])]
        for events, sums in sets.items()
    }
