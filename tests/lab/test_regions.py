"""Regions on the real arm_pmu driver, and on arm64's watchpoints."""

import ctypes
import mmap
import struct
from statistics import median

import pytest

import pmuscope
from lab import guest
from lab.counters import hold_core_counters
from lab.scenarios import BOTH_KERNELS, scenario

INSTRUCTIONS = [f"r08/name=i{number}/u" for number in range(24)]
STEPS = {"draw": 500_000, "blit": 1_500_000, "call": 1}
FRAMES = 24


def keep_one_cpu():
    """QEMU's instruction counters also count what the other CPUs run meanwhile."""
    for cpu in guest.CPUS[1:]:
        guest.set_online(cpu, False)


def count_down():
    """A function that runs two instructions for each step: subs x0, x0, #1; b.ne back; ret."""
    page = mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    page.write(struct.pack("<3I", 0xF1000400, 0x54FFFFE1, 0xD65F03C0))
    function = ctypes.CFUNCTYPE(None, ctypes.c_long)(ctypes.addressof(ctypes.c_char.from_buffer(page)))
    function.page = page
    function(1)
    return function


def run_frames(counters, work, frames=FRAMES):
    for _ in range(frames):
        for name, steps in STEPS.items():
            with counters.region(name):
                work(steps)
        with counters.region("empty"):
            pass


def assert_instructions(rows):
    """The region "call" shows what going through ctypes adds."""
    rows = [row for row in rows if row["name"] != "duration_time"]
    assert len(rows) == 4 * 24
    call = median(row["median"] for row in rows if row["region"] == "call")
    for row in rows:
        if row["region"] == "empty":
            assert row["median"] < 200
        elif row["region"] != "call":
            assert row["median"] - call == pytest.approx(2 * STEPS[row["region"]], rel=0.002)
            assert row["mean"] - call == pytest.approx(2 * STEPS[row["region"]], rel=0.01)
    return rows


@scenario(kernels=BOTH_KERNELS, counters=[4, None])
def alternating(counters):
    keep_one_cpu()
    with pmuscope.Counters(INSTRUCTIONS, counters=counters, output="run.pmu") as counting:
        run_frames(counting, count_down())
    return counting.turns, counting.summary().to_pylist()


def test_alternating_regions_get_all_24_events(alternating):
    turns, rows = alternating.value
    assert turns == (6 if alternating.parameters["counters"] else 4)
    assert {row["measured"] for row in assert_instructions(rows)} == {FRAMES // turns}
    recorded = pmuscope.load(alternating.directory / "run.pmu").totals(by="region").to_pylist()
    live = {(row["region"], row["name"]): row["value"] for row in rows}
    assert all(row["value"] == pytest.approx(live[row["region"], row["name"]]) for row in recorded)


@scenario(kernels=BOTH_KERNELS)
def robbed():
    keep_one_cpu()
    work = count_down()
    with pmuscope.Counters(["page-faults", *INSTRUCTIONS]) as counters:
        run_frames(counters, work, 8)
        with counters.region("draw"):
            thieves = hold_core_counters(3, [0])
        run_frames(counters, work, 4)
        for thief in thieves:
            thief.close()
        run_frames(counters, work, 16)
    return counters.summary().to_pylist(), counters.health.notes


def test_executions_without_counters_are_estimated_and_not_undercounted(robbed):
    rows, notes = robbed.value
    for row in assert_instructions([row for row in rows if row["name"] != "page-faults"]):
        assert 5 <= row["measured"] <= 7
        assert row["min"] >= 2 * STEPS.get(row["region"], 0)
    assert all(row["coverage"] == 1 for row in rows if row["name"] == "page-faults")
    assert any("took the counters" in note for note in notes)


@scenario(kernels=BOTH_KERNELS)
def watched():
    variables = (ctypes.c_long * 24)()
    events = [f"mem:{ctypes.addressof(variables) + 8 * n:#x}/8:w:u" for n in range(24)]
    with pmuscope.Counters(events) as counters:
        for _ in range(2 * counters.turns):
            for name, extra in (("draw", 0), ("blit", 2)):
                with counters.region(name):
                    for n in range(24):
                        for _ in range(1 + n % 4 + extra):
                            variables[n] = 1
    return events, counters.summary().to_pylist()


def test_alternating_regions_get_all_24_watchpoints(watched):
    events, rows = watched.value
    found = {(row["region"], row["name"]): (row["min"], row["max"]) for row in rows}
    for n, event in enumerate(events):
        assert found["draw", event] == (1 + n % 4,) * 2
        assert found["blit", event] == (3 + n % 4,) * 2


@scenario(modules=["lab_uncore"])
def whole_calls():
    keep_one_cpu()
    work = count_down()
    events = [*INSTRUCTIONS, "lab_box/one_per_us/", "lab_box_0/occupancy/", "duration_time"]
    return pmuscope.measure(lambda: work(5_000_000), events, metrics=["same=i0/i23"]).to_pylist()


def test_measure_counts_every_event_whole(whole_calls):
    rows = {row["name"]: row for row in whole_calls.value}
    assert {row["quality"] for row in rows.values()} == {"exact"}
    assert all(0 < rows[f"i{n}"]["value"] - 10_000_000 < 20_000 for n in range(24))
    assert rows["same"]["value"] == pytest.approx(1, rel=0.002)
    box = rows["lab_box/one_per_us/"]
    assert box["value"] == pytest.approx((1 + 2 + 3) * rows["duration_time"]["value"] * 1e6, rel=0.02)
    assert box["note"] == "system-wide"
    assert rows["lab_box_0/occupancy/"]["value"] == 1000
