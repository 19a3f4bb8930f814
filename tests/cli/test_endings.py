"""However a run ends, the file opens, nothing is destroyed, and nothing is left behind."""

import os
import signal
import subprocess
import time

import pytest
from live import recording, wait_until
from support import COMMAND, need_root, pmuscope

from pmuscope import load
from pmuscope.capture.request import Request, prepare
from pmuscope.capture.session import Session
from pmuscope.capture.target import Target
from pmuscope.linux import tasks


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_finishes_the_file_and_ends_the_children(tmp_path, number):
    with recording(tmp_path / "a", "--", "sh", "-c", "sleep 100; true") as recorder:
        family = tasks.family_of(recorder.pid)
        recorder.send_signal(number)
        assert recorder.wait(30) == 128 + signal.SIGTERM
    assert len(family) == 3
    wait_until(lambda: not any(map(tasks.is_running, family)))
    assert load(tmp_path / "a").health.complete


def test_sigkill_leaves_all_but_the_last_second(tmp_path):
    with recording(tmp_path / "a", "--", "sleep", 100) as recorder:
        child = tasks.family_of(recorder.pid)[1]
        time.sleep(1.3)
        killed_ns = time.monotonic_ns()
    run = load(tmp_path / "a")
    assert not run.health.complete
    assert killed_ns - run.layout.start_ns - max(run.slices()["end_ns"].to_pylist()) < 1_000_000_000
    assert "INCOMPLETE" in pmuscope("report", tmp_path / "a").stdout
    wait_until(lambda: not tasks.is_running(child))


def test_a_full_disk_is_named_and_the_file_opens(tmp_path):
    need_root()
    (tmp_path / "small").mkdir()
    script = 'mount -t tmpfs -o size=48k none small && "$@"; status=$?; cp small/a .; exit $status'
    command = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        script,
        "-",
        *COMMAND,
        "record",
        "-a",
        "-o",
        "small/a",
        "sleep",
        "100",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert "No space left on device" in done.stderr
    run = load(tmp_path / "a")
    assert not run.health.complete
    assert run.totals()["value"][0].as_py() > 0


def test_earlier_recordings_are_kept(tmp_path):
    contents = []
    for command in ("record", "record", "stat"):
        done = pmuscope(command, "-o", "a", "true", cwd=tmp_path)
        contents.append((tmp_path / "a").read_bytes())
    assert "the earlier a is now a.old2" in done.stderr
    assert [(tmp_path / name).read_bytes() for name in ("a.old", "a.old2")] == contents[:2]


def test_a_run_that_cannot_start_leaves_the_earlier_file_in_place(tmp_path):
    (tmp_path / "a").write_text("earlier")
    assert (
        "command not found"
        in pmuscope("record", "-o", "a", "no-such-program", cwd=tmp_path, status=127).stderr
    )
    pmuscope("record", "-o", "a", "-e", "nonsense", "true", cwd=tmp_path, status=2)
    assert os.listdir(tmp_path) == ["a"]


@pytest.mark.parametrize("command", ["record", "stat"])
def test_a_planted_link_is_not_followed(tmp_path, command):
    need_root()
    (tmp_path / "victim").write_text("precious")
    (tmp_path / "a").symlink_to("victim")
    os.lchown(tmp_path / "a", 65534, 65534)
    assert "link made by another user" in pmuscope(command, "-o", "a", "true", cwd=tmp_path, status=2).stderr
    assert (tmp_path / "victim").read_text() == "precious"


@pytest.mark.parametrize(("script", "status"), [("exit 7", 7), ("kill -SEGV $$", 128 + signal.SIGSEGV)])
def test_the_commands_status_is_returned(tmp_path, script, status):
    for command in ("stat", "record"):
        pmuscope(command, "--", "sh", "-c", script, cwd=tmp_path, status=status)


def test_a_duration_ends_the_command():
    assert "task-clock" in pmuscope("stat", "--duration", "0.2", "sleep", "100", timeout=30).stderr


def test_the_command_inherits_nothing_of_ours():
    script = "ls /proc/self/fd; ulimit -n; grep Sig[IB] /proc/self/status; env | grep -c OPENBLAS_NUM; true"
    alone = subprocess.check_output(["sh", "-c", script], text=True)
    assert pmuscope("stat", "--slice", "1ms", "--", "sh", "-c", script).stdout == alone


def test_a_session_leaves_no_descriptor():
    prepared = prepare(Request(["faults"], target=Target(("true",)), split_by_thread=True))
    before = os.listdir("/proc/self/fd")
    with Session(prepared) as session:
        assert sum(map(len, session.batches())) > 0
    assert os.listdir("/proc/self/fd") == before


def test_a_closed_pipe_ends_the_report_quietly(tmp_path):
    pmuscope("record", "sleep", "0.5", cwd=tmp_path)
    script = '"$@" report -I 100us | head -1'
    done = subprocess.run(["sh", "-c", script, "-", *COMMAND], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout.split()[0], done.stderr) == ("time", "")
