"""Odd surroundings and awkward targets give the right numbers or a refusal."""

import errno
import os
import resource
import shutil
import signal
import subprocess

import numpy as np
import pytest
from live import recording, running, wait_until
from support import COMMAND, need_root, pmuscope, pmuscope_json

from pmuscope import load
from pmuscope.capture import groups
from pmuscope.errors import AccessError
from pmuscope.events.model import Encoding
from pmuscope.linux import abi, access, settings, tasks
from pmuscope.plan.model import Member, Place
from pmuscope.plan.packing import Atom, pack
from pmuscope.recording.file import RecordingWriter
from pmuscope.recording.layout import EventInfo, Health, Layout
from pmuscope.recording.slices import Slices


@pytest.mark.parametrize("mode", [0o4755, 0o2755])
def test_a_program_that_changes_privileges_is_refused_and_not_read_as_zero(tmp_path, mode):
    need_root()
    if os.statvfs(tmp_path).f_flag & os.ST_NOSUID:
        pytest.skip("needs a file system that honours set-user-ID")
    program = shutil.copy("/bin/true", tmp_path)
    os.chown(program, 1, 1)
    os.chmod(program, mode)
    assert "does not count" in pmuscope("stat", "--", program, status=2).stderr
    pmuscope("stat", "-a", "--", program)


@pytest.mark.parametrize("locale", [{}, {"LC_CTYPE": "C"}, {"LC_CTYPE": "C.UTF-8"}])
def test_the_command_gets_the_locale_that_we_were_given(locale):
    environment = {"PATH": os.defpath, **locale}
    seen = pmuscope("stat", "--", "env", env=environment).stdout.split()
    assert dict(line.split("=") for line in seen) == environment


def test_the_status_is_returned_though_our_parent_ignores_sigchld():
    pmuscope("stat", "false", status=1, preexec_fn=lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN))


def test_recording_goes_on_when_nobody_reads_the_remarks(tmp_path):
    (tmp_path / "a").write_text("earlier")
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, "record", "-o", tmp_path / "a", "sh", "-c", "exit 3"], stderr=writer)
    os.close(writer)
    assert done.returncode == 3
    assert load(tmp_path / "a").health.complete


def test_an_empty_file_is_not_said_to_open():
    message = pmuscope("record", "-o", "/dev/full", "true", status=2).stderr
    assert "Free some space" in message
    assert "still opens" not in message


def test_a_group_is_rebuilt_if_the_task_forks_while_it_is_opened(monkeypatch):
    script = "read line; sleep 100 & wait"
    add = groups.Group.add
    with running("sh", "-c", script, stdin=subprocess.PIPE) as shell:

        def add_then_fork(group, fields, name):
            fd = add(group, fields, name)
            shell.stdin.close()
            wait_until(lambda: len(tasks.family_of(shell.pid)) == 2)
            return fd

        monkeypatch.setattr(groups.Group, "add", add_then_fork)
        clock = groups.DUMMY | {"config": abi.COUNT_SW_TASK_CLOCK}
        group = groups.open_whole([clock] * 3, Place(shell.pid, inherit=True), ["a clock"] * 3)
        try:
            assert len(group.read()) == group.size
        finally:
            group.close()
            os.kill(tasks.family_of(shell.pid)[1], signal.SIGKILL)


def test_a_child_that_ignores_sigterm_does_not_outlive_the_command(tmp_path):
    script = f"(trap '' TERM; exec sleep 100) & echo $! > {tmp_path}/pid; sleep 0.2; kill $PPID; wait"
    pmuscope("stat", "sh", "-c", script, status=128 + signal.SIGTERM, timeout=60)
    assert not tasks.is_running(int((tmp_path / "pid").read_text()))


def test_a_target_that_has_ended_is_refused():
    with running("true") as zombie:
        wait_until(lambda: not tasks.is_running(zombie.pid))
        assert "There is no process" in pmuscope("stat", "-p", zombie.pid, status=2).stderr


