"""Reading /sys, or a copy of another machine's."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

from pmuscope.errors import PmuscopeError

PMU_DIRECTORY = "bus/event_source/devices"
CPU_DIRECTORY = "devices/system/cpu"
_MOST_CPUS = 1 << 16


@dataclass(frozen=True)
class Sysfs:
    root: str = "/sys"

    @property
    def is_live(self) -> bool:
        return self.root == "/sys"

    def path(self, *parts: str) -> str:
        return os.path.join(self.root, *parts)

    def read(self, *parts: str) -> str | None:
        """A file's text without its line end, or None if it is absent or unreadable."""
        return read_setting(self.path(*parts))

    def names(self, *parts: str) -> list[str]:
        """A directory's entries, with numbers in numeric order. An absent directory has none."""
        try:
            return sorted(os.listdir(self.path(*parts)), key=natural_order)
        except OSError:
            return []

    def cpus(self, *parts: str) -> tuple[int, ...] | None:
        text = self.read(*parts)
        if text in ("(null)", "-1"):  # how some drivers write "none"
            return ()
        return None if text is None else parse_cpu_list(text)

    def online_cpus(self) -> tuple[int, ...]:
        if online := self.cpus(CPU_DIRECTORY, "online"):
            return online
        names = (re.fullmatch(r"cpu(\d+)", name) for name in self.names(CPU_DIRECTORY))
        return tuple(int(name[1]) for name in names if name)


def read_setting(path: str) -> str | None:
    """The text of a small kernel file, or None if it is absent or unreadable."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(1 << 16).decode(errors="replace").strip("\n\0 ")
    except OSError:
        return None


def natural_order(name: str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def parse_cpu_list(text: str) -> tuple[int, ...]:
    """The CPUs in a list such as "0,2-5"."""
    cpus: set[int] = set()
    for part in re.findall(r"[^,\s]+", text):
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < _MOST_CPUS:
            raise PmuscopeError(f"{text!r} is not a list of CPUs. Write numbers and rising ranges: 0,2-5.")
        cpus.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return tuple(sorted(cpus))


def format_cpu_list(cpus: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for cpu in sorted(cpus):
        if runs and runs[-1][1] == cpu - 1:
            runs[-1][1] = cpu
        else:
            runs.append([cpu, cpu])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
