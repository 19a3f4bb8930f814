"""CPUs that go offline and come back in the middle of a recording."""

import time

import pytest

from lab import guest, uncore
from lab.counters import cycle_counters
from lab.recorded import Recorded
from lab.scenarios import BOTH_KERNELS, scenario
from pmuscope.recording.slices import Flag

ENGINES = ["ring", "switch"]
SECONDS = 4
NOTICED_WITHIN_NS = 700_000_000


def record_with_outage(cpus, *options):
    """Take CPUs away for the second of four seconds. Returns when that began and ended."""
    guest.stay_on(0)
    recorder = guest.record("-a", "--slice=2ms", "--duration", SECONDS, *options)
    time.sleep(1)
    left_ns = time.monotonic_ns()
    for cpu in cpus:
        guest.set_online(cpu, False)
    time.sleep(1)
    for cpu in cpus:
        guest.set_online(cpu, True)
    back_ns = time.monotonic_ns()
    recorder.finish()
    return left_ns, back_ns


def offline_ns(recorded, row):
    slices = recorded.run.slices().to_pylist()
    own = (one for one in slices if all(one[key] == row[key] for key in ("name", "pmu", "cpu")))
    return sum(one["end_ns"] - one["start_ns"] for one in own if one["flags"] & Flag.OFFLINE)


def check_gap(recorded, row, outage, per_ns):
    """The outage is marked, and the row counts for the rest of the run and nothing for the outage."""
    away_ns, gap_ns = outage[1] - outage[0], offline_ns(recorded, row)
    assert "partly offline" in row["note"], row
    assert 0.9 * away_ns < gap_ns < away_ns + NOTICED_WITHIN_NS
    assert row["value"] == pytest.approx((row["span_ns"] - gap_ns) * per_ns, rel=0.02), row


@scenario(kernels=BOTH_KERNELS, engine=ENGINES, events=[3, 14])
def core_outage(engine, events):
    return record_with_outage([3], "-e", f"{cycle_counters(events)},cpu-clock", "--engine", engine)


def test_an_offline_cpu_leaves_a_marked_gap(core_outage):
    recorded = Recorded(core_outage)
    assert "CPU 3 was offline" in recorded.notes
    assert "Someone else" not in recorded.notes
    for row in recorded.totals_over(SECONDS, "pmu", "cpu"):
        if row["cpu"] != 3:
            assert row["value"] == pytest.approx(row["span_ns"], rel=0.02), row
        elif row["name"] in ("c0", "c2", "cpu-clock"):
            check_gap(recorded, row, core_outage.value, 1)


def test_the_timeline_has_nothing_in_the_gap_and_then_resumes(core_outage):
    timeline = Recorded(core_outage).run.timeline("100ms", "cpu").to_pylist()
    buckets = [row for row in timeline if row["cpu"] == 3 and row["name"] == "c0"]
    assert [(row["value"], row["coverage"]) for row in buckets[14:20]] == [(None, 0)] * 6
    assert [row["value"] for row in buckets[:10] + buckets[30:39]] == pytest.approx([1e8] * 19, rel=0.1)


def unit_events(events):
    return ",".join(
        f"{pmu}/event={code}/" for pmu in ("lab_l2", "lab_box_2") for code in range(1, events + 1)
    )


def rate_per_ns(row):
    unit = row["cpu"] // 2 if row["pmu"] == "lab_l2" else 2
    return uncore.true_count(int(row["name"].partition("=")[2][:-1]), 0, 10**9, unit) / 1e9


def check_unbroken(row):
    """The kernel stops a unit's events while it moves them, so then they are no longer exact."""
    tolerance = 0.001 if row["quality"] == "exact" else 0.03
    assert row["value"] == pytest.approx(row["span_ns"] * rate_per_ns(row), rel=tolerance), row


@scenario(kernels=BOTH_KERNELS, modules=["lab_uncore"], engine=ENGINES, events=[2, 8])
def moved_unit(engine, events):
    return record_with_outage([2], "-e", unit_events(events), "--engine", engine)


def test_a_unit_that_moves_to_another_cpu_is_still_counted_once(moved_unit):
    recorded = Recorded(moved_unit)
    rows = recorded.totals_over(SECONDS, "pmu", "cpu")
    assert len(rows) == 3 * moved_unit.parameters["events"]
    for row in rows:
        check_unbroken(row)
    assert "Someone else" not in recorded.notes


@scenario(kernels=BOTH_KERNELS, modules=["lab_uncore"], engine=ENGINES, events=[2, 8])
def lost_unit(engine, events):
    return record_with_outage([2, 3], "-e", unit_events(events), "--engine", engine)


def test_a_unit_with_no_cpu_left_has_a_marked_gap(lost_unit):
    recorded = Recorded(lost_unit)
    rows = recorded.totals_over(SECONDS, "pmu", "cpu")
    assert len(rows) == 3 * lost_unit.parameters["events"]
    for row in rows:
        if (row["pmu"], row["cpu"]) == ("lab_l2", 2):
            check_gap(recorded, row, lost_unit.value, rate_per_ns(row))
        else:
            check_unbroken(row)
    assert "Someone else" not in recorded.notes
