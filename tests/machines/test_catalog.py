"""Adding a catalog, and looking names up in it."""

import functools
import http.server
import io
import json
import os
import tarfile
import threading

import pytest
from support import pmuscope

from machines import trees
from pmuscope.cli import catalog as command
from pmuscope.cli.main import main
from pmuscope.errors import EventError, FormatError
from pmuscope.events.catalog import Catalog, index_path
from pmuscope.events.catalog_add import add_catalog
from pmuscope.events.catalog_cpuid import read_cpu_id
from pmuscope.events.resolver import Resolver
from pmuscope.linux.sysfs import Sysfs

ARCH = "perf-9.9/tools/perf/pmu-events/arch"
CPU_ID = "GenuineIntel-6-1-0"
SMALL = {
    f"{ARCH}/x86/mapfile.csv": "Family-model,Version,Filename,EventType\nGenuineIntel-6-1,v1,toy,core\n",
    f"{ARCH}/x86/toy/core.json": json.dumps(
        [{"EventName": "TOY.EVENT", "EventCode": "0x12", "UMask": "0x3"}]
    ),
}


def tarball(path, files=SMALL, compression="xz", extra=()):
    with tarfile.open(path, f"w:{compression}") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
        for member in extra:
            archive.addfile(member)
    return path


def toy_terms():
    return [alias.terms for _, alias in Catalog(CPU_ID).events_named("toy.event")]


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The address of a loopback server for tmp_path."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


@pytest.mark.parametrize("compression", ["", "gz", "bz2", "xz"])
def test_tarballs_are_read_with_progress(tmp_path, compression):
    path, steps = tarball(tmp_path / "source", compression=compression), []
    add_catalog(str(path), lambda *step: steps.append(step))
    assert toy_terms() == ["event=0x12,umask=0x3"]
    assert steps[-1] == (path.stat().st_size,) * 2


@pytest.mark.parametrize("depth", range(1, 6))
def test_any_level_of_a_tree_will_do(tmp_path, depth):
    for name, text in SMALL.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    add_catalog(str(tmp_path.joinpath(*ARCH.split("/")[:depth])))
    assert toy_terms()


def test_no_argument_fetches_the_pinned_release(tmp_path, server, monkeypatch, capsys):
    assert command.PINNED_RELEASE.startswith("https://www.kernel.org/")
    tarball(tmp_path / "perf.tar.xz")
    monkeypatch.setattr(command, "PINNED_RELEASE", f"{server}/perf.tar.xz")
    monkeypatch.setenv("PERF_CPUID", CPU_ID)
    assert main(["catalog", "add", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["source"], result["events"], result["cpu_models"]) == (
        f"{server}/perf.tar.xz",
        1,
        ["x86/toy"],
    )
    assert "x86/toy" in pmuscope("catalog", "show").stdout


def test_a_failed_download_says_what_to_do(server):
    message = pmuscope("catalog", "add", f"{server}/absent.tar.xz", status=2).stderr
    assert "Cannot fetch" in message and "give its path" in message


def test_nothing_in_a_tarball_reaches_the_disk(tmp_path):
    link = tarfile.TarInfo(f"{ARCH}/x86/toy/link.json")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "secret.json")
    (tmp_path / "secret.json").write_text('[{"EventName": "SECRET"}]')
    escapes = {
        "../escaped": "x",
        str(tmp_path / "absolute"): "x",
        f"{ARCH}/x86/../../escaped.json": "not JSON",
    }
    rows = add_catalog(str(tarball(tmp_path / "source", SMALL | escapes, extra=[link])))
    assert len(rows.events) == 1
    written = {path.name for path in tmp_path.rglob("*") if path.is_file()}
    assert written == {"secret.json", "source", os.path.basename(index_path())}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"linux/README": "hello"}, "has no tools/perf/pmu-events"),
        (SMALL | {f"{ARCH}/x86/toy/bad.json": "[{"}, "x86/toy/bad.json in the catalog is not JSON"),
        (SMALL | {f"{ARCH}/x86/toy/deep.json": "[" * 100_000}, "is not JSON"),
        (SMALL | {f"{ARCH}/x86/mapfile.csv": "(,v1,toy,core"}, "mapfile.csv in the catalog is damaged"),
        (SMALL | {f"{ARCH}/x86/toy/huge.json": " " * (17 << 20)}, "larger than the limit of 16 MiB"),
    ],
    ids=range(5),
)
def test_a_bad_source_leaves_the_old_catalog(tmp_path, files, message):
    add_catalog(str(tarball(tmp_path / "good")))
    with pytest.raises(FormatError, match=message):
        add_catalog(str(tarball(tmp_path / "bad", files, "gz")))
    assert toy_terms()


@pytest.mark.parametrize("compression", ["", "gz", "xz"])
def test_a_cut_tarball_is_refused(tmp_path, compression):
    whole = tarball(tmp_path / "source", compression=compression).read_bytes()
    for size in range(0, min(len(whole), 2048) - 1, 37):
        (tmp_path / "cut").write_bytes(whole[:size])
        with pytest.raises(FormatError):
            add_catalog(str(tmp_path / "cut"))


