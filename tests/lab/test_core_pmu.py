"""Rotation on the real arm_pmu driver. A cycle counter here counts one for each nanosecond."""

import math
import operator
import time
from statistics import mean, median

import pytest

from lab import guest
from lab.counters import cycle_counters, hold_core_counters
from lab.recorded import Recorded, errors, share_held
from lab.scenarios import BOTH_KERNELS, scenario

COUNTERS = 7
SECONDS = 4
WORST_ERROR = 0.01  # of 240 events. Linear scaling is off by several times that.
ENGINES = ["ring", "switch"]


def set_sizes(plan):
    return [len(one["events"]) for one in plan["sets"]]


def record_cycles(*options):
    return guest.record("-e", cycle_counters(240), "--duration", SECONDS, *options)


def cycle_errors(recorded, *, counters_free=None):
    """Each event's error on each CPU, after checking its interval and coverage."""
    rows = recorded.totals_over(SECONDS, "cpu")
    truths = [row["span_ns"] for row in rows]
    assert len({row["name"] for row in rows}) == 240
    assert {row["quality"] for row in rows} == {"estimate"}
    assert share_held(rows, truths) >= 0.9
    assert all(math.isfinite(row["high"]) for row in rows)
    if counters_free:
        assert 0.7 < mean(row["coverage"] for row in rows) / (counters_free / 240) < 1.01
    return errors(rows, truths)


@scenario(kernels=BOTH_KERNELS, engine=ENGINES, pace=["--slice=1ms", "default"])
def cycles(engine, pace):
    options = [pace] * (pace != "default")
    guest.stay_on(1)
    record_cycles("-C", 1, "--engine", engine, *options).finish()


def test_240_cycle_counters_take_turns_on_seven(cycles):
    recorded = Recorded(cycles)
    assert sorted(set_sizes(recorded.plan), reverse=True) == [COUNTERS] * 34 + [2]
    assert recorded.plan["engine"] == cycles.parameters["engine"]
    assert max(cycle_errors(recorded, counters_free=COUNTERS)) < WORST_ERROR
    assert "Someone else" not in recorded.notes


def test_no_set_pays_for_starting_the_others(cycles):
    """That would be most of a millisecond, for the set that is on first. A switch costs a tenth of it."""
    slices = Recorded(cycles).run.slices().to_pydict()
    missed = map(operator.sub, slices["running_ns"], slices["count"], strict=True)
    assert max(missed) < 300_000
    assert min(slices["count"]) >= 0


@scenario(kernels=BOTH_KERNELS)
def all_cpus():
    record_cycles("-a", "--engine=ring", "--slice=1ms").finish()


def test_the_kernels_switching_time_is_kept_out_of_the_scaling(all_cpus):
    recorded = Recorded(all_cpus)
    slices = recorded.run.slices().to_pydict()
    linear_error = 1 - sum(slices["count"]) / sum(slices["running_ns"])
    found = cycle_errors(recorded, counters_free=COUNTERS)
    assert len(found) == len(guest.CPUS) * 240
    assert linear_error > 0.02
    assert median(found) < linear_error / 4


def test_the_achieved_slice_and_revisit_period_are_reported(cycles):
    recorded = Recorded(cycles)
    slices = recorded.run.slices().to_pydict()
    turns = sum(gap_ns > 500_000 for gap_ns in slices["gap_ns"]) / 240
    assert recorded.health.revisit_ns == pytest.approx(recorded.health.duration_ns / turns, rel=0.1)
    assert recorded.health.revisit_ns == pytest.approx(35 * recorded.health.slice_ns, rel=0.1)
    if cycles.parameters["pace"] != "default":
        assert recorded.health.slice_ns == pytest.approx(1_000_000, rel=0.1)


@scenario(kernels=BOTH_KERNELS, engine=ENGINES)
def beside_a_competitor(engine):
    hold_core_counters(3, [2])
    guest.stay_on(2)
    record_cycles("-C", 2, "--engine", engine, "--slice=1ms").finish()


