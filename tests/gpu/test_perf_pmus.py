"""The GPU PMUs that go through perf_event_open, faked at the system calls as their drivers behave."""

import os
import struct
from time import monotonic_ns

import pytest
from gpu.results import capture, rows, totals_by
from machines.trees import Tree

from pmuscope.durations import MS
from pmuscope.linux import syscalls
from pmuscope.linux.sysfs import Sysfs
from pmuscope.plan.planner import Wishes

I915, DISCRETE, XE, AMDGPU = 21, 22, 23, 24
I915_EVENTS = {"rcs0-busy": "config=0x0", "actual-frequency": "config=0x100000", "actual-frequency.unit": "M"}
I915_EVENTS["requested-frequency-gt1"] = "config=0x1000000000100001"


class FakeKernel:
    """Engines are busy a quarter of the time. i915 runs at 1,200 MHz, and xe at 900."""

    def __init__(self, monkeypatch):
        self.opened, self._groups, self._began_ns = [], {}, monotonic_ns()
        for name in ("perf_event_open", "ioctl", "read"):
            monkeypatch.setattr(syscalls, name, getattr(self, name))

    def perf_event_open(self, attr, pid, cpu, group_fd=-1, flags=0):
        assert pid == -1 and not attr.sample_period
        fd = os.open(os.devnull, os.O_RDONLY)
        self.opened.append((attr.type, attr.config, cpu))
        self._groups[fd] = []
        self._groups[fd if group_fd == -1 else group_fd].append([attr.type, attr.config, 0])
        return fd

    def ioctl(self, fd, request, argument=0):
        return 0

    def read(self, fd, size):
        ns = 1000 * (monotonic_ns() - self._began_ns)  # time runs fast, since i915 counts whole MHz-seconds
        members = self._groups[fd]
        for member in members:
            kind, config, count = member
            if kind == XE and config & 0xFFF == 4:
                member[2] = count + 900
            else:
                member[2] = 1200 * ns // 10**9 if kind != AMDGPU and config & 0x100000 else ns // 4
        return struct.pack(f"{3 + len(members)}Q", len(members), ns, ns, *(member[2] for member in members))


@pytest.fixture
def sysfs(tmp_path):
    tree = Tree(tmp_path)
    tree.cpus({0: (0, 0), 1: (0, 1)})
    tree.pmu("i915", "i915_eventid=0-20", I915_EVENTS, I915, cpumask=[1])
    tree.pmu("i915_0000_03_00.0", "i915_eventid=0-20", I915_EVENTS, DISCRETE, cpumask=[1])
    xe_events = {"gt-actual-frequency": "event=0x04", "engine-active-ticks": "event=0x02"}
    tree.pmu("xe_0000_04_00.0", "event=0-11 engine_class=20-27 gt=60-63", xe_events, XE, cpumask=[0])
    links = {"xgmi_link0_data_outbound": "event=0x7,instance=0x46,umask=0x2,type=0x2"}
    tree.pmu("amdgpu_0", "event=0-7 instance=8-15 umask=16-23 type=56-63", links, AMDGPU)
    return Sysfs(str(tree.path))


@pytest.mark.parametrize("resolution_ns", [None, 10 * MS])
def test_each_drivers_frequency_is_a_mean_in_mhz(resolution_ns, sysfs, monkeypatch):
    FakeKernel(monkeypatch)
    wanted = {
        "i915/actual-frequency/": 1200,
        "i915/requested-frequency-gt1/": 1200,
        "xe/gt-actual-frequency,gt=1/": 900,
    }
    run = capture(
        *wanted,
        "i915/rcs0-busy/",
        sysfs=sysfs,
        duration_ns=100 * MS,
        wishes=Wishes(resolution_ns=resolution_ns),
    )
    found = rows(run)
    assert {name: found[name]["value"] for name in wanted} == pytest.approx(wanted, rel=1e-3)
    assert {found[name]["unit"] for name in wanted} == {"MHz"}
    assert found["i915/rcs0-busy/"]["value"] > 10**9


def test_each_device_is_opened_on_one_cpu(sysfs, monkeypatch):
    kernel = FakeKernel(monkeypatch)
    events = "i915/rcs0-busy/,xe/engine-active-ticks,engine_class=4,gt=1/,amdgpu/xgmi_link0_data_outbound/"
    run = capture(events, sysfs=sysfs, duration_ns=10 * MS, wishes=Wishes(resolution_ns=None))
    expected = [
        (I915, 0, 1),
        (DISCRETE, 0, 1),
        (XE, 1 << 60 | 4 << 20 | 2, 0),
        (AMDGPU, 2 << 56 | 0x024607, 0),
    ]
    assert sorted({one for one in kernel.opened if one[0] >= I915}) == expected
    assert set(totals_by(run, "device", "i915/rcs0-busy/")) == {None, "0000:03:00.0"}
