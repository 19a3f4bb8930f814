"""Several recordings as one: their names, their clock, and the dataset."""

import os
import subprocess

import duckdb
import numpy as np
import pytest
from made_up_runs import WALL_NS, write_counts, write_regions
from support import COMMAND, pmuscope, pmuscope_json

from pmuscope import PmuscopeError, load
from pmuscope.recording.naming import Rank, fill_name, rank_of

MS = 10**6
HOST = os.uname().nodename


@pytest.fixture
def fleet(tmp_path):
    """The second host starts 700 ms later, on a monotonic clock of its own, and lists its events the other way."""
    ones = np.ones((2, 1000))
    write_counts(tmp_path / "run-a.pmu", {"cycles": ones, "misses": 2 * ones}, host="a")
    counts = {"only here": ones, "misses": 20 * ones, "cycles": 10 * ones}
    write_counts(tmp_path / "run-b.pmu", counts, host="../b = 1", wall_ns=WALL_NS + 700 * MS)
    return [tmp_path / "run-a.pmu", tmp_path / "run-b.pmu"]


def values(table, *keys):
    return {tuple(row[key] for key in ("name", *keys)): row["value"] for row in table.to_pylist()}


def test_events_add_up_by_name_and_part_by_host(fleet):
    run = load(fleet)
    assert values(run.totals()) == {("cycles",): 22_000, ("misses",): 44_000, ("only here",): 2000}
    assert values(run.totals("host,cpu"), "host", "cpu")["cycles", "../b = 1", 1] == 10_000
    assert ("only here", "a") not in values(run.totals("host"), "host")
    assert (run.health.duration_ns, run.health.slices_delivered, run.health.complete) == (
        1700 * MS,
        4000,
        True,
    )
    assert any("together for only 300 ms" in note for note in run.health.notes)


def test_the_timeline_is_on_wall_clock_time(fleet):
    rows = load(reversed(fleet)).timeline("100ms").to_pylist()
    assert [row["value"] for row in rows if row["name"] == "cycles"] == [200] * 7 + [2200] * 3 + [2000] * 7
    rows = load(fleet).timeline("100ms", by="host").to_pylist()
    assert [row["value"] for row in rows if (row["name"], row["host"]) == ("cycles", "a")] == [200] * 10 + [
        None
    ] * 7


def test_globs_templates_and_repeated_names(fleet, tmp_path):
    expected = load(fleet).totals("host")
    for names in (tmp_path / "run-*.pmu", tmp_path / "run-{host}.pmu", [*fleet, tmp_path / "run-a.pmu"]):
        assert load(names).totals("host") == expected
    with pytest.raises(PmuscopeError, match="No file matches"):
        load(tmp_path / "other-*.pmu")
    with pytest.raises(PmuscopeError, match="list of files is empty"):
        load([])
    assert load(fleet[0].rename(tmp_path / "[odd].pmu")).health.complete


def test_the_report_takes_many_files_and_metrics(fleet):
    report = pmuscope_json("report", *fleet, "--by", "host", "-M", "ratio=misses / cycles")
    assert [(row["host"], row["value"]) for row in report["totals"] if row["name"] == "ratio"] == [
        ("../b = 1", 2),
        ("a", 2),
    ]


def test_doubtful_files_are_named(fleet, tmp_path):
    again = write_counts(tmp_path / "again.pmu", {"cycles": np.ones(10)}, host="a", wall_ns=WALL_NS + MS)
    timeless = write_counts(tmp_path / "timeless.pmu", {"cycles": np.ones(10)}, host="c", wall_ns=None)
    fleet[1].write_bytes(fleet[1].read_bytes()[:-200])
    health = load([*fleet, again, timeless]).health
    notes = "\n".join(health.notes)
    assert not health.complete
    assert "run-b.pmu: The source ends early" in notes
    assert "timeless.pmu: There is no wall-clock time" in notes
    assert "on the CPUs of a at once" in notes


