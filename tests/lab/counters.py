"""Plain perf events in the guest: the truth to compare with, competitors for counters, and known answers."""

import os
import struct
from pathlib import Path

from lab.guest import CORE_PMU
from pmuscope.linux import abi, syscalls

INSTRUCTIONS = 0x08


class RawCounter:
    """One event that counts on a CPU from now on. `fields` are those of perf_event_attr."""

    def __init__(self, pmu, config, cpu, **fields):
        pmu_type = int(Path("/sys/bus/event_source/devices", pmu, "type").read_text())
        self._fd = syscalls.perf_event_open(abi.make_attr(type=pmu_type, config=config, **fields), -1, cpu)

    def read(self):
        return struct.unpack("Q", os.read(self._fd, 8))[0]

    def close(self):
        os.close(self._fd)


def hold_core_counters(count, cpus):
    """Pinned events that take general counters, as another profiler would."""
    return [RawCounter(CORE_PMU, INSTRUCTIONS, cpu, pinned=1) for cpu in cpus for _ in range(count)]


def cycle_counters(count):
    """An argument for -e: events c0, c1... that each count one for every nanosecond."""
    return ",".join(f"r11/name=c{number}/" for number in range(count))
