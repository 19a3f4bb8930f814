"""Purpose-written perf.data files: what no tool at hand records, and what is cut off or damaged."""

import itertools
import random
import subprocess
import sys
from compression import zstd

import numpy as np
import pytest
from formats.perf_files import (
    CALLCHAIN,
    DEFERRED,
    INHERIT,
    IP,
    SAMPLE_ID_ALL,
    TIME,
    USUAL,
    Builder,
    group_file,
    perf,
    stat_file,
    two_events,
)
from support import pmuscope as command

import pmuscope
from pmuscope.formats.perfdata import reader
from pmuscope.formats.perfdata.records import walk
from pmuscope.recording.slices import Flag


@pytest.fixture
def saved(tmp_path):
    def save(data):
        (tmp_path / "perf.data").write_bytes(data)
        return tmp_path / "perf.data"

    return save


def totals(path):
    return {row["name"]: row["value"] for row in pmuscope.load(path).totals().to_pylist()}


@pytest.mark.parametrize("attr_size", [64, 72, 80, 96, 104, 112, 120, 128, 136, 144, 256])
@pytest.mark.parametrize("order", ["<", ">"])
@pytest.mark.parametrize("mode", [Builder.stored, Builder.piped])
def test_every_attr_size_byte_order_and_mode(attr_size, order, mode, saved):
    path = saved(mode(two_events(order=order, attr_size=attr_size)))
    assert pmuscope.read_samples(path).to_pylist()[3] == {
        "time_ns": 1003,
        "cpu": 0,
        "pid": 7,
        "tid": 8,
        "ip": 0x400003,
        "period": 4,
        "name": "context-switches",
        "callchain": [0x400003, 0x500000],
    }
    assert totals(path) == {"page-faults": 625, "context-switches": 650}
    assert reader.PerfData(path).header.events[0].attr.sample_id_all


@pytest.mark.parametrize("long_bytes", [4, 8])
def test_perf_agrees_about_a_big_endian_file(long_bytes, saved):
    path = saved(two_events(order=">").stored(long_bytes))
    lines = perf("script", "-i", path, "-G", "-F", "tid,period,ip").stdout.decode().splitlines()
    rows = pmuscope.read_samples(path).to_pylist()
    assert [line.split() for line in lines] == [
        [str(row["tid"]), str(row["period"]), f"{row['ip']:x}"] for row in rows
    ]
    assert pmuscope.load(path).layout.about["host"] == "box"


def compressed(file, kind, piece_bytes, ended_frames=0):
    """The file's records as one zstd stream that is never ended, cut anywhere."""
    data = b"".join(map(zstd.compress, file.records[:ended_frames]))
    rest = b"".join(file.records[ended_frames:])
    data += zstd.ZstdCompressor().compress(rest, zstd.ZstdCompressor.FLUSH_BLOCK)
    file.records = []
    for at in range(0, len(data), piece_bytes):
        piece = data[at : at + piece_bytes]
        file.record(
            kind, piece if kind == 81 else file.pack("Q", len(piece)) + piece + bytes(-len(piece) % 8)
        )
        file.record(68)
    return file


@pytest.mark.parametrize("kind", [None, 81, 83])
def test_records_span_windows_and_compressed_records(kind, saved, monkeypatch):
    whole = pmuscope.read_samples(saved(two_events(5000).stored()))
    monkeypatch.setattr(reader, "WINDOW_BYTES", 1500)
    file = compressed(two_events(5000), kind, 333) if kind else two_events(5000)
    assert pmuscope.read_samples(saved(file.stored())) == whole


def test_a_compression_bomb_is_not_unpacked(saved):
    file = two_events(1)
    file.records += [file.pack("IHH", 68, 0, 8) * (8 << 20)]
    run = pmuscope.load(saved(compressed(file, 81, 60_000).stored()))
    assert not run.health.complete and "more than 2,000 times" in run.health.notes[0]


def test_a_python_without_zstd_says_so(saved):
    program = "import sys; sys.modules['_zstd'] = None; import pmuscope.__main__"
    command = [sys.executable, "-c", program, "report", saved(compressed(two_events(), 81, 100).stored())]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "built without zstd" in done.stderr


@pytest.mark.parametrize("piece_bytes", [1, 333])
def test_a_compressed_stream_may_have_several_frames(piece_bytes, saved):
    whole = pmuscope.read_samples(saved(two_events(50).stored()))
    file = compressed(two_events(50), 81, piece_bytes, ended_frames=20)
    assert pmuscope.read_samples(saved(file.stored())) == whole


