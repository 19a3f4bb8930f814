import contextlib
import struct
import subprocess
import sys

import numpy as np
import pytest
from gpu import oa_files
from gpu.oa_files import CHIPS, CPU_START_NS, TIMER, TRIGGER, VALID, correlation, half_busy, record, samples
from gpu.results import rows, totals, totals_by
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import pmuscope as command
from support import pmuscope_json, shared_data

import pmuscope
from pmuscope.gpu.intel import recording, slicer
from pmuscope.gpu.intel.metric_sets import catalog_sets
from pmuscope.recording.layout import HeldSource
from pmuscope.recording.slices import Flag

pytestmark = pytest.mark.usefixtures("catalog")
SKL = CHIPS["sklgt2"]
UUID = "07b25942-d9fd-4fce-bd58-e29abd66b7de"
MS = SKL.hz // 1000


def load(tmp_path, body, ticks, chip=SKL, **identity):
    identity = identity or {"uuid": UUID}
    return pmuscope.load(
        oa_files.write(tmp_path / "oa", chip, body, int(ticks[0]), int(ticks[-1]), **identity)
    )


def with_loss(kind, ticks, at):
    reports = half_busy(ticks, SKL.hz)
    return samples(reports[:at]) + record(kind) + samples(reports[at:])


# For each format: its ids, its size, and each counter's low offset, width and high offset.
B_AND_C = {f"{bank}{i}": (at + 4 * i, 32, 0) for bank, at in (("B", 192), ("C", 224)) for i in range(8)}
CLOCK_32, CLOCK_64 = {"GPU_CLOCK": (12, 32, 0)}, {"GPU_CLOCK": (24, 64, 28)}
A32 = {f"A{i}": (16 + 4 * i, 40 if i < 32 else 32, 160 + i) for i in range(36)} | B_AND_C | CLOCK_32
A24 = {f"A{i}": (16 + 4 * i, 40 if 4 <= i < 24 or 28 <= i < 32 else 32, 160 + i) for i in range(37)}
A24 |= {"A37": (184, 32, 0)} | B_AND_C | CLOCK_32
MPEC = {f"{'ABC'[i // 8]}{i % 8}": (32 + 4 * i, 32, 0) for i in range(24)} | CLOCK_64
PEC = {f"PEC{i}": (32 + 8 * i, 64, 36 + 8 * i) for i in range(64)} | CLOCK_64
A45 = {f"A{i}": (12 + 4 * i, 32, 0) for i in range(45)} | B_AND_C
LAYOUTS = [("i915", 5, 256, A45), ("i915", 10, 256, A32), ("i915", 12, 256, A24), ("i915", 14, 128, MPEC)]
LAYOUTS += [("xe", 4, 256, A32), ("xe", 6, 256, A24), ("xe", 10, 128, MPEC), ("xe", 11, 576, PEC)]


