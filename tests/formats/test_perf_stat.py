"""Reading `perf stat` output: real files from large machines, and whatever the installed perf prints."""

import collections
import json
import os
import random
import re
import subprocess

import pytest
from support import need_root, need_tool, pmuscope_json, shared_data

import pmuscope
from pmuscope.errors import EventError, FormatError, PmuscopeError

EVENTS = "task-clock,software/config=2,period=5/,cs:k"
TIMED = """\
     1.000000000,CPU0,500.25,msec,task-clock,500250000,100.00,0.500,CPUs utilized
     1.000000000,CPU0,3000,,cpu/event=0x3c,umask=0/,250000000,25.00,,
     1.000000000,CPU0,,,,,0.25,stalled cycles per insn
     2.500000000,CPU0,250.50,msec,task-clock,250500000,100.00,0.167,CPUs utilized
     2.500000000,CPU0,1000,,cpu/event=0x3c,umask=0/,750000000,50.00,,
"""


@pytest.fixture(autouse=True)
def _no_catalog(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture
def load(tmp_path):
    def from_text(text, **options):
        (tmp_path / "counts").write_text(text)
        return pmuscope.load(tmp_path / "counts", **options)

    return from_text


def totals(run, by=None):
    rows = run.totals(by).to_pylist()
    return {(row["name"], row[by]) if by else row["name"]: row["value"] for row in rows}


def perf_stat(*arguments):
    command = [need_tool("perf"), "stat", *arguments, "--", "sh", "-c", "echo hello 1,2 >&2; sleep 0.05"]
    return subprocess.run(
        command, capture_output=True, text=True, check=True, env=os.environ | {"LC_ALL": "C"}
    ).stderr


def test_two_socket_sums_match_the_columns():
    directory = shared_data("machines/perf-stat/icelake-2s")
    socket_of = dict(line.split()[:2] for line in (directory / "cpu_topo").read_text().splitlines())
    expected = collections.Counter()
    for line in (directory / "perf_result").read_text().splitlines():
        _, cpu, value, _, name, *_ = line.split("\t")
        if name != "duration_time":
            expected[name, int(socket_of[cpu[3:]])] += float(value)
    reads = "imc/event=0x04,umask=0x0f/"
    for socket in (0, 1):
        expected["ipc", socket] = expected["instructions:D", socket] / expected["cycles:D", socket]
        expected["reads", socket] = 64 * expected[reads, socket] / 10.001503519
    metrics = f"ipc,reads=64*{reads}/duration_time"
    rows = pmuscope_json("report", directory / "perf_result", "--by", "socket", "-M", metrics)["totals"]
    assert {(row["name"], row["socket"]): row["value"] for row in rows} == pytest.approx(expected, rel=1e-9)
    coverage = {row["name"]: row["coverage"] for row in rows}
    assert coverage[reads] == 1 and coverage["r00c4"] == pytest.approx(0.5, abs=0.01)


def test_a_timeline_of_160_cpus_adds_up():
    run = pmuscope.load(shared_data("machines/perf-stat/160cpu-core-only/perf_result"))
    assert len({cpu for _, cpu in totals(run, "cpu")}) == 160
    sums = run.timeline("1s").group_by("name").aggregate([("value", "sum")]).to_pydict()
    assert dict(zip(sums["name"], sums["value_sum"], strict=True)) == pytest.approx(totals(run))
    assert "lscpu -p" in run.health.notes[0]


@pytest.mark.parametrize("separator", [",", ";", "\t", " ", "|", ":", "::", ", ", "@@", "-", "/", "x"])
@pytest.mark.parametrize("options", ["", "-a -A -I 20"])
def test_any_separator(load, separator, options):
    need_root()
    text = perf_stat("-x", "\x01", "-e", EVENTS, *options.split())
    expected = collections.Counter()
    for fields in (line.split("\x01")[2 if options else 0 :] for line in text.splitlines() if "\x01" in line):
        expected[fields[2]] += float(fields[0])
    run = load(text.replace("\x01", separator))
    assert totals(run) == pytest.approx(expected) and len(expected) == 3
    assert "Lines without a count were skipped: 1, the first being line 1." in run.health.notes


@pytest.mark.parametrize("form", ["-x,", "-j"])
@pytest.mark.parametrize(
    ("options", "key"),
    [
        ("-r 2", None),
        ("-a -I 20 --summary", None),
        ("-a -A", "cpu"),
        ("-a --per-socket -I 20", "socket"),
        ("-a --per-die", "die"),
        ("-a --per-core -I 20", "core"),
        ("-a --per-node", "node"),
    ],
)
def test_every_layout_of_perf(load, form, options, key):
    need_root()
    text = perf_stat(form, "-e", "faults,software/config=3,period=5/", *options.split())
    pattern = (
        r'"counter-value" : "([\d.]+)", "unit" : "", "event" : "faults"' if form == "-j" else r"(\d+),,faults"
    )
    lines = [line for line in text.splitlines() if "summary" not in options or re.search(r"\d\.\d{9}", line)]
    expected = sum(float(value) for value in re.findall(pattern, "\n".join(lines)))
    found = totals(load(text), key)
    names = {name[0] if key else name for name in found}
    assert names == {"faults", "software/config=3,period=5/"}
    if key:
        assert all(place is not None for _, place in found)
        assert sum(value for (name, _), value in found.items() if name == "faults") == expected > 0
    else:
        assert found["faults"] == expected > 0


@pytest.mark.parametrize(
    "line",
    [
        "56,,cpu/event=1,umask=2/,a/b,300,100.00,,",
        '{"counter-value" : "56.0", "unit" : "", "event" : "cpu/event=1,umask=2/", "cgroup" : "a/b"}',
    ],
)
def test_cgroups(load, line):
    assert totals(load(line), "cgroup") == {("cpu/event=1,umask=2/", "a/b"): 56}


@pytest.mark.parametrize(
    "line",
    [
        "kworker/0:1,x-2-17,56,,cs,300,100.00,,",
        '{"thread" : "kworker/0:1,x-2-17", "counter-value" : "56.0", "unit" : "", "event" : "cs"}',
    ],
)
def test_threads(load, line):
    (row,) = load(line).totals("thread,comm").to_pylist()
    assert (row["thread"], row["comm"], row["value"]) == (17, "kworker/0:1,x-2", 56)


def test_scaling_is_undone_and_redone(load):
    run = load(TIMED)
    assert totals(run) == pytest.approx({"task-clock": 750.75, "cpu/event=0x3c,umask=0/": 4000})
    assert run.totals()["coverage"].to_pylist() == [1, 0.4]
    assert run.slices()["count"].to_pylist()[2:] == [750, 500]
    assert run.health.duration_ns == 2_500_000_000
    assert totals(run.add_metrics("cpus_utilized"))["cpus_utilized"] == pytest.approx(0.75075 / 2.5)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "# started on Mon\n\nMy title\n" + text.rstrip(),
        lambda text: re.sub(r"\.(\d{2,3}\b)", r",\1", text),
        lambda text: re.sub(r",(?!umask)", ";", text).replace(".", ","),
        lambda text: re.sub(r"(cpu/.*0/)", r'"\1"', text).replace(".00,", ",").replace("00000000,C", ",C"),
    ],
    ids=["windows", "titles", "decimal commas", "semicolons", "spreadsheet"],
)
def test_files_as_people_save_them(load, change):
    assert load(change(TIMED)).totals() == load(TIMED).totals()


