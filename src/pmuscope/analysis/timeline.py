"""Timelines: slices shared out among buckets of equal width, so that the buckets add up to the totals."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pmuscope.analysis.estimate import Estimated, Fill, grown
from pmuscope.analysis.grouping import IGNORED, Grouping
from pmuscope.analysis.intervals import interval
from pmuscope.analysis.metrics import Metric, Values, with_metrics
from pmuscope.analysis.sums import Sums
from pmuscope.durations import SECOND, format_duration
from pmuscope.errors import PmuscopeError
from pmuscope.recording.layout import EventInfo
from pmuscope.recording.slices import Floats, Ints, Slices, run_starts

MOST_CELLS = 250_000_000
_OVERHEAD = 16  # values that a bucket takes besides its events': times and working space
# Each set's track has these rows of times, then its events' observed counts. A second track holds estimates.
_TOUCHED, _ENABLED, _RUNNING, _COUNTS = range(4)
type _Track = tuple[tuple[int, ...], bool]
_FEWEST_VALUES_CUT = 2000  # per channel; with fewer, a loop over the channels costs more than it saves
_FEWEST_VALUES_SPREAD = 1 << 13  # below this, NumPy's cost per call outweighs the work


class Tally(NamedTuple):
    """What buckets are worked out from. Each array adds up along its last axis, which makes wider buckets."""

    seconds: Floats
    counts: Floats  # [event, group, bucket]
    times: NDArray[Any]  # [touched, enabled, running or estimated, event, group, bucket]
    unseen: Floats | None  # [estimate or variance, event, group, bucket]; None if everything was observed


class Evaluator(NamedTuple):
    """Turns a tally into the values of events and metrics."""

    events: list[EventInfo]
    metrics: list[Metric]
    channels: list[dict[int, set[int]]]

    def values(self, tally: Tally) -> Values:
        is_known, scale = self._scale(tally)
        _, enabled, running, _ = _distinct_times(tally)
        with np.errstate(all="ignore"):
            coverage = np.where(enabled > 1e-6, running / enabled, is_known).astype(float).clip(0, 1)
        coverage = np.broadcast_to(1.0 if (coverage == 1).all() else coverage, tally.counts.shape)
        if tally.unseen is None:
            value = low = high = tally.counts * scale
        else:
            fill, variance = np.maximum(tally.unseen, 0)
            unseen_share = 1 - coverage  # as the size of a missed burst, it keeps 0 from passing for certain
            value, low, high = (
                (tally.counts + one) * scale for one in (fill, *interval(fill, variance + fill, unseen_share))
            )
        return with_metrics(Values(value, low, high, coverage), self.metrics, tally.seconds, self.channels)

    def value_alone(self, tally: Tally) -> Floats:
        """`values(tally).value`, without the cost of the intervals."""
        counts = tally.counts if tally.unseen is None else tally.counts + np.maximum(tally.unseen[0], 0)
        value = counts * self._scale(tally)[1]
        exact = Values(value, value, value, np.broadcast_to(1.0, value.shape))
        return with_metrics(exact, self.metrics, tally.seconds, self.channels).value

    def _scale(self, tally: Tally) -> tuple[NDArray[np.bool_], Floats]:
        touched, enabled, running, estimated = _distinct_times(tally)
        seen = running + estimated
        is_known = (touched > 1e-6) & ((seen > 1e-6) | (enabled <= 1e-6))
        scale = np.where(is_known, np.reshape([event.scale for event in self.events], (-1, 1, 1)), np.nan)
        levels = [index for index, event in enumerate(self.events) if event.level]
        seen = np.broadcast_to(seen, scale.shape)[levels]
        scale[levels] /= np.where(seen > 0, seen, np.nan)
        return is_known, scale


def _distinct_times(tally: Tally) -> NDArray[Any]:
    """One event's times, if all share them."""
    return tally.times if tally.times.strides[1] else tally.times[:, :1]


@dataclass
class Buckets:
    """A stretch of a timeline. The arrays are [event or metric, group, bucket], and NaN where nothing is known."""

    time_ns: Ints  # the start of each bucket, from the start of the run
    names: list[str]
    units: list[str]
    key_names: tuple[str, ...]
    keys: list[tuple[Any, ...]]  # of each group
    series: list[tuple[int, int]]  # the (row, group) pairs that are worth showing, in order
    tally: Tally
    evaluator: Evaluator

    @cached_property
    def values(self) -> Values:
        return self.evaluator.values(self.tally)


