"""Estimating what was counted while nobody was looking. docs/estimates.md gives the method."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pmuscope.recording.layout import Layout
from pmuscope.recording.slices import Flag, Floats, Ints, Slices, run_starts

_STEADY = 0.01  # neighbouring rates this close show what a switch between them cost
_LEAST_STEADY_COUNT = 200
_MOSTLY = 0.3
_SWITCHES_KEPT = 256
_EVEN = 0.98  # the mean turn, over the mean weighted by length
_ENOUGH_TURNS = 6
_NEIGHBOURHOOD = 5  # observations on each side
_REACH = 100  # times their own length is as much of a gap as its neighbours speak for


@dataclass
class Fill:
    """The estimates for those slices of a block that went partly or wholly unobserved."""

    rows: Ints
    unobserved_ns: Floats
    values: Floats  # [event, row]
    variance: Floats  # 0 where not `paired`
    paired: NDArray[np.bool_]  # there is an observation on both sides
    blind: NDArray[np.bool_]  # there is none on either side, so `values` is 0 for now
    stretch_ns: Floats  # the whole unobserved stretch that the row is part of, as far as is known
    switching_ns: Floats  # the part of `unobserved_ns` that the kernel counted as running


@dataclass
class EvenTurns:
    """The estimates for a block whose channels have equally many slices, each the same gap and then the same turn.

    A device that keeps time itself gives millions of these, and their totals need far less than a Fill.
    """

    gap_ns: int
    turn_ns: int
    pairs: Floats  # [event, channel, slice]: the count before the gap plus the count after it
    steps: Floats  # and the one less the other

    @property
    def per_pair(self) -> float:
        return self.gap_ns / (2 * self.turn_ns)

    @property
    def variance_per_squared_step(self) -> float:
        return self.gap_ns * (self.gap_ns + self.turn_ns) / (2 * self.turn_ns**2)

    def as_fill(self) -> Fill:
        pairs, steps = (one.reshape(len(one), -1) for one in (self.pairs, self.steps))
        gaps, paired = np.full(pairs.shape[1], float(self.gap_ns)), np.ones(pairs.shape[1], bool)
        values, variance = pairs * self.per_pair, steps**2 * self.variance_per_squared_step
        return Fill(np.arange(len(gaps)), gaps, values, variance, paired, ~paired, gaps, np.zeros_like(gaps))


@dataclass
class Estimated:
    """A block whose values all add up: a level is multiplied by its running time."""

    events: tuple[int, ...]
    block: Slices
    estimates: Fill | EvenTurns | None

    @cached_property
    def fill(self) -> Fill | None:
        return self.estimates.as_fill() if isinstance(self.estimates, EvenTurns) else self.estimates


def grown(array: NDArray[Any], size: int, axis: int = -1) -> NDArray[Any]:
    """`array`, padded with zeros to at least `size` along an axis. It grows by doubling."""
    if array.shape[axis] >= size:
        return array
    shape = list(array.shape)
    shape[axis] = max(size, 2 * shape[axis])
    larger = np.zeros(shape, array.dtype)
    larger[tuple(map(slice, array.shape))] = array
    return larger


class Estimator:
    """Takes a source's blocks in order, and remembers each channel's last observation between them."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._memories: dict[tuple[int, ...], _Memory] = {}

    def estimate(self, block: Slices) -> Iterator[Estimated]:
        if not len(block):
            return
        events = self._layout.sets[block.set_id]
        levels = [self._layout.events[event].level for event in events]
        if any(levels):
            block = replace(block, values=block.values * np.where(np.c_[levels], block.running_ns, 1.0))
        parts = [(events, block)]
        if block.values.dtype.kind == "f" and not np.isfinite(block.values).all():
            parts = [
                ((event,), _without_nan(block, row)) for event, row in zip(events, block.values, strict=True)
            ]
        for events, block in parts:
            if events not in self._memories:
                self._memories[events] = _Memory(len(events))
            yield Estimated(events, block, self._memories[events].fill(block))


