"""`trace record` on real kernels, against a PMU that behaves as a shared ETR: see modules/lab_etr.c."""

import ctypes
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from support import need_tool, pmuscope

from lab import guest
from lab.scenarios import BOTH_KERNELS, scenario
from pmuscope.cli.main import main
from pmuscope.formats.perfdata.auxtrace import read_aux
from pmuscope.formats.perfdata.reader import PerfData
from pmuscope.formats.perfdata.sideband import SideBand
from pmuscope.trace.opening import open_trace

TICK_NS = 40_000
FRAME = 16
PR_SET_DUMPABLE = 4
BUFFER = 256 << 10
PARAMETERS = Path("/sys/module/lab_etr/parameters")


def seconds_to_produce(buffers, sources):
    return buffers * BUFFER / FRAME / sources * TICK_NS / 1e9


def start(*arguments, output="perf.data", **options):
    return guest.start("trace", "record", "--json", "--buffer", BUFFER, "-o", output, *arguments, **options)


def record(*arguments, **options):
    """The command's own output comes before the account."""
    return json.loads(start(*arguments, **options).finish().stdout.splitlines()[-1])


def wait_for_trace(path):
    while not (os.path.exists(path) and os.path.getsize(path) > BUFFER // 4):
        time.sleep(0.02)


def ticks_by_id(path):
    """The numbers in each source's frames, read without pmuscope's own frame code."""
    trace = open_trace(path)
    data = b"".join(part for block in range(len(trace.split.blocks)) for part in trace.block_bytes(block))
    frames = np.frombuffer(data, np.uint8).reshape(-1, FRAME)
    frames = frames[frames[:, 0] != 0xFF]  # barriers
    ticks = np.ascontiguousarray(frames[:, 1::2]).view("<i8").ravel()
    return {int(byte) >> 1: ticks[frames[:, 0] == byte] for byte in np.unique(frames[:, 0])}


def kept_by_tenth(outcome, account, name="perf.data"):
    """The share of all sources' ticks that the file has, in each tenth of the run."""
    sources = ticks_by_id(outcome.directory / name)
    assert all(len(np.unique(ticks)) == len(ticks) for ticks in sources.values())
    ticks, due = np.concatenate(list(sources.values())), account["duration_ns"] / TICK_NS
    counts = np.histogram(ticks, 10, (ticks.max() - due, ticks.max()))[0]
    return counts / (due / 10 * account["plan"]["sources"])


def read_everything(path):
    with PerfData(path) as file:
        side_band = SideBand(file)
        return file.header, read_aux(file, also=side_band.add), side_band, file.problems


@scenario(kernels=BOTH_KERNELS, modules=["lab_etr first_id=0x21"])
def twenty_buffers():
    run = ("-a", "--duration", seconds_to_produce(20, sources=4))
    return record(*run), record(*run, "--poll", "off", output="unpolled.data")


def test_polling_keeps_every_tenth_of_the_run(twenty_buffers):
    account = twenty_buffers.value[0]
    kept = kept_by_tenth(twenty_buffers, account)
    print(f"kept {kept.mean():.2%}, and of the worst tenth {kept.min():.2%}")
    assert kept.min() >= 0.95
    assert account["wraps"] == account["failed_starts"] == account["lost_records"] == 0


def test_without_polling_only_the_last_buffer_is_kept(twenty_buffers):
    account = twenty_buffers.value[1]
    kept = kept_by_tenth(twenty_buffers, account, "unpolled.data")
    print(f"kept {kept.mean():.2%}")
    assert kept.mean() == pytest.approx(0.05, abs=0.005)
    assert not kept[:9].any()
    assert (account["polls"], account["wraps"], account["whole_share"]) == (0, 1, 0)
    assert account["bytes_by_tenth"] == [0] * 9 + [account["bytes"]]


def test_the_account_is_true(twenty_buffers):
    account = twenty_buffers.value[0]
    kept = kept_by_tenth(twenty_buffers, account)
    assert kept.mean() - 0.03 <= account["whole_share"] <= kept.mean()
    assert account["bytes"] == open_trace(twenty_buffers.directory / "perf.data").split.blocks["size"].sum()
    assert account["bytes_by_tenth"] == pytest.approx(kept / kept.sum() * account["bytes"], rel=0.03)


def test_the_period_tunes_itself_to_half_a_buffer(twenty_buffers):
    fills = twenty_buffers.value[0]["per_poll"]["fill"]
    assert fills[0] < 0.1
    assert fills[-20:] == pytest.approx([0.5] * 20, abs=0.05)


def test_flushes_rotate_over_the_rings(twenty_buffers):
    cpus = open_trace(twenty_buffers.directory / "perf.data").split.blocks["cpu"][:-1]
    assert (np.diff(cpus) % 4 == 1).all()


def test_the_file_has_the_real_trace_ids_and_what_already_ran(twenty_buffers):
    header, found, side_band, problems = read_everything(twenty_buffers.directory / "perf.data")
    assert not problems
    assert found.info.words[0] == 1
    ids = sorted(ticks_by_id(twenty_buffers.directory / "perf.data"))
    assert list(found.info.words[3 + 4 :: 10]) == ids
    assert ids[0] == (0x10 if twenty_buffers.kernel == "6.1" else 0x21)
    assert header.events[0].name == "cs_etm/timestamp,contextid/"
    assert any(one.kernel and one.build_id for one in side_band.mmaps)
    assert any("libc" in one.path and one.build_id for one in side_band.mmaps)


@scenario(modules=["lab_etr"])
def too_slow():
    return record("-a", "--poll", "400ms", "--duration", 2.1)


def test_tracing_goes_on_after_truncated(too_slow):
    account = too_slow.value
    assert account["per_poll"]["wraps"] == [1] * 5
    assert account["per_poll"]["period_ns"] == pytest.approx([400e6] * 5, rel=0.03)
    assert account["whole_share"] < 0.06
    sources = ticks_by_id(too_slow.directory / "perf.data")
    assert [np.count_nonzero(np.diff(ticks) > 1000) for ticks in sources.values()] == [4] * 4


@scenario(modules=["lab_etr tick_ns=10000 sparseness=32"])
def burst():
    recorder = start("-a", "--duration", 3)
    wait_for_trace("perf.data")
    time.sleep(0.5)
    (PARAMETERS / "sparseness").write_text("1")
    return recorder.finish().json


def test_the_period_shortens_after_a_wrap(burst):
    polls = burst.value["per_poll"]
    assert max(polls["period_ns"]) == pytest.approx(100e6, rel=0.05)
    assert 1 <= burst.value["wraps"] <= 2
    assert polls["fill"][-20:] == pytest.approx([0.5] * 20, abs=0.15)


@scenario(modules=["lab_etr tick_ns=10000"])
def one_ring():
    return record("-C", 2, "--poll", "130ms", "--duration", 1.4)


def test_a_single_ring_is_emptied_before_the_restart(one_ring):
    assert min(one_ring.value["per_poll"]["fill"]) > 0.75
    assert one_ring.value["wraps"] == 0
    assert list(ticks_by_id(one_ring.directory / "perf.data")) == [0x14]


@scenario(kernels=BOTH_KERNELS, modules=["lab_etr tick_ns=4000"], programs=["spin"])
def tasks():
    run = ("--buffer", "128K", "--duration", 0.66)  # twenty buffers from each thread
    command = record(*run, "--sink", "tmc_etr0", "--", "sh", "-c", "spin 100000; true")
    with subprocess.Popen(["spin", "100000", "2"]) as running:
        time.sleep(0.02)
        attached = record(*run, "-p", running.pid, output="attached.data")
        running.kill()
    start("--", "sh", "-c", "exit 3", output="status.data").finish(status=3)
    return command, attached, running.pid


def test_a_command_is_traced_with_its_children(tasks):
    account = tasks.value[0]
    header, _, side_band, _ = read_everything(tasks.directory / "perf.data")
    assert account["bytes"] / FRAME * 4000 > 0.85 * account["duration_ns"]
    assert account["wraps"] == 0
    assert header.events[0].attr.config2 == 0x5EED0001
    assert sorted(comm.name for comm in side_band.comms if comm.exec) == ["sh", "spin"]


def test_a_running_process_is_traced_with_its_threads(tasks):
    _, account, pid = tasks.value
    _, _, side_band, _ = read_everything(tasks.directory / "attached.data")
    assert account["plan"]["sources"] == len(side_band.comms) == 2
    assert account["bytes"] / FRAME * 4000 > 0.75 * 2 * account["duration_ns"]
    assert any(one.pid == pid and one.path.endswith("/spin") for one in side_band.mmaps)


@scenario(modules=["lab_etr"], programs=["spin"])
def options():
    filtered = record("--filter", "filter 0x700/0x40@/run/bin/spin", "--", "spin", 5, output="filtered.data")
    resolved = [int((PARAMETERS / name).read_text()) for name in ("filter_start", "filter_size")]
    strobed = [record("-a", "--strobe", 3, "--poll", poll, "--duration", 1) for poll in ("auto", "off")]
    delayed = record("-D", 300, "--duration", 0.1, "-a", "--", "sleep", 60)
    bad = guest.pmuscope("trace", "record", "-e", "cs_etm/configid=5/", "-a", "-o", "bad.data", status=2)
    return filtered, resolved, strobed, delayed, bad.stderr


def test_the_kernel_resolves_a_filter_when_the_file_is_mapped(options):
    assert options.value[1] == [0x400700, 0x40]


def test_a_preset_strobes_with_and_without_polling(options):
    for account in options.value[2]:
        assert account["bytes"] == pytest.approx(4 * FRAME * account["duration_ns"] / TICK_NS / 8, rel=0.03)


def test_a_delay_is_not_traced(options):
    assert options.value[3]["bytes"] == pytest.approx(4 * FRAME * 100e6 / TICK_NS, rel=0.15)


def test_a_setting_that_the_driver_refuses_is_reported(options):
    assert "the driver refused the event's settings" in options.value[4]
    assert not (options.directory / "bad.data").exists()


@scenario(modules=["lab_etr"], how=["SIGINT", "SIGKILL"])
def strobing_settings(how):
    subprocess.run(["mount", "-t", "tmpfs", "none", "/sys/kernel"], check=True)
    try:
        files = [
            Path(f"/sys/kernel/config/cs-syscfg/features/strobing/params/{name}/value")
            for name in ("window", "period")
        ]
        for file, default in zip(files, ("0x1388\n", "0x2710\n"), strict=True):
            file.parent.mkdir(parents=True)
            file.write_text(default)
        recorder = start("-a", "--strobe", "2000:50")
        wait_for_trace("perf.data")
        during = [file.read_text() for file in files]
        recorder.signal(signal.Signals[how])
        status = recorder.wait().status
        time.sleep(1)
        return during, [file.read_text() for file in files], status
    finally:
        subprocess.run(["umount", "/sys/kernel"], check=True)


def test_strobing_settings_are_restored_and_the_file_opens(strobing_settings):
    during, after, status = strobing_settings.value
    killed = strobing_settings.parameters["how"] == "SIGKILL"
    assert (during, after) == (["2000", "50"], ["0x1388\n", "0x2710\n"])
    assert status == (-signal.SIGKILL if killed else 0)
    listed = json.loads(
        pmuscope("trace", "blocks", "--json", strobing_settings.directory / "perf.data").stdout
    )
    assert listed["bytes"] > 0
    assert bool(listed["notes"]) == killed


@scenario(modules=["lab_etr"])
def rivals():
    first = start("-C", 0, "--poll", "off", output="first.data")
    while not os.path.exists("first.data"):
        time.sleep(0.05)
    time.sleep(0.5)
    second = guest.pmuscope("trace", "record", "-C", 1, "--duration", 0.3, "-o", "second.data").stderr
    third = guest.pmuscope("trace", "record", "-C", 0, "--duration", 0.3, status=2).stderr
    first.signal(signal.SIGTERM)
    first.finish()
    return second, third


def test_a_sink_or_a_unit_in_use_is_reported(rivals):
    assert "another program has the sink" in rivals.value[0]
    assert "another program has the PMU to itself" in rivals.value[1]


@scenario(modules=["lab_etr"], programs=["spin"])
def ordinary_user():
    guest.PARANOID.write_text("2")
    refused = guest.pmuscope("trace", "record", "-a", status=2, user=guest.USER).stderr

    def as_after_a_login():
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)  # setuid clears it, and only exec sets it again
        return main(["trace", "record", "--", "spin", "50"])

    return refused, guest.Process(as_after_a_login, user=guest.USER).finish().stderr


