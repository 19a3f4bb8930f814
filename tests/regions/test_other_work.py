"""Awaits, generators and forks: a count is right, or there is an error."""

import asyncio
import contextlib
import json
import subprocess
import sys

import pytest
from regions.region_work import ANY_CALL, GETPPID, by_region, call, total

import pmuscope
from pmuscope import Counters, PmuscopeError


@pytest.fixture
def counters(tracepoints):
    with Counters([GETPPID, ANY_CALL]) as counting:
        yield counting


def test_regions_between_awaits_are_exact(counters):
    async def never_suspends():
        call(1)

    async def serve(name, times):
        for _ in range(20):
            with counters.region(name):
                await never_suspends()
                with counters.region("inner"):
                    call(times)
            await asyncio.sleep(0)

    async def main():
        await asyncio.gather(serve("a", 1), serve("b", 2))

    with counters.region("loop"):
        asyncio.run(main())
    assert by_region(counters) == {"loop": 100, "a": 40, "b": 60, "inner": 60}
    assert by_region(counters, ANY_CALL)["a"] == 40


@pytest.mark.parametrize("other", ["waits", "quick"])
def test_a_suspension_is_an_error_and_spoils_nothing_else(counters, other):
    async def waits():
        with counters.region("outer"), counters.region("waits"):
            call(100)
            await asyncio.sleep(0)

    async def quick():
        with counters.region(other):
            call(3)

    async def main():
        return await asyncio.gather(waits(), quick(), waits(), quick(), return_exceptions=True)

    outcomes = asyncio.run(main())
    assert outcomes[1::2] == [None, None]
    assert all("'waits' was open across an await" in str(error) for error in outcomes[::2])
    assert by_region(counters) == {other: 6}
    assert total(counters) == 6


def test_a_suspension_is_noticed_alone_and_through_a_wrapper(counters):
    @contextlib.contextmanager
    def wrapper():
        with counters.region("wrapped"):
            yield

    async def main():
        with wrapper():
            await asyncio.sleep(0)

    for _ in range(2):
        with pytest.raises(PmuscopeError, match="across an await"):
            asyncio.run(main())


def test_cancellation_passes_through(counters):
    async def sleeps():
        with counters.region("sleeps"):
            await asyncio.sleep(60)

    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(sleeps(), 0.01))
    assert "'sleeps' is left out" in counters.health.notes[0]


def test_a_loop_that_never_turns_as_in_a_notebook_gathers_no_callbacks(counters):
    async def cell():
        for _ in range(1000):
            with counters.region("step"):
                call(1)
        return len(asyncio.get_running_loop()._ready)

    assert asyncio.run(cell()) == 1
    assert total(counters) == 1000


def test_other_event_loops_are_refused(counters):
    async def task():
        with counters.region("step"):
            pass

    with pytest.raises(PmuscopeError, match="asyncio is not running"):
        task().send(None)


def test_functions_that_suspend_cannot_be_decorated(counters):
    async def coroutine():
        pass

    def generator():
        yield

    for function in (coroutine, generator):
        with pytest.raises(PmuscopeError, match="awaits or yields"):
            counters.region("whole")(function)


def test_interleaved_generators_are_an_error(counters):
    def steps(name):
        with counters.region(name):
            yield

    first, second = steps("first"), steps("second")
    next(first), next(second)
    for generator in (first, second):
        with pytest.raises(PmuscopeError, match="did not end in the order"):
            next(generator)
    with counters.region("later"):
        call(2)
    assert by_region(counters) == {"later": 2}
    assert total(counters) == 2


FORKS = """
import json, os, sys, threading, pmuscope

def calls(times):
    with counters.region("calls"):
        for _ in range(times):
            os.getppid()

def waits():
    calls(1000)
    calls(1000)
    started.set()
    done.wait()

started, done = threading.Event(), threading.Event()
with pmuscope.Counters(sys.argv[2:], counters=1, output=sys.argv[1]) as counters:
    thread = threading.Thread(target=waits)
    thread.start()
    started.wait()
    with counters.region("fork"):
        child = os.fork()
        if child:
            os.waitpid(child, 0)
            done.set()
    for _ in range(10):
        calls(3 if child else 7)
print(json.dumps([row for row in counters.totals(by="region").to_pylist() if row["name"] == sys.argv[2]]))
"""


def test_a_forked_child_counts_only_itself_and_leaves_the_parent_alone(tracepoints, tmp_path):
    path = tmp_path / "run.pmu"
    command = [sys.executable, "-W", "ignore", "-c", FORKS, path, GETPPID, ANY_CALL]
    done = subprocess.run(command, capture_output=True, text=True)
    assert not done.stderr
    child, parent = (
        {row["region"]: row["value"] for row in json.loads(line)} for line in done.stdout.splitlines()
    )
    assert child == {"calls": 70}
    assert parent["calls"] == 2030 and not parent["fork"]
    run = pmuscope.load(path)
    assert run.health.complete and run.health.slices_delivered == 13
