"""Decoding a PMCU stream: totals against a NumPy copy of it, and the memory of reports on 2 GB."""

import struct
import tempfile
import timeit
from pathlib import Path

import numpy as np
from harness import PMUSCOPE, measure, show

import pmuscope

CPUS, COUNTERS, CHUNK_BYTES = 32, 8, 4 << 20


def write_stream(path, size_bytes, events):
    """Random counts, and a task for each CPU and subsample out of 500."""
    chance = np.random.default_rng(0)
    subsample_bytes = 8 * CPUS * (COUNTERS + 2)
    fields = (CHUNK_BYTES, COUNTERS, CPUS, 0, subsample_bytes, events // COUNTERS, events, *range(events))
    header = struct.pack(f"<{len(fields)}I", *fields)
    header += bytes(-len(header) % 16)
    with open(path, "wb") as file:
        for start in [header, *[b""] * (size_bytes // CHUNK_BYTES - 1)]:
            samples = (CHUNK_BYTES - len(start)) // (subsample_bytes * events // COUNTERS)
            words = chance.integers(1 << 20, size=(samples * events // COUNTERS, COUNTERS + 2, CPUS))
            words[:, 0].view(np.uint32)[:] = np.repeat([0, 1], CPUS) * chance.integers(
                500, size=(len(words), 1)
            )
            file.write((start + words.tobytes()).ljust(CHUNK_BYTES, b"\0"))


def best_seconds(*functions, repeats=10):
    """Each function's best time. They take turns, so that a busy spell hits them alike."""
    return np.min([[timeit.timeit(one, number=1) for one in functions] for _ in range(repeats)], axis=0)


def main():
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "stream"
        write_stream(path, 2 << 30, 240)  # first, because a child's peak memory starts at its parent's
        cost = measure(
            PMUSCOPE, "report", "--format", "pmcu", "--slice", "1ms", "--by", "cpu", "--json", path
        )
        show(
            "report --by cpu on 2 GiB",
            f"{cost.peak_mb:.0f} MB, {cost.wall_s:.1f} s",
            cost.peak_mb < 500,
            "500 MB",
        )
        for events in (240, 8):
            write_stream(path, 256 << 20, events)
            copy_s, totals_s = best_seconds(
                np.fromfile(path, np.uint8).copy,
                lambda: pmuscope.load(path, format="pmcu", slice="1ms").totals(),
            )
            figure = f"{totals_s:.2f} s, {totals_s / copy_s:.1f}x a copy's {copy_s:.3f} s"
            show(f"totals of 256 MiB, {events} events, {CPUS} CPUs", figure, totals_s <= 10 * copy_s, "10x")


if __name__ == "__main__":
    main()
