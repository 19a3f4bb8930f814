"""From what the user asked for to a plan that has been tried on this machine."""

import importlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from pmuscope.capture import devices
from pmuscope.capture.hit_costs import measure_trap_ns, unallowed_hit_ns
from pmuscope.capture.target import Places, Target
from pmuscope.capture.threads import can_split
from pmuscope.capture.timers import Limits
from pmuscope.capture.trial import PRETENDED_PMU, TrialBudget, only_pretends
from pmuscope.errors import AccessError, EventError, PmuscopeError
from pmuscope.events import generic
from pmuscope.events.model import Event
from pmuscope.events.resolver import NO_CORE_PMU, Resolver
from pmuscope.events.syntax import Spec, parse_event_lists
from pmuscope.linux import abi, access
from pmuscope.linux.sysfs import CPU_DIRECTORY, Sysfs
from pmuscope.plan.budgets import PaperBudget
from pmuscope.plan.model import Plan
from pmuscope.plan.planner import SHORTEST_SLICE_NS, Budget, Wishes, make_plan, spare_cpus
from pmuscope.recording.layout import EventInfo, MetricInfo
lazy from pmuscope.events.metric_topdown import lead_topdown_with_slots
lazy from pmuscope.events.metrics import resolve_metrics

USER_SPACE_ONLY = "user space only"
_MOST_COPIES_UNASKED = 8
_MOST_RINGS_UNASKED = 128
# Tied to a CPU, a task's event also counts these when another task sets them off about it (__perf_task).
_ABOUT_A_TASK = ("sched:sched_waking", "sched:sched_wakeup", "sched:sched_stat_")
_PRIVILEGE_FLAGS = frozenset({"exclude_user", "exclude_kernel", "exclude_hv"})


@dataclass(frozen=True)
class Request:
    events: Sequence[str] = ()
    metrics: Sequence[str] = ()
    target: Target = field(default_factory=Target)
    wishes: Wishes = field(default_factory=Wishes)
    delay_ns: int = 0
    duration_ns: int | None = None
    split_by_thread: bool | None = False  # None: if that is cheap
    sysfs: Sysfs = field(default_factory=Sysfs)
    in_regions: bool = False  # for Counters: Prepared.devices then holds each device's RegionPlan


@dataclass
class Prepared:
    request: Request
    resolver: Resolver
    plan: Plan
    devices: list[devices.DevicePlan]


def prepare(request: Request) -> Prepared:
    resolver = Resolver(request.sysfs)
    specs, metric_lists, device_plans = _hand_to_devices(request)
    if not (request.events or request.metrics or device_plans):
        hardware = [generic.DEFAULT_HARDWARE] if resolver.pmus.cores else []
        specs = parse_event_lists([generic.DEFAULT_SOFTWARE, *hardware])
    events, metrics = _resolve(specs, metric_lists, resolver, request.target)
    wishes = (
        replace(request.wishes, engine=None)
        if request.wishes.engine in devices.ENGINE_MODULES
        else request.wishes
    )
    if request.in_regions and any(one.gpu_frequency for event in events for one in event.encodings):
        raise EventError("A GPU's frequency cannot be counted in regions. Use `pmuscope record`.")
    places = Places(request.target, resolver.pmus)
    places.check()
    notes: list[str] = []
    budget: Budget = PaperBudget(resolver.counter_budget)
    shortest_timer_ns = SHORTEST_SLICE_NS
    if request.sysfs.is_live and events:
        events = _without_pretence(_within_rights(events, places, notes), resolver)
        access.reserve_descriptors(0)
        budget, shortest_timer_ns = TrialBudget(places), Limits.read().shortest_period_ns
    plan = make_plan(events, places.of, budget, wishes, shortest_timer_ns)
    spare_cpus(plan, places.spared_cpus)
    for index, rotation in enumerate(plan.rotations):
        if rotation.rotates and rotation.pmu.is_breakpoint and request.sysfs.is_live:
            plan.rotations[index] = replace(rotation, trap_ns=measure_trap_ns())
    plan.metrics, plan.notes = metrics, notes + plan.notes
    if not plan.rotations and not device_plans:
        raise _nothing_to_count(plan.events)
    request = _split_threads(request, plan, places)
    target = request.target
    if target.watches_tasks and (target.split_by_cpu or target.cpus) and _is_about_tasks(plan):
        plan.notes.append(
            "Split by CPU or thread, the scheduler's wake-up and sched_stat tracepoints also count "
            "what other tasks do to the target."
        )
    return Prepared(request, resolver, plan, device_plans)


def _is_about_tasks(plan: Plan) -> bool:
    return any(event.name.startswith(_ABOUT_A_TASK) for event in plan.events)


def _split_threads(request: Request, plan: Plan, places: Places) -> Request:
    """Telling apart the threads that a task starts takes a copy of each event on every CPU."""
    sizes = [len(members) for one in plan.rotations if can_split(one) for members in one.sets]
    copies = len(places.cpus) * len(places.threads)
    is_cheap = copies <= _MOST_COPIES_UNASKED and sum(sizes) * copies <= _MOST_RINGS_UNASKED
    is_cheap &= not any(rotation.rotates or rotation.pmu.is_breakpoint for rotation in plan.rotations)
    # A task would go uncounted on a CPU that came online later.
    is_cheap &= set(request.sysfs.cpus(CPU_DIRECTORY, "present") or ()) <= set(places.topology)
    insists = request.split_by_thread and request.target.watches_command
    is_wanted = not _is_about_tasks(plan) if request.split_by_thread is None else request.split_by_thread
    if not is_wanted or not sizes or not (is_cheap or insists):
        return replace(request, split_by_thread=False)
    places.target = replace(request.target, split_by_cpu=True)
    plan.rotations = [
        replace(one, places=places.of(one.pmu)) if can_split(one) else one for one in plan.rotations
    ]
    return replace(request, target=places.target, split_by_thread=True)


