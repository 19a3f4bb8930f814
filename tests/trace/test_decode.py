"""Decoding real trace, against the counts of OpenCSD's own lister and against perf."""

import collections
import ctypes
import json
import random
import shutil
import subprocess

import numpy as np
import pytest
from support import need_tool, pmuscope, shared_data
from trace_files import (
    COMPILER_DUMP,
    COMPILER_TEXT,
    PID,
    Recording,
    compiler_directory,
    compiler_trace,
    unit,
)

import pmuscope as library
from pmuscope.trace import decoder, model, opencsd, worker
from pmuscope.trace.frames import UNKNOWN_ID, Frames
from pmuscope.trace.opening import decode_trace, open_trace

EIGHT_BLOCKS = 818_705


def decode_json(*arguments):
    return json.loads(pmuscope("trace", "decode", "--json", *arguments).stdout)


def test_every_snapshot_gives_the_listers_counts_for_each_trace_id():
    root = shared_data("traces/opencsd")
    for name, expected in json.loads((root / "expected.json").read_text()).items():
        profile = decode_trace(root / name)
        wanted = {
            int(trace_id, 16): (counts["INSTR_RANGE"], counts["instructions"])
            for trace_id, counts in expected["elements"].items()
            if "INSTR_RANGE" in counts
        }
        found = {
            row["trace_id"]: (row["ranges"], row["instructions"]) for row in profile.sources if row["ranges"]
        }
        assert found == wanted, name
        assert profile.totals()["instructions"] == sum(counts[1] for counts in wanted.values()), name
        if expected["elements"]:
            unreadable = sum(counts.get("ADDR_NACC", 0) for counts in expected["elements"].values())
            assert sum(row["no_code_entries"] for row in profile.binaries) == unreadable, name


@pytest.mark.parametrize("name", ["cs-etm-8-blocks.data", "cs-etm-8-blocks-no-index.data"])
def test_the_decoder_is_reset_at_every_block_with_or_without_an_index(name):
    result = decode_json(shared_data("traces/wrapped") / name, "--symfs", compiler_directory())
    assert (result["blocks"], result["ranges"], result["instructions"]) == (8, 221_775, EIGHT_BLOCKS)
    assert result["undecodable_bytes"] == result["unsynced_bytes"] + result["unattributed_bytes"] > 0


@pytest.mark.parametrize(("jobs", "batch_bytes"), [(1, 1008), (5, 40_000)])
def test_processes_and_batches_do_not_change_the_result(monkeypatch, jobs, batch_bytes):
    path, symfs = shared_data("traces/wrapped/cs-etm-8-blocks.data"), compiler_directory()
    usual = decode_trace(path, symfs=symfs)
    monkeypatch.setattr(model, "BATCH_BYTES", batch_bytes)
    monkeypatch.setattr(worker, "_TALLY_LIMIT", 500)  # so that the table is emptied many times
    done = []
    profile = decoder.decode(open_trace(path, symfs=symfs), jobs=jobs, progress=done.append)
    assert profile.totals() == usual.totals()
    assert profile.tallies.tolist() == usual.tallies.tolist()
    assert sum(done) == usual.totals()["bytes"]


def test_branches_are_those_that_perf_prints(tmp_path):
    with Recording(tmp_path / "perf.data") as recording:
        recording.map_compiler()
        recording.blocks(compiler_trace()[:32768])
        recording.exit()
    options = ["--symfs", compiler_directory(), "--itrace=b", "-F", "ip,addr"]
    lines = subprocess.check_output(
        [need_tool("perf"), "script", "-f", "-i", tmp_path / "perf.data", *options], text=True
    )
    pairs = ([int(word, 16) - COMPILER_TEXT for word in line.split("=>")] for line in lines.splitlines())
    by_perf = collections.Counter(tuple(pair) for pair in pairs if min(pair) >= 0)
    table = (
        library.decode_trace(tmp_path / "perf.data", symfs=compiler_directory()).table("branches").to_pylist()
    )
    ours = collections.Counter({(row["origin"], row["target"]): row["count"] for row in table})
    assert not ours - by_perf
    assert (by_perf - ours).total() <= 3  # perf also prints a branch for an exception


