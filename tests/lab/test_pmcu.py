"""The PMCU engine, against modules/lab_pmcu.c and the real core PMU driver."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

import pmuscope
from lab import guest
from lab.scenarios import BOTH_KERNELS, scenario
from pmuscope.capture.groups import open_event
from pmuscope.capture.pmcu.unit import Capture, find_units
from pmuscope.events.pmus import Pmus
from pmuscope.linux import abi, syscalls
from pmuscope.linux.sysfs import Sysfs
from pmuscope.plan.model import Place
from pmuscope.recording.slices import Flag

DEVICES = Path("/sys/bus/event_source/devices")
LISTS = [DEVICES / f"hisi_pmcu_sccl{die}/user_events" for die in (1, 3)]
DIE_AND_SLOT = {0: (1, 4), 1: (1, 9), 2: (3, 4), 3: (3, 9)}
COUNTING_SHARE = 1000 / 1020  # the rest of the time goes on switching
ENGINE = ("--engine", "pmcu")


def names(count):
    return [f"r{0x100 + number:x}" for number in range(count)]


def per_ms(name, cpu):
    die, slot = DIE_AND_SLOT[cpu]
    return (1000 if name == "cycles" else int(name[1:], 16) + 1) * (slot + 1) * die


def record(events, *options, status=0):
    return guest.pmuscope("record", *ENGINE, "-e", ",".join(events), *options, status=status)


def wait_until_listed(word):
    while not all(word in path.read_text() for path in LISTS):
        time.sleep(0.05)
    time.sleep(0.3)


def assert_true_counts(run, events, period_ms=1):
    """Each turn is exact, the turns cover the run, and the totals are the rate times the run's length."""
    slices = [row for row in run.slices().to_pylist() if row["running_ns"]]
    assert {(row["name"], row["cpu"]) for row in slices} == {
        (name, cpu) for name in events for cpu in range(4)
    }
    assert all(row["count"] == per_ms(row["name"], row["cpu"]) * period_ms for row in slices)
    health = run.health
    assert health.complete and health.slices_delivered == health.slices_due
    for row in run.totals(by="cpu").to_pylist():
        truth = per_ms(row["name"], row["cpu"]) * health.duration_ns / 1e6
        assert row["value"] == pytest.approx(truth, rel=0.03), row


@scenario(kernels=BOTH_KERNELS, modules=["lab_pmcu"])
def full_list():
    LISTS[0].write_text("10 0x11")
    record([*names(240), "cycles"], "-a", "--duration", 1.5)
    return [path.read_text() for path in LISTS]


def test_240_events_on_two_dies_over_several_chunks(full_list):
    run = pmuscope.load(full_list.directory / "run.pmu")
    assert_true_counts(run, [*names(240), "cycles"])
    assert (run.health.slice_ns, run.health.revisit_ns) == (1_000_000, 30_000_000)
    coverage = {row["name"]: row["coverage"] for row in run.totals().to_pylist()}
    assert coverage.pop("cycles") == pytest.approx(COUNTING_SHARE, rel=0.01)
    assert list(coverage.values()) == pytest.approx([COUNTING_SHARE / 30] * 240, rel=0.04)


def test_the_event_lists_are_restored(full_list):
    assert full_list.value == ["0x0010\n0x0011\n", ""]


def test_context_ids_split_the_totals(full_list):
    run = pmuscope.load(full_list.directory / "run.pmu")
    by_pid = {row["pid"]: row["value"] for row in run.totals(by="pid").to_pylist() if row["name"] == "r100"}
    assert set(by_pid) == {
        1000 * die + 10 * slot + odd for die, slot in DIE_AND_SLOT.values() for odd in (0, 1)
    }
    assert sum(by_pid.values()) == pytest.approx(run.totals()["value"][0].as_py())
    assert by_pid[3090] == pytest.approx(by_pid[3091], rel=0.1)


