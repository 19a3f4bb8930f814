"""Tasks, binaries and functions, from trace written out by hand for a program whose path is known."""

import json
import struct
import subprocess

import pyarrow.csv
import pyarrow.parquet
import pytest
from support import need_tool, pmuscope
from trace_files import PID, Recording, assemble, unit

from pmuscope.errors import PmuscopeError
from pmuscope.formats.perfdata.sideband import Mmap
from pmuscope.linux import abi
from pmuscope.trace import elf
from pmuscope.trace.opening import decode_trace
from pmuscope.trace.units import TRCCONFIGR_CONTEXT_ID, TRCCONFIGR_CONTEXT_ID_EL2

RAW = abi.AUX_FLAG_CORESIGHT_FORMAT_RAW
BASE, TEXT = 0x7F00_0000_0000, 0x1000  # where the file is mapped, and the file offset of _start
PROGRAM = """
    .global _start, _text
    .type _start, %function
_text:
_start:
    nop
    bl work
    b _start
    .size _start, . - _start
    .type work, %function
work:
    .rept {nops}
    nop
    .endr
again:
    subs x0, x0, #1
    b.ne again
    ret
    .size work, . - work
"""
SYNC = bytes(11) + b"\x80" + b"\x01\x00"
TAKEN, NOT_TAKEN = b"\xf7", b"\xf6"


def address(value, header=0x9D):
    return bytes([header, value >> 2 & 0x7F, value >> 9 & 0x7F]) + (value >> 16).to_bytes(6, "little")


def one_call(base=BASE, context_id=None, vmid=None):
    """From _start into `work`, three times round its loop, and back to the branch at the end of _start."""
    ids = [struct.pack("<I", value) for value in (vmid, context_id) if value is not None]
    context = bytes([0x30 | 0x40 * (vmid is not None) | 0x80 * (context_id is not None)]) + b"".join(ids)
    start = b"\x04" + address(base + TEXT, header=0x85) + context
    return start + TAKEN * 3 + NOT_TAKEN + TAKEN + address(base + TEXT + 8) + TAKEN


def instructions_in_a_call(nops):
    return 2 + nops + 3 * 2 + 1 + 1


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("programs")
    flags = "-Wl,--build-id,-Ttext=0x401000,-z,max-page-size=0x1000"
    return {nops: assemble(PROGRAM.format(nops=nops), directory / f"nops{nops}", flags) for nops in (1, 20)}


def by_binary(path, **options):
    rows = decode_trace(path, **options).binaries
    return {row["binary"].rpartition("/")[2]: row["instructions"] for row in rows}


@pytest.fixture
def two_calls(tmp_path, programs):
    with Recording(tmp_path / "perf.data") as recording:
        recording.map(programs[1], BASE, 0x2000, build_id=elf.build_id(str(programs[1])))
        recording.blocks(SYNC + one_call() * 2, flags=RAW)
    return tmp_path / "perf.data"


def test_counts_by_function(two_calls, programs):
    profile = decode_trace(two_calls)
    assert profile.table("functions").to_pylist() == [
        {"function": "work", "binary": str(programs[1]), "instructions": 16, "ranges": 8, "branches": 6},
        {"function": "_start", "binary": str(programs[1]), "instructions": 6, "ranges": 4, "branches": 4},
    ]
    assert profile.totals()["undecodable_bytes"] == 0
    for name in ("sources", "binaries", "ranges", "branches"):
        assert profile.table(name).num_rows
    with pytest.raises(PmuscopeError, match="Did you mean functions"):
        profile.table("function")


def test_tables_go_to_csv_and_parquet(two_calls, tmp_path):
    pmuscope("trace", "decode", two_calls, "-o", tmp_path / "functions.csv")
    pmuscope("trace", "decode", two_calls, "-o", tmp_path / "branches.parquet", "--table", "branches")
    assert pyarrow.csv.read_csv(tmp_path / "functions.csv")["instructions"].to_pylist() == [16, 6]
    assert pyarrow.parquet.read_table(tmp_path / "branches.parquet")["count"].to_pylist() == [2, 4, 2]


