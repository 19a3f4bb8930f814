"""What a user with no privileges gets from a real core PMU, at each perf_event_paranoid level."""

import pytest

from lab import guest
from lab.counters import cycle_counters
from lab.recorded import Recorded, errors
from lab.scenarios import BOTH_KERNELS, scenario


def as_user(paranoid, *arguments, status=0):
    guest.PARANOID.write_text(str(paranoid))
    return guest.pmuscope(*arguments, status=status, user=guest.USER)


@scenario(kernels=BOTH_KERNELS, programs=["spin"])
def own_command():
    events = f"task-clock,{cycle_counters(21)}"
    return as_user(2, "stat", "--json", "-e", events, "--slice=2ms", "--", "spin", 500).json


def test_a_user_rotates_counters_on_their_own_command(own_command):
    clock, *rows = own_command.value["totals"]
    assert [(row["quality"], row["note"]) for row in rows] == [("estimate", "user space only")] * 21
    assert 0.9 * 7 < sum(row["coverage"] for row in rows) <= 7
    assert all(0.7 * clock["value"] < row["value"] < clock["value"] for row in rows)


@scenario(kernels=BOTH_KERNELS, modules=["lab_uncore"])
def refusals():
    return {
        "debian": as_user(3, "stat", "--", "true", status=2).stderr,
        "all cpus": as_user(2, "stat", "-a", "--duration", 1, status=2).stderr,
        "uncore": as_user(2, "stat", "-e", "lab_l2/one_per_us/", "--", "true", status=2).stderr,
    }


@pytest.mark.parametrize(("case", "level"), [("debian", 2), ("all cpus", 0), ("uncore", 0)])
def test_a_refusal_gives_the_smallest_fix(refusals, case, level):
    assert f"perf_event_paranoid={level}" in refusals.value[case]


@scenario(kernels=BOTH_KERNELS)
def system_wide():
    guest.stay_on(1)
    options = ("-C", 1, "-e", cycle_counters(21), "--engine=ring", "--slice=1ms", "--duration", 2)
    as_user(0, "record", *options)


def test_a_user_who_may_watch_cpus_is_told_the_kernels_own_pace(system_wide):
    recorded = Recorded(system_wide)
    rows = recorded.totals_over(2)
    assert "The kernel rotates at its own pace" in recorded.notes
    assert recorded.health.slice_ns == pytest.approx(4_000_000, rel=0.1)
    assert max(errors(rows, [row["span_ns"] for row in rows])) < 0.005
