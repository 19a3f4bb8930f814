"""Reading perf.data: samples to a table against `perf script`, and the memory of reports on a 2 GB file."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import PMUSCOPE, fastest, measure, show

from pmuscope.files import create_output
from pmuscope.formats.perfdata.reader import PerfData
from pmuscope.formats.perfdata.writer import PerfDataWriter
from pmuscope.linux import abi

SAMPLES = 2_000_000
LARGE_BYTES = 2 << 30
FIELDS = "time,cpu,pid,tid,ip,period,event"
READ = "import pmuscope, sys; print(pmuscope.read_samples(sys.argv[1]).num_rows)"
FAULT = """import mmap, os
os.fork()
for _ in range({}):
    with mmap.mmap(-1, 1000 * 4096, mmap.MAP_PRIVATE) as memory:
        memory[::4096] = bytes(1000)
"""


def record(path, *options):
    """A sample for each page fault of two processes."""
    work = (sys.executable, "-c", FAULT.format(SAMPLES // 2000))
    options = (*options, "-q", "--no-buildid", "--sample-cpu", "-P", "-m", "64M", "-o", path)
    measure("perf", "record", *options, "-e", "page-faults", "-c", 1, "--", *work)


def compare(label, path):
    ours = fastest(3, sys.executable, "-c", READ, path)
    theirs = fastest(2, "perf", "script", "-i", path, "--ns", "-F", FIELDS, keep_stdout=False)
    ratio = theirs.wall_s / ours.wall_s
    show(f"{int(ours.stdout):,} {label}: read_samples", f"{ours.wall_s:.2f} s, start-up included")
    show("  perf script -F", f"{theirs.wall_s:.2f} s, {ratio:.1f}x as long", ratio >= 2, "2x")


def write_large(path, model):
    """The model's samples over and over, each time later."""
    with PerfData(model) as file, PerfDataWriter(create_output(path), file.header) as writer:
        batches = [records.of_type(abi.RECORD_SAMPLE) for records in file.batches()]
        size = int(batches[-1].sizes[0]) // 8
        words = np.concatenate(
            [np.stack([one.field(8 * at) for at in range(size)], axis=1) for one in batches]
        )
        times = words[:, 3]  # after the header, ip and tid
        while os.path.getsize(path) < LARGE_BYTES:
            writer.write_records(words.data)
            writer.finish_round()
            times += np.ptp(times)


def main():
    directory = Path(tempfile.mkdtemp())
    plain, chains, large = (directory / name for name in ("plain.data", "chains.data", "large.data"))
    try:
        record(plain)
        compare("samples", plain)
        record(chains, "-g")
        compare("with call chains", chains)
        # In a process of its own, because a child's peak memory starts at its parent's.
        measure(sys.executable, __file__, large, plain)
        for options in ((), ("--by", "thread", "-I", "100ms", "--json")):
            cost = measure(PMUSCOPE, "report", large, *options)
            label = f"report {' '.join(options)} on {large.stat().st_size / 2**30:.1f} GiB"
            show(label, f"{cost.peak_mb:.0f} MB, {cost.wall_s:.1f} s", cost.peak_mb < 500, "500 MB")
    finally:
        shutil.rmtree(directory)


if __name__ == "__main__":
    write_large(*sys.argv[1:]) if sys.argv[1:] else main()
