"""Sleeping until the next deadline, and knowing when the run is over."""

import contextlib
import os
import signal
import threading
import time

from pmuscope.capture.command import Command
from pmuscope.capture.target import Target
from pmuscope.linux import syscalls, tasks

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Stopper(contextlib.ExitStack):
    """While it is open, Ctrl-C, SIGTERM and SIGHUP end the run in good order, as does the target's exit."""

    def __init__(self, target: Target, command: Command | None) -> None:
        super().__init__()
        self.signalled: int | None = None
        self._requested = False
        self._command = command
        self._pids, self._tids = list(target.pids), list(target.tids)
        self._watches_tasks = bool(self._pids or self._tids)
        self._wake_fd = os.eventfd(0, os.EFD_CLOEXEC)
        self.callback(os.close, self._wake_fd)
        watched = [self._wake_fd]
        # Other tasks are polled: a pidfd stays readable, so it can only stand for the last one to go.
        sole_pid = self._pids if len(self._pids) == 1 and not self._tids else []
        for pid in [command.pid, *sole_pid] if command else sole_pid:
            with contextlib.suppress(OSError):
                watched.append(syscalls.pidfd_open(pid))
                self.callback(os.close, watched[-1])
        self._waiter = syscalls.Waiter(watched)
        if threading.current_thread() is threading.main_thread():
            for number in _STOP_SIGNALS:
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
                    self.callback(signal.signal, number, signal.signal(number, self._on_signal))

    def _on_signal(self, number: int, frame: object) -> None:
        self.signalled = number
        self.request()

    def request(self) -> None:
        """End the run. Any thread may call this."""
        self._requested = True
        os.eventfd_write(self._wake_fd, 1)

    def is_over(self) -> bool:
        if self._requested or (self._command and self._command.has_ended()):
            return True
        while self._pids and not tasks.has_running_threads(self._pids[-1]):
            self._pids.pop()
        while self._tids and not tasks.is_running(self._tids[-1]):
            self._tids.pop()
        return self._watches_tasks and not (self._pids or self._tids)

    def sleep_until(self, deadline_ns: int) -> bool:
        """Sleep until a time on the monotonic clock. Returns False if the run ended first."""
        while self._waiter.wait(deadline_ns - time.monotonic_ns()):
            if self.is_over():
                return False
        return True