def test_sets_shrink_to_what_a_competitor_leaves(beside_a_competitor):
    recorded = Recorded(beside_a_competitor)
    assert set_sizes(recorded.plan) == [COUNTERS - 3] * 60
    assert max(cycle_errors(recorded, counters_free=COUNTERS - 3)) < WORST_ERROR


@scenario(kernels=BOTH_KERNELS, engine=ENGINES, stays=["for-a-while", "to-the-end"])
def interrupted(engine, stays):
    guest.stay_on(1)
    recorder = record_cycles("-C", 1, "--engine", engine, "--slice=1ms")
    time.sleep(1.5)
    competitors = hold_core_counters(3, [1])
    time.sleep(1)
    for competitor in competitors if stays == "for-a-while" else ():
        competitor.close()
    recorder.finish()


def test_a_competitor_that_arrives_is_noticed(interrupted):
    recorded = Recorded(interrupted)
    assert "Someone else took counters on armv8_pmuv3" in recorded.notes
    assert max(cycle_errors(recorded)) < 2 * WORST_ERROR


@scenario(kernels=BOTH_KERNELS)
def plans():
    def plan(events, *options):
        return guest.pmuscope("plan", "--json", "-a", "-e", events, *options).json

    general = ",".join(f"r8/name=i{number}/" for number in range(12))
    found = {
        "cycles": plan(cycle_counters(14)),
        "general": plan(general),
        "fixed": plan(f"{general},cycles"),
        "capped": plan(general, "--counters", 4),
        "group of 8": plan(f"{{{cycle_counters(8)}}}"),
        "refused": plan("r8,r1e"),
    }
    hold_core_counters(2, [3])
    found["crowded"] = plan(general)
    hold_core_counters(4, [3])
    found["starved"] = plan("r8,r11,page-faults")
    return found


def test_budgets_are_found_by_trial(plans):
    assert set_sizes(plans.value["cycles"]) == [7, 7]
    assert set_sizes(plans.value["general"]) == [6, 6]
    assert set_sizes(plans.value["capped"]) == [4, 4, 4]


def test_a_competitor_on_one_cpu_sets_the_budget(plans):
    assert set_sizes(plans.value["crowded"]) == [4, 4, 4]


def test_cycles_stay_on_their_own_counter(plans):
    sets = plans.value["fixed"]["sets"]
    assert sorted(set_sizes(plans.value["fixed"])) == [1, 6, 6]
    assert len({one["rotation"] for one in sets}) == 2


def test_a_group_that_opens_but_never_runs_is_split(plans):
    plan = plans.value["group of 8"]
    assert set_sizes(plan) == [7, 1]
    assert "does not run as one group" in plan["notes"][0]


def test_events_that_cannot_run_say_why(plans):
    assert [one["name"] for one in plans.value["refused"]["unavailable"]] == ["r1e"]
    [starved] = plans.value["starved"]["unavailable"]
    assert starved["name"] == "r8"
    assert "pinned events" in starved["why"]


@scenario(kernels=BOTH_KERNELS, programs=["spin"], threads=[1, 3])
def command(threads):
    events = f"task-clock,{cycle_counters(240)}"
    spun = guest.pmuscope(
        "stat", "--json", "-e", events, "--slice=1ms", "--", "spin", 1500 // threads, threads
    )
    return spun.json, int(spun.stdout)


def test_a_commands_cycles_are_its_time_on_a_cpu(command):
    report, cpu_time_ns = command.value
    clock, *rows = report["totals"]
    truths = [clock["value"]] * 240
    assert clock["quality"] == "exact"
    assert clock["value"] == pytest.approx(cpu_time_ns, rel=0.02)
    assert max(errors(rows, truths)) < 0.01
    assert share_held(rows, truths) >= 0.9
