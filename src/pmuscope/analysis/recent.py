"""The latest stretch of a run that never ends, in flat memory: what live views show."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pmuscope.analysis.estimate import grown
from pmuscope.analysis.grouping import By, Grouping
from pmuscope.analysis.metrics import Metric, Values, with_metrics
from pmuscope.analysis.summary import Summary
from pmuscope.analysis.timeline import Buckets, Timeline
from pmuscope.durations import SECOND
from pmuscope.recording.layout import Layout
from pmuscope.recording.slices import Floats, Ints, Slices, run_starts

_PATIENCE_NS = 2 * SECOND  # for a channel whose slices are late
_MOST_BUCKETS_AT_ONCE = 20_000
# A histogram's bin is the exponent and first five fraction bits of a float32, from 2**-20 up: each is 2 to 3% wide.
_BIN_SHIFT, _FIRST_BIN, _BINS = 18, (127 - 20) << 5, 64 << 5


@dataclass
class Stretch:
    """Buckets for which every channel has reported."""

    buckets: Buckets
    width_ns: int
    length_ns: int  # a run's last bucket is shorter than the others
    lumped: bool  # the first bucket also holds counts that came too late for their own


class _SkippingTimeline(Timeline):
    @property
    def given_until_ns(self) -> int:
        return self._first * self.width_ns

    def stretch(self, until_ns: int | None, *, lumped: bool = False) -> Stretch:
        start_ns, buckets = self.given_until_ns, self.take(self.pending(until_ns))
        return Stretch(buckets, self.width_ns, min(self.given_until_ns, self._end_ns) - start_ns, lumped)

    def skip_to(self, time_ns: int) -> None:
        """Leave out the buckets before this time. None may be pending."""
        self._first = max(self._first, time_ns // self.width_ns)


class Feed:
    """Turns live batches into stretches of buckets, for each of several (width, grouping) pairs."""

    def __init__(self, layout: Layout, wanted: Sequence[tuple[int, By]]) -> None:
        self._layout, self._summary = layout, Summary(layout)
        self._groupings = [Grouping(layout, by, final=False) for _, by in wanted]
        self._timelines = [
            _SkippingTimeline(self._summary.sums, grouping, width_ns)
            for (width_ns, _), grouping in zip(wanted, self._groupings, strict=True)
        ]
        self._summary.timelines += self._timelines
        self._metrics = [Metric(info, layout) for info in layout.metrics]
        self._reported_ns: dict[int, NDArray[Any]] = {}  # for each set, where each channel's last slice ends

    def add(self, blocks: Sequence[Slices], now_ns: int, *, is_last: bool = False) -> list[list[Stretch]]:
        """The new stretches of each timeline. `now_ns` counts from the start of the run."""
        origin_ns = self._layout.start_ns
        earliest_ns = min(
            (int(block.start_ns.min()) - origin_ns for block in blocks if len(block)), default=now_ns
        )
        stretches: list[list[Stretch]] = [[] for _ in self._timelines]
        for timeline, own in zip(self._timelines, stretches, strict=True):
            # After Ctrl-Z or a suspend, one slice may span hours.
            if now_ns - timeline.given_until_ns > _MOST_BUCKETS_AT_ONCE * timeline.width_ns:
                own.append(timeline.stretch(None))
                timeline.skip_to(now_ns - _MOST_BUCKETS_AT_ONCE * timeline.width_ns // 10)
        self._summary.add(blocks)
        settled_ns = self._settled_ns(blocks, now_ns)
        for timeline, own in zip(self._timelines, stretches, strict=True):
            lumped = earliest_ns < timeline.given_until_ns
            own.append(timeline.stretch(None if is_last else settled_ns, lumped=lumped))
        return [[one for one in own if len(one.buckets.time_ns)] for own in stretches]

    def _settled_ns(self, blocks: Sequence[Slices], now_ns: int) -> int:
        for block in filter(len, blocks):
            ends = grown(
                self._reported_ns.get(block.set_id, np.zeros(0, np.int64)), len(self._layout.channels)
            )
            np.maximum.at(ends, block.channel, block.end_ns - self._layout.start_ns)
            self._reported_ns[block.set_id] = ends
        ends = np.concatenate([np.zeros(0, np.int64), *self._reported_ns.values()])
        return int(ends[ends > max(now_ns - _PATIENCE_NS, 0)].min(initial=now_ns))

    def means(self, window: Window, timeline: int = 0) -> Values:
        """[row, group]: each event's rate per second or mean level over a window, then each metric over it."""
        events = len(self._layout.events)
        seconds = window.seconds or np.nan
        with np.errstate(all="ignore"):
            means = window.sums[:events] / window.known[:events]
            coverage = window.coverage[:events] / window.buckets
        is_count = np.c_[[not event.level for event in self._layout.events]]
        totals = np.where(is_count, means * window.buckets, means)
        channels = self._summary.sums.channels_by_group(self._groupings[timeline]) if self._metrics else []
        value, _, _, coverage = with_metrics(
            Values(totals, totals, totals, coverage), self._metrics, seconds, channels[: means.shape[1]]
        )
        value = np.vstack([np.where(is_count, totals / seconds, means), value[events:]])
        return Values(value, value, value, coverage)


