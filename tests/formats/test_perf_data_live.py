"""Files that the installed perf records, against what it says they hold."""

import re
import subprocess
import sys
from collections import Counter

import pytest
from formats.perf_files import perf
from support import need_root, pmuscope_json
from support import pmuscope as command

import pmuscope
from pmuscope.files import create_output
from pmuscope.formats.perfdata.auxtrace import read_aux
from pmuscope.formats.perfdata.constants import AuxtraceType
from pmuscope.formats.perfdata.reader import PerfData
from pmuscope.formats.perfdata.sideband import Comm, Mmap, SideBand
from pmuscope.formats.perfdata.writer import PerfDataWriter, this_machine
from pmuscope.linux import abi

WORK = [
    "--",
    sys.executable,
    "-S",
    "-c",
    "import time\nfor _ in range(30): bytearray(1 << 20); time.sleep(0.004)",
]
RECORD = ["record", "-q", "-o", "perf.data", "--no-buildid", "--no-bpf-event", "--sample-cpu"]


def scripted(path):
    """As (time_ns, cpu, pid, tid, ip, period, name)."""
    text = perf("script", "-i", path, "--ns", "-G", "-F", "pid,tid,cpu,time,period,event,ip").stdout.decode()
    lines = re.findall(r"(-?\d+)/(-?\d+) +\[(\d+)\] +(\d+)\.(\d+): +(\d+) +(\S+): +([0-9a-f]+)", text)
    return sorted(
        (int(seconds + ns), int(cpu), int(pid), int(tid), int(ip, 16), int(period), name)
        for pid, tid, cpu, seconds, ns, period, name, ip in lines
    )


def totals(path, by=None):
    rows = pmuscope.load(path).totals(by).to_pylist()
    return {(row["name"], row[by]) if by else row["name"]: row["value"] for row in rows}


@pytest.mark.parametrize(
    "options",
    [
        ["-e", "page-faults/period=3/,cpu-clock", "-g"],
        ["-e", "page-faults", "-c", 1, "-z"],
        ["-e", "page-faults,minor-faults", "--call-graph", "dwarf,512", "-d", "-o", "-"],
        ["-e", "{cpu-clock,page-faults,context-switches}:S", "--running-time"],
        ["-e", "{cpu-clock,page-faults}:S", "-a"],
        ["-e", "page-faults:S", "-c", 10],
        ["-e", "page-faults", "-c", 1, "--threads"],
        ["-e", "page-faults", "-c", 1, "--threads", "-z"],
    ],
    ids=[
        "callchains",
        "compressed",
        "pipe",
        "group",
        "system-wide group",
        "single read",
        "directory",
        "compressed directory",
    ],
)
def test_samples_and_totals_match_perf_script(options, tmp_path):
    need_root()
    path = tmp_path / "perf.data"
    piped = perf(*RECORD, *options, *WORK, cwd=tmp_path).stdout
    if "-o" in options:
        path.write_bytes(piped)
    expected = scripted(path)
    table = pmuscope.read_samples(path)
    assert len(expected) > 20
    assert sorted(tuple(row.values()) for row in table.drop_columns("callchain").to_pylist()) == expected
    assert table["time_ns"].to_pylist() == sorted(table["time_ns"].to_pylist())
    sums = Counter()
    for _, cpu, *_, period, name in expected:
        sums[name, cpu] += period
    assert {key: value for key, value in totals(path, "cpu").items() if value} == sums


