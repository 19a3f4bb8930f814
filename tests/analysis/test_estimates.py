"""The estimator, on made-up slices whose truth is known."""

import numpy as np
import pytest
from made_up_runs import rotated, run_of

from pmuscope.recording.layout import EventInfo, MetricInfo
from pmuscope.recording.slices import Flag, Slices

MS = 1_000_000


def only_row(run):
    (row,) = run.totals().to_pylist()
    return row


SHAPES = {
    "steady": lambda rng, size: rng.poisson(500, size),
    "sparse": lambda rng, size: rng.poisson(0.2, size),
    "bursty": lambda rng, size: (rng.random(size) < 0.02) * rng.integers(1, 2000, size),
    "phases": lambda rng, size: rng.poisson(
        np.repeat(rng.choice([5, 900], (size[0], size[1] // 100)), 100, 1)
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_intervals_hold_the_truth_without_being_wide(shape):
    rng = np.random.default_rng(1)
    truth = SHAPES[shape](rng, (300, 4000))
    turns = np.flatnonzero(np.arange(4000) * 0.618034 % 1 < 1 / 8)
    table = run_of(rotated(truth, turns), [str(number) for number in range(300)]).totals()
    value, low, high = (table[name].to_numpy() for name in ("value", "low", "high"))
    total = truth.sum(axis=1)
    assert np.mean((low <= total) & (total <= high)) >= 0.92
    assert abs(np.mean(value / total) - 1) < 0.05
    assert np.median(high - low) / 2 < 9 * np.median(abs(value - total))


@pytest.mark.parametrize("seed", range(20))
def test_a_timeline_adds_up_to_the_total(seed):
    rng = np.random.default_rng(seed)
    truth = rng.poisson(50, (1, 500))
    turns = np.flatnonzero(rng.random(500) < rng.choice([0.1, 0.5, 2]))
    run = run_of(rotated(truth, turns) + rotated(truth, turns[::2], 1), channels=[{"cpu": 0}, {"cpu": 1}])
    timeline = run.timeline(f"{rng.integers(200, 90_000)}us", by=rng.choice([None, "cpu"]))
    assert sum(timeline["value"].to_pylist()) == pytest.approx(only_row(run)["value"], rel=1e-9)


def test_a_slice_of_no_length_at_the_very_end_is_in_the_timeline():
    run = run_of([Slices.build(0, 0, [0, MS], [MS, MS], np.array([[5, 2]]))])
    assert run.timeline("1ms")["value"].to_pylist() == [7]


def test_a_timeline_says_which_buckets_were_observed():
    timeline = run_of(rotated(np.full((1, 12), 7), np.array([0, 4, 8]))).timeline("1ms")
    assert timeline["coverage"].to_pylist() == [1, 0, 0, 0] * 3
    assert timeline["value"].to_pylist() == pytest.approx([7] * 12)


def test_each_channel_is_scaled_before_the_sum():
    fast, slow = np.full((1, 400), 1000), np.full((1, 400), 10)
    blocks = rotated(fast, np.arange(0, 400, 10)) + rotated(slow, np.arange(0, 400, 2), 1)
    row = only_row(run_of(blocks, channels=[{"cpu": 0}, {"cpu": 1}]))
    assert (row["value"], row["parts"], row["quality"]) == (pytest.approx(404_000), 2, "estimate")


def test_a_task_that_often_sleeps_is_not_overestimated():
    """It makes 20 calls each time it wakes, however briefly it then runs."""
    on_cpu_ns = np.random.default_rng(4).choice([30_000, MS], 8000)
    ends = (np.arange(2000) + 1) * 4 * MS
    times = {
        "enabled_ns": on_cpu_ns.reshape(-1, 4).sum(axis=1),
        "running_ns": on_cpu_ns[3::4],
        "gap_ns": 3 * MS,
    }
    row = only_row(run_of([Slices.build(0, 0, ends - 4 * MS, ends, np.full((1, 2000), 20), **times)]))
    assert row["value"] == pytest.approx(20 * 8000, rel=0.2)
    assert row["low"] < 20 * 8000 < row["high"]


def test_few_observations_give_an_open_interval():
    row = only_row(run_of(rotated(np.full((1, 100), 5), np.array([10, 60]))))
    assert (row["low"], row["value"], row["high"]) == (10, pytest.approx(500), np.inf)


def test_an_event_that_never_ran_is_missing_and_says_why():
    row = only_row(run_of([Slices.build(0, 0, 0, MS, np.zeros((1, 1), int), running_ns=0)]))
    assert (row["value"], row["coverage"], row["note"]) == (None, 0, "it never had a counter")


def test_a_long_blind_stretch_widens_the_interval():
    truth = np.full((1, 1000), 100)
    truth[:, 400:700] = 250
    row = only_row(run_of(rotated(truth, np.r_[0:400:2, 700:1000:2])))
    assert row["low"] < truth.sum() < row["high"]


def test_offline_time_is_a_gap_and_is_not_estimated():
    edges = np.arange(4) * MS
    marks = {"running_ns": [MS, 0, MS], "flags": [0, Flag.OFFLINE, 0]}
    run = run_of([Slices.build(0, 0, edges[:-1], edges[1:], np.array([[5, 0, 5]]), **marks)])
    assert (only_row(run)["value"], only_row(run)["note"]) == (10, "partly offline")
    assert run.timeline("1ms")["value"].to_pylist() == [5, None, 5]


def test_levels_are_averaged_over_time():
    block = Slices.build(0, 0, [0, 3 * MS], [3 * MS, 4 * MS], np.array([[40, 80]]))
    run = run_of([block], [EventInfo("margin", "C", level=True)])
    assert only_row(run)["value"] == 50
    assert run.timeline("2ms")["value"].to_pylist() == pytest.approx([40, 60])


def test_time_spent_switching_is_kept_out_of_the_scaling():
    """Under kernel rotation every fourth slice holds a switch, in which the counter stands still for 0.2 ms."""
    crosses = np.arange(400) % 4 == 0
    gap = crosses * 12 * MS
    ends = np.cumsum(MS + gap)
    times = {"running_ns": MS, "gap_ns": gap, "gap_at_ns": crosses * MS // 2}
    block = Slices.build(0, 0, ends - MS - gap, ends, np.where(crosses, 800_000, MS)[None], **times)
    assert only_row(run_of([block]))["value"] == pytest.approx(ends[-1], rel=1e-3)


def test_noise_is_not_taken_for_time_spent_switching():
    crosses = np.arange(200_000) % 4 == 0
    gap = crosses * 12 * MS
    ends = np.cumsum(MS + gap)
    counts = np.random.default_rng(0).integers(0, 4001, (1, len(ends)))
    times = {"running_ns": MS, "gap_ns": gap, "gap_at_ns": crosses * MS // 2}
    row = only_row(run_of([Slices.build(0, 0, ends - MS - gap, ends, counts, **times)]))
    assert row["low"] < 2000 * ends[-1] / MS < row["high"]


def test_a_metrics_interval_follows_from_its_events():
    truth = np.random.default_rng(2).poisson([[30], [10]], (2, 2000))
    run = run_of(rotated(truth, np.arange(0, 2000, 8)), ["a", "b"], metrics=[MetricInfo("ratio", "a / b")])
    ratio = run.totals().to_pylist()[2]
    assert 2.7 < ratio["low"] < truth[0].sum() / truth[1].sum() < ratio["high"] < 3.3
