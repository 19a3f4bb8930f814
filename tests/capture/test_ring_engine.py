"""The ring engine on whole CPUs, against an ungrouped time-stamp counter that nothing can throttle."""

import contextlib
import os
import struct
import time
from dataclasses import replace

import pytest
from live import need_tsc
from support import need_root

from pmuscope.capture.groups import Group
from pmuscope.capture.request import Request, prepare
from pmuscope.capture.session import Session
from pmuscope.capture.target import Target
from pmuscope.capture.timers import Limits
from pmuscope.events.resolver import Resolver
from pmuscope.plan.model import Place
from pmuscope.plan.planner import Wishes
from pmuscope.recording.layout import HeldSource
from pmuscope.run import Run

CPU = max(os.sched_getaffinity(0))


@pytest.fixture(autouse=True)
def elsewhere():
    """Leave the watched CPU idle."""
    need_root()
    need_tsc()
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, before - {CPU} or before)
    yield
    os.sched_setaffinity(0, before)


def count(events, slice_ns, *, edit=None, stall_s=0):
    """The run, and what the ungrouped counter gives for the same time."""
    request = Request(
        [events], target=Target(cpus=(CPU,)), wishes=Wishes(slice_ns), duration_ns=1_500_000_000
    )
    prepared = prepare(request)
    if edit:
        edit(prepared.plan)
    tsc = Resolver().resolve_text("msr/tsc/")[0].encodings[0].attr_fields()
    with Session(prepared) as session, contextlib.closing(Group([tsc], Place(cpu=CPU), ["tsc"])) as twin:
        twin.enable()
        blocks = []
        for batch in session.batches():
            time.sleep(0 if blocks else stall_s)
            blocks += batch
        _, enabled_ns, _, ticks = struct.unpack("4q", twin.read())
    run = Run(HeldSource(session.layout, session.health, blocks))
    slices = run.slices().filter([name == "msr/tsc/" for name in run.slices()["name"].to_pylist()])
    return run, ticks / enabled_ns * sum(slices["enabled_ns"].to_pylist())


@pytest.mark.parametrize("stall_s", [0, 0.7], ids=["attended", "recorder stalls"])
def test_an_idle_cpu_at_100_us_is_not_throttled(stall_s):
    run, expected = count("msr/tsc/,cs", 100_000, stall_s=stall_s)
    row = run.totals().to_pylist()[0]
    assert (run.health.throttles, row["quality"]) == (0, "exact")
    assert row["value"] == pytest.approx(expected, rel=0.01)
    assert run.health.slices_delivered > 5 * Limits.read().allowance  # so timers were renewed


def test_throttling_that_does_happen_is_accounted_for(monkeypatch):
    limits = Limits.read()
    monkeypatch.setattr(Limits, "read", lambda: limits._replace(allowance=1_000_000))
    run, expected = count("msr/tsc/", 100_000)
    (row,) = run.totals().to_pylist()
    assert row["value"] == pytest.approx(expected, rel=0.02)
    raw = sum(run.slices()["count"].to_pylist())
    assert raw / expected == pytest.approx(row["coverage"], abs=0.02)


def test_groups_of_different_sizes_share_a_ring():
    def unmerge(plan):
        (rotation,) = plan.rotations
        (members,) = rotation.sets
        plan.rotations = [replace(rotation, sets=(members[a:b],)) for a, b in ((0, 1), (1, 3), (3, 7))]

    run, expected = count(",".join(["msr/tsc/"] * 7), 1_000_000, edit=unmerge)
    assert run.totals()["value"].to_pylist() == pytest.approx([expected / 7] * 7, rel=0.02)
    assert run.health.slices_delivered > 1500
