"""Replaying rotation policies over a run in which every event was counted all the time."""

import numpy as np

import pmuscope
from pmuscope.capture.spacers import SHIFT_CHANCE, SHIFT_INTERVAL_NS
from pmuscope.durations import MS
from pmuscope.plan.schedule import Schedule
from pmuscope.recording.layout import EventInfo, Health, HeldSource, Layout
from pmuscope.recording.slices import Slices
from pmuscope.run import Run


class Truth:
    """Cumulative counts, and cumulative time on a CPU, as functions of wall time."""

    def __init__(self, path, names=None):
        run = pmuscope.load(path)
        recorded = [event.name for event in run.layout.events]
        self.names = names or recorded
        blocks = [one for one in run.source.blocks() if "restates" not in run.layout.channels[one.channel[0]]]
        whole = Slices.join(blocks)
        # A task may have a stream for each CPU. They are read at the same ticks, so they add up row by row.
        streams = len(set(whole.channel))
        self.times = np.append(whole.start_ns[0], whole.end_ns[: len(whole) // streams]) - whole.start_ns[0]
        self.duration = int(self.times[-1])
        rows = np.array([whole.enabled_ns, *(whole.values[recorded.index(name)] for name in self.names)])
        self._cumulative = np.pad(
            rows.reshape(len(rows), streams, -1).sum(axis=1).cumsum(axis=1), ((0, 0), (1, 0))
        )
        self.totals = self._cumulative[1:, -1]

    def between(self, starts, ends, events):
        """The time on a CPU, and these events' counts, in each span."""
        rows = self._cumulative[[0, *(event + 1 for event in events)]]
        at = [[np.interp(edge, self.times, row).round() for row in rows] for edge in (starts, ends)]
        amounts = (np.array(at[1]) - at[0]).astype(np.int64)
        return amounts[0], amounts[1:]


def perf_policy(truth, counters, rng):
    """A window that slides by one event every 4 ms, and linear scaling. Returns the estimates."""
    events = len(truth.names)
    edges = np.clip(np.arange(-rng.integers(4 * MS), truth.duration + 4 * MS, 4 * MS), 0, truth.duration)
    running, counts = truth.between(edges[:-1], edges[1:], range(events))
    is_on = (np.arange(events)[:, None] - np.arange(len(running))) % events < counters
    return (counts * is_on).sum(axis=1) * running.sum() / np.maximum((running * is_on).sum(axis=1), 1)


def switch_policy(truth, counters, rng, slice_ns=MS):
    """pmuscope's switch engine: its own schedule and estimator. Returns rows of totals."""
    sets = _sets(truth, counters)
    schedule = Schedule(len(sets), counters, int(rng.integers(1 << 30)))
    edges = np.clip(
        np.arange(-rng.integers(slice_ns), truth.duration + slice_ns, slice_ns), 0, truth.duration
    )
    running, counts = truth.between(edges[:-1], edges[1:], range(len(truth.names)))
    by_set = np.pad(counts, ((0, -len(counts) % counters), (0, 0))).reshape(len(sets), counters, -1)
    turns = np.zeros(len(running), np.int64)
    first = 0
    while len(some := np.arange(first, min(first + schedule.turns_per_lesson, len(turns)))):
        first += len(some)
        turns[some] = [schedule.next_set() for _ in some]
        schedule.learn(turns[some], by_set[turns[some], :, some].astype(float))
    blocks = []
    for number, events in enumerate(sets):
        own = np.flatnonzero(turns == number)
        opened, ends = np.append(edges[own], truth.duration), np.append(edges[own + 1], truth.duration)
        starts = np.append(0, ends[:-1])
        seen_ns, values = truth.between(opened, ends, events)
        enabled = truth.between(starts, ends, ())[0]
        times = {"enabled_ns": enabled, "running_ns": seen_ns, "gap_ns": opened - starts}
        blocks.append(Slices.build(number, 0, starts, ends, values, **times))
    return _totals(truth, sets, blocks)


def ring_policy(truth, counters, rng, slot_ns=4 * MS, period_ns=MS):
    """pmuscope's ring engine: the kernel swaps whole sets in order, and a timer that pauses with its set samples it.

    It watches whole CPUs, so it scales by wall time. Returns rows of totals.
    """
    sets, blocks = _sets(truth, counters), []
    slots = np.arange(-rng.integers(slot_ns), truth.duration, slot_ns)
    slots = slots[
        rng.random(len(slots)) > SHIFT_CHANCE * slot_ns / SHIFT_INTERVAL_NS
    ]  # the others go to the spacer
    for number, events in enumerate(sets):
        ons = slots[number :: len(sets)]
        ons, offs = np.clip(ons, 0, truth.duration), np.clip(ons + slot_ns, 0, truth.duration)
        ran = np.append(0, np.cumsum(offs - ons))
        marks = np.unique([0, *np.arange(rng.integers(1, period_ns), ran[-1], period_ns), ran[-1]])
        slot = np.clip(np.searchsorted(ran, marks) - 1, 0, len(ons) - 1)
        times = ons[slot] + marks - ran[slot]
        before = np.pad(np.cumsum(truth.between(ons, offs, events)[1], axis=1), ((0, 0), (1, 0)))
        values = np.diff(before[:, slot] + truth.between(ons[slot], times, events)[1])
        times[0], times[-1] = 0, truth.duration
        running = np.diff(marks)
        gap = np.diff(times) - running
        columns = {"running_ns": running, "gap_ns": gap, "gap_at_ns": running // 2 * (gap > 0)}
        blocks.append(Slices.build(number, 0, times[:-1], times[1:], values, **columns))
    return _totals(truth, sets, blocks)


def _sets(truth, counters):
    events = range(len(truth.names))
    return [tuple(events[first : first + counters]) for first in events[::counters]]


def _totals(truth, sets, blocks):
    layout = Layout(events=[EventInfo(name) for name in truth.names], sets=sets, channels=[{}])
    flushes = [
        block.take((block.end_ns - 1) // (500 * MS) == batch)
        for batch in range(truth.duration // (500 * MS) + 1)
        for block in blocks
    ]
    return Run(HeldSource(layout, Health(True, truth.duration), flushes)).total_rows().rows


def score(rows, totals):
    """Each event's relative error, whether its interval holds the truth, and the interval's relative half-width."""
    value, low, high = (
        np.array([absent if row[name] is None else row[name] for row in rows], float)
        for name, absent in (("value", 0), ("low", 0), ("high", np.inf))
    )
    return np.stack(
        [abs(value - totals) / totals, (low <= totals) & (totals <= high), (high - low) / 2 / totals]
    )
