"""What -M resolves to, on other machines and on this one."""

import numpy as np
import pytest
from support import pmuscope, pmuscope_json

from machines import trees
from pmuscope.errors import EventError
from pmuscope.events.formula import Formula
from pmuscope.events.metric_topdown import lead_topdown_with_slots
from pmuscope.events.metrics import (
    list_metrics,
    metrics_for_recording,
    resolve_metrics,
)
from pmuscope.events.resolver import Resolver
from pmuscope.linux.sysfs import Sysfs
from pmuscope.linux.topology import read_topology
from pmuscope.recording.layout import EventInfo, Health, HeldSource, Layout
from pmuscope.recording.slices import Slices
from pmuscope.run import Run


@pytest.fixture
def resolver(machine):
    return lambda builder: Resolver(Sysfs(str(machine(builder))))


def resolve(resolver, metrics, events=""):
    counted, infos = resolve_metrics([metrics], resolver, resolver.resolve_text(events))
    return {event.name: event for event in counted}, {info.name: info for info in infos}


def simulate(resolver, metrics, count):
    """A run of two seconds in which each unit counts `count(event name, socket)`."""
    events, infos = resolve_metrics([metrics], resolver, [])
    layout = Layout(metrics=infos, topology=read_topology(resolver.sysfs))
    source = HeldSource(layout, Health(complete=True, duration_ns=2 * 10**9))
    for event in events:
        set_id = layout.add_set(
            [layout.add_event(EventInfo(event.name, event.unit, event.scale, hidden=True))]
        )
        units = [(one.pmu, cpu) for one in event.encodings for cpu in one.pmu.cpumask or layout.topology]
        channels = [layout.channel(pmu=pmu.name, cpu=cpu) for pmu, cpu in units]
        values = np.array([[count(event.name, layout.topology[cpu]["socket"]) for _, cpu in units]], float)
        source.held.append(Slices.build(set_id, channels, 0, 2 * 10**9, values))
    return Run(source)


def values(run, by=None):
    return run.totals(by)["value"].to_pylist()


@pytest.mark.parametrize(
    ("builder", "bytes_per_count"),
    [(trees.skylake_xeon, 6 * 64), (trees.genoa, 12 * 64), (trees.kunpeng, 8 * 32)],
)
def test_memory_bandwidth_per_socket_needs_no_catalog(resolver, builder, bytes_per_count):
    run = simulate(
        resolver(builder), "memory_bandwidth", lambda name, socket: 3e6 if socket in (0, 36) else 1e6
    )
    assert values(run, "socket") == pytest.approx([3 * bytes_per_count, bytes_per_count])
    assert values(run) == pytest.approx([4 * bytes_per_count])


@pytest.mark.usefixtures("catalog")
@pytest.mark.parametrize(
    "builder", [trees.sapphire_rapids, trees.skylake_xeon], ids=["source_count", "num_cores"]
)
def test_counts_of_units_and_packages_follow_the_row(resolver, builder):
    run = simulate(resolver(builder), "uncore_frequency", lambda name, socket: 2 * (2e9, 3e9)[socket])
    assert values(run, "socket") == pytest.approx([2, 3])
    assert values(run) == pytest.approx([2.5])
    assert run.timeline("1s", "socket")["value"].to_pylist() == pytest.approx([2, 3, 2, 3])


@pytest.mark.usefixtures("catalog")
def test_vendor_and_built_in_bandwidth_agree_and_share_events(resolver):
    xeon = resolver(trees.sapphire_rapids)
    run = simulate(xeon, "memory_bandwidth,memory_bandwidth_total", lambda name, socket: 1e6)
    assert values(run) == pytest.approx([16 * 2 * 64 / 2] * 2)
    assert len(run.layout.events) == 2


@pytest.mark.usefixtures("catalog")
def test_the_tsc_rate_is_measured(resolver):
    counts = {
        "CPU_CLK_UNHALTED.THREAD": 3e9,
        "CPU_CLK_UNHALTED.REF_TSC": 2e9,
        "msr/tsc/": 4e9,
        "cpu-clock": 2e9,
    }
    run = simulate(
        resolver(trees.sapphire_rapids), "cpu_operating_frequency", lambda name, socket: counts[name]
    )
    assert values(run, "socket") == pytest.approx([3, 3])