def test_cpp_names_are_readable(tmp_path):
    source = ".global _start\n_start: nop\n_ZN4draw4lineEi: ret\n_Zbad: ret\n"
    symbols = elf.read_symbols(str(assemble(source, tmp_path / "app")))
    assert [symbols.name(index) for index in range(3)] == ["_start", "draw::line(int)", "_Zbad"]


def test_the_terminal_and_autofdo(two_calls, programs, tmp_path):
    printed = pmuscope("trace", "decode", two_calls, "--autofdo", tmp_path / "profile.txt").stdout
    assert printed.splitlines()[1].split() == ["72.7%", "16", "8", "6", "work", str(programs[1])]
    assert (tmp_path / "profile.txt").read_text().split("\n") == [
        *("5", "1000-1004:2", "1008-1008:2", "100c-1014:2", "1010-1014:4", "1018-1018:2"),
        "0",
        *("3", "1004->100c:2", "1014->1010:4", "1018->1008:2"),
        f"// build_id: 0x{elf.build_id(str(programs[1])).hex()}",
        f"// {programs[1]}",
        *("", ""),
    ]


@pytest.mark.parametrize(
    ("trcconfigr", "field"), [(TRCCONFIGR_CONTEXT_ID, "context_id"), (TRCCONFIGR_CONTEXT_ID_EL2, "vmid")]
)
def test_the_id_in_the_trace_chooses_among_processes_that_use_one_address(
    tmp_path, programs, trcconfigr, field
):
    traced = unit(trcconfigr=1 | trcconfigr)
    traced.registers.update(TRCIDR1=0x4100F420, TRCIDR2=0x1088)  # ETMv4.2, in which both ids have 32 bits
    other, its_thread, its_child, stranger = 2000, 2001, 3000, 4000
    with Recording(tmp_path / "perf.data", [traced]) as recording:
        recording.map(programs[1], BASE, 0x2000)
        recording.map(programs[20], BASE, 0x2000, pid=other)
        recording.fork(other, its_thread, other)
        recording.fork(its_child, its_child, other)
        calls = (one_call(**{field: tid}) for tid in (PID, other, PID, its_thread, its_child, stranger))
        recording.blocks(SYNC + b"".join(calls), flags=RAW, cpu=1)
    expected = {
        "nops1": 2 * instructions_in_a_call(1),
        "nops20": 3 * instructions_in_a_call(20),
        "[unknown]": 0,
    }
    assert by_binary(tmp_path / "perf.data") == expected

    done = pmuscope("trace", "decode", tmp_path / "perf.data", "--autofdo", tmp_path / "both.txt")
    assert "AutoFDO reads only the first" in done.stderr
    pmuscope(
        "trace", "decode", tmp_path / "perf.data", "--autofdo", tmp_path / "one.txt", "--binary", "nops1"
    )
    assert (tmp_path / "one.txt").read_text().count("// /") == 1


def test_a_block_sees_the_mappings_of_its_own_time(tmp_path, programs):
    with Recording(tmp_path / "perf.data") as recording:
        for nops in (1, 20, 1):
            recording.map(programs[nops], BASE, 0x2000)
            recording.blocks(SYNC + one_call(), flags=RAW)
    expected = {"nops1": 2 * instructions_in_a_call(1), "nops20": instructions_in_a_call(20)}
    assert by_binary(tmp_path / "perf.data", jobs=1) == expected


def test_another_build_of_the_binary_is_not_used(tmp_path, programs):
    with Recording(tmp_path / "perf.data") as recording:
        recording.map(programs[1], BASE, 0x2000, build_id=elf.build_id(str(programs[20])))
        recording.blocks(SYNC + one_call(), flags=RAW)
    result = json.loads(pmuscope("trace", "decode", "--json", tmp_path / "perf.data").stdout)
    assert result["instructions"] == 0
    assert "is another build than the traced one" in result["binaries"][0]["why_missing"]
    done = pmuscope(
        "trace", "decode", tmp_path / "perf.data", "--autofdo", tmp_path / "profile.txt", status=2
    )
    assert "no profile to write" in done.stderr


