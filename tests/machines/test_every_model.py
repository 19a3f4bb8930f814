"""The whole catalog: every model's events and metrics resolve, and encodings are those of perf."""

import csv
import itertools
import json
import os
import re
import subprocess

import pytest
from support import need_tool

from machines import trees
from machines.kernel_source import kernel_tree
from pmuscope.events.catalog import CORE, Catalog
from pmuscope.events.catalog_add import add_catalog
from pmuscope.events.catalog_cpuid import cpu_id_matches
from pmuscope.events.formula import Formula
from pmuscope.events.metrics import list_metrics, resolve_metrics
from pmuscope.events.resolver import Resolver
from pmuscope.events.syntax import Spec
from pmuscope.linux.sysfs import Sysfs

_TERMS = """event umask cmask edge inv any ch_mask fc_mask type eventid rdwrmask enallcores enallslices sliceid
    threadmask offcore_rsp ldlat frontend occ_sel thresh filter_opc filter_nc filter_tid filter_state"""
_ANY_FORMAT = " ".join(f"{term}=0-63" for term in _TERMS.split())
_X86_IDS = [f"GenuineIntel-6-{model:X}-{stepping}" for model in range(256) for stepping in (4, 7)]
_X86_IDS += [f"AuthenticAMD-{family}-{model}-0" for family in (23, 25, 26) for model in ("1", "11", "31")]


def entries(directory):
    lists = (json.loads(path.read_bytes()) for path in sorted(directory.glob("*.json")))
    return [entry for content in lists if isinstance(content, list) for entry in content]


def models():
    """Each model's directory, with a CPU id that selects it."""
    found = {}
    for architecture in ("x86", "arm64"):
        root = kernel_tree() / "tools/perf/pmu-events/arch" / architecture
        rows = [
            row for row in csv.reader((root / "mapfile.csv").read_text().splitlines()) if row[3:] == ["core"]
        ]
        for cpu_id in _X86_IDS if architecture == "x86" else [row[0] for row in rows]:
            if model := next((row[2] for row in rows if cpu_id_matches(row[0], cpu_id)), None):
                found.setdefault(root / model, cpu_id)
        assert {root / row[2] for row in rows} <= found.keys()
    return found


def machine_with_every_pmu(directory, cpu_id, names):
    """A tree with a PMU for each that the catalog mentions, each taking any term."""
    catalog, tree = Catalog(cpu_id), trees.Tree(directory)
    pmus = {place.pmu for name in names for place, _ in catalog.events_named(name) if place.model}
    tree.cpus({0: (0, 0), 1: (0, 0)})
    tree.x86_basics([0])
    for pmu in pmus:
        if pmu.startswith(CORE):
            name, events = ("armv8_pmuv3_0", trees.ARM_COMMON) if cpu_id[:2] == "0x" else (pmu, trees.TOPDOWN)
            tree.pmu(name, _ANY_FORMAT, events, cpus=[0], **{"caps/slots": "0x00000005"})
        else:
            tree.pmu(pmu if pmu[-1].isdigit() else f"{pmu}_0", _ANY_FORMAT, cpumask=[0])
    for pmu in ("cstate_core", "cstate_module", "cstate_pkg"):
        tree.pmu(pmu, "event=0-63", {f"c{n}-residency": f"event={n}" for n in range(11)}, cpumask=[0])
    return Resolver(Sysfs(str(tree.path)))


