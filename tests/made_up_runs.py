"""Recordings whose every count is known, of machines larger than the one under test."""

import contextlib

import numpy as np

from pmuscope.durations import MS
from pmuscope.recording.file import RecordingWriter
from pmuscope.recording.layout import EventInfo, Health, HeldSource, Layout
from pmuscope.recording.slices import Flag, Slices
from pmuscope.run import Run

WALL_NS = 1_700_000_000 * 10**9


def write_counts(path, counts, *, host="alpha", wall_ns=WALL_NS, offline=None, metrics=(), **about):
    """`counts` maps names to arrays of [cpu, millisecond]. In the range `offline`, nothing is observed."""
    values = np.array([np.atleast_2d(one) for one in counts.values()], np.int64)
    cpus, length = values.shape[1:]
    layout = Layout(12_345 + len(host), wall_ns, metrics=list(metrics), about={"host": host, **about})
    layout.add_set([layout.add_event(EventInfo(name)) for name in counts])
    layout.topology = {cpu: {"core": f"C{cpu // 2}", "socket": cpu // 4} for cpu in range(cpus)}
    is_away = np.isin(np.arange(length), offline or ())
    start_ns = layout.start_ns + np.arange(length) * MS
    health = Health(True, length * MS, MS, slices_due=cpus * length, slices_delivered=cpus * length)
    with contextlib.closing(RecordingWriter(open(path, "wb"), layout, health)) as writer:
        for first in range(0, length, 500):
            at = slice(first, first + 500)
            blocks = [
                Slices.build(
                    0,
                    layout.channel(pmu="cpu", cpu=cpu),
                    start_ns[at],
                    start_ns[at] + MS,
                    values[:, cpu, at] * ~is_away[at],
                    running_ns=MS * ~is_away[at],
                    flags=Flag.OFFLINE * is_away[at],
                )
                for cpu in range(cpus)
            ]
            writer.write([Slices.join(blocks)])
    return path


def write_regions(path, executions=30):
    """A real recording: "frame" runs `executions` times, and holds "draw <b>", which faults 64 pages."""
    import mmap

    import pmuscope

    with pmuscope.Counters(["page-faults", "task-clock"], output=path) as counters:
        for _ in range(executions):
            with (
                counters.region("frame"),
                mmap.mmap(-1, 64 * mmap.PAGESIZE) as memory,
                counters.region("draw <b>"),
            ):
                memory[:: mmap.PAGESIZE] = bytes(64)
    return path


def run_of(blocks, events=("a",), channels=({"cpu": 0},), **layout):
    infos = [EventInfo(event) if isinstance(event, str) else event for event in events]
    layout = Layout(events=infos, sets=[tuple(range(len(infos)))], channels=list(channels), **layout)
    return Run(HeldSource(layout, Health(True, max(int(block.end_ns.max()) for block in blocks)), blocks))


def rotated(per_ms, turns, channel=0, pieces=4):
    """What the switch engine gives if it sees only these milliseconds of `per_ms`, which is [event, ms]."""
    ends = np.append(turns + 1, per_ms.shape[1])
    starts, running = np.append(0, ends[:-1]), np.append(np.ones(len(turns), int), 0)
    values = np.pad(per_ms[:, turns], ((0, 0), (0, 1)))
    times = {"running_ns": running * MS, "gap_ns": (ends - starts - running) * MS}
    block = Slices.build(0, channel, starts * MS, ends * MS, values, **times)
    return [block.take(rows) for rows in np.array_split(np.arange(len(block)), pieces) if len(rows)]
