"""A million OA reports to totals and a 1 ms timeline, beside Intel's i915-perf-reader.

Usage: python benchmarks/gpu.py [FOLDER_WITH_oa-sklgt2.xml]
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import PMUSCOPE, fastest, measure, show

sys.path += [str(Path(__file__).resolve().parent.parent / part) for part in ("tests", "tests/gpu")]
import oa_files
from support import shared_data

CHIP = oa_files.CHIPS["sklgt2"]
RENDER_BASIC = "07b25942-d9fd-4fce-bd58-e29abd66b7de"
REPORTS, BATCH = 1_000_000, 10_000
# The periods that the hardware offers nearest to the kernel's limit of 100 kHz, to 100 µs and to 1 ms.
PERIODS_IN_TICKS = (128, 1024, 8192)
# Each stretch of the timeline is worked out and dropped, as the reader's text is.
AS_ARRAYS = """
import sys, pmuscope
run = pmuscope.load(sys.argv[1])
print(len(run.total_rows().rows), sum(len(part.series) * part.values.value.shape[2] for part in run.buckets(10**6)))
"""
AS_TABLES = """
import sys, pmuscope
from pmuscope.analysis.tables import timeline_table
run = pmuscope.load(sys.argv[1])
print(run.totals().num_rows, sum(timeline_table(part).num_rows for part in run.buckets(10**6)))
"""


def write_recording(path, reports, period):
    """Every counter is busy and wraps, and the context changes every 500 reports."""
    random, totals = np.random.default_rng(8), np.zeros(52, np.int64)
    cycles = period * 10**9 // CHIP.hz
    with open(path, "wb") as file:
        file.write(oa_files.head(CHIP, uuid=RENDER_BASIC) + oa_files.correlation(CHIP, 10**9, 0))
        for first in range(0, reports, BATCH):
            number = first + np.arange(BATCH)
            counters = totals + np.cumsum(random.integers(0, cycles, (BATCH, 52)), axis=0)
            totals = counters[-1]
            batch = oa_files.reports_256(
                (number + 1) * period, number * cycles, counters, context=number // 500 % 3
            )
            file.write(oa_files.samples(batch))
        ticks = reports * period + 1
        file.write(oa_files.correlation(CHIP, 10**9 + ticks * 10**9 // CHIP.hz, ticks))


def main():
    sets = sys.argv[1] if len(sys.argv) > 1 else shared_data("gpu/oa-metrics/i915")
    with tempfile.TemporaryDirectory() as directory:
        env = os.environ | {"XDG_CACHE_HOME": directory, "OPENBLAS_NUM_THREADS": "1"}
        env |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": directory}  # as in an installed copy
        measure(PMUSCOPE, "catalog", "add", sets, env=env)
        path = Path(directory, "oa.record")
        for period in PERIODS_IN_TICKS:
            # Intel's reader aborts once the 32-bit timestamp wraps, so the slowest file is shorter.
            reports = min(REPORTS, (1 << 32) // period // 100_000 * 100_000)
            write_recording(path, reports, period)
            peer = fastest(2, "i915-perf-reader", "-r", "-c", "all", path, keep_stdout=False)
            print(f"{reports:,} reports, {period * 1e6 / CHIP.hz:.0f} µs apart")
            show("  i915-perf-reader -r -c all, to /dev/null", f"{peer.wall_s:.2f} s, {peer.peak_mb:.0f} MB")
            for form, program in (("NumPy arrays", AS_ARRAYS), ("Arrow tables", AS_TABLES)):
                ours = fastest(4, sys.executable, "-c", program, path, env=env)
                ratio, rows = peer.wall_s / ours.wall_s, int(ours.stdout.split()[1])
                figure = f"{ours.wall_s:.2f} s, {ours.peak_mb:.0f} MB, {ratio:.1f}x"
                show(f"  pmuscope, whole process, {rows:,} values as {form}", figure, ratio >= 10, "10x")
        peaks = []
        for reports in (REPORTS // 4, REPORTS):
            write_recording(path, reports, PERIODS_IN_TICKS[1])
            peaks.append(measure(sys.executable, "-c", AS_ARRAYS, path, env=env).peak_mb)
        figure = f"{peaks[0]:.0f} MB, then {peaks[1]:.0f} MB"
        show("memory for four times the reports", figure, peaks[1] < 1.15 * peaks[0], "flat")


if __name__ == "__main__":
    main()
