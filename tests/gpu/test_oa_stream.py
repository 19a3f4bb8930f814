"""Live OA capture, with the driver faked at the system calls."""

import errno
import os
import re

import pytest
from gpu.fake_intel import CONFIG_ID, HZ, FakeGpu
from gpu.results import capture, rows, totals, totals_by

import pmuscope
from pmuscope.capture.target import Target
from pmuscope.durations import MS, US
from pmuscope.gpu.intel.metric_sets import catalog_sets
from pmuscope.gpu.intel.stream import period_exponent
from pmuscope.plan.planner import Wishes

pytestmark = pytest.mark.usefixtures("catalog")


@pytest.fixture(params=["i915", "xe"])
def make_gpu(request, tmp_path, monkeypatch):
    return lambda **options: FakeGpu(tmp_path, monkeypatch, request.param, **options)


def run_on(gpu, *events, duration_ns=200 * MS, **request):
    return capture(*events, sysfs=gpu.sysfs, duration_ns=duration_ns, **request)


def lifecycle(gpu):
    return [step for step in gpu.steps if step not in ("read", "report")]


@pytest.mark.parametrize(
    ("slice_ns", "exponent"), [(100 * US, 9), (MS, 13), (853_334, 13), (853_333, 12), (10**10, 18)]
)
def test_the_period_is_the_longest_within_the_slice(slice_ns, exponent):
    assert period_exponent(slice_ns, HZ) == exponent


def test_load_the_set_sample_drain_and_remove(make_gpu):
    gpu, descriptors = make_gpu(), len(os.listdir("/proc/self/fd"))
    run = run_on(
        gpu, "oa/RenderBasic/", "task-clock", target=Target(tids=(os.getpid(),)), wishes=Wishes(2 * MS)
    )
    assert lifecycle(gpu) == ["add", "open", "enable", "close", "remove"]
    assert len(os.listdir("/proc/self/fd")) == descriptors
    written = next(catalog_sets("tglgt2", gpu.driver))
    assert gpu.uuid.decode() == written.uuid
    listed = written.element.iter("register")
    assert sorted(gpu.registers) == sorted(
        (int(one.get("address"), 0), int(one.get("value"), 0)) for one in listed
    )
    assert (gpu.properties[2], gpu.properties[4], gpu.properties[5]) == (
        1,
        {"i915": 10, "xe": 0x500}[gpu.driver],
        14,
    )
    found = totals(run)
    assert (found["EuActive"], found["AvgGpuCoreFrequency"]) == pytest.approx((50, 1e9), rel=1e-5)
    assert found["task-clock"] > 0
    assert list(totals_by(run, "device", "GpuTime")) == ["0000:00:02.0"]
    own = [row for row in run.slices().to_pylist() if row["name"] == "oa/GPU_TIME/"]
    assert {row["count"] for row in own} == {2 << 14}
    assert 0 < own[0]["start_ns"] < own[-1]["start_ns"] < run.health.duration_ns
    assert own[-1]["end_ns"] - own[0]["start_ns"] == pytest.approx(found["GpuTime"], rel=0.05)


def test_named_metrics_choose_their_set_and_record_only_what_they_need(make_gpu):
    run = run_on(make_gpu(), "oa/EuActive/", duration_ns=50 * MS)
    assert list(totals(run)) == ["EuActive"]
    assert len(run.layout.events) < 8


@pytest.mark.parametrize(("kind", "quality"), [(2, "exact"), (3, "estimate")])
def test_losses_are_marked(kind, quality, make_gpu):
    gpu = make_gpu()
    gpu.losses = [kind] + [0] * (gpu.driver == "xe")  # xe also reports news that is no loss
    run = run_on(gpu, "oa/GpuCoreClocks/")
    assert (run.health.records_lost, rows(run)["GpuCoreClocks"]["quality"]) == (1, quality)
    assert run.health.slices_due > run.health.slices_delivered


def test_a_media_set_on_a_gpu_whose_reports_tick_twice_as_fast(make_gpu):
    gpu = make_gpu(pci_id=0x7D45, ratio=2)
    media = next(one for one in catalog_sets("mtlgt2", gpu.driver) if one.is_media)
    run = run_on(gpu, f"oa/{media.name}/")
    wanted = {"i915": {4: 14, 9: 2, 10: 0}, "xe": {4: 0x204, 1: 1}}[gpu.driver]
    assert (wanted | {5: 14}).items() <= gpu.properties.items()
    assert totals(run)["AvgGpuCoreFrequency"] == pytest.approx(1e9, rel=1e-5)
    assert totals(run)["GpuTime"] == pytest.approx(run.health.duration_ns, rel=0.5)


def test_xe_gives_unit_counts_that_recordings_lack(tmp_path, monkeypatch):
    gpu = FakeGpu(tmp_path, monkeypatch, "xe", pci_id=0x64A0)
    assert totals(run_on(gpu, "oa/RenderBasic/"))["COMMAND_PARSER_COMPUTE_ENGINE_BUSY"] == 0
    assert gpu.properties[4] == 0x010105


def test_a_set_that_is_already_loaded_is_used_and_left(make_gpu):
    gpu = make_gpu()
    gpu.refusals["add"] = errno.EADDRINUSE
    gpu.write(f"drm/card0/metrics/{next(catalog_sets('tglgt2', gpu.driver)).uuid}/id", CONFIG_ID)
    run_on(gpu, "oa/RenderBasic/", duration_ns=10 * MS)
    assert lifecycle(gpu) == ["open", "enable", "close"]


@pytest.mark.parametrize(
    ("step", "code", "message", "steps"),
    [
        ("add", errno.EACCES, r"CAP_PERFMON, or run `sudo sysctl dev\.\w+\.\w+_paranoid=0`", ""),
        ("open", errno.EBUSY, "Another program has the OA unit", "add remove"),
        (
            "read",
            errno.ENODEV,
            re.escape("read the OA stream on 0000:00:02.0 (ENODEV)"),
            "add open enable close remove",
        ),
    ],
)
def test_a_refusal_names_the_fix_and_leaves_nothing_behind(step, code, message, steps, make_gpu):
    gpu = make_gpu()
    gpu.refusals[step] = code
    with pytest.raises(pmuscope.AccessError, match=message):
        run_on(gpu, "oa/RenderBasic/", duration_ns=10 * MS)
    assert lifecycle(gpu) == steps.split()


def test_a_named_chip_counts_only_if_it_is_there(make_gpu):
    gpu = make_gpu()
    assert totals(run_on(gpu, "oa_tglgt2/GpuTime/", duration_ns=50 * MS))["GpuTime"] > 0
    with pytest.raises(pmuscope.AccessError, match="has no sklgt2 GPU"):
        run_on(gpu, "oa_sklgt2/GpuTime/")
