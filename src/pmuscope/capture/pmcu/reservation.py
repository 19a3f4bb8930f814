"""Keeping perf events off the core counters while a PMCU uses them.

The unit and the core PMU's driver know nothing of each other, and both read garbage when they overlap. A pinned,
exclusive event makes the kernel schedule nothing else on its CPU's counters.
"""

import contextlib
import struct
from collections.abc import Mapping
from time import monotonic_ns

import numpy as np
from numpy.typing import NDArray

from pmuscope.capture.groups import READ_TIMES, open_event
from pmuscope.errors import AccessError
from pmuscope.linux import abi, syscalls
from pmuscope.linux.sysfs import format_cpu_list
from pmuscope.plan.model import Place
from pmuscope.recording.slices import Ints

_SOFTWARE_INCREMENT = 0x00  # counts writes to a register that Linux never writes
_READING = struct.Struct("qqq")  # count, enabled, running


class Reservation(contextlib.ExitStack):
    """Holds the counters of some CPUs, each given with its core PMU's type, until it is closed."""

    def __init__(self, pmu_types: Mapping[int, int]) -> None:
        super().__init__()
        self.lost_cpus: set[int] = set()
        self._doubtful: list[list[int]] = []  # from and to, in time order
        self._fds: dict[int, int] = {}
        self._running_ns: dict[int, int] = {}
        try:
            self._acquire(pmu_types)
        except BaseException:
            self.close()
            raise
        self._checked_ns = monotonic_ns()

    def _acquire(self, pmu_types: Mapping[int, int]) -> None:
        taken = []
        for cpu, pmu_type in pmu_types.items():
            # A pinned event would push someone's flexible ones off unnoticed. A flexible one queues behind them.
            with contextlib.ExitStack() as trial:
                enabled_ns, running_ns = _times(_open(trial, cpu, pmu_type, pinned=0))
            self._fds[cpu] = _open(self, cpu, pmu_type, pinned=1)
            if not running_ns or running_ns < enabled_ns or not self._holds(cpu):
                taken.append(cpu)
        if taken:
            raise AccessError(
                f"Someone is using the core counters of CPU {format_cpu_list(taken)}, and beside the PMCU both would "
                "read garbage. Stop that profiler, or the NMI watchdog with `sysctl kernel.nmi_watchdog=0`."
            )

    def _holds(self, cpu: int) -> bool:
        """Whether the event has been on since the last look. One that was pushed off stays off."""
        before, self._running_ns[cpu] = self._running_ns.get(cpu, 0), _times(self._fds[cpu])[1]
        return self._running_ns[cpu] > before

    def check(self) -> None:
        """Notice a loss since the last check, and try to take the counters back."""
        began_ns = monotonic_ns()
        lost = [cpu for cpu in self._fds if not self._holds(cpu)]
        for cpu in lost:
            syscalls.ioctl(self._fds[cpu], abi.EVENT_IOC_ENABLE, 0)
        if lost:
            self.lost_cpus.update(lost)
            if not self._doubtful or self._doubtful[-1][1] < self._checked_ns:
                self._doubtful.append([self._checked_ns, 0])
            self._doubtful[-1][1] = monotonic_ns()
        self._checked_ns = began_ns

    def in_doubt(self, starts_ns: Ints, ends_ns: Ints) -> NDArray[np.bool_]:
        """Which of these spans overlap a time for which the counters may have been someone else's."""
        froms, tos = np.array(self._doubtful, np.int64).reshape(-1, 2).T
        doubted: NDArray[np.bool_] = froms.searchsorted(ends_ns) > tos.searchsorted(starts_ns)
        return doubted


def _open(owner: contextlib.ExitStack, cpu: int, pmu_type: int, *, pinned: int) -> int:
    fields = {"type": pmu_type, "config": _SOFTWARE_INCREMENT, "read_format": READ_TIMES}
    fd = open_event(fields | {"exclusive": 1, "pinned": pinned}, Place(cpu=cpu), f"on CPU {cpu}")
    owner.callback(syscalls.close, fd)
    return fd


def _times(fd: int) -> tuple[int, int]:
    """Enabled and running time. A pinned event that could not get on reads as empty, and gives 0 for both."""
    _, enabled_ns, running_ns = _READING.unpack(syscalls.read(fd, _READING.size).ljust(_READING.size, b"\0"))
    return enabled_ns, running_ns
