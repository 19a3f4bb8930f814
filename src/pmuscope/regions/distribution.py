"""How each event's count varies between executions, in memory that does not grow with their number."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pmuscope.recording.slices import Ints, run_starts

# A bin is a float32 rounded to 11 significant bits: exact up to 2,048, and within 0.05% beyond.
_DROPPED_BITS = 13
_BIN_BITS = 32 - _DROPPED_BITS
_SMALLEST_MERGE = 1 << 14


class Spread(NamedTuple):
    measured: int  # executions
    min: float
    median: float
    p99: float
    max: float


class Distribution:
    """A sparse histogram for each region and event, with the exact extremes."""

    def __init__(self, events: int) -> None:
        self._events = events
        self._keys: list[Ints] = [np.zeros(0, np.int64)]  # the first is sorted; the rest wait to be merged in
        self._counts: list[Ints] = [np.zeros(0, np.int64)]
        self._waiting = 0
        self._extremes: dict[int, tuple[float, float]] = {}

    def add(self, events: Sequence[int], regions: Ints, values: NDArray[Any]) -> None:
        """`values` is [event, execution], and each region's executions are together."""
        series = np.add.outer(events, regions * self._events)
        bins = (values.astype(np.float32).view(np.uint32) + (1 << _DROPPED_BITS - 1)) >> _DROPPED_BITS
        keys = np.sort(series << _BIN_BITS | bins, axis=None)
        firsts = run_starts(keys)
        self._keys.append(keys[firsts])
        self._counts.append(np.diff(firsts, append=len(keys)))
        self._waiting += len(firsts) + 64  # each array has a cost of its own
        if self._waiting > max(len(self._keys[0]), _SMALLEST_MERGE):
            self._merge()
        firsts = run_starts(regions)
        lows, highs = (extreme.reduceat(values, firsts, axis=1) for extreme in (np.minimum, np.maximum))
        for one, low, high in zip(
            *(part.ravel().tolist() for part in (series[:, firsts], lows, highs)), strict=True
        ):
            known = self._extremes.get(one, (low, high))
            self._extremes[one] = min(low, known[0]), max(high, known[1])

    def _merge(self) -> None:
        keys = np.concatenate(self._keys)
        order = np.argsort(keys, kind="stable")
        firsts = run_starts(keys[order])
        self._keys, self._counts = (
            [keys[order[firsts]]],
            [np.add.reduceat(np.concatenate(self._counts)[order], firsts)],
        )
        self._waiting = 0

    def spread(self, region: int, event: int, scale: float) -> Spread | None:
        series = region * self._events + event
        if series not in self._extremes:
            return None
        if self._waiting:
            self._merge()
        own = slice(*np.searchsorted(self._keys[0], [series << _BIN_BITS, series + 1 << _BIN_BITS]))
        low, high = self._extremes[series]
        values = (self._keys[0][own] << _DROPPED_BITS).astype(np.uint32).view(np.float32).astype(float)
        order = np.argsort(values)
        values, below = values[order].clip(low, high), np.cumsum(self._counts[0][own][order])
        median, p99 = values[np.searchsorted(below * 100, below[-1] * np.array([50, 99]))].tolist()
        return Spread(int(below[-1]), *(value * scale for value in (low, median, p99, high)))
