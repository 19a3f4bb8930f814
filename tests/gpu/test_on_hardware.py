"""Known answers from real GPUs that are otherwise idle. Each test skips where its GPU is absent."""

import sys

import pytest
from gpu import cuda_work
from gpu.cuda_work import COPY_BYTES, SPIN_NS
from gpu.results import totals
from live import values
from support import need_root, pmuscope_json
from support import pmuscope as command

import pmuscope
from pmuscope.gpu.intel.platforms import platform_of
from pmuscope.gpu.nvidia import cupti
from pmuscope.linux.drm import intel_cards
from pmuscope.linux.sysfs import Sysfs

READ, ACTIVE = "cuda/dram__bytes_read.sum/", "cuda/sm__cycles_active.sum/"
WORK = (sys.executable, cuda_work.__file__)


@pytest.fixture
def nvidia():
    if not cupti.device_count():
        pytest.skip("needs an NVIDIA GPU")


def test_sampling_sees_a_copy_of_known_size(nvidia):
    found = values(pmuscope_json("stat", "-e", READ, "--", *WORK, "copy", 200))
    assert found[READ] == pytest.approx(200 * COPY_BYTES, rel=0.05)


def test_the_timeline_shows_a_kernel_of_known_length(nvidia, tmp_path):
    command("record", "-o", tmp_path / "run.pmu", "-e", f"{ACTIVE},task-clock", "--", *WORK, "spin", 25)
    cycles = [
        row["value"] or 0
        for row in pmuscope.load(tmp_path / "run.pmu").timeline("1ms").to_pylist()
        if row["name"] == ACTIVE
    ]
    typical = sorted(cycles)[-25 * SPIN_NS // 2_000_000]
    assert sum(value > typical / 2 for value in cycles) == pytest.approx(25 * SPIN_NS / 1e6, rel=0.1)


def test_rotated_sets_estimate_the_copy(nvidia):
    report = pmuscope_json(
        "stat", "-e", f"{READ},cuda/smsp__inst_executed_pipe*/", "--", *WORK, "copy", 10_000
    )
    row = next(row for row in report["totals"] if row["name"] == READ)
    assert row["coverage"] < 0.6
    assert row["value"] == pytest.approx(10_000 * COPY_BYTES, rel=0.15)


def test_regions_take_turns_at_multi_pass_metrics(nvidia):
    work, duration, throughput = cuda_work.Work(), "cuda/gpu__time_duration.sum/", "cuda/sm__throughput/"
    with pmuscope.Counters([READ, duration, throughput]) as counters:
        for _ in range(60):
            with counters.region("copy"):
                work.copy()
            with counters.region("spin"):
                work.spin()
    found = {(row["name"], row["region"]): row["value"] for row in counters.totals(by="region").to_pylist()}
    assert found[READ, "copy"] == pytest.approx(60 * COPY_BYTES, rel=0.05)
    assert found[duration, "spin"] == pytest.approx(60 * SPIN_NS, rel=0.1)
    assert 0 < found[throughput, "spin"] < 10


def test_intels_self_test_set_counts_its_known_fractions(catalog, tmp_path):
    chips = [platform_of(card.number("device", 16)) for card in intel_cards(Sysfs())[:1]]
    if not any(chip and chip.chipset in ("sklgt2", "tglgt2") for chip in chips):
        pytest.skip("needs a Skylake or Tiger Lake GPU")
    need_root()
    command("record", "-o", tmp_path / "run.pmu", "-e", "oa/TestOa/", "--duration", "1s")
    found = totals(pmuscope.load(tmp_path / "run.pmu"))
    shares = [found[f"Counter{number}"] / found["GpuCoreClocks"] for number in range(8)]
    assert shares == pytest.approx([0, 1, 1, 1 / 2, 1 / 3, 1 / 3, 1 / 6, 2 / 3], abs=0.01)
    assert found["GpuTime"] == pytest.approx(1e9, rel=0.05)
