"""What an ordinary user gets, and refusals that are told apart."""

import json
import subprocess

import pytest
from live import PROGRAMS, as_ordinary_user
from support import COMMAND, compile_c, pmuscope, pmuscope_json

from pmuscope import load
from pmuscope.capture.trial import only_pretends
from pmuscope.events.resolver import Resolver


def run(prefix, *arguments):
    done = subprocess.run([*map(str, prefix), *COMMAND, *map(str, arguments)], capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done


def test_an_ordinary_user_gets_user_space_counts_labelled_so(tmp_path):
    assert run(as_ordinary_user(), "record", "-o", tmp_path / "a", "sleep", "0.1").returncode == 0
    rows = {row["name"]: row for row in load(tmp_path / "a").totals().to_pylist()}
    assert rows["page-faults"]["value"] > 0
    assert rows["page-faults"]["note"] == "user space only"
    assert rows["context-switches"]["value"] is None
    assert "happens in the kernel" in rows["context-switches"]["note"]


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [(["-a"], "perf_event_paranoid=0"), (["-e", "faults:k"], "perf_event_paranoid=1")],
)
def test_the_paranoid_level_is_named_with_the_least_that_would_do(arguments, fix):
    done = run(as_ordinary_user(), "stat", *arguments, "true")
    assert done.returncode == 2
    assert "kernel.perf_event_paranoid is 2" in done.stderr
    assert fix in done.stderr


def test_seccomp_is_named(tmp_path):
    filtered = [compile_c(PROGRAMS / "no_perf.c", tmp_path)]
    message = run(filtered, "stat", "true").stderr
    assert "seccomp filter" in message
    assert "paranoid" not in message
    doctor = run(filtered, "doctor")
    assert (doctor.returncode, "seccomp filter" in doctor.stdout) == (1, True)


def test_no_core_pmu_is_named():
    if Resolver().pmus.cores:
        pytest.skip("needs a machine without a core PMU")
    assert "no core PMU" in pmuscope("stat", "-e", "cycles", "true", status=2).stderr
    cycles, faults = pmuscope_json("stat", "-e", "cycles,faults", "true")["totals"]
    assert (cycles["value"], cycles["note"]) == (None, "this machine has no core PMU")
    assert faults["value"] > 0


def test_a_counter_that_runs_and_stays_at_zero_is_noticed():
    silent, counting = (event.encodings[0] for event in Resolver().resolve_text("dummy:u,task-clock:u"))
    assert only_pretends(silent)
    assert not only_pretends(counting)


def test_the_soft_descriptor_limit_is_raised_and_the_hard_one_named():
    arguments = ["stat", "--json", "-e", "faults," * 200, "sh", "-c", "ulimit -n"]
    done = run(["prlimit", "--nofile=64:1000"], *arguments)
    assert (len(json.loads(done.stderr)["totals"]), done.stdout) == (200, "64\n")
    assert "open descriptors and the limit is 64" in run(["prlimit", "--nofile=64:64"], *arguments).stderr


def test_doctor_says_what_an_ordinary_user_lacks():
    checks = {
        one["subject"]: one
        for one in json.loads(run(as_ordinary_user(), "doctor", "--json").stdout)["checks"]
    }
    assert checks["own programs"]["ok"]
    assert not checks["whole CPUs"]["ok"]
    assert "perf_event_paranoid=0" in checks["whole CPUs"]["detail"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["stat", "-p", "999999999"], "no process or thread 999999999"),
        (["stat", "-C", "60000"], "CPU 60000 is not online"),
        (["stat", "-C", "3-1"], "not a list of CPUs"),
        (["stat", "--slice", "1us", "true"], "shortest slice is 100 µs"),
        (["stat", "-I", "soon", "true"], "'soon' is not a duration"),
        (["stat", "--by", "sockt", "true"], "Did you mean socket?"),
        (["stat", "-e", "@/no/such/file", "true"], "/no/such/file: No such file"),
        (["report", __file__], "no format that pmuscope recognises"),
        (["list", "page-fualts"], "Did you mean page-faults"),
    ],
)
def test_bad_input_names_the_cause(arguments, message):
    assert message in pmuscope(*arguments, status=2).stderr
