"""Uncore units in all three addressing styles, against the known rates of modules/lab_uncore.c."""

import re
from statistics import median

import pytest

from lab import guest, uncore
from lab.recorded import Recorded, errors, holds, share_held
from lab.scenarios import BOTH_KERNELS, scenario

ENGINES = ["ring", "switch"]
UNITS = {"lab_l2": 2, "lab_box": 3, "lab_mesh": 4}


def unit_of(row):
    """The unit that a row of totals by pmu and cpu belongs to."""
    if row["pmu"] == "lab_l2":
        return row["cpu"] // 2
    return int(re.search(r"bank=(\d)", row["name"])[1] if row["pmu"] == "lab_mesh" else row["pmu"][-1])


def truth_of(row):
    wave, code = re.search(r"wave_(\d+)|event=(\d+)", row["name"]).groups()
    code = int(code) if code else uncore.FIRST_WAVE + int(wave)
    return uncore.true_count(code, row["start_ns"], row["end_ns"], unit_of(row))


@scenario(kernels=BOTH_KERNELS, modules=["lab_uncore"], engine=ENGINES)
def waves(engine):
    guest.record("-e", "lab_box_0/wave_*/", "--engine", engine, "--slice=1ms", "--duration", 10).finish()


def test_intervals_hold_240_varying_events_on_four_counters(waves):
    recorded = Recorded(waves)
    assert [len(one["events"]) for one in recorded.plan["sets"]] == [uncore.COUNTERS] * 60
    rows = recorded.totals_over(10, "pmu", "cpu")
    truths = list(map(truth_of, rows))
    half_widths = [(row["high"] - row["low"]) / 2 / truth for row, truth in zip(rows, truths, strict=True)]
    assert len(rows) == uncore.WAVES
    assert share_held(rows, truths) >= 0.9
    assert median(half_widths) < 0.2  # holding the truth is easy for a useless interval
    assert median(errors(rows, truths)) < 0.05


def on_every_unit(codes):
    banks = {"lab_mesh": ",bank=0-3"}
    return ",".join(f"{family}/event={code}{banks.get(family, '')}/" for family in UNITS for code in codes)


@scenario(kernels=BOTH_KERNELS, modules=["lab_uncore"], engine=ENGINES, events=[3, 10])
def units(engine, events):
    guest.stay_on(0)
    guest.record("-e", on_every_unit(range(1, events + 1)), "--engine", engine, "--duration", 2).finish()


def test_each_unit_is_counted_once(units):
    events = units.parameters["events"]
    rows = Recorded(units).totals_over(2, "pmu", "cpu")
    found = sorted((row["name"].partition("/")[0], unit_of(row)) for row in rows)
    assert found == sorted([(family, unit) for family in UNITS for unit in range(UNITS[family])] * events)
    for row in rows:
        assert row["quality"] == ("exact" if events <= uncore.COUNTERS else "estimate")
        is_stalled = row["cpu"] != 0 and row["quality"] == "estimate"  # see guest.stay_on
        assert row["value"] == pytest.approx(truth_of(row), rel=0.02 if is_stalled else 0.005), row


@pytest.mark.parametrize("by", [(), ("socket",)])
def test_sums_add_up_their_units(units, by):
    recorded = Recorded(units)
    parts = recorded.totals("pmu", "cpu")
    sums = [row for row in recorded.run.totals(by).to_pylist() if not row["name"].startswith("lab_mesh")]
    assert len(sums) == 2 * units.parameters["events"] * (2 if by else 1)
    for row in sums:
        own = [
            one
            for one in parts
            if one["name"] == row["name"] and row.get("socket") in (None, one["cpu"] // 2)
        ]
        truth = sum(map(truth_of, own))
        assert row["parts"] == len(own)
        assert row["value"] == pytest.approx(sum(one["value"] for one in own), rel=1e-9)
        assert row["quality"] == "exact" or holds(row, truth)


@scenario(modules=["lab_uncore"], engine=ENGINES, company=["alone", "rotated"])
def aliases(engine, company):
    events = "lab_box/traffic/,lab_box/occupancy/" + ",lab_box/wave_00?/" * (company == "rotated")
    guest.record("-e", events, "--engine", engine, "--duration", 1).finish()


def test_an_alias_has_its_scale_and_unit(aliases):
    traffic = Recorded(aliases).totals()[0]
    assert traffic["unit"] == "MiB"
    assert traffic["value"] == pytest.approx((1 + 2 + 3) * 16e6 * 64 / 2**20, rel=0.02)


def test_a_snapshot_is_a_level_that_is_never_added_up(aliases):
    run = Recorded(aliases).run
    levels = [row["value"] for row in run.totals("pmu").to_pylist() if "occupancy" in row["name"]]
    assert levels == pytest.approx([1000, 2000, 3000], rel=0.001)
    timeline = [row["value"] for row in run.timeline("100ms").to_pylist() if "occupancy" in row["name"]]
    assert timeline[:10] == pytest.approx([2000] * 10, rel=0.01)


@scenario(modules=["lab_uncore"], programs=["spin"])
def stats():
    def stat(*arguments):
        return guest.pmuscope("stat", "--json", *arguments).json

    return {
        "command": stat("-e", "task-clock,lab_l2/ten_per_us/", "--", "spin", 200),
        "one cpu": stat("-C", 3, "-e", "lab_l2/ten_per_us/", "--by", "cpu", "--duration", 1),
    }


def test_uncore_counts_beside_a_command_are_system_wide(stats):
    report = stats.value["command"]
    clock, unit = report["totals"]
    assert (clock["note"], unit["note"]) == ("", "system-wide")
    assert unit["value"] == pytest.approx(3 * report["health"]["duration_ns"] / 100, rel=0.02)


def test_a_cpu_selects_the_unit_that_serves_it(stats):
    [row] = stats.value["one cpu"]["totals"]
    assert row["cpu"] == 2
    assert row["value"] == pytest.approx(2 * 10e6, rel=0.01)
