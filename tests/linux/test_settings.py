"""Settings are restored on every way out. An ordinary file stands for the setting."""

import os
import signal
import subprocess
import sys

import pytest
from live import running, wait_until

from pmuscope.errors import AccessError
from pmuscope.linux import settings, tasks

HOLDER = """
import sys
from pmuscope.linux import settings
settings.STATE_DIRECTORY = sys.argv[1] + ".state"
with settings.held_settings({sys.argv[1]: "1"}, shared=True):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def setting(tmp_path, monkeypatch):
    path = tmp_path / "interval"
    path.write_text("4\n")
    monkeypatch.setattr(settings, "STATE_DIRECTORY", f"{path}.state")
    return path


def holder(path):
    return running(sys.executable, "-c", HOLDER, path, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def test_an_exception_restores(setting):
    with pytest.raises(ZeroDivisionError), settings.held_settings({str(setting): "1"}):
        assert setting.read_text() == "1"
        raise ZeroDivisionError
    assert setting.read_text() == "4\n"


def test_a_killed_holder_restores(setting):
    with holder(setting) as process:
        process.stdout.readline()
        assert setting.read_text() == "1"
    wait_until(lambda: setting.read_text() == "4\n")


def test_the_last_of_overlapping_holders_restores(setting):
    with holder(setting) as first:
        first.stdout.readline()
        with settings.held_settings({str(setting): "1"}, shared=True):
            first.communicate()
            assert setting.read_text() == "1"
    assert setting.read_text() == "4\n"


def test_the_next_run_restores_when_the_guardian_was_killed_too(setting):
    with holder(setting) as process:
        process.stdout.readline()
        guardian = tasks.family_of(process.pid)[1]
        os.kill(guardian, signal.SIGKILL)
        wait_until(lambda: not tasks.is_running(guardian))
    with settings.held_settings({str(setting): "2"}):
        pass
    assert setting.read_text() == "4\n"


def test_an_unshared_setting_is_refused_while_held(setting):
    with holder(setting) as process:
        process.stdout.readline()
        with (
            pytest.raises(AccessError, match="Another pmuscope"),
            settings.held_settings({str(setting): "2"}),
        ):
            pass
        assert setting.read_text() == "1"
        process.communicate()
