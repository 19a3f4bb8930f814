"""The latest stretch of a run that never ends, in flat memory: what live views show."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pmuscope.analysis.estimate import grown
from pmuscope.analysis.grouping import By, Grouping
from pmuscope.analysis.recent_timeline import LiveTimeline, Stretch
from pmuscope.analysis.summary import Summary
from pmuscope.analysis.timeline import Buckets, Tally
from pmuscope.durations import SECOND
from pmuscope.recording.layout import Layout
from pmuscope.recording.slices import Floats, Ints, Slices, run_starts

_PATIENCE_NS = 2 * SECOND  # for a channel whose slices are late
_LONGEST_BACKLOG_NS = 2 * _PATIENCE_NS
# A histogram's bin is the exponent and first five fraction bits of a float32, from 2**-20 up: each is 2 to 3% wide.
_BIN_SHIFT, _FIRST_BIN, _BINS = 18, (127 - 20) << 5, 64 << 5


@dataclass(frozen=True)
class Reading:
    """What a window comes to. Arrays are [row, group]."""

    labels: Buckets  # for its names, units, keys and series
    is_count: NDArray[np.bool_]  # [row]; the others are levels and metrics
    total: Floats  # of counts
    mean: Floats  # a count's is per second
    coverage: Floats


class Feed:
    """Turns live batches into stretches of buckets, for each of several (width, grouping) pairs."""

    def __init__(self, layout: Layout, wanted: Sequence[tuple[int, By]]) -> None:
        self._layout, self._summary = layout, Summary(layout)
        self._timelines = [
            LiveTimeline(self._summary.sums, Grouping(layout, by, final=False), width_ns)
            for width_ns, by in wanted
        ]
        self._summary.timelines += self._timelines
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
            if now_ns - timeline.given_until_ns > _LONGEST_BACKLOG_NS + timeline.width_ns:
                own.append(timeline.stretch(None))
                timeline.skip_to(now_ns - _PATIENCE_NS)
        self._summary.add(blocks)
        settled_ns = self._settled_ns(blocks, now_ns)
        for timeline, own in zip(self._timelines, stretches, strict=True):
            timeline.is_lumped |= earliest_ns < timeline.given_until_ns
            own.append(timeline.stretch(None if is_last else settled_ns))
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


def _are_counts(buckets: Buckets) -> NDArray[np.bool_]:
    evaluator = buckets.evaluator
    return np.array([not event.level for event in evaluator.events] + [False] * len(evaluator.metrics))


class Window:
    """Any number of stretches, as one wide bucket and the extremes of the narrow ones. Arrays are [row, group]."""

    def __init__(self) -> None:
        self.merged: Buckets | None = None
        self.peak = np.zeros((0, 0))  # a count's is per second
        self._hits: tuple[Ints, Ints] | None = None  # a single stretch's histogram, which is sparse
        self._histogram = np.zeros(0, np.int64)

    @classmethod
    def of(cls, stretch: Stretch, *, with_peaks: bool = True, with_quantiles: bool = False) -> Window:
        window, buckets = cls(), stretch.buckets
        # Rounding must not leave a negative estimate, or a running total would fall.
        *sums, unseen = (
            None if one is None else one.sum(axis=-1, keepdims=True, dtype=float) for one in buckets.tally
        )
        tally = Tally._make([*sums, None if unseen is None else np.maximum(unseen, 0)])
        window.merged = replace(buckets, time_ns=buckets.time_ns[:1], tally=tally)
        window.peak = np.full((len(buckets.names), len(buckets.keys)), np.nan)
        if with_peaks and len(buckets.time_ns) > stretch.lumped:
            values = buckets.evaluator.value_alone(buckets.tally)[:, :, stretch.lumped :]
            per_second = np.where(_are_counts(buckets), SECOND / stretch.width_ns, 1)
            window.peak = np.fmax.reduce(values, axis=2) * per_second[:, None]
            window._hits = _hits(values, per_second) if with_quantiles else None
        return window

    @property
    def seconds(self) -> float:
        return float(self.merged.tally.seconds[0]) if self.merged else 0.0

    def reading(self) -> Reading:
        """The window must not be empty."""
        assert self.merged
        is_count, values = _are_counts(self.merged), self.merged.values
        value = values.value[:, :, 0]
        mean = value / np.where(is_count, self.seconds, 1)[:, None]
        return Reading(
            self.merged, is_count, np.where(is_count[:, None], value, np.nan), mean, values.coverage[:, :, 0]
        )

    def add(self, other: Window, *, with_quantiles: bool = False) -> None:
        """`other` is later, and may have more groups. For quantiles, it must have come from `of`."""
        if self.merged and other.merged:
            pairs = zip(self.merged.tally, other.merged.tally, strict=True)
            tally = Tally._make(_added(*pair, len(other.merged.keys)) for pair in pairs)
            more = other.peak.shape[1] - self.peak.shape[1]
            earlier = np.pad(self.peak, ((0, 0), (0, more)), constant_values=np.nan) if more else self.peak
            self.merged, self.peak = replace(other.merged, tally=tally), np.fmax(earlier, other.peak)
        elif other.merged:
            self.merged, self.peak = other.merged, other.peak
        if with_quantiles and other._hits:
            cells, counts = other._hits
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
        return np.minimum(np.where(bins > 0, middles, 0), self.peak)


def _added(earlier: Floats | None, later: Floats | None, groups: int) -> Floats | None:
    if earlier is None:
        return later
    if earlier.ndim > 1 and earlier.shape[-2] < groups:
        earlier = grown(earlier, groups, axis=-2)[..., :groups, :]
    return earlier if later is None else earlier + later


def _hits(values: Floats, factor: Floats) -> tuple[Ints, Ints]:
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
