"""Traces, read back with Perfetto's own protobuf definitions."""

from collections import defaultdict

import numpy as np
from made_up_runs import WALL_NS, write_counts, write_regions
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import BUILTIN_CLOCK_REALTIME, Trace, TrackEvent
from support import pmuscope

MS = 10**6


def exported(recording, *options):
    """The trace, and each track's path with its descriptor and its events in time order."""
    out = recording.with_suffix(".pftrace")
    pmuscope("export", recording, "-o", out, *options)
    trace = Trace.FromString(out.read_bytes())
    size = trace.ByteSize()
    trace.DiscardUnknownFields()
    assert trace.ByteSize() == size
    paths, descriptors, events = {0: ()}, {}, defaultdict(list)
    for packet in trace.packet:
        assert packet.trusted_packet_sequence_id
        if packet.HasField("track_descriptor"):
            track = packet.track_descriptor
            paths[track.uuid] = (*paths[track.parent_uuid], track.name)
            descriptors[paths[track.uuid]] = track
        elif packet.HasField("track_event"):
            events[paths[packet.track_event.track_uuid]].append((packet.timestamp, packet.track_event))
    return trace, descriptors, {path: sorted(own, key=lambda pair: pair[0]) for path, own in events.items()}


def test_counters_hold_every_count(tmp_path):
    counts = np.random.default_rng(3).integers(0, 2, (2, 3000)) * 10**9
    trace, tracks, events = exported(write_counts(tmp_path / "run.pmu", {"µ <b>": counts}), "--by", "cpu")
    clocks = {clock.clock_id: clock.timestamp for clock in trace.packet[0].clock_snapshot.clocks}
    assert clocks[BUILTIN_CLOCK_REALTIME] == WALL_NS
    for cpu in range(2):
        path = ("counters", f"cpu {cpu}", "µ <b>")
        assert tracks[path].counter.unit_name == "per 1 ms"
        assert {event.type for _, event in events[path]} == {TrackEvent.TYPE_COUNTER}
        times, values = np.array([(time, event.double_counter_value) for time, event in events[path]]).T
        held = values[np.searchsorted(times, np.arange(3000) * MS, side="right") - 1]
        assert (held == counts[cpu]).all()
        assert values.sum() == counts[cpu].sum()


def test_gaps_are_marked_and_are_not_zeros(tmp_path):
    counts = {f"event{number}": np.ones(9000) for number in range(130)}  # enough for several stretches
    away = [*range(10), *range(3000, 8500), *range(8900, 9000)]
    _, _, events = exported(write_counts(tmp_path / "run.pmu", counts, offline=away))
    assert {event.double_counter_value for _, event in events["counters", "event0"]} == {1}
    gaps = [(time // MS, event.type) for time, event in events["counters", "event0 (gaps)"]]
    begin, end = TrackEvent.TYPE_SLICE_BEGIN, TrackEvent.TYPE_SLICE_END
    assert gaps == [(3000, begin), (8500, end), (8900, begin), (9000, end)]


def test_regions_nest_on_their_thread(tmp_path):
    _, _, events = exported(write_regions(tmp_path / "run.pmu"))
    [slices] = [own for path, own in events.items() if path[0] == "regions"]
    assert [event.name or "end" for _, event in slices] == ["frame", "draw <b>", "end", "end"] * 30
