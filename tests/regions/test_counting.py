"""Exact counts in regions: nesting, exceptions, threads and the file."""

import gc
import os
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from live import as_ordinary_user
from regions.region_work import ANY_CALL, GETPPID, by_region, call, fresh_pages, total, touch
from support import pmuscope as command
from support import pmuscope_json

import pmuscope
from pmuscope import Counters, PmuscopeError


def test_system_calls_are_exact_without_pmuscopes_own(tracepoints):
    with Counters([GETPPID, ANY_CALL]) as counters:
        for times in range(200):
            call(3)
            with counters.region("calls"):
                call(times)
            with counters.region("empty"):
                pass
    for event in (GETPPID, ANY_CALL):
        assert by_region(counters, event) == {"calls": 199 * 100, "empty": 0}
    row = counters.summary().to_pylist()[0]
    assert [row[name] for name in ("min", "median", "p99", "max", "mean")] == [0, 99, 197, 199, 99.5]
    assert (row["quality"], row["executions"], row["measured"]) == ("exact", 200, 200)
    own = {row["name"]: row for row in counters.overhead().to_pylist()}[ANY_CALL]
    assert (own["per_execution"], own["per_nested"], own["jitter"]) == (1, 2, 0)


def test_page_faults_are_exact():
    touch(fresh_pages(300))
    with Counters("page-faults") as counters:
        for _ in range(50):
            pages = fresh_pages(300)
            with counters.region("touch"):
                touch(pages)
        for _ in range(20_000):
            with counters.region("empty"):
                pass
    for column in ("min", "median"):
        assert by_region(counters, "page-faults", column) == {"touch": 300, "empty": 0}
    # The interpreter takes a fault of its own now and then.
    assert by_region(counters, "page-faults") == pytest.approx({"touch": 50 * 300, "empty": 0}, abs=3)


def test_decorator_and_exceptions(tracepoints):
    with Counters([GETPPID]) as counters:

        @counters.region("fails")
        def fails(times):
            """Its own words."""
            call(times)
            raise KeyError(times)

        for times in (2, 5):
            with pytest.raises(KeyError, match=str(times)):
                fails(times=times)
        assert counters.region("returns")(lambda: 7)() == 7
    assert fails.__doc__ == "Its own words."
    assert by_region(counters) == {"fails": 7, "returns": 0}


@pytest.mark.parametrize("draws", [3, 10_000])  # the second fills the log inside the frame
def test_a_region_includes_those_in_it_and_the_total_counts_each_once(tracepoints, draws):
    with Counters([GETPPID, ANY_CALL]) as counters:
        draw = counters.region("draw")(call)
        for _ in range(2):
            with counters.region("frame"):
                call(1)
                for _ in range(draws):
                    draw(2)
        draw(5)
    for event in (GETPPID, ANY_CALL):
        assert by_region(counters, event) == {"frame": 2 + 4 * draws, "draw": 5 + 4 * draws}
        assert total(counters, event) == 7 + 4 * draws
    tree = counters.totals(by="within,region").to_pylist()
    assert {(row["within"], row["region"]): row["value"] for row in tree}["frame", "draw"] == 4 * draws


@pytest.mark.parametrize("limit", [None, 1])
def test_recursion_is_one_execution(tracepoints, limit):
    with Counters([GETPPID, "syscalls:sys_enter_read"], counters=limit) as counters:

        @counters.region("descend")
        def descend(depth):
            os.getppid()
            if depth > 1:
                descend(depth - 1)

        descend(40)
        descend(40)
    assert by_region(counters) == {"descend": 80}
    assert by_region(counters, "syscalls:sys_enter_read") == {"descend": 0}
    assert by_region(counters, column="executions") == {"descend": 2}


def test_each_thread_counts_only_itself(tracepoints):
    barrier, expected = threading.Barrier(5), {}
    with Counters([GETPPID]) as counters:
        shared = counters.region("work")

        def work(times):
            expected[threading.get_native_id()] = 5000 * times
            barrier.wait()
            for _ in range(5000):
                with shared:
                    call(times)

        descriptors = len(os.listdir("/proc/self/fd"))
        threads = [threading.Thread(target=work, args=(times,)) for times in (1, 2, 3, 4)]
        with counters.region("wait"):
            for thread in threads:
                thread.start()
            barrier.wait()
            while any(thread.is_alive() for thread in threads):
                counters.totals()
        for thread in threads:
            thread.join()
        assert len(os.listdir("/proc/self/fd")) <= descriptors
    assert by_region(counters) == {"work": 50_000, "wait": 0}
    found = {row["thread"]: row["value"] for row in counters.totals(by="thread").to_pylist()}
    assert found == expected | {threading.get_native_id(): 0}


def test_closing_under_a_thread_that_is_in_a_region():
    entered, closed, errors = threading.Event(), threading.Event(), []

    def work():
        with counters.region("cut short"):
            entered.set()
            closed.wait()
        try:
            with counters.region("late"):
                pass
        except PmuscopeError as error:
            errors.append(str(error))

    descriptors = len(os.listdir("/proc/self/fd"))
    with Counters("page-faults") as counters:
        thread = threading.Thread(target=work)
        thread.start()
        entered.wait()
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    closed.set()
    thread.join()
    assert "closed" in errors[0]
    assert counters.health.notes == ["An execution of 'cut short' had not ended, and is left out."]
    assert total(counters, "page-faults") is None