def event_infos(plan: Plan, target: Target) -> list[EventInfo]:
    trap_ns = max((rotation.trap_ns for rotation in plan.rotations), default=0)
    is_narrow = target.watches_tasks or target.cgroups
    return [
        EventInfo(
            event.name,
            event.unit,
            event.scale,
            event.level,
            event.hidden,
            "system-wide" if is_narrow and any(one.pmu.is_uncore for one in event.encodings) else event.note,
            event.why_missing,
            unallowed_hit_ns(event, trap_ns),
        )
        for event in plan.events
    ]


def _resolve(
    specs: list[Spec], metric_lists: list[str], resolver: Resolver, target: Target
) -> tuple[list[Event], list[MetricInfo]]:
    events: list[Event] = resolver.resolve(specs)
    metrics: list[MetricInfo] = []
    if metric_lists or any("slots" in pmu.alias_names for pmu in resolver.pmus.cores):
        core_wide = not (target.watches_tasks or target.cpus or target.cgroups)
        events, metrics = resolve_metrics(metric_lists, resolver, events, core_wide=core_wide)
        events = lead_topdown_with_slots(events, resolver)
    return events, metrics


def _hand_to_devices(request: Request) -> tuple[list[Spec], list[str], list[devices.DevicePlan]]:
    """Let devices plan what is theirs, and return the rest."""
    specs, metric_lists = parse_event_lists(request.events), list(request.metrics)
    claims: dict[str, tuple[list[str], list[str]]] = {}
    if module := devices.ENGINE_MODULES.get(request.wishes.engine or ""):
        claims[module], specs, metric_lists = (list(request.events), metric_lists), [], []
    for prefix, module in devices.PREFIX_MODULES.items():
        own = rf"{re.escape(prefix)}[^/,=]*/[^/]*/"
        events = [spec.text for spec in specs if re.fullmatch(own, spec.text)]
        metrics = [name for text in metric_lists for name in re.findall(rf"(?:^|(?<=,)){own}", text)]
        if events or metrics:
            claims[module] = (events, metrics)
            specs = [spec for spec in specs if spec.text not in events]
            rests = (re.sub(rf"(?:^|,){own}", "", text).lstrip(",") for text in metric_lists)
            metric_lists = [rest for rest in rests if rest]
    plans = []
    for module, (events, metrics) in claims.items():
        name = "plan_regions" if request.in_regions else "plan_device"
        if not (planner := getattr(importlib.import_module(module), name, None)):
            raise EventError(f"{[*events, *metrics][0]} cannot be counted in regions. Use `pmuscope record`.")
        plans.append(planner(events, metrics, request))
    return specs, metric_lists, plans


def _within_rights(events: list[Event], places: Places, notes: list[str]) -> list[Event]:
    """Refuse a target that this user may not watch, and keep to user space if the kernel is out of bounds."""
    in_kernel = access.may_count_kernel()
    target = places.target
    if not target.watches_tasks and (code := access.try_open(-1, places.cpus[0])):
        raise access.refusal(code, target.describe(), pid=-1)
    for tid in (*target.pids, *target.tids):
        if (code := access.try_open(tid, -1, exclude_kernel=1)) in access.DENIALS:
            raise access.refusal(code, f"task {tid}", pid=tid)
    if in_kernel:
        return events
    notes.append(
        f"Only user space is counted. To include the kernel: {access.Permissions.read().fix_for_level(1)}"
    )
    return [_in_user_space(event) for event in events]


def _without_pretence(events: list[Event], resolver: Resolver) -> list[Event]:
    on_cores = {event for event in events if any(one.pmu.is_core for one in event.encodings)}
    if not on_cores or not any(map(only_pretends, resolver.resolve_text("cycles:u")[0].encodings)):
        return events
    return [
        replace(one, encodings=(), why_missing=PRETENDED_PMU) if one in on_cores else one for one in events
    ]


def _in_user_space(event: Event) -> Event:
    first = event.encodings[0] if event.encodings else None
    if first is None or first.flags & _PRIVILEGE_FLAGS or first.pmu.is_uncore:
        return event
    software = first.config if first.type == abi.TYPE_SOFTWARE else None
    if software in generic.ONLY_IN_KERNEL:
        return replace(
            event, encodings=(), why_missing="it happens in the kernel, which this user may not count"
        )
    if first.pmu.name == "msr":  # it cannot leave the kernel out, so let its trial report the refusal
        return event
    encodings = tuple(
        replace(one, flags=one.flags | {"exclude_kernel", "exclude_hv"}) for one in event.encodings
    )
    return replace(event, encodings=encodings, note="" if software in generic.CLOCKS else USER_SPACE_ONLY)


def _nothing_to_count(events: list[Event]) -> PmuscopeError:
    if not events:
        return PmuscopeError("No events were named. Give some with -e, or leave -e out for the defaults.")
    name, why = events[0].name, events[0].why_missing.rstrip(".")
    fix = " Virtual machines often have none. Software events work: try -e task-clock,page-faults."
    return AccessError(f"Cannot count {name}: {why}.{fix if why == NO_CORE_PMU else ''}")
