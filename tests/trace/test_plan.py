"""From options to the event, the forecast and the period, on sysfs trees of machines that are not here."""

import json

import pytest
from support import pmuscope, shared_data
from trace_files import assemble

from pmuscope.capture.target import Target
from pmuscope.cli.main import main
from pmuscope.durations import MS
from pmuscope.events.resolver import Resolver
from pmuscope.formats.perfdata.auxtrace import read_aux
from pmuscope.formats.perfdata.reader import PerfData
from pmuscope.linux.sysfs import Sysfs
from pmuscope.trace import opencsd
from pmuscope.trace.account import Account, Harvest
from pmuscope.trace.budget import Tuner
from pmuscope.trace.checkup import check_trace
from pmuscope.trace.info import Clock, auxtrace_info
from pmuscope.trace.setup import Setup, TraceRequest

A53 = {"trcidr/trcidr0": "0x28000ea1", "trcidr/trcidr1": "0x4100f400", "trcidr/trcidr2": "0x488"}
A53 |= {"trcidr/trcidr8": "0x0", "mgmt/trcauthstatus": "0xcc"}
CS_ETM = {
    "type": "9",
    "nr_addr_filters": "2",
    "format/preset": "config:0-3",
    "format/cycacc": "config:12",
    "format/contextid": "config:14",
    "format/timestamp": "config:28",
    "format/sinkid": "config2:0-31",
    "format/configid": "config2:32-63",
    "events/autofdo": "configid=0xa7c3dddd",
    "sinks/tmc_etr0": "0x1234",
}


def machine(root, pmu="cs_etm", files=CS_ETM, unit=A53, cpus=4):
    tree = {"devices/system/cpu/online": f"0-{cpus - 1}"}
    files = files | {f"cpu{cpu}/{name}": text for cpu in range(cpus) for name, text in unit.items()}
    tree |= {f"bus/event_source/devices/{pmu}/{name}": text for name, text in files.items()}
    for name, text in tree.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def test_the_checkup_names_the_trace_pmu_and_a_missing_library(tmp_path, monkeypatch):
    monkeypatch.setattr(opencsd, "LIBRARY", "libabsent.so.1")
    monkeypatch.setattr(opencsd, "library", opencsd.library.__wrapped__)
    recording, decoding = check_trace(Resolver(Sysfs(str(machine(tmp_path)))))
    assert (recording.ok, decoding.ok) == (True, False)
    assert "cs_etm" in recording.detail
    assert "apt install libopencsd1" in decoding.detail


@pytest.fixture
def plan(tmp_path, capsys):
    def run(*arguments, status=0, **description):
        root = machine(tmp_path / "sys", **description)
        assert main(["trace", "plan", "--json", "--sysfs", str(root), *map(str, arguments)]) == status
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out)

    return run


def test_the_forecast(plan):
    planned = plan("-a", "--rate", "100M", "--buffer", "3M")
    assert (planned["sources"], planned["buffer_bytes"]) == (4, 4 << 20)
    assert (planned["fill_ns"], planned["period_ns"], planned["keeps_up"]) == (10 * MS, 5 * MS, True)
    assert plan("--rate", "100M", "--", "true")["fill_ns"] == 40 * MS


def test_a_buffer_that_polling_cannot_serve_gets_the_size_that_it_could(plan):
    planned = plan("-a", "--buffer", "512K")
    assert not planned["keeps_up"]
    assert "--buffer 4MiB" in planned["notes"][0]
    assert plan("-a", "--buffer", "4MiB")["keeps_up"]
    assert not plan("-a", "--poll", "50ms")["keeps_up"]


def test_strobing_lowers_the_rate_and_is_never_called_safe(tmp_path):
    printed = pmuscope(
        "trace", "plan", "--sysfs", machine(tmp_path), "-a", "--strobe", 9, "--poll", "off"
    ).stdout
    assert "4 sources × 256 MiB/s × 1/4096 = 256 KiB/s" in printed
    assert "keeps up  no" in printed
    assert "neither flushes the sink nor keeps it from wrapping" in printed


def test_options_become_config_words(plan):
    assert plan("-a")["config"] == 1 << 28 | 1 << 14
    planned = plan("-a", "-e", "cs_etm/@tmc_etr0,cycacc,timestamp=0/u", "--no-context-ids", "--strobe", 3)
    assert (planned["config"], planned["config2"]) == (1 << 12 | 3, 0xA7C3DDDD << 32 | 0x1234)
    assert plan("-a", "--strobe", "2000:50")["config"] & 0xF == 0


def test_a_newer_kernel_at_el2_with_trbe(tmp_path):
    files = CS_ETM | {"format/timestamp": "config:4-7", "format/contextid": "config:15", "sinks/trbe0": "0x1"}
    sysfs = Sysfs(str(machine(tmp_path, files=files, unit=A53 | {"mgmt/trcdevarch": "0x47705a13"})))
    setup = Setup(TraceRequest(Target(all_cpus=True)), sysfs)
    assert (setup.encoding.config, setup.polls) == (9 << 4 | 1 << 15, False)
    assert (setup.units[0].protocol, setup.units[0].registers["TRCCONFIGR"]) == (
        "ETE",
        1 << 15 | 1 << 11 | 1 << 7,
    )
    assert Setup(TraceRequest(Target(all_cpus=True), sink="tmc_etr0"), sysfs).polls


