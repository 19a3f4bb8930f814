"""Decoding and listing 32 MiB of real CoreSight trace, beside perf. It takes about a minute and a half.

The trace is OpenCSD's `bugfix-exact-match` snapshot from the test data, repeated and cut into 2,048 blocks.
"""

import ctypes
import json
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import numba
import numpy as np
from harness import PMUSCOPE, fastest, measure, show

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from trace_files import (
    A53,
    COMPILER_DUMP,
    COMPILER_ID,
    COMPILER_TEXT,
    Recording,
    compiler_directory,
    compiler_trace,
)

from pmuscope.formats.perfdata.auxtrace import read_aux
from pmuscope.formats.perfdata.reader import PerfData
from pmuscope.trace import opencsd
from pmuscope.trace.blocks import split
from pmuscope.trace.opening import decode_trace

MEBIBYTES, BLOCK_BYTES, BLOCKS_IN_A_PAYLOAD = 32, 16 << 10, 4


def write_recording(path, trace, block_bytes):
    blocks = [trace[at : at + block_bytes] for at in range(0, len(trace), block_bytes)]
    with Recording(path) as recording:
        recording.map_compiler()
        for at in range(0, len(blocks), BLOCKS_IN_A_PAYLOAD):
            recording.blocks(*blocks[at : at + BLOCKS_IN_A_PAYLOAD])
        recording.exit()
    return path


def on_cores(count):
    return ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:count]))]


def compare_with_perf(directory):
    path = write_recording(directory / "perf.data", compiler_trace() * MEBIBYTES, BLOCK_BYTES)
    symfs = ("--symfs", compiler_directory())
    perf = measure("perf", "script", "-f", "-i", path, *symfs, "--itrace=b", keep_stdout=False)
    show("perf script --itrace=b", f"{perf.wall_s:.1f} s")
    decode = (PMUSCOPE, "trace", "decode", "--json", path, *symfs)
    cache = {"env": os.environ | {"XDG_CACHE_HOME": str(directory)}}
    for label, cores, target in (
        ("two cores, first run ever", 2, 4),
        ("two cores", 2, 4),
        ("one core", 1, 2),
    ):
        cost = measure(*on_cores(cores), *decode, **cache)
        ratio = perf.wall_s / cost.wall_s
        figure = f"{cost.wall_s:.1f} s, {cost.peak_mb:.0f} MB, {ratio:.1f}x perf"
        show(f"trace decode, {label}", figure, ratio >= target, f"{target}x")
    show("instructions decoded", f"{json.loads(cost.stdout)['instructions']:,}")

    perf = measure("perf", "report", "-f", "-D", "-i", path, keep_stdout=False)
    cost = fastest(3, PMUSCOPE, "trace", "blocks", path)
    ratio = perf.wall_s / cost.wall_s
    show("perf report -D", f"{perf.wall_s:.1f} s")
    show("trace blocks", f"{cost.wall_s:.2f} s, {ratio:.0f}x perf", ratio >= 20, "20x")


def cpu_seconds():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def least_time(*functions, repeats=5):
    """CPU seconds, with those of children. They take turns, so that a slow spell falls on all alike."""
    times = np.zeros((repeats, len(functions)))
    for repeat, index in np.ndindex(times.shape):
        began = cpu_seconds()
        functions[index]()
        times[repeat, index] = cpu_seconds() - began
    return times.min(axis=0)


def compare_with_the_bare_library(directory):
    """OpenCSD alone: its own frame splitter, the code in one buffer, and a compiled callback that does nothing."""
    library, trace = opencsd.library(), compiler_trace() * 3
    path = write_recording(directory / "one-block.data", trace, len(trace))
    code = (compiler_directory() / COMPILER_DUMP).read_bytes()
    nothing = numba.cfunc("int32(int64, uint32, uint8, int64)")(lambda context, index, trace_id, element: 0)
    identity = [A53[f"TRCIDR{number}"] for number in (0, 1, 2, 8)]
    config = (ctypes.c_uint32 * 13)(*identity, 0, 0, 0, 0, 0, 1, COMPILER_ID, 0x800, 3)
    tree = library.ocsd_create_dcd_tree(0, 0x24)
    library.ocsd_dt_create_decoder(tree, b"ETMV4I", 2, config, ctypes.c_uint8())
    library.ocsd_dt_add_buffer_mem_acc(
        ctypes.c_void_p(tree), ctypes.c_uint64(COMPILER_TEXT), 0x1F, code, len(code)
    )
    library.ocsd_dt_set_gen_elem_outfn(tree, nothing.address, None)

    def bare():
        library.ocsd_dt_process_data(tree, 3, 0, 0, None, None)
        library.ocsd_dt_process_data(tree, 0, 0, len(trace), trace, ctypes.c_uint32())

    bare_s, ours_s = least_time(bare, lambda: decode_trace(path, symfs=compiler_directory()))
    show("OpenCSD with an empty callback", f"{len(trace) / bare_s / 1e6:.2f} MB/s")
    figure = f"{len(trace) / ours_s / 1e6:.2f} MB/s, {bare_s / ours_s:.0%} of that"
    show("all of decode_trace, in one process", figure, bare_s / ours_s >= 0.96, "96%")


def check_that_splitting_is_linear(directory):
    def splitter(count):
        with PerfData(write_recording(directory / f"{count}.data", bytes(16 * count), 16)) as file:
            found = read_aux(file)
        return lambda: split(found.payloads, found.aux, framed_unless_raw=True)

    few, many = 40_000, 320_000
    few_ns, many_ns = least_time(splitter(few), splitter(many), repeats=3) * 1e9 / (few, many)
    figure = f"{few_ns:.0f} ns of {few:,}, {many_ns:.0f} ns of {many:,}"
    show("splitting, for each AUX record", figure, many_ns < 2 * few_ns, "under twice as much")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        compare_with_perf(Path(scratch))
        compare_with_the_bare_library(Path(scratch))
        check_that_splitting_is_linear(Path(scratch))
