"""Sampling and regions, with the GPU faked at CUPTI's interface."""

import numpy as np
import pytest
from gpu.fake_nvidia import BYTES_PER_NS, FakeCupti
from gpu.results import capture, rows

import pmuscope
from pmuscope.cli.main import main
from pmuscope.durations import MS, US
from pmuscope.gpu.nvidia import abi, sampling
from pmuscope.plan.planner import Wishes
from pmuscope.recording.slices import Flag

READ, HIT_RATE = "cuda/dram__bytes_read.sum/", "cuda/l1tex__t_sector_hit_rate.pct/"
THROUGHPUT = "cuda/sm__throughput/"  # eight passes in a region


@pytest.fixture
def gpu(cupti_installed, monkeypatch):
    monkeypatch.setattr(sampling, "_SHORTEST_TURN_NS", 20 * MS)
    fake = FakeCupti(monkeypatch)
    yield fake
    assert fake.session is None and not fake.contexts


def slices_of(run, name):
    return [row for row in run.slices().to_pylist() if row["name"] == name]


def assert_covers_the_run(run, name):
    own = slices_of(run, name)
    assert [row["start_ns"] for row in own[1:]] == [row["end_ns"] for row in own[:-1]]
    assert 0 <= own[0]["start_ns"] < own[-1]["end_ns"] <= run.health.duration_ns
    seconds = own[-1]["end_ns"] - own[0]["start_ns"]
    assert rows(run)[name]["value"] == pytest.approx(seconds * BYTES_PER_NS, rel=0.05)


def test_one_set_is_sampled_throughout(gpu, monkeypatch):
    monkeypatch.setattr(sampling, "_SAMPLES_PER_IMAGE", 16)
    run = capture(READ, HIT_RATE, duration_ns=200 * MS, wishes=Wishes(500 * US))
    assert gpu.trigger == (abi.PM_SAMPLING_TRIGGER_MODE_GPU_TIME_INTERVAL, 500 * US)
    assert gpu.calls.count("PmSamplingEnable") == gpu.calls.count("PmSamplingStart") == 1
    assert_covers_the_run(run, READ)
    assert {row["count"] for row in slices_of(run, READ) if row["running_ns"]} == {500 * US * BYTES_PER_NS}
    assert (rows(run)[HIT_RATE]["value"], rows(run)[HIT_RATE]["unit"]) == (pytest.approx(40), "%")
    assert 0 < run.health.slices_delivered <= run.health.slices_due


def test_sets_take_turns_and_are_estimated(gpu):
    run = capture("cuda/smsp__inst_executed_pipe*/", duration_ns=1500 * MS)
    found = rows(run)
    sampled = [name for name, row in found.items() if row["value"] is not None]
    assert len(run.layout.sets) > 1 and len(sampled) == sum(map(len, run.layout.sets))
    for members in run.layout.sets:
        name = run.layout.events[members[0]].name
        assert_covers_the_run(run, name)
        assert found[name]["quality"] == "estimate"
    assert sum(found[run.layout.events[members[0]].name]["coverage"] for members in run.layout.sets) <= 1
    assert "needs 2 passes" in found["cuda/smsp__inst_executed_pipe_tensor/"]["note"]


def test_nan_is_missing(gpu):
    gpu.nan.add("l1tex__t_sector_hit_rate.pct")
    found = rows(capture(READ, HIT_RATE, duration_ns=50 * MS))
    assert found[HIT_RATE]["value"] is None and found[READ]["value"] > 0


def test_an_overflow_is_a_marked_gap_and_sampling_goes_on(gpu):
    gpu.overflow_next = True
    run = capture(READ, duration_ns=1000 * MS)
    own = slices_of(run, READ)
    (gap,) = [row for row in own if row["flags"] == Flag.LOST]
    assert (gap["running_ns"], run.health.records_lost) == (0, 1)
    assert any(row["running_ns"] for row in own if row["start_ns"] > gap["start_ns"])
    assert_covers_the_run(run, READ)


