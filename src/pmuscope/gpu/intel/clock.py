"""From a GPU's wrapping timestamps to the CPU's clock."""

from bisect import bisect_left, bisect_right

import numpy as np

from pmuscope.durations import SECOND
from pmuscope.recording.slices import Ints

WRAP = 1 << 32  # reports and correlations have only their low 32 bits in common


class Clock:
    """Pairs of simultaneous readings of the two clocks. "Ticks" are report timestamps that never wrap."""

    def __init__(self, hz: int, ratio: int) -> None:
        self.hz = hz
        self._ratio = ratio  # ticks in one step of the timestamp that correlations read
        self._cpu_ns: list[int] = []
        self._ticks: list[int] = []
        self._positions: list[int] = []

    def correlate(self, cpu_ns: int, gpu_timestamp: int, position: int) -> None:
        """Add a pair that was read after `position` reports. One that does not move both clocks on is dropped."""
        ticks = gpu_timestamp * self._ratio % WRAP
        if self._ticks:
            ticks = _nearest(ticks, self._ticks[-1] + (cpu_ns - self._cpu_ns[-1]) * self.hz // SECOND)
            if cpu_ns <= self._cpu_ns[-1] or ticks <= self._ticks[-1]:
                return
        self._cpu_ns.append(cpu_ns)
        self._ticks.append(ticks)
        self._positions.append(position)

    def first_ticks(self, timestamp: int) -> int:
        """The ticks of a stream's first report. With no correlation at all, that report is time zero."""
        if not self._ticks:
            self.correlate(0, timestamp // self._ratio, 0)
        return _nearest(timestamp, self._ticks[0])

    def ticks_skipped(self, ticks: Ints, position: int, period: int) -> int:
        """The whole wraps that passed unseen before reports at `ticks`, of which the first is at `position`.

        The next correlation tells, since it was read just after the report that precedes it.
        """
        following = bisect_right(self._positions, position)
        if following == len(self._positions):
            return 0
        before = self._positions[following] - position - 1
        known = min(before, len(ticks) - 1)
        expected = int(ticks[known]) + (before - known) * period
        return max(_nearest(expected, self._ticks[following]) - expected, 0)

    def cpu_ns(self, ticks: Ints) -> Ints:
        """Rising ticks on the CPU's clock: straight between correlations, at the nominal rate beyond them."""
        first, last = int(ticks[0]), int(ticks[-1])
        near = slice(max(bisect_right(self._ticks, first) - 1, 0), bisect_left(self._ticks, last) + 1)
        known, cpu_ns = np.array(self._ticks[near]), np.array(self._cpu_ns[near])
        beyond = ticks - ticks.clip(known[0], known[-1])
        since = np.interp(ticks - known[0], known - known[0], cpu_ns - cpu_ns[0]) + beyond * (
            SECOND / self.hz
        )
        result: Ints = cpu_ns[0] + np.rint(since).astype(np.int64)
        return result


def _nearest(ticks: int, target: int) -> int:
    """`ticks`, give or take whole wraps."""
    return target + (ticks - target + WRAP // 2) % WRAP - WRAP // 2
