"""Decoding recorded PMCU streams, and planning a run on a copy of a machine's sysfs."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from formats.perf_files import Builder, pmcu_perf_data, pmcu_stream
from support import pmuscope as command
from support import pmuscope_json, shared_data

import pmuscope
from pmuscope.analysis import totals
from pmuscope.cli.main import main
from pmuscope.formats import pmcu
from pmuscope.recording.layout import HeldSource

MS = 1_000_000


def random_stream(events=19, cpus=24, samples=9, *, compatible=False, seed=0, **options):
    chance = np.random.default_rng(seed)
    counters = 5 if compatible else 8
    counts = chance.integers(1 << 40, size=(samples, events, cpus))
    cycles, contexts = chance.integers(1, 6, size=(2, samples, -(-events // counters), cpus))
    cycles = None if compatible else cycles
    data = pmcu_stream(range(0x10, 0x10 + events), counts, cycles, contexts, counters=counters, **options)
    return data, counts, cycles, contexts


@pytest.fixture
def raw(tmp_path):
    def load(data, **options):
        (tmp_path / "stream").write_bytes(data)
        return pmuscope.load(tmp_path / "stream", format="pmcu", **options)

    return load


def observed(run):
    rows = run.slices().to_pylist()
    return {(row["name"], row["cpu"], row["end_ns"]): row["count"] for row in rows if row["running_ns"]}


def test_the_published_sample():
    run = pmuscope.load(shared_data("machines/pmcu/rfc-example-first-sample.bin"), format="pmcu")
    rows = run.totals(by="cpu").to_pylist()
    assert {(row["name"], row["cpu"]): row["value"] for row in rows if row["value"]} == {
        ("r10", 5): 1,
        ("r11", 4): 0xD614,
        ("r11", 5): 0x46B,
        ("r12", 4): 0xF4,
        ("r12", 5): 3,
        ("r13", 4): 0xF4,
        ("r13", 5): 4,
        **{("cycles", cpu): 0xD614 for cpu in (0, 1, 4, 5)},
    }
    assert {row["quality"] for row in rows} == {"exact"}
    by_pid = {row["pid"]: row["value"] for row in run.totals(by="pid").to_pylist() if row["name"] == "r11"}
    assert by_pid == {0: 0, 0xBA: 0, 0x195: 0xD614, 0x56FC: 0x46B, 0x56FE: 0}


def test_the_dump_is_the_published_one():
    sample = shared_data("machines/pmcu/rfc-example-first-sample.bin")
    published = sample.with_name("rfc-example-dump.txt").read_text()
    of_one_sample = published.replace("0x9630", "0x1b0").replace("0x9600", "0x180")
    assert command("report", "--format", "pmcu", "--dump", sample).stdout == of_one_sample


@pytest.mark.parametrize(
    ("events", "cpus", "compatible", "chunk_bytes"),
    [
        (1, 8, False, 1024),
        (19, 24, False, 16384),
        (19, 16, True, 4096),
        (240, 32, False, 1 << 18),
        (8, 8, False, 1280),
    ],
)
def test_every_count_lands_on_its_event_cpu_and_time(events, cpus, compatible, chunk_bytes, raw, monkeypatch):
    monkeypatch.setattr(pmcu, "WINDOW_BYTES", 30_000)
    data, counts, cycles, _ = random_stream(events, cpus, 7, compatible=compatible, chunk_bytes=chunk_bytes)
    counters = 5 if compatible else 8
    turns = -(-events // counters)
    expected = {
        (f"r{0x10 + event:x}", cpu, (sample * turns + event // counters + 1) * 2 * MS): count
        for (sample, event, cpu), count in np.ndenumerate(counts)
    }
    for (sample, turn, cpu), count in () if compatible else np.ndenumerate(cycles):
        expected["cycles", cpu, (sample * turns + turn + 1) * 2 * MS] = count
    run = raw(data, slice="2ms")
    assert observed(run) == expected
    assert run.health.complete and (run.health.slice_ns, run.health.revisit_ns) == (2 * MS, 2 * MS * turns)


def test_rotated_events_are_estimates_and_cycles_are_exact(raw):
    counts = np.full((40, 24, 8), 100)
    run = raw(pmcu_stream(range(24), counts, np.full((40, 3, 8), 7)), slice=1)
    rows = run.totals().to_pylist()
    assert [(row["value"], row["coverage"]) for row in rows[:-1]] == [pytest.approx((96_000, 1 / 3))] * 24
    assert (rows[-1]["name"], rows[-1]["value"], rows[-1]["quality"]) == ("cycles", 7 * 120 * 8, "exact")
    timeline = [row["value"] for row in run.timeline("10ms").to_pylist() if row["name"] == "r17"]
    assert timeline == pytest.approx([8000] * 12)
    assert run.add_metrics("ratio=r1/cycles").totals()["value"][-1].as_py() == pytest.approx(100 / 7)


def test_counts_go_to_the_context_id_of_their_subsample(raw):
    data, counts, _, contexts = random_stream(events=8)
    rows = raw(data).totals(by="pid").to_pylist()
    expected = {pid: counts[:, 3][contexts[:, 0] == pid].sum() for pid in range(1, 6)}
    assert {row["pid"]: row["value"] for row in rows if row["name"] == "r13"} == expected


def test_the_dump_gives_each_words_place_in_the_stream(tmp_path):
    data, counts, _, _ = random_stream(chunk_bytes=16384)
    (tmp_path / "stream").write_bytes(data)
    lines = command("report", "--format", "pmcu", "--dump", tmp_path / "stream").stdout.splitlines()
    words = [line.split() for line in lines if line.endswith("Event 0019 CPU 17")]
    assert [int(word[2], 16) for word in words] == counts[:, 9, 17].tolist()
    assert [np.frombuffer(data, "<u8", 1, int(word[1][:-1], 16))[0] for word in words] == counts[
        :, 9, 17
    ].tolist()


def test_a_cut_stream_gives_its_whole_subsamples(raw):
    data, _, _, _ = random_stream(cpus=8, samples=4, chunk_bytes=4096)
    whole = observed(raw(data))
    for size in range(130, len(data), 211):
        run = raw(data[:size])
        assert observed(run) == {
            key: count for key, count in whole.items() if key[2] <= run.health.duration_ns
        }
        in_gap = 128 + 2 * 1920 <= size <= 4096
        assert run.health.complete == in_gap
    assert run.health.duration_ns == 11 * 3 * MS


def test_a_header_alone_gives_nulls_and_the_reason(raw):
    run = raw(random_stream()[0][:128])
    assert set(run.totals()["value"].to_pylist()) == {None}
    assert "Stopping the unit early" in run.health.notes[0]


@pytest.mark.parametrize(
    ("word", "cause"),
    list(enumerate(["chunks of 9", "9 counters", "9 CPUs", "mode 9", "9 bytes", "in 9 sets"])),
)
def test_a_header_that_contradicts_itself_is_refused(word, cause, raw):
    data = bytearray(random_stream()[0])
    data[4 * word : 4 * word + 4] = (9).to_bytes(4, "little")
    with pytest.raises(pmuscope.FormatError, match=f"does not hold a PMCU stream.*{cause}"):
        raw(data)


@pytest.mark.parametrize("mode", [Builder.stored, Builder.piped])
def test_perf_data_is_joined_by_offset_and_knows_its_period(mode, raw, tmp_path):
    data, _, _, _ = random_stream(chunk_bytes=16384)
    (tmp_path / "perf.data").write_bytes(mode(pmcu_perf_data(data, cuts=(0, 44, 5004, 16384))))
    run = pmuscope.load(tmp_path / "perf.data")
    assert observed(run) == observed(raw(data, slice=5))
    assert set(run.totals(by="pmu")["pmu"].to_pylist()) == {"hisi_pmcu_sccl3"}
    dumped = command("report", "--dump", tmp_path / "perf.data").stdout
    assert dumped.endswith(command("report", "--dump", "--format", "pmcu", tmp_path / "stream").stdout)


def test_another_pmu_with_the_same_auxtrace_type_is_no_pmcu(tmp_path):
    (tmp_path / "perf.data").write_bytes(pmcu_perf_data(random_stream()[0], "vpa_dtl").stored())
    assert pmuscope.load(tmp_path / "perf.data").totals()["value"].to_pylist() == [None]


def test_perf_data_with_a_hole_or_without_its_end(tmp_path):
    data, _, _, _ = random_stream()
    for content, samples in (
        (pmcu_perf_data(data, cuts=(0, 12000, 20000), skip=12000).stored(), 2),
        (pmcu_perf_data(data).stored()[:-100], 9),
    ):
        (tmp_path / "perf.data").write_bytes(content)
        health = pmuscope.load(tmp_path / "perf.data").health
        assert not health.complete and health.duration_ns == samples * 15 * MS


@pytest.fixture
def sysfs(tmp_path):
    pmus = "bus/event_source/devices"
    files = {"devices/system/cpu/online": "0-15", f"{pmus}/armv8_pmuv3_0/type": "8"}
    files |= {f"{pmus}/armv8_pmuv3_0/cpus": "0-15", f"{pmus}/armv8_pmuv3_0/format/event": "config:0-15"}
    files[f"{pmus}/armv8_pmuv3_0/events/l2d_cache"] = "event=0x0016"
    for number, (die, cpus) in enumerate({1: "0-7", 3: "8-15"}.items(), 20):
        own = {"type": number, "cpumask": 0, "monitored_cpus": cpus}
        files |= {f"{pmus}/hisi_pmcu_sccl{die}/{name}": text for name, text in own.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    return ["--engine", "pmcu", "--sysfs", tmp_path]


def raw_names(count):
    return ",".join(f"r{0x100 + number:x}" for number in range(count))


def test_a_plan_has_30_sets_for_each_die(sysfs):
    plan = pmuscope_json("plan", *sysfs, "-a", "-e", raw_names(240))
    assert (plan["slice_ns"], plan["revisit_ns"], len(plan["sets"])) == (MS, 30 * MS, 60)


def test_a_plan_keeps_a_group_in_one_subsample(sysfs):
    events = f"{raw_names(7)},{{l2d_cache,instructions}},cycles"
    sets = pmuscope_json("plan", *sysfs, "-C", 9, "--slice", 5, "-e", events)["sets"]
    ids = [{event["config"] for event in one["events"]} for one in sets]
    assert {one["pmu"] for one in sets} == {"hisi_pmcu_sccl3"} and len(ids) == 2
    assert any(some >= {0x16, 0x08} for some in ids) and all(0x11 in some for some in ids)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["-e", raw_names(241)], "at most 240 events, and these are 241"),
        ([], "has nothing to count"),
        (["-e", "page-faults"], "core events only"),
        (["-e", "r11:u"], "cannot have modifiers"),
        (["-e", "r12345"], "no 16-bit id"),
        (["-e", "r11", "--slice", "500us"], "in whole milliseconds"),
        (["-e", "r11", "-G", "batch"], "counts whole CPUs"),
    ],
)
def test_what_the_driver_would_get_wrong_is_refused(options, cause, sysfs):
    assert cause in command("plan", *sysfs, *options, status=2).stderr


def test_a_machine_without_the_unit_says_so(tmp_path):
    (tmp_path / "bus").mkdir()
    assert (
        "no hisi_pmcu PMU"
        in command("plan", "--engine", "pmcu", "--sysfs", tmp_path, "-e", "r11", status=2).stderr
    )


def test_a_large_stream_is_split_by_thread_only_on_request(raw, monkeypatch):
    data = random_stream()[0]
    expected = raw(data).totals(by="pid"), raw(data).timeline("9ms", by="pid")
    monkeypatch.setattr(pmcu, "ALWAYS_SPLIT_BYTES", 0)
    run = raw(data)
    assert len(run.layout.channels) == 24
    assert (run.totals(by="pid"), raw(data).timeline("9ms", by="pid")) == expected


def test_even_turns_get_the_estimates_of_any_others(raw, monkeypatch):
    monkeypatch.setattr(pmcu, "WINDOW_BYTES", 30_000)
    run = raw(random_stream(samples=30)[0])
    blocks = [block.take(np.arange(len(block))) for block in run.source.blocks()]  # with no constant columns
    plain = pmuscope.Run(HeldSource(run.layout, run.health, blocks))
    for ours, theirs in ((run.totals("cpu"), plain.totals("cpu")), (run.timeline(4), plain.timeline(4))):
        for column in ("value", "low", "high", "coverage"):
            assert ours[column].to_pylist() == pytest.approx(theirs[column].to_pylist(), rel=1e-9)


def test_large_streams_keep_their_pids_when_merged_or_exported(raw, tmp_path, monkeypatch):
    data = random_stream()[0]
    alone = raw(data).totals("pid")
    (tmp_path / "other").write_bytes(data)
    monkeypatch.setattr(pmcu, "ALWAYS_SPLIT_BYTES", 0)
    both = pmuscope.load([tmp_path / "stream", tmp_path / "other"], format="pmcu")
    assert "pid" not in both.slices().column_names
    assert both.totals("pid")["pid"] == alone["pid"]
    assert both.totals("pid")["value"].to_numpy() == pytest.approx(2 * alone["value"].to_numpy())
    options = ["--format", "pmcu", "--by", "pid", "--totals", "-o", f"{tmp_path}/set/"]
    assert main(["export", str(tmp_path / "stream"), *options]) == 0
    assert pq.read_table(tmp_path / "set")["pid"] == alone["pid"]


def test_totals_are_the_same_when_worked_out_a_few_events_at_a_time(raw, monkeypatch):
    run = raw(random_stream()[0]).add_metrics("share=r10/r22")
    expected = run.totals("pid")
    monkeypatch.setattr(totals, "_PARTS_AT_ONCE", 3 * len(run.layout.channels))
    assert run.totals("pid") == expected
