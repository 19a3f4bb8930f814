"""Changing kernel settings for the length of a run, and restoring them on every way out.

The original value is kept in a state file, on which everyone who holds the setting has a shared lock. Whoever
lets go last restores it. A guardian process lets go for a recorder that is killed. If both are killed, the
state file stays, and the next run that holds the setting restores the true original.
"""

import contextlib
import errno
import fcntl
import os
import signal
from collections.abc import Iterator, Mapping

from pmuscope.errors import AccessError
from pmuscope.linux import syscalls
from pmuscope.linux.sysfs import read_setting

STATE_DIRECTORY = "/run/pmuscope"


@contextlib.contextmanager
def held_settings(values: Mapping[str, str], *, shared: bool = False) -> Iterator[None]:
    """Give each file its value until the block ends. Unless `shared`, refuse one that another run holds."""
    held: dict[str, int] = {}
    guardian = None
    try:
        try:
            with _state_lock():
                for path in values:
                    held[path] = _join(path, shared)
            guardian = _start_guardian(held)
            for path, value in values.items():
                _write(path, value)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
            needs = "a writable /sys and /run" if error.errno == errno.EROFS else "root"
            raise AccessError(f"Changing {next(iter(values))} needs {needs} ({error.strerror}).") from None
        yield
    finally:
        _let_go(held)
        if guardian:
            os.kill(guardian[0], signal.SIGKILL)
            os.waitpid(guardian[0], 0)
            os.close(guardian[1])
        for fd in held.values():
            os.close(fd)


@contextlib.contextmanager
def _state_lock() -> Iterator[None]:
    os.makedirs(STATE_DIRECTORY, 0o700, exist_ok=True)
    fd = os.open(f"{STATE_DIRECTORY}/lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


def _state_path(path: str) -> str:
    return f"{STATE_DIRECTORY}/{path.replace('/', '!')[-250:]}"


def _is_sole_holder(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _join(path: str, shared: bool) -> int:
    original = read_setting(path)
    if original is None:
        raise AccessError(f"Cannot read {path}. Run as root, and check that its driver is loaded.")
    fd = os.open(_state_path(path), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    if not _is_sole_holder(fd) and not shared:
        os.close(fd)
        raise AccessError(f"Another pmuscope is using {path}. Wait for it to finish.")
    if not os.fstat(fd).st_size:
        os.write(fd, f"{original}\n".encode())
    fcntl.flock(fd, fcntl.LOCK_SH)
    return fd


def _let_go(held: Mapping[str, int]) -> None:
    for path, fd in held.items():
        with _state_lock():
            if _is_sole_holder(fd) and os.fstat(fd).st_nlink:
                original = os.pread(fd, 1 << 16, 0).decode()
                # It is as it was if the change was refused, and gone if its driver was unloaded.
                if read_setting(path) not in (original.removesuffix("\n"), None):
                    _write(path, original)
                os.unlink(_state_path(path))
            fcntl.flock(fd, fcntl.LOCK_UN)


def _write(path: str, value: str) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_TRUNC)
    try:
        os.write(fd, value.encode())
    finally:
        os.close(fd)


def _start_guardian(held: Mapping[str, int]) -> tuple[int, int]:
    """Fork a process that lets go when this one dies. Returns its pid and the pipe end that it watches."""
    watched, lifeline = os.pipe()
    pid = syscalls.fork()
    if pid:
        os.close(watched)
        return pid, lifeline
    try:
        os.setsid()
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        for fd in set(map(int, os.listdir("/proc/self/fd"))) - {watched, *held.values()}:
            with contextlib.suppress(OSError):
                os.close(fd)
        os.read(watched, 1)
        _let_go(held)
    finally:
        os._exit(0)
