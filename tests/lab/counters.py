"""Plain perf events in the guest: the truth to compare with, and competitors for counters."""

import os
import struct
from pathlib import Path

from pmuscope.linux import abi, syscalls


class RawCounter:
    """One event that counts on a CPU from now on. `fields` are those of perf_event_attr."""

    def __init__(self, pmu, config, cpu, **fields):
        pmu_type = int(Path("/sys/bus/event_source/devices", pmu, "type").read_text())
        self._fd = syscalls.perf_event_open(abi.make_attr(type=pmu_type, config=config, **fields), -1, cpu)

    def read(self):
        return struct.unpack("Q", os.read(self._fd, 8))[0]

    def close(self):
        os.close(self._fd)
