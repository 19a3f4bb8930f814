"""A timeline for a live run: cheap at one bucket per slice, and able to leap over a pause."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pmuscope.analysis.estimate import Estimated
from pmuscope.analysis.grouping import IGNORED
from pmuscope.analysis.timeline import Buckets, Timeline
from pmuscope.durations import SECOND
from pmuscope.recording.slices import Floats, Ints, run_starts

_FEWEST_VALUES_PER_CHANNEL = 2000  # with fewer, a loop over the channels costs more than it saves


@dataclass
class Stretch:
    """Buckets for which every channel has reported."""

    buckets: Buckets
    width_ns: int
    lumped: bool  # the first bucket also holds counts that came too late for their own


class LiveTimeline(Timeline):
    _skipped_ns = 0
    is_lumped = False  # the next bucket

    @property
    def given_until_ns(self) -> int:
        return self._first * self.width_ns

    def add(self, estimated: Estimated) -> None:
        """Fully observed slices follow one another on each channel, so their running sums can be cut at the edges."""
        block = estimated.block
        firsts = run_starts(block.channel).tolist()
        if estimated.fill or block.values.size < _FEWEST_VALUES_PER_CHANNEL * len(firsts):
            super().add(estimated)
            return
        groups, width_ns = self._grouping.of_channels(), self.width_ns
        starts, ends = block.start_ns - self._layout.start_ns, block.end_ns - self._layout.start_ns
        times = np.stack([np.maximum(ends - starts, 1), block.enabled_ns, block.running_ns])
        for own in map(slice, firsts, [*firsts[1:], len(block)]):
            group, start, end = groups[block.channel[own.start]], starts[own], ends[own]
            if group == IGNORED:
                continue
            self._end_ns = max(self._end_ns, int(end[-1]))
            first = max(start[0] // width_ns, self._first)
            last = max((end[-1] - 1) // width_ns, first)
            edges = np.arange(first + 1, last + 1) * width_ns
            crossing = np.searchsorted(end, edges, side="right")
            beyond = np.minimum((end[crossing] - edges) / times[0, own][crossing], 1)
            room = self._room(
                (estimated.events, False), len(times) + len(block.values), last + 1 - self._first
            )
            cells = room[:, group, first - self._first : last + 1 - self._first]
            cells[: len(times)] += _cut(times[:, own], crossing, beyond)
            fired = np.flatnonzero(block.values[:, own].any(axis=1))  # of hundreds of events, most are idle
            cells[len(times) + fired] += _cut(block.values[fired, own], crossing, beyond)

    def stretch(self, until_ns: int | None) -> Stretch:
        buckets, lumped = self.take(self.pending(until_ns)), self.is_lumped
        if len(buckets.time_ns):
            buckets.tally.seconds[0] += self._skipped_ns / SECOND
            self._skipped_ns, self.is_lumped = 0, False
        return Stretch(buckets, self.width_ns, lumped)

    def skip_to(self, time_ns: int) -> None:
        """Fold all before this time into the next bucket. None may be pending."""
        skipped = max(time_ns // self.width_ns - self._first, 0)
        self._first += skipped
        self._skipped_ns += skipped * self.width_ns


def _cut(amounts: NDArray[Any], crossing: Ints, beyond: Floats) -> Floats:
    """Each row's amount between one edge and the next, given the slice at each edge and its share beyond it."""
    moved = amounts.take(crossing, axis=1) * beyond
    if amounts.dtype.kind == "i":  # whole counts stay whole
        np.rint(moved, out=moved)
    running = amounts.cumsum(axis=1)
    before = np.zeros((len(amounts), len(crossing) + 2))
    np.subtract(running.take(crossing, axis=1), moved, out=before[:, 1:-1])
    before[:, -1] = running[:, -1]
    return before[:, 1:] - before[:, :-1]
