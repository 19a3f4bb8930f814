"""Threads, processes and cgroups, from /proc."""

import os
import re
import stat

from pmuscope.errors import PmuscopeError
from pmuscope.linux.sysfs import read_setting


def threads_of(pid: int) -> list[int]:
    try:
        return sorted(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return []


def _status(tid: int, field: str) -> str | None:
    match = re.search(rf"^{field}:\s*(\S+)", read_setting(f"/proc/{tid}/status") or "", re.MULTILINE)
    return match[1] if match else None


def process_of(tid: int) -> int | None:
    tgid = _status(tid, "Tgid")
    return int(tgid) if tgid else None


def is_running(tid: int) -> bool:
    return _status(tid, "State") not in (None, "Z", "X")


def has_running_threads(pid: int) -> bool:
    """A process lives on while any thread does, though its first may be a zombie."""
    return is_running(pid) or any(map(is_running, threads_of(pid)))


def name_of(tid: int) -> str | None:
    return read_setting(f"/proc/{tid}/comm")


def family_of(*pids: int) -> list[int]:
    """These processes and all their descendants."""
    children: dict[int, list[int]] = {}
    for name in filter(str.isdecimal, os.listdir("/proc")):
        fields = (read_setting(f"/proc/{name}/stat") or "").rpartition(")")[2].split()
        if fields:
            children.setdefault(int(fields[1]), []).append(int(name))
    family = list(pids)
    for member in family:
        family += children.pop(member, ())
    return list(dict.fromkeys(family))


def sheds_events(program: str) -> bool:
    """Whether executing this file makes the kernel detach a task's events, as it does when privileges change."""
    if read_setting("/proc/sys/fs/suid_dumpable") == "1":
        return False
    if not os.access(program, os.R_OK):
        return True
    if os.statvfs(program).f_flag & os.ST_NOSUID or _status(os.getpid(), "NoNewPrivs") == "1":
        return False
    file = os.stat(program)
    if file.st_mode & stat.S_ISUID and file.st_uid != os.geteuid():
        return True
    if file.st_mode & stat.S_ISGID and file.st_gid != os.getegid():
        return True
    try:
        return os.geteuid() != 0 and bool(os.getxattr(program, "security.capability"))
    except OSError:
        return False


def cgroup_directory(name: str) -> str:
    """Where a cgroup lies in the hierarchy that has the perf_event controller, which is implicit in v2."""
    with open("/proc/self/mounts") as file:
        mounts = [line.split() for line in file]
    roots = [mount[1] for mount in mounts if mount[2] == "cgroup" and "perf_event" in mount[3].split(",")]
    roots += [mount[1] for mount in mounts if mount[2] == "cgroup2"]
    if not roots:
        raise PmuscopeError("No cgroup file system is mounted. Run `mount -t cgroup2 none /sys/fs/cgroup`.")
    path = name if f"{name}/".startswith(f"{roots[0]}/") else os.path.join(roots[0], name.lstrip("/"))
    if not os.path.isdir(path):
        raise PmuscopeError(f"There is no cgroup {name!r}. Name a directory under {roots[0]}.")
    return path
