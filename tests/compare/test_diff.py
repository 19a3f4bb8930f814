"""diff: its statistics on seeded samples, and the command on real recordings."""

import json
import math
import sys

import numpy as np
import pytest
from support import pmuscope

from pmuscope.analysis.compare import Change, gate
from pmuscope.analysis.repeats import Sample


def sample(values, error=0.0):
    return Sample.of({"value": value, "low": value - error, "high": value + error} for value in values)


def change(before, after, error=0.0, **more):
    return Change("event", (), "", sample(before, error), sample(after, error), **more)


@pytest.mark.parametrize(("runs_a", "runs_b"), [(3, 3), (5, 5), (10, 3), (5, 1)])
def test_the_interval_covers_the_true_change(runs_a, runs_b):
    random = np.random.default_rng(1)
    changes = [change(random.normal(100, 5, runs_a), random.normal(110, 5, runs_b)) for _ in range(400)]
    covered = [low <= 0.1 <= high for low, high in (one.interval() for one in changes)]
    assert 0.925 <= np.mean(covered) <= 0.99
    assert all(
        bool(one.direction) == (one.interval()[0] > 0 or one.interval()[1] < 0) for one in changes[:50]
    )


def test_many_noisy_events_do_not_trip_the_gate():
    random = np.random.default_rng(2)
    jobs = [[change(*random.lognormal(5, 0.2, (2, 5))) for _ in range(240)] for _ in range(40)]
    assert sum(any(gate(changes, 0.05, None)) for changes in jobs) <= 1
    assert all(
        gate([*changes, change(random.normal(100, 1, 5), random.normal(125, 1, 5))], 0.05, None)[-1]
        for changes in jobs
    )


def test_rotation_error_counts_against_significance():
    assert change([100, 101, 99], [110, 111, 109]).direction == 1
    assert change([100, 101, 99], [110, 111, 109], error=20).direction == 0
    assert change([100], [110], error=2).direction == 1
    assert change([100], [110], error=math.inf).interval() == (-math.inf, math.inf)


def test_the_gate_knows_direction_zero_and_negative_values():
    changes = [change([10], [11]), change([10], [9]), change([0], [3]), change([0], [0]), change([-10], [-9])]
    assert gate(changes, 0.05, None) == [True, False, True, False, True]
    assert gate(changes, None, 0.05) == [False, True, False, False, False]
    assert gate(changes, 0.2, 0.2) == [False, False, True, False, False]


def test_a_step_of_one_in_a_few_equal_runs_is_not_proof():
    assert change([1, 1], [2, 2], least_stddev=12**-0.5).direction == 0


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    directory = tmp_path_factory.mktemp("diff")
    for name, runs, pages in (
        ("a", 5, 2000),
        ("again", 5, 2000),
        ("b", 5, 4000),
        ("a1", 1, 2000),
        ("b1", 1, 4000),
    ):
        program = f"import mmap; m = mmap.mmap(-1, {pages} << 16); m.madvise(mmap.MADV_NOHUGEPAGE); "
        program += f"m[::1 << 16] = bytes({pages})"
        events = "page-faults,major-faults" if name == "b" else "page-faults"
        pmuscope(
            "record",
            "-r",
            runs,
            "-e",
            events,
            "-o",
            name,
            "--",
            sys.executable,
            "-Sc",
            program,
            cwd=directory,
        )
    return directory


def test_the_gate_passes_a_rerun_and_fails_a_regression(recordings):
    pmuscope("diff", "a", "again", "--fail-above", "5%", cwd=recordings)
    pmuscope("diff", "b", "a", "--fail-above", "5%", cwd=recordings)
    pmuscope("diff", "b", "a", "--fail-below", "5", cwd=recordings, status=1)
    done = pmuscope("diff", "a", "b", "--fail-above", "5%", "--json", cwd=recordings, status=1)
    faults, lone = json.loads(done.stdout)["changes"]
    assert faults["b"] - faults["a"] == pytest.approx(2000, abs=30)
    assert faults["significant"] and faults["fails"] and faults["low"] < faults["change"] < faults["high"]
    assert (lone["a"], lone["change"], lone["note"]) == (None, None, "only in B")
    assert "page-faults +" in done.stderr


def test_single_runs_say_that_variation_is_unknown(recordings):
    text = pmuscope("diff", "a1", "b1", cwd=recordings).stdout
    assert "run-to-run variation is unknown" in text and "higher?" in text
    assert (
        json.loads(pmuscope("diff", "a1", "b1", "--json", cwd=recordings).stdout)["changes"][0]["significant"]
        is None
    )
    assert "B is a single run" in pmuscope("diff", "a", "b1", cwd=recordings).stdout


def test_metrics_rates_and_keys(recordings):
    def rows(*arguments):
        return json.loads(pmuscope("diff", "a", "b", "--json", *arguments, cwd=recordings).stdout)["changes"]

    (metric,) = rows("-M", r"rate=page\-faults/duration_time", "--only", "rate")
    (rate,) = rows("--per-second", "--only", "page*")
    assert (rate["unit"], rate["a"]) == ("/s", pytest.approx(metric["a"]))
    assert rows("--by", "host")[0]["host"]


def test_perf_stat_is_a_baseline(tmp_path):
    (tmp_path / "perf.csv").write_text("1.25,msec,task-clock,1250000,100.00,0.5,CPUs utilized\n")
    pmuscope("record", "-e", "task-clock", "--", "true", cwd=tmp_path)
    (row,) = json.loads(pmuscope("diff", "perf.csv", "run.pmu", "--json", cwd=tmp_path).stdout)["changes"]
    assert (row["a"], row["unit"]) == (1_250_000, "ns") and row["change"] is not None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a", "b", "--fail-above", "much"], "not a percentage"),
        (["a", "b", "--only", "page-fault"], "Did you mean page-faults"),
        (["a", "b", "--only", "major-faults", "--fail-above", "5%"], "with a value in both"),
        (["a", "b", "--by", "run"], "no counterpart"),
        (["a", "absent"], "No such file"),
    ],
)
def test_refusals(recordings, arguments, message):
    assert message in pmuscope("diff", *arguments, cwd=recordings, status=2).stderr
