"""The measured command: forked first, so that events can be attached before it executes."""

import errno
import os
import shutil
import signal
import threading
import time
from collections.abc import Sequence

from pmuscope.errors import PmuscopeError
from pmuscope.linux import access, syscalls, tasks

_GRACE_SECONDS = 3.0


def _own_environment() -> dict[bytes, bytes]:
    """In the C locale Python sets LC_CTYPE for itself. That would change what grep or sort does, and how fast."""
    environment = dict(os.environb)
    if environment.get(b"LC_CTYPE") in (b"C.UTF-8", b"C.utf8", b"UTF-8"):
        del environment[b"LC_CTYPE"]
        with open("/proc/self/environ", "rb") as file:
            for name, _, value in (entry.partition(b"=") for entry in file.read().split(b"\0")):
                if name == b"LC_CTYPE":
                    environment[name] = value
    return environment


class Command:
    def __init__(self, argv: Sequence[str]) -> None:
        self._name = argv[0]
        if not shutil.which(argv[0]):  # found out now, before an output file is made
            raise self._cannot_run(
                errno.EACCES if "/" in argv[0] and os.path.exists(argv[0]) else errno.ENOENT
            )
        self.status: int | None = None  # as a shell gives it
        environment = _own_environment()
        is_main = threading.current_thread() is threading.main_thread()
        # With SIGCHLD ignored, the exit status would be thrown away.
        if is_main and signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        gate, self._go = os.pipe()
        self._failure, report = os.pipe()
        self.pid = syscalls.fork()
        if self.pid == 0:
            try:
                os.close(self._go)
                access.restore_descriptor_limit()
                syscalls.signal_on_parent_death(signal.SIGTERM)
                for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec keeps that
                    signal.signal(number, signal.SIG_DFL)
                if os.read(gate, 1):
                    os.execvpe(argv[0], list(argv), environment)
            except OSError as error:
                os.write(report, bytes([error.errno or errno.EINVAL]))
            finally:
                os._exit(127)
        os.close(gate)
        os.close(report)

    def release(self) -> None:
        """Let the command execute, and return once it has."""
        os.write(self._go, b"x")
        if failure := os.read(self._failure, 1):
            raise self._cannot_run(failure[0])

    def _cannot_run(self, code: int) -> PmuscopeError:
        missing = code == errno.ENOENT
        error = PmuscopeError(
            f"Cannot run {self._name!r}: {'command not found' if missing else os.strerror(code)}."
        )
        error.exit_status = 127 if missing else 126
        return error

    def has_ended(self) -> bool:
        if self.status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                code = os.waitstatus_to_exitcode(status)
                self.status = code if code >= 0 else 128 - code
        return self.status is not None

    def wait(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self.has_ended() and time.monotonic() < deadline:
            time.sleep(0.002)
        return self.has_ended()

    def close(self) -> None:
        """End the command and its descendants if it is still running."""
        os.close(self._go)
        os.close(self._failure)
        living = [] if self.has_ended() else [self.pid]
        for number in (signal.SIGTERM, signal.SIGKILL):
            # A child that outlives its parent can no longer be found from it, so each is followed by itself.
            living = [pid for pid in tasks.family_of(*living) if _signalled(pid, number)] if living else []
            deadline = time.monotonic() + _GRACE_SECONDS
            while living and time.monotonic() < deadline:
                time.sleep(0.002)
                living = [pid for pid in living if self._lives(pid)]

    def _lives(self, pid: int) -> bool:
        return not self.has_ended() if pid == self.pid else tasks.has_running_threads(pid)


def _signalled(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except OSError:
        return False
    return True
