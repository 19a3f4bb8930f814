"""`plan --sysfs` and `list --sysfs` for machines that are not at hand."""

import collections

import pytest
from support import pmuscope_json

from machines import trees
from pmuscope.events.resolver import Resolver
from pmuscope.linux.sysfs import Sysfs

pytestmark = pytest.mark.usefixtures("catalog")


@pytest.fixture
def plan(machine):
    return lambda builder, *arguments: pmuscope_json("plan", "-a", "--sysfs", machine(builder), *arguments)


@pytest.fixture
def units(machine):
    def of(builder, family):
        listed = pmuscope_json("list", "--sysfs", machine(builder), family)["pmus"]
        return next(one["units"] for one in listed if one["family"] == family)

    return of


def places(plan, name):
    """Each (PMU, CPU) on which an event is opened. No place may come twice."""
    found = [
        (one["pmu"], cpu)
        for one in plan["sets"]
        for event in one["events"]
        if event["name"] == name
        for cpu in one["cpus"]
    ]
    assert len(found) == len(set(found))
    return set(found)


def sets_on(plan, pmu):
    return [one["events"] for one in plan["sets"] if one["pmu"] == pmu]


def names(events):
    return [event["name"] for event in events]


def test_kunpeng(plan, units):
    result = plan(trees.kunpeng, "-e", "rd_cpipe,hisi_sccl_hha/*/", "-M", "TopdownL1,memory_bandwidth")
    dies = {3: 0, 1: 32, 7: 64, 5: 96}
    assert places(result, "rd_cpipe") == {
        (f"hisi_sccl{die}_l3c{n}", dies[die]) for die in dies for n in range(8)
    }
    assert len(places(result, "hisi_sccl_ddrc/flux_rd/")) == 16
    assert places(result, "FETCH_BUBBLE") == {("armv8_pmuv3_0", cpu) for cpu in range(128)}
    assert len(sets_on(result, "armv8_pmuv3_0")) == 1
    assert sum(map(len, sets_on(result, "hisi_sccl1_hha0"))) >= 26
    assert max(map(len, sets_on(result, "hisi_sccl1_hha0"))) <= 16
    assert not result["unavailable"]
    served = {unit["pmu"]: unit["cpus"] for unit in units(trees.kunpeng, "hisi_sccl_ddrc")}
    assert len(served) == 16 and served["hisi_sccl7_ddrc2"] == list(range(64, 96))


def test_two_socket_xeon(plan, units):
    occupancies = "UNC_CHA_TOR_OCCUPANCY.IA,UNC_CHA_TOR_OCCUPANCY.IO,UNC_CHA_TOR_OCCUPANCY.LOC_ALL"
    result = plan(
        trees.skylake_xeon, "-e", f"cas_count_read,{occupancies},UNC_CHA_CLOCKTICKS,UNC_I_COHERENT_OPS.*"
    )
    assert places(result, "cas_count_read") == {(f"uncore_imc_{n}", cpu) for n in range(6) for cpu in (0, 28)}
    assert len(places(result, "UNC_CHA_CLOCKTICKS")) == 56
    assert [sum("OCCUPANCY" in name for name in names(one)) for one in sets_on(result, "uncore_cha_27")] == [
        1,
        1,
        1,
    ]
    assert max(map(len, sets_on(result, "uncore_irp_0"))) == 2
    stacks = units(trees.skylake_xeon, "uncore_iio")
    assert len(stacks) == 12 and len({unit["device"] for unit in stacks}) == 12
    assert {tuple(unit["cpus"]) for unit in stacks} == {
        (*range(28), *range(56, 84)),
        (*range(28, 56), *range(84, 112)),
    }


def test_a_socket_can_be_chosen_by_its_cpus(machine):
    result = pmuscope_json(
        "plan", "-C", "30-33", "--sysfs", machine(trees.skylake_xeon), "-e", "cas_count_read,cycles"
    )
    assert places(result, "cas_count_read") == {(f"uncore_imc_{n}", 28) for n in range(6)}
    assert places(result, "cycles") == {("cpu", cpu) for cpu in range(30, 34)}


