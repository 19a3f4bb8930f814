"""What this machine lets this user count, found out by trying."""

import os
import resource
from collections.abc import Callable
from typing import NamedTuple

from pmuscope.capture.target import OWN_THREAD, Places, Target
from pmuscope.capture.timers import Limits
from pmuscope.capture.trial import PRETENDED_PMU, TrialBudget, only_pretends
from pmuscope.durations import MS, format_duration
from pmuscope.errors import AccessError, PmuscopeError
from pmuscope.events.model import Encoding
from pmuscope.events.pmus import by_family
from pmuscope.events.resolver import Resolver
from pmuscope.linux import access, tasks
from pmuscope.plan.model import Member
from pmuscope.plan.planner import SHORTEST_SLICE_NS

_MOST_COUNTERS = 40


class Check(NamedTuple):
    subject: str
    ok: bool
    detail: str


def run_checks() -> list[Check]:
    """The first check says whether anything can be counted at all."""
    checkup = _Checkup()
    probes: dict[str, Callable[[], str]] = {
        "own programs": checkup.own_programs,
        "kernel activity": checkup.kernel_activity,
        "whole CPUs": checkup.whole_cpus,
        "core PMU": checkup.core_pmu,
        "uncore PMUs": checkup.uncore_pmus,
        "tracepoints": checkup.tracepoints,
        "watchpoints": checkup.watchpoints,
        "cgroups": lambda: f"-G names directories under {tasks.cgroup_directory('/')}",
        "timers": checkup.timers,
        "descriptors": lambda: (
            f"up to {resource.getrlimit(resource.RLIMIT_NOFILE)[1]:,}; an event takes one per CPU or task"
        ),
    }
    checks = []
    for subject, probe in probes.items():
        try:
            checks.append(Check(subject, True, probe()))
        except PmuscopeError as error:
            checks.append(Check(subject, False, str(error)))
        if not checks[0].ok:
            break
    return checks


class _Checkup:
    def __init__(self) -> None:
        self._resolver = Resolver()
        self._places = Places(Target(command=("doctor",)), self._resolver.pmus)

    def _encodings(self, name: str) -> tuple[Encoding, ...]:
        return self._resolver.resolve_text(name)[0].encodings

    def _budget(self, encoding: Encoding) -> int:
        trial = TrialBudget(self._places)
        if why := trial.why_unfit(encoding.pmu, (Member(0, encoding),)):
            raise AccessError(f"{encoding.pmu.name}: {why}")
        fits = (
            trial.fits(encoding.pmu, (Member(0, encoding),) * count) for count in range(2, _MOST_COUNTERS)
        )
        return next((count for count, fit in enumerate(fits, 1) if not fit), _MOST_COUNTERS)

    def own_programs(self) -> str:
        access.may_count_kernel()
        return (
            f"Linux {os.uname().release}; kernel.perf_event_paranoid is {access.Permissions.read().paranoid}"
        )

    def kernel_activity(self) -> str:
        if code := access.try_open(OWN_THREAD, -1):
            raise AccessError(f"Counts cover user space only: {access.cause(code, OWN_THREAD, True)}")
        return "counts include what the kernel does for a program"

    def whole_cpus(self) -> str:
        if code := access.try_open(-1, self._places.cpus[0], exclude_kernel=1):
            raise AccessError(
                f"-a, -C, -G, uncore and GPU events are system-wide, and {access.cause(code, -1, False)}"
            )
        return f"-a, -C and -G work, on {len(self._places.cpus)} CPUs"

    def core_pmu(self) -> str:
        if not self._resolver.pmus.cores:
            raise AccessError(
                "This machine has none, so there are no cycles, instructions or cache events, and no setting changes "
                "that. A virtual machine needs its PMU turned on by the host. "
                "Software events work: task-clock, page-faults."
            )
        if any(map(only_pretends, self._encodings("cycles:u"))):
            raise AccessError(f"In a busy loop {PRETENDED_PMU}.")
        budgets = [
            f"{one.pmu.name} runs {self._budget(one)} events at once" for one in self._encodings("cycles:u")
        ]
        watchdog = ["the NMI watchdog holds one counter"] * bool(access.kernel_setting("nmi_watchdog"))
        return "; ".join(budgets + watchdog)

    def uncore_pmus(self) -> str:
        families = by_family(pmu for pmu in self._resolver.pmus if pmu.is_uncore)
        if not families:
            raise AccessError(
                "None are present. Virtual machines seldom have them; on hardware, load the uncore driver."
            )
        return ", ".join(f"{family} ({len(units)})" for family, units in families.items())

    def tracepoints(self) -> str:
        return f"{len(self._resolver.tracefs.all_names()):,} are available"

    def watchpoints(self) -> str:
        return f"{self._budget(self._encodings('mem:0x1000/8:w:u')[0])} debug registers; more watchpoints take turns"

    def timers(self) -> str:
        shortest_ns = max(Limits.read().shortest_period_ns, SHORTEST_SLICE_NS)
        if shortest_ns > MS:
            raise AccessError(
                "kernel.perf_event_max_sample_rate is too low for the ring engine at 1 ms, so the dearer switch engine "
                "is used. Run `sudo sysctl kernel.perf_event_max_sample_rate=100000`."
            )
        return f"the ring engine can take a slice every {format_duration(shortest_ns)}"
