"""An idle CPU has no ticks, so the kernel throttles a plain sampling timer there."""

import pytest

from lab import guest
from lab.counters import cycle_counters
from lab.recorded import Recorded
from lab.scenarios import BOTH_KERNELS, scenario

DELIVERED = {1000: 0.95, 250: 0.9}  # the targets at and below a millisecond


@scenario(kernels=BOTH_KERNELS, period_us=list(DELIVERED))
def idle(period_us):
    guest.stay_on(0)
    events = f"{cycle_counters(6)},cpu-clock"
    guest.record("-C", "2,3", "-e", events, "--slice", f"{period_us}us", "--duration", 3).finish()


def test_idle_cpus_deliver_their_slices(idle):
    recorded = Recorded(idle)
    health = recorded.health
    assert recorded.plan["engine"] == "ring"
    assert health.slices_due == pytest.approx(2 * 2 * 3e6 / idle.parameters["period_us"], rel=0.02)
    assert health.slices_delivered >= DELIVERED[idle.parameters["period_us"]] * health.slices_due
    assert (health.throttles, health.records_lost) == (0, 0)


def test_idle_cpus_have_exact_totals(idle):
    recorded = Recorded(idle)
    for row in recorded.totals_over(3, "cpu"):
        assert row["quality"] == "exact"
        assert row["value"] == pytest.approx(row["span_ns"], rel=0.001)
    timeline = recorded.run.timeline("10ms").to_pydict()
    assert sum(timeline["value"]) == pytest.approx(sum(recorded.run.totals()["value"].to_pylist()), rel=1e-9)