@pytest.mark.usefixtures("catalog")
def test_conditions_are_folded_so_that_unneeded_events_drop_out(resolver):
    events, metrics = resolve(resolver(trees.sapphire_rapids), "tma_info_core_core_clks,tsx_aborted_cycles")
    assert list(events) == ["CPU_CLK_UNHALTED.DISTRIBUTED"]
    assert metrics["tsx_aborted_cycles"].formula == "0"


@pytest.mark.usefixtures("catalog")
def test_hybrid_metrics_are_per_type_of_core(resolver):
    laptop = resolver(trees.hybrid_laptop)
    events, metrics = resolve(laptop, "tma_retiring")
    assert set(metrics) == {"cpu_core/tma_retiring/", "cpu_atom/tma_retiring/"}
    for name, metric in metrics.items():
        pmus = {one.pmu.name for event in Formula(metric.formula).names for one in events[event].encodings}
        assert pmus == {name.partition("/")[0]}
    assert list(resolve(laptop, "cpu_atom/tma_retiring/")[1]) == ["cpu_atom/tma_retiring/"]


@pytest.mark.usefixtures("catalog")
def test_groups_and_constraints(resolver):
    events, _ = resolve(
        resolver(trees.skylake_xeon), "ipc,branch_miss_rate,x=a_b", "cs/name=a_b/,cycles,{r1,r2}"
    )
    assert [name for name, event in events.items() if not event.hidden] == ["a_b", "cycles", "r1", "r2"]
    assert events["cycles"].group == events["instructions"].group != events["branches"].group
    assert events["branches"].group == events["branch-misses"].group != events["r1"].group
    assert events["cycles"].weak and not events["r1"].weak
    events, _ = resolve(
        resolver(trees.sapphire_rapids), "tma_info_system_mem_read_latency"
    )  # NO_GROUP_EVENTS
    assert {event.group for event in events.values()} == {None}


def test_slots_leads_topdown_events(resolver):
    xeon = resolver(trees.sapphire_rapids)
    written = "cycles,topdown-retiring,topdown-be-bound,topdown-retiring:u,{topdown-fe-bound,slots,r1},topdown-retiring"
    groups = {}
    for event in lead_topdown_with_slots(xeon.resolve_text(written), xeon):
        groups.setdefault(event.group, []).append(event)
    assert [event.name for event in groups.pop(None)] == ["cycles"]
    assert sorted(map(len, groups.values())) == [2, 2, 3, 3]
    for group in groups.values():
        (leader,) = (event.encodings[0] for event in group if event.encodings[0].leads)
        assert leader.config == 0x400
        assert {event.encodings[0].flags for event in group} == {leader.flags}
        assert all(event.encodings[0].fixed or event.name == "r1" for event in group)


def test_bandwidth_says_which_pmus_would_do(resolver):
    with pytest.raises(EventError, match="needs a memory controller's PMU"):
        resolve(resolver(trees.big_little), "memory_bandwidth")


def test_only_available_built_ins_are_listed(resolver):
    names = {metric.name for metric in list_metrics(resolver(trees.kunpeng))}
    assert {"ipc", "memory_bandwidth"} <= names and "retiring" not in names


@pytest.mark.parametrize(
    ("text", "formula"),
    [
        ("x=page-faults-minor-faults", r"page\-faults - minor\-faults"),
        (r"x = page\-faults / 2", r"page\-faults / 2"),
        ("x=instructions/cycles/2", "instructions / cycles / 2"),
        ("x=msr/tsc/ / cycles:u-1", "msr@tsc@ / cycles:u - 1"),
        (
            "x=min(cpu/event=1,umask=2/, cpu@event=3,edge@)",
            r"min(cpu@event\=1\,umask\=2@, cpu@event\=3\,edge@)",
        ),
        ("y=2*ipc,x=y-1", "2 * (instructions / cycles) - 1"),
        ("x=power/energy-pkg/ / duration_time", r"power@energy\-pkg@ / duration_time"),
    ],
)
def test_own_formulas_take_events_as_they_are_written_for_e(resolver, text, formula):
    assert resolve(resolver(trees.skylake_xeon), text)[1]["x"].formula == formula


