"""When each region of a program ran."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from pmuscope.recording.layout import Layout
from pmuscope.recording.slices import Ints
from pmuscope.run import Run


def region_channels(layout: Layout) -> list[int]:
    """One channel for each place where a region ran. Those that differ only in their PMU have the same spans."""
    firsts: dict[frozenset[tuple[str, object]], int] = {}
    for channel, keys in enumerate(layout.channels):
        if "region" in keys:
            firsts.setdefault(frozenset(item for item in keys.items() if item[0] != "pmu"), channel)
    return list(firsts.values())


def region_spans(run: Run) -> Iterator[tuple[Ints, Ints, Ints]]:
    """Columns of channel, start and end, from the start of the run, with each span once."""
    layout = run.layout
    is_wanted = np.zeros(len(layout.channels), bool)
    is_wanted[region_channels(layout)] = True
    # Every set accounts for all of a channel's time, so the first one seen on it tells the whole story.
    set_of = np.full(len(layout.channels), -1)
    for block in run.source.blocks() if is_wanted.any() else ():
        set_of[block.channel[set_of[block.channel] < 0]] = block.set_id
        rows = is_wanted[block.channel] & (set_of[block.channel] == block.set_id)
        if rows.any():
            start_ns, end_ns = (
                np.maximum(edge[rows] - layout.start_ns, 0) for edge in (block.start_ns, block.end_ns)
            )
            yield block.channel[rows], start_ns, end_ns
