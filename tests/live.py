"""Helpers for tests that count on the running kernel."""

import contextlib
import os
import subprocess
import time
from pathlib import Path

import pytest
from support import COMMAND, lacking, need_tool

GETPPID = "syscalls:sys_enter_getppid"
PROGRAMS = Path(__file__).parent / "programs"


def values(report, key="name"):
    return {row[key]: row["value"] for row in report["totals"]}


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def has_slices(path):
    import pmuscope

    try:
        return pmuscope.load(path).health.duration_ns > 0
    except OSError, pmuscope.PmuscopeError:
        return False


@contextlib.contextmanager
def running(*command, **options):
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def recording(path, *arguments):
    """A recorder that has written its first slices."""
    with running(*COMMAND, "record", "-o", path, *arguments, stderr=subprocess.PIPE) as recorder:
        wait_until(lambda: has_slices(path) or recorder.poll() is not None)
        assert recorder.poll() is None, recorder.stderr.read()
        yield recorder


@contextlib.contextmanager
def gated(program, *arguments, prefix=()):
    """`known gated`, with its threads started. Write a byte to let it go."""
    with running(
        *prefix, program, "gated", *arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        assert process.stdout.readline() == "ready\n"
        yield process


def as_ordinary_user():
    """A command prefix. Root without capabilities is refused like anyone else, but can still read the checkout."""
    if Path("/proc/sys/kernel/perf_event_paranoid").read_text().strip() != "2":
        lacking("kernel.perf_event_paranoid = 2")
    return [need_tool("setpriv"), "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []


def need_tsc():
    if not Path("/sys/bus/event_source/devices/msr/events/tsc").exists():
        pytest.skip("needs the x86 msr PMU")


def perf(*arguments):
    """perf's standard error. It mounts tracefs and leaves it, so it runs in a mount namespace of its own."""
    command = [need_tool("unshare"), "--mount", need_tool("perf"), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True).stderr