def test_a_file_that_cannot_be_the_traced_code_is_not_used(tmp_path, programs):
    def why_missing(path, build_id):
        with Recording(tmp_path / "perf.data") as recording:
            recording.map(path, BASE, 0x2000, build_id=build_id)
            recording.blocks(SYNC + one_call(), flags=RAW)
        (row,) = decode_trace(tmp_path / "perf.data").binaries
        assert row["instructions"] == 0
        return row["why_missing"]

    traced = elf.build_id(str(programs[1]))
    (tmp_path / "script").write_text("#!/bin/sh\n" * 1000)
    assert "another build" in why_missing(tmp_path / "script", traced)
    nameless = assemble(PROGRAM.format(nops=20), tmp_path / "nameless", "-Wl,--build-id=none")
    assert "another build" in why_missing(nameless, traced)
    objcopy = need_tool("aarch64-linux-gnu-objcopy")
    subprocess.run([objcopy, "--only-keep-debug", programs[1], tmp_path / "debug"], check=True)
    assert "only debugging information" in why_missing(tmp_path / "debug", traced)
    code = programs[1].read_bytes()
    (tmp_path / "x86").write_bytes(code[:18] + struct.pack("<H", 62) + code[20:])  # e_machine
    assert "not for Arm" in why_missing(tmp_path / "x86", b"")


def test_options_that_would_do_nothing_are_refused(two_calls, tmp_path):
    for options, message in (
        (("--table", "ranges"), "Add -o"),
        (("--vmlinux", tmp_path / "absent"), "is no file"),
    ):
        assert message in pmuscope("trace", "decode", two_calls, *options, status=2).stderr
    with pytest.raises(PmuscopeError, match="out of range"):
        decode_trace(two_calls, jobs=-1)


def test_a_kernel_that_was_moved_is_read_from_vmlinux(tmp_path, programs):
    text = 0xFFFF_8000_1234_0000
    with Recording(tmp_path / "perf.data") as recording:
        recording.write_mmap(Mmap(-1, 0, text, 1 << 24, text, "[kernel.kallsyms]_text", kernel=True))
        recording.blocks(SYNC + one_call(base=text - TEXT), flags=RAW)
    assert "--vmlinux" in decode_trace(tmp_path / "perf.data").binaries[0]["why_missing"]
    profile = decode_trace(tmp_path / "perf.data", vmlinux=programs[20])
    assert [(row["function"], row["instructions"]) for row in profile.functions] == [
        ("work", 27),
        ("_start", 3),
    ]


def in_frames(trace_id, stream):
    """Seven bytes to a frame, in its odd places; the even ones only repeat the id."""
    stream += b"\x70" * (-len(stream) % 7)  # a packet that means nothing
    pairs = (bytes([trace_id << 1 | 1, byte]) for byte in stream)
    return b"".join(
        b"".join(seven) + bytes([trace_id << 1 | 1, 0]) for seven in zip(*[pairs] * 7, strict=True)
    )


def test_trace_ids_come_from_records_and_belong_to_a_sink(tmp_path, programs):
    with Recording(tmp_path / "perf.data", [unit(cpu, 0x10 + 2 * cpu) for cpu in range(4)]) as recording:
        recording.map(programs[1], BASE, 0x2000)
        for cpu, sink, trace_id in ((1, 7, 0x10), (2, 7, 2), (3, 8, 0x10)):
            hw_id = struct.pack("Q", 1 << 56 | sink << 8 | trace_id)
            recording.write_record(abi.RECORD_AUX_OUTPUT_HW_ID, hw_id, cpu=cpu)
        recording.blocks(in_frames(0x10, SYNC + one_call()) + in_frames(0x55, bytes(7)), cpu=2)
        recording.blocks(in_frames(0x10, SYNC + one_call() * 2), cpu=3)
    rows = decode_trace(tmp_path / "perf.data").sources
    found = [(row["source"], row["trace_id"], row["instructions"], row["unattributed_bytes"]) for row in rows]
    assert found == [("cpu3", 0x10, 22, 0), ("cpu1", 0x10, 11, 0), (None, 0x55, 0, 7)]
