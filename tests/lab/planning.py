"""The guest's side of benchmarks/planning.py."""

from time import monotonic_ns

from lab.guest import CORE_PMU
from pmuscope.capture.request import Request, prepare
from pmuscope.capture.session import Session
from pmuscope.capture.target import Places, Target
from pmuscope.capture.trial import TrialBudget
from pmuscope.plan.planner import make_plan

# No two are alike, so no trial answers for another set. The driver accepts any code from 0x40 up.
_CORE_EVENTS = [f"{CORE_PMU}/event={0x40 + number}/" for number in range(240)]
CASES = {
    "240 core events, 4 CPUs": Request(_CORE_EVENTS, target=Target(all_cpus=True)),
    "240 core events, 1 CPU": Request(_CORE_EVENTS, target=Target(cpus=(0,))),
    "240 core events, a command": Request(_CORE_EVENTS, target=Target(command=("true",))),
    "240 uncore events, 3 units": Request(["lab_box/wave_*/"], target=Target(all_cpus=True)),
}


def _times(request):
    prepared = prepare(request)
    places = Places(request.target, prepared.resolver.pmus)
    began_ns = monotonic_ns()
    plan = make_plan(prepared.plan.events, places.of, TrialBudget(places), request.wishes)
    planned_ns = monotonic_ns()
    with Session(prepared):
        opened_ns = monotonic_ns()
    assert not any(event.why_missing for event in plan.events)
    return planned_ns - began_ns, opened_ns - planned_ns


def plan_and_open(case):
    """The least of three times to plan, trials included, and to open every set."""
    return tuple(map(min, zip(*[_times(CASES[case]) for _ in range(3)], strict=True)))
