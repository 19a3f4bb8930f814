"""The timer that makes the kernel write a group into a ring, and how it is kept from being throttled.

The kernel throttles an event that samples `perf_event_max_sample_rate / HZ` times between two scheduler ticks.
An idle CPU has no ticks, so any timer on it gets there, and from Linux 6.16 that silently stops the timer's
whole group. So a timer is given an allowance just below the limit, at which it stops by itself and leaves
the group counting. Long before that it is renewed: topped up if its CPU was busy and so had ticks, and
otherwise replaced by a fresh one.
"""

import os
import time
from typing import NamedTuple

from pmuscope.capture.groups import READ_TIMES, Group, times_of
from pmuscope.durations import SECOND
from pmuscope.linux import abi, access, syscalls

CPU_CLOCK = {"type": abi.TYPE_SOFTWARE, "config": abi.COUNT_SW_CPU_CLOCK}
_CLOCK_MONOTONIC_COARSE = 6  # its resolution is one tick
_LEAST_ALLOWANCE = 32
_RESERVE = 0.3  # of the allowance; the engine looks in every fifth
# These kernels deadlock when a cpu-clock event uses up its allowance ("perf/core: Fix system hang caused by
# cpu-clock usage"). A hang cannot be probed for, so there the timers are only renewed.
_MAY_USE_ALLOWANCE = not os.uname().release.startswith(("6.16.", "6.17."))


class Limits(NamedTuple):
    tick_ns: int
    allowance: int  # samples that are safe with no tick

    @classmethod
    def read(cls) -> Limits:
        tick_ns = round(time.clock_getres(_CLOCK_MONOTONIC_COARSE) * SECOND)
        per_second = access.kernel_setting("perf_event_max_sample_rate") or 0
        return cls(tick_ns, per_second * tick_ns // SECOND - 2)

    @property
    def shortest_period_ns(self) -> int:
        """Below this, timers would need renewing more often than every 2 ms or so."""
        return SECOND if self.allowance < _LEAST_ALLOWANCE else SECOND // 120 // self.allowance


class Timer:
    """The last member of its group. Its samples carry its own times, which begin when it is opened."""

    def __init__(self, group: Group, ring_fd: int, period_ns: int, allowance: int | None) -> None:
        sample_type = abi.SAMPLE_TID | abi.SAMPLE_TIME | abi.SAMPLE_ID | abi.SAMPLE_READ
        sampling = {"sample_period": period_ns, "sample_type": sample_type}
        self._fd = group.add(CPU_CLOCK | sampling | {"read_format": READ_TIMES | abi.FORMAT_GROUP}, "a timer")
        self.base_times = times_of(group.read())
        self.id = syscalls.event_id(self._fd)
        self.samples = self.idle_samples = 0  # since it was last renewed
        self._left = allowance or 0
        if allowance:
            self._add_allowance(allowance)
        syscalls.ioctl(self._fd, abi.EVENT_IOC_SET_OUTPUT, ring_fd)

    def renew(self, limits: Limits, period_ns: int) -> bool:
        """Extend the allowance if the CPU must have had a tick. Returns False when it is time for a fresh timer."""
        left = self._left - self.samples
        wanted = limits.allowance - self.samples  # that tick may have come at the very beginning
        had_tick = self.idle_samples * 10 <= self.samples and self.samples * period_ns >= 2 * limits.tick_ns
        if had_tick and left > 0 and limits.allowance // 4 <= self.samples <= limits.allowance // 2:
            if wanted > left:
                self._add_allowance(wanted - left)
            left = self._left = max(wanted, left)
            self.samples = self.idle_samples = 0
        return left > limits.allowance * _RESERVE

    def stop(self) -> None:
        syscalls.ioctl(self._fd, abi.EVENT_IOC_DISABLE, 0)

    def _add_allowance(self, samples: int) -> None:
        if _MAY_USE_ALLOWANCE:
            syscalls.ioctl(self._fd, abi.EVENT_IOC_REFRESH, samples)