def test_a_file_of_metrics(resolver, tmp_path):
    path = tmp_path / "mine"
    path.write_bytes(
        "\ufeff# Mine\r\n\r\nipc  # usual\r\nper_package[/s] = cs / #num_packages / duration_time\r\n".encode()
    )
    metrics = resolve(resolver(trees.genoa), f"@{path},cpi")[1]
    assert [(name, one.unit) for name, one in metrics.items()] == [
        ("ipc", ""),
        ("per_package", "/s"),
        ("cpi", ""),
    ]
    path.write_text("ipc\nx = nothing\n")
    with pytest.raises(EventError, match="line 2: The metric x needs nothing"):
        resolve(resolver(trees.genoa), f"@{path}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ipcc", "Unknown metric 'ipcc'. Did you mean ipc.*pmuscope catalog add"),
        ("x=cyclez", "x needs cyclez. Unknown event 'cyclez'. Did you mean cycles"),
        ("=1", "has no name"),
        ("x=1,x=2", "two formulas"),
        ("x=1 +", "needs a number"),
        ("x=#nothing", "#nothing is not known"),
        ("a=b,b=c,c=a", "depends on itself: a -> b -> c -> a"),
        (",".join(f"m{n}=m{n + 1}" for n in range(200)), "limit of 50 levels"),
        (",".join(f"m{n}=m{n + 1}+m{n + 1}" for n in range(40)) + ",m40=cs", "longer than the limit"),
        ("TopdownL1", "needs topdown-retiring"),
    ],
    ids=range(10),
)
def test_errors(resolver, text, message):
    with pytest.raises(EventError, match=message):
        resolve(resolver(trees.genoa), text)


@pytest.mark.usefixtures("catalog")
@pytest.mark.parametrize(
    ("recorded", "metric", "formulas"),
    [
        ("cpu-cycles:D INST_RETIRED.ANY", "ipc", [r"INST_RETIRED.ANY / cpu\-cycles:D"]),
        ("cycles:u instructions:u", "ipc", ["instructions:u / cycles:u"]),
        ("r3c cpu/umask=0,event=0xc0/", "ipc", [r"cpu@umask\=0\,event\=0xc0@ / r3c"]),
        ("uncore_imc_0/cas_count_read/ imc_1/cas_count_read/", "x=uncore_imc/cas_count_read/",
         ["uncore_imc_0@cas_count_read@ + imc_1@cas_count_read@"]),
        ("imc/umask=0xf,event=4/", "x=UNC_M_CAS_COUNT.RD", [r"imc@umask\=0xf\,event\=4@"]),
        ("cpu_core/cycles/ cpu_core/instructions/ cpu_atom/cycles/ cpu_atom/instructions/", "ipc",
         ["cpu_atom@instructions@ / cpu_atom@cycles@", "cpu_core@instructions@ / cpu_core@cycles@"]),
    ],
)  # fmt: skip
def test_recorded_events_match_other_spellings(recorded, metric, formulas):
    layout = Layout(
        events=[EventInfo(name) for name in recorded.split()], about={"cpuid": "GenuineIntel,6,106,6"}
    )
    assert [one.formula for one in metrics_for_recording([metric], layout)] == formulas


def test_a_metric_names_what_was_not_recorded():
    layout = Layout(events=[EventInfo("cycles:k"), EventInfo("instructions")])
    with pytest.raises(
        EventError, match=r"ipc needs what this file did not record: cycles\. Did you mean cycles:k"
    ):
        metrics_for_recording(["ipc"], layout)


def test_live_metrics_and_metrics_afterwards(tmp_path):
    own = "share[%]=100*minor-faults/page-faults"
    rows = {
        row["name"]: row
        for row in pmuscope_json("stat", "-e", "faults,duration_time", "-M", own, "--", "ls")["totals"]
    }
    assert list(rows) == ["faults", "share"]
    assert rows["share"]["unit"] == "%" and 50 < rows["share"]["value"] <= 100
    pmuscope("record", "-e", "faults,task-clock", "-M", own, "-o", tmp_path / "run.pmu", "--", "ls")
    report = pmuscope_json("report", tmp_path / "run.pmu", "-M", "page_fault_rate,half=share/2")
    found = {row["name"]: row["value"] for row in report["totals"]}
    assert found["page_fault_rate"] == pytest.approx(found["faults"] / report["health"]["duration_ns"] * 1e9)
    assert found["half"] == pytest.approx(found["share"] / 2)
