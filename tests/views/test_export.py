"""Parquet and CSV, read back by DuckDB and by Python's csv module."""

import csv
import json
import os
import resource

import duckdb
import numpy as np
import pytest
from made_up_runs import WALL_NS, write_counts
from support import pmuscope

from pmuscope import load
from pmuscope.recording.layout import MetricInfo

RANDOM = np.random.default_rng(9)
COUNTS = {
    "cycles": RANDOM.integers(1, 10**7, (8, 1200)),
    "instructions": RANDOM.integers(0, 10**7, (8, 1200)),
}


def fill_up_early():
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))


@pytest.fixture
def recording(tmp_path):
    return write_counts(tmp_path / "run.pmu", COUNTS, metrics=[MetricInfo("ipc", "instructions / cycles")])


def query(sql, *parameters):
    return duckdb.execute(sql, [str(one) for one in parameters]).fetchall()


@pytest.mark.parametrize(("name", "reader"), [("out.parquet", "read_parquet"), ("out.csv", "read_csv")])
def test_every_slice_is_there_by_default(recording, tmp_path, name, reader):
    pmuscope("export", recording, "-o", tmp_path / name)
    rows = query(f"select time_ns, value, coverage from {reader}(?) where name = 'cycles'", tmp_path / name)
    assert rows == [(at * 10**6, count, 1) for at, count in enumerate(COUNTS["cycles"].sum(axis=0))]


def test_rows_are_those_of_the_library(recording, tmp_path):
    out = tmp_path / "out.parquet"
    pmuscope("export", recording, "-o", out, "-I", "100", "--by", "socket", "-M", "cpi")
    expected = load(recording).add_metrics("cpi").timeline("100ms", by="socket")
    rows = query(f"select {', '.join(expected.column_names)} from read_parquet(?)", out)
    assert rows == [tuple(row.values()) for row in expected.to_pylist()]
    [(text,)] = query("select decode(value) from parquet_kv_metadata(?) where decode(key) = 'pmuscope'", out)
    described = json.loads(text)
    assert (described["wall_start_ns"], described["interval_ns"]) == (WALL_NS, 10**8)
    assert described["health"]["complete"]


def test_totals_and_raw_slices(recording, tmp_path):
    out = tmp_path / "out.parquet"
    pmuscope("export", recording, "-o", out, "--totals", "--by", "cpu")
    expected = list(enumerate(COUNTS["cycles"].sum(axis=1)))
    assert query("select cpu, value from read_parquet(?) where name = 'cycles'", out) == expected
    pmuscope("export", recording, "-o", out, "--slices")
    assert (
        query("select cpu, sum(count) from read_parquet(?) where name = 'cycles' group by 1 order by 1", out)
        == expected
    )


@pytest.mark.parametrize(("name", "reader"), [("out.parquet", "read_parquet"), ("out.csv", "read_csv")])
def test_a_gap_is_null(tmp_path, name, reader):
    path = write_counts(tmp_path / "run.pmu", {"cycles": np.ones(100)}, offline=range(40, 60))
    pmuscope("export", path, "-o", tmp_path / name, "-I", "10ms")
    rows = query(f"select value, coverage from {reader}(?)", tmp_path / name)
    assert rows == [(10, 1)] * 4 + [(None, 0)] * 2 + [(10, 1)] * 4


@pytest.mark.parametrize("rows", [["--by", "host"], ["--totals", "--by", "host"], ["--slices"]])
def test_csv_cells_are_never_formulas(tmp_path, rows):
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", "  =1"]
    harmless = ['a,"b"\nc', "µops", "a=b"]
    path = write_counts(tmp_path / "run.pmu", {name: [5] for name in formulas + harmless}, host="=host")
    pmuscope("export", path, "-o", tmp_path / "out.csv", *rows, env=os.environ | {"LC_ALL": "de_DE.UTF-8"})
    with open(tmp_path / "out.csv", newline="", encoding="utf-8") as file:
        read = list(csv.DictReader(file))
    assert [row["name"] for row in read] == [f"'{name}" for name in formulas] + harmless
    assert {row.get("host", "'=host") for row in read} == {"'=host"}


def test_csv_on_standard_output_has_plain_numbers(recording):
    text = pmuscope("export", recording, "-o", "-", "--totals").stdout
    values = {row["name"]: float(row["value"]) for row in csv.DictReader(text.splitlines())}
    assert values["cycles"] == COUNTS["cycles"].sum()
    assert values["ipc"] == pytest.approx(COUNTS["instructions"].sum() / COUNTS["cycles"].sum(), rel=1e-12)


def test_a_cut_off_recording_is_exported_with_a_warning(recording, tmp_path):
    recording.write_bytes(recording.read_bytes()[: recording.stat().st_size * 2 // 3])
    assert "ends early" in pmuscope("export", recording, "-o", tmp_path / "out.parquet").stderr
    assert query("select count(*) from read_parquet(?)", tmp_path / "out.parquet")[0][0] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "out.xlsx"], "End it with .parquet, .csv, .pftrace"),
        (["-o", "out.html"], "pmuscope report --html"),
        (["-o", "run.pmu", "--to", "csv"], "run.pmu is the file to be read"),
        (["-o", "out.csv", "--by", "sockt"], "Did you mean socket?"),
        (["-o", "out.csv", "--slices", "--by", "cpu"], "Leave out --by"),
        (["-o", "out.pftrace", "--totals"], "is a timeline"),
        (["-o", "out.csv", "-I", "1ns"], "Choose a longer interval"),
        (["-o", "absent/out.csv"], "No such file or directory"),
        (["-o", "."], "already holds run.pmu"),
    ],
)
def test_mistakes_are_explained_and_write_nothing(recording, tmp_path, arguments, message):
    before = recording.read_bytes()
    assert message in pmuscope("export", *arguments, cwd=tmp_path, status=2).stderr
    assert os.listdir(tmp_path) == ["run.pmu"]
    assert recording.read_bytes() == before


def test_another_recording_is_not_overwritten(recording, tmp_path):
    other = write_counts(tmp_path / "other.pmu", {"cycles": [1]})
    pmuscope("export", recording, "-o", other, "--to", "csv")
    assert load(f"{other}.old").totals()["value"].to_pylist() == [1]


@pytest.mark.parametrize("name", ["out.parquet", "out.csv", "out.pftrace"])
def test_an_export_that_fails_leaves_no_file(recording, tmp_path, name):
    done = pmuscope("export", recording, "-o", tmp_path / name, status=2, preexec_fn=fill_up_early)
    assert "File too large" in done.stderr
    assert os.listdir(tmp_path) == ["run.pmu"]


def test_only_a_whole_export_replaces_an_earlier_one(recording, tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("earlier")
    pmuscope("export", recording, "-o", path, status=2, preexec_fn=fill_up_early)
    assert path.read_text() == "earlier"
    pmuscope("export", recording, "-o", path)
    assert "cycles" in path.read_text()
    assert sorted(os.listdir(tmp_path)) == ["out.csv", "run.pmu"]