def test_chips_without_a_timer_sample_by_cycles(gpu):
    gpu._chip = b"GA100"
    capture("cuda/sm__cycles_active/", duration_ns=10 * MS)
    assert gpu.trigger == (abi.PM_SAMPLING_TRIGGER_MODE_GPU_SYSCLK_INTERVAL, 1_400_000)


def test_record_puts_gpu_and_cpu_on_one_timeline(gpu, tmp_path):
    assert main(["record", "-o", str(tmp_path / "run.pmu"), "-e", f"{READ},task-clock", "sleep", "0.2"]) == 0
    run = pmuscope.load(tmp_path / "run.pmu")
    timeline = run.timeline("10ms").to_pylist()
    assert {row["name"] for row in timeline} == {READ, "task-clock"}
    per_bucket = [row["value"] for row in timeline if row["name"] == READ and row["value"]]
    assert np.median(per_bucket) == pytest.approx(10 * MS * BYTES_PER_NS, rel=0.05)


@pytest.mark.parametrize(
    ("call", "status", "message"),
    [
        ("PmSamplingGetCounterAvailability", 35, "CAP_SYS_ADMIN.*NVreg_RestrictProfilingToAdminUsers=0"),
        ("PmSamplingEnable", 7, "Another program holds"),
        ("PmSamplingSetConfig", 26, "HARDWARE_BUSY.*dcgmi profile --pause"),
        ("PmSamplingStart", 43, "Use a whole GPU"),
        ("PmSamplingDecodeData", 999, "driver 580"),
    ],
)
def test_a_refusal_names_the_fix(call, status, message, gpu):
    gpu.refusals[call] = status
    with pytest.raises(pmuscope.AccessError, match=message):
        capture(READ, duration_ns=100 * MS)


def run_regions(gpu, events, executions):
    with pmuscope.Counters(events) as counters:
        for name, work in executions:
            with counters.region(name):
                gpu.work = work
    return {(row["name"], row["region"]): row for row in counters.totals(by="region").to_pylist()}


def test_a_training_loop_gets_multi_pass_metrics_with_no_replay(gpu):
    found = run_regions(gpu, [READ, THROUGHPUT, "task-clock"], [("forward", 100), ("backward", 300)] * 40)
    passes = max(number for number, _ in gpu.passes_run) + 1
    assert passes >= 8
    assert gpu.passes_run == [(step % passes, work) for step in range(40) for work in (100, 300)]
    assert (found[READ, "forward"]["value"], found[READ, "backward"]["value"]) == pytest.approx(
        (4000, 12_000)
    )
    assert found[THROUGHPUT, "forward"]["value"] == pytest.approx(40)
    assert found[READ, "forward"]["coverage"] == pytest.approx(40 // passes / 40)
    assert found["task-clock", "forward"]["quality"] == "exact"


def test_a_region_with_too_few_executions_is_missing(gpu):
    found = run_regions(gpu, [THROUGHPUT], [("setup", 1)] + [("step", 2)] * 8)
    assert (found[THROUGHPUT, "setup"]["value"], found[THROUGHPUT, "step"]["value"]) == (
        None,
        pytest.approx(40),
    )
    assert gpu.calls.count("RangeProfilerEnable") == 2


def test_single_pass_regions_are_exact_and_share_one_session(gpu):
    found = run_regions(gpu, [READ], [("a", 1), ("b", 20), ("a", 300)])
    assert [(found[READ, name]["value"], found[READ, name]["quality"]) for name in "ab"] == [
        (301, "exact"),
        (20, "exact"),
    ]
    assert gpu.calls.count("RangeProfilerEnable") == 1


def test_a_dropped_range_starts_its_round_again(gpu):
    gpu.drop_next = True
    assert run_regions(gpu, [THROUGHPUT], [("step", 1)] * 9)[THROUGHPUT, "step"]["value"] == pytest.approx(40)
    assert [number for number, _ in gpu.passes_run] == [0, *range(8)]


def test_regions_are_refused_on_opening(gpu):
    gpu.refusals["RangeProfilerEnable"] = 35
    with pytest.raises(pmuscope.AccessError, match="CAP_SYS_ADMIN"):
        pmuscope.Counters([READ])
