"""Counter budgets on paper, for planning a machine that cannot be tried."""

import re
from collections.abc import Callable

from pmuscope.events.pmus import Pmu
from pmuscope.plan.model import CounterSet
from pmuscope.plan.packing import constraints_allow

# General counters by PMU family, from the kernel's drivers. The first match wins.
_GENERAL_COUNTERS = {
    r"cpu_core|hisi_.*|arm_cmn|l2cache|l3cache": 8,
    r"cpu_atom|armv\d.*|amd_l3|arm_dsu": 6,
    r"uncore_(irp|ubox)": 2,
    r"power.*|cstate_.*|.*_free_running|i915|xe": 1000,  # free-running: nothing to allocate
}
_OTHERWISE = 4


class PaperBudget:
    """Answers the planner from tables. `from_catalog` gives a PMU's general counters, or None."""

    def __init__(self, from_catalog: Callable[[Pmu], int | None]) -> None:
        self._from_catalog = from_catalog
        self._general: dict[str, int] = {}

    def why_unfit(self, pmu: Pmu, members: CounterSet) -> str:
        return "it has no counter"

    def fits(self, pmu: Pmu, members: CounterSet) -> bool:
        if pmu.name not in self._general:
            self._general[pmu.name] = self._from_catalog(pmu) or _general_counters(pmu)
        fixed = {member.encoding.config for member in members if member.encoding.fixed}
        if pmu.family.startswith("armv"):  # only cycles have a counter of their own
            fixed = {config for config in fixed if config & 0xFFFF in (0, 0x11)}
        dedicated = 0 if _is_amd_core(pmu) else len(fixed)
        has_room = len(members) - dedicated <= self._general[pmu.name]
        return has_room and constraints_allow(members) and _extra_registers_suffice(pmu, members)


def _extra_registers_suffice(pmu: Pmu, members: CounterSet) -> bool:
    """On Intel cores, config1 goes into registers that are fewer than the counters."""
    if "offcore_rsp" not in pmu.fields:
        return True
    wanted = {(one.config & 0xFF, one.config1) for _, one in members if one.config1 and one.pmu is pmu}
    offcore = {value for event, value in wanted if event in (0xB7, 0xBB, 0x2A, 0x2B)}
    latency = {value for event, value in wanted if event in (0xCD, 0xD0)}
    frontend = {value for event, value in wanted if event in (0xC6, 0xC2, 0xAD)}
    return len(offcore) <= 2 and len(latency) <= 1 and len(frontend) <= 1


def _is_amd_core(pmu: Pmu) -> bool:
    return pmu.name == "cpu" and "event" in pmu.fields and len(pmu.fields["event"].bits) > 8


def _general_counters(pmu: Pmu) -> int:
    if _is_amd_core(pmu):
        return 6
    if pmu.name == "cpu" and "slots" in pmu.alias_names:  # Ice Lake and later
        return 8
    return next(
        (n for family, n in _GENERAL_COUNTERS.items() if re.fullmatch(family, pmu.family)), _OTHERWISE
    )