def test_a_ptm_gets_no_context_ids(plan):
    assert (
        plan("-a", unit={"mgmt/etmccer": "0x34c01ac2", "mgmt/etmidr": "0x411cf312"})["event"]
        == "cs_etm/timestamp/"
    )


def test_intel_pt_is_described_as_perf_described_it(tmp_path):
    with PerfData(shared_data("traces/perf-data/quipper/perf.data.intel_pt-4.14")) as file:
        by_perf = read_aux(file).info
    terms = {"cyc": "1", "mtc": "9", "tsc": "10", "noretcomp": "11", "mtc_period": "14-17"}
    files = {f"format/{term}": f"config:{bits}" for term, bits in terms.items()}
    files |= {"type": by_perf.words[0], "max_nonturbo_ratio": by_perf.words[15]}
    files["tsc_art_ratio"] = "{}:{}".format(*by_perf.words[12:14])
    setup = Setup(TraceRequest(Target(all_cpus=True)), Sysfs(str(machine(tmp_path, "intel_pt", files, {}))))
    kind, words = auxtrace_info(setup, Clock(1 << 4, *by_perf.words[1:4], 0, 0), {})
    assert (setup.name, setup.polls) == ("intel_pt/tsc/", False)
    assert (kind, tuple(words)) == (by_perf.type, by_perf.words)


def test_filters_take_symbols(plan, tmp_path):
    source = ".global _start\n_start: nop\n.type work, %function\nwork: nop\nret\n.size work, 8\n"
    program = assemble(source, tmp_path / "app", "-Wl,-Ttext=0x401000,-z,max-page-size=0x1000")
    filters = ("--filter", f"filter work @ {program}", "--filter", "filter 0xffff0000/4096")
    assert plan(*filters, "--", "true")["filter"] == f"filter 0x1004/0x8@{program},filter 0xffff0000/0x1000"
    assert plan("--filter", f"start work@{program}", "--", "true")["filter"] == f"start 0x1004@{program}"
    assert "no functions named 'rest'" in plan("--filter", f"filter rest@{program}", "--", "true", status=2)
    assert "only when it traces tasks" in plan("--filter", f"filter *@{program}", "-a", status=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--sink tmc_etr", "Did you mean tmc_etr0?"),
        ("-e cs_emt//", "Did you mean cs_etm?"),
        ("-e cs_etm/cycac/", "Did you mean cycacc?"),
        ("-e cs_etm//,cycles", "is not one trace event"),
        ("-e software//", "writes no trace"),
        ("--strobe 10", "neither a preset from 1 to 9 nor WINDOW:PERIOD"),
        ("--strobe 70000:2", "The window is from 1 to 65535"),
        ("--buffer 1", "from 16K to 2G"),
        ("--rate fast", "is not a size"),
        ("--poll 10us", "Give 1ms or more"),
        ("--poll sometimes", "is not a duration"),
        ("-C 9", "is not online"),
        ("-G a", "cannot follow a cgroup"),
        ("--filter=main", "is not an address filter"),
        ("--filter=filter\t0x10", "needs a size"),
        ("--filter=start\t0x10,filter\t0x20/4", "cannot mix ranges"),
        ("--filter=stop\t1,stop\t2,stop\t3", "at most 2 address filters"),
    ],
)
def test_bad_options_name_the_cause(plan, arguments, message):
    assert message in plan(*arguments.split(" "), status=2)


def test_a_machine_with_no_trace_pmu_says_so(plan):
    assert "has no trace PMU" in plan(pmu="other", status=2)


def wraps_while_tuning(fill_per_ms, duration_ms):
    tuner, now_ms, wraps = Tuner(5 * MS, fixed=False), 0, 0
    while now_ms < duration_ms:
        period_ms = max(round(tuner.period_ns / MS), 1)
        fill = sum(fill_per_ms(ms) for ms in range(now_ms, now_ms + period_ms))
        tuner.observe(period_ms * MS, min(fill, 1), wrapped=fill > 1)
        now_ms, wraps = now_ms + period_ms, wraps + (fill > 1)
    return wraps, tuner.period_ns / MS


def test_the_period_settles_at_half_a_buffer_and_remembers_bursts():
    assert wraps_while_tuning(lambda ms: 1 / 40, 2000) == (0, pytest.approx(20))
    assert wraps_while_tuning(lambda ms: 0, 2000) == (0, 100)
    assert wraps_while_tuning(lambda ms: 1 / 10 if ms % 1000 > 800 else 0, 60_000)[0] <= 2


def test_the_account_adds_up():
    account = Account(1000)
    account.enter(100, Harvest(300, 300))
    account.enter(200, Harvest(500, 500), blind_ns=10)
    account.enter(900, Harvest(1000, 1000, wraps=1), blind_ns=20)
    account.enter(1000, Harvest(100, 100))
    summary = account.summary()
    assert (summary["bytes"], summary["blind_ns"], summary["whole_share"]) == (1900, 30, 0.29)
    assert summary["bytes_by_tenth"] == [300, 500, 0, 0, 0, 0, 0, 0, 1000, 100]
    assert (summary["per_poll"]["bytes"], summary["per_poll"]["fill"]) == ([800, 1000], [0.5, 1])
