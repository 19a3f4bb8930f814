"""System calls that Python lacks. Tests that fake hardware replace these, so call them as `syscalls.name`."""

import ctypes
import fcntl
import os
import struct
import warnings
from collections.abc import Sequence

from pmuscope.durations import SECOND, US
from pmuscope.errors import AccessError
from pmuscope.linux import abi

_EVERYWHERE = {"fsopen": 430, "fsconfig": 431, "fsmount": 432, "pidfd_open": 434}
_NUMBERS = {
    "x86_64": {"perf_event_open": 298, "sched_setattr": 314, **_EVERYWHERE},
    "aarch64": {"perf_event_open": 241, "sched_setattr": 274, **_EVERYWHERE},
}
_PR_SET_PDEATHSIG = 1
_PR_SET_TIMERSLACK = 29
_FSCONFIG_CMD_CREATE = 6
_POLLIN = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_MACHINE = os.uname().machine
_libc = ctypes.CDLL(None, use_errno=True)

ioctl = fcntl.ioctl
read = os.read
close = os.close


def _checked(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def _syscall(name: str, *arguments: object) -> int:
    if _MACHINE not in _NUMBERS:
        raise AccessError(f"pmuscope counts on x86-64 and arm64 only, and this machine is {_MACHINE}.")
    words = (ctypes.c_long(value) if isinstance(value, int) else value for value in arguments)
    return _checked(_libc.syscall(ctypes.c_long(_NUMBERS[_MACHINE][name]), *words))


def perf_event_open(attr: abi.PerfEventAttr, pid: int, cpu: int, group_fd: int = -1, flags: int = 0) -> int:
    return _syscall("perf_event_open", ctypes.byref(attr), pid, cpu, group_fd, flags | abi.FLAG_FD_CLOEXEC)


def event_id(fd: int) -> int:
    """The number by which ring records refer to an event."""
    return int(struct.unpack("Q", ioctl(fd, abi.EVENT_IOC_ID, bytes(8)))[0])


def mount_detached(filesystem: str) -> int:
    """Mount a file system nowhere. Only the returned directory descriptor reaches it, and it goes with it."""
    context = _syscall("fsopen", filesystem.encode(), 1)
    try:
        _syscall("fsconfig", context, _FSCONFIG_CMD_CREATE, None, None, 0)
        return _syscall("fsmount", context, 1, 0)
    finally:
        os.close(context)


def fork() -> int:
    """Fork a child that uses nothing which another thread may have locked, such as Arrow, logging or stdout."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about those threads
        return os.fork()


def pidfd_open(pid: int) -> int:
    """A Python that was built against old kernel headers, as conda's is, has no `os.pidfd_open`."""
    return _syscall("pidfd_open", pid, 0)


def signal_on_parent_death(signal_number: int) -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal_number), 0, 0, 0)


def keep_freed_memory() -> None:
    """Stop glibc from returning each batch's arrays to the kernel, only to fault them in again for the next."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_MMAP_THRESHOLD, 16 << 20)
        _libc.mallopt(_M_TRIM_THRESHOLD, 32 << 20)


def wake_promptly(prompt: bool) -> None:
    """Ask that this thread's timers fire on time and that it may then preempt, or undo that.

    Neither needs a privilege or raises the thread's share of the CPU. Kernels before 6.12 ignore the second.
    """
    _libc.prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(int(prompt)), 0, 0, 0)
    if os.sched_getscheduler(0) == os.SCHED_OTHER:
        nice = os.getpriority(os.PRIO_PROCESS, 0)
        sched_attr = struct.pack("IIQiIQQQ", 48, os.SCHED_OTHER, 0, nice, 0, 100 * US * prompt, 0, 0)
        _libc.syscall(ctypes.c_long(_NUMBERS[_MACHINE]["sched_setattr"]), 0, sched_attr, 0)


class Waiter:
    """Sleeps until a descriptor is readable. Unlike `select.poll`, it takes timeouts under a millisecond."""

    def __init__(self, fds: Sequence[int]) -> None:
        self._pollfds = ctypes.create_string_buffer(
            b"".join(struct.pack("ihh", fd, _POLLIN, 0) for fd in fds)
        )
        self._count = ctypes.c_ulong(len(fds))
        self._timeout = (ctypes.c_long * 2)()

    def wait(self, timeout_ns: int) -> bool:
        """Whether the wait was cut short, by a descriptor or a signal."""
        self._timeout[0], self._timeout[1] = divmod(max(timeout_ns, 0), SECOND)
        return bool(_libc.ppoll(self._pollfds, self._count, self._timeout, None))
