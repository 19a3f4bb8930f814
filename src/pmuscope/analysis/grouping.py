"""Which channels add up to which row of the results."""

from collections.abc import Sequence

import numpy as np

from pmuscope.errors import PmuscopeError, suggestion
from pmuscope.linux.sysfs import natural_order
from pmuscope.recording.layout import NO_THREAD, Key, Layout
from pmuscope.recording.slices import Ints

CPU_KEYS = ("cpu", "core", "cluster", "die", "socket", "node")
THREAD_KEYS = frozenset({"thread", "pid", "comm"})
KEYS = (
    *CPU_KEYS,
    "pmu",
    "device",
    *sorted(THREAD_KEYS),
    "cgroup",
    "region",
    "within",
    "context",
    "host",
    "run",
)
type By = str | Sequence[str] | None
IGNORED = -1


def parse_by(by: By, layout: Layout | None = None) -> tuple[str, ...]:
    """Accepts None, "cpu", "host,socket" or a sequence of keys. A layout may have keys of its own."""
    names = [name.strip().lower() for name in (by.split(",") if isinstance(by, str) else by or ())]
    for name in names:
        if name not in KEYS and not (layout and any(name in channel for channel in layout.channels)):
            raise PmuscopeError(
                f"Cannot group by {name!r}.{suggestion(name, KEYS)} The keys are {', '.join(KEYS)}."
            )
    return tuple(dict.fromkeys(names))


def merges_threads(layout: Layout, names: Sequence[str]) -> bool:
    """Whether rows by these keys are threads or processes that include the ones they started."""
    return bool(layout.about.get("threads_merged")) and not THREAD_KEYS.isdisjoint(names)


def key_order(key: Sequence[Key | None]) -> list[tuple[bool, list[str | int]]]:
    return [(part is None, natural_order(str(part))) for part in key]


class Grouping:
    """Numbers the groups as their channels appear. Pass `final` once the layout has all its channels."""

    def __init__(self, layout: Layout, by: By, *, final: bool) -> None:
        self.names = parse_by(by, layout)
        self.keys: list[tuple[Key | None, ...]] = []
        self._layout = layout
        self._numbers: dict[tuple[Key | None, ...], int] = {}
        self._groups = np.zeros(0, np.int64)
        self.uses_restated = final and not THREAD_KEYS.isdisjoint(self.names)
        self._replaced = {keys.get("restates") for keys in layout.channels} if self.uses_restated else set()

    def of_channels(self) -> Ints:
        """Each channel's group, or IGNORED."""
        if len(self._groups) < len(self._layout.channels):
            new = [self._group(channel) for channel in range(len(self._groups), len(self._layout.channels))]
            self._groups = np.append(self._groups, new)
        return self._groups

    def _group(self, channel: int) -> int:
        keys = self._layout.channels[channel]
        if channel in self._replaced or ("restates" in keys and not self.uses_restated):
            return IGNORED
        if "within" in keys and ("region" if "region" in keys else "cgroup") not in self.names:
            return IGNORED  # the one around it has these counts too
        if keys.get("thread") == NO_THREAD and THREAD_KEYS.intersection(self.names):
            return IGNORED
        key = tuple(self._layout.key_of(channel, name) for name in self.names)
        if key not in self._numbers:
            self._numbers[key] = len(self.keys)
            self.keys.append(key)
        return self._numbers[key]

    def in_order(self) -> list[int]:
        """The groups, sorted by their keys as a person would."""
        return sorted(range(len(self.keys)), key=lambda group: key_order(self.keys[group]))
