"""The records that tell perf how to decode each kind of trace."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass

from pmuscope.formats.perfdata.constants import AuxtraceType
from pmuscope.linux import abi
from pmuscope.trace.setup import ARM_SPE, INTEL_PT, Setup
from pmuscope.trace.units import info_from_units, with_hw_ids

RECORD_TIME_CONV = 79
_PAGE_CLOCK = struct.Struct("=40xQ2xHI8xQ8xQQ")  # in struct perf_event_mmap_page
_CAP_TIME_ZERO, _CAP_TIME_SHORT = 1 << 4, 1 << 5
_PER_CPU_RINGS = 1
_SWITCHES_OF_TASKS, _SWITCHES_OF_CPUS = 2, 3


@dataclass(frozen=True)
class Clock:
    """How the counter that stamps the trace relates to the time in records."""

    capabilities: int
    shift: int
    multiplier: int
    zero: int
    cycles: int
    mask: int

    @classmethod
    def read(cls, page: abi.PerfEventMmapPage) -> Clock:
        return cls(*_PAGE_CLOCK.unpack_from(bytes(page)))

    @property
    def is_known(self) -> bool:
        return bool(self.capabilities & _CAP_TIME_ZERO)

    def time_conv_body(self) -> bytes:
        numbers = self.shift, self.multiplier, self.zero, self.cycles, self.mask
        return struct.pack("<5Q??6x", *numbers, True, self.capabilities & _CAP_TIME_SHORT)


def auxtrace_info(setup: Setup, clock: Clock, hw_ids: Mapping[int, int]) -> tuple[int, list[int]] | None:
    """The type and the words of AUXTRACE_INFO, or None for a PMU that perf cannot decode."""
    pmu = setup.pmu
    if setup.is_coresight:
        return AuxtraceType.CS_ETM, info_from_units(with_hw_ids(setup.units, hw_ids), pmu.type)
    if pmu.family == ARM_SPE:
        return AuxtraceType.ARM_SPE, [pmu.type, _PER_CPU_RINGS]
    if pmu.family == INTEL_PT:
        return AuxtraceType.INTEL_PT, _intel_pt_words(setup, clock)
    if pmu.family == "hisi_ptt":
        return AuxtraceType.HISI_PTT, [pmu.type]
    return None


def _intel_pt_words(setup: Setup, clock: Clock) -> list[int]:
    pmu = setup.pmu
    terms = ("tsc", "noretcomp", "mtc", "mtc_period", "cyc")
    tsc, noretcomp, mtc, mtc_period, cyc = (
        pmu.fields[term].place(-1) if term in pmu.fields else 0 for term in terms
    )
    crystal_ratio = map(int, (pmu.read("tsc_art_ratio") or "0:0").split(":"))
    switches = _SWITCHES_OF_TASKS if setup.request.target.watches_tasks else _SWITCHES_OF_CPUS
    is_snapshot = filter_length = 0
    return [
        *(pmu.type, clock.shift, clock.multiplier, clock.zero, clock.is_known),
        *(tsc, noretcomp, switches, is_snapshot, _PER_CPU_RINGS, mtc, mtc_period, *crystal_ratio, cyc),
        *(int(pmu.read("max_nonturbo_ratio") or 0), filter_length),
    ]