def test_the_dataset_has_a_partition_for_each_host(fleet, tmp_path):
    out = tmp_path / "dataset"
    pmuscope("export", *fleet, "-o", f"{out}/", "-I", "100ms")
    assert sorted(os.listdir(out)) == ["host=..%2Fb%20%3D%201", "host=a"]
    sql = f"""select host, sum(value), min(time_ns), epoch_ns(min(wall_time)) from read_parquet('{out}/*/*.parquet')
              where name = 'cycles' and value is not null group by host order by host"""
    assert duckdb.sql(sql).fetchall() == [
        ("../b = 1", 20_000, 700 * MS, WALL_NS + 700 * MS),
        ("a", 2000, 0, WALL_NS),
    ]

    assert "--force" in pmuscope("export", fleet[0], "-o", out, status=2).stderr
    pmuscope("export", fleet[0], "-o", out, "--force", "--slices")
    assert duckdb.sql(f"select host, sum(count) from '{out}/*/*.parquet' group by 1").fetchall() == [
        ("a", 6000)
    ]


def test_names_for_ranks():
    assert rank_of({"SLURM_PROCID": "9", "SLURM_LOCALID": "1", "RANK": "high"}) == Rank(9, 1)
    assert rank_of(
        {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "PMI_RANK": "5", "MPI_LOCALRANKID": "2"}
    ) == Rank(5, 2)
    assert fill_name("run-{host}.pmu", Rank(8, 0)) == f"run-{HOST}.pmu"
    assert fill_name("run-{host}.pmu", Rank(9, 1)) == f"run-{HOST}-rank9.pmu"
    assert fill_name("{rank}-{pid}-{other}", Rank(0, 0)) == f"0-{os.getpid()}-{{other}}"
    assert fill_name("run.pmu", Rank(9, 1)) == "run.pmu"
    with pytest.raises(PmuscopeError, match="no launcher"):
        fill_name("run-{rank}.pmu", None)


def test_ranks_on_one_host_record_side_by_side(tmp_path):
    def start(rank):
        environment = os.environ | dict.fromkeys(
            ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"), str(rank)
        )
        program = f"b = b'x' * {(rank + 1) * 40_000_000}"
        arguments = ["record", "-e", "page-faults", "-o", "run-{host}.pmu", "--", COMMAND[0], "-c", program]
        return subprocess.Popen([*COMMAND, *arguments], cwd=tmp_path, env=environment)

    assert [process.wait() for process in [start(0), start(1)]] == [0, 0]
    names = [f"run-{HOST}.pmu", f"run-{HOST}-rank1.pmu"]
    assert sorted(os.listdir(tmp_path)) == sorted(names)
    alone = [load(tmp_path / name).totals()["value"][0].as_py() for name in names]
    for key in ("rank", "host,rank"):
        rows = pmuscope_json("report", "run-*.pmu", "--by", key, cwd=tmp_path)["totals"]
        assert [(row["rank"], row["value"]) for row in rows] == list(enumerate(alone))
    together = load(tmp_path / "run-*.pmu")
    assert sum(together.totals("thread")["value"].to_pylist()) == sum(alone)
    assert not any("more than once" in note for note in together.health.notes)


def test_raw_slices_of_unlike_hosts_have_the_same_columns(fleet, tmp_path):
    regions, out = write_regions(tmp_path / "regions.pmu"), tmp_path / "dataset"
    pmuscope("export", fleet[0], regions, "-o", f"{out}/", "--slices")
    sql = f"select host, count(region) > 0, count(core) > 0 from '{out}/*/*.parquet' group by 1"
    assert set(duckdb.sql(sql).fetchall()) == {("a", False, True), (HOST, True, False)}


def test_a_recording_without_slices_is_an_empty_dataset(tmp_path):
    pmuscope("export", write_regions(tmp_path / "run.pmu", 0), "-o", f"{tmp_path}/out/", "--slices")
    assert duckdb.sql(f"select count(*) from '{tmp_path}/out/*/*.parquet'").fetchall() == [(0,)]


@pytest.mark.parametrize("stranger", ["notes.txt", "host=a/notes.txt"])
def test_a_refused_dataset_keeps_the_earlier_one(fleet, tmp_path, stranger):
    out = tmp_path / "dataset"
    pmuscope("export", *fleet, "-o", f"{out}/", "--totals")
    (out / stranger).write_text("mine")
    before = sorted(out.rglob("*"))
    assert "already holds" in pmuscope("export", *fleet, "-o", out, "--force", status=2).stderr
    assert sorted(out.rglob("*")) == before


def test_a_dataset_that_fails_leaves_no_hosts(fleet, tmp_path):
    too_long = write_counts(tmp_path / "long.pmu", {"cycles": [1]}, host="z" * 300)
    assert "too long" in pmuscope("export", *fleet, too_long, "-o", f"{tmp_path}/out/", status=2).stderr
    assert os.listdir(tmp_path / "out") == []