@pytest.mark.parametrize("seed", range(40))
def test_the_bulk_walk_finds_what_a_plain_one_does(seed):
    """Bodies are full of words that look like headers, and some sizes break the alignment."""
    chance = random.Random(seed)
    file = Builder(chance.choice("<>"))
    for _ in range(300):
        decoys = b"".join(
            file.pack("IHH", chance.randrange(90), 0, 8 * chance.randrange(9)) for _ in range(12)
        )
        body = decoys[: 8 * chance.randrange(12) + (chance.randrange(8) if chance.random() < 0.05 else 0)]
        if chance.random() < 0.05:
            file.auxtrace(body, 0)
        else:
            file.record(chance.choice([0, 9, 9, 9, 10, 68, 81, 200, 5000]), body)
    starts = [0, *itertools.accumulate(map(len, file.records))]
    found = walk(b"".join(file.records), file.order, pipe=False)
    assert [*found.starts.tolist(), found.end] == starts and not found.damaged


def test_unknown_records_are_skipped_and_counted(saved):
    file = two_events()
    file.record(150, bytes(24))
    file.record(150)
    file.sample(100, 2000, period=1000)
    path = saved(file.stored())
    health = pmuscope.load(path).health
    assert health.complete and health.notes == ["Records of unknown type (150) were skipped: 2."]
    assert totals(path)["page-faults"] == 1625
    assert "type 150 records: 2\n" in command("report", "--dump", path).stdout


def test_fields_that_were_not_recorded_are_null(saved):
    file = Builder()
    file.event(0x1234, type=4, sample_type=IP | TIME, period=500)
    file.record(9, file.pack("QQ", 0x10, 99))
    path = saved(file.stored())
    assert pmuscope.read_samples(path).to_pylist() == [
        dict.fromkeys(["cpu", "pid", "tid", "callchain"])
        | {"time_ns": 99, "ip": 0x10, "period": 500, "name": "r1234"}
    ]
    assert pmuscope.load(path).totals(by="cpu").select(["value", "cpu"]).to_pylist() == [
        {"value": 500, "cpu": None}
    ]


def test_a_deferred_call_chains_cookie_is_no_address(saved):
    file = Builder()
    file.sample(file.event(2, sample_type=USUAL | CALLCHAIN), 1, more=file.pack("4Q", 3, 0x10, DEFERRED, 77))
    assert pmuscope.read_samples(saved(file.stored()))["callchain"].to_pylist() == [[0x10]]


def test_a_multiplexed_group_is_estimated_and_its_losses_are_flagged(saved):
    file, read = group_file()
    for number in range(1, 11):
        read(1000 * number, 1000 * number, 250 * number, 5 * number)
        read(1000 * number, 1000 * number, 1000 * number, number, cpu=1)
    file.record(2, file.pack("QQ", 100, 3) + file.trailer(100, 4500))
    file.record(5, file.pack("QQQ", 7500, 101, 101) + file.trailer(101, 7500, cpu=1))
    run = pmuscope.load(saved(file.stored()))
    faults = [row for row in run.totals(by="cpu").to_pylist() if row["name"] == "page-faults"]
    assert [(row["value"], row["coverage"]) for row in faults] == [(200, 0.25), (10, 1)]
    flagged = {(row["cpu"], row["end_ns"], row["flags"]) for row in run.slices().to_pylist() if row["flags"]}
    assert flagged == {(0, 4001, Flag.LOST), (1, 7001, Flag.THROTTLED)}
    assert (run.health.records_lost, run.health.throttles) == (3, 1)


def test_an_inherited_group_counts_for_each_thread(saved):
    file, read = group_file(flags=(SAMPLE_ID_ALL, INHERIT))
    file.record(69, file.pack("5Q", 1, 100, 0, 0, 8))
    for time_ns, tid, faults in [(10, 8, 100), (20, 9, 3), (30, 8, 150), (40, 9, 4)]:
        read(time_ns, time_ns, time_ns, faults, tid=tid)
    rows = pmuscope.load(saved(file.stored())).totals(by="thread").to_pylist()
    assert {row["thread"]: row["value"] for row in rows if row["name"] == "page-faults"} == {8: 150, 9: 4}