def test_a_killed_recording_says_that_its_threads_are_merged(tmp_path):
    with recording(tmp_path / "a", "--by", "thread", "sh", "-c", "sleep 100; true") as recorder:
        child = tasks.family_of(recorder.pid)[-1]
    os.kill(child, signal.SIGKILL)
    assert "Each row includes" in pmuscope("report", tmp_path / "a", "--by", "thread").stdout
    rows = pmuscope_json("report", tmp_path / "a", "--by", "thread")["totals"]
    assert all("with those it started" in row["note"] for row in rows)


def test_lost_thread_reports_are_named():
    script = "kill -STOP $PPID; for i in $(seq 400); do (:); done; kill -CONT $PPID"
    events = ",".join(["page-faults"] * 200)  # so that each ring is small
    report = pmuscope("stat", "-e", events, "--by", "thread", "taskset", "-c", "0", "sh", "-c", script)
    assert "reports were lost" in report.stderr


def test_the_soft_descriptor_limit_is_raised_for_rings_too():
    def lower_limit():
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (105 * os.cpu_count() + 100, hard))

    events = ",".join(["page-faults"] * 100)
    done = pmuscope("stat", "-e", events, "--by", "thread", "true", preexec_fn=lower_limit)
    assert "not split" not in done.stderr


def test_a_recording_that_another_displaced_says_so(tmp_path):
    inner = [*COMMAND, "record", "-o", tmp_path / "a", "true"]
    assert "moved or replaced" in pmuscope("record", "-o", tmp_path / "a", "--", *inner).stderr


def test_a_command_whose_name_is_not_utf8_is_reported(tmp_path):
    program = shutil.copy("/bin/true", tmp_path / os.fsdecode(b"caf\xe9"))
    pmuscope("record", "-o", tmp_path / "a", program)
    assert set(load(tmp_path / "a").totals(by="comm")["comm"].to_pylist()) - {None} == {"caf?"}


@pytest.mark.parametrize(
    ("start_ns", "end_ns", "revisit_ns"), [(0, 10**15, 1), (-(10**15), 1, 1), (0, 1, 10**400)]
)
def test_absurd_times_mark_a_recording_as_damaged(tmp_path, start_ns, end_ns, revisit_ns):
    layout = Layout(events=[EventInfo("a")], sets=[(0,)], channels=[{"cpu": 0}])
    writer = RecordingWriter((tmp_path / "a").open("wb"), layout, Health(True, 1, 1, revisit_ns))
    writer.write([Slices.build(0, 0, start_ns, end_ns, np.ones((1, 1), np.int64))])
    writer.close()
    assert "damaged" in pmuscope("report", tmp_path / "a", "-I", "1", timeout=60).stdout


def test_a_trial_has_its_leader_first_as_intel_demands():
    def member(number, **traits):
        return Member(number, Encoding(None, 4, number, **traits))

    cycles, topdown, slots = member(0, fixed=True), member(1, fixed=True), member(2, fixed=True, leads=True)

    def runs(members):
        general = sum(not one.encoding.fixed for one in members)
        return general <= 4 and (topdown not in members or members[0] == slots)

    atoms = [Atom((cycles,)), Atom((topdown, slots), weak=False)]
    assert pack(atoms, runs).sets == [(slots, cycles, topdown)]
    assert pack(atoms + [Atom((member(n),)) for n in range(3, 12)], runs).resident == (slots, cycles, topdown)


def test_a_read_only_setting_is_refused_and_not_restored(tmp_path, monkeypatch):
    def refuse(path, value):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    (tmp_path / "setting").write_text("4\n")
    monkeypatch.setattr(settings, "STATE_DIRECTORY", str(tmp_path / "state"))
    monkeypatch.setattr(settings, "_write", refuse)
    with pytest.raises(AccessError, match="writable"), settings.held_settings({f"{tmp_path}/setting": "1"}):
        pass


def test_cap_perfmon_is_not_advised_where_distributions_ignore_it():
    assert "CAP_SYS_ADMIN" in access.Permissions(3, False, False).fix_for_level(2)
    assert "CAP_PERFMON" in access.Permissions(2, False, False).fix_for_level(0)


def test_an_error_code_that_has_no_name_is_reported():
    assert "error 524" in str(groups.OpenError(524, "cycles", Place(), {}))
