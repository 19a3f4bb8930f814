"""Other people's recordings, against what perf and a plain walk found in them."""

import gzip
import json
import re

import pyarrow.compute as pc
import pytest
from support import shared_data

import pmuscope
from pmuscope.formats.perfdata.auxtrace import read_aux
from pmuscope.formats.perfdata.constants import RECORD_NAMES
from pmuscope.formats.perfdata.reader import PerfData
from pmuscope.formats.perfdata.sideband import SideBand

PROJECTS = [
    "autofdo",
    "hotspot",
    "linux-perf-data",
    "linuxtracepoints",
    "perfparser",
    "quipper",
    "simpleperf",
]


@pytest.fixture(params=PROJECTS)
def recordings(request):
    expected = json.loads(shared_data("traces/perf-data/expected.json").read_text())
    assert {name.split("/")[1] for name in expected} == set(PROJECTS)
    return {
        shared_data(f"traces/{name}"): one for name, one in expected.items() if f"/{request.param}/" in name
    }


def rows(table, *columns):
    return [tuple(row) for row in table[list(columns)].tolist()]


def test_headers_records_and_aux(recordings):
    for path, expected in recordings.items():
        with PerfData(path) as file:
            aux = read_aux(file, SideBand(file).add)
        header = file.header
        assert not file.problems, path
        assert (header.arch, file.pipe, len(header.events)) == tuple(
            expected[key] for key in ("arch", "pipe", "events")
        )
        assert header.events[0].attr.size == expected["attr_size"], path
        counts = {RECORD_NAMES.get(kind, str(kind)): count for kind, count in file.record_counts.items()}
        assert counts == (expected["records"] or {key: expected["report_stats"][key] for key in counts}), path
        if "auxtrace_type" in expected:
            assert (aux.info.type, list(map(hex, aux.info.words))) == (
                expected["auxtrace_type"],
                expected["auxtrace_priv"],
            )
            assert rows(aux.aux, "offset", "size", "flags") == [
                tuple(one.values()) for one in expected["aux"]
            ]
            assert len(aux.itrace_starts) == counts["ITRACE_START"]
            assert len(aux.hw_ids) == counts.get("AUX_OUTPUT_HW_ID", 0)
            aux.payloads["file_offset"] -= 48  # the record's, not its payload's
            found = rows(aux.payloads, "file_offset", "size", "offset", "idx", "tid", "cpu")
            assert found == [tuple(one.values()) for one in expected["auxtrace"]]


def test_samples_and_their_totals(recordings):
    for path, expected in recordings.items():
        samples = pmuscope.read_samples(path)
        if expected["oracle"]:
            assert samples.num_rows == expected["script_samples"], path
            assert hex(sum(samples["ip"].to_pylist()) % 2**64) == expected["ip_sum_mod_2_64"], path
        else:
            assert samples.num_rows == expected["records"].get("SAMPLE", 0), path
        run = pmuscope.load(path)
        totals = {row["name"]: row["value"] for row in run.totals().to_pylist() if row["value"]}
        sums = samples.group_by("name").aggregate([("period", "sum")]).to_pylist()
        assert totals == {row["name"]: row["period_sum"] for row in sums if row["period_sum"]}, path
        assert run.health.complete
        timeline = run.timeline(f"{run.health.duration_ns // 20 + 1}ns")
        assert (pc.sum(timeline["value"]).as_py() or 0) == pytest.approx(sum(totals.values())), path


def test_every_field_matches_quippers_dump():
    """quipper marks unmapped addresses in a chain with their top bit, so that bit is not compared."""
    path = shared_data("traces/perf-data/quipper/perf.data.callgraph-3.8")
    text = gzip.decompress(path.with_name(f"{path.name}.pb_text.gz").read_bytes()).decode()
    expected = []
    for body in re.findall(r"sample_event \{(.*?)\}", text, re.S):
        fields = {name: int(value) for name, value in re.findall(r"(\w+): (\d+)", body)}
        entries = map(int, re.findall(r"callchain: (\d+)", body))
        chain = [address % 2**63 for address in entries if address < 2**64 - 4095]
        expected.append(
            [*(fields[name] for name in ("sample_time_ns", "cpu", "pid", "tid", "ip", "period")), chain]
        )
    rows = (row.values() for row in pmuscope.read_samples(path).drop_columns("name").to_pylist())
    found = [[*fields, [address % 2**63 for address in chain]] for *fields, chain in rows]
    assert len(found) > 1000 and sorted(found) == sorted(expected)


def test_topology_and_pmus_of_a_large_machine():
    run = pmuscope.load(shared_data("machines/perf-data/perf.data.weight_struct"))
    topology = run.layout.topology
    assert len(topology) == 112 and len({keys["core"] for keys in topology.values()}) == 56
    assert {(keys["socket"], keys["node"]) for keys in topology.values()} == {(0, 0), (1, 1)}
    assert set(run.totals(by="pmu")["pmu"].to_pylist()) <= {"cpu", None}
