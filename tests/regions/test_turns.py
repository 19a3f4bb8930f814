"""More events than counters."""

import ctypes
import math
import os
import random
import threading

import pytest
from regions.region_work import ANY_CALL, GETPPID, by_region, call, total

import pmuscope
from pmuscope import Counters

CALLS = {
    "getppid": os.getppid,
    "getuid": os.getuid,
    "geteuid": os.geteuid,
    "getgid": os.getgid,
    "getegid": os.getegid,
    "getpid": os.getpid,
    "gettid": threading.get_native_id,
    "sched_getscheduler": lambda: os.sched_getscheduler(0),
    "getpriority": lambda: os.getpriority(os.PRIO_PROCESS, 0),
    "getresuid": os.getresuid,
    "getresgid": os.getresgid,
    "getsid": lambda: os.getsid(0),
}
THREE_SETS = [GETPPID, ANY_CALL, "raw_syscalls:sys_exit"]


def assert_each_execution(counters, expected, executions):
    rows = [row for row in counters.summary().to_pylist() if row["name"] != "duration_time"]
    assert {(row["region"], row["name"]): row["min"] for row in rows} == expected
    for row in rows:
        assert row["min"] == row["median"] == row["max"]
        assert row["value"] == pytest.approx(row["min"] * executions, rel=1e-12)
        assert row["low"] <= row["value"] <= row["high"] < math.inf
        assert abs(row["measured"] - executions / counters.turns) < 1
        assert row["coverage"] == row["measured"] / executions


def test_alternating_regions_each_get_24_events_on_4_counters(tracepoints):
    times = {"draw": range(1, 13), "blit": range(30, 18, -1)}
    events = [f"syscalls:sys_{edge}_{name}" for name in CALLS for edge in ("enter", "exit")]
    with Counters(events, counters=4) as counters:
        for _ in range(100):
            for region, counts in times.items():
                with counters.region(region):
                    for function, count in zip(CALLS.values(), counts, strict=True):
                        for _ in range(count):
                            function()
    assert counters.turns == 6
    expected = {(region, event): times[region][n // 2] for region in times for n, event in enumerate(events)}
    assert_each_execution(counters, expected, 100)


def test_alternating_regions_each_get_24_watchpoints():
    variables = (ctypes.c_long * 24)()
    events = [f"mem:{ctypes.addressof(variables) + 8 * n:#x}/8:w:u" for n in range(24)]
    times = {"draw": range(1, 25), "blit": range(26, 2, -1)}
    with Counters(events) as counters:
        for _ in range(100):
            for region, counts in times.items():
                with counters.region(region):
                    for n, count in enumerate(counts):
                        for _ in range(count):
                            variables[n] = 1
    expected = {(region, event): times[region][n] for region in times for n, event in enumerate(events)}
    assert_each_execution(counters, expected, 100)


def test_nested_regions_share_the_set_and_are_both_exact(tracepoints):
    with Counters(THREE_SETS, counters=1) as counters:
        for frame in range(300):
            with counters.region("frame"):
                call(1 if frame % 3 == 0 else 5)
                if frame % 3 == 0:  # in step with a plain round robin
                    with counters.region("shadows"):
                        call(4)
    for event in THREE_SETS:
        assert by_region(counters, event) == pytest.approx({"frame": 1500, "shadows": 400})
        assert by_region(counters, event, "measured")["frame"] == 100


def test_a_region_around_the_whole_loop_does_not_starve_it(tracepoints):
    with Counters([f"{ANY_CALL}:D", GETPPID, "syscalls:sys_exit_getppid"], counters=2) as counters:
        with counters.region("main"):
            for _ in range(9000):
                with counters.region("step"), counters.region("part"):
                    call(2)
        assert counters.turns == 2
    for event in (GETPPID, "syscalls:sys_exit_getppid"):
        assert by_region(counters, event) == pytest.approx({"main": None, "step": 18_000, "part": 18_000})
    # An event that stays on is still exact there, without the calls that switched sets.
    assert by_region(counters, f"{ANY_CALL}:D") == {"main": 18_000, "step": 18_000, "part": 18_000}
    assert "first execution of 'main'" in counters.health.notes[0]


def test_frames_with_many_draws_lose_only_the_first(tracepoints):
    with Counters(THREE_SETS, counters=1) as counters:
        draw = counters.region("draw")(call)
        for _ in range(1 + counters.turns):
            with counters.region("frame"):
                for _ in range(100):
                    draw(1)
    for event in THREE_SETS:
        assert by_region(counters, event) == pytest.approx({"frame": 400, "draw": 400})


def test_one_region_never_stands_in_for_another(tracepoints):
    with Counters(THREE_SETS, counters=1) as counters:
        for _ in range(90):
            with counters.region("busy"):
                call(1000)
        with counters.region("once"):
            pass
    once = [row for row in counters.summary().to_pylist() if row["region"] == "once"][:3]
    assert sorted((row["value"] for row in once), key=str) == [0, None, None]
    assert sum("it takes 3 executions" in row["note"] for row in once) == 2
    totals = counters.totals().to_pylist()
    assert [row["value"] for row in totals] == pytest.approx([90_000] * 3)
    assert sum(row["high"] == math.inf for row in totals) == 2


def test_a_thread_for_each_request_still_sees_every_set(tracepoints):
    with Counters(THREE_SETS, counters=1) as counters:
        for _ in range(6):
            thread = threading.Thread(target=counters.region("request")(call), args=(4,))
            thread.start()
            thread.join()
    assert [total(counters, event) for event in THREE_SETS] == [24] * 3


def test_intervals_hold_for_periodic_and_random_work_read_as_it_goes(tracepoints):
    rng = random.Random(5)
    shapes = [lambda n: 20 * (n % 3 == 0), lambda n: int(rng.expovariate(0.2)), lambda n: n // 30]
    truths = dict.fromkeys(map(str, range(60)), 0)
    with Counters(THREE_SETS, counters=1) as counters:
        for name in truths:
            for n in range(300):
                times = shapes[int(name) % 3](n)
                truths[name] += times
                with counters.region(name):
                    call(times)
                if n % 100 == 7:
                    counters.totals()
    rows = counters.totals(by="region").to_pylist()
    assert sum(row["low"] <= truths[row["region"]] <= row["high"] for row in rows) >= 0.8 * len(rows)
    assert all(row["high"] < 3 * truths[row["region"]] for row in rows)


def test_measure_reruns_until_every_event_is_whole(tracepoints):
    runs = []

    def work():
        runs.append(None)
        call(11)

    rows = pmuscope.measure(work, [*THREE_SETS, "major-faults"], counters=1).to_pylist()
    assert len(runs) == 3
    assert [(row["value"], row["coverage"], row["quality"]) for row in rows[:3]] == [(11, 1, "exact")] * 3
    assert pmuscope.measure(work, GETPPID)["value"].to_pylist() == [11]
    assert len(runs) == 4


def test_measure_passes_exceptions_on():
    with pytest.raises(ZeroDivisionError):
        pmuscope.measure(lambda: 1 / 0, "page-faults")
