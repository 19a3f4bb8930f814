"""perf_event_mux_interval_ms is changed only for an explicit --slice, and restored on every way out."""

import signal
import time

from lab import guest
from lab.counters import cycle_counters
from lab.scenarios import scenario

ORIGINAL = 7  # not the kernel's default, so that restoring cannot be a guess
RING = ("-a", "-e", cycle_counters(14), "--engine", "ring")


def interval():
    return int(guest.mux_interval_file(guest.CORE_PMU).read_text())


def set_original():
    guest.mux_interval_file(guest.CORE_PMU).write_text(str(ORIGINAL))


def end(recorder, how):
    if how != "duration":
        recorder.signal(signal.Signals[how])
    finished = recorder.finish(-signal.SIGKILL if how == "SIGKILL" else 0)
    if how == "SIGKILL":
        time.sleep(1)  # another process restores it
    return finished


@scenario(how=["duration", "SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
def one_recorder(how):
    set_original()
    recorder = guest.record(*RING, "--slice=2ms", "--duration", 1 if how == "duration" else 60)
    during = interval()
    return during, end(recorder, how).stderr, interval()


def test_an_explicit_slice_changes_it_until_the_end(one_recorder):
    during, said, after = one_recorder.value
    assert (during, after) == (2, ORIGINAL)
    assert "perf_event_mux_interval_ms is 2 for this run" in said


@scenario(how=["SIGTERM", "SIGKILL"], leaver=[0, 1])
def two_recorders(how, leaver):
    set_original()
    recorders = [guest.record(*RING, "--slice=2ms", output=name) for name in ("a.pmu", "b.pmu")]
    end(recorders.pop(leaver), how)
    between = interval()
    end(recorders.pop(), how)
    return between, interval()


def test_the_last_of_two_recorders_restores_it(two_recorders):
    assert two_recorders.value == (2, ORIGINAL)


@scenario()
def unasked():
    set_original()
    cases = {
        "default slice": RING,
        "switch engine": ("-a", "-e", cycle_counters(14), "--engine", "switch", "--slice=2ms"),
        "no rotation": ("-a", "-e", cycle_counters(7), "--engine", "ring", "--slice=2ms"),
    }
    seen = {}
    for name, options in cases.items():
        recorder = guest.record(*options, "--duration", 0.5, output=name)
        seen[name] = interval(), "mux_interval" in recorder.finish().stderr
    return seen


def test_it_is_left_alone_otherwise(unasked):
    assert set(unasked.value.values()) == {(ORIGINAL, False)}


@scenario()
def failed_runs():
    set_original()
    guest.pmuscope("record", *RING, "--slice=2ms", "-o", "/nowhere/run.pmu", status=2)
    after_bad_output = interval()
    guest.pmuscope("record", *RING, "--slice=2ms", "--", "no-such-program", status=127)
    return after_bad_output, interval()


def test_an_error_restores_it(failed_runs):
    assert failed_runs.value == (ORIGINAL, ORIGINAL)
