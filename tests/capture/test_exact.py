"""Totals that were not multiplexed are exact, for every kind of target."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from live import GETPPID, gated, perf, recording, values
from support import COMMAND, lacking, need_root, pmuscope, pmuscope_json

from pmuscope import load
from pmuscope.capture import threads
from pmuscope.capture.request import Request, prepare
from pmuscope.capture.session import Session
from pmuscope.capture.target import Target
from pmuscope.linux import tasks
from pmuscope.plan.planner import Wishes


def total(path, **options):
    return {row[options.get("by", "name")]: row["value"] for row in load(path).totals(**options).to_pylist()}


def test_a_recording_leaves_out_wake_ups_that_others_cause(tmp_path):
    """The kernel gives them to a task's events only if those are tied to a CPU, as a split by thread would do."""
    need_root()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as echo:
        what = ["-e", "sched:sched_waking", "-p", echo.pid]
        with recording(tmp_path / "run.pmu", *what) as recorder:
            for _ in range(200):
                time.sleep(0.001)
                echo.stdin.write(b"x")
            echo.stdin.close()
            assert recorder.wait() == 0
    assert total(tmp_path / "run.pmu")["sched:sched_waking"] < 100  # others wake it 200 times
    notes = []
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as idle:
        for target in (["--by", "cpu", "true"], ["--by", "thread", "-p", idle.pid, "--duration", 0.1]):
            notes += pmuscope_json("stat", "-e", "sched:sched_waking", *target)["health"]["notes"]
    assert sum("what other tasks do to the target" in note for note in notes) == 2


def test_threads_and_children_are_counted_from_exec_as_perf_does(known):
    events, command = (
        f"{GETPPID},syscalls:sys_enter_execve,syscalls:sys_exit_execve",
        [known, "calls", 5000, 3, 4],
    )
    ours = values(pmuscope_json("stat", "-e", events, "--", *command))
    theirs = {
        line.split(",")[2]: int(line.split(",")[0])
        for line in perf("stat", "-x,", "-e", events, *command).split()
    }
    assert ours == theirs
    assert ours[GETPPID] == 40_000


def test_a_recording_adds_up_every_way(known, tmp_path):
    pmuscope(
        "record", "-e", GETPPID, "--by", "thread", "-o", tmp_path / "a", "--", known, "calls", 200_000, 2, 2
    )
    run = load(tmp_path / "a")
    (row,) = run.totals().to_pylist()
    assert (row["value"], row["low"], row["high"], row["coverage"], row["quality"]) == (
        *[1e6] * 3,
        1,
        "exact",
    )
    assert run.totals(by="thread")["value"].to_pylist() == [200_000] * 5
    assert sorted(run.totals(by="pid")["value"].to_pylist()) == [200_000, 200_000, 600_000]
    assert sum(run.totals(by="cpu")["value"].to_pylist()) == 1e6
    assert sum(run.slices()["count"].to_pylist()) == 1e6
    for interval, by in (("1ms", None), ("7ms", "cpu"), ("3ms", "thread")):
        assert sum(filter(None, run.timeline(interval, by)["value"].to_pylist())) == 1e6


def test_many_short_lived_children_and_threads(known):
    events = f"{GETPPID},syscalls:sys_enter_get*id,faults"
    report = pmuscope_json("stat", "-e", events, "--slice", "200us", "--", known, "calls", 10, 300, 1000)
    assert values(report)[GETPPID] == 13_010


@pytest.mark.parametrize(
    "fields", [threads.member_fields, lambda: {"inherit_stat": 1}], ids=["now", "before 6.12"]
)
def test_no_slice_is_negative_while_children_take_turns_on_a_cpu(monkeypatch, fields):
    monkeypatch.setattr(threads, "member_fields", fields)
    command = ("sh", "-c", "head -c 300000000 /dev/zero | cat | cat | cat >/dev/null")
    request = Request(
        ["task-clock,faults"], target=Target(command), wishes=Wishes(100_000), split_by_thread=True
    )
    with Session(prepare(request)) as session:
        misread = sum(
            (block.values < 0).any(axis=0).sum() for blocks in session.batches() for block in blocks
        )
    assert misread <= (0 if "sample_type" in fields() else 2)  # the median of three reads can fail, rarely


def test_a_running_process_with_the_threads_it_has(known, tmp_path):
    with (
        gated(known, 3000, 3, 0) as target,
        recording(tmp_path / "a", "-e", GETPPID, "-p", target.pid) as recorder,
    ):
        tids = tasks.threads_of(target.pid)
        target.communicate("x")
        assert recorder.wait(30) == 0
    assert total(tmp_path / "a", by="thread") == dict.fromkeys(tids, 3000)


def test_one_thread_alone(known, tmp_path):
    with (
        gated(known, 3000, 3, 2) as target,
        recording(tmp_path / "a", "-e", GETPPID, "-t", target.pid) as recorder,
    ):
        target.communicate("x")
        assert recorder.wait(30) == 0
    assert total(tmp_path / "a") == {GETPPID: 3000}