def test_undecodable_bytes_are_exactly_those_before_a_sync_packet(tmp_path):
    streams = Frames(compiler_trace()[:65536], np.array([0]), UNKNOWN_ID).streams()
    stream = max((data for _, _, data in streams), key=len)
    first = stream.index(unit().sync_packet)
    second = stream.index(unit().sync_packet, first + 1)
    reserved_packet = b"\x09" * 100
    with Recording(tmp_path / "perf.data") as recording:
        recording.map_compiler()
        recording.blocks(
            stream[:second] + reserved_packet + stream[second:], b"\xff" * 1001, flags=0x100, cpu=1
        )
    totals = decode_trace(tmp_path / "perf.data", symfs=compiler_directory()).totals()
    assert totals["unsynced_bytes"] == pytest.approx(first + 100 + 1001, abs=1)
    assert totals["instructions"] > 400_000


def test_a_barrier_resets_the_decoder(tmp_path):
    trace, barrier = compiler_trace(), b"\xff\xff\xff\x7f" * 4
    parts = [trace[at : at + 16384] for at in range(0, 16 * 16384, 2 * 16384)]
    with Recording(tmp_path / "perf.data") as recording:
        recording.map_compiler()
        recording.blocks(barrier.join(parts))
    assert (
        decode_trace(tmp_path / "perf.data", symfs=compiler_directory()).totals()["instructions"]
        == EIGHT_BLOCKS
    )


def test_damaged_trace_decodes_without_a_crash(tmp_path):
    generator, trace = random.Random(7), compiler_trace()
    with Recording(tmp_path / "perf.data") as recording:
        recording.map_compiler()
        for _ in range(60):
            start = generator.randrange(60_000) * 16
            block = bytearray(trace[start : start + 8192])
            for _ in range(generator.choice([3, 30, 300])):
                block[generator.randrange(len(block))] = generator.randrange(256)
            recording.blocks(bytes(block))
    result = decode_json(tmp_path / "perf.data", "--symfs", compiler_directory())
    assert 0 < result["undecodable_bytes"] <= result["bytes"]
    assert result["instructions"] > 0


def test_a_crash_of_the_library_costs_only_one_piece(tmp_path, monkeypatch):
    def feed_or_crash(tree, data, index, feed=opencsd.Tree.feed):
        return ctypes.string_at(0) if data.startswith(b"fatal") else feed(tree, data, index)

    trace = compiler_trace()
    with Recording(tmp_path / "perf.data") as recording:
        recording.map_compiler()
        for at in range(0, 16 * 16384, 2 * 16384):
            recording.blocks(trace[at : at + 16384])
            recording.blocks(b"fatal", flags=0x100)
        recording.blocks(*[bytes(1 << 16)] * 40)  # padding, so that the first job is a large one
    monkeypatch.setattr(opencsd.Tree, "feed", feed_or_crash)
    done = []
    opened = open_trace(tmp_path / "perf.data", symfs=compiler_directory())
    totals = decoder.decode(opened, jobs=2, progress=done.append).totals()
    assert (totals["instructions"], totals["crash_bytes"]) == (EIGHT_BLOCKS, 8 * len(b"fatal"))
    assert sum(done) == totals["bytes"]


def test_the_terminal_says_which_binary_is_missing_and_what_to_do():
    printed = pmuscope("trace", "decode", shared_data("traces/perf-data/simpleperf/perf_etm.data")).stdout
    assert "0 instructions" in printed
    assert "/data/local/tmp/etm_test_loop: No such file or directory" in printed
    assert "--symfs" in printed


def test_a_name_cannot_lead_out_of_symfs_or_to_a_pipe(tmp_path):
    (tmp_path / "symfs").mkdir()
    shutil.copy(compiler_directory() / COMPILER_DUMP, tmp_path / "outside")
    subprocess.run(["mkfifo", tmp_path / "symfs/pipe"], check=True)
    for name, reason in (("/../outside", "No such file"), ("/pipe", "not a regular file")):
        with Recording(tmp_path / "perf.data") as recording:
            recording.map(name, COMPILER_TEXT, 2 << 20)
            recording.blocks(compiler_trace()[:8192], tid=PID)
        profile = decode_trace(tmp_path / "perf.data", symfs=tmp_path / "symfs")
        assert reason in profile.binaries[0]["why_missing"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("quipper/perf.data.intel_pt-4.14", "holds Intel PT data, and pmuscope decodes only CoreSight"),
        ("quipper/perf.data.singleprocess-3.8", "holds no hardware trace"),
        ("expected.json", "is not a perf.data file"),
    ],
)
def test_other_files_are_refused(name, message):
    assert message in pmuscope("trace", "decode", shared_data("traces/perf-data") / name, status=2).stderr