def test_skylake_topdown_counts_whole_cores_only_where_it_watches_them(plan, machine):
    one_cpu = pmuscope_json("plan", "-C", "0", "--sysfs", machine(trees.skylake_xeon), "-M", "TopdownL1")
    assert places(plan(trees.skylake_xeon, "-M", "TopdownL1"), "CPU_CLK_UNHALTED.THREAD_ANY")
    assert not places(one_cpu, "CPU_CLK_UNHALTED.THREAD_ANY")


def test_all_of_sapphire_rapids_topdown(plan, machine):
    result = plan(trees.sapphire_rapids, "-M", "tma_*")
    assert not result["unavailable"]
    resolver = Resolver(Sysfs(str(machine(trees.sapphire_rapids))))
    core_sets = sets_on(result, "cpu")
    assert max(collections.Counter(name for one in core_sets for name in names(one)).values()) == 1
    (topdown,) = (one for one in core_sets if any(name.startswith("topdown-") for name in names(one)))
    assert topdown[0]["config"] == 0x400
    for events in core_sets:
        encodings = [one.encodings[0] for one in resolver.resolve_text(*names(events))]
        assert events is topdown or sum(not one.fixed for one in encodings) <= 8
        assert sum(one.counters is not None and max(one.counters) < 4 for one in encodings) <= 4


def test_events_that_need_an_extra_register_take_turns(plan):
    result = plan(
        trees.sapphire_rapids, "-e", "OCR.DEMAND_DATA_RD.*,FRONTEND_RETIRED.L?_MISS,FRONTEND_RETIRED.*TLB*"
    )
    for events in sets_on(result, "cpu"):
        assert len({event["config1"] for event in events if event["name"].startswith("OCR")}) <= 2
        assert sum(name.startswith("FRONTEND") for name in names(events)) <= 1


def test_amd_with_384_cpus(plan, units):
    events = [f"cpu/event={0x100 + n:#x},umask=1/" for n in range(240)]
    result = plan(
        trees.genoa, "-e", ",".join(events), "-e", "l3_lookup_state.l3_miss", "-M", "memory_bandwidth"
    )
    assert [len(one) for one in sets_on(result, "cpu")] == [6] * 40
    assert result["revisit_ns"] == 40 * result["slice_ns"]
    assert places(result, events[-1]) == {("cpu", cpu) for cpu in range(384)}
    assert sets_on(result, "cpu")[0][0]["config"] == 0x1_0000_0100
    assert places(result, "l3_lookup_state.l3_miss") == {("amd_l3", cpu) for cpu in range(0, 192, 8)}
    assert len(places(result, "amd_umc/event=0xa,rdwrmask=1/")) == 24
    assert units(trees.genoa, "amd_l3")[1]["cpus"] == [*range(8, 16), *range(200, 208)]


def test_hybrid_laptop(plan, units):
    result = plan(trees.hybrid_laptop, "-e", "cycles,topdown-retiring", "-M", "TopdownL1")
    assert places(result, "cycles") == {("cpu_core" if cpu < 12 else "cpu_atom", cpu) for cpu in range(20)}
    codes = {
        one["pmu"]: event["config"]
        for one in result["sets"]
        for event in one["events"]
        if event["name"] == "cycles"
    }
    assert codes == {"cpu_core": 4 << 32, "cpu_atom": 7 << 32}
    led = [one for one in sets_on(result, "cpu_core") if any("topdown-" in name for name in names(one))]
    assert led and all(one[0]["config"] == 0x400 for one in led)
    assert all(event["config"] != 0x400 for one in sets_on(result, "cpu_atom") for event in one)
    assert units(trees.hybrid_laptop, "cpu_atom")[0]["cpus"] == list(range(12, 20))


def test_big_little_and_a_range_of_mesh_nodes(plan):
    result = plan(
        trees.big_little, "-e", "cycles,stall_frontend_tlb,arm_cmn/hnf_cache_miss,bynodeid,nodeid=8-10/"
    )
    assert len(places(result, "cycles")) == 8
    assert places(result, "stall_frontend_tlb") == {("armv8_cortex_a55", cpu) for cpu in range(4)}
    assert [event["config"] >> 32 for one in sets_on(result, "arm_cmn_0") for event in one] == [8, 9, 10]


def test_a_plan_names_the_metrics_of_a_group_that_it_cannot_count(plan):
    result = plan(trees.sapphire_rapids, "-M", "Power")
    assert {"name": "C6_Pkg_Residency", "why": "needs cstate_pkg/c6-residency/"} in result["unavailable"]