class Timeline:
    """Takes estimated blocks, and gives out buckets in order.

    With `most_buckets` it is an outline: buckets widen to fit that many, and have no coverage or interval.
    """

    def __init__(
        self, sums: Sums, grouping: Grouping, width_ns: int, most_buckets: int | None = None
    ) -> None:
        self.width_ns, self.key_names = width_ns, grouping.names
        self._sums, self._layout, self._grouping = sums, sums.layout, grouping
        self._most_buckets = most_buckets
        self._first = 0  # buckets before this one were given out
        self._end_ns = 0
        self._tracks: dict[_Track, Floats] = {}  # [row, group, bucket]
        self._waiting: dict[_Track, list[tuple[NDArray[Any], ...]]] = {}
        self._waiting_values: dict[_Track, int] = {}
        self._metrics: list[Metric] = []

    def add(self, estimated: Estimated) -> None:
        block, fill = estimated.block, estimated.fill
        groups = self._grouping.of_channels()[block.channel]
        start, end = block.start_ns - self._layout.start_ns, block.end_ns - self._layout.start_ns
        self._end_ns = max(self._end_ns, int(end.max(where=groups != IGNORED, initial=0)))
        while self._most_buckets and self._end_ns > self._most_buckets * self.width_ns:
            self._widen()
        if self._grouping.uses_restated:
            groups = self._add_shapeless(estimated, groups, start, end)
        if fill is None:
            self._add_whole(estimated.events, block, groups, start, end)
        elif self._most_buckets:  # an outline shows only values, so the estimates simply join the counts
            values, known_ns = block.values.astype(float), block.running_ns.astype(float)
            values[:, fill.rows] += fill.values
            known_ns[fill.rows] += fill.unobserved_ns * ~fill.blind
            times = np.stack([np.maximum(end - start, 1), block.enabled_ns, known_ns])
            self._queue((estimated.events, False), groups, start, end, times, values)
        else:
            self._add_partial(estimated.events, block, fill, groups, start, end)

    def _add_shapeless(self, estimated: Estimated, groups: Ints, start: Ints, end: Ints) -> Ints:
        """A thread's share is known only as a total, so its buckets are estimates. Returns the other groups."""
        block, fill, channels = estimated.block, estimated.fill, self._layout.channels
        numbers, positions = np.unique(block.channel, return_inverse=True)
        is_restated = np.array(["restates" in channels[number] for number in numbers.tolist()])[positions]
        rows = is_restated & (start // self.width_ns < (end - 1) // self.width_ns)
        if rows.any():
            values = block.values
            if fill:
                values = values.astype(float)
                values[:, fill.rows] += fill.values
            columns = (groups, start, end, np.stack([end - start] * 2), values, values**2.0)
            self._queue((estimated.events, True), *(one[..., rows] for one in columns))
        return np.where(rows, IGNORED, groups)

    def _add_whole(
        self, events: tuple[int, ...], block: Slices, groups: Ints, start: Ints, end: Ints
    ) -> None:
        times = np.stack([np.maximum(end - start, 1), block.enabled_ns, block.running_ns])
        channel, values = block.channel, block.values
        take_turns = channel[0] != channel[-1] and (end - start).sum() <= end.max() - start.min()
        if take_turns and (groups == groups[0]).all():  # as a GPU's contexts do, so they can be cut as one
            order = np.argsort(start, kind="stable")
            start, end, times, values = (one.take(order, axis=-1) for one in (start, end, times, values))
            channel = groups
        firsts = run_starts(channel)
        overlaps = np.count_nonzero((start[1:] < end[:-1]) & (channel[1:] == channel[:-1]))
        is_fine = int(end[-1] - start[firsts[-1]]) * 16 > self.width_ns * (len(block) - firsts[-1])
        if is_fine and not overlaps and values.size >= _FEWEST_VALUES_CUT * len(firsts):
            for own in map(slice, firsts, [*firsts[1:], len(block)], strict=True):
                self._cut(events, groups[own.start], start[own], end[own], times[:, own], values[:, own])
        else:
            self._queue((events, False), groups, start, end, times, values)

    def _cut(
        self, events: tuple[int, ...], group: int, start: Ints, end: Ints, times: Ints, values: NDArray[Any]
    ) -> None:
        """One channel's slices, which follow one another. Where most cross an edge, cut their running sums."""
        if group == IGNORED:
            return
        first = max(min(start[0], end[0] - 1) // self.width_ns, self._first)
        last = max((end[-1] - 1) // self.width_ns, first)
        room = self._room((events, False), len(times) + len(values), last + 1 - self._first)
        edges = np.arange(first + 1, last + 1) * self.width_ns
        crossing = np.searchsorted(end, edges, side="right")
        beyond = np.minimum((end[crossing] - edges) / times[_TOUCHED, crossing], 1)
        cells = room[:, group, first - self._first : last + 1 - self._first]
        cells[:_COUNTS] += _between_edges(times, crossing, beyond)
        fired = np.flatnonzero(values.any(axis=1))  # of hundreds of events, most are idle
        rows = slice(None) if len(fired) == len(values) else fired
        cells[_COUNTS:][rows] += _between_edges(values[rows], crossing, beyond)

    def _add_partial(
        self, events: tuple[int, ...], block: Slices, fill: Fill, groups: Ints, start: Ints, end: Ints
    ) -> None:
        """Observed counts go before and after the gap, and the estimate goes into it."""
        placed = block.gap_ns > 0
        gap_start = np.minimum(start + block.gap_at_ns * placed, end)
        gap_end = np.where(placed, np.minimum(gap_start + block.gap_ns, end), end)
        observed = np.array([np.maximum(end - start, 1), block.running_ns, block.running_ns]), block.values
        if len(rows := np.flatnonzero(gap_start > start)):
            head = np.zeros(len(block))
            head[rows] = ((gap_start - start) / np.maximum(end - start - block.gap_ns, 1))[rows].clip(0, 1)
            heads = (one[:, rows] * head[rows] for one in observed)
            self._queue((events, False), groups[rows], start[rows], gap_start[rows], *heads)
            observed = observed[0] * (1 - head), observed[1] * (1 - head)
        self._queue((events, False), groups, np.where(placed, gap_end, start), end, *observed)
        # The rows of this track: unobserved time, how much of it has an estimate, the estimates, their variances.
        rows = np.flatnonzero(block.enabled_ns > block.running_ns)
        estimates = np.zeros((2 + 2 * len(events), len(rows)))
        estimates[0] = block.enabled_ns[rows] - block.running_ns[rows]
        variance = np.where(fill.paired, fill.variance, fill.values**2)
        filled = slice(None) if len(fill.rows) == len(rows) else np.searchsorted(rows, fill.rows)
        estimates[1:, filled] = np.vstack([fill.unobserved_ns * ~fill.blind, fill.values, variance])
        amounts = np.split(estimates, [2, 2 + len(events)])
        self._queue((events, True), groups[rows], gap_start[rows], gap_end[rows], *amounts)

    def _queue(self, track: _Track, *columns: NDArray[Any]) -> None:
        """Rotation gives many small blocks, so they wait to be spread together."""
        self._waiting.setdefault(track, []).append(columns)
        self._waiting_values[track] = self._waiting_values.get(track, 0) + columns[-1].size
        if self._waiting_values[track] >= _FEWEST_VALUES_SPREAD:
            self._spread_waiting(track)

    def _spread_waiting(self, track: _Track) -> None:
        del self._waiting_values[track]
        groups, start, end, *amounts = (
            np.concatenate(pieces, axis=-1) if len(pieces) > 1 else pieces[0]
            for pieces in zip(*self._waiting.pop(track), strict=True)
        )
        self._spread(track, groups, start, end, amounts)

    def _spread(
        self,
        track: _Track,
        groups: Ints,
        start: Ints,
        end: Ints,
        amounts: Sequence[NDArray[Any]],
    ) -> None:
        """Put each column in the bucket where it starts, then pass on what lies beyond each edge that it crosses."""
        if (groups == IGNORED).any():
            kept = groups != IGNORED
            groups, start, end, amounts = (
                groups[kept],
                start[kept],
                end[kept],
                [one[:, kept] for one in amounts],
            )
        if not len(groups):
            return
        # A slice of no length on an edge goes before it, since there may be no bucket after.
        first = np.maximum(np.minimum(start, end - 1) // self.width_ns, self._first)
        last = np.maximum((end - 1) // self.width_ns, first)
        cells = self._room(track, sum(map(len, amounts)), int(last.max()) + 1 - self._first)
        buckets = cells.shape[2]
        home = groups * buckets + first - self._first
        crossing = np.flatnonzero(last > first)
        edges = (last - first)[crossing]
        source = crossing.repeat(edges)
        step = np.arange(len(source)) - (np.cumsum(edges) - edges).repeat(edges) + 1
        beyond = (end[source] - (first[source] + step) * self.width_ns) / (end - start)[source]
        runs, entered = run_starts(home), home[source] + step
        flat, first_row = cells.reshape(-1), 0
        for amount in amounts:
            fired = np.flatnonzero(amount.any(axis=1))
            rows = np.c_[first_row + fired] * cells[0].size
            first_row += len(amount)
            amount = amount if len(fired) == len(amount) else amount[fired]
            moved = _beyond_edges(amount, source, beyond).ravel()
            # `at` is quick only with one index, and values that need no casting.
            began = np.add.reduceat(amount, runs, axis=1).astype(float)
            np.add.at(flat, (rows + home[runs]).ravel(), began.ravel())
            targets = (rows + entered).ravel()
            np.add.at(flat, targets, moved)
            np.subtract.at(flat, np.subtract(targets, 1, out=targets), moved)

    def _room(self, track: _Track, rows: int, buckets: int) -> Floats:
        self.refuse_too_many(buckets)
        cells = self._tracks.get(track, np.zeros((rows, 0, 0)))
        self._tracks[track] = np.ascontiguousarray(
            grown(grown(cells, len(self._grouping.keys), axis=1), buckets)
        )
        return self._tracks[track]

    def refuse_too_many(self, buckets: int) -> None:
        if buckets * max(len(self._grouping.keys), 1) * (len(self._layout.events) + _OVERHEAD) > MOST_CELLS:
            raise PmuscopeError(
                f"Buckets of {format_duration(self.width_ns)} would need more than {MOST_CELLS:,} values in memory "
                "at once. Choose a longer interval or a coarser key."
            )

    def _widen(self) -> None:
        self.width_ns *= 2
        for track, cells in self._tracks.items():
            self._tracks[track] = np.add.reduceat(cells, np.arange(0, cells.shape[2], 2), axis=2)

    def pending(self, until_ns: int | None = None) -> int:
        """How many buckets end by `until_ns` and have not been given out. None means that no more slices will come."""
        complete = (
            -(-self._end_ns // self.width_ns)
            if until_ns is None
            else min(until_ns, self._end_ns) // self.width_ns
        )
        return max(complete - self._first, 0)

    def take(self, count: int) -> Buckets:
        """Give out the next buckets. Anything that arrives for them later goes into the first one still held."""
        for track in list(self._waiting):
            self._spread_waiting(track)
        shape = (len(self._layout.events), len(self._grouping.keys), count)
        shares_times = all(events == tuple(range(shape[0])) for events, _ in self._tracks)
        times = np.zeros((_COUNTS + 1, 1 if shares_times else shape[0], *shape[1:]), np.float32)
        counts = np.zeros(shape)
        unseen = None
        for (events, is_estimate), cells in self._tracks.items():
            taken, self._tracks[events, is_estimate] = cells[:, : shape[1], :count], cells[:, :, count:]
            is_run = events == tuple(range(events[0], events[0] + len(events)))  # a slice adds in place
            rows = slice(events[0], events[-1] + 1) if is_run else list(events)
            where = (rows, slice(taken.shape[1]), slice(taken.shape[2]))
            if is_estimate:
                unseen = np.zeros((2, *shape)) if unseen is None else unseen
                times[_TOUCHED][where] += taken[0]
                times[_ENABLED][where] += taken[0]
                times[_COUNTS][where] += taken[1]
                unseen[0][where] += taken[2 : 2 + len(events)]
                unseen[1][where] += taken[2 + len(events) :]
            else:
                counts[where] += taken[_COUNTS:]
                for row in (_TOUCHED, _ENABLED, _RUNNING):
                    times[row][where] += taken[row]
        time_ns = (self._first + np.arange(count)) * self.width_ns
        self._first += count
        times = np.broadcast_to(times, (len(times), *shape)) if shares_times else times
        seconds = np.minimum(self._end_ns - time_ns, self.width_ns) / SECOND
        return self._buckets(time_ns, Tally(seconds, counts, times, unseen))

    def _buckets(self, time_ns: Ints, tally: Tally) -> Buckets:
        layout = self._layout
        self._metrics += [Metric(info, layout) for info in layout.metrics[len(self._metrics) :]]
        channels = self._sums.channels_by_group(self._grouping)
        inputs = {index: [index] for index, event in enumerate(layout.events) if not event.hidden}
        inputs |= {
            index: list(one.inputs.values()) for index, one in enumerate(self._metrics, len(layout.events))
        }
        order = self._grouping.in_order()
        return Buckets(
            time_ns,
            [event.name for event in layout.events] + [metric.name for metric in layout.metrics],
            [event.unit for event in layout.events] + [metric.unit for metric in layout.metrics],
            self._grouping.names,
            list(self._grouping.keys),
            [
                (row, group)
                for row, needs in inputs.items()
                for group in order
                if all(map(channels[group].__contains__, needs))
            ],
            tally,
            Evaluator(list(layout.events), list(self._metrics), channels),
        )


def _beyond_edges(amounts: NDArray[Any], crossing: Ints, beyond: Floats) -> Floats:
    moved: Floats = amounts.take(crossing, axis=1) * beyond
    if amounts.dtype.kind == "i":  # whole counts stay whole
        np.rint(moved, out=moved)
    return moved


def _between_edges(amounts: NDArray[Any], crossing: Ints, beyond: Floats) -> Floats:
    """Each row's amount between one edge and the next, given the slice at each edge and its share beyond it."""
    moved = _beyond_edges(amounts, crossing, beyond)
    running = amounts.cumsum(axis=1)
    before = np.zeros((len(amounts), len(crossing) + 2))
    np.subtract(running.take(crossing, axis=1), moved, out=before[:, 1:-1])
    before[:, -1] = running[:, -1]
    return before[:, 1:] - before[:, :-1]
