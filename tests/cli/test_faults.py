"""Odd surroundings and awkward targets give the right numbers or a refusal."""

import os
import shutil
import signal
import subprocess

import pytest
from live import running, wait_until
from support import COMMAND, need_root, pmuscope

from pmuscope import load
from pmuscope.capture import groups
from pmuscope.linux import abi, tasks
from pmuscope.plan.model import Place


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