@pytest.mark.usefixtures("catalog")
def test_every_event_and_metric_of_every_model_resolves(tmp_path, monkeypatch):
    events = metrics = 0
    lacking = {}
    for number, (model, cpu_id) in enumerate(models().items()):
        monkeypatch.setenv("PERF_CPUID", cpu_id)
        listed = entries(model)
        standard = {entry["ArchStdEvent"] for entry in listed if "ArchStdEvent" in entry}
        metric_names = {entry["MetricName"] for entry in listed if "MetricName" in entry}
        metric_names |= standard & {metric.name for _, metric in Catalog(cpu_id).metrics()}
        names = {entry["EventName"] for entry in listed if "EventName" in entry} | (standard - metric_names)
        resolver = machine_with_every_pmu(tmp_path / str(number), cpu_id, names)
        for name in names:
            assert all(event.encodings for event in resolver.resolve_one(Spec(name))), (model, name)
        assert metric_names <= {metric.name for metric in list_metrics(resolver)}, model
        counted, infos = resolve_metrics(["*"], resolver, [])
        known = {event.name for event in counted} | {"duration_time"}
        for info in infos:
            assert set(Formula(info.formula).names) <= known
            if info.note and {info.name, *info.name.split("/")} & metric_names:
                lacking.setdefault(model.name, set()).update(info.note.removeprefix("needs ").split(", "))
        events, metrics = events + len(names), metrics + len(metric_names)
    assert events > 40_000 and metrics > 4000
    assert all(name.endswith("/R") for name in lacking.pop("meteorlake"))  # sampled retirement latencies
    assert not lacking


@pytest.mark.usefixtures("catalog")
def test_every_system_event_and_metric_parses():
    directories = list((kernel_tree() / "tools/perf/pmu-events/arch/arm64").rglob("sys"))
    catalog = Catalog("")
    formulas = {metric.name: Formula(metric.formula) for _, metric in catalog.metrics()}
    assert len(directories) > 5
    for entry in itertools.chain.from_iterable(map(entries, directories)):
        if "MetricName" in entry:
            assert formulas[entry["MetricName"]].names
        else:
            assert entry["Compat"] in [place.compat for place, _ in catalog.events_named(entry["EventName"])]


def perf_encodings(names, environment):
    """The type, config and config1 that perf tries for each event, on PMUs that the kernel then lacks."""
    command = [need_tool("perf"), "stat", "-vv", "-e", ",".join(names), "true"]
    log = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True).stderr
    parts = re.split(r"Warning:\n(\S+).* event is not supported by the kernel", log)
    encodings = {}
    for attempts, name in zip(parts[:-1:2], parts[1::2], strict=True):
        fields = dict(re.findall(r"^  (?:\{ bp_addr, )?(type|config1?)\W+(\w+)", attempts, re.MULTILINE))
        encodings[name.lower()] = tuple(
            int(fields.get(field, "0"), 0) for field in ("type", "config", "config1")
        )
    assert encodings, log[-2000:]
    return encodings


@pytest.mark.parametrize(
    ("model", "cpu_id", "pmus"),
    [
        (
            "skylakex",
            "GenuineIntel-6-55-4",
            {"cpu": f"{trees.INTEL_CORE} any=21"}
            | {f"uncore_{box}_0": formats for box, formats in trees.SKYLAKE_BOXES.items()},
        ),
        ("amdzen3", "AuthenticAMD-25-1-1", {"cpu": trees.AMD_CORE, **trees.AMD_UNCORE}),
    ],
    ids=["intel", "amd"],
)
def test_encodings_are_those_of_perf(model, cpu_id, pmus, tmp_path, monkeypatch):
    # perf has its own release's catalog compiled in, so that is the one to compare.
    release = subprocess.run([need_tool("perf"), "--version"], capture_output=True, text=True).stdout
    source = kernel_tree(re.search(r"\d+\.\d+", release)[0])
    add_catalog(str(source))
    tree = trees.Tree(tmp_path)
    tree.cpus({0: (0, 0)})
    for name, formats in pmus.items():
        tree.pmu(name, formats, **({} if name == "cpu" else {"cpumask": [0]}))
    monkeypatch.setenv("PERF_CPUID", cpu_id)
    resolver = Resolver(Sysfs(str(tree.path)))
    listed = entries(source / "tools/perf/pmu-events/arch/x86" / model)
    names = sorted({entry["EventName"].lower() for entry in listed if "EventName" in entry})
    ours = {}
    for name in names:
        ((encoding,),) = (event.encodings for event in resolver.resolve_one(Spec(name)))
        ours[name] = (encoding.type, encoding.config, encoding.config1)
    theirs = {}
    for start in range(0, len(names), 1000):
        theirs |= perf_encodings(names[start : start + 1000], {"SYSFS_PATH": str(tree.path)})
    assert len(ours) > 200
    assert {name: (code, theirs.get(name)) for name, code in ours.items() if code != theirs.get(name)} == {}
