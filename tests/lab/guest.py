"""What scenarios call inside the guest."""

import ctypes
import json
import os
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

CPUS = range(4)  # 0 and 1 are socket 0; 2 and 3 are socket 1
CORE_PMU = "armv8_pmuv3"
USER = 1000
PARANOID = Path("/proc/sys/kernel/perf_event_paranoid")
_PR_SET_DUMPABLE = 4


@dataclass(frozen=True)
class Finished:
    status: int  # minus the signal's number if one killed it
    stdout: str
    stderr: str

    @property
    def json(self):
        """The result of --json, which `stat` prints last on standard error and other commands on output."""
        if self.stdout.startswith(("{", "[")):
            return json.loads(self.stdout)
        return json.loads(self.stderr[("\n" + self.stderr).index("\n{") :])


class Process:
    """A function running in a forked child, with its output captured. It returns the exit status, or None."""

    def __init__(self, function, *, user=None, merge_output=False):
        self._files = [tempfile.TemporaryFile("w+", errors="replace") for _ in range(2)]  # noqa: SIM115
        sys.stdout.flush()
        self.pid = os.fork()
        if self.pid == 0:
            os.dup2(self._files[0].fileno(), 1)
            os.dup2(self._files[0 if merge_output else 1].fileno(), 2)
            _exit_with(function, user)

    def signal(self, number):
        os.kill(self.pid, number)

    def wait(self):
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return Finished(status, *map(_read_and_close, self._files))

    def finish(self, status=0):
        """Wait, and check the exit status and that there was no traceback."""
        finished = self.wait()
        assert finished.status == status and "Traceback" not in finished.stderr, finished.stderr
        return finished


def _read_and_close(file):
    with file:
        file.seek(0)
        return file.read()


def _exit_with(function, user):
    status = 1
    try:
        if user is not None:
            os.setgid(user)
            os.setuid(user)
            ctypes.CDLL(None).prctl(
                _PR_SET_DUMPABLE, 1
            )  # as exec would, or it could not watch its own children
        status = function() or 0
    except SystemExit as request:
        status = request.code
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def start(*arguments, user=None):
    """Start the pmuscope command in the background. It is forked, which saves seconds of imports."""
    from pmuscope.cli.main import main

    return Process(lambda: main(list(map(str, arguments))), user=user)


def pmuscope(*arguments, status=0, user=None):
    """Run the pmuscope command, and check its exit status and that it printed no traceback."""
    return start(*arguments, user=user).finish(status)


def record(*arguments, output="run.pmu", user=None):
    """Start `pmuscope record` in the background, and return once it is counting."""
    recorder = start("record", "-o", output, *arguments, user=user)
    while not os.path.exists(output):
        assert not os.waitid(os.P_PID, recorder.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT), (
            recorder.wait().stderr
        )
        time.sleep(0.01)
    time.sleep(0.1)
    return recorder


def stay_on(cpu):
    """QEMU runs one CPU at a time, so a recorder on another CPU stalls the monitored one, even mid-switch."""
    os.sched_setaffinity(0, {cpu})


def set_online(cpu, online):
    Path(f"/sys/devices/system/cpu/cpu{cpu}/online").write_text(str(int(online)))


def mux_interval_file(pmu):
    return Path("/sys/bus/event_source/devices", pmu, "perf_event_mux_interval_ms")
