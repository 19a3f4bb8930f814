"""The hook through which a device takes its next pass at each region entry. The device here is made up."""

import collections
import math
import subprocess
import sys
import threading
import types

import pytest
from regions.region_work import by_region

import pmuscope
from pmuscope import Counters, PmuscopeError
from pmuscope.capture import devices
from pmuscope.recording.layout import EventInfo

BYTES, BUSY = "toy/bytes/", "toy/busy/"


class Toy:
    """Bytes take one pass, and how busy it is takes the next two."""

    keys = types.MappingProxyType({"pmu": "toy"})
    passes = 3

    def __init__(self):
        self.entries = collections.Counter()
        self.inside, self.is_closed = None, False

    def open_regions(self, layout, health):
        self.events = [layout.add_event(EventInfo(BYTES)), layout.add_event(EventInfo(BUSY, "%", level=True))]
        return [self]

    def enter(self, region):
        assert self.inside is None
        self.inside, self.copied = region, 0.0

    def leave(self, region):
        assert self.inside == region
        self.inside = None
        self.entries[region] += 1
        given = [{self.events[1]: 40.5}, {self.events[0]: self.copied}, {self.events[1]: math.nan}]
        return given[self.entries[region] % 3]

    def close(self):
        self.is_closed = True


@pytest.fixture
def toy(monkeypatch):
    device = Toy()
    monkeypatch.setitem(sys.modules, "toy", types.SimpleNamespace(plan_regions=lambda *_: device))
    monkeypatch.setitem(devices.PREFIX_MODULES, "toy", "toy")
    return device


@pytest.mark.parametrize("beside", [[], ["page-faults"]])
def test_each_name_takes_its_own_passes(toy, beside):
    with Counters([BYTES, BUSY, *beside]) as counters:
        for _ in range(30):
            for name, size in (("forward", 100), ("backward", 300)):
                with counters.region(name), counters.region("inner"):
                    toy.copied += size
    assert by_region(counters, BYTES) == {"forward": 3000, "backward": 9000, "inner": None}
    assert by_region(counters, BUSY) == {"forward": 40.5, "backward": 40.5, "inner": None}
    assert by_region(counters, BUSY, "measured")["forward"] == 10
    assert toy.is_closed


def test_steps_take_the_device_from_a_region_around_the_loop(toy):
    with Counters([BYTES, BUSY]) as counters, counters.region("train"):
        for _ in range(50):
            with counters.region("step"):
                toy.copied += 8
    assert by_region(counters, BYTES) == {"train": None, "step": 400}


def test_one_thread_at_a_time_has_the_device(toy):
    with Counters([BYTES, BUSY]) as counters, counters.region("first"):
        thread = threading.Thread(target=counters.region("second")(lambda: None))
        thread.start()
        thread.join()
    assert by_region(counters, BYTES) == {"first": 0, "second": None}


def test_measure_runs_every_pass(toy):
    def copy():
        toy.copied += 64

    assert pmuscope.measure(copy, [BYTES, BUSY])["value"].to_pylist() == [64, 40.5]


def test_a_device_without_regions_is_refused(toy):
    del sys.modules["toy"].plan_regions
    with pytest.raises(PmuscopeError, match="toy/bytes/ cannot be counted in regions"):
        Counters([BYTES])


def test_no_gpu_code_is_imported_unasked():
    script = "import sys, pmuscope; pmuscope.measure(int, 'cs'); assert 'pmuscope.gpu' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
