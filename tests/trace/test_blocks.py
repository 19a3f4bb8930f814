"""Splitting AUX data into blocks, and frames into sources."""

import json
import random

import numpy as np
import pytest
from support import pmuscope, shared_data
from trace_files import Recording, compiler_trace

from pmuscope.errors import PmuscopeError
from pmuscope.linux import abi
from pmuscope.trace import model
from pmuscope.trace.frames import UNKNOWN_ID
from pmuscope.trace.opening import decode_trace, open_trace
from pmuscope.trace.units import ETE, ETMV4, PTM, units_from_info

RAW = abi.AUX_FLAG_CORESIGHT_FORMAT_RAW
BARRIER = b"\xff\xff\xff\x7f" * 4


def blocks_of(path):
    trace = open_trace(path)
    return [b"".join(trace.block_bytes(block)) for block in range(len(trace.split.blocks))], trace.split


def listed(relative):
    return json.loads(pmuscope("trace", "blocks", "--json", shared_data(f"traces/{relative}")).stdout)


@pytest.mark.parametrize("seed", range(10))
def test_blocks_come_back_however_payloads_cut_them(tmp_path, seed):
    generator = random.Random(seed)
    written, steps = [], []
    with Recording(tmp_path / "perf.data") as recording:
        for ring in range(3):
            place = {"cpu": ring} if seed % 2 else {"tid": 50 + ring}
            blocks = [generator.randbytes(generator.randrange(1, 300)) for _ in range(20)]
            data, edges = b"".join(blocks), np.cumsum([0, *map(len, blocks)]).tolist()
            cuts = [0, *sorted(generator.sample(range(1, len(data)), 12)), len(data)]
            steps += [
                (recording.aux, (at, len(block), RAW), place)
                for at, block in zip(edges, blocks, strict=False)
            ]
            steps += [
                (recording.write_auxtrace, (data[start:end],), place | {"offset": start, "idx": ring})
                for start, end in zip(cuts, cuts[1:], strict=False)  # noqa: RUF007
            ]
            written += blocks
        generator.shuffle(steps)
        for write, arguments, options in steps:
            write(*arguments, **options)
    found, split = blocks_of(tmp_path / "perf.data")
    assert sorted(found) == sorted(written)
    assert split.missing_bytes == 0


def test_in_snapshot_mode_the_offset_is_the_end_and_old_blocks_are_overwritten(tmp_path):
    data = random.Random(1).randbytes(1024)
    with Recording(tmp_path / "perf.data") as recording:
        for end in (256, 512, 768, 1024):
            recording.aux(end, 256, abi.AUX_FLAG_OVERWRITE, cpu=0)
        recording.write_auxtrace(data[328:768], offset=328, idx=0, cpu=0)
        recording.write_auxtrace(data[584:], offset=584, idx=0, cpu=0)  # a later snapshot overlaps it
    found, split = blocks_of(tmp_path / "perf.data")
    assert found == [data[336:512], data[512:768], data[768:]]  # the first from a whole frame on
    assert split.missing_bytes == 328


def test_a_hole_parts_a_block_and_bytes_without_a_record_are_kept(tmp_path):
    data = random.Random(2).randbytes(320)
    with Recording(tmp_path / "perf.data") as recording:
        recording.aux(0, 256, cpu=0)
        recording.aux(0, 64, abi.AUX_FLAG_TRUNCATED, cpu=1)
        recording.write_auxtrace(data[:64], offset=0, idx=0, cpu=0)
        recording.write_auxtrace(data[128:], offset=128, idx=0, cpu=0)
    found, split = blocks_of(tmp_path / "perf.data")
    assert found == [data[:64], data[128:256], data[256:]]
    assert split.blocks["listed"].tolist() == [True, True, False]
    assert (split.missing_bytes, split.empty_losses) == (128, 1)


@pytest.mark.parametrize(
    "name",
    [
        *(f"simpleperf/perf_{name}.data" for name in ("etm", "kernel", "for_small_binary")),
        "quipper/perf.data.intel_pt-4.14",
    ],
)
def test_other_programs_files_give_a_block_for_each_aux_record(name):
    expected = json.loads(shared_data("traces/perf-data/expected.json").read_text())[f"perf-data/{name}"]
    sizes = [record["aux_size"] for record in expected["aux"] if record["aux_size"]]
    result = listed(f"perf-data/{name}")
    assert sorted(block["bytes"] for block in result["blocks"]) == sorted(sizes)
    assert result["missing_bytes"] == 0


def test_trace_that_was_never_saved_is_counted():
    result = listed("perf-data/simpleperf/perf_with_missing_aux_data.data")
    assert (result["blocks"], result["missing_bytes"]) == ([], 1_535_344)