@pytest.mark.parametrize("cpu_numbers", [(4, 6), (0, 1)], ids=["numbers", "indexes"])
def test_stat_records_are_scaled_and_an_event_without_any_is_null(cpu_numbers, saved, monkeypatch):
    monkeypatch.setattr(reader, "WINDOW_BYTES", 56)  # so that readings and their round fall apart
    rows = pmuscope.load(saved(stat_file(cpu_numbers).stored())).totals(by="cpu").to_pylist()
    found = [(row["name"], row["cpu"], row["value"]) for row in rows]
    assert found == [("page-faults", 4, 60), ("page-faults", 6, 60), ("cycles", None, None)]


@pytest.mark.parametrize("mode", [Builder.stored, Builder.piped])
def test_a_file_cut_anywhere_gives_what_it_holds(mode, saved):
    file = two_events(6)
    data = mode(file)
    ends = data.index(file.records[0]) + np.cumsum(list(map(len, file.records)))
    for size in range(1, len(data), 5):
        try:
            run = pmuscope.load(saved(data[:size]))
        except pmuscope.FormatError:
            assert size < ends[0]
            continue
        whole = int((ends <= size).sum())
        assert sum(filter(None, run.totals()["value"].to_pylist())) == whole * (whole + 1) // 2
        if size > ends[0] and (mode is Builder.stored or size not in ends):  # a pipe has no mark at its end
            assert not run.health.complete and "cut off" in run.health.notes[0]


def test_read_samples_warns_of_a_cut(saved):
    with pytest.warns(UserWarning, match="is incomplete. The file is cut off"):
        assert 0 < pmuscope.read_samples(saved(two_events().stored()[:2000])).num_rows < 50


def test_damage_ends_the_reading_and_is_named(saved):
    file = two_events(4)
    file.records.insert(2, bytes(8))
    run = pmuscope.load(saved(file.stored()))
    assert run.totals()["value"].to_pylist() == [1, 2]
    assert "is damaged, so the rest cannot be read" in run.health.notes[0]


def test_what_is_no_perf_data_is_refused(saved, tmp_path):
    with pytest.raises(pmuscope.FormatError, match="does not begin with PERFILE2"):
        pmuscope.read_samples(saved(b"hello"))
    with pytest.raises(pmuscope.FormatError, match="not a regular file"):
        pmuscope.read_samples(tmp_path)
    assert "--dump takes perf.data" in command("report", "--dump", saved(b"hello"), status=2).stderr


def tasks_file():
    """Thread 8 is sh, then make, then cc; 9 is born of make. One CPU's records come after the other's."""
    file = Builder()
    id = file.event(2)
    for time_ns, name in ((3000, b"cc"), (500, b"sh"), (2000, b"make")):
        file.record(3, file.pack("ii8s", 8, 8, name) + file.trailer(id, time_ns))
    file.record(7, file.pack("4iQ", 9, 8, 9, 8, 2500) + file.trailer(id, 2500))
    for time_ns, tid, period in ((1000, 8, 1), (2100, 8, 20), (3100, 8, 300), (9000, 9, 4000), (9001, 10, 5)):
        file.sample(id, time_ns, pid=tid, tid=tid, period=period)
    file.sample(id, 9002, pid=0, tid=0, period=60)
    return file


def test_a_sample_has_the_name_that_its_thread_had_then(saved):
    rows = pmuscope.load(saved(tasks_file().stored())).totals("comm").to_pylist()
    assert {row["comm"]: row["value"] for row in rows} == {
        "sh": 1,
        "make": 4020,
        "cc": 300,
        "swapper": 60,
        None: 5,
    }


def test_the_time_between_samples_is_given_to_no_task(saved):
    run = pmuscope.load(saved(tasks_file().stored()))
    assert run.timeline("2us")["value"].to_pylist() == [21, 300, 0, 0, 4065]
    assert set(run.timeline("2us", "thread")["value"].to_pylist()) == {21, 300, 4000, 5, 60, None}


def test_the_directory_of_a_killed_recorder_gives_its_samples(tmp_path):
    file = two_events()
    (tmp_path / "data.0").write_bytes(b"".join(file.records))
    file.records, file.features[24] = [], file.pack("Q", 1)
    (tmp_path / "data").write_bytes(file.stored()[: 104 + 2 * (32 + 144)])
    run = pmuscope.load(tmp_path)
    assert (run.health.slices_delivered, run.health.complete) == (50, False)


def test_a_period_is_refused_for_a_file_that_has_times(saved):
    assert "use -I" in command("report", saved(two_events().stored()), "--slice", "1ms", status=2).stderr


def test_reading_samples_does_not_wait_for_pandas(saved):
    program = "import sys, pmuscope; pmuscope.read_samples(sys.argv[1]); assert 'pandas' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, saved(two_events().stored())], check=True)