def _without_nan(block: Slices, values: Floats) -> Slices:
    seen = np.isfinite(values)
    return replace(block, values=np.where(seen, values, 0)[None], running_ns=block.running_ns * seen)


class _Memory:
    def __init__(self, events: int) -> None:
        self._counts = np.zeros((events, 0))
        self._running = np.zeros(0)
        self._stretch = np.zeros(0)  # unobserved since then
        self._ever = np.zeros((events + 1, 0))  # all counts so far, and last the running time
        self._switch_time = _SwitchTime(events)
        self._whole: Slices | None = None

    def fill(self, block: Slices) -> Fill | EvenTurns | None:
        if even := self._even_turns(block):
            return even
        unobserved = block.enabled_ns - block.running_ns
        if not unobserved.any():
            self._whole = block  # most sets never need an estimate, so its sums wait until one does
            return None
        if self._whole:
            self._estimate(self._whole, np.zeros(len(self._whole)))
            self._whole = None
        return self._estimate(block, np.where(block.flags & Flag.OFFLINE.value, 0.0, unobserved))

    def _even_turns(self, block: Slices) -> EvenTurns | None:
        columns = (block.enabled_ns, block.running_ns, block.gap_ns, block.gap_at_ns, block.flags)
        if self._whole or any(column.strides[0] for column in columns):  # a stride of 0 marks a constant
            return None
        enabled, turn, placed, gap_at, flags = (int(column[0]) for column in columns)
        count = int(block.channel.searchsorted(block.channel[0], "right"))
        channels = block.channel[::count]
        if gap_at or flags or min(enabled - turn, turn, placed) <= 0 or channels[-1] >= len(self._running):
            return None
        if (
            not np.array_equal(channels, block.channel[count - 1 :: count])
            or (channels[1:] == channels[:-1]).any()
        ):
            return None
        if (self._running[channels] != turn).any() or self._stretch[channels].any():
            return None
        counts = block.values.astype(float, order="C").reshape(len(block.values), len(channels), count)
        before, results = self._counts[:, channels], np.empty((2, *counts.shape))
        for combine, result in zip((np.add, np.subtract), results, strict=True):
            combine(counts.ravel()[1:], counts.ravel()[:-1], out=result.ravel()[1:])
            combine(counts[..., 0], before, out=result[..., 0])
        self._counts[:, channels] = counts[..., -1]
        return EvenTurns(enabled - turn, turn, *results)

    def _estimate(self, block: Slices, unobserved: Floats) -> Fill:
        size = int(block.channel[-1]) + 1
        self._counts, self._running, self._stretch, self._ever = (
            grown(one, size) for one in (self._counts, self._running, self._stretch, self._ever)
        )
        running = block.running_ns.astype(float)
        switching = self._switch_time.in_slices(block, unobserved)
        running, unobserved = running - switching, unobserved + switching
        rows = np.flatnonzero(unobserved > 0)
        channel, gap = block.channel[rows], unobserved[rows]
        counts, durations, owner, cut_of_row = _observations(block, running, rows)
        firsts = run_starts(owner[:-1])
        self._ever[:, owner[firsts]] += np.add.reduceat(np.vstack([counts, durations]), firsts, axis=1)
        # A block that begins in the middle of a turn continues the observation that the last one ended with.
        resumed = firsts[(durations[firsts] > 0) & (self._stretch[owner[firsts]] == 0)]
        counts[:, resumed] += self._counts[:, owner[resumed]]
        durations[resumed] += self._running[owner[resumed]]

        # Each gap lies between the observations `left` and `right`, if those belong to its channel.
        seen = np.flatnonzero(durations > 0)
        after = np.searchsorted(seen, cut_of_row)
        padded = np.append(seen, len(durations) - 1)  # the last observation is empty and has no channel
        left, right = padded[after - 1], padded[after]
        has_left, has_right = owner[left] == channel, owner[right] == channel
        left_counts = np.where(has_left, counts[:, left], self._counts[:, channel])
        left_ns = np.where(has_left, durations[left], self._running[channel])
        right_counts, right_ns = counts[:, right] * has_right, durations[right] * has_right

        stretch_starts = run_starts(after * size + channel)
        stretch = (
            np.repeat(np.add.reduceat(gap, stretch_starts), np.diff(stretch_starts, append=len(rows)))
            if len(rows)
            else gap
        )
        stretch = stretch + self._stretch[channel] * ~has_left
        self._remember(counts, durations, owner, seen)
        self._stretch[channel[~has_right]] = stretch[~has_right]

        both_ns = np.maximum(left_ns + right_ns, 1e-9)
        values = (left_counts + right_counts) * (gap / both_ns)
        # A task that ran only briefly in a turn was mostly waking up, at rates that say little about the gap.
        # So where turns are uneven, two neighbours are made up to several usual turns from those around them.
        total_ns, squares = durations.sum(), durations @ durations
        if total_ns**2 < _EVEN * squares * len(seen):
            enough_ns = _ENOUGH_TURNS * squares / total_ns
            is_brief = (both_ns < enough_ns) & (block.gap_at_ns[rows] == 0) & (has_left | has_right)
            brief = np.flatnonzero(is_brief)
            wider = _rates_around(counts[:, seen], durations[seen], owner[seen], after[brief], channel[brief])
            values[:, brief] += (wider * gap[brief] - values[:, brief]) * (1 - both_ns[brief] / enough_ns)
        if len(far := np.flatnonzero((stretch > _REACH * both_ns) & (left_ns + right_ns > 0))):
            ever = self._ever[:, channel[far]]
            beyond = 1 - _REACH * both_ns[far] / stretch[far]
            values[:, far] += (ever[:-1] * gap[far] / ever[-1] - values[:, far]) * beyond
        own = (block.gap_ns[rows] == 0) & (running[rows] > 0)  # observed throughout, in bits
        values[:, own] = block.values[:, rows[own]] * (gap[own] / running[rows[own]])
        paired = (left_ns > 0) & (right_ns > 0)
        difference = right_counts / np.maximum(right_ns, 1e-9) - left_counts / np.maximum(left_ns, 1e-9)
        # A slice that joins two turns is shared out between them, which makes them look more alike than they were.
        joined_ns = running[rows] * _joins_turns(block)[rows]
        difference /= np.maximum(1 - 1.5 * joined_ns / both_ns, 0.35)
        variance = difference**2 * (left_ns * right_ns / both_ns * gap * (2 * stretch / both_ns + 1))
        return Fill(
            rows,
            gap,
            values,
            variance,
            paired,
            left_ns + right_ns == 0,
            stretch,
            (block.running_ns - running)[rows],
        )

    def _remember(self, counts: Floats, durations: Floats, owner: Ints, seen: Ints) -> None:
        latest = seen[np.diff(owner[seen], append=-1) != 0]
        self._counts[:, owner[latest]] = counts[:, latest]
        self._running[owner[latest]] = durations[latest]
        self._stretch[owner[latest]] = 0


