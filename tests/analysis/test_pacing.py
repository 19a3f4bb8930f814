"""Timelines with a bucket per so many events."""

import numpy as np
import pytest
from made_up_runs import MS, rotated, run_of, write_counts
from support import pmuscope, pmuscope_json

from pmuscope import run as run_module


def column(table, name, field="value"):
    return [row[field] for row in table.to_pylist() if row["name"] == name]


def test_buckets_follow_the_count_and_not_the_clock(tmp_path):
    work = np.r_[np.full(10, 1000), np.full(50, 200), 500][None]
    write_counts(tmp_path / "run.pmu", {"work": work, "misses": np.full((1, 61), 3)})
    arguments = [tmp_path / "run.pmu", "--every", "work=5k", "-M", "share=misses/work"]
    rows = pmuscope_json("report", *arguments)["timeline"]
    assert [row["time_ns"] // MS for row in rows if row["name"] == "work"] == [0, 5, 10, 35, 60]
    by_name = {
        name: [row["value"] for row in rows if row["name"] == name] for name in ("work", "misses", "share")
    }
    assert by_name["work"] == pytest.approx([5000, 5000, 5000, 5000, 500])
    assert by_name["misses"] == pytest.approx([15, 15, 75, 75, 3])
    assert by_name["share"] == pytest.approx([0.003, 0.003, 0.015, 0.015, 0.006])


@pytest.mark.parametrize("seed", range(10))
def test_estimated_buckets_are_equal_and_add_up(seed, monkeypatch):
    monkeypatch.setattr(run_module, "_VALUES_PER_STRETCH", 64)
    rng = np.random.default_rng(seed)
    truth = rng.poisson(50, (2, 500)) * (rng.random(500) < 0.7)
    turns = np.flatnonzero((rng.random(500) < 0.4) | (np.arange(500) // 100 % 2 == seed % 2))
    run, step = run_of(rotated(truth, turns), ["a", "b"]), int(rng.integers(60, 9000))
    table = run.timeline_every("a", step)
    *whole, rest = column(table, "a")
    assert whole == pytest.approx([step] * len(whole))
    assert rest <= step
    assert sum(column(table, "b")) == pytest.approx(column(run.totals(), "b")[0])


@pytest.mark.parametrize(
    ("every", "message"),
    [
        ("wrok=5k", "Did you mean work?"),
        ("work=2", "Give at least 91"),
        ("work=0", "shorter than slices"),
        ("work", "Write --every instructions=10M"),
    ],
)
def test_a_bad_step_is_refused(tmp_path, every, message):
    write_counts(tmp_path / "run.pmu", {"work": np.full((1, 10), 100)})
    assert message in pmuscope("report", tmp_path / "run.pmu", "--every", every, status=2).stderr
