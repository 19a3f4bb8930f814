"""Tracepoint names and ids."""

import os
from functools import cached_property

from pmuscope.errors import AccessError
from pmuscope.linux import syscalls
from pmuscope.linux.sysfs import Sysfs, read_setting

_MOUNT_POINTS = ("kernel/tracing", "kernel/debug/tracing")


class Tracefs:
    def __init__(self, sysfs: Sysfs) -> None:
        self._sysfs = sysfs
        self._mount_fd: int | None = None

    def __del__(self) -> None:
        if self._mount_fd is not None:
            os.close(self._mount_fd)

    @cached_property
    def _events(self) -> str:
        for mount_point in _MOUNT_POINTS:
            path = self._sysfs.path(mount_point, "events")
            if os.access(path, os.R_OK | os.X_OK):
                return path
        if not self._sysfs.is_live:
            raise AccessError(f"{self._sysfs.root} has no copy of kernel/tracing/events, so no tracepoints.")
        try:
            self._mount_fd = syscalls.mount_detached("tracefs")
        except OSError:
            raise AccessError(
                "Tracepoints need tracefs, which this user can neither read nor mount. Run as root, "
                "or mount it with `mount -t tracefs -o gid=GROUP,mode=750 tracefs /sys/kernel/tracing`."
            ) from None
        return f"/proc/self/fd/{self._mount_fd}/events"

    @cached_property
    def systems(self) -> list[str]:
        # The ftrace system holds the tracer's own record types, which cannot be counted.
        entries = os.scandir(self._events)
        return sorted(entry.name for entry in entries if entry.is_dir() and entry.name != "ftrace")

    def names(self, system: str) -> list[str]:
        return sorted(entry.name for entry in os.scandir(f"{self._events}/{system}") if entry.is_dir())

    def all_names(self) -> list[str]:
        return [f"{system}:{name}" for system in self.systems for name in self.names(system)]

    def id_of(self, system: str, name: str) -> int | None:
        text = read_setting(f"{self._events}/{system}/{name}/id")
        return int(text) if text else None