def test_an_interrupt_during_the_last_read_leaves_no_region_open(tracepoints):
    def interrupted(*_):
        raise KeyboardInterrupt

    with Counters([GETPPID]) as counters:
        bank = counters._local.log.bank
        reader = bank.reader
        with pytest.raises(KeyboardInterrupt), counters.region("step"):
            bank.reader = (interrupted, None, None)
        bank.reader = reader
        with counters.region("step"):
            call(2)
    assert total(counters) == 2


def test_forgotten_counters_release_their_descriptors():
    gc.collect()
    descriptors = len(os.listdir("/proc/self/fd"))
    with Counters("cs,faults", counters=1).region("once"):
        pass
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_metrics_use_the_regions_own_time():
    with Counters(["page_fault_rate", "duration_time"], metrics="pairs=page\\-faults/2") as counters:
        pages = fresh_pages(400)
        with counters.region("touch"):
            touch(pages)
    found = {row["name"]: row["value"] for row in counters.totals(by="region").to_pylist()}
    assert found["pairs"] == pytest.approx(200, abs=2)
    assert found["page_fault_rate"] == pytest.approx(2 * found["pairs"] / found["duration_time"])


def test_the_file_gives_the_same_results_in_every_view(tracepoints, tmp_path):
    path = tmp_path / "run.pmu"
    with Counters([GETPPID, ANY_CALL, "page-faults"], counters=1, output=path) as counters:
        for frame in range(5001):
            with counters.region("frame"):
                call(frame % 7)
                with counters.region("draw"):
                    call(2)
    run = pmuscope.load(path)
    assert run.health.complete
    for by in (None, "region"):
        assert run.totals(by).equals(counters.totals(by))
    timeline = run.timeline("1ms", by="region").to_pylist()
    drawn = sum(row["value"] or 0 for row in timeline if (row["region"], row["name"]) == ("draw", GETPPID))
    assert drawn == pytest.approx(10_002)
    reported = pmuscope_json("report", path, "--by", "region")["totals"]
    assert {row["region"]: row["value"] for row in reported if row["name"] == GETPPID} == by_region(counters)
    assert "draw" in command("report", path, "--by", "region").stdout


def test_a_full_disk_spares_the_program_and_the_totals(tmp_path):
    script = """
import resource, sys, pmuscope
counters = pmuscope.Counters("task-clock", output=sys.argv[1])
resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))
for _ in range(50_000):
    with counters.region("step"):
        pass
try:
    counters.close()
except pmuscope.PmuscopeError as error:
    print(error, counters.summary()["executions"][0])
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "f.pmu"], capture_output=True, text=True)
    assert "stopped early: File too large" in done.stdout and done.stdout.endswith(" 50000\n"), done.stderr
    assert not done.stderr and not pmuscope.load(tmp_path / "f.pmu").health.complete


def test_an_ordinary_user_and_a_file_that_is_never_closed(tmp_path):
    script = """
import mmap, sys, pmuscope
counters, pages = pmuscope.Counters("page-faults", output=sys.argv[1]), mmap.mmap(-1, mmap.PAGESIZE)
with counters.region("touch"):
    pages[0] = 1
"""
    subprocess.run([*as_ordinary_user(), sys.executable, "-c", script, tmp_path / "f.pmu"], check=True)
    run = pmuscope.load(tmp_path / "f.pmu")
    assert run.health.complete
    (row,) = run.totals().to_pylist()
    assert row["value"] >= 1 and row["note"] == "user space only"


def test_memory_is_flat():
    with Counters("cs,faults,migrations,minor-faults", counters=2) as counters:

        def held_after(executions):
            for _ in range(executions):
                with counters.region("step"):
                    pass
            return tracemalloc.get_traced_memory()[0]

        held_after(10_000)
        tracemalloc.start()
        try:
            early, late = held_after(20_000), held_after(100_000)
        finally:
            tracemalloc.stop()
    assert late - early < 500_000


def test_quantiles_are_within_their_stated_error():
    from pmuscope.regions.distribution import Distribution

    values = np.random.default_rng(1).lognormal(12, 2, (2, 60_000)).astype(np.int64)
    distribution = Distribution(events=2)
    for part in np.split(values, 30, axis=1):
        distribution.add([0, 1], np.full(part.shape[1], 3), part)
    spread = distribution.spread(3, 1, 1.0)
    assert (spread.measured, spread.min, spread.max) == (60_000, values[1].min(), values[1].max())
    expected = np.quantile(values[1], [0.5, 0.99], method="inverted_cdf")
    assert [spread.median, spread.p99] == pytest.approx(expected, rel=0.0005)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Counters(["page-fualts"]), "Did you mean page-faults"),
        (lambda: Counters([3]), "events must be names"),
        (lambda: Counters(None), "events must be names"),
        (lambda: Counters("cs", counters=0), "at least 1"),
        (lambda: Counters("cs", counters="4"), "whole number"),
        (lambda: Counters("cs", output="/proc/none/run.pmu"), "Cannot write /proc/none/run.pmu"),
        (lambda: Counters("cs").region(call), "must be text"),
        (lambda: Counters("cs").region([]), "must be text"),
        (lambda: Counters("cs").totals(by="regoin"), "Did you mean region"),
        (lambda: list(map(Counters("cs").region, map(str, range(10_001)))), "limit of 10,000"),
        (lambda: pmuscope.measure(None, "cs"), "Give a function"),
    ],
)
def test_mistakes_are_named(attempt, message):
    with pytest.raises(PmuscopeError, match=message):
        attempt()
