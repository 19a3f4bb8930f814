"""The decoder on made-up records, for kernel behaviour that cannot be called up."""

import struct

import numpy as np

from pmuscope.capture.engine import Outlet
from pmuscope.capture.ring_decoder import TID, RingDecoder, StreamSet, as_sample
from pmuscope.durations import MS
from pmuscope.events.resolver import Resolver
from pmuscope.plan.model import Member, Place
from pmuscope.recording.layout import EventInfo, Health, Layout


def decoder_of_one_event():
    (event,) = Resolver().resolve_text("cs")
    layout, health = Layout(events=[EventInfo("cs")]), Health()
    outlet = Outlet(layout, (Member(0, event.encodings[0]),), [Place(cpu=0)])
    decoder = RingDecoder([StreamSet(outlet, 0, [0], MS, False, True)], 1, health)
    decoder.register(7, 0)
    return decoder, health


def test_a_cgroup_clock_that_runs_away_leaves_counts_exact():
    decoder, health = decoder_of_one_event()
    for tick in range(11):
        claimed_ns = 100 * tick**2 * MS
        reading = struct.pack("5q", 2, claimed_ns, claimed_ns, tick * MS, 3 * tick)
        decoder.add(0, as_sample(reading, 1, 7, tick * MS))
    (block,) = decoder.decode()
    assert block.values.tolist() == [[3] * 10]
    assert np.array_equal(block.running_ns, block.enabled_ns)
    assert health.slices_due == 10


def test_samples_from_before_the_opening_reading_are_skipped():
    decoder, _ = decoder_of_one_event()
    decoder.skip_samples(0, 2 * MS)
    decoder.add(0, as_sample(struct.pack("5q", 2, 0, 2 * MS, 2 * MS, 6), 1, 7, 0))
    for tick in range(1, 6):
        sample = bytearray(as_sample(struct.pack("5q", 2, *[tick * MS] * 3, 3 * tick), 1, 7, tick * MS))
        struct.pack_into("q", sample, 8 * TID, 1234)
        decoder.add(0, bytes(sample))
    (block,) = decoder.decode()
    assert block.values.tolist() == [[3] * 3]
    assert (block.enabled_ns.tolist(), block.running_ns.tolist()) == ([3 * MS, MS, MS], [MS] * 3)