def test_a_block_is_attributed_by_trace_id_and_not_by_its_ring():
    assert [source["trace_id"] for source in listed("opencsd/TC2")["sources"]] == [
        0x10,
        0x11,
        0x12,
        0x13,
        None,
    ]
    printed = pmuscope("trace", "blocks", shared_data("traces/perf-data/simpleperf/perf_kernel.data")).stdout
    assert printed.splitlines()[1].split()[2:] == [
        "6",
        "15320",
        "16,368",
        "framed",
        "truncated",
        "0x1c:15135",
        "?:30",
    ]


def sources_byte_by_byte(block):
    """The formatter's rules, as plainly as they can be put. There is a dictionary for each stretch."""
    stretches, current = [{}], UNKNOWN_ID
    for frame in (block[at : at + 16] for at in range(0, len(block) - 15, 16)):
        if frame == BARRIER:
            stretches.append({})
            current = UNKNOWN_ID
            continue
        for pair in range(8):
            even, odd, flag = frame[2 * pair], frame[2 * pair + 1 : 15][:1], frame[15] >> pair & 1
            owner = current if flag or not even & 1 else even >> 1
            data = odd if even & 1 else bytes([even | flag]) + odd
            if data and owner and not 0x70 <= owner < 0x80:
                stretches[-1][owner] = stretches[-1].get(owner, b"") + data
            current = even >> 1 if even & 1 else current
    return [stretch for stretch in stretches if stretch]


@pytest.mark.parametrize("batch_bytes", [16, 100, 1 << 18])
def test_frames_are_separated_as_the_formatter_wove_them(tmp_path, monkeypatch, batch_bytes):
    generator = random.Random(batch_bytes)
    kinds = [
        lambda: BARRIER,
        lambda: generator.randbytes(16),
        lambda: bytes(2 * byte % 256 for byte in generator.randbytes(16)),
    ]
    blocks = [
        b"".join(kind() for kind in generator.choices(kinds, [1, 3, 3], k=generator.randrange(12)))
        + bytes(generator.choice([0, 0, 8]))
        for _ in range(60)
    ]
    with Recording(tmp_path / "perf.data") as recording:
        recording.blocks(*blocks)
    monkeypatch.setattr(model, "BATCH_BYTES", batch_bytes)
    trace, blocks = open_trace(tmp_path / "perf.data"), list(filter(None, blocks))
    found = [{} for _ in blocks]
    for piece in trace.pieces(range(len(blocks))):
        stretch = found[piece.block].setdefault(piece.stretch, {})
        stretch[piece.trace_id] = stretch.get(piece.trace_id, b"") + piece.data
    assert [list(stretches.values()) for stretches in found] == list(map(sources_byte_by_byte, blocks))


def test_every_version_of_the_units_description_is_read():
    v4, ete, v3 = (int(digit * 8, 16) for digit in ("40", "50", "30"))
    registers = [1, 1 << 31 | 0x10, 2, 3, 4, 5, 6]
    old = units_from_info([0, 2, 0, v4, 0, *registers, v3, 1, 0, 0x12, 0, 0x411CF312], {})
    assert [(unit.protocol, unit.trace_id) for unit in old] == [(ETMV4, 0x10), (PTM, 0x12)]
    new = units_from_info([2, 2, 0, ete, 0, 9, *registers, 7, 0, v4, 1, 8, *registers, 0], {1: 0x10})
    assert [(unit.protocol, unit.trace_id) for unit in new] == [(ETE, 1), (ETMV4, 0x10)]


def test_damaged_files_give_a_result_or_a_message(tmp_path):
    generator, path = random.Random(3), tmp_path / "perf.data"
    with Recording(path) as recording:
        recording.map_compiler()
        recording.blocks(compiler_trace()[352:416], compiler_trace()[:32])
        recording.blocks(b"raw", flags=RAW, cpu=1)
    sound = path.read_bytes()
    for _ in range(150):
        damaged = bytearray(sound)
        for _ in range(generator.randrange(1, 4)):
            at = generator.randrange(len(sound) // 8) * 8
            word = generator.choice([0, 1, 17, 1 << 31, 1 << 60, (1 << 63) - 1, 1 << 63, (1 << 64) - 1])
            damaged[at : at + 8] = word.to_bytes(8, "little")
        path.write_bytes(damaged)
        try:
            open_trace(path).bytes_by_trace_id()
            assert decode_trace(path).totals()["bytes"] <= len(sound)
        except PmuscopeError as error:
            assert str(path) in str(error)
