"""Reporting on a generated recording of 128 CPUs at 1 ms, beside the time that pyarrow needs just to read it."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import PMUSCOPE, fastest, show

from pmuscope.durations import MS, SECOND
from pmuscope.recording.file import RecordingWriter
from pmuscope.recording.layout import EventInfo, Health, Layout
from pmuscope.recording.slices import Slices

CPUS = 128
COUNTERS = 6
READ = "import pyarrow as pa, sys\nfor batch in pa.ipc.open_stream(pa.OSFile(sys.argv[1])): pass"


def generate(path, seconds, sets):
    """As the ring engine writes: with several sets, each has turns of 4 slices, and the first holds the gap."""
    rng, health = np.random.default_rng(0), Health(slice_ns=MS)
    layout = Layout(topology={cpu: {"socket": cpu // 64} for cpu in range(CPUS)})
    for number in range(sets):
        layout.add_set(layout.add_event(EventInfo(f"event{number}.{n}")) for n in range(COUNTERS))
    channels = np.array([layout.channel(pmu="cpu", cpu=cpu) for cpu in range(CPUS)])
    each = 480 // sets
    gap = np.tile((np.arange(each) % 4 == 0) * (sets - 1) * 4 * MS, (CPUS, 1))
    ends = np.zeros((sets, CPUS, 1), np.int64)
    with open(path, "wb") as file:
        writer = RecordingWriter(file, layout, health)
        while health.duration_ns < seconds * SECOND:
            blocks = []
            for number in range(sets):
                running = MS + rng.integers(-2000, 2000, gap.shape)
                end = ends[number] + np.cumsum(running + gap, axis=1)
                ends[number] = end[:, -1:]
                values = rng.integers(0, 4000 << np.arange(COUNTERS)[:, None], (COUNTERS, gap.size))
                times = {"running_ns": running, "gap_ns": gap, "gap_at_ns": running // 2 * (gap > 0)}
                times = {name: column.ravel() for name, column in times.items()}
                start = (end - running - gap).ravel()
                blocks.append(
                    Slices.build(number, channels.repeat(each), start, end.ravel(), values, **times)
                )
            health.duration_ns = int(ends.max())
            health.complete = health.duration_ns >= seconds * SECOND
            writer.write(blocks)
        writer.close()


def main():
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "large.pmu"
        for seconds, sets in ((60, 1), (60, 40), (600, 1)):
            generate(path, seconds, sets)
            repeats = 3 if seconds == 60 else 1
            floor = fastest(repeats, sys.executable, "-c", READ, path)
            ours = fastest(repeats, PMUSCOPE, "report", "--by", "socket", path)
            ratio = ours.wall_s / floor.wall_s
            label = f"{sets * COUNTERS} events, {seconds} s, {path.stat().st_size / 1e6:.0f} MB"
            show(label, f"{ours.wall_s:.2f} s; pyarrow {floor.wall_s:.2f} s; {ratio:.1f}x", ratio <= 5, "5x")
            show("  peak memory", f"{ours.peak_mb:.0f} MB", ours.peak_mb < 500, "500 MB")


if __name__ == "__main__":
    main()