def are_counts(layout: Layout) -> NDArray[np.bool_]:
    """For each row of a timeline, whether it is a count rather than a level or a metric."""
    return np.array([not event.level for event in layout.events] + [False] * len(layout.metrics))


class Window:
    """Sums and peaks over any number of buckets. Arrays are [row, group]; a count's peak is per second."""

    def __init__(self, rows: int, groups: int = 0) -> None:
        self.buckets, self.seconds = 0, 0.0
        self.sums, self.known, self.coverage = np.zeros((3, rows, groups))
        self.peak = np.full((rows, groups), np.nan)
        self._tally: tuple[Ints, Ints] | None = None  # a single stretch's histogram, which is sparse
        self._histogram = np.zeros(0, np.int64)

    @classmethod
    def of(cls, stretch: Stretch, is_count: NDArray[np.bool_], *, with_quantiles: bool = False) -> Window:
        values = stretch.buckets.values.value
        window = cls(*values.shape[:2])
        window.buckets = values.shape[2]
        window.seconds = stretch.length_ns / SECOND
        window.sums, window.coverage = values.sum(axis=2), stretch.buckets.values.coverage.sum(axis=2)
        window.known += window.buckets
        if (holed := ~np.isfinite(window.sums)).any():
            is_known = np.isfinite(values[holed])
            window.sums[holed], window.known[holed] = (
                values[holed].sum(axis=1, where=is_known),
                is_known.sum(axis=1),
            )
        values, per_second = values[:, :, stretch.lumped :], np.where(is_count, SECOND / stretch.width_ns, 1)
        if values.size:
            window.peak = np.fmax.reduce(values, axis=2) * per_second[:, None]
            if with_quantiles:
                window._tally = _tally(values, per_second)
        return window

    def add(self, other: Window, *, with_quantiles: bool = False) -> None:
        """`other` may have more groups. For quantiles, it must have come from `of`."""
        if more := other.sums.shape[1] - self.sums.shape[1]:
            self.sums, self.known, self.coverage = (
                np.pad(one, ((0, 0), (0, more))) for one in (self.sums, self.known, self.coverage)
            )
            self.peak = np.pad(self.peak, ((0, 0), (0, more)), constant_values=np.nan)
        self.buckets += other.buckets
        self.seconds += other.seconds
        self.sums += other.sums
        self.known += other.known
        self.coverage += other.coverage
        np.fmax(self.peak, other.peak, out=self.peak)
        if with_quantiles and other._tally:
            cells, counts = other._tally
            self._histogram = grown(self._histogram, self.peak.size * _BINS)
            self._histogram[cells] += counts

    def quantile(self, share: float) -> Floats:
        """Within 2% of the least value that this share of the buckets did not exceed."""
        (rows, groups), size = self.peak.shape, self.peak.size * _BINS
        below = grown(self._histogram, size)[:size].reshape(groups, rows, _BINS).cumsum(axis=2)
        bins = (below >= share * below[:, :, -1:]).argmax(axis=2).T
        middles = (
            (((bins + _FIRST_BIN) << _BIN_SHIFT) + (1 << _BIN_SHIFT) // 2).astype(np.int32).view(np.float32)
        )
        return np.minimum(np.where(bins > 0, middles, 0), self.peak)  # type: ignore[no-any-return]


def _tally(values: Floats, factor: Floats) -> tuple[Ints, Ints]:
    """The histogram's cells that are hit, as group * rows * _BINS + row * _BINS + bin, and how often each is."""
    rates = values.astype(np.float32)
    rates *= factor.astype(np.float32)[:, None, None]
    rates.sort(axis=2)
    rows, groups, _ = values.shape
    cells = rates.view(np.int32) >> _BIN_SHIFT
    cells.clip(_FIRST_BIN, _FIRST_BIN + _BINS - 1, out=cells)
    cells += (np.arange(rows * groups, dtype=np.int32).reshape(groups, rows).T * _BINS - _FIRST_BIN)[
        :, :, None
    ]
    cells = cells[~np.isnan(rates)] if np.isnan(rates[:, :, -1]).any() else cells.ravel()
    firsts = run_starts(cells)
    return cells[firsts], np.diff(firsts, append=len(cells))
