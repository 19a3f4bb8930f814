"""Rotation on the running kernel: software events on a few counters, and watchpoints on the debug registers."""

import subprocess

import pytest
from live import GETPPID
from support import need_tool, pmuscope, pmuscope_json

OTHERS = "syscalls:sys_enter_set*"


def test_a_rotated_count_is_an_estimate_whose_interval_holds_the_truth(known):
    report = pmuscope_json(
        "stat", "-e", f"{GETPPID},{OTHERS}", "--counters", 4, "--", known, "calls", 3_000_000, 1, 0
    )
    row = report["totals"][0]
    assert row["quality"] == "estimate"
    assert 0.04 < row["coverage"] < 0.9  # the schedule's least share, of seven sets
    assert row["low"] < 6_000_000 < row["high"] < 3 * row["low"]
    assert report["health"]["revisit_ns"] > 3 * report["health"]["slice_ns"]
    assert (report["totals"][1]["value"], report["totals"][1]["high"]) == (0, None)


def test_whole_cpus_rotate_too(known):
    report = pmuscope_json(
        "stat", "-a", "-e", "cpu-clock," * 6, "--counters", 2, "--by", "cpu", "--duration", 1
    )
    for row in report["totals"]:
        assert row["value"] == pytest.approx(report["health"]["duration_ns"], rel=0.03)
        assert row["coverage"] < 0.6


def watchpoints(known, count):
    symbols = subprocess.check_output([need_tool("nm"), known], text=True)
    base = next(int(line.split()[0], 16) for line in symbols.splitlines() if line.endswith(" watched"))
    return ",".join(f"mem:{base + 8 * index:#x}/8:w" for index in range(count))


def test_a_program_that_only_writes_does_not_race_ahead_between_turns(known):
    """Unwatched, it would finish within one switch."""
    rows = pmuscope_json("stat", "-e", watchpoints(known, 16), "--", known, "tight", 50_000, 16)["totals"]
    assert [row["value"] for row in rows] == pytest.approx([50_000] * 16, rel=0.5)


def test_24_watchpoints_share_the_debug_registers(known):
    rows = pmuscope_json("stat", "-e", watchpoints(known, 23), "--", known, "writes", 6000)["totals"]
    truths = [6000 * (1 + index % 4) for index in range(23)]
    assert [row["value"] for row in rows] == pytest.approx(truths, rel=0.3)
    # A set's four errors go together, so six 95% intervals are too few to insist that each holds.
    for row, truth in zip(rows, truths, strict=True):
        assert abs(row["value"] - truth) < 1.5 * (row["high"] - row["low"])


def test_the_plan_keeps_groups_together_and_software_on(known):
    plan = pmuscope_json(
        "plan", "-e", f"{OTHERS},{{syscalls:sys_enter_read,{GETPPID}}},cs", "--counters", 3, "true"
    )
    names = [[event["name"] for event in one["events"]] for one in plan["sets"]]
    rotated = [members for members in names if members != ["cs"]]
    assert len(rotated) == len(names) - 1 == -(-sum(map(len, rotated)) // 3)
    assert any({"syscalls:sys_enter_read", GETPPID} <= set(members) for members in rotated)
    assert (plan["slice_ns"], plan["revisit_ns"]) == (1_000_000, len(rotated) * 1_000_000)


def test_thousands_of_threads_lengthen_the_slice(known):
    report = pmuscope_json(
        "stat", "-e", f"{GETPPID},{OTHERS}", "--counters", 6, "--", known, "calls", 5000, 2000, 0
    )
    assert report["health"]["slice_ns"] > 1_500_000
    assert any("lengthened" in note for note in report["health"]["notes"])


def test_an_engine_that_cannot_serve_says_why():
    assert "cannot follow a task" in pmuscope("stat", "--engine", "ring", "true", status=2).stderr