def test_a_damaged_first_line_is_skipped_with_a_note(load):
    run = load(TIMED.replace("500.25", "n/a"))
    assert totals(run) == pytest.approx({"task-clock": 250.5, "cpu/event=0x3c,umask=0/": 4000})
    assert "the first being line 1" in run.health.notes[-1]


def test_missing_counts_are_null_and_repeats_stay_apart(load):
    run = load(
        "<not supported>,,cycles,0,100.00,,\n<not counted>,,r1,0,0.00,,\n5,,cs,10,100.00,,\n7,,cs,10,100.00,,\n"
    )
    rows = run.add_metrics("context_switch_rate").totals().to_pylist()
    assert [row["value"] for row in rows] == [None, None, 5, 7, None]
    assert rows[0]["note"] == "perf could not open it"
    assert "Add -e duration_time" in run.health.notes[0]


def test_bandwidth_from_scaled_values_and_separate_units(load):
    rows = [
        {"socket": f"S{socket}", "aggregate-number": 1, "counter-value": "100.0", "unit": "MiB"}
        | {"event": f"cas_count_read [uncore_imc_{unit}]", "event-runtime": 2 * 10**9, "pcnt-running": 100.0}
        for socket in range(2)
        for unit in range(3)
    ]
    run = load("\n".join(map(json.dumps, rows))).add_metrics(
        "memory_read_bandwidth", "n=source_count(cas_count_read)"
    )
    found = totals(run, "socket")
    assert found["memory_read_bandwidth", 1] == pytest.approx(300 * 2**20 / 1e6 / 2)
    assert found["n", 1] == 3


def test_merged_units_cannot_be_counted(load):
    with pytest.raises(EventError, match="--no-merge"):
        load("5,,clockticks,10,100.00,,\n").add_metrics("x=clockticks/source_count(clockticks)")


@pytest.mark.parametrize("option", ["-p", "-e"])
def test_topology_from_lscpu(load, tmp_path, option):
    (tmp_path / "counts.topology").write_bytes(subprocess.check_output([need_tool("lscpu"), option]))
    assert {socket for _, socket in totals(load(TIMED), "socket")} == {0}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TIMED + TIMED, "more than one run"),
        (
            " Performance counter stats for 'ls':\n\n  0.52 msec task-clock  #  0.5 CPUs utilized\n",
            "perf stat -x,",
        ),
    ],
    ids=["appended", "for people"],
)
def test_other_files_are_refused(load, text, message):
    with pytest.raises(FormatError, match=message):
        load(text)


def test_damaged_files_load_or_are_refused(load):
    generator = random.Random(4)
    line = '{"interval" : 1.5, "cpu" : "0", "counter-value" : "5.0", "unit" : "", "event" : "a", "event-runtime" : 5}\n'
    for _ in range(150):
        characters = list(generator.choice([TIMED, line * 2]))
        for _ in range(generator.randint(1, 6)):
            junk = generator.choice(["", ",", "\n", "9" * 30, "e999", "/", '"', "é", "-", "<not counted>"])
            characters[generator.randrange(len(characters))] = junk
        try:
            load("".join(characters), format="perf-stat").totals("cpu")
        except PmuscopeError:
            continue


def test_a_formula_gets_clocks_in_nanoseconds(tmp_path):
    (tmp_path / "perf.csv").write_text("1.25,msec,task-clock,1250000,100.00,0.5,CPUs utilized\n")
    totals = pmuscope.load(tmp_path / "perf.csv").add_metrics("ns=task-clock").totals()
    assert totals["value"].to_pylist() == pytest.approx([1.25, 1_250_000])
