"""From what the user asked for to the event that is opened: PMU, sink, terms, CPUs and filters."""

import re
from dataclasses import dataclass

from pmuscope.capture.target import Places, Target
from pmuscope.errors import EventError, PmuscopeError, suggestion
from pmuscope.events.model import Encoding
from pmuscope.events.pmus import Pmu
from pmuscope.events.resolver import Resolver
from pmuscope.events.syntax import parse_number, parse_terms
from pmuscope.linux.sysfs import Sysfs, format_cpu_list
from pmuscope.trace import coresight
from pmuscope.trace.budget import DEFAULT_RATE, Budget
from pmuscope.trace.filters import kernel_filter
from pmuscope.trace.strobing import Strobing

DEFAULT_BUFFER_BYTES = 4 << 20
ARM_SPE, INTEL_PT = "arm_spe", "intel_pt"
_TRACE_FAMILIES = (coresight.PMU_NAME, INTEL_PT, ARM_SPE)
_HAVE_INTERRUPTS = (INTEL_PT, "intel_bts", ARM_SPE)
_TIMESTAMP_TERMS = {INTEL_PT: "tsc", ARM_SPE: "ts_enable"}
_SPE_PERIOD = 4096
_EVENT = re.compile(r"([^/:]+)(?:/([^/]*)/)?:?(\w*)")


@dataclass(frozen=True)
class TraceRequest:
    target: Target
    event: str | None = None  # in perf's syntax: cs_etm/@tmc_etr0,cycacc/u
    sink: str | None = None
    timestamps: bool = True
    context_ids: bool = True
    filters: tuple[str, ...] = ()
    strobing: Strobing | None = None
    buffer_bytes: int = DEFAULT_BUFFER_BYTES
    poll: bool | None = None  # None polls where the sink has no interrupt
    poll_ns: int | None = None  # None tunes the period
    rate: float = DEFAULT_RATE  # bytes a second from one busy CPU, for the plan and the first period
    delay_ns: int = 0
    duration_ns: int | None = None


def trace_families(resolver: Resolver) -> list[str]:
    """The kinds of trace PMU that the machine has. The first is the default."""
    if families := [family for family in _TRACE_FAMILIES if resolver.pmus.matching(family)]:
        return families
    raise EventError(
        "This machine has no trace PMU: no cs_etm, intel_pt or arm_spe. Virtual machines usually hide them. "
        "On Arm hardware, load the drivers with `sudo modprobe -a coresight_etm4x coresight_tmc`."
    )


class Setup:
    """A request, checked against a machine's sysfs. Nothing is opened."""

    def __init__(self, request: TraceRequest, sysfs: Sysfs) -> None:
        if request.target.cgroups:
            raise PmuscopeError("Trace cannot follow a cgroup. Use -a, or -p with its processes.")
        self.request = request
        self.resolver = Resolver(sysfs)
        match = _EVENT.fullmatch((request.event or trace_families(self.resolver)[0]).strip())
        if not match:
            raise EventError(
                f"{request.event!r} is not one trace event. Write PMU/TERMS/, as in cs_etm/cycacc/u."
            )
        self.pmu = self._find_pmu(match[1])
        self.is_coresight = self.pmu.name == coresight.PMU_NAME
        places = Places(request.target, self.resolver.pmus)
        places.check()
        self.cpus = self._traced_cpus(places.cpus)
        self._threads = len(places.threads) if request.target.watches_tasks else None

        written = dict(parse_terms(match[2] or ""))
        self.sink = request.sink or next((name[1:] for name in written if name.startswith("@")), None)
        self.sample_period = self._sample_period(written.get("period"))
        terms = self._default_terms() | {name: value for name, value in written.items() if name[:1] != "@"}
        spelt = ",".join(name if value is None else f"{name}={value}" for name, value in terms.items())
        self.name = f"{self.pmu.name}/{spelt}/{match[3]}"
        self.encoding: Encoding = self.resolver.resolve_text(self.name)[0].encodings[0]
        self.units = coresight.read_units(self.encoding, self.cpus) if self.is_coresight else []
        self.filter = kernel_filter(request.filters, self.pmu, for_tasks=request.target.watches_tasks)
        self.has_interrupt = self.pmu.family in _HAVE_INTERRUPTS or (
            self.is_coresight and coresight.sink_is_per_cpu(self.pmu, self.sink)
        )
        self.polls = not self.has_interrupt if request.poll is None else request.poll

    def budget(self, buffer_bytes: int) -> Budget:
        """A command counts as one thread, since nothing more is known of it."""
        strobing = self.request.strobing
        return Budget(
            sources=min(len(self.cpus), self._threads or len(self.cpus)),
            events=len(self.cpus) * (self._threads or 1),
            rate=self.request.rate,
            duty=1 / strobing.period if strobing else 1.0,
            buffer_bytes=buffer_bytes,
            has_interrupt=self.has_interrupt,
            polls=self.polls,
            fixed_period_ns=self.request.poll_ns,
        )

    def _find_pmu(self, name: str) -> Pmu:
        found = self.resolver.pmus.matching(name)
        if not found:
            hint = suggestion(name, self.resolver.pmus.by_name)
            raise EventError(f"This machine has no PMU named {name!r}.{hint} `pmuscope list` shows them.")
        if len(found) > 1:
            names = ", ".join(pmu.name for pmu in found)
            raise EventError(f"A recording holds one trace PMU. Choose one of {names} with -e.")
        if found[0].is_core or found[0].is_software or found[0].is_breakpoint:
            raise EventError(f"{name} counts events and writes no trace. Use `pmuscope record` for it.")
        return found[0]

    def _traced_cpus(self, wanted: tuple[int, ...]) -> tuple[int, ...]:
        able = coresight.cpus_with_units(self.pmu) if self.is_coresight else self.pmu.cpumask or self.pmu.cpus
        cpus = tuple(cpu for cpu in wanted if able is None or cpu in able)
        if not cpus:
            others = f"It traces CPU {format_cpu_list(able)}." if able else "Load the driver coresight_etm4x."
            raise PmuscopeError(f"{self.pmu.name} cannot trace CPU {format_cpu_list(wanted)}. {others}")
        return cpus

    def _sample_period(self, written: str | None) -> int:
        """Only SPE has a real one. The others need 1 to count as sampling events."""
        if written is None:
            least = int(self.pmu.read("caps", "min_interval") or 0)
            return max(_SPE_PERIOD, least) if self.pmu.family == ARM_SPE else 1
        if not 0 < parse_number(written) < 1 << 63:
            raise EventError(f"period={written} is out of range. Give a number of operations, such as 4096.")
        return parse_number(written)

    def _default_terms(self) -> dict[str, str | None]:
        request = self.request
        if not self.is_coresight:
            if self.sink or request.strobing:
                raise PmuscopeError(
                    f"Sinks and strobing belong to CoreSight, and {self.pmu.name} has neither."
                )
            term = _TIMESTAMP_TERMS.get(self.pmu.family)
            return {term: None} if term in self.pmu.fields and term and request.timestamps else {}
        terms = coresight.default_terms(self.pmu, self.cpus, request.timestamps, request.context_ids)
        if self.sink:
            terms["sinkid"] = coresight.sink_id(self.pmu, self.sink)
        return terms | (request.strobing.terms(self.pmu) if request.strobing else {})
