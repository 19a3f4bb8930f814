"""-r, against a command whose count in each run is known."""

import json
import signal
import statistics
import subprocess
import time

import pyarrow.compute as pc
import pytest
from support import COMMAND, need_root, pmuscope, pmuscope_json

import pmuscope as library
from pmuscope.analysis.repeats_student import t_quantile

EVENT = "syscalls:sys_enter_umask"


@pytest.fixture
def growing(tmp_path):
    """A command that calls umask 10 times in its first run, 20 in its second, and so on."""
    need_root()
    (tmp_path / "n").write_text("0\n")
    script = "read n <n; n=$((n+10)); echo $n >n; while [ $n -gt 0 ]; do umask 22; n=$((n-1)); done"
    alone = pmuscope_json("stat", "-e", EVENT, "--", "sh", "-c", script, cwd=tmp_path)["totals"][0]["value"]
    (tmp_path / "n").write_text("0\n")
    assert alone % 10 == 0
    return ["sh", "-c", script], [alone * run for run in (1, 2, 3, 4)]


@pytest.mark.parametrize(
    ("tail", "freedom", "tabled"),
    [(0.025, 1, 12.706), (0.025, 2, 4.303), (0.025, 5, 2.571), (0.005, 8, 3.355), (0.0005, 30, 3.646)],
)
def test_t_matches_the_tables(tail, freedom, tabled):
    assert t_quantile(tail, freedom) == pytest.approx(tabled, abs=0.001)


def test_stat_gives_the_mean_and_spread(growing, tmp_path):
    command, counts = growing
    result = pmuscope_json("stat", "-r", 4, "-e", EVENT, "--", *command, cwd=tmp_path)
    (row,) = result["totals"]
    assert (row["runs"], row["value"]) == (4, statistics.mean(counts))
    assert row["stddev"] == pytest.approx(statistics.stdev(counts))
    assert row["high"] - row["value"] == pytest.approx(3.182 * row["stddev"] / 2, rel=0.001)
    assert result["health"]["complete"]


def test_a_recording_keeps_each_run(growing, tmp_path):
    command, counts = growing
    rate = "ms=duration_time*1000"
    pmuscope("record", "-r", 4, "-e", EVENT, "-M", rate, "--", *command, cwd=tmp_path)
    run = library.load(tmp_path / "run.pmu")
    assert run.totals().to_pylist()[0]["value"] == statistics.mean(counts)
    assert run.totals().to_pylist()[0]["runs"] == 4
    rows = run.totals(by="run").to_pylist()
    assert [(row["run"], row["value"], row["quality"]) for row in rows[:4]] == [
        (number, count, "exact") for number, count in enumerate(counts, 1)
    ]
    assert [row["value"] for row in rows[4:]] == pytest.approx([row["duration_ns"] / 1e6 for row in rows[:4]])
    timeline = run.timeline("1ms")
    assert pc.sum(timeline.filter(pc.field("name") == EVENT)["value"]).as_py() == sum(counts)
    assert "the mean of 4 runs" in pmuscope("report", cwd=tmp_path).stdout


def test_children_are_averaged_by_name(tmp_path):
    pmuscope(
        "record", "-r", 3, "-e", "page-faults", "--by", "thread", "--", "sh", "-c", "ls; ls; :", cwd=tmp_path
    )
    run = library.load(tmp_path / "run.pmu")
    rows = run.totals(by="comm").to_pylist()
    assert {row["comm"]: row["runs"] for row in rows} == {"ls": 3, "sh": 3}
    assert sum(row["value"] for row in rows) == pytest.approx(run.totals()["value"][0].as_py())
    assert {row["note"] for row in run.totals(by="pid").to_pylist()} == {"in 1 of 3 runs"}


def test_a_failure_is_returned_and_noted(tmp_path):
    done = pmuscope("stat", "-r", 3, "--", "sh", "-c", "mkdir once 2>&- || exit 7", cwd=tmp_path, status=7)
    assert "status 7" in done.stderr and "3 runs" in done.stderr


def test_every_run_starts_under_the_same_limit():
    events = ",".join(["page-faults"] * 300)
    line = ["sh", "-c", 'ulimit -Sn 256; exec "$@"', "sh", *COMMAND, "stat", "-r", "3", "-e", events]
    limits = subprocess.run(
        [*line, "--", "sh", "-c", "ulimit -n"], capture_output=True, text=True
    ).stdout.split()
    assert len(limits) == 3 and len(set(limits)) == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_run_that_is_cut_off_is_left_out(tmp_path, number):
    script = "mkdir 1 || mkdir 2 || { sleep 0.7; mkdir 3; exec sleep 60; }"
    arguments = ["record", "-r", "5", "-e", "page-faults", "--", "sh", "-c", script]
    process = subprocess.Popen([*COMMAND, *arguments], cwd=tmp_path, stderr=subprocess.DEVNULL)
    while process.poll() is None and not (tmp_path / "3").exists():
        time.sleep(0.02)
    process.send_signal(number)
    process.wait()
    result = json.loads(pmuscope("report", "--json", cwd=tmp_path).stdout)
    assert result["totals"][0]["runs"] == 2
    assert result["health"]["complete"] == (number == signal.SIGTERM)


def test_whole_cpus_repeat_with_intervals():
    need_root()
    result = pmuscope_json(
        "stat", "-r", 2, "-a", "-e", "cpu-clock", "--duration", "0.1", "-I", 50, "--by", "cpu"
    )
    assert {row["runs"] for row in result["totals"]} == {2}
    assert sum(row["value"] or 0 for row in result["timeline"]) == pytest.approx(
        2 * sum(row["value"] for row in result["totals"])
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["-r", 0, "--", "true"], "from 1 to"), (["-r", 3, "-p", "OWN"], "something that ends")],
)
def test_refusals(arguments, message):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as own:
        arguments = [own.pid if one == "OWN" else one for one in arguments]
        assert message in pmuscope("stat", *arguments, status=2).stderr


def test_repeated_recordings_load_as_one(tmp_path):
    """The runs outlast a batch, so the files' starts do not show that their lengths differ."""
    paths = [tmp_path / "a.pmu", tmp_path / "b.pmu"]
    for path in paths:
        pmuscope("record", "-r", 2, "-e", "page-faults", "-o", path, "--", "sleep", 0.7)
    each = [library.load(path).totals()["value"][0].as_py() for path in paths]
    together = library.load(paths)
    assert together.totals().select(["value", "runs"]).to_pylist() == [{"value": sum(each), "runs": 2}]
    pmuscope("record", "-e", "page-faults", "-o", tmp_path / "once.pmu", "--", "true")
    assert any(
        "not averaged" in note for note in library.load([paths[0], tmp_path / "once.pmu"]).health.notes
    )


def test_a_program_that_ran_once_counts_0_in_the_other_runs(known, tmp_path):
    script = f"[ -e flag ] || {{ : >flag; {known} calls 1000 0 0; }}; true"
    what = ["-r", 4, "-e", "syscalls:sys_enter_getppid", "--by", "comm"]
    rows = pmuscope_json("stat", *what, "--", "sh", "-c", script, cwd=tmp_path)["totals"]
    assert {row["comm"]: row["value"] for row in rows}["known"] == 250