@pytest.mark.parametrize(("driver", "format_id", "size", "counters"), LAYOUTS)
def test_every_counter_of_every_format_wraps_at_its_width(driver, format_id, size, counters, tmp_path):
    random, count = np.random.default_rng(format_id), 40
    reports, expected = np.zeros((count, size), np.uint8), {}
    ticks = (1 << 32) - 5 * MS + MS * np.arange(count)
    time_at, time_bytes = (4, 4) if size == 256 else (8, 8)
    reports[:, time_at : time_at + time_bytes] = ticks[:, None].view(np.uint8)[:, :time_bytes]
    for name, (low, bits, high) in counters.items():
        steps = random.integers(0, 1 << min(bits, 45), count, np.uint64) >> random.choice(
            [0, 20], count
        ).astype(np.uint64)
        values = (np.cumsum(steps) - np.uint64(int(steps[:3].sum())))[:, None].view(np.uint8)
        reports[:, low : low + 4] = values[:, :4]
        reports[:, high : high + (bits - 32) // 8] = values[:, 4 : bits // 8]
        expected[f"oa/{name}/"] = int(steps[1:].sum())
    chip = SKL._replace(pci_id=0xFFFF, format_id=format_id, driver=driver)
    chip = chip._replace(hz=chip.hz // 2) if counters is A24 else chip  # its reports tick twice as fast
    run = load(
        tmp_path, samples(reports.view(np.uint32)), ticks // (SKL.hz // chip.hz), chip, set_name="Unknown"
    )
    found = totals(run)
    assert {name: found[name] for name in expected} == expected
    assert found["GpuTime"] == run.health.duration_ns == (count - 1) * 10**6
    assert "catalog add" in run.health.notes[0]


def test_results_do_not_depend_on_where_the_file_is_cut_into_chunks(tmp_path, monkeypatch):
    ticks = MS * np.arange(1, 60)
    reports = half_busy(
        ticks, SKL.hz, context=np.arange(59) // 7, first_word=VALID | TIMER << np.arange(59) % 9 // 8
    )
    body = samples(reports[:20]) + record(2) + samples(reports[20:41]) + record(3) + samples(reports[41:])
    found = []
    for size in (1 << 20, 264, 272, 1000):
        monkeypatch.setattr(recording, "_CHUNK_BYTES", size)
        table = load(tmp_path, body, ticks).slices()
        found.append(table.sort_by([("start_ns", "ascending"), ("name", "ascending")]).to_pylist())
    assert found[1:] == found[:-1]


def test_a_dropped_report_makes_one_longer_exact_slice(tmp_path):
    ticks = MS * np.array([1, 2, 3, 6, 7, 8])
    run = load(tmp_path, with_loss(2, ticks, 3), ticks)
    clocks = rows(run)["GpuCoreClocks"]
    assert (clocks["value"], clocks["quality"]) == (7e6, "exact")
    assert {row["start_ns"] for row in run.slices().to_pylist() if row["flags"] == Flag.LOST} == {2_000_000}
    assert (run.health.records_lost, run.health.slices_due, run.health.slices_delivered) == (1, 7, 5)


@pytest.mark.parametrize(("kind", "gap_ms"), [(3, 10), (2, 5000), (3, 800_000)])
def test_a_loss_that_cannot_be_bridged_is_an_estimated_gap(kind, gap_ms, tmp_path):
    """In 5 s the clock wraps, and in 800 s the timestamp wraps twice."""
    ticks = MS * np.r_[1:21, 20 + gap_ms : 40 + gap_ms]
    run = load(tmp_path, with_loss(kind, ticks, 20), ticks)
    clocks = rows(run)["GpuCoreClocks"]
    assert run.health.duration_ns == (38 + gap_ms) * 10**6
    assert clocks["value"] == pytest.approx(run.health.duration_ns)
    assert (clocks["quality"], clocks["coverage"]) == ("estimate", pytest.approx(38 / (38 + gap_ms)))
    assert totals(run)["EuActive"] == pytest.approx(50)


def test_reports_too_far_apart_for_32_bits_are_suspect(tmp_path):
    ticks = 5000 * MS * np.arange(1, 4)
    assert (
        rows(load(tmp_path, samples(half_busy(ticks, SKL.hz)), ticks))["GpuCoreClocks"]["quality"]
        == "suspect"
    )


def test_time_follows_each_correlation_through_wraps(tmp_path):
    """The GPU's clock runs 100 ppm fast and then as slow, and its 36-bit register wraps."""
    ticks = (1 << 36) - 150 * SKL.hz + SKL.hz * np.arange(801)
    reports, cpu_ns = half_busy(ticks - ticks[0], SKL.hz), [0, 399_960_000_000, 800_000_000_000]
    reports[:, 1] = ticks.astype(np.uint32)
    first, middle, last = (
        correlation(SKL, 5 + ns, int(ticks[400 * i]) % (1 << 36)) for i, ns in enumerate(cpu_ns)
    )
    path = tmp_path / "oa"
    path.write_bytes(
        oa_files.head(SKL, uuid=UUID)
        + first
        + samples(reports[:401])
        + middle
        + samples(reports[401:])
        + last
    )
    run = pmuscope.load(path)
    ends = np.unique(run.slices()["end_ns"].to_numpy())
    assert ends.tolist() == np.rint(np.interp(np.arange(1, 801), [0, 400, 800], cpu_ns)).tolist()
    assert totals(run)["AvgGpuCoreFrequency"] == 10**9  # 64-bit arithmetic overflows after 18 s


@pytest.mark.parametrize("stated_hz", [19_200_000, 38_400_000])
def test_a_doubled_timestamp_whichever_rate_the_file_states(stated_hz, tmp_path):
    chip, ticks = CHIPS["mtlgt2"], 19_200 * np.arange(1, 12)
    body = samples(half_busy(2 * ticks, 2 * chip.hz))
    path = oa_files.write(tmp_path / "oa", chip, body, int(ticks[0]), int(ticks[-1]))
    data = bytearray(path.read_bytes())
    struct.pack_into("<Q", data, 24, stated_hz)
    path.write_bytes(data)
    run = pmuscope.load(path)
    assert (run.layout.start_ns, run.health.duration_ns, totals(run)["GpuTime"]) == (
        CPU_START_NS,
        10**7,
        10**7,
    )


def test_triggered_reports_bound_spans(tmp_path, monkeypatch):
    ticks = np.array([0, 1000, 1250, 2000, 2500, 3000, 3100, 4000]) * (MS // 1000) + MS
    reasons = np.array([TIMER, TIMER, TRIGGER, TIMER, TRIGGER << 1, TIMER, TRIGGER, TIMER]) | VALID
    body = samples(half_busy(ticks, SKL.hz, first_word=reasons))
    spans = {None: 1_250_000, "trigger 1": 1_250_000, "trigger 2": 600_000, "trigger 3": 900_000}
    assert totals_by(load(tmp_path, body, ticks), "region", "GpuCoreClocks") == spans
    monkeypatch.setattr(slicer, "MOST_SPANS", 1)
    assert totals_by(load(tmp_path, body, ticks), "region", "GpuCoreClocks")["later triggers"] == 1_500_000


def test_broadwell_has_its_own_context_bit(tmp_path):
    chip = CHIPS["bdw"]
    ticks = chip.hz // 1000 * np.arange(1, 5)
    body = samples(half_busy(ticks, chip.hz, first_word=TIMER | np.array([1 << 25, VALID, 1 << 25, 0])))
    run = load(tmp_path, body, ticks, chip, uuid=next(catalog_sets("bdw", "i915")).uuid)
    assert totals_by(run, "context", "GpuTime") == {"0x20": 2e6, "idle": 1e6}
    assert list(totals_by(run, "region", "GpuTime")) == [None]


def test_a_set_is_found_by_uuid_or_failing_that_by_name(tmp_path):
    ticks = MS * np.arange(1, 4)
    body = samples(half_busy(ticks, SKL.hz))
    unknown_chip = load(tmp_path, body, ticks, SKL._replace(pci_id=0xFFFF))
    assert (totals(unknown_chip)["EuActive"], unknown_chip.health.notes) == (50, [])
    other_revision = load(tmp_path, body, ticks, uuid=UUID[::-1])
    assert totals(other_revision)["EuActive"] == 50
    assert "another revision" in other_revision.health.notes[0]


def test_a_killed_recorder_leaves_a_file_that_opens(tmp_path):
    ticks = MS * np.arange(1, 6)
    path = tmp_path / "oa"
    body = correlation(SKL, CPU_START_NS, MS) + samples(half_busy(ticks, SKL.hz))
    path.write_bytes((oa_files.head(SKL, uuid=UUID) + body)[:-100])
    run = pmuscope.load(path)
    assert (totals(run)["GpuTime"], run.health.duration_ns, run.health.complete) == (3e6, 3e6, False)


@pytest.mark.parametrize(
    ("offset", "data", "message"),
    [
        (8, b"\2", "version 1"),
        (24, bytes(8), "runs at 0 Hz"),
        (56, b"\3", "report format is number 3"),
        (370, b"\xff\xff", "larger than the limit"),
        (422, b"\0\0", "impossible size 0"),
    ],
)
def test_damage_is_named(offset, data, message, tmp_path):
    content = bytearray(shared_data("gpu/oa-synthetic/sklgt2-long.record").read_bytes())
    content[offset : offset + len(data)] = data
    (tmp_path / "oa").write_bytes(content)
    assert message in command("report", tmp_path / "oa", status=2).stderr


@pytest.mark.filterwarnings("error")
@settings(max_examples=150, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    name=st.sampled_from(["sklgt2-contexts", "xe-lnl-RenderBasic", "mtlgt2-RenderBasic"]),
    edits=st.lists(
        st.tuples(st.integers(0, 480) | st.integers(0, 2600), st.binary(min_size=1, max_size=8)), max_size=4
    ),
    cut=st.integers(0, 300),
)
def test_any_damage_gives_a_result_or_a_message(name, edits, cut, tmp_path, no_catalog):
    content = bytearray(shared_data(f"gpu/oa-synthetic/{name}.record").read_bytes())
    for offset, data in edits:
        content[offset : offset + len(data)] = data
    (tmp_path / "oa").write_bytes(content[: len(content) - cut * (cut % 3 == 0)])
    with contextlib.suppress(pmuscope.PmuscopeError):
        run = pmuscope.load(tmp_path / "oa", format="oa")
        run.totals(by="context")
        assert all((block.end_ns >= block.start_ns).all() for block in run.source.blocks())


def test_report_by_context():
    report = pmuscope_json(
        "report", shared_data("gpu/oa-synthetic/sklgt2-contexts.record"), "--by", "context"
    )
    times = {row["context"]: row["value"] for row in report["totals"] if row["name"] == "GpuTime"}
    assert times == {"0x20": 3e6, "0x40": 2e6, "idle": 2e6}


def test_nothing_of_this_is_imported_without_a_gpu_event():
    program = """if True:
        import sys
        from pmuscope.cli.main import main
        main(["stat", "-e", "task-clock", "true"]), main(["list", "task-clock"])
        assert not [name for name in sys.modules if name.startswith(("pmuscope.gpu", "pmuscope.linux.drm"))]"""
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)


@pytest.mark.parametrize("width_ns", [100_000, 1_000_000, 10**10])
def test_summed_blocks_give_the_same_totals_and_buckets(width_ns, tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "_CHUNK_BYTES", 200_000)
    random, count = np.random.default_rng(1), 3000
    ticks = (1 << 32) - 100_000 + 128 * np.arange(count)
    steps = random.integers(0, 1 << 20, (count, 52))
    steps[500:520, 7], steps[1000:1020, 40] = 1 << 38, 1 << 31  # several wraps within one bucket
    reasons = VALID | np.where(np.arange(count) % 777 == 5, TRIGGER, TIMER)
    reports = oa_files.reports_256(
        ticks, ticks * 83, np.cumsum(steps, axis=0), reasons, np.arange(count) // 250 % 2
    )
    body = (
        samples(reports[:1500])
        + record(2)
        + samples(reports[1503:2100])
        + record(3)
        + samples(reports[2200:])
    )
    source = load(tmp_path, body, ticks, set_name="Unknown").source
    whole, summed = (
        pmuscope.Run(HeldSource(source.layout, source.health, list(source.summed_blocks(width))))
        for width in (0, width_ns)
    )
    assert sum(map(len, summed.source.blocks())) < sum(map(len, whole.source.blocks())) / 2
    by = "context,region"
    assert summed.totals(by).to_pylist() == whole.totals(by).to_pylist()
    tables = [run.timeline(f"{width_ns}ns", by) for run in (summed, whole)]
    counts = [
        table["value"].to_numpy()[["oa/" in name for name in table["name"].to_pylist()]] for table in tables
    ]
    np.testing.assert_allclose(*counts, rtol=1e-12, atol=1)  # a count that crosses an edge may be rounded


def test_a_gap_has_one_estimate_whatever_the_buckets(tmp_path):
    number = np.arange(400)
    ticks = 128 * number
    reports = oa_files.reports_256(ticks, ticks * 83, np.repeat(number[:, None] ** 3, 52, axis=1))
    run = load(
        tmp_path, samples(reports[:100]) + record(3) + samples(reports[200:]), ticks, set_name="Unknown"
    )
    (total,) = (row for row in run.totals().to_pylist() if row["name"] == "oa/A7/")
    assert total["quality"] == "estimate"
    for width in ("20us", "1ms"):
        values = [row["value"] for row in run.timeline(width).to_pylist() if row["name"] == "oa/A7/"]
        assert sum(values) == pytest.approx(total["value"])