def test_chosen_cpus(known):
    cpu = max(os.sched_getaffinity(0))
    command = ["taskset", "-c", cpu, known, "calls", 100_000, 0, 0]
    report = pmuscope_json("stat", "-e", GETPPID, "-C", cpu, "--by", "cpu", "--slice", "1ms", "--", *command)
    assert values(report, "cpu").keys() == {cpu}
    assert values(report, "cpu")[cpu] >= 100_000


@pytest.fixture
def cgroups():
    root = Path(tasks.cgroup_directory("/"))
    paths = [root / f"pmuscope-test-{os.getpid()}-{number}" for number in range(2)]
    try:
        for path in paths:
            path.mkdir()
    except OSError:
        lacking("a writable cgroup file system")
    yield paths
    for path in paths:
        path.rmdir()


@pytest.mark.parametrize("engine", ["ring", "switch"])
def test_several_cgroups(known, cgroups, tmp_path, engine):
    names = ",".join(path.name for path in cgroups)
    with recording(tmp_path / "a", "-e", GETPPID, "-G", names, "--engine", engine) as recorder:
        for path, calls in zip(cgroups, (100_000, 300), strict=True):
            with gated(known, calls, 1, 1) as target:
                (path / "cgroup.procs").write_text(str(target.pid))
                target.communicate("x")
        recorder.send_signal(signal.SIGINT)
        recorder.wait(30)
    assert total(tmp_path / "a", by="cgroup") == {cgroups[0].name: 300_000, cgroups[1].name: 900}
    assert load(tmp_path / "a").totals()["quality"].to_pylist() == ["exact"]


def test_a_cgroup_inside_another_is_counted_once(known, cgroups, tmp_path):
    outer = cgroups[0]
    (outer / "inner").mkdir()
    try:
        script = f"echo $$ >{outer}/inner/cgroup.procs; exec {known} calls 1000 0 0"
        names = [outer.name, f"{outer.name}/inner"]
        pmuscope("record", "-o", tmp_path / "a", "-e", GETPPID, "-G", ",".join(names), "sh", "-c", script)
    finally:
        (outer / "inner").rmdir()
    by_cgroup = total(tmp_path / "a", by="cgroup")
    assert 1000 <= by_cgroup[names[0]] == by_cgroup[names[1]] == total(tmp_path / "a")[GETPPID]


def test_cgroups_share_the_debug_registers(cgroups):
    events = ",".join(f"mem:{0x1000 + 8 * index:#x}/8:w" for index in range(3))
    report = pmuscope_json("stat", "-e", events, "-G", ",".join(path.name for path in cgroups), "true")
    assert [row["value"] for row in report["totals"]] == [0, 0, 0]


def test_threads_that_outlive_the_duration_are_told_apart(known, tmp_path):
    command = ["env", known, "calls", 10**12, 2, 0]
    pmuscope("record", "-o", tmp_path / "a", "-e", GETPPID, "--by", "thread", "--duration", 0.5, *command)
    run = load(tmp_path / "a")
    rows = run.totals(by="thread,comm").to_pylist()
    assert [row["comm"] for row in rows] == ["known"] * 3
    assert sum(row["value"] for row in rows) == run.totals()["value"][0].as_py()
    timeline = run.timeline("100ms", by="thread")
    assert sum(filter(None, timeline["value"].to_pylist())) == pytest.approx(
        sum(row["value"] for row in rows)
    )
    assert set(timeline["coverage"].to_pylist()) == {0}


def test_live_intervals_say_that_they_do_not_part_threads(known):
    report = pmuscope_json("stat", "-I", 100, "--by", "thread", "-e", GETPPID, known, "calls", 1000, 2, 0)
    assert [row["value"] for row in report["totals"]] == [1000] * 3
    assert any("In the intervals" in note for note in report["health"]["notes"])


def test_a_delay_skips_the_warm_up(known):
    script = f"{known} calls 1000 0 0; sleep 2; {known} calls 77 0 0"
    assert values(pmuscope_json("stat", "-e", GETPPID, "-D", "1000", "--", "sh", "-c", script))[GETPPID] == 77


def test_a_stopped_recorder_loses_records_but_no_counts(known, cgroups, tmp_path):
    """A cgroup's timer has no allowance, so it fills the ring while the recorder is stopped."""
    events = f"{GETPPID},syscalls:sys_enter_get*"
    with recording(tmp_path / "a", "-e", events, "-G", cgroups[0].name, "--slice", "100us") as recorder:
        for stopped in (True, False):
            recorder.send_signal(signal.SIGSTOP if stopped else signal.SIGCONT)
            time.sleep(0.3)
            with gated(known, 12_000_000 if stopped else 100_000, 1, 0) as target:
                (cgroups[0] / "cgroup.procs").write_text(str(target.pid))
                target.communicate("x")
        recorder.terminate()
        recorder.wait(30)
    run = load(tmp_path / "a")
    row = run.totals().to_pylist()[0]
    assert run.health.records_lost > 0
    assert (row["value"], row["quality"]) == (24_200_000, "exact")


def test_tracefs_is_found_without_leaving_a_mount(known):
    script = 'umount -a -t tracefs,debugfs; "$@" && ! grep tracefs /proc/self/mounts'
    command = ["unshare", "--mount", "sh", "-c", script, "-", *COMMAND, "stat", "-e", GETPPID, "true"]
    assert subprocess.run(command, capture_output=True).returncode == 0
