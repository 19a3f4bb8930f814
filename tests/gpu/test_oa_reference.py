"""Against Intel's reader."""

import re
import subprocess

import numpy as np
import pytest
from gpu import oa_files
from gpu.results import rows, totals, totals_by
from support import need_tool, shared_data

import pmuscope
from pmuscope.gpu.intel.metric_sets import catalog_sets

pytestmark = pytest.mark.usefixtures("catalog")
PAIRS = 6


def values_in(text):
    return {name: float(value) for name, value in re.findall(r"^   (\w+): (\S+)$", text, re.MULTILINE)}


def close_to(expected):
    return pytest.approx(expected, rel=1e-12, abs=1e-6)  # it prints six decimals


def wrapping_reports(chip, random):
    """Reports a millisecond apart. Most counters wrap, and in two pairs the 40-bit ones gain over 2 ** 32."""
    ticks = 5000 + chip.hz // 1000 * np.arange(PAIRS + 1)
    if chip.format_id == 5:
        words = np.cumsum(random.integers(0, 1 << 31, (PAIRS + 1, 64)), axis=0).astype(np.uint32)
        words[:, 0], words[:, 1] = oa_files.TIMER, ticks
        return ticks, words
    steps = random.integers(0, 1 << 31, (PAIRS + 1, 53))
    steps[[0, 3, 4], :32] = random.integers(0, 1 << 40, (3, 32))
    steps[2] = 0  # every division by a count is by zero
    counters = np.cumsum(steps, axis=0)
    return ticks, oa_files.reports_256(ticks, counters[:, 52], counters[:, :52], oa_files.TIMER | chip.valid)


@pytest.mark.parametrize(
    ("name", "count"), [("hsw", 6), ("bdw", 24), ("sklgt2", 22), ("tglgt2", 26), ("adl", 26)]
)
def test_every_set_matches_pair_by_pair(name, count, tmp_path):
    reader, chip, random = need_tool("i915-perf-reader"), oa_files.CHIPS[name], np.random.default_rng(8)
    sets = list(catalog_sets(name, "i915"))
    assert len(sets) == count
    for one in sets:
        ticks, reports = wrapping_reports(chip, random)
        span = int(ticks[0]) - chip.hz // 10**4 * 2, int(ticks[0]) + chip.hz
        path = oa_files.write(
            tmp_path / "oa", chip, oa_files.samples(reports), *span, set_name=one.name, uuid=one.uuid
        )
        text = subprocess.run(
            [reader, "-r", "-c", "all", path], capture_output=True, text=True, check=True
        ).stdout
        theirs = [values_in(part) for part in re.split(r" report\d+ = .*", text)[1:]]
        ours = [{} for _ in range(PAIRS)]
        for row in pmuscope.load(path).timeline("1ms").to_pylist():
            ours[row["time_ns"] // 10**6][row["name"]] = row["value"]
        for our_pair, their_pair in zip(ours, theirs, strict=True):
            for metric, value in their_pair.items():
                # The reader wraps a negative difference round to 2 ** 64, where pmuscope stops at zero.
                if "USUB" in one.counters[metric].get("equation") and our_pair[metric] == 0 and value > 1e9:
                    their_pair[metric] = 0
            assert our_pair == close_to(their_pair), one.name


@pytest.mark.parametrize("name", ["hsw", "bdw", "sklgt2", "tglgt2", "adl", "mtlgt2", "xe-lnl"])
def test_supplied_recordings_match(name):
    path = shared_data(f"gpu/oa-synthetic/{name}-RenderBasic.record")
    theirs, ours = values_in(path.with_suffix(".expected.txt").read_text()), rows(pmuscope.load(path))
    if name == "xe-lnl":
        # The reader takes the number of EUs for that of engines, and 7 threads for Xe2's 8.
        del theirs["COMMAND_PARSER_COMPUTE_ENGINE_BUSY"]
        for unknown in ("COMMAND_PARSER_COMPUTE_ENGINE_BUSY", "GPU_MEMORY_REQUEST_QUEUE_FULL"):
            assert "TotalCount" in ours[unknown]["note"] and ours.pop(unknown)["value"] is None
        occupancy = ours.pop("XVE_THREADS_OCCUPANCY_ALL")["value"]
        assert occupancy == pytest.approx(theirs.pop("XVE_THREADS_OCCUPANCY_ALL") * 7 / 8, rel=1e-4)
    assert {metric: row["value"] for metric, row in ours.items()} == close_to(theirs)


@pytest.mark.parametrize(("name", "clocks"), [("long", 6_000_000_000), ("tswrap", 5_000_000)])
def test_right_where_the_reader_is_wrong(name, clocks):
    run = pmuscope.load(shared_data(f"gpu/oa-synthetic/sklgt2-{name}.record"))
    found = totals(run)
    assert (found["GpuCoreClocks"], found["GpuTime"], found["EuActive"]) == (clocks, clocks, 50)
    assert run.health.duration_ns == clocks


def test_contexts_and_cpu_times_match():
    path = shared_data("gpu/oa-synthetic/sklgt2-contexts.record")
    run, text = pmuscope.load(path), path.with_suffix(".expected.txt").read_text()
    spans = re.findall(r"Time: CPU=(\w+)-(\w+) .*\nhw_id=(\w+)", text)
    slices = run.slices().to_pylist()
    for start, end, context in spans:
        own = [row for row in slices if row["context"] == context.replace("0xffffffff", "idle")]
        assert run.layout.start_ns + min(row["start_ns"] for row in own) == int(start, 16)
        assert run.layout.start_ns + max(row["end_ns"] for row in own) == int(end, 16)
    assert totals_by(run, "context", "EuActive") == {"0x20": 50, "idle": 50, "0x40": 50}
    assert run.health.records_lost == 1
