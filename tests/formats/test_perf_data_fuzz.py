"""A damaged file gives a result or a clear error. $PMUSCOPE_FUZZ_COUNT asks for more mutations of each."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from formats.perf_files import group_file, pmcu_perf_data, pmcu_stream, stat_file, two_events
from support import shared_data

REAL_FILES = [
    "hotspot/perf.data.true.v1",
    "linux-perf-data/sleep.compressed.data",
    "linux-perf-data/sleep.compressed2.pipe.data",
    "quipper/perf.data.group_desc-4.14",
    "quipper/perf.data.piped.header_features_aligned-6.12",
    "simpleperf/perf_etm.data",
    "simpleperf/perf_with_tracepoint_event.data",
]


def fuzz(tmp_path, seeds):
    count = os.environ.get("PMUSCOPE_FUZZ_COUNT", "40")
    script = Path(__file__).with_name("perf_fuzz.py")
    done = subprocess.run(
        [sys.executable, script, count, tmp_path / "input", *seeds], capture_output=True, text=True
    )
    assert done.returncode == 0, f"{tmp_path / 'input'} gave status {done.returncode}:\n{done.stderr}"


def test_mutations_of_real_files(tmp_path):
    fuzz(tmp_path, [shared_data(f"traces/perf-data/{name}") for name in REAL_FILES])


def test_mutations_of_purpose_written_files(tmp_path):
    group, read = group_file()
    for number in range(1, 20):
        read(1000 * number, 1000 * number, 250 * number, 5 * number, cpu=number % 2)
    stream = pmcu_stream(range(9), np.full((3, 9, 8), 5), np.full((3, 2, 8), 9), chunk_bytes=2048)
    seeds = {
        "big-endian": two_events(order=">").piped(),
        "group": group.stored(),
        "stat": stat_file((4, 6), rounds=9).stored(),
        "pmcu": pmcu_perf_data(stream, cuts=(0, 2048)).stored(),
        "raw.pmcu": stream,
    }
    for name, data in seeds.items():
        (tmp_path / name).write_bytes(data)
    fuzz(tmp_path, [tmp_path / name for name in seeds])
