import subprocess
import sys

import pytest
from live import GETPPID
from support import pmuscope, pmuscope_json


def test_the_report_has_a_sparkline_and_a_health_line(known, tmp_path):
    pmuscope("record", "-e", GETPPID, "--", "sh", "-c", f"sleep 0.5; {known} calls 1999999 0 0", cwd=tmp_path)
    lines = pmuscope("report", cwd=tmp_path).stdout.splitlines()
    name, value, _, sparkline = next(line for line in lines if line.startswith(GETPPID)).split()
    assert (name, value) == (GETPPID, "2,000,000")  # the shell makes one call
    assert sparkline.index("▁") < sparkline.index("█")
    assert lines[-1].startswith("health: slice ")


def test_intervals_add_up_live_and_from_a_file(known, tmp_path):
    work = ["-e", GETPPID, "--", known, "paced", 50_000, 0.7]
    pmuscope("record", *work, cwd=tmp_path)
    for report in (
        pmuscope_json("stat", "-I", 50, *work),
        pmuscope_json("report", "-I", "50ms", cwd=tmp_path),
    ):
        assert [row["time_ns"] for row in report["timeline"]][:3] == [0, 50_000_000, 100_000_000]
        assert sum(row["value"] for row in report["timeline"]) == report["totals"][0]["value"] == 50_000


def test_a_report_can_be_narrowed(tmp_path):
    pmuscope("record", "-e", "task-clock,minor-faults,alignment-faults", "sleep", "0.1", cwd=tmp_path)
    report = pmuscope_json("report", "-I", 50, "--only", "*-faults", "--nonzero", cwd=tmp_path)
    assert {row["name"] for row in report["totals"] + report["timeline"]} == {"minor-faults"}
    assert (
        "Did you mean task-clock?" in pmuscope("report", "--only", "task-clok", cwd=tmp_path, status=2).stderr
    )


def test_totals_can_be_sorted():
    report = pmuscope_json("stat", "--sort", "-e", "alignment-faults,faults,task-clock", "true")
    assert [row["name"] for row in report["totals"]] == ["task-clock", "faults", "alignment-faults"]


def test_stat_arms_no_timer_for_totals():
    health = pmuscope_json("stat", "sleep", "0.2")["health"]
    assert health["slice_ns"] is None
    assert health["slices_delivered"] <= 2


def test_a_name_cannot_drive_the_terminal():
    assert "a\\x1b[2Jb" in pmuscope("stat", "-e", "software/config=2,name=a\x1b[2Jb/", "true").stderr


def test_list_filters():
    assert [event["name"] for event in pmuscope_json("list", "m*-faults")["events"]] == [
        "minor-faults",
        "major-faults",
    ]


@pytest.mark.parametrize(("arguments", "unwanted"), [(["--help"], "numpy"), (["stat", "true"], "pyarrow")])
def test_heavy_imports_are_late(arguments, unwanted):
    command = [sys.executable, "-X", "importtime", "-m", "pmuscope", *arguments]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert not any(name in imports for name in (unwanted, "rich", "pmuscope.gpu"))
