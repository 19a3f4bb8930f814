"""The decoder on made-up records, for kernel behaviour that cannot be called up."""

import struct

import numpy as np

from pmuscope.capture.engine import Outlet
from pmuscope.capture.ring_decoder import RingDecoder, StreamSet, as_sample
from pmuscope.durations import MS
from pmuscope.events.resolver import Resolver
from pmuscope.plan.model import Member, Place
from pmuscope.recording.layout import EventInfo, Health, Layout


def test_a_cgroup_clock_that_runs_away_leaves_counts_exact():
    (event,) = Resolver().resolve_text("cs")
    layout, health = Layout(events=[EventInfo("cs")]), Health()
    outlet = Outlet(layout, (Member(0, event.encodings[0]),), [Place(cpu=0)])
    decoder = RingDecoder([StreamSet(outlet, 0, [0], MS, False, True)], 1, health)
    decoder.register(7, 0)
    for tick in range(11):
        claimed_ns = 100 * tick**2 * MS
        reading = struct.pack("5q", 2, claimed_ns, claimed_ns, tick * MS, 3 * tick)
        decoder.add(0, as_sample(reading, 1, 7, tick * MS))
    (block,) = decoder.decode()
    assert block.values.tolist() == [[3] * 10]
    assert np.array_equal(block.running_ns, block.enabled_ns)
    assert health.slices_due == 10