@scenario(modules=["lab_pmcu"])
def early_stops():
    """Both end long before the 7.65 s that a batch would take in a large chunk."""
    record(names(11), "--slice", 2, "-o", "command.pmu", "--", "sleep", "0.5")
    recorder = guest.start("record", *ENGINE, "-e", "r100", "-a", "-o", "interrupted.pmu")
    wait_until_listed("0x0100")
    time.sleep(0.3)
    recorder.signal(signal.SIGINT)
    recorder.finish()
    killed = guest.start("record", *ENGINE, "-e", "r101", "-a", "-o", "killed.pmu")
    wait_until_listed("0x0101")
    killed.signal(signal.SIGKILL)
    killed.wait()
    time.sleep(1)
    return [path.read_text() for path in LISTS]


def test_an_early_stop_loses_nothing(early_stops):
    assert_true_counts(pmuscope.load(early_stops.directory / "command.pmu"), names(11), period_ms=2)
    assert_true_counts(pmuscope.load(early_stops.directory / "interrupted.pmu"), ["r100"])


def test_a_killed_recorder_restores_the_lists(early_stops):
    assert early_stops.value == ["", ""]


@scenario(modules=["lab_pmcu"])
def by_name():
    events = ("-e", "cycles,inst_retired", "-M", "ratio=cache\\-misses/instructions", "-C", 3)
    return guest.pmuscope("stat", *ENGINE, *events, "--duration", 0.3, "--by", "cpu", "--json").json["totals"]


def test_names_and_metrics_on_one_cpu(by_name):
    values = {(row["name"], row["cpu"]): row["value"] for row in by_name.value}
    assert set(values) == {("cycles", 3), ("inst_retired", 3), ("ratio", 3)}
    assert values["cycles", 3] / values["inst_retired", 3] == pytest.approx(1000 / (0x08 + 1))
    assert values["ratio", 3] == pytest.approx((0x03 + 1) / (0x08 + 1))


@scenario(modules=["lab_pmcu compatible=1"])
def compatible():
    record([*names(12), "cycles"], "-a", "--duration", 0.5)


def test_compatibility_mode_has_five_counters_and_none_for_cycles(compatible):
    run = pmuscope.load(compatible.directory / "run.pmu")
    values = {row["name"]: row["value"] for row in run.totals().to_pylist()}
    assert values["cycles"] / values["r100"] == pytest.approx((0x11 + 1) / (0x100 + 1), rel=0.01)
    assert run.health.revisit_ns == 3_000_000
    assert any("compatibility mode" in note for note in run.health.notes)


@scenario(modules=["lab_pmcu clusters=4 every_slot=1"])
def raw_stream():
    unit = find_units(Pmus(Sysfs()))[1]
    with (
        unit.listing(range(0x100, 0x100 + 237)),
        Capture(unit, period_ms=1, samples=11, chunk_bytes=256 << 10) as capture,
    ):
        capture.enable()
        time.sleep(0.5)
        capture.disable()
        chunks = [chunk.data for chunk in capture.drain()]
    Path("stream").write_bytes(b"".join(chunks))
    record(["r100"], "-a", "--duration", 0.2)
    return list(map(len, chunks))


def test_the_drivers_raw_stream_decodes(raw_stream):
    assert raw_stream.value == [256 << 10] * 3 + [2 * 76_800]
    run = pmuscope.load(raw_stream.directory / "stream", format="pmcu", slice="1ms")
    expected = {
        (name, slot): (int(name[1:], 16) + 1) * (slot + 1) * 3 * 330
        for name in names(237)
        for slot in range(32)
    }
    expected |= {("cycles", slot): 1000 * (slot + 1) * 3 * 330 for slot in range(32)}
    totals = {(row["name"], row["cpu"]): row["value"] for row in run.totals(by="cpu").to_pylist()}
    assert totals == pytest.approx(expected)


def test_slots_that_match_no_cpus_are_not_given_any(raw_stream):
    run = pmuscope.load(raw_stream.directory / "run.pmu")
    assert run.totals(by="cpu")["cpu"].to_pylist() == [None]
    assert run.totals(by="slot").num_rows == 32


def perf_stat(event, *options):
    command = ["perf", "stat", "-x,", "-e", event, *options]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