def test_a_timeline_has_each_sample_where_perf_script_does(tmp_path):
    need_root()
    perf(*RECORD, "-e", "page-faults", "-c", 1, *WORK, cwd=tmp_path)
    times = [sample[0] for sample in scripted(tmp_path / "perf.data")]
    buckets = Counter((time_ns - times[0]) // 1_000_000 for time_ns in times)
    timeline = pmuscope.load(tmp_path / "perf.data").timeline("1ms")
    assert timeline["value"].to_pylist() == [buckets[number] for number in range(max(buckets) + 1)]
    rows = pmuscope_json("report", tmp_path / "perf.data", "--by", "comm")["totals"]
    assert [(row["comm"][:6], row["value"]) for row in rows] == [("python", len(times))]


def test_call_chains_match_perf_script(tmp_path):
    need_root()
    perf(*RECORD, "-e", "page-faults:k", "-c", 1, "-g", "--kernel-callchains", *WORK, cwd=tmp_path)
    text = perf("script", "-F", "ip", "--max-stack", 1000, cwd=tmp_path).stdout.decode()
    expected = [[int(word, 16) for word in chain.split()] for chain in text.split("\n\n") if chain.strip()]
    assert expected and pmuscope.read_samples(tmp_path / "perf.data")["callchain"].to_pylist() == expected


def test_stat_record_matches_what_perf_printed(tmp_path):
    need_root()
    printed = perf(
        "stat", "record", "-o", "perf.data", "-x,", "-e", "page-faults,task-clock", *WORK, cwd=tmp_path
    ).stderr.decode()
    faults, clock_ms = map(float, re.findall(r"^ *([\d.]+),", printed, re.M))
    assert totals(tmp_path / "perf.data") == {
        "page-faults": faults,
        "task-clock": pytest.approx(clock_ms * 1e6, abs=1e4),
    }


@pytest.mark.parametrize("piped", [False, True])
def test_stat_record_intervals_become_slices(piped, tmp_path):
    need_root()
    path = tmp_path / "stat.data"
    options = ["-a", "-I", 20, "-e", "page-faults,cs", *WORK]
    if piped:
        path.write_bytes(perf("stat", "record", *options).stdout)
    else:
        perf("stat", "record", "-o", path, *options)
    latest, expected = Counter(), []
    for line in perf("script", "-i", path).stdout.decode().splitlines()[1:]:
        cpu, _, value, _, _, time_ns, name = line.split()
        expected.append((name, int(cpu), int(time_ns), int(value) - latest[name, cpu]))
        latest[name, cpu] = int(value)
    run = pmuscope.load(path)
    found = run.slices().select(["name", "cpu", "end_ns", "count"]).to_pylist()
    assert len(expected) > 8 and sorted(tuple(row.values()) for row in found) == sorted(expected)
    assert run.health.complete and run.health.slice_ns == 20_000_000


def test_a_killed_perf_leaves_a_file_that_opens(tmp_path):
    need_root()
    script = (
        "import os, time\nfor _ in range(200): bytearray(1 << 20)\ntime.sleep(0.5)\nos.kill(os.getppid(), 9)"
    )
    arguments = [
        *RECORD,
        "-e",
        "page-faults",
        "-c",
        "1",
        "--no-buffering",
        "--",
        sys.executable,
        "-S",
        "-c",
        script,
    ]
    subprocess.run(["perf", *arguments], cwd=tmp_path, check=False)
    report = pmuscope_json("report", tmp_path / "perf.data")
    assert report["totals"][0]["name"] == "page-faults" and report["totals"][0]["value"] > 100
    assert not report["health"]["complete"]
    assert "may have been killed" in command("report", tmp_path / "perf.data").stdout


def write_capture(path, *, close=True):
    header = this_machine()
    header.pmu_names, header.build_ids = {9: "hisi_ptt0_0"}, {"/bin/traced": bytes(range(20))}
    fields = abi.SAMPLE_IDENTIFIER | abi.SAMPLE_IP | abi.SAMPLE_TID | abi.SAMPLE_TIME | abi.SAMPLE_CPU
    header.add_event(abi.make_attr(type=9, sample_type=fields, sample_id_all=1, sample_period=1), [5])
    header.events[0].name = "hisi_ptt0_0//"
    writer = PerfDataWriter(create_output(path), header)
    writer.write_auxtrace_info(AuxtraceType.HISI_PTT, [9])
    writer.write_comm(Comm(7, 8, "traced"))
    writer.write_mmap(Mmap(7, 8, 0x1000, 0x2000, 0x3000, "/bin/traced"))
    writer.write_auxtrace(b"a" * 32, offset=0, idx=0, cpu=1)
    writer.write_auxtrace(b"b" * 61, offset=32, idx=0, cpu=1)
    writer.finish_round()
    if close:
        writer.close()
    return writer


def test_perf_opens_what_the_writer_wrote(tmp_path):
    write_capture(tmp_path / "perf.data")
    shown = perf(
        "script", "--header", "--show-mmap-events", "--show-task-events", cwd=tmp_path
    ).stdout.decode()
    for text in (
        "name = hisi_ptt0_0//",
        "hisi_ptt0_0 = 9",
        "traced:7/8",
        "[0x1000(0x2000) @ 0x3000",
        "r-xp /bin/traced",
    ):
        assert text in shown
    assert perf("buildid-list", cwd=tmp_path).stdout.split() == [
        bytes(range(20)).hex().encode(),
        b"/bin/traced",
    ]
    assert re.search(rb"AUXTRACE events: +2\b", perf("report", "--stats", cwd=tmp_path).stdout)


@pytest.mark.parametrize("close", [True, False])
def test_the_reader_reads_what_the_writer_wrote(close, tmp_path):
    writer = write_capture(tmp_path / "perf.data", close=close)
    with PerfData(tmp_path / "perf.data") as file:
        side_band = SideBand(file)
        aux = read_aux(file, side_band.add)
        payloads = [file.read(one["file_offset"], one["size"]) for one in aux.payloads]
    writer.close()
    assert payloads == [b"a" * 32, b"b" * 61 + bytes(3)]
    assert side_band.mmaps == [Mmap(7, 8, 0x1000, 0x2000, 0x3000, "/bin/traced", time_ns=0)]
    assert side_band.comms == [Comm(7, 8, "traced", time_ns=0)]
    assert bool(file.problems) != close
    assert file.header.build_ids == (writer.header.build_ids if close else {})
