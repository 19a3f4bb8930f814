"""Why the kernel refused an event, from the facts, and the smallest fix."""

import errno
import os
import re
import resource
from dataclasses import dataclass

from pmuscope.errors import AccessError
from pmuscope.linux import abi, syscalls
from pmuscope.linux.sysfs import read_setting

DENIALS = (errno.EACCES, errno.EPERM, errno.ENOSYS)
_CAP_SYS_ADMIN = 21
_CAP_PERFMON = 38
_SPARE_DESCRIPTORS = 64
_INHERITED_DESCRIPTOR_LIMIT = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
_INITIAL_UID_MAP = ["0", "0", "4294967295"]


def kernel_setting(name: str) -> int | None:
    text = read_setting(f"/proc/sys/kernel/{name}")
    return int(text) if text else None


def _perfmon_suffices(paranoid: int | None) -> bool:
    """Debian's level 3 and Ubuntu's level 4 ask for CAP_SYS_ADMIN."""
    return (paranoid or 0) <= 2


@dataclass(frozen=True)
class Permissions:
    paranoid: int | None  # None if the kernel has no perf events
    capable: bool  # CAP_PERFMON or CAP_SYS_ADMIN where it counts: outside any user namespace
    seccomp: bool

    @classmethod
    def read(cls) -> Permissions:
        status = dict(re.findall(r"(\w+):\s*(.*)", read_setting("/proc/self/status") or ""))
        paranoid = kernel_setting("perf_event_paranoid")
        enough = 1 << _CAP_SYS_ADMIN | _perfmon_suffices(paranoid) << _CAP_PERFMON
        held = int(status.get("CapEff", "0"), 16) & enough
        uid_map = read_setting("/proc/self/uid_map")
        capable = bool(held) and (uid_map is None or uid_map.split() == _INITIAL_UID_MAP)
        return cls(paranoid, capable, status.get("Seccomp", "0") != "0")

    def fix_for_level(self, level: int) -> str:
        where = " on the host" if os.geteuid() == 0 else ""
        capability = "CAP_PERFMON" if _perfmon_suffices(self.paranoid) else "CAP_SYS_ADMIN"
        return (
            f"kernel.perf_event_paranoid is {self.paranoid}. Run `sudo sysctl kernel.perf_event_paranoid={level}`"
            f"{where}, or run pmuscope with {capability} or as root."
        )


def try_open(pid: int, cpu: int, **fields: int) -> int:
    """The errno from opening an event that counts nothing, or 0."""
    attr = abi.make_attr(type=abi.TYPE_SOFTWARE, config=abi.COUNT_SW_DUMMY, disabled=1, **fields)
    try:
        syscalls.close(syscalls.perf_event_open(attr, pid, cpu))
    except OSError as error:
        return error.errno or errno.EINVAL
    return 0


def may_count_kernel() -> bool:
    """Whether this user's own tasks may be counted in the kernel too. Raises if they cannot be counted at all."""
    if not try_open(0, -1):
        return True
    if code := try_open(0, -1, exclude_kernel=1, exclude_hv=1):
        raise refusal(code, "anything", pid=0)
    return False


def refusal(code: int, subject: str, *, pid: int, in_kernel: bool = False) -> AccessError:
    """The error for failing to open `subject` on task `pid`, or on a CPU if `pid` is -1."""
    return AccessError(f"Cannot count {subject} ({error_name(code)}): {cause(code, pid, in_kernel)}")


def error_name(code: int) -> str:
    return errno.errorcode.get(code, f"error {code}")  # drivers leak the kernel's own codes, such as 524


def cause(code: int, pid: int, in_kernel: bool) -> str:
    if code in DENIALS:
        return _denial(code, pid, in_kernel)
    if code == errno.EMFILE:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        return f"the limit of {limit} open descriptors is used up. Raise it with `ulimit -Hn`, or count less."
    return {
        errno.ENOENT: "this machine's PMU does not have the event.",
        errno.EOPNOTSUPP: "its PMU does not support that.",
        errno.EINVAL: "the kernel rejects its encoding or its modifiers.",
        errno.ENOSPC: "the debug registers are all taken. Stop the debugger or profiler that holds them.",
        errno.EBUSY: "another program has the PMU to itself. Stop that program.",
        errno.E2BIG: "this kernel is too old for one of its terms, or its group is too large.",
        errno.ESRCH: f"there is no task {pid}.",
        errno.ENODEV: "the CPU is offline, or lacks the feature.",
    }.get(code, f"{os.strerror(code)}.")


def _denial(code: int, pid: int, in_kernel: bool) -> str:
    rights = Permissions.read()
    if rights.paranoid is None and not rights.seccomp:
        return "this kernel was built without CONFIG_PERF_EVENTS."
    # The kernel's own checks give EACCES. A filter gives EPERM or ENOSYS, whatever the event.
    if rights.seccomp and try_open(0, -1, exclude_kernel=1) in (errno.EPERM, errno.ENOSYS):
        return (
            "a seccomp filter blocks perf_event_open. Allow that call in the container's or service's profile; "
            "Docker's default profile does with --cap-add PERFMON, or in older versions SYS_ADMIN."
        )
    level, needs = (0, "whole CPUs") if pid == -1 else (1, "in the kernel") if in_kernel else (2, "at all")
    if not rights.capable and (rights.paranoid or 0) > level:
        return f"this user may not count {needs}, because {rights.fix_for_level(level)}"
    if pid > 0 and not rights.capable:
        return f"task {pid} is not this user's to trace. Run as its owner, with CAP_PERFMON or as root."
    return "the event needs more privilege, or a security module or kernel lockdown forbids it."


def reserve_descriptors(count: int) -> None:
    """Raise the soft limit so that `count` more descriptors fit, with the host program's headroom intact."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = len(os.listdir("/proc/self/fd")) + count
    if needed + _SPARE_DESCRIPTORS <= soft:
        return
    if needed + 8 > hard:
        raise AccessError(
            f"This needs {needed + 8:,} open descriptors and the limit is {hard:,}. Raise it with "
            f"`ulimit -n {needed + _SPARE_DESCRIPTORS}` as root, or count fewer events, CPUs or threads."
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, soft + count + _SPARE_DESCRIPTORS), hard))


def restore_descriptor_limit() -> None:
    """For a child: some programs misbehave above the usual limit."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(_INHERITED_DESCRIPTOR_LIMIT, hard), hard))