@scenario(kernels=BOTH_KERNELS, modules=["lab_pmcu"])
def beside_perf():
    refusals = []
    for event in ("r11", "r11:D"):
        perf = perf_stat(
            event, "-C", "2", "--", "sh", "-c", "touch started; until [ -e done ]; do sleep 0.2; done"
        )
        while not os.path.exists("started"):
            time.sleep(0.05)
        refusals.append(record(["r100"], "-a", "--duration", 0.2, status=2).stderr)
        os.rename("started", "done")
        perf.communicate()
        os.unlink("done")
    recorder = guest.start("record", *ENGINE, "-e", "r100", "-a")
    wait_until_listed("0x0100")
    during = perf_stat("r11,r11:D", "-a", "--", "sleep", "0.2").communicate()[1]
    recorder.signal(signal.SIGINT)
    recorder.finish()
    after = perf_stat("r11", "-a", "--", "sleep", "0.2").communicate()[1]
    return {"refusals": refusals, "during": during, "after": after}


def test_it_refuses_to_start_while_perf_counts(beside_perf):
    for refusal in beside_perf.value["refusals"]:
        assert "Someone is using the core counters of CPU 2," in refusal


def test_perf_gets_no_counter_during_the_run(beside_perf):
    assert beside_perf.value["during"].count("<not counted>") == 2
    assert int(beside_perf.value["after"].split(",")[0]) > 0
    run = pmuscope.load(beside_perf.directory / "run.pmu")
    assert run.totals()["quality"].to_pylist() == ["estimate"]


@scenario(modules=["lab_pmcu"])
def intruder():
    """A pinned event that was opened earlier wins, even if it is enabled later."""
    fd = open_event({"type": abi.TYPE_RAW, "config": 0x11, "pinned": 1, "disabled": 1}, Place(cpu=2), "r11")
    recorder = guest.start("record", *ENGINE, "-e", "r100", "-a")
    wait_until_listed("0x0100")
    times = []
    for request in (abi.EVENT_IOC_ENABLE, abi.EVENT_IOC_DISABLE):
        time.sleep(0.7)
        syscalls.ioctl(fd, request, 0)
        times.append(time.monotonic_ns())
    time.sleep(1)
    recorder.signal(signal.SIGINT)
    recorder.finish()
    return times


def test_a_lost_reservation_marks_that_time_on_that_die(intruder):
    run = pmuscope.load(intruder.directory / "run.pmu")
    began, ended = (time_ns - run.layout.start_ns for time_ns in intruder.value)
    slices = run.slices()
    cpu, end, flags = (slices[name].to_numpy() for name in ("cpu", "end_ns", "flags"))
    suspect = flags & Flag.SUSPECT > 0
    assert suspect[(cpu >= 2) & (end > began) & (end < ended)].all()
    assert not suspect[(cpu < 2) | (end < began - 4e8) | (end > ended + 4e8)].any()
    assert run.totals(by="socket")["quality"].to_pylist() == ["estimate", "suspect"]
    assert any("lost its reservation of the counters of CPU 2" in note for note in run.health.notes)


@scenario(modules=["lab_pmcu"])
def stalled():
    recorder = guest.start("record", *ENGINE, "-e", ",".join(names(8)), "-a")
    wait_until_listed("0x0100")
    recorder.signal(signal.SIGSTOP)
    time.sleep(12)
    recorder.signal(signal.SIGINT)
    recorder.signal(signal.SIGCONT)
    recorder.finish()


def test_an_overrun_is_reported_as_unobserved_time(stalled):
    run = pmuscope.load(stalled.directory / "run.pmu")
    assert any("its buffer was full" in note for note in run.health.notes)
    assert 0.5 < run.health.slices_delivered / run.health.slices_due < 0.9
    assert all(0.5 < coverage < 0.9 for coverage in run.totals()["coverage"].to_pylist())


@scenario(modules=["lab_pmcu single_pages=1"])
def refusals():
    stat = ("stat", *ENGINE, "--duration", 0.1, "-e")
    return {
        "user": guest.pmuscope(*stat, "r100", status=2, user=guest.USER).stderr,
        "pages": guest.pmuscope(*stat, ",".join(names(240)), status=2).stderr,
        "lists": [path.read_text() for path in LISTS],
    }


def test_refusals_name_the_cause(refusals):
    assert "The PMCU needs root" in refusals.value["user"]
    assert "pieces of 4,096. Count fewer events" in refusals.value["pages"]
    assert refusals.value["lists"] == ["", ""]