class _SwitchTime:
    """The part of a slice's running time in which the kernel was switching sets and the counters stood still.

    An event with the same rate just before and just after a slice that holds a switch shows how long that was.
    Where no event is that steady, other errors are larger.
    """

    def __init__(self, events: int) -> None:
        self._seen_ns = np.zeros(0)
        self._looks, self._times_steady = 0, np.zeros((events, 1))

    def in_slices(self, block: Slices, unobserved: Floats) -> Floats | float:
        holds_switch = _joins_turns(block) & (unobserved > 0)
        if not holds_switch.any():
            return 0.0
        self._observe(block, holds_switch, (unobserved == 0) & (block.running_ns > 0))
        if len(self._seen_ns) < 3:
            return 0.0
        median = _median(self._seen_ns)
        if median <= 8 * _median(abs(self._seen_ns - median)) / np.sqrt(len(self._seen_ns)):  # only noise
            return 0.0
        # A few switches are far slower than the rest.
        mean = min(max(self._seen_ns.mean(), median), 2 * median)
        return np.where(holds_switch, np.minimum(mean, block.running_ns * 0.9), 0.0)

    def _observe(self, block: Slices, holds_switch: NDArray[np.bool_], clean: NDArray[np.bool_]) -> None:
        between_clean = (
            holds_switch[1:-1] & clean[:-2] & clean[2:] & (block.channel[:-2] == block.channel[2:])
        )
        rows = 1 + np.flatnonzero(between_clean)
        rows = rows[:: len(rows) // _SWITCHES_KEPT + 1]
        before, after = (block.values[:, near] / block.running_ns[near] for near in (rows - 1, rows + 1))
        steady = (abs(before - after) < _STEADY * before) & (block.values[:, rows - 1] > _LEAST_STEADY_COUNT)
        # A noisy event has equal neighbours now and then, and those would suggest a loss where there is none.
        self._looks += len(rows)
        self._times_steady += steady.sum(axis=1, keepdims=True)
        steady &= self._times_steady >= max(self._looks * _MOSTLY, 3)
        lost_ns = block.running_ns[rows] - block.values[:, rows] / np.maximum((before + after) / 2, 1e-18)
        votes = steady.sum(axis=0)
        by_switch = (lost_ns * steady).sum(axis=0)[votes > 0] / votes[votes > 0]
        self._seen_ns = np.append(self._seen_ns, by_switch)[-_SWITCHES_KEPT:]


def _median(values: Floats) -> float:
    return float(np.sort(values)[len(values) // 2])  # np.median is ten times slower on so few


def _rates_around(counts: Floats, durations: Floats, owner: Ints, after: Ints, channel: Ints) -> Floats:
    """The pooled rate of a channel's observations on both sides of each position `after`."""
    first = np.maximum(after - _NEIGHBOURHOOD, np.searchsorted(owner, channel))
    last = np.minimum(after + _NEIGHBOURHOOD, np.searchsorted(owner, channel, "right"))
    running = np.pad(np.vstack([counts, durations]).cumsum(axis=1), ((0, 0), (1, 0)))
    pooled = running[:, last] - running[:, first]
    rates: Floats = pooled[:-1] / pooled[-1]
    return rates


def _joins_turns(block: Slices) -> NDArray[np.bool_]:
    return (block.gap_at_ns > 0) & (block.gap_at_ns < block.running_ns)


def _observations(block: Slices, running: Floats, gap_rows: Ints) -> tuple[Floats, Floats, Ints, Ints]:
    """Cut the block at its gaps and between its channels.

    Returns the counts, duration and channel of each piece, and for each gap the piece that follows it.
    """
    observed_wall = block.end_ns[gap_rows] - block.start_ns[gap_rows] - block.gap_ns[gap_rows]
    before_gap = np.minimum(block.gap_at_ns[gap_rows] / np.maximum(observed_wall, 1), 1)
    before_gap[block.gap_ns[gap_rows] == 0] = 0.5
    firsts = run_starts(block.channel)
    rows = np.concatenate([firsts, gap_rows])
    order = np.argsort(rows, kind="stable")
    rows, share_before = rows[order], np.concatenate([np.zeros(len(firsts)), before_gap])[order]

    amounts = np.vstack([block.values, running])
    pieces = np.zeros((len(amounts), len(rows) + 1))
    pieces[:, :-1] = np.add.reduceat(amounts, rows, axis=1) * (np.diff(rows, append=len(block)) > 0)
    moved = amounts[:, rows] * share_before
    pieces[:, :-1] -= moved
    pieces[:, :-2] += moved[:, 1:]
    return pieces[:-1], pieces[-1], np.append(block.channel[rows], -1), np.flatnonzero(order >= len(firsts))
