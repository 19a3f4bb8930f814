"""`list` and `plan` for a named chip, with the real library and no GPU."""

import importlib.metadata

import pytest
from support import pmuscope, pmuscope_json

from pmuscope.errors import PmuscopeError
from pmuscope.gpu.nvidia import abi, cupti
from pmuscope.gpu.nvidia.chip import Chip, supported_chips

pytestmark = pytest.mark.usefixtures("cupti_installed")
THROUGHPUT = "sm__throughput.avg.pct_of_peak_sustained_elapsed"


def listed(pattern):
    return {one["name"].split("/")[1]: one for one in pmuscope_json("list", pattern)["events"]}


def test_the_chips_and_their_metrics():
    assert {"GV100", "GH100", "GB202"} <= set(supported_chips())
    assert len(Chip("GH100", abi.PROFILER_TYPE_PM_SAMPLING).base_names) == 611 + 605 + 63
    assert len(Chip("GH100", abi.PROFILER_TYPE_RANGE_PROFILER).base_names) == 3389 + 205 + 56


def test_list_gives_units_and_passes():
    throughput = listed("cuda_gh100/sm__throughput")[THROUGHPUT]
    assert (throughput["passes"], throughput["region_passes"], throughput["unit"]) == (19, 8, "%")
    assert listed("cuda_GH100/lts__t_sector_hit_rate")["lts__t_sector_hit_rate.pct"]["passes"] == 2
    assert (
        listed("cuda_gh100/dram__bytes_read.sum.per_s")["dram__bytes_read.sum.per_second"]["unit"]
        == "bytes/s"
    )


def test_plan_puts_what_fits_into_one_pass():
    names = "sm__cycles_active.avg,SM__INST_EXECUTED.sum,dram__bytes_read,dram__bytes_write.sum"
    plan = pmuscope_json("plan", "-M", f"cuda_gh100/{names}/", "--slice", "2ms")
    (only,) = plan["sets"]
    assert (only["passes"], plan["slice_ns"], plan["revisit_ns"]) == (1, 2_000_000, 2_000_000)
    assert [event["metric"] for event in only["events"]][1:3] == [
        "sm__inst_executed.sum",
        "dram__bytes_read.sum",
    ]


def test_plan_rotates_single_pass_sets():
    plan = pmuscope_json("plan", "-e", "cuda_gh100/smsp__inst_executed_pipe*/")
    chip = Chip("GH100", abi.PROFILER_TYPE_PM_SAMPLING)
    assert len(plan["sets"]) == plan["sets"][0]["passes"] > 1
    assert plan["revisit_ns"] == len(plan["sets"]) * 100_000_000
    for one in plan["sets"]:
        assert chip.passes([chip.metric(event["metric"], "") for event in one["events"]]) == 1


@pytest.mark.parametrize(
    ("event", "message"),
    [
        (
            f"cuda_gh100/{THROUGHPUT}/",
            f"needs 19 passes on GH100, and a sample holds one. Sample TriageCompute.{THROUGHPUT}",
        ),
        ("cuda_gh100/dram__byte_read.sum/", "Did you mean dram__bytes_read"),
        ("cuda_gh100/dram__bytes_read.summ/", "Did you mean dram__bytes_read.sum"),
        ("cuda_gh100/nothing*/", "has no metric 'nothing*'"),
        ("cuda_gh100//", "has no metric ''"),
        ("cuda_h100/dram__bytes_read/", "The chips are gv100"),
        ("cuda99/dram__bytes_read/", "name its chip"),
    ],
)
def test_mistakes_are_named(event, message):
    assert message in pmuscope("plan", "-e", event, status=2).stderr


def test_a_missing_extra_is_named(monkeypatch):
    def absent(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "distribution", absent)
    with pytest.raises(PmuscopeError, match=r'pip install "\.\[nvidia\]"'):
        cupti.library.__wrapped__()
