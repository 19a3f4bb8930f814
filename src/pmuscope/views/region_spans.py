"""When each region of a program ran."""

from collections.abc import Iterator

import numpy as np

from pmuscope.recording.layout import Layout
from pmuscope.recording.slices import Ints
from pmuscope.run import Run

PLACE_KEYS = ("host", "file", "thread", "context")  # regions in one place nest or follow one another


def region_channels(layout: Layout) -> list[int]:
    """The first channel of each region in each place. The others, of PMUs and devices, repeat its spans."""
    firsts: dict[tuple[object, ...], int] = {}
    for channel, keys in enumerate(layout.channels):
        if "region" in keys:
            firsts.setdefault(tuple(map(keys.get, (*PLACE_KEYS, "region", "within"))), channel)
    return list(firsts.values())


def region_spans(run: Run) -> Iterator[tuple[Ints, Ints, Ints]]:
    """Columns of channel, start and end, from the start of the run. Slices that touch make one span."""
    layout = run.layout
    is_wanted = np.zeros(len(layout.channels), bool)
    is_wanted[region_channels(layout)] = True
    # Every set accounts for all of a channel's time, so the first one seen on it tells the whole story.
    set_of = np.full(len(layout.channels), -1)
    for block in run.source.blocks() if is_wanted.any() else ():
        set_of[block.channel[set_of[block.channel] < 0]] = block.set_id
        rows = is_wanted[block.channel] & (set_of[block.channel] == block.set_id)
        if rows.any():
            channel = block.channel[rows]
            start_ns, end_ns = (
                np.maximum(ns[rows] - layout.start_ns, 0) for ns in (block.start_ns, block.end_ns)
            )
            parted = (channel[1:] != channel[:-1]) | (start_ns[1:] != end_ns[:-1])
            begins, ends = np.append(True, parted), np.append(parted, True)
            yield channel[begins], start_ns[begins], end_ns[ends]