def test_an_ordinary_user_gets_smaller_buffers_and_no_kernel(ordinary_user):
    refused, report = ordinary_user.value
    print(report)
    assert "perf_event_paranoid is 2" in refused
    assert "There is no room for buffers of 4 MiB" in report
    header, found, _, _ = read_everything(ordinary_user.directory / "perf.data")
    assert header.events[0].attr.exclude_kernel
    assert len(found.payloads)


@scenario(modules=["lab_etr per_cpu=1 tick_ns=10000"])
def trbe():
    recorder = start("-a", "--duration", 2)
    wait_for_trace("perf.data")
    recorder.signal(signal.SIGSTOP)  # long enough for the rings to fill
    time.sleep(0.5)
    recorder.signal(signal.SIGCONT)
    return recorder.finish().json


def test_sinks_with_an_interrupt_are_drained_unpolled_and_restarted_when_full(trbe):
    account, trace = trbe.value, open_trace(trbe.directory / "perf.data")
    assert account["polls"] == 0
    assert account["wraps"] + account["failed_starts"] >= 4
    assert account["whole_share"] < 0.8
    assert {unit.protocol for unit in trace.units} == {"ETE"}
    assert not trace.split.blocks["framed"].any()
    for ticks in ticks_by_id(trbe.directory / "perf.data").values():
        assert np.count_nonzero(np.diff(ticks) > 1000) == 1
        assert len(ticks) * 10_000 > 1.4e9


@scenario(modules=["lab_etr per_cpu=1 name=arm_spe_0"], programs=["spin"])
def spe():
    return record("--", "sh", "-c", "sleep 0.01; spin 50")


def test_spe_is_captured_in_a_file_that_perf_reads_as_spe(spe):
    assert spe.value["plan"]["event"] == "arm_spe_0/ts_enable/"
    command = [need_tool("perf"), "report", "-f", "-D", "-i", spe.directory / "perf.data"]
    dump = subprocess.run(command, capture_output=True, text=True, errors="replace").stdout
    assert "ARM SPE data: size" in dump
    assert "PERF_RECORD_SWITCH" in dump