def test_entries_of_unknown_form_are_skipped_and_counted(tmp_path):
    odd = {f"{ARCH}/x86/toy/odd.json": '[{"EventName": "ODD", "EventCode": "new"}]'}
    assert "Skipped 1 entries" in pmuscope("catalog", "add", tarball(tmp_path / "source", SMALL | odd)).stderr
    assert toy_terms()


def test_a_damaged_index_says_how_to_mend_it(tmp_path):
    add_catalog(str(tarball(tmp_path / "source")))
    with open(index_path(), "wb") as index:
        index.write(b"damaged" * 100)
    with pytest.raises(FormatError, match="Run `pmuscope catalog add` again"):
        toy_terms()


def test_without_a_catalog_sysfs_names_work_and_others_say_how_to_get_one(machine):
    resolver = Resolver(Sysfs(str(machine(trees.skylake_xeon))))
    assert len(resolver.resolve_text("cas_count_read")[0].encodings) == 6
    for name in ("MEM_LOAD_RETIRED.L1_HIT", "cpu/MEM_LOAD_RETIRED.L1_HIT/"):
        with pytest.raises(EventError, match="run `pmuscope catalog add`"):
            resolver.resolve_text(name)


@pytest.mark.usefixtures("catalog")
@pytest.mark.parametrize(
    ("builder", "name", "pmus", "config", "config1"),
    [
        (trees.skylake_xeon, "mem_load_retired.l1_hit:u", 1, 0x01D1, 0),
        (trees.skylake_xeon, "cpu/L1D_PEND_MISS.PENDING,cmask=2/", 1, 0x0200_0148, 0),
        (trees.skylake_xeon, "UNC_CHA_TOR_OCCUPANCY.IA_MISS_DRD/thresh=1/", 28, 0x0100_2136, 0x40433 << 32),
        (trees.skylake_xeon, "imc_3/UNC_M_CAS_COUNT.RD/", 1, 0x0304, 0),
        (trees.sapphire_rapids, "FRONTEND_RETIRED.DSB_MISS", 1, 0x01C6, 0x11),
        (trees.genoa, "de_no_dispatch_per_slot.backend_stalls", 1, 0x1_0000_1EA0, 0),
        (trees.genoa, "umc_cas_cmd.rd", 24, 0x10A, 0),
        (trees.kunpeng, "l1d_cache_rd", 1, 0x40, 0),
        (trees.kunpeng, "rd_spipe", 32, 0x20, 0),
        (trees.hybrid_laptop, "BR_INST_RETIRED.ALL_BRANCHES", 2, 0xC4, 0),
        (trees.hybrid_laptop, "TOPDOWN_FE_BOUND.ALL", 1, 0x71, 0),
        (trees.big_little, "stall_frontend_tlb", 1, 0xE2, 0),
        (trees.big_little, "arm_cmn/hnf_cache_miss,bynodeid,nodeid=8/", 1, 0x8_8001_0005, 0),
    ],
)
def test_vendor_names_resolve(machine, builder, name, pmus, config, config1):
    (event,) = Resolver(Sysfs(str(machine(builder)))).resolve_text(name)
    assert [(one.config, one.config1) for one in event.encodings] == [(config, config1)] * pmus


@pytest.mark.usefixtures("catalog")
def test_system_events_go_by_identifier(tmp_path):
    tree = trees.Tree(tmp_path)
    for unit, identifier in enumerate(("43c02", "47700")):
        tree.pmu(f"arm_cmn_{unit}", "type=0-15 eventid=16-26", cpumask=[0], identifier=identifier)
    (event,) = Resolver(Sysfs(str(tree.path))).resolve_text("hnf_cache_miss")
    assert [one.pmu.name for one in event.encodings] == ["arm_cmn_0"]


@pytest.mark.usefixtures("catalog")
def test_a_name_says_why_it_is_unknown_or_uncounted(machine, monkeypatch):
    sysfs = Sysfs(str(machine(trees.sapphire_rapids)))
    assert (
        Resolver(sysfs).resolve_text("UNC_MDF_FAST_ASSERTED.AD_BNC")[0].why_missing
        == "this machine has no uncore_mdf PMU"
    )
    with pytest.raises(EventError, match=r"Did you mean MEM_LOAD_RETIRED\.L1_HIT"):
        Resolver(sysfs).resolve_text("MEM_LOAD_RETIRED.L1_HTI")
    monkeypatch.setenv("PERF_CPUID", "GenuineIntel-99-1-0")
    with pytest.raises(EventError, match="The catalog lacks this CPU, GenuineIntel-99-1-0"):
        Resolver(sysfs).resolve_text("MEM_LOAD_RETIRED.L1_HIT")


def test_cpu_ids(machine, tmp_path):
    assert read_cpu_id(Sysfs(str(machine(trees.kunpeng)))) == "0x00000000481fd010"
    assert read_cpu_id(Sysfs(str(machine(trees.hybrid_laptop)))) == "GenuineIntel-6-BA-2"
    tree = trees.Tree(tmp_path)
    tree.write("devices/system/cpu/modalias", "cpu:type:x86,ven0002fam0019mod0011:feature:,0000")
    assert read_cpu_id(Sysfs(str(tree.path))) == "AuthenticAMD-25-11"
